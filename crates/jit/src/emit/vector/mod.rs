//! A block's work on four threads at once, in 128-bit registers.
//!
//! An operation that has no vector form is done for each of the four in turn, and its operands and
//! result move between the two forms when they are needed.

mod arithmetic;
mod memory;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8X16, I32, I32X4, I64};
use cranelift_codegen::ir::{self as clif, ConstantData, InstBuilder, Type};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Emitter;
use super::lanes::Work;
use crate::ir::{Op, Value};
use crate::passes::shape::Shape;

pub const WIDTH: i64 = 4;

/// Two registers for a 64-bit value, and one for any other. Narrow integers are extended with zeros.
type Registers = Vec<clif::Value>;

/// The values of the four threads, in each form that they have been needed in.
#[derive(Default)]
struct Quad {
    vectors: FxHashMap<Value, Registers>,
    /// Predicates as lanes of all ones or all zeros, by whether those have 64 bits.
    masks: FxHashMap<(Value, bool), Registers>,
    scalars: [FxHashMap<Value, clif::Value>; 4],
}

impl Quad {
    fn mask(&self, predicate: Value) -> Option<&Registers> {
        self.masks.get(&(predicate, false)).or(self.masks.get(&(predicate, true)))
    }
}

fn lane_of(ty: Type) -> Type {
    if ty.bits() < 32 { I32 } else { ty }
}

fn vector_of(ty: Type) -> Type {
    let lane = lane_of(ty);
    lane.by(16 / lane.bytes()).unwrap_or(ty)
}

fn register_count(ty: Type) -> usize {
    if ty.bits() == 64 { 2 } else { 1 }
}

impl Emitter<'_, '_> {
    /// Whether enough of the work has a vector form to pay for moving the rest in and out of it.
    pub(super) fn suits_vectors(&self, work: &Work) -> bool {
        let floats = |v: &Value| self.plan.graph.floats(*v) && self.shape(*v) == Shape::Varying;
        let mut pending: Vec<_> =
            work.operations.iter().copied().chain(work.results().filter(floats)).collect();
        let (mut seen, mut gained, mut lost) = (FxHashSet::default(), 0, 0);
        while let Some(value) = pending.pop() {
            if seen.insert(value) {
                let node = self.node(value);
                pending.extend(node.args().iter().copied().filter(floats));
                // What goes into an address has to come out of its vector again.
                let is_data = node.ty.is_float() || !self.plan.steering.contains(value);
                gained += usize::from(self.has_vector_form(value) && is_data);
                lost += usize::from(!self.has_vector_form(value));
            }
        }
        if self.plan.is_large { lost == 0 } else { gained >= 3 * lost }
    }

    /// Gives the mask of the predicate that is voted on.
    pub(super) fn vector_work(&mut self, work: &Work) -> Option<clif::Value> {
        let quad = &mut Quad::default();
        work.operations.iter().for_each(|&value| self.compute(value, quad));
        let vote = work.vote.map(|(predicate, _)| self.mask(predicate, false, quad)[0]);
        for moves in [&work.saves, &work.moves] {
            let values: Vec<_> = moves.iter().map(|&(_, from)| self.vector(from, quad)).collect();
            for (&(to, _), registers) in moves.iter().zip(values) {
                let place = self.slot(to);
                self.store_registers(&registers, place);
            }
        }
        vote
    }

    fn has_vector_form(&self, value: Value) -> bool {
        match self.node(value).op {
            Op::Load(..) | Op::Store(..) => self.access_has_vector_form(value),
            _ => self.arithmetic_has_vector_form(value),
        }
    }

    fn compute(&mut self, value: Value, quad: &mut Quad) {
        let node = self.node(value);
        match node.op {
            _ if !self.has_vector_form(value) => self.one_by_one(value, quad),
            Op::Load(..) | Op::Store(..) => self.vector_access(value, quad),
            _ => self.vector_arithmetic(value, quad),
        }
    }

    /// Runs `work` as the thread at this place among the four.
    fn as_lane<T>(&mut self, place: u8, quad: &mut Quad, work: impl FnOnce(&mut Self) -> T) -> T {
        let (first, own) = (self.lane, &mut quad.scalars[usize::from(place)]);
        self.lane = first.map(|first| self.b.ins().iadd_imm_s(first, i64::from(place)));
        std::mem::swap(&mut self.nearby, own);
        let result = work(self);
        std::mem::swap(&mut self.nearby, own);
        self.lane = first;
        result
    }

    fn one_by_one(&mut self, value: Value, quad: &mut Quad) {
        for place in 0..4 {
            self.node(value).args().iter().for_each(|&arg| _ = self.scalar(arg, place, quad));
            self.as_lane(place, quad, |this| {
                let result = this.operation(value);
                this.nearby.extend(result.map(|result| (value, result)));
            });
        }
    }

    /// A value as one of the four threads has it.
    fn scalar(&mut self, value: Value, place: u8, quad: &mut Quad) -> clif::Value {
        let in_vector = quad.vectors.contains_key(&value) || quad.mask(value).is_some();
        let known = quad.scalars[usize::from(place)].contains_key(&value);
        if in_vector && !known && self.shape(value) == Shape::Varying {
            let registers = self.vector(value, quad);
            let scalar = self.unpack(&registers, place, self.type_of(value));
            quad.scalars[usize::from(place)].insert(value, scalar);
        }
        self.as_lane(place, quad, |this| this.get(value))
    }

