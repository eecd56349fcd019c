//! Streams and events: the order in which work runs.
//!
//! A stream has no thread. Whoever makes its next operation ready (the submitter, or the thread
//! that finished what it waited for) starts it, and goes on until an operation moves to the compute
//! threads or an engine.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use gpupool_api::*;
use gpupool_jit::{Grid, Moment, Timeline, Witness};
use parking_lot::{Condvar, Mutex};

use crate::check::{Account, Checker, Footprint, Habits, Lane, Stamp};
use crate::context::Context;
use crate::green::Green;
use crate::handles::mint;
use crate::shared_event::SharedEvent;
use crate::work::{Started, Work};

/// How many unfinished operations a stream holds before the next call waits.
pub const DEPTH: u64 = 1024;
/// A flag of our own, for a stream that takes any amount of work.
pub const UNBOUNDED: CUstream_flags = 1 << 31;
/// A waiter polls for the first of these, then yields its core between polls until the second, then
/// sleeps.
const POLL: Duration = Duration::from_micros(2);
const YIELD: Duration = Duration::from_micros(50);

pub struct Stream {
    pub context: Arc<Context>,
    pub id: usize,
    pub flags: CUstream_flags,
    pub priority: c_int,
    /// The default stream of its context, or of its green context.
    pub is_legacy: bool,
    pub green: Option<Arc<Green>>,
    /// Marks with no time and short transfers leave it where it is.
    pub timeline: Timeline,
    /// Operations are numbered from 1. Both counts change only under the queue's lock.
    submitted: AtomicU64,
    completed: AtomicU64,
    queue: Mutex<Queue>,
    progress: Condvar,
    /// Only where programs are checked.
    lane: Option<Arc<Lane>>,
}

#[derive(Default)]
struct Queue {
    operations: VecDeque<Operation>,
    phase: Phase,
    /// The running kernel.
    grid: Option<Grid>,
    /// Parked streams, each with the operation of this one that it waits for.
    dependents: Vec<(u64, Arc<Stream>)>,
    /// The earliest operation that a sleeping thread waits for.
    wake_at: Option<u64>,
    /// These three are for the checker: the last operation submitted, the last that its gate let
    /// through, and the one that is running.
    tail: Option<Arc<Stamp>>,
    admitted: u64,
    account: Option<Account>,
}

#[derive(Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Idle,
    /// Some thread, grid or engine has the duty of moving this stream on.
    Running,
    /// The first operation waits for another stream, or at the checker's gate.
    Parked,
}

struct Operation {
    /// These were all submitted earlier, so there is never a cycle.
    after: Vec<Point>,
    submitted: Moment,
    work: Work,
    stamp: Option<Arc<Stamp>>,
    /// Only if it must pass the checker's gate.
    habits: Option<Habits>,
}

/// The moment when a stream has finished its first `count` operations.
#[derive(Clone)]
pub struct Point {
    stream: Arc<Stream>,
    count: u64,
    stamp: Option<Arc<Stamp>>,
}

pub struct Event {
    pub context: Arc<Context>,
    pub flags: CUevent_flags,
    pub latest: Mutex<Option<Record>>,
    /// For an event between processes, this stands in for `latest`.
    pub shared: Option<Arc<SharedEvent>>,
}

impl Event {
    pub fn new(context: Arc<Context>, flags: CUevent_flags) -> Self {
        Self { context, flags, latest: Mutex::new(None), shared: None }
    }

    pub fn record(&self, stream: &Arc<Stream>) -> CudaResult<()> {
        if let Some(shared) = &self.shared {
            return shared.record(stream);
        }
        let time = (self.flags & CU_EVENT_DISABLE_TIMING == 0).then(Arc::default);
        let point = stream.submit(Work::Mark(time.clone()));
        *self.latest.lock() = Some(Record { point, time });
        Ok(())
    }

    pub fn point(&self) -> Option<Point> {
        self.latest.lock().as_ref().map(|record| record.point.clone())
    }

    /// Makes a stream's later work wait for the latest recording.
    pub fn precede(&self, stream: &Arc<Stream>) {
        let point = self.point();
        self.shared.iter().for_each(|shared| shared.hold(stream));
        stream.follow(point);
    }
}

#[derive(Clone)]
pub struct Record {
    pub point: Point,
    /// Set when the point is reached, for an event with timing.
    pub time: Option<Arc<OnceLock<Instant>>>,
}

impl Point {
    pub fn reached(&self) -> bool {
        self.stream.completed.load(Ordering::Acquire) >= self.count
    }

