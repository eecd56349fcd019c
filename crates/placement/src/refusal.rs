//! Demands that no wait would help, and what to tell those who made them.

use std::collections::{BTreeMap, BTreeSet};

use crate::place::Wants;
use crate::room::Room;
use crate::{Demand, Device, Node, Portion, Status, WHOLE};

/// A refusal names at most this many models or profiles.
const MOST_LISTED: usize = 24;

/// It says what there is instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Impossible(String);

/// Whether the demand could be placed if nothing was held, and no device was [`Status::Busy`].
pub fn check<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    demand: &Demand,
) -> Result<(), Impossible> {
    let mut wants = Wants::new(demand);
    let add =
        |sum: u32, room| if demand.one_node { sum.max(room) } else { sum.saturating_add(room) };
    let mut stock = BTreeMap::new();
    // How many it could have, with and without regard to the hosts, and the most memory of such a host.
    let (mut fed, mut unfed, mut host_memory, mut any_host) = (0, 0, 0, false);
    for node in nodes {
        let mut room = 0;
        for (device, state) in node.devices().iter().zip(&node.states) {
            if state.status != Status::Out {
                stock.entry(state.kind).or_insert((device, 0)).1 += 1;
                let want = wants.of(device, state);
                room += want.map_or(0, |want| Room::of(device).gives(device, want));
            }
        }
        let feeds = node.host.feeds(demand.host);
        (fed, unfed) = (add(fed, room.min(feeds)), add(unfed, room));
        host_memory = host_memory.max(if room > 0 { node.host.memory } else { 0 });
        any_host |= feeds > 0;
        if fed >= demand.count && any_host {
            return Ok(());
        }
    }
    let stock: Vec<_> = stock.into_values().collect();
    let place = if demand.one_node { " on one node" } else { "" };
    Err(Impossible(if stock.is_empty() {
        "there are no devices to lease".into()
    } else if unfed >= demand.count {
        format!(
            "{} of host memory for each device can be had for {fed} of the {} asked for; \
             the most that a suitable node offers is {} in all",
            size(demand.host.memory),
            demand.count,
            size(host_memory)
        )
    } else if unfed > 0 {
        let what = match demand.portion {
            Portion::Whole => "devices",
            Portion::Slice(_) => "slices",
            Portion::Share { .. } => "shares, each on a device of its own,",
        };
        let (count, stock) = (demand.count, models(&stock));
        format!(
            "{count} {what} were asked for, but at most {unfed} can be had{place}, from {stock}"
        )
    } else {
        nothing_suits(demand, &stock)
    }))
}

fn nothing_suits(demand: &Demand, stock: &[(&Device, u32)]) -> String {
    let all = models(stock);
    let accepted = || stock.iter().map(|&(device, _)| device).filter(|it| demand.accepts(it));
    let undivided = || accepted().filter(|device| device.undivided());
    let least = match demand.min_memory {
        0 => String::new(),
        bytes => format!(" with at least {}", size(bytes)),
    };
    if accepted().next().is_none() {
        let kinds = stock.iter().map(|&(device, _)| device).filter(|it| demand.accepts_kind(it));
        if let Some(nearest) = kinds.min_by_key(|it| it.versions.lacks(demand.needs).count()) {
            return lacking(demand, nearest);
        }
        let kind = demand.software.map_or("", |soft| if soft { "software " } else { "real " });
        let model = demand.model.as_ref().map(|model| format!(" of the model {model:?}"));
        return format!("there is no {kind}device{}, only {all}", model.unwrap_or_default());
    }
    match (&demand.portion, slices(accepted())) {
        (Portion::Slice(name), Some(slices)) => {
            format!("there is no slice {name:?}{least}; the possible ones are {slices}")
        }
        (Portion::Slice(_), None) => format!(
            "no slices are offered by {all}; ask for a share of memory or compute instead, \
             or start a node that has MIG with --manage-mig"
        ),
        (_, slices) if undivided().next().is_none() => format!(
            "{all} can be leased only in slices; the possible ones are {}",
            slices.unwrap_or_else(|| "none".into())
        ),
        (Portion::Whole, _) => format!("there is no device{least}, only {all}"),
        (Portion::Share { compute: Some(compute), .. }, _) if !(1..=WHOLE).contains(compute) => {
            "a share's compute must be more than 0% and at most 100%".into()
        }
        (Portion::Share { memory: Some(0), .. }, _) => "a share needs some memory".into(),
        (Portion::Share { memory, compute }, _) => {
            let quotas = undivided().map(|it| it.memory.saturating_sub(it.share_overhead));
            let asked = match memory {
                Some(memory) => size(*memory),
                None => format!("{}%", f64::from(compute.unwrap_or(WHOLE)) / 10.0),
            };
            format!(
                "no device has a share of {asked}{least} once a worker's own memory is set aside; \
                 the largest share is {}, from {all}",
                size(quotas.max().unwrap_or(0))
            )
        }
    }
}

fn lacking(demand: &Demand, Device { model, versions, software, .. }: &Device) -> String {
    let remedies = versions.lacks(demand.needs).map(|title| versions.remedy(title));
    let remedy = if *software {
        "upgrade the node's gpupool".into()
    } else {
        Vec::from_iter(remedies).join("; ")
    };
    format!(
        "no node has {} or later; the nearest, with {model}, has {versions}: {remedy}",
        demand.needs
    )
}

fn models(stock: &[(&Device, u32)]) -> String {
    let mut counts = BTreeMap::new();
    for &(device, count) in stock {
        *counts.entry((&device.model, device.memory)).or_insert(0) += count;
    }
    list(
        counts
            .iter()
            .map(|((model, memory), count)| format!("{count} × {model} ({})", size(*memory))),
    )
}

fn slices<'a>(devices: impl Iterator<Item = &'a Device>) -> Option<String> {
    let mut offered = BTreeSet::new();
    for device in devices {
        offered.extend(device.profiles.iter().map(|it| (it.memory, &it.name)));
        offered.extend(device.instances.iter().map(|it| (it.memory, &it.profile)));
    }
    let described = offered.iter().map(|(memory, name)| format!("{name} ({})", size(*memory)));
    (!offered.is_empty()).then(|| list(described))
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(MOST_LISTED);
    let listed = items.take(MOST_LISTED).collect::<Vec<_>>().join(", ");
    if more > 0 { format!("{listed} and {more} more") } else { listed }
}

/// Rounded down, so that a size which is offered can be asked for.
fn size(bytes: u64) -> String {
    let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, shift)| bytes >> shift > 0) {
        Some((unit, shift)) => {
            format!("{} {unit}", ((u128::from(bytes) * 100) >> shift) as f64 / 100.0)
        }
        None => format!("{bytes} bytes"),
    }
}
