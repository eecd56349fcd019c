//! The link to one worker: its notices, its questions, and its loss.
//!
//! A waiting thread reads the link itself, which saves a wake-up on every wait. The listener reads when the program is
//! not.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use gpupool_api::{CudaError, CudaResult, interrupt};
use gpupool_wire::session::{self, Ask, Chunk, Id, MAX_QUESTION_BYTES, Question, Request};
use gpupool_wire::{Closer, Link, LinkError, Receiver};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::deputy;
use crate::handles::mint;
use crate::observer::{self, Awaited};
use crate::outbox::Outbox;
use crate::part::Part;

/// What every call returns once a worker is gone.
pub const LOST: CudaError = CudaError::DEVICE_UNAVAILABLE;
/// How long a wait stays awake, beyond what the link does. It covers a nearby node, whose answer a sleep would delay.
const SPIN: Duration = Duration::from_micros(150);
const NOTICES_PER_POLL: usize = 4096;

thread_local! {
    /// Set while a host function runs. CUDA forbids it to wait, and its stream could be what it waits for.
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub struct Connection {
    pub outbox: Outbox,
    /// Taken out by the thread that reads.
    incoming: Mutex<Option<Box<Incoming>>>,
    /// Notified whenever the reader puts `incoming` back.
    read: Condvar,
    /// Each question's answer so far, and whether it is whole.
    answers: Mutex<FxHashMap<Id, (Vec<u8>, bool)>>,
    closer: Closer,
    lost: AtomicBool,
    timeout: Duration,
    /// How many things need their notices read even if the program never calls again.
    attention: AtomicUsize,
    listener: OnceLock<Thread>,
}

struct Incoming {
    receiver: Receiver,
    heard_bytes: u64,
    checked: Instant,
    silence: Duration,
}

/// Keeps the listener reading while it lives.
pub struct Attention(&'static Connection);

impl Drop for Attention {
    fn drop(&mut self) {
        self.0.attention.fetch_sub(1, Ordering::SeqCst);
    }
}

/// A question that has been sent.
#[must_use]
pub struct Asked<Q> {
    part: &'static Part,
    id: Id,
    kind: PhantomData<fn() -> Q>,
}

impl<Q: Ask> Asked<Q> {
    pub fn is_answered(&self) -> bool {
        self.part.connection.answers.lock().get(&self.id).is_some_and(|(_, whole)| *whole)
    }

    pub fn answer(self) -> CudaResult<Q::Answer> {
        let part = self.part;
        part.wait_until(|| self.is_answered())?;
        let (bytes, _) = part.connection.answers.lock().remove(&self.id).unwrap_or_default();
        Q::read_answer(&bytes).map_err(|cause| part.lose_link(&cause))?
    }
}

impl Connection {
    pub fn new(link: Link, timeout: Duration) -> Self {
        let incoming = Incoming {
            receiver: link.receiver,
            heard_bytes: 0,
            checked: Instant::now(),
            silence: Duration::ZERO,
        };
        Self {
            outbox: Outbox::new(link.sender),
            incoming: Mutex::new(Some(Box::new(incoming))),
            read: Condvar::new(),
            answers: Mutex::default(),
            closer: link.closer,
            lost: AtomicBool::new(false),
            timeout,
            attention: AtomicUsize::new(0),
            listener: OnceLock::new(),
        }
    }

    #[inline]
    pub fn check(&self) -> CudaResult<()> {
        if self.lost.load(Ordering::Acquire) { Err(LOST) } else { Ok(()) }
    }

    pub fn close(&self) {
        self.lost.store(true, Ordering::Release);
        self.closer.close();
    }

    pub fn attend(&'static self) -> Attention {
        if self.attention.fetch_add(1, Ordering::SeqCst) == 0 {
            self.listener.get().map(Thread::unpark);
        }
        Attention(self)
    }

    /// Lets waiting threads see the notices so far, when the reader is about to keep the link for a wait of its own.
    pub fn wake_waiters(&self) {
        let _turn = self.incoming.lock();
        self.read.notify_all();
    }

    pub fn take_answer_chunk(&self, chunk: &Chunk) -> Result<(), LinkError> {
        let mut answers = self.answers.lock();
        let answer =
            answers.get_mut(&chunk.question).filter(|(bytes, _)| bytes.len() <= MAX_QUESTION_BYTES);
        let (bytes, whole) = answer
            .ok_or_else(|| LinkError::Protocol("an answer is unasked for or too long".into()))?;
        bytes.extend_from_slice(chunk.bytes);
        *whole = chunk.last;
        Ok(())
    }

    /// How long a read lasts before silence is checked for.
    fn slice(&self) -> Duration {
        self.timeout / 8
    }
}

impl Part {
    pub fn start_threads(&'static self) -> CudaResult<()> {
        let start = |name: &str, slot: &OnceLock<Thread>, body: fn(&'static Self)| {
            let started = without_signals(|| {
                thread::Builder::new().name(name.into()).spawn(move || body(self))
            });
            let thread =
                started.map_err(|cause| self.lose(&format!("cannot start a thread: {cause}")))?;
            slot.get_or_init(|| thread.thread().clone());
            Ok(())
        };
        start("gpupool-listen", &self.connection.listener, Self::listen)?;
        start("gpupool-flush", &self.connection.outbox.flusher, Self::flush_batches)
    }

    /// Never sends, so that it notices a silent worker even while every other thread is stuck sending.
    fn listen(&'static self) {
        let connection = &self.connection;
        while self
            .read_until(Duration::ZERO, || connection.attention.load(Ordering::SeqCst) == 0)
            .is_ok()
        {
            thread::park_timeout(connection.slice());
            self.take_notices();
        }
    }

    /// Brings this process's view of the part's devices up to date, without waiting.
    pub fn poll(&'static self) -> CudaResult<()> {
        self.flush();
        self.take_notices();
        self.connection.check()
    }

    pub fn take_notices(&'static self) {
        let mut turn = self.connection.incoming.lock();
        self.read_in_turn(&mut turn, |incoming| {
            (0..NOTICES_PER_POLL).all(|_| self.read_one(incoming, Duration::ZERO));
        });
    }

    /// Waits until notices have made `ready` true. It must take no lock that is held while sending.
    pub fn wait_until(&'static self, ready: impl FnMut() -> bool) -> CudaResult<()> {
        // What is awaited may depend on any worker.
        self.session().parts.iter().for_each(|part| part.flush());
        self.read_soon(ready)
    }

    /// Like [`Self::wait_until`], for notices that are on their way. It sends nothing.
    pub fn read_soon(&'static self, ready: impl FnMut() -> bool) -> CudaResult<()> {
        self.read_until(SPIN, ready)
    }

    fn read_until(
        &'static self,
        spin: Duration,
        mut ready: impl FnMut() -> bool,
    ) -> CudaResult<()> {
        let (connection, started) = (&self.connection, Instant::now());
        // The listener waits for nothing of the program's.
        let is_program = !spin.is_zero();
        let nap =
            if is_program { connection.slice().min(interrupt::PERIOD) } else { connection.slice() };
        let mut next_look = interrupt::PERIOD;
        let read = |incoming: &mut Incoming| {
            let is_spinning = started.elapsed() < spin;
            if !self.read_one(incoming, if is_spinning { Duration::ZERO } else { nap })
                && is_spinning
            {
                thread::yield_now();
            }
        };
        let mut turn = connection.incoming.lock();
        loop {
            connection.check()?;
            if ready() {
                return Ok(());
            }
            if !self.read_in_turn(&mut turn, read) {
                connection.read.wait_for(&mut turn, nap);
            }
            if is_program && started.elapsed() > next_look {
                next_look += interrupt::PERIOD;
                if interrupt::is_overdue(started) && deputy::holds_up_program() {
                    drop(turn);
                    return Err(self.session().lose(interrupt::CAUSE));
                }
            }
        }
    }

    /// Runs `read` unless another thread is reading, and says whether it did.
    fn read_in_turn(
        &self,
        turn: &mut MutexGuard<Option<Box<Incoming>>>,
        read: impl FnOnce(&mut Incoming),
    ) -> bool {
        let Some(mut incoming) = turn.take() else { return false };
        MutexGuard::unlocked(turn, || read(&mut incoming));
        **turn = Some(incoming);
        if self.connection.read.notify_all() > 0 {
            // The threads just woken must get to look before this one takes the link for another long read.
            MutexGuard::bump(turn);
        }
        true
    }

    /// Says whether there was a notice.
    fn read_one(&'static self, incoming: &mut Incoming, patience: Duration) -> bool {
        let handled = match incoming.receiver.recv(Some(patience)) {
            Ok(Some(frame)) => session::decode(frame).and_then(|notice| self.handle(notice)),
            Ok(None) => {
                self.check_silence(incoming);
                return false;
            }
            Err(cause) => Err(cause),
        };
        handled.map_err(|cause| self.lose_link(&cause)).is_ok()
    }

    fn check_silence(&'static self, incoming: &mut Incoming) {
        let (now, heard_bytes, timeout) =
            (Instant::now(), incoming.receiver.bytes_received(), self.connection.timeout);
        // A long gap between checks means that this process was stopped, perhaps along with its worker.
        let gap = (now - incoming.checked).min(2 * self.connection.slice());
        incoming.silence = if heard_bytes == incoming.heard_bytes {
            incoming.silence + gap
        } else {
            Duration::ZERO
        };
        (incoming.checked, incoming.heard_bytes) = (now, heard_bytes);
        if incoming.silence >= timeout {
            self.lose(&format!("nothing was heard from it for {timeout:?} (see --timeout)"));
        }
    }

    pub fn ask<Q: Ask>(&'static self, question: Q) -> CudaResult<Q::Answer> {
        let asked = self.put(question)?;
        observer::blocked(Awaited::Answer, || asked.answer())
    }

    /// Sends a question without waiting for its answer.
    pub fn put<Q: Ask>(&'static self, question: Q) -> CudaResult<Asked<Q>> {
        let (id, mut bytes) = (mint(), Vec::new());
        session::encode(&Into::<Question>::into(question), &mut bytes);
        if bytes.len() > MAX_QUESTION_BYTES {
            return Err(CudaError::INVALID_VALUE);
        }
        self.connection.answers.lock().insert(id, Default::default());
        Chunk::split(id, &bytes).try_for_each(|chunk| self.send(None, &Request::Ask(chunk)))?;
        Ok(Asked { part: self, id, kind: PhantomData })
    }
}

/// Threads started inside take none of the program's signals, which it may be waiting for on its own threads.
fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are locals, for which all zeroes is valid, and the mask is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let started = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        started
    }
}
