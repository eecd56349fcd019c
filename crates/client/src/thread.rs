//! What belongs to the calling thread.
//!
//! `exit` runs the main thread's destructors before the program's exit handlers and static destructors, which may still
//! call CUDA. So this state has no destructor, and is emptied only when another thread ends.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use gpupool_api::*;

use crate::session::session;
use crate::stream::Stream;

type Lasting<T> = ManuallyDrop<RefCell<Vec<T>>>;

struct Ending;

thread_local! {
    pub static CONTEXTS: Lasting<CUcontext> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    /// Its default stream in each context where it has used one.
    pub static STREAMS: Lasting<Arc<Stream>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    static ENDING: Ending = const { Ending };
}

impl Drop for Ending {
    fn drop(&mut self) {
        if rustix::thread::gettid() == rustix::process::getpid() {
            return;
        }
        let streams = STREAMS.with(|streams| streams.take());
        if let (false, Ok(session)) = (streams.is_empty(), session()) {
            streams.iter().for_each(|stream| _ = session.close_stream(stream));
        }
        CONTEXTS.with(|contexts| contexts.take());
    }
}

/// Works on one of this thread's lists.
pub fn with<T, R>(
    list: &'static std::thread::LocalKey<Lasting<T>>,
    work: impl FnOnce(&mut Vec<T>) -> R,
) -> CudaResult<R> {
    _ = ENDING.try_with(|_| ());
    // It is in use only if a signal's handler has interrupted a call.
    list.with(|list| Ok(work(&mut *list.try_borrow_mut().or(Err(CudaError::NOT_PERMITTED))?)))
}
