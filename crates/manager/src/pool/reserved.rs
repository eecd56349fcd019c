//! Nodes whose devices an outside scheduler hands out.
//!
//! The queue places nothing on such a node, and a lease may name devices only there. So each device has one giver.

use std::collections::HashSet;
use std::sync::Arc;

use gpupool_placement::{self as placement, Allotment, Hold, Host};
use gpupool_pool::{
    Caller, Code, Gpu, NodeStatus, Problem, Reservation, Reserved, ReservedDevice, Uuid,
};
use gpupool_wire::quantity::show_size;

use super::checks::{self, ensure};
use super::nodes::{Node, no_node};
use super::{Change, LeaseRecord, Pool, Weight, words};

const PREFIX: &str = "gpu-";
const UUID_LENGTH: usize = 36;
/// It leaves a name within the 63 characters of a DNS label.
const PROFILE_LENGTH: usize = 18;

/// A reserved GPU, or a slice of one.
pub struct Piece {
    name: String,
    hold: Hold,
}

/// A name holds the GPU's UUID and the profile, so it never comes to mean a device of another kind.
pub fn cut(gpu: &Gpu, reservation: &Reservation) -> Vec<Piece> {
    let mut labels = Vec::new();
    let piece = |hold| {
        let mut name = format!("{PREFIX}{}", gpu.uuid);
        if let Some((profile, ..)) = gpu.device.slice(hold) {
            let plain =
                |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
            let label = String::from_iter(profile.chars().take(PROFILE_LENGTH).map(plain));
            name += &format!("-{label}-{}", labels.iter().filter(|it| **it == label).count());
            labels.push(label);
        }
        Piece { name, hold }
    };
    placement::pieces(&gpu.device, reservation.slice.as_deref()).into_iter().map(piece).collect()
}

impl Node {
    fn is_reserved_for(&self, user: &str) -> bool {
        self.record.reserved.as_ref().is_some_and(|reservation| reservation.user == user)
    }
}

impl Pool {
    /// Leases that the node has already go on.
    pub fn reserve(
        &mut self,
        name: &str,
        reservation: Option<Reservation>,
    ) -> Result<NodeStatus, Problem> {
        let node = self.nodes.get(name).ok_or_else(|| no_node(name))?;
        if let Some(Reservation { user, slice }) = &reservation {
            checks::name("a user's name", user)?;
            self.known_user(user)?;
            if let Some(slice) = slice {
                checks::name("slice", slice)?;
                let devices = node.ideal.devices().to_vec();
                let unused = placement::Node::new(devices, Host::default(), Vec::new());
                let wanted = placement::Demand::new(1, placement::Portion::Slice(slice.clone()));
                placement::check([&unused], &wanted).map_err(|why| {
                    Code::Impossible.because(format!("node {name} cannot be cut so: {why}"))
                })?;
            }
        }
        tracing::info!(node = name, ?reservation, "changed who hands out a node's devices");
        let node = self.nodes.get_mut(name).expect("it was just found");
        node.record.reserved = reservation;
        node.cut();
        let record = node.record.clone();
        self.save(Change::Node(record.into()));
        (self.schedule_due, self.spares_due) = (true, true);
        self.settle();
        Ok(self.node_status(&self.nodes[name]))
    }

    pub fn reserved(&self, caller: &Caller) -> Reserved {
        let mut devices = Vec::new();
        for node in self.nodes.values().filter(|node| node.is_reserved_for(&caller.name)) {
            let inventory = &node.record.inventory;
            for (index, (gpu, pieces)) in (0..).zip(inventory.gpus.iter().zip(&node.pieces)) {
                let withdrawn = self.obstacle(node, index as usize);
                devices.extend(pieces.iter().map(|piece| {
                    let slice = gpu.device.slice(piece.hold);
                    ReservedDevice {
                        name: piece.name.clone(),
                        node: node.record.name.clone(),
                        index,
                        uuid: gpu.uuid,
                        model: gpu.device.model.clone(),
                        memory_bytes: slice.map_or(gpu.device.memory, |(_, memory, _)| memory),
                        slice: slice.map(|(profile, ..)| profile.to_owned()),
                        software: gpu.device.software,
                        driver_version: inventory.driver_version,
                        withdrawn: withdrawn.clone(),
                    }
                }));
            }
        }
        let own = self.leases.values().filter(|it| it.record.user == caller.name);
        let leases = own.filter(|lease| lease.record.is_scheduled_outside());
        Reserved { devices, leases: leases.map(|lease| self.lease_status(lease)).collect() }
    }

