//! Allocating memory, and asking about it. Unlike the driver, the runtime gives and takes null for no bytes.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use gpupool_api::*;

use crate::driver::driver;
use crate::registry;
use crate::structs::{cudaChannelFormatDesc, cudaExtent, cudaPitchedPtr, cudaPointerAttributes};

type Output = *mut *mut c_void;

/// `cudaMemoryTypeManaged`. The other types have the driver's numbers.
const MANAGED: c_uint = 3;

/// The output is null unless there are bytes to allocate and that succeeds.
unsafe fn unless_empty(
    output: Output,
    bytes: usize,
    allocate: impl FnOnce(&Driver) -> CudaResult<()>,
) -> CudaResult<()> {
    unsafe { ffi::put(output, null_mut()) }?;
    if bytes == 0 { Ok(()) } else { allocate(driver()?) }
}

pub unsafe fn allocate(output: Output, bytes: usize) -> CudaResult<()> {
    unsafe { unless_empty(output, bytes, |driver| driver.cuMemAlloc_v2(output.cast(), bytes)) }
}

pub unsafe fn allocate_rows(
    output: Output,
    pitch: *mut usize,
    width: usize,
    rows: usize,
) -> CudaResult<()> {
    const WIDEST_ACCESS: c_uint = 16;
    unsafe {
        ffi::put(pitch, 0)?;
        unless_empty(output, width.min(rows), |driver| {
            driver.cuMemAllocPitch_v2(output.cast(), pitch, width, rows, WIDEST_ACCESS)
        })
    }
}

pub unsafe fn allocate_volume(output: *mut cudaPitchedPtr, extent: cudaExtent) -> CudaResult<()> {
    ffi::require(output)?;
    let cudaExtent { width, height, depth } = extent;
    let rows = height.checked_mul(depth).ok_or(CudaError::OUT_OF_MEMORY)?;
    let (mut pointer, mut pitch) = (null_mut(), 0);
    unsafe {
        allocate_rows(&raw mut pointer, &raw mut pitch, width, rows)?;
        ffi::put(output, cudaPitchedPtr { pointer, pitch, width, height })
    }
}

pub unsafe fn allocate_managed(output: Output, bytes: usize, flags: c_uint) -> CudaResult<()> {
    unsafe {
        unless_empty(output, bytes, |driver| driver.cuMemAllocManaged(output.cast(), bytes, flags))
    }
}

pub unsafe fn allocate_pinned(output: Output, bytes: usize) -> CudaResult<()> {
    unsafe { allocate_pinned_with(output, bytes, 0) }
}

pub unsafe fn allocate_pinned_with(output: Output, bytes: usize, flags: c_uint) -> CudaResult<()> {
    unsafe { unless_empty(output, bytes, |driver| driver.cuMemHostAlloc(output, bytes, flags)) }
}

pub unsafe fn allocate_in_order(output: Output, bytes: usize, stream: CUstream) -> CudaResult<()> {
    unsafe {
        unless_empty(output, bytes, |driver| driver.cuMemAllocAsync(output.cast(), bytes, stream))
    }
}

pub unsafe fn allocate_from_pool(
    output: Output,
    bytes: usize,
    pool: CUmemoryPool,
    stream: CUstream,
) -> CudaResult<()> {
    unsafe {
        unless_empty(output, bytes, |driver| {
            driver.cuMemAllocFromPoolAsync(output.cast(), bytes, pool, stream)
        })
    }
}

/// Programs free null to have their context made, so that asks the driver something which needs one.
pub unsafe fn free(pointer: *mut c_void) -> CudaResult<()> {
    unsafe {
        match pointer.is_null() {
            true => driver()?.cuCtxGetFlags(&mut 0),
            false => driver()?.cuMemFree_v2(pointer as CUdeviceptr),
        }
    }
}

pub unsafe fn free_pinned(pointer: *mut c_void) -> CudaResult<()> {
    if pointer.is_null() { Ok(()) } else { unsafe { driver()?.cuMemFreeHost(pointer) } }
}

pub unsafe fn free_in_order(pointer: *mut c_void, stream: CUstream) -> CudaResult<()> {
    let address = pointer as CUdeviceptr;
    if address == 0 { Ok(()) } else { unsafe { driver()?.cuMemFreeAsync(address, stream) } }
}

pub unsafe fn describe<const MAJOR: u8>(
    output: *mut cudaPointerAttributes,
    pointer: *const c_void,
) -> CudaResult<()> {
    /// No locality domain, and seven reserved words.
    const ADDED_IN_13: [c_int; 16] = [-1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let mut found =
        cudaPointerAttributes { kind: 0, device: 0, device_pointer: 0, host_pointer: 0 };
    let mut is_managed: c_uint = 0;
    let mut asked = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        CU_POINTER_ATTRIBUTE_HOST_POINTER,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
    ];
    let mut places: [*mut c_void; 5] = [
        (&raw mut found.kind).cast(),
        (&raw mut found.device).cast(),
        (&raw mut found.device_pointer).cast(),
        (&raw mut found.host_pointer).cast(),
        (&raw mut is_managed).cast(),
    ];
    let address = pointer as CUdeviceptr;
    unsafe {
        driver()?.cuPointerGetAttributes(5, asked.as_mut_ptr(), places.as_mut_ptr(), address)
    }?;
    if is_managed != 0 {
        found.kind = MANAGED;
    } else if found.kind == 0 {
        (found.device_pointer, found.host_pointer) = (0, address);
    }
    unsafe {
        ffi::put(output, found)?;
        if MAJOR == 12 { Ok(()) } else { ffi::put(output.add(1).cast(), ADDED_IN_13) }
    }
}

pub unsafe fn symbol_address(output: Output, symbol: *const c_void) -> CudaResult<()> {
    unsafe { ffi::put(output, registry::variable(symbol)?.0) }
}

pub unsafe fn symbol_size(output: *mut usize, symbol: *const c_void) -> CudaResult<()> {
    unsafe { ffi::put(output, registry::variable(symbol)?.1) }
}

pub fn channel_format(
    x: c_int,
    y: c_int,
    z: c_int,
    w: c_int,
    kind: c_uint,
) -> cudaChannelFormatDesc {
    cudaChannelFormatDesc { bits: [x, y, z, w], kind }
}
