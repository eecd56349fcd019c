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

struct Helper {
    /// A forked child has its parent's memory but not its threads.
    process: libc::pid_t,
    jobs: Sender<Box<dyn FnOnce() + Send>>,
}

static IDLE: Mutex<Option<Helper>> = Mutex::new(None);

impl Helper {
    fn start(process: libc::pid_t) -> PyResult<Self> {
        let (jobs, inbox) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        // The finder of hidden waits knows this name, and takes the main thread's line for such a wait.
        let thread = std::thread::Builder::new().name("gpupool-wait".into());
        thread.spawn(move || inbox.into_iter().for_each(|job| job()))?;
        Ok(Self { process, jobs })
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
    let idle = IDLE.lock().take().filter(|helper| helper.process == process);
    let helper = idle.map_or_else(|| Helper::start(process), Ok)?;
    py.detach(|| {
        let (reply, outcome) = mpsc::channel();
        _ = helper.jobs.send(Box::new(move || _ = reply.send(job())));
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