    /// Why a reserved GPU takes no new lease.
    fn obstacle(&self, node: &Node, index: usize) -> Option<String> {
        let device = &node.devices[index];
        let is_piece = |hold| node.pieces[index].iter().any(|piece| piece.hold == hold);
        let has_earlier_lease = node.holdings.values().any(|holding| {
            let mut here = holding.allotment.claims.iter().filter(|claim| claim.device == index);
            let is_own =
                |it: &LeaseRecord| it.is_scheduled_outside() && node.is_reserved_for(&it.user);
            here.any(|claim| {
                !is_piece(claim.hold) || !self.record(holding.lease).is_some_and(is_own)
            })
        });
        let why = match (&device.report.failure, &device.report.outside) {
            _ if !node.is_online() => "its node is offline".into(),
            (Some(why), _) => format!("it has failed: {why}"),
            _ if node.record.drained => "its node is drained".into(),
            (_, Some(why)) => why.clone(),
            _ if has_earlier_lease || device.stray => "an earlier lease is still on it".into(),
            _ => return None,
        };
        Some(why)
    }

    /// Where the named devices are, node by node and in their order.
    fn locate(
        &self,
        user: &str,
        names: &[String],
        offload: u64,
    ) -> Result<Vec<(Arc<str>, Allotment)>, Problem> {
        let find = |name: &String| {
            let uuid: Uuid = name.strip_prefix(PREFIX)?.get(..UUID_LENGTH)?.parse().ok()?;
            let owner = self.owners.get(&uuid)?;
            let node = self.nodes.get(owner).filter(|node| node.is_reserved_for(user))?;
            let device = node.index_of(uuid)?;
            let piece = node.pieces[device].iter().find(|piece| piece.name == *name)?;
            Some((owner, placement::Claim { device, hold: piece.hold }))
        };
        let mut placed = Vec::<(Arc<str>, Allotment)>::new();
        for name in names {
            let (node, claim) = find(name).ok_or_else(|| {
                Code::Impossible.because(format!("no device {name} is reserved for {user}"))
            })?;
            if placed.last().is_none_or(|(last, _)| last != node) {
                let is_new = placed.iter().all(|(earlier, _)| earlier != node);
                ensure(is_new, "devices must list those of one node together")?;
                placed.push((node.clone(), Allotment::default()));
            }
            let (_, allotment) = placed.last_mut().expect("it has this node");
            allotment.claims.push(claim);
            allotment.host.memory += offload;
        }
        Ok(placed)
    }

    /// What named devices count for in a quota. It fails if they could never be leased together.
    pub(super) fn weigh_named(
        &self,
        user: &str,
        names: &[String],
        offload: u64,
    ) -> Result<Weight, Problem> {
        let (mut weight, mut kinds) = (0, HashSet::new());
        for (name, Allotment { claims, host }) in self.locate(user, names, offload)? {
            let node = &self.nodes[&name];
            let offered = node.record.inventory.host_memory_bytes;
            if host.memory > offered {
                return Err(Code::Impossible.because(format!(
                    "node {name} offers {} for offload, and {} would need {}",
                    show_size(offered),
                    words::count(claims.len(), "device"),
                    show_size(host.memory)
                )));
            }
            kinds.insert(node.is_software());
            weight += claims.iter().map(|it| node.room.weight(it.device, &it.hold)).sum::<Weight>();
        }
        if kinds.len() > 1 {
            return Err(Code::Impossible.because("a lease cannot mix real and software devices"));
        }
        Ok(weight)
    }

    /// The room for a lease that names its devices, or what it waits for.
    pub(super) fn place_named(
        &self,
        record: &LeaseRecord,
    ) -> Result<Vec<(Arc<str>, Allotment)>, String> {
        let placed = self.locate(&record.user, &record.devices, record.demand.offload_bytes);
        let placed = placed.map_err(|problem| format!("its devices: {problem}"))?;
        for (name, allotment) in &placed {
            let node = &self.nodes[name];
            let waits_for = |index, why: &str| Err(format!("GPU {index} of node {name}: {why}"));
            for claim in &allotment.claims {
                if let Some(why) = self.obstacle(node, claim.device) {
                    return waits_for(claim.device, &why);
                }
            }
            match node.room.clone().hold(allotment) {
                Ok(()) if allotment.host.memory == 0 || node.can_take_offload() => {}
                Err(placement::Conflict::Device(claim)) => {
                    return waits_for(claim.device, "another lease is still on it");
                }
                _ => return Err(format!("host memory on node {name}, for offload")),
            }
        }
        Ok(placed)
    }
}
