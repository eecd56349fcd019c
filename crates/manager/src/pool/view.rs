//! The pool as a holder, a user or an admin may see it.

use gpupool_placement::Hold;
use gpupool_pool::{
    self as api, Caller, Cause, DeviceState, DeviceStatus, Ending, Id, LeaseState, LeaseStatus,
    NodeState, NodeStatus, Part, Problem, Role, Sample, Status, StatusQuery, Tenant, UsageRecord,
    Waiting,
};

use super::leases::Lease;
use super::nodes::{Holding, Node, Phase, no_node};
use super::{LeaseRecord, Pool, Weight, gpus};

impl Pool {
    /// Only a present holder is shown the keys.
    pub fn lease(&self, caller: &Caller, id: Id, holder: &str) -> Result<api::Lease, Problem> {
        let record = self.owned(&caller.name, id)?;
        let Some(lease) = self.leases.get(&id).filter(|lease| lease.heard.contains_key(holder))
        else {
            let message = "this holder has left it, or was silent for too long".into();
            let ended = record.ended.clone().map(|(_, ending)| ending);
            return Ok(api::Lease {
                id,
                state: LeaseState::Ended,
                version: 0,
                waiting: None,
                parts: Vec::new(),
                warning: None,
                ended: Some(ended.unwrap_or(Ending { cause: Cause::Abandoned, message })),
            });
        };
        let state = record.state();
        Ok(api::Lease {
            id,
            state,
            version: lease.version,
            waiting: waiting(lease),
            parts: if state == LeaseState::Active { self.parts(record) } else { Vec::new() },
            warning: self.warning(lease),
            ended: None,
        })
    }

    fn parts(&self, record: &LeaseRecord) -> Vec<Part> {
        let mut parts = Vec::new();
        for stake in &record.stakes {
            let Some((node, ready)) = self.nodes.get(&*stake.node).zip(stake.ready.as_ref()) else {
                continue;
            };
            parts.extend(ready.parts.iter().enumerate().map(|(index, devices)| Part {
                node: stake.node.clone(),
                address: node.record.identity.address.clone(),
                fingerprint: node.record.identity.fingerprint,
                key: self.key(record, stake, index),
                devices: devices.clone(),
                driver_version: node.record.inventory.driver_version,
                software: node.is_software(),
                direct: ready.direct.clone(),
            }));
        }
        parts
    }

    pub fn status(&self, caller: &Caller, query: &StatusQuery) -> Result<Status, Problem> {
        let sees = |user: &str| caller.role == Role::Admin || caller.name == user;
        if let Some(name) = query.node.as_deref().filter(|name| !self.nodes.contains_key(*name)) {
            return Err(no_node(name));
        }
        let is_listed = |node: &&Node| query.node.as_ref().is_none_or(|it| *it == node.record.name);
        let listed = self.nodes.values().filter(is_listed);
        let devices = listed.flat_map(|node| (0..node.devices.len()).map(move |at| (node, at)));
        let devices = devices.take(query.max_devices.unwrap_or(usize::MAX));
        let placed = self.leases.values().filter(|lease| !lease.record.stakes.is_empty());
        let mut placed = Vec::from_iter(placed);
        placed.sort_by_key(|lease| lease.record.place.arrival);
        let shown = |lease: &Lease| sees(&lease.record.user).then(|| self.lease_status(lease));
        Ok(Status {
            time: self.now / 1000,
            nodes: self.nodes.values().map(|node| self.node_status(node)).collect(),
            devices: devices.map(|(node, index)| self.device_status(node, index, &sees)).collect(),
            leases: placed.into_iter().filter_map(shown).collect(),
            queue: self.queue.values().map(|id| &self.leases[id]).filter_map(shown).collect(),
            waiting: count(self.queue.values()),
            storage_error: self.journal.error.clone(),
        })
    }

    pub(super) fn node_status(&self, node: &Node) -> NodeStatus {
        let state = match node.record.drained {
            _ if node.lost => NodeState::Lost,
            _ if node.joining.is_some() => NodeState::Joining,
            true if node.holdings.is_empty() => NodeState::Drained,
            true => NodeState::Draining,
            false => NodeState::Ready,
        };
        let states = || (0..node.devices.len()).map(|index| device_state(node, index));
        NodeStatus {
            name: node.record.name.clone(),
            address: node.record.identity.address.clone(),
            state,
            software: node.is_software(),
            driver_version: node.record.inventory.driver_version,
            versions: node
                .record
                .inventory
                .gpus
                .first()
                .map(|gpu| gpu.device.versions)
                .unwrap_or_default(),
            seen_at: node.heard / 1000,
            devices: count(states()),
            free: count(states().filter(|state| *state == DeviceState::Free)),
            failed: count(states().filter(|state| *state == DeviceState::Failed)),
            throttled: count(node.devices.iter().filter_map(|it| it.report.telemetry.warning())),
            allotted: gpus((0..node.devices.len()).map(|index| allotted(node, index)).sum()),
            host_memory_bytes: node.record.inventory.host_memory_bytes,
            offload_bytes: node.holdings.values().map(|it| it.allotment.host.memory).sum(),
            reserved: node.record.reserved.clone(),
        }
    }

