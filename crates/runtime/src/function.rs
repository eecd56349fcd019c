//! Kernels, which a program names by their host functions or by the driver's handles.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use gpupool_api::*;

use crate::driver::driver;
use crate::error::Own;
use crate::registry;
use crate::structs::cudaFuncAttributes;

/// `cudaFuncAttributeSharedMemoryMode`, the one attribute whose number is not the driver's.
const SHARED_MEMORY_MODE: c_uint = 16;
/// Values of `cudaSharedMemConfig`.
const FOUR_BYTE_BANKS: c_uint = 1;
const EIGHT_BYTE_BANKS: c_uint = 2;

/// Uses a kernel. What is not a registered host function is taken for a handle, and the driver says if it is none.
pub fn with_kernel<T>(
    function: *const c_void,
    work: impl FnOnce(CUkernel) -> CudaResult<T>,
) -> CudaResult<T> {
    if let Some(kernel) = registry::kernel(function)? {
        return work(kernel);
    }
    if function.is_null() {
        return Err(Own::InvalidDeviceFunction.into());
    }
    work(CUkernel(function.addr())).map_err(|error| match error {
        CudaError::INVALID_HANDLE => Own::InvalidDeviceFunction.into(),
        other => other,
    })
}

/// A kernel's function in the current context.
pub fn find(function: *const c_void) -> CudaResult<CUfunction> {
    with_kernel(function, |kernel| {
        let mut found = CUfunction::NULL;
        unsafe { driver()?.cuKernelGetFunction(&raw mut found, kernel) }?;
        Ok(found)
    })
}

pub fn attribute(attribute: c_uint) -> CUfunction_attribute {
    if attribute == SHARED_MEMORY_MODE { CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE } else { attribute }
}

pub unsafe fn get(output: *mut CUfunction, function: *const c_void) -> CudaResult<()> {
    unsafe { ffi::put(output, find(function)?) }
}

pub unsafe fn get_kernel(output: *mut CUkernel, stub: *const c_void) -> CudaResult<()> {
    unsafe { ffi::put(output, registry::kernel(stub)?.ok_or(Own::InvalidDeviceFunction)?) }
}

pub unsafe fn attributes<const MAJOR: u8>(
    output: *mut cudaFuncAttributes,
    function: *const c_void,
) -> CudaResult<()> {
    const SIZES: [CUfunction_attribute; 3] = [
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
        CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES,
        CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
    ];
    const NUMBERS: [CUfunction_attribute; 15] = [
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        CU_FUNC_ATTRIBUTE_NUM_REGS,
        CU_FUNC_ATTRIBUTE_PTX_VERSION,
        CU_FUNC_ATTRIBUTE_BINARY_VERSION,
        CU_FUNC_ATTRIBUTE_CACHE_MODE_CA,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
        CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
        CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
        CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
        CU_FUNC_ATTRIBUTE_DEVICE_NODE_UPDATE_SUPPORTED,
        CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE,
    ];
    ffi::require(output)?;
    let (driver, function) = (driver()?, find(function)?);
    let read = |attribute| {
        let mut value = 0;
        match unsafe { driver.cuFuncGetAttribute(&raw mut value, attribute, function) } {
            // A driver that is older than the attribute.
            Ok(()) | Err(CudaError::INVALID_VALUE) => Ok(value),
            Err(error) => Err(error),
        }
    };
    let mut all = cudaFuncAttributes { sizes: [0; _], numbers: [0; _] };
    for (size, attribute) in all.sizes.iter_mut().zip(SIZES) {
        *size = read(attribute)?.cast_unsigned() as usize;
    }
    let known = if MAJOR == 12 { &NUMBERS[..13] } else { &NUMBERS[..] };
    for (number, attribute) in all.numbers.iter_mut().zip(known) {
        *number = read(*attribute)?;
    }
    unsafe { ffi::put(output, all) }
}

pub unsafe fn count_parameters(function: *const c_void, count: *mut usize) -> CudaResult<()> {
    let (driver, function) = (driver()?, find(function)?);
    let (mut index, mut offset) = (0, 0);
    loop {
        match unsafe { driver.cuFuncGetParamInfo(function, index, &raw mut offset, null_mut()) } {
            Ok(()) => index += 1,
            Err(CudaError::INVALID_VALUE) => return unsafe { ffi::put(count, index) },
            Err(error) => return Err(error),
        }
    }
}

/// Every device that CUDA 12 supports has banks of a fixed size, so a choice does nothing.
pub fn choose_banks(choice: c_uint) -> CudaResult<()> {
    if choice <= EIGHT_BYTE_BANKS { Ok(()) } else { Err(CudaError::INVALID_VALUE) }
}

pub fn choose_banks_of(function: *const c_void, choice: c_uint) -> CudaResult<()> {
    find(function).and_then(|_| choose_banks(choice))
}

pub unsafe fn get_banks(output: *mut c_uint) -> CudaResult<()> {
    unsafe { ffi::put(output, FOUR_BYTE_BANKS) }
}
