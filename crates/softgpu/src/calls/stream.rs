//! Streams.

use std::ffi::{c_int, c_uint, c_ulonglong};

use gpupool_api::*;

use super::valid;
use crate::current;
use crate::driver::driver;
use crate::graph::{GRAPHS, Task};
use crate::stream::{Point, Stream};

/// Priorities run from 0 to this, and lower numbers are more urgent.
pub(super) const GREATEST_PRIORITY: c_int = -5;

pub(super) fn clamp_priority(priority: c_int) -> c_int {
    priority.clamp(GREATEST_PRIORITY, 0)
}

pub unsafe fn cuStreamCreate(stream: *mut CUstream, flags: c_uint) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { cuStreamCreateWithPriority(stream, flags, 0) }
}

pub unsafe fn cuStreamCreateWithPriority(
    stream: *mut CUstream,
    flags: c_uint,
    priority: c_int,
) -> CudaResult<()> {
    let context = current::healthy()?;
    valid(!stream.is_null() && flags <= CU_STREAM_NON_BLOCKING)?;
    let handle = context.driver.streams.add(match current::green() {
        Some(green) => green.create_stream(flags, clamp_priority(priority)),
        None => Stream::create(&context, flags, clamp_priority(priority)),
    });
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(stream, CUstream(handle)) }
}

/// The stream's queued work still runs.
pub fn cuStreamDestroy_v2(stream: CUstream) -> CudaResult<()> {
    let stream = driver()?.streams.remove(stream.0)?;
    GRAPHS.forget_stream(stream.id as u64);
    stream.context.check()
}

pub unsafe fn cuStreamGetPriority(stream: CUstream, priority: *mut c_int) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(priority, current::stream(stream)?.priority) }
}

pub unsafe fn cuStreamGetFlags(stream: CUstream, flags: *mut c_uint) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(flags, current::stream(stream)?.flags) }
}

pub unsafe fn cuStreamGetId(stream: CUstream, id: *mut c_ulonglong) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(id, current::stream(stream)?.id as u64) }
}

pub unsafe fn cuStreamGetDevice(stream: CUstream, device: *mut CUdevice) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(device, current::stream(stream)?.context.device.ordinal) }
}

pub unsafe fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext) -> CudaResult<()> {
    let stream = current::stream(stream)?;
    let handle = stream.green.as_ref().map_or(stream.context.handle, |green| green.as_context());
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(context, handle) }
}

pub unsafe fn cuStreamGetCtx_v2(
    stream: CUstream,
    context: *mut CUcontext,
    green: *mut CUgreenCtx,
) -> CudaResult<()> {
    let stream = current::stream(stream)?;
    // SAFETY: the caller's pointers.
    unsafe {
        ffi::put_optional(context, stream.context.handle);
        ffi::put_optional(green, stream.green_handle());
    }
    Ok(())
}

pub fn cuStreamWaitEvent(stream: CUstream, handle: CUevent, flags: c_uint) -> CudaResult<()> {
    let (stream, event) = (current::healthy_stream(stream)?, driver()?.events.get(handle.0)?);
    let is_recorded = event.shared.is_some() || event.latest.lock().is_some();
    if !GRAPHS.wait((&stream, handle, flags), is_recorded, || Task::Wait(handle).of(&stream))? {
        event.precede(&stream);
    }
    Ok(())
}

pub fn cuStreamQuery(stream: CUstream) -> CudaResult<()> {
    let stream = current::stream(stream)?;
    // A fault is set before its kernel completes, so looking in this order never misses one.
    let idle = Point::query(&stream.outstanding());
    stream.context.check()?;
    if idle { Ok(()) } else { Err(CudaError::NOT_READY) }
}

pub fn cuStreamSynchronize(stream: CUstream) -> CudaResult<()> {
    let stream = current::stream(stream)?;
    Point::wait_all(&stream.outstanding(), stream.context.spins());
    stream.context.check()
}
