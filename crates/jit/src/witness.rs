//! Shows a caller each access that a grid makes to global memory.

use std::fmt;
use std::ops::Range;

/// Repeated, this is a NaN in each floating-point format of 16 bits or more, and a huge integer.
pub const POISON: [u8; 2] = 0x7ffb_u16.to_le_bytes();

/// What an instruction does with the memory that it names.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub enum Manner {
    Load,
    Store,
    /// Volatile, relaxed or acquiring.
    OrderedLoad,
    /// Volatile, relaxed or releasing.
    OrderedStore,
    /// An atomic exchange, which leaves nothing of the old value in memory.
    Exchange,
    /// Any other atomic operation.
    Update,
}

/// One thread's access, just before it is made.
#[derive(Clone, Debug)]
pub struct Touch {
    pub address: u64,
    pub size: u8,
    pub manner: Manner,
    /// The mapped range around the address. It stays mapped while the witness looks.
    pub range: Range<u64>,
    /// Numbers the instruction within its kernel.
    pub site: usize,
    /// The line of the PTX text.
    pub line: u32,
    pub block: [u32; 3],
    pub thread: [u32; 3],
}

/// Only kernels of a [`crate::Program::load_witnessed`] call it. A grid that has one also starts each
/// block with its shared memory full of [`POISON`].
pub trait Witness: fmt::Debug + Send + Sync {
    /// Called on any thread of the pool, and for each of the grid's threads in program order.
    fn see(&self, touch: &Touch);
}

/// Fills memory with [`POISON`].
///
/// # Safety
/// The bytes are writable, start at an even address, and nothing else is using them.
pub unsafe fn poison(start: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts_mut(start, len) };
    let (pairs, rest) = bytes.as_chunks_mut();
    pairs.fill(POISON);
    rest.fill(POISON[0]);
}
