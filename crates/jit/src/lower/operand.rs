//! Reading and writing operands, and `mov`.

use cranelift_codegen::ir::types::{F32, F64, I8, I16, I32, I64};
use cranelift_codegen::ir::{self as clif, Opcode};
use gpupool_ptx::{Constant, Operand, Register, RegisterId, Type};

use super::{Result, Statement};
use crate::ir::Term;

/// Half-precision and packed values are held as integers.
pub fn machine_type(ty: Type) -> Option<clif::Type> {
    match (ty, ty.bytes()) {
        (Type::F32, _) => Some(F32),
        (Type::F64, _) => Some(F64),
        _ if ty.is_opaque() => None,
        (_, 1) => Some(I8),
        (_, 2) => Some(I16),
        (_, 4) => Some(I32),
        (_, 8) => Some(I64),
        _ => None,
    }
}

/// How many variables hold a register. A `.b128` is a vector of two words.
pub fn lanes(register: Register) -> u8 {
    if register.ty == Type::B128 { 2 * register.lanes } else { register.lanes }
}

/// The untyped type of so many bytes.
pub fn untyped(bytes: u64) -> Option<Type> {
    [Type::B8, Type::B16, Type::B32, Type::B64].into_iter().find(|t| u64::from(t.bytes()) == bytes)
}

impl<'a> Statement<'a> {
    pub fn machine(&self, ty: Type) -> Result<clif::Type> {
        machine_type(ty).ok_or_else(|| self.unsupported())
    }

