//! The loop in which a block does, for each thread of the span, what differs between them.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I32X4, I64};
use cranelift_codegen::ir::{self as clif, InstBuilder};
use cranelift_frontend::Variable;

use super::Emitter;
use super::vector::WIDTH;
use crate::ir::Value;

/// What one block does for each thread, in this order.
#[derive(Default)]
pub struct Work {
    pub operations: Vec<Value>,
    /// A predicate, and where to count the threads for which it holds.
    pub vote: Option<(Value, Variable)>,
    /// Slots to write, each with the value for it: first the block's own values, and then the
    /// parameters of the next block.
    pub saves: Vec<(Value, Value)>,
    pub moves: Vec<(Value, Value)>,
}

impl Work {
    /// The values that it reads besides its operations' operands.
    pub fn results(&self) -> impl Iterator<Item = Value> {
        let saved = self.saves.iter().chain(&self.moves).map(|&(_, from)| from);
        saved.chain(self.vote.map(|(predicate, _)| predicate))
    }
}

impl Emitter<'_, '_> {
    pub(super) fn for_each_lane(&mut self, work: &Work) {
        if work.operations.is_empty() && work.results().next().is_none() {
            return;
        }
        let (count, first) = (self.b.ins().iadd_imm_s(self.further, 1), self.int(I64, 0));
        if let Some((_, ayes)) = work.vote {
            let none = self.int(I32, 0);
            self.b.def_var(ayes, none);
        }
        if self.reduce(work, count).is_some() {
            return;
        }
        if !self.suits_vectors(work) {
            self.lane_loop(first, count, 1, |this| this.scalar_work(work));
        } else if self.spans.is_some_and(|spans| spans.speculates) {
            self.vector_loop(count, work);
        } else {
            let whole = self.b.ins().band_imm_s(count, -WIDTH);
            self.when(whole, |this| this.vector_loop(whole, work));
            let rest = self.b.ins().band_imm_s(count, WIDTH - 1);
            self.when(rest, |this| this.lane_loop(whole, count, 1, |this| this.scalar_work(work)));
        }
    }

    fn when(&mut self, condition: clif::Value, then: impl FnOnce(&mut Self)) {
        let after = self.b.create_block();
        self.require(condition, after);
        then(self);
        self.b.ins().jump(after, &[]);
        self.b.switch_to_block(after);
    }

    fn scalar_work(&mut self, work: &Work) {
        for &value in &work.operations {
            let result = self.operation(value);
            self.nearby.extend(result.map(|result| (value, result)));
        }
        if let Some((predicate, ayes)) = work.vote {
            let holds = self.get(predicate);
            let holds = self.b.ins().uextend(I32, holds);
            self.accumulate(ayes, holds);
        }
        self.save(&work.saves);
        self.save(&work.moves);
    }

    fn accumulate(&mut self, sum: Variable, more: clif::Value) {
        let before = self.b.use_var(sum);
        let after = self.b.ins().iadd(before, more);
        self.b.def_var(sum, after);
    }

    fn vector_loop(&mut self, count: clif::Value, work: &Work) {
        let first = self.int(I64, 0);
        let Some((_, ayes)) = work.vote else {
            return self.lane_loop(first, count, WIDTH, |this| _ = this.vector_work(work));
        };
        let (sums, none) = (self.b.declare_var(I32X4), self.repeated(I32, 0));
        self.b.def_var(sums, none);
        self.lane_loop(first, count, WIDTH, |this| {
            let holds = this.vector_work(work).unwrap_or(none);
            this.accumulate(sums, holds);
        });
        // Each lane of a mask is 0 or -1.
        let mut sums = self.b.use_var(sums);
        for others in [[2, 3, 0, 1], [1, 0, 3, 2]] {
            let others = self.pick([sums; 2], others, I32);
            sums = self.b.ins().iadd(sums, others);
        }
        let sum = self.b.ins().extractlane(sums, 0);
        let sum = self.b.ins().ineg(sum);
        self.b.def_var(ayes, sum);
    }

    /// Runs `body` at least once.
    pub(super) fn lane_loop(
        &mut self,
        start: clif::Value,
        end: clif::Value,
        step: i64,
        body: impl FnOnce(&mut Self),
    ) {
        let (head, after) = (self.b.create_block(), self.b.create_block());
        let lane = self.b.append_block_param(head, I64);
        self.b.ins().jump(head, &[start.into()]);
        self.b.switch_to_block(head);
        self.lane = Some(lane);
        body(self);
        self.lane = None;
        self.nearby.clear();
        let next = self.b.ins().iadd_imm_s(lane, step);
        let more = self.b.ins().icmp(IntCC::UnsignedLessThan, next, end);
        self.b.ins().brif(more, head, &[next.into()], after, &[]);
        self.b.switch_to_block(after);
    }
}
