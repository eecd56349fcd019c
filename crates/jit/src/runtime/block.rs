//! One resident block: its memory, and which of its threads can run.
//!
//! The group that is deepest in calls and earliest in the code runs first, so threads that have
//! parted meet again where their paths do. Barriers are settled when no group can run,
//! and threads that poll or sleep are woken only when that frees nobody.

use std::ops::Range;
use std::sync::Arc;

use super::barrier::{BARRIERS, Barrier};
use super::context::address_of_mut;
use super::engine::{Engine, Stopped};
use super::floor::Place;
use super::group::{Call, Group, Position, Threads, WARP};
use super::memory::Pages;
use super::warp::{self, Words};
use super::{MAX_CARRIED, MAX_SLOTS, SLOT_THREADS};
use crate::FaultKind;
use crate::artifact::{Collective, Exit, Frame, Wait};

/// The deepest that calls may nest.
const MAX_DEPTH: usize = 1024;
/// How often a block whose threads all poll tries again before it lets another block run.
const POLL_ROUNDS: u32 = 4;

pub enum Progress {
    Finished,
    /// It could go on, but its turn is over.
    Preempted,
    /// It waits for something outside it, and need not run before its clock says.
    Waiting,
}

#[derive(Default)]
pub struct Block {
    index: [u32; 3],
    multiprocessor: u32,
    /// The least that `%globaltimer` may read. Sleep moves it ahead of real time.
    pub clock: u64,
    /// Where it is resident, if its grid is timed.
    pub place: Option<Place>,
    shared: Pages,
    local: Pages,
    slots: [Pages; 2],
    words: Vec<Words>,
    live: Threads,
    ready: Vec<Group>,
    waiting: Vec<(Wait, Group)>,
    /// Groups that poll or sleep, each with the time at which it may go on.
    resting: Vec<(u64, Group)>,
    /// Empty until a barrier needs counting.
    barriers: Vec<Barrier>,
    runs: Vec<Range<u32>>,
    departures: Vec<(u32, Range<u32>)>,
}

impl Block {
    /// The address space that it holds on to.
    pub fn footprint(&self) -> usize {
        [&self.shared, &self.local, &self.slots[0], &self.slots[1]].iter().map(|p| p.size()).sum()
    }

    /// Becomes the grid's block with this number.
    pub fn start(&mut self, engine: &mut Engine<'_>, number: u64) -> Result<(), Stopped> {
        let grid = engine.grid;
        (self.index, self.multiprocessor) = grid.locate(number);
        engine.context.block_index = self.index;
        self.clock = 0;
        self.live = grid.all_threads;
        self.ready.clear();
        self.waiting.clear();
        self.resting.clear();
        self.barriers.clear();
        self.words.resize(grid.threads as usize, Words::default());
        self.ready.push(Group { threads: self.live, position: Position::default() });
        let artifact = &grid.code.artifact;
        let bytes = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        (self.shared.reserve(bytes(grid.shared_bytes)))
            .and_then(|()| {
                self.local.reserve(bytes(artifact.stack_bytes * u64::from(grid.threads)))
            })
            .and_then(|()| self.reserve_slots(artifact.functions[0].slots))
            .map_err(|_| engine.fault(FaultKind::OutOfMemory, 0, 0, 0))?;
        if grid.witness.is_some() {
            self.shared.poison(bytes(grid.shared_bytes));
        }
        Ok(())
    }

    fn reserve_slots(&mut self, counts: [usize; 2]) -> std::io::Result<()> {
        (0..2).try_for_each(|class| self.slots[class].reserve(slot_bytes(class, counts[class])))
    }

    pub fn run(&mut self, engine: &mut Engine<'_>) -> Result<Progress, Stopped> {
        engine.enter_block(self.shared.address(), self.local.address(), self.clock);
        (engine.context.block_index, engine.context.multiprocessor) =
            (self.index, self.multiprocessor);
        let progress = self.schedule(engine);
        self.clock = engine.clock;
        progress
    }

