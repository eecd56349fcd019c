//! What to do about the claims, the leases and the Secrets that there are. A pure decision.

use std::collections::HashMap;
use std::sync::Arc;

use gpupool_pool::{Id, LeaseState, LeaseStatus};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use crate::claim::Claim;
use crate::grant::Grant;
use crate::order::Order;

pub enum Step {
    /// No claim calls for this lease.
    End(Id),
    /// No claim calls for the Secret of this name.
    Forget(String),
    /// The claim cannot be served as it is written.
    Reject(Arc<Claim>, String),
    Serve(Case, Action),
}

pub struct Case {
    pub claim: Arc<Claim>,
    pub order: Order,
    /// The version of its Secret, if it has one.
    pub secret_version: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Ask for the lease, or for the keys of the one that there is.
    Ask,
    /// Record that its lease is not yet active, and what for.
    Wait(Id, Option<String>),
    /// Find out why its lease has gone. Another is asked for after that.
    Explain(Id),
}

impl Step {
    pub fn takes_away(&self) -> bool {
        matches!(self, Self::End(_) | Self::Forget(_))
    }

    pub fn subject(&self) -> String {
        match self {
            Self::End(lease) => format!("lease {lease}"),
            Self::Forget(name) => format!("secret {name}"),
            Self::Reject(claim, why) => format!("claim {}: {why}", claim.uid().unwrap_or_default()),
            Self::Serve(case, _) => case.order.lease_name.clone(),
        }
    }
}

/// Those that take away come first.
pub fn steps(claims: &[Arc<Claim>], leases: &[LeaseStatus], secrets: &[Arc<Secret>]) -> Vec<Step> {
    let mut leases = HashMap::<_, _>::from_iter(leases.iter().map(|it| (it.name.clone(), it)));
    let mut secrets = HashMap::<_, _>::from_iter(secrets.iter().map(|it| (it.name_any(), it)));
    let mut steps = Vec::new();
    for claim in claims {
        match Order::of(claim) {
            Ok(None) => {}
            Ok(Some(order)) => {
                let lease = leases.remove(&Some(order.lease_name.clone()));
                let secret = secrets.remove(&order.key);
                let grant = secret.and_then(|it| Grant::read(it).ok()).unwrap_or_default();
                let secret_version = secret.and_then(|secret| secret.resource_version());
                let case = Case { claim: claim.clone(), order, secret_version };
                steps.extend(action(lease, &grant).map(|action| Step::Serve(case, action)));
            }
            Err(why) => steps.push(Step::Reject(claim.clone(), why)),
        }
    }
    let endings = leases.into_values().map(|lease| Step::End(lease.id));
    endings.chain(secrets.into_keys().map(Step::Forget)).chain(steps).collect()
}

fn action(lease: Option<&LeaseStatus>, grant: &Grant) -> Option<Action> {
    let Some(lease) = lease else {
        return Some(grant.lease.map_or(Action::Ask, Action::Explain));
    };
    let is_recorded = grant.lease == Some(lease.id);
    if lease.state == LeaseState::Active {
        return (!is_recorded || grant.parts.is_empty()).then_some(Action::Ask);
    }
    let problem = lease.waiting.as_ref().map(|it| format!("its lease waits for {}", it.reason));
    (!is_recorded || grant.problem != problem).then_some(Action::Wait(lease.id, problem))
}

#[cfg(test)]
mod tests {
    use gpupool_pool::{Demand, Waiting};
    use serde_json::Value;

    use super::*;
    use crate::order::tests::{changed, claim, offload};
    use crate::plugin::cdi::tests::part;

    fn lease(number: u64, name: &str, state: LeaseState) -> LeaseStatus {
        let waiting = Waiting { position: 1, reason: "room".into() };
        LeaseStatus {
            id: Id::from_bits(number),
            user: "cluster".into(),
            name: Some(name.into()),
            state,
            demand: Demand::default(),
            gpus: 1.0,
            devices: Vec::new(),
            holders: 1,
            requested_at: 0,
            started_at: None,
            waiting: (state == LeaseState::Waiting).then_some(waiting),
            warning: None,
        }
    }

    #[test]
    fn every_state_that_a_crash_can_leave_has_its_next_step() {
        let [one, two] = [1, 2].map(Id::from_bits);
        let waits = Some("its lease waits for room".to_owned());
        let none = Grant::default();
        let starting = Grant { lease: Some(one), ..Grant::default() };
        let waiting = Grant { problem: waits.clone(), ..starting.clone() };
        let active = Grant { parts: vec![part(&[1], true)], ..starting.clone() };
        for (found, grant, expected) in [
            (None, &none, Some(Action::Ask)),
            (None, &starting, Some(Action::Explain(one))),
            (None, &active, Some(Action::Explain(one))),
            (Some((1, LeaseState::Waiting)), &starting, Some(Action::Wait(one, waits.clone()))),
            (Some((1, LeaseState::Waiting)), &waiting, None),
            (Some((1, LeaseState::Starting)), &none, Some(Action::Wait(one, None))),
            (Some((2, LeaseState::Starting)), &active, Some(Action::Wait(two, None))),
            (Some((1, LeaseState::Active)), &none, Some(Action::Ask)),
            (Some((1, LeaseState::Active)), &waiting, Some(Action::Ask)),
            (Some((2, LeaseState::Active)), &active, Some(Action::Ask)),
            (Some((1, LeaseState::Active)), &active, None),
        ] {
            let lease = found.map(|(number, state)| lease(number, "x", state));
            assert_eq!(action(lease.as_ref(), grant), expected, "{found:?} with {grant:?}");
        }
    }

    #[test]
    fn a_lease_lasts_as_long_as_the_allocation_that_it_was_taken_for() {
        let before = claim("x", &["r a g0"], &[]);
        let order = Order::of(&before).unwrap().unwrap();
        let leases = [lease(1, &order.lease_name, LeaseState::Active)];
        let grant =
            Grant { lease: Some(leases[0].id), parts: vec![part(&[1], true)], problem: None };
        let secrets = [Arc::new(grant.secret(&order.key))];
        let kinds = |claim: Option<Claim>| {
            let steps = steps(claim.map(Arc::new).as_slice(), &leases, &secrets);
            String::from_iter(steps.iter().map(|step| match step {
                Step::End(_) => "end ",
                Step::Forget(_) => "forget ",
                Step::Reject(..) => "reject",
                Step::Serve(..) => "serve",
            }))
        };
        assert_eq!(kinds(Some(before)), "");
        assert_eq!(kinds(None), "end forget ");
        assert_eq!(kinds(Some(changed(|it| it["status"] = Value::Null))), "end forget ");
        assert_eq!(kinds(Some(claim("x", &["r a g1"], &[]))), "end forget serve");
        let wrong = claim("y", &["r a g0"], &[offload("FromClaim", &[], "plenty")]);
        assert_eq!(kinds(Some(wrong)), "end forget reject");
    }
}
