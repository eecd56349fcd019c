//! Copies. They differ only in what they say of each side, and in which rules of waiting they
//! follow.

use std::ffi::c_void;
use std::sync::Arc;

use gpupool_api::copy2d::{Copy2d, Side, by_layers};
use gpupool_api::*;

use crate::current;
use crate::driver::driver;
use crate::stream::Stream;
use crate::transfer::Mode::{Asynchronous, Peer, Synchronous};
use crate::transfer::{Mode, copy};

/// What a call says of one side's memory, and its address.
type End = (CUmemorytype, u64);

fn device(address: CUdeviceptr) -> End {
    (CU_MEMORYTYPE_DEVICE, address)
}

fn host(pointer: *const c_void) -> End {
    (CU_MEMORYTYPE_HOST, pointer.expose_provenance() as u64)
}

fn unified(address: CUdeviceptr) -> End {
    (CU_MEMORYTYPE_UNIFIED, address)
}

/// Unlike other work, copies and fills need a current context even where they name a stream.
pub(super) fn transfer_stream(handle: CUstream) -> CudaResult<Arc<Stream>> {
    driver()?;
    current::handle().ok_or(CudaError::INVALID_CONTEXT)?;
    current::healthy_stream(handle)
}

unsafe fn linear(
    target: End,
    source: End,
    bytes: usize,
    stream: CUstream,
    mode: Mode,
) -> CudaResult<()> {
    let side = |(memory, address): End| Side { memory, address, pitch: bytes, span: bytes };
    // SAFETY: the caller's memory.
    unsafe {
        copy(
            &transfer_stream(stream)?,
            Copy2d { source: side(source), target: side(target), width: bytes, rows: 1 },
            mode,
        )
    }
}

unsafe fn pitched(
    description: *const CUDA_MEMCPY2D,
    stream: CUstream,
    mode: Mode,
) -> CudaResult<()> {
    // SAFETY: the caller's description, and the memory that it names.
    unsafe { copy(&transfer_stream(stream)?, Copy2d::decode(&ffi::get(description)?)?, mode) }
}

/// Defines the synchronous and the asynchronous call for each way of naming the two sides.
macro_rules! linear_copies {
    ($($waits:ident, $queues:ident: $to:ident($target:ty) <- $from:ident($source:ty);)*) => {$(
        pub unsafe fn $waits(target: $target, source: $source, bytes: usize, stream: CUstream) -> CudaResult<()> {
            // SAFETY: the caller's memory.
            unsafe { linear($to(target), $from(source), bytes, stream, Synchronous) }
        }

        pub unsafe fn $queues(target: $target, source: $source, bytes: usize, stream: CUstream) -> CudaResult<()> {
            // SAFETY: the caller's memory.
            unsafe { linear($to(target), $from(source), bytes, stream, Asynchronous) }
        }
    )*};
}

linear_copies! {
    cuMemcpy, cuMemcpyAsync: unified(CUdeviceptr) <- unified(CUdeviceptr);
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: device(CUdeviceptr) <- host(*const c_void);
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: host(*mut c_void) <- device(CUdeviceptr);
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: device(CUdeviceptr) <- device(CUdeviceptr);
}

pub fn cuMemcpyPeer(
    target: CUdeviceptr,
    target_context: CUcontext,
    source: CUdeviceptr,
    source_context: CUcontext,
    bytes: usize,
    default: CUstream,
) -> CudaResult<()> {
    let start =
        || cuMemcpyPeerAsync(target, target_context, source, source_context, bytes, default);
    in_order_of(target_context, source_context, default, start)
}

/// Does not wait, but is ordered with the default streams of both contexts as well as the current
/// one's.
fn in_order_of(
    target_context: CUcontext,
    source_context: CUcontext,
    default: CUstream,
    start: impl FnOnce() -> CudaResult<()>,
) -> CudaResult<()> {
    let (stream, driver) = (transfer_stream(default)?, driver()?);
    let ends = [
        driver.context(target_context)?.legacy_stream()?,
        driver.context(source_context)?.legacy_stream()?,
    ];
    let others = || ends.iter().filter(|end| end.context.id != stream.context.id);
    others().flat_map(Stream::outstanding).for_each(|point| stream.follow(Some(point)));
    start()?;
    others().for_each(|end| end.follow(stream.unfinished()));
    Ok(())
}

pub fn cuMemcpyPeerAsync(
    target: CUdeviceptr,
    target_context: CUcontext,
    source: CUdeviceptr,
    source_context: CUcontext,
    bytes: usize,
    stream: CUstream,
) -> CudaResult<()> {
    driver()?.context(target_context)?;
    driver()?.context(source_context)?;
    // SAFETY: neither side can be pageable memory.
    unsafe { linear(device(target), device(source), bytes, stream, Peer) }
}

pub unsafe fn cuMemcpy2D_v2(description: *const CUDA_MEMCPY2D, stream: CUstream) -> CudaResult<()> {
    // SAFETY: the caller's description.
    unsafe { pitched(description, stream, Synchronous) }
}

pub use cuMemcpy2D_v2 as cuMemcpy2DUnaligned_v2;

pub unsafe fn cuMemcpy2DAsync_v2(
    description: *const CUDA_MEMCPY2D,
    stream: CUstream,
) -> CudaResult<()> {
    // SAFETY: the caller's description.
    unsafe { pitched(description, stream, Asynchronous) }
}

unsafe fn layered(description: CUDA_MEMCPY3D, stream: CUstream, mode: Mode) -> CudaResult<()> {
    let stream = transfer_stream(stream)?;
    // SAFETY: the memory that the caller's description names.
    by_layers(&description, |layer| unsafe { copy(&stream, layer, mode) })
}

pub unsafe fn cuMemcpy3D_v2(description: *const CUDA_MEMCPY3D, stream: CUstream) -> CudaResult<()> {
    // SAFETY: the caller's description.
    unsafe { layered(ffi::get(description)?, stream, Synchronous) }
}

pub unsafe fn cuMemcpy3DAsync_v2(
    description: *const CUDA_MEMCPY3D,
    stream: CUstream,
) -> CudaResult<()> {
    // SAFETY: the caller's description.
    unsafe { layered(ffi::get(description)?, stream, Asynchronous) }
}

pub unsafe fn cuMemcpy3DPeer(
    description: *const CUDA_MEMCPY3D_PEER,
    default: CUstream,
) -> CudaResult<()> {
    // SAFETY: the caller's description.
    unsafe {
        let given = ffi::get(description)?;
        let mode = if given.involves_host() { Synchronous } else { Peer };
        let start = || layered(given.into(), default, mode);
        in_order_of(given.dstContext, given.srcContext, default, start)
    }
}

pub unsafe fn cuMemcpy3DPeerAsync(
    description: *const CUDA_MEMCPY3D_PEER,
    stream: CUstream,
) -> CudaResult<()> {
    // SAFETY: the caller's description.
    unsafe {
        let given = ffi::get(description)?;
        driver()?.context(given.dstContext)?;
        driver()?.context(given.srcContext)?;
        layered(given.into(), stream, Peer)
    }
}
