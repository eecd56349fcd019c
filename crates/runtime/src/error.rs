//! The runtime's own error codes, and each thread's last error.
//!
//! A fault needs nothing here to be sticky: the driver fails every later call in its context.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_uint};
use std::num::NonZeroU32;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpupool_api::{CudaError, CudaResult, export};

/// The codes that the driver does not have.
#[derive(Clone, Copy)]
pub enum Own {
    InvalidConfiguration = 9,
    InvalidPitch = 12,
    InvalidSymbol = 13,
    InvalidDirection = 21,
    InsufficientDriver = 35,
    MissingConfiguration = 52,
    InvalidDeviceFunction = 98,
}

impl From<Own> for CudaError {
    fn from(own: Own) -> Self {
        NonZeroU32::new(own as u32).map_or(Self::UNKNOWN, Self::from)
    }
}

static DESCRIPTIONS: &[(c_uint, &CStr, &CStr)] = &include!(concat!(env!("OUT_DIR"), "/errors.rs"));
const UNRECOGNISED: &CStr = c"unrecognized error code";

thread_local! {
    static LAST: Cell<c_uint> = const { Cell::new(0) };
}

/// Runs a call, keeps any panic from crossing into C, and remembers a failure.
#[inline]
pub fn guard(call: impl FnOnce() -> CudaResult<()>) -> c_uint {
    let code = export::guard(call);
    // That work is unfinished is an answer, not a failure.
    if code != 0 && code != CudaError::NOT_READY.code() {
        LAST.set(code);
    }
    code
}

/// Runs a call that has no way to report a panic.
pub fn contain<T: Default>(call: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_default()
}

pub fn refuse(what: &str) -> CudaError {
    export::say_once(&format!("{what} is not supported (cudaErrorNotSupported)"));
    CudaError::NOT_SUPPORTED
}

pub fn last() -> c_uint {
    LAST.get()
}

pub fn take_last() -> c_uint {
    LAST.take()
}

fn describe(code: c_uint) -> (&'static CStr, &'static CStr) {
    let found = DESCRIPTIONS.iter().find(|entry| entry.0 == code);
    found.map_or((UNRECOGNISED, UNRECOGNISED), |entry| (entry.1, entry.2))
}

pub fn name(code: c_uint) -> *const c_char {
    describe(code).0.as_ptr()
}

pub fn text(code: c_uint) -> *const c_char {
    describe(code).1.as_ptr()
}
