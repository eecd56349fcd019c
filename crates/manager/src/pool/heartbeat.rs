//! What the manager learns from a node, and the orders that it gives back.

use std::collections::HashSet;
use std::sync::Arc;

use gpupool_pool::{
    Caller, Cause, Code, DeviceReport, Heartbeat, Holding, HoldingState, Id, Order, OrderedPart,
    Orders, Peer, Problem, Revision,
};
use gpupool_wire::Secret;
use gpupool_wire::control::LeaseKey;

use super::checks::{self, ensure};
use super::nodes::Phase;
use super::records::{Ready, Stake};
use super::{Change, LeaseRecord, NodeRecord, Pool, Topic, words};

const MAX_NODES: usize = 4096;

/// A heartbeat that has been heard and awaits its answer.
#[derive(Clone)]
pub struct Beat {
    pub node: Arc<str>,
    proof: Secret,
    started_ms: u64,
    /// The revision that the node has acted on, if it is this process's.
    applied: Option<u64>,
    leaving: bool,
}

impl Pool {
    pub fn heartbeat(
        &mut self,
        caller: &Caller,
        name: &str,
        mut heartbeat: Heartbeat,
    ) -> Result<Beat, Problem> {
        checks::heartbeat(name, &heartbeat)?;
        heartbeat.identity.proof = heartbeat.identity.proof.derive("stored");
        let applied = heartbeat.applied.filter(|it| it.manager == self.id).map(|it| it.number);
        let beat = Beat {
            node: name.into(),
            proof: heartbeat.identity.proof.clone(),
            started_ms: heartbeat.started_ms,
            applied,
            leaving: heartbeat.report.leaving,
        };
        self.admit(caller, &beat, &mut heartbeat)?;
        if beat.leaving {
            self.lose_node(&beat.node, "was stopped");
            let record = &self.nodes[name].record;
            if !record.drained && record.reserved.is_none() {
                self.forget_node(name);
            }
        } else {
            self.hear_devices(&beat.node, heartbeat.report.devices);
            self.hear_holdings(&beat, heartbeat.report.holdings);
        }
        self.settle();
        Ok(beat)
    }

    /// Settles who the sender is and what it has. A refusal changes nothing.
    fn admit(
        &mut self,
        caller: &Caller,
        beat: &Beat,
        heard: &mut Heartbeat,
    ) -> Result<(), Problem> {
        let name = &beat.node;
        let conflict = |why: String| Err(Code::Conflict.because(why));
        let known = self.nodes.get(name);
        let same = known.filter(|node| {
            node.record.identity.proof == beat.proof && node.record.started_ms == beat.started_ms
        });
        if let Some(live) = known.filter(|node| !node.lost) {
            if live.record.identity.proof != beat.proof {
                return conflict(format!("another node is called {name}; choose a new --name"));
            }
            if live.record.started_ms > beat.started_ms {
                return conflict(format!("node {name} has been started again by another process"));
            }
        }
        if same.is_some_and(|node| heard.sequence < node.sequence) {
            return conflict("a later heartbeat has come already".into());
        }
        if known.is_none() && self.nodes.len() >= MAX_NODES {
            return conflict(format!("the pool has {MAX_NODES} nodes, which is its limit"));
        }
        let on_record = same.filter(|node| node.confirmed).map(|node| &node.record.inventory);
        let Some(inventory) = heard.inventory.as_ref().or(on_record) else {
            return Err(Code::InventoryNeeded.because("send the heartbeat with its inventory"));
        };
        ensure(
            beat.leaving || heard.report.devices.len() == inventory.gpus.len(),
            "the report must have one device for each GPU of the inventory",
        )?;
        let unchanged = same.is_some_and(|node| {
            node.record.identity == heard.identity
                && node.record.token == caller.token
                && heard.inventory.as_ref().is_none_or(|new| *new == node.record.inventory)
        });
        if !unchanged {
            let owners =
                inventory.gpus.iter().filter_map(|gpu| self.owners.get_key_value(&gpu.uuid));
            let mut displaced = Vec::new();
            for (gpu, owner) in owners.filter(|(_, owner)| *owner != name) {
                if !self.nodes[owner].lost {
                    return conflict(format!("node {owner} serves GPU {gpu} already"));
                }
                displaced.push(owner.clone());
            }
            let record = NodeRecord {
                name: name.to_string(),
                identity: heard.identity.clone(),
                token: caller.token,
                started_ms: beat.started_ms,
                inventory: inventory.clone(),
                drained: known.is_some_and(|node| node.record.drained),
                reserved: known.and_then(|node| node.record.reserved.clone()),
            };
            if same.is_none() && known.is_some_and(|node| !node.lost) {
                self.lose_node(name, "was restarted");
            }
            displaced.dedup();
            displaced.iter().for_each(|owner| self.forget_node(owner));
            self.replace_node(record);
        }
        if let Some(node) = self.nodes.get_mut(name) {
            self.spares_due |= node.lost;
            (node.heard, node.sequence) = (self.now, heard.sequence);
            (node.lost, node.confirmed) = (false, true);
        }
        Ok(())
    }

