//! What the program has ordered, whatever order the work happens to run in: vector clocks.
//!
//! Work follows other work through streams and events, or because the host had seen the other end
//! when it was submitted. The program's threads count as one, since their own ordering is hidden.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

/// Work that the host saw end before a lane's latest sightings counts as having always been over.
const MAX_SIGHTINGS: usize = 1024;

/// A stream's part in the order. It outlives the stream.
pub struct Lane {
    pub id: usize,
    pub name: String,
    /// How many of its operations the host knows to be over.
    known: AtomicU64,
    /// Each rise of `known`, and the serial number at the time.
    sightings: Mutex<VecDeque<(u64, u64)>>,
}

/// One operation's place in the order.
pub struct Stamp {
    pub lane: Arc<Lane>,
    /// Its number in its stream, from 1.
    pub count: u64,
    /// Its number among all the process's submissions, from 1.
    pub serial: u64,
    /// How much of each lane it follows, itself included, less what the host already knew.
    pub clock: Vec<(Arc<Lane>, u64)>,
}

#[derive(Default)]
pub struct Order {
    state: Mutex<State>,
    streams: AtomicU64,
}

#[derive(Default)]
struct State {
    serial: u64,
    unfinished: BTreeSet<u64>,
}

impl Lane {
    pub fn new(id: usize, name: String) -> Arc<Self> {
        Arc::new(Self { id, name, known: 0.into(), sightings: Mutex::new([(0, 0)].into()) })
    }

    pub fn known(&self) -> u64 {
        self.known.load(Relaxed)
    }
}

impl Stamp {
    /// Whether streams and events alone put `other` before this.
    pub fn covers(&self, other: &Self) -> bool {
        self.clock.iter().any(|(lane, count)| lane.id == other.lane.id && *count >= other.count)
    }

    pub fn follows(&self, other: &Self) -> bool {
        self.covers(other) || other.known_at() < self.serial
    }

    /// The serial number when the host learnt that it was over, or else the largest.
    pub fn known_at(&self) -> u64 {
        if self.lane.known() < self.count {
            return u64::MAX;
        }
        let sightings = self.lane.sightings.lock();
        match sightings.partition_point(|&(known, _)| known < self.count) {
            0 => 0,
            at => sightings.get(at).map_or(0, |sighting| sighting.1),
        }
    }
}

impl Order {
    /// Counts the program's streams from 1, for messages.
    pub fn number_stream(&self) -> u64 {
        self.streams.fetch_add(1, Relaxed) + 1
    }

    /// That of the latest submission.
    pub fn serial(&self) -> u64 {
        self.state.lock().serial
    }

    pub fn submit<'a>(
        &self,
        lane: &Arc<Lane>,
        count: u64,
        after: impl Iterator<Item = &'a Arc<Stamp>>,
    ) -> Arc<Stamp> {
        let mut state = self.state.lock();
        let earlier = after.flat_map(|stamp| &stamp.clock).filter(|it| it.1 > it.0.known());
        let mut clock = Vec::from_iter(earlier.cloned().chain([(lane.clone(), count)]));
        clock.sort_by_key(|(lane, count)| (lane.id, std::cmp::Reverse(*count)));
        clock.dedup_by_key(|(lane, _)| lane.id);
        state.serial += 1;
        let serial = state.serial;
        state.unfinished.insert(serial);
        Arc::new(Stamp { lane: lane.clone(), count, serial, clock })
    }

    /// Gives the latest serial number, and the least that work still to end can have.
    pub fn finish(&self, stamp: &Stamp) -> (u64, u64) {
        let mut state = self.state.lock();
        state.unfinished.remove(&stamp.serial);
        (state.serial, state.unfinished.first().copied().unwrap_or(state.serial + 1))
    }

    /// Notes that the host has seen an operation end.
    pub fn learn(&self, stamp: &Stamp) {
        let state = self.state.lock();
        for (lane, count) in stamp.clock.iter().filter(|it| it.1 > it.0.known()) {
            let mut sightings = lane.sightings.lock();
            if sightings.len() == MAX_SIGHTINGS {
                sightings.pop_front();
            }
            sightings.push_back((*count, state.serial));
            lane.known.store(*count, Relaxed);
        }
    }
}
