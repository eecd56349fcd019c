//! Turns PTX into machine code and runs grids of it on the host's cores.
//!
//! This crate knows nothing of the CUDA driver API: no contexts, streams, device models or
//! allocators. Its caller owns all global memory and says, through an [`AddressSpace`], which of it
//! kernels may reach. PTX is untrusted, and no signal handler is installed.
//!
//! A [`Program`] is loaded once, an [`Instance`] binds it to one address space, and a [`Kernel`] of
//! the instance is compiled on first use and launched.
//!
//! A kernel goes through `lower` (PTX to primitive operations), `passes` (segments, shapes and
//! slots) and `emit` (Cranelift) to an `artifact`, which `runtime` schedules.

mod artifact;
mod cache;
mod compile;
mod emit;
mod error;
mod instance;
mod ir;
mod layout;
mod lower;
mod passes;
mod program;
mod routines;
mod runtime;
mod source;
mod space;
mod witness;

pub use cache::DiskCache;
pub use error::{CompileError, Failure, Fault, FaultKind, LaunchError, LoadError, MapError};
pub use instance::{Grid, Instance, Kernel, Launch};
pub use program::{KernelInfo, Parameter, Program, Variable, VariableSpace};
pub use runtime::{
    Floor, Heap, Moment, Multiprocessors, Placement, System, Timeline, Traffic, Usage,
};
pub use source::Footprint;
pub use space::{Access, AddressSpace};
pub use witness::{Manner, POISON, Touch, Witness, poison};

/// How many threads run blocks: one for each core that this process may use.
pub fn thread_count() -> usize {
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}
