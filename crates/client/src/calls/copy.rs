//! Copies. Each is a pitched copy of one row or more, and [`crate::transfer`] does them all.

use std::ffi::c_void;

use gpupool_api::copy2d::{Copy2d, Side, by_layers};
use gpupool_api::{
    CU_MEMORYTYPE_DEVICE as DEVICE, CU_MEMORYTYPE_HOST as HOST, CU_MEMORYTYPE_UNIFIED as ANY, *,
};

use crate::session::session;
use crate::transfer::Manner::{self, Asynchronous, Synchronous};

unsafe fn linear(
    target: (CUmemorytype, u64),
    source: (CUmemorytype, u64),
    bytes: usize,
    stream: CUstream,
    manner: Manner,
) -> CudaResult<()> {
    let side = |(memory, address)| Side { memory, address, pitch: bytes, span: bytes };
    unsafe {
        pitched(
            Copy2d { target: side(target), source: side(source), width: bytes, rows: 1 },
            stream,
            manner,
        )
    }
}

unsafe fn pitched(copy: Copy2d, stream: CUstream, manner: Manner) -> CudaResult<()> {
    let session = session()?;
    unsafe { session.copy(&session.stream(stream)?, copy, manner) }
}

/// Defines a call and its asynchronous twin, which differ only in whether the last argument is the default stream.
macro_rules! copies {
    ($($plain:ident $asynchronous:ident ($target:ty = $to:ident, $source:ty = $from:ident);)*) => {$(
        pub unsafe fn $plain(target: $target, source: $source, bytes: usize, stream: CUstream) -> CudaResult<()> {
            unsafe { linear(($to, target as u64), ($from, source as u64), bytes, stream, Synchronous) }
        }

        pub unsafe fn $asynchronous(target: $target, source: $source, bytes: usize, stream: CUstream) -> CudaResult<()> {
            unsafe { linear(($to, target as u64), ($from, source as u64), bytes, stream, Asynchronous) }
        }
    )*};
}

copies! {
    cuMemcpy cuMemcpyAsync (CUdeviceptr = ANY, CUdeviceptr = ANY);
    cuMemcpyHtoD_v2 cuMemcpyHtoDAsync_v2 (CUdeviceptr = DEVICE, *const c_void = HOST);
    cuMemcpyDtoH_v2 cuMemcpyDtoHAsync_v2 (*mut c_void = HOST, CUdeviceptr = DEVICE);
    cuMemcpyDtoD_v2 cuMemcpyDtoDAsync_v2 (CUdeviceptr = DEVICE, CUdeviceptr = DEVICE);
}

/// Pointers name their devices, so the contexts matter only for a variable's address that two parts have.
fn peer(to: CUcontext, from: CUcontext) -> CudaResult<Manner> {
    let contexts = &session()?.contexts;
    Ok(Manner::Peer { target: contexts.get(to)?.part, source: contexts.get(from)?.part })
}

pub unsafe fn cuMemcpyPeerAsync(
    target: CUdeviceptr,
    to: CUcontext,
    source: CUdeviceptr,
    from: CUcontext,
    bytes: usize,
    stream: CUstream,
) -> CudaResult<()> {
    unsafe { linear((DEVICE, target), (DEVICE, source), bytes, stream, peer(to, from)?) }
}

pub unsafe fn cuMemcpyPeer(
    target: CUdeviceptr,
    to: CUcontext,
    source: CUdeviceptr,
    from: CUcontext,
    bytes: usize,
    default: CUstream,
) -> CudaResult<()> {
    let copy = || unsafe { cuMemcpyPeerAsync(target, to, source, from, bytes, default) };
    in_order_of(to, from, default, copy)
}

/// The host does not wait, but the copy is ordered with the work of both contexts as well as the current one's.
fn in_order_of(
    to: CUcontext,
    from: CUcontext,
    default: CUstream,
    copy: impl FnOnce() -> CudaResult<()>,
) -> CudaResult<()> {
    let session = session()?;
    let stream = session.stream(default)?;
    let legacy = |context| session.streams.get(session.contexts.get(context)?.id);
    let others = [legacy(to)?, legacy(from)?];
    others.iter().try_for_each(|other| session.join(&stream, other))?;
    copy()?;
    others.iter().try_for_each(|other| session.join(other, &stream))
}

pub unsafe fn cuMemcpy2D_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream) -> CudaResult<()> {
    unsafe { pitched(Copy2d::decode(&ffi::get(copy)?)?, stream, Synchronous) }
}

pub use cuMemcpy2D_v2 as cuMemcpy2DUnaligned_v2;

pub unsafe fn cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream) -> CudaResult<()> {
    unsafe { pitched(Copy2d::decode(&ffi::get(copy)?)?, stream, Asynchronous) }
}

pub unsafe fn cuMemcpy3D_v2(copy: *const CUDA_MEMCPY3D, stream: CUstream) -> CudaResult<()> {
    unsafe { by_layers(&ffi::get(copy)?, |layer| pitched(layer, stream, Synchronous)) }
}

pub unsafe fn cuMemcpy3DAsync_v2(copy: *const CUDA_MEMCPY3D, stream: CUstream) -> CudaResult<()> {
    unsafe { by_layers(&ffi::get(copy)?, |layer| pitched(layer, stream, Asynchronous)) }
}

pub unsafe fn cuMemcpy3DPeerAsync(
    copy: *const CUDA_MEMCPY3D_PEER,
    stream: CUstream,
) -> CudaResult<()> {
    let copy = unsafe { ffi::get(copy) }?;
    let manner = peer(copy.dstContext, copy.srcContext)?;
    by_layers(&copy.into(), |layer| unsafe { pitched(layer, stream, manner) })
}

pub unsafe fn cuMemcpy3DPeer(copy: *const CUDA_MEMCPY3D_PEER, default: CUstream) -> CudaResult<()> {
    let given = unsafe { ffi::get(copy) }?;
    let start = || unsafe { cuMemcpy3DPeerAsync(copy, default) };
    in_order_of(given.dstContext, given.srcContext, default, start)?;
    let session = session()?;
    if given.involves_host() { session.synchronize(&session.stream(default)?) } else { Ok(()) }
}
