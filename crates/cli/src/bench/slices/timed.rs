//! The default command: a job too small for a whole GPU, whose kernels sleep instead of computing.
//! Copies of it therefore contend for a software device and not for this machine's cores.

use std::time::Duration;
use std::{ptr, thread};

use gpupool_api::ffi::made;
use gpupool_api::{CUstream, CudaResult, Driver};

use crate::Failure;
use crate::bench::sleeper;

const STEPS: u32 = 10;
/// Eight such blocks fill an SM, so the grid fills 28: a quarter of an A100.
const BLOCKS: u32 = 224;
const THREADS: u32 = 256;
const BLOCK_TIME: Duration = Duration::from_millis(40);
const HOST_TIME: Duration = Duration::from_millis(10);
const BYTES: usize = 2 << 20;

pub fn run() -> Result<(), Failure> {
    // SAFETY: `gpupool run` has put a CUDA driver under this name.
    let cuda = unsafe { Driver::load("libcuda.so.1") }?;
    Ok(steps(&cuda).map_err(|error| format!("the timed kernels failed: {error}"))?)
}

fn steps(cuda: &Driver) -> CudaResult<()> {
    let mut nanos = u64::try_from(BLOCK_TIME.as_nanos()).unwrap_or(u64::MAX);
    let mut padding = sleeper::PADDING;
    let mut parameters = [(&raw mut nanos).cast(), padding.as_mut_ptr().cast()];
    // SAFETY: each pointer is to a live local or a string of the type and size that its call
    // expects, and `parameters` are those of the kernel.
    unsafe {
        cuda.cuInit(0)?;
        let device = made(|out| cuda.cuDeviceGet(out, 0))?;
        cuda.cuCtxSetCurrent(made(|out| cuda.cuDevicePrimaryCtxRetain(out, device))?)?;
        let module = made(|out| cuda.cuModuleLoadData(out, sleeper::PTX.as_ptr().cast()))?;
        let kernel = made(|out| cuda.cuModuleGetFunction(out, module, sleeper::NAME.as_ptr()))?;
        made(|out| cuda.cuMemAlloc_v2(out, BYTES))?;
        for _ in 0..STEPS {
            let (stream, parameters) = (CUstream::NULL, parameters.as_mut_ptr());
            cuda.cuLaunchKernel(
                kernel,
                BLOCKS,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                parameters,
                ptr::null_mut(),
            )?;
            cuda.cuCtxSynchronize()?;
            thread::sleep(HOST_TIME);
        }
    }
    Ok(())
}
