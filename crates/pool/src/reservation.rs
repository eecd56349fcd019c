//! Nodes whose devices an outside scheduler hands out.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{LeaseStatus, Uuid};

/// It takes a node out of the queue, and lets one user lease its devices by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reservation {
    pub user: String,
    /// Each GPU that has this MIG profile is cut into as many of it as fit.
    pub slice: Option<String>,
}

/// What is reserved for a user, at one instant.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Reserved {
    pub devices: Vec<ReservedDevice>,
    /// The user's leases that name their devices, waiting ones included.
    pub leases: Vec<LeaseStatus>,
}

/// A GPU or a slice. No two overlap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ReservedDevice {
    /// A DNS label that is unique in the pool.
    pub name: String,
    pub node: String,
    /// The GPU's, also for a slice of it.
    pub index: u32,
    pub uuid: Uuid,
    pub model: String,
    pub memory_bytes: u64,
    /// The full name of the profile, if this is a slice.
    pub slice: Option<String>,
    pub software: bool,
    /// The newest CUDA that the node's driver supports, as `cuDriverGetVersion` counts.
    pub driver_version: i32,
    /// Why it must not be handed out now. The user's own lease on it is no such reason.
    pub withdrawn: Option<String>,
}
