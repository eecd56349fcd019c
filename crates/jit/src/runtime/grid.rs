//! A launched grid: which blocks have started, which are parked, and how it ends.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use super::block::{Block, Progress};
use super::context::address_of;
use super::engine::{Engine, Stopped, Tables};
use super::floor::{Admission, Place, Seat};
use super::group::Threads;
use super::pace::{Meter, Pace, Usage};
use super::timeline::GridClock;
use super::{Executable, MAX_GRID, MAX_THREADS, System, pool};
use crate::layout::MAX_SHARED_BYTES;
use crate::{AddressSpace, Failure, Launch, LaunchError, Program, Witness, thread_count};

/// How far a block's clock may run ahead of real time before the block stops running, in
/// nanoseconds. Short sleeps so cost no timer, and a late timer costs no accuracy.
const LEAD: u64 = 200_000;
/// How long a grid that waits for room sleeps if it is not called, in nanoseconds.
const PATIENCE: u64 = 1_000_000_000;
/// A thread keeps a finished block's memory for the next, unless it is larger than this.
const SPARE_BYTES: usize = 16 << 20;

pub type Callback = Box<dyn FnOnce(Result<(), Failure>) + Send>;

/// A program bound to an address space.
pub struct Target {
    pub program: Program,
    pub space: AddressSpace,
    pub variables: Box<[u64]>,
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

pub struct GridState {
    pub target: Arc<Target>,
    pub code: Arc<Executable>,
    kernel: usize,
    pub id: u64,
    pub size: [u32; 3],
    pub block_size: [u32; 3],
    pub threads: u32,
    pub all_threads: Threads,
    pub shared_bytes: u64,
    pub dynamic_shared_bytes: u32,
    pub multiprocessors: u32,
    pub clock: GridClock,
    pub system: Option<Arc<System>>,
    parameters: Box<[Line]>,
    /// What a cooperative grid's barrier counts in.
    workspace: Option<AtomicU64>,
    blocks: u64,
    /// The most blocks that may be parked before no new one starts.
    residency: usize,
    seat: Option<Seat>,
    /// When its stream was ready for it, and when its first block started.
    ready: u64,
    started: AtomicU64,
    pub meter: Meter,
    pub witness: Option<Arc<dyn Witness>>,
    pace: Mutex<Option<Pace>>,

