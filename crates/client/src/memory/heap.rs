//! Carves one context's or pool's allocations from the blocks that it has been granted. It only keeps the books.
//!
//! Small allocations share blocks of one unit. A large one has a block to itself, so that freeing it really frees its
//! memory and out-of-memory comes when it would from the driver.

use std::collections::{BTreeMap, BTreeSet};

use super::Home;
use super::ranges::Ranges;

/// NVIDIA's drivers align every allocation to at least this.
const ALIGNMENT: usize = 512;
/// How much freed memory a heap holds on to, for reuse and so that a free need not wait.
pub const SPARE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub address: u64,
    pub bytes: usize,
}

/// A quantity, and the most that it has been.
#[derive(Clone, Copy, Default)]
pub struct Gauge {
    pub now: usize,
    pub high: usize,
}

impl Gauge {
    pub fn add(&mut self, bytes: usize) {
        self.now += bytes;
        self.high = self.high.max(self.now);
    }
}

pub struct Heap {
    pub home: Home,
    /// Whose quota it counts against. That of managed memory is not its home.
    pub payer: Home,
    /// The other devices that may use its memory, once for each context or call that asked.
    pub peers: Vec<usize>,
    /// The bytes of empty blocks to keep.
    pub keep: usize,
    /// Whether what it holds on to is missing from a quota that other processes share.
    pub is_frugal: bool,
    /// The most that may be reserved.
    pub limit: usize,
    /// Whether it goes as soon as it is empty.
    pub closing: bool,
    pub reserved: Gauge,
    /// As the program counts: the sizes that it asked for and has not freed.
    pub used: Gauge,
    /// The room that allocations in quarantine take.
    pub quarantined: usize,
    unit: usize,
    /// The largest allocation that shares a block.
    largest_shared: usize,
    blocks: BTreeMap<u64, usize>,
    shared: Ranges,
    /// The empty blocks, oldest first.
    spare: Vec<Block>,
    /// Those that other processes may have mapped. Once empty, they are not used again.
    lent: BTreeSet<u64>,
}

impl Heap {
    /// A heap that does not `pool` gives each allocation a fresh block.
    pub fn new(home: Home, unit: usize, pools: bool) -> Self {
        Self {
            home,
            payer: home,
            peers: Vec::new(),
            keep: if pools { SPARE_BYTES } else { 0 },
            is_frugal: false,
            limit: usize::MAX,
            closing: false,
            reserved: Gauge::default(),
            used: Gauge::default(),
            quarantined: 0,
            unit,
            largest_shared: if pools { unit / 2 } else { 0 },
            blocks: BTreeMap::new(),
            shared: Ranges::default(),
            spare: Vec::new(),
            lent: BTreeSet::new(),
        }
    }

    /// Whether its blocks take room that `place` could use.
    pub fn draws_on(&self, place: Home) -> bool {
        self.home == place || self.payer == place
    }

    /// Whether, having freed `bytes`, it holds so much that the program has to wait until that is given back.
    pub fn holds_too_much(&self, bytes: usize) -> bool {
        let allowed = if self.is_frugal { self.unit } else { SPARE_BYTES };
        self.quarantined + self.spare_bytes() > self.keep.max(allowed)
            || (self.is_frugal && self.keep == 0 && self.has_own_block(bytes))
    }

    /// The room that an allocation takes.
    pub fn footprint(&self, bytes: usize) -> usize {
        bytes.next_multiple_of(if bytes <= self.largest_shared { ALIGNMENT } else { self.unit })
    }

    /// The size of the block that an allocation needs, if there is no room for it.
    pub fn block_for(&self, bytes: usize) -> usize {
        bytes.next_multiple_of(self.unit)
    }

    pub fn has_own_block(&self, bytes: usize) -> bool {
        bytes > self.largest_shared
    }

    pub fn take(&mut self, bytes: usize) -> Option<u64> {
        if !self.has_own_block(bytes)
            && let Some(address) = self.shared.take(self.footprint(bytes))
        {
            return Some(address);
        }
        let fits = |block: &Block| self.largest_shared > 0 && block.bytes == self.block_for(bytes);
        let index =
            self.spare.iter().rposition(|it| fits(it) && !self.lent.contains(&it.address))?;
        let block = self.spare.remove(index);
        Some(self.start_block(block, bytes))
    }

