//! The parts of a ResourceClaim that the driver reads.
//!
//! The API server keeps some of a claim's JSON as its owner wrote it, and takes JSON that our parser refuses. One such
//! claim would make the whole cluster's list unreadable, so that JSON is passed over, or kept as text.

use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::{Metadata, NamespaceResourceScope, Resource};
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

#[derive(Clone, Debug, Deserialize)]
pub struct Claim {
    #[serde(deserialize_with = "identity")]
    metadata: ObjectMeta,
    spec: Option<WithDevices>,
    status: Option<Status>,
}

#[derive(Clone, Debug, Deserialize)]
struct Status {
    allocation: Option<WithDevices>,
}

#[derive(Clone, Debug, Deserialize)]
struct WithDevices {
    devices: Option<Devices>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Devices {
    /// Only an allocation has them.
    pub results: Option<Vec<Chosen>>,
    pub config: Option<Vec<Configuration>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Chosen {
    pub request: String,
    pub driver: String,
    pub pool: String,
    pub device: String,
    pub admin_access: Option<bool>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Configuration {
    pub source: Option<String>,
    pub requests: Option<Vec<String>>,
    pub opaque: Option<Opaque>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Opaque {
    pub driver: String,
    pub parameters: Box<RawValue>,
}

impl Claim {
    pub fn requested(&self) -> Option<&Devices> {
        self.spec.as_ref()?.devices.as_ref()
    }

    pub fn allocated(&self) -> Option<&Devices> {
        self.status.as_ref()?.allocation.as_ref()?.devices.as_ref()
    }
}

/// `managedFields` is such JSON too.
fn identity<'a, D: Deserializer<'a>>(from: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    struct Identity {
        namespace: Option<String>,
        name: Option<String>,
        uid: Option<String>,
    }
    let Identity { namespace, name, uid } = Identity::deserialize(from)?;
    Ok(ObjectMeta { namespace, name, uid, ..ObjectMeta::default() })
}

impl Resource for Claim {
    const API_VERSION: &str = ResourceClaim::API_VERSION;
    const GROUP: &str = ResourceClaim::GROUP;
    const KIND: &str = ResourceClaim::KIND;
    const VERSION: &str = ResourceClaim::VERSION;
    const URL_PATH_SEGMENT: &str = ResourceClaim::URL_PATH_SEGMENT;
    type Scope = NamespaceResourceScope;
}

impl Metadata for Claim {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
