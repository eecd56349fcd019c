//! A node as the manager knows it, and its coming and going.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpupool_placement::{self as placement, Allotment, Host, Status};
use gpupool_pool::{Cause, Code, Demand, DeviceReport, Id, Inventory, NodeStatus, Problem, Uuid};
use gpupool_wire::telemetry::Telemetry;

use super::records::Stake;
use super::reserved::{self, Piece};
use super::{Change, Millis, NodeRecord, Pool, Topic, words};

pub struct Node {
    pub record: NodeRecord,
    /// What is held. A device that time alone will not free is `Out`.
    pub room: placement::Node,
    /// The node with nothing held, and only its failed, spare and reserved devices `Out`.
    pub ideal: placement::Node,
    pub devices: Vec<Device>,
    /// What each GPU is offered as, while the node is reserved.
    pub pieces: Vec<Vec<Piece>>,
    /// By order.
    pub holdings: BTreeMap<Id, Holding>,
    pub heard: Millis,
    pub sequence: u64,
    pub lost: bool,
    /// The revision that the node must have acted on before anything is placed on it.
    pub joining: Option<u64>,
    /// The revision at which its orders last changed.
    pub changed: u64,
    /// Whether the inventory came from the node, and not from the disk.
    pub confirmed: bool,
}

#[derive(Clone, Default)]
pub struct Device {
    pub report: DeviceReport,
    /// The node has something on it that the manager does not know.
    pub stray: bool,
    pub spare: bool,
}

pub struct Holding {
    pub lease: Id,
    pub allotment: Allotment,
    pub phase: Phase,
    pub idle: Millis,
    pub slices: Vec<Telemetry>,
}

/// Each number is the revision from which it has been so.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Unsaved,
    /// It is 0 for one that the node had made ready for an earlier manager.
    Ordered(u64),
    Withdrawn(u64),
}

impl Node {
    fn new(record: NodeRecord, empty: placement::Node, now: Millis, revision: u64) -> Self {
        let inventory = &record.inventory;
        let mut node = Self {
            room: empty.clone(),
            ideal: empty,
            devices: vec![Device::default(); inventory.gpus.len()],
            pieces: Vec::new(),
            record,
            holdings: BTreeMap::new(),
            heard: now,
            sequence: 0,
            lost: false,
            joining: Some(revision),
            changed: revision,
            confirmed: false,
        };
        node.cut();
        node
    }

    /// Follows the reservation of its record.
    pub fn cut(&mut self) {
        let gpus = || self.record.inventory.gpus.iter();
        let reservation = self.record.reserved.iter();
        self.pieces = reservation.flat_map(|it| gpus().map(|gpu| reserved::cut(gpu, it))).collect();
        self.refresh();
    }

    pub fn is_online(&self) -> bool {
        !self.lost && self.joining.is_none()
    }

    pub fn is_software(&self) -> bool {
        self.record.inventory.gpus.iter().all(|gpu| gpu.device.software)
    }

    /// Whether it is where a demand needs it to be. One that does not say where it is may be.
    pub fn is_placed_for(&self, demand: &Demand) -> bool {
        let machines = demand.machine.as_ref().zip(self.record.identity.machine.as_ref());
        machines.is_none_or(|(wanted, own)| wanted == own)
    }

    /// A stray may have any amount of the host's memory.
    pub fn can_take_offload(&self) -> bool {
        !self.devices.iter().any(|device| device.stray)
    }

    pub fn index_of(&self, uuid: Uuid) -> Option<usize> {
        self.record.inventory.gpus.iter().position(|gpu| gpu.uuid == uuid)
    }

    /// Whether the device could be leased but for other leases, or its being a spare.
    pub fn is_sound(&self, index: usize) -> bool {
        let report = &self.devices[index].report;
        self.is_online()
            && !self.record.drained
            && report.failure.is_none()
            && report.outside.is_none()
    }

    /// Tells placement the state of each device.
    pub fn refresh(&mut self) {
        for (index, device) in self.devices.iter().enumerate() {
            let is_aside = device.spare || self.record.reserved.is_some();
            let room = match device {
                _ if is_aside || !self.is_sound(index) => Status::Out,
                Device { stray: true, .. } => Status::Busy,
                _ => Status::Ready,
            };
            self.room.set_status(index, room);
            let out = is_aside || device.report.failure.is_some();
            self.ideal.set_status(index, if out { Status::Out } else { Status::Ready });
        }
    }

    /// Sets a stake's room aside, unless the node does not have it.
    pub fn hold(&mut self, stake: &Stake, lease: Id, offload: u64, phase: Phase) -> bool {
        let claims = stake.claims.iter().map(|claim| {
            Some(placement::Claim { device: self.index_of(claim.gpu)?, hold: claim.hold })
        });
        let Some(claims) = claims.collect::<Option<Vec<_>>>() else { return false };
        let host = Host { memory: offload * claims.len() as u64, ..Host::default() };
        let allotment = Allotment { claims, host };
        let held = self.room.hold(&allotment).is_ok();
        if held {
            let holding = Holding { lease, allotment, phase, idle: 0, slices: Vec::new() };
            self.holdings.insert(stake.order, holding);
        }
        held
    }

