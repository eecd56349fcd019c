//! Functions and their occupancy.

use std::ffi::{c_char, c_int, c_uint};
use std::sync::Arc;

use gpupool_api::*;

use super::valid;
use crate::driver::driver;
use crate::module::{Entry, Function};
use crate::pages::size;
use crate::{attributes, current};

fn function(handle: CUfunction) -> CudaResult<Arc<Function>> {
    let function = driver()?.functions.get(handle.0)?;
    function.context.check().map(|()| function)
}

/// For the calls whose documentation lets a `CUkernel` stand for its function in the current
/// context.
fn function_or_kernel(handle: CUfunction) -> CudaResult<Arc<Function>> {
    let function = Function::resolve(driver()?, handle, current::healthy)?;
    function.context.check().map(|()| function)
}

pub unsafe fn cuFuncGetAttribute(
    value: *mut c_int,
    attribute: CUfunction_attribute,
    handle: CUfunction,
) -> CudaResult<()> {
    let function = function(handle)?;
    // SAFETY: the caller's pointer.
    unsafe {
        ffi::put(
            value,
            attributes::get(driver()?.model(), &function.entry, function.settings(), attribute)?,
        )
    }
}

pub fn cuFuncSetAttribute(
    handle: CUfunction,
    attribute: CUfunction_attribute,
    value: c_int,
) -> CudaResult<()> {
    let function = function(handle)?;
    attributes::set(
        driver()?.model(),
        &function.entry,
        &mut function.settings.lock(),
        attribute,
        value,
    )
}

/// Only a preference, which no call reads back.
pub fn cuFuncSetCacheConfig(handle: CUfunction, config: CUfunc_cache) -> CudaResult<()> {
    function(handle)?;
    valid(config <= CU_FUNC_CACHE_PREFER_EQUAL)
}

pub unsafe fn cuFuncGetModule(module: *mut CUmodule, handle: CUfunction) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(module, function(handle)?.module) }
}

pub unsafe fn cuFuncGetName(name: *mut *const c_char, handle: CUfunction) -> CudaResult<()> {
    // SAFETY: the caller's pointer. The name lives until the module is unloaded.
    unsafe { ffi::put(name, function(handle)?.entry.name.as_ptr()) }
}

pub(super) unsafe fn put_parameter(
    entry: &Entry,
    index: usize,
    offset: *mut usize,
    size: *mut usize,
) -> CudaResult<()> {
    let parameter = entry.layout.get(index).ok_or(CudaError::INVALID_VALUE)?;
    // SAFETY: the caller's pointers.
    unsafe { ffi::put(offset, parameter.0).map(|()| ffi::put_optional(size, parameter.1)) }
}

pub unsafe fn cuFuncGetParamInfo(
    handle: CUfunction,
    index: usize,
    offset: *mut usize,
    size: *mut usize,
) -> CudaResult<()> {
    // SAFETY: the caller's pointers.
    unsafe { put_parameter(&function(handle)?.entry, index, offset, size) }
}

pub fn cuFuncLoad(handle: CUfunction) -> CudaResult<()> {
    function(handle)?.entry.compile()
}

fn resident_blocks(function: &Function, threads: c_int, dynamic_bytes: usize) -> CudaResult<c_int> {
    valid(threads > 0)?;
    let (model, threads) = (function.context.driver.model(), threads.cast_unsigned());
    Ok(attributes::resident_blocks(
        model,
        &function.entry,
        function.settings(),
        threads,
        dynamic_bytes as u64,
    )
    .cast_signed())
}

pub unsafe fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: *mut c_int,
    handle: CUfunction,
    threads: c_int,
    dynamic_bytes: usize,
) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe {
        cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            blocks,
            handle,
            threads,
            dynamic_bytes,
            0,
        )
    }
}

pub unsafe fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: *mut c_int,
    handle: CUfunction,
    threads: c_int,
    dynamic_bytes: usize,
    flags: c_uint,
) -> CudaResult<()> {
    let function = function_or_kernel(handle)?;
    valid(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE)?;
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(blocks, resident_blocks(&function, threads, dynamic_bytes)?) }
}

pub unsafe fn cuOccupancyAvailableDynamicSMemPerBlock(
    bytes: *mut usize,
    handle: CUfunction,
    blocks: c_int,
    threads: c_int,
) -> CudaResult<()> {
    let function = function_or_kernel(handle)?;
    valid((1..=resident_blocks(&function, threads, 0)?).contains(&blocks))?;
    let room = driver()?.model().shared_per_resident_block(blocks.cast_unsigned());
    let allowed = attributes::limits(&function.entry, function.settings()).dynamic_shared_bytes;
    // SAFETY: the caller's pointer.
    unsafe {
        ffi::put(
            bytes,
            size(
                room.saturating_sub(function.entry.footprint().shared_bytes.into())
                    .min(allowed.into()),
            ),
        )
    }
}

pub unsafe fn cuOccupancyMaxPotentialBlockSize(
    grid: *mut c_int,
    threads: *mut c_int,
    handle: CUfunction,
    bytes_for: CUoccupancyB2DSize,
    dynamic_bytes: usize,
    limit: c_int,
) -> CudaResult<()> {
    // SAFETY: the caller's pointers.
    unsafe {
        cuOccupancyMaxPotentialBlockSizeWithFlags(
            grid,
            threads,
            handle,
            bytes_for,
            dynamic_bytes,
            limit,
            0,
        )
    }
}

pub unsafe fn cuOccupancyMaxPotentialBlockSizeWithFlags(
    grid: *mut c_int,
    threads: *mut c_int,
    handle: CUfunction,
    bytes_for: CUoccupancyB2DSize,
    dynamic_bytes: usize,
    limit: c_int,
    flags: c_uint,
) -> CudaResult<()> {
    let function = function_or_kernel(handle)?;
    valid(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE)?;
    let most =
        attributes::limits(&function.entry, function.settings()).function_threads.cast_signed();
    let multiprocessors = current::green()
        .map_or(function.context.device.multiprocessors, |green| green.sm.smCount)
        .cast_signed();
    // SAFETY: the caller's function and pointers.
    unsafe {
        let resident = |size| {
            resident_blocks(
                &function,
                size,
                bytes_for.map_or(dynamic_bytes, |bytes_for| bytes_for(size)),
            )
        };
        let best = occupancy::best_block_size(most, limit, multiprocessors, resident)?;
        ffi::put(grid, best.0)?;
        ffi::put(threads, best.1)
    }
}
