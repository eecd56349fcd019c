//! A segment's control flow: the loop over spans, its blocks and its exits.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I16, I32, I64};
use cranelift_codegen::ir::{self as clif, BlockArg, InstBuilder, JumpTableData};

use super::Emitter;
use super::fallback::Resume;
use super::lanes::Work;
use super::value::{FIXED, OWN};
use super::vector::WIDTH;
use crate::artifact::{Exit, Wait};
use crate::ir::{BlockId, End, Op, Value, small};
use crate::passes::handover;
use crate::passes::shape::{Shape, Spans};
use crate::runtime::{Context, Coordinates, MAX_CARRIED, Record};

impl Emitter<'_, '_> {
    pub(super) fn run_threads(&mut self, first: clif::Value, end: clif::Value) {
        let root = self.plan.segments.blocks[self.segment][0];
        let [head, after, done] = [(); 3].map(|()| self.b.create_block());
        self.thread = self.b.append_block_param(head, I64);
        let following = self.b.append_block_param(after, I64);
        self.b.append_block_param(self.next, I32);
        let no_exit = self.int(I32, -1);
        self.set_field(offset_of!(Context, last_exit), no_exit);
        let zero = self.int(I64, 0);
        self.set_field(offset_of!(Context, record_count), zero);
        self.b.ins().jump(head, &[first.into()]);

        self.b.switch_to_block(head);
        self.further = zero;
        self.prepare_all();
        if let Some(spans) = self.spans {
            self.start_span(spans, root, end);
        }
        self.create_blocks();
        let params = self.held_params(root);
        let arguments: Vec<BlockArg> =
            params.iter().map(|&phi| self.load_slot(phi).into()).collect();
        self.b.ins().jump(self.blocks[&root], &arguments);
        self.write_blocks();
        let next = self.finish_span();
        self.b.ins().jump(after, &[next.into()]);
        if let Some(spans) = self.spans.filter(|spans| spans.speculates) {
            self.run_alone(spans, after);
        }

        self.b.switch_to_block(after);
        let more = self.b.ins().icmp(IntCC::UnsignedLessThan, following, end);
        self.b.ins().brif(more, head, &[following.into()], done, &[]);
        self.b.switch_to_block(done);
        let count = if self.exits.len() > 1 {
            let count = self.record_count();
            self.b.ins().ireduce(I32, count)
        } else {
            let (index, only) = (self.int(I64, 0), self.int(I32, 0));
            self.record(index, first, only);
            self.int(I32, 1)
        };
        self.b.ins().return_(&[count]);

        self.b.switch_to_block(self.stop);
        self.b.set_cold_block(self.stop);
        let none = self.int(I32, 0);
        self.b.ins().return_(&[none]);
    }

    /// Reads what the group carries, and prepares the floating values.
    pub(super) fn prepare_all(&mut self) {
        let plan = self.plan;
        for (index, &value) in plan.storage.carried[self.segment].iter().enumerate() {
            let carried = self.field(self.type_of(value), offset_of!(Context, carried) + 8 * index);
            self.firsts.insert(value, carried);
        }
        let blocks = plan.segments.blocks[self.segment].iter();
        blocks.flat_map(|&id| plan.graph.function.uses(id)).for_each(|v| self.prepare(v));
    }

    fn start_span(&mut self, spans: &Spans, root: BlockId, end: clif::Value) {
        self.further = self.measure_span(spans, end);
        if !spans.speculates {
            // Without a use here, Cranelift would work this out again on each path that needs it.
            return self.set_field(offset_of!(Context, anchor), self.further);
        }
        // The second form takes what does not fill a vector.
        let long =
            self.b.ins().icmp_imm_u(IntCC::UnsignedGreaterThanOrEqual, self.further, WIDTH - 1);
        let count = self.b.ins().iadd_imm_s(self.further, 1);
        let whole = self.b.ins().band_imm_s(count, -WIDTH);
        let whole = self.b.ins().iadd_imm_s(whole, -1);
        self.further = self.b.ins().select(long, whole, self.further);
        self.set_field(offset_of!(Context, anchor), self.further);
        let short = self.retreat(Resume::Start(root));
        self.require(long, short);
    }

    pub(super) fn create_blocks(&mut self) {
        for &id in &self.plan.segments.blocks[self.segment] {
            let block = self.b.create_block();
            for phi in self.held_params(id) {
                let ty = self.type_of(phi);
                self.firsts.insert(phi, self.b.append_block_param(block, ty));
                if self.shape(phi) == Shape::Affine {
                    self.strides.insert(phi, self.b.append_block_param(block, ty));
                }
            }
            self.blocks.insert(id, block);
        }
    }

    pub(super) fn write_blocks(&mut self) {
        self.plan.segments.blocks[self.segment].iter().for_each(|&id| self.block(id));
    }