    fn schedule(&mut self, engine: &mut Engine<'_>) -> Result<Progress, Stopped> {
        let mut rounds = 0;
        loop {
            while !self.ready.is_empty() {
                if engine.turn_is_over()? {
                    return Ok(Progress::Preempted);
                }
                let order = |(_, group): &(usize, &Group)| {
                    (MAX_DEPTH - group.position.depth(), group.position.segment)
                };
                let next = self.ready.iter().enumerate().min_by_key(order).map_or(0, |(at, _)| at);
                let group = self.ready.swap_remove(next);
                self.advance(engine, group)?;
            }
            if self.live.is_empty() {
                return Ok(Progress::Finished);
            }
            self.settle();
            if !self.ready.is_empty() {
                continue;
            }
            let Some(earliest) = self.resting.iter().map(|(time, _)| *time).min() else {
                return Err(engine.fault(FaultKind::Deadlock, self.live.first(), 0, 0));
            };
            engine.clock = engine.clock.max(earliest);
            let sleepers = self.resting.iter().any(|(time, _)| *time > earliest);
            let now = if sleepers { engine.now() } else { earliest };
            for (_, group) in self.resting.extract_if(.., |(time, _)| *time <= now) {
                make_ready(&mut self.ready, group);
            }
            rounds += 1;
            if rounds == POLL_ROUNDS || earliest > 0 {
                return Ok(Progress::Waiting);
            }
        }
    }

    /// Runs a group until its threads part or have to wait for others.
    fn advance(&mut self, engine: &mut Engine<'_>, mut group: Group) -> Result<(), Stopped> {
        let grid = engine.grid;
        let (frame, slots) = group.position.bases();
        let context = &mut engine.context;
        context.frame = frame;
        context.slots = [0, 1].map(|c| self.slots[c].address() + slot_bytes(c, slots[c]) as u64);
        context.exchange = address_of_mut(&mut self.words);
        context.carried = group.position.carried;
        if group.threads == grid.all_threads {
            self.runs.clear();
            self.runs.push(0..grid.threads);
        } else {
            group.threads.runs(grid.threads, &mut self.runs);
        }
        let alone = group.threads == self.live && self.barriers.is_empty();
        let exits = loop {
            let segment = group.position.segment;
            let exits = &grid.code.artifact.segments[segment].exits;
            self.departures.clear();
            for run in &self.runs {
                // SAFETY: `start` and `call` reserved this block's memory for every frame that its
                // threads are in, and `run` and the lines above pointed the context at it.
                let records = unsafe { engine.run(segment, run.clone()) }?;
                let mut end = run.end;
                for record in records.iter().rev() {
                    self.departures.push((record.exit, record.thread..end));
                    end = record.thread;
                }
            }
            // A whole block that moves as one has nobody to wait for.
            let number = self.departures[0].0;
            let exit = &exits[number as usize];
            let together = alone && self.departures[1..].iter().all(|(other, _)| *other == number);
            match exit.wait {
                Wait::Exit if together => {
                    self.live = Threads::default();
                    return Ok(());
                }
                Wait::Join | Wait::BarrierAll(_) if together && !engine.turn_is_over()? => {}
                Wait::Warp(collective)
                    if together
                        && !engine.turn_is_over()?
                        && warp::complete_all(collective, &self.live, &mut self.words) => {}
                _ => break exits,
            }
            group.position.segment = exit.resume;
            if exit.carried > 0 {
                engine.context.carried = *engine.carried_out(number);
            }
        };
        while let Some(&(number, _)) = self.departures.last() {
            let mut threads = Threads::default();
            let same = self.departures.extract_if(.., |(other, _)| *other == number);
            same.for_each(|(_, run)| threads.insert(run));
            let Exit { wait, resume, carried: count } = exits[number as usize];
            let mut carried = [0; MAX_CARRIED];
            carried[..count].copy_from_slice(&engine.carried_out(number)[..count]);
            let position = Position { segment: resume, carried, call: group.position.call.clone() };
            self.depart(engine, wait, Group { threads, position })?;
        }
        Ok(())
    }

    fn depart(
        &mut self,
        engine: &mut Engine<'_>,
        wait: Wait,
        mut group: Group,
    ) -> Result<(), Stopped> {
        match (wait, &group.position.call) {
            (Wait::Exit, _) | (Wait::Return, None) => self.live.remove(&group.threads),
            (Wait::Return, Some(call)) => {
                group.position = call.caller.clone();
                make_ready(&mut self.ready, group);
            }
            (Wait::Join, _) => make_ready(&mut self.ready, group),
            (Wait::Call(callee), _) => return self.call(engine, callee, group),
            (Wait::Yield, _) => self.resting.push((0, group)),
            (Wait::Sleep, _) => self.sleep(engine.now(), group),
            (Wait::Barrier { arrive_only }, _) => {
                self.barriers.resize_with(BARRIERS, Barrier::default);
                for thread in group.threads.iter() {
                    let [number, count, ..] = self.words[thread];
                    let barrier =
                        usize::try_from(number).ok().and_then(|n| self.barriers.get_mut(n));
                    match barrier.filter(|_| count % WARP as u64 == 0) {
                        Some(barrier) => barrier.join(thread, count, arrive_only),
                        None => {
                            return Err(engine.fault(FaultKind::IllegalInstruction, thread, 0, 0));
                        }
                    }
                }
                self.waiting.push((wait, group));
            }
            (Wait::BarrierAll(_), _) => self.waiting.push((wait, group)),
            (Wait::Warp(Collective::ActiveMask), _) => {
                let threads = &group.threads;
                threads.iter().for_each(|t| self.words[t][0] = threads.0[t / WARP].into());
                make_ready(&mut self.ready, group);
            }
            // Settled at once, so that threads which took another path do not run on ahead.
            (Wait::Warp(_), _) => {
                self.waiting.push((wait, group));
                self.settle();
            }
        }
        Ok(())
    }

