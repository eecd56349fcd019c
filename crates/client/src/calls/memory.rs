//! Plain device memory.

use std::ffi::c_uint;

use gpupool_api::*;

use super::valid;
use crate::forward;
use crate::memory::{Home, Origin, Region};
use crate::session::session;

pub unsafe fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> CudaResult<()> {
    let session = session()?;
    let (mut driver_free, mut capacity) = (0, 0);
    let ask_driver =
        || unsafe { forward::cuMemGetInfo_v2(&raw mut driver_free, &raw mut capacity) };
    let held = session.freed_but_held(session.contexts.working()?.ordinal, ask_driver)?;
    unsafe {
        ffi::put_optional(free, driver_free.saturating_add(held).min(capacity));
        ffi::put_optional(total, capacity);
    }
    Ok(())
}

pub unsafe fn cuMemAlloc_v2(pointer: *mut CUdeviceptr, bytes: usize) -> CudaResult<()> {
    let session = session()?;
    let context = session.contexts.working()?;
    valid(!pointer.is_null() && bytes > 0)?;
    let (heap, home) = (context.device_heap, Home::Device(context.ordinal));
    let address = session.allocate(heap, bytes, &context, None)?;
    session.memory.regions.insert(Region::new(
        address,
        bytes,
        home,
        Some(context),
        Origin::Allocated { heap, flags: 0 },
    ));
    unsafe { ffi::put(pointer, address) }
}

pub unsafe fn cuMemAllocPitch_v2(
    pointer: *mut CUdeviceptr,
    pitch: *mut usize,
    width: usize,
    rows: usize,
    element: c_uint,
) -> CudaResult<()> {
    const PITCH_ALIGNMENT: usize = 512;
    valid(!pitch.is_null() && matches!(element, 4 | 8 | 16))?;
    let row = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(CudaError::OUT_OF_MEMORY)?;
    unsafe { cuMemAlloc_v2(pointer, row.saturating_mul(rows)).and_then(|()| ffi::put(pitch, row)) }
}

/// Whether `cuMemFree` and `cuMemFreeAsync` may be given this.
pub(super) fn is_freed_as_device_memory(region: &Region) -> bool {
    match region.origin {
        Origin::Allocated { .. } => region.home != Home::Host,
        Origin::Managed { .. } | Origin::Pooled { .. } => true,
        _ => false,
    }
}

pub unsafe fn cuMemFree_v2(address: CUdeviceptr) -> CudaResult<()> {
    let session = session()?;
    if address == 0 {
        return Ok(());
    }
    let region = session.memory.regions.remove(address, is_freed_as_device_memory)?;
    session.free(&region, None)?;
    region.context.map_or(Ok(()), |context| context.check())
}

pub unsafe fn cuMemGetAddressRange_v2(
    base: *mut CUdeviceptr,
    size: *mut usize,
    address: CUdeviceptr,
) -> CudaResult<()> {
    let region = session()?.region_at(address, None)?.ok_or(CudaError::NOT_FOUND)?;
    unsafe {
        ffi::put_optional(base, region.address);
        ffi::put_optional(size, region.bytes);
    }
    Ok(())
}
