//! The shape of a pure operation's result, and the guards on which that depends.

use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};

use super::shape::{Shape, Spans};
use super::{Facts, Graph};
use crate::ir::{Node, Op, Value, mask};

/// Spans of fewer threads would cost more than they save.
const SHORTEST: u64 = 16;

/// Holds for as long as `value` stays short of a limit, from one thread to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    pub value: Value,
    pub limit: Limit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Limit {
    /// Stepping onto or over `bound + offset`, the lowest value of the upper side, in the low `bits`.
    Threshold { bits: u32, bound: Option<Value>, offset: i64 },
    /// A change in the quotient of this division or remainder, whose dividend the value is.
    Quotient(Value),
}

impl Guard {
    /// Whether most spans stay short of the limit, wherever they start.
    pub fn is_rarely_met(&self, spans: &Spans) -> bool {
        match (self.limit, spans.shape(self.value)) {
            (Limit::Threshold { bits, .. }, Shape::Stride(stride)) => {
                bits >= 16 && stride.unsigned_abs() <= 1 << (bits - 16)
            }
            (Limit::Threshold { bits, .. }, _) => bits >= 31,
            (Limit::Quotient(_), _) => false,
        }
    }
}

/// One operation, of whose operands at least one is not uniform.
pub struct Rule<'a> {
    pub graph: &'a Graph,
    pub spans: &'a Spans,
    pub value: Value,
    /// Whether an address or a branch depends on it.
    pub steers: bool,
    pub guards: &'a mut Vec<Guard>,
}

