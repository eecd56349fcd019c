//! Copies, at once or as a graph's nodes.

use std::ffi::{c_uint, c_void};

use gpupool_api::*;

use crate::driver::{Order, driver};
use crate::error::{self, Own};
use crate::structs::*;
use crate::{context, registry};

const HOST: CUmemorytype = CU_MEMORYTYPE_HOST;
const DEVICE: CUmemorytype = CU_MEMORYTYPE_DEVICE;
const ANY: CUmemorytype = CU_MEMORYTYPE_UNIFIED;

/// `cudaMemcpyDeviceToDevice`.
const WITHIN_DEVICES: c_uint = 3;
/// `cudaMemcpySrcAccessOrderDuringApiCall`.
const READ_DURING_THE_CALL: c_uint = 2;

/// The source's and the target's memory, for a `cudaMemcpyKind`.
fn sides(kind: c_uint) -> CudaResult<(CUmemorytype, CUmemorytype)> {
    let kinds = [(HOST, HOST), (HOST, DEVICE), (DEVICE, HOST), (DEVICE, DEVICE), (ANY, ANY)];
    Ok(*kinds.get(kind as usize).ok_or(Own::InvalidDirection)?)
}

pub unsafe fn bytes(
    target: *mut c_void,
    source: *const c_void,
    count: usize,
    kind: c_uint,
    order: impl Into<Order>,
) -> CudaResult<()> {
    let (order, to, from) = (order.into(), target as CUdeviceptr, source as CUdeviceptr);
    unsafe {
        match sides(kind)? {
            _ if count == 0 => Ok(()),
            (HOST, DEVICE) => {
                ordered!(order, cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2(to, source, count))
            }
            (DEVICE, HOST) => {
                ordered!(order, cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2(target, from, count))
            }
            (DEVICE, DEVICE) => {
                ordered!(order, cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2(to, from, count))
            }
            _ => ordered!(order, cuMemcpy, cuMemcpyAsync(to, from, count)),
        }
    }
}

#[expect(clippy::too_many_arguments, reason = "as in C")]
pub unsafe fn rows(
    target: *mut c_void,
    target_pitch: usize,
    source: *const c_void,
    source_pitch: usize,
    width: usize,
    height: usize,
    kind: c_uint,
    order: impl Into<Order>,
) -> CudaResult<()> {
    let (from, to) = sides(kind)?;
    if width == 0 || height == 0 {
        return Ok(());
    }
    if height > 1 && width > source_pitch.min(target_pitch) {
        return Err(Own::InvalidPitch.into());
    }
    let copy = CUDA_MEMCPY2D {
        srcMemoryType: from,
        srcHost: source,
        srcDevice: source as CUdeviceptr,
        srcPitch: source_pitch.max(width),
        dstMemoryType: to,
        dstHost: target,
        dstDevice: target as CUdeviceptr,
        dstPitch: target_pitch.max(width),
        WidthInBytes: width,
        Height: height,
        ..Default::default()
    };
    unsafe { ordered!(order.into(), cuMemcpy2DUnaligned_v2, cuMemcpy2DAsync_v2(&raw const copy)) }
}

fn describe_volume(copy: cudaMemcpy3DParms) -> CudaResult<CUDA_MEMCPY3D> {
    let cudaMemcpy3DParms { source, target, extent, kind } = copy;
    let (from, to) = sides(kind)?;
    if !source.array.is_null() || !target.array.is_null() {
        return Err(error::refuse("a copy to or from a CUDA array"));
    }
    if extent.height.max(extent.depth) > 1
        && extent.width > source.memory.pitch.min(target.memory.pitch)
    {
        return Err(Own::InvalidPitch.into());
    }
    Ok(CUDA_MEMCPY3D {
        srcXInBytes: source.corner.width,
        srcY: source.corner.height,
        srcZ: source.corner.depth,
        srcMemoryType: from,
        srcHost: source.memory.pointer,
        srcDevice: source.memory.pointer as CUdeviceptr,
        srcPitch: source.memory.pitch,
        srcHeight: source.memory.height,
        dstXInBytes: target.corner.width,
        dstY: target.corner.height,
        dstZ: target.corner.depth,
        dstMemoryType: to,
        dstHost: target.memory.pointer,
        dstDevice: target.memory.pointer as CUdeviceptr,
        dstPitch: target.memory.pitch,
        dstHeight: target.memory.height,
        WidthInBytes: extent.width,
        Height: extent.height,
        Depth: extent.depth,
        ..Default::default()
    })
}

pub unsafe fn volume_node(copy: *const cudaMemcpy3DParms) -> CudaResult<CUDA_MEMCPY3D> {
    describe_volume(unsafe { ffi::get(copy) }?)
}

pub fn node(
    target: *mut c_void,
    source: *const c_void,
    count: usize,
    kind: c_uint,
) -> CudaResult<CUDA_MEMCPY3D> {
    let side = |pointer| VolumeSide {
        array: CUarray::NULL,
        corner: cudaExtent { width: 0, height: 0, depth: 0 },
        memory: cudaPitchedPtr { pointer, pitch: count, width: count, height: 1 },
    };
    let (source, target) = (side(source.cast_mut()), side(target));
    let extent = cudaExtent { width: count, height: 1, depth: 1 };
    describe_volume(cudaMemcpy3DParms { source, target, extent, kind })
}

