//! Device memory that the package has allocated itself.
//!
//! A driver's free waits for the whole device. So a thread of its own frees the small allocations. A large one is freed
//! by whoever lets go of it, since another library may need the room at once.

use std::sync::mpsc;

use gpupool_api::CUdeviceptr;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::device::{Context, try_cuda};
use crate::graph::Relaxed;
use crate::wait::Helper;

const LARGE_BYTES: usize = 64 << 20;

static FREEING: Mutex<Option<Helper>> = Mutex::new(None);

pub struct Allocation {
    pub context: Context,
    pub address: CUdeviceptr,
    pub bytes: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self { context, address, bytes } = *self;
        let free = move || {
            let (_current, _relaxed) = (context.enter(), Relaxed::begin());
            _ = try_cuda!(cuMemFree_v2(address));
        };
        if bytes >= LARGE_BYTES || in_background(free).is_err() {
            Python::try_attach(|py| py.detach(free));
        }
    }
}

fn in_background(job: impl FnOnce() + Send + 'static) -> PyResult<()> {
    let mut freeing = FREEING.lock();
    let helper = Helper::reuse(freeing.take(), "gpupool-free")?;
    freeing.insert(helper).send(job);
    Ok(())
}

/// Blocks until every allocation that has been dropped is free.
pub fn await_frees() -> PyResult<()> {
    let (done, outcome) = mpsc::channel::<()>();
    in_background(move || drop(done))?;
    _ = outcome.recv();
    Ok(())
}
