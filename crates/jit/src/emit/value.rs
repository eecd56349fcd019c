//! Single operations, and the values that they read.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use cranelift_codegen::ir::{self as clif, InstBuilder, MemFlagsData, Opcode, Type};

use super::Emitter;
use crate::ir::{Coordinate, Input, Node, Op, Value, mask, small};
use crate::passes::shape::Shape;
use crate::routines::Routine;
use crate::runtime::{Context, Coordinates, EXCHANGE_WORDS, SLOT_THREADS};

/// The run time's own memory.
pub const OWN: MemFlagsData = MemFlagsData::new().with_notrap();
/// Memory that does not change while a segment runs.
pub const FIXED: MemFlagsData = OWN.with_readonly().with_can_move();

impl Emitter<'_, '_> {
    pub(super) fn node(&self, value: Value) -> Node {
        self.plan.graph.function.nodes[value]
    }

    pub(super) fn type_of(&self, value: Value) -> Type {
        self.node(value).ty
    }

    pub(super) fn shape(&self, value: Value) -> Shape {
        self.spans.map_or(Shape::UNIFORM, |spans| spans.shape(value))
    }

    pub(super) fn int(&mut self, ty: Type, number: i64) -> clif::Value {
        self.b.ins().iconst(ty, (number.cast_unsigned() & mask(ty)).cast_signed())
    }

    pub(super) fn field(&mut self, ty: Type, offset: usize) -> clif::Value {
        self.b.ins().load(ty, FIXED, self.context, small::<i32>(offset))
    }

    /// Reads a field on the spot: one that changes, or is not worth a register for a whole loop.
    pub(super) fn fresh_field(&mut self, ty: Type, offset: usize) -> clif::Value {
        self.b.ins().load(ty, OWN, self.context, small::<i32>(offset))
    }

    pub(super) fn set_field(&mut self, offset: usize, value: clif::Value) {
        self.b.ins().store(OWN, value, self.context, small::<i32>(offset));
    }

    /// `base + index * stride`.
    pub(super) fn step(
        &mut self,
        base: clif::Value,
        index: clif::Value,
        stride: i64,
    ) -> clif::Value {
        if stride == 0 {
            return base;
        }
        let stride = self.int(self.b.func.dfg.value_type(base), stride);
        self.step_by(base, index, stride)
    }

    pub(super) fn step_by(
        &mut self,
        base: clif::Value,
        index: clif::Value,
        stride: clif::Value,
    ) -> clif::Value {
        let index = self.narrow(index, self.b.func.dfg.value_type(base));
        let distance = self.b.ins().imul(index, stride);
        self.b.ins().iadd(base, distance)
    }

    /// The address of an element of the array that a field of the context points to.
    pub(super) fn element(&mut self, field: usize, index: clif::Value, size: usize) -> clif::Value {
        let array = self.field(I64, field);
        self.step(array, index, small(size))
    }

    /// The current thread's element of such an array.
    fn own_element(&mut self, field: usize, size: usize) -> clif::Value {
        let first = self.element(field, self.thread, size);
        self.lane.map_or(first, |lane| self.step(first, lane, small(size)))
    }

    pub(super) fn current_thread(&mut self) -> clif::Value {
        self.lane.map_or(self.thread, |lane| self.b.ins().iadd(self.thread, lane))
    }

    pub(super) fn cast(&mut self, value: clif::Value, to: Type) -> clif::Value {
        let same = self.b.func.dfg.value_type(value) == to;
        let order = MemFlagsData::new().with_endianness(clif::Endianness::Little);
        if same { value } else { self.b.ins().bitcast(to, order, value) }
    }

    /// The bits of any value, in a 64-bit word.
    pub(super) fn widen(&mut self, value: clif::Value) -> clif::Value {
        let ty = self.b.func.dfg.value_type(value).as_int();
        let bits = self.cast(value, ty);
        if ty == I64 { bits } else { self.b.ins().uextend(I64, bits) }
    }

    pub(super) fn narrow(&mut self, word: clif::Value, to: Type) -> clif::Value {
        let bits = if to.bits() == 64 { word } else { self.b.ins().ireduce(to.as_int(), word) };
        self.cast(bits, to)
    }

    /// Where the current thread's element of a value's slot is: an address and an offset.
    pub(super) fn slot(&mut self, value: Value) -> (clif::Value, i32) {
        let slot = self.plan.storage.slots[&value];
        let size = 4 << slot.class;
        let address = self.own_element(offset_of!(Context, slots) + 8 * slot.class, size);
        (address, small(slot.index * SLOT_THREADS * size))
    }

    pub(super) fn load_slot(&mut self, value: Value) -> clif::Value {
        let ((address, offset), ty) = (self.slot(value), self.type_of(value));
        self.b.ins().load(ty, OWN, address, offset)
    }

