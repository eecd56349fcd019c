//! Redraws blocks to suit threads that run in step.
//!
//! A branch around a little pure arithmetic becomes both of its arms and a choice between their
//! results, which a vector makes with a mask. Threads then have nothing to disagree on.

use cranelift_codegen::entity::{EntitySet, SecondaryMap};
use cranelift_codegen::ir::Opcode;

use super::{Facts, Graph, cfg};
use crate::artifact::Region;
use crate::ir::{Block, BlockId, End, Node, Op, Value};

/// The most operations that the two arms may have between them.
const MAX_COST: usize = 32;

/// Turns small branches into selections, and joins blocks that then follow each other.
pub fn flatten(graph: &mut Graph) {
    let mut edges: Vec<_> = cfg::predecessors(&graph.function).iter().map(Vec::len).collect();
    let mut replaced = SecondaryMap::<Value, Option<Value>>::new();
    // Bodies are kept backwards meanwhile, so that a long chain of blocks is not copied at each link.
    graph.function.blocks.iter_mut().for_each(|block| block.body.reverse());
    for id in (0..edges.len()).rev() {
        if let Some(join) = select(graph, id) {
            edges[join] -= 1;
        }
        let blocks = &mut graph.function.blocks;
        if let End::Jump(to, _) = blocks[id].end
            && to > id
            && edges[to] == 1
        {
            let unreached = Block::ending(End::Jump(to, Vec::new()));
            let Block { params, mut body, end } = std::mem::replace(&mut blocks[to], unreached);
            let pairs = params.into_iter().zip(blocks[id].end.arguments());
            pairs.for_each(|(param, &argument)| replaced[param] = Some(argument));
            body.append(&mut blocks[id].body);
            (blocks[id].body, blocks[id].end) = (body, end);
        }
    }
    let function = &mut graph.function;
    cfg::reorder(function);
    let mut replace = |value: &mut Value| {
        let first = *value;
        while let Some(other) = replaced[*value] {
            *value = other;
        }
        replaced[first] = Some(*value).filter(|last| *last != first);
    };
    for block in &mut function.blocks {
        block.body.reverse();
        for &value in &block.body {
            function.nodes[value].args_mut().iter_mut().for_each(&mut replace);
        }
        block.end.operands_mut().iter_mut().for_each(&mut replace);
    }
}

/// Makes a block's branch a jump, if its arms are cheap and meet at once. Gives where they meet.
fn select(graph: &mut Graph, id: BlockId) -> Option<BlockId> {
    let Graph { function, facts } = graph;
    let End::Branch(condition, arms) = function.blocks[id].end else { return None };
    let [taken, other] = arms.map(|arm| &function.blocks[arm]);
    let (End::Jump(join, ayes), End::Jump(same, noes)) = (&taken.end, &other.end) else {
        return None;
    };
    let cost = |&value: &Value| match function.nodes[value].op {
        Op::Arithmetic(Opcode::Fdiv | Opcode::Sqrt) => Some(8),
        op => op.is_cheap().then_some(1),
    };
    let body: Vec<_> = other.body.iter().chain(&taken.body).copied().take(MAX_COST + 1).collect();
    let choices = ayes.iter().zip(noes).filter(|(aye, no)| aye != no).count();
    let is_uniform = facts[condition].floating.is_some() && !facts[condition].per_thread;
    if join != same
        || is_uniform
        || choices + body.iter().map(cost).sum::<Option<usize>>()? > MAX_COST
    {
        return None;
    }
    let (join, mut added) = (*join, Vec::new());
    let choose = |(&aye, &no): (&Value, &Value)| {
        if aye == no {
            return aye;
        }
        let node = Node::new(Op::Select, function.nodes[aye].ty, &[condition, aye, no]);
        let (low, high) = (facts[aye].low.min(facts[no].low), facts[aye].high.max(facts[no].high));
        let chosen = function.nodes.push(node);
        facts[chosen] = Facts { low, high, ..Facts::default() };
        added.push(chosen);
        chosen
    };
    let arguments = ayes.iter().zip(noes).map(choose).collect();
    let block = &mut function.blocks[id];
    block.body.splice(0..0, added.into_iter().chain(body));
    block.end = End::Jump(join, arguments);
    Some(join)
}

/// Gives a block of its own to each atomic operation that all threads make on one place in global
/// memory, and whose result is not used. A span can then make all of its updates in one.
pub fn isolate_reductions(graph: &mut Graph) {
    let Graph { function, facts } = graph;
    let mut used = EntitySet::new();
    (0..function.blocks.len()).flat_map(|id| function.uses(id)).for_each(|v| _ = used.insert(v));
    let reduces = |&value: &Value| {
        let node = &function.nodes[value];
        matches!(node.op, Op::Atomic(place, _) if matches!(place.region, Region::Global | Region::Generic))
            && !used.contains(value)
            && facts[node.args()[0]].floating.is_some()
            && !facts[node.args()[0]].per_thread
    };
    let blocks = &mut function.blocks;
    for id in 0..blocks.len() {
        while let Some(at) = blocks[id].body.iter().rposition(reduces) {
            for start in [at + 1, at] {
                let jump = End::Jump(blocks.len(), Vec::new());
                let end = std::mem::replace(&mut blocks[id].end, jump);
                let body = blocks[id].body.split_off(start);
                blocks.push(Block { params: Vec::new(), body, end });
            }
        }
    }
    cfg::reorder(function);
}
