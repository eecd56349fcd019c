//! One function for each implemented row of the API table, under its C name. The generated exports
//! call these.
//!
//! Each `unsafe fn` here has the same contract: its pointers are as `cuda.h` asks of that call.
#![expect(non_snake_case, reason = "NVIDIA's names")]

mod context;
mod copy;
mod device;
mod event;
mod fill;
mod function;
mod green;
mod interprocess;
mod launch;
mod library;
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

pub use self::{
    context::*, copy::*, device::*, event::*, fill::*, function::*, green::*, interprocess::*,
    launch::*, library::*, link::*, managed::*, memop::*, memory::*, module::*, pinned::*,
    pointer::*, pool::*, resource::*, stream::*, virtual_memory::*,
};

/// Refuses an argument that fails a check.
fn valid(condition: bool) -> gpupool_api::CudaResult<()> {
    if condition { Ok(()) } else { Err(gpupool_api::CudaError::INVALID_VALUE) }
}
