//! A lease's life: asked for, joined, started, held and ended.

use std::collections::BTreeMap;

use gpupool_pool::{
    Caller, Cause, Code, Demand, Ending, Holder, Id, LeaseRequest, LeaseState, Problem, Role,
};

use super::checks::{self, LONGEST_TIME};
use super::nodes::Phase;
use super::records::{Ready, Stake};
use super::upkeep::Notice;
use super::{Change, LeaseRecord, Mark, Millis, Pool, Topic, gpus, words};

const MAX_HOLDERS: usize = 1024;
/// How many times a lease is placed before a node's failure to start it is final.
const ATTEMPTS: u32 = 3;
const KEEP_ENDED_FOR: Millis = 600_000;
const KEEP_ENDED: usize = 4096;

pub struct Lease {
    pub record: LeaseRecord,
    /// When each holder was last heard.
    pub heard: BTreeMap<String, Millis>,
    pub version: u64,
    /// The changes that recorded its request, its latest holder and its placement.
    pub asked_mark: Mark,
    pub joined_mark: Mark,
    pub placed_mark: Mark,
    pub placed: Millis,
    pub attempts: u32,
    /// Its place in the queue, and what it waits for.
    pub position: u32,
    pub reason: String,
    pub direct: bool,
    /// Of its longest time and of its idle time.
    pub notices: [Option<Notice>; 2],
}

impl Pool {
    /// Makes a lease, joins one, or finds the one that this holder has asked for before. It may be
    /// acknowledged once the mark is saved.
    pub fn ask(&mut self, caller: &Caller, request: LeaseRequest) -> Result<(Id, Mark), Problem> {
        checks::request(&request)?;
        let LeaseRequest { holder, demand, name, devices, wait_ms, timeout_ms } = request;
        let user = &caller.name;
        let wait_until = self.now + wait_ms.min(LONGEST_TIME);
        let asked = self.by_holder.get(&(user.clone(), holder.clone()));
        // A scheduler keeps no state, so it asks for a lost lease anew in the same words.
        let asked = asked.filter(|id| devices.is_empty() || self.leases.contains_key(id));
        let named = || self.by_name.get(&(user.clone(), name.clone()?));
        if let Some(record) = asked.or_else(named).and_then(|id| self.record(*id)) {
            // Each rank chooses its own route.
            let demand = Demand { machine: record.demand.machine.clone(), ..demand };
            if (&record.demand, &record.name, &record.devices) != (&demand, &name, &devices) {
                return Err(Code::Conflict.because(format!(
                    "lease {} has this {} and is for {}; ask for the same, or use another",
                    record.id,
                    if asked.is_some() { "holder" } else { "name" },
                    words::demand(&record.demand)
                )));
            }
            return self.join(record.id, caller, holder, wait_until);
        }

        self.can_save()?;
        let weight = if devices.is_empty() {
            self.least_weight(&demand)?
        } else {
            self.weigh_named(user, &devices, demand.offload_bytes)?
        };
        self.within_quota(user, weight)?;
        let record = LeaseRecord {
            place: self.next_place(user)?,
            id: self.new_id(),
            user: user.clone(),
            tokens: [caller.token].into(),
            name,
            real: devices.is_empty() && !demand.soft && self.has_real_gpus(),
            demand,
            devices,
            holders: [holder].into(),
            timeout: timeout_ms.unwrap_or(self.timeout),
            requested: self.now,
            wait_until,
            weight,
            stakes: Vec::new(),
            started: None,
            ended: None,
        };
        let id = record.id;
        self.observe(&record);
        self.add_lease(record);
        self.schedule();
        if self.leases[&id].record.state() == LeaseState::Waiting {
            if self.has_waited_enough(&self.leases[&id]) {
                let lease = self.take_lease(id).expect("it was just added");
                self.forget_holders(&lease.record);
                return Err(Code::Busy.because(format!(
                    "the request would have to wait for {}; --wait queues it",
                    lease.reason
                )));
            }
            tracing::info!(lease = %id, user, waits_for = self.leases[&id].reason, "queued");
            self.save_lease(id);
        }
        let mark = self.mark();
        self.leases.entry(id).and_modify(|it| (it.asked_mark, it.joined_mark) = (mark, mark));
        Ok((id, mark))
    }

