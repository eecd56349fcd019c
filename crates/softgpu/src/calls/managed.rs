//! Managed memory. A device's memory is this process's anyway, so it differs only in that every context reaches it.

use std::ffi::{c_char, c_uint};
use std::ops::Range;
use std::sync::Arc;

use gpupool_api::managed::{self, Advice};
use gpupool_api::*;

use super::{cuLibraryGetGlobal, valid};
use crate::current;
use crate::driver::driver;
use crate::memory::Kind;

pub struct Managed;

impl managed::Library for Managed {
    fn find(address: CUdeviceptr) -> CudaResult<(Range<u64>, Arc<Advice>)> {
        let map = driver()?.memory.read();
        let region = map.find(address).ok_or(CudaError::INVALID_VALUE)?;
        let advice = region.kind.advice().ok_or(CudaError::INVALID_VALUE)?;
        Ok((region.start..region.end(), advice.clone()))
    }

    fn check_device(device: CUdevice) -> CudaResult<()> {
        driver()?.device(device).map(drop)
    }

    fn pass(stream: CUstream) -> CudaResult<()> {
        current::healthy_stream(stream).map(|stream| stream.follow(None))
    }
}

pub unsafe fn cuMemAllocManaged(
    address: *mut CUdeviceptr,
    bytes: usize,
    flags: c_uint,
) -> CudaResult<()> {
    let context = current::healthy()?;
    managed::check_allocation(address, bytes, flags)?;
    let start = context.allocate(bytes as u64, 1, Kind::Managed(Arc::default()))?;
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(address, start) }
}

pub unsafe fn cuLibraryGetManaged(
    address: *mut CUdeviceptr,
    bytes: *mut usize,
    library: CUlibrary,
    name: *const c_char,
) -> CudaResult<()> {
    let (mut start, mut size) = (0, 0);
    // SAFETY: the caller's pointers, and locals.
    unsafe {
        cuLibraryGetGlobal(&raw mut start, &raw mut size, library, name)?;
        <Managed as managed::Library>::find(start).map_err(|_| CudaError::NOT_FOUND)?;
        valid(!address.is_null() || !bytes.is_null())?;
        ffi::put_optional(address, start);
        ffi::put_optional(bytes, size);
    }
    Ok(())
}
