//! Finds how a segment can run a span of neighbouring threads in step.
//!
//! Most indices and addresses grow by a fixed stride from one thread to the next, and most branches
//! compare such an index with a bound. A span is cut short, before it starts, so that each such
//! comparison has one outcome in it. Control flow, index arithmetic and bounds checks then cost
//! once a span, and only the work on data is done for each thread.
//!
//! What cannot be known before the span starts, such as a branch on data or on a loop's index, is
//! tested on the way. Such a segment *speculates*: where a test fails, the span's threads go on
//! one at a time.

use cranelift_codegen::ir::types::{I32, I64};
use rustc_hash::{FxHashMap, FxHashSet};

use super::stride::{Guard, Rule};
use super::{Graph, Steering};
use crate::artifact::Region;
use crate::ir::{BlockId, Coordinate, End, Input, Op, Order, Value, signed};

/// How many uniform loads a block makes ahead of its loop over lanes, if it has the choice.
const HELD_LOADS: usize = 4;

/// How a value differs between the threads of a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Each thread has this much more than the one before, with wrapping.
    Stride(i64),
    /// The same, by a stride that is known only at run time.
    Affine,
    Varying,
}

impl Shape {
    pub const UNIFORM: Self = Self::Stride(0);

    /// Whether an address of this shape has all of its accesses checked at once.
    pub fn is_regular(self) -> bool {
        match self {
            Self::Stride(stride) => stride.unsigned_abs() <= 1 << 30,
            Self::Affine => true,
            Self::Varying => false,
        }
    }

    /// The shape of a value that has one of two shapes, the same for the whole span.
    pub fn either(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Varying, _) | (_, Self::Varying) => Self::Varying,
            _ => Self::Affine,
        }
    }
}

#[derive(Default)]
pub struct Spans {
    shapes: FxHashMap<Value, Shape>,
    /// What cuts a span short before it starts.
    pub guards: Vec<Guard>,
    /// What must hold of the whole span for a value to have its shape.
    pub tests: FxHashMap<Value, Vec<Guard>>,
    /// Whether there are tests, or branches on varying values.
    pub speculates: bool,
    /// Whether a span must end with its row of threads, or with its plane.
    pub within_row: bool,
    pub within_plane: bool,
    /// A span may cross rows only in a block whose width is each of these.
    pub pitches: Vec<u16>,
}

struct Analysis<'a> {
    graph: &'a Graph,
    steering: &'a Steering,
    may_speculate: bool,
    spans: Spans,
    /// The values that can be computed before the span starts.
    early: FxHashSet<Value>,
    guards: FxHashMap<Value, Vec<Guard>>,
}

/// What a block has done before an operation. Uniform operations run ahead of all that varies.
#[derive(Clone, Copy, Default)]
struct Earlier {
    /// Something that must stay ahead of any load.
    ordered: bool,
    /// A request such as `printf`, which a fault must not overtake.
    requested: bool,
}

impl Spans {
    pub fn shape(&self, value: Value) -> Shape {
        self.shapes.get(&value).copied().unwrap_or(Shape::Varying)
    }

    /// `None` if the threads of a span might branch apart, with no test for it.
    pub fn of(
        graph: &Graph,
        steering: &Steering,
        blocks: &[BlockId],
        carried: &[Value],
        may_speculate: bool,
    ) -> Option<Self> {
        let function = &graph.function;
        let (early, guards) = (carried.iter().copied().collect(), FxHashMap::default());
        let spans = Self::default();
        let mut analysis = Analysis { graph, steering, may_speculate, spans, early, guards };
        let shapes = &mut analysis.spans.shapes;
        shapes.extend(function.blocks[blocks[0]].params.iter().map(|&phi| (phi, Shape::Varying)));
        shapes.extend(carried.iter().map(|&value| (value, Shape::UNIFORM)));
        blocks.iter().flat_map(|&id| function.uses(id)).for_each(|v| analysis.visit_floating(v));
        while analysis.pass(blocks)? {}
        analysis.sink_loads(blocks);
        let mut guards: Vec<_> = analysis.guards.into_iter().collect();
        guards.sort_unstable_by_key(|(value, _)| *value);
        let mut seen = FxHashSet::default();
        let guards = guards.into_iter().flat_map(|(_, guards)| guards);
        Some(Self {
            guards: guards.filter(|guard| seen.insert(*guard)).collect(),
            ..analysis.spans
        })
    }
}

