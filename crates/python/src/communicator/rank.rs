//! The life of one rank of a communicator.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;

use super::nccl::{Handle, Nccl, UniqueId};
use crate::device::Context;
use crate::error::CommunicatorError;
use crate::wait;

/// It lives while a communicator, an open group or a graph has it.
pub struct Rank {
    pub nccl: &'static Nccl,
    handle: Handle,
    pub context: Context,
    pub number: i32,
    pub size: i32,
    /// If all ranks are in this process, the handle of rank 0.
    pub clique: Option<Handle>,
    is_ended: AtomicBool,
    has_reported: AtomicBool,
}

static LIVE: Mutex<Vec<Weak<Rank>>> = Mutex::new(Vec::new());

impl Rank {
    fn new(
        nccl: &'static Nccl,
        handle: Handle,
        context: Context,
        place: [i32; 2],
        clique: Option<Handle>,
    ) -> Arc<Self> {
        let ([number, size], is_ended, has_reported) = (place, false.into(), false.into());
        let rank =
            Arc::new(Self { nccl, handle, context, number, size, clique, is_ended, has_reported });
        let mut live = LIVE.lock();
        live.retain(|other| other.strong_count() > 0);
        live.push(Arc::downgrade(&rank));
        rank
    }

    pub fn join(
        py: Python<'_>,
        id: UniqueId,
        number: i32,
        size: i32,
        context: Context,
    ) -> PyResult<Arc<Self>> {
        let nccl = Nccl::get(py)?;
        wait::interruptible(py, move || {
            let (_current, mut handle) = (context.enter()?, 0);
            // SAFETY: it takes no raw pointer.
            unsafe { nccl.ncclCommInitRank(&mut handle, size, id, number) }?;
            Ok(Self::new(nccl, handle, context, [number, size], None))
        })
    }

    /// A rank for each context, of which there is at least one.
    pub fn clique(py: Python<'_>, contexts: Vec<Context>) -> PyResult<Vec<Arc<Self>>> {
        let (nccl, size) = (Nccl::get(py)?, i32::try_from(contexts.len())?);
        wait::interruptible(py, move || {
            let devices: Vec<_> = contexts.iter().map(|context| context.device).collect();
            let (_current, mut handles) = (contexts[0].enter()?, vec![0; contexts.len()]);
            // SAFETY: both arrays have `size` entries.
            unsafe { nccl.ncclCommInitAll(handles.as_mut_ptr(), size, devices.as_ptr()) }?;
            let ranks = (0..).zip(handles.iter().zip(contexts));
            Ok(ranks
                .map(|(number, (&handle, context))| {
                    Self::new(nccl, handle, context, [number, size], Some(handles[0]))
                })
                .collect())
        })
    }

    pub fn handle(&self) -> PyResult<Handle> {
        if self.is_ended.load(SeqCst) { Err(closed()) } else { Ok(self.handle) }
    }

    /// Destroys it once its calls have finished, or else aborts them.
    pub fn end(&self, py: Python<'_>, aborts: bool) -> PyResult<()> {
        if self.is_ended.swap(true, SeqCst) {
            return Ok(());
        }
        let Self { nccl, handle, context, .. } = *self;
        wait::interruptible(py, move || {
            let _current = context.enter()?;
            // SAFETY: the flag lets one caller get here, and stops later calls.
            unsafe {
                if aborts { nccl.ncclCommAbort(handle) } else { nccl.ncclCommDestroy(handle) }
            }
        })
    }

    fn raise_new_failure(&self) -> PyResult<()> {
        let mut status = 0;
        if let Ok(handle) = self.handle() {
            // SAFETY: it has not ended.
            unsafe { self.nccl.ncclCommGetAsyncError(handle, &mut status) }?;
        }
        if status == 0 || self.has_reported.swap(true, SeqCst) {
            return Ok(());
        }
        self.nccl.check(&format!("rank {} of a communicator", self.number), status, self.handle)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if !wait::is_exiting() {
            Python::try_attach(|py| {
                self.end(py, false).map_err(|error| error.write_unraisable(py, None))
            });
        }
    }
}

pub fn closed() -> PyErr {
    CommunicatorError::new_err("the communicator is closed")
}

/// Raises a failure that no wait has raised yet.
pub fn raise_new_failure() -> PyResult<()> {
    let live: Vec<_> = LIVE.lock().iter().filter_map(Weak::upgrade).collect();
    let results: Vec<_> = live.iter().map(|rank| rank.raise_new_failure()).collect();
    results.into_iter().collect()
}
