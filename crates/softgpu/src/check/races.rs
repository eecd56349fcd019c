//! Finds work in two streams that touched the same bytes with nothing to order it.
//!
//! Programs also order work through flags in memory, and through the host or another process that
//! watches such a flag. Wherever that may have happened it is assumed, so a race is never invented.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::footprint::{Footprint, Use};
use super::order::Stamp;

/// Past either of these, the oldest work is forgotten.
const MAX_DEEDS: usize = 4096;
const MAX_RANGES: usize = 1 << 22;
/// How many conflicts may await a verdict.
const MAX_CONFLICTS: usize = 1024;

/// The uses that need an order, either way round.
const CONFLICTS: [(Use, Use); 5] = [
    (Use::Write, Use::Read),
    (Use::Write, Use::Write),
    (Use::Reduce, Use::Read),
    (Use::Reduce, Use::Write),
    (Use::Signal, Use::Read),
];

/// What one operation did.
pub struct Deed {
    pub stamp: Arc<Stamp>,
    pub name: String,
    pub footprint: Footprint,
    /// The host may poll a flag by copying it.
    pub is_copy: bool,
    /// The host or another process can tell how far it has got.
    pub tells: bool,
    /// It may have waited for the host or another process.
    pub hears: bool,
    /// The latest serial number at its start, and at its end.
    serials: (u64, u64),
    /// The same, in a count of starts and ends.
    ticks: (u64, u64),
    delays_verdicts: bool,
    /// The work that may have waited for a flag of its.
    releases: Vec<Arc<Stamp>>,
}

pub struct Party {
    pub name: String,
    stamp: Arc<Stamp>,
    how: Use,
}

/// The parties are in the order of their submission.
pub struct Race {
    pub first: Party,
    pub second: Party,
    pub address: u64,
}

#[derive(Default)]
pub struct History {
    /// In the order of their ends.
    deeds: VecDeque<Deed>,
    ranges: usize,
    tick: u64,
    /// While work runs, it may yet turn out to have ordered a conflict.
    running: usize,
    conflicts: Vec<Race>,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.how {
            Use::Read | Use::Poll => "reads",
            Use::Write | Use::Signal => "writes",
            Use::Reduce => "updates",
        };
        write!(f, "{} in {} {verb}", self.name, self.stamp.lane.name)
    }
}

impl Deed {
    pub fn new(stamp: Arc<Stamp>, serial: u64) -> Self {
        Self {
            stamp,
            name: String::new(),
            footprint: Footprint::default(),
            is_copy: false,
            tells: false,
            hears: false,
            serials: (serial, serial),
            ticks: (0, 0),
            delays_verdicts: false,
            releases: Vec::new(),
        }
    }

    fn meets(&self, how: Use, other: &Self, theirs: Use) -> Option<u64> {
        self.footprint.of(how).meet(other.footprint.of(theirs))
    }

    fn may_release(&self, other: &Self) -> bool {
        let polled = |how| self.meets(how, other, Use::Poll).is_some();
        let copied = || other.is_copy && self.meets(Use::Signal, other, Use::Read).is_some();
        self.ticks.0 < other.ticks.1
            && ([Use::Signal, Use::Write, Use::Reduce].into_iter().any(polled) || copied())
    }

    fn conflict(&self, other: &Self) -> Option<Race> {
        let party =
            |deed: &Self, how| Party { name: deed.name.clone(), stamp: deed.stamp.clone(), how };
        let (first, second) =
            if self.stamp.serial < other.stamp.serial { (self, other) } else { (other, self) };
        let pairs = CONFLICTS.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
        // A copy of a flag is a way to poll it, even before it is set.
        let polls = |a, b, reader: &Self| (a, b) == (Use::Signal, Use::Read) && reader.is_copy;
        pairs.filter(|&(a, b)| !polls(a, b, second) && !polls(b, a, first)).find_map(|(a, b)| {
            let address = first.meets(a, second, b)?;
            Some(Race { first: party(first, a), second: party(second, b), address })
        })
    }
}

impl History {
    pub fn begin(&mut self, deed: &mut Deed, delays_verdicts: bool) {
        self.tick += 1;
        self.running += usize::from(delays_verdicts);
        (deed.ticks.0, deed.delays_verdicts) = (self.tick, delays_verdicts);
    }

