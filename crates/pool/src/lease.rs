//! Asking for a lease, holding it, and what is said of it.

use std::path::PathBuf;

use gpupool_wire::Fingerprint;
use gpupool_wire::control::LeaseKey;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Id, Uuid};

/// The devices that a lease is for. With no slice, memory or compute, they are whole.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Demand {
    pub gpus: u32,
    /// Text that the GPU's name contains, in any case.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The least memory of each GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_memory_bytes: Option<u64>,
    /// The software that each node must have, such as `cuda=12.9,cublas,cudnn=9.10`. Versions are the least that will do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<String>,
    /// A MIG profile, such as `1g` or `1g.10gb`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slice: Option<String>,
    /// A share's quota on each device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    /// A share's cap on SMs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_percent: Option<u8>,
    /// The node's host memory, for each device.
    pub offload_bytes: u64,
    /// Software devices only. Without it, a pool that has real GPUs leases only those.
    pub soft: bool,
    /// Only nodes whose heartbeats name this machine, as the routes `shm` and `direct` need.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
}

impl Default for Demand {
    fn default() -> Self {
        Self {
            gpus: 1,
            model: None,
            min_memory_bytes: None,
            needs: None,
            slice: None,
            memory_bytes: None,
            compute_percent: None,
            offload_bytes: 0,
            soft: false,
            machine: None,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LeaseRequest {
    /// Random text that names this holder. A request sent again with it gives the same lease.
    pub holder: String,
    #[serde(default)]
    pub demand: Demand,
    /// Join the user's lease of this name if there is one. Its demand must be the same.
    pub name: Option<String>,
    /// Exactly these devices, in this order, from those that are reserved for the user. It takes a `name`, and a
    /// demand with only `gpus` and `offload_bytes`. Neither silence nor the pool's time limits end such a lease.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    /// How long to queue if the devices are busy.
    #[serde(default)]
    pub wait_ms: u64,
    /// How long the holder, or a worker, may be silent before it counts as gone. The default is the
    /// manager's timeout.
    pub timeout_ms: Option<u64>,
}

/// One of those who keep a lease alive.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Holder {
    /// As in the request for the lease.
    pub holder: String,
    /// The `version` last seen. The answer waits a little for another.
    pub version: Option<u64>,
    /// The program took the direct route, where a node cannot tell whether it is idle.
    #[serde(default)]
    pub direct: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LeaseState {
    Waiting,
    /// Devices are chosen, and their nodes are getting them ready.
    Starting,
    Active,
    Ended,
}

/// A lease as its holders see it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub id: Id,
    pub state: LeaseState,
    /// It changes when anything else here does.
    pub version: u64,
    pub waiting: Option<Waiting>,
    /// Empty unless it is active. A program's devices are numbered through these in order.
    pub parts: Vec<Part>,
    pub warning: Option<Warning>,
    pub ended: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Waiting {
    /// 1 is the front of the queue.
    pub position: u32,
    /// Words that follow "waiting for".
    pub reason: String,
}

/// Notice that the lease will be ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Warning {
    /// Unix time, in seconds.
    pub ends_at: u64,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Ending {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// By its last holder or its user.
    Released,
    /// Its holders fell silent.
    Abandoned,
    /// It waited as long as it had asked to.
    NotGranted,
    Admin,
    Revoked,
    Expired,
    Idle,
    DeviceFailed,
    NodeLost,
    Storage,
    #[serde(other)]
    Other,
}

/// Devices that one worker drives, and the way to them.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Part {
    pub node: String,
    /// The node's HOST:PORT.
    pub address: String,
    #[schema(value_type = String)]
    pub fingerprint: Fingerprint,
    #[schema(value_type = String)]
    pub key: LeaseKey,
    pub devices: Vec<Device>,
    /// The newest CUDA that the node's driver supports, as `cuDriverGetVersion` counts.
    pub driver_version: i32,
    pub software: bool,
    /// Present if the node allows this lease the direct route.
    pub direct: Option<Direct>,
}

/// A device as a program sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Device {
    /// The GPU's, or for a slice the MIG device's.
    pub uuid: Uuid,
    pub name: String,
    /// What the lease has of the device's own memory.
    pub memory_bytes: u64,
    /// The full name of the profile, if this is a MIG device.
    pub slice: Option<String>,
}

/// How a process on the node's machine loads the node's driver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Direct {
    #[schema(value_type = String)]
    pub library: PathBuf,
    #[schema(value_type = Option<String>)]
    pub soft_config: Option<PathBuf>,
}
