//! One function for each local or custom row of the table, named as its symbol, and what the generated entries share.
//!
//! All of them trust their pointers as far as NVIDIA's headers let a library, and no further.
#![expect(non_snake_case, clippy::too_many_arguments, reason = "NVIDIA's names and signatures")]
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "every block here follows the caller's pointers, as said above"
)]

mod blas;
mod dnn;
mod graph;
mod lt;

pub use {blas::*, dnn::*, graph::*, lt::*};

use std::sync::LazyLock;

use gpupool_api::{CUcontext, CudaError, Driver, ffi};

use crate::calls::{Call, Query};
use crate::failure::ensure;
use crate::{Backend, Failure, Kind, Library, Outcome};

/// The driver that the process has loaded already, which has that name whatever its path.
pub fn driver() -> Outcome<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver, String>> =
        LazyLock::new(|| unsafe { Driver::load("libcuda.so.1") }.map_err(|it| it.to_string()));
    DRIVER.as_ref().map_err(|why| Failure::new(Kind::Uninitialised, why))
}

/// The current context. As in the runtime, a thread that has none gets the primary one of the first device.
pub fn enter() -> Outcome<CUcontext> {
    let (driver, mut context) = (driver()?, CUcontext::NULL);
    unsafe {
        match driver.cuCtxGetCurrent(&raw mut context) {
            Err(CudaError::NOT_INITIALIZED) => driver.cuInit(0)?,
            outcome => outcome?,
        }
        if context.is_null() {
            driver.cuDevicePrimaryCtxRetain(&raw mut context, 0)?;
            driver.cuCtxSetCurrent(context)?;
        }
    }
    Ok(context)
}

pub(crate) fn submit(backend: &dyn Backend, call: Call) -> Outcome<()> {
    call.check()?;
    enter()?;
    backend.queue(call)
}

pub(crate) fn measure(backend: &dyn Backend, query: Query) -> Outcome<usize> {
    enter()?;
    backend.size(query)
}

pub(crate) fn absent(descriptor: usize, name: &str) -> Outcome<()> {
    if descriptor == 0 { Ok(()) } else { Err(Failure::unsupported(format!("a call with {name}"))) }
}

unsafe fn open(
    backend: &dyn Backend,
    library: Library,
    target: *mut usize,
    handle: impl std::any::Any + Send,
) -> Outcome<()> {
    ffi::require(target)?;
    enter()?;
    backend.open(library)?;
    unsafe { crate::registry::create(target, handle) }
}

/// One part of a version, by `libraryPropertyType`.
unsafe fn put_property(version: usize, property: i32, value: *mut i32) -> Outcome<()> {
    let parts = [version / 10_000, version / 100 % 100, version % 100];
    ensure((0..3).contains(&property), || format!("{property} is not a property"))?;
    unsafe { put_int(value, parts[property.unsigned_abs() as usize]) }
}

unsafe fn put_int(target: *mut i32, value: usize) -> Outcome<()> {
    Ok(unsafe { ffi::put(target, value.try_into().unwrap_or(i32::MAX)) }?)
}
