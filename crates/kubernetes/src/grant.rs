//! How things stand with an order. The controller writes it in a Secret, and the plugin reads it there.
//!
//! So a node of the cluster has no token for the pool, and needs no way to the manager.

use gpupool_pool::{Id, Part};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

pub const SECRET_TYPE: &str = "gpupool.internal/lease";
/// The field's name carries the format's version.
const FIELD: &str = "grant-v1.json";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Grant {
    pub lease: Option<Id>,
    /// Empty until the lease is active.
    pub parts: Vec<Part>,
    /// Why it is not.
    pub problem: Option<String>,
}

/// They have a namespace to themselves, since the plugin may read any Secret there whose name it knows.
pub fn secrets(client: &Client) -> Api<Secret> {
    Api::namespaced(client.clone(), &format!("{}-leases", client.default_namespace()))
}

impl Grant {
    pub fn read(secret: &Secret) -> Result<Self, String> {
        let bytes = secret.data.as_ref().and_then(|data| data.get(FIELD));
        let bytes = bytes.ok_or_else(|| {
            format!("its Secret has no {FIELD}; run one release as the controller and the plugin")
        })?;
        // The parser's own words could quote a key.
        serde_json::from_slice(&bytes.0).map_err(|_| "its Secret is damaged".into())
    }

    /// It is named by the order's key.
    pub fn secret(&self, key: &str) -> Secret {
        let bytes = serde_json::to_vec(self).expect("it has only text for keys");
        Secret {
            metadata: ObjectMeta { name: Some(key.into()), ..ObjectMeta::default() },
            type_: Some(SECRET_TYPE.into()),
            data: Some([(FIELD.into(), ByteString(bytes))].into()),
            ..Secret::default()
        }
    }
}
