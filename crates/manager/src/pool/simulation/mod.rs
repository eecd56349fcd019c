//! The real pool among nodes and users that crash, over a network that loses, delays and repeats.
//!
//! A run follows from its seed alone. `GPUPOOL_SIMULATION_SEEDS` says how many to make.

mod scheduler;
mod trouble;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use gpupool_pool::{
    Cause, Code, Demand, DeviceState, Heartbeat, Holder, HoldingState, Id, Lease, LeaseRequest,
    LeaseState, Orders, Problem, SettingsChange, StatusQuery,
};

use super::heartbeat::Beat;
use super::rig::{self, GIB, Machine, caller, share, slice, whole};
use super::{Change, Mark, Millis, Pool, Records, TICK};

const USERS: [&str; 3] = ["ada", "bob", "eve"];
const GPUS: [usize; 3] = [2, 2, 1];
const STORM: Millis = 240_000;
const CALM: Millis = 60_000;
/// How long a node or a user waits for an answer before it asks again.
const PATIENCE: Millis = 4000;

/// The process of a node, and the heartbeat that it awaits an answer to.
type Call = (u64, u64);

#[derive(Clone)]
enum Message {
    Heartbeat(usize, Box<Heartbeat>),
    Orders(usize, Call, Result<Orders, Problem>),
    Ask(usize),
    Hold(usize, Id),
    Leave(usize, Id),
    Answer(usize, Result<Lease, Problem>),
}

struct Host {
    machine: Machine,
    asks_again: Millis,
    down_until: Millis,
    cut_off_until: Millis,
    owes_inventory: bool,
    expiries: BTreeMap<Id, Millis>,
}

struct Job {
    user: &'static str,
    request: LeaseRequest,
    lease: Option<Id>,
    /// The orders' keys, once it has been told them.
    keys: Option<String>,
    asks_again: Millis,
    /// When it exits, or is killed.
    ends: Millis,
}

/// A manager's process: all that a crash loses.
struct Process {
    pool: Pool,
    unsaved: Vec<Change>,
    commit: Option<(Millis, Mark)>,
    polls: Vec<(usize, Call, Beat, Millis)>,
    asks: Vec<(usize, Id, Mark)>,
}

struct World {
    random: fastrand::Rng,
    now: Millis,
    stormy: bool,
    manager: Option<Process>,
    down_until: Millis,
    full_until: Millis,
    records: Records,
    hosts: Vec<Host>,
    jobs: Vec<Job>,
    network: Vec<(Millis, Message)>,
    /// The leases that some user was told of, and that the manager has not ended.
    promised: BTreeSet<Id>,
    /// Every order that has been placed.
    placed: BTreeSet<Id>,
    seen: BTreeMap<String, u32>,
}

impl World {
    fn new(seed: u64) -> Self {
        let host = |(index, gpus): (usize, &usize)| Host {
            machine: Machine::new(&format!("node{index}"), *gpus),
            asks_again: 0,
            down_until: 0,
            cut_off_until: 0,
            owes_inventory: true,
            expiries: BTreeMap::new(),
        };
        let quotas = vec![("eve".into(), 2000), (scheduler::USER.into(), 4000)];
        Self {
            random: fastrand::Rng::with_seed(seed),
            now: 0,
            stormy: true,
            manager: None,
            down_until: 0,
            full_until: 0,
            records: Records { quotas, ..Records::default() },
            hosts: GPUS.iter().enumerate().map(host).collect(),
            jobs: Vec::new(),
            network: Vec::new(),
            promised: BTreeSet::new(),
            placed: BTreeSet::new(),
            seen: BTreeMap::new(),
        }
    }

    /// True about once in `time`, while the storm lasts.
    fn every(&mut self, time: Millis) -> bool {
        self.stormy && self.random.u64(..time) < TICK
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.stormy && self.random.u32(..100) < percent
    }

    fn count(&mut self, what: impl ToString) {
        *self.seen.entry(what.to_string()).or_default() += 1;
    }

