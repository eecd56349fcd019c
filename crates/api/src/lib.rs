//! The CUDA driver API as Rust sees it: types, constants, errors, a loader for any driver library, and the few parts
//! that every implementation of the interface shares.
//!
//! It knows nothing of sessions, transports or any particular driver. C enumerations are plain integers here, because
//! callers may pass any value.

pub mod constants;
pub mod copy2d;
mod driver;
mod error;
pub mod export;
pub mod ffi;
pub mod image;
pub mod interrupt;
pub mod jit_options;
pub mod launch;
pub mod logs;
pub mod managed;
pub mod memop;
pub mod occupancy;
pub mod recordings;
pub mod structs;
mod types;
pub mod visible;

pub use constants::*;
pub use driver::{Driver, LoadError};
pub use error::{CudaError, CudaResult};
pub use structs::*;
pub use types::*;

/// The newest version of CUDA whose calls the table lists.
pub const API_VERSION: i32 = 13050;
