//! The pool as a state machine: requests, heartbeats and the time go in; changes to save and news come out.
//!
//! It has no clock, socket, disk or randomness of its own, so that a simulation runs all of it. Three
//! rules keep a device from two leases, whatever is lost or crashes:
//!
//! 1. A node is given an order only once the lease is saved.
//! 2. A device is free only when its node has acted on orders without the lease, and no longer lists it.
//! 3. After any restart or silence, nothing is placed on a node until it has acted on new orders.

mod accounts;
mod checks;
mod heartbeat;
mod leases;
mod nodes;
mod queue;
mod records;
mod reserved;
#[cfg(test)]
pub mod rig;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod upkeep;
mod view;
mod words;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem;
use std::sync::Arc;

use gpupool_placement::Mix;
use gpupool_pool::{Cause, Code, Id, LeaseState, Problem, Settings, Uuid};
use gpupool_wire::Secret;

use leases::Lease;
use nodes::Node;
use records::Place;
pub use records::{Change, LeaseRecord, NodeRecord, Records, TokenRecord};

/// A time since 1970, or a span of it.
pub type Millis = u64;

/// Thousandths of a GPU.
pub type Weight = u32;

/// How many changes there have been. Once that many are saved, so is all that was done before.
pub type Mark = u64;

/// How often [`Pool::tick`] should be called.
pub const TICK: Millis = 100;

/// Something that a request may be waiting to hear of.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Lease(Id),
    Node(Arc<str>),
    Disk,
}

pub struct Start {
    pub now: Millis,
    /// How long a node may be silent, and by default a holder.
    pub timeout: Millis,
    pub seed: u64,
    /// The keys of leases are derived from it.
    pub secret: Secret,
}

pub struct Pool {
    now: Millis,
    last_tick: Millis,
    timeout: Millis,
    random: fastrand::Rng,
    secret: Secret,
    /// It tells this process's orders from those of an earlier one.
    id: Id,
    revision: u64,

    settings: Settings,
    /// By hash.
    tokens: HashMap<String, TokenRecord>,
    quotas: BTreeMap<String, Weight>,
    in_use: HashMap<String, Weight>,

    nodes: BTreeMap<Arc<str>, Node>,
    owners: HashMap<Uuid, Arc<str>>,
    mix: Mix,

    leases: BTreeMap<Id, Lease>,
    /// They are kept a while, so that a holder learns why.
    ended: HashMap<Id, LeaseRecord>,
    ended_in_order: VecDeque<Id>,
    /// By user and holder, and by user and name.
    by_holder: HashMap<(String, String), Id>,
    by_name: HashMap<(String, String), Id>,
    queue: BTreeMap<Place, Id>,
    /// The latest round that has been served, and the latest arrival.
    clock: Place,
    schedule_due: bool,
    spares_due: bool,

    journal: Journal,
    news: Vec<Topic>,
    pub counts: Counts,
}

#[derive(Default)]
struct Journal {
    changes: Vec<Change>,
    mark: Mark,
    saved: Mark,
    /// Whether something waits for `changes`.
    urgent: bool,
    error: Option<String>,
    /// Leases that were placed and are not yet saved.
    placed: VecDeque<Id>,
}

/// Totals since the process started.
#[derive(Clone, Default)]
pub struct Counts {
    pub granted: u64,
    pub ended: HashMap<Cause, u64>,
}

impl Pool {
    /// Every node and holder gets a whole timeout from now in which to come back.
    pub fn restore(start: Start, records: Records) -> Self {
        let mut random = fastrand::Rng::with_seed(start.seed);
        let mut pool = Self {
            now: start.now,
            last_tick: start.now,
            timeout: start.timeout,
            id: Id::from_bits(random.u64(..)),
            random,
            secret: start.secret,
            revision: 0,
            settings: records.settings,
            tokens: records.tokens.into_iter().map(|token| (token.hash.clone(), token)).collect(),
            quotas: records.quotas.into_iter().collect(),
            in_use: HashMap::new(),
            nodes: BTreeMap::new(),
            owners: HashMap::new(),
            mix: Mix::default(),
            leases: BTreeMap::new(),
            ended: HashMap::new(),
            ended_in_order: VecDeque::new(),
            by_holder: HashMap::new(),
            by_name: HashMap::new(),
            queue: BTreeMap::new(),
            clock: Place::default(),
            schedule_due: true,
            spares_due: true,
            journal: Journal::default(),
            news: Vec::new(),
            counts: Counts::default(),
        };
        for record in records.nodes {
            pool.add_node(record);
        }
        pool.restore_leases(records.leases);
        pool.settle();
        pool
    }

