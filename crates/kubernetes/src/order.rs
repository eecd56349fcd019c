//! The lease that a claim's allocation calls for. A pure decision, which the controller and the plugin share.

use gpupool_pool::{Demand, LeaseRequest};
use kube::ResourceExt;

use crate::claim::{Claim, Opaque};
use crate::parameters::Parameters;
use crate::{DRIVER, digest};

/// A lease's name has 64 characters: this many of its claim's, a `#`, and the rest of its key.
const READABLE: usize = 47;
const OF_THE_KEY: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// It differs between claims, and between two allocations of one claim to different devices.
    pub key: String,
    pub lease_name: String,
    /// In the lease's order.
    pub devices: Vec<Allocated>,
    pub offload_bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allocated {
    /// As the claim's status has it: `REQUEST` or `REQUEST/SUBREQUEST`.
    request: String,
    pub pool: String,
    pub name: String,
}

impl Allocated {
    /// The request by which a container names it.
    pub fn request(&self) -> &str {
        self.request.split('/').next().unwrap_or_default()
    }

    fn is_among(&self, requests: &[String]) -> bool {
        requests.is_empty() || requests.iter().any(|it| *it == self.request || it == self.request())
    }
}

impl Order {
    /// `None` if the claim has none of our devices now. An error is for the claim's owner to read.
    pub fn of(claim: &Claim) -> Result<Option<Self>, String> {
        let Some(allocation) = claim.allocated() else {
            // Its owner need not wait for devices to hear of a mistake.
            let mut given = claim.requested().into_iter().flat_map(|it| it.config.iter().flatten());
            return given.try_for_each(|it| ours(it.opaque.as_ref()).map(drop)).map(|()| None);
        };
        let mut devices = Vec::new();
        for result in allocation.results.iter().flatten().filter(|it| it.driver == DRIVER) {
            if result.admin_access == Some(true) {
                return Err("adminAccess is not supported: a device has one lease at a time".into());
            }
            let (pool, name) = (result.pool.clone(), result.device.clone());
            devices.push(Allocated { request: result.request.clone(), pool, name });
        }
        // A node's whole GPUs, whose names are the shortest, reach each other only if they stand together.
        devices.sort_by(|a, b| (&a.pool, a.name.len()).cmp(&(&b.pool, b.name.len())));

        let mut configuration = Vec::from_iter(allocation.config.iter().flatten());
        configuration.sort_by_key(|it| it.source.as_deref() == Some("FromClaim"));
        let mut offloads = vec![0; devices.len()];
        for entry in configuration {
            let Some(bytes) = ours(entry.opaque.as_ref())?.offload_bytes else { continue };
            let requests = entry.requests.as_deref().unwrap_or_default();
            let each = offloads.iter_mut().zip(&devices);
            each.filter(|(_, device)| device.is_among(requests)).for_each(|(it, _)| *it = bytes);
        }
        let Some(&offload_bytes) = offloads.first() else { return Ok(None) };
        if let Some(other) = offloads.iter().position(|bytes| *bytes != offload_bytes) {
            return Err(format!(
                "the requests {} and {} differ in offload, and a claim has one size for all of its devices",
                devices[0].request, devices[other].request
            ));
        }

        let (uid, offload) = (claim.uid().unwrap_or_default(), offload_bytes.to_string());
        let key = digest([&*uid, &offload].into_iter().chain(devices.iter().map(|it| &*it.name)));
        let readable = format!("{}/{}", claim.namespace().unwrap_or_default(), claim.name_any());
        let lease_name = format!("{readable:.READABLE$}#{key:.OF_THE_KEY$}");
        Ok(Some(Self { key, lease_name, devices, offload_bytes }))
    }

    /// Any controller sends the same, and so finds the lease that another took.
    pub fn request(&self) -> LeaseRequest {
        let gpus = self.devices.len().try_into().unwrap_or(u32::MAX);
        LeaseRequest {
            holder: self.key.clone(),
            demand: Demand { gpus, offload_bytes: self.offload_bytes, ..Demand::default() },
            name: Some(self.lease_name.clone()),
            devices: self.devices.iter().map(|device| device.name.clone()).collect(),
            wait_ms: u64::MAX,
            timeout_ms: None,
        }
    }
}

