//! Integer arithmetic.

use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::types::{I8, I16, I32, I64};
use gpupool_ptx::Type::{self, S16, S16x2, S32, S64, U16, U16x2, U32, U64};

use super::{Result, Statement};
use crate::ir::Term;

/// Clamps a 64-bit result to the range of `.s32`.
pub fn saturate(exact: Term<'_>) -> Term<'_> {
    exact.min(i64::from(i32::MAX), true).max(i64::from(i32::MIN), true).to(I32)
}

fn divide<'a>(a: Term<'a>, b: Term<'a>, signed: bool, remainder: bool) -> Term<'a> {
    match remainder {
        true => a.binary(if signed { Opcode::Srem } else { Opcode::Urem }, b),
        false => a.binary(if signed { Opcode::Sdiv } else { Opcode::Udiv }, b),
    }
}

impl<'a> Statement<'a> {
    pub fn integer(&self) -> Result {
        let ty = self.type_among(&[U16, U32, U64, S16, S32, S64, U16x2, S16x2])?;
        if matches!(ty, U16x2 | S16x2) {
            return self.packed_integer(ty);
        }
        let signed = ty.is_signed();
        let a = self.read(1, ty)?;
        let result = match self.opcode() {
            "abs" => a.unary(Opcode::Iabs),
            "neg" => a.like(0) - a,
            "mul" | "mad" | "madc" | "mul24" | "mad24" => return self.multiply(ty, a),
            opcode => {
                let b = self.read(2, ty)?;
                match opcode {
                    "add" | "addc" | "sub" | "subc" => self.sum(ty, a, b),
                    "div" | "rem" => divide(a, b, signed, opcode == "rem"),
                    "sad" => a.max(b, signed) - a.min(b, signed) + self.read(3, ty)?,
                    _ => self.extreme(a, b, signed, signed && self.flag("relu")),
                }
            }
        };
        self.write(ty, result)
    }

    fn extreme(&self, a: Term<'a>, b: Term<'a>, signed: bool, relu: bool) -> Term<'a> {
        let result = if self.opcode() == "min" { a.min(b, signed) } else { a.max(b, signed) };
        if relu { result.max(0, true) } else { result }
    }

    fn packed_integer(&self, ty: Type) -> Result {
        let [a, b] = self.sources(ty)?;
        let relu = ty.is_signed() && self.opcode() != "add" && self.flag("relu");
        let lane = |index| {
            let (a, b) = (a.part(I16, index), b.part(I16, index));
            match self.opcode() {
                "add" => Ok(a + b),
                "min" | "max" => Ok(self.extreme(a, b, ty.is_signed(), relu)),
                _ => Err(self.unsupported()),
            }
        };
        self.write(ty, lane(0)?.join(lane(1)?))
    }

    /// The addition or subtraction that ends an instruction, with saturation or carries.
    fn sum(&self, ty: Type, a: Term<'a>, b: Term<'a>) -> Term<'a> {
        let subtract = self.opcode().starts_with("sub");
        let combine = |a: Term<'a>, b: Term<'a>| if subtract { a - b } else { a + b };
        let carries = |a: Term<'a>, result: Term<'a>| match subtract {
            true => a.below(result),
            false => result.below(a),
        };
        let carry_in = self.opcode().ends_with('c');
        if ty == S32 && !carry_in && self.flag("sat") {
            return saturate(combine(a.resize(I64, true), b.resize(I64, true)));
        }
        let partial = combine(a, b);
        let carry = self.function.carry;
        let total = if carry_in { combine(partial, self.b.get(carry).to(a.ty)) } else { partial };
        if self.flag("cc") {
            self.set(carry, carries(a, partial) | carries(partial, total));
        }
        total
    }

    fn multiply(&self, ty: Type, a: Term<'a>) -> Result {
        let (b, signed) = (self.read(2, ty)?, ty.is_signed());
        let half = self.required(&["lo", "hi", "wide"])?;
        let short = self.opcode().ends_with("24");
        let (ty, product) = match (half, ty) {
            ("lo" | "hi", U32 | S32) if short => {
                let [a, b] = [a, b].map(|x| (x << 8).shift_right(8, signed).resize(I64, signed));
                (ty, ((a * b) >> if half == "hi" { 16 } else { 0 }).to(I32))
            }
            _ if short => return Err(self.unsupported()),
            ("lo", _) => (ty, a * b),
            ("hi", _) => (ty, a.binary(if signed { Opcode::Smulhi } else { Opcode::Umulhi }, b)),
            _ => {
                let wide = match ty {
                    U16 => U32,
                    S16 => S32,
                    U32 => U64,
                    S32 => S64,
                    _ => return Err(self.invalid("has no wider type")),
                };
                let machine = self.machine(wide)?;
                (wide, a.resize(machine, signed) * b.resize(machine, signed))
            }
        };
        let adds = self.opcode().starts_with("mad");
        self.write(ty, if adds { self.sum(ty, product, self.read(3, ty)?) } else { product })
    }

    pub fn dot_product(&self) -> Result {
        let (a_type, b_type) = (self.type_among(&[U32, S32])?, self.type_among(&[U32, S32])?);
        let [a, b, c] = self.sources(U32)?;
        let (element, count, first) = match self.opcode() {
            "dp4a" => (I8, 4, 0),
            _ => (I16, 2, if self.required(&["lo", "hi"])? == "hi" { 2 } else { 0 }),
        };
        let product = |index| {
            a.part(element, index).resize(I32, a_type.is_signed())
                * b.part(I8, first + index).resize(I32, b_type.is_signed())
        };
        self.write(U32, (0..count).map(product).fold(c, |sum, product| sum + product))
    }
}
