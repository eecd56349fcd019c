//! What the pool has and who is using it. Times are Unix time, in seconds.

use gpupool_wire::telemetry::Telemetry;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Demand, Id, LeaseState, Reservation, Uuid, Waiting, Warning};

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatusQuery {
    /// List only this node's devices.
    pub node: Option<String>,
    /// List no more devices than this.
    pub max_devices: Option<usize>,
}

/// An admin sees every lease. A user sees their own, and of others only the room that they take.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub time: u64,
    pub nodes: Vec<NodeStatus>,
    pub devices: Vec<DeviceStatus>,
    /// Those that are starting or active.
    pub leases: Vec<LeaseStatus>,
    /// Those that wait, in order.
    pub queue: Vec<LeaseStatus>,
    /// The length of the whole queue.
    pub waiting: u32,
    /// Why the manager cannot write to its disk, if it cannot.
    pub storage_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// The node or the manager has just started, and they have not yet agreed on what it holds.
    Joining,
    Ready,
    /// It takes no new leases, and still has some.
    Draining,
    Drained,
    /// It is silent or has stopped.
    Lost,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeStatus {
    pub name: String,
    pub address: String,
    pub state: NodeState,
    pub software: bool,
    pub driver_version: i32,
    /// `cuda`, `cublas` and `cudnn`, each as 10,000 × major + 100 × minor + patch, or 0 for none.
    #[schema(value_type = Object)]
    pub versions: gpupool_placement::Versions,
    pub seen_at: u64,
    pub devices: u32,
    /// Devices in the state `free`.
    pub free: u32,
    pub failed: u32,
    /// Devices whose tenants are being power-throttled together.
    pub throttled: u32,
    /// In GPUs, with slices and shares as fractions.
    pub allotted: f64,
    /// The host memory that it offers for offload.
    pub host_memory_bytes: u64,
    pub offload_bytes: u64,
    pub reserved: Option<Reservation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DeviceState {
    Free,
    /// Wholly or in part.
    Leased,
    /// Its node has not yet reported that an ended lease is gone.
    Releasing,
    /// A process outside the pool is using it, or its node cannot read it.
    Outside,
    Spare,
    /// It is not leased, and an outside scheduler hands it out.
    Reserved,
    Drained,
    Failed,
    /// Its node is joining or lost.
    Offline,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeviceStatus {
    pub node: String,
    pub index: u32,
    pub uuid: Uuid,
    pub model: String,
    pub memory_bytes: u64,
    pub software: bool,
    pub state: DeviceState,
    pub failure: Option<String>,
    /// Why its node takes no new lease on it for now.
    pub outside: Option<String>,
    /// From 0 to 1.
    pub allotted: f64,
    pub tenants: Vec<Tenant>,
    /// What the device cannot measure is absent.
    #[schema(value_type = Object)]
    pub telemetry: Telemetry,
    /// Present while its tenants are being power-throttled together.
    pub warning: Option<String>,
}

/// What one lease has of a device. With no slice and no memory, it has all of it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Tenant {
    /// Null if it is another user's.
    pub lease: Option<Id>,
    pub user: Option<String>,
    pub fraction: f64,
    pub slice: Option<String>,
    pub memory_bytes: Option<u64>,
    pub compute_percent: Option<u32>,
    /// Where a slice starts in the GPU's memory, in MIG's units.
    pub start: Option<u32>,
    /// A slice's own readings.
    #[schema(value_type = Option<Object>)]
    pub telemetry: Option<Telemetry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LeaseStatus {
    pub id: Id,
    pub user: String,
    pub name: Option<String>,
    pub state: LeaseState,
    pub demand: Demand,
    /// What it counts for in the quota.
    pub gpus: f64,
    /// Each as NODE/INDEX.
    pub devices: Vec<String>,
    pub holders: u32,
    pub requested_at: u64,
    pub started_at: Option<u64>,
    pub waiting: Option<Waiting>,
    pub warning: Option<Warning>,
}

/// The pool's use at one time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub time: u64,
    /// Those that are neither failed nor offline.
    pub devices: u32,
    /// In GPUs, with slices and shares as fractions.
    pub allotted: f64,
    pub leases: u32,
    pub waiting: u32,
    /// From 0 to 1: the mean over the devices that measure it.
    pub sm_use: Option<f64>,
}