    fn send(&mut self, message: Message) {
        for _ in 0..u32::from(!self.chance(3)) + u32::from(self.chance(10)) {
            let delay = if self.chance(10) { self.random.u64(..8000) } else { 0 };
            self.network.push((self.now + delay, message.clone()));
        }
    }

    fn step(&mut self) {
        self.now += TICK;
        self.make_trouble();
        self.run_manager();
        (0..self.hosts.len()).for_each(|index| self.run_host(index));
        self.run_scheduler();
        self.run_jobs();
        let (mut due, later): (Vec<_>, _) =
            mem::take(&mut self.network).into_iter().partition(|(at, _)| *at <= self.now);
        self.network = later;
        self.random.shuffle(&mut due);
        due.into_iter().for_each(|(_, message)| self.deliver(message));
        if let Some(Process { pool, .. }) = &mut self.manager {
            pool.take_news();
            self.promised.retain(|id| {
                assert!(pool.record(*id).is_some(), "lease {id} was acknowledged and is lost");
                pool.leases.contains_key(id)
            });
            assert!(pool.used_by("eve") <= 2000, "a quota is exceeded");
        }
        self.assert_each_device_has_one_giver();
    }

    fn run_manager(&mut self) {
        if self.manager.is_none() && self.now >= self.down_until {
            let pool = rig::start(self.now, self.random.u64(..), &self.records);
            let (unsaved, polls, asks) = Default::default();
            self.manager = Some(Process { pool, unsaved, commit: None, polls, asks });
        }
        let Some(mut process) = self.manager.take() else { return };
        let Process { pool, unsaved, commit, polls, asks } = &mut process;
        pool.set_time(self.now);
        pool.tick();
        match commit.take_if(|(done, _)| *done <= self.now) {
            Some(_) if self.now < self.full_until => pool.saving_failed("disk is full"),
            Some((_, mark)) => {
                rig::save(&mut self.records, mem::take(unsaved));
                pool.saved(mark);
            }
            None => {}
        }
        if commit.is_none() {
            let (changes, mark) = pool.take_changes();
            unsaved.extend(changes);
            let time = if self.chance(10) { self.random.u64(..2000) } else { 0 };
            *commit = (!unsaved.is_empty()).then_some((self.now + time, mark));
        }
        let now = self.now;
        for (host, call, beat, _) in polls.extract_if(.., |it| pool.has_news(&it.2) || it.3 <= now)
        {
            self.send(Message::Orders(host, call, pool.orders(&beat)));
        }
        for (job, id, mark) in asks.extract_if(.., |(.., mark)| pool.is_saved(*mark).is_some()) {
            let answer = pool.is_saved(mark).unwrap().and_then(|()| self.tell(pool, job, id));
            self.send(Message::Answer(job, answer));
        }
        self.manager = Some(process);
    }

    fn tell(&mut self, pool: &Pool, job: usize, id: Id) -> Result<Lease, Problem> {
        let job = &self.jobs[job];
        let lease = pool.lease(&caller(job.user), id, &job.request.holder)?;
        if lease.state != LeaseState::Ended {
            self.promised.insert(id);
        }
        Ok(lease)
    }

    fn run_host(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        host.machine.work(|| self.random.u32(..4) == 0);
        for (order, (_, state)) in &mut host.machine.held {
            let has_expired = host.expiries.get(order).is_some_and(|at| *at <= self.now);
            if has_expired && matches!(state, HoldingState::Ready { .. }) {
                *state = HoldingState::Failed("it has expired".into());
            }
        }
        if self.now >= host.down_until.max(host.asks_again) {
            host.asks_again = self.now + PATIENCE;
            let heartbeat = host.machine.heartbeat(host.owes_inventory);
            self.send(Message::Heartbeat(index, heartbeat.into()));
        }
    }

