//! Streams: what has been sent on each, and how far the device has come.
//!
//! Progress is known only at marks, which are numbered in the order of their sending. Every wait and query comes down
//! to comparing a mark with the last that the worker reported.

mod wait;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gpupool_api::*;
use gpupool_wire::session::{Id, Keep, MAX_STREAMS, Request, Work};
use parking_lot::Mutex;

use crate::context::Context;
use crate::green::Green;
use crate::handles::{id, mint};
use crate::hold::Expected;
use crate::observer;
use crate::session::Session;
use crate::thread;

/// The most unfinished work that a stream may have at the worker. Past it the caller waits, as on a full CUDA queue.
pub const WINDOW_BYTES: usize = 16 << 20;
const BYTES_PER_MARK: usize = WINDOW_BYTES / 8;
/// What any piece of work counts for in the window, besides its data.
const BYTES_PER_WORK: usize = 256;

pub struct Stream {
    pub id: Id,
    pub context: Arc<Context>,
    pub green: Option<Arc<Green>>,
    pub flags: u32,
    pub priority: i32,
    pub expected: Mutex<Expected>,
    sent: Mutex<Sent>,
    reached: AtomicU64,
    /// The last mark of a stream that has been destroyed. `u64::MAX` until then.
    closed_at: AtomicU64,
}

#[derive(Default)]
struct Sent {
    last_mark: Id,
    /// The weight of the work after the last mark.
    unmarked_bytes: usize,
    /// The weight of all work so far, and what it was at some marks that may not have been reached.
    total_bytes: usize,
    window: VecDeque<(Id, usize)>,
    finished_bytes: usize,
    /// Whether work that takes unknown time has been sent since the stream was last seen idle.
    may_lag: bool,
}

/// A place in a stream.
#[derive(Clone)]
pub struct Point {
    pub stream: Arc<Stream>,
    pub mark: Id,
}

impl Point {
    pub fn is_reached(&self) -> bool {
        self.stream.has_reached(self.mark)
    }

    /// Reached, or never to be.
    pub fn is_settled(&self) -> bool {
        self.is_reached() || self.stream.context.check().is_err()
    }
}

impl Stream {
    fn new(
        id: Id,
        context: Arc<Context>,
        green: Option<Arc<Green>>,
        flags: u32,
        priority: i32,
    ) -> Arc<Self> {
        let (expected, sent) = Default::default();
        Arc::new(Self {
            id,
            context,
            green,
            flags,
            priority,
            expected,
            sent,
            reached: 0.into(),
            closed_at: u64::MAX.into(),
        })
    }

    pub fn legacy(context: Arc<Context>) -> Arc<Self> {
        Self::new(context.id, context, None, CU_STREAM_DEFAULT, 0)
    }

    pub fn legacy_of(green: Arc<Green>) -> Arc<Self> {
        Self::new(green.id, green.context.clone(), Some(green), CU_STREAM_DEFAULT, 0)
    }

    /// The legacy stream of its context, or of its green context.
    pub fn family(&self) -> Id {
        self.green.as_ref().map_or(self.context.id, |green| green.id)
    }

    pub fn is_legacy(&self) -> bool {
        self.id == self.family()
    }

    pub fn has_reached(&self, mark: Id) -> bool {
        self.reached.load(Ordering::SeqCst) >= mark.0
    }

    pub fn is_closed(&self) -> bool {
        self.closed_at.load(Ordering::SeqCst) != u64::MAX
    }

    /// Whether the legacy stream's rule orders the two.
    fn is_ordered_with(&self, other: &Self) -> bool {
        let both_blocking = (self.flags | other.flags) & CU_STREAM_NON_BLOCKING == 0;
        self.family() == other.family() && both_blocking && self.is_legacy() != other.is_legacy()
    }

    pub fn awaits_mark(&self) -> bool {
        !self.has_reached(self.sent.lock().last_mark) && self.context.check().is_ok()
    }

    fn is_idle(&self, sent: &Sent) -> bool {
        sent.unmarked_bytes == 0 && self.has_reached(sent.last_mark)
    }

    /// The weight of the work that is not known to be finished.
    fn unfinished_bytes(&self, sent: &mut Sent) -> usize {
        while let Some((_, bytes)) = sent.window.pop_front_if(|(mark, _)| self.has_reached(*mark)) {
            sent.finished_bytes = bytes;
        }
        if self.is_idle(sent) {
            (sent.finished_bytes, sent.may_lag) = (sent.total_bytes, false);
        }
        sent.total_bytes - sent.finished_bytes
    }
}

