//! `gpupool release`, `drain`, `undrain`, `reserve`, `unreserve`, `forget` and `settings`.

use std::time::Duration;

use gpupool_pool::{
    Client, Error, Id, NodeState, NodeStatus, Reservation, SettingsChange, StatusQuery,
};

use super::Target;
use super::table::{self, Table};
use crate::{Failure, quantity, voice};

#[derive(clap::Args)]
pub struct LeaseOptions {
    /// Its id, as `gpupool status` shows it, or the name that `run --lease` gave it
    lease: String,
    #[command(flatten)]
    target: Target,
}

pub fn release(options: &LeaseOptions) -> Result<(), Failure> {
    let mut client = options.target.client()?;
    let text = &options.lease;
    let status = client.status(&StatusQuery { node: None, max_devices: Some(0) })?;
    let live = Vec::from_iter(status.leases.iter().chain(&status.queue));
    let named = Vec::from_iter(live.iter().filter(|lease| lease.name.as_ref() == Some(text)));
    let id = match (text.parse::<Id>(), &named[..]) {
        (Ok(id), _) if named.is_empty() || live.iter().any(|lease| lease.id == id) => id,
        (_, [only]) => only.id,
        (_, []) => {
            return Err(format!("there is no lease {text:?}; `gpupool status` lists them").into());
        }
        (_, several) => {
            let ids = Vec::from_iter(several.iter().map(|it| format!("{} ({})", it.id, it.user)));
            return Err(
                format!("several leases have that name; give one of {}", ids.join(", ")).into()
            );
        }
    };
    client.release(id)?;
    if live.iter().any(|lease| lease.id == id) {
        voice::say(format_args!("ended the lease {id}"));
    } else {
        voice::say(format_args!("the lease {id} had ended already"));
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct NodeOptions {
    /// Its name, as `gpupool status` shows it
    node: String,
    #[command(flatten)]
    target: Target,
}

pub fn drain(
    options: &NodeOptions,
    change: fn(&mut Client, &str) -> Result<NodeStatus, Error>,
) -> Result<(), Failure> {
    let node = change(&mut options.target.client()?, &options.node)?;
    let next = match node.state {
        NodeState::Draining => "; `gpupool status` shows it as drained once its leases have ended",
        _ => "",
    };
    voice::say(format_args!("{} is {}{next}", node.name, table::word(node.state)));
    Ok(())
}

#[derive(clap::Args)]
pub struct ReserveOptions {
    #[command(flatten)]
    of: NodeOptions,
    /// The user whose token the cluster's controller has
    user: String,
    /// Offer each GPU as slices of this MIG profile, such as 1g.10gb or just 1g
    #[arg(long, value_name = "PROFILE")]
    slice: Option<String>,
}

pub fn reserve(ReserveOptions { of, user, slice }: ReserveOptions) -> Result<(), Failure> {
    let reservation = Reservation { user, slice };
    let node = of.target.client()?.reserve(&of.node, Some(&reservation))?;
    let next = if node.allotted > 0.0 { "; the leases that it has go on" } else { "" };
    voice::say(format_args!("{} is reserved for {}{next}", node.name, reservation.user));
    Ok(())
}

pub fn unreserve(options: &NodeOptions) -> Result<(), Failure> {
    let node = options.target.client()?.reserve(&options.node, None)?;
    voice::say(format_args!("{} is not reserved", node.name));
    Ok(())
}

pub fn forget(options: &NodeOptions) -> Result<(), Failure> {
    options.target.client()?.remove_node(&options.node)?;
    voice::say(format_args!("{} is no longer in the pool", options.node));
    Ok(())
}

#[derive(clap::Args)]
pub struct SettingsOptions {
    /// The longest that a lease may last, such as 12h, or `none`
    #[arg(long, value_name = "DURATION", value_parser = milliseconds)]
    longest: Option<u64>,
    /// The longest that a lease may go unused, or `none`
    #[arg(long, value_name = "DURATION", value_parser = milliseconds)]
    idle: Option<u64>,
    /// The notice that a user gets before either ends a lease
    #[arg(long, value_name = "DURATION", value_parser = milliseconds)]
    warning: Option<u64>,
    /// How many devices to hold back, to replace those that fail
    #[arg(long, value_name = "N")]
    spares: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

fn milliseconds(text: &str) -> Result<u64, String> {
    // One who means hours by `--longest 12` would end every lease in the pool.
    if text.trim().parse::<f64>().is_ok_and(|number| number > 0.0) {
        return Err(format!("give a unit, as in {0}h or {0}s", text.trim()));
    }
    let time = if text == "none" { Duration::ZERO } else { quantity::duration(text)? };
    Ok(quantity::whole_milliseconds(time))
}

pub fn settings(options: &SettingsOptions) -> Result<(), Failure> {
    let mut client = options.target.client()?;
    let settings = match (options.longest, options.idle, options.warning, options.spares) {
        (None, None, None, None) => client.settings()?,
        (longest_ms, idle_ms, warning_ms, spares) => {
            client.change_settings(&SettingsChange { longest_ms, idle_ms, warning_ms, spares })?
        }
    };
    if options.json {
        return table::print_json(&settings);
    }
    let time = |milliseconds| match milliseconds {
        0 => "none".into(),
        _ => quantity::show_duration(Duration::from_millis(milliseconds)),
    };
    let [longest, idle, warning] =
        [settings.longest_ms, settings.idle_ms, settings.warning_ms].map(time);
    let row = [longest, idle, warning, settings.spares.to_string()];
    table::print(Table::new(["LONGEST", "IDLE", "WARNING", "SPARES"], [row]))
}
