//! The software device: a CUDA driver and NVML library whose GPUs are the host's own cores and
//! memory.
//!
//! It follows NVIDIA's documentation strictly, inconvenient parts included, so that code which
//! works here works on hardware. It knows nothing of nodes, workers, leases or transports, and no
//! crate links it: it is loaded by path.

mod accounts;
mod activity;
mod attributes;
mod bell;
mod calendar;
mod calls;
mod check;
mod config;
mod context;
mod current;
mod driver;
mod engine;
mod faults;
mod graph;
mod green;
mod handles;
mod image;
mod memory;
mod mig;
mod model;
mod module;
mod nvml;
mod pacer;
mod pages;
mod peer_links;
mod pool;
mod routine;
mod share;
mod shared_event;
mod stream;
mod symbol;
mod system;
#[cfg(test)]
mod tests;
mod transfer;
mod watch;
mod words;
mod work;

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
