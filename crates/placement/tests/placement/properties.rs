//! Random pools and leases, checked against accounts that the test keeps for itself.

use fastrand::Rng;
use gpupool_placement::{Hold, Instance, Status, available, check, place};

use crate::*;

fn random_node(rng: &mut Rng) -> Node {
    let device = |rng: &mut Rng| match rng.u8(..5) {
        0 => Device { software: true, ..Device::plain("Software", 4 * GIB) },
        1 => Device::plain("NVIDIA T4", 16 * GIB),
        2 => {
            let instance =
                Instance { profile: "2g.20gb".into(), memory: 19 * GIB, start: 2, size: 2 };
            Device { instances: vec![instance], ..h100() }
        }
        _ => Device { whole: rng.u8(..4) > 0, ..h100() },
    };
    let count = rng.usize(..7);
    let devices = (0..count).map(|_| device(rng)).collect();
    let links =
        (0..rng.usize(..=count)).map(|_| (0..count).map(|_| rng.u8(..3)).collect()).collect();
    Node::new(devices, Host { memory: rng.u64(..32) * GIB, cpu: 0 }, links)
}

fn random_demand(rng: &mut Rng) -> Demand {
    let base = match rng.u8(..3) {
        0 => whole(1),
        1 => {
            slice(1, ["1g", "1g.20gb", "1g.10gb+me", "2g", "3g", "4g", "7g", "9g"][rng.usize(..8)])
        }
        _ => share(rng.bool().then(|| rng.u64(..50) * GIB), rng.bool().then(|| rng.u32(..1100))),
    };
    Demand {
        count: if rng.bool() { 1 } else { rng.u32(1..9) },
        model: (rng.u8(..6) == 0).then(|| "h100".into()),
        min_memory: if rng.u8(..6) == 0 { 12 * GIB } else { 0 },
        software: (rng.u8(..6) == 0).then(|| rng.bool()),
        host: Host { memory: if rng.u8(..4) == 0 { rng.u64(..9) * GIB } else { 0 }, cpu: 0 },
        needs: Default::default(),
        one_node: rng.u8(..6) == 0,
        ..base
    }
}

fn assert_legal(device: &Device, holds: &[Hold]) {
    let (mut memory, mut compute, mut shares) = (0, 0, 0);
    let mut slots: Vec<_> =
        device.instances.iter().flat_map(|it| it.start..it.start + it.size).collect();
    for hold in holds {
        let twins = holds.iter().filter(|other| *other == hold).count();
        match *hold {
            Hold::Whole => assert!(holds.len() == 1 && device.whole && slots.is_empty()),
            Hold::Share { memory: quota, compute: cap } => {
                assert!(device.whole && device.instances.is_empty());
                memory += quota + device.share_overhead;
                compute += cap.unwrap_or(0);
                shares += 1;
            }
            Hold::Slice { profile: id, start } => {
                let profile = device.profiles.iter().find(|it| it.id == id).unwrap();
                let same = |it: &&Hold| matches!(it, Hold::Slice { profile, .. } if *profile == id);
                assert!(holds.iter().filter(same).count() <= profile.limit as usize);
                assert!(profile.starts.contains(&start));
                for slot in start..start + profile.size {
                    assert!(!slots.contains(&slot), "{holds:?}");
                    slots.push(slot);
                }
            }
            Hold::Instance { index } => assert!(twins == 1 && index < device.instances.len()),
        }
    }
    assert!(memory <= device.memory && compute <= 1000, "{holds:?}");
    assert!(shares == 0 || shares == holds.len(), "{holds:?}");
}

fn assert_as_asked(demand: &Demand, device: &Device, hold: Hold) {
    assert!(demand.model.is_none() || device.model == "NVIDIA H100");
    assert!(demand.software.is_none_or(|software| software == device.software));
    let memory = match (&demand.portion, hold) {
        (Portion::Whole, Hold::Whole) => device.memory,
        (Portion::Share { memory, compute }, Hold::Share { memory: quota, compute: cap }) => {
            assert!(memory.is_none_or(|memory| memory == quota) && *compute == cap);
            quota
        }
        (Portion::Slice(name), Hold::Slice { profile, .. }) => {
            let profile = device.profiles.iter().find(|it| it.id == profile).unwrap();
            assert!(profile.name.starts_with(name));
            profile.memory
        }
        (Portion::Slice(name), Hold::Instance { index }) => {
            assert!(device.instances[index].profile.starts_with(name));
            device.instances[index].memory
        }
        other => panic!("{other:?}"),
    };
    assert!(memory >= demand.min_memory.max(1));
}

