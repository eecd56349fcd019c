//! Keeps compile time in bounds.
//!
//! A segment that speculates is compiled twice, and the register allocator's time grows with the
//! product of blocks and live values. Sizes here are roughly in operations.

use crate::ir::{Block, BlockId, End, Function, Op, Value};

/// The largest segment that speculates, and the most that do so in one function.
const SEGMENT: usize = 1500;
const FUNCTION: usize = 4000;
/// A function beyond this size has no long forms of vector operations.
const LARGE: usize = 8000;

pub struct Budget {
    left: usize,
    pub is_large: bool,
}

fn size(function: &Function, block: &Block) -> usize {
    let is_check = |value: &&Value| matches!(function.nodes[**value].op, Op::Check { .. });
    8 + block.params.len() + block.body.len() + 4 * block.body.iter().filter(is_check).count()
}

fn total(function: &Function, blocks: &[BlockId]) -> usize {
    blocks.iter().map(|&id| size(function, &function.blocks[id])).sum()
}

impl Budget {
    pub fn of(function: &Function) -> Self {
        let whole: usize = function.blocks.iter().map(|block| size(function, block)).sum();
        Self { left: FUNCTION, is_large: whole > LARGE }
    }

    /// Whether a segment may speculate. The last of the budget is kept for one that has a loop.
    pub fn affords(&self, function: &Function, blocks: &[BlockId]) -> bool {
        let loops = |&id: &BlockId| matches!(function.blocks[id].end, End::Jump(to, _) if to <= id);
        let kept = if blocks.iter().any(loops) { 0 } else { SEGMENT };
        total(function, blocks) <= self.left.saturating_sub(kept).min(SEGMENT)
    }

    pub fn spend(&mut self, function: &Function, blocks: &[BlockId]) {
        self.left -= total(function, blocks);
    }
}