pub unsafe fn volume(copy: *const cudaMemcpy3DParms, order: impl Into<Order>) -> CudaResult<()> {
    let copy = unsafe { volume_node(copy) }?;
    unsafe { ordered!(order.into(), cuMemcpy3D_v2, cuMemcpy3DAsync_v2(&raw const copy)) }
}

pub unsafe fn peer_volume(
    copy: *const cudaMemcpy3DPeerParms,
    order: impl Into<Order>,
) -> CudaResult<()> {
    let given = unsafe { ffi::get(copy) }?;
    let cudaMemcpy3DPeerParms { source, target, extent, .. } = given;
    let copy = describe_volume(cudaMemcpy3DParms { source, target, extent, kind: WITHIN_DEVICES })?;
    // The two differ only in that the contexts are in reserved fields.
    let mut copy: CUDA_MEMCPY3D_PEER = unsafe { std::mem::transmute(copy) };
    copy.srcContext = context::primary(given.source_device)?;
    copy.dstContext = context::primary(given.target_device)?;
    unsafe { ordered!(order.into(), cuMemcpy3DPeer, cuMemcpy3DPeerAsync(&raw const copy)) }
}

/// The address of part of a variable, which a copy takes to be in `memory`.
fn within(
    symbol: *const c_void,
    count: usize,
    offset: usize,
    memory: CUmemorytype,
) -> CudaResult<*mut c_void> {
    let (start, bytes) = registry::variable(symbol)?;
    if offset.checked_add(count).is_none_or(|end| end > bytes) {
        return Err(CudaError::INVALID_VALUE);
    }
    if memory == HOST {
        Err(Own::InvalidDirection.into())
    } else {
        Ok(start.wrapping_byte_add(offset))
    }
}

pub fn target_symbol(
    symbol: *const c_void,
    count: usize,
    offset: usize,
    kind: c_uint,
) -> CudaResult<*mut c_void> {
    within(symbol, count, offset, sides(kind)?.1)
}

pub fn source_symbol(
    symbol: *const c_void,
    count: usize,
    offset: usize,
    kind: c_uint,
) -> CudaResult<*mut c_void> {
    within(symbol, count, offset, sides(kind)?.0)
}

pub unsafe fn to_symbol(
    symbol: *const c_void,
    source: *const c_void,
    count: usize,
    offset: usize,
    kind: c_uint,
    order: impl Into<Order>,
) -> CudaResult<()> {
    unsafe { bytes(target_symbol(symbol, count, offset, kind)?, source, count, kind, order) }
}

pub unsafe fn from_symbol(
    target: *mut c_void,
    symbol: *const c_void,
    count: usize,
    offset: usize,
    kind: c_uint,
    order: impl Into<Order>,
) -> CudaResult<()> {
    unsafe { bytes(target, source_symbol(symbol, count, offset, kind)?, count, kind, order) }
}

/// The copies run in order. Of their attributes, all but the time at which a source is read are hints.
#[expect(clippy::too_many_arguments, reason = "as in C")]
pub unsafe fn batch_naming_failure(
    targets: *const *mut c_void,
    sources: *const *mut c_void,
    sizes: *const usize,
    count: usize,
    attributes: *const cudaMemcpyAttributes,
    _first_copies: *const usize,
    attribute_count: usize,
    failed: *mut usize,
    stream: CUstream,
) -> CudaResult<()> {
    let driver = driver()?;
    unsafe {
        ffi::put_optional(failed, usize::MAX);
        let attributes = ffi::slice(attributes, attribute_count)?;
        let (targets, sources) = (ffi::slice(targets, count)?, ffi::slice(sources, count)?);
        for (index, &size) in ffi::slice(sizes, count)?.iter().enumerate() {
            let (target, source) = (targets[index] as CUdeviceptr, sources[index] as CUdeviceptr);
            let sent = driver.cuMemcpyAsync(target, source, size, stream);
            sent.inspect_err(|_| ffi::put_optional(failed, index))?;
        }
        let is_urgent = attributes.iter().any(|it| it.source_access_order == READ_DURING_THE_CALL);
        if is_urgent { driver.cuStreamSynchronize(stream) } else { Ok(()) }
    }
}

#[expect(clippy::too_many_arguments, reason = "as in C")]
pub unsafe fn batch(
    targets: *const *mut c_void,
    sources: *const *const c_void,
    sizes: *const usize,
    count: usize,
    attributes: *const cudaMemcpyAttributes,
    firsts: *const usize,
    kinds: usize,
    stream: CUstream,
) -> CudaResult<()> {
    let (sources, failed) = (sources.cast(), std::ptr::null_mut());
    unsafe {
        batch_naming_failure(
            targets, sources, sizes, count, attributes, firsts, kinds, failed, stream,
        )
    }
}
