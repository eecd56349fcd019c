//! Holds work back until the program waits, and then runs it one piece at a time, in an unkind order.
//!
//! Each choice is made when nothing is moving, so it depends only on the seed and the program's calls.
//! Two timers keep a program that spins from hanging. Only they bring time into the order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupool_api::export::say_once;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::order::{Order, Stamp};
use crate::stream::Point;

/// How long work is held with no wait for it. The host may be spinning on its result.
const FIRST_HOLD: Duration = Duration::from_secs(3);
/// How long work that polls runs alone. It may be spinning on another stream's result.
const FIRST_TURN: Duration = Duration::from_secs(1);
/// Each of those two is halved whenever it runs out, down to this.
const SHORTEST: Duration = Duration::from_millis(1);
/// How long other work runs alone, and how long an exit waits for work.
const LONG_TURN: Duration = Duration::from_secs(10);
/// One choice in so many is among all the work that is ready, so that a seed can give any order.
const WILD: u32 = 16;

#[derive(Clone, Copy)]
pub struct Habits {
    /// It touches memory that the host can touch too, so it runs as late as it can.
    pub is_seen: bool,
    /// It may wait for something that the driver cannot see.
    pub polls: bool,
}

pub struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// The first operation of each stream that is ready, by its serial number.
    held: BTreeMap<u64, Held>,
    /// What threads wait for.
    awaited: Vec<Point>,
    /// What a query has found unfinished. It is good for one operation.
    queried: Vec<Point>,
    /// All work up to this serial number is wanted.
    flushed: u64,
    /// The work that runs alone, and when it started.
    turn: Option<(Held, Instant)>,
    /// How many threads are moving streams on from the end of some work.
    moving: usize,
    last_lane: usize,
    hold_limit: Duration,
    turn_limit: Duration,
    random: fastrand::Rng,
}

struct Held {
    point: Point,
    stamp: Arc<Stamp>,
    habits: Habits,
    /// Moved on by the length of each turn, so that only idle time counts.
    since: Instant,
}

