//! What `gpupool run` tells the program's processes, and how each of them reaches a worker.

use std::ffi::{OsStr, OsString};
use std::str::FromStr;
use std::time::Duration;
use std::{env, fmt, fs};

use serde::{Deserialize, Serialize};

use crate::control::{LeaseKey, Reply, Request, TIMEOUTS};
use crate::observation::Observation;
use crate::{Channel, Fingerprint, Link, LinkError, PROTOCOL_VERSION, Process, shm, tcp, tls};

/// The most parts that a lease may have.
pub const MAX_PARTS: usize = 64;
const DEVICE_PREFIX: &str = "GPUPOOL_DEVICE_";

/// The way to the workers of one part of a lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Endpoint {
    Shm,
    Tcp {
        address: String,
        fingerprint: Fingerprint,
    },
    /// `Shm` for a process in the place where [`Endpoint::near`] was called, and `Tcp` for any other.
    Near {
        place: String,
        address: String,
        fingerprint: Fingerprint,
    },
}

impl Endpoint {
    /// The way to a node on this machine, for a ticket that may be carried to others.
    pub fn near(address: String, fingerprint: Fingerprint) -> Self {
        Self::Near { place: place(), address, fingerprint }
    }

    pub(crate) fn connect(&self, key: &LeaseKey, timeout: Duration) -> Result<Channel, LinkError> {
        let remote = match self {
            Self::Shm => None,
            // Elsewhere anyone could hold the local socket's name, and would be shown the proof.
            Self::Near { place: there, .. } if *there == place() => None,
            Self::Tcp { address, fingerprint } | Self::Near { address, fingerprint, .. } => {
                Some((address, *fingerprint))
            }
        };
        match remote {
            Some((address, fingerprint)) => Ok(Channel::connect(address, fingerprint, timeout)?.0),
            None => Channel::connect_locally(&key.socket_name(), timeout),
        }
    }

    fn reach(
        &self,
        key: &LeaseKey,
        request: &Request,
        timeout: Duration,
    ) -> Result<(Link, u32), LinkError> {
        let mut channel = self.connect(key, timeout)?;
        let (worker, handover) = match channel.ask(request)? {
            Reply::Attached { proof, worker, handover } if proof == key.node_proof() => {
                (worker, handover)
            }
            other => return Err(other.unexpected()),
        };
        if let Some(fingerprint) = handover.fingerprint {
            channel.start_tls(tls::client_session(fingerprint)?)?;
        }
        channel.send(&handover.secret)?;
        match channel.tls {
            Some(tls) => Ok((tcp::link(channel.socket, tls), worker)),
            None => Ok((shm::join(channel.socket, channel.deadline)?, worker)),
        }
    }

    fn join(&self, key: &LeaseKey, worker: u32, timeout: Duration) -> Result<Link, LinkError> {
        let request = Request::Join { proof: key.client_proof(), worker };
        self.reach(key, &request, timeout).map(|(link, _)| link)
    }
}

/// Names this machine and network namespace, which is as far as a local socket reaches.
fn place() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {}", boot.trim(), namespace.display())
}

/// Devices of a lease that one worker drives: those of one node, or one MIG instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub endpoint: Endpoint,
    pub key: LeaseKey,
    /// Their UUIDs.
    pub devices: Vec<[u8; 16]>,
    /// The newest CUDA that the node's driver supports, as `cuDriverGetVersion` counts.
    pub driver_version: i32,
}

impl Part {
    /// Has the node start a worker for this process, and returns the link to it and its number.
    pub fn attach(&self, timeout: Duration) -> Result<(Link, u32), LinkError> {
        let request = Request::Attach { proof: self.key.client_proof(), process: Process::this() };
        self.endpoint.reach(&self.key, &request, timeout)
    }

    /// Opens a further link to a worker.
    pub fn join(&self, worker: u32, timeout: Duration) -> Result<Link, LinkError> {
        self.endpoint.join(&self.key, worker, timeout)
    }
}

/// How a worker reaches the workers of a part of its lease. It comes from the node, never from a client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub endpoint: Endpoint,
    pub key: LeaseKey,
}

