//! Atomic operations and fences.

use cranelift_codegen::ir::AtomicRmwOp as Rmw;
use cranelift_codegen::ir::types::I8;
use gpupool_ptx::Space;
use gpupool_ptx::Type::{self, B16, B32, B64, S32, S64, U32, U64};

use super::float::format_of;
use super::{Result, Statement};
use crate::Manner;
use crate::artifact::Region;
use crate::ir::{Op, Update};
use crate::routines::Routine;

impl Statement<'_> {
    /// `atom` and `red`. Every one is sequentially consistent, which satisfies any ordering.
    pub fn atomic(&self) -> Result {
        self.flags(&["relaxed", "acquire", "release", "acq_rel", "noftz"]);
        let (space, width, ty) = (self.space(), self.vector_width(), self.ty()?);
        if !matches!(space, None | Some(Space::Global | Space::Shared)) {
            return Err(self.invalid("works on global and shared memory only"));
        }
        if ty == Type::B128 && width == 1 {
            return self.atomic_wide(space);
        }
        let update = self.update(ty)?;
        let at = usize::from(self.opcode() == "atom");
        self.hints(at + 2)?;
        let to = self.access(at, space, width * ty.bytes(), true)?;
        let manner =
            if update == Update::Integer(Rmw::Xchg) { Manner::Exchange } else { Manner::Update };
        self.witness(to, width * ty.bytes(), manner);
        // Single-precision addition flushes subnormals in global memory only.
        let flush = match space {
            _ if ty != Type::F32 || to.place.region == Region::Shared => None,
            None => Some(self.within(to.base, Space::Shared).negated()),
            Some(_) => Some(self.b.constant(I8, 1)),
        };
        let mut olds = Vec::new();
        for (element, operand) in (0..).zip(self.read_elements(at + 1, width, ty)?) {
            let to = to.plus(element * i32::from(ty.bytes()));
            let mut operands = vec![to.base, operand];
            if update == Update::CompareAndSwap {
                operands.push(self.read(at + 2, ty)?);
            }
            operands.extend(flush);
            olds.push(self.b.push(Op::Atomic(to.place, update), operand.ty, &operands));
        }
        if at == 1 { self.write_elements(width, ty, &olds) } else { Ok(()) }
    }

    fn update(&self, ty: Type) -> Result<Update> {
        let names = ["add", "and", "or", "xor", "exch", "min", "max", "cas", "inc", "dec"];
        let name = self.required(&names)?;
        let routine = |routine| Update::Routine(self.routine_index(routine));
        if let Some((format, lanes)) = format_of(ty) {
            let lanes = if lanes == 2 { 2 } else { 1 };
            return match (name, ty) {
                ("add", Type::F32 | Type::F64) => Ok(Update::FloatAdd),
                ("add", _) if ty != Type::F32x2 => {
                    Ok(routine(Routine::Accumulate { format, lanes }))
                }
                _ => Err(self.unsupported()),
            };
        }
        Ok(Update::Integer(match (name, ty) {
            ("cas", B16 | B32 | B64) => return Ok(Update::CompareAndSwap),
            ("inc", U32) => return Ok(routine(Routine::Increment)),
            ("dec", U32) => return Ok(routine(Routine::Decrement)),
            ("add", U32 | U64 | S32 | S64) => Rmw::Add,
            ("and", B32 | B64) => Rmw::And,
            ("or", B32 | B64) => Rmw::Or,
            ("xor", B32 | B64) => Rmw::Xor,
            ("exch", B32 | B64) => Rmw::Xchg,
            ("min", U32 | U64) => Rmw::Umin,
            ("min", S32 | S64) => Rmw::Smin,
            ("max", U32 | U64) => Rmw::Umax,
            ("max", S32 | S64) => Rmw::Smax,
            _ => return Err(self.unsupported()),
        }))
    }

    pub fn fence(&self) {
        self.ignore();
        self.b.effect(Op::Fence, &[]);
    }
}
