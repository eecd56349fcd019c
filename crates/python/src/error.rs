//! The package's exceptions, and the name of the argument that caused one.

use std::fmt::Display;

use gpupool_api::CudaError as Code;
use pyo3::exceptions::{PyMemoryError, PyOverflowError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(
    gpupool,
    CudaError,
    PyRuntimeError,
    "The CUDA driver is missing, or a call to it failed."
);
pyo3::create_exception!(
    gpupool,
    CommunicatorError,
    PyRuntimeError,
    "NCCL is missing, or a communicator failed."
);

/// The exception for a driver call that failed.
#[cold]
pub fn driver_failure(call: &str, code: Code) -> PyErr {
    let remedy = match code {
        Code::STREAM_CAPTURE_IMPLICIT => {
            ". In a capture, name one of the captured streams in every call"
        }
        Code::STREAM_CAPTURE_UNSUPPORTED => {
            ". The host cannot wait for a stream while it is being captured"
        }
        Code::STREAM_CAPTURE_INVALIDATED => ". An earlier call in this capture failed",
        Code::STREAM_CAPTURE_UNJOINED => {
            ". Pass every stream of the block to capture(), or make a captured stream wait for it"
        }
        Code::STREAM_CAPTURE_ISOLATION | Code::CAPTURED_EVENT => {
            ". An event must be recorded and waited for on the same side of a capture"
        }
        Code::NO_DEVICE => ". `gpupool run -- COMMAND` gives a program devices",
        _ => "",
    };
    let message = format!("{call} failed with {code}{remedy}");
    if code == Code::OUT_OF_MEMORY {
        PyMemoryError::new_err(message)
    } else {
        CudaError::new_err(message)
    }
}

pub fn wrong_type(message: impl Into<String>) -> PyErr {
    PyTypeError::new_err(message.into())
}

pub fn wrong_value(message: impl Into<String>) -> PyErr {
    PyValueError::new_err(message.into())
}

/// The error for an object that is not `wanted`.
pub fn expected(wanted: &str, object: &Bound<'_, PyAny>) -> PyErr {
    match object.get_type().fully_qualified_name() {
        Ok(name) => wrong_type(format!("expected {wanted}, not {name}")),
        Err(error) => error,
    }
}

pub trait Blame {
    /// Puts an argument's name before the message of an error about its type or value.
    fn blame(self, argument: impl Display) -> Self;
}

impl<T> Blame for PyResult<T> {
    fn blame(self, argument: impl Display) -> Self {
        self.map_err(|error| {
            Python::attach(|py| {
                let message = format!("{argument}: {}", error.value(py));
                if error.is_instance_of::<PyTypeError>(py) {
                    wrong_type(message)
                } else if error.is_instance_of::<PyValueError>(py) {
                    wrong_value(message)
                } else if error.is_instance_of::<PyOverflowError>(py) {
                    PyOverflowError::new_err(message)
                } else {
                    error
                }
            })
        })
    }
}
