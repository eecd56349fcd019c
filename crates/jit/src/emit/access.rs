//! Bounds checks, loads and stores.
//!
//! A check subtracts the start of a range, rotates the low bits to the top and compares with a
//! count of elements, which tests bounds and alignment at once. For global memory the range is the
//! one that the same instruction used last; the run time finds another, or the fault, on a miss.
//!
//! A span's accesses at a stride are checked at their two ends, and their addresses are then
//! made from the very same first address and stride. So no mistake about a value's shape can let
//! a kernel out of its memory.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{self as clif, InstBuilder};
use rustc_hash::FxHashMap;

use super::Emitter;
use super::value::OWN;
use crate::artifact::Region;
use crate::ir::{Node, Op, Order, Place, Value, small};
use crate::passes::shape::Shape;
use crate::runtime::{Context, Window};

impl Emitter<'_, '_> {
    /// The checks that are made for the whole span, gathered under the first of each group that
    /// differs only in offsets. The others map to nothing.
    pub(super) fn group_checks(&self, body: &[Value]) -> FxHashMap<Value, Vec<Value>> {
        let mut groups = FxHashMap::<Value, Vec<Value>>::default();
        let mut leaders = FxHashMap::default();
        for &value in body.iter().filter(|&&value| self.shape(value) != Shape::Varying) {
            let node = self.node(value);
            if let Op::Check { place, size, write, .. } = node.op {
                let phase = place.offset.rem_euclid(size.into());
                let key = (node.args()[0], place.region, size, write, phase);
                groups.insert(value, Vec::new());
                groups.entry(*leaders.entry(key).or_insert(value)).or_default().push(value);
            }
        }
        groups
    }

    /// An address plus an offset, wrapped at the address's own width, as a 64-bit word.
    fn displaced(&mut self, address: clif::Value, offset: i32) -> clif::Value {
        let offset = self.int(self.b.func.dfg.value_type(address), offset.into());
        let sum = self.b.ins().iadd(address, offset);
        self.widen(sum)
    }

    pub(super) fn check(&mut self, group: &[Value]) {
        let members = group.iter().filter_map(|&value| match self.node(value).op {
            Op::Check { place, size, request, .. } => Some((place, size, request)),
            _ => None,
        });
        let members: Vec<_> = members.collect();
        let Some(&(place, size, request)) = members.first() else { return };
        let operand = self.node(group[0]).args()[0];
        // Inside a loop over lanes, a check is for one thread.
        let shape = if self.lane.is_some() { Shape::UNIFORM } else { self.shape(operand) };
        let address = self.get(operand);
        let offsets = members.iter().map(|(place, ..)| place.offset);
        let (low, high) =
            offsets.fold((place.offset, place.offset), |(l, h), o| (l.min(o), h.max(o)));
        let (from, to) =
            if matches!(shape, Shape::Stride(..0)) { (high, low) } else { (low, high) };
        let (size, shift) = (i64::from(size), i64::from(size.ilog2()));

        let start = self.displaced(address, from);
        let (relative, count) = match place.region {
            Region::Shared => (start, self.elements(offset_of!(Context, shared_bytes), shift)),
            Region::Local => (start, self.elements(offset_of!(Context, local_bytes), shift)),
            Region::Global | Region::Generic => {
                let windows = self.fresh_field(I64, offset_of!(Context, windows));
                let [base, count] =
                    [offset_of!(Window, base), offset_of!(Window, count)].map(|field| {
                        let at = request as usize * size_of::<Window>() + field;
                        self.b.ins().load(I64, OWN, windows, small::<i32>(at))
                    });
                (self.b.ins().isub(start, base), count)
            }
        };
        let first = self.b.ins().rotr_imm_u(relative, shift);
        let mut conditions = vec![self.b.ins().icmp(IntCC::UnsignedLessThan, first, count)];
        let mut ends = Vec::new();
        let other = self.b.ins().iadd_imm_s(first, i64::from(to - from) / size);
        let stride = if let Shape::Stride(stride) = shape {
            if stride % size != 0 {
                conditions.push(self.b.ins().icmp_imm_s(IntCC::Equal, self.further, 0));
            }
            if stride != 0 || from != to {
                ends.push(self.step(other, self.further, stride / size));
            }
            self.int(I64, stride)
        } else {
            // The stride must be whole elements, and too short to wrap around within a span.
            let stride = self.long_stride(operand);
            let biased = self.b.ins().iadd_imm_s(stride, 1 << 30);
            let biased = self.b.ins().rotr_imm_u(biased, shift);
            conditions.push(self.b.ins().icmp_imm_u(
                IntCC::UnsignedLessThan,
                biased,
                (1 << 31) / size - 1,
            ));
            let elements = self.b.ins().sshr_imm_u(stride, shift);
            ends.push(self.step_by(first, self.further, elements));
            if from != to {
                ends.extend([other, self.step_by(other, self.further, elements)]);
            }
            stride
        };
        conditions.extend(
            ends.into_iter().map(|end| self.b.ins().icmp(IntCC::UnsignedLessThan, end, count)),
        );
        self.unless(&conditions, |this| {
            for (place, _, request) in members {
                let first = this.displaced(address, place.offset);
                this.request(request, [first, stride]);
            }
        });
    }

