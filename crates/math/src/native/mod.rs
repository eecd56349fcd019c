//! Makes calls on real libraries, for a caller that is not trusted.
//!
//! Every pointer that a library follows on the host is to something made here. The only addresses that come from the
//! caller are those that a library hands to the device.

mod graph;
mod scope;
mod station;

pub use station::{Station, Turn};

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::calls::SYMBOLS;
use crate::{Failure, Kind, Library, Outcome};

/// The libraries of one machine, each loaded when it is first needed.
pub struct Libraries {
    /// By [`Library`], or why there is none.
    paths: [Result<PathBuf, String>; 3],
    /// By [`Library`], the address of each of [`SYMBOLS`], or 0.
    entries: [OnceLock<Result<Vec<usize>, String>>; 3],
}

impl Libraries {
    /// # Safety
    /// Each path, or name for the loader to look up, is that of a library with NVIDIA's interface.
    pub unsafe fn new(paths: [Result<PathBuf, String>; 3]) -> Self {
        Self { paths, entries: Default::default() }
    }

    pub fn load(&self, library: Library) -> Outcome<&[usize]> {
        let entries = self.entries[library as usize].get_or_init(|| {
            // The others ask for this one by name, and its folder may not be searched.
            if library != Library::Lt {
                _ = self.load(Library::Lt);
            }
            let path = self.paths[library as usize].as_ref().map_err(String::clone)?;
            find_entries(path, library)
                .map_err(|cause| format!("the node cannot load its {}: {cause}", library.title()))
        });
        entries.as_deref().map_err(|why| Failure::new(Kind::Uninitialised, why))
    }

    /// cuBLAS comes with cuBLASLt, and has its version.
    pub fn version(&self, library: Library) -> Outcome<usize> {
        // SAFETY: they take no arguments.
        unsafe {
            if library == Library::Dnn { self.cudnnGetVersion() } else { self.cublasLtGetVersion() }
        }
    }

    /// Gives a bare status its number and, from cuDNN, the reason that this thread was left with.
    fn explain(&self, library: Library, failure: Failure) -> Failure {
        let Failure { kind: Kind::Status(status), why: None } = failure else { return failure };
        let mut text = [0u8; 1024];
        if library == Library::Dnn {
            // SAFETY: there is that much room, and a NUL after it.
            _ = unsafe { self.cudnnGetLastErrorString(text.as_mut_ptr().cast(), text.len() - 1) };
        }
        let reason = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        let reason = Vec::from_iter(reason.split_whitespace()).join(" ");
        let separator = if reason.is_empty() { "" } else { ": " };
        Failure::new(failure.kind, format!("status {status}{separator}{reason}"))
    }

    /// The program has never seen the node's library, so a failure to start it says which file that is.
    fn without_handle(&self, library: Library, failure: Failure) -> Failure {
        let (Ok(path), Kind::Status(_)) = (&self.paths[library as usize], failure.kind) else {
            return failure;
        };
        let Failure { kind, why } = self.explain(library, failure);
        let (title, path, why) = (library.title(), path.display(), why.unwrap_or_default());
        let remedy =
            "check that it suits the node's driver and GPU, and that the GPU has free memory";
        Failure::new(kind, format!("the node's {title}, {path}, did not start ({why}); {remedy}"))
    }

    /// The address of a function, if there is one of that type.
    fn entry(&self, index: impl FnOnce() -> Option<usize>) -> Outcome<*const ()> {
        let index = index().ok_or_else(|| Failure::invalid("there is no call of that type"))?;
        let (library, name) = SYMBOLS[index];
        match self.load(library)?[index] {
            0 => Err(Failure::new(
                Kind::Unsupported,
                format!("the node's {} is too old to have {name}", library.title()),
            )),
            address => Ok(address as *const ()),
        }
    }
}

fn find_entries(path: &Path, wanted: Library) -> Result<Vec<usize>, libloading::Error> {
    // SAFETY: whoever named the library vouched for it. It stays loaded, and its symbols are read only as addresses.
    unsafe {
        let file = Box::leak(Box::new(libloading::Library::new(path)?));
        let find = |&(library, name): &(Library, &str)| {
            let symbol = (library == wanted).then(|| file.get::<usize>(name.as_bytes()).ok());
            symbol.flatten().map_or(0, |symbol| *symbol)
        };
        Ok(SYMBOLS.iter().map(find).collect())
    }
}

#[allow(
    non_snake_case,
    dead_code,
    unused_mut,
    unused_variables,
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    reason = "generated"
)]
mod generated {
    use super::Libraries;
    use super::scope::{Lower, Scope};
    use crate::calls::*;
    use crate::*;

    include!(concat!(env!("OUT_DIR"), "/native.rs"));
}