    next_block: AtomicU64,
    parked: Mutex<VecDeque<Box<Block>>>,
    parked_count: AtomicUsize,
    /// The latest clock of a finished block. The grid is not complete before then.
    ends: AtomicU64,
    tickets: AtomicUsize,
    stopped: AtomicBool,
    failure: Mutex<Option<Failure>>,
    callback: Mutex<Option<Callback>>,
}

fn check(launch: &Launch<'_>, needed: u32, shared_bytes: u64) -> Result<u32, String> {
    let Launch { grid, block, parameters, .. } = launch;
    let threads = block.iter().fold(1, |product: u32, &extent| product.saturating_mul(extent));
    if !(1..=MAX_THREADS).contains(&threads) {
        Err(format!("a block of {block:?} does not have 1 to {MAX_THREADS} threads"))
    } else if grid.contains(&0) || grid[0] > MAX_GRID || grid[1].max(grid[2]) > 65535 {
        Err(format!("a grid of {grid:?} is empty or beyond [{MAX_GRID}, 65535, 65535]"))
    } else if shared_bytes > MAX_SHARED_BYTES {
        Err(format!(
            "{shared_bytes} bytes of shared memory are over the limit of {MAX_SHARED_BYTES}"
        ))
    } else if parameters.len() < needed as usize {
        Err(format!("the kernel takes {needed} bytes of parameters, not {}", parameters.len()))
    } else {
        Ok(threads)
    }
}

impl GridState {
    pub fn start(
        target: &Arc<Target>,
        kernel: usize,
        launch: &Launch<'_>,
        pace: Option<Pace>,
        callback: Callback,
    ) -> Result<Arc<Self>, LaunchError> {
        static LAUNCHES: AtomicU64 = AtomicU64::new(1);
        let info = &target.program.kernels()[kernel];
        let shared_bytes =
            target.program.footprint(kernel)?.block_bytes(launch.dynamic_shared_bytes);
        let threads =
            check(launch, info.parameter_bytes, shared_bytes).map_err(LaunchError::Invalid)?;
        let lines = launch.parameters[..info.parameter_bytes as usize].chunks(64).map(|bytes| {
            let mut line = Line([0; 64]);
            line.0[..bytes.len()].copy_from_slice(bytes);
            line
        });
        let mut all_threads = Threads::default();
        all_threads.insert(0..threads);
        let blocks = launch.grid.iter().map(|&extent| u64::from(extent)).product();
        let tickets = thread_count().min(usize::try_from(blocks).unwrap_or(usize::MAX));
        let multiprocessors = launch.multiprocessors.clamp(1, 1 << 16);
        // At least as many as any GPU with so many multiprocessors holds.
        let residency = (multiprocessors.max(128) * (2048 / threads).min(32)) as usize;
        let code = Arc::clone(target.program.executable(kernel)?);
        let seat =
            launch.placement.map(|it| Seat::take(&it, blocks, code.sleeps, launch.cooperative));
        let is_timed = seat.is_some() && code.sleeps;
        let grid = Arc::new(Self {
            target: Arc::clone(target),
            clock: GridClock::new(launch.timeline, code.sleeps),
            code,
            kernel,
            id: LAUNCHES.fetch_add(1, Relaxed),
            size: launch.grid,
            block_size: launch.block,
            threads,
            all_threads,
            shared_bytes,
            dynamic_shared_bytes: launch.dynamic_shared_bytes,
            multiprocessors,
            system: launch.system.cloned(),
            parameters: lines.collect(),
            workspace: launch.cooperative.then(AtomicU64::default),
            blocks,
            residency: if launch.cooperative || is_timed { usize::MAX } else { residency },
            seat,
            ready: launch.timeline.map_or(0, |line| line.moment().nanos()),
            started: AtomicU64::new(0),
            meter: Meter::default(),
            witness: launch.witness.cloned(),
            pace: Mutex::new(pace),
            next_block: AtomicU64::new(0),
            parked: Mutex::default(),
            parked_count: AtomicUsize::new(0),
            ends: AtomicU64::new(0),
            tickets: AtomicUsize::new(tickets),
            stopped: AtomicBool::new(false),
            failure: Mutex::new(None),
            callback: Mutex::new(Some(callback)),
        });
        let ticket = |_| Ticket {
            grid: Arc::clone(&grid),
            claimed: 0..0,
            block: None,
            fresh_next: true,
            is_last: false,
            calls: 0,
        };
        pool::submit((0..tickets).map(ticket))
            .inspect_err(|_| grid.seat.iter().for_each(Seat::vacate))
            .map_err(|error| LaunchError::Resources(format!("cannot start a thread: {error}")))?;
        Ok(grid)
    }

    pub fn kernel_name(&self) -> &str {
        &self.target.program.kernels()[self.kernel].name
    }

    pub fn parameters(&self) -> Range<u64> {
        let start = address_of(&self.parameters);
        start..start + u64::from(self.target.program.kernels()[self.kernel].parameter_bytes)
    }

    /// Empty, and at 0, unless the grid is cooperative.
    pub fn workspace(&self) -> Range<u64> {
        let start = self.workspace.as_ref().map(|word| word.as_ptr().expose_provenance() as u64);
        start.map_or(0..0, |start| start..start + 8)
    }

    pub fn origin_of(&self, line: u32) -> Option<String> {
        self.target.program.origin_of(self.kernel, line)
    }

