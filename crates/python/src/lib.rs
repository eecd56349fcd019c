//! `gpupool._core`: the Python package's views, launches, copies, graphs and communicators.
//!
//! It knows only the public interfaces of the CUDA driver and NCCL, and nothing of pools, workers or routes. Its types
//! for Python are declared in `python/gpupool/_core.pyi`.

mod allocation;
mod bind;
mod communicator;
mod copy;
mod device;
mod dtype;
mod error;
mod event;
mod graph;
mod index;
mod layout;
mod memory;
mod protocol;
mod stream;
mod view;
mod wait;

#[pyo3::pymodule(gil_used = true, module = "gpupool")]
mod _core {
    #[pymodule_export]
    use crate::{
        bind::{BoundKernel, bind},
        communicator::Communicator,
        communicator::group::{Group, group, refuse_in_group},
        copy::{BoundCopy, bind_copy, copy},
        device::device_count,
        error::{CommunicatorError, CudaError},
        event::Event,
        graph::{Graph, capture},
        stream::{Stream, as_stream},
        view::{View, empty, to_device, view, zeros},
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
