//! What passes between the software driver and its math library. Both are built from this file.

use std::ffi::c_void;

use gpupool_api::{CUresult, CUstream};

/// The driver's `gpupoolSoftQueue`. It owns the routine from then on, even if it fails.
pub type Queue = unsafe extern "C" fn(CUstream, Routine) -> CUresult;

/// Native code that takes a kernel's place in a stream or a graph.
#[repr(C)]
pub struct Routine {
    /// Static UTF-8.
    pub name: *const u8,
    pub name_len: usize,
    pub data: *mut c_void,
    /// Called on any thread, any number of times. An error is sticky.
    pub run: unsafe extern "C" fn(*mut c_void, Door) -> CUresult,
    pub release: unsafe extern "C" fn(*mut c_void),
}

/// Open while a routine runs, to any thread.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Door {
    pub state: *const c_void,
    /// If the context's kernels could do the same, keeps the bytes in place until the routine ends. If
    /// not, faults the context. It also fails once the context has.
    pub reach: unsafe extern "C" fn(*const c_void, &Reach) -> CUresult,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Reach {
    pub start: u64,
    pub len: u64,
    pub alignment: u8,
    pub is_written: bool,
    /// Every byte is used, and not only some rows.
    pub is_dense: bool,
}