impl Session {
    pub fn stream(&'static self, stream: CUstream) -> CudaResult<Arc<Stream>> {
        let found = self.stream_or_detached(stream)?;
        let is_detached = found.green.as_ref().is_some_and(|green| green.is_destroyed());
        if is_detached { Err(CudaError::STREAM_DETACHED) } else { Ok(found) }
    }

    /// It may have outlived its green context.
    pub fn stream_or_detached(&'static self, stream: CUstream) -> CudaResult<Arc<Stream>> {
        let found = match stream {
            CUstream::NULL | CUstream::LEGACY => {
                let own = self.contexts.current()?.id;
                self.streams.get(self.current_green().map_or(own, |green| green.id))
            }
            CUstream::PER_THREAD if self.current_green().is_some() => {
                Err(CudaError::INVALID_HANDLE)
            }
            CUstream::PER_THREAD => self.per_thread_stream(self.contexts.current()?),
            _ => self.streams.get(id(stream.0)).and_then(|stream| {
                if stream.is_closed() || stream.is_legacy() {
                    Err(CudaError::INVALID_HANDLE)
                } else {
                    Ok(stream)
                }
            }),
        };
        found.inspect(|stream| observer::note_stream(stream.id))
    }

    fn per_thread_stream(&'static self, context: Arc<Context>) -> CudaResult<Arc<Stream>> {
        let find = |streams: &mut Vec<Arc<Stream>>| {
            if let Some(stream) = streams.iter().find(|stream| stream.context.id == context.id) {
                return Ok(stream.clone());
            }
            streams.retain(|stream| stream.context.check() != Err(CudaError::CONTEXT_IS_DESTROYED));
            self.create_stream(context, CU_STREAM_DEFAULT, 0)
                .inspect(|stream| streams.push(stream.clone()))
        };
        thread::with(&thread::STREAMS, find)?
    }

    pub fn create_stream(
        &'static self,
        context: Arc<Context>,
        flags: u32,
        priority: i32,
    ) -> CudaResult<Arc<Stream>> {
        self.create_stream_in(context, None, flags, priority)
    }

    pub fn create_stream_in(
        &'static self,
        context: Arc<Context>,
        green: Option<Arc<Green>>,
        flags: u32,
        priority: i32,
    ) -> CudaResult<Arc<Stream>> {
        if self.streams.count() >= MAX_STREAMS
            && self.streams.filter(|stream| !stream.is_closed()).len() >= MAX_STREAMS
        {
            export::say_once(&format!("a process may have at most {MAX_STREAMS} streams"));
            return Err(CudaError::OUT_OF_MEMORY);
        }
        let stream = Stream::new(mint(), context, green, flags, priority);
        let non_blocking = flags & CU_STREAM_NON_BLOCKING != 0;
        let request = Request::CreateStream {
            stream: stream.id,
            context: stream.family(),
            non_blocking,
            priority,
        };
        stream.context.part.send(Some(&stream.context), &request)?;
        self.streams.insert(stream.id, stream.clone());
        Ok(stream)
    }

    pub fn close_stream(&'static self, stream: &Arc<Stream>) -> CudaResult<()> {
        let mut sent = stream.sent.lock();
        let fenced = self.fence_locked(stream, &mut sent);
        stream.closed_at.store(if fenced.is_ok() { sent.last_mark.0 } else { 0 }, Ordering::SeqCst);
        drop(sent);
        self.retire_if_done(stream);
        stream.context.part.send(None, &Request::DestroyStream(stream.id))
    }

    fn retire_if_done(&self, stream: &Stream) {
        if stream.has_reached(Id(stream.closed_at.load(Ordering::SeqCst))) {
            _ = self.streams.remove(stream.id);
        }
    }

    pub fn reach(&'static self, stream: &Arc<Stream>, mark: Id) {
        stream.reached.fetch_max(mark.0, Ordering::SeqCst);
        self.run_reached_holds(stream);
        self.retire_if_done(stream);
    }

    fn send_work(
        &'static self,
        stream: &Stream,
        sent: &mut Sent,
        bytes: usize,
        work: Work,
    ) -> CudaResult<()> {
        if stream.is_closed() {
            return Err(CudaError::INVALID_HANDLE);
        }
        let weight = BYTES_PER_WORK + bytes;
        stream.unfinished_bytes(sent);
        sent.may_lag |= !matches!(work, Work::Upload { .. } | Work::Mark { .. });
        let (mark, is_plain_mark) = match work {
            Work::Mark { id, .. } => (Some(id), true),
            Work::Hold(id) => (Some(id), false),
            _ => (None, false),
        };
        stream
            .context
            .part
            .send(Some(&stream.context), &Request::Work { stream: stream.id, work })?;
        if let Some(mark) = mark {
            (sent.last_mark, sent.unmarked_bytes) = (mark, 0);
            sent.window.push_back((mark, sent.total_bytes));
        }
        sent.total_bytes += weight;
        sent.unmarked_bytes += if is_plain_mark { 0 } else { weight };
        Ok(())
    }