    /// Carries over the leases whose GPUs are as they were, and ends the others.
    fn replace_node(&mut self, record: NodeRecord) {
        let name = record.name.clone();
        let (address, gpus) = (&record.identity.address, record.inventory.gpus.len());
        tracing::info!(node = name, address, gpus, "a node has told what it has");
        self.save(Change::Node(record.clone().into()));
        let Some(old) = self.add_node(record) else { return };
        for (order, holding) in old.holdings {
            let lease = self.leases.get(&holding.lease).map(|lease| &lease.record);
            let stake = lease.and_then(|it| it.stakes.iter().find(|stake| stake.order == order));
            let (Some(lease), Some(stake), Some(node)) = (lease, stake, self.nodes.get_mut(&*name))
            else {
                self.news.push(Topic::Lease(holding.lease));
                continue;
            };
            let intact = holding.allotment.claims.iter().all(|claim| {
                let was = &old.record.inventory.gpus[claim.device];
                let now = node.index_of(was.uuid).map(|at| &node.record.inventory.gpus[at].device);
                now.is_some_and(|now| now.instances == was.device.instances)
            });
            if !(intact && node.hold(stake, lease.id, lease.demand.offload_bytes, holding.phase)) {
                let why = format!("its device on node {name} has gone or changed");
                self.interrupt(holding.lease, Cause::DeviceFailed, why);
            }
        }
    }

