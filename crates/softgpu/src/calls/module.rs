//! Modules.

use std::ffi::{c_char, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use gpupool_api::*;

use super::valid;
use crate::current;
use crate::driver::driver;
use crate::image::{logged_once, read_file};
use crate::module::{Code, Module};

/// The count of a call's JIT options, their names and their values.
pub(super) type RawOptions = (c_uint, *mut CUjit_option, *mut *mut c_void);

unsafe fn load(module: *mut CUmodule, image: &[u8], options: RawOptions) -> CudaResult<()> {
    let context = current::healthy()?;
    ffi::require(module)?;
    // SAFETY: the caller's pointers.
    unsafe {
        let code = logged_once(options, || Code::load(context.driver, image))?;
        context.prepare_load()?;
        ffi::put(module, Module::create(&context, code, false)?.handle)
    }
}

pub unsafe fn cuModuleLoad(module: *mut CUmodule, path: *const c_char) -> CudaResult<()> {
    current::healthy()?;
    // SAFETY: the caller's pointers.
    unsafe { load(module, &read_file(ffi::text(path)?)?, (0, null_mut(), null_mut())) }
}

pub unsafe fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) -> CudaResult<()> {
    // SAFETY: the caller's pointers.
    unsafe { cuModuleLoadDataEx(module, image, 0, null_mut(), null_mut()) }
}

pub unsafe fn cuModuleLoadDataEx(
    module: *mut CUmodule,
    data: *const c_void,
    count: c_uint,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
) -> CudaResult<()> {
    current::healthy()?;
    // SAFETY: the caller's pointers.
    unsafe { load(module, image::bytes(data)?, (count, options, values)) }
}

fn find(handle: CUmodule) -> CudaResult<Arc<Module>> {
    let module = driver()?.modules.get(handle.0)?;
    module.context.check().map(|()| module)
}

pub fn cuModuleUnload(handle: CUmodule) -> CudaResult<()> {
    let module = find(handle)?;
    if module.in_library {
        return Err(CudaError::NOT_PERMITTED);
    }
    Module::unload(module.context.driver, handle)
}

pub unsafe fn cuModuleGetFunction(
    function: *mut CUfunction,
    handle: CUmodule,
    name: *const c_char,
) -> CudaResult<()> {
    let module = find(handle)?;
    // SAFETY: the caller's pointers.
    unsafe {
        ffi::put(function, module.function(module.code.kernel_index(ffi::text(name)?)?)?.handle)
    }
}

pub unsafe fn cuModuleGetGlobal_v2(
    address: *mut CUdeviceptr,
    bytes: *mut usize,
    handle: CUmodule,
    name: *const c_char,
) -> CudaResult<()> {
    let module = find(handle)?;
    valid(!address.is_null() || !bytes.is_null())?;
    // SAFETY: the caller's pointers.
    unsafe {
        let (start, size) = module.variable(ffi::text(name)?)?;
        ffi::put_optional(address, start);
        ffi::put_optional(bytes, size);
    }
    Ok(())
}

pub unsafe fn cuModuleGetFunctionCount(count: *mut c_uint, handle: CUmodule) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(count, find(handle)?.code.kernel_count()) }
}

pub unsafe fn cuModuleGetLoadingMode(mode: *mut CUmoduleLoadingMode) -> CudaResult<()> {
    driver()?;
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(mode, CU_MODULE_LAZY_LOADING) }
}
