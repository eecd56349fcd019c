//! Keeps indices and addresses out of slots, where they would lose their strides.
//!
//! One that is a cheap function of the thread's index and of values that its whole group agrees on
//! is computed again in each segment that needs it.

use cranelift_codegen::entity::SecondaryMap;
use cranelift_codegen::ir::Opcode;
use rustc_hash::FxHashMap;

use super::segment::Segments;
use super::{Facts, Graph, prune, storage};
use crate::ir::{BlockId, End, Node, Op, Value};

/// The most operations that are repeated for one value.
const MAX_COST: u32 = 24;

pub fn across_segments(graph: &mut Graph, segments: &Segments) {
    if segments.blocks.len() > 1 {
        segments.blocks.iter().for_each(|blocks| split_counters(graph, segments, blocks[0]));
        repeat(graph, segments);
        prune::remove_unused(&mut graph.function);
    }
}

fn add(graph: &mut Graph, node: Node, facts: Facts) -> Value {
    let value = graph.function.nodes.push(node);
    graph.facts[value] = facts;
    value
}

/// What is added to a parameter to make `next`, if it is all the same for every thread.
fn steps(graph: &Graph, phi: Value, mut next: Value) -> Option<Vec<Value>> {
    let is_step = |value: Value| graph.floats(value) && !graph.facts[value].per_thread;
    let mut steps = Vec::new();
    while next != phi {
        let node = &graph.function.nodes[next];
        let (Op::Arithmetic(Opcode::Iadd), &[a, b]) = (node.op, node.args()) else { return None };
        let (step, rest) = if is_step(a) { (a, b) } else { (b, a) };
        if !is_step(step) || steps.len() == MAX_COST as usize {
            return None;
        }
        steps.push(step);
        next = rest;
    }
    Some(steps)
}

/// In a loop that waits, makes each counter that starts from the thread's index the sum of that
/// start and a counter that all threads agree on.
fn split_counters(graph: &mut Graph, segments: &Segments, header: BlockId) {
    let [before, latch] = segments.predecessors[header][..] else { return };
    if !segments.is_entered(header) {
        return;
    }
    for index in 0..graph.function.blocks[header].params.len() {
        let blocks = &graph.function.blocks;
        let phi = blocks[header].params[index];
        let [start, next] = [before, latch].map(|from| blocks[from].end.arguments()[index]);
        let is_integer = graph.function.nodes[phi].ty.is_int();
        let is_index = is_integer && graph.floats(start) && graph.facts[start].per_thread;
        let Some(steps) = steps(graph, phi, next).filter(|_| is_index) else { continue };
        let (ty, any) = (graph.function.nodes[phi].ty, graph.facts[phi]);
        let sum = |a, b| Node::new(Op::Arithmetic(Opcode::Iadd), ty, &[a, b]);
        let constant = Facts { floating: Some(0), ..Facts::default() };
        let zero = add(graph, Node::new(Op::Const(0), ty, &[]), constant);
        let shared = add(graph, Node::new(Op::Phi, ty, &[]), any);
        let advanced = steps.into_iter().fold(shared, |so_far, step| {
            let value = add(graph, sum(so_far, step), any);
            graph.function.blocks[latch].body.push(value);
            value
        });
        let function = &mut graph.function;
        function.nodes[phi] = sum(start, shared);
        function.blocks[header].params[index] = shared;
        function.blocks[header].body.insert(0, phi);
        for (from, given) in [(before, zero), (latch, advanced)] {
            if let End::Jump(_, arguments) = &mut function.blocks[from].end {
                arguments[index] = given;
            }
        }
    }
}

/// Copies of values, for the start of one segment.
struct Copies<'a> {
    /// The cost of each value that can be computed again.
    costs: &'a mut SecondaryMap<Value, Option<u32>>,
    made: FxHashMap<Value, Value>,
    body: Vec<Value>,
}

impl Copies<'_> {
    /// The cost bounds the recursion.
    fn of(&mut self, graph: &mut Graph, value: Value) -> Value {
        if self.costs[value].is_none() {
            return value;
        } else if let Some(&copy) = self.made.get(&value) {
            return copy;
        }
        let mut node = graph.function.nodes[value];
        node.args_mut().iter_mut().for_each(|arg| *arg = self.of(graph, *arg));
        let copy = add(graph, node, graph.facts[value]);
        self.costs[copy] = self.costs[value];
        self.made.insert(value, copy);
        self.body.push(copy);
        copy
    }
}

fn repeat(graph: &mut Graph, segments: &Segments) {
    let (agreed, steering, homes) =
        (storage::agreed(graph, segments), graph.steering(), graph.homes());
    let mut costs = SecondaryMap::<Value, Option<u32>>::new();
    for &value in graph.function.blocks.iter().flat_map(|block| &block.body) {
        let node = &graph.function.nodes[value];
        if node.op.is_cheap() && steering.contains(value) && !agreed.contains(value) {
            let is_free = |arg: Value| graph.floats(arg) || agreed.contains(arg);
            let operands =
                node.args().iter().map(|&arg| if is_free(arg) { Some(0) } else { costs[arg] });
            costs[value] =
                operands.sum::<Option<u32>>().map(|sum| sum + 1).filter(|&sum| sum <= MAX_COST);
        }
    }
    for (segment, blocks) in segments.blocks.iter().enumerate() {
        let mut copies = Copies { costs: &mut costs, made: FxHashMap::default(), body: Vec::new() };
        let mut local = |graph: &mut Graph, value: &mut Value| {
            if segments.of_block[homes[*value]] != segment {
                *value = copies.of(graph, *value);
            }
        };
        for &id in blocks {
            for value in graph.function.blocks[id].body.clone() {
                let mut node = graph.function.nodes[value];
                node.args_mut().iter_mut().for_each(|arg| local(graph, arg));
                graph.function.nodes[value] = node;
            }
            let mut end = graph.function.blocks[id].end.clone();
            end.operands_mut().iter_mut().for_each(|operand| local(graph, operand));
            graph.function.blocks[id].end = end;
        }
        graph.function.blocks[blocks[0]].body.splice(0..0, copies.body);
    }
}
