//! The Container Device Interface spec that leads a container to its lease. A pure decision.

use std::time::Duration;

use gpupool_pool::Part;
use gpupool_pool::granted::{Granted, Route};
use gpupool_wire::Ticket;
use serde_json::{Value, json};

use super::libraries::Libraries;
use crate::DRIVER;

/// The first in which a device's name may begin with a digit.
const VERSION: &str = "0.5.0";
/// NVIDIA's images have it in `LD_LIBRARY_PATH`. A spec could only replace that variable, and not add to it.
const MOUNT_POINT: &str = "/usr/local/nvidia/lib64";
/// How long a worker may be silent.
const TIMEOUT: Duration = Duration::from_secs(10);

fn kind() -> String {
    format!("{DRIVER}/claim")
}

/// What kubelet passes on to the container engine for the order's device of this number.
pub fn id(key: &str, number: usize) -> String {
    format!("{}={key}-{number}", kind())
}

/// `libraries` are those for real GPUs and those for software devices.
pub fn spec(key: &str, parts: &[Part], libraries: &[Libraries; 2]) -> Value {
    let granted = Granted::by_a_pool(parts.into());
    let libraries = &libraries[usize::from(granted.software)];
    // A pod has a network namespace of its own, so no node is near enough for shared memory.
    let mut ticket = granted.ticket(&vec![Route::Tcp; parts.len()], TIMEOUT);
    // Containers that each name a request may be the ranks of one job.
    ticket.reaches_hidden_parts = true;
    let preload =
        Vec::from_iter(libraries.preloaded.iter().map(|it| format!("{MOUNT_POINT}/{it}")));
    let device = |(number, uuid)| {
        let variable = format!("{}=1", Ticket::device_variable(&uuid));
        json!({"name": format!("{key}-{number}"), "containerEdits": {"env": [variable]}})
    };
    json!({
        "cdiVersion": VERSION,
        "kind": kind(),
        "devices": Vec::from_iter(ticket.devices().into_iter().enumerate().map(device)),
        "containerEdits": {
            "env": [
                format!("{}={ticket}", Ticket::VARIABLE),
                format!("LD_PRELOAD={}", preload.join(":")),
            ],
            "mounts": [{
                "hostPath": libraries.folder.to_string_lossy(),
                "containerPath": MOUNT_POINT,
                "options": ["bind", "ro", "nosuid", "nodev"],
            }],
        },
    })
}

#[cfg(test)]
pub mod tests {
    use gpupool_pool::{Device, Uuid};
    use gpupool_wire::control::LeaseKey;
    use gpupool_wire::{Endpoint, Fingerprint};

    use super::*;

    pub fn part(devices: &[u8], software: bool) -> Part {
        let device = |&byte| Device {
            uuid: Uuid([byte; 16]),
            name: "GPU".into(),
            memory_bytes: 1,
            slice: None,
        };
        Part {
            node: "a".into(),
            address: "a:7470".into(),
            fingerprint: Fingerprint::from_bytes([0; 32]),
            key: LeaseKey::random().unwrap(),
            devices: devices.iter().map(device).collect(),
            driver_version: 13_000,
            software,
            direct: None,
        }
    }

    #[test]
    fn each_device_grants_itself_and_any_brings_the_lease_and_the_libraries() {
        let libraries = ["/real", "/soft"].map(|folder| Libraries {
            folder: folder.into(),
            preloaded: vec!["a".into(), "b".into()],
        });
        let parts = [part(&[1, 2], false), part(&[3], false)];
        let real = spec("key", &parts, &libraries);
        let (kind, last) = (real["kind"].as_str().unwrap(), &real["devices"][2]);
        assert_eq!(format!("{kind}={}", last["name"].as_str().unwrap()), id("key", 2));
        assert_eq!(
            last["containerEdits"]["env"][0],
            format!("GPUPOOL_DEVICE_{}=1", "03".repeat(16))
        );

        let edits = &real["containerEdits"];
        assert_eq!(edits["env"][1], format!("LD_PRELOAD={MOUNT_POINT}/a:{MOUNT_POINT}/b"));
        let ticket = edits["env"][0].as_str().unwrap().strip_prefix("GPUPOOL_LEASE=").unwrap();
        let second = ticket.parse::<Ticket>().unwrap().parts()[1].clone();
        assert!(second.key == parts[1].key && matches!(second.endpoint, Endpoint::Tcp { .. }));
        assert_eq!(edits["mounts"][0]["hostPath"], "/real");
        let soft = spec("key", &[part(&[1], true)], &libraries);
        assert_eq!(soft["containerEdits"]["mounts"][0]["hostPath"], "/soft");
    }
}
