//! Who is served next, and what the others are waiting for.
//!
//! Users take turns. A request that does not fit keeps the devices that it needs from those behind it,
//! so a large job is not starved by small ones. One that waits for its user's quota, or for devices that
//! are out of service, holds up no other user.

use std::collections::HashMap;
use std::sync::Arc;

use gpupool_placement::{self as placement, Allotment, Host, Portion, Status};
use gpupool_pool::{Claim, Code, Demand, Id, Problem};
use gpupool_wire::MAX_PARTS;

use super::leases::Lease;
use super::nodes::{Node, Phase};
use super::records::{Place, Stake};
use super::{LeaseRecord, Pool, Topic, Weight, words};

const MAX_QUEUE: usize = 10_000;
const MAX_QUEUED_BY_USER: usize = 1000;
/// How many different requests of one user may fail to fit before the rest are not tried.
const MAX_TRIES_BY_USER: usize = 8;

/// What one walk through the queue has found so far.
#[derive(Default)]
struct Pass {
    /// The demands that did not fit, and why.
    unmet: HashMap<Demand, String>,
    failures: HashMap<String, usize>,
    /// Devices that are kept for requests that did not fit.
    kept: Vec<(Arc<str>, usize)>,
    /// Such a request is short of host memory.
    offload_kept: bool,
}

impl Pool {
    pub(super) fn has_real_gpus(&self) -> bool {
        !self.nodes.values().all(Node::is_software)
    }

    fn nodes_for(&self, demand: &Demand) -> impl Iterator<Item = (&Arc<str>, &Node)> + Clone {
        self.nodes.iter().filter(move |(_, node)| node.is_placed_for(demand))
    }

    fn rooms_for(
        &self,
        demand: &Demand,
    ) -> impl Iterator<Item = (&Arc<str>, &placement::Node)> + Clone {
        let nodes = self.nodes_for(demand);
        let nodes = nodes.filter(|(_, node)| demand.offload_bytes == 0 || node.can_take_offload());
        nodes.map(|(name, node)| (name, &node.room))
    }

    fn wanted(&self, demand: &Demand) -> placement::Demand {
        let portion = match (&demand.slice, demand.memory_bytes, demand.compute_percent) {
            (Some(profile), ..) => Portion::Slice(profile.clone()),
            (None, None, None) => Portion::Whole,
            (None, memory, percent) => {
                Portion::Share { memory, compute: percent.map(|percent| u32::from(percent) * 10) }
            }
        };
        let mut wanted = placement::Demand::new(demand.gpus, portion);
        wanted.model = demand.model.clone();
        wanted.needs = demand.needs.as_ref().and_then(|it| it.parse().ok()).unwrap_or_default();
        wanted.min_memory = demand.min_memory_bytes.unwrap_or_default();
        wanted.software = Some(demand.soft || !self.has_real_gpus());
        wanted.host = Host { memory: demand.offload_bytes, ..Host::default() };
        wanted
    }

    pub(super) fn observe(&mut self, record: &LeaseRecord) {
        if !record.is_scheduled_outside() {
            let wanted = self.wanted(&record.demand);
            self.mix.observe(&wanted);
        }
    }

    /// The least that a demand can count for in a quota. It fails if the pool could never meet it.
    pub(super) fn least_weight(&self, demand: &Demand) -> Result<Weight, Problem> {
        let impossible = |why: String| Err(Code::Impossible.because(why));
        if self.nodes.is_empty() {
            return impossible("the pool has no nodes; add one with `gpupool node --join`".into());
        }
        let (wanted, nodes) = (self.wanted(demand), self.nodes_for(demand).map(|(_, node)| node));
        let (whose, remedy) = match demand.machine {
            Some(_) => ("the pool's nodes on this machine", "; --route auto uses any node"),
            None => ("the pool", ""),
        };
        if nodes.clone().next().is_none() {
            return impossible(format!(
                "that route needs a node on this machine and in this network namespace, \
                 and the pool has none{remedy}"
            ));
        }
        if let Err(why) = placement::check(nodes.clone().map(|node| &node.ideal), &wanted) {
            let aside = self.aside();
            return impossible(format!(
                "{whose} can never meet this request: {why}{aside}{remedy}"
            ));
        }
        if demand.gpus as usize > MAX_PARTS {
            return impossible(format!("a lease may have {MAX_PARTS} devices at most"));
        }
        let each = match wanted.portion {
            Portion::Whole => None,
            _ => placement::least_weight(nodes.map(|node| &node.ideal), &wanted),
        };
        Ok(each.unwrap_or(1000) * demand.gpus)
    }