fn ours(opaque: Option<&Opaque>) -> Result<Parameters, String> {
    let Some(ours) = opaque.filter(|opaque| opaque.driver == DRIVER) else {
        return Ok(Parameters::default());
    };
    let given = serde_json::from_str(ours.parameters.get());
    Parameters::parse(&given.map_err(|why| format!("parameters cannot be read: {why}"))?)
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::parameters::{API_VERSION, KIND};

    /// Each device is `REQUEST POOL NAME`.
    pub fn claim(name: &str, devices: &[&str], config: &[Value]) -> Claim {
        serde_json::from_value(written(name, devices, config)).unwrap()
    }

    /// The claim `x`, which has one device.
    pub fn changed(change: impl Fn(&mut Value)) -> Claim {
        let mut claim = written("x", &["r a g0"], &[]);
        change(&mut claim);
        serde_json::from_value(claim).unwrap()
    }

    fn written(name: &str, devices: &[&str], config: &[Value]) -> Value {
        let results = Vec::from_iter(devices.iter().map(|device| {
            let words = Vec::from_iter(device.split(' '));
            json!({"driver": DRIVER, "request": words[0], "pool": words[1], "device": words[2]})
        }));
        json!({
            "metadata": {"namespace": "team", "name": name, "uid": format!("uid-of-{name}")},
            "spec": {},
            "status": {"allocation": {"devices": {"results": results, "config": config}}},
        })
    }

    pub fn offload(source: &str, requests: &[&str], size: &str) -> Value {
        let parameters = json!({"apiVersion": API_VERSION, "kind": KIND, "offload": size});
        let opaque = json!({"driver": DRIVER, "parameters": parameters});
        json!({"source": source, "requests": requests, "opaque": opaque})
    }

    fn order(name: &str, devices: &[&str], config: &[Value]) -> Order {
        Order::of(&claim(name, devices, config)).unwrap().unwrap()
    }

    #[test]
    fn a_nodes_devices_stand_together_and_its_whole_gpus_first() {
        let order = order("x", &["r b g2", "r a g1-1g-0", "s/t b g0", "r a g3"], &[]);
        assert_eq!(order.request().devices, ["g3", "g1-1g-0", "g2", "g0"]);
        assert_eq!(order.devices[3].request(), "s");
    }

    #[test]
    fn a_name_fits_and_changes_with_the_claim_and_its_devices() {
        let long = "x".repeat(253);
        let names = [(&*long, "r a g0"), (&long[1..], "r a g0"), (&long, "r a g1")]
            .map(|(name, device)| order(name, &[device], &[]).lease_name);
        assert!(names.iter().all(|name| name.len() == 64 && name.starts_with("team/xx")));
        assert!(names[0] != names[1] && names[0] != names[2]);
    }

    /// A release that made another key of the same claim would end every running pod's lease.
    #[test]
    fn a_key_is_the_same_in_every_release() {
        let order =
            order("x", &["r b g2", "r a g1-1g-0", "r a g3"], &[offload("FromClaim", &[], "1Gi")]);
        let hash = blake3::hash(b"uid-of-x\xff1073741824\xffg3\xffg1-1g-0\xffg2\xff").to_hex();
        assert_eq!((&*order.key, order.lease_name), (&hash[..32], format!("team/x#{hash:.16}")));
    }

    #[test]
    fn a_claim_overrides_its_class_and_must_agree_with_itself() {
        let devices = ["r a g0", "s/t a g1"];
        let config = [offload("FromClaim", &["r", "s"], "2Gi"), offload("FromClass", &[], "1Gi")];
        assert_eq!(order("x", &devices, &config).offload_bytes, 2 << 30);
        let foreign =
            json!({"source": "FromClaim", "opaque": {"driver": "other", "parameters": 1}});
        assert_eq!(order("x", &devices, &[foreign]).offload_bytes, 0);
        let why = Order::of(&claim("x", &devices, &[offload("FromClaim", &["s/t"], "1Gi")]));
        assert!(why.unwrap_err().contains("r and s/t differ"));
    }

    #[test]
    fn only_our_own_exclusive_devices_are_ordered() {
        let changed = |change: fn(&mut Value)| {
            Order::of(&changed(|it| {
                change(&mut it["status"]["allocation"]["devices"]["results"][0])
            }))
        };
        assert_eq!(changed(|result| result["driver"] = json!("other")), Ok(None));
        assert!(changed(|result| result["adminAccess"] = json!(true)).is_err());
    }
}