    fn join(
        &mut self,
        id: Id,
        caller: &Caller,
        holder: String,
        wait_until: Millis,
    ) -> Result<(Id, Mark), Problem> {
        let can_save = self.can_save();
        let Some(lease) = self.leases.get_mut(&id) else { return Ok((id, 0)) };
        let record = &mut lease.record;
        let is_new = !record.holders.contains(&holder);
        if is_new && record.holders.len() >= MAX_HOLDERS {
            return Err(Code::Conflict.because(format!("a lease may have {MAX_HOLDERS} holders")));
        }
        if is_new || !record.tokens.contains(&caller.token) {
            can_save?;
            record.holders.insert(holder.clone());
            record.tokens.insert(caller.token);
            record.wait_until = record.wait_until.max(wait_until);
            self.by_holder.insert((record.user.clone(), holder.clone()), id);
            let mark = self.save_lease(id);
            self.leases.entry(id).and_modify(|lease| lease.joined_mark = mark);
        }
        let lease = self.leases.get_mut(&id).expect("it is live");
        lease.heard.insert(holder, self.now);
        Ok((id, lease.joined_mark))
    }

    fn add_lease(&mut self, record: LeaseRecord) {
        let (id, user) = (record.id, &record.user);
        self.by_holder.extend(record.holders.iter().map(|it| ((user.clone(), it.clone()), id)));
        self.by_name.extend(record.name.clone().map(|name| ((user.clone(), name), id)));
        if record.stakes.is_empty() {
            self.queue.insert(record.place, id);
        } else {
            *self.in_use.entry(user.clone()).or_default() += record.weight;
        }
        let lease = Lease {
            heard: record.holders.iter().map(|holder| (holder.clone(), self.now)).collect(),
            version: self.now,
            asked_mark: 0,
            joined_mark: 0,
            placed_mark: 0,
            placed: self.now,
            // One that comes placed from the disk may have been granted, and cannot move.
            attempts: if record.stakes.is_empty() { 0 } else { ATTEMPTS },
            position: 0,
            reason: String::new(),
            direct: false,
            notices: [None; 2],
            record,
        };
        self.leases.insert(id, lease);
    }

    pub(super) fn restore_leases(&mut self, mut records: Vec<LeaseRecord>) {
        records.sort_by_key(|record| (record.ended.as_ref().map(|ended| ended.0), record.id));
        for record in records {
            let (id, place) = (record.id, record.place);
            self.clock.arrival = self.clock.arrival.max(place.arrival);
            if record.ended.is_some() {
                let holders = record.holders.iter();
                self.by_holder.extend(holders.map(|it| ((record.user.clone(), it.clone()), id)));
                self.ended_in_order.push_back(id);
                self.ended.insert(id, record);
                continue;
            }
            let offload = record.demand.offload_bytes;
            let held = record.stakes.iter().all(|stake| {
                let phase = Phase::Ordered(if stake.ready.is_some() { 0 } else { self.revision });
                let node = self.nodes.get_mut(&*stake.node);
                node.is_some_and(|node| node.hold(stake, id, offload, phase))
            });
            self.observe(&record);
            self.add_lease(record);
            if !held {
                self.end(id, Cause::Other, "its devices are no longer in the pool".into());
            }
        }
        self.clock.round = self.queue.keys().next().map_or(0, |it| it.round.saturating_sub(1));
    }

    pub(super) fn record(&self, id: Id) -> Option<&LeaseRecord> {
        self.leases.get(&id).map(|lease| &lease.record).or_else(|| self.ended.get(&id))
    }

    /// Another user's lease is answered exactly as one that does not exist.
    pub(super) fn owned(&self, user: &str, id: Id) -> Result<&LeaseRecord, Problem> {
        self.record(id).filter(|record| record.user == user).ok_or_else(|| {
            Code::NotFound.because(format!("you have no lease {id}; it may have ended long ago"))
        })
    }

    pub(super) fn save_lease(&mut self, id: Id) -> Mark {
        let record = self.leases[&id].record.clone();
        self.save(Change::Lease(record.into()))
    }

