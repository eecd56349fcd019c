//! cuBLAS, cuBLASLt and cuDNN, from the C interface on one side to a real library on the other.
//!
//! Handles and descriptors are plain values in the caller's process ([`local`]). A call takes a copy of all that it names
//! and goes to a [`Backend`], so it can be queued, captured or sent with nothing else to keep alive. [`native`] makes such a
//! call on a library that it loads by path.
//!
//! It knows nothing of sessions or transports, nor which kind of library it loads.

mod checks;
mod failure;
pub mod graph;
#[doc(hidden)]
pub mod guard;
#[doc(hidden)]
pub mod local;
mod lt;
pub mod native;
pub mod question;
mod registry;
pub mod travel;
mod values;

#[cfg(test)]
mod tests;

pub use failure::{Failure, Kind, Outcome};
pub use lt::{Algo, Attributes, Heuristic, Layout, MatmulDesc, Preference, Search};
pub use values::*;

use calls::{Call, Query};
use graph::{Facts, Node};

/// What does the work. Every method is about the calling thread's current context.
pub trait Backend: Sync {
    /// As `cublasLtGetVersion` or `cudnnGetVersion` counts. There may be no current context.
    fn version(&self, library: Library) -> Outcome<usize>;
    /// Says whether a handle can be made.
    fn open(&self, library: Library) -> Outcome<()>;
    /// Adds a call to its stream. Its dimensions are consistent, but its addresses have not been looked at.
    fn queue(&self, call: Call) -> Outcome<()>;
    fn size(&self, query: Query) -> Outcome<usize>;
    fn search(&self, search: Search) -> Outcome<Vec<Heuristic>>;
    /// Finalises a backend descriptor and reads these of its attributes. What it leaves out is asked for when needed.
    fn describe(&self, node: &std::sync::Arc<Node>, attributes: &[i32]) -> Outcome<Facts>;
    /// Fails the context, after a refusal that the caller may overlook.
    fn condemn(&self) {}
}

pub mod constants {
    //! NVIDIA's constants, as far as they are used.

    /// How an attribute may be set.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(crate) enum Form {
        Number { bytes: usize, default: i64 },
        Address,
        Plain,
        Descriptor,
        Either,
        Handle,
        Read,
    }

    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

#[allow(non_snake_case, unused_variables, clippy::all, reason = "generated")]
pub mod calls {
    //! The arguments of each cached or queued call, named as in NVIDIA's headers.

    use gpupool_api::CUstream;

    use crate::graph::{Pack, Plan};
    use crate::travel::{Reader, Travel, Writer};
    use crate::*;

    include!(concat!(env!("OUT_DIR"), "/calls.rs"));
}

#[doc(hidden)]
#[allow(non_snake_case, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
pub mod entries {
    use gpupool_api::ffi;

    use crate::calls::*;
    use crate::graph::Plan;
    use crate::local::{absent, measure, pack, submit, with_result};
    use crate::registry::Find;
    use crate::*;

    include!(concat!(env!("OUT_DIR"), "/entries.rs"));
}

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