/// The fewest nodes that have room for the demand together.
fn fewest_nodes(nodes: &[Node], demand: &Demand) -> Option<usize> {
    let rooms: Vec<_> = nodes.iter().map(|node| available([node], demand)).collect();
    let room =
        |set: &u32| (0..rooms.len()).filter(|i| set & 1 << i != 0).map(|i| rooms[i]).sum::<u32>();
    let sets = (0..1u32 << nodes.len()).filter(|set| room(set) >= demand.count);
    sets.map(|set| set.count_ones() as usize).min().filter(|&count| count == 1 || !demand.one_node)
}

#[test]
fn leases_get_what_they_ask_on_the_fewest_nodes_and_never_overlap() {
    let (mut granted, mut spanning, mut refused) = (0, 0, 0);
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let mut pool = Pool::new((0..rng.u8(1..6)).map(|_| random_node(rng)).collect::<Vec<_>>());
        pool.nodes[0].set_status(0, if rng.bool() { Status::Busy } else { Status::Out });
        let (empty, mut leases) = (pool.nodes.clone(), Vec::new());
        for _ in 0..60 {
            if !leases.is_empty() && rng.u8(..3) == 0 {
                pool.release(&leases.swap_remove(rng.usize(..leases.len())));
            }
            let demand = random_demand(rng);
            let fewest = fewest_nodes(&pool.nodes, &demand);
            let parts = pool.lease(&demand);
            assert_eq!(parts.as_ref().map(Vec::len), fewest, "seed {seed}: {demand:?}");
            let Some(parts) = parts else {
                refused += 1;
                continue;
            };
            granted += 1;
            spanning += usize::from(parts.len() > 1);
            let claims: usize = parts.iter().map(|(_, part)| part.claims.len()).sum();
            assert_eq!(claims, demand.count as usize);
            for (node, part) in &parts {
                assert_eq!(part.host.memory, demand.host.memory * part.claims.len() as u64);
                for claim in &part.claims {
                    assert_ne!((*node, claim.device), (0, 0));
                    assert_as_asked(&demand, &empty[*node].devices()[claim.device], claim.hold);
                    let twice =
                        part.claims.iter().filter(|it| it.device == claim.device).count() > 1;
                    assert!(!twice || matches!(demand.portion, Portion::Slice(_)));
                }
            }
            leases.push(parts);
            for (index, node) in empty.iter().enumerate() {
                let parts = || leases.iter().flatten().filter(|(node, _)| *node == index);
                let host: u64 = parts().map(|(_, part)| part.host.memory).sum();
                assert!(host <= node.free_host().memory);
                for (index, device) in node.devices().iter().enumerate() {
                    let claims = parts().flat_map(|(_, part)| &part.claims);
                    let holds = claims.filter(|it| it.device == index).map(|it| it.hold);
                    assert_legal(device, &holds.collect::<Vec<_>>());
                }
            }
        }
        leases.iter().for_each(|parts| pool.release(parts));
        assert_eq!(pool.nodes, empty, "seed {seed}");
    }
    assert!(granted > 500 && spanning > 50 && refused > 500, "{granted} {spanning} {refused}");
}

#[test]
fn a_demand_is_refused_for_good_only_if_the_empty_pool_has_no_room() {
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let empty: Vec<_> = (0..rng.u8(..4)).map(|_| random_node(rng)).collect();
        let mut pool = Pool::new(empty.clone());
        for _ in 0..30 {
            let demand = random_demand(rng);
            let possible = place(empty.iter().enumerate(), &demand, &pool.mix).is_some();
            assert_eq!(check(&pool.nodes, &demand).is_ok(), possible, "seed {seed}: {demand:?}");
            pool.lease(&demand);
        }
    }
}
