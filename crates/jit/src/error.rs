//! Everything that can go wrong, from loading a program to running it.

use std::fmt;

use gpupool_ptx::{ParseError, ParseErrorKind};

/// The text is not valid PTX, or is past a stated limit.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct LoadError {
    message: String,
    /// The `.version` is newer than the parser knows.
    pub version_too_new: bool,
}

impl LoadError {
    pub(crate) fn new(message: String) -> Self {
        Self { message, version_too_new: false }
    }
}

impl From<ParseError> for LoadError {
    fn from(error: ParseError) -> Self {
        let version_too_new = error.kind == ParseErrorKind::UnsupportedVersion;
        Self { message: error.to_string(), version_too_new }
    }
}

/// Why one kernel of a loaded program cannot be compiled. Its other kernels are unaffected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CompileError {
    /// Valid PTX that the software device does not implement.
    #[error("line {line}: {what} is not implemented by the software device")]
    Unsupported { line: u32, what: String },
    /// PTX that parses but means nothing, such as an operand of the wrong kind.
    #[error("line {line}: {what}")]
    Invalid { line: u32, what: String },
    /// The host cannot produce or hold the machine code.
    #[error("cannot generate machine code: {0}")]
    Backend(String),
}

/// Why a grid was not started.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LaunchError {
    #[error(transparent)]
    Compile(#[from] CompileError),
    /// A dimension, the shared memory size or the length of the parameters is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The host has no threads or memory for the grid.
    #[error("{0}")]
    Resources(String),
}

/// Why a range was not mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum MapError {
    #[error("{len} bytes at {start:#x} is not a range of addresses")]
    Range { start: u64, len: u64 },
    #[error("{len} bytes at {start:#x} overlap a range that is already mapped")]
    Overlap { start: u64, len: u64 },
}

/// Why a grid stopped before its end.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error("the grid was cancelled")]
    Cancelled,
}

/// The first wrong thing that a thread of a grid did.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct Fault {
    pub kind: FaultKind,
    pub kernel: String,
    pub block: [u32; 3],
    pub thread: [u32; 3],
    /// The address accessed or called, as the instruction gave it; 0 where there is none.
    pub address: u64,
    /// The line of the PTX text; 0 where no one instruction is at fault.
    pub line: u32,
    /// The file and line that the instruction was compiled from, where the PTX says.
    pub origin: Option<String>,
    /// What a failed `assert` says: its file, line and condition.
    pub message: Option<String>,
}

/// The kinds of [`Fault`], each with the CUDA error that it stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum FaultKind {
    /// `CUDA_ERROR_ILLEGAL_ADDRESS`: not mapped, read-only, or outside the state space.
    IllegalAddress,
    /// `CUDA_ERROR_MISALIGNED_ADDRESS`.
    Misaligned,
    /// `CUDA_ERROR_LAUNCH_FAILED`: the `trap` instruction.
    Trap,
    /// `CUDA_ERROR_ASSERT`: a device `assert` failed.
    Assert,
    /// `CUDA_ERROR_HARDWARE_STACK_ERROR`: calls or `alloca` went past the thread's stack.
    StackOverflow,
    /// `CUDA_ERROR_INVALID_PC`: an indirect call or branch has no such target.
    InvalidTarget,
    /// `CUDA_ERROR_ILLEGAL_INSTRUCTION`: a barrier's number or thread count is out of range.
    IllegalInstruction,
    /// `CUDA_ERROR_LAUNCH_FAILED`: a block's threads all wait at barriers that cannot complete.
    Deadlock,
    /// `CUDA_ERROR_LAUNCH_FAILED`: a grid-wide barrier in a grid that is not cooperative.
    NotCooperative,
    /// `CUDA_ERROR_ILLEGAL_ADDRESS`: `free` of what `malloc` did not give, or a second time.
    InvalidFree,
    /// `CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES`: the host has no memory for another resident block.
    OutOfMemory,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, block, thread, address, line, .. } = self;
        match self.kind {
            FaultKind::IllegalAddress => write!(f, "illegal address {address:#x}"),
            FaultKind::Misaligned => write!(f, "misaligned address {address:#x}"),
            FaultKind::Trap => f.write_str("trap"),
            FaultKind::Assert => f.write_str("failed assertion"),
            FaultKind::StackOverflow => f.write_str("call stack overflow"),
            FaultKind::InvalidTarget => write!(f, "call or branch to invalid target {address:#x}"),
            FaultKind::IllegalInstruction => f.write_str("invalid barrier number or thread count"),
            FaultKind::Deadlock => f.write_str("deadlock at a barrier"),
            FaultKind::NotCooperative => f.write_str("grid barrier without a cooperative launch"),
            FaultKind::InvalidFree => write!(f, "free of {address:#x}, which is not allocated,"),
            FaultKind::OutOfMemory => f.write_str("no host memory for a block"),
        }?;
        write!(f, " in kernel {kernel}, block {block:?}, thread {thread:?}")?;
        self.origin.iter().try_for_each(|origin| write!(f, ", at {origin}"))?;
        if *line != 0 {
            write!(f, ", PTX line {line}")?;
        }
        self.message.iter().try_for_each(|message| write!(f, ": {message}"))
    }
}
