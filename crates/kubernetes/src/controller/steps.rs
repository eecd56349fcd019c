//! Carries out the plan's steps.

use std::time::Duration;

use gpupool_pool::{Code, Holder, Id, Lease, LeaseState, Method};

use super::events::Reason;
use super::plan::{Action, Case, Step};
use super::{AFTER_A_FAILURE, Controller, NO_BODY, mirror};
use crate::Failure;
use crate::grant::{self, Grant};

/// The cluster forgets an event after an hour.
const BEFORE_TELLING_AGAIN: Duration = Duration::from_secs(600);

impl Controller {
    /// Returns how long to leave the step's subject alone.
    pub(super) async fn take(&self, step: Step) -> Result<Duration, Failure> {
        match step {
            Step::End(lease) => {
                let path = format!("/v1/leases/{lease}");
                self.manager().call::<()>(Method::DELETE, &path, NO_BODY).await?;
                tracing::info!(%lease, "ended a lease that no claim calls for");
            }
            Step::Forget(name) => mirror::delete(&grant::secrets(&self.client), &name).await?,
            Step::Reject(claim, why) => {
                self.tell(&claim, Reason::InvalidClaim, &why).await;
                return Ok(BEFORE_TELLING_AGAIN);
            }
            Step::Serve(case, Action::Ask) => return self.ask(&case).await,
            Step::Serve(case, Action::Wait(lease, problem)) => {
                if let Some(problem) = &problem {
                    self.tell(&case.claim, Reason::LeaseWaiting, problem).await;
                }
                self.record(&case, Grant { lease: Some(lease), problem, parts: Vec::new() })
                    .await?;
            }
            Step::Serve(case, Action::Explain(lease)) => {
                let problem =
                    format!("lease {lease} has ended: {}", self.ending(&case, lease).await?);
                self.give_up(&case, Reason::LeaseLost, problem).await?;
            }
        }
        Ok(Duration::ZERO)
    }

    async fn ask(&self, case: &Case) -> Result<Duration, Failure> {
        let request = case.order.request();
        let why = match self.manager().call(Method::POST, "/v1/leases", Some(&request)).await {
            Ok(Lease { ended: Some(ending), .. }) => ending.message,
            Ok(Lease { id, state, parts, .. }) => {
                if state == LeaseState::Active {
                    let mut nodes = Vec::from_iter(parts.iter().map(|part| part.node.as_str()));
                    nodes.dedup();
                    let note = format!("lease {id} has its devices, on {}", nodes.join(", "));
                    self.tell(&case.claim, Reason::Leased, &note).await;
                }
                self.record(case, Grant { lease: Some(id), parts, problem: None }).await?;
                return Ok(Duration::ZERO);
            }
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => error.to_string(),
        };
        self.give_up(case, Reason::LeaseRefused, format!("the pool gives it no lease: {why}"))
            .await?;
        Ok(AFTER_A_FAILURE)
    }

    async fn ending(&self, case: &Case, lease: Id) -> Result<String, Failure> {
        let holder = Holder { holder: case.order.key.clone(), ..Holder::default() };
        let path = format!("/v1/leases/{lease}/hold");
        match self.manager().call(Method::POST, &path, Some(&holder)).await {
            Ok(Lease { ended: Some(ending), .. }) => Ok(ending.message),
            Ok(_) => Err(format!("another controller has just taken lease {lease}").into()),
            Err(error) if error.code() == Some(Code::NotFound) => {
                Ok("the manager no longer knows it; `gpupool usage` may say why".into())
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn give_up(&self, case: &Case, reason: Reason, problem: String) -> Result<(), Failure> {
        self.tell(&case.claim, reason, &problem).await;
        self.record(case, Grant { problem: Some(problem), ..Grant::default() }).await
    }

    async fn record(&self, case: &Case, grant: Grant) -> Result<(), Failure> {
        let mut secret = grant.secret(&case.order.key);
        secret.metadata.resource_version.clone_from(&case.secret_version);
        Ok(mirror::write(&grant::secrets(&self.client), &secret).await?)
    }
}