    /// Mentions the devices that the pool has and does not offer.
    fn aside(&self) -> String {
        let devices = || self.nodes.values().flat_map(|node| &node.devices);
        let failed = devices().filter(|device| device.report.failure.is_some()).count();
        let reserved = self.nodes.values().filter(|node| node.record.reserved.is_some());
        let reserved: usize = reserved.map(|node| node.devices.len()).sum();
        match (failed, devices().filter(|device| device.spare).count(), reserved) {
            (0, 0, 0) => String::new(),
            (0, 0, _) => format!(" (not counting {reserved} reserved)"),
            (_, spare, 0) => format!(" (not counting {failed} failed and {spare} spare)"),
            (_, spare, _) => {
                format!(" (not counting {failed} failed, {spare} spare and {reserved} reserved)")
            }
        }
    }

    pub(super) fn next_place(&mut self, user: &str) -> Result<Place, Problem> {
        let own = self.queue.iter().filter(|(_, id)| self.leases[*id].record.user == user);
        let (count, last) = own.fold((0, 0), |(count, _), (place, _)| (count + 1, place.round));
        if count >= MAX_QUEUED_BY_USER || self.queue.len() >= MAX_QUEUE {
            return Err(Code::Busy.because(format!(
                "the queue is full: it takes {MAX_QUEUE} requests, and {MAX_QUEUED_BY_USER} of a user's"
            )));
        }
        self.clock.arrival += 1;
        Ok(Place { round: last.max(self.clock.round) + 1, arrival: self.clock.arrival })
    }

    /// A request does not give up while a node that might serve it is about to join.
    pub(super) fn has_waited_enough(&self, lease: &Lease) -> bool {
        let until = lease.record.wait_until;
        let is_joining = |node: &Node| !node.lost && node.joining.is_some();
        self.now >= until
            && (self.now >= until + self.timeout || !self.nodes.values().any(is_joining))
    }

    pub(super) fn schedule(&mut self) {
        let (mut pass, mut position) = (Pass::default(), 0);
        for id in Vec::from_iter(self.queue.values().copied()) {
            let Err(reason) = self.serve(id, &mut pass) else { continue };
            position += 1;
            let Some(lease) = self.leases.get_mut(&id) else { continue };
            if (lease.position, &lease.reason) != (position, &reason) {
                // A step forward is not worth waking everyone in the queue for.
                self.news.extend((lease.reason != reason).then_some(Topic::Lease(id)));
                (lease.position, lease.reason) = (position, reason);
                lease.version += 1;
            }
        }
        for (name, index) in pass.kept {
            self.nodes.entry(name).and_modify(|node| node.room.set_status(index, Status::Ready));
        }
    }

    /// Places a request, or says what it waits for.
    fn serve(&mut self, id: Id, pass: &mut Pass) -> Result<(), String> {
        let record = &self.leases[&id].record;
        let user = &record.user;
        if self.storage_error().is_some() {
            return Err("the manager, which cannot write to its disk".into());
        }
        if pass.failures.get(user).is_some_and(|failures| *failures >= MAX_TRIES_BY_USER) {
            return Err("your earlier requests".into());
        }
        let used = self.used_by(user);
        if let Some(quota) = self.quotas.get(user).filter(|quota| used + record.weight > **quota) {
            // Otherwise the user's own small requests could keep the quota full for ever.
            pass.failures.insert(user.clone(), MAX_TRIES_BY_USER);
            let [quota, used] = [*quota, used].map(words::weight);
            return Err(format!("room in your quota of {quota}: you hold {used}"));
        }
        if record.is_scheduled_outside() {
            let placed = self.place_named(record)?;
            self.grant(id, placed);
            return Ok(());
        }
        if record.real && !self.has_real_gpus() {
            return Err("a node with real GPUs: the last has left the pool".into());
        }
        if let Some(reason) = pass.unmet.get(&record.demand) {
            return Err(reason.clone());
        }
        if pass.offload_kept && record.demand.offload_bytes > 0 {
            return Err("host memory, which is kept for an earlier request".into());
        }
        let wanted = self.wanted(&record.demand);
        let rooms = self.rooms_for(&record.demand);
        if let Some(placed) = placement::place(rooms, &wanted, &self.mix) {
            let placed = placed.into_iter().map(|(name, it)| (name.clone(), it)).collect();
            self.grant(id, placed);
            return Ok(());
        }
        *pass.failures.entry(user.clone()).or_default() += 1;
        let demand = record.demand.clone();
        let reason = format!("{}: {}", words::demand(&demand), self.keep_for(&demand, pass));
        pass.unmet.insert(demand, reason.clone());
        Err(reason)
    }