    fn sleep(&mut self, now: u64, Group { threads: mut left, position }: Group) {
        while !left.is_empty() {
            let length = self.words[left.first()][0];
            let mut threads = Threads::default();
            for thread in left.iter().filter(|&thread| self.words[thread][0] == length) {
                threads.0[thread / WARP] |= 1 << (thread % WARP);
            }
            left.remove(&threads);
            self.resting.push((now + length, Group { threads, position: position.clone() }));
        }
    }

    fn call(
        &mut self,
        engine: &mut Engine<'_>,
        callee: usize,
        group: Group,
    ) -> Result<(), Stopped> {
        let artifact = &engine.grid.code.artifact;
        let Group { threads, position: caller } = group;
        let own = &artifact.functions[artifact.segments[caller.segment].function];
        let Frame { entry, extent, slots: needed, .. } = artifact.functions[callee];
        let (frame, slots) = caller.bases();
        let (frame, slots) = (frame + own.local_bytes, [0, 1].map(|c| slots[c] + own.slots[c]));
        let (depth, slots_end) = (caller.depth() + 1, [0, 1].map(|c| slots[c] + needed[c]));
        if depth > MAX_DEPTH
            || frame + extent > artifact.stack_bytes
            || slots_end.iter().any(|&end| end > MAX_SLOTS)
        {
            return Err(engine.fault(FaultKind::StackOverflow, threads.first(), 0, 0));
        }
        let reserved = self.reserve_slots(slots_end);
        reserved.map_err(|_| engine.fault(FaultKind::OutOfMemory, threads.first(), 0, 0))?;
        let call = Some(Arc::new(Call { caller, depth, frame, slots }));
        let position = Position { segment: entry, carried: [0; MAX_CARRIED], call };
        self.ready.push(Group { threads, position });
        Ok(())
    }

    fn waiting_for(&self, wait: Wait) -> Threads {
        let mut threads = Threads::default();
        let groups = self.waiting.iter().filter(|(other, _)| *other == wait);
        groups.for_each(|(_, group)| threads.add(&group.threads));
        threads
    }

    /// Frees the threads whose warp operations and barriers are complete.
    fn settle(&mut self) {
        let mut released = Threads::default();
        let mut seen = Threads::default();
        for index in 0..self.waiting.len() {
            let (wait, group) = &self.waiting[index];
            let (wait, threads) = (*wait, group.threads);
            if !seen.clone().split_off(&threads).is_empty() {
                continue;
            }
            let peers = self.waiting_for(wait);
            match wait {
                Wait::Warp(collective) => {
                    released.add(&warp::complete(collective, &peers, &self.live, &mut self.words));
                }
                Wait::BarrierAll(_) if self.barriers.is_empty() && peers == self.live => {
                    released.add(&peers);
                }
                // Other threads may reach the same barrier by an instruction that has operands.
                Wait::BarrierAll(number) if !self.barriers.is_empty() => {
                    for thread in peers.iter() {
                        self.words[thread][2] = 0;
                        self.barriers[usize::from(number)].join(thread, 0, false);
                    }
                    let joined = self.waiting.iter_mut().filter(|(other, _)| *other == wait);
                    joined.for_each(|(wait, _)| *wait = Wait::Barrier { arrive_only: false });
                }
                _ => {}
            }
            seen.add(&peers);
        }
        for barrier in &mut self.barriers {
            released.add(&barrier.release(&self.live, &mut self.words));
        }
        self.waiting.retain_mut(|(_, group)| {
            let threads = group.threads.split_off(&released);
            if !threads.is_empty() {
                make_ready(&mut self.ready, Group { threads, position: group.position.clone() });
            }
            !group.threads.is_empty()
        });
    }
}

fn slot_bytes(class: usize, count: usize) -> usize {
    count * SLOT_THREADS * (4 << class)
}

fn make_ready(ready: &mut Vec<Group>, group: Group) {
    match ready.iter_mut().find(|other| other.position.is(&group.position)) {
        Some(other) => other.threads.add(&group.threads),
        None => ready.push(group),
    }
}