    /// Whether later work has no need to follow it. For the checker, the host must also know that.
    pub fn is_past(&self) -> bool {
        self.stream.past() >= self.count
    }

    pub fn stamp(&self) -> Option<&Stamp> {
        self.stamp.as_deref()
    }

    fn checker(&self) -> Option<&'static Checker> {
        self.stream.context.driver.check
    }

    /// Notes that the program has been told that it is reached.
    pub fn learn(&self) {
        self.checker().zip(self.stamp()).into_iter().for_each(|(check, it)| check.order.learn(it));
    }

    /// Answers the program's question whether they are all reached.
    pub fn query(points: &[Self]) -> bool {
        let Some(pending) = points.iter().find(|point| !point.reached()) else {
            points.iter().for_each(Self::learn);
            return true;
        };
        pending.checker().iter().for_each(|check| check.gate.step(points));
        false
    }

    pub fn wait(&self, spin: bool) {
        Self::wait_all(std::slice::from_ref(self), spin);
    }

    pub fn wait_all(points: &[Self], spin: bool) {
        points.first().and_then(Self::checker).iter().for_each(|check| check.gate.demand(points));
        points.iter().for_each(|point| point.block(spin));
        points.iter().for_each(Self::learn);
    }

    /// Starts the operation that ends here, which the checker's gate was holding.
    pub fn admit(&self) {
        self.stream.queue.lock().admitted = self.count;
        if self.stream.unpark() {
            self.stream.drive(None, Vec::new());
        }
    }

    fn block(&self, spin: bool) {
        if self.reached() {
            return;
        }
        let start = Instant::now();
        while spin && !self.reached() {
            match start.elapsed() {
                waited if waited < POLL => std::hint::spin_loop(),
                waited if waited < YIELD => std::thread::yield_now(),
                _ => break,
            }
        }
        while !self.reached() {
            let mut queue = self.stream.queue.lock();
            if !self.reached() {
                queue.wake_at =
                    Some(queue.wake_at.map_or(self.count, |other| other.min(self.count)));
                self.stream.progress.wait_for(&mut queue, interrupt::PERIOD);
            }
            drop(queue);
            if interrupt::is_overdue(start) {
                for context in self.stream.context.driver.contexts.all() {
                    context.stop(CudaError::LAUNCH_TIMEOUT, Some(interrupt::CAUSE));
                }
            }
        }
    }

    /// Has `dependent` resumed at this point. Returns false if that has already passed.
    fn notify(&self, dependent: &Arc<Stream>) -> bool {
        let mut queue = self.stream.queue.lock();
        let pending = !self.reached();
        queue.dependents.extend(pending.then(|| (self.count, dependent.clone())));
        pending
    }
}

impl Stream {
    pub fn create(context: &Arc<Context>, flags: CUstream_flags, priority: c_int) -> Arc<Self> {
        Self::create_in(context, None, flags, priority)
    }

    pub fn create_in(
        context: &Arc<Context>,
        green: Option<Arc<Green>>,
        flags: CUstream_flags,
        priority: c_int,
    ) -> Arc<Self> {
        let stream = Arc::new(Self { green, ..Self::new(context, flags, priority, false) });
        context.add_stream(stream.clone());
        stream
    }

    pub fn legacy(context: &Arc<Context>, green: Option<Arc<Green>>) -> Arc<Self> {
        Arc::new(Self { green, ..Self::new(context, CU_STREAM_DEFAULT, 0, true) })
    }

    fn new(
        context: &Arc<Context>,
        flags: CUstream_flags,
        priority: c_int,
        is_legacy: bool,
    ) -> Self {
        let id = mint();
        let lane = context.driver.check.map(|check| {
            let name = match flags & UNBOUNDED {
                _ if is_legacy => "the default stream".into(),
                0 => format!("stream {}", check.order.number_stream()),
                _ => "a graph".into(),
            };
            Lane::new(id, format!("{name} of device {}", context.device.ordinal))
        });
        let (context, submitted, completed) = (context.clone(), 0.into(), 0.into());
        let (queue, progress) = (Mutex::default(), Condvar::new());
        Self {
            context,
            id,
            flags,
            priority,
            is_legacy,
            green: None,
            timeline: Timeline::default(),
            submitted,
            completed,
            queue,
            progress,
            lane,
        }
    }

    #[cfg(test)]
    pub fn has_sleeper(&self) -> bool {
        self.queue.lock().wake_at.is_some()
    }

    pub fn green_handle(&self) -> CUgreenCtx {
        self.green.as_ref().map_or(CUgreenCtx::NULL, |green| green.handle)
    }