    /// Writes values to slots, all at once: a slot may be both read and written.
    pub(super) fn save(&mut self, moves: &[(Value, Value)]) {
        let values: Vec<_> = moves.iter().map(|&(_, from)| self.get(from)).collect();
        for (&(to, _), value) in moves.iter().zip(values) {
            let ((address, offset), value) = (self.slot(to), self.extend_to_lane(value));
            self.b.ins().store(OWN, value, address, offset);
        }
    }

    /// Computes, ahead of all blocks, as much of a floating value as is the same for the span.
    /// Cranelift moves each operation to where it is needed, or out of the loop over spans.
    pub(super) fn prepare(&mut self, value: Value) {
        if self.plan.graph.floats(value) && !self.firsts.contains_key(&value) {
            self.node(value).args().iter().for_each(|&arg| self.prepare(arg));
            if self.shape(value) != Shape::Varying {
                self.early(value);
            }
        }
    }

    /// Computes a pure value ahead of its block.
    pub(super) fn early(&mut self, wanted: Value) -> clif::Value {
        let mut pending = vec![wanted];
        while let Some(&value) = pending.last() {
            let node = self.node(value);
            match node.args().iter().find(|arg| !self.firsts.contains_key(arg)) {
                _ if self.firsts.contains_key(&value) => _ = pending.pop(),
                Some(&missing) => pending.push(missing),
                None => {
                    let result = self.pure(&node);
                    self.define(value, result);
                }
            }
        }
        self.firsts[&wanted]
    }

    /// Notes a value as the span's first thread has it.
    pub(super) fn define(&mut self, value: Value, first: clif::Value) {
        self.firsts.insert(value, first);
        if let Some(&variable) = self.variables.get(&value) {
            self.b.def_var(variable, first);
        }
        if self.shape(value) == Shape::Affine {
            let stride = self.derive_stride(value);
            self.strides.insert(value, stride);
        }
    }

    /// A value as the current thread has it.
    pub(super) fn get(&mut self, value: Value) -> clif::Value {
        if let Some(&variable) = self.variables.get(&value) {
            return self.b.use_var(variable);
        } else if let Some(&first) = self.firsts.get(&value) {
            return match (self.lane, self.shape(value)) {
                (None, _) => first,
                (Some(lane), Shape::Stride(stride)) => self.step(first, lane, stride),
                (Some(lane), _) => self.step_by(first, lane, self.strides[&value]),
            };
        } else if let Some(&nearby) = self.nearby.get(&value) {
            return nearby;
        }
        let floats = self.plan.graph.floats(value);
        let result = if floats { self.pure(&self.node(value)) } else { self.load_slot(value) };
        self.nearby.insert(value, result);
        result
    }

    fn pure(&mut self, node: &Node) -> clif::Value {
        let args: Vec<_> = node.args().iter().map(|&arg| self.get(arg)).collect();
        match node.op {
            Op::Const(bits) if node.ty == F32 => self
                .b
                .ins()
                .f32const(clif::immediates::Ieee32::with_bits(bits.try_into().unwrap_or(0))),
            Op::Const(bits) if node.ty == F64 => self.b.ins().f64const(f64::from_bits(bits)),
            Op::Const(bits) => self.int(node.ty, bits.cast_signed()),
            Op::Input(input) => self.input(input, node.ty),
            Op::Routine(index) => self.routine(index, &args),
            Op::Arithmetic(
                opcode @ (Opcode::Udiv | Opcode::Sdiv | Opcode::Urem | Opcode::Srem),
            ) => self.divide(opcode, node.ty, args[0], args[1]),
            op => self.apply(op, node.ty, &args),
        }
    }

    /// The host would trap on a zero, and on the most negative number divided by -1, so neither
    /// divisor reaches it.
    fn divide(&mut self, opcode: Opcode, ty: Type, a: clif::Value, b: clif::Value) -> clif::Value {
        let [zero, one, minus_one] = [0, 1, -1].map(|number| self.int(ty, number));
        let by_zero = self.b.ins().icmp(IntCC::Equal, b, zero);
        let (mut dividend, mut divisor) = (a, self.b.ins().select(by_zero, one, b));
        if matches!(opcode, Opcode::Sdiv | Opcode::Srem) {
            let by_minus_one = self.b.ins().icmp(IntCC::Equal, b, minus_one);
            let negated = self.b.ins().ineg(a);
            dividend = self.b.ins().select(by_minus_one, negated, a);
            divisor = self.b.ins().select(by_minus_one, one, divisor);
        }
        let result = self.apply(Op::Arithmetic(opcode), ty, &[dividend, divisor]);
        let instead = if matches!(opcode, Opcode::Udiv | Opcode::Sdiv) { minus_one } else { a };
        self.b.ins().select(by_zero, instead, result)
    }

