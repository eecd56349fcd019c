//! `gpupool status`.

use std::time::Duration;

use gpupool_pool::{DeviceStatus, LeaseStatus, NodeStatus, Status, StatusQuery, Tenant};

use super::Target;
use super::table::{self, Table, word};
use crate::quantity::{show_duration, show_size};
use crate::{Failure, voice};

/// A larger pool's devices are listed only node by node.
const MOST_DEVICES: u32 = 64;

#[derive(clap::Args)]
pub struct Options {
    /// List only this node's devices
    node: Option<String>,
    /// Print JSON, with the arrays nodes, devices, leases and queue
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let is_abridged = !options.json && options.node.is_none();
    let max_devices = is_abridged.then_some(MOST_DEVICES as usize);
    let status = options
        .target
        .client()?
        .status(&StatusQuery { node: options.node.clone(), max_devices })?;
    if let Some(name) = &options.node
        && !status.nodes.iter().any(|node| node.name == *name)
    {
        return Err(
            format!("the pool has no node {name:?}; `gpupool status` lists its nodes").into()
        );
    }
    if options.json {
        return table::print_json(&status);
    }
    table::print(sections(&status, is_abridged).join("\n"))
}

fn sections(status: &Status, is_abridged: bool) -> Vec<String> {
    let total = |count: fn(&NodeStatus) -> u32| status.nodes.iter().map(count).sum::<u32>();
    let devices = total(|node| node.devices);
    let (free, waiting) = (total(|node| node.free), status.waiting);
    let mut sections = vec![format!("{free} of {devices} devices free, {waiting} in the queue\n")];
    let storage = status
        .storage_error
        .iter()
        .map(|why| format!("the manager cannot write to its disk: {why}"));
    let throttled = status.devices.iter().filter_map(|device| {
        Some(format!("{}/{}: {}", device.node, device.index, device.warning.as_ref()?))
    });
    let unlisted = status.nodes.iter().filter(|node| {
        let is_listed = |it: &DeviceStatus| it.node == node.name && it.warning.is_some();
        node.throttled > 0 && !status.devices.iter().any(is_listed)
    });
    let unlisted =
        unlisted.map(|node| format!("{}: tenants are being power-throttled together", node.name));
    for warning in storage.chain(throttled).chain(unlisted) {
        sections[0] += &format!("warning: {}\n", voice::printable(&warning));
    }
    if status.nodes.is_empty() {
        sections.push("No node has joined. Start one with `gpupool node --join URL`.\n".into());
        return sections;
    }

    let headings = ["NODE", "STATE", "ADDRESS", "DEVICES", "FREE", "FAILED", "LEASED"];
    sections.push(Table::new(headings, status.nodes.iter().map(node)).to_string());
    sections.push(if is_abridged && devices > MOST_DEVICES {
        "`gpupool status NODE` lists a node's devices.\n".into()
    } else {
        let headings = ["DEVICE", "MODEL", "MEMORY", "STATE", "BUSY", "DETAILS"];
        Table::new(headings, status.devices.iter().map(device)).to_string()
    });
    let age = |since: u64| show_duration(Duration::from_secs(status.time.saturating_sub(since)));
    if !status.leases.is_empty() {
        let row = |lease: &LeaseStatus| {
            let [id, user, name, demand] = about(lease);
            let warning = lease.warning.as_ref().map(|warning| warning.message.clone());
            let state = warning.unwrap_or_else(|| word(lease.state));
            let age = lease.started_at.map(age).unwrap_or_default();
            [id, user, name, demand, lease.devices.join(" "), age, state]
        };
        let headings = ["LEASE", "USER", "NAME", "HAS", "DEVICES", "FOR", "STATE"];
        sections.push(Table::new(headings, status.leases.iter().map(row)).to_string());
    }
    if !status.queue.is_empty() {
        let row = |lease: &LeaseStatus| {
            let [id, user, name, demand] = about(lease);
            let waiting =
                lease.waiting.as_ref().map(|it| (it.position.to_string(), it.reason.clone()));
            let (position, reason) = waiting.unwrap_or_default();
            [position, id, user, name, demand, age(lease.requested_at), reason]
        };
        let headings = ["QUEUE", "LEASE", "USER", "NAME", "WANTS", "WAITED", "WAITING FOR"];
        sections.push(Table::new(headings, status.queue.iter().map(row)).to_string());
    }
    sections
}

fn node(node: &NodeStatus) -> [String; 7] {
    let [devices, free, failed] =
        [node.devices, node.free, node.failed].map(|count| count.to_string());
    let leased = table::gpus(node.allotted);
    let reserved = node.reserved.as_ref().map(|it| format!(", reserved for {}", it.user));
    let state = word(node.state) + &reserved.unwrap_or_default();
    [node.name.clone(), state, node.address.clone(), devices, free, failed, leased]
}

fn device(device: &DeviceStatus) -> [String; 6] {
    let busy = device.telemetry.gpu_busy.map(|busy| format!("{:.0}%", busy * 100.0));
    let troubles = device.failure.iter().chain(&device.outside).cloned();
    let details = troubles.chain(device.tenants.iter().map(tenant));
    [
        format!("{}/{}", device.node, device.index),
        device.model.clone(),
        show_size(device.memory_bytes),
        word(device.state),
        busy.unwrap_or_default(),
        Vec::from_iter(details).join(", "),
    ]
}

fn tenant(tenant: &Tenant) -> String {
    let user = tenant.user.as_deref().unwrap_or("another user");
    match tenant.slice.clone().or(tenant.memory_bytes.map(show_size)) {
        Some(portion) => format!("{user} ({portion})"),
        None => user.to_owned(),
    }
}

fn about(lease: &LeaseStatus) -> [String; 4] {
    let name = lease.name.clone().unwrap_or_default();
    [lease.id.to_string(), lease.user.clone(), name, table::demand(&lease.demand)]
}
