//! Launches of kernels, at once or as a graph's nodes.

use std::cell::RefCell;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use gpupool_api::*;

use crate::driver::driver;
use crate::error::{self, Own};
use crate::function::{self, with_kernel};
use crate::structs::{cudaKernelNodeParams, cudaLaunchConfig_t, dim3};
use crate::{context, registry};

type Arguments = *mut *mut c_void;

/// How deeply launches may be nested in the arguments of other launches.
const MAX_NESTING: usize = 16;

/// What stands between `<<<` and `>>>`.
type Configuration = (dim3, dim3, usize, CUstream);

thread_local! {
    /// An array has no destructor, so this works in a program's exit handlers too.
    static PENDING: RefCell<([Option<Configuration>; MAX_NESTING], usize)> =
        const { RefCell::new(([None; MAX_NESTING], 0)) };
}

pub fn push(grid: dim3, block: dim3, shared_bytes: usize, stream: CUstream) -> c_uint {
    error::guard(|| {
        PENDING.with_borrow_mut(|(stack, depth)| {
            let too_deep = || error::refuse("a launch in the arguments of 16 other launches");
            *stack.get_mut(*depth).ok_or_else(too_deep)? =
                Some((grid, block, shared_bytes, stream));
            *depth += 1;
            Ok(())
        })
    })
}

pub unsafe fn pop(
    grid: *mut dim3,
    block: *mut dim3,
    shared_bytes: *mut usize,
    stream: *mut CUstream,
) -> CudaResult<()> {
    let top = PENDING.with_borrow_mut(|(stack, depth)| {
        *depth = depth.checked_sub(1)?;
        stack[*depth].take()
    });
    let top = top.ok_or(Own::MissingConfiguration)?;
    unsafe {
        ffi::put(grid, top.0)?;
        ffi::put(block, top.1)?;
        ffi::put(shared_bytes, top.2)?;
        ffi::put(stream, top.3)
    }
}

/// nvcc's code asks once, ignores a failure, and uses the answer only to launch. So the answer is the host function
/// itself, and each launch reports what is wrong with it.
pub unsafe fn name_kernel(kernel: *mut *const c_void, stub: *const c_void) -> CudaResult<()> {
    unsafe { ffi::put(kernel, stub) }
}

/// Whether the current device allows a launch of these dimensions.
fn fits(grid: dim3, block: dim3) -> CudaResult<bool> {
    let device = context::current_device()?;
    let threads = block.x.saturating_mul(block.y).saturating_mul(block.z);
    let sizes = [threads, block.x, block.y, block.z, grid.x, grid.y, grid.z];
    // The seven limits have consecutive numbers.
    for (size, attribute) in sizes.into_iter().zip(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK..) {
        let mut most = 0;
        unsafe { driver()?.cuDeviceGetAttribute(&raw mut most, attribute, device) }?;
        if !(1..=most.cast_unsigned()).contains(&size) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The runtime tells bad dimensions from other bad values, which the driver does not.
fn start(
    function: *const c_void,
    (grid, block, shared_bytes, stream): Configuration,
    launch: impl FnOnce(&Driver, CUfunction, c_uint) -> CudaResult<()>,
) -> CudaResult<()> {
    let shared_bytes = shared_bytes.try_into().map_err(|_| CudaError::INVALID_VALUE)?;
    // The driver would run the kernel on the stream's device, which is right only for one given by its handle.
    if context::is_elsewhere(stream)? && registry::kernel(function)?.is_some() {
        return Err(CudaError::INVALID_HANDLE);
    }
    match with_kernel(function, |kernel| launch(driver()?, CUfunction(kernel.0), shared_bytes)) {
        Err(CudaError::INVALID_VALUE) if !fits(grid, block)? => {
            Err(Own::InvalidConfiguration.into())
        }
        result => result,
    }
}

pub unsafe fn plain(
    function: *const c_void,
    grid: dim3,
    block: dim3,
    arguments: Arguments,
    shared_bytes: usize,
    stream: CUstream,
) -> CudaResult<()> {
    let (dim3 { x, y, z }, dim3 { x: u, y: v, z: w }) = (grid, block);
    start(function, (grid, block, shared_bytes, stream), |driver, function, shared| unsafe {
        driver.cuLaunchKernel(function, x, y, z, u, v, w, shared, stream, arguments, null_mut())
    })
}

pub unsafe fn cooperative(
    function: *const c_void,
    grid: dim3,
    block: dim3,
    arguments: Arguments,
    shared_bytes: usize,
    stream: CUstream,
) -> CudaResult<()> {
    let (dim3 { x, y, z }, dim3 { x: u, y: v, z: w }) = (grid, block);
    start(function, (grid, block, shared_bytes, stream), |driver, function, shared| unsafe {
        driver.cuLaunchCooperativeKernel(function, x, y, z, u, v, w, shared, stream, arguments)
    })
}

pub unsafe fn with_attributes(
    config: *const cudaLaunchConfig_t,
    function: *const c_void,
    arguments: Arguments,
    default: CUstream,
) -> CudaResult<()> {
    let config = unsafe { ffi::get(config) }?;
    let cudaLaunchConfig_t { grid, block, shared_bytes, stream, .. } = config;
    start(function, (grid, block, shared_bytes, stream), |driver, function, shared_bytes| {
        let config = CUlaunchConfig {
            gridDimX: grid.x,
            gridDimY: grid.y,
            gridDimZ: grid.z,
            blockDimX: block.x,
            blockDimY: block.y,
            blockDimZ: block.z,
            sharedMemBytes: shared_bytes,
            hStream: stream.or(default),
            attrs: config.attributes,
            numAttrs: config.attribute_count,
        };
        unsafe { driver.cuLaunchKernelEx(&raw const config, function, arguments, null_mut()) }
    })
}

pub unsafe fn node(given: *const cudaKernelNodeParams) -> CudaResult<CUDA_KERNEL_NODE_PARAMS> {
    let given = unsafe { ffi::get(given) }?;
    Ok(CUDA_KERNEL_NODE_PARAMS {
        func: function::find(given.function)?,
        gridDimX: given.grid.x,
        gridDimY: given.grid.y,
        gridDimZ: given.grid.z,
        blockDimX: given.block.x,
        blockDimY: given.block.y,
        blockDimZ: given.block.z,
        sharedMemBytes: given.shared_bytes,
        kernelParams: given.arguments,
        extra: given.extra,
        ..Default::default()
    })
}

pub unsafe fn instantiate(
    executable: *mut CUgraphExec,
    graph: CUgraph,
    params: *mut CUDA_GRAPH_INSTANTIATE_PARAMS,
    default: CUstream,
) -> CudaResult<()> {
    unsafe {
        match default {
            CUstream::PER_THREAD => {
                call!(cuGraphInstantiateWithParams "_ptsz" (executable, graph, params))
            }
            _ => driver()?.cuGraphInstantiateWithParams(executable, graph, params),
        }
    }
}
