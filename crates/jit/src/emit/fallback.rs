//! The second form of a segment that speculates, in which threads go on one at a time.
//!
//! Varying values are in slots at every block's start and end. So a span can stop running in step
//! at any of those: it leaves its other live values on the stack, and each of its threads starts
//! from there in turn. Spans that are too short for a vector start so at the root.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{self as clif, InstBuilder, StackSlotData, StackSlotKind};

use super::Emitter;
use super::value::OWN;
use crate::ir::{BlockId, End, Op, Value, small};
use crate::passes::shape::{Shape, Spans};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resume {
    Start(BlockId),
    /// At the branch that ends the block.
    End(BlockId),
}

/// Words on the stack: the number of the place to resume at, and the span's first and last thread.
const PLACE: usize = 0;
const FIRST: usize = 1;
const LAST: usize = 2;

/// The word of the value with this index. Its stride is in the next.
fn word_of(index: usize) -> usize {
    LAST + 1 + 2 * index
}

impl Emitter<'_, '_> {
    /// The block through which a span stops running in step.
    pub(super) fn retreat(&mut self, place: Resume) -> clif::Block {
        match self.retreats.last() {
            Some(&(last, block)) if last == place => block,
            _ => {
                let block = self.b.create_block();
                self.b.set_cold_block(block);
                self.retreats.push((place, block));
                block
            }
        }
    }

    fn live_at(&self, place: Resume) -> Vec<Value> {
        let (plan, carried) = (self.plan, &self.plan.storage.carried[self.segment]);
        let (blocks, handovers) = (&plan.graph.function.blocks, &plan.handovers[self.segment]);
        let before = |id: &BlockId| handovers.get(id).into_iter().flatten().copied();
        let mut live: Vec<_> = match place {
            Resume::Start(id) => before(&id).chain(blocks[id].params.iter().copied()).collect(),
            Resume::End(id) => {
                let is_own = |value: &Value| {
                    let block = &blocks[id];
                    block
                        .params
                        .iter()
                        .chain(&block.body)
                        .copied()
                        .chain(before(&id))
                        .any(|v| v == *value)
                };
                let end = &blocks[id].end;
                end.successors()
                    .iter()
                    .flat_map(before)
                    .chain(end.condition().filter(is_own))
                    .collect()
            }
        };
        live.retain(|value| !carried.contains(value));
        live.sort_unstable();
        live.dedup();
        live
    }

    /// The floating values that loops read.
    fn invariants(&self) -> Vec<Value> {
        let (graph, blocks) = (&self.plan.graph, &self.plan.segments.blocks[self.segment]);
        let (mut found, mut header) = (Vec::new(), BlockId::MAX);
        for &id in blocks.iter().rev() {
            if let End::Jump(to, _) = graph.function.blocks[id].end
                && (blocks[0]..=id).contains(&to)
            {
                header = header.min(to);
            }
            found.extend(graph.function.uses(id).filter(|&v| header <= id && graph.floats(v)));
        }
        found.retain(|&value| !matches!(self.node(value).op, Op::Const(_) | Op::Input(_)));
        found.sort_unstable();
        found.dedup();
        found
    }

    fn put(&mut self, stack: clif::StackSlot, word: usize, value: clif::Value) {
        let address = self.b.ins().stack_addr(I64, stack, small::<i32>(8 * word));
        self.b.ins().store(OWN, value, address, 0);
    }

    fn take(&mut self, stack: clif::StackSlot, word: usize, ty: clif::Type) -> clif::Value {
        let address = self.b.ins().stack_addr(I64, stack, small::<i32>(8 * word));
        self.b.ins().load(ty, OWN, address, 0)
    }

    /// Writes the second form. It ends by giving `after` the next thread.
    pub(super) fn run_alone(&mut self, spans: &Spans, after: clif::Block) {
        let retreats = std::mem::take(&mut self.retreats);
        let lives: Vec<_> = retreats.iter().map(|&(place, _)| self.live_at(place)).collect();
        let (invariants, longest) = (self.invariants(), lives.iter().map(Vec::len).max());
        let anchors = word_of(longest.unwrap_or(0));
        let bytes = small(8 * (anchors + invariants.len()));
        let stack = StackSlotData::new(StackSlotKind::ExplicitSlot, bytes, 3);
        let (stack, head) = (self.b.create_sized_stack_slot(stack), self.b.create_block());
        let thread = self.b.append_block_param(head, I64);
        for (number, (&(_, block), live)) in retreats.iter().zip(&lives).enumerate() {
            self.b.switch_to_block(block);
            self.hand_over(stack, number, live);
            self.b.ins().jump(head, &[self.thread.into()]);
        }

        self.b.switch_to_block(head);
        (self.spans, self.thread, self.next) = (None, thread, self.b.create_block());
        self.b.append_block_param(self.next, I32);
        self.further = self.int(I64, 0);
        self.firsts.clear();
        self.nearby.clear();
        for &value in lives.iter().flatten() {
            let ty = self.type_of(value);
            self.variables.entry(value).or_insert_with(|| self.b.declare_var(ty));
        }
        self.prepare_all();
        // Cranelift moves nothing out of a loop that has several entries, so give these a use here.
        for (index, value) in invariants.into_iter().enumerate() {
            self.put(stack, anchors + index, self.firsts[&value]);
        }
        self.create_blocks();
        let entries: Vec<_> = retreats.iter().map(|_| self.b.create_block()).collect();
        let number = self.take(stack, PLACE, I32);
        self.switch(number, &entries);
        for ((&(place, _), live), entry) in retreats.iter().zip(&lives).zip(entries) {
            self.b.switch_to_block(entry);
            self.take_over(spans, stack, place, live);
        }
        self.write_blocks();

        let next = self.finish_span();
        let last = self.take(stack, LAST, I64);
        let more = self.b.ins().icmp(IntCC::UnsignedLessThanOrEqual, next, last);
        self.b.ins().brif(more, head, &[next.into()], after, &[next.into()]);
    }

    fn hand_over(&mut self, stack: clif::StackSlot, number: usize, live: &[Value]) {
        for (index, &value) in live.iter().enumerate() {
            if self.shape(value) != Shape::Varying {
                self.put(stack, word_of(index), self.firsts[&value]);
            }
            if self.shape(value) == Shape::Affine {
                self.put(stack, word_of(index) + 1, self.strides[&value]);
            }
        }
        let number = self.int(I32, small(number));
        let last = self.b.ins().iadd(self.thread, self.further);
        for (word, value) in [(PLACE, number), (FIRST, self.thread), (LAST, last)] {
            self.put(stack, word, value);
        }
    }

    fn take_over(&mut self, spans: &Spans, stack: clif::StackSlot, place: Resume, live: &[Value]) {
        self.nearby.clear();
        let first = self.take(stack, FIRST, I64);
        let lane = self.b.ins().isub(self.thread, first);
        for (index, &value) in live.iter().enumerate() {
            let ty = self.type_of(value);
            let own = match spans.shape(value) {
                Shape::Varying => self.load_slot(value),
                Shape::Stride(stride) => {
                    let first = self.take(stack, word_of(index), ty);
                    self.step(first, lane, stride)
                }
                Shape::Affine => {
                    let [first, stride] =
                        [0, 1].map(|at| self.take(stack, word_of(index) + at, ty));
                    self.step_by(first, lane, stride)
                }
            };
            self.b.def_var(self.variables[&value], own);
        }
        match place {
            Resume::Start(id) => self.enter(id, &self.plan.graph.function.blocks[id].params),
            Resume::End(id) => self.end(id),
        }
    }
}