    /// Whether its green context has been destroyed.
    pub fn is_detached(&self) -> bool {
        self.green.as_ref().is_some_and(|green| green.is_destroyed())
    }

    pub fn multiprocessors(&self) -> u32 {
        self.green.as_ref().map_or(self.context.device.multiprocessors, |green| green.sm.smCount)
    }

    /// Whether this legacy stream is ordered with another stream.
    fn orders(&self, other: &Self) -> bool {
        other.is_blocking() && other.green_handle() == self.green_handle()
    }

    fn is_blocking(&self) -> bool {
        self.flags & CU_STREAM_NON_BLOCKING == 0
    }

    /// How many operations are [past](Point::is_past).
    fn past(&self) -> u64 {
        self.lane.as_ref().map_or_else(|| self.completed.load(Ordering::Acquire), |it| it.known())
    }

    pub fn is_unfinished(&self) -> bool {
        self.submitted.load(Ordering::Acquire) > self.past()
    }

    /// The end of this stream's own work, unless that is all [past](Point::is_past).
    pub fn unfinished(self: &Arc<Self>) -> Option<Point> {
        let stamp = self.lane.as_ref().and_then(|_| self.queue.lock().tail.clone());
        let count = match &self.lane {
            Some(_) => stamp.as_ref()?.count,
            None => self.submitted.load(Ordering::Acquire),
        };
        (self.past() < count).then(|| Point { stream: self.clone(), count, stamp })
    }

    /// Tells the checker what the running routine has touched.
    pub fn trace(&self, footprint: Footprint) {
        if let Some(account) = &mut self.queue.lock().account {
            account.trace(footprint);
        }
    }

    /// What watches the running kernel for the checker.
    pub fn witness(&self) -> Option<Arc<dyn Witness>> {
        self.lane.as_ref().and_then(|_| self.queue.lock().account.as_ref()?.witness())
    }

    /// What a query or a synchronisation covers. For the legacy stream, that is every blocking
    /// stream.
    pub fn outstanding(self: &Arc<Self>) -> Vec<Point> {
        if self.is_legacy {
            self.context.unfinished(|other| self.orders(other))
        } else {
            self.unfinished().into_iter().collect()
        }
    }

    /// Queues work, to start after this stream's earlier work.
    pub fn submit(self: &Arc<Self>, work: Work) -> Point {
        self.enqueue(work, None, false)
    }

    /// Makes later work wait for a point of any stream.
    pub fn follow(self: &Arc<Self>, point: Option<Point>) {
        self.enqueue(Work::Mark(None), point, false);
    }

    /// Queues work and waits for it. If the stream is idle, this thread does a transfer of any size
    /// itself.
    pub fn perform(self: &Arc<Self>, work: Work) -> CudaResult<()> {
        self.enqueue(work, None, true).wait(self.context.spins());
        self.context.check()
    }

    fn enqueue(self: &Arc<Self>, work: Work, point: Option<Point>, caller_waits: bool) -> Point {
        let submitted = self.submitted.load(Ordering::Relaxed);
        if submitted.saturating_sub(self.completed.load(Ordering::Relaxed)) >= DEPTH
            && self.flags & UNBOUNDED == 0
        {
            // Waiting for some slack spares a submitter that outruns the device one wake-up for
            // each operation.
            Point { stream: self.clone(), count: submitted - DEPTH * 7 / 8, stamp: None }
                .wait(false);
        }
        let mut after = Vec::new();
        if self.is_legacy {
            after = self.context.unfinished(|other| self.orders(other) && !other.is_legacy);
        } else if self.is_blocking() {
            after.extend(self.context.unfinished_legacy(self.green_handle()));
        }
        after.extend(point);
        let check = self.context.driver.check;
        let habits = check.and_then(|_| Checker::habits(&work, &self.context));

        let tails = self.context.driver.config.one_queue.then(|| self.context.tails.lock());
        after.extend(tails.as_ref().and_then(|tails| tails.get(&self.green_handle()).cloned()));
        let mut queue = self.queue.lock();
        let count = self.submitted.fetch_add(1, Ordering::Release) + 1;
        let stamp = check.zip(self.lane.as_ref()).map(|(check, lane)| {
            let earlier = after.iter().flat_map(|point| &point.stamp).chain(&queue.tail);
            check.order.submit(lane, count, earlier)
        });
        queue.tail.clone_from(&stamp);
        let end = Point { stream: self.clone(), count, stamp: stamp.clone() };
        queue.operations.push_back(Operation {
            after,
            submitted: Moment::now(),
            work,
            stamp,
            habits,
        });
        if let Some(mut tails) = tails {
            tails.insert(self.green_handle(), end.clone());
        }
        if queue.phase == Phase::Idle {
            queue.phase = Phase::Running;
            drop(queue);
            self.drive(caller_waits.then_some(count), Vec::new());
        }
        end
    }