impl Gate {
    pub fn new(seed: u64) -> Self {
        let state = State {
            held: BTreeMap::new(),
            awaited: Vec::new(),
            queried: Vec::new(),
            flushed: 0,
            turn: None,
            moving: 0,
            last_lane: 0,
            hold_limit: FIRST_HOLD,
            turn_limit: FIRST_TURN,
            random: fastrand::Rng::with_seed(seed),
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn change(&self, change: impl FnOnce(&mut State)) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        change(&mut state);
        self.changed.notify_all();
        state
    }

    /// Takes the operation that ends at `point`, whose stream is parked.
    pub fn hold(&self, point: Point, stamp: Arc<Stamp>, habits: Habits) {
        let held = Held { point, stamp, habits, since: Instant::now() };
        drop(self.change(|state| _ = state.held.insert(held.stamp.serial, held)));
    }

    /// Runs work until these points are reached, and does not wait.
    pub fn demand(&self, points: &[Point]) {
        drop(self.change(|state| state.awaited.extend_from_slice(points)));
    }

    /// Runs all work up to a serial number, and does not wait.
    pub fn flush(&self, serial: u64) {
        drop(self.change(|state| state.flushed = state.flushed.max(serial)));
    }

    /// Runs one operation for a query that failed, and waits for it unless it polls.
    pub fn step(&self, points: &[Point]) {
        let mut state = self.change(|state| state.queried = points.to_vec());
        self.changed.wait_while(&mut state, |state| match &state.turn {
            Some((held, _)) => !held.habits.polls,
            None => !state.queried.is_empty(),
        });
    }

    /// Runs work that is about to be dropped, for a limited time.
    pub fn settle(&self, points: &[Point]) {
        let mut state = self.change(|state| state.awaited.extend_from_slice(points));
        let is_busy = |_: &mut State| !points.iter().all(Point::reached);
        if self.changed.wait_while_for(&mut state, is_busy, LONG_TURN).timed_out() {
            say_once(
                "check: work that the program never waited for did not end, and is not checked",
            );
        }
    }

    /// Makes no choice while `movement` completes work and moves streams on.
    pub fn during(&self, movement: impl FnOnce()) {
        self.state.lock().moving += 1;
        movement();
        drop(self.change(|state| state.moving -= 1));
    }

    pub fn run(&self, order: &Order) {
        let mut state = self.state.lock();
        loop {
            if let Some(deadline) = state.end_turn() {
                self.changed.wait_until(&mut state, deadline);
                continue;
            }
            let deadline = state.flush_overdue(order);
            let chosen = state.choose();
            state.queried.clear();
            let Some(held) = chosen else {
                self.changed.notify_all();
                match deadline {
                    Some(deadline) => _ = self.changed.wait_until(&mut state, deadline),
                    None => self.changed.wait(&mut state),
                }
                continue;
            };
            let point = held.point.clone();
            state.turn = Some((held, Instant::now()));
            self.changed.notify_all();
            MutexGuard::unlocked(&mut state, || point.admit());
        }
    }
}

fn own_up() {
    say_once(
        "check: the program or a kernel went a long time without a wait, so other work was started; \
         the order now depends on timing as well as the seed",
    );
}

impl State {
    /// Ends the turn if it is over, or else says when it will be.
    fn end_turn(&mut self) -> Option<Instant> {
        let (Held { point, habits, .. }, started) = self.turn.as_ref()?;
        let (now, started) = (Instant::now(), *started);
        if !point.reached() || self.moving > 0 {
            let deadline = started + if habits.polls { self.turn_limit } else { LONG_TURN };
            if now < deadline {
                return Some(deadline);
            }
            own_up();
            if habits.polls {
                self.turn_limit = SHORTEST.max(self.turn_limit / 2);
            }
        }
        self.held.values_mut().for_each(|held| held.since += now - started.max(held.since));
        self.turn = None;
        None
    }

    /// Lets all work go if some has been held too long, or else says when that will be.
    fn flush_overdue(&mut self, order: &Order) -> Option<Instant> {
        // A fault drops work without asking.
        self.held.retain(|_, held| !held.point.reached());
        let since = self.held.range(self.flushed + 1..).map(|(_, held)| held.since).min();
        let deadline = since? + self.hold_limit;
        if Instant::now() < deadline {
            return Some(deadline);
        }
        self.flushed = order.serial();
        self.hold_limit = SHORTEST.max(self.hold_limit / 2);
        own_up();
        None
    }

    /// A missing wait lets later work overtake earlier work, so the oldest is kept for last.
    fn choose(&mut self) -> Option<Held> {
        self.awaited.retain(|point| !point.reached());
        self.queried.retain(|point| !point.reached());
        let goals = || self.awaited.iter().chain(&self.queried);
        let is_waiting = goals().next().is_some();
        let may_run = |held: &&Held| {
            held.stamp.serial <= self.flushed
                || (is_waiting && !held.habits.is_seen)
                || goals().filter_map(Point::stamp).any(|goal| goal.covers(&held.stamp))
        };
        let mut ready = Vec::from_iter(self.held.values().filter(may_run));
        if ready.is_empty() && is_waiting {
            // What is awaited depends on a flag, which any work may set.
            ready.extend(self.held.values());
        }
        let chosen = match ready[..] {
            [] => return None,
            [only] => only,
            _ if self.random.u32(..WILD) == 0 => ready[self.random.usize(..ready.len())],
            [_, ref later @ ..] => {
                let same = later.iter().find(|held| held.stamp.lane.id == self.last_lane);
                same.unwrap_or_else(|| &later[self.random.usize(..later.len())])
            }
        };
        let serial = chosen.stamp.serial;
        self.last_lane = chosen.stamp.lane.id;
        self.held.remove(&serial)
    }
}
