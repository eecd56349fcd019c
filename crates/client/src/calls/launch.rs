//! Kernel launches. All that could make one fail is checked here, since a queued call that fails is sticky.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use gpupool_api::launch::{Shape, pack_arguments};
use gpupool_api::*;
use gpupool_wire::observation::journal::{Activity, MAX_NAME_BYTES};
use gpupool_wire::session::{Launch, Work};

use crate::code::Launchable;
use crate::context::{Context, with_stack};
use crate::forward;
use crate::graph::{Task, capture};
use crate::handles::handle;
use crate::observer;
use crate::session::{Session, session};
use crate::stream::Stream;

type Arguments = *mut *mut c_void;

unsafe fn launch(
    function: CUfunction,
    shape: Shape,
    stream: CUstream,
    attributes: Vec<(u32, [u32; 4])>,
    params: Arguments,
    extra: Arguments,
) -> CudaResult<()> {
    let session = session()?;
    let stream = session.stream(stream)?;
    let launchable = session.launchable(&stream.context, function)?;
    match shape.check(&launchable.limits) {
        // Then it is the kernel's declared bound that the block exceeds.
        Err(CudaError::LAUNCH_OUT_OF_RESOURCES)
            if has_registers(session, &stream.context, &launchable, &shape) == Ok(true) =>
        {
            return Err(CudaError::INVALID_VALUE);
        }
        outcome => outcome?,
    }
    for &(attribute, value) in &attributes {
        match attribute {
            CU_LAUNCH_ATTRIBUTE_COOPERATIVE if value[0] != 0 => {
                check_resident(session, &stream, CUfunction(handle(launchable.function)), &shape)?;
            }
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                check_cluster(session, &stream.context, &value[..3], &shape)?
            }
            _ => {}
        }
    }
    let mut arguments = Vec::new();
    unsafe { pack_arguments(&launchable.signature.layout, params, extra, &mut arguments) }?;
    session.expose_arguments(&arguments, &stream.context)?;
    let Shape { grid, block, dynamic_shared_bytes } = shape;
    let launch = Launch {
        function: launchable.function,
        grid,
        block,
        dynamic_shared_bytes,
        attributes,
        arguments: arguments.into(),
    };
    let is_captured = capture(&stream, || Task::Kernel(function, launch.clone()))?;
    if is_captured { Ok(()) } else { start_kernel(session, &stream, &launchable, launch) }
}

/// Sends a launch that has been checked.
pub fn start_kernel(
    session: &'static Session,
    stream: &Arc<Stream>,
    launchable: &Launchable,
    launch: Launch,
) -> CudaResult<()> {
    let Launch { grid, block, .. } = launch;
    let name = launchable.signature.name.to_bytes();
    let activity = || Activity::Kernel {
        name: String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]),
        grid,
        block,
    };
    let send = || session.enqueue_weighing(stream, launch.arguments.len(), || Work::Launch(launch));
    session
        .traced(stream, activity, || session.with_mirrors(stream, send))
        .map(|()| observer::count(|tally| &tally.kernels_launched, 1))
}

/// Whether a block's registers fit. A thread gets them in eights, and a block in groups of four warps.
fn has_registers(
    session: &Session,
    context: &Context,
    launchable: &Launchable,
    shape: &Shape,
) -> CudaResult<bool> {
    let (mut each, function): (i32, _) = (0, CUfunction(handle(launchable.function)));
    unsafe { super::cuFuncGetAttribute(&raw mut each, CU_FUNC_ATTRIBUTE_NUM_REGS, function) }?;
    let all = session.devices()[context.ordinal]
        .attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK)?;
    let needed = u64::from(each.cast_unsigned()).next_multiple_of(8)
        * shape.threads_per_block().next_multiple_of(128);
    Ok(needed <= u64::from(all.cast_unsigned()))
}

/// A cooperative grid must fit on the device all at once.
fn check_resident(
    session: &Session,
    stream: &Stream,
    function: CUfunction,
    shape: &Shape,
) -> CudaResult<()> {
    let context = &stream.context;
    let threads = shape.threads_per_block().try_into().map_err(|_| CudaError::INVALID_VALUE)?;
    let mut blocks = 0;
    with_stack(|stack| stack.push(context.handle))?;
    let shared = shape.dynamic_shared_bytes as usize;
    let asked = unsafe {
        forward::cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &raw mut blocks,
            function,
            threads,
            shared,
        )
    };
    with_stack(Vec::pop).and(asked)?;
    let multiprocessors =
        session.devices()[context.ordinal].attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let own = stream.green.as_ref().map(|green| green.resource.fields[0]);
    let resident = u64::from(blocks.cast_unsigned())
        * u64::from(own.unwrap_or(multiprocessors.cast_unsigned()));
    if shape.blocks() <= resident { Ok(()) } else { Err(CudaError::COOPERATIVE_LAUNCH_TOO_LARGE) }
}

fn check_cluster(
    session: &Session,
    context: &Context,
    cluster: &[u32],
    shape: &Shape,
) -> CudaResult<()> {
    let supported =
        session.devices()[context.ordinal].attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0;
    if !supported && cluster != [1; 3] {
        return Err(export::refuse("a launch in clusters on this device"));
    }
    let divides = shape.grid.iter().zip(cluster).all(|(blocks, size)| blocks.is_multiple_of(*size));
    if divides { Ok(()) } else { Err(CudaError::INVALID_CLUSTER_SIZE) }
}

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
    params: Arguments,
    extra: Arguments,
) -> CudaResult<()> {
    let shape = Shape {
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        dynamic_shared_bytes,
    };
    unsafe { launch(function, shape, stream, Vec::new(), params, extra) }
}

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
    params: Arguments,
) -> CudaResult<()> {
    let shape = Shape {
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        dynamic_shared_bytes,
    };
    let attributes = vec![(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, [1, 0, 0, 0])];
    unsafe { launch(function, shape, stream, attributes, params, std::ptr::null_mut()) }
}

pub unsafe fn cuLaunchKernelEx(
    config: *const CUlaunchConfig,
    function: CUfunction,
    params: Arguments,
    extra: Arguments,
    default: CUstream,
) -> CudaResult<()> {
    let config = unsafe { ffi::get(config) }?;
    let given = unsafe { ffi::slice(config.attrs, config.numAttrs as usize) }?;
    let mut attributes: Vec<(u32, [u32; 4])> = Vec::new();
    for attribute in given.iter().filter(|attribute| attribute.id != CU_LAUNCH_ATTRIBUTE_IGNORE) {
        let ints = Launch::carries(attribute.id)
            .ok_or_else(|| export::refuse(&format!("launch attribute {}", attribute.id)))?;
        attributes.retain(|(earlier, _)| *earlier != attribute.id);
        attributes.push((
            attribute.id,
            std::array::from_fn(|index| if index < ints { attribute.int(index) } else { 0 }),
        ));
    }
    unsafe {
        launch(
            function,
            Shape::from(&config),
            config.hStream.or(default),
            attributes,
            params,
            extra,
        )
    }
}
