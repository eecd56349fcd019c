//! A lease as its holder sees it, whether a private node, a named one or a pool granted it.

use std::time::Duration;

use gpupool_wire::control::{Device, Driver, Grant, LeaseKey};
use gpupool_wire::{Channel, Endpoint, Fingerprint, Ticket};
use serde::{Deserialize, Serialize};

/// How a program's calls reach the workers of one part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Shm,
    Tcp,
}

#[derive(Serialize, Deserialize)]
pub struct Granted {
    pub parts: Vec<Part>,
    pub software: bool,
    /// Present if the lease may take the direct route.
    pub direct: Option<Driver>,
}

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub key: LeaseKey,
    pub devices: Vec<Device>,
    pub driver_version: i32,
    /// A private node has none, unless the route is `tcp`.
    pub port: Option<Port>,
}

/// Where a node listens, and how it is recognised.
#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub address: String,
    pub fingerprint: Fingerprint,
}

impl Granted {
    pub fn by_one_node(grant: Grant, port: Option<&Port>) -> Self {
        let Grant { parts, driver_version, software, direct } = grant;
        let parts = parts.into_iter().map(|part| Part {
            key: part.key,
            devices: part.devices,
            driver_version,
            port: port.cloned(),
        });
        Self { parts: parts.collect(), software, direct }
    }

    pub fn by_a_pool(parts: Vec<crate::Part>) -> Self {
        let software = parts.iter().any(|part| part.software);
        let direct = parts.first().and_then(|part| part.direct.clone());
        let direct = direct.map(|it| Driver { library: it.library, soft_config: it.soft_config });
        let device = |it: crate::Device| Device {
            uuid: it.uuid.0,
            name: it.name,
            memory_bytes: it.memory_bytes,
            slice: it.slice,
        };
        let parts = parts.into_iter().map(|part| Part {
            key: part.key,
            devices: part.devices.into_iter().map(device).collect(),
            driver_version: part.driver_version,
            port: Some(Port { address: part.address, fingerprint: part.fingerprint }),
        });
        Self { parts: parts.collect(), software, direct }
    }

    pub fn devices(&self) -> Vec<Device> {
        self.parts.iter().flat_map(|part| part.devices.clone()).collect()
    }

    /// `routes` has one for each part.
    pub fn ticket(&self, routes: &[Route], timeout: Duration) -> Ticket {
        let parts = self.parts.iter().zip(routes).map(|(part, route)| gpupool_wire::Part {
            endpoint: match (part.port.clone(), route) {
                (None, _) => Endpoint::Shm,
                // Ranks that `mpirun` starts on other hosts carry the same ticket.
                (Some(port), Route::Shm) => Endpoint::near(port.address, port.fingerprint),
                (Some(Port { address, fingerprint }), Route::Tcp) => {
                    Endpoint::Tcp { address, fingerprint }
                }
            },
            key: part.key.clone(),
            devices: part.devices.iter().map(|device| device.uuid).collect(),
            driver_version: part.driver_version,
        });
        Ticket::new(parts.collect(), timeout)
    }
}

impl Part {
    /// Whether its node is on this machine and in this network namespace.
    pub fn is_local(&self, timeout: Duration) -> bool {
        self.port.is_none() || Channel::connect_locally(&self.key.socket_name(), timeout).is_ok()
    }
}
