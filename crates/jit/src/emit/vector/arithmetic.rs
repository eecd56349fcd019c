//! Pure operations on four threads.

use cranelift_codegen::ir::types::{F32, F32X4, F64, F64X2, I8, I32, I32X4, I64};
use cranelift_codegen::ir::{self as clif, InstBuilder, Opcode, Type};

use super::{Quad, Registers, lane_of, vector_of};
use crate::emit::Emitter;
use crate::ir::{Node, Op, Value, mask};
use crate::passes::shape::Shape;

impl Emitter<'_, '_> {
    pub(super) fn arithmetic_has_vector_form(&self, value: Value) -> bool {
        use Opcode::*;
        let node = self.node(value);
        let (ty, from) = (node.ty, node.args().first().map(|&arg| self.type_of(arg)));
        match node.op {
            Op::Icmp(_) | Op::Fcmp(_) | Op::Select | Op::Bitcast => true,
            Op::Arithmetic(Fadd | Fsub | Fmul | Fdiv | Fma | Sqrt | Fneg | Fabs | Fcopysign)
            | Op::Arithmetic(Floor | Ceil | Trunc | Nearest)
            | Op::Arithmetic(Iadd | Isub | Imul | Band | Bor | Bxor | Umin | Umax)
            | Op::Convert(Fpromote | Fdemote | Sextend | Uextend | Ireduce) => true,
            Op::Arithmetic(Smin | Smax | Iabs) => ty == lane_of(ty),
            Op::Arithmetic(Umulhi | Smulhi) => ty == I32,
            Op::Arithmetic(Ishl | Ushr | Sshr) => self.shape(node.args()[1]) == Shape::UNIFORM,
            Op::Convert(FcvtFromSint | FcvtFromUint) => from == Some(I32),
            Op::Convert(FcvtToSintSat | FcvtToUintSat) => (ty, from) == (I32, Some(F32)),
            _ => false,
        }
    }

    fn is_predicate(&self, value: Value) -> bool {
        let facts = self.plan.graph.facts[value];
        self.type_of(value) == I8 && facts.low >= 0 && facts.high <= 1
    }

    pub(super) fn vector_arithmetic(&mut self, value: Value, quad: &mut Quad) {
        use Opcode::*;
        let node = self.node(value);
        let (args, ty) = (node.args(), node.ty);
        let mask = match node.op {
            Op::Icmp(code) => {
                let operands = [args[0], args[1]].map(|arg| {
                    let registers = self.vector(arg, quad);
                    match code.unsigned() == code {
                        true => registers,
                        false => self.extend_sign(registers, self.type_of(arg)),
                    }
                });
                self.each_register(node.op, ty, &operands)
            }
            Op::Fcmp(_) => {
                let operands = [args[0], args[1]].map(|arg| self.vector(arg, quad));
                self.each_register(node.op, ty, &operands)
            }
            Op::Arithmetic(Band | Bor | Bxor) if args.iter().all(|&arg| self.is_predicate(arg)) => {
                let wide = quad.mask(args[0]).is_some_and(|mask| mask.len() == 2);
                let operands = [args[0], args[1]].map(|arg| self.mask(arg, wide, quad));
                self.each_register(node.op, if wide { I64 } else { I32 }, &operands)
            }
            _ => {
                let result = self.vector_result(&node, quad);
                quad.vectors.insert(value, result);
                return;
            }
        };
        quad.masks.insert((value, mask.len() == 2), mask);
    }

    fn each_register(&mut self, op: Op, ty: Type, operands: &[Registers]) -> Registers {
        let apply = |index: usize| {
            let operands: Vec<_> = operands.iter().map(|registers| registers[index]).collect();
            self.apply(op, vector_of(ty), &operands)
        };
        (0..operands[0].len()).map(apply).collect()
    }

    /// Narrow integers with their sign in the whole lane.
    fn extend_sign(&mut self, registers: Registers, ty: Type) -> Registers {
        if ty == lane_of(ty) {
            return registers;
        }
        let spare = i64::from(32 - ty.bits());
        let high = self.b.ins().ishl_imm_u(registers[0], spare);
        vec![self.b.ins().sshr_imm_u(high, spare)]
    }

    /// Narrow integers with zeros above them again.
    fn cut(&mut self, registers: Registers, ty: Type) -> Registers {
        if ty == lane_of(ty) {
            return registers;
        }
        let own = self.repeated(I32, mask(ty).cast_signed());
        vec![self.b.ins().band(registers[0], own)]
    }

