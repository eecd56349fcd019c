//! The driver, which is loaded at its first use, and its devices' contexts.

use std::marker::PhantomData;
use std::sync::OnceLock;

use gpupool_api::{CUcontext, Driver};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::{CudaError, driver_failure, wrong_value};

static DRIVER: OnceLock<Driver> = OnceLock::new();

/// Calls a driver that has been loaded, and gives its own result.
///
/// Every handle passed is owned by a wrapper that outlives the call, and every other pointer is a reference,
/// unless a comment at the call says what keeps it valid.
macro_rules! try_cuda {
    ($call:ident($($argument:expr),* $(,)?)) => {{
        let driver = $crate::device::loaded();
        // SAFETY: by the rule above.
        unsafe { driver.$call($($argument),*) }
    }};
}

/// As [`try_cuda`], with an exception for a failure.
macro_rules! cuda {
    ($call:ident $arguments:tt) => {
        $crate::device::try_cuda!($call $arguments)
            .map_err(|code| $crate::error::driver_failure(stringify!($call), code))
    };
}

pub(crate) use {cuda, try_cuda};

#[inline]
pub fn loaded() -> &'static Driver {
    DRIVER.get().expect("every handle comes from a loaded driver")
}

/// Loads and initialises the driver, unless that has been done.
pub fn start(py: Python<'_>) -> PyResult<()> {
    if DRIVER.get().is_some() {
        return Ok(());
    }
    py.detach(|| {
        // SAFETY: this is the name of the CUDA driver.
        let driver = unsafe { Driver::load("libcuda.so.1") }.map_err(|error| {
            CudaError::new_err(format!(
                "{error}. With no NVIDIA driver, start the program with `gpupool run --`"
            ))
        })?;
        // SAFETY: it takes no pointer.
        unsafe { driver.cuInit(0) }.map_err(|code| driver_failure("cuInit", code))?;
        DRIVER.get_or_init(|| driver);
        Ok(())
    })
}

/// The number of devices that this process can use.
#[pyfunction]
pub fn device_count(py: Python<'_>) -> PyResult<i32> {
    start(py)?;
    let mut count = 0;
    cuda!(cuDeviceGetCount(&mut count))?;
    Ok(count)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context {
    handle: CUcontext,
    pub device: i32,
}

impl Context {
    /// A device's primary context, which Numba, cuda.core and the CUDA runtime use too. It is never released.
    pub fn primary(py: Python<'_>, device: i32) -> PyResult<Self> {
        static RETAINED: Mutex<Vec<Context>> = Mutex::new(Vec::new());
        if let Some(context) = RETAINED.lock().iter().find(|context| context.device == device) {
            return Ok(*context);
        }
        let count = device_count(py)?;
        if !(0..count).contains(&device) {
            return Err(wrong_value(format!(
                "there is no device {device}: this process has {count}"
            )));
        }
        let (mut handle, mut id) = (CUcontext::NULL, 0);
        cuda!(cuDeviceGet(&mut id, device))?;
        py.detach(|| cuda!(cuDevicePrimaryCtxRetain(&mut handle, id)))?;
        let context = Self { handle, device };
        RETAINED.lock().push(context);
        Ok(context)
    }

    /// The primary context of the thread's current device, or else of device 0.
    pub fn default(py: Python<'_>) -> PyResult<Self> {
        start(py)?;
        let mut device = 0;
        Self::primary(py, try_cuda!(cuCtxGetDevice(&mut device)).map_or(0, |()| device))
    }

    /// A context that another library keeps alive.
    pub fn foreign(handle: CUcontext) -> PyResult<Self> {
        let mut context = Self { handle, device: 0 };
        let _current = context.enter()?;
        cuda!(cuCtxGetDevice(&mut context.device))?;
        Ok(context)
    }

    /// Makes it current until the result is dropped.
    #[inline]
    pub fn enter(self) -> PyResult<Current> {
        let mut current = CUcontext::NULL;
        cuda!(cuCtxGetCurrent(&mut current))?;
        let pushed = current != self.handle;
        if pushed {
            cuda!(cuCtxPushCurrent_v2(self.handle))?;
        }
        Ok(Current { pushed, _this_thread: PhantomData })
    }

    /// Lets copies between the two go directly, where the hardware can. They work either way.
    pub fn connect(self, py: Python<'_>, peer: Self) -> PyResult<()> {
        static TRIED: Mutex<Vec<(Context, Context)>> = Mutex::new(Vec::new());
        if self.device == peer.device || TRIED.lock().contains(&(self, peer)) {
            return Ok(());
        }
        TRIED.lock().push((self, peer));
        py.detach(|| {
            let (_current, mut is_possible) = (self.enter()?, 0);
            cuda!(cuDeviceCanAccessPeer(&mut is_possible, self.device, peer.device))?;
            if is_possible != 0 {
                _ = try_cuda!(cuCtxEnablePeerAccess(peer.handle, 0));
            }
            Ok(())
        })
    }
}

pub struct Current {
    pushed: bool,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            _ = try_cuda!(cuCtxPopCurrent_v2(&mut CUcontext(0)));
        }
    }
}
