//! Reads the calling thread's Python stack without risking a deadlock.
//!
//! A caller that has given up the GIL may hold a lock of its own, for which the GIL's holder waits. So it never takes the
//! GIL itself: a thread of ours does, and the caller gives up on that after a while.

use std::sync::{Arc, Once};
use std::time::Duration;
use std::{mem, ptr};

use parking_lot::{Condvar, Mutex};

use super::blame::Frame;
use super::interpreter::{self, Gil, Interpreter, Thread};
use crate::deputy;

/// Forty of CPython's usual turns.
const PATIENCE: Duration = Duration::from_millis(200);

struct Question {
    /// The thread that waits for its stack, until it has it or gives up.
    state: Mutex<(Option<Thread>, Option<Vec<Frame>>)>,
    answered: Condvar,
}

static QUESTIONS: Mutex<Vec<Arc<Question>>> = Mutex::new(Vec::new());
static ASKED: Condvar = Condvar::new();

pub fn stack(interpreter: &'static Interpreter) -> Option<Vec<Frame>> {
    let thread =
        interpreter.this_thread().or_else(|| deputy::waits_for_main().then_some(Thread::Main))?;
    if interpreter.has_gil() {
        // SAFETY: it is this very thread, or the main one.
        return Some(interpreter.with_gil(|gil| unsafe { gil.stack(&thread) }));
    }
    static STARTED: Once = Once::new();
    STARTED.call_once(start);
    let question =
        Arc::new(Question { state: Mutex::new((Some(thread), None)), answered: Condvar::new() });
    QUESTIONS.lock().push(question.clone());
    ASKED.notify_one();
    let mut state = question.state.lock();
    question.answered.wait_while_for(&mut state, |(thread, _)| thread.is_some(), PATIENCE);
    mem::take(&mut *state).1
}

/// A bare thread, since CPython ends it with `pthread_exit` at shutdown, which Rust's own threads do not survive.
fn start() {
    type Body = extern "C" fn(*mut libc::c_void) -> *mut libc::c_void;
    let mut thread = 0;
    // SAFETY: the two ABIs differ only in whether unwinding may pass, and `serve` ignores its argument.
    unsafe {
        let body = mem::transmute::<extern "C-unwind" fn(_) -> _, Body>(serve);
        libc::pthread_create(&raw mut thread, ptr::null(), body, ptr::null_mut());
    }
}

/// Holds nothing that has a destructor while it takes the GIL.
extern "C-unwind" fn serve(_: *mut libc::c_void) -> *mut libc::c_void {
    loop {
        ASKED.wait_while(&mut QUESTIONS.lock(), |questions| questions.is_empty());
        match interpreter::running() {
            Some(interpreter) => interpreter.with_gil(answer_all),
            None => QUESTIONS.lock().clear(),
        }
    }
}

fn answer_all(gil: &Gil) {
    let questions = mem::take(&mut *QUESTIONS.lock());
    for question in questions {
        let mut state = question.state.lock();
        // SAFETY: a thread that has not given up cannot go on while its question is locked.
        state.1 = state.0.take().map(|thread| unsafe { gil.stack(&thread) });
        question.answered.notify_one();
    }
}
