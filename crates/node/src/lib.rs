//! One machine's devices, the leases on them and the workers that serve those leases.
//!
//! It must not know what a CUDA call does, and it is never on a program's data path. It asks whether
//! a device is software only to choose the driver, to know whether MIG is its own to change, and to tell `run`.

#![deny(unsafe_code)]

mod accounts;
mod crew;
mod door;
mod error;
mod front;
mod gpus;
mod helper;
mod images;
mod installation;
mod inventory;
pub mod isolation;
mod lease;
mod ledger;
mod listener;
mod lookout;
#[allow(unsafe_code, reason = "it loads libraries")]
pub mod math;
mod member;
mod mig;
pub mod monitor;
mod mps;
mod node;
#[allow(unsafe_code, reason = "it calls drivers")]
pub mod nvml;
mod offer;
#[allow(unsafe_code, reason = "it loads drivers")]
pub mod probe;
mod roster;
mod server;
mod sight;
mod state;
mod upkeep;
pub mod visible;

pub use error::Error;
pub use front::{Front, Library};
pub use images::ImageCache;
pub use installation::Installation;
pub use inventory::{Inventory, SOFT_CONFIG, Software};
pub use lease::Lease;
pub use member::Member;
pub use node::{Node, Policy, Settings, Sharing, host_memory};
pub use server::Server;
pub use state::{Credentials, State};
