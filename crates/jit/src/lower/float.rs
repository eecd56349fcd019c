//! Floating-point arithmetic in every format.

use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::types::{F32, F64, I16, I32};
use cranelift_codegen::ir::{self as clif, Opcode};
use gpupool_ptx::Type;

use super::{Result, Statement};
use crate::ir::{Op, Term};
use crate::routines::{Format, Math, Rounding, Routine};

/// One floating-point value as it is stored: a half is an `I16`.
#[derive(Clone, Copy)]
pub(super) struct Real<'a> {
    pub term: Term<'a>,
    pub format: Format,
}

/// The format of a floating-point type's elements, and how many it has.
pub(super) fn format_of(ty: Type) -> Option<(Format, i64)> {
    Some(match ty {
        Type::F16 => (Format::F16, 1),
        Type::F16x2 => (Format::F16, 2),
        Type::Bf16 => (Format::BF16, 1),
        Type::Bf16x2 => (Format::BF16, 2),
        Type::F32 => (Format::F32, 1),
        Type::F32x2 => (Format::F32, 2),
        Type::F64 => (Format::F64, 1),
        _ => return None,
    })
}

pub(super) fn storage(format: Format) -> clif::Type {
    match format {
        Format::F64 => F64,
        Format::F32 => F32,
        _ => I16,
    }
}

impl<'a> Real<'a> {
    /// Element `lane` of a value that may be packed.
    pub fn lane(packed: Term<'a>, format: Format, lane: i64) -> Self {
        let ty = storage(format);
        Self { term: if packed.ty == ty { packed } else { packed.part(ty, lane) }, format }
    }

    fn with(self, term: Term<'a>) -> Self {
        Self { term: term.cast(self.term.ty), ..self }
    }

    fn masked(self, opcode: Opcode, bits: u64) -> Self {
        self.with(self.term.raw().binary(opcode, bits.cast_signed()))
    }

    /// The value with the given bits where the predicate holds.
    pub fn unless(self, predicate: Term<'a>, bits: u64) -> Self {
        self.with(self.term.unless(predicate, bits.cast_signed()))
    }

    /// The exact value as an `F32` or `F64`.
    pub fn number(self) -> Term<'a> {
        match self.format {
            Format::BF16 => (self.term.to(I32) << 16).cast(F32),
            Format::F16 => {
                let bits = self.term.to(I32);
                let magnitude = (bits & 0x7fff) << 13;
                let finite = (magnitude.cast(F32) * 2f32.powi(112)).raw();
                let magnitude =
                    magnitude.below(0x7c00 << 13).select(finite, magnitude | 0x7f80_0000);
                (magnitude | ((bits & 0x8000) << 16)).cast(F32)
            }
            _ => self.term,
        }
    }

    pub fn abs(self) -> Self {
        match self.term.ty.is_float() {
            true => self.with(self.term.unary(Opcode::Fabs)),
            false => self.masked(Opcode::Band, self.format.nan()),
        }
    }

    fn neg(self) -> Self {
        match self.term.ty.is_float() {
            true => self.with(self.term.unary(Opcode::Fneg)),
            false => self.masked(Opcode::Bxor, self.format.sign()),
        }
    }

    /// `.ftz`: a subnormal becomes a zero of the same sign.
    pub fn flushed(self, flush: bool) -> Self {
        if !flush {
            return self;
        }
        let subnormal = (self.term.raw() & self.format.infinity().cast_signed()).equals(0);
        let zero = self.masked(Opcode::Band, self.format.sign());
        self.with(self.term.raw().unless(subnormal, zero.term.raw()))
    }

    /// `.sat`: within [0, 1], and zero for a NaN.
    pub fn saturated(self) -> Self {
        let number = self.number();
        let low = number.fcmp(FloatCC::GreaterThan, 0.0).negated();
        self.unless(low, 0).unless(number.fcmp(FloatCC::GreaterThan, 1.0), self.format.one())
    }

    /// `.relu`.
    pub fn rectified(self) -> Self {
        let number = self.number();
        self.unless(number.fcmp(FloatCC::LessThanOrEqual, 0.0), 0)
            .unless(number.is_nan(), self.format.nan())
    }

    /// A NaN loses to a number, unless it is to be propagated. Negative zero is below zero.
    fn extreme(self, other: Self, minimum: bool, propagate: bool) -> Self {
        let (a, b) = (self.number(), other.number());
        let (low, high) = if minimum { (a, b) } else { (b, a) };
        let tie = match minimum {
            true => self.term.raw() | other.term.raw(),
            false => self.term.raw() & other.term.raw(),
        };
        let best = (other.term)
            .unless(low.fcmp(FloatCC::LessThan, high) | b.is_nan(), self.term)
            .unless(a.fcmp(FloatCC::Equal, b), tie.cast(self.term.ty));
        let nan = if propagate { a.is_nan() | b.is_nan() } else { a.is_nan() & b.is_nan() };
        self.with(best).unless(nan, self.format.nan())
    }
}

