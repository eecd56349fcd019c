//! One function for each call that the API table does not forward by itself, named as its symbol.
//!
//! All of them trust their pointers as far as `cuda.h` lets a driver, and no further.
#![expect(non_snake_case, clippy::too_many_arguments, reason = "NVIDIA's names and signatures")]
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "every block here follows the caller's pointers, as said above"
)]

mod context;
mod copy;
mod device;
mod event;
mod fill;
mod function;
mod green;
mod interprocess;
mod launch;
mod link;
mod managed;
mod memop;
mod memory;
mod module;
mod pinned;
mod pointer;
mod pool;
mod resource;
mod stream;
mod virtual_memory;

pub use {
    context::*, copy::*, device::*, event::*, fill::*, function::*, green::*, interprocess::*,
    launch::*, link::*, managed::*, memop::*, memory::*, module::*, pinned::*, pointer::*, pool::*,
    resource::*, stream::*, virtual_memory::*,
};

use gpupool_api::{CudaError, CudaResult};

/// Refuses arguments that break a rule of the call.
fn valid(holds: bool) -> CudaResult<()> {
    if holds { Ok(()) } else { Err(CudaError::INVALID_VALUE) }
}
