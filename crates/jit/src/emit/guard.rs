//! Strides, and the guards and tests that keep a span's values to their shapes.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{self as clif, InstBuilder, Opcode};

use super::Emitter;
use super::fallback::Resume;
use crate::ir::{BlockId, Op, Value};
use crate::passes::shape::{Shape, Spans};
use crate::passes::stride::{Guard, Limit};
use crate::runtime::{Context, Coordinates};

impl Emitter<'_, '_> {
    /// How much more each thread has than the one before, in the value's own type.
    pub(super) fn stride(&mut self, value: Value) -> clif::Value {
        match self.shape(value) {
            Shape::Stride(stride) => self.int(self.type_of(value), stride),
            _ => self.strides[&value],
        }
    }

    /// The stride as a signed 64-bit number.
    pub(super) fn long_stride(&mut self, value: Value) -> clif::Value {
        let stride = self.stride(value);
        if self.type_of(value) == I64 { stride } else { self.b.ins().sextend(I64, stride) }
    }

    /// The stride of an affine result, from those of its operands.
    pub(super) fn derive_stride(&mut self, value: Value) -> clif::Value {
        use Opcode::*;
        let node = self.node(value);
        let args = node.args();
        let operands = match node.op {
            Op::Arithmetic(Iadd | Isub) => vec![self.stride(args[0]), self.stride(args[1])],
            Op::Arithmetic(Imul) if self.shape(args[0]) == Shape::UNIFORM => {
                vec![self.get(args[0]), self.stride(args[1])]
            }
            Op::Arithmetic(Imul | Ishl) => vec![self.stride(args[0]), self.get(args[1])],
            Op::Select => vec![self.get(args[0]), self.stride(args[1]), self.stride(args[2])],
            Op::Arithmetic(Band) => return self.stride(args[0]),
            Op::Arithmetic(Bxor) => {
                let stride = self.stride(args[0]);
                return self.b.ins().ineg(stride);
            }
            Op::Convert(_) => {
                let stride = self.long_stride(args[0]);
                return self.narrow(stride, node.ty);
            }
            op => unreachable!("{op:?} is never affine"),
        };
        self.apply(node.op, node.ty, &operands)
    }

    /// How many threads after the first can run in step with it.
    pub(super) fn measure_span(&mut self, spans: &Spans, end: clif::Value) -> clif::Value {
        let left = self.b.ins().isub(end, self.thread);
        let mut further = self.b.ins().iadd_imm_s(left, -1);
        if spans.within_plane {
            let row = self.coordinate(offset_of!(Coordinates, rest_of_row));
            let mut rest = row;
            if !spans.within_row {
                rest = self.coordinate(offset_of!(Coordinates, rest_of_plane));
                for &pitch in &spans.pitches {
                    let width = self.field(I32, offset_of!(Context, block_size));
                    let fits = self.b.ins().icmp_imm_u(IntCC::Equal, width, i64::from(pitch));
                    rest = self.b.ins().select(fits, rest, row);
                }
            }
            let rest = self.widen(rest);
            further = self.b.ins().umin(further, rest);
        }
        spans.guards.iter().fold(further, |further, guard| self.shorten(further, guard))
    }

    fn shorten(&mut self, further: clif::Value, guard: &Guard) -> clif::Value {
        let room = self.room(guard);
        if let Shape::Stride(stride) = self.shape(guard.value) {
            let allowed = match stride.unsigned_abs() {
                step if step.is_power_of_two() => {
                    self.b.ins().ushr_imm_u(room, i64::from(step.ilog2()))
                }
                step => self.b.ins().udiv_imm_u(room, step.cast_signed()),
            };
            return self.b.ins().umin(further, allowed);
        }
        // Most spans pass whole, and are spared the division.
        let (cut, after) = (self.b.create_block(), self.b.create_block());
        let shortened = self.b.append_block_param(after, I64);
        self.require_room(guard, room, further, cut);
        self.b.ins().jump(after, &[further.into()]);
        self.b.switch_to_block(cut);
        self.b.set_cold_block(cut);
        let step = self.step_size(guard.value);
        let allowed = self.b.ins().udiv(room, step);
        let allowed = self.b.ins().umin(further, allowed);
        self.b.ins().jump(after, &[allowed.into()]);
        self.b.switch_to_block(after);
        shortened
    }

