//! The software device's cuBLAS, cuBLASLt and cuDNN: one library with NVIDIA's C interface for all three.
//!
//! `gpupool_math` turns C calls into values. Each becomes a [`Job`] that the software driver runs in its
//! stream, and that reaches memory only by asking the driver. It knows nothing of workers, and trusts
//! no address or size.

mod array;
mod blas;
mod convolution;
mod device;
mod dnn;
mod lt;
mod normalise;
mod parallel;
mod product;
mod solve;

use std::sync::Arc;

use gpupool_math::calls::{Call, Query};
use gpupool_math::graph::{Facts, Node};
use gpupool_math::{Backend, Failure, Heuristic, Library, Outcome, Search};

use crate::device::Job;

gpupool_math::export!(&Software);

/// The versions of the headers that the interface follows.
const CUBLAS_VERSION: usize = 130_403;
const CUDNN_VERSION: usize = 92_801;

fn valid(holds: bool, why: &str) -> Outcome<()> {
    if holds { Ok(()) } else { Err(Failure::invalid(why)) }
}

fn lacks(what: impl std::fmt::Display) -> Failure {
    Failure::new(
        gpupool_math::Kind::Unsupported,
        format!("the software device does not implement {what}"),
    )
}

struct Software;

impl Backend for Software {
    fn version(&self, library: Library) -> Outcome<usize> {
        Ok(if library == Library::Dnn { CUDNN_VERSION } else { CUBLAS_VERSION })
    }

    fn open(&self, _: Library) -> Outcome<()> {
        device::entry().map(drop)
    }

    fn queue(&self, call: Call) -> Outcome<()> {
        let job = match &call {
            Call::Matmul(call) => lt::matmul(call),
            Call::NormInference(call) => dnn::inference(call),
            Call::NormForward(call) => dnn::training(call),
            Call::NormBackward(call) => dnn::backward(call),
            Call::Execute(call) => dnn::execute(call),
            call => blas::job(call),
        };
        device::queue(call.stream(), call.name(), job?)
    }

    /// Nothing here needs a workspace.
    fn size(&self, _: Query) -> Outcome<usize> {
        Ok(0)
    }

    fn search(&self, search: Search) -> Outcome<Vec<Heuristic>> {
        lt::search(&search)
    }

    fn describe(&self, node: &Arc<Node>, attributes: &[i32]) -> Outcome<Facts> {
        dnn::describe(node, attributes)
    }

    fn condemn(&self) {
        let job: Job = Box::new(|_| Err(gpupool_math::Kind::Unsupported.into()));
        _ = device::queue(gpupool_api::CUstream::LEGACY, "a call that is not supported", job);
    }
}