    /// Marks the end of the streams that the legacy stream's rule orders before new work on this one. Marked any later,
    /// they would wait for that work, and make later work wait for them.
    fn fence_other_side(&'static self, stream: &Stream) -> CudaResult<()> {
        if stream.flags & CU_STREAM_NON_BLOCKING != 0 {
            return Ok(());
        }
        let [legacy, blocking] =
            stream.green.as_ref().map_or(&stream.context.unmarked, |green| &green.unmarked);
        let (own, other) = if stream.is_legacy() { (legacy, blocking) } else { (blocking, legacy) };
        if other.load(Ordering::Relaxed) && other.swap(false, Ordering::Relaxed) {
            self.streams
                .filter(|other| stream.is_ordered_with(other))
                .iter()
                .try_for_each(|other| self.fence(other).map(drop))?;
        }
        own.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Adds work that holds `bytes` of memory until it is done. `make` runs in the stream's order, so it may mint a mark
    /// or note what the work will need.
    pub fn enqueue_weighing<'a>(
        &'static self,
        stream: &Arc<Stream>,
        bytes: usize,
        make: impl FnOnce() -> Work<'a>,
    ) -> CudaResult<()> {
        self.fence_other_side(stream)?;
        let mut sent = stream.sent.lock();
        while stream.unfinished_bytes(&mut sent) > WINDOW_BYTES
            && let Some(&(mark, _)) = sent.window.front()
        {
            drop(sent);
            self.reach_point(&Point { stream: stream.clone(), mark })?;
            sent = stream.sent.lock();
        }
        let (was_idle, work) = (stream.is_idle(&sent), make());
        let starts_device =
            was_idle && matches!(work, Work::Launch(_) | Work::Graph(_) | Work::Library(_));
        self.send_work(stream, &mut sent, bytes, work)?;
        if starts_device {
            stream.context.part.hurry();
        }
        if sent.unmarked_bytes >= BYTES_PER_MARK {
            self.fence_locked(stream, &mut sent)?;
        }
        Ok(())
    }

    pub fn enqueue(&'static self, stream: &Arc<Stream>, work: Work) -> CudaResult<()> {
        self.enqueue_weighing(stream, 0, || work)
    }

    /// Adds work that carries a new mark.
    pub fn mark(
        &'static self,
        stream: &Arc<Stream>,
        make: impl FnOnce(Id) -> Work<'static>,
    ) -> CudaResult<Point> {
        let mut mark = Id::default();
        self.enqueue_weighing(stream, 0, || {
            mark = mint();
            make(mark)
        })?;
        Ok(Point { stream: stream.clone(), mark })
    }

    fn fence_locked(&'static self, stream: &Stream, sent: &mut Sent) -> CudaResult<()> {
        if sent.unmarked_bytes == 0 {
            Ok(())
        } else {
            self.send_work(stream, sent, 0, Work::Mark { id: mint(), keep: Keep::No })
        }
    }

    /// The end of the work that a stream has now.
    pub fn fence(&'static self, stream: &Arc<Stream>) -> CudaResult<Point> {
        let mut sent = stream.sent.lock();
        self.fence_locked(stream, &mut sent)
            .map(|()| Point { stream: stream.clone(), mark: sent.last_mark })
    }

    /// The ends of all unfinished work in the process.
    pub fn fence_everything(&'static self) -> Vec<Point> {
        let streams = self.streams.filter(|_| true);
        streams
            .iter()
            .filter_map(|stream| self.fence(stream).ok())
            .filter(|point| !point.is_settled())
            .collect()
    }

    /// The ends of what a stream's synchronisation covers: for the legacy stream, the blocking streams too.
    fn fence_with_followed(&'static self, stream: &Arc<Stream>) -> CudaResult<Vec<Point>> {
        let followed = if stream.is_legacy() {
            self.streams.filter(|other| stream.is_ordered_with(other))
        } else {
            Vec::new()
        };
        followed.iter().chain([stream]).map(|stream| self.fence(stream)).collect()
    }

    /// Whether `bytes` of uploads sent now would start at once, but for other uploads, and fit the window.
    pub fn is_ready_for_upload(&self, stream: &Arc<Stream>, bytes: usize) -> bool {
        let others = self.streams.filter(|other| stream.is_ordered_with(other));
        others.iter().all(|other| other.is_idle(&other.sent.lock())) && {
            let sent = &mut *stream.sent.lock();
            stream.unfinished_bytes(sent).saturating_add(bytes) <= WINDOW_BYTES / 2 && !sent.may_lag
        }
    }
}
