//! One lease on one node, from its admission until nothing is left of it.

use std::ffi::OsString;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use gpupool_placement::WHOLE;
use gpupool_wire::accounts::PIECE_BYTES;
use gpupool_wire::control::{Device, Grant, LeaseKey, Limits, Part};
use gpupool_wire::{Endpoint, Orders, Peer, Pulse, listen_locally};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::accounts::whole_pieces;
use crate::crew::Crew;
use crate::gpus::CONTEXTS;
use crate::ledger::{Claim, Take};
use crate::listener::Listener;
use crate::monitor::{Seat, Watch};
use crate::node::GLANCE;
use crate::sight::{Site, Slice};
use crate::{Error, Node};

/// What a lease is to have here.
pub(crate) struct Order {
    pub name: String,
    pub parts: Vec<(LeaseKey, Vec<Claim>)>,
    /// For each claim.
    pub offload_bytes: u64,
    pub timeout: Duration,
    /// Its parts on other nodes.
    pub peers: Vec<Peer>,
}

impl Order {
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.parts.iter().flat_map(|(_, claims)| claims)
    }
}

/// Asks a lease's holder to drop it. Only the holder waits for workers and drivers, which may never answer.
pub(crate) struct Ending {
    reason: OnceLock<String>,
    alarm: OwnedFd,
}

impl Ending {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { reason: OnceLock::new(), alarm: eventfd(0, EventfdFlags::CLOEXEC)? }))
    }

    /// The first reason stays.
    pub fn end(&self, reason: &str) {
        if self.reason.set(reason.into()).is_ok() {
            let _ = rustix::io::write(&self.alarm, &1_u64.to_ne_bytes());
        }
    }

    pub fn reason(&self) -> Option<&str> {
        self.reason.get().map(String::as_str)
    }

    /// Waits for the end, or until `other` is readable or `limit` has passed.
    pub fn wait(&self, other: Option<BorrowedFd>, limit: Option<Duration>) -> Option<&str> {
        let mut ends = vec![PollFd::new(&self.alarm, PollFlags::IN)];
        ends.extend(other.map(|other| PollFd::from_borrowed_fd(other, PollFlags::IN)));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let _ = rustix::io::retry_on_intr(|| poll(&mut ends, limit.as_ref()));
        self.reason()
    }
}

/// What a node's other threads know of a lease.
pub(crate) struct Tenant {
    number: u64,
    pub order: Order,
    pub ending: Arc<Ending>,
    pub run_as: Option<(u32, u32)>,
    /// Whether its programs may load the driver themselves.
    pub is_direct: bool,
    /// One for each part, once they are ready.
    pub berths: OnceLock<Vec<Arc<Berth>>>,
    last_used: Mutex<Instant>,
}

/// A part of a lease, as its clients find it.
pub(crate) struct Berth {
    pub key: LeaseKey,
    pub crew: Arc<Crew>,
    pub watch: Watch,
}

impl Tenant {
    pub fn new(
        number: u64,
        order: Order,
        ending: Arc<Ending>,
        run_as: Option<(u32, u32)>,
        is_direct: bool,
    ) -> Self {
        let (berths, last_used) = (OnceLock::new(), Mutex::new(Instant::now()));
        Self { number, order, ending, run_as, is_direct, berths, last_used }
    }

    pub fn berths(&self) -> &[Arc<Berth>] {
        self.berths.get().map_or(&[], Vec::as_slice)
    }

    /// How long no client has made a call and no device has run its work. It is as exact as it is often asked for.
    pub fn idle(&self, node: &Node) -> Duration {
        let beaten = self.berths().iter().filter(|berth| berth.crew.has_beaten()).count();
        // What a program does on the direct route is not known, so it is in use for as long as it has a context.
        let has_program = |claim: &Claim| node.gpus.has_program(claim);
        let mut last_used = self.last_used.lock();
        if beaten > 0 || (self.is_direct && self.order.claims().any(has_program)) {
            *last_used = Instant::now();
        }
        last_used.elapsed()
    }
}

/// Use of some devices. Dropping it ends its workers, removes its instances, and then frees the devices.
pub struct Lease {
    node: Arc<Node>,
    pub(crate) tenant: Arc<Tenant>,
    grant: Grant,
    listeners: Vec<Listener>,
    /// The slices that were made for it, each with its GPU.
    made: Vec<(usize, Site, Slice)>,
    is_under_mps: bool,
}

impl Lease {
    pub(crate) fn new(node: Arc<Node>, tenant: Arc<Tenant>) -> Self {
        let inventory = &node.settings.inventory;
        let grant = Grant {
            parts: Vec::new(),
            driver_version: inventory.driver_version,
            software: inventory.is_software(),
            direct: tenant.is_direct.then(|| inventory.driver.clone()),
        };
        Self { node, tenant, grant, listeners: Vec::new(), made: Vec::new(), is_under_mps: false }
    }

    pub fn grant(&self) -> &Grant {
        &self.grant
    }

    /// The GPUs' positions in the node's inventory.
    pub(crate) fn indices(&self) -> Vec<usize> {
        self.tenant.order.claims().map(|claim| claim.gpu).collect()
    }

    /// Makes its slices, and opens it to clients.
    pub(crate) fn furnish(mut self) -> Result<Self, Error> {
        let tenant = self.tenant.clone();
        let berths = tenant.order.parts.iter().map(|(key, claims)| self.berth(key, claims));
        // Otherwise dropping the lease would give the first reason, and hide this one.
        let berths = berths
            .collect::<Result<_, _>>()
            .inspect_err(|error| tenant.ending.end(&error.to_string()))?;
        tenant.berths.get_or_init(|| berths);
        *tenant.last_used.lock() = Instant::now();
        Ok(self)
    }

