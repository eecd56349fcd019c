//! The way to the driver: whichever `libcuda.so.1` the process has.

use std::sync::OnceLock;

use gpupool_api::*;

use crate::error::Own;

pub fn driver() -> CudaResult<&'static Driver> {
    static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
    let load = || {
        let loaded = unsafe { Driver::load("libcuda.so.1") };
        loaded.inspect_err(|why| export::say(&format!("{why}; start with `gpupool run`"))).ok()
    };
    DRIVER.get_or_init(load).as_ref().ok_or(Own::InsufficientDriver.into())
}

/// The address of one of the driver's exports, looked up once.
pub fn entry(known: &OnceLock<Option<usize>>, name: &str) -> CudaResult<*const ()> {
    let driver = driver()?;
    let address = known.get_or_init(|| driver.symbol(name).map(<*const ()>::expose_provenance));
    address.map(std::ptr::with_exposed_provenance).ok_or(CudaError::CALL_REQUIRES_NEWER_DRIVER)
}

/// Calls an export of the driver with arguments that have its parameters' representation, whatever their names.
macro_rules! call {
    (@infer $argument:expr) => { _ };
    ($name:ident $($suffix:literal)? ($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let address = $crate::driver::entry(&ADDRESS, concat!(stringify!($name) $(, $suffix)?))?;
        let entry: unsafe extern "C" fn($(call!(@infer $argument)),*) -> CUresult =
            std::mem::transmute(address);
        CudaError::check(entry($($argument),*))
    }};
}

/// Where a copy or a fill takes its place.
#[derive(Clone, Copy)]
pub enum Order {
    /// As the calls without a stream do, in this default stream.
    Blocking(CUstream),
    Queued(CUstream),
}

impl From<CUstream> for Order {
    fn from(stream: CUstream) -> Self {
        Self::Queued(stream)
    }
}

/// Makes whichever of a driver call, its per-thread variant and its asynchronous twin an [`Order`] means.
macro_rules! ordered {
    ($order:expr, $blocking:ident, $queued:ident($($argument:expr),*)) => {
        match $order {
            Order::Blocking(CUstream::PER_THREAD) => call!($blocking "_ptds" ($($argument),*)),
            Order::Blocking(_) => driver()?.$blocking($($argument),*),
            Order::Queued(stream) => driver()?.$queued($($argument,)* stream),
        }
    };
}
