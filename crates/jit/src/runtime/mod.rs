//! Runs compiled kernels: the pool shares cores among grids, a grid hands out blocks, and a block
//! moves groups of threads from segment to segment.

mod barrier;
mod block;
mod context;
mod engine;
mod floor;
mod grid;
mod group;
mod heap;
mod matrix;
mod memory;
mod pace;
mod pool;
mod printf;
mod system;
mod timeline;
mod warp;

pub use context::{Context, Coordinates, Record, Window, block_size};
pub use floor::{Floor, Multiprocessors, Placement};
pub use grid::{GridState, Target};
pub use heap::Heap;
pub use memory::Executable;
pub use pace::{Traffic, Usage};
pub use system::System;
pub use timeline::{Moment, Timeline};

pub const MAX_THREADS: u32 = 1024;
pub const MAX_GRID: u32 = (1 << 31) - 1;
/// The most values that a group of threads carries between segments.
pub const MAX_CARRIED: usize = 12;
/// How many words each thread has for talking with the scheduler.
pub const EXCHANGE_WORDS: usize = 4;
/// The elements in a slot. The padding keeps slots from sharing cache sets.
pub const SLOT_THREADS: usize = MAX_THREADS as usize + 16;
/// The most slots of one size that a thread may have, over all of its calls.
pub const MAX_SLOTS: usize = 16384;