    fn vector(&mut self, value: Value, quad: &mut Quad) -> Registers {
        if let Some(known) = quad.vectors.get(&value) {
            return known.clone();
        }
        let ty = self.type_of(value);
        let result = match self.shape(value) {
            Shape::UNIFORM => {
                let same = self.get(value);
                self.broadcast(same)
            }
            Shape::Stride(stride) if ty == lane_of(ty) => {
                let first = self.get(value);
                let steps = (0..WIDTH).map(|lane| lane.wrapping_mul(stride));
                let registers = self.broadcast(first).into_iter().zip(self.constants(ty, steps));
                registers.map(|(first, steps)| self.b.ins().iadd(first, steps)).collect()
            }
            Shape::Varying if quad.mask(value).is_some() => {
                let mask = self.mask(value, false, quad)[0];
                vec![self.b.ins().ushr_imm_u(mask, 31)]
            }
            Shape::Varying if !quad.scalars[3].contains_key(&value) => {
                if self.plan.graph.floats(value) {
                    self.compute(value, quad);
                    return self.vector(value, quad);
                }
                let place = self.slot(value);
                self.load_registers(ty, place)
            }
            _ => {
                let scalars = [0, 1, 2, 3].map(|place| self.scalar(value, place, quad));
                self.pack(scalars)
            }
        };
        quad.vectors.insert(value, result.clone());
        result
    }

    /// A predicate as a mask for lanes of 32 bits, or of 64.
    fn mask(&mut self, predicate: Value, wide: bool, quad: &mut Quad) -> Registers {
        let unseen = quad.mask(predicate).is_none() && !quad.vectors.contains_key(&predicate);
        if unseen && self.shape(predicate) == Shape::Varying && self.plan.graph.floats(predicate) {
            self.compute(predicate, quad);
        }
        let result = match (quad.masks.get(&(predicate, wide)), quad.mask(predicate)) {
            (Some(known), _) => return known.clone(),
            (_, Some(other)) => match other[..] {
                [low, high] => vec![self.pick([low, high], [0, 2, 4, 6], I32)],
                _ => {
                    [[0, 0, 1, 1], [2, 2, 3, 3]].map(|it| self.pick([other[0]; 2], it, I64)).into()
                }
            },
            _ if self.shape(predicate) == Shape::UNIFORM => {
                let same = self.get(predicate);
                let same = self.b.ins().bmask(if wide { I64 } else { I32 }, same);
                self.broadcast(same)
            }
            _ => {
                let (numbers, zero) = (self.vector(predicate, quad)[0], self.repeated(I32, 0));
                let mask = self.b.ins().icmp(IntCC::SignedGreaterThan, numbers, zero);
                quad.masks.insert((predicate, false), vec![mask]);
                return self.mask(predicate, wide, quad);
            }
        };
        quad.masks.insert((predicate, wide), result.clone());
        result
    }

    /// A scalar as a lane holds it.
    pub(super) fn extend_to_lane(&mut self, scalar: clif::Value) -> clif::Value {
        let ty = self.b.func.dfg.value_type(scalar);
        if ty == lane_of(ty) { scalar } else { self.b.ins().uextend(I32, scalar) }
    }

    fn broadcast(&mut self, scalar: clif::Value) -> Registers {
        let (ty, lane) = (self.b.func.dfg.value_type(scalar), self.extend_to_lane(scalar));
        vec![self.b.ins().splat(vector_of(ty), lane); register_count(ty)]
    }

    fn pack(&mut self, scalars: [clif::Value; 4]) -> Registers {
        let ty = self.b.func.dfg.value_type(scalars[0]);
        let lanes = scalars.map(|scalar| self.extend_to_lane(scalar));
        let fill = |lanes: &[clif::Value]| {
            let first = self.b.ins().scalar_to_vector(vector_of(ty), lanes[0]);
            let rest = lanes[1..].iter().zip(1_u8..);
            rest.fold(first, |vector, (&lane, at)| self.b.ins().insertlane(vector, lane, at))
        };
        lanes.chunks(4 / register_count(ty)).map(fill).collect()
    }

    fn unpack(&mut self, registers: &[clif::Value], place: u8, ty: Type) -> clif::Value {
        let (register, lane) = if ty.bits() == 64 { (place / 2, place % 2) } else { (0, place) };
        let scalar = self.b.ins().extractlane(registers[usize::from(register)], lane);
        if ty == lane_of(ty) { scalar } else { self.b.ins().ireduce(ty, scalar) }
    }

    fn constants(&mut self, ty: Type, numbers: impl Iterator<Item = i64>) -> Registers {
        let bytes = numbers.flat_map(|it| it.to_le_bytes().into_iter().take(ty.bytes() as usize));
        let constant = |bytes: &[u8]| {
            let constant = self.b.func.dfg.constants.insert(ConstantData::from(bytes));
            self.b.ins().vconst(vector_of(ty), constant)
        };
        bytes.collect::<Vec<_>>().chunks(16).map(constant).collect()
    }

    /// A register with these bits in each lane.
    pub(super) fn repeated(&mut self, lane: Type, bits: i64) -> clif::Value {
        self.constants(lane, [bits; 4].into_iter().take(4 / register_count(lane)))[0]
    }

    fn shuffle(&mut self, from: [clif::Value; 2], bytes: impl Iterator<Item = u8>) -> clif::Value {
        let bytes = self.b.func.dfg.immediates.push(bytes.collect());
        let [low, high] = from.map(|half| self.cast(half, I8X16));
        let picked = self.b.ins().shuffle(low, high, bytes);
        self.cast(picked, I32X4)
    }

    /// The 32-bit lanes with these numbers, counted on from one register into the other.
    pub(super) fn pick(&mut self, from: [clif::Value; 2], lanes: [u8; 4], ty: Type) -> clif::Value {
        let picked = self.shuffle(from, lanes.iter().flat_map(|lane| 4 * lane..4 * lane + 4));
        self.cast(picked, vector_of(ty))
    }
}
