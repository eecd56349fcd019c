//! The driver's objects, each freed when it is dropped.
//!
//! A device address is only a number here: the driver checks it, and a wrong one is its error.

mod kernel_stream;
mod owned;
mod stream;

use std::ptr;
use std::sync::{Arc, OnceLock};

use gpupool_api::*;

pub use self::kernel_stream::KernelStream;
pub use self::owned::{Event, Memory, Module, Owned};
pub use self::stream::Stream;
use crate::error::{Code, Result};

pub type Export = [u8; 64];

/// The driver that the program has loaded, or would load.
pub fn driver() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
    // SAFETY: that name is the CUDA driver's.
    let load = || unsafe { Driver::load("libcuda.so.1") }.map_err(|why| Code::System.because(why));
    DRIVER.get_or_init(load).as_ref().map_err(Clone::clone)
}

/// The value that a call writes through a pointer.
fn made<T: Default>(call: impl FnOnce(*mut T) -> CudaResult<()>) -> Result<T> {
    Ok(gpupool_api::ffi::made(call)?)
}

fn size(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

pub struct Context {
    cuda: &'static Driver,
    handle: CUcontext,
    pub device: CUdevice,
    owner: Owner,
}

enum Owner {
    Program,
    Retained,
    Library,
}

impl Context {
    /// The calling thread's, or with none device 0's primary context, as in the CUDA runtime.
    pub fn current() -> Result<Arc<Self>> {
        let cuda = driver()?;
        // SAFETY: each pointer is to a live local.
        unsafe {
            cuda.cuInit(0)?;
            let handle: CUcontext = made(|out| cuda.cuCtxGetCurrent(out))?;
            if handle.is_null() {
                return Self::primary(0);
            }
            Ok(Arc::new(Self {
                cuda,
                handle,
                device: made(|out| cuda.cuCtxGetDevice(out))?,
                owner: Owner::Program,
            }))
        }
    }

    pub fn primary(ordinal: i32) -> Result<Arc<Self>> {
        let cuda = driver()?;
        // SAFETY: each pointer is to a live local.
        unsafe {
            cuda.cuInit(0)?;
            let count = made(|out| cuda.cuDeviceGetCount(out))?;
            if !(0..count).contains(&ordinal) {
                return Err(Code::InvalidArgument
                    .because(format_args!("there is no device {ordinal}; {count} are visible")));
            }
            let device = made(|out| cuda.cuDeviceGet(out, ordinal))?;
            let handle = made(|out| cuda.cuDevicePrimaryCtxRetain(out, device))?;
            Ok(Arc::new(Self { cuda, handle, device, owner: Owner::Retained }))
        }
    }

    /// A new context on the same device, which shares no hardware queue with this one.
    pub fn sibling(&self) -> Result<Arc<Self>> {
        let (cuda, device) = (self.cuda, self.device);
        // SAFETY: each pointer is to a live local.
        unsafe {
            let handle = made(|out| cuda.cuCtxCreate_v2(out, 0, device))?;
            made(|out| cuda.cuCtxPopCurrent_v2(out))?;
            Ok(Arc::new(Self { cuda, handle, device, owner: Owner::Library }))
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        self.handle == other.handle
    }

    /// Makes it current until the result is dropped. Meanwhile another stream's capture forbids
    /// nothing, as the library keeps its own books on what is captured.
    pub fn enter(&self) -> Result<Entered> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live local.
        unsafe {
            self.cuda.cuCtxPushCurrent_v2(self.handle)?;
            let _ = self.cuda.cuThreadExchangeStreamCaptureMode(&raw mut mode);
        }
        Ok(Entered { cuda: self.cuda, mode })
    }

    /// Each visible device's ordinal and UUID, and whether this one can reach its memory.
    pub fn neighbours(&self) -> Result<Vec<Neighbour>> {
        let cuda = self.cuda;
        // SAFETY: each pointer is to a live local.
        unsafe {
            let describe = |ordinal| {
                let device = made(|out| cuda.cuDeviceGet(out, ordinal))?;
                let mut uuid = CUuuid { bytes: [0; 16] };
                cuda.cuDeviceGetUuid_v2(&raw mut uuid, device)?;
                let is_own = device == self.device;
                let is_near = is_own
                    || made(|out| cuda.cuDeviceCanAccessPeer(out, self.device, device))? != 0;
                Ok(Neighbour { ordinal, uuid: uuid.bytes, is_own, is_near })
            };
            (0..made(|out| cuda.cuDeviceGetCount(out))?).map(describe).collect()
        }
    }

    /// Lets this context's engines and kernels reach the other's memory, and says whether they do.
    pub fn reach(&self, other: &Self) -> Result<bool> {
        let _entered = self.enter()?;
        // SAFETY: it takes no pointer.
        let enabled = unsafe { self.cuda.cuCtxEnablePeerAccess(other.handle, 0) };
        Ok(self.device == other.device
            || matches!(enabled, Ok(()) | Err(CudaError::PEER_ACCESS_ALREADY_ENABLED)))
    }

    /// Whether the driver knows of memory at `address`. The context must be current.
    pub fn knows(&self, address: u64) -> bool {
        self.attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address).is_some()
    }

    /// The number of the allocation that holds `address`, which no later one has.
    pub fn allocation(&self, address: u64) -> Option<u64> {
        self.attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address)
    }

    /// Whether a buffer that starts at `first` can reach to `last`. Mapped memory may be of many pieces.
    pub fn spans(&self, first: u64, last: u64) -> bool {
        let is_plain = CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
        self.knows(last)
            && (self.allocation(first) == self.allocation(last)
                || self.attribute(is_plain, first) != Some(1))
    }

    fn attribute(&self, kind: CUpointer_attribute, address: u64) -> Option<u64> {
        // SAFETY: none of those that are asked for has more than 64 bits.
        made(|out: *mut u64| unsafe { self.cuda.cuPointerGetAttribute(out.cast(), kind, address) })
            .ok()
    }

    /// The handle of the allocation that holds `address`, and the offset in it.
    pub fn export(&self, address: u64) -> Result<(Export, u64)> {
        let _entered = self.enter()?;
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: each pointer is to a live local, or is optional and null.
        unsafe {
            let base =
                made(|out| self.cuda.cuMemGetAddressRange_v2(out, ptr::null_mut(), address))?;
            self.cuda.cuIpcGetMemHandle(&raw mut handle, base)?;
            Ok((handle.reserved, address - base))
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the library's own hold on the context ends here.
        let _ = unsafe {
            match self.owner {
                Owner::Program => Ok(()),
                Owner::Retained => self.cuda.cuDevicePrimaryCtxRelease_v2(self.device),
                Owner::Library => self.cuda.cuCtxDestroy_v2(self.handle),
            }
        };
    }
}

pub struct Neighbour {
    pub ordinal: i32,
    pub uuid: [u8; 16],
    pub is_own: bool,
    pub is_near: bool,
}

pub struct Entered {
    cuda: &'static Driver,
    mode: CUstreamCaptureMode,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: each pointer is to a live value.
        unsafe {
            let _ = self.cuda.cuThreadExchangeStreamCaptureMode(&raw mut self.mode);
            let _ = made(|out| self.cuda.cuCtxPopCurrent_v2(out));
        }
    }
}
