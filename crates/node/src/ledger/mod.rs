//! Which lease has what of each GPU. Pure book-keeping.

use std::collections::BTreeMap;

use gpupool_placement::{self as placement, Allotment, Demand, Hold, Host, Mix, Portion, Status};
use gpupool_wire::control::{Cut, Terms};

use crate::offer::{Condition, Offer};
use crate::sight::{Site, Slice};

/// What a lease has of one GPU.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Claim {
    pub gpu: usize,
    pub take: Take,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Take {
    Whole,
    /// Compute is in thousandths.
    Share {
        memory: u64,
        compute: Option<u32>,
    },
    /// A slice to make. With `parts`, it is that much of a GPU instance that holds others of its size.
    Make {
        site: Site,
        parts: Option<u32>,
    },
    Existing(Slice),
}

impl Claim {
    /// What placement's `hold` means on a GPU.
    pub fn resolve(offers: &[Offer], gpu: usize, hold: Hold) -> Option<Self> {
        let offer = offers.get(gpu)?;
        let take = match hold {
            Hold::Whole => Take::Whole,
            Hold::Share { memory, compute } => Take::Share { memory, compute },
            Hold::Slice { profile, start } => {
                let size = offer.device.profiles.iter().find(|it| it.id == profile)?.size;
                Take::Make { site: Site { profile, start, size }, parts: None }
            }
            Hold::Instance { index } => Take::Existing(offer.existing.get(index)?.clone()),
        };
        Some(Self { gpu, take })
    }
}

/// Why a lease cannot be granted.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Shortage {
    #[error("{0}")]
    Ever(String),
    #[error("{0}")]
    Now(String),
}

pub(crate) struct Ledger {
    pub offers: Vec<Offer>,
    links: Vec<Vec<u8>>,
    /// The host memory that may be offloaded to.
    host_bytes: u64,
    /// By lease, with its host memory for each claim.
    leases: BTreeMap<u64, (Vec<Claim>, u64)>,
}

/// The count in a name such as `1c.7g.80gb` or `7g.80gb`, and the rest of the name.
fn split_count(name: &str, unit: char) -> Option<(u32, &str)> {
    let (count, rest) = name.split_once(unit)?;
    Some((count.parse().ok().filter(|&count| count > 0)?, rest.trim_start_matches('.')))
}

impl Ledger {
    pub fn new(offers: Vec<Offer>, links: Vec<Vec<u8>>, host_bytes: u64) -> Self {
        Self { offers, links, host_bytes, leases: BTreeMap::new() }
    }

    pub fn is_unused(&self, gpu: usize) -> bool {
        self.claims().all(|claim| claim.gpu != gpu)
    }

    /// How many GPUs could be leased whole.
    pub fn free(&self) -> usize {
        let whole = Demand::new(1, Portion::Whole);
        placement::available([&self.layout(&[])], &whole) as usize
    }

    /// Chooses all that `terms` ask for, or nothing. [`Self::enter`] then takes it.
    pub fn choose(&self, terms: &Terms) -> Result<Vec<Claim>, Shortage> {
        let portion = match &terms.portion.cut {
            Cut::Whole => Portion::Whole,
            Cut::Slice { profile } => Portion::Slice(profile.to_lowercase()),
            &Cut::Share { memory_bytes, compute_percent } => Portion::Share {
                memory: memory_bytes,
                compute: compute_percent.map(|percent| u32::from(percent) * placement::WHOLE / 100),
            },
        };
        let needs = terms.needs.as_deref().map(str::parse).transpose();
        let demand = Demand {
            needs: needs
                .map_err(|why| Shortage::Ever(format!("--needs: {why}")))?
                .unwrap_or_default(),
            model: terms.model.clone(),
            min_memory: terms.least_memory_bytes,
            host: Host { memory: terms.portion.offload_bytes, cpu: 0 },
            ..Demand::new(terms.devices, portion)
        };
        let (wanted, total) = (terms.devices as usize, self.offers.len());
        match &demand.portion {
            _ if wanted == 0 => Err(Shortage::Ever("a lease needs at least one device".into())),
            Portion::Slice(name) => match (self.place(&demand, &[]), split_count(name, 'c')) {
                (Err(Shortage::Ever(_)), Some((parts, outer))) => {
                    self.place_within(&demand, parts, outer)
                }
                (placed, _) => placed,
            },
            _ if wanted > total => Err(Shortage::Ever(format!(
                "{wanted} devices were asked for, but the node has only {total}"
            ))),
            _ => self.place(&demand, &[]),
        }
    }

