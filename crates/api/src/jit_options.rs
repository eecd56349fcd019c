//! The option arrays of loads and links: settings going in, and logs and timings coming out.

use std::ffi::{c_int, c_uint, c_void};

use crate::*;

/// A caller's options. The arrays are written to later, so a link's must outlive it, as `cuLinkCreate` demands.
#[derive(Default)]
pub struct JitOptions {
    /// The options whose value is a number.
    pub settings: Vec<(CUjit_option, u64)>,
    info: Log,
    error: Log,
    wall_time: Option<*mut *mut c_void>,
}

// SAFETY: the pointers are to the caller's memory, which is not tied to a thread.
unsafe impl Send for JitOptions {}

#[derive(Default)]
struct Log {
    buffer: Option<*mut c_void>,
    /// The slot that held the capacity and receives the length, and that capacity.
    size: Option<(*mut *mut c_void, c_int)>,
}

/// Whether an option's value is a number, and so means the same in another process.
pub fn is_setting(option: CUjit_option) -> bool {
    matches!(
        option,
        CU_JIT_MAX_REGISTERS
            | CU_JIT_THREADS_PER_BLOCK
            | CU_JIT_OPTIMIZATION_LEVEL..=CU_JIT_FAST_COMPILE
            | CU_JIT_LTO..=CU_JIT_FMA
            | CU_JIT_OPTIMIZE_UNUSED_DEVICE_VARIABLES..CU_JIT_NUM_OPTIONS
    )
}

impl JitOptions {
    /// # Safety
    /// `options` and `values` each hold `count` entries.
    pub unsafe fn read(
        count: c_uint,
        options: *mut CUjit_option,
        values: *mut *mut c_void,
    ) -> CudaResult<Self> {
        let mut read = Self::default();
        // SAFETY: the caller's array.
        for (index, &option) in unsafe { ffi::slice(options, count as usize) }?.iter().enumerate() {
            ffi::require(values)?;
            // SAFETY: `index` is below `count`.
            let (slot, value) = unsafe { (values.add(index), values.add(index).read()) };
            let capacity = c_int::try_from(value as usize & 0xffff_ffff).unwrap_or(c_int::MAX);
            match option {
                CU_JIT_INFO_LOG_BUFFER => read.info.buffer = Some(value),
                CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES => read.info.size = Some((slot, capacity)),
                CU_JIT_ERROR_LOG_BUFFER => read.error.buffer = Some(value),
                CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES => read.error.size = Some((slot, capacity)),
                CU_JIT_WALL_TIME => read.wall_time = Some(slot),
                _ if is_setting(option) => read.settings.push((option, value as u64)),
                CU_JIT_NUM_OPTIONS.. => return Err(CudaError::INVALID_VALUE),
                _ => {
                    return Err(export::refuse(&format!(
                        "JIT option {option}, which passes symbol names or addresses,"
                    )));
                }
            }
        }
        Ok(read)
    }

    /// Says why a load found an image invalid, if the caller has no log to read that in.
    pub fn explain(&self, code: CudaError, cause: &str) {
        let invalid =
            [CudaError::INVALID_PTX, CudaError::UNSUPPORTED_PTX_VERSION, CudaError::INVALID_IMAGE];
        if self.error.buffer.is_none() && invalid.contains(&code) && !cause.is_empty() {
            export::say_once(&format!("cannot load a module: {} ({code})", cause.trim_end()));
        }
    }

    /// Fills in whichever outputs the caller asked for.
    ///
    /// # Safety
    /// The arrays given to [`Self::read`], and the buffers that they name, are still writable.
    pub unsafe fn report(&self, info: &[u8], error: &[u8], milliseconds: f32) {
        for (log, text) in [(&self.info, info), (&self.error, error)] {
            if let (Some(buffer), Some((slot, capacity))) = (log.buffer, log.size) {
                // SAFETY: the caller's buffer of that capacity, and its slot.
                unsafe {
                    let written = ffi::put_text(buffer.cast(), capacity, text).unwrap_or(0);
                    slot.cast::<usize>().write(if text.is_empty() { 0 } else { written });
                }
            }
        }
        if let Some(slot) = self.wall_time {
            // SAFETY: the caller's slot, which receives the float itself.
            unsafe { slot.cast::<f32>().write(milliseconds) };
        }
    }
}
