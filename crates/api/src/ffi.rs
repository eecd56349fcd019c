//! Reads and writes through a caller's pointers, refusing null ones as CUDA does.

use std::ffi::{CStr, c_char, c_int};

use crate::{CudaError, CudaResult};

/// Reads a required input.
///
/// # Safety
/// `pointer` is null or readable.
pub unsafe fn get<T: Copy>(pointer: *const T) -> CudaResult<T> {
    require(pointer)?;
    // SAFETY: not null, so readable.
    Ok(unsafe { pointer.read_unaligned() })
}

/// The value that a call writes through a pointer.
pub fn made<T: Default>(call: impl FnOnce(*mut T) -> CudaResult<()>) -> CudaResult<T> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// Writes a required output.
///
/// # Safety
/// `pointer` is null or writable.
pub unsafe fn put<T>(pointer: *mut T, value: T) -> CudaResult<()> {
    require(pointer)?;
    // SAFETY: not null, so writable.
    unsafe { pointer.write_unaligned(value) };
    Ok(())
}

/// Writes an output that the caller may decline.
///
/// # Safety
/// `pointer` is null or writable.
pub unsafe fn put_optional<T>(pointer: *mut T, value: T) {
    // SAFETY: the same contract; a null pointer is no error here.
    _ = unsafe { put(pointer, value) };
}

/// Refuses a null pointer, before work that would be wasted.
pub fn require<T>(pointer: *const T) -> CudaResult<()> {
    if pointer.is_null() { Err(CudaError::INVALID_VALUE) } else { Ok(()) }
}

/// Borrows an array, which may be null when it is empty.
///
/// # Safety
/// `pointer` is null or points to `count` values that outlive `'a`.
pub unsafe fn slice<'a, T>(pointer: *const T, count: usize) -> CudaResult<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if pointer.is_null()
        || !pointer.is_aligned()
        || count > isize::MAX.unsigned_abs() / size_of::<T>()
    {
        return Err(CudaError::INVALID_VALUE);
    }
    // SAFETY: checked above, and vouched for by the caller.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// Borrows a required string.
///
/// # Safety
/// `pointer` is null or a NUL-terminated string that outlives `'a`.
pub unsafe fn text<'a>(pointer: *const c_char) -> CudaResult<&'a CStr> {
    require(pointer)?;
    // SAFETY: not null, so a string.
    Ok(unsafe { CStr::from_ptr(pointer) })
}

/// Writes as much of `text` as fits, and a NUL. Returns how many bytes that took.
///
/// # Safety
/// `buffer` is null or has room for `capacity` bytes.
pub unsafe fn put_text(buffer: *mut c_char, capacity: c_int, text: &[u8]) -> CudaResult<usize> {
    require(buffer)?;
    let room = usize::try_from(capacity)
        .ok()
        .and_then(|bytes| bytes.checked_sub(1))
        .ok_or(CudaError::INVALID_VALUE)?;
    let length = text.len().min(room);
    // SAFETY: `length + 1` is at most `capacity`.
    unsafe {
        buffer.cast::<u8>().copy_from_nonoverlapping(text.as_ptr(), length);
        buffer.add(length).write(0);
    }
    Ok(length + 1)
}