    /// Records a lease, if there is room for it. A GPU's condition is for the caller to consider.
    pub fn enter(&mut self, lease: u64, claims: &[Claim], host_bytes: u64) -> Result<(), String> {
        let mut layout = self.layout(&[]);
        for (index, claim) in claims.iter().enumerate() {
            let earlier = self.claims().chain(&claims[..index]);
            self.hold(&mut layout, claim, host_bytes, earlier)?;
        }
        self.leases.insert(lease, (claims.to_vec(), host_bytes));
        Ok(())
    }

    pub fn remove(&mut self, lease: u64) {
        self.leases.remove(&lease);
    }

    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.leases.values().flat_map(|(claims, _)| claims)
    }

    /// The node as placement sees it, with `more` held too.
    fn layout(&self, more: &[Claim]) -> placement::Node {
        let devices = self.offers.iter().map(|offer| offer.device.clone()).collect();
        let host = Host { memory: self.host_bytes, cpu: 0 };
        let mut layout = placement::Node::new(devices, host, self.links.clone());
        for (gpu, offer) in self.offers.iter().enumerate() {
            layout.set_status(gpu, offer.condition.status());
        }
        let leases = self.leases.values().map(|(claims, host)| (&claims[..], *host));
        let mut earlier = Vec::new();
        for (claims, host) in leases.chain([(more, 0)]) {
            for claim in claims {
                // Someone has changed the GPU under a lease, so what is left of it is not known.
                if self.hold(&mut layout, claim, host, earlier.iter().copied()).is_err() {
                    layout.set_status(claim.gpu, Status::Busy);
                }
                earlier.push(claim);
            }
        }
        layout
    }

    fn hold<'a>(
        &self,
        layout: &mut placement::Node,
        claim: &Claim,
        host_bytes: u64,
        mut earlier: impl Iterator<Item = &'a Claim>,
    ) -> Result<(), String> {
        let hold = match &claim.take {
            Take::Whole => Some(Hold::Whole),
            &Take::Share { memory, compute } => Some(Hold::Share { memory, compute }),
            Take::Make { parts: Some(_), .. } if earlier.any(|other| other == claim) => None,
            Take::Make { site, .. } => {
                Some(Hold::Slice { profile: site.profile, start: site.start })
            }
            Take::Existing(slice) => {
                let index = self.offers[claim.gpu].existing.iter().position(|it| it == slice);
                Some(Hold::Instance { index: index.ok_or("its MIG instance is gone")? })
            }
        };
        let claims = Vec::from_iter(hold.map(|hold| placement::Claim { device: claim.gpu, hold }));
        let allotment = Allotment { claims, host: Host { memory: host_bytes, cpu: 0 } };
        layout.hold(&allotment).map_err(|conflict| conflict.to_string())
    }

    fn place(&self, demand: &Demand, more: &[Claim]) -> Result<Vec<Claim>, Shortage> {
        let layout = self.layout(more);
        if let Some(placed) = placement::place([((), &layout)], demand, &Mix::default()) {
            let claims = placed.iter().flat_map(|((), allotment)| &allotment.claims);
            return Ok(claims
                .filter_map(|claim| Claim::resolve(&self.offers, claim.device, claim.hold))
                .collect());
        }
        let notes = self.notes();
        placement::check([&layout], demand)
            .map_err(|why| Shortage::Ever(format!("{why}{notes}")))?;
        let (wanted, total) = (demand.count, self.offers.len());
        let free = placement::available([&layout], demand);
        let without_host = Demand { host: Host::default(), ..demand.clone() };
        let what = match &demand.portion {
            _ if placement::available([&layout], &without_host) >= wanted => format!(
                "only {} MiB of the node's host memory is free to offload to",
                layout.free_host().memory >> 20
            ),
            Portion::Whole => {
                format!(
                    "only {free} of the node's {total} devices are free, and the lease needs {wanted}"
                )
            }
            Portion::Slice(name) => {
                format!(
                    "the node has room for {free} more {name} slices, and the lease needs {wanted}"
                )
            }
            Portion::Share { .. } => format!(
                "{free} of the node's {total} devices have room for such a share, and the lease needs {wanted}"
            ),
        };
        Err(Shortage::Now(what + &notes))
    }

    /// Places compute instances of `parts` each, in GPU instances of the profile `outer`.
    fn place_within(
        &self,
        demand: &Demand,
        parts: u32,
        outer: &str,
    ) -> Result<Vec<Claim>, Shortage> {
        let one = Demand {
            count: 1,
            portion: Portion::Slice(outer.into()),
            host: Host::default(),
            ..demand.clone()
        };
        let room = split_count(outer, 'g').map_or(0, |(whole, _)| whole / parts) as usize;
        let choose = |ledger: &Self| {
            let layout = ledger.layout(&[]);
            let mut chosen = Vec::new();
            while chosen.len() < demand.count as usize {
                let all = || ledger.claims().chain(&chosen);
                let has_room = |claim: &&Claim| {
                    let Take::Make { site, parts: Some(each) } = claim.take else { return false };
                    let hold = Hold::Slice { profile: site.profile, start: site.start };
                    each == parts
                        && layout.status(claim.gpu) == Status::Ready
                        && layout.least_weight(claim.gpu, &one)
                            == Some(layout.weight(claim.gpu, &hold))
                        && all().filter(|other| other == claim).count() < room
                };
                let found = all().find(has_room).cloned();
                let claim = found.map_or_else(|| Ok(ledger.place(&one, &chosen)?.remove(0)), Ok)?;
                let Take::Make { site, .. } = claim.take else {
                    return Err(Shortage::Ever(format!(
                        "the node did not make the {outer} instance, and cannot divide it"
                    )));
                };
                if room == 0 {
                    return Err(Shortage::Ever(format!(
                        "a {outer} instance has no room for {parts}c"
                    )));
                }
                chosen
                    .push(Claim { gpu: claim.gpu, take: Take::Make { site, parts: Some(parts) } });
            }
            let host = demand.host.memory.saturating_mul(demand.count.into());
            if host > layout.free_host().memory {
                let free = layout.free_host().memory >> 20;
                return Err(Shortage::Now(format!(
                    "only {free} MiB of the node's host memory is free to offload to"
                )));
            }
            Ok(chosen)
        };
        choose(self).map_err(|shortage| {
            let mut empty = Self::new(self.offers.clone(), Vec::new(), self.host_bytes);
            let is_busy = |offer: &&mut Offer| offer.condition.status() == Status::Busy;
            empty
                .offers
                .iter_mut()
                .filter(is_busy)
                .for_each(|offer| offer.condition = Condition::Ready);
            match choose(&empty) {
                Ok(_) => shortage,
                Err(Shortage::Ever(why)) => Shortage::Ever(why),
                Err(Shortage::Now(why)) => {
                    Shortage::Ever(format!("even with nothing leased, {why}"))
                }
            }
        })
    }

    /// Why GPUs that have no lease may still be missing.
    fn notes(&self) -> String {
        const MOST: usize = 8;
        let note = |(gpu, offer): (usize, &Offer)| match &offer.condition {
            Condition::Ready => None,
            Condition::Busy(why) => Some(format!("; device {gpu} is not leased: {why}")),
            Condition::Failed(why) => Some(format!("; device {gpu} has failed: {why}")),
        };
        self.offers.iter().enumerate().filter_map(note).take(MOST).collect()
    }
}

#[cfg(test)]
mod tests;
