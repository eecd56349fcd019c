//! What is said to a node, and what it answers.
//!
//! A connection carries one request. `Lease` keeps it open for as long as the lease lives, and
//! `Attach` turns it into the link to a new worker.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Fingerprint, LinkError, Process, Secret};

/// The timeouts that a lease may have.
pub const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(24 * 3600);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Describe {
        token: Secret,
    },
    Lease {
        token: Secret,
        terms: Terms,
    },
    /// Ends this connection's lease.
    Release,
    /// Starts a worker. The proof is [`LeaseKey::client_proof`].
    Attach {
        proof: Secret,
        process: Process,
    },
    /// Gives one of the lease's workers a further connection.
    Join {
        proof: Secret,
        worker: u32,
    },
    /// Turns the connection over to [`crate::watch`].
    Watch {
        proof: Secret,
        process: Process,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// This stays the first variant, so that the simplest client can read a refusal.
    Refused(String),
    Description(Description),
    Granted(Grant),
    /// The lease's workers are gone and its devices are free.
    Released,
    /// From here on the worker answers. The proof is [`LeaseKey::node_proof`].
    Attached {
        proof: Secret,
        worker: u32,
        handover: Handover,
    },
    /// What a lease with [`Terms::wait`] is waiting for. It comes every second until the answer does.
    Waiting(String),
    /// Why the node has ended this connection's lease, unasked.
    Ended(String),
    /// The proof is [`LeaseKey::node_proof`].
    Watching {
        proof: Secret,
    },
}

impl Reply {
    /// The error for a reply that does not fit its request.
    pub fn unexpected(&self) -> LinkError {
        LinkError::protocol("the reply does not fit the request")
    }
}

/// What a lease is asked to be.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub devices: u32,
    pub portion: Portion,
    /// Take only GPUs of this model.
    pub model: Option<String>,
    /// Take only GPUs with this much memory.
    pub least_memory_bytes: u64,
    /// Refuse unless the node has this software, listed as for `--needs`.
    pub needs: Option<String>,
    /// How long to queue if the devices are busy.
    pub wait: Duration,
    /// Refuse unless the devices are software.
    pub software_only: bool,
    /// How long either end may be silent before it counts as lost.
    pub timeout: Duration,
}

impl Terms {
    /// Any `devices` whole devices, at once.
    pub fn whole(devices: u32, timeout: Duration) -> Self {
        Self {
            devices,
            portion: Portion::default(),
            model: None,
            least_memory_bytes: 0,
            needs: None,
            wait: Duration::ZERO,
            software_only: false,
            timeout,
        }
    }
}

/// What a lease wants of each of its devices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Portion {
    pub cut: Cut,
    /// The node's host memory that may hold what does not fit on the device.
    pub offload_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Cut {
    #[default]
    Whole,
    /// A MIG instance: `1g`, `1g.10gb`, or a compute instance such as `1c.7g.80gb`.
    Slice { profile: String },
    /// Part of a GPU that others use too. With only `compute_percent`, it has that part of the memory as well.
    Share { memory_bytes: Option<u64>, compute_percent: Option<u8> },
}

impl Portion {
    /// Whether only a worker can provide it, which rules out the direct route.
    pub fn needs_worker(&self) -> bool {
        self.offload_bytes > 0 || matches!(self.cut, Cut::Share { .. })
    }
}

/// What all the workers of a lease may use of one device, together. `None` is no limit but the device's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The program's allocations on the device. It is always set if `offload_bytes` is not 0.
    pub memory_bytes: Option<u64>,
    pub offload_bytes: u64,
    pub compute_percent: Option<u8>,
    /// What one context costs, as the node measured it.
    pub context_bytes: u64,
    /// What the node keeps for the lease's contexts beside `memory_bytes`. Any more comes out of that.
    pub set_aside_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// The GPU's, or for a slice the MIG device's.
    pub uuid: [u8; 16],
    pub name: String,
    /// In a grant, what the lease has of the device's own memory.
    pub memory_bytes: u64,
    /// The full name of the profile, if this is a MIG device.
    pub slice: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub name: String,
    pub devices: Vec<Device>,
    pub free: usize,
    /// Of CUDA, cuBLAS and cuDNN, each as 10,000 × major + 100 × minor + patch, or 0 for none.
    pub versions: [u32; 3],
    /// The first GPU's multiprocessors, once the node has had a context on it.
    pub sms: Option<u32>,
    /// The slices that the first GPU can be leased as: those that the node can make, and those that exist.
    pub profiles: Vec<Profile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub sms: u32,
    pub memory_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// At least one. The program's devices are numbered through them in order.
    pub parts: Vec<Part>,
    /// The newest CUDA that the node's driver supports, as `cuDriverGetVersion` counts.
    pub driver_version: i32,
    pub software: bool,
    /// Present if the node allows this lease the direct route.
    pub direct: Option<Driver>,
}

impl Grant {
    pub fn devices(&self) -> Vec<Device> {
        self.parts.iter().flat_map(|part| part.devices.clone()).collect()
    }
}

/// Devices that one worker drives: a lease's whole or shared GPUs on one node, or one MIG device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub key: LeaseKey,
    pub devices: Vec<Device>,
}

/// How a process on the node's machine loads the node's driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Driver {
    pub library: PathBuf,
    /// The value of `GPUPOOL_SOFT_CONFIG`, for the software device.
    pub soft_config: Option<PathBuf>,
}

/// The secret of one part of a lease. Only values derived from it are shown when attaching, so a process that
/// takes over the local socket's name cannot pass for the node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeaseKey(Secret);

impl From<Secret> for LeaseKey {
    fn from(secret: Secret) -> Self {
        Self(secret)
    }
}

impl LeaseKey {
    pub fn random() -> Result<Self, LinkError> {
        Secret::random().map(Self)
    }

    pub fn client_proof(&self) -> Secret {
        self.0.derive("client")
    }

    pub fn node_proof(&self) -> Secret {
        self.0.derive("node")
    }

    /// The abstract Unix socket on which the node takes this lease's local clients.
    pub fn socket_name(&self) -> String {
        format!("gpupool-{}", self.0.public_name("socket"))
    }
}

/// How the client and its new worker meet, once the node has stepped aside.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    /// The client's first message to the worker.
    pub secret: Secret,
    /// On `tcp`, the worker's own certificate, for a second TLS session on the same socket.
    pub fingerprint: Option<Fingerprint>,
}