    /// A block's index and multiprocessor.
    #[expect(clippy::cast_possible_truncation, reason = "each part is below a 32-bit extent")]
    pub fn locate(&self, number: u64) -> ([u32; 3], u32) {
        let [width, height, _] = self.size.map(u64::from);
        let index = [number % width, number / width % height, number / width / height];
        (index.map(|part| part as u32), (number % u64::from(self.multiprocessors)) as u32)
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// The first failure is the one that is reported.
    pub fn stop(&self, failure: Failure) {
        self.failure.lock().get_or_insert(failure);
        self.stopped.store(true, Relaxed);
        pool::wake_early();
    }

    /// Takes the next blocks in order. Neighbours share cache lines, so a thread takes several at
    /// once where the kernel cannot tell.
    fn claim(&self) -> Range<u64> {
        let left = self.blocks.saturating_sub(self.next_block.load(Relaxed));
        let count = match self.code.artifact.observes_others || self.code.sleeps {
            _ if left == 0 => return 0..0,
            true => 1,
            false => (left / (8 * thread_count() as u64)).clamp(1, 256),
        };
        let first = self.next_block.fetch_add(count, Relaxed);
        first..(first + count).min(self.blocks)
    }

    /// When the grid is complete, now that its last block has run.
    fn completion(&self) -> u64 {
        let slept_until = self.ends.load(Relaxed);
        let Some(pace) = self.pace.lock().take() else { return slept_until };
        let end = slept_until.max(self.clock.now());
        let paced = pace(Usage {
            timed_from: self.clock.start().filter(|_| slept_until > 0),
            start: self.started.load(Relaxed),
            end,
            metered: self.meter.totals(),
        });
        if paced > end { paced } else { slept_until }
    }

    /// Whether a new block may start, and where if the grid is timed. Else when to ask again.
    fn admit(&self) -> Result<Option<Place>, Option<u64>> {
        let later = || Err(Some(pool::now() + PATIENCE));
        match &self.seat {
            Some(seat) if self.code.sleeps => match seat.admit() {
                Admission::Place(place) => Ok(Some(place)),
                Admission::Wait => later(),
                Admission::Over => Err(None),
            },
            Some(seat) if !seat.is_open() => later(),
            _ if self.parked_count.load(Relaxed) < self.residency => Ok(None),
            _ => Err(Some(0)),
        }
    }

    fn calls(&self) -> u64 {
        self.seat.as_ref().map_or(0, Seat::calls)
    }

    fn park(&self, block: Box<Block>) {
        let mut parked = self.parked.lock();
        parked.push_back(block);
        self.parked_count.store(parked.len(), Relaxed);
    }

    /// The parked block that has waited longest of those that may run, or else when one may.
    fn unpark(&self) -> Result<Box<Block>, Option<u64>> {
        let mut parked = self.parked.lock();
        let horizon = if parked.is_empty() { 0 } else { pool::now() + LEAD };
        let found = parked.iter().position(|block| block.clock <= horizon);
        let block = found.and_then(|at| parked.remove(at));
        self.parked_count.store(parked.len(), Relaxed);
        if let Some(block) = block.as_ref().filter(|block| block.clock > 0) {
            self.clock.resume(block.clock);
        }
        block.ok_or_else(|| parked.iter().map(|block| block.clock - LEAD / 2).min())
    }
}

/// The right to run one grid on one thread. A grid is complete when its last ticket is.
pub struct Ticket {
    grid: Arc<GridState>,
    claimed: Range<u64>,
    /// A block that was running when the last turn ended.
    block: Option<Box<Block>>,
    /// New and parked blocks take turns, so that neither kind waits for all of the other.
    fresh_next: bool,
    /// Every block has finished, and this ticket only waits out their sleep.
    is_last: bool,
    /// How often the grid had been called to take up room when this last asked for some.
    calls: u64,
}

/// What a thread of the pool keeps from turn to turn.
#[derive(Default)]
pub struct Workspace {
    tables: Tables,
    spare: Option<Box<Block>>,
}

pub enum Turn {
    /// There is more to do, from this time on.
    Again(Ticket, u64),
    Done,
    /// The grid is complete, and its caller is to be told.
    Last(Callback, Result<(), Failure>),
}

impl Ticket {
    pub fn is_due_early(&self) -> bool {
        self.grid.is_stopped() || (!self.is_last && self.calls != self.grid.calls())
    }