    fn run_jobs(&mut self) {
        if self.every(1500) {
            let demands = [
                whole(self.random.u32(1..=4)),
                whole(1),
                Demand { gpus: self.random.u32(1..=3), ..slice("1g") },
                slice("3g"),
                share(self.random.u64(10..50)),
                Demand { compute_percent: Some(40), offload_bytes: 24 * GIB, ..share(20) },
            ];
            let kind = self.random.usize(..demands.len());
            let request = LeaseRequest {
                devices: Vec::new(),
                holder: format!("job {}", self.jobs.len()),
                demand: demands[kind].clone(),
                name: self.chance(30).then(|| format!("kind {kind}")),
                wait_ms: self.random.u64(..2) * 20_000,
                timeout_ms: None,
            };
            let (user, ends) =
                (USERS[self.random.usize(..3)], self.now + self.random.u64(..20_000));
            self.jobs.push(Job { user, request, lease: None, keys: None, asks_again: 0, ends });
        }
        for index in 0..self.jobs.len() {
            let job = &mut self.jobs[index];
            if self.now < job.asks_again {
                continue;
            }
            let is_over = self.now >= job.ends;
            job.asks_again = if is_over { Millis::MAX } else { self.now + PATIENCE / 2 };
            match (job.lease, is_over) {
                (None, false) => self.send(Message::Ask(index)),
                (Some(id), false) => self.send(Message::Hold(index, id)),
                _ if job.user == scheduler::USER => {}
                (Some(id), true) if !self.chance(20) => self.send(Message::Leave(index, id)),
                _ => {}
            }
        }
    }

    fn deliver(&mut self, message: Message) {
        match message {
            Message::Heartbeat(index, _) | Message::Orders(index, ..)
                if self.now < self.hosts[index].cut_off_until => {}
            Message::Orders(index, call, answer) => {
                let host = &mut self.hosts[index];
                if call != (host.machine.started_ms, host.machine.sequence) || host.asks_again == 0
                {
                    return;
                }
                host.asks_again = 0;
                host.owes_inventory = answer.is_err();
                let Ok(orders) = answer else { return };
                let expiry = |it: &gpupool_pool::Order| Some((it.id, self.now + it.expires_in_ms?));
                host.expiries = orders.orders.iter().filter_map(expiry).collect();
                host.machine.obey(orders);
            }
            Message::Answer(index, Ok(lease)) => {
                let job = &mut self.jobs[index];
                job.lease.get_or_insert(lease.id);
                if let Some(ending) = lease.ended {
                    job.ends = 0;
                    self.count(format!("{:?}", ending.cause));
                } else if lease.state == LeaseState::Active && job.lease == Some(lease.id) {
                    let devices: usize = lease.parts.iter().map(|part| part.devices.len()).sum();
                    assert_eq!(devices, job.request.demand.gpus as usize, "a grant is partial");
                    let keys = serde_json::to_string(&lease.parts).unwrap();
                    match job.keys.replace(keys.clone()) {
                        Some(before) => assert_eq!(before, keys, "a running job was moved"),
                        None if job.request.devices.is_empty() => self.count("granted"),
                        None => self.count("granted by name"),
                    }
                }
            }
            Message::Answer(index, Err(problem)) => {
                self.jobs[index].ends = 0;
                self.count(format!("{:?}", problem.code));
            }
            request => {
                let Some(mut process) = self.manager.take() else { return };
                self.serve(&mut process, request);
                self.manager = Some(process);
            }
        }
    }

