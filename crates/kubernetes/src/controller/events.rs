//! What the controller tells a claim's owner.

use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::{Api, Resource, ResourceExt};

use super::{Controller, mirror};
use crate::claim::Claim;
use crate::{DRIVER, digest};

/// The API server refuses a longer one.
const LONGEST_NOTE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Leased,
    InvalidClaim,
    LeaseRefused,
    LeaseWaiting,
    LeaseLost,
}

impl Controller {
    /// Telling the same again makes no second event. A failure holds nothing else up.
    pub(super) async fn tell(&self, claim: &Claim, reason: Reason, note: &str) {
        let namespace = claim.namespace().unwrap_or_default();
        let note = &note[..note.floor_char_boundary(LONGEST_NOTE)];
        tracing::info!(namespace, claim = claim.name_any(), ?reason, note);
        let name = format!("gpupool.{}", digest([&*claim.uid().unwrap_or_default(), note]));
        let event = Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            regarding: Some(claim.object_ref(&())),
            type_: Some(if reason == Reason::Leased { "Normal" } else { "Warning" }.into()),
            reason: Some(format!("{reason:?}")),
            note: Some(note.into()),
            action: Some("Lease".into()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(format!("{DRIVER}/controller")),
            reporting_instance: Some(self.name.clone()),
            ..Event::default()
        };
        let events = Api::namespaced(self.client.clone(), &namespace);
        if let Err(error) = mirror::write(&events, &event).await {
            tracing::warn!(namespace, "cannot record an event: {error}");
        }
    }
}
