//! The word in shared memory that is an `mbarrier`. PTX leaves its layout open.

use serde::{Deserialize, Serialize};

/// A count has this many bits. From the lowest up, the word has the arrivals that are pending,
/// those that each phase expects, the bytes that are pending (with a sign), and the phase's parity.
pub const COUNT_BITS: i64 = 20;
pub const COUNT_MASK: i64 = (1 << COUNT_BITS) - 1;
const BYTES_MASK: i64 = (1 << 23) - 1;
pub const PHASE_BIT: i64 = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    /// Later phases expect so many fewer arrivals.
    pub drops: bool,
}

impl Arrival {
    /// The word after `bytes` more are expected and `count` threads arrive.
    pub fn apply(self, word: i64, count: i64, bytes: i64) -> i64 {
        let dropped = if self.drops { count } else { 0 };
        let expected = (word >> COUNT_BITS).wrapping_sub(dropped) & COUNT_MASK;
        let pending = word.wrapping_sub(count) & COUNT_MASK;
        let bytes = (word >> (2 * COUNT_BITS)).wrapping_add(bytes) & BYTES_MASK;
        let phase = word & (1 << PHASE_BIT);
        let rest = match (pending, bytes) {
            (0, 0) => (phase ^ (1 << PHASE_BIT)) | expected,
            _ => phase | (bytes << (2 * COUNT_BITS)) | pending,
        };
        rest | (expected << COUNT_BITS)
    }
}
