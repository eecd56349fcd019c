//! From the images that programs pass to PTX, and how a failure on the way is reported.

use std::borrow::Cow;
use std::ffi::{c_uint, c_void};
use std::time::Instant;

use gpupool_api::export::say_once;
pub use gpupool_api::image::read_file;
use gpupool_api::jit_options::JitOptions;
use gpupool_api::*;
use gpupool_ptx::{ImageError, ParseError, ParseErrorKind};

use crate::model::MODELS;

/// An error code, and the cause for the caller's error log.
pub struct Rejection {
    pub code: CudaError,
    pub cause: String,
}

impl From<ImageError> for Rejection {
    fn from(error: ImageError) -> Self {
        let cause = error.to_string();
        if matches!(error, ImageError::Malformed(_)) {
            return Self { code: CudaError::INVALID_IMAGE, cause };
        }
        say_once(&format!("the software device runs PTX, and {cause}{}", remedy(&error)));
        Self { code: CudaError::NO_BINARY_FOR_GPU, cause }
    }
}

/// For those who did not compile the image.
fn remedy(error: &ImageError) -> String {
    let ImageError::NoPtxForDevice { found, .. } = error else {
        return ". PyTorch from PyPI holds no PTX; conda-forge's `pytorch=2.10.0=cuda129*` does, and runs with \
                `--soft-model sm120`"
            .into();
    };
    // A target with a letter after its number suits only that very device.
    let targets = found.split(", ").filter_map(|target| target.rsplit('_').next()?.parse().ok());
    let model = targets.min().and_then(|sm: u32| MODELS.iter().find(|model| model.sm() >= sm));
    model.map_or(String::new(), |model| format!(", or use `--soft-model {}`", model.key))
}

impl From<CudaError> for Rejection {
    fn from(code: CudaError) -> Self {
        Self { code, cause: String::new() }
    }
}

pub fn parse_code(error: &ParseError) -> CudaError {
    match error.kind {
        ParseErrorKind::Invalid => CudaError::INVALID_PTX,
        ParseErrorKind::UnsupportedVersion => CudaError::UNSUPPORTED_PTX_VERSION,
    }
}

pub fn ptx(image: &[u8], sm: u32) -> Result<Cow<'_, str>, Rejection> {
    Ok(gpupool_ptx::image(image, sm)?)
}

/// Takes one step of loading or linking, and writes its time and any cause of failure where each
/// set of options asks.
///
/// # Safety
/// The arrays and buffers behind the options are still writable.
pub unsafe fn logged<T>(
    options: &[&JitOptions],
    step: impl FnOnce() -> Result<T, Rejection>,
) -> CudaResult<T> {
    let start = Instant::now();
    let outcome = step();
    let cause = outcome.as_ref().err().map_or("", |rejection| &rejection.cause);
    for options in options {
        // SAFETY: the caller's promise.
        unsafe { options.report(b"", cause.as_bytes(), start.elapsed().as_secs_f32() * 1e3) };
    }
    outcome.map_err(|rejection| rejection.code)
}

/// [`logged`], for a load, whose options serve only that call.
///
/// # Safety
/// `options` and `values` each hold `count` entries.
pub unsafe fn logged_once<T>(
    (count, options, values): (c_uint, *mut CUjit_option, *mut *mut c_void),
    step: impl FnOnce() -> Result<T, Rejection>,
) -> CudaResult<T> {
    // SAFETY: the caller's arrays, which outlive this call.
    let options = unsafe { JitOptions::read(count, options, values) }?;
    let step = || step().inspect_err(|it| options.explain(it.code, &it.cause));
    // SAFETY: as above.
    unsafe { logged(&[&options], step) }
}
