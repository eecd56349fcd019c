//! What must outlive the manager's process.
//!
//! The store keeps these as JSON, so a change to one of them needs a default or a migration.

use std::collections::BTreeSet;

use gpupool_placement::Hold;
use gpupool_pool::{
    Claim, Demand, Device, Direct, Ending, Id, Inventory, LeaseState, NodeIdentity, Reservation,
    Role, Settings, UsageRecord,
};
use serde::{Deserialize, Serialize};

use super::{Millis, Weight};

/// Everything that a pool is restored from.
#[derive(Clone, Debug, Default)]
pub struct Records {
    pub settings: Settings,
    pub tokens: Vec<TokenRecord>,
    pub quotas: Vec<(String, Weight)>,
    pub nodes: Vec<NodeRecord>,
    pub leases: Vec<LeaseRecord>,
}

/// One step from a set of records to the next. The store keeps a whole prefix of them or fails, so
/// whatever depends on a change is never saved without it.
#[derive(Clone, Debug)]
pub enum Change {
    Settings(Settings),
    Token(TokenRecord),
    ForgetToken(Id),
    Quota(String, Option<Weight>),
    Node(Box<NodeRecord>),
    ForgetNode(String),
    Lease(Box<LeaseRecord>),
    ForgetLease(Id),
    Used { from: Millis, to: Millis, record: Box<UsageRecord> },
    Sample(gpupool_pool::Sample),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenRecord {
    pub id: Id,
    pub hash: String,
    pub name: String,
    pub role: Role,
    pub created: Millis,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub name: String,
    /// Its proof is a hash of the one that the node sends.
    pub identity: NodeIdentity,
    pub token: Id,
    pub started_ms: u64,
    pub inventory: Inventory,
    pub drained: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved: Option<Reservation>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub id: Id,
    pub user: String,
    /// Every token that has been given its keys.
    pub tokens: BTreeSet<Id>,
    pub name: Option<String>,
    pub demand: Demand,
    /// The reserved devices that it names, if an outside scheduler chose them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    /// The pool had real GPUs when it was asked, so software devices will not do if those leave.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub real: bool,
    pub holders: BTreeSet<String>,
    pub timeout: Millis,
    pub requested: Millis,
    pub wait_until: Millis,
    pub place: Place,
    /// The least that it can weigh while it waits, and then what it does weigh.
    pub weight: Weight,
    pub stakes: Vec<Stake>,
    pub started: Option<Millis>,
    pub ended: Option<(Millis, Ending)>,
}

impl LeaseRecord {
    pub fn state(&self) -> LeaseState {
        match self {
            Self { ended: Some(_), .. } => LeaseState::Ended,
            Self { started: Some(_), .. } => LeaseState::Active,
            Self { stakes, .. } if stakes.is_empty() => LeaseState::Waiting,
            _ => LeaseState::Starting,
        }
    }

    /// Only that scheduler knows whether the lease is still needed, and it may be down for any length of time.
    pub fn is_scheduled_outside(&self) -> bool {
        !self.devices.is_empty()
    }

    pub fn labels(&self) -> Vec<String> {
        let label = |stake: &Stake, index: &usize| format!("{}/{index}", stake.node);
        let stakes = self.stakes.iter();
        stakes.flat_map(|stake| stake.indices.iter().map(move |at| label(stake, at))).collect()
    }
}

/// A request's place in the queue, which serves one of each user's requests in each round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub round: u64,
    pub arrival: u64,
}

/// What a lease has on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stake {
    pub order: Id,
    pub node: String,
    pub claims: Vec<Claim>,
    /// The number that each claim's GPU had on the node when the lease was placed.
    pub indices: Vec<usize>,
    pub ready: Option<Ready>,
}

impl Stake {
    /// The claims of each part. A process sees only one MIG instance, so each is a part by itself.
    pub fn parts(&self) -> impl Iterator<Item = &[Claim]> {
        let is_gpu = |claim: &Claim| matches!(claim.hold, Hold::Whole | Hold::Share { .. });
        self.claims.chunk_by(move |one, next| is_gpu(one) && is_gpu(next))
    }
}

/// What the node made of its order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    pub parts: Vec<Vec<Device>>,
    pub direct: Option<Direct>,
}