impl Analysis<'_> {
    /// Floating values are shallow, which bounds the recursion.
    fn visit_floating(&mut self, value: Value) {
        if self.graph.floats(value) && !self.spans.shapes.contains_key(&value) {
            let node = &self.graph.function.nodes[value];
            node.args().iter().for_each(|&arg| self.visit_floating(arg));
            self.visit(value, Earlier::default());
        }
    }

    /// Gives whether a loop's parameter changed, so that another pass is needed.
    fn pass(&mut self, blocks: &[BlockId]) -> Option<bool> {
        let function = &self.graph.function;
        let mut again = false;
        self.spans.tests.clear();
        self.spans.speculates = false;
        for &id in blocks {
            let block = &function.blocks[id];
            let mut earlier = Earlier::default();
            for &value in &block.body {
                self.visit(value, earlier);
                let op = function.nodes[value].op;
                earlier.requested |= matches!(op, Op::Service(_));
                earlier.ordered |= op.has_effect() && !matches!(op, Op::Check { .. })
                    || matches!(op, Op::Load(_, Order::Strong | Order::Fenced));
            }
            if block.end.condition().is_some_and(|v| self.spans.shape(v) != Shape::UNIFORM) {
                if !self.may_speculate || !matches!(block.end, End::Branch(..)) {
                    return None;
                }
                self.spans.speculates = true;
            }
            if let End::Jump(to, arguments) = &block.end
                && blocks.binary_search(to).is_ok()
            {
                for (&param, &argument) in function.blocks[*to].params.iter().zip(arguments) {
                    let (given, before) =
                        (self.spans.shape(argument), self.spans.shapes.get(&param).copied());
                    let shape = self.fit(param, before.unwrap_or(given).either(given));
                    self.spans.shapes.insert(param, shape);
                    again |= *to <= id && before != Some(shape);
                }
            }
        }
        Some(again)
    }

    /// Moves uniform loads into a block's loop over lanes, where there are too many for registers
    /// and nothing else needs them.
    fn sink_loads(&mut self, blocks: &[BlockId]) {
        let function = &self.graph.function;
        let (mut loads, mut pinned) = (FxHashMap::default(), FxHashSet::<Value>::default());
        for &id in blocks {
            let block = &function.blocks[id];
            pinned.extend(block.end.arguments());
            for &value in &block.body {
                let (node, varies) =
                    (&function.nodes[value], self.spans.shape(value) == Shape::Varying);
                pinned.extend(
                    node.args().iter().filter(|arg| !varies || loads.get(*arg) != Some(&id)),
                );
                if matches!(node.op, Op::Load(..)) && node.ty.is_float() && !varies {
                    loads.insert(value, id);
                }
            }
        }
        for &id in blocks {
            let body = function.blocks[id].body.iter().copied();
            let free = body.filter(|value| loads.contains_key(value) && !pinned.contains(value));
            self.spans.shapes.extend(free.skip(HELD_LOADS).map(|load| (load, Shape::Varying)));
        }
    }

    /// The nearest shape that the value can have, and that is worth its cost.
    fn fit(&self, value: Value, shape: Shape) -> Shape {
        let ty = self.graph.function.nodes[value].ty;
        match shape {
            Shape::UNIFORM => shape,
            Shape::Stride(stride) if ty.is_int() => {
                Shape::Stride(signed(stride.cast_unsigned(), ty))
            }
            Shape::Affine if [I32, I64].contains(&ty) && self.steering.contains(value) => shape,
            _ => Shape::Varying,
        }
    }

    fn visit(&mut self, value: Value, Earlier { ordered, requested }: Earlier) {
        let node = &self.graph.function.nodes[value];
        let uniform = node.args().iter().all(|&arg| self.spans.shape(arg) == Shape::UNIFORM);
        let early = node.op.is_pure() && node.args().iter().all(|arg| self.early.contains(arg));
        let mut guards = Vec::new();
        let shape = match node.op {
            Op::Input(Input::Thread(coordinate)) => {
                self.spans.within_row |= matches!(coordinate, Coordinate::X | Coordinate::Y);
                self.spans.within_plane |= coordinate != Coordinate::Linear;
                if let Coordinate::Pitched(pitch) = coordinate {
                    self.spans.pitches.push(pitch);
                }
                Shape::Stride((!matches!(coordinate, Coordinate::Y | Coordinate::Z)).into())
            }
            Op::Load(place, Order::Weak)
                if uniform && !ordered && place.region != Region::Local =>
            {
                Shape::UNIFORM
            }
            Op::Check { .. } if !requested && self.spans.shape(node.args()[0]).is_regular() => {
                Shape::UNIFORM
            }
            op if !op.is_pure() => Shape::Varying,
            _ if uniform => Shape::UNIFORM,
            _ => {
                let (graph, steers) = (self.graph, self.steering.contains(value));
                let rule = Rule { graph, spans: &self.spans, value, steers, guards: &mut guards };
                let shape = rule.shape();
                // A test that is likely to fail, or that steers nothing, costs more than it saves.
                let testable = self.may_speculate
                    && steers
                    && guards.iter().all(|guard| guard.is_rarely_met(&self.spans));
                shape.filter(|_| early || guards.is_empty() || testable).unwrap_or(Shape::Varying)
            }
        };
        let shape = self.fit(value, shape);
        if shape != Shape::Varying && early {
            // A guard on a costly operation would have it run on paths that do not need it.
            if !matches!(node.op, Op::Routine(_)) {
                self.early.insert(value);
            }
            self.guards.insert(value, guards);
        } else if shape != Shape::Varying && !guards.is_empty() {
            self.spans.tests.insert(value, guards);
            self.spans.speculates = true;
        }
        self.spans.shapes.insert(value, shape);
    }
}
