//! Removes what a function does not need: unused values, settled branches and repeated checks.

use cranelift_codegen::entity::EntitySet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::cfg;
use crate::ir::{End, Function, Op, Value};

pub fn prune(function: &mut Function) {
    for id in 0..function.blocks.len() {
        if let End::Branch(condition, to) = function.blocks[id].end
            && let Some(known) = function.constant(condition)
        {
            function.blocks[id].end = End::Jump(to[usize::from(known == 0)], Vec::new());
        }
    }
    cfg::reorder(function);
    remove_repeated_checks(function);
    remove_unused(function);
    // A thread that has only to leave need not meet the others first.
    for id in (0..function.blocks.len()).rev() {
        if let End::Jump(to, _) = function.blocks[id].end
            && function.blocks[to].body.is_empty()
            && let End::Leave(wait) = function.blocks[to].end
        {
            function.blocks[id].end = End::Leave(wait);
        }
    }
    cfg::reorder(function);
}

fn remove_repeated_checks(function: &mut Function) {
    for block in &mut function.blocks {
        let mut passed = FxHashSet::default();
        block.body.retain(|&value| {
            let node = &function.nodes[value];
            let Op::Check { place, size, write, .. } = node.op else { return true };
            let key = |write| (node.args()[0], place, size, write);
            let writable = passed.contains(&key(true));
            !writable && passed.insert(key(write))
        });
    }
}

/// What is given for each block parameter.
pub fn incoming(function: &Function) -> FxHashMap<Value, Vec<Value>> {
    let mut incoming = FxHashMap::<_, Vec<_>>::default();
    for block in &function.blocks {
        if let End::Jump(to, arguments) = &block.end {
            for (param, argument) in function.blocks[*to].params.iter().zip(arguments) {
                incoming.entry(*param).or_default().push(*argument);
            }
        }
    }
    incoming
}

/// The values from which `pending` are computed, themselves included, going back only through the
/// operations that `through` accepts.
pub fn sources(
    function: &Function,
    mut pending: Vec<Value>,
    through: impl Fn(Op) -> bool,
) -> EntitySet<Value> {
    let incoming = incoming(function);
    let mut found = EntitySet::new();
    while let Some(value) = pending.pop() {
        if found.insert(value) && through(function.nodes[value].op) {
            pending.extend(function.nodes[value].args());
            pending.extend(incoming.get(&value).into_iter().flatten());
        }
    }
    found
}

pub fn remove_unused(function: &mut Function) {
    let bodies = function.blocks.iter().flat_map(|block| &block.body).copied();
    let effects = bodies.filter(|&value| function.nodes[value].op.has_effect());
    let conditions = function.blocks.iter().filter_map(|block| block.end.condition());
    let used = sources(function, effects.chain(conditions).collect(), |_| true);
    let params: Vec<_> = function.blocks.iter().map(|block| block.params.clone()).collect();
    for block in &mut function.blocks {
        block.params.retain(|&value| used.contains(value));
        block.body.retain(|&value| used.contains(value));
        if let End::Jump(to, arguments) = &mut block.end {
            let mut params = params[*to].iter();
            arguments.retain(|_| params.next().is_some_and(|&param| used.contains(param)));
        }
    }
}