    /// Gives the races that are now certain. `serial` is the latest, and no work that is still to
    /// end has one below `oldest`.
    pub fn end(&mut self, mut deed: Deed, serial: u64, oldest: u64) -> Vec<Race> {
        self.tick += 1;
        self.running -= usize::from(deed.delays_verdicts);
        (deed.ticks.1, deed.serials.1) = (self.tick, serial);
        if deed.footprint.len() > 0 || deed.tells || deed.hears {
            self.compare(&mut deed);
            self.ranges += deed.footprint.len();
            self.deeds.push_back(deed);
        }
        let mut races = Vec::new();
        if self.running == 0 {
            races = std::mem::take(&mut self.conflicts);
            races.retain(|Race { first, second, .. }| {
                !self.leads(&first.stamp, &second.stamp) && !self.leads(&second.stamp, &first.stamp)
            });
        }
        while let Some(first) = self.deeds.front() {
            if self.deeds.len() > MAX_DEEDS || self.ranges > MAX_RANGES {
                // It may be what orders them.
                self.conflicts.clear();
            } else if !self.conflicts.is_empty() || first.stamp.known_at() >= oldest {
                break;
            }
            self.ranges -= first.footprint.len();
            self.deeds.pop_front();
        }
        races
    }

    /// In each stream, only the latest work that conflicts or releases matters.
    fn compare(&mut self, deed: &mut Deed) {
        let (mut conflicting, mut releasing) = (FxHashSet::default(), FxHashSet::default());
        let stamp = deed.stamp.clone();
        for other in self.deeds.iter_mut().rev().filter(|other| !stamp.follows(&other.stamp)) {
            let lane = other.stamp.lane.id;
            if !releasing.contains(&lane) && other.may_release(deed) {
                releasing.insert(lane);
                if other.releases.iter().all(|earlier| !stamp.covers(earlier)) {
                    other.releases.push(stamp.clone());
                }
            }
            if deed.may_release(other) {
                deed.releases.retain(|later| !later.covers(&other.stamp));
                deed.releases.push(other.stamp.clone());
            }
            if !conflicting.contains(&lane)
                && self.conflicts.len() < MAX_CONFLICTS
                && let Some(conflict) = deed.conflict(other)
            {
                conflicting.insert(lane);
                self.conflicts.push(conflict);
            }
        }
    }

    /// Whether any chain of streams, events, flags and the host may lead from one to the other.
    fn leads(&self, from: &Stamp, to: &Stamp) -> bool {
        let mut wake = Wake { lanes: FxHashMap::default(), horizon: u64::MAX };
        wake.include(from);
        let links = self.deeds.iter().filter(|it| it.tells || it.hears || !it.releases.is_empty());
        let mut links = Vec::from_iter(links);
        while !wake.holds(to) {
            let before = links.len();
            links.retain(|deed| {
                let is_after =
                    wake.holds(&deed.stamp) || (deed.hears && deed.serials.1 >= wake.horizon);
                if is_after {
                    deed.releases.iter().chain([&deed.stamp]).for_each(|it| wake.include(it));
                    wake.horizon =
                        wake.horizon.min(if deed.tells { deed.serials.0 } else { u64::MAX });
                }
                !is_after
            });
            if links.len() == before {
                return false;
            }
        }
        true
    }
}

/// All that comes after some operation.
struct Wake {
    /// The first such operation of each lane.
    lanes: FxHashMap<usize, u64>,
    /// And all that was submitted after this serial number.
    horizon: u64,
}

impl Wake {
    fn include(&mut self, stamp: &Stamp) {
        let first = self.lanes.entry(stamp.lane.id).or_insert(u64::MAX);
        *first = stamp.count.min(*first);
        self.horizon = self.horizon.min(stamp.known_at());
    }

    fn holds(&self, stamp: &Stamp) -> bool {
        let reaches = |id, count| self.lanes.get(&id).is_some_and(|&first| count >= first);
        stamp.serial > self.horizon
            || stamp.clock.iter().any(|(lane, count)| reaches(lane.id, *count))
    }
}