/// Rounds an `F32` to an `f16` or a `bf16`, with ties to even.
fn nearest_half(single: Term<'_>, to: Format) -> Term<'_> {
    let (bits, dropped) = (single.raw(), i64::from(23 - to.fraction));
    let magnitude = bits & 0x7fff_ffff;
    let mut half =
        (magnitude + ((1i64 << (dropped - 1)) - 1) + ((magnitude >> dropped) & 1)) >> dropped;
    if to == Format::F16 {
        // Beside 0.5, the last digit of an `f32` is worth the least subnormal.
        let subnormal = (magnitude.cast(F32) + 0.5).raw() - i64::from(0.5f32.to_bits());
        let normal = (half - (112 << 10)).min(0x7c00, true);
        half = magnitude.less(113 << 23).select(subnormal, normal);
    }
    (half | ((bits >> 16) & 0x8000)).unless(single.is_nan(), 0x7fff).to(I16)
}

/// The modifiers that say how each lane of an instruction is computed.
#[derive(Clone, Copy)]
struct Manner {
    rounding: Rounding,
    approximate: bool,
    propagate_nan: bool,
    absolute: bool,
    xor_sign: bool,
}

impl<'a> Statement<'a> {
    pub fn rounding(&self) -> Option<Rounding> {
        self.take(|word| match word {
            "rn" => Some(Rounding::NearestEven),
            "rna" => Some(Rounding::NearestAway),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub fn float(&self) -> Result {
        let ty = self.ty()?;
        let (format, lanes) = format_of(ty).ok_or_else(|| self.unsupported())?;
        let extreme = matches!(self.opcode(), "min" | "max");
        let arity = match self.opcode() {
            "fma" | "mad" => 3,
            "add" | "sub" | "mul" | "div" | "copysign" => 2,
            _ if extreme => self.operand_count().clamp(3, 4) - 1,
            _ => 1,
        };
        let manner = Manner {
            rounding: self.rounding().unwrap_or(Rounding::NearestEven),
            approximate: self.one_of(&["approx", "full"]) == Some("approx"),
            propagate_nan: extreme && self.flag("NaN"),
            absolute: extreme && self.flag("abs"),
            xor_sign: extreme && self.flag("xorsign"),
        };
        let (flush, saturate, relu) = (self.flag("ftz"), self.flag("sat"), self.flag("relu"));
        let sources = (1..=arity).map(|index| self.read(index, ty)).collect::<Result<Vec<_>>>()?;
        let lane = |lane| {
            let operands: Vec<_> =
                sources.iter().map(|x| Real::lane(*x, format, lane).flushed(flush)).collect();
            let result = self.float_lane(&operands, manner)?.flushed(flush);
            let result = if saturate { result.saturated() } else { result };
            Ok(if relu { result.rectified() } else { result }.term)
        };
        self.write(ty, if lanes == 2 { lane(0)?.join(lane(1)?) } else { lane(0)? })
    }

    fn float_lane(&self, operands: &[Real<'a>], manner: Manner) -> Result<Real<'a>> {
        let a = operands[0];
        let compute =
            |math, operands: &[Real<'a>]| self.math(math, a.format, manner.rounding, operands);
        let approximate = |math| match a.format {
            Format::F64 => Err(self.unsupported()),
            _ => Ok(compute(math, operands)),
        };
        let one = a.with(a.term.like(a.format.one().cast_signed()));
        Ok(match self.opcode() {
            "abs" => a.abs(),
            "neg" => a.neg(),
            "copysign" if a.term.ty.is_float() => {
                a.with(operands[1].term.binary(Opcode::Fcopysign, a.term))
            }
            "add" => compute(Math::Add, operands),
            "sub" if a.term.ty.is_float() && manner.rounding == Rounding::NearestEven => {
                a.with(a.term - operands[1].term)
            }
            "sub" => compute(Math::Add, &[a, operands[1].neg()]),
            "mul" => compute(Math::Multiply, operands),
            "fma" | "mad" => compute(Math::MultiplyAdd, operands),
            "div" if manner.approximate && a.format == Format::F32 => {
                // The hardware multiplies by a reciprocal, which it flushes for a huge divisor.
                let b = operands[1].term;
                let huge = operands[1].abs().term.fcmp(FloatCC::GreaterThan, 2f32.powi(126));
                let zero = b.like(0.0).binary(Opcode::Fcopysign, b);
                a.with((a.term / b).unless(huge, a.term * zero))
            }
            "div" => compute(Math::Divide, operands),
            "rcp" => compute(Math::Divide, &[one, a]),
            "sqrt" => compute(Math::SquareRoot, operands),
            "rsqrt" => compute(Math::Divide, &[one, compute(Math::SquareRoot, operands)]),
            "sin" => approximate(Math::Sine)?,
            "cos" => approximate(Math::Cosine)?,
            "lg2" => approximate(Math::Log2)?,
            "ex2" => approximate(Math::Exp2)?,
            "tanh" => approximate(Math::Tanh)?,
            "min" | "max" => {
                let candidates =
                    operands.iter().map(|x| if manner.absolute { x.abs() } else { *x });
                let minimum = self.opcode() == "min";
                let best = candidates.reduce(|a, b| a.extreme(b, minimum, manner.propagate_nan));
                let best = best.unwrap_or(a);
                if !manner.xor_sign {
                    return Ok(best);
                }
                let sign = (a.term.raw() ^ operands[1].term.raw()) & a.format.sign().cast_signed();
                best.with(best.term.raw() | sign.unless(best.number().is_nan(), 0))
            }
            _ => return Err(self.unsupported()),
        })
    }

    /// A correctly rounded operation: the host's own instruction where it has one.
    pub fn math(&self, math: Math, to: Format, rounding: Rounding, on: &[Real<'a>]) -> Real<'a> {
        let ty = storage(to);
        let numbers: Vec<_> = on.iter().map(|operand| operand.number()).collect();
        let native = match math {
            _ if !ty.is_float() || rounding != Rounding::NearestEven => None,
            Math::Add => Some(Op::Arithmetic(Opcode::Fadd)),
            Math::Multiply => Some(Op::Arithmetic(Opcode::Fmul)),
            Math::MultiplyAdd if self.function.unit.host_has_fma => {
                Some(Op::Arithmetic(Opcode::Fma))
            }
            Math::Divide => Some(Op::Arithmetic(Opcode::Fdiv)),
            Math::SquareRoot => Some(Op::Arithmetic(Opcode::Sqrt)),
            Math::Convert if ty == F32 && numbers[0].ty == F64 => {
                Some(Op::Convert(Opcode::Fdemote))
            }
            _ => None,
        };
        // An `f32` has so many more digits than a half that rounding twice does no harm to these.
        let by_single = ty == I16 && rounding == Rounding::NearestEven && numbers[0].ty == F32;
        let term = match (native, math) {
            (Some(op), _) => self.b.push(op, ty, &numbers),
            (None, Math::Convert) if by_single => nearest_half(numbers[0], to),
            (None, Math::Add) if by_single => nearest_half(numbers[0] + numbers[1], to),
            (None, Math::Multiply) if by_single => nearest_half(numbers[0] * numbers[1], to),
            (None, _) if let Some(term) = super::inline::math(math, to, rounding, &numbers) => term,
            (None, _) => {
                let wide: Vec<_> = numbers.into_iter().map(Term::promote).collect();
                self.routine(Routine::Float(math, to, rounding), &wide).to(ty)
            }
        };
        Real { term, format: to }
    }
}