    pub fn read(&self, index: usize, ty: Type) -> Result<Term<'a>> {
        self.value(self.operand(index)?, ty)
    }

    /// The operands after the destination.
    pub fn sources<const N: usize>(&self, ty: Type) -> Result<[Term<'a>; N]> {
        let mut sources = [self.read(1, ty)?; N];
        for (index, source) in sources.iter_mut().enumerate().skip(1) {
            *source = self.read(index + 1, ty)?;
        }
        Ok(sources)
    }

    /// Writes the destination.
    pub fn write(&self, ty: Type, value: Term<'a>) -> Result {
        self.assign(self.operand(0)?, ty, value)
    }

    /// Writes a destination that may be `value|predicate`.
    pub fn write_pair(&self, ty: Type, value: Term<'a>, predicate: Term<'a>) -> Result {
        match self.operand(0)? {
            Operand::Pair(pair) => {
                self.assign(&pair[0], ty, value)?;
                self.assign(&pair[1], Type::Pred, predicate)
            }
            single => self.assign(single, ty, value),
        }
    }

    /// The variable behind a register that can hold the type. A wider register may stand in.
    fn variable(&self, id: RegisterId, lane: Option<u8>, ty: Type) -> Result<usize> {
        let register = self.function.source.registers[id.index()];
        let (held, lanes) =
            (if register.ty == Type::B128 { Type::B64 } else { register.ty }, lanes(register));
        self.machine(held)?;
        let fits = (register.ty == Type::Pred) == (ty == Type::Pred)
            && held.bytes() >= ty.bytes()
            && lane.map_or(lanes == 1, |lane| lane < lanes);
        if !fits {
            let (has, needs) = (register.ty.as_str(), ty.as_str());
            return Err(self.invalid(&format!("has a .{has} register where it needs a .{needs}")));
        }
        Ok(self.function.registers[id.index()] + usize::from(lane.unwrap_or(0)))
    }

    pub fn value(&self, operand: &Operand, ty: Type) -> Result<Term<'a>> {
        let machine = self.machine(ty)?;
        let value = match *operand {
            Operand::Register(id) => self.b.get(self.variable(id, None, ty)?),
            Operand::Lane(id, lane) => self.b.get(self.variable(id, Some(lane), ty)?),
            Operand::Not(id) if ty == Type::Pred => {
                self.b.get(self.variable(id, None, ty)?).negated()
            }
            Operand::Constant(constant) => self.constant(constant, ty)?,
            Operand::Special(register, lane)
                if (ty == Type::Pred) == (register.as_str() == "is_explicit_cluster") =>
            {
                self.special(register, lane)?
            }
            Operand::Symbol(symbol, offset) if ty != Type::Pred => self.symbol(symbol)?.1 + offset,
            _ => return Err(self.invalid("has an operand of the wrong kind")),
        };
        Ok(value.to(machine))
    }

    fn constant(&self, constant: Constant, ty: Type) -> Result<Term<'a>> {
        let value = match constant {
            Constant::Integer(n) if ty == Type::Pred => self.b.constant(I8, (n != 0).into()),
            Constant::Integer(n) => self.b.constant(I64, n.cast_unsigned()),
            Constant::F32(bits) => self.b.constant(F32, bits.into()),
            Constant::F64(bits) => self.b.constant(F64, bits),
        };
        Ok(match (ty, value.ty) {
            (Type::F32 | Type::F64, I64) => value.convert(Opcode::FcvtFromSint, self.machine(ty)?),
            (Type::F64, F32) => value.promote(),
            (Type::F32 | Type::B32, F64) => value.convert(Opcode::Fdemote, F32),
            (_, F32 | F64) if value.ty.bytes() != u32::from(ty.bytes()) => {
                return Err(self.invalid("has a floating-point constant of the wrong size"));
            }
            _ => value,
        })
    }

    /// A register wider than the type gets the value extended by the type's sign.
    pub fn assign(&self, operand: &Operand, ty: Type, value: Term<'a>) -> Result {
        let variable = match *operand {
            Operand::Register(id) => self.variable(id, None, ty)?,
            Operand::Lane(id, lane) => self.variable(id, Some(lane), ty)?,
            Operand::Sink => return Ok(()),
            _ => return Err(self.invalid("needs a register to write to")),
        };
        let held = self.b.variable_type(variable);
        self.set(variable, value.to(self.machine(ty)?).resize(held, ty.is_signed()));
        Ok(())
    }

    pub fn set(&self, variable: usize, value: Term<'a>) {
        let guarded = self.guard.map(|guard| guard.select(value, self.b.get(variable)));
        self.b.set(variable, guarded.unwrap_or(value));
    }

    /// Reads `.v2`, `.v4` or `.v8`; 1 for none.
    pub fn vector_width(&self) -> u8 {
        match self.one_of(&["v2", "v4", "v8"]) {
            Some("v2") => 2,
            Some("v4") => 4,
            Some(_) => 8,
            None => 1,
        }
    }

    /// The scalar operands that an operand consists of.
    pub fn parts(&self, operand: &Operand) -> Vec<Operand> {
        match *operand {
            Operand::Vector(ref parts) => parts.to_vec(),
            Operand::Register(id) => match lanes(self.function.source.registers[id.index()]) {
                1 => vec![operand.clone()],
                lanes => (0..lanes).map(|lane| Operand::Lane(id, lane)).collect(),
            },
            Operand::Special(register, None) if super::special::is_vector(register) => {
                (0..4).map(|lane| Operand::Special(register, Some(lane))).collect()
            }
            _ => vec![operand.clone()],
        }
    }

    pub fn elements(&self, index: usize, width: u8) -> Result<Vec<Operand>> {
        Some(self.parts(self.operand(index)?))
            .filter(|parts| parts.len() == usize::from(width))
            .ok_or_else(|| self.invalid("has a vector of the wrong length"))
    }

    pub fn read_elements(&self, index: usize, width: u8, ty: Type) -> Result<Vec<Term<'a>>> {
        self.elements(index, width)?.iter().map(|element| self.value(element, ty)).collect()
    }

    pub fn write_elements(&self, width: u8, ty: Type, values: &[Term<'a>]) -> Result {
        let elements = self.elements(0, width)?;
        elements.iter().zip(values).try_for_each(|(to, value)| self.assign(to, ty, *value))
    }

    /// `mov`, which also packs a vector into a scalar and unpacks one.
    pub fn copy(&self) -> Result {
        let (width, ty) = (self.vector_width(), self.ty()?);
        if width > 1 {
            return self.write_elements(width, ty, &self.read_elements(1, width, ty)?);
        } else if ty == Type::B128 {
            return self.copy_wide();
        }
        let part_type = |parts: &[Operand]| {
            let (bytes, count) = (u64::from(ty.bytes()), parts.len() as u64);
            let part = untyped(bytes / count.max(1)).filter(|_| bytes.is_multiple_of(count));
            if count == 1 { Ok(ty) } else { part.ok_or_else(|| self.invalid("cannot be split so")) }
        };
        let machine = self.machine(ty)?;
        let (to, from) = (self.parts(self.operand(0)?), self.parts(self.operand(1)?));
        let (to_type, from_type) = (part_type(&to)?, part_type(&from)?);
        let mut whole = self.value(&from[0], from_type)?;
        for (index, part) in (0..).zip(&from).skip(1) {
            let part = self.value(part, from_type)?;
            whole =
                whole.to(machine.as_int()) | (part.to(machine.as_int()) << (index * part.bits()));
        }
        if let [to] = &to[..] {
            return self.assign(to, ty, whole);
        }
        let part = self.machine(to_type)?;
        (0..).zip(&to).try_for_each(|(index, to)| self.assign(to, to_type, whole.part(part, index)))
    }
}
