//! Waits that release the GIL and answer Ctrl-C.
//!
//! A driver's wait cannot be interrupted. So the main thread, the only one on which Python runs signal handlers, hands
//! it to a helper and sleeps. An interrupted wait goes on in its helper, which owns all that the wait uses.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::{communicator, memory};

const SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// A thread that runs jobs in order, until this is dropped.
pub struct Helper {
    /// A forked child has its parent's memory but not its threads.
    process: u32,
    jobs: Sender<Box<dyn FnOnce() + Send>>,
}

static IDLE: Mutex<Option<Helper>> = Mutex::new(None);

impl Helper {
    /// `old` if it has a thread in this process, and otherwise a new one.
    pub fn reuse(old: Option<Self>, name: &str) -> PyResult<Self> {
        let process = std::process::id();
        if let Some(old) = old.filter(|old| old.process == process) {
            return Ok(old);
        }
        let (jobs, inbox) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = std::thread::Builder::new().name(name.into());
        thread.spawn(move || inbox.into_iter().for_each(|job| job()))?;
        Ok(Self { process, jobs })
    }

    pub fn send(&self, job: impl FnOnce() + Send + 'static) {
        _ = self.jobs.send(Box::new(job));
    }
}

/// Runs a job that may block.
pub fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    job: impl FnOnce() -> PyResult<T> + Send + 'static,
) -> PyResult<T> {
    // SAFETY: neither call takes a pointer.
    let (process, thread) = unsafe { (libc::getpid(), libc::syscall(libc::SYS_gettid)) };
    if thread != libc::c_long::from(process) {
        return py.detach(job);
    }
    // gpupool's driver knows this name: it reports the main thread's line, and lets the wait outlast Ctrl-C.
    let helper = Helper::reuse(IDLE.lock().take(), "gpupool-wait")?;
    py.detach(|| {
        let (reply, outcome) = mpsc::channel();
        helper.send(move || _ = reply.send(job()));
        loop {
            match outcome.recv_timeout(SIGNAL_CHECKS) {
                Ok(result) => {
                    *IDLE.lock() = Some(helper);
                    return result;
                }
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(PyRuntimeError::new_err("gpupool's waiting thread has ended"));
                }
            }
        }
    })
}

/// Waits for a stream or an event. If it has finished, the call needs no helper, but is still made, so that a profile
/// counts the same waits in every run.
pub fn for_device(
    py: Python<'_>,
    has_finished: bool,
    wait: impl FnOnce() -> PyResult<()> + Send + 'static,
) -> PyResult<()> {
    if has_finished { py.detach(wait) } else { interruptible(py, wait) }?;
    settle(py)
}

/// Follows every wait for a device. A failed communicator releases its streams, so a wait alone would pass its
/// undefined outputs off as results.
pub fn settle(py: Python<'_>) -> PyResult<()> {
    memory::release_finished(py);
    communicator::raise_new_failure()
}

/// Whether Python is shutting down. The process's end then frees everything, and nothing should wait for a device.
pub fn is_exiting() -> bool {
    // SAFETY: it may be called at any time.
    unsafe { pyo3::ffi::Py_IsInitialized() == 0 }
}
