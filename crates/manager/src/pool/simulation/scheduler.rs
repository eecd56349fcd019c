//! An outside scheduler, which is careless: it also names devices that are withdrawn or taken.

use gpupool_pool::{Demand, LeaseRequest};

use super::{Job, Process, World};
use crate::pool::rig::{GIB, caller, whole};

pub const USER: &str = "cluster";

impl World {
    pub(super) fn run_scheduler(&mut self) {
        let has_claim = self.every(2000);
        let Some(Process { pool, .. }) = &mut self.manager else { return };
        if !has_claim && !self.now.is_multiple_of(1000) {
            return;
        }
        let reserved = pool.reserved(&caller(USER));
        for lease in reserved.leases {
            if !self.jobs.iter().any(|job| job.request.name == lease.name && self.now < job.ends) {
                pool.release(&caller(USER), lease.id).unwrap();
            }
        }
        let names = reserved.devices.into_iter().map(|device| device.name);
        let devices = Vec::from_iter(names.filter(|_| has_claim && self.random.u32(..3) == 0));
        if devices.is_empty() {
            return;
        }
        let name = format!("claim {}", self.jobs.len());
        let offload_bytes = self.random.u64(..2) * 16 * GIB;
        let request = LeaseRequest {
            holder: name.clone(),
            name: Some(name),
            demand: Demand { offload_bytes, ..whole(devices.len().try_into().unwrap()) },
            devices,
            wait_ms: u64::MAX,
            timeout_ms: None,
        };
        let ends = self.now + self.random.u64(..20_000);
        self.jobs.push(Job { user: USER, request, lease: None, keys: None, asks_again: 0, ends });
    }

    /// What was placed in this step is on a reserved node if, and only if, it named its devices.
    pub(super) fn assert_each_device_has_one_giver(&mut self) {
        let Some(Process { pool, .. }) = &self.manager else { return };
        for record in pool.leases.values().map(|lease| &lease.record) {
            for stake in record.stakes.iter().filter(|stake| self.placed.insert(stake.order)) {
                let is_reserved = pool.nodes[&*stake.node].record.reserved.is_some();
                assert_eq!(is_reserved, record.user == USER, "{} has two givers", stake.node);
            }
        }
    }
}
