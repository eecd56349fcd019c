//! Setting memory to one byte.

use std::ffi::{c_int, c_void};

use gpupool_api::*;

use crate::driver::{Order, driver};
use crate::structs::{cudaExtent, cudaPitchedPtr};

pub unsafe fn bytes(
    target: *mut c_void,
    value: c_int,
    count: usize,
    order: impl Into<Order>,
) -> CudaResult<()> {
    if count == 0 {
        return Ok(());
    }
    let (target, byte) = (target as CUdeviceptr, value.to_le_bytes()[0]);
    unsafe { ordered!(order.into(), cuMemsetD8_v2, cuMemsetD8Async(target, byte, count)) }
}

pub unsafe fn rows(
    target: *mut c_void,
    pitch: usize,
    value: c_int,
    width: usize,
    height: usize,
    order: impl Into<Order>,
) -> CudaResult<()> {
    if width == 0 || height == 0 {
        return Ok(());
    }
    let (target, byte, order) = (target as CUdeviceptr, value.to_le_bytes()[0], order.into());
    unsafe {
        ordered!(order, cuMemsetD2D8_v2, cuMemsetD2D8Async(target, pitch, byte, width, height))
    }
}

pub unsafe fn volume(
    target: cudaPitchedPtr,
    value: c_int,
    extent: cudaExtent,
    order: impl Into<Order>,
) -> CudaResult<()> {
    let (cudaExtent { width, height, depth }, order) = (extent, order.into());
    let product = |a: usize, b| a.checked_mul(b).ok_or(CudaError::INVALID_VALUE);
    let fill = |start, height| unsafe { rows(start, target.pitch, value, width, height, order) };
    // Whole layers follow each other as rows do.
    if depth <= 1 || width == 0 || height == 0 || height == target.height {
        return fill(target.pointer, product(height, depth)?);
    }
    if height > target.height || width > target.pitch {
        return Err(CudaError::INVALID_VALUE);
    }
    let layer = product(target.pitch, target.height)?;
    product(layer, depth)?;
    (0..depth).try_for_each(|index| fill(target.pointer.wrapping_byte_add(index * layer), height))
}
