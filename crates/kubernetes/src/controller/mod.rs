//! The controller: it publishes the reserved devices, and keeps one lease for each allocated claim.
//!
//! It remembers nothing that matters. Each pass compares the cluster with the manager and mends the difference by
//! steps that may be repeated, so it may be killed at any point. Its leases need no renewing.

mod election;
mod events;
mod mirror;
mod plan;
mod slices;
mod steps;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use futures_util::{StreamExt, stream};
use gpupool_pool::{Connection, Method, Reserved, ReservedDevice, Url};
use gpupool_wire::Token;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::{Api, Client};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::election::Election;
use self::mirror::Mirror;
use self::plan::Step;
use crate::claim::Claim;
use crate::{DRIVER, Failure, grant};

const TOKEN_VARIABLE: &str = "GPUPOOL_TOKEN";
const NO_BODY: Option<&()> = None;
/// The manager is asked this often, and at once when the cluster changes.
const POLL: Duration = Duration::from_secs(1);
const BETWEEN_PASSES: Duration = Duration::from_millis(100);
const LONGEST_PASS: Duration = Duration::from_secs(60);
/// A pass is kept short, so that a failed device is soon withdrawn.
const STEPS_IN_A_PASS: usize = 64;
const STEPS_AT_ONCE: usize = 8;
const AFTER_A_FAILURE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// The pool's manager
    #[arg(long, value_name = "URL", env = "GPUPOOL_URL")]
    pool: Url,
    /// This replica's name in the election of a leader [default: the host's name]
    #[arg(long)]
    name: Option<String>,
}

struct Controller {
    client: Client,
    name: String,
    url: Url,
    token: Token,
}

/// What the controller has while it leads.
struct Term<'a> {
    controller: &'a Controller,
    claims: Mirror<Claim>,
    slices: Mirror<ResourceSlice>,
    secrets: Mirror<Secret>,
    manager: Connection,
    /// When a step may next be taken, by its subject.
    not_before: HashMap<String, Instant>,
    /// How many devices were last on offer, and how many withdrawn.
    published: Option<(usize, usize)>,
}

pub async fn run(options: Options) -> Result<(), Failure> {
    let token = env::var(TOKEN_VARIABLE).map_err(|_| {
        format!("set {TOKEN_VARIABLE} to a token of the user that the nodes are reserved for")
    })?;
    let token = token.parse().map_err(|why| format!("{TOKEN_VARIABLE}: {why}"))?;
    let host = || fs::read_to_string("/proc/sys/kernel/hostname");
    let name = options.name.map_or_else(host, Ok)?.trim().to_owned();
    if !(1..=128).contains(&name.len()) {
        return Err("--name must have 1 to 128 characters".into());
    }
    let stopped = crate::stopped()?;
    let controller = Controller { client: crate::cluster().await?, name, url: options.pool, token };
    let election = Election::new(&controller.client, &controller.name);
    let serve = async {
        loop {
            election.win().await;
            tokio::select! {
                () = election.keep() => {}
                never = controller.lead() => match never {},
            }
        }
    };
    tokio::select! {
        () = serve => {}
        () = stopped => tracing::info!("shutting down; leases go on"),
    }
    election.resign().await;
    Ok(())
}

impl Controller {
    fn manager(&self) -> Connection {
        Connection::new(self.url.clone(), self.token.clone())
    }

    async fn lead(&self) -> Infallible {
        let (client, changed) = (&self.client, Arc::new(Notify::new()));
        let (slices, secrets) =
            (format!("spec.driver={DRIVER}"), format!("type={}", grant::SECRET_TYPE));
        let mut term = Term {
            controller: self,
            claims: Mirror::start(Api::all(client.clone()), "", &changed),
            slices: Mirror::start(Api::all(client.clone()), &slices, &changed),
            secrets: Mirror::start(grant::secrets(client), &secrets, &changed),
            manager: self.manager(),
            not_before: HashMap::new(),
            published: None,
        };
        let mut trouble = None;
        loop {
            let outcome = timeout(LONGEST_PASS, term.pass()).await;
            let outcome = outcome.unwrap_or_else(|_| Err("the API server is not answering".into()));
            let now = outcome.err().map(|error| error.to_string());
            match &now {
                _ if now == trouble => {}
                Some(why) => tracing::warn!("{why}; trying again"),
                None => tracing::info!("that trouble is over"),
            }
            trouble = now;
            sleep(BETWEEN_PASSES).await;
            let _ = timeout(POLL, changed.notified()).await;
        }
    }
}

impl Term<'_> {
    async fn pass(&mut self) -> Result<(), Failure> {
        let reserved: Reserved = self.manager.call(Method::GET, "/v1/reserved", NO_BODY).await?;
        let published = self.publish(&reserved.devices).await;
        let Some((claims, secrets)) = self.claims.objects().zip(self.secrets.objects()) else {
            return published;
        };
        let now = Instant::now();
        self.not_before.retain(|_, time| *time > now);
        let due = |claims: &[Arc<Claim>]| {
            let mut steps = plan::steps(claims, &reserved.leases, &secrets);
            steps.retain(|step| !self.not_before.contains_key(&step.subject()));
            steps.truncate(STEPS_IN_A_PASS);
            steps
        };
        let mut steps = due(&claims);
        if steps.iter().any(Step::takes_away) {
            // A leader that was paused may not know a claim that its successor has served. A claim is older than
            // its lease, so a list that is read after the leases has every claim that still needs one of them.
            steps = due(&self.claims.read_afresh().await?);
        }
        // What ends comes first, since it may free the devices of what begins.
        let (endings, others): (Vec<_>, Vec<_>) = steps.into_iter().partition(Step::takes_away);
        for steps in [endings, others] {
            let controller = self.controller;
            let take = async |step: Step| (step.subject(), controller.take(step).await);
            let mut outcomes = stream::iter(steps).map(take).buffer_unordered(STEPS_AT_ONCE);
            while let Some((subject, outcome)) = outcomes.next().await {
                let rest = outcome.unwrap_or_else(|error| {
                    tracing::warn!(subject, "{error}; trying again");
                    AFTER_A_FAILURE
                });
                self.not_before.insert(subject, Instant::now() + rest);
            }
        }
        published
    }

    async fn publish(&mut self, devices: &[ReservedDevice]) -> Result<(), Failure> {
        let Some(existing) = self.slices.objects() else { return Ok(()) };
        let api = Api::all(self.controller.client.clone());
        let changes = slices::changes(devices, &existing);
        // One node's slices that are refused must not keep another's failed device on offer.
        let mut outcome = Ok(());
        for name in &changes.delete {
            outcome = outcome.and(mirror::delete(&api, name).await);
        }
        for slice in &changes.write {
            outcome = outcome.and(mirror::write(&api, slice).await);
        }
        outcome.map_err(|why| format!("cannot publish the devices: {why}"))?;
        let count = devices.iter().filter(|device| device.withdrawn.is_none()).count();
        let withdrawn = devices.len() - count;
        match self.published.replace((count, withdrawn)) {
            Some(before) if before == (count, withdrawn) => {}
            _ if devices.is_empty() => tracing::warn!(
                "no device is reserved for this token's user; run `gpupool reserve NODE USER`"
            ),
            _ => tracing::info!(devices = count, withdrawn, "published"),
        }
        Ok(())
    }
}
