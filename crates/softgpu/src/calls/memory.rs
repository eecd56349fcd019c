//! Plain device memory.

use std::ffi::c_uint;

use gpupool_api::*;

use super::valid;
use crate::current;
use crate::driver::driver;
use crate::memory::Kind;
use crate::model::MAX_PITCH;
use crate::pages::size;

const PITCH_ALIGNMENT: usize = 512;

pub unsafe fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> CudaResult<()> {
    let context = current::healthy()?;
    let capacity = context.device.bank.capacity;
    // SAFETY: the caller's pointers.
    unsafe {
        ffi::put_optional(
            free,
            size(capacity - context.driver.accounts.used(&context.device.bank)),
        );
        ffi::put_optional(total, size(capacity));
    }
    Ok(())
}

pub unsafe fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) -> CudaResult<()> {
    let context = current::healthy()?;
    valid(!address.is_null() && bytes > 0)?;
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(address, context.allocate(bytes as u64, 1, Kind::Plain)?) }
}

pub unsafe fn cuMemAllocPitch_v2(
    address: *mut CUdeviceptr,
    pitch: *mut usize,
    width: usize,
    rows: usize,
    element_bytes: c_uint,
) -> CudaResult<()> {
    current::healthy()?;
    valid(!pitch.is_null() && matches!(element_bytes, 4 | 8 | 16) && width <= MAX_PITCH as usize)?;
    let padded = width.next_multiple_of(PITCH_ALIGNMENT);
    // SAFETY: the caller's pointers.
    unsafe {
        cuMemAlloc_v2(address, padded.saturating_mul(rows))?;
        ffi::put(pitch, padded)
    }
}

/// Frees the region that starts at `address`, if `frees` takes its kind, once queued work is done
/// with it.
///
/// A fault in its context is returned, though the region is still freed. Pooled memory has no
/// context, and does not wait.
pub(super) fn free(address: u64, frees: fn(&Kind) -> bool, unknown: CudaError) -> CudaResult<()> {
    let driver = driver()?;
    let mut map = driver.memory.write();
    let owner = map
        .find(address)
        .ok_or(unknown)?
        .owner
        .and_then(|owner| driver.context(owner.context).ok());
    let mut retired = map.retire(address, frees).ok_or(CudaError::INVALID_VALUE)?;
    drop(map);
    if owner.is_none() {
        retired.seen_by.clear();
    }
    driver.free(vec![retired]);
    owner.map_or(Ok(()), |context| context.check())
}

/// The kinds that `cuMemFree` and `cuMemFreeAsync` take.
pub(super) fn is_allocation(kind: &Kind) -> bool {
    matches!(kind, Kind::Plain | Kind::Managed(_) | Kind::Pooled(_))
}

pub fn cuMemFree_v2(address: CUdeviceptr) -> CudaResult<()> {
    if address == 0 {
        driver().map(drop)
    } else {
        free(address, is_allocation, CudaError::INVALID_VALUE)
    }
}

pub unsafe fn cuMemGetAddressRange_v2(
    base: *mut CUdeviceptr,
    bytes: *mut usize,
    address: CUdeviceptr,
) -> CudaResult<()> {
    let map = current::context()?.driver.memory.read();
    let region = map.find(address).ok_or(CudaError::NOT_FOUND)?;
    // SAFETY: the caller's pointers.
    unsafe {
        ffi::put_optional(base, region.start);
        ffi::put_optional(bytes, size(region.len));
    }
    Ok(())
}