    /// An operation that Cranelift has, on scalars or vectors.
    pub(super) fn apply(&mut self, op: Op, ty: Type, args: &[clif::Value]) -> clif::Value {
        let ins = self.b.ins();
        let (inst, graph) = match (op, args) {
            (Op::Bitcast, &[a]) => return self.cast(a, ty),
            (Op::Icmp(code), &[a, b]) => return ins.icmp(code, a, b),
            (Op::Fcmp(code), &[a, b]) => return ins.fcmp(code, a, b),
            (Op::Select, &[condition, a, b]) => return ins.select(condition, a, b),
            (Op::Arithmetic(opcode) | Op::Convert(opcode), &[a]) => ins.Unary(opcode, ty, a),
            (Op::Arithmetic(opcode), &[a, b]) => ins.Binary(opcode, ty, a, b),
            (Op::Arithmetic(opcode), &[a, b, c]) => ins.Ternary(opcode, ty, a, b, c),
            _ => unreachable!("{op:?} with {} operands is not built", args.len()),
        };
        graph.first_result(inst)
    }

    fn input(&mut self, input: Input, ty: Type) -> clif::Value {
        let (base, offset) = match input {
            Input::Thread(coordinate) => {
                let offset = match coordinate {
                    Coordinate::Linear => return self.narrow(self.thread, I32),
                    Coordinate::Pitched(pitch) => {
                        let [x, y] = [Coordinate::X, Coordinate::Y]
                            .map(|axis| self.input(Input::Thread(axis), ty));
                        let rows = self.b.ins().imul_imm_u(y, i64::from(pitch));
                        return self.b.ins().iadd(rows, x);
                    }
                    Coordinate::X => offset_of!(Coordinates, x),
                    Coordinate::Y => offset_of!(Coordinates, y),
                    Coordinate::Z => offset_of!(Coordinates, z),
                    Coordinate::Plane => offset_of!(Coordinates, in_plane),
                };
                let coordinate = self.coordinate(offset);
                return self.b.ins().uextend(I32, coordinate);
            }
            Input::Parameter(offset) => (self.field(I64, offset_of!(Context, parameters)), offset),
            Input::Variable(index) => (self.field(I64, offset_of!(Context, variables)), 8 * index),
            Input::Field { offset, .. } => (self.context, offset),
        };
        self.b.ins().load(ty, FIXED, base, offset)
    }

    pub(super) fn routine(&mut self, index: u32, operands: &[clif::Value]) -> clif::Value {
        let index = self.int(I64, index.into());
        let mut words =
            vec![self.element(offset_of!(Context, routines), index, size_of::<Routine>())];
        words.extend(operands);
        words.resize(4, self.int(I64, 0));
        let compute = self.field(I64, offset_of!(Context, compute));
        let call = self.b.ins().call_indirect(self.routine_signature, compute, &words);
        self.b.inst_results(call)[0]
    }

    /// Calls the run time for the current thread or, outside a loop over lanes, the whole span.
    pub(super) fn request(&mut self, index: u32, [a, b]: [clif::Value; 2]) {
        let mut threads = self.current_thread();
        if self.lane.is_none() {
            threads = self.step(threads, self.further, 1 << 32);
        }
        let index = self.int(I64, index.into());
        let stub = self.fresh_field(I64, offset_of!(Context, service_stub));
        self.b.ins().call_indirect(
            self.service_signature,
            stub,
            &[self.context, index, threads, a, b],
        );
    }

    /// Any operation of a block, for the current thread.
    pub(super) fn operation(&mut self, value: Value) -> Option<clif::Value> {
        let node = self.node(value);
        let exchange =
            |this: &mut Self| this.own_element(offset_of!(Context, exchange), 8 * EXCHANGE_WORDS);
        match node.op {
            Op::Check { .. } => self.check(&[value]),
            Op::Load(place, order) => return Some(self.load(&node, place, order)),
            Op::Store(place, order) => self.store(&node, place, order),
            Op::Atomic(place, update) => return Some(self.atomic(&node, place, update)),
            Op::Fence => _ = self.b.ins().fence(),
            Op::Send(word) => {
                let (value, words) = (self.get(node.args()[0]), exchange(self));
                self.b.ins().store(OWN, value, words, 8 * i32::from(word));
            }
            Op::Receive(word) => {
                let words = exchange(self);
                return Some(self.b.ins().load(I64, OWN, words, 8 * i32::from(word)));
            }
            Op::Service(index) => {
                let operands = [0, 1].map(|index| match node.args().get(index) {
                    Some(&operand) => self.get(operand),
                    None => self.int(I64, 0),
                });
                self.request(index, operands);
                let after = self.b.create_block();
                self.go_on_unless_stopped(after);
                return Some(self.fresh_field(I64, offset_of!(Context, reply)));
            }
            _ => return Some(self.pure(&node)),
        }
        None
    }
}
