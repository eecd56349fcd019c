//! `cvt`.

use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::types::{F32, F64, I8, I16, I32, I64};
use gpupool_ptx::Type::{self, S8, S16, S32, S64, U8, U16, U32, U64};

use super::float::{Real, format_of, storage};
use super::{Result, Statement};
use crate::ir::Term;
use crate::routines::{ByteFloat, Format, Math, Rounding, Routine};

const INTEGERS: [Type; 8] = [U8, U16, U32, U64, S8, S16, S32, S64];

/// Clamps a 64-bit integer to the range of an integer of `bits` bits.
fn clamp(value: Term<'_>, signed: bool, bits: u32, to_signed: bool) -> Term<'_> {
    let highest = (u64::MAX >> (64 - bits + u32::from(to_signed))).cast_signed();
    match (signed, to_signed) {
        (true, true) => value.max(!highest, true).min(highest, true),
        (true, false) => value.max(0, true).min(highest, false),
        (false, _) => value.min(highest, false),
    }
}

fn bit_count(ty: Type) -> u32 {
    8 * u32::from(ty.bytes())
}

impl<'a> Statement<'a> {
    pub fn convert(&self) -> Result {
        if self.flag("pack") {
            return self.pack();
        }
        if let Some(result) = self.convert_bytes() {
            return result;
        }
        let (to, from) = (self.ty()?, self.ty()?);
        let (flush, saturate) = (self.flag("ftz"), self.flag("sat"));
        let real = |index| match format_of(from) {
            Some((format, 1)) => {
                let value = Real { term: self.read(index, from)?, format };
                Ok(value.flushed(flush && format == Format::F32))
            }
            _ => Err(self.unsupported()),
        };
        let result = match (format_of(to), INTEGERS.contains(&from)) {
            (None, false) if to == Type::Tf32 && from == Type::F32 => self.tensor_float(real(1)?),
            (None, _) if !INTEGERS.contains(&to) => return Err(self.unsupported()),
            (None, false) => self.float_to_integer(real(1)?, to)?,
            (None, true) => {
                let (value, signed) = (self.read(1, from)?, from.is_signed());
                match saturate {
                    true => clamp(value.resize(I64, signed), signed, bit_count(to), to.is_signed()),
                    false => value.resize(self.machine(to)?, signed),
                }
            }
            (Some((format, lanes)), integer) => {
                let rounding = self.rounding().unwrap_or(Rounding::NearestEven);
                let whole = if integer { None } else { self.integer_rounding() };
                let (relu, finite) = (self.flag("relu"), self.flag("satfinite"));
                let lane = |index| {
                    let value = match integer {
                        true => {
                            self.integer_to_float(self.read(index, from)?, from, format, rounding)
                        }
                        false => self.float_to_float(real(index)?, whole, format, rounding),
                    };
                    let mut value = value.flushed(flush && format == Format::F32);
                    if finite {
                        let infinite = value.abs().number().fcmp(FloatCC::Equal, f32::INFINITY);
                        let bits = value.term.raw();
                        value.term = bits.unless(infinite, bits - 1).cast(value.term.ty);
                    }
                    let value = if saturate { value.saturated() } else { value };
                    Ok(if relu { value.rectified() } else { value }.term)
                };
                if lanes == 2 { lane(2)?.join(lane(1)?) } else { lane(1)? }
            }
        };
        self.write(to, result)
    }

    fn integer_rounding(&self) -> Option<Opcode> {
        self.take(|word| match word {
            "rni" => Some(Opcode::Nearest),
            "rzi" => Some(Opcode::Trunc),
            "rmi" => Some(Opcode::Floor),
            "rpi" => Some(Opcode::Ceil),
            _ => None,
        })
    }

    fn float_to_integer(&self, value: Real<'a>, to: Type) -> Result<Term<'a>> {
        let number = value.number();
        let whole = match self.integer_rounding() {
            Some(Opcode::Trunc) => number,
            Some(rounding) => number.unary(rounding),
            None => return Err(self.invalid("needs an integer rounding modifier")),
        };
        let (bits, signed) = (bit_count(to), to.is_signed());
        let opcode = if signed { Opcode::FcvtToSintSat } else { Opcode::FcvtToUintSat };
        let integer = whole.convert(opcode, if bits == 32 { I32 } else { I64 });
        let integer = if bits < 32 { clamp(integer, signed, bits, signed) } else { integer };
        // A NaN gives zero, except that it gives the top bit when either type has 64 bits.
        Ok(match bits == 64 || number.ty == F64 {
            true => integer.unless(number.is_nan(), 1i64 << (bits - 1)),
            false => integer,
        })
    }

    fn integer_to_float(&self, value: Term<'a>, from: Type, to: Format, how: Rounding) -> Real<'a> {
        let (ty, signed) = (storage(to), from.is_signed());
        let exact = bit_count(from) <= to.fraction;
        let term = if ty.is_float() && (exact || how == Rounding::NearestEven) {
            let value = value.resize(if value.bits() > 32 { I64 } else { I32 }, signed);
            value.convert(if signed { Opcode::FcvtFromSint } else { Opcode::FcvtFromUint }, ty)
        } else {
            let routine = Routine::FromInteger { signed, to, rounding: how };
            self.routine(routine, &[value.resize(I64, signed)]).to(ty)
        };
        Real { term, format: to }
    }

    fn float_to_float(
        &self,
        value: Real<'a>,
        whole: Option<Opcode>,
        to: Format,
        rounding: Rounding,
    ) -> Real<'a> {
        if value.format == to && whole.is_none() {
            return value;
        }
        let number = whole.map_or(value.number(), |opcode| value.number().unary(opcode));
        match (number.ty, to) {
            (_, Format::F64) => Real { term: number.promote(), format: to },
            (F32, Format::F32) => Real { term: number, format: to },
            (ty, _) => {
                let format = if ty == F32 { Format::F32 } else { Format::F64 };
                self.math(Math::Convert, to, rounding, &[Real { term: number, format }])
            }
        }
    }

    /// A `.tf32` lies in the top 19 bits of its register.
    fn tensor_float(&self, value: Real<'a>) -> Term<'a> {
        let rounding = self.rounding().unwrap_or(Rounding::NearestAway);
        let routine = Routine::Float(Math::Convert, Format::TF32, rounding);
        let mut bits = self.routine(routine, &[value.term.promote()]).to(I32);
        if self.flag("satfinite") {
            let magnitude = bits & Format::TF32.nan().cast_signed();
            bits = bits.unless(magnitude.equals(Format::TF32.infinity().cast_signed()), bits - 1);
        }
        let result = Real { term: (bits << 13).cast(F32), ..value };
        if self.flag("relu") { result.rectified() } else { result }.term
    }

    /// A conversion to or from a pair of 8-bit floats, if this is one.
    fn convert_bytes(&self) -> Option<Result> {
        let widens = self.precedes("f16x2", &["e4m3x2", "e5m2x2"]);
        let format = match self.one_of(&["e4m3x2", "e5m2x2"])? {
            "e4m3x2" => ByteFloat::E4M3,
            _ => ByteFloat::E5M2,
        };
        let relu = self.flag("relu");
        let rectify = |value: Real<'a>| if relu { value.rectified() } else { value };
        let convert = || {
            self.required(&["rn"])?;
            let ty = self.type_among(&[Type::F16x2, Type::Bf16x2, Type::F32])?;
            if widens {
                let pair = self.read(1, Type::B16)?;
                let [low, high] = [0, 1].map(|lane| {
                    let term = self.routine(Routine::FromByte(format), &[pair.part(I8, lane)]);
                    rectify(Real { term: term.to(I16), format: Format::F16 }).term
                });
                return self.write(ty, low.join(high));
            }
            self.required(&["satfinite"])?;
            let sources = match format_of(ty) {
                Some((format, 2)) => {
                    let pair = self.read(1, ty)?;
                    [0, 1].map(|lane| Real::lane(pair, format, lane))
                }
                _ => {
                    [self.read(2, ty)?, self.read(1, ty)?].map(|it| Real::lane(it, Format::F32, 0))
                }
            };
            let [low, high] = sources.map(|value| {
                self.routine(Routine::ToByte(format), &[rectify(value).number().promote()]).to(I8)
            });
            self.write(Type::B16, low.join(high))
        };
        Some(convert())
    }

    /// `cvt.pack.sat`.
    fn pack(&self) -> Result {
        let element = self.required(&["u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2"])?;
        let bits: u32 = element[1..].parse().map_err(|_| self.unsupported())?;
        self.flags(&["sat", "s32", "b32"]);
        let [high, low] = self.sources(S32)?.map(|source| {
            let clamped = clamp(source.resize(I64, true), true, bits, element.starts_with('s'));
            clamped.to(I32) & ((1i64 << bits) - 1)
        });
        let pair = (high << i64::from(bits)) | low;
        let rest = if bits < 16 { self.read(3, U32)? << i64::from(2 * bits) } else { pair.like(0) };
        self.write(U32, pair | rest)
    }
}