    fn device_status(
        &self,
        node: &Node,
        index: usize,
        sees: &dyn Fn(&str) -> bool,
    ) -> DeviceStatus {
        let (gpu, report) = (&node.record.inventory.gpus[index], &node.devices[index].report);
        let tenant = |(holding, part, hold): (&Holding, usize, &Hold)| {
            let record = self.record(holding.lease).filter(|record| sees(&record.user));
            let mut tenant = Tenant {
                lease: record.map(|record| record.id),
                user: record.map(|record| record.user.clone()),
                fraction: gpus(node.room.weight(index, hold)),
                slice: None,
                memory_bytes: None,
                compute_percent: None,
                start: None,
                telemetry: None,
            };
            if let Hold::Share { memory, compute } = hold {
                tenant.memory_bytes = Some(*memory);
                tenant.compute_percent = compute.map(|thousandths| thousandths / 10);
            }
            if let Some((name, memory, start)) = gpu.device.slice(*hold) {
                (tenant.slice, tenant.memory_bytes) = (Some(name.to_owned()), Some(memory));
                (tenant.start, tenant.telemetry) = (Some(start), holding.slices.get(part).cloned());
            }
            tenant
        };
        // A vector that grows by itself has room for four, which adds up in a large pool.
        let mut tenants = Vec::with_capacity(node.room.holds(index).len());
        tenants.extend(tenancies(node, index).map(tenant));
        DeviceStatus {
            node: node.record.name.clone(),
            index: count(0..index),
            uuid: gpu.uuid,
            model: gpu.device.model.clone(),
            memory_bytes: gpu.device.memory,
            software: gpu.device.software,
            state: device_state(node, index),
            failure: report.failure.clone(),
            outside: report.outside.clone(),
            allotted: gpus(allotted(node, index)),
            tenants,
            telemetry: report.telemetry.clone(),
            warning: report.telemetry.warning(),
        }
    }

    pub(super) fn lease_status(&self, lease: &Lease) -> LeaseStatus {
        let record = &lease.record;
        LeaseStatus {
            id: record.id,
            user: record.user.clone(),
            name: record.name.clone(),
            state: record.state(),
            demand: record.demand.clone(),
            gpus: gpus(record.weight),
            devices: record.labels(),
            holders: count(record.holders.iter()),
            requested_at: record.requested / 1000,
            started_at: record.started.map(|started| started / 1000),
            waiting: waiting(lease),
            warning: self.warning(lease),
        }
    }

    /// `None` for a lease that was never granted.
    pub(super) fn usage_of(&self, record: &LeaseRecord) -> Option<UsageRecord> {
        let started = record.started?;
        Some(UsageRecord {
            lease: record.id,
            user: record.user.clone(),
            name: record.name.clone(),
            demand: record.demand.clone(),
            gpus: gpus(record.weight),
            devices: record.labels(),
            started_at: started / 1000,
            seconds: self.now.saturating_sub(started) as f64 / 1000.0,
            ended: record.ended.clone().map(|(_, ending)| ending),
        })
    }

    pub fn live_usage(&self, user: Option<&str>) -> Vec<UsageRecord> {
        let records = self.leases.values().map(|lease| &lease.record);
        let records = records.filter(|record| user.is_none_or(|user| user == record.user));
        records.filter_map(|record| self.usage_of(record)).collect()
    }

    pub fn sample(&self) -> Sample {
        let online = self.nodes.values().filter(|node| node.is_online());
        let reports = online.flat_map(|node| &node.devices).map(|device| &device.report);
        let sound = reports.filter(|report| report.failure.is_none());
        let uses = sound.clone().filter_map(|report| report.telemetry.sm_use);
        let measured = count(uses.clone());
        Sample {
            time: self.now / 1000,
            devices: count(sound),
            allotted: gpus(self.in_use.values().sum()),
            leases: count(self.queue.len()..self.leases.len()),
            waiting: count(self.queue.values()),
            sm_use: (measured > 0).then(|| uses.sum::<f64>() / f64::from(measured)),
        }
    }
}

fn count(items: impl Iterator) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}

fn waiting(lease: &Lease) -> Option<Waiting> {
    let waits = lease.record.state() == LeaseState::Waiting;
    waits.then(|| Waiting { position: lease.position, reason: lease.reason.clone() })
}

/// What live leases have of a device, each with the number of its claim.
fn tenancies(node: &Node, index: usize) -> impl Iterator<Item = (&Holding, usize, &Hold)> {
    let live = node.holdings.values().filter(|it| !matches!(it.phase, Phase::Withdrawn(_)));
    live.flat_map(move |holding| {
        let claims = holding.allotment.claims.iter().enumerate();
        let here = claims.filter(move |(_, claim)| claim.device == index);
        here.map(move |(number, claim)| (holding, number, &claim.hold))
    })
}

fn allotted(node: &Node, index: usize) -> Weight {
    let weights = tenancies(node, index).map(|(.., hold)| node.room.weight(index, hold));
    weights.sum::<Weight>().min(1000)
}

fn device_state(node: &Node, index: usize) -> DeviceState {
    let device = &node.devices[index];
    let states = [
        (!node.is_online(), DeviceState::Offline),
        (device.report.failure.is_some(), DeviceState::Failed),
        (tenancies(node, index).next().is_some(), DeviceState::Leased),
        (device.stray || !node.room.holds(index).is_empty(), DeviceState::Releasing),
        (device.report.outside.is_some(), DeviceState::Outside),
        (node.record.drained, DeviceState::Drained),
        (node.record.reserved.is_some(), DeviceState::Reserved),
        (device.spare, DeviceState::Spare),
    ];
    states.into_iter().find(|(is, _)| *is).map_or(DeviceState::Free, |(_, state)| state)
}