    /// The parameters of a block that are held in registers.
    fn held_params(&self, id: BlockId) -> Vec<Value> {
        let params = self.plan.graph.function.blocks[id].params.iter().copied();
        params.filter(|&phi| self.is_held(phi)).collect()
    }

    fn is_held(&self, phi: Value) -> bool {
        self.shape(phi) != Shape::Varying && !self.plan.storage.carried[self.segment].contains(&phi)
    }

    fn block(&mut self, id: BlockId) {
        let plan = self.plan;
        let function = &plan.graph.function;
        let block = &function.blocks[id];
        self.b.switch_to_block(self.blocks[&id]);
        self.nearby.clear();
        for phi in block.params.iter().filter(|phi| self.variables.contains_key(phi)) {
            self.b.def_var(self.variables[phi], self.firsts[phi]);
        }
        let checks = self.group_checks(&block.body);
        let mut work = Work::default();
        for &value in block.params.iter().chain(&block.body) {
            let phi = function.nodes[value].op == Op::Phi;
            let slot = plan.storage.slots.get(&value);
            if self.shape(value) == Shape::Varying {
                work.operations.extend((!phi).then_some(value));
                work.saves.extend((slot.is_some() && !phi).then_some((value, value)));
                continue;
            } else if let Some(group) = checks.get(&value) {
                self.check(group);
            } else if !self.firsts.contains_key(&value) {
                self.test(value, id);
                if let Some(result) = self.operation(value) {
                    self.define(value, result);
                }
            }
            // A parameter that only other segments give is in its slot already.
            if slot.is_some_and(|slot| slot.outlives) && !(phi && plan.segments.is_entered(id)) {
                match self.spans {
                    Some(_) => work.saves.push((value, value)),
                    None => self.save(&[(value, value)]),
                }
            }
        }
        if let End::Jump(to, arguments) = &block.end {
            let leaves = plan.segments.of_block[*to] != self.segment;
            let pairs = function.blocks[*to].params.iter().copied().zip(arguments.iter().copied());
            work.moves.extend(pairs.filter(|(phi, _)| {
                plan.storage.slots.contains_key(phi) && (leaves || !self.is_held(*phi))
            }));
        }
        match block.end {
            _ if self.spans.is_none() => self.save(&work.moves),
            End::Branch(condition, to) if self.shape(condition) != Shape::UNIFORM => {
                let ayes = self.b.declare_var(I32);
                self.for_each_lane(&Work { vote: Some((condition, ayes)), ..work });
                let ayes = self.b.use_var(ayes);
                return self.branch_if_agreed(id, ayes, to);
            }
            _ => self.for_each_lane(&work),
        }
        self.end(id);
    }

    fn branch_if_agreed(&mut self, id: BlockId, ayes: clif::Value, [taken, other]: [BlockId; 2]) {
        self.require(ayes, self.blocks[&other]);
        let (ayes, split) = (self.widen(ayes), self.retreat(Resume::End(id)));
        let all = self.b.ins().icmp(IntCC::UnsignedGreaterThan, ayes, self.further);
        self.b.ins().brif(all, self.blocks[&taken], &[], split, &[]);
    }

    /// Jumps to a block of this segment.
    pub(super) fn enter(&mut self, to: BlockId, arguments: &[Value]) {
        let mut held = Vec::<BlockArg>::new();
        for (&phi, &argument) in self.plan.graph.function.blocks[to].params.iter().zip(arguments) {
            if self.is_held(phi) {
                held.push(self.get(argument).into());
            }
            if self.shape(phi) == Shape::Affine {
                held.push(self.stride(argument).into());
            }
        }
        self.b.ins().jump(self.blocks[&to], &held);
    }

    /// Jumps to the block at the index, or to the last one.
    pub(super) fn switch(&mut self, index: clif::Value, targets: &[clif::Block]) {
        let calls: Vec<_> = targets.iter().map(|&to| self.b.func.dfg.block_call(to, &[])).collect();
        let (listed, beyond) = calls.split_at(calls.len() - 1);
        let table = self.b.create_jump_table(JumpTableData::new(beyond[0], listed));
        self.b.ins().br_table(index, table);
    }

    pub(super) fn end(&mut self, id: BlockId) {
        let plan = self.plan;
        match &plan.graph.function.blocks[id].end {
            End::Jump(to, arguments) if plan.segments.of_block[*to] == self.segment => {
                if *to <= id {
                    self.burn_fuel();
                }
                self.enter(*to, arguments);
            }
            End::Jump(to, _) => self.exit(id, Wait::Join, Some(*to)),
            End::Branch(condition, [taken, other]) => {
                let condition = self.get(*condition);
                self.b.ins().brif(condition, self.blocks[taken], &[], self.blocks[other], &[]);
            }
            End::Switch(index, targets) => {
                let index = self.get(*index);
                self.switch(index, &Vec::from_iter(targets.iter().map(|to| self.blocks[to])));
            }
            End::Suspend(wait, resume) => self.exit(id, *wait, Some(*resume)),
            End::Leave(wait) => self.exit(id, *wait, None),
        }
    }

