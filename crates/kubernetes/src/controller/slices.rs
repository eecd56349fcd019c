//! The ResourceSlices that stand for the reserved devices. A pure decision.
//!
//! Each node of the pool is one of Kubernetes' pools, which the scheduler fills in turn.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpupool_pool::ReservedDevice;
use k8s_openapi::api::resource::v1::{
    Device, DeviceAttribute, DeviceCapacity, ResourcePool, ResourceSlice, ResourceSliceSpec,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;
use kube::api::ObjectMeta;

use crate::{DRIVER, digest};

/// The API server's limits.
const DEVICES_IN_A_SLICE: usize = 128;
const LONGEST_ATTRIBUTE: usize = 64;
const LONGEST_LABEL: usize = 63;

#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub write: Vec<ResourceSlice>,
    pub delete: Vec<String>,
}

pub fn changes(devices: &[ReservedDevice], existing: &[Arc<ResourceSlice>]) -> Changes {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for reserved in devices.iter().filter(|device| device.withdrawn.is_none()) {
        nodes.entry(&reserved.node).or_default().push(device(reserved));
    }
    let mut existing = BTreeMap::from_iter(existing.iter().map(|it| (it.name_any(), it)));
    let mut write = Vec::new();
    for (node, devices) in nodes {
        let pool = pool_name(node);
        let chunks = devices.chunks(DEVICES_IN_A_SLICE);
        let names = (0..chunks.len()).map(|number| format!("{pool}.{number}.{DRIVER}"));
        let found = Vec::from_iter(names.map(|name| (existing.remove(&name), name)));
        let generations =
            found.iter().flat_map(|(old, _)| *old).map(|old| old.spec.pool.generation);
        let mut pool = ResourcePool {
            name: pool,
            generation: generations.max().unwrap_or(0),
            resource_slice_count: chunks.len().try_into().unwrap_or(i64::MAX),
        };
        let spec = |pool: &ResourcePool, devices: &[Device]| ResourceSliceSpec {
            driver: DRIVER.into(),
            all_nodes: Some(true),
            pool: pool.clone(),
            devices: Some(devices.into()),
            ..ResourceSliceSpec::default()
        };
        let mut pairs = found.iter().zip(chunks.clone());
        if pairs.all(|((old, _), chunk)| old.is_some_and(|old| old.spec == spec(&pool, chunk))) {
            continue;
        }
        // The scheduler reads a pool as of one generation, so all of its slices move on together.
        pool.generation += 1;
        write.extend(found.into_iter().zip(chunks).map(|((old, name), chunk)| {
            let new = ObjectMeta { name: Some(name), ..ObjectMeta::default() };
            let metadata = old.map_or(new, |old| old.metadata.clone());
            ResourceSlice { metadata, spec: spec(&pool, chunk) }
        }));
    }
    Changes { write, delete: existing.into_keys().collect() }
}

/// A node's name may be any text, and a pool's must be a DNS name.
fn pool_name(node: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let label = String::from_iter(node.chars().map(plain));
    match label.trim_matches('-') {
        label if label == node && label.len() <= LONGEST_LABEL => label.into(),
        label => format!("{label:.40}-{:.12}", digest([node])).trim_start_matches('-').into(),
    }
}

fn device(device: &ReservedDevice) -> Device {
    let none = DeviceAttribute::default;
    let text = |text: &str| DeviceAttribute {
        string: Some(text[..text.floor_char_boundary(LONGEST_ATTRIBUTE)].into()),
        ..none()
    };
    let cuda = format!("{}.{}.0", device.driver_version / 1000, device.driver_version % 1000 / 10);
    // A selector fails on a device that lacks an attribute which it reads, so each has them all.
    let attributes = [
        ("node", text(&device.node)),
        ("index", DeviceAttribute { int: Some(device.index.into()), ..none() }),
        ("uuid", text(&device.uuid.to_string())),
        ("model", text(&device.model)),
        ("slice", text(device.slice.as_deref().unwrap_or_default())),
        ("software", DeviceAttribute { bool: Some(device.software), ..none() }),
        ("cuda", DeviceAttribute { version: Some(cuda), ..none() }),
    ];
    let memory = DeviceCapacity { value: quantity(device.memory_bytes), request_policy: None };
    Device {
        name: device.name.clone(),
        attributes: Some(attributes.into_iter().map(|(name, it)| (name.into(), it)).collect()),
        capacity: Some([("memory".into(), memory)].into()),
        ..Device::default()
    }
}

