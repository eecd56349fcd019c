//! The error log's callbacks. They hear each line that the library which holds them writes to stderr.
#![expect(non_snake_case, reason = "NVIDIA's names")]

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{PoisonError, RwLock};

use crate::*;

struct Listeners {
    /// Each with its user's data.
    all: Vec<(CUlogsCallbackHandle, CUlogsCallback, usize)>,
    last_handle: usize,
}

/// Read while callbacks run, so that none runs once it has been unregistered.
static LISTENERS: RwLock<Listeners> = RwLock::new(Listeners { all: Vec::new(), last_handle: 0 });

thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

pub(crate) fn tell(line: &str) {
    // After `fork` the lock may be held for ever.
    let Ok(listeners) = LISTENERS.try_read() else { return };
    if IS_IN_CALLBACK.replace(true) {
        return;
    }
    for &(_, callback, data) in &listeners.all {
        let Some(callback) = callback else { continue };
        let (mut text, data) = (format!("{line}\0").into_bytes(), data as *mut c_void);
        // SAFETY: the program registered it with this data, and the text is its own copy.
        unsafe { callback(data, CU_LOG_LEVEL_ERROR, text.as_mut_ptr().cast(), line.len()) };
    }
    IS_IN_CALLBACK.set(false);
}

fn change<T>(work: impl FnOnce(&mut Listeners) -> CudaResult<T>) -> CudaResult<T> {
    if IS_IN_CALLBACK.get() {
        return Err(CudaError::NOT_PERMITTED);
    }
    work(&mut LISTENERS.write().unwrap_or_else(PoisonError::into_inner))
}

/// # Safety
/// As `cuda.h` asks of this call.
pub unsafe fn cuLogsRegisterCallback(
    callback: CUlogsCallback,
    data: *mut c_void,
    output: *mut CUlogsCallbackHandle,
) -> CudaResult<()> {
    callback.ok_or(CudaError::INVALID_VALUE)?;
    change(|listeners| {
        listeners.last_handle += 1;
        let handle = CUlogsCallbackHandle(listeners.last_handle);
        listeners.all.push((handle, callback, data as usize));
        // SAFETY: the caller's pointer.
        unsafe { ffi::put_optional(output, handle) };
        Ok(())
    })
}

pub fn cuLogsUnregisterCallback(handle: CUlogsCallbackHandle) -> CudaResult<()> {
    change(|listeners| {
        let place = listeners.all.iter().position(|listener| listener.0 == handle);
        place.map(|place| _ = listeners.all.remove(place)).ok_or(CudaError::INVALID_VALUE)
    })
}
