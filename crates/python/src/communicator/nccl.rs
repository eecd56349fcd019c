//! NCCL's C interface, from a library that is loaded at its first use.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;

use gpupool_api::CUstream;
use libloading::Library;
use pyo3::prelude::*;

use crate::dtype::{Dtype, Kind};
use crate::error::{CommunicatorError, wrong_value};

/// An `ncclComm_t`.
pub type Handle = usize;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

macro_rules! interface {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {
        #[expect(non_snake_case, reason = "NVIDIA's names")]
        pub struct Nccl {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
            library: Library,
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "NVIDIA's interface")]
        impl Nccl {
            /// # Safety
            /// The library is NCCL.
            unsafe fn new(library: Library) -> Self {
                // SAFETY: the types are those of `nccl.h`.
                unsafe { Self { $($name: library.get(stringify!($name).as_bytes()).ok().map(|entry| *entry),)* library } }
            }

            $(
                /// # Safety
                /// As `nccl.h` asks of this call.
                pub unsafe fn $name(&self, $($parameter: $type),*) -> PyResult<()> {
                    let name = stringify!($name);
                    let missing = || CommunicatorError::new_err(format!("this NCCL has no {name}; 2.28 and later do"));
                    let entry = self.$name.ok_or_else(missing)?;
                    // SAFETY: the caller's promise.
                    self.check(name, unsafe { entry($($parameter),*) }, 0)
                }
            )*
        }
    };
}

interface! {
    ncclGetUniqueId(id: &mut UniqueId);
    ncclCommInitRank(comm: &mut Handle, size: c_int, id: UniqueId, rank: c_int);
    ncclCommInitAll(comms: *mut Handle, size: c_int, devices: *const c_int);
    ncclCommDestroy(comm: Handle);
    ncclCommAbort(comm: Handle);
    ncclCommGetAsyncError(comm: Handle, status: &mut c_int);
    ncclGroupStart();
    ncclGroupEnd();
    ncclAllReduce(from: u64, to: u64, count: usize, element: c_int, op: c_int, comm: Handle, stream: CUstream);
    ncclReduceScatter(from: u64, to: u64, count: usize, element: c_int, op: c_int, comm: Handle, stream: CUstream);
    ncclReduce(from: u64, to: u64, count: usize, element: c_int, op: c_int, root: c_int, comm: Handle, stream: CUstream);
    ncclAllGather(from: u64, to: u64, count: usize, element: c_int, comm: Handle, stream: CUstream);
    ncclAlltoAll(from: u64, to: u64, count: usize, element: c_int, comm: Handle, stream: CUstream);
    ncclBroadcast(from: u64, to: u64, count: usize, element: c_int, root: c_int, comm: Handle, stream: CUstream);
    ncclGather(from: u64, to: u64, count: usize, element: c_int, root: c_int, comm: Handle, stream: CUstream);
    ncclScatter(from: u64, to: u64, count: usize, element: c_int, root: c_int, comm: Handle, stream: CUstream);
    ncclSend(from: u64, count: usize, element: c_int, peer: c_int, comm: Handle, stream: CUstream);
    ncclRecv(to: u64, count: usize, element: c_int, peer: c_int, comm: Handle, stream: CUstream);
}

impl Nccl {
    /// The one that is already in the process or on the library path, or else one from an installed wheel.
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static LOADED: OnceLock<Nccl> = OnceLock::new();
        if let Some(nccl) = LOADED.get() {
            return Ok(nccl);
        }
        let paths: Vec<PathBuf> =
            py.import("gpupool._libraries")?.call_method0("nccl_paths")?.extract()?;
        let mut causes = Vec::new();
        for path in paths {
            // SAFETY: each path ends in NCCL's name.
            match unsafe { Library::new(path).map(|library| Self::new(library)) } {
                Ok(nccl) => return Ok(LOADED.get_or_init(|| nccl)),
                Err(error) => causes.push(error.to_string()),
            }
        }
        let causes = causes.join("; ");
        Err(CommunicatorError::new_err(format!(
            "cannot load NCCL ({causes}). `gpupool run --nccl` provides one"
        )))
    }

    /// An exception for any status but success. `comm` is 0 or a live communicator.
    pub fn check(&self, subject: &str, status: c_int, comm: Handle) -> PyResult<()> {
        if status == 0 {
            return Ok(());
        }
        let texts = [self.text("ncclGetErrorString", status), self.text("ncclGetLastError", comm)];
        let texts: Vec<_> = texts.into_iter().flatten().filter(|text| !text.is_empty()).collect();
        Err(CommunicatorError::new_err(format!("{subject} failed: {}", texts.join(": "))))
    }

    fn text<T>(&self, call: &str, argument: T) -> Option<String> {
        // SAFETY: both callers name a call that takes their argument and gives a C string or null.
        unsafe {
            let text = self
                .library
                .get::<unsafe extern "C" fn(T) -> *const c_char>(call.as_bytes())
                .ok()?(argument);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}

pub const UINT8: c_int = 1;

/// The `ncclDataType_t`, if there is one.
pub fn element_code(element: Dtype) -> Option<c_int> {
    use Kind::*;
    let types = [
        (Int, 1),
        (Uint, 1),
        (Int, 4),
        (Uint, 4),
        (Int, 8),
        (Uint, 8),
        (Float, 2),
        (Float, 4),
        (Float, 8),
        (Bfloat, 2),
    ];
    (0..)
        .zip(types)
        .find(|(_, known)| *known == (element.kind, element.bytes))
        .map(|(code, _)| code)
}

/// The `ncclRedOp_t`.
pub fn operator_code(name: &str) -> PyResult<c_int> {
    const NAMES: [&str; 5] = ["sum", "prod", "max", "min", "avg"];
    let code = (0..).zip(NAMES).find(|(_, known)| *known == name).map(|(code, _)| code);
    code.ok_or_else(|| wrong_value(format!("op: `{name}` is not one of {}", NAMES.join(", "))))
}
