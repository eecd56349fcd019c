//! What the threads of a span take with them when they stop running in step.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Graph;
use super::segment::Segments;
use crate::ir::{BlockId, End, Value};

/// For each block of a segment, the values from the segment's earlier blocks that are live at its start.
pub type Handovers = FxHashMap<BlockId, Vec<Value>>;

/// The values that a group takes along if a block's end leaves the segment.
pub fn carried_out(
    graph: &Graph,
    segments: &Segments,
    carried: &[Vec<Value>],
    from: BlockId,
) -> Vec<Value> {
    let blocks = &graph.function.blocks;
    let to = match blocks[from].end {
        End::Jump(to, _) if segments.of_block[to] != segments.of_block[from] => to,
        End::Suspend(_, to) => to,
        _ => return Vec::new(),
    };
    let given = |value: &Value| match blocks[to].params.iter().position(|phi| phi == value) {
        Some(index) => blocks[from].end.arguments()[index],
        None => *value,
    };
    carried[segments.of_block[to]].iter().map(given).collect()
}

pub fn of(graph: &Graph, segments: &Segments, carried: &[Vec<Value>], segment: usize) -> Handovers {
    let (function, blocks) = (&graph.function, &segments.blocks[segment]);
    let mut homes = FxHashMap::default();
    for &id in blocks {
        let block = &function.blocks[id];
        homes.extend(block.params.iter().chain(&block.body).map(|&value| (value, id)));
    }
    homes.retain(|value, _| !carried[segment].contains(value));
    let (mut live, mut seen) = (Handovers::default(), FxHashSet::default());
    for &reader in blocks {
        for value in function.uses(reader).chain(carried_out(graph, segments, carried, reader)) {
            let Some(&home) = homes.get(&value) else { continue };
            // The home dominates the reader, so this walk stays within the segment.
            let mut pending = vec![reader];
            while let Some(id) = pending.pop() {
                if id != home && seen.insert((id, value)) {
                    live.entry(id).or_default().push(value);
                    pending.extend(&segments.predecessors[id]);
                }
            }
        }
    }
    live
}
