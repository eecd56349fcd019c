//! The memory behind a kernel's `malloc` and `free`. Its books are out of kernels' reach.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// Sizes round up to this, so that the books of a full heap are no larger than the heap.
const GRANULE: u64 = 64;

/// A range of addresses that the caller has mapped for kernels.
pub struct Heap {
    pub start: u64,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    /// The length of each allocation, and of each gap, by its start.
    taken: FxHashMap<u64, u64>,
    gaps: BTreeMap<u64, u64>,
    gaps_by_length: BTreeSet<(u64, u64)>,
}

impl Books {
    fn add_gap(&mut self, start: u64, len: u64) {
        if len > 0 {
            self.gaps.insert(start, len);
            self.gaps_by_length.insert((len, start));
        }
    }

    /// Gives its length, or 0 if no gap starts there.
    fn remove_gap(&mut self, start: u64) -> u64 {
        let len = self.gaps.remove(&start).unwrap_or(0);
        self.gaps_by_length.remove(&(len, start));
        len
    }
}

impl Heap {
    /// `start` is a multiple of 16, as every allocation then is.
    pub fn new(start: u64, len: u64) -> Self {
        let mut books = Books::default();
        books.add_gap(start, len);
        Self { start, books: Mutex::new(books) }
    }

    /// Takes the start of the smallest gap that is large enough.
    pub(super) fn allocate(&self, bytes: u64) -> Option<u64> {
        let len = bytes.max(1).checked_next_multiple_of(GRANULE)?;
        let mut books = self.books.lock();
        let &(room, start) = books.gaps_by_length.range((len, 0)..).next()?;
        books.remove_gap(start);
        books.add_gap(start + len, room - len);
        books.taken.insert(start, len);
        Some(start)
    }

    /// Says whether an allocation started there.
    pub(super) fn free(&self, mut start: u64) -> bool {
        let mut books = self.books.lock();
        let Some(len) = books.taken.remove(&start) else { return false };
        let end = start + len + books.remove_gap(start + len);
        if let Some((&before, &room)) = books.gaps.range(..start).next_back()
            && before + room == start
        {
            start -= books.remove_gap(before);
        }
        books.add_gap(start, end - start);
        true
    }
}