    fn hear_devices(&mut self, name: &Arc<str>, reports: Vec<DeviceReport>) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let (mut changed, mut failures) = (false, Vec::new());
        for (index, (device, mut report)) in node.devices.iter_mut().zip(reports).enumerate() {
            report.failure = report.failure.as_deref().map(words::tidy);
            report.outside = report.outside.as_deref().map(words::tidy);
            changed |= (&report.failure, &report.outside)
                != (&device.report.failure, &device.report.outside);
            if let (None, Some(why)) = (&device.report.failure, &report.failure) {
                tracing::warn!(node = &**name, index, why, "a device has failed");
                failures.push((index, format!("GPU {index} of node {name} failed: {why}")));
            }
            device.report = report;
        }
        if changed {
            node.refresh();
            (self.schedule_due, self.spares_due) = (true, true);
        }
        for (index, why) in failures {
            let node = &self.nodes[name];
            for lease in node.leases(|it| it.allotment.claims.iter().any(|at| at.device == index)) {
                self.interrupt(lease, Cause::DeviceFailed, why.clone());
            }
        }
    }

    fn hear_holdings(&mut self, beat: &Beat, listed: Vec<Holding>) {
        let name = &beat.node;
        let Some(node) = self.nodes.get_mut(name) else { return };
        let has_applied = |revision| beat.applied.unwrap_or(0) >= revision;
        let mut changed = node.joining.take_if(|revision| has_applied(*revision)).is_some();
        let strays = listed.iter().filter(|holding| !node.holdings.contains_key(&holding.order));
        let strays: HashSet<_> = strays.flat_map(|holding| &holding.gpus).collect();
        for (device, gpu) in node.devices.iter_mut().zip(&node.record.inventory.gpus) {
            let stray = strays.contains(&gpu.uuid);
            changed |= std::mem::replace(&mut device.stray, stray) != stray;
        }
        if changed {
            node.refresh();
        }

        let present: HashSet<_> = listed.iter().map(|holding| holding.order).collect();
        let absent = node.holdings.iter().filter(|(order, _)| !present.contains(order));
        let mut failed = Vec::new();
        for (order, lease, phase) in
            Vec::from_iter(absent.map(|(id, it)| (*id, it.lease, it.phase)))
        {
            match phase {
                Phase::Withdrawn(revision) if has_applied(revision) => {
                    node.release(order);
                    self.news.push(Topic::Lease(lease));
                    changed = true;
                }
                Phase::Ordered(revision) if has_applied(revision) => {
                    failed.push((lease, "it no longer has the lease".to_owned()));
                }
                _ => {}
            }
        }
        (self.schedule_due, self.spares_due) =
            (self.schedule_due || changed, self.spares_due || changed);

        let mut ready = Vec::new();
        for Holding { order, state, .. } in listed {
            let holding = node.holdings.get_mut(&order);
            let Some(holding) = holding.filter(|it| matches!(it.phase, Phase::Ordered(_))) else {
                continue;
            };
            match state {
                HoldingState::Starting => {}
                HoldingState::Ready { parts, direct, idle_ms, slices } => {
                    (holding.idle, holding.slices) = (idle_ms, slices);
                    ready.push((holding.lease, order, Ready { parts, direct }));
                }
                HoldingState::Failed(why) => failed.push((holding.lease, words::tidy(&why))),
                HoldingState::Stopping => failed.push((holding.lease, "it is stopping".into())),
            }
        }
        for (lease, why) in failed {
            let cause = if self.is_overdue(lease) { Cause::Expired } else { Cause::Other };
            self.interrupt(lease, cause, format!("node {name} gave it up: {why}"));
        }
        for (lease, order, ready) in ready {
            self.stake_is_ready(lease, order, ready);
        }
    }

    /// Whether the node should be answered without waiting.
    pub fn has_news(&self, beat: &Beat) -> bool {
        let changed = self.nodes.get(&beat.node).map(|node| node.changed);
        beat.leaving || beat.applied.zip(changed).is_none_or(|(applied, changed)| applied < changed)
    }

    pub fn orders(&self, beat: &Beat) -> Result<Orders, Problem> {
        let revision = Revision { manager: self.id, number: self.revision };
        if beat.leaving {
            return Ok(Orders { revision, orders: Vec::new() });
        }
        let node = self.nodes.get(&beat.node).filter(|node| {
            node.record.identity.proof == beat.proof && node.record.started_ms == beat.started_ms
        });
        let node = node.ok_or_else(|| Code::Conflict.because("the node has been replaced"))?;
        let ordered = node.holdings.iter().filter(|(_, it)| matches!(it.phase, Phase::Ordered(_)));
        let orders = ordered.filter_map(|(order, holding)| self.order(holding.lease, *order));
        Ok(Orders { revision, orders: orders.collect() })
    }

    fn order(&self, lease: Id, order: Id) -> Option<Order> {
        let lease = self.leases.get(&lease)?;
        let record = &lease.record;
        let (mut parts, mut peers) = (Vec::new(), Vec::new());
        for stake in &record.stakes {
            let identity = &self.nodes.get(&*stake.node)?.record.identity;
            for (index, claims) in stake.parts().enumerate() {
                let key = self.key(record, stake, index);
                if stake.order == order {
                    parts.push(OrderedPart { key, claims: claims.to_vec() });
                } else {
                    let address = identity.address.clone();
                    peers.push(Peer { address, fingerprint: identity.fingerprint, key });
                }
            }
        }
        Some(Order {
            id: order,
            lease: record.id,
            user: record.user.clone(),
            parts,
            offload_bytes: record.demand.offload_bytes,
            timeout_ms: record.timeout,
            expires_in_ms: self.hard_expiry(lease),
            peers,
        })
    }

    pub(super) fn key(&self, lease: &LeaseRecord, stake: &Stake, part: usize) -> LeaseKey {
        self.secret.derive(&format!("lease {} order {} part {part}", lease.id, stake.order)).into()
    }
}
