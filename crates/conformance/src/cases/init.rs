//! Initialisation, error texts and the lookup of entry points.

use crate::driver;
use crate::kit::*;

cases![
    calls_before_init.fresh(),
    error_names,
    log_callbacks.gpupool_only(),
    lookup_by_version,
    lookup_of_absent_names,
    looked_up_call_works,
    profiler_switches,
    unsupported_calls_say_so.gpupool_only(),
];

fn calls_before_init() {
    check!(
        driver_version() >= 12040,
        "the driver's version is {}, and gpupool needs 12.4",
        driver_version()
    );
    refused!(NOT_INITIALIZED, cuDeviceGetCount(&mut 0));
    refused!(NOT_INITIALIZED, cuMemAlloc_v2(&mut 0, 4));
    refused!(INVALID_VALUE, cuInit(1 << 20));
    cu!(cuInit(0));
    cu!(cuInit(0));
    same!(current(), CUcontext::NULL);
    refused!(INVALID_CONTEXT, cuMemAlloc_v2(&mut 0, 4));
    refused!(INVALID_VALUE, cuDriverGetVersion(null_mut()));
}

fn error_names() {
    same!(kept_text(get!(|name| cuGetErrorName(0, name))), "CUDA_SUCCESS");
    same!(kept_text(get!(|name| cuGetErrorName(700, name))), "CUDA_ERROR_ILLEGAL_ADDRESS");
    check!(!kept_text(get!(|text| cuGetErrorString(2, text))).is_empty());
    let mut name = c"unchanged".as_ptr();
    refused!(INVALID_VALUE, cuGetErrorName(12_345, &mut name));
    check!(name.is_null());
}

pub fn look_up(
    name: &CStr,
    version: i32,
    flags: u32,
) -> (*mut c_void, CUdriverProcAddressQueryResult) {
    let (mut address, mut status) = (std::ptr::dangling_mut(), u32::MAX);
    cu!(cuGetProcAddress_v2(name.as_ptr(), &mut address, version, flags.into(), &mut status));
    (address, status)
}

fn lookup_by_version() {
    let found = |name, version, flags| {
        let (address, status) = look_up(name, version, flags);
        check!(
            !address.is_null() && status == CU_GET_PROC_ADDRESS_SUCCESS,
            "{name:?} {version} was not found"
        );
        address
    };
    let (legacy, per_thread) =
        (CU_GET_PROC_ADDRESS_LEGACY_STREAM, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    same!(found(c"cuMemAlloc", 12000, legacy), found(c"cuMemAlloc", 3020, legacy));
    check!(found(c"cuGetProcAddress", 11030, legacy) != found(c"cuGetProcAddress", 12000, legacy));
    check!(found(c"cuCtxCreate", 3020, legacy) != found(c"cuCtxCreate", 11040, legacy));
    same!(found(c"cuMemAlloc", 12000, per_thread), found(c"cuMemAlloc", 12000, legacy));
    check!(found(c"cuStreamQuery", 12000, per_thread) != found(c"cuStreamQuery", 12000, legacy));
    same!(
        found(c"cuStreamQuery", 12000, CU_GET_PROC_ADDRESS_DEFAULT),
        found(c"cuStreamQuery", 12000, legacy)
    );
    let by_old_call: *mut c_void =
        get!(|address| cuGetProcAddress(c"cuMemAlloc".as_ptr(), address, 11030, 0));
    same!(by_old_call, found(c"cuMemAlloc", 11030, legacy));
}

fn lookup_of_absent_names() {
    same!(look_up(c"cuNoSuchCall", 12000, 0), (null_mut(), CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND));
    same!(
        look_up(c"cuMemAllocAsync", 11000, 0),
        (null_mut(), CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)
    );
    refused!(
        INVALID_VALUE,
        cuGetProcAddress_v2(c"cuInit".as_ptr(), &mut null_mut(), 990_000, 0, null_mut())
    );
}

/// Looks an entry point up as CUDA 12.0 has it.
///
/// # Safety
/// `F` is that entry point's type.
pub unsafe fn entry_point<F>(name: &CStr, flags: u32) -> F {
    let address: *mut c_void =
        get!(|out| cuGetProcAddress_v2(name.as_ptr(), out, 12000, flags.into(), null_mut()));
    check!(!address.is_null(), "{name:?} was not found");
    // SAFETY: the caller names the type.
    unsafe { std::mem::transmute_copy(&address) }
}

fn looked_up_call_works() {
    // SAFETY: the type of cuDeviceGetCount.
    let get_count: extern "C" fn(&mut i32) -> CUresult =
        unsafe { entry_point(c"cuDeviceGetCount", 0) };
    let mut count = 0;
    same!(get_count(&mut count), 0);
    same!(count, device_count());
}

/// What NVIDIA's driver logs is not documented.
fn log_callbacks() {
    unsafe extern "C" fn hear(
        heard: *mut c_void,
        _: u32,
        text: *mut std::ffi::c_char,
        length: usize,
    ) {
        // SAFETY: the vector below, and a message of that length.
        unsafe {
            (*heard.cast::<Vec<u8>>()).extend(std::slice::from_raw_parts(text.cast::<u8>(), length))
        };
    }
    let provoke = |name| {
        // SAFETY: both calls take one handle.
        let destroy: extern "C" fn(usize) -> CUresult = unsafe { entry_point(name, 0) };
        same!(destroy(0), CudaError::NOT_SUPPORTED.code());
    };
    let mut heard = Vec::<u8>::new();
    refused!(INVALID_VALUE, cuLogsRegisterCallback(None, null_mut(), null_mut()));
    let handle = get!(|out| cuLogsRegisterCallback(Some(hear), (&raw mut heard).cast(), out));
    provoke(c"cuTexRefDestroy");
    cu!(cuLogsUnregisterCallback(handle));
    refused!(INVALID_VALUE, cuLogsUnregisterCallback(handle));
    provoke(c"cuArrayDestroy");
    same!(
        String::from_utf8_lossy(&heard),
        "cuTexRefDestroy is not supported (CUDA_ERROR_NOT_SUPPORTED)"
    );
}

fn profiler_switches() {
    cu!(cuProfilerStart());
    cu!(cuProfilerStop());
}

fn unsupported_calls_say_so() {
    check!(driver::get().symbol("cuTexRefCreate").is_some());
    // SAFETY: the type of cuTexRefCreate.
    let create: extern "C" fn(&mut usize) -> CUresult =
        unsafe { entry_point(c"cuTexRefCreate", 0) };
    same!(create(&mut 0), CudaError::NOT_SUPPORTED.code());
    refused!(NOT_SUPPORTED, cuGetExportTable(&mut null(), &CUuuid::default()));
    check_context_works();
}