    /// Keeps the emptiest devices that suit a demand from later requests, and says how things stand.
    fn keep_for(&mut self, demand: &Demand, pass: &mut Pass) -> String {
        let wanted = &self.wanted(demand);
        let rooms = || self.rooms_for(demand).map(|(_, room)| room);
        let free = placement::available(rooms(), wanted);
        let mut words = format!("{free} free");
        if demand.machine.is_some() {
            words += " on this machine";
        }
        let suits = |node: &Node, index| {
            node.is_placed_for(demand)
                && node.record.reserved.is_none()
                && node.room.least_weight(index, wanted).is_some()
        };
        let kept = pass.kept.iter().map(|(name, index)| (&self.nodes[name], *index));
        if kept.into_iter().any(|(node, index)| suits(node, index) && node.room.idle(index) > 0) {
            words += ", others kept for earlier requests";
        }
        let (mut candidates, mut unsound) = (Vec::new(), [0; 4]);
        for (name, node) in &self.nodes {
            for (index, device) in node.devices.iter().enumerate().filter(|it| suits(node, it.0)) {
                let report = &device.report;
                let faults = [
                    !node.is_online(),
                    report.failure.is_some(),
                    node.record.drained,
                    report.outside.is_some(),
                ];
                if let Some(fault) = faults.iter().position(|has| *has) {
                    unsound[fault] += 1;
                } else if node.room.status(index) == Status::Ready {
                    candidates.push((std::cmp::Reverse(node.room.idle(index)), name, index));
                }
            }
        }
        let faults = ["offline", "failed", "drained", "used by processes outside the pool"];
        for (count, fault) in unsound.into_iter().zip(faults).filter(|(count, _)| *count > 0) {
            words += &format!(", {} {fault}", words::count(count, "GPU"));
        }
        if placement::check(rooms(), wanted).is_err() {
            return words;
        }
        let mut on_devices = wanted.clone();
        on_devices.host = Host::default();
        if wanted.host.memory > 0 && placement::available(rooms(), &on_devices) >= wanted.count {
            words += ", for want of host memory";
            pass.offload_kept = true;
        }
        let count = wanted.count as usize;
        if candidates.len() > count {
            candidates.select_nth_unstable(count);
        }
        let chosen =
            candidates.iter().take(count).map(|(_, name, index)| ((*name).clone(), *index));
        for (name, index) in Vec::from_iter(chosen) {
            self.nodes.entry(name.clone()).and_modify(|it| it.room.set_status(index, Status::Busy));
            pass.kept.push((name, index));
        }
        words
    }

    fn grant(&mut self, id: Id, placed: Vec<(Arc<str>, Allotment)>) {
        let (mut stakes, mut weight) = (Vec::with_capacity(placed.len()), 0);
        let offload = self.leases[&id].record.demand.offload_bytes;
        for (name, allotment) in placed {
            let order = self.new_id();
            let node = self.nodes.get_mut(&name).expect("placement chose among the nodes");
            let claim = |claim: &placement::Claim| Claim {
                gpu: node.record.inventory.gpus[claim.device].uuid,
                hold: claim.hold,
            };
            let claims = &allotment.claims;
            weight += claims.iter().map(|it| node.room.weight(it.device, &it.hold)).sum::<Weight>();
            let stake = Stake {
                order,
                node: name.to_string(),
                claims: claims.iter().map(claim).collect(),
                indices: claims.iter().map(|claim| claim.device).collect(),
                ready: None,
            };
            let held = node.hold(&stake, id, offload, Phase::Unsaved);
            debug_assert!(held, "placement chose room that is taken");
            // A stake that is not held is never ordered, and its lease runs out of time to start.
            stakes.push(stake);
        }
        let mark = self.mark() + 1;
        let lease = self.leases.get_mut(&id).expect("the queue has only live leases");
        (lease.record.stakes, lease.record.weight) = (stakes, weight);
        (lease.placed, lease.placed_mark) = (self.now, mark);
        lease.attempts += 1;
        *self.in_use.entry(lease.record.user.clone()).or_default() += weight;
        self.queue.remove(&lease.record.place);
        self.clock.round = self.clock.round.max(lease.record.place.round);
        self.journal.placed.push_back(id);
        self.save_lease(id);
    }
}