    fn elements(&mut self, bytes: usize, shift: i64) -> clif::Value {
        let bytes = self.field(I64, bytes);
        self.b.ins().ushr_imm_u(bytes, shift)
    }

    /// Where the current thread's access goes on the host: an address and an offset.
    pub(super) fn host_address(&mut self, operand: Value, place: Place) -> (clif::Value, i32) {
        let strided = self.lane.filter(|_| self.shape(operand).is_regular());
        let address = if strided.is_some() { self.firsts[&operand] } else { self.get(operand) };
        let (address, offset) = match self.type_of(operand) {
            I64 => (address, place.offset),
            _ => (self.displaced(address, place.offset), 0),
        };
        let origin = match place.region {
            Region::Global | Region::Generic => None,
            Region::Shared => Some(self.field(I64, offset_of!(Context, shared))),
            Region::Local => {
                let (thread, size) =
                    (self.current_thread(), self.field(I64, offset_of!(Context, local_bytes)));
                let (all, before) =
                    (self.field(I64, offset_of!(Context, local)), self.b.ins().imul(thread, size));
                Some(self.b.ins().iadd(all, before))
            }
        };
        let address = origin.map_or(address, |origin| self.b.ins().iadd(origin, address));
        let Some(lane) = strided else { return (address, offset) };
        let stride = self.long_stride(operand);
        (self.step_by(address, lane, stride), offset)
    }

    pub(super) fn exact_address(&mut self, operand: Value, place: Place) -> clif::Value {
        let (address, offset) = self.host_address(operand, place);
        self.displaced(address, offset)
    }

    /// One core runs a block at a time, so its own memory needs no ordering.
    pub(super) fn is_private(place: Place) -> bool {
        matches!(place.region, Region::Shared | Region::Local)
    }

    pub(super) fn load(&mut self, node: &Node, place: Place, order: Order) -> clif::Value {
        if order == Order::Weak || Self::is_private(place) {
            let (address, offset) = self.host_address(node.args()[0], place);
            return self.b.ins().load(node.ty, OWN, address, offset);
        }
        let address = self.exact_address(node.args()[0], place);
        let bits = self.b.ins().atomic_load(node.ty.as_int(), OWN, address);
        self.cast(bits, node.ty)
    }

    pub(super) fn store(&mut self, node: &Node, place: Place, order: Order) {
        let value = self.get(node.args()[1]);
        if order != Order::Fenced || Self::is_private(place) {
            let (address, offset) = self.host_address(node.args()[0], place);
            self.b.ins().store(OWN, value, address, offset);
        } else {
            let address = self.exact_address(node.args()[0], place);
            let bits = self.cast(value, self.type_of(node.args()[1]).as_int());
            self.b.ins().atomic_store(OWN, bits, address);
        }
    }
}
