//! Simplifies operations as they are made, and works out the range of each integer.
//!
//! Cranelift does the general optimising. What is done here is what decides the shape of values:
//! constants, and the tests for negative indices that a thread's index can never pass.

use cranelift_codegen::entity::{PrimaryMap, SecondaryMap};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I32;
use cranelift_codegen::ir::{Opcode, Type};
use rustc_hash::FxHashMap;

use super::{Facts, Graph};
use crate::ir::{Block, Coordinate, Function, Input, Node, Op, Value, mask, signed};
use crate::runtime::{MAX_THREADS, block_size};

/// The most operations that a floating value may take: once a segment, or once a thread.
const UNIFORM_COST: u32 = 200;
const PER_THREAD_COST: u32 = 64;

#[derive(Default)]
pub struct Folder {
    nodes: PrimaryMap<Value, Node>,
    facts: SecondaryMap<Value, Facts>,
    floating: FxHashMap<Node, Value>,
    placed: Vec<Value>,
}

fn full_range(ty: Type) -> (i64, i64) {
    let high = if ty.is_int() { (mask(ty) >> 1).cast_signed() } else { i64::MAX };
    (!high, high)
}

/// Every bit that a number from 0 to `high` can have.
fn possible_bits(high: i64) -> i64 {
    u64::MAX.checked_shr(high.leading_zeros()).unwrap_or(0).cast_signed()
}

fn evaluate(opcode: Opcode, ty: Type, a: i64, b: i64) -> Option<i64> {
    let shift = b & i64::from(ty.bits() - 1);
    let unsigned = |x: i64| x.cast_unsigned() & mask(ty);
    Some(match opcode {
        Opcode::Iadd => a.wrapping_add(b),
        Opcode::Isub => a.wrapping_sub(b),
        Opcode::Imul => a.wrapping_mul(b),
        Opcode::Band => a & b,
        Opcode::Bor => a | b,
        Opcode::Bxor => a ^ b,
        Opcode::Ishl => a << shift,
        Opcode::Sshr => a >> shift,
        Opcode::Ushr => (unsigned(a) >> shift).cast_signed(),
        Opcode::Umin => unsigned(a).min(unsigned(b)).cast_signed(),
        _ => return None,
    })
}

impl Folder {
    pub fn finish(self, blocks: Vec<Block>) -> Graph {
        let function = Function { nodes: self.nodes, blocks, variables: Vec::new() };
        Graph { function, facts: self.facts }
    }

