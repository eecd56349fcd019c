//! Where a run's lease comes from: a node in this process, one named with `--node`, or a pool.

use std::os::fd::{AsFd, BorrowedFd};

use gpupool_node::{Credentials, Installation, Inventory, Lease, Node, Server, Settings, Sharing};
use gpupool_pool::granted::{Granted, Port};
use gpupool_pool::{Demand, LeaseRequest};
use gpupool_wire::Secret;
use gpupool_wire::control::Terms;

use super::Options;
use super::environment::callers_library_path;
use super::keeper::Keeper;
use super::route::Choice;
use super::scratch::Scratch;
use crate::options::{MAX_SOFT_DEVICES, Origin};
use crate::pool::Pool;
use crate::quantity::whole_milliseconds;
use crate::remote::Remote;
use crate::{Failure, voice};

/// Dropping it ends the lease, and returns once the lease's workers are gone.
pub enum Source {
    Private { _server: Option<Server>, _lease: Box<Lease> },
    Named { remote: Box<Remote>, lost: bool },
    Pool { keeper: Keeper, lost: bool },
}

impl Source {
    pub fn lease(
        options: &Options,
        installation: &Installation,
        scratch: &Scratch,
    ) -> Result<(Self, Granted), Failure> {
        let terms = options.demand.terms(options.from.timeout());
        let (name, (source, granted)) = match options.from.origin()? {
            Origin::ThisMachine | Origin::Node(_) if options.lease.is_some() => {
                let flag = if options.slurm { "--slurm" } else { "--lease" };
                return Err(format!(
                    "{flag} needs a pool; give --pool URL, or run `gpupool login`"
                )
                .into());
            }
            Origin::ThisMachine => return Self::private(options, &terms, installation, scratch),
            Origin::Node(_) if options.software.any_given() => {
                return Err(
                    "with --node, the node's own flags set --soft-model and --soft-memory".into()
                );
            }
            Origin::Pool(pool) if options.software.any_given() => {
                return Err(format!(
                    "in the pool {}, the nodes' own flags set --soft-model and --soft-memory; \
                     choose with --model, or use --local",
                    pool.url
                )
                .into());
            }
            Origin::Node(address) => (format!("node {address}"), Self::named(address, terms)?),
            Origin::Pool(pool) => {
                ("the pool".into(), Self::pooled(options, &terms, &pool, installation)?)
            }
        };
        if granted.software && !options.demand.soft {
            let devices = voice::summary(&granted.devices());
            voice::say(format_args!("{name} has software devices: {devices}"));
        }
        Ok((source, granted))
    }

    fn named(address: &str, terms: Terms) -> Result<(Self, Granted), Failure> {
        let mut remote = Box::new(Remote::connect(address, terms.timeout)?);
        let port = Port { address: remote.peer.to_string(), fingerprint: remote.fingerprint() };
        let granted = Granted::by_one_node(remote.lease(terms)?, Some(&port));
        Ok((Self::Named { remote, lost: false }, granted))
    }

    fn pooled(
        options: &Options,
        terms: &Terms,
        pool: &Pool,
        installation: &Installation,
    ) -> Result<(Self, Granted), Failure> {
        let is_local = matches!(options.route, Choice::Shm | Choice::Direct);
        let machine = is_local.then(gpupool_pool::this_machine).flatten();
        let request = LeaseRequest {
            holder: Secret::random()?.public_name("holder"),
            demand: Demand { machine, ..options.demand.of_a_pool() },
            name: options.lease.clone(),
            devices: Vec::new(),
            wait_ms: whole_milliseconds(terms.wait),
            timeout_ms: options.from.timeout.map(whole_milliseconds),
        };
        let (keeper, granted) = Keeper::lease(installation, pool, request)?;
        Ok((Self::Pool { keeper, lost: false }, granted))
    }

    fn private(
        options: &Options,
        terms: &Terms,
        installation: &Installation,
        scratch: &Scratch,
    ) -> Result<(Self, Granted), Failure> {
        let node = Node::new(Settings {
            name: "private".into(),
            inventory: private_inventory(options, installation, scratch)?,
            worker: installation.worker()?,
            sharing: Sharing::Private,
            images: gpupool_node::ImageCache::open(scratch.path())?,
        })?;
        let lease = Box::new(node.lease(terms)?);
        let (mut server, mut port) = (None, None);
        if options.route == Choice::Tcp {
            let credentials = Credentials::generate()?;
            let server = server.insert(Server::start(&node, "127.0.0.1:0", &credentials)?);
            let fingerprint = credentials.token.fingerprint;
            port = Some(Port { address: server.address().to_string(), fingerprint });
        }
        let granted = Granted::by_one_node(lease.grant().clone(), port.as_ref());
        Ok((Self::Private { _server: server, _lease: lease }, granted))
    }

    pub fn is_private(&self) -> bool {
        matches!(self, Self::Private { .. })
    }

    /// Has a pool end the processes with `mark` before it takes their devices back.
    pub fn take_direct_route(&mut self, mark: &str) {
        if let Self::Pool { keeper, .. } = self {
            keeper.take_direct_route(mark);
        }
    }

    /// A descriptor that becomes readable when there is news of the lease.
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Named { remote, lost: false } => Some(remote.channel.as_fd()),
            Self::Pool { keeper, lost: false } => Some(keeper.as_fd()),
            _ => None,
        }
    }

    /// Tells the user why [`Self::alarm`] went off, and returns whether the lease has ended.
    pub fn relay_news(&mut self) -> bool {
        let (why, lost) = match self {
            Self::Private { .. } => return false,
            Self::Named { remote, lost } => (remote.explain_loss().to_string(), lost),
            Self::Pool { keeper, lost } => match keeper.hear() {
                Ok(_) => return false,
                Err(why) => (why, lost),
            },
        };
        *lost = true;
        voice::say(format_args!("the lease is lost: {why}"));
        true
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Self::Named { remote, lost: false } = self
            && let Err(error) = remote.release()
        {
            voice::say(format_args!("the lease's end was not confirmed: {error}"));
        }
    }
}

fn private_inventory(
    options: &Options,
    installation: &Installation,
    scratch: &Scratch,
) -> Result<Inventory, Failure> {
    if !options.demand.soft
        && let Some(gpus) = Inventory::nvidia(installation, &callers_library_path())?
    {
        let (wanted, found) = (options.demand.gpus as usize, gpus.devices.len());
        if options.software.any_given() {
            return Err(
                "this machine has NVIDIA GPUs, so --soft-model and --soft-memory need --soft"
                    .into(),
            );
        }
        // One GPU may have several slices.
        if wanted > found && options.demand.slice.is_none() {
            return Err(format!(
                "--gpus {wanted} is more than the {found} visible on this machine; \
                 check CUDA_VISIBLE_DEVICES, or use --node or --soft"
            )
            .into());
        }
        return Ok(gpus);
    }
    if options.demand.gpus > MAX_SOFT_DEVICES {
        return Err(format!(
            "--gpus {} is over the limit of {MAX_SOFT_DEVICES} software devices",
            options.demand.gpus
        )
        .into());
    }
    let software =
        options.software.software(options.demand.gpus, Secret::random()?.public_name("seed"));
    let inventory = Inventory::software(installation, &software, &scratch.path().join("soft"))?;
    let reason = if options.demand.soft { "" } else { "no NVIDIA driver is installed, so " };
    voice::say(format_args!(
        "{reason}using software devices: {}",
        voice::summary(&inventory.devices)
    ));
    Ok(inventory)
}