    fn blend(&mut self, masks: &[clif::Value], a: &[clif::Value], b: &[clif::Value]) -> Registers {
        let select = |index: usize| {
            let mask = self.cast(masks[index], self.b.func.dfg.value_type(a[index]));
            self.b.ins().bitselect(mask, a[index], b[index])
        };
        (0..a.len()).map(select).collect()
    }

    fn vector_result(&mut self, node: &Node, quad: &mut Quad) -> Registers {
        use Opcode::*;
        let (args, ty) = (node.args(), node.ty);
        if node.op == Op::Select {
            let mask = self.mask(args[0], ty.bits() == 64, quad);
            let (a, b) = (self.vector(args[1], quad), self.vector(args[2], quad));
            return self.blend(&mask, &a, &b);
        }
        let a = self.vector(args[0], quad);
        match node.op {
            Op::Convert(opcode) => self.vector_convert(opcode, a, self.type_of(args[0]), ty),
            Op::Arithmetic(opcode @ (Ishl | Ushr | Sshr)) => {
                let by = self.get(args[1]);
                let by = self.b.ins().band_imm_u(by, i64::from(ty.bits() - 1));
                let a = if opcode == Sshr { self.extend_sign(a, ty) } else { a };
                let shifted = self.each_register(node.op, ty, &[a, vec![by; 2]]);
                self.cut(shifted, ty)
            }
            Op::Arithmetic(Fcopysign) => {
                let sign = self.repeated(ty.as_int(), 1 << (ty.bits() - 1));
                let b = self.vector(args[1], quad);
                self.blend(&[sign; 2], &b, &a)
            }
            Op::Arithmetic(opcode @ (Umulhi | Smulhi)) => {
                let extend = if opcode == Umulhi { Uextend } else { Sextend };
                let b = self.vector(args[1], quad);
                let operands = [a, b].map(|narrow| self.vector_convert(extend, narrow, I32, I64));
                let products = self.each_register(Op::Arithmetic(Imul), I64, &operands);
                vec![self.pick([products[0], products[1]], [1, 3, 5, 7], I32)]
            }
            op => {
                let operands: Vec<_> = args.iter().map(|&arg| self.vector(arg, quad)).collect();
                let result = self.each_register(op, ty, &operands);
                let carries = matches!(op, Op::Arithmetic(Iadd | Isub | Imul));
                if carries { self.cut(result, ty) } else { result }
            }
        }
    }

    fn vector_convert(&mut self, opcode: Opcode, a: Registers, from: Type, to: Type) -> Registers {
        use Opcode::*;
        match opcode {
            Uextend if to == I64 => {
                vec![self.b.ins().uwiden_low(a[0]), self.b.ins().uwiden_high(a[0])]
            }
            Uextend => a,
            Sextend if to == I64 => {
                let a = self.extend_sign(a, from)[0];
                vec![self.b.ins().swiden_low(a), self.b.ins().swiden_high(a)]
            }
            Sextend => {
                let extended = self.extend_sign(a, from);
                self.cut(extended, to)
            }
            Ireduce if from == I64 => {
                let low = self.pick([a[0], a[1]], [0, 2, 4, 6], I32);
                self.cut(vec![low], to)
            }
            Ireduce => self.cut(a, to),
            Fpromote => {
                let high = self.pick([a[0]; 2], [2, 3, 2, 3], F32);
                vec![self.b.ins().fvpromote_low(a[0]), self.b.ins().fvpromote_low(high)]
            }
            Fdemote => {
                let halves = [a[0], a[1]].map(|half| self.b.ins().fvdemote(half));
                vec![self.pick(halves, [0, 1, 4, 5], F32)]
            }
            FcvtFromSint | FcvtFromUint if to == F64 => {
                let high = self.pick([a[0]; 2], [2, 3, 2, 3], I32);
                let convert = |half| {
                    let wide = match opcode {
                        FcvtFromSint => self.b.ins().swiden_low(half),
                        _ => self.b.ins().uwiden_low(half),
                    };
                    self.apply(Op::Convert(opcode), F64X2, &[wide])
                };
                [a[0], high].map(convert).into()
            }
            _ => vec![self.apply(Op::Convert(opcode), if to == F32 { F32X4 } else { I32X4 }, &a)],
        }
    }
}
