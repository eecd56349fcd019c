//! Watches one grid: gathers its footprint, and notices where it reads poison.
//!
//! Going by the value needs no record of what the host, a copy or another process has written. A whole
//! 8-byte word of poison is no accident. Less might be, so it counts only where no write is known.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gpupool_jit::{Manner, POISON, Touch, Witness, thread_count};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::footprint::{Footprint, Use};
use crate::pages::{pointer, size};

/// How often each thread of the pool looks into poison at one instruction.
const MAX_SUSPICIONS: u8 = 8;

/// Touched memory is noted in aligned pieces of this many bytes.
const PIECE: u64 = 4096;
const WORDS: usize = size(PIECE / 64);

const POISONED_WORD: [u8; 8] = {
    let [low, high] = POISON;
    [low, high, low, high, low, high, low, high]
};

pub struct Tracer {
    /// Whether the kernel looks at what other threads are doing.
    polls: bool,
    /// The start of `malloc`'s memory. It is not watched, since any stream may reuse what another frees.
    heap: Option<u64>,
    /// One for each thread of the pool.
    shards: Vec<Shard>,
    /// Reads of poison, and whether each is beyond doubt.
    suspects: Mutex<Vec<(Touch, bool)>>,
}

#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    /// By piece of memory and manner, a bit for each byte.
    bytes: FxHashMap<(u64, Manner), Box<[u64; WORDS]>>,
    /// By instruction.
    suspicions: FxHashMap<usize, u8>,
}

/// An address's piece, and its word and bit there.
fn locate(address: u64) -> (u64, usize, u64) {
    (address - address % PIECE, size(address % PIECE / 64), address % 64)
}

/// The runs of bytes whose bits are set.
fn runs(piece: u64, words: &[u64; WORDS]) -> impl Iterator<Item = Range<u64>> {
    words.iter().zip((piece..).step_by(64)).flat_map(|(&word, origin)| {
        let mut word = word;
        std::iter::from_fn(move || {
            let first = (word != 0).then(|| word.trailing_zeros())?;
            let end = first + (word >> first).trailing_ones();
            word &= u64::MAX.unbounded_shl(end);
            Some(origin + u64::from(first)..origin + u64::from(end))
        })
    })
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracer").finish_non_exhaustive()
    }
}

/// If the access is about to read poison, whether that is beyond doubt.
fn reads_poison(&Touch { address, size, manner, .. }: &Touch) -> Option<bool> {
    if !matches!(manner, Manner::Load | Manner::OrderedLoad | Manner::Update) {
        return None;
    }
    // SAFETY: the access is aligned and mapped, so the words that it covers are in its page.
    let word = |at: u64| unsafe { pointer(at & !7).cast::<u64>().read_volatile() }.to_ne_bytes();
    if (0..size.into()).step_by(8).all(|offset| word(address + offset) == POISONED_WORD) {
        return Some(size >= 4);
    }
    let half = if address % 8 == 0 { 0..4 } else { 4..8 };
    (size == 4 && word(address)[half] == POISONED_WORD[..4]).then_some(false)
}

impl Witness for Tracer {
    fn see(&self, touch: &Touch) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        if self.heap == Some(touch.range.start) {
            return;
        }
        let mut seen = self.shards[THREAD.with(|thread| thread % self.shards.len())].0.lock();
        let (piece, word, bit) = locate(touch.address);
        let words = seen.bytes.entry((piece, touch.manner)).or_insert_with(|| Box::new([0; WORDS]));
        // An access is aligned to its size, which is at most 64.
        words[word] |= !u64::MAX.unbounded_shl(touch.size.into()) << bit;
        if let Some(is_sure) = reads_poison(touch)
            && let suspicions = seen.suspicions.entry(touch.site).or_default()
            && *suspicions < MAX_SUSPICIONS
        {
            *suspicions += 1;
            drop(seen);
            if is_sure || !self.has_stored(touch.address) {
                self.suspects.lock().push((touch.clone(), is_sure));
            }
        }
    }
}

impl Tracer {
    pub fn new(polls: bool, heap: Option<u64>) -> Self {
        let shards = (0..2 * thread_count()).map(|_| Shard::default()).collect();
        Self { polls, heap, shards, suspects: Mutex::default() }
    }

    fn has_stored(&self, address: u64) -> bool {
        let (piece, word, bit) = locate(address);
        self.shards.iter().any(|shard| {
            let seen = shard.0.lock();
            let stores = [Manner::Store, Manner::OrderedStore, Manner::Exchange].into_iter();
            stores
                .filter_map(|it| seen.bytes.get(&(piece, it)))
                .any(|words| words[word] >> bit & 1 == 1)
        })
    }

    /// Adds to a footprint, and gives the reads of poison that the grid's own writes do not explain.
    pub fn finish(&self, footprint: &mut Footprint) -> Vec<(Touch, bool)> {
        let mut pieces = BTreeMap::<_, Box<[u64; WORDS]>>::new();
        for (key, words) in self.shards.iter().flat_map(|it| std::mem::take(&mut it.0.lock().bytes))
        {
            let join =
                |all: &mut Box<[u64; WORDS]>| all.iter_mut().zip(*words).for_each(|(a, b)| *a |= b);
            pieces.entry(key).and_modify(join).or_insert(words);
        }
        for ((piece, manner), words) in pieces {
            let uses: &[Use] = match manner {
                Manner::Load => &[Use::Read],
                Manner::Store => &[Use::Write],
                Manner::OrderedLoad => &[Use::Poll],
                Manner::Exchange | Manner::Update if self.polls => &[Use::Poll, Use::Signal],
                Manner::OrderedStore | Manner::Exchange => &[Use::Signal],
                Manner::Update => &[Use::Reduce],
            };
            for &how in uses {
                runs(piece, &words).for_each(|range| footprint.add(how, range));
            }
        }
        let mut suspects = std::mem::take(&mut *self.suspects.lock());
        suspects.sort_by_key(|(touch, _)| (touch.line, touch.address));
        suspects
    }
}
