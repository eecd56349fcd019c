use std::collections::BTreeSet;

use super::*;

#[test]
fn ranges_agree_with_a_set_of_bytes() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        let [(mut a, a_bytes), (mut b, b_bytes)] = [(); 2].map(|()| {
            let (mut ranges, mut bytes) = (Ranges::default(), BTreeSet::new());
            for _ in 0..random.usize(..12) {
                let start = random.u64(..300);
                let range = start..start + random.u64(1..9);
                bytes.extend(range.clone());
                ranges.add(range);
                if random.bool() {
                    ranges.settle();
                }
            }
            assert!((0..310).all(|at| ranges.contains(at) == bytes.contains(&at)), "{round}");
            (ranges, bytes)
        });
        a.settle();
        b.settle();
        assert_eq!(a.meet(&b), a_bytes.intersection(&b_bytes).next().copied(), "{round}");
    }
}

#[test]
fn the_host_orders_only_what_it_submits_after_it_has_seen_an_end() {
    let (order, lanes) = (Order::default(), [1, 2, 3].map(|id| Lane::new(id, String::new())));
    let first = order.submit(&lanes[0], 1, [].into_iter());
    let unordered = order.submit(&lanes[1], 1, [].into_iter());
    let waiter = order.submit(&lanes[2], 1, [&first].into_iter());
    order.learn(&waiter);
    let later = order.submit(&lanes[1], 2, [&unordered].into_iter());
    assert!(waiter.follows(&first) && later.follows(&first) && later.follows(&unordered));
    assert!(!unordered.follows(&first) && !first.follows(&waiter) && !later.covers(&first));
}