    pub fn set_time(&mut self, now: Millis) {
        self.now = self.now.max(now);
    }

    pub fn now(&self) -> Millis {
        self.now
    }

    pub fn timeout(&self) -> Millis {
        self.timeout
    }

    /// Acts on the passing of time.
    pub fn tick(&mut self) {
        // While the manager itself stood still, it could hear nobody.
        let gap = self.now - mem::replace(&mut self.last_tick, self.now);
        if gap > (self.timeout / 4).max(2 * TICK) {
            let now = self.now;
            let nodes = self.nodes.values_mut().filter(|node| !node.lost);
            let holders = self.leases.values_mut().flat_map(|lease| lease.heard.values_mut());
            for heard in nodes.map(|node| &mut node.heard).chain(holders) {
                *heard = now.min(*heard + gap);
            }
        }
        self.lose_silent_nodes();
        self.expire_leases();
        self.forget_ended_leases();
        self.settle();
    }

    /// Draws the consequences of what has changed.
    fn settle(&mut self) {
        if mem::take(&mut self.spares_due) {
            self.hold_back_spares();
        }
        if mem::take(&mut self.schedule_due) {
            self.schedule();
        }
    }

    pub fn take_news(&mut self) -> Vec<Topic> {
        mem::take(&mut self.news)
    }

    /// Queues a change that nothing waits for.
    pub fn note(&mut self, change: Change) {
        self.journal.changes.push(change);
        self.journal.mark += 1;
    }

    fn save(&mut self, change: Change) -> Mark {
        self.note(change);
        self.journal.urgent = true;
        self.journal.mark
    }

    pub fn mark(&self) -> Mark {
        self.journal.mark
    }

    pub fn has_urgent_changes(&self) -> bool {
        self.journal.urgent
    }

    /// The caller must save them all in order, trying again until it can, and then call [`Self::saved`].
    pub fn take_changes(&mut self) -> (Vec<Change>, Mark) {
        self.journal.urgent = false;
        (mem::take(&mut self.journal.changes), self.journal.mark)
    }

    pub fn saved(&mut self, mark: Mark) {
        self.journal.saved = mark;
        if self.journal.error.take().is_some() {
            tracing::info!("the manager can write to its disk again");
            self.schedule_due = true;
        }
        for id in mem::take(&mut self.journal.placed) {
            match self.leases.get(&id) {
                Some(lease) if lease.placed_mark > mark => self.journal.placed.push_back(id),
                Some(_) => self.send_orders(id),
                None => {}
            }
        }
        self.news.push(Topic::Disk);
        self.settle();
    }

    /// Nothing new is granted until a save succeeds. Leases that run go on, and may end.
    pub fn saving_failed(&mut self, why: &str) {
        if self.journal.error.replace(why.to_owned()).is_none() {
            tracing::error!(error = why, "cannot write to the disk, so no new leases are granted");
        }
        let saved = self.journal.saved;
        let unsaved = self.leases.iter().filter(|(_, lease)| lease.asked_mark > saved);
        for id in Vec::from_iter(unsaved.map(|(id, _)| *id)) {
            self.end(id, Cause::Storage, storage_problem(why).message);
        }
        for id in mem::take(&mut self.journal.placed) {
            if self.leases.get(&id).is_some_and(|it| it.record.state() == LeaseState::Starting) {
                self.requeue(id);
            }
        }
        self.news.push(Topic::Disk);
        self.schedule_due = true;
        self.settle();
    }

    /// `None` while it is not yet known.
    pub fn is_saved(&self, mark: Mark) -> Option<Result<(), Problem>> {
        if self.journal.saved >= mark {
            return Some(Ok(()));
        }
        self.can_save().err().map(Err)
    }

    fn can_save(&self) -> Result<(), Problem> {
        self.journal.error.as_deref().map_or(Ok(()), |why| Err(storage_problem(why)))
    }

    pub fn storage_error(&self) -> Option<&str> {
        self.journal.error.as_deref()
    }

    fn new_id(&mut self) -> Id {
        Id::from_bits(self.random.u64(..))
    }
}

fn storage_problem(why: &str) -> Problem {
    Code::Storage.because(format!(
        "the manager cannot write to its disk ({why}); it goes on by itself once it can"
    ))
}

fn gpus(weight: Weight) -> f64 {
    f64::from(weight) / 1000.0
}