    fn berth(&mut self, key: &LeaseKey, claims: &[Claim]) -> Result<Arc<Berth>, Error> {
        let (node, tenant) = (self.node.clone(), self.tenant.clone());
        let Tenant { order, run_as, .. } = &*tenant;
        let (mut devices, mut limits, mut seats) = (Vec::new(), Vec::new(), Vec::new());
        for claim in claims {
            let mut device = self.device(claim).map_err(Error::Refused)?;
            let limit = self.limits(&device, &claim.take).map_err(Error::Refused)?;
            device.memory_bytes = limit.memory_bytes.unwrap_or(device.memory_bytes);
            let (gpu, is_share) =
                (node.gpus.lookout.uuid(claim.gpu), matches!(claim.take, Take::Share { .. }));
            seats.push(Seat { gpu, device: device.clone(), is_share });
            devices.push(device);
            limits.push(limit);
        }
        let mps = if seats.iter().any(|seat| seat.is_share) { self.join_mps()? } else { None };
        let here =
            order.parts.iter().map(|(key, _)| Peer { endpoint: Endpoint::Shm, key: key.clone() });
        let orders = Orders {
            driver: node.settings.inventory.driver.library.clone(),
            libraries: node.settings.inventory.math.orders(node.settings.inventory.is_software()),
            timeout: order.timeout,
            run_as: *run_as,
            images: Some(node.settings.images.0.clone()),
            limits,
            peers: here.chain(order.peers.iter().cloned()).collect(),
        };
        // Only a pool has an idle limit.
        let pulse =
            node.settings.policy().and_then(|policy| policy.pool.as_ref()).map(|_| Pulse::new());
        let crew = Arc::new(Crew::new(&node.settings, &devices, orders, mps, pulse.transpose()?));
        let watch = node.monitor.enrol(&order.name, seats);
        let socket = listen_locally(&key.socket_name())?;
        self.listeners.push(Listener::start(socket, move |connection, stranger| {
            if let Err(error) = node.serve_locally(connection, stranger) {
                tracing::debug!("dropped a local connection: {error}");
            }
        })?);
        self.grant.parts.push(Part { key: key.clone(), devices });
        Ok(Arc::new(Berth { key: key.clone(), crew, watch }))
    }

    fn device(&mut self, claim: &Claim) -> Result<Device, String> {
        let turn = self.node.gpus.mig.turn(claim.gpu);
        if let Some(reason) = self.tenant.ending.reason() {
            return Err(reason.into());
        }
        match &claim.take {
            Take::Existing(slice) => Ok(slice.device()),
            &Take::Make { site, parts } => {
                let slice = turn.create(site, parts)?;
                let device = slice.device();
                self.made.push((claim.gpu, site, slice));
                Ok(device)
            }
            Take::Whole | Take::Share { .. } => match self.node.gpus.mig.stuck(claim.gpu) {
                Some(why) => Err(why),
                None => Ok(self.node.settings.inventory.devices[claim.gpu].clone()),
            },
        }
    }

    fn limits(&self, device: &Device, take: &Take) -> Result<Limits, String> {
        let offload_bytes = whole_pieces(self.tenant.order.offload_bytes);
        let share = match *take {
            Take::Share { memory, compute } => Some((memory, compute)),
            _ if offload_bytes == 0 => return Ok(Limits::default()),
            _ => None,
        };
        let cost = self.node.gpus.cost(device)?;
        let set_aside_bytes = cost.context_bytes * u64::from(CONTEXTS);
        let (memory, compute) =
            share.unwrap_or((cost.usable_bytes.saturating_sub(set_aside_bytes), None));
        // With offload, one piece is kept spare.
        let least = if offload_bytes == 0 { PIECE_BYTES } else { 2 * PIECE_BYTES };
        if memory < least {
            return Err(format!(
                "a program would have {} MiB of {} beside its contexts, and {}needs at least {} MiB",
                memory >> 20,
                device.name,
                if offload_bytes == 0 { "" } else { "with offload " },
                least >> 20
            ));
        }
        Ok(Limits {
            memory_bytes: Some(whole_pieces(memory)),
            offload_bytes,
            compute_percent: compute.and_then(|part| (part * 100).div_ceil(WHOLE).try_into().ok()),
            context_bytes: cost.context_bytes,
            set_aside_bytes,
        })
    }

    fn join_mps(&mut self) -> Result<Option<(OsString, OsString)>, Error> {
        let Some(mps) = &self.node.gpus.mps else { return Ok(None) };
        if !self.is_under_mps {
            mps.enter(&self.node.settings.inventory.devices).map_err(Error::Refused)?;
            self.is_under_mps = true;
        }
        Ok(Some(mps.variable()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Self { node, tenant, .. } = self;
        tenant.ending.end("the lease has ended");
        // All are killed before any is waited for, since one on a failed GPU may never die.
        tenant.berths().iter().for_each(|berth| berth.crew.dismiss());
        self.listeners.clear();
        for berth in tenant.berths() {
            berth.watch.end();
            berth.crew.wait_until_gone();
        }
        // A private node's software devices go with it.
        if node.settings.policy().is_some() {
            for (gpu, site, slice) in &self.made {
                node.gpus.mig.turn(*gpu).remove(*site, slice);
            }
        }
        node.gpus.mps.iter().filter(|_| self.is_under_mps).for_each(|mps| mps.leave());
        // From here on, a program that is still on the direct route is an outsider, and one that has ended must not be.
        node.gpus.lookout.refresh(GLANCE.min(tenant.order.timeout / 4));
        let mut book = node.book.lock();
        book.tenants.remove(&tenant.number);
        book.ledger.remove(tenant.number);
        node.review(&mut book);
        node.changed.notify_all();
    }
}