    fn serve(&mut self, Process { pool, polls, asks, .. }: &mut Process, request: Message) {
        match request {
            Message::Heartbeat(index, heartbeat) => {
                let call = (heartbeat.started_ms, heartbeat.sequence);
                match pool.heartbeat(&caller("node"), &self.hosts[index].machine.name, *heartbeat) {
                    Ok(beat) => polls.push((index, call, beat, self.now + 500)),
                    Err(problem) => self.send(Message::Orders(index, call, Err(problem))),
                }
            }
            Message::Ask(index) => {
                match pool.ask(&caller(self.jobs[index].user), self.jobs[index].request.clone()) {
                    Ok((id, mark)) => asks.push((index, id, mark)),
                    Err(problem) => self.send(Message::Answer(index, Err(problem))),
                }
            }
            Message::Hold(index, id) => {
                let job = &self.jobs[index];
                let holder = Holder { holder: job.request.holder.clone(), ..Holder::default() };
                let held = pool.hold(&caller(job.user), id, &holder);
                let answer = held.and_then(|_| self.tell(pool, index, id));
                self.send(Message::Answer(index, answer));
            }
            Message::Leave(index, id) => {
                let job = &self.jobs[index];
                pool.leave(&caller(job.user), id, &job.request.holder).unwrap();
            }
            Message::Orders(..) | Message::Answer(..) => unreachable!(),
        }
    }

    fn pass(&mut self, time: Millis) {
        (0..time / TICK).for_each(|_| self.step());
    }

    /// With the faults over and the users gone, nothing may be left, and one lease can have it all.
    fn assert_nothing_has_leaked(&mut self) {
        self.stormy = false;
        for host in &mut self.hosts {
            host.machine.devices.fill(Default::default());
        }
        self.pass(CALM);
        let pool = &mut self.manager.as_mut().unwrap().pool;
        pool.change_settings(&SettingsChange { spares: Some(0), ..Default::default() }).unwrap();
        for host in &self.hosts {
            pool.drain(&host.machine.name, false).unwrap();
            pool.reserve(&host.machine.name, None).unwrap();
            assert!(host.machine.held.is_empty(), "a node still holds a lease");
        }
        let status = pool.status(&caller("admin"), &StatusQuery::default()).unwrap();
        let states = Vec::from_iter(status.devices.iter().map(|device| device.state));
        assert_eq!(states, [DeviceState::Free; 5]);
        assert!(status.nodes.iter().all(|node| node.offload_bytes == 0));
        assert!(pool.leases.is_empty() && pool.queue.is_empty() && pool.by_name.is_empty());
        assert!(pool.in_use.values().all(|weight| *weight == 0));
        assert!(self.records.leases.iter().all(|lease| lease.ended.is_some()));

        let demand = Demand { offload_bytes: 32 * GIB, ..whole(5) };
        let request = LeaseRequest { holder: "last".into(), demand, ..LeaseRequest::default() };
        let ends = Millis::MAX;
        self.jobs.push(Job { user: "ada", request, lease: None, keys: None, asks_again: 0, ends });
        self.pass(7000);
        assert!(self.jobs.last().unwrap().keys.is_some(), "the whole pool cannot be leased");
    }
}

fn run(seed: u64) -> BTreeMap<String, u32> {
    println!("seed {seed}");
    let mut world = World::new(seed);
    world.pass(STORM);
    world.assert_nothing_has_leaked();
    world.seen
}

#[test]
fn no_device_is_in_use_by_two_leases_and_none_leaks() {
    let seeds =
        std::env::var("GPUPOOL_SIMULATION_SEEDS").map_or(24, |count| count.parse().unwrap());
    let mut seen = BTreeMap::<_, u32>::new();
    for (what, times) in (0..seeds).flat_map(run) {
        *seen.entry(what).or_default() += times;
    }
    println!("{seen:?}");
    use Cause::*;
    let causes =
        [NotGranted, Admin, Expired, DeviceFailed, NodeLost, Other].map(|it| format!("{it:?}"));
    let refusals = [Code::Busy, Code::Impossible, Code::Storage].map(|it| format!("{it:?}"));
    for what in causes.iter().chain(&refusals).map(String::as_str).chain([
        "manager crash",
        "granted",
        "granted by name",
    ]) {
        assert!(seen.contains_key(what), "the simulation never came to {what}");
    }
}

#[test]
fn a_seed_gives_the_same_run() {
    assert_eq!(run(7), run(7));
}