    /// Reports the end of the operation that left with a grid or an engine, and moves on.
    pub fn finish(self: &Arc<Self>) {
        let move_on = || {
            let mut released = Vec::new();
            self.complete(&mut released);
            self.drive(None, released);
        };
        self.context.driver.check.map_or_else(move_on, |check| check.gate.during(move_on));
    }

    /// Hurries the stream to its end, now that its context has a sticky error.
    pub fn abort(self: &Arc<Self>) {
        let grid = self.queue.lock().grid.clone();
        if let Some(grid) = grid {
            grid.cancel();
        }
        if self.unpark() {
            self.drive(None, Vec::new());
        }
    }

    /// Runs this stream, which is `Running`, and every stream that this releases, as far as they
    /// go.
    fn drive(self: &Arc<Self>, awaited: Option<u64>, mut released: Vec<Arc<Self>>) {
        self.advance(awaited, &mut released);
        while let Some(stream) = released.pop() {
            if stream.unpark() {
                stream.advance(None, &mut released);
            }
        }
    }

    fn advance(self: &Arc<Self>, awaited: Option<u64>, released: &mut Vec<Arc<Self>>) {
        while let Some(work) = self.next_ready() {
            let number = self.completed.load(Ordering::Relaxed) + 1;
            match work.start(self, awaited == Some(number)) {
                Started::Done => self.complete(released),
                Started::OnEngine => return,
                Started::Grid(grid) => return self.watch(number, grid),
            }
        }
    }

    /// The next operation if it can start. Otherwise the stream is left idle or parked.
    fn next_ready(self: &Arc<Self>) -> Option<Work> {
        loop {
            let mut queue = self.queue.lock();
            let Some(first) = queue.operations.front() else {
                queue.phase = Phase::Idle;
                return None;
            };
            let blocker = first
                .after
                .iter()
                .find(|point| !point.reached())
                .filter(|_| self.context.check().is_ok());
            let Some(blocker) = blocker.cloned() else {
                let check = self.context.driver.check;
                if let (Some(check), Some(stamp), Some(habits)) =
                    (check, &first.stamp, first.habits)
                    && queue.admitted < stamp.count
                    && self.context.check().is_ok()
                {
                    let point = Point {
                        stream: self.clone(),
                        count: stamp.count,
                        stamp: Some(stamp.clone()),
                    };
                    check.gate.hold(point, stamp.clone(), habits);
                    queue.phase = Phase::Parked;
                    return None;
                }
                let Operation { after, submitted, work, stamp, .. } =
                    queue.operations.pop_front()?;
                queue.account =
                    check.zip(stamp).map(|(check, stamp)| check.begin(stamp, &work, &self.context));
                let others = after.iter().map(|point| point.stream.timeline.moment());
                others.chain([submitted]).for_each(|moment| self.timeline.reach(moment));
                return Some(work);
            };
            queue.phase = Phase::Parked;
            drop(queue);
            if blocker.notify(self) || !self.unpark() {
                return None;
            }
        }
    }

    /// Takes the duty of moving the stream on, if it is parked.
    fn unpark(&self) -> bool {
        let mut queue = self.queue.lock();
        let parked = queue.phase == Phase::Parked;
        if parked {
            queue.phase = Phase::Running;
        }
        parked
    }

    /// Keeps a grid within reach of [`Self::abort`], which may have come and gone while the grid
    /// was starting.
    fn watch(&self, number: u64, grid: Grid) {
        let mut queue = self.queue.lock();
        if self.context.check().is_err() {
            drop(queue);
            grid.cancel();
        } else if self.completed.load(Ordering::Relaxed) < number {
            queue.grid = Some(grid);
        }
    }

    fn complete(&self, released: &mut Vec<Arc<Self>>) {
        if let Some(check) = self.context.driver.check {
            let account = self.queue.lock().account.take();
            account.into_iter().for_each(|account| check.end(account, &self.context));
        }
        let mut queue = self.queue.lock();
        let completed = self.completed.fetch_add(1, Ordering::Release) + 1;
        queue.grid = None;
        released.extend(
            queue
                .dependents
                .extract_if(.., |(count, _)| *count <= completed)
                .map(|(_, stream)| stream),
        );
        if queue.wake_at.take_if(|count| *count <= completed).is_some() {
            drop(queue);
            self.progress.notify_all();
        }
    }
}
