//! Launches of kernels and of host functions.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use gpupool_api::export::refuse;
use gpupool_api::launch::{Shape, pack_arguments};
use gpupool_api::*;

use super::valid;
use crate::driver::driver;
use crate::graph::{Task, capture};
use crate::module::Function;
use crate::pages::pointer;
use crate::work::{KernelLaunch, Work};
use crate::{attributes, current};

/// `CU_HOST_TASK_SPINWAIT`, the last of the ways in which a host function's thread may be asked to
/// wait.
const LAST_HOST_TASK_MODE: c_uint = 1;

unsafe fn launch(
    handle: CUfunction,
    shape: Shape,
    stream: CUstream,
    options: &[CUlaunchAttribute],
    (arguments, extra): (*mut *mut c_void, *mut *mut c_void),
) -> CudaResult<()> {
    let stream = current::healthy_stream(stream)?;
    let context = &stream.context;
    let function = Function::resolve(context.driver, handle, || Ok(context.clone()))?;
    if function.context.id != context.id {
        return Err(CudaError::INVALID_HANDLE);
    }
    let mut cooperative = false;
    for option in options {
        match option.id {
            CU_LAUNCH_ATTRIBUTE_COOPERATIVE => cooperative = option.int(0) != 0,
            _ => check_hint(option)?,
        }
    }

    let (entry, settings, model) = (&function.entry, function.settings(), context.driver.model());
    shape.check(&attributes::limits(entry, settings))?;
    valid(entry.info().required_threads.is_none_or(|block| block == shape.block))?;
    let threads = shape.block.iter().product();
    let resident = attributes::resident_blocks(
        model,
        entry,
        settings,
        threads,
        shape.dynamic_shared_bytes.into(),
    );
    if resident == 0 {
        return Err(CudaError::LAUNCH_OUT_OF_RESOURCES);
    }
    if cooperative && shape.blocks() > u64::from(resident * stream.multiprocessors()) {
        return Err(CudaError::COOPERATIVE_LAUNCH_TOO_LARGE);
    }
    let mut parameters = Vec::new();
    // SAFETY: the caller's arguments, for this kernel.
    unsafe { pack_arguments(&entry.layout, arguments, extra, &mut parameters) }?;
    entry.compile()?;
    if function.kernel.allocates() {
        context.open_heap()?;
    }
    let kernel = function.kernel.clone();
    let launch = KernelLaunch { kernel, shape, parameters, cooperative, resident };
    if !capture(&stream, || Task::Kernel(function.handle, launch.clone()))? {
        stream.submit(Work::Kernel(launch));
    }
    Ok(())
}

/// Accepts the attributes that cannot change what a kernel computes, or that a device is free to
/// ignore.
fn check_hint(option: &CUlaunchAttribute) -> CudaResult<()> {
    match option.id {
        CU_LAUNCH_ATTRIBUTE_IGNORE
        | CU_LAUNCH_ATTRIBUTE_PRIORITY
        | CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
        | CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
        | CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        | CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP
        | CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN
        | CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        | CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING => Ok(()),
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION | CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION => {
            if (0..3).all(|axis| option.int(axis) <= 1) {
                Ok(())
            } else {
                Err(refuse("a launch of clusters on the software device"))
            }
        }
        id @ ..=CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE => {
            Err(refuse(&format!("launch attribute {id}")))
        }
        _ => Err(CudaError::INVALID_VALUE),
    }
}

#[expect(clippy::too_many_arguments, reason = "NVIDIA's signature")]
pub unsafe fn cuLaunchKernel(
    function: CUfunction,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_shared_bytes: c_uint,
    stream: CUstream,
    arguments: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> CudaResult<()> {
    let shape = Shape {
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        dynamic_shared_bytes,
    };
    // SAFETY: the caller's arguments.
    unsafe { launch(function, shape, stream, &[], (arguments, extra)) }
}

#[expect(clippy::too_many_arguments, reason = "NVIDIA's signature")]
pub unsafe fn cuLaunchCooperativeKernel(
    function: CUfunction,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_shared_bytes: c_uint,
    stream: CUstream,
    arguments: *mut *mut c_void,
) -> CudaResult<()> {
    let cooperative = CUlaunchAttribute::new(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, [1, 0, 0, 0]);
    let shape = Shape {
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        dynamic_shared_bytes,
    };
    // SAFETY: the caller's arguments.
    unsafe { launch(function, shape, stream, &[cooperative], (arguments, null_mut())) }
}

pub unsafe fn cuLaunchKernelEx(
    config: *const CUlaunchConfig,
    function: CUfunction,
    arguments: *mut *mut c_void,
    extra: *mut *mut c_void,
    default: CUstream,
) -> CudaResult<()> {
    driver()?;
    // SAFETY: the caller's pointers.
    unsafe {
        let config = ffi::get(config)?;
        let options = ffi::slice(config.attrs, config.numAttrs as usize)?;
        launch(
            function,
            Shape::from(&config),
            config.hStream.or(default),
            options,
            (arguments, extra),
        )
    }
}

pub unsafe fn cuLaunchHostFunc(
    stream: CUstream,
    function: CUhostFn,
    data: *mut c_void,
) -> CudaResult<()> {
    // SAFETY: the caller's function and its data.
    unsafe { cuLaunchHostFunc_v2(stream, function, data, 0) }
}

pub unsafe fn cuLaunchHostFunc_v2(
    stream: CUstream,
    function: CUhostFn,
    data: *mut c_void,
    mode: c_uint,
) -> CudaResult<()> {
    let stream = current::healthy_stream(stream)?;
    valid(mode <= LAST_HOST_TASK_MODE)?;
    let (function, data) =
        (function.ok_or(CudaError::INVALID_VALUE)?, data.expose_provenance() as u64);
    if !capture(&stream, || Task::Host(function, data))? {
        stream.submit(Work::host_function(function, data));
    }
    Ok(())
}

pub unsafe fn cuStreamAddCallback(
    handle: CUstream,
    callback: CUstreamCallback,
    data: *mut c_void,
    flags: c_uint,
) -> CudaResult<()> {
    let stream = current::healthy_stream(handle)?;
    valid(flags == 0)?;
    let (callback, data) =
        (callback.ok_or(CudaError::INVALID_VALUE)?, data.expose_provenance() as u64);
    let named = if stream.is_legacy { CUstream::NULL } else { handle };
    // SAFETY: the caller's function, with its own data.
    let call = move |status: CudaResult<()>| unsafe {
        callback(named, status.err().map_or(0, CudaError::code), pointer(data))
    };
    stream.submit(Work::Host(Box::new(call)));
    Ok(())
}