    /// The operations made since the last call that belong in a block.
    pub fn take_placed(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.placed)
    }

    pub fn phi(&mut self, ty: Type) -> Value {
        let (low, high) = full_range(ty);
        let value = self.nodes.push(Node::new(Op::Phi, ty, &[]));
        self.facts[value] = Facts { low, high, ..Facts::default() };
        value
    }

    pub fn constant(&mut self, ty: Type, number: i64) -> Value {
        self.make(Node::new(Op::Const(number.cast_unsigned() & mask(ty)), ty, &[]))
    }

    fn known(&self, value: Value) -> Option<i64> {
        let node = &self.nodes[value];
        if let Op::Const(bits) = node.op { Some(signed(bits, node.ty)) } else { None }
    }

    pub fn make(&mut self, mut node: Node) -> Value {
        use Opcode::{Band, Bor, Bxor, Iadd, Imul};
        if matches!(node.op, Op::Arithmetic(Iadd | Imul | Band | Bor | Bxor))
            && self.known(node.args()[0]).is_some()
        {
            node.args_mut().swap(0, 1);
        }
        if let Some(simpler) = self.floating.get(&node).copied().or_else(|| self.simplify(&node)) {
            return simpler;
        }
        let (low, high) = self.range(&node);
        if low == high && !matches!(node.op, Op::Const(_)) {
            return self.constant(node.ty, low);
        }
        let per_thread = matches!(node.op, Op::Input(Input::Thread(_)))
            || node.args().iter().any(|&arg| self.facts[arg].per_thread);
        let floating = self.cost(&node, per_thread);
        let value = self.nodes.push(node);
        self.facts[value] = Facts { low, high, floating, per_thread };
        match floating {
            Some(_) => _ = self.floating.insert(node, value),
            None => self.placed.push(value),
        }
        value
    }

    fn cost(&self, node: &Node, per_thread: bool) -> Option<u32> {
        use Opcode::{Fdiv, Sqrt};
        let own = match node.op {
            Op::Const(_) => 0,
            Op::Arithmetic(Fdiv | Sqrt) => 20,
            op if op.is_cheap() => 1,
            _ => return None,
        };
        let operands = node.args().iter().map(|&arg| {
            let facts = self.facts[arg];
            facts.floating.map(|cost| if facts.per_thread == per_thread { cost } else { 0 })
        });
        let total = own + operands.sum::<Option<u32>>()?;
        (total <= if per_thread { PER_THREAD_COST } else { UNIFORM_COST }).then_some(total)
    }

    fn simplify(&mut self, node: &Node) -> Option<Value> {
        use Opcode::*;
        let ty = node.ty;
        match (node.op, node.args()) {
            (Op::Select, &[_, a, b]) if a == b => Some(a),
            (Op::Select, &[condition, a, b]) => {
                Some(if self.known(condition)? == 0 { b } else { a })
            }
            (Op::Bitcast, &[a]) if self.nodes[a].op == Op::Bitcast => Some(self.nodes[a].args()[0]),
            (Op::Convert(Ireduce), &[a]) if self.nodes[self.unextended(a)].ty == ty => {
                Some(self.unextended(a))
            }
            (Op::Bitcast | Op::Convert(Ireduce | Uextend), &[a]) => {
                let bits = self.known(a)?.cast_unsigned() & mask(self.nodes[a].ty);
                Some(self.constant(ty, bits.cast_signed()))
            }
            (Op::Arithmetic(Iadd), &[a, b])
                if let Some(flat) =
                    self.flattened(ty, a, b).or_else(|| self.flattened(ty, b, a)) =>
            {
                let input = Op::Input(Input::Thread(flat));
                let plane = self.make(Node::new(input, I32, &[]));
                let resize = Op::Convert(if ty.bits() > 32 { Uextend } else { Ireduce });
                Some(if ty == I32 { plane } else { self.make(Node::new(resize, ty, &[plane])) })
            }
            (Op::Arithmetic(opcode), &[a, b]) if ty.is_int() => {
                let number = self.known(b)?;
                if let Some(result) = self.known(a).and_then(|a| evaluate(opcode, ty, a, number)) {
                    return Some(self.constant(ty, result));
                }
                let Facts { low, high, .. } = self.facts[a];
                let keeps_all = number == -1 || low >= 0 && possible_bits(high) & !number == 0;
                match (opcode, number) {
                    (Iadd | Isub | Bor | Bxor | Ishl | Ushr | Sshr, 0) | (Imul, 1) => Some(a),
                    (Band, _) if keeps_all => Some(a),
                    // Compilers so test whether a division's operands both fit in 32 bits.
                    (Band, -0x1_0000_0000) if self.is_plain_or(a) => {
                        let both = self.nodes[a];
                        let highs = [0, 1]
                            .map(|at| self.make(Node::new(node.op, ty, &[both.args()[at], b])));
                        Some(self.make(Node::new(both.op, ty, &highs)))
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Whether a value is an `|` of two that are not.
    fn is_plain_or(&self, value: Value) -> bool {
        let is_or = |value: &Value| self.nodes[*value].op == Op::Arithmetic(Opcode::Bor);
        is_or(&value) && !self.nodes[value].args().iter().any(is_or)
    }

    fn unextended(&self, mut value: Value) -> Value {
        while let Op::Convert(Opcode::Uextend | Opcode::Sextend) = self.nodes[value].op {
            value = self.nodes[value].args()[0];
        }
        value
    }

    /// Recognises `tid.x` and `tid.y` times a width, whose sum counts on across rows.
    fn flattened(&self, ty: Type, x: Value, rows: Value) -> Option<Coordinate> {
        let is = |value, input| self.nodes[self.unextended(value)].op == Op::Input(input);
        let product = self.nodes[self.unextended(rows)];
        let has = |input| product.args().iter().any(|&factor| is(factor, input));
        if !is(x, Input::Thread(Coordinate::X)) || !has(Input::Thread(Coordinate::Y)) {
            return None;
        }
        let pitch = match (product.op, product.args()) {
            (Op::Arithmetic(Opcode::Imul), _) if has(block_size(0)) => {
                return Some(Coordinate::Plane);
            }
            (Op::Arithmetic(Opcode::Imul), &[_, factor]) => self.known(factor)?,
            (Op::Arithmetic(Opcode::Ishl), &[_, by]) => {
                1 << self.known(by).filter(|by| (0..16).contains(by))?
            }
            _ => return None,
        };
        let pitch = u16::try_from(pitch).ok().filter(|_| product.ty.bits().min(ty.bits()) >= 32)?;
        Some(Coordinate::Pitched(pitch))
    }

    fn range(&self, node: &Node) -> (i64, i64) {
        let full = full_range(node.ty);
        let narrow =
            |(low, high): (i128, i128)| Some((low.try_into().ok()?, high.try_into().ok()?));
        (node.ty.is_int().then(|| self.exact_range(node)).flatten().and_then(narrow))
            .filter(|&(low, high)| full.0 <= low && high <= full.1)
            .unwrap_or(full)
    }

    /// The range of the result if nothing wraps.
    fn exact_range(&self, node: &Node) -> Option<(i128, i128)> {
        use Opcode::*;
        let bounds = |index| {
            let facts = node.args().get(index).map_or(Facts::default(), |&arg| self.facts[arg]);
            (i128::from(facts.low), i128::from(facts.high))
        };
        let (a, b, c) = (bounds(0), bounds(1), bounds(2));
        let number = node.args().get(1).and_then(|&arg| self.known(arg));
        let shift = number.map(|number| number & i64::from(node.ty.bits() - 1));
        let bits = |high: i128| i64::try_from(high).map(possible_bits).unwrap_or(i64::MAX);
        Some(match node.op {
            Op::Const(bits) => (signed(bits, node.ty).into(), signed(bits, node.ty).into()),
            Op::Input(Input::Thread(Coordinate::Pitched(pitch))) => {
                (0, i128::from(MAX_THREADS) * (i128::from(pitch) + 1))
            }
            Op::Input(Input::Thread(_)) => (0, i128::from(MAX_THREADS) - 1),
            Op::Input(Input::Field { max, .. }) => (0, max.into()),
            Op::Icmp(code) => outcomes(code, a, b),
            Op::Fcmp(_) => (0, 1),
            Op::Select => (b.0.min(c.0), b.1.max(c.1)),
            Op::Convert(Uextend) if a.0 < 0 => (0, mask(self.nodes[node.args()[0]].ty).into()),
            Op::Convert(Sextend | Uextend | Ireduce) => a,
            Op::Arithmetic(opcode) => match opcode {
                Iadd => (a.0 + b.0, a.1 + b.1),
                Isub => (a.0 - b.1, a.1 - b.0),
                Imul => {
                    let corners = [a.0 * b.0, a.0 * b.1, a.1 * b.0, a.1 * b.1];
                    (corners.into_iter().min()?, corners.into_iter().max()?)
                }
                Ishl => (a.0 << shift?, a.1 << shift?),
                Ushr if a.0 < 0 => (0, (mask(node.ty) >> shift?).into()),
                Ushr | Sshr => (a.0 >> shift?, a.1 >> shift?),
                Band if a.0 >= 0 => (0, a.1.min((bits(a.1) & number.unwrap_or(-1)).into())),
                Band | Umin if b.0 >= 0 => (0, b.1),
                Bor | Bxor if a.0 >= 0 && b.0 >= 0 => (0, bits(a.1.max(b.1)).into()),
                Udiv | Sdiv if a.0 >= 0 && b.0 > 0 => (0, a.1),
                Urem | Srem if a.0 >= 0 && b.0 > 0 => (0, a.1.min(b.1)),
                Smin => (a.0.min(b.0), a.1.min(b.1)),
                Smax => (a.0.max(b.0), a.1.max(b.1)),
                _ => return None,
            },
            _ => return None,
        })
    }
}

/// The range of a comparison's result.
fn outcomes(code: IntCC, a: (i128, i128), b: (i128, i128)) -> (i128, i128) {
    use IntCC::*;
    let (less, greater) = (a.0 < b.1, a.1 > b.0);
    let equal = a.0 <= b.1 && b.0 <= a.1;
    let natural = a.0 >= 0 && b.0 >= 0;
    let (can_hold, can_fail) = match code {
        Equal => (equal, less || greater),
        NotEqual => (less || greater, equal),
        _ if !natural && code == code.unsigned() => (true, true),
        SignedLessThan | UnsignedLessThan => (less, equal || greater),
        SignedLessThanOrEqual | UnsignedLessThanOrEqual => (less || equal, greater),
        SignedGreaterThan | UnsignedGreaterThan => (greater, less || equal),
        SignedGreaterThanOrEqual | UnsignedGreaterThanOrEqual => (greater || equal, less),
    };
    ((!can_fail).into(), can_hold.into())
}
