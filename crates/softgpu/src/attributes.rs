//! A kernel's attributes, and the limits on launches that follow from them.

use std::ffi::c_int;

use gpupool_api::export::refuse;
use gpupool_api::launch::Limits;
use gpupool_api::*;

use crate::model::{MAX_BLOCK, MAX_GRID, MAX_THREADS_PER_BLOCK, Model, SHARED_PER_BLOCK};
use crate::module::{Entry, Settings};

/// Machine code for the host has no such count. This is the most that never limits occupancy.
const REGISTERS: u32 = 32;

pub fn limits(entry: &Entry, settings: Settings) -> Limits {
    let info = entry.info();
    let declared = info
        .required_threads
        .or(info.max_threads)
        .map(|block| block.into_iter().fold(1, u32::saturating_mul));
    // A block over a declared bound is an invalid value, as one over the device's is.
    let threads = declared.unwrap_or(u32::MAX).min(MAX_THREADS_PER_BLOCK);
    Limits {
        grid: MAX_GRID,
        block: MAX_BLOCK,
        device_threads: threads,
        function_threads: threads,
        dynamic_shared_bytes: settings
            .max_dynamic_shared_bytes
            .unwrap_or(SHARED_PER_BLOCK.saturating_sub(entry.footprint().shared_bytes)),
    }
}

/// How many blocks of a kernel one multiprocessor holds.
pub fn resident_blocks(
    model: &Model,
    entry: &Entry,
    settings: Settings,
    threads: u32,
    dynamic_bytes: u64,
) -> u32 {
    let limits = limits(entry, settings);
    if threads > limits.function_threads || dynamic_bytes > limits.dynamic_shared_bytes.into() {
        return 0;
    }
    model.resident_blocks(threads, dynamic_bytes + u64::from(entry.footprint().shared_bytes))
}

pub fn get(
    model: &Model,
    entry: &Entry,
    settings: Settings,
    attribute: CUfunction_attribute,
) -> CudaResult<c_int> {
    let value = match attribute {
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => limits(entry, settings).function_threads,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
            limits(entry, settings).dynamic_shared_bytes
        }
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => entry.footprint().shared_bytes,
        CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES => entry.info().const_bytes,
        CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES => entry.footprint().local_bytes,
        CU_FUNC_ATTRIBUTE_NUM_REGS => REGISTERS,
        CU_FUNC_ATTRIBUTE_PTX_VERSION => entry.program.target(),
        CU_FUNC_ATTRIBUTE_BINARY_VERSION => model.sm(),
        CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {
            return Ok(settings.carveout.unwrap_or(-1));
        }
        CU_FUNC_ATTRIBUTE_MAX.. => return Err(CudaError::INVALID_VALUE),
        _ => 0,
    };
    Ok(value.cast_signed())
}

pub fn set(
    model: &Model,
    entry: &Entry,
    settings: &mut Settings,
    attribute: CUfunction_attribute,
    value: c_int,
) -> CudaResult<()> {
    let room = model.max_shared_per_block().saturating_sub(entry.footprint().shared_bytes);
    match attribute {
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES if value.cast_unsigned() <= room => {
            settings.max_dynamic_shared_bytes = Some(value.cast_unsigned());
        }
        CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT if (-1..=100).contains(&value) => {
            settings.carveout = Some(value)
        }
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH
            ..=CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
        | CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE => {
            if value != 0 {
                return Err(refuse("a function attribute for clusters or shared memory modes"));
            }
        }
        _ => return Err(CudaError::INVALID_VALUE),
    }
    Ok(())
}
