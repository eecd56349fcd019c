//! Which replica leads, settled through a Lease of `coordination.k8s.io`.
//!
//! A replica times another's silence on its own clock, so clocks need not agree.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::{sleep, timeout, timeout_at};

use crate::Failure;

/// The manifests make it, so that the controller needs no right to make Leases.
const LEASE: &str = "gpupool-controller";
const TERM_SECONDS: u8 = 15;
const TERM: Duration = Duration::from_secs(TERM_SECONDS as u64);
/// A leader that cannot renew stops well before another may start.
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);
const BETWEEN_TRIES: Duration = Duration::from_secs(2);
const LONGEST_TRY: Duration = Duration::from_secs(4);

pub struct Election<'a> {
    api: Api<Lease>,
    name: &'a str,
}

/// What the Lease said, and since when.
type Seen = Option<(LeaseSpec, Instant)>;

impl<'a> Election<'a> {
    pub fn new(client: &Client, name: &'a str) -> Self {
        Self { api: Api::default_namespaced(client.clone()), name }
    }

    /// Returns once this replica leads.
    pub async fn win(&self) {
        let (mut seen, mut said) = (None, String::new());
        loop {
            let words = match self.stand(&mut seen).await {
                Ok(None) => return tracing::info!(name = self.name, "leading"),
                Ok(Some(leader)) => format!("standing by while {leader} leads"),
                Err(error) => format!("cannot stand for leader: {error}; trying again"),
            };
            if words != said {
                tracing::info!("{words}");
                said = words;
            }
            sleep(BETWEEN_TRIES).await;
        }
    }

    /// Returns once this replica can no longer be sure that it leads.
    pub async fn keep(&self) {
        let mut renewed = Instant::now();
        let why = loop {
            sleep(BETWEEN_TRIES).await;
            let began = Instant::now();
            match timeout_at((renewed + GIVE_UP_AFTER).into(), self.stand(&mut None)).await {
                Ok(Ok(None)) => renewed = began,
                Ok(Ok(Some(leader))) => break format!("{leader} has taken over"),
                Ok(Err(error)) if renewed.elapsed() > GIVE_UP_AFTER => break error.to_string(),
                Ok(Err(error)) => tracing::warn!("cannot renew the lead: {error}"),
                Err(_) => break "it could not be renewed in time".into(),
            }
        };
        tracing::warn!("no longer leading: {why}");
    }

    /// Lets another take over without waiting.
    pub async fn resign(&self) {
        let resign = async {
            let mut lease = self.api.get(LEASE).await?;
            let holder = &mut lease.spec.get_or_insert_default().holder_identity;
            if holder.take_if(|holder| holder == self.name).is_some() {
                self.api.replace(LEASE, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        let _ = timeout(LONGEST_TRY, resign).await;
    }

    /// Takes or renews the lead, or else returns who has it.
    async fn stand(&self, seen: &mut Seen) -> Result<Option<String>, Failure> {
        let stand = async {
            let mut lease = self.api.get(LEASE).await?;
            let spec = lease.spec.get_or_insert_default();
            if let Some(leader) = rival(spec, self.name, seen, Instant::now()) {
                return Ok(Some(leader));
            }
            let now = MicroTime(Timestamp::now());
            if spec.holder_identity.replace(self.name.into()).as_deref() != Some(self.name) {
                spec.acquire_time = Some(now.clone());
                spec.lease_transitions =
                    Some(spec.lease_transitions.map_or(0, |it| it.saturating_add(1)));
            }
            (spec.renew_time, spec.lease_duration_seconds) = (Some(now), Some(TERM_SECONDS.into()));
            // Of two that got this far, the API server accepts only the first.
            self.api.replace(LEASE, &PostParams::default(), &lease).await?;
            Ok(None)
        };
        timeout(LONGEST_TRY, stand).await.map_err(|_| "the API server is not answering")?
    }
}

/// Another replica that holds the Lease and has not been silent for a whole term.
fn rival(spec: &LeaseSpec, name: &str, seen: &mut Seen, now: Instant) -> Option<String> {
    seen.take_if(|(earlier, _)| earlier != spec);
    let (_, since) = seen.get_or_insert_with(|| (spec.clone(), now));
    let holder = spec.holder_identity.clone().filter(|it| !it.is_empty() && it != name);
    holder.filter(|_| now - *since < TERM)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leader_is_deposed_only_after_a_whole_term_of_silence() {
        let renewed_at = |second| LeaseSpec {
            holder_identity: Some("one".into()),
            renew_time: Some(MicroTime(Timestamp::from_second(second).unwrap())),
            ..LeaseSpec::default()
        };
        let (start, seen) = (Instant::now(), &mut None);
        assert_eq!(rival(&LeaseSpec::default(), "two", seen, start), None);
        assert_eq!(rival(&renewed_at(1), "one", seen, start), None);
        assert_eq!(rival(&renewed_at(1), "two", seen, start), Some("one".into()));
        assert_eq!(rival(&renewed_at(2), "two", seen, start + TERM), Some("one".into()));
        assert_eq!(rival(&renewed_at(2), "two", seen, start + 2 * TERM), None);
    }
}
