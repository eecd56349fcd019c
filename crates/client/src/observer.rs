//! Counts calls and waits for `--report`, and writes the journal for `--record`. With neither, a call pays one load.

use std::cell::Cell;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

use gpupool_api::{CudaResult, export};
use gpupool_wire::Ticket;
use gpupool_wire::observation::journal::{Activity, Entry, Journal};
use gpupool_wire::observation::now;
use gpupool_wire::observation::tally::{Holder, Tally};
use gpupool_wire::session::{Id, Keep, Placement, Work};

use crate::finder;
use crate::handles::mint;
use crate::session::Session;
use crate::stream::Stream;

struct Observer {
    tally: Option<&'static Tally>,
    journal: Option<Journal>,
    finds_lines: bool,
    holder: OnceLock<Option<&'static Holder>>,
}

static OBSERVER: LazyLock<Option<Observer>> = LazyLock::new(|| {
    fn open<T>(path: Option<&Path>, open: fn(&Path) -> std::io::Result<T>) -> Option<T> {
        open(path?)
            .inspect_err(|cause| {
                export::say(&format!(
                    "this process is left out of the report or recording: {cause}"
                ))
            })
            .ok()
    }
    let asked = Ticket::from_env().ok()??.observation;
    let (tally, journal) =
        (open(asked.tally.as_deref(), Tally::open), open(asked.journal.as_deref(), Journal::open));
    (tally.is_some() || journal.is_some()).then(|| Observer {
        tally,
        journal,
        finds_lines: asked.finds_lines,
        holder: OnceLock::new(),
    })
});

/// What is known of the call that this thread is in.
#[derive(Clone, Copy, Default)]
struct Notes {
    correlation: u64,
    is_host_wait: bool,
    /// However many streams a call waits for, their round trips overlap.
    waited_for_device: bool,
    answers: u64,
    waited_nanoseconds: i64,
    stream: Option<Id>,
    event: Option<Id>,
}

thread_local! {
    static NOTES: Cell<Notes> = Cell::default();
}

#[inline]
fn note(change: impl FnOnce(&mut Notes)) {
    if OBSERVER.is_some() {
        let mut notes = NOTES.get();
        change(&mut notes);
        NOTES.set(notes);
    }
}

pub fn note_stream(stream: Id) {
    note(|notes| _ = notes.stream.get_or_insert(stream));
}

pub fn note_event(event: Id) {
    note(|notes| notes.event = Some(event));
}

/// The call is one that waits for the device, whether or not there is anything left to wait for.
pub fn note_host_wait() {
    note(|notes| notes.is_host_wait = true);
}

/// What a thread is blocked on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    Device,
    Answer,
}

pub fn blocked<T>(awaited: Awaited, wait: impl FnOnce() -> T) -> T {
    let start = OBSERVER.as_ref().map(|_| now());
    let outcome = wait();
    note(|notes| {
        notes.waited_for_device |= awaited == Awaited::Device;
        notes.answers += u64::from(awaited == Awaited::Answer);
        notes.waited_nanoseconds += start.map_or(0, |start| now() - start);
    });
    outcome
}

fn tally() -> Option<&'static Tally> {
    OBSERVER.as_ref()?.tally
}

pub fn count(counter: impl FnOnce(&Tally) -> &AtomicU64, amount: usize) {
    tally().map(|tally| counter(tally).fetch_add(amount as u64, Relaxed));
}

/// Counts what the worker of the lease's part with this index has offloaded.
pub fn place(part: usize, placement: &Placement) {
    tally().inspect(|tally| tally.offload.add(part, placement));
}

/// This process's place in the tally, which it takes when it first has a worker.
pub fn holder() -> Option<&'static Holder> {
    *OBSERVER.as_ref()?.holder.get_or_init(|| tally()?.enrol())
}

/// Counts device memory as the program's for as long as it lives.
pub struct Held(u64);

impl Held {
    /// `None` when nothing is being counted.
    pub fn new(bytes: usize) -> Option<Arc<Self>> {
        tally()?.hold(holder()?, bytes as u64);
        Some(Arc::new(Self(bytes as u64)))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        holder().inspect(|holder| holder.release(self.0));
    }
}

pub fn is_recording() -> bool {
    OBSERVER.as_ref().is_some_and(|observer| observer.journal.is_some())
}

pub fn journal<'a>(entry: impl FnOnce() -> Entry<'a>) {
    if let Some(journal) = OBSERVER.as_ref().and_then(|observer| observer.journal.as_ref())
        && let Err(cause) = journal.append(&entry())
    {
        export::say_once(&format!("the recording is incomplete: {cause}"));
    }
}

/// Runs an exported call, which is row `index` of the API table. The recording leaves out most local ones.
#[inline]
pub fn watch(
    index: usize,
    name: &'static str,
    is_local: bool,
    call: impl FnOnce() -> CudaResult<()>,
) -> CudaResult<()> {
    let start = OBSERVER.as_ref().map(|_| begin());
    let outcome = call();
    if let Some(start) = start {
        end(index, name, is_local, start);
    }
    outcome
}

fn begin() -> i64 {
    NOTES.set(Notes { correlation: mint().0, ..Notes::default() });
    now()
}

fn end(index: usize, name: &'static str, is_local: bool, start: i64) {
    let Notes {
        correlation,
        is_host_wait,
        waited_for_device,
        answers,
        waited_nanoseconds,
        stream,
        event,
    } = NOTES.take();
    if let Some(call) = tally().and_then(|tally| tally.calls.get(index)) {
        call.count(name);
        if is_host_wait || waited_nanoseconds > 0 {
            call.host_waits.fetch_add(is_host_wait.into(), Relaxed);
            call.round_trips.fetch_add(answers + u64::from(waited_for_device), Relaxed);
            call.waited_nanoseconds.fetch_add(waited_nanoseconds.unsigned_abs(), Relaxed);
        }
    }
    if !is_local || stream.or(event).is_some() {
        // SAFETY: takes no arguments.
        let thread = || unsafe { libc::gettid() };
        journal(|| Entry::Call {
            name: name.into(),
            thread: thread(),
            start,
            end: now(),
            correlation,
            stream,
            event,
        });
    }
    if let Some(tally) =
        tally().filter(|_| is_host_wait && OBSERVER.as_ref().is_some_and(|it| it.finds_lines))
    {
        finder::count(&tally.sites, name, waited_nanoseconds.unsigned_abs());
    }
}

impl Session {
    /// Sends one kernel, copy or fill, between marks that the device stamps if there is a recording.
    pub fn traced<'a>(
        &'static self,
        stream: &Arc<Stream>,
        activity: impl FnOnce() -> Activity<'a>,
        send: impl FnOnce() -> CudaResult<()>,
    ) -> CudaResult<()> {
        if !is_recording() {
            return send();
        }
        let stamp =
            || self.mark(stream, |id| Work::Mark { id, keep: Keep::Stamp }).map(|point| point.mark);
        let (begin, (), end) = (stamp()?, send()?, stamp()?);
        let (correlation, context) = (NOTES.get().correlation, &stream.context);
        journal(|| Entry::Work {
            activity: activity(),
            correlation,
            device: context.ordinal,
            context: context.id,
            stream: stream.id,
            begin,
            end,
        });
        Ok(())
    }
}
