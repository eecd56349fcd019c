//! Versions, and the driver's entry points by version.

use std::ffi::{c_char, c_int, c_uint, c_void};

use gpupool_api::*;

use crate::driver::driver;

/// The newest release of a major version. Programs built with an earlier one run on it too.
const fn release(major: u8) -> c_int {
    if major == 12 { 12090 } else { API_VERSION }
}

pub unsafe fn put<const MAJOR: u8>(version: *mut c_int) -> CudaResult<()> {
    unsafe { ffi::put(version, release(MAJOR)) }
}

/// With no driver, the version is 0.
pub unsafe fn of_driver(version: *mut c_int) -> CudaResult<()> {
    unsafe {
        driver().map_or_else(|_| ffi::put(version, 0), |driver| driver.cuDriverGetVersion(version))
    }
}

pub unsafe fn entry_point<const MAJOR: u8>(
    name: *const c_char,
    entry: *mut *mut c_void,
    flags: u64,
    status: *mut c_uint,
    default: CUstream,
) -> CudaResult<()> {
    unsafe { entry_point_of(name, entry, release(MAJOR).cast_unsigned(), flags, status, default) }
}

pub unsafe fn entry_point_of(
    name: *const c_char,
    entry: *mut *mut c_void,
    version: c_uint,
    flags: u64,
    status: *mut c_uint,
    default: CUstream,
) -> CudaResult<()> {
    let version = version.try_into().map_err(|_| CudaError::INVALID_VALUE)?;
    let flags = match (flags, default) {
        (0, CUstream::PER_THREAD) => CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM.into(),
        _ => flags,
    };
    unsafe { driver()?.cuGetProcAddress_v2(name, entry, version, flags, status) }
}
