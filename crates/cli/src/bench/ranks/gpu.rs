//! One rank's device. What it makes lasts as long as the process.

use std::ffi::{CStr, c_void};
use std::ptr;

use gpupool_api::ffi::made;
use gpupool_api::*;

use crate::Failure;

#[derive(Clone, Copy)]
pub struct Gpu {
    cuda: &'static Driver,
    pub ordinal: i32,
    device: CUdevice,
    context: CUcontext,
}

/// A kernel, and how it is launched.
pub struct Launch {
    pub kernel: CUfunction,
    pub grid: [u32; 2],
    pub block: [u32; 2],
    pub shared_bytes: u32,
}

impl Gpu {
    /// Starts the driver, and says how many devices it has.
    pub fn driver() -> Result<(&'static Driver, usize), Failure> {
        // SAFETY: that name is the CUDA driver's, and `out` is a live local.
        unsafe {
            let cuda: &Driver = Box::leak(Box::new(Driver::load("libcuda.so.1")?));
            cuda.cuInit(0).map_err(|error| format!("cannot start the driver: {error}"))?;
            Ok((cuda, made(|out| cuda.cuDeviceGetCount(out))?.try_into()?))
        }
    }

    pub fn open(cuda: &'static Driver, ordinal: usize) -> Result<Self, Failure> {
        let ordinal = ordinal.try_into()?;
        // SAFETY: each pointer is to a live local.
        unsafe {
            let device = made(|out| cuda.cuDeviceGet(out, ordinal))?;
            let context = made(|out| cuda.cuDevicePrimaryCtxRetain(out, device))?;
            Ok(Self { cuda, ordinal, device, context })
        }
    }

