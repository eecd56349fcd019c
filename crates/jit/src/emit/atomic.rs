//! Atomic read-modify-write operations.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, I32, I64};
use cranelift_codegen::ir::{self as clif, AtomicRmwOp, InstBuilder, Opcode};

use super::Emitter;
use super::lanes::Work;
use super::value::OWN;
use crate::ir::{Node, Op, Place, Update};
use crate::passes::shape::Shape;

impl Emitter<'_, '_> {
    /// Gives the old contents.
    pub(super) fn atomic(&mut self, node: &Node, place: Place, update: Update) -> clif::Value {
        let address = self.exact_address(node.args()[0], place);
        let operands: Vec<_> = node.args()[1..].iter().map(|&operand| self.get(operand)).collect();
        let ty = node.ty;
        if Self::is_private(place) {
            let old = self.b.ins().load(ty, OWN, address, 0);
            let new = self.updated(update, old, &operands);
            self.b.ins().store(OWN, new, address, 0);
            return old;
        }
        match update {
            Update::Integer(op) => self.b.ins().atomic_rmw(ty, OWN, op, address, operands[0]),
            Update::CompareAndSwap => {
                self.b.ins().atomic_cas(OWN, address, operands[0], operands[1])
            }
            Update::FloatAdd | Update::Routine(_) => {
                self.replace(address, ty, |this, old| this.updated(update, old, &operands))
            }
        }
    }

    /// Replaces the contents with a function of them, trying until no other core comes between.
    fn replace(
        &mut self,
        address: clif::Value,
        ty: clif::Type,
        new: impl FnOnce(&mut Self, clif::Value) -> clif::Value,
    ) -> clif::Value {
        let (retry, done, bits) = (self.b.create_block(), self.b.create_block(), ty.as_int());
        let expected = self.b.append_block_param(retry, bits);
        let seen = self.b.ins().atomic_load(bits, OWN, address);
        self.b.ins().jump(retry, &[seen.into()]);
        self.b.switch_to_block(retry);
        let old = self.cast(expected, ty);
        let new = new(self, old);
        let new = self.cast(new, bits);
        let seen = self.b.ins().atomic_cas(OWN, address, expected, new);
        let swapped = self.b.ins().icmp(IntCC::Equal, seen, expected);
        self.b.ins().brif(swapped, done, &[], retry, &[seen.into()]);
        self.b.switch_to_block(done);
        old
    }

    /// If the work is one atomic operation on one place, applies every thread's update in order and
    /// publishes the outcome once.
    pub(super) fn reduce(&mut self, work: &Work, count: clif::Value) -> Option<()> {
        let node = self.node(*work.operations.first()?);
        let Op::Atomic(place, update) = node.op else { return None };
        let alone = work.operations.len() == 1 && work.results().next().is_none();
        if !alone || Self::is_private(place) || self.shape(node.args()[0]) != Shape::UNIFORM {
            return None;
        }
        let (address, contents) =
            (self.exact_address(node.args()[0], place), self.b.declare_var(node.ty));
        self.replace(address, node.ty, |this, old| {
            this.b.def_var(contents, old);
            let first = this.int(I64, 0);
            this.lane_loop(first, count, 1, |this| {
                let operands: Vec<_> = node.args()[1..].iter().map(|&arg| this.get(arg)).collect();
                let before = this.b.use_var(contents);
                let after = this.updated(update, before, &operands);
                this.b.def_var(contents, after);
            });
            this.b.use_var(contents)
        });
        Some(())
    }

    /// Adds singles. Subnormals are rare, so a branch keeps their flushing off the path of the sum.
    fn add_flushing(&mut self, a: clif::Value, b: clif::Value, flush: clif::Value) -> clif::Value {
        let (rare, done) = (self.b.create_block(), self.b.create_block());
        let result = self.b.append_block_param(done, F32);
        let sum = self.b.ins().fadd(a, b);
        for number in [a, b, sum] {
            let bits = self.cast(number, I32);
            let magnitude = self.b.ins().ishl_imm_u(bits, 1);
            let less = self.b.ins().iadd_imm_s(magnitude, -1);
            let normal =
                self.b.ins().icmp_imm_u(IntCC::UnsignedGreaterThanOrEqual, less, (1 << 24) - 1);
            self.require(normal, rare);
        }
        self.b.ins().jump(done, &[sum.into()]);
        self.b.switch_to_block(rare);
        self.b.set_cold_block(rare);
        let flushed = |this: &mut Self, number| {
            let bits = this.cast(number, I32);
            let exponent = this.b.ins().band_imm_u(bits, 0x7f80_0000);
            let sign = this.b.ins().band_imm_u(bits, 0x8000_0000);
            let bits = this.b.ins().select(exponent, bits, sign);
            this.cast(bits, F32)
        };
        let [a, b] = [a, b].map(|number| flushed(self, number));
        let coarse = self.b.ins().fadd(a, b);
        let coarse = flushed(self, coarse);
        let chosen = self.b.ins().select(flush, coarse, sum);
        self.b.ins().jump(done, &[chosen.into()]);
        self.b.switch_to_block(done);
        result
    }

    fn updated(
        &mut self,
        update: Update,
        old: clif::Value,
        operands: &[clif::Value],
    ) -> clif::Value {
        let ty = self.b.func.dfg.value_type(old);
        let opcode = match update {
            Update::CompareAndSwap => {
                let equal = self.b.ins().icmp(IntCC::Equal, old, operands[0]);
                return self.b.ins().select(equal, operands[1], old);
            }
            Update::Routine(index) => {
                let words: Vec<_> = [old].iter().chain(operands).map(|&x| self.widen(x)).collect();
                let new = self.routine(index, &words);
                return self.narrow(new, ty);
            }
            Update::FloatAdd if let [number, flush] = *operands => {
                return self.add_flushing(old, number, flush);
            }
            Update::FloatAdd => Opcode::Fadd,
            Update::Integer(AtomicRmwOp::Add) => Opcode::Iadd,
            Update::Integer(AtomicRmwOp::And) => Opcode::Band,
            Update::Integer(AtomicRmwOp::Or) => Opcode::Bor,
            Update::Integer(AtomicRmwOp::Xor) => Opcode::Bxor,
            Update::Integer(AtomicRmwOp::Umin) => Opcode::Umin,
            Update::Integer(AtomicRmwOp::Umax) => Opcode::Umax,
            Update::Integer(AtomicRmwOp::Smin) => Opcode::Smin,
            Update::Integer(AtomicRmwOp::Smax) => Opcode::Smax,
            Update::Integer(_) => return operands[0],
        };
        self.apply(Op::Arithmetic(opcode), ty, &[old, operands[0]])
    }
}
