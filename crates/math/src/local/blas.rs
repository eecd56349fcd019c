//! cuBLAS's handles.

use std::ffi::c_void;

use gpupool_api::{CUstream, ffi};

use super::{driver, enter, open, put_int, put_property};
use crate::constants::*;
use crate::failure::ensure;
use crate::registry::{self, Find};
use crate::{Address, Backend, Blas, Library, Outcome, Place, Stream};

fn change(handle: usize, change: impl FnOnce(&mut Blas)) -> Outcome<()> {
    unsafe { Blas::find(handle) }.and_then(|_| registry::with(handle, change))
}

unsafe fn read<T>(handle: usize, target: *mut T, read: impl FnOnce(Blas) -> T) -> Outcome<()> {
    Ok(unsafe { ffi::put(target, read(Blas::find(handle)?)) }?)
}

/// Queues a call that has one result. One that is for the host goes by way of the device, and is waited for.
pub(crate) unsafe fn with_result(
    handle: Blas,
    result: usize,
    bytes: usize,
    queue: impl FnOnce(Blas, Address) -> Outcome<()>,
) -> Outcome<()> {
    ensure(result != 0, || "the result is null".into())?;
    if handle.place(bytes) == Place::Device {
        return queue(handle, Address(result as u64));
    }
    let (driver, stream, mut scratch) = (driver()?, handle.stream.0, 0);
    enter()?;
    unsafe {
        driver.cuMemAllocAsync(&raw mut scratch, bytes, stream)?;
        let on_device = Blas { pointer_mode: CUBLAS_POINTER_MODE_DEVICE, ..handle };
        let fetched = queue(on_device, Address(scratch)).and_then(|()| {
            Ok(driver.cuMemcpyDtoHAsync_v2(result as *mut c_void, scratch, bytes, stream)?)
        });
        let freed = driver.cuMemFreeAsync(scratch, stream).and(driver.cuStreamSynchronize(stream));
        fetched.and(Ok(freed?))
    }
}

pub unsafe fn cublasCreate_v2(backend: &dyn Backend, handle: *mut usize) -> Outcome<()> {
    unsafe { open(backend, Library::Blas, handle, Blas::default()) }
}

pub fn cublasDestroy_v2(handle: usize) -> Outcome<()> {
    unsafe { Blas::find(handle) }.and_then(|_| registry::destroy::<Blas>(handle))
}

pub unsafe fn cublasGetVersion_v2(
    backend: &dyn Backend,
    _: usize,
    version: *mut i32,
) -> Outcome<()> {
    unsafe { put_int(version, backend.version(Library::Blas)?) }
}

pub unsafe fn cublasGetProperty(backend: &dyn Backend, which: i32, value: *mut i32) -> Outcome<()> {
    unsafe { put_property(backend.version(Library::Blas)?, which, value) }
}

/// As documented, this also takes back the workspace.
pub fn cublasSetStream_v2(handle: usize, stream: usize) -> Outcome<()> {
    change(handle, |it| (it.stream, it.workspace) = (Stream(CUstream(stream)), None))
}

pub unsafe fn cublasGetStream_v2(handle: usize, stream: *mut usize) -> Outcome<()> {
    unsafe { read(handle, stream, |it| it.stream.0.0) }
}

pub fn cublasSetWorkspace_v2(handle: usize, workspace: *mut c_void, bytes: usize) -> Outcome<()> {
    let address = Address(workspace as u64);
    ensure(address.0.is_multiple_of(256), || "the workspace is not aligned to 256 bytes".into())?;
    change(handle, |it| it.workspace = Some((address, bytes)))
}

pub fn cublasSetPointerMode_v2(handle: usize, mode: i32) -> Outcome<()> {
    let is_known = matches!(mode, CUBLAS_POINTER_MODE_HOST | CUBLAS_POINTER_MODE_DEVICE);
    ensure(is_known, || format!("{mode} is not a pointer mode"))?;
    change(handle, |it| it.pointer_mode = mode)
}

pub unsafe fn cublasGetPointerMode_v2(handle: usize, mode: *mut i32) -> Outcome<()> {
    unsafe { read(handle, mode, |it| it.pointer_mode) }
}

pub fn cublasSetMathMode(handle: usize, mode: i32) -> Outcome<()> {
    ensure((0..32).contains(&mode), || format!("{mode} is not a math mode"))?;
    change(handle, |it| it.math_mode = mode)
}

pub unsafe fn cublasGetMathMode(handle: usize, mode: *mut i32) -> Outcome<()> {
    unsafe { read(handle, mode, |it| it.math_mode) }
}

pub fn cublasSetSmCountTarget(handle: usize, count: i32) -> Outcome<()> {
    ensure(count >= 0, || format!("the count is {count}, which is negative"))?;
    change(handle, |it| it.sm_count_target = count)
}

pub unsafe fn cublasGetSmCountTarget(handle: usize, count: *mut i32) -> Outcome<()> {
    unsafe { read(handle, count, |it| it.sm_count_target) }
}