/// Whole mebibytes, spelled as the API server would, so that what was written compares equal to what is read.
fn quantity(bytes: u64) -> Quantity {
    let mut amount = bytes >> 20;
    for unit in ["Mi", "Gi", "Ti", "Pi"] {
        if !amount.is_multiple_of(1024) {
            return Quantity(format!("{amount}{unit}"));
        }
        amount /= 1024;
    }
    Quantity("0".into())
}

#[cfg(test)]
mod tests {
    use gpupool_pool::Uuid;

    use super::*;

    fn reserved(node: &str, count: u32) -> Vec<ReservedDevice> {
        let device = |index| ReservedDevice {
            name: format!("gpu-{index}"),
            node: node.into(),
            index,
            uuid: Uuid([0; 16]),
            model: format!("x{}", "é".repeat(100)),
            memory_bytes: 80 << 30,
            slice: None,
            software: false,
            driver_version: 12_080,
            withdrawn: None,
        };
        (0..count).map(device).collect()
    }

    fn shape(changes: &Changes) -> Vec<(i64, i64, usize)> {
        let specs = changes.write.iter().map(|slice| &slice.spec);
        let count = |spec: &ResourceSliceSpec| spec.devices.as_ref().unwrap().len();
        specs.map(|it| (it.pool.generation, it.pool.resource_slice_count, count(it))).collect()
    }

    #[test]
    fn a_pools_slices_change_together_and_only_when_its_devices_do() {
        let mut devices = reserved("a", 130);
        let first = changes(&devices, &[]);
        assert_eq!(shape(&first), [(1, 2, 128), (1, 2, 2)]);
        let mut existing = Vec::from_iter(first.write.into_iter().map(Arc::new));
        assert_eq!(changes(&devices, &existing), Changes::default());

        devices[129].withdrawn = Some("it has failed".into());
        let second = changes(&devices, &existing);
        assert_eq!(shape(&second), [(2, 2, 128), (2, 2, 1)]);
        existing[1] = Arc::new(second.write[1].clone());
        assert_eq!(shape(&changes(&devices, &existing)), [(3, 2, 128), (3, 2, 1)]);

        let fewer = changes(&devices[..3], &existing);
        assert_eq!((shape(&fewer), fewer.delete), (vec![(2, 1, 3)], vec![existing[1].name_any()]));
        assert_eq!(changes(&[], &existing).delete.len(), 2);
    }

    #[test]
    fn names_and_values_are_such_as_the_api_server_takes() {
        assert_eq!(pool_name("gpu-1"), "gpu-1");
        let names = ["GPU 1", "gpu.1", "-", "ж", &"x".repeat(64)].map(pool_name);
        assert!(names[0].starts_with("gpu-1-") && names[0] != names[1]);
        assert!(names.iter().all(|it| (12..=63).contains(&it.len()) && !it.starts_with('-')));
        let sizes = [80 << 30, (9984 << 20) + 5, 1 << 50, 5].map(|bytes| quantity(bytes).0);
        assert_eq!(sizes, ["80Gi", "9984Mi", "1Pi", "0"]);
        let attributes = device(&reserved("a", 1)[0]).attributes.unwrap();
        assert_eq!(attributes["model"].string.as_ref().unwrap().len(), 63);
        assert_eq!(attributes["cuda"].version.as_deref(), Some("12.8.0"));
    }
}
