//! A compiled kernel: position-independent machine code, and the tables that the run time reads
//! beside it. This is what the disk cache stores.

use serde::{Deserialize, Serialize};

use crate::routines::Routine;
use crate::{FaultKind, Manner};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Artifact {
    #[serde(with = "serde_bytes")]
    pub code: Vec<u8>,
    /// Where in `code` the stub lies through which segments make requests.
    pub service_stub: usize,
    /// The kernel first, then everything that it may call.
    pub functions: Vec<Frame>,
    /// Within a function, in an order in which threads that have parted can meet again.
    pub segments: Vec<Segment>,
    pub requests: Vec<Request>,
    pub routines: Vec<Routine>,
    /// Local memory for each thread, calls included.
    pub stack_bytes: u64,
    /// Whether a thread can tell what other blocks are doing.
    pub observes_others: bool,
}

/// What each thread needs while it is in one function.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Frame {
    pub entry: usize,
    pub local_bytes: u64,
    /// Its local memory, and beyond that the arguments of its calls.
    pub extent: u64,
    /// How many 4-byte and 8-byte slots hold its values between segments.
    pub slots: [usize; 2],
}

/// Code that a thread runs without waiting for another.
#[derive(Debug, Serialize, Deserialize)]
pub struct Segment {
    pub code: usize,
    pub function: usize,
    pub exits: Vec<Exit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub wait: Wait,
    /// The segment at which the thread goes on.
    pub resume: usize,
    /// How many values, the same in all threads that leave here, go on with them.
    pub carried: usize,
}

/// Why a thread leaves a segment. Operands are in its exchange words, numbered here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Wait {
    /// Paths from several segments meet.
    Join,
    /// A loop that polls has gone round.
    Yield,
    /// 0: nanoseconds.
    Sleep,
    /// The barrier with this number, for all threads.
    BarrierAll(u8),
    /// 0: the barrier's number; 1: the thread count, or 0 for all; 2: a predicate. Gives 0: how
    /// many predicates held; 1: how many threads took part.
    Barrier {
        arrive_only: bool,
    },
    /// 0: the mask of members; 1 to 3: operands. Gives 0: a value; 1: a predicate.
    Warp(Collective),
    /// The kernel's function with this index.
    Call(usize),
    Return,
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Collective {
    Sync,
    /// Has no mask of members: gives the lanes that are here together.
    ActiveMask,
    /// Gives the lanes whose operand is not zero, and as its second word those that took part.
    Ballot,
    ShuffleUp,
    ShuffleDown,
    ShuffleButterfly,
    ShuffleIndex,
    MatchAny,
    MatchAll,
    Sum,
    /// Of operands extended to 64 bits.
    Min,
    Max,
    And,
    Or,
    Xor,
    /// Has up to three operands, and gives two words.
    Matrix(Matrix),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Matrix {
    /// From a row of 8 halves in each lane, to a register of each of four 8 × 8 matrices.
    Scatter { transposed: bool },
    /// The reverse.
    Gather { transposed: bool },
    /// The product of A and B, which have these elements.
    Multiply(Element, Element),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Element {
    S4,
    U4,
    S8,
    U8,
    E4M3,
    E5M2,
    F16,
    Bf16,
    Tf32,
    F64,
}

/// What an address is an address in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Region {
    /// A host address in the address space.
    Global,
    /// A host address in the address space, the block's shared or local memory, or the parameters.
    Generic,
    /// An offset in the block's shared memory.
    Shared,
    /// An offset in the thread's local memory.
    Local,
}

/// Something that machine code asks of the run time, at one line of the PTX.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Request {
    pub service: Service,
    pub line: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    /// A loop has used up its fuel. This is request 0 of every kernel.
    Refuel,
    /// An access failed its quick check. Operands: the first thread's address, and the stride.
    Access {
        region: Region,
        size: u8,
        write: bool,
    },
    /// An access is about to be made, in a witnessed program. Operand: its address.
    Witness {
        size: u8,
        manner: Manner,
    },
    /// Operand: an address to report.
    Fault(FaultKind),
    System(SystemCall),
    /// Gives the time in nanoseconds.
    Clock,
}

/// A request of one thread. Its addresses are generic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SystemCall {
    /// `__assertfail`. Operand: the address of its arguments.
    Assert,
    /// `vprintf`, `malloc` and `free`, with their own operands and results.
    Print,
    Allocate,
    Free,
    /// Operands: the address of 16 bytes, and that of the access's operands. The old contents
    /// replace the first of those, and their low word is the result.
    Wide(Wide),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wide {
    Load,
    Exchange,
    CompareAndSwap,
}
