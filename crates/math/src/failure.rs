//! Why a call failed, in terms that fit any of the libraries.

use gpupool_api::CudaError;

use crate::Library;
use crate::constants::*;
use crate::travel::{Reader, Travel, Writer};

pub type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub kind: Kind,
    /// What to tell the user. Without it the status speaks for itself, as when a caller tries engines in turn.
    pub why: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Uninitialised,
    Invalid,
    Unsupported,
    OutOfMemory,
    Failed,
    /// What a real library returned.
    Status(i32),
}

impl Failure {
    pub fn new(kind: Kind, why: impl Into<String>) -> Self {
        Self { kind, why: Some(why.into()) }
    }

    pub fn invalid(why: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, why)
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(Kind::Unsupported, format!("{what} is not supported"))
    }

    pub(crate) fn check(status: i32) -> Outcome<()> {
        if status == 0 { Ok(()) } else { Err(Kind::Status(status).into()) }
    }

    pub fn status(&self, library: Library) -> i32 {
        let (blas, dnn) = match self.kind {
            Kind::Uninitialised => (CUBLAS_STATUS_NOT_INITIALIZED, CUDNN_STATUS_NOT_INITIALIZED),
            Kind::Invalid => (CUBLAS_STATUS_INVALID_VALUE, CUDNN_STATUS_BAD_PARAM),
            Kind::Unsupported => (CUBLAS_STATUS_NOT_SUPPORTED, CUDNN_STATUS_NOT_SUPPORTED),
            Kind::OutOfMemory => {
                (CUBLAS_STATUS_ALLOC_FAILED, CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)
            }
            Kind::Failed => (CUBLAS_STATUS_EXECUTION_FAILED, CUDNN_STATUS_EXECUTION_FAILED),
            Kind::Status(status) => (status, status),
        };
        if library == Library::Dnn { dnn } else { blas }
    }

    /// The kind that a library's own status is of. cuDNN's thousands are its categories.
    pub fn category(&self) -> Kind {
        match self.kind {
            Kind::Status(CUBLAS_STATUS_NOT_INITIALIZED | 1000..2000) => Kind::Uninitialised,
            Kind::Status(CUBLAS_STATUS_INVALID_VALUE | 2000..3000) => Kind::Invalid,
            Kind::Status(CUBLAS_STATUS_NOT_SUPPORTED | 3000..4000) => Kind::Unsupported,
            Kind::Status(
                CUBLAS_STATUS_ALLOC_FAILED | CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,
            ) => Kind::OutOfMemory,
            Kind::Status(_) => Kind::Failed,
            kind => kind,
        }
    }
}

/// Refuses arguments that break a rule of the call.
pub(crate) fn ensure(holds: bool, why: impl FnOnce() -> String) -> Outcome<()> {
    if holds { Ok(()) } else { Err(Failure::invalid(why())) }
}

impl From<Kind> for Failure {
    fn from(kind: Kind) -> Self {
        Self { kind, why: None }
    }
}

impl From<CudaError> for Failure {
    fn from(error: CudaError) -> Self {
        let kind = match error {
            CudaError::INVALID_VALUE => {
                return Self::invalid("an argument is null or out of range");
            }
            CudaError::NOT_INITIALIZED | CudaError::NO_DEVICE => Kind::Uninitialised,
            CudaError::NOT_SUPPORTED => Kind::Unsupported,
            CudaError::OUT_OF_MEMORY => Kind::OutOfMemory,
            _ => Kind::Failed,
        };
        Self::new(kind, format!("the driver returned {error}"))
    }
}

const KINDS: [Kind; 5] =
    [Kind::Uninitialised, Kind::Invalid, Kind::Unsupported, Kind::OutOfMemory, Kind::Failed];

impl Travel for Failure {
    fn put(&self, writer: &mut Writer) {
        KINDS.iter().position(|kind| *kind == self.kind).put(writer);
        self.status(Library::Blas).put(writer);
        self.why.clone().map(String::into_bytes).put(writer);
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        let (index, status) = (<Option<usize> as Travel>::take(reader)?, i32::take(reader)?);
        let kind = index.map_or(Some(Kind::Status(status)), |index| KINDS.get(index).copied())?;
        let why = <Option<Vec<u8>> as Travel>::take(reader)?;
        Some(Self { kind, why: why.map(|bytes| String::from_utf8_lossy(&bytes).into()) })
    }
}
