//! Loads and stores for four threads, at addresses that have been checked for the whole span.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I8X16, I16X8, I32, I64, I64X2};
use cranelift_codegen::ir::{self as clif, BlockArg, InstBuilder, Type};

use super::{Quad, Registers, lane_of, register_count, vector_of};
use crate::artifact::Region;
use crate::emit::Emitter;
use crate::emit::value::OWN;
use crate::ir::{Op, Order, Value};
use crate::passes::shape::Shape;

/// A host address and an offset.
type At = (clif::Value, i32);

impl Emitter<'_, '_> {
    pub(super) fn access_has_vector_form(&self, value: Value) -> bool {
        let node = self.node(value);
        let (Op::Load(place, Order::Weak) | Op::Store(place, Order::Weak)) = node.op else {
            return false;
        };
        let (shape, stored) = (self.shape(node.args()[0]), node.args().get(1).copied());
        let dense = Shape::Stride(self.type_of(stored.unwrap_or(value)).bytes().into());
        // Gathering and scattering take four times the code.
        let is_short = shape == dense || shape == Shape::UNIFORM && stored.is_none();
        place.region != Region::Local && (is_short || shape.is_regular() && !self.plan.is_large)
    }

    pub(super) fn vector_access(&mut self, value: Value, quad: &mut Quad) {
        let node = self.node(value);
        let (Op::Load(place, _) | Op::Store(place, _)) = node.op else { return };
        let (address, stored) = (node.args()[0], node.args().get(1).copied());
        let ty = self.type_of(stored.unwrap_or(value));
        let (shape, dense) = (self.shape(address), Shape::Stride(ty.bytes().into()));
        if shape != dense && shape != Shape::Affine && (stored.is_some() || shape != Shape::UNIFORM)
        {
            return self.one_by_one(value, quad);
        }
        let stored = stored.map(|stored| self.vector(stored, quad));
        let at = self.host_address(address, place);
        let loaded = match shape {
            Shape::UNIFORM => {
                let same = self.b.ins().load(ty, OWN, at.0, at.1);
                self.broadcast(same)
            }
            Shape::Affine => {
                let stride = self.long_stride(address);
                self.dense_or_strided(ty, at, stride, stored.as_deref())
            }
            _ => self.dense(ty, at, stored.as_deref()),
        };
        quad.vectors.insert(value, loaded);
    }

    /// Stores the registers, or loads if there are none.
    fn dense(&mut self, ty: Type, at: At, stored: Option<&[clif::Value]>) -> Registers {
        // Four narrow elements move as one word.
        let word = if ty == I8 { I32 } else { I64 };
        match stored {
            None if ty == lane_of(ty) => return self.load_registers(ty, at),
            None => {
                let bits = self.b.ins().load(word, OWN, at.0, at.1);
                let mut lanes = self.b.ins().scalar_to_vector(vector_of(word), bits);
                lanes = self.cast(lanes, if ty == I8 { I8X16 } else { I16X8 });
                if ty == I8 {
                    lanes = self.b.ins().uwiden_low(lanes);
                }
                return vec![self.b.ins().uwiden_low(lanes)];
            }
            Some(registers) if ty == lane_of(ty) => self.store_registers(registers, at),
            Some(registers) => {
                let size = if ty == I8 { 1 } else { 2 };
                let bytes = (0..4).flat_map(|lane| 4 * lane..4 * lane + size).cycle().take(16);
                let mut packed = self.shuffle([registers[0]; 2], bytes);
                if ty != I8 {
                    packed = self.cast(packed, I64X2);
                }
                let bits = self.b.ins().extractlane(packed, 0);
                self.b.ins().store(OWN, bits, at.0, at.1);
            }
        }
        Vec::new()
    }

    fn dense_or_strided(
        &mut self,
        ty: Type,
        (address, offset): At,
        stride: clif::Value,
        stored: Option<&[clif::Value]>,
    ) -> Registers {
        let (strided, after) = (self.b.create_block(), self.b.create_block());
        let count = if stored.is_some() { 0 } else { register_count(ty) };
        let loaded = (0..count).map(|_| self.b.append_block_param(after, vector_of(ty))).collect();
        let go_on = |this: &mut Self, registers: Registers| {
            this.b.ins().jump(after, &Vec::from_iter(registers.into_iter().map(BlockArg::from)));
        };
        let is_dense = self.b.ins().icmp_imm_u(IntCC::Equal, stride, i64::from(ty.bytes()));
        self.require(is_dense, strided);
        let registers = self.dense(ty, (address, offset), stored);
        go_on(self, registers);

        self.b.switch_to_block(strided);
        let mut next = address;
        let addresses = [(); 4].map(|()| {
            let following = self.b.ins().iadd(next, stride);
            std::mem::replace(&mut next, following)
        });
        let registers = match stored {
            Some(registers) => {
                for (place, address) in (0..).zip(addresses) {
                    let element = self.unpack(registers, place, ty);
                    self.b.ins().store(OWN, element, address, offset);
                }
                Vec::new()
            }
            None => {
                let elements = addresses.map(|address| self.b.ins().load(ty, OWN, address, offset));
                self.pack(elements)
            }
        };
        go_on(self, registers);
        self.b.switch_to_block(after);
        loaded
    }

    pub(super) fn load_registers(&mut self, ty: Type, (address, offset): At) -> Registers {
        let offsets = [offset, offset + 16].into_iter().take(register_count(ty));
        offsets.map(|offset| self.b.ins().load(vector_of(ty), OWN, address, offset)).collect()
    }

    pub(super) fn store_registers(&mut self, registers: &[clif::Value], (address, offset): At) {
        for (index, &register) in (0..).zip(registers) {
            self.b.ins().store(OWN, register, address, offset + 16 * index);
        }
    }
}