    /// Every loop looks up now and then, so that it can be cancelled and memory can be unmapped.
    fn burn_fuel(&mut self) {
        let fuel = self.fresh_field(I64, offset_of!(Context, fuel));
        let spent = self.b.ins().bnot(self.further);
        let fuel = self.b.ins().iadd(fuel, spent);
        self.set_field(offset_of!(Context, fuel), fuel);
        let enough = self.b.ins().icmp_imm_s(IntCC::SignedGreaterThanOrEqual, fuel, 0);
        self.unless(&[enough], |this| {
            this.request(0, [this.context; 2]);
        });
    }

    /// Runs `slow` out of line when any condition fails.
    pub(super) fn unless(&mut self, conditions: &[clif::Value], slow: impl FnOnce(&mut Self)) {
        let cold = self.b.create_block();
        self.b.set_cold_block(cold);
        let mut after = cold;
        for (index, &condition) in conditions.iter().enumerate() {
            if index > 0 {
                self.b.switch_to_block(after);
            }
            after = self.b.create_block();
            self.b.ins().brif(condition, after, &[], cold, &[]);
        }
        self.b.switch_to_block(cold);
        slow(self);
        self.go_on_unless_stopped(after);
    }

    pub(super) fn go_on_unless_stopped(&mut self, after: clif::Block) {
        let stopped = self.fresh_field(I32, offset_of!(Context, stopped));
        self.b.ins().brif(stopped, self.stop, &[], after, &[]);
        self.b.switch_to_block(after);
    }

    fn exit(&mut self, from: BlockId, wait: Wait, to: Option<BlockId>) {
        let plan = self.plan;
        let resume = to.map_or(0, |to| plan.segments.of_block[to]);
        let carried =
            handover::carried_out(&plan.graph, &plan.segments, &plan.storage.carried, from);
        let number =
            *self.exit_numbers.entry((wait, resume, carried.clone())).or_insert_with(|| {
                self.exits.push(Exit { wait, resume, carried: carried.len() });
                self.exits.len() - 1
            });
        for (index, value) in carried.into_iter().enumerate() {
            let value = self.get(value);
            let word = self.widen(value);
            let table = self.field(I64, offset_of!(Context, carried_out));
            self.b.ins().store(OWN, word, table, small::<i32>(8 * (number * MAX_CARRIED + index)));
        }
        let number = self.int(I32, small(number));
        self.b.ins().jump(self.next, &[number.into()]);
    }

    /// Records the exit that the span took, and gives the thread after it.
    pub(super) fn finish_span(&mut self) -> clif::Value {
        let exit = self.b.block_params(self.next)[0];
        self.b.switch_to_block(self.next);
        if self.exits.len() > 1 {
            let last = self.fresh_field(I32, offset_of!(Context, last_exit));
            let same = self.b.ins().icmp(IntCC::Equal, exit, last);
            let (differs, after) = (self.b.create_block(), self.b.create_block());
            self.b.ins().brif(same, after, &[], differs, &[]);
            self.b.switch_to_block(differs);
            self.set_field(offset_of!(Context, last_exit), exit);
            let count = self.record_count();
            self.record(count, self.thread, exit);
            let count = self.b.ins().iadd_imm_s(count, 1);
            self.set_field(offset_of!(Context, record_count), count);
            self.b.ins().jump(after, &[]);
            self.b.switch_to_block(after);
        }
        let last = self.b.ins().iadd(self.thread, self.further);
        self.b.ins().iadd_imm_s(last, 1)
    }

    fn record_count(&mut self) -> clif::Value {
        self.fresh_field(I64, offset_of!(Context, record_count))
    }

    fn record(&mut self, index: clif::Value, thread: clif::Value, exit: clif::Value) {
        let record = self.element(offset_of!(Context, records), index, size_of::<Record>());
        self.b.ins().istore32(OWN, thread, record, small::<i32>(offset_of!(Record, thread)));
        self.b.ins().store(OWN, exit, record, small::<i32>(offset_of!(Record, exit)));
    }

    /// A field of the current thread's coordinates.
    pub(super) fn coordinate(&mut self, offset: usize) -> clif::Value {
        let entry =
            self.element(offset_of!(Context, coordinates), self.thread, size_of::<Coordinates>());
        self.b.ins().load(I16, FIXED, entry, small::<i32>(offset))
    }
}