    /// Adds a block, and places in it the allocation that it was granted for.
    pub fn adopt(&mut self, block: Block, bytes: usize) -> u64 {
        self.blocks.insert(block.address, block.bytes);
        self.reserved.add(block.bytes);
        self.start_block(block, bytes)
    }

    fn start_block(&mut self, block: Block, bytes: usize) -> u64 {
        let taken = self.footprint(bytes);
        if taken < block.bytes {
            self.shared.give(block.address + taken as u64, block.bytes - taken, block.address);
        }
        block.address
    }

    pub fn give(&mut self, address: u64, bytes: usize) {
        let Some((&start, &length)) = self.blocks.range(..=address).next_back() else { return };
        if self.shared.give(address, self.footprint(bytes), start) == length {
            self.shared.remove(start);
            self.spare.push(Block { address: start, bytes: length });
        }
    }

    /// The block that holds an allocation, which is about to be shared.
    pub fn lend(&mut self, allocation: u64) -> Option<Block> {
        let (&address, &bytes) = self.blocks.range(..=allocation).next_back()?;
        self.lent.insert(address);
        Some(Block { address, bytes })
    }

    pub fn spare_bytes(&self) -> usize {
        self.spare.iter().map(|block| block.bytes).sum()
    }

    /// Gives up empty blocks until no more than `keep` bytes of them are left.
    pub fn trim(&mut self, keep: usize) -> Vec<Block> {
        let mut excess = self.spare_bytes().saturating_sub(keep);
        let is_useless = |block: &mut Block| self.lent.remove(&block.address) || block.bytes > keep;
        let mut trimmed: Vec<_> = self.spare.extract_if(.., is_useless).collect();
        excess = excess.saturating_sub(trimmed.iter().map(|block| block.bytes).sum());
        trimmed.extend(self.spare.extract_if(.., |block| {
            let left = excess.saturating_sub(block.bytes);
            std::mem::replace(&mut excess, left) > 0
        }));
        for block in &trimmed {
            self.blocks.remove(&block.address);
            self.reserved.now -= block.bytes;
        }
        trimmed
    }

    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        self.blocks.iter().map(|(&address, &bytes)| Block { address, bytes })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const UNIT: usize = 2 << 20;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn allocations_never_overlap_and_all_memory_comes_back(
            steps in prop::collection::vec((prop_oneof![1..5000_usize, 1..3 * UNIT], any::<Option<prop::sample::Index>>()), 1..120),
        ) {
            let (mut heap, mut arena) = (Heap::new(Home::Device(0), UNIT, true), Ranges::default());
            arena.give(0, 1 << 40, 0);
            let mut live: Vec<(u64, usize)> = Vec::new();
            for (bytes, freed) in steps {
                let address = heap.take(bytes).unwrap_or_else(|| {
                    let length = heap.block_for(bytes);
                    heap.adopt(Block { address: arena.take(length).unwrap(), bytes: length }, bytes)
                });
                let end = address + bytes as u64;
                prop_assert!(address.is_multiple_of(ALIGNMENT as u64));
                prop_assert!(heap.blocks().any(|block| block.address <= address && end <= block.address + block.bytes as u64));
                prop_assert!(live.iter().all(|&(other, length)| end <= other || other + length as u64 <= address));
                live.push((address, bytes));
                if let Some(index) = freed {
                    let (address, bytes) = live.swap_remove(index.index(live.len()));
                    heap.give(address, bytes);
                    heap.trim(2 * UNIT).iter().for_each(|block| _ = arena.give(block.address, block.bytes, 0));
                    prop_assert!(heap.spare_bytes() <= 2 * UNIT);
                }
            }
            live.iter().for_each(|&(address, bytes)| heap.give(address, bytes));
            heap.trim(0).iter().for_each(|block| _ = arena.give(block.address, block.bytes, 0));
            prop_assert_eq!((heap.reserved.now, arena.take(1 << 40)), (0, Some(0)));
        }
    }
}