    /// Leaves a block, before any of its effects, if a value would lose its shape within the span.
    pub(super) fn test(&mut self, value: Value, block: BlockId) {
        let guards = self.spans.and_then(|spans| spans.tests.get(&value));
        for guard in guards.into_iter().flatten() {
            let (room, failed) = (self.room(guard), self.retreat(Resume::Start(block)));
            self.require_room(guard, room, self.further, failed);
        }
    }

    fn step_size(&mut self, value: Value) -> clif::Value {
        if let Shape::Stride(stride) = self.shape(value) {
            return self.int(I64, stride.wrapping_abs());
        }
        let stride = self.long_stride(value);
        self.b.ins().iabs(stride)
    }

    /// Goes to `failed` unless so many steps fit in the room. It never does for a stride of zero.
    fn require_room(
        &mut self,
        guard: &Guard,
        room: clif::Value,
        steps: clif::Value,
        failed: clif::Block,
    ) {
        let step = self.step_size(guard.value);
        if self.shape(guard.value) == Shape::Affine && self.type_of(guard.value) == I64 {
            let cannot_overflow = self.b.ins().icmp_imm_u(IntCC::UnsignedLessThan, step, 1 << 52);
            self.require(cannot_overflow, failed);
        }
        let distance = self.b.ins().imul(steps, step);
        let fits = self.b.ins().icmp(IntCC::UnsignedLessThanOrEqual, distance, room);
        self.require(fits, failed);
    }

    pub(super) fn require(&mut self, condition: clif::Value, failed: clif::Block) {
        let after = self.b.create_block();
        self.b.ins().brif(condition, after, &[], failed, &[]);
        self.b.switch_to_block(after);
    }

    /// How far a guarded value can move, in the direction of its stride, short of the limit.
    fn room(&mut self, guard: &Guard) -> clif::Value {
        let (value, ty) = (self.early(guard.value), self.type_of(guard.value));
        let ([up, down], bits) = match guard.limit {
            Limit::Threshold { bits, bound, offset } => {
                let mut threshold = self.int(ty, offset);
                if let Some(bound) = bound {
                    let bound = self.early(bound);
                    threshold = self.b.ins().iadd(bound, threshold);
                }
                let above = self.b.ins().isub(value, threshold);
                ([self.b.ins().bnot(above), above], bits)
            }
            Limit::Quotient(division) => (self.room_of_quotient(value, division), ty.bits()),
        };
        let room = match self.shape(guard.value) {
            Shape::Stride(1..) => up,
            Shape::Stride(_) => down,
            _ => {
                let stride = self.stride(guard.value);
                let rises = self.b.ins().icmp_imm_s(IntCC::SignedGreaterThan, stride, 0);
                self.b.ins().select(rises, up, down)
            }
        };
        let room = self.widen(room);
        if bits < ty.bits() { self.b.ins().band_imm_s(room, !(-1i64 << bits)) } else { room }
    }

    /// How far the dividend can move up, and down. A negative divisor leaves it no room.
    fn room_of_quotient(&mut self, dividend: clif::Value, division: Value) -> [clif::Value; 2] {
        let node = self.node(division);
        let (result, divisor) = (self.early(division), self.early(node.args()[1]));
        let remainder = match node.op {
            Op::Arithmetic(Opcode::Urem | Opcode::Srem) => result,
            _ => {
                let whole = self.b.ins().imul(result, divisor);
                self.b.ins().isub(dividend, whole)
            }
        };
        let largest = self.b.ins().iadd_imm_s(divisor, -1);
        if matches!(node.op, Op::Arithmetic(Opcode::Udiv | Opcode::Urem)) {
            return [self.b.ins().isub(largest, remainder), remainder];
        }
        let inwards = self.b.ins().iabs(remainder);
        let outwards = self.b.ins().isub(largest, inwards);
        let negative = self.b.ins().icmp_imm_s(IntCC::SignedLessThan, dividend, 0);
        let usable = self.b.ins().icmp_imm_s(IntCC::SignedGreaterThan, divisor, 0);
        let none = self.int(node.ty, 0);
        [(inwards, outwards), (outwards, inwards)].map(|(if_negative, otherwise)| {
            let room = self.b.ins().select(negative, if_negative, otherwise);
            self.b.ins().select(usable, room, none)
        })
    }
}