impl Peer {
    pub fn join(&self, worker: u32, timeout: Duration) -> Result<Link, LinkError> {
        self.endpoint.join(&self.key, worker, timeout)
    }
}

/// The right to start workers under one lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    parts: Vec<Part>,
    timeout: Duration,
    pub observation: Observation,
    /// Whether a process has workers on the parts whose devices are all hidden from it too, to reach its peers' memory.
    pub reaches_hidden_parts: bool,
    /// The devices that this process's environment grants it, unless that is all of them.
    #[serde(skip)]
    granted: Vec<[u8; 16]>,
}

impl Ticket {
    /// The environment variable that holds a ticket's text.
    pub const VARIABLE: &str = "GPUPOOL_LEASE";

    pub fn new(parts: Vec<Part>, timeout: Duration) -> Self {
        let (observation, granted) = (Observation::default(), Vec::new());
        Self { parts, timeout, observation, reaches_hidden_parts: false, granted }
    }

    /// The name of a variable that grants a process one of its lease's devices. With none set, it has them all.
    ///
    /// A container's environment is the union of what each of its devices sets, so no one variable could list them.
    pub fn device_variable(uuid: &[u8; 16]) -> String {
        format!("{DEVICE_PREFIX}{}", hex::encode(uuid))
    }

    /// Those that are set in this process.
    pub fn device_variables() -> impl Iterator<Item = OsString> {
        env::vars_os().map(|(name, _)| name).filter(|name| device_of(name).is_some())
    }

    /// This process's ticket, or `None` if it is not under `gpupool run`.
    pub fn from_env() -> Result<Option<Self>, LinkError> {
        let text = env::var_os(Self::VARIABLE).filter(|text| !text.is_empty());
        let Some(text) = text else { return Ok(None) };
        let mut ticket: Self = text.to_string_lossy().parse()?;
        ticket.granted.extend(Self::device_variables().filter_map(|name| device_of(&name)));
        let devices = ticket.devices();
        if ticket.granted.iter().any(|device| !devices.contains(device)) {
            let why = "this container has devices of two claims, and a program can use only one \
                       lease; ask for them all in one claim";
            return Err(LinkError::invalid(Self::VARIABLE, why));
        }
        Ok(Some(ticket))
    }

    /// Whether this process has one of [`Self::devices`]. `CUDA_VISIBLE_DEVICES` chooses among those that it has.
    pub fn grants(&self, device: &[u8; 16]) -> bool {
        self.granted.is_empty() || self.granted.contains(device)
    }

    /// How long a worker may be silent before it counts as lost.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The UUIDs of the lease's devices, part after part, which is how a program numbers them.
    pub fn devices(&self) -> Vec<[u8; 16]> {
        self.parts.iter().flat_map(|part| &part.devices).copied().collect()
    }

    /// The newest CUDA that every node's driver supports, as `cuDriverGetVersion` counts.
    pub fn driver_version(&self) -> i32 {
        self.parts.iter().map(|part| part.driver_version).min().unwrap_or_default()
    }
}

fn device_of(variable: &OsStr) -> Option<[u8; 16]> {
    hex::FromHex::from_hex(variable.to_str()?.strip_prefix(DEVICE_PREFIX)?).ok()
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = postcard::to_stdvec(self).map_err(|_| fmt::Error)?;
        write!(f, "{PROTOCOL_VERSION}.{}", hex::encode(bytes))
    }
}

impl FromStr for Ticket {
    type Err = LinkError;

    fn from_str(text: &str) -> Result<Self, LinkError> {
        let malformed = || LinkError::invalid(Self::VARIABLE, "only `gpupool run` should set it");
        let (version, digits) = text.split_once('.').ok_or_else(malformed)?;
        let (ours, theirs) = (PROTOCOL_VERSION, version.parse().map_err(|_| malformed())?);
        if ours != theirs {
            return Err(LinkError::VersionMismatch { ours, theirs });
        }
        hex::decode(digits)
            .ok()
            .and_then(|bytes| postcard::from_bytes::<Self>(&bytes).ok())
            .filter(|ticket| TIMEOUTS.contains(&ticket.timeout))
            .filter(|ticket| (1..=MAX_PARTS).contains(&ticket.parts.len()))
            .ok_or_else(malformed)
    }
}
