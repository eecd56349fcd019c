//! Where values wait while their thread does.
//!
//! A value that steers control flow or addresses, and is the same in all threads that travel
//! together, is carried once for the whole group. Any other gets a slot: an array with an element
//! for each thread, written where the value is defined and read where it is used.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cranelift_codegen::entity::{EntitySet, SecondaryMap};
use rustc_hash::{FxHashMap, FxHashSet};

use super::segment::Segments;
use super::shape::{Shape, Spans};
use super::{Graph, Steering, prune};
use crate::ir::{BlockId, Op, Value};
use crate::runtime::MAX_CARRIED;

type Homes = SecondaryMap<Value, BlockId>;

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// 0 for elements of 4 bytes, 1 for 8.
    pub class: usize,
    pub index: usize,
    /// Whether its value passes between segments, and not just between the blocks of one.
    pub outlives: bool,
}

pub struct Storage {
    /// For each segment, the values that a group brings into it.
    pub carried: Vec<Vec<Value>>,
    pub slots: FxHashMap<Value, Slot>,
    pub slot_counts: [usize; 2],
}

/// The blocks, other than its own, in which each value that does not float is used.
fn readers(graph: &Graph, homes: &Homes) -> SecondaryMap<Value, Vec<BlockId>> {
    let mut readers = SecondaryMap::<Value, Vec<BlockId>>::new();
    for id in 0..graph.function.blocks.len() {
        for value in graph.function.uses(id).filter(|&v| !graph.floats(v) && homes[v] != id) {
            if readers[value].last() != Some(&id) {
                readers[value].push(id);
            }
        }
    }
    readers
}

/// The blocks at whose start a value is live.
fn live_in(segments: &Segments, home: BlockId, readers: &[BlockId]) -> FxHashSet<BlockId> {
    let (mut live, mut pending) = (FxHashSet::default(), readers.to_vec());
    while let Some(id) = pending.pop() {
        if id != home && live.insert(id) {
            pending.extend(&segments.predecessors[id]);
        }
    }
    live
}

/// The values that every thread which leaves a segment by the same exit agrees on. Parameters
/// count only where every edge comes from another segment: groups that disagree are kept apart.
pub fn agreed(graph: &Graph, segments: &Segments) -> EntitySet<Value> {
    let function = &graph.function;
    let incoming = prune::incoming(function);
    let mut differing = EntitySet::new();
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for (id, block) in function.blocks.iter().enumerate() {
            let entered = segments.is_entered(id);
            for &value in block.params.iter().chain(&block.body) {
                let node = &function.nodes[value];
                let (eligible, operands) = match incoming.get(&value) {
                    Some(arguments) => (entered, &arguments[..]),
                    None => (node.op.is_pure(), node.args()),
                };
                let differs = |&v: &Value| graph.facts[v].per_thread || differing.contains(v);
                if !eligible || operands.iter().any(differs) {
                    changed |= differing.insert(value);
                }
            }
        }
    }
    let mut agreed = EntitySet::new();
    let placed = function.blocks.iter().flat_map(|block| block.params.iter().chain(&block.body));
    placed.filter(|&&v| !differing.contains(v)).for_each(|&v| _ = agreed.insert(v));
    agreed
}

/// For each segment, the values to carry into it. None at all if any segment would have too many.
pub fn carried(
    graph: &Graph,
    segments: &Segments,
    homes: &Homes,
    steering: &Steering,
) -> Vec<Vec<Value>> {
    let function = &graph.function;
    let none = vec![Vec::new(); segments.blocks.len()];
    if none.len() == 1 {
        return none;
    }
    let (agreed, readers) = (agreed(graph, segments), readers(graph, homes));
    let mut carried = none.clone();
    for value in function.nodes.keys().filter(|&v| steering.contains(v) && agreed.contains(v)) {
        let own = Some(homes[value]).filter(|_| function.nodes[value].op == Op::Phi);
        for id in live_in(segments, homes[value], &readers[value]).into_iter().chain(own) {
            let list = &mut carried[segments.of_block[id]];
            list.extend(segments.is_root(id).then_some(value));
            if list.len() > MAX_CARRIED {
                return none;
            }
        }
    }
    carried
}

impl Storage {
    pub fn of(
        graph: &Graph,
        segments: &Segments,
        homes: &Homes,
        spans: &[Option<Spans>],
        carried: Vec<Vec<Value>>,
    ) -> Self {
        let function = &graph.function;
        let readers = readers(graph, homes);
        let is_carried: FxHashSet<_> = carried.iter().flatten().copied().collect();
        // The first and last block in which each slot is in use.
        let mut lives = Vec::new();
        for (id, block) in function.blocks.iter().enumerate() {
            let segment = segments.of_block[id];
            for &value in block.params.iter().chain(&block.body) {
                let phi = function.nodes[value].op == Op::Phi;
                let varies =
                    spans[segment].as_ref().is_some_and(|s| s.shape(value) == Shape::Varying);
                let outlives = phi && segments.is_root(id)
                    || readers[value].iter().any(|&at| segments.of_block[at] != segment);
                // Threads that disagree on a branch each read its condition again.
                let leaves =
                    phi || !readers[value].is_empty() || block.end.condition() == Some(value);
                let needed = outlives || varies && leaves;
                if needed && !is_carried.contains(&value) {
                    let mut starts = live_in(segments, id, &readers[value]);
                    starts.extend(phi.then_some(id));
                    let ends = starts.iter().flat_map(|&at| &segments.predecessors[at]);
                    let (first, last) = (starts.iter().chain(ends))
                        .fold((id, id), |(first, last), &at| (first.min(at), last.max(at)));
                    lives.push((first, last, value, outlives));
                }
            }
        }
        lives.sort_unstable();
        let (mut slots, mut slot_counts) = (FxHashMap::default(), [0; 2]);
        let mut in_use = [BinaryHeap::new(), BinaryHeap::new()];
        for (first, last, value, outlives) in lives {
            let class = usize::from(function.nodes[value].ty.bytes() > 4);
            let index = match in_use[class].peek() {
                Some(&Reverse((until, index))) if until < first => {
                    in_use[class].pop();
                    index
                }
                _ => {
                    slot_counts[class] += 1;
                    slot_counts[class] - 1
                }
            };
            in_use[class].push(Reverse((last, index)));
            slots.insert(value, Slot { class, index, outlives });
        }
        Self { carried, slots, slot_counts }
    }
}