    pub fn release(&mut self, order: Id) -> Option<Holding> {
        self.holdings.remove(&order).inspect(|holding| self.room.release(&holding.allotment))
    }

    /// The leases that have not ended, among the holdings that `matter`.
    pub fn leases(&self, matter: impl Fn(&Holding) -> bool) -> Vec<Id> {
        let live = self.holdings.values().filter(|it| !matches!(it.phase, Phase::Withdrawn(_)));
        live.filter(|holding| matter(holding)).map(|holding| holding.lease).collect()
    }
}

impl Pool {
    /// Makes or replaces a node. It holds nothing, and must join before it is used.
    pub(super) fn add_node(&mut self, record: NodeRecord) -> Option<Node> {
        let name: Arc<str> = record.name.as_str().into();
        let old = self.take_node(&name);
        self.owners.extend(record.inventory.gpus.iter().map(|gpu| (gpu.uuid, name.clone())));
        self.revision += 1;
        let empty = self.empty(&record.inventory);
        self.nodes.insert(name, Node::new(record, empty, self.now, self.revision));
        old
    }

    /// A large pool has few kinds of node, and those of a kind share one description.
    fn empty(&self, inventory: &Inventory) -> placement::Node {
        let devices = || inventory.gpus.iter().map(|gpu| &gpu.device);
        let is_alike = |node: &&Node| {
            let other = &node.record.inventory;
            (other.host_memory_bytes, &other.links)
                == (inventory.host_memory_bytes, &inventory.links)
                && devices().eq(node.ideal.devices())
        };
        self.nodes.values().find(is_alike).map(|node| node.ideal.clone()).unwrap_or_else(|| {
            let host = Host { memory: inventory.host_memory_bytes, ..Host::default() };
            placement::Node::new(devices().cloned().collect(), host, inventory.links.clone())
        })
    }

    fn take_node(&mut self, name: &str) -> Option<Node> {
        (self.schedule_due, self.spares_due) = (true, true);
        let (name, node) = self.nodes.remove_entry(name)?;
        for gpu in &node.record.inventory.gpus {
            self.owners.remove(&gpu.uuid);
        }
        self.news.push(Topic::Node(name));
        Some(node)
    }

    pub(super) fn forget_node(&mut self, name: &str) {
        self.take_node(name);
        self.save(Change::ForgetNode(name.to_owned()));
        tracing::info!(node = name, "a node is no longer in the pool");
    }

    /// Ends the node's leases. Whatever it still has when it comes back is a stray.
    pub(super) fn lose_node(&mut self, name: &Arc<str>, what_happened: &str) {
        let leases = self.nodes.get(name).map(|node| node.leases(|_| true));
        for lease in leases.unwrap_or_default() {
            self.interrupt(lease, Cause::NodeLost, format!("node {name} {what_happened}"));
        }
        let Some(node) = self.nodes.get_mut(name) else { return };
        tracing::warn!(node = &**name, "a node {what_happened}");
        while let Some(order) = node.holdings.keys().next().copied() {
            self.news.extend(node.release(order).map(|holding| Topic::Lease(holding.lease)));
        }
        self.revision += 1;
        (node.lost, node.joining, node.changed) = (true, Some(self.revision), self.revision);
        node.devices.iter_mut().for_each(|device| device.report.telemetry = Telemetry::default());
        node.refresh();
        self.news.push(Topic::Node(name.clone()));
        (self.schedule_due, self.spares_due) = (true, true);
    }

    /// Has the nodes with leases take their orders again, without waiting for their polls to end.
    pub(super) fn renew_orders(&mut self) {
        self.revision += 1;
        for (name, node) in self.nodes.iter_mut().filter(|(_, node)| !node.holdings.is_empty()) {
            node.changed = self.revision;
            self.news.push(Topic::Node(name.clone()));
        }
    }

    pub(super) fn lose_silent_nodes(&mut self) {
        let is_silent = |node: &Node| !node.lost && self.now - node.heard > self.timeout;
        let silent = self.nodes.iter().filter(|(_, node)| is_silent(node));
        for name in Vec::from_iter(silent.map(|(name, _)| name.clone())) {
            self.lose_node(
                &name,
                &format!("was lost: it was silent for {}", words::span(self.timeout)),
            );
        }
    }

    pub fn drain(&mut self, name: &str, drained: bool) -> Result<NodeStatus, Problem> {
        let node = self.nodes.get_mut(name).ok_or_else(|| no_node(name))?;
        node.record.drained = drained;
        node.refresh();
        let record = node.record.clone();
        tracing::info!(node = name, drained, "changed whether a node takes leases");
        self.save(Change::Node(record.into()));
        (self.schedule_due, self.spares_due) = (true, true);
        self.settle();
        Ok(self.node_status(&self.nodes[name]))
    }

    pub fn remove_node(&mut self, name: &str) -> Result<(), Problem> {
        if !self.nodes.get(name).ok_or_else(|| no_node(name))?.lost {
            return Err(Code::Conflict.because(format!(
                "node {name} is running and would join again; stop it or revoke its token first"
            )));
        }
        self.forget_node(name);
        self.settle();
        Ok(())
    }
}

pub fn no_node(name: &str) -> Problem {
    Code::NotFound.because(format!("the pool has no node called {}", words::tidy(name)))
}