impl Rule<'_> {
    fn node(&self) -> &Node {
        &self.graph.function.nodes[self.value]
    }

    fn operand(&self, index: usize) -> Shape {
        self.spans.shape(self.node().args()[index])
    }

    fn number(&self, index: usize) -> Option<i64> {
        self.graph.function.constant(self.node().args()[index])
    }

    /// The first operand's shape, with its stride changed. `None` is a change known only at run time.
    fn scaled(&self, change: impl Fn(i64) -> Option<i64>) -> Shape {
        match self.operand(0) {
            Shape::Stride(stride) => change(stride).map_or(Shape::Affine, Shape::Stride),
            other => other,
        }
    }

    /// Keeps an operand on its side of a threshold.
    fn stay(&mut self, index: usize, bits: u32, bound: Option<Value>, offset: i64) {
        let value = self.node().args()[index];
        // A value whose range is small against its stride's does not wrap between two threads, so
        // it crosses a fixed threshold only if that lies within its range.
        let Facts { low, high, .. } = self.graph.facts[value];
        let (low, high, period) = (i128::from(low), i128::from(high), 1i128 << bits);
        let lap = |number: i128| (number - i128::from(offset)).div_euclid(period);
        let step = match self.operand(index) {
            Shape::Stride(stride) => i128::from(stride).abs(),
            _ => period / 2,
        };
        if bound.is_some() || high - low + step >= period || lap(low) != lap(high) {
            self.guards.push(Guard { value, limit: Limit::Threshold { bits, bound, offset } });
        }
    }

    /// `None` if the result varies.
    pub fn shape(mut self) -> Option<Shape> {
        use Opcode::*;
        let node = *self.node();
        if (0..node.args().len()).any(|index| self.operand(index) == Shape::Varying) {
            return None;
        }
        let ty = self.graph.function.nodes[node.args()[0]].ty;
        let (width, lowest) = (ty.bits(), !(mask(ty) >> 1).cast_signed());
        let second = node.args().get(1).map(|_| self.operand(1));
        let by_uniform = second == Some(Shape::UNIFORM);
        let shift = || self.number(1).map(|number| number & i64::from(width - 1));
        Some(match node.op {
            Op::Arithmetic(opcode @ (Iadd | Isub)) => self.scaled(|a| match second? {
                Shape::Stride(b) if opcode == Iadd => Some(a.wrapping_add(b)),
                Shape::Stride(b) => Some(a.wrapping_sub(b)),
                _ => None,
            }),
            Op::Arithmetic(Imul) if by_uniform || self.operand(0) == Shape::UNIFORM => {
                self.scaled(|stride| Some(stride.wrapping_mul(self.number(1)?)))
            }
            Op::Arithmetic(Ishl) if by_uniform => self.scaled(|stride| Some(stride << shift()?)),
            Op::Arithmetic(Bxor) if self.number(1)? == -1 => {
                self.scaled(|stride| Some(stride.wrapping_neg()))
            }
            Op::Convert(Ireduce) => self.operand(0),
            Op::Convert(opcode @ (Sextend | Uextend)) => {
                self.stay(0, width, None, if opcode == Sextend { lowest } else { 0 });
                self.operand(0)
            }
            Op::Select if self.operand(0) == Shape::UNIFORM => {
                self.operand(1).either(self.operand(2))
            }
            // Compilers write `|` for `+` in bits that the stride leaves alone.
            Op::Arithmetic(Bor) => {
                let Shape::Stride(stride) = self.operand(0) else { return None };
                let untouched = 64 - self.number(1)?.leading_zeros() <= stride.trailing_zeros();
                untouched.then_some(self.operand(0))?
            }
            Op::Arithmetic(Ushr | Sshr) => {
                self.keep_high_bits(u32::try_from(shift()?).ok()?, width)?;
                Shape::UNIFORM
            }
            Op::Arithmetic(Band) => match self.number(1)? {
                number if number & 1 == 0 => {
                    self.keep_high_bits(number.trailing_zeros(), width)?;
                    Shape::UNIFORM
                }
                number => {
                    self.keep_high_bits(number.trailing_ones(), width)?;
                    self.operand(0)
                }
            },
            Op::Arithmetic(opcode @ (Udiv | Sdiv | Urem | Srem)) if by_uniform && self.steers => {
                let Shape::Stride(stride) = self.operand(0) else { return None };
                let longest = self.number(1).map_or(1, |by| by.unsigned_abs() / SHORTEST);
                if stride.unsigned_abs() > longest {
                    return None;
                }
                self.stay(0, width, None, if matches!(opcode, Sdiv | Srem) { lowest } else { 0 });
                let limit = Limit::Quotient(self.value);
                self.guards.push(Guard { value: node.args()[0], limit });
                if matches!(opcode, Udiv | Sdiv) { Shape::UNIFORM } else { self.operand(0) }
            }
            Op::Icmp(code) => self.comparison(code, width, lowest)?,
            _ => return None,
        })
    }

    /// The first operand's bits from `low` up stay the same while those below do not wrap.
    fn keep_high_bits(&mut self, low: u32, width: u32) -> Option<()> {
        let long = match self.operand(0) {
            _ if low >= width => false,
            Shape::Stride(stride) => stride.unsigned_abs() <= (1 << low) / SHORTEST,
            _ => low >= 31,
        };
        long.then(|| self.stay(0, low, None, 0))
    }

    fn comparison(&mut self, code: IntCC, width: u32, lowest: i64) -> Option<Shape> {
        use IntCC::*;
        let (moving, code) = match (self.operand(0), self.operand(1)) {
            (_, Shape::UNIFORM) => (0, code),
            (Shape::UNIFORM, _) => (1, code.swap_args()),
            _ => return None,
        };
        // A constant bound lets the value's range rule a guard out.
        let (bound, base) = match self.number(1 - moving) {
            Some(number) => (None, number),
            None => (Some(self.node().args()[1 - moving]), 0),
        };
        let thresholds = match code.unsigned() {
            Equal | NotEqual => [(bound, base), (bound, base.wrapping_add(1))],
            order => {
                let inclusive = matches!(order, UnsignedLessThanOrEqual | UnsignedGreaterThan);
                let wrap = if order == code { 0 } else { lowest };
                [(bound, base.wrapping_add(inclusive.into())), (None, wrap)]
            }
        };
        thresholds.into_iter().for_each(|(bound, offset)| self.stay(moving, width, bound, offset));
        Some(Shape::UNIFORM)
    }
}
