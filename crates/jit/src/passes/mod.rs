//! From a lowered function to a plan for running many threads through it.
//!
//! In order: [`ssa`] gives values single definitions and simplifies them, [`reshape`] removes small
//! branches, [`segment`] cuts the function where threads wait, [`shape`] finds how values differ
//! between neighbouring threads, and [`storage`] finds a place for those that outlive a block.

mod budget;
mod cfg;
mod fold;
pub mod handover;
mod prune;
mod recompute;
mod reshape;
pub mod segment;
pub mod shape;
pub mod ssa;
pub mod storage;
pub mod stride;

use cranelift_codegen::entity::{EntitySet, SecondaryMap};

use crate::ir::{BlockId, Function, Op, Value};
use budget::Budget;
use handover::Handovers;
use segment::Segments;
use shape::Spans;
use storage::Storage;

/// What is known of a value wherever it is used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    /// Bounds of an integer, read as signed.
    pub low: i64,
    pub high: i64,
    /// Set for a cheap function of inputs alone, to its cost. Such a value floats: it is in no
    /// block, and each segment that needs it computes it again.
    pub floating: Option<u32>,
    /// Whether a floating value depends on the thread's index.
    pub per_thread: bool,
}

/// A function in SSA form, with its blocks in reverse postorder.
pub struct Graph {
    pub function: Function,
    pub facts: SecondaryMap<Value, Facts>,
}

impl Graph {
    pub fn floats(&self, value: Value) -> bool {
        self.facts[value].floating.is_some()
    }

    /// The block that defines each value that does not float.
    fn homes(&self) -> SecondaryMap<Value, BlockId> {
        let mut homes = SecondaryMap::new();
        for (id, block) in self.function.blocks.iter().enumerate() {
            block.params.iter().chain(&block.body).for_each(|&value| homes[value] = id);
        }
        homes
    }

    fn steering(&self) -> Steering {
        let function = &self.function;
        let nodes =
            function.blocks.iter().flat_map(|block| &block.body).map(|&v| &function.nodes[v]);
        let addresses = nodes.filter(|n| matches!(n.op, Op::Check { .. })).map(|n| n.args()[0]);
        let conditions = function.blocks.iter().filter_map(|block| block.end.condition());
        prune::sources(function, addresses.chain(conditions).collect(), |op| {
            op.is_pure() || op == Op::Phi
        })
    }
}

/// The values on which an address or a branch depends.
pub type Steering = EntitySet<Value>;

/// Everything that code generation needs to know of one function.
pub struct Plan {
    pub graph: Graph,
    pub segments: Segments,
    /// For each segment, how it runs threads in step, if it can.
    pub spans: Vec<Option<Spans>>,
    /// For each segment that speculates, what its threads need to go on alone.
    pub handovers: Vec<Handovers>,
    pub steering: Steering,
    pub storage: Storage,
    /// Whether the function is so large that its code must be kept short.
    pub is_large: bool,
}

impl Plan {
    /// `polls` says whether a call to the kernel's function with an index may poll.
    pub fn of(mut graph: Graph, polls: impl Fn(usize) -> bool) -> Self {
        reshape::flatten(&mut graph);
        reshape::isolate_reductions(&mut graph);
        segment::insert_yields(&mut graph, polls);
        let segments = Segments::of(&graph.function);
        recompute::across_segments(&mut graph, &segments);
        let (homes, steering) = (graph.homes(), graph.steering());
        let carried = storage::carried(&graph, &segments, &homes, &steering);
        let mut budget = Budget::of(&graph.function);
        let in_step = |(index, blocks): (usize, &Vec<_>)| {
            let spans = |may_speculate| {
                Spans::of(&graph, &steering, blocks, &carried[index], may_speculate)
            };
            match spans(budget.affords(&graph.function, blocks)) {
                Some(bold) if bold.speculates => {
                    budget.spend(&graph.function, blocks);
                    (Some(bold), handover::of(&graph, &segments, &carried, index))
                }
                plain => (plain, Handovers::default()),
            }
        };
        let (spans, handovers): (Vec<_>, _) =
            segments.blocks.iter().enumerate().map(in_step).unzip();
        let storage = Storage::of(&graph, &segments, &homes, &spans, carried);
        Self { graph, segments, spans, handovers, steering, storage, is_large: budget.is_large }
    }
}
