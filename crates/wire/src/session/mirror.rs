//! Keeps two copies of host memory coherent when kernels use it and the worker does not share it.
//!
//! Each end keeps a twin: the contents as both last knew them. What differs from the twin is that end's own writing.
//! Patches are exact to the byte, so the program and a kernel may write neighbouring bytes at once.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const PAGE: usize = 4096;
/// How often memory that is still being written is scanned before its changes are sent as they are.
const MAX_SCANS: usize = 3;

/// The changed bytes of one page.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Patch {
    pub address: u64,
    /// One bit for each byte from `address` on.
    #[serde(with = "serde_bytes")]
    pub mask: Vec<u8>,
    /// One byte for each set bit.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl Patch {
    /// Whether every byte has changed.
    fn is_dense(&self) -> bool {
        self.bytes.len() == 8 * self.mask.len() && self.mask.iter().all(|&bits| bits == u8::MAX)
    }
}

/// One bit for each of eight bytes, set where they differ.
fn differing(new: [u8; 8], old: [u8; 8]) -> u8 {
    const LOW: u64 = u64::from_le_bytes([0x7f; 8]);
    let changes = u64::from_le_bytes(new) ^ u64::from_le_bytes(old);
    let tops = (((changes & LOW) + LOW) | changes) & !LOW;
    // The product gathers the top bit of each byte in the highest byte.
    (tops >> 7).wrapping_mul(0x0102_0408_1020_4080).to_le_bytes()[7]
}

fn set_bits(mask: &[u8]) -> impl Iterator<Item = usize> {
    let touched = mask.iter().zip((0..).step_by(8)).filter(|(bits, _)| **bits != 0);
    touched.flat_map(|(bits, first)| {
        (0..8).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| first + bit)
    })
}

/// One end's copy of a range.
struct Mirror {
    /// Where it is in this process.
    local: *mut u8,
    /// Where kernels find it, and so how patches name it.
    address: u64,
    twin: Vec<u8>,
    /// The masks of the bytes that are in the twin and not yet in a patch, by their page's offset.
    changed: BTreeMap<usize, Vec<u8>>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Mirror {}

impl Mirror {
    /// Brings the twin up to date, and says whether it was not.
    fn scan(&mut self) -> bool {
        let (mut snapshot, mut found) = ([0; PAGE], false);
        for (twin, offset) in self.twin.chunks_mut(PAGE).zip((0..).step_by(PAGE)) {
            // SAFETY: within the range that was promised. A write that this misses is found by the next scan.
            let page = unsafe { std::slice::from_raw_parts(self.local.add(offset), twin.len()) };
            if page == twin {
                continue;
            }
            // Others write meanwhile, so the twin and the mask both come from one snapshot.
            let snapshot = &mut snapshot[..twin.len()];
            snapshot.copy_from_slice(page);
            let mask =
                self.changed.entry(offset).or_insert_with(|| vec![0; twin.len().div_ceil(8)]);
            let ((new, new_rest), (old, old_rest)) = (snapshot.as_chunks(), twin.as_chunks());
            for (bits, (new, old)) in mask.iter_mut().zip(new.iter().zip(old)) {
                *bits |= differing(*new, *old);
            }
            for (bit, (new_byte, old_byte)) in new_rest.iter().zip(old_rest).enumerate() {
                mask[new.len()] |= u8::from(new_byte != old_byte) << bit;
            }
            twin.copy_from_slice(snapshot);
            found = true;
        }
        found
    }

    fn take_patches(&mut self) -> impl Iterator<Item = Patch> {
        std::mem::take(&mut self.changed).into_iter().map(|(offset, mask)| {
            let mut bytes =
                Vec::with_capacity(mask.iter().map(|it| it.count_ones() as usize).sum());
            for (&bits, eight) in
                mask.iter().zip(self.twin[offset..].chunks(8)).filter(|(bits, _)| **bits != 0)
            {
                match bits {
                    u8::MAX => bytes.extend_from_slice(eight),
                    _ => bytes.extend(set_bits(&[bits]).map(|index| eight[index])),
                }
            }
            Patch { address: self.address + offset as u64, mask, bytes }
        })
    }
}

/// All of one end's mirrors, each by the start of the block that holds it.
#[derive(Default)]
pub struct Mirrors(BTreeMap<u64, Mirror>);

impl Mirrors {
    /// Adds a range that the other end has as all zero.
    ///
    /// # Safety
    /// The `bytes` at `local` stay readable and writable until the block is removed.
    pub unsafe fn insert(&mut self, block: u64, local: u64, address: u64, bytes: usize) {
        self.0.insert(
            block,
            Mirror {
                local: local as *mut u8,
                address,
                twin: vec![0; bytes],
                changed: BTreeMap::new(),
            },
        );
    }

    pub fn remove(&mut self, block: u64) -> bool {
        self.0.remove(&block).is_some()
    }

    pub fn contains(&self, block: u64) -> bool {
        self.0.contains_key(&block)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What has been written here since the last call.
    ///
    /// The order of the writes is lost. For the sake of a flag that announces data, scans go on until one is clean, and
    /// the smallest patches come last.
    pub fn changes(&mut self) -> Vec<Patch> {
        (0..MAX_SCANS)
            .all(|_| self.0.values_mut().fold(false, |found, mirror| mirror.scan() | found));
        let mut patches: Vec<_> = self.0.values_mut().flat_map(Mirror::take_patches).collect();
        patches.sort_by_key(|patch| Reverse(patch.bytes.len()));
        patches
    }

    /// Takes in the other end's writing, as far as it lies in a mirror.
    pub fn apply(&mut self, patch: &Patch) {
        let Some((_, mirror)) = self.0.range_mut(..=patch.address).next_back() else { return };
        let start = usize::try_from(patch.address.wrapping_sub(mirror.address)).ok();
        if patch.is_dense()
            && let Some(start) = start
            && let Some(twin) = mirror.twin.get_mut(start..)
            && let Some(twin) = twin.get_mut(..patch.bytes.len())
        {
            twin.copy_from_slice(&patch.bytes);
            // SAFETY: the twin has these bytes, so the range has them too.
            return unsafe { mirror.local.add(start).copy_from(twin.as_ptr(), twin.len()) };
        }
        for (index, &byte) in set_bits(&patch.mask).zip(&patch.bytes) {
            let offset = patch.address.wrapping_add(index as u64).wrapping_sub(mirror.address);
            if let Some(offset) =
                usize::try_from(offset).ok().filter(|&offset| offset < mirror.twin.len())
            {
                mirror.twin[offset] = byte;
                // SAFETY: the twin has this byte, so the range has it too.
                unsafe { mirror.local.add(offset).write_volatile(byte) };
            }
        }
    }
}