    /// Makes its context the current one.
    pub fn enter(self) -> CudaResult<&'static Driver> {
        // SAFETY: it takes no pointer.
        unsafe { self.cuda.cuCtxSetCurrent(self.context) }.map(|()| self.cuda)
    }

    pub fn name(self) -> Result<String, Failure> {
        let mut name = [0_u8; 256];
        // SAFETY: the array is longer than that.
        unsafe { self.cuda.cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device) }?;
        Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned())
    }

    pub fn attribute(self, which: CUdevice_attribute) -> Result<u32, Failure> {
        // SAFETY: `out` is a live local.
        let value = made(|out| unsafe { self.cuda.cuDeviceGetAttribute(out, which, self.device) })?;
        Ok(value.try_into()?)
    }

    /// Where peer access is absent, copies still work.
    pub fn reach(self, other: Self) -> CudaResult<()> {
        // SAFETY: it takes no pointer.
        let _ = unsafe { self.enter()?.cuCtxEnablePeerAccess(other.context, 0) };
        Ok(())
    }

    pub fn stream(self, is_urgent: bool) -> CudaResult<CUstream> {
        let cuda = self.enter()?;
        // SAFETY: each pointer is to a live local, or is optional and null.
        unsafe {
            let greatest = made(|out| cuda.cuCtxGetStreamPriorityRange(ptr::null_mut(), out))?;
            let priority = if is_urgent { greatest } else { 0 };
            made(|out| cuda.cuStreamCreateWithPriority(out, CU_STREAM_NON_BLOCKING, priority))
        }
    }

    /// A stream on the SMs that are left when the library takes so many, and the sizes of both parts.
    pub fn stream_on_the_rest(self, sms: u32) -> CudaResult<(CUstream, [u32; 2])> {
        let (cuda, device, mut groups) = (self.enter()?, self.device, 1);
        let mut rest = CUdevResource::default();
        // SAFETY: each pointer is to a live local, and there is room for one group.
        unsafe {
            let all =
                made(|out| cuda.cuDeviceGetDevResource(device, out, CU_DEV_RESOURCE_TYPE_SM))?;
            let taken = made(|out| {
                let (groups, rest) = (&raw mut groups, &raw mut rest);
                cuda.cuDevSmResourceSplitByCount(out, groups, &raw const all, rest, 0, sms)
            })?;
            let part = made(|out| cuda.cuDevResourceGenerateDesc(out, &raw mut rest, 1))?;
            let green =
                made(|out| cuda.cuGreenCtxCreate(out, part, device, CU_GREEN_CTX_DEFAULT_STREAM))?;
            let stream =
                made(|out| cuda.cuGreenCtxStreamCreate(out, green, CU_STREAM_NON_BLOCKING, 0))?;
            Ok((stream, [taken.sm.smCount, rest.sm.smCount]))
        }
    }

    pub fn allocate(self, bytes: u64) -> Result<u64, Failure> {
        let (cuda, size) = (self.enter()?, bytes.max(1).try_into()?);
        // SAFETY: `out` is a live local.
        let address = made(|out| unsafe { cuda.cuMemAlloc_v2(out, size) });
        Ok(address.map_err(|error| format!("cannot allocate {bytes} bytes: {error}"))?)
    }

    /// New memory that holds `pattern` over and over.
    pub fn tiled(self, pattern: &[u8], bytes: u64) -> Result<u64, Failure> {
        let (address, cuda) = (self.allocate(bytes)?, self.enter()?);
        for offset in (0..bytes).step_by(pattern.len()) {
            let size = pattern.len().min((bytes - offset).try_into()?);
            // SAFETY: the pattern has that many bytes.
            unsafe { cuda.cuMemcpyHtoD_v2(address + offset, pattern.as_ptr().cast(), size) }?;
        }
        // SAFETY: it takes no pointer.
        unsafe { cuda.cuCtxSynchronize() }?;
        Ok(address)
    }

    pub fn download(self, address: u64, bytes: u64) -> Result<Vec<u8>, Failure> {
        let mut found = vec![0; bytes.try_into()?];
        // SAFETY: the vector has that many bytes.
        unsafe { self.enter()?.cuMemcpyDtoH_v2(found.as_mut_ptr().cast(), address, found.len()) }?;
        Ok(found)
    }

    /// Fills it with NaNs, which no result here holds.
    pub fn spoil(self, address: u64, bytes: u64, stream: CUstream) -> Result<(), Failure> {
        let words = (bytes / 4).try_into()?;
        // SAFETY: the address is a device's.
        Ok(unsafe { self.enter()?.cuMemsetD32Async(address, u32::MAX, words, stream) }?)
    }

    pub fn copy(
        self,
        from: u64,
        (peer, to): (Self, u64),
        bytes: u64,
        stream: CUstream,
    ) -> Result<(), Failure> {
        let (cuda, size) = (self.enter()?, bytes.try_into()?);
        // SAFETY: the addresses are devices'.
        Ok(unsafe { cuda.cuMemcpyPeerAsync(to, peer.context, from, self.context, size, stream) }?)
    }

    pub fn kernel(self, ptx: &CStr, name: &CStr, shared_bytes: u32) -> Result<CUfunction, Failure> {
        let (cuda, limit) = (self.enter()?, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
        // SAFETY: both strings end in NUL, and `out` is a live local.
        unsafe {
            let module = made(|out| cuda.cuModuleLoadData(out, ptx.as_ptr().cast()))?;
            let kernel = made(|out| cuda.cuModuleGetFunction(out, module, name.as_ptr()))?;
            cuda.cuFuncSetAttribute(kernel, limit, shared_bytes.try_into()?)?;
            Ok(kernel)
        }
    }

    /// # Safety
    /// There must be one pointer for each of the kernel's parameters, to a value of its size.
    pub unsafe fn launch(
        self,
        &Launch { kernel, grid: [columns, rows], block: [width, height], shared_bytes }: &Launch,
        parameters: &mut [*mut c_void],
        stream: CUstream,
    ) -> CudaResult<()> {
        let (cuda, shared, words) = (self.enter()?, shared_bytes, parameters.as_mut_ptr());
        let extra = ptr::null_mut();
        // SAFETY: the caller's promise.
        unsafe {
            cuda.cuLaunchKernel(
                kernel, columns, rows, 1, width, height, 1, shared, stream, words, extra,
            )
        }
    }

    pub fn wait(self, stream: CUstream) -> CudaResult<()> {
        // SAFETY: it takes no pointer.
        unsafe { self.enter()?.cuStreamSynchronize(stream) }
    }
}
