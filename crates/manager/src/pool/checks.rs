//! The limits of what users and nodes may send.

use std::collections::HashSet;

use gpupool_pool::{Code, Demand, Heartbeat, HoldingState, Inventory, LeaseRequest, Problem};
use gpupool_wire::MAX_PARTS;
use gpupool_wire::control::TIMEOUTS;

use super::{Millis, words};

pub const LONGEST_TIME: Millis = 3650 * 24 * 3_600_000;
const MAX_BYTES: u64 = 1 << 50;
const MAX_NODE_GPUS: usize = 64;
const MAX_HOLDINGS: usize = 4096;

pub fn ensure(holds: bool, otherwise: impl ToString) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Code::Malformed.because(otherwise)) }
}

pub fn name(what: &str, name: &str) -> Result<(), Problem> {
    text(what, name, 64)
}

fn text(what: &str, text: &str, longest: usize) -> Result<(), Problem> {
    let fits = (1..=longest).contains(&text.chars().count());
    ensure(
        fits && text.trim() == text && !text.contains(words::is_unprintable),
        format_args!("{what} must be 1 to {longest} printable characters, with no space at an end"),
    )
}

pub fn request(request: &LeaseRequest) -> Result<(), Problem> {
    let demand = &request.demand;
    name("holder", &request.holder)?;
    let texts = [
        ("name", &request.name),
        ("model", &demand.model),
        ("needs", &demand.needs),
        ("slice", &demand.slice),
        ("machine", &demand.machine),
    ];
    for (what, given) in texts {
        given.as_ref().map_or(Ok(()), |given| name(what, given))?;
    }
    if let Some(Err(why)) = demand.needs.as_deref().map(str::parse::<gpupool_placement::Versions>) {
        return Err(Code::Malformed.because(format_args!("needs: {why}")));
    }
    ensure(demand.gpus > 0, "gpus must be at least 1")?;
    if !request.devices.is_empty() {
        named_devices(request)?;
    }
    ensure(
        demand.slice.is_none() || (demand.memory_bytes, demand.compute_percent) == (None, None),
        "a slice has its own memory and compute; ask for a slice or for a share",
    )?;
    ensure(
        demand.compute_percent.is_none_or(|percent| (1..=100).contains(&percent)),
        "compute_percent must be from 1 to 100",
    )?;
    ensure(demand.memory_bytes != Some(0), "memory_bytes must be more than 0")?;
    let sizes = [demand.memory_bytes, demand.min_memory_bytes, Some(demand.offload_bytes)];
    ensure(sizes.iter().flatten().all(|bytes| *bytes <= MAX_BYTES), "a size is over 1024 TiB")?;
    ensure(
        request
            .timeout_ms
            .is_none_or(|it| TIMEOUTS.contains(&std::time::Duration::from_millis(it))),
        "timeout_ms must be from 100 ms to 24 h",
    )
}

fn named_devices(request: &LeaseRequest) -> Result<(), Problem> {
    let LeaseRequest { devices, demand, .. } = request;
    ensure(
        devices.len() <= MAX_PARTS,
        format_args!("a lease may have {MAX_PARTS} devices at most"),
    )?;
    devices.iter().try_for_each(|device| name("a device's name", device))?;
    ensure(
        devices.iter().collect::<HashSet<_>>().len() == devices.len(),
        "a device is named twice",
    )?;
    ensure(request.name.is_some(), "a lease that names its devices needs a name")?;
    let Demand { gpus, offload_bytes, .. } = *demand;
    ensure(
        gpus as usize == devices.len()
            && *demand == Demand { gpus, offload_bytes, ..Demand::default() },
        "with devices, the demand has only gpus, which is their number, and offload_bytes",
    )
}

pub fn heartbeat(node: &str, heartbeat: &Heartbeat) -> Result<(), Problem> {
    name("a node's name", node)?;
    heartbeat.identity.machine.as_ref().map_or(Ok(()), |it| name("a node's machine", it))?;
    let address = &heartbeat.identity.address;
    text("a node's address", address, 260)?;
    let port = address.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    ensure(port.is_some(), "a node's address must be HOST:PORT")?;
    let holdings = &heartbeat.report.holdings;
    ensure(holdings.len() <= MAX_HOLDINGS, format_args!("a node may hold {MAX_HOLDINGS} leases"))?;
    for holding in holdings {
        if let HoldingState::Ready { parts, .. } = &holding.state {
            for device in parts.iter().flatten() {
                text("a device's name", &device.name, 256)?;
                device.slice.as_ref().map_or(Ok(()), |profile| name("a profile", profile))?;
            }
        }
    }
    heartbeat.inventory.as_ref().map_or(Ok(()), inventory)
}

fn inventory(inventory: &Inventory) -> Result<(), Problem> {
    let count = inventory.gpus.len();
    ensure(count <= MAX_NODE_GPUS, format_args!("a node may have {MAX_NODE_GPUS} GPUs"))?;
    let distinct: HashSet<_> = inventory.gpus.iter().map(|gpu| gpu.uuid).collect();
    ensure(distinct.len() == count, "two GPUs have the same UUID")?;
    let links = &inventory.links;
    ensure(
        links.is_empty() || links.len() == count && links.iter().all(|row| row.len() == count),
        "links must have a row and a column for each GPU",
    )?;
    ensure(inventory.host_memory_bytes <= MAX_BYTES, "the host's memory is over 1024 TiB")?;
    for device in inventory.gpus.iter().map(|gpu| &gpu.device) {
        text("a GPU's model", &device.model, 256)?;
        device.validate().map_err(|why| Code::Malformed.because(why))?;
        let profiles = device.profiles.iter().map(|profile| &profile.name);
        for profile in profiles.chain(device.instances.iter().map(|instance| &instance.profile)) {
            name("a profile", profile)?;
        }
    }
    Ok(())
}