    pub fn take_turn(mut self, workspace: &mut Workspace) -> Turn {
        let grid = Arc::clone(&self.grid);
        let again = self.work(&mut Engine::new(&grid, &mut workspace.tables), &mut workspace.spare);
        workspace.spare.take_if(|block| block.footprint() > SPARE_BYTES);
        if let Ok(Some(time)) = again {
            return Turn::Again(self, time);
        }
        if grid.tickets.fetch_sub(1, AcqRel) > 1 {
            return Turn::Done;
        }
        if !std::mem::replace(&mut self.is_last, true) {
            let ends = grid.completion();
            grid.clock.end(ends);
            if ends > 0 && !grid.is_stopped() && ends > pool::now() {
                grid.tickets.store(1, Relaxed);
                return Turn::Again(self, ends);
            }
        }
        grid.parked.lock().clear();
        grid.seat.iter().for_each(Seat::vacate);
        let outcome = grid.failure.lock().take().map_or(Ok(()), Err);
        grid.callback.lock().take().map_or(Turn::Done, |callback| Turn::Last(callback, outcome))
    }

    /// Runs blocks for one turn. Gives the time from which there is more to do, if there is.
    fn work(
        &mut self,
        engine: &mut Engine<'_>,
        spare: &mut Option<Box<Block>>,
    ) -> Result<Option<u64>, Stopped> {
        let grid = engine.grid;
        loop {
            if grid.is_stopped() {
                return Err(Stopped);
            }
            let mut block = match self.next_block(engine, spare)? {
                Ok(block) => block,
                Err(time) => return Ok(time),
            };
            match block.run(engine)? {
                Progress::Preempted => {
                    self.block = Some(block);
                    return Ok(Some(0));
                }
                Progress::Waiting => {
                    grid.park(block);
                    // What the block waits for may be a grid that has no core.
                    if pool::has_queued() && grid.next_block.load(Relaxed) >= grid.blocks {
                        return Ok(Some(0));
                    }
                }
                Progress::Finished => {
                    if block.clock > 0 {
                        grid.ends.fetch_max(block.clock, Relaxed);
                    }
                    if let (Some(seat), Some(place)) = (&grid.seat, block.place) {
                        seat.leave(place, block.clock, !grid.meter.is_empty());
                    }
                    *spare = Some(block);
                }
            }
        }
    }

    /// A block to run, or else the time from which there may be one.
    fn next_block(
        &mut self,
        engine: &mut Engine<'_>,
        spare: &mut Option<Box<Block>>,
    ) -> Result<Result<Box<Block>, Option<u64>>, Stopped> {
        let grid = engine.grid;
        if let Some(block) = self.block.take() {
            return Ok(Ok(block));
        }
        self.fresh_next = !self.fresh_next;
        if !self.fresh_next
            && grid.parked_count.load(Relaxed) > 0
            && let Ok(block) = grid.unpark()
        {
            return Ok(Ok(block));
        }
        // A place comes before a number, or later blocks could fill the device and wait for this one.
        self.calls = grid.calls();
        let admission = grid.admit();
        let room = admission.is_ok();
        if room && self.claimed.is_empty() {
            self.claimed = grid.claim();
        }
        if let Some(number) = room.then(|| self.claimed.next()).flatten() {
            if number == 0 {
                grid.clock.begin();
                grid.started.store(pool::now(), Relaxed);
            }
            let mut block = spare.take().unwrap_or_default();
            block.start(engine, number)?;
            block.place = admission.ok().flatten();
            block.clock = block.place.map(|it| it.from).filter(|&it| it > grid.ready).unwrap_or(0);
            return Ok(Ok(block));
        }
        Ok(grid.unpark().map_err(|time| time.or(admission.err().flatten())))
    }
}
