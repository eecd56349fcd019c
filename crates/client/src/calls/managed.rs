//! Managed memory. It is pinned memory that every part's kernels reach, and that counts as its device's.

use std::ffi::{c_char, c_uint};
use std::ops::Range;
use std::sync::Arc;

use gpupool_api::managed::{self, Advice};
use gpupool_api::*;
use gpupool_wire::session::{Keep, Work};

use super::valid;
use crate::handles::id;
use crate::memory::{Home, Origin, Region};
use crate::session::session;

pub struct Managed;

impl managed::Library for Managed {
    fn find(address: CUdeviceptr) -> CudaResult<(Range<u64>, Arc<Advice>)> {
        let region = session()?.region_at(address, None)?;
        region.and_then(|it| Some((it.range(), it.managed?))).ok_or(CudaError::INVALID_VALUE)
    }

    fn check_device(device: CUdevice) -> CudaResult<()> {
        session()?.ordinal(device).map(drop)
    }

    fn pass(stream: CUstream) -> CudaResult<()> {
        let session = session()?;
        session.mark(&session.stream(stream)?, |id| Work::Mark { id, keep: Keep::No }).map(drop)
    }
}

pub unsafe fn cuMemAllocManaged(
    pointer: *mut CUdeviceptr,
    bytes: usize,
    flags: c_uint,
) -> CudaResult<()> {
    let session = session()?;
    let context = session.contexts.working()?;
    managed::check_allocation(pointer, bytes, flags)?;
    let heap = context.managed_heap;
    let address = session.allocate(heap, bytes, &context, None)?;
    let region = Region::new(address, bytes, Home::Host, Some(context), Origin::Managed { heap });
    session.memory.regions.insert(Region { managed: Some(Arc::default()), ..region });
    unsafe { ffi::put(pointer, address) }
}

pub unsafe fn cuLibraryGetManaged(
    address: *mut CUdeviceptr,
    bytes: *mut usize,
    library: CUlibrary,
    name: *const c_char,
) -> CudaResult<()> {
    let session = session()?;
    valid(!address.is_null() || !bytes.is_null())?;
    let context = session.contexts.working()?;
    let found = session.managed_variable(id(library.0), unsafe { ffi::text(name) }?, &context)?;
    let (start, size) = found.ok_or(CudaError::NOT_FOUND)?;
    unsafe {
        ffi::put_optional(address, start);
        ffi::put_optional(bytes, size);
    }
    Ok(())
}
