//! Compiles one kernel with all that it may call.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::CompileError;
use crate::artifact::{Artifact, Exit, Frame, Request, Segment, Service, Wait};
use crate::emit::{self, Assembler};
use crate::ir::End;
use crate::layout::Reach;
use crate::lower::{self, MAX_OPERATIONS, Unit};
use crate::passes::{Graph, Plan, segment, ssa};
use crate::runtime::MAX_SLOTS;
use crate::source::Source;

/// The local memory that a thread has for recursive calls, beyond one frame of each function.
const RECURSION_BYTES: u64 = 64 << 10;
/// The most local memory that a thread may have, calls included.
const MAX_STACK_BYTES: u64 = 1 << 20;

/// A panic in the compiler fails the kernel, and not the process that is our host.
pub fn compile(source: &Source, reach: &Reach) -> Result<Artifact, CompileError> {
    catch_unwind(AssertUnwindSafe(|| build(source, reach))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(CompileError::Backend(format!("internal error: {text}")))
    })
}

fn build(source: &Source, reach: &Reach) -> Result<Artifact, CompileError> {
    let module = source.module();
    let defined = reach.functions.iter().filter_map(|&id| {
        let function = &module.functions[id.index()];
        Some((id, function, function.body.as_ref()?))
    });
    let unit = Unit {
        module,
        reach,
        pointed_to: &source.calls.pointed_to,
        variables: &source.variable_indices,
        functions: defined.clone().map(|(id, ..)| id).zip(0..).collect(),
        requests: vec![Request { service: Service::Refuel, line: 0 }].into(),
        routines: Vec::new().into(),
        host_has_fma: emit::host_has_fma()?,
        is_witnessed: source.is_witnessed,
        operations: 0.into(),
    };
    let too_large = |what: String| CompileError::Unsupported {
        line: module.functions[reach.functions[0].index()].line,
        what,
    };
    let (mut graphs, mut functions) = (Vec::new(), Vec::new());
    for (_, function, body) in defined {
        let lowered = lower::lower(&unit, function, body)?;
        let (local_bytes, extent) = (lowered.frame_bytes, lowered.extent);
        functions.push(Frame { local_bytes, extent, ..Frame::default() });
        let graph = ssa::build(lowered.function, MAX_OPERATIONS);
        graphs.push(
            graph.ok_or_else(|| {
                too_large(format!("merging over {MAX_OPERATIONS} values at labels"))
            })?,
        );
    }
    let callees: Vec<_> = graphs.iter().map(callees).collect();
    let polls = polling(&graphs, &callees);
    let stack_bytes = stack_bytes(&functions, &callees).next_multiple_of(reach.frame_alignment);
    if stack_bytes > MAX_STACK_BYTES {
        return Err(too_large(format!("a stack of over {MAX_STACK_BYTES} bytes")));
    }

    let mut assembler = Assembler::new()?;
    let service_stub = assembler.service_stub()?;
    let mut segments = Vec::new();
    for (function, graph) in graphs.into_iter().enumerate() {
        let plan = Plan::of(graph, |callee| polls[callee]);
        let (entry, slots) = (segments.len(), plan.storage.slot_counts);
        if slots.iter().any(|&count| count > MAX_SLOTS) {
            return Err(too_large(format!("keeping over {MAX_SLOTS} values across a wait")));
        }
        functions[function] = Frame { entry, slots, ..functions[function] };
        for index in 0..plan.segments.blocks.len() {
            let (code, exits) = assembler.segment(&plan, index)?;
            let exits = exits.into_iter().map(|exit| Exit { resume: entry + exit.resume, ..exit });
            segments.push(Segment { code, function, exits: exits.collect() });
        }
    }
    Ok(Artifact {
        code: assembler.code,
        service_stub,
        functions,
        segments,
        requests: unit.requests.into_inner(),
        routines: unit.routines.into_inner(),
        stack_bytes,
        observes_others: polls[0],
    })
}

fn callees(graph: &Graph) -> Vec<usize> {
    let calls = graph.function.blocks.iter().filter_map(|block| match block.end {
        End::Suspend(Wait::Call(callee), _) => Some(callee),
        _ => None,
    });
    calls.collect()
}

/// Whether each function, or anything that it calls, polls.
fn polling(graphs: &[Graph], callees: &[Vec<usize>]) -> Vec<bool> {
    let mut polls: Vec<_> = graphs.iter().map(segment::polls).collect();
    while let Some(caller) = (0..polls.len())
        .rev()
        .find(|&f| !polls[f] && callees[f].iter().any(|&callee| polls[callee]))
    {
        polls[caller] = true;
    }
    polls
}

/// The deepest chain of frames, or an allowance where recursion leaves that unbounded.
fn stack_bytes(functions: &[Frame], callees: &[Vec<usize>]) -> u64 {
    let mut callers = vec![0; functions.len()];
    callees.iter().flatten().for_each(|&callee| callers[callee] += 1);
    let (mut starts, mut deepest, mut ready) = (vec![0; functions.len()], 0, vec![0]);
    while let Some(function) = ready.pop() {
        let Frame { local_bytes, extent, .. } = functions[function];
        let start = starts[function];
        deepest = u64::max(deepest, start + extent);
        for &callee in &callees[function] {
            starts[callee] = starts[callee].max(start + local_bytes);
            callers[callee] -= 1;
            ready.extend((callers[callee] == 0).then_some(callee));
        }
    }
    let in_cycles = functions.iter().zip(callers).filter(|(_, callers)| *callers > 0);
    let recursive = in_cycles.map(|(frame, _)| frame.extent).reduce(|a, b| a + b);
    deepest + recursive.map_or(0, |frames| frames + RECURSION_BYTES)
}