    pub(super) fn announce(&mut self, id: Id) {
        self.leases.entry(id).and_modify(|lease| lease.version += 1);
        self.news.push(Topic::Lease(id));
    }

    /// Returns how long the holder may be silent.
    pub fn hold(&mut self, caller: &Caller, id: Id, holder: &Holder) -> Result<Millis, Problem> {
        let timeout = self.owned(&caller.name, id)?.timeout;
        if let Some(lease) = self.leases.get_mut(&id)
            && let Some(heard) = lease.heard.get_mut(&holder.holder)
        {
            if !lease.record.tokens.contains(&caller.token) {
                return Err(
                    Code::Forbidden.because("hold a lease with the token that asked for it")
                );
            }
            *heard = self.now;
            let mut ready = lease.record.stakes.iter().flat_map(|stake| &stake.ready);
            lease.direct |= holder.direct && ready.any(|ready| ready.direct.is_some());
        }
        Ok(timeout)
    }

    pub fn leave(&mut self, caller: &Caller, id: Id, holder: &str) -> Result<(), Problem> {
        self.owned(&caller.name, id)?;
        self.drop_holder(id, holder, Cause::Released, "it was released".into());
        self.settle();
        Ok(())
    }

    pub(super) fn drop_holder(&mut self, id: Id, holder: &str, cause: Cause, if_last: String) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        if lease.heard.remove(holder).is_none() {
            return;
        }
        if lease.heard.is_empty() {
            return self.end(id, cause, if_last);
        }
        lease.record.holders.remove(holder);
        self.by_holder.remove(&(lease.record.user.clone(), holder.to_owned()));
        self.save_lease(id);
        self.news.push(Topic::Lease(id));
    }

    pub fn release(&mut self, caller: &Caller, id: Id) -> Result<(), Problem> {
        let is_admin = caller.role == Role::Admin;
        if is_admin && self.record(id).is_none() {
            return Err(Code::NotFound.because(format!("the pool has no lease {id}")));
        }
        match self.owned(&caller.name, id) {
            Err(problem) if !is_admin => return Err(problem),
            _ if is_admin => {
                self.end(id, Cause::Admin, format!("an admin ({}) ended it", caller.name))
            }
            _ => self.end(id, Cause::Released, "its user released it".into()),
        }
        self.settle();
        Ok(())
    }

    /// Whether a lease has ended, and a node has yet to report that it is gone.
    pub fn is_releasing(&self, id: Id) -> bool {
        let holds = |stake: &Stake| {
            self.nodes
                .get(&*stake.node)
                .is_some_and(|node| node.holdings.contains_key(&stake.order))
        };
        self.ended.get(&id).is_some_and(|record| record.stakes.iter().any(holds))
    }

    pub(super) fn send_orders(&mut self, id: Id) {
        for stake in self.leases[&id].record.stakes.clone() {
            self.advance(&stake, |phase, revision| match phase {
                Phase::Unsaved => Some(Phase::Ordered(revision)),
                other => Some(other),
            });
        }
    }

    /// Moves a stake to its next phase, or frees it for `None`, and tells its node.
    fn advance(&mut self, stake: &Stake, next: impl Fn(Phase, u64) -> Option<Phase>) {
        let Some(node) = self.nodes.get_mut(&*stake.node) else { return };
        let Some(holding) = node.holdings.get_mut(&stake.order) else { return };
        self.revision += 1;
        match next(holding.phase, self.revision) {
            Some(phase) => (holding.phase, node.changed) = (phase, self.revision),
            None => drop(node.release(stake.order)),
        }
        self.news.push(Topic::Node(stake.node.as_str().into()));
    }

    fn withdraw(&mut self, record: &LeaseRecord) {
        for stake in &record.stakes {
            self.advance(stake, |phase, revision| {
                (phase != Phase::Unsaved).then_some(Phase::Withdrawn(revision))
            });
        }
        if let Some(used) = self.in_use.get_mut(&record.user).filter(|_| !record.stakes.is_empty())
        {
            *used -= record.weight;
        }
        self.schedule_due = true;
    }

    pub(super) fn stake_is_ready(&mut self, id: Id, order: Id, ready: Ready) {
        let Some(record) = self.leases.get_mut(&id).map(|lease| &mut lease.record) else { return };
        let mut waiting = record.stakes.iter_mut().filter(|stake| stake.ready.is_none());
        let Some(stake) = waiting.find(|stake| stake.order == order) else { return };
        if !stake.parts().map(<[_]>::len).eq(ready.parts.iter().map(Vec::len)) {
            let why = format!("node {} made other devices ready than were ordered", stake.node);
            return self.interrupt(id, Cause::Other, why);
        }
        stake.ready = Some(ready);
        if record.stakes.iter().all(|stake| stake.ready.is_some()) {
            record.started = Some(self.now);
            let (user, devices) = (&record.user, record.labels().join(" "));
            tracing::info!(lease = %id, user, gpus = gpus(record.weight), devices, "granted");
            // If this is lost, the lease is restored as starting and its nodes confirm it again.
            let change = Change::Lease(record.clone().into());
            self.note(change);
            self.counts.granted += 1;
            self.announce(id);
        }
    }

    /// Ends a lease that has lost a device, or places it again if its user has not been told of it.
    pub(super) fn interrupt(&mut self, id: Id, cause: Cause, why: String) {
        let Some(lease) = self.leases.get(&id) else { return };
        match lease.record.state() {
            LeaseState::Waiting => {}
            LeaseState::Starting if lease.attempts < ATTEMPTS => {
                tracing::warn!(lease = %id, why, "could not start, and is queued again");
                self.requeue(id);
            }
            _ => self.end(id, cause, why),
        }
    }

    pub(super) fn requeue(&mut self, id: Id) {
        let Some(mut lease) = self.leases.remove(&id) else { return };
        self.withdraw(&lease.record);
        let record = &mut lease.record;
        record.stakes.clear();
        if !record.is_scheduled_outside() {
            record.weight = self.least_weight(&record.demand).unwrap_or(record.weight);
        }
        record.wait_until = record.wait_until.max(self.now + self.timeout / 4);
        self.queue.insert(record.place, id);
        self.leases.insert(id, lease);
        self.save_lease(id);
        self.announce(id);
    }

    fn take_lease(&mut self, id: Id) -> Option<Lease> {
        let lease = self.leases.remove(&id)?;
        let record = &lease.record;
        if record.stakes.is_empty() {
            self.queue.remove(&record.place);
        }
        if let Some(name) = &record.name {
            self.by_name.remove(&(record.user.clone(), name.clone()));
        }
        self.withdraw(record);
        Some(lease)
    }

    pub(super) fn end(&mut self, id: Id, cause: Cause, message: String) {
        let Some(Lease { mut record, .. }) = self.take_lease(id) else { return };
        tracing::info!(lease = %id, user = record.user, ?cause, why = message, "ended");
        record.ended = Some((self.now, Ending { cause, message }));
        if let Some((from, used)) = record.started.zip(self.usage_of(&record)) {
            self.note(Change::Used { from, to: self.now.max(from), record: used.into() });
        }
        self.save(Change::Lease(record.clone().into()));
        *self.counts.ended.entry(cause).or_default() += 1;
        self.ended.insert(id, record);
        self.ended_in_order.push_back(id);
        self.news.push(Topic::Lease(id));
    }

    pub(super) fn forget_ended_leases(&mut self) {
        while let Some(id) = self.ended_in_order.front().copied() {
            let ended = self.ended.get(&id).and_then(|record| record.ended.as_ref());
            let is_recent = ended.is_some_and(|(at, _)| self.now < at + KEEP_ENDED_FOR);
            if is_recent && self.ended_in_order.len() <= KEEP_ENDED {
                break;
            }
            self.ended_in_order.pop_front();
            if let Some(record) = self.ended.remove(&id) {
                self.forget_holders(&record);
            }
            self.note(Change::ForgetLease(id));
        }
    }

    fn forget_holders(&mut self, record: &LeaseRecord) {
        for holder in &record.holders {
            self.by_holder.remove(&(record.user.clone(), holder.clone()));
        }
    }
}
