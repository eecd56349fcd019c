//! What the generated exports of every driver library share.
#![expect(non_snake_case, reason = "NVIDIA's names")]

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_void};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use crate::*;

/// One row of a library's `cuGetProcAddress` table.
pub struct Entry {
    pub name: &'static str,
    pub version: c_int,
    pub per_thread: bool,
    pub address: *const c_void,
}

// SAFETY: the address is that of a function.
unsafe impl Sync for Entry {}

/// Runs a call, and keeps any panic from crossing into C.
#[inline]
pub fn guard(call: impl FnOnce() -> CudaResult<()>) -> CUresult {
    match catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(CudaError::UNKNOWN)) {
        Ok(()) => 0,
        Err(error) => error.code(),
    }
}

/// Writes a line to stderr, even where that is closed, and to the error log's callbacks.
pub fn say(line: &str) {
    logs::tell(line);
    _ = std::io::stderr().write_all(format!("gpupool: {line}\n").as_bytes());
}

/// Writes what kernels printed to the C library's standard output, after what the program has printed there.
pub fn print(bytes: &[u8]) {
    unsafe extern "C" {
        static stdout: *mut c_void;
        fn fwrite(data: *const c_void, size: usize, count: usize, stream: *mut c_void) -> usize;
        fn fflush(stream: *mut c_void) -> c_int;
    }
    // SAFETY: the bytes are that long, and the stream does its own locking.
    unsafe {
        fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stdout);
        fflush(stdout);
    }
}

/// Writes a line to stderr unless this process has written it before.
pub fn say_once(line: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    // After `fork` the lock may be held for ever, and a repeated line is the lesser evil.
    if SAID.try_lock().map_or(true, |mut said| said.insert(line.to_owned())) {
        say(line);
    }
}

/// Names something that gpupool does not implement, and gives the error to return for it.
pub fn refuse(what: &str) -> CudaError {
    say_once(&format!("{what} is not supported (CUDA_ERROR_NOT_SUPPORTED)"));
    CudaError::NOT_SUPPORTED
}

/// The newest version of `name` that `version` knows, or why there is none.
fn resolve<'a>(
    entries: &'a [Entry],
    name: &[u8],
    version: c_int,
    per_thread: bool,
) -> Result<&'a Entry, u32> {
    let mut named = entries.iter().filter(|entry| entry.name.as_bytes() == name).peekable();
    named.peek().ok_or(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)?;
    named
        .filter(|entry| entry.version <= version && (per_thread || !entry.per_thread))
        .max_by_key(|entry| (entry.per_thread, entry.version))
        .ok_or(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)
}

/// # Safety
/// As `cuda.h` asks of this call.
pub unsafe fn cuGetProcAddress_v2(
    entries: &[Entry],
    symbol: *const c_char,
    function: *mut *mut c_void,
    version: c_int,
    flags: u64,
    status: *mut CUdriverProcAddressQueryResult,
) -> CudaResult<()> {
    let per_thread = match u32::try_from(flags) {
        _ if version > API_VERSION => return Err(CudaError::INVALID_VALUE),
        Ok(CU_GET_PROC_ADDRESS_DEFAULT | CU_GET_PROC_ADDRESS_LEGACY_STREAM) => false,
        Ok(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) => true,
        _ => return Err(CudaError::INVALID_VALUE),
    };
    // SAFETY: the caller's pointers.
    unsafe {
        let found = resolve(entries, ffi::text(symbol)?.to_bytes(), version, per_thread);
        ffi::put_optional(status, found.err().unwrap_or(CU_GET_PROC_ADDRESS_SUCCESS));
        ffi::put(function, found.map_or(std::ptr::null_mut(), |entry| entry.address.cast_mut()))
    }
}

/// # Safety
/// As `cuda.h` asks of this call.
pub unsafe fn cuGetProcAddress(
    entries: &[Entry],
    symbol: *const c_char,
    function: *mut *mut c_void,
    version: c_int,
    flags: u64,
) -> CudaResult<()> {
    let mut status = CU_GET_PROC_ADDRESS_SUCCESS;
    // SAFETY: the caller's pointers, and a local.
    unsafe { cuGetProcAddress_v2(entries, symbol, function, version, flags, &raw mut status) }?;
    if status == CU_GET_PROC_ADDRESS_SUCCESS { Ok(()) } else { Err(CudaError::NOT_FOUND) }
}

/// # Safety
/// As `cuda.h` asks of this call.
pub unsafe fn cuGetErrorName(code: CUresult, text: *mut *const c_char) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { put_description(text, crate::error::describe(code).map(|(name, _)| name.as_ptr())) }
}

/// # Safety
/// As `cuda.h` asks of this call.
pub unsafe fn cuGetErrorString(code: CUresult, text: *mut *const c_char) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { put_description(text, crate::error::describe(code).map(|(_, words)| words.as_ptr())) }
}

unsafe fn put_description(
    text: *mut *const c_char,
    found: Option<*const c_char>,
) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(text, found.unwrap_or(std::ptr::null())) }?;
    found.map(drop).ok_or(CudaError::INVALID_VALUE)
}

/// The private tables are not documented, so none is given. NVIDIA's compilers ask for one and carry on without it.
///
/// # Safety
/// As `cuda.h` asks of this call.
pub unsafe fn cuGetExportTable(table: *mut *const c_void, id: *const CUuuid) -> CudaResult<()> {
    const ASKED_BY_THE_RUNTIME: [u8; 4] = [0x6b, 0xd5, 0xfb, 0x6c];
    // SAFETY: the caller's pointers.
    let id = unsafe { ffi::put(table, std::ptr::null()).and(ffi::get(id)) }?;
    if id.bytes.starts_with(&ASKED_BY_THE_RUNTIME) {
        say_once(
            "this program carries its own copy of NVIDIA's CUDA runtime (as CuPy does, and nvcc's \
             programs by default), which works only with NVIDIA's driver; build it with \
             `nvcc -cudart shared`, or run it with `--route direct` on a machine with an NVIDIA GPU",
        );
    }
    Err(CudaError::NOT_SUPPORTED)
}
