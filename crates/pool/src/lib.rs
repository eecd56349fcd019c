//! What is said to a manager and what it answers, and a client that says it.
//!
//! It must not know how a manager decides, or how a node carries a decision out.

#![forbid(unsafe_code)]

mod admin;
mod client;
mod connection;
mod error;
pub mod granted;
mod id;
mod lease;
mod membership;
mod node;
mod reservation;
pub mod simulated;
mod status;

use std::fs;
use std::os::unix::fs::MetadataExt;

pub use admin::{
    Caller, CreatedToken, NewToken, Quota, QuotaChange, Role, Settings, SettingsChange, TokenInfo,
    Usage, UsageQuery, UsageRecord, UserUsage,
};
pub use client::Client;
pub use connection::{Connection, Url};
pub use error::{Code, Error, Problem};
pub use hyper::Method;
pub use id::{Id, Uuid};
pub use lease::{
    Cause, Demand, Device, Direct, Ending, Holder, Lease, LeaseRequest, LeaseState, Part, Waiting,
    Warning,
};
pub use membership::Membership;
pub use node::{
    Claim, DeviceReport, Gpu, Heartbeat, Holding, HoldingState, Inventory, NodeIdentity, Order,
    OrderedPart, Orders, Peer, Report, Revision,
};
pub use reservation::{Reservation, Reserved, ReservedDevice};
pub use status::{
    DeviceState, DeviceStatus, LeaseStatus, NodeState, NodeStatus, Sample, Status, StatusQuery,
    Tenant,
};

/// The port of a URL that names none.
pub const DEFAULT_PORT: u16 = 7471;

/// The longest that a manager keeps a request waiting for news.
pub const LONGEST_POLL: std::time::Duration = std::time::Duration::from_secs(3);

/// This process's boot and network namespace. Processes that have the same can share memory and local sockets.
pub fn this_machine() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{}/{}", boot.trim(), fs::metadata("/proc/self/ns/net").ok()?.ino()))
}
