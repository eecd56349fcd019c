//! Operations that machine code leaves to Rust, because the host has no instruction for them.

mod byte_float;
mod format;
pub mod mbarrier;

use std::cmp::Ordering;

use rustc_apfloat::ieee::Double;
use rustc_apfloat::{Float, Round};
use serde::{Deserialize, Serialize};

pub use byte_float::ByteFloat;
pub use format::{Format, Rounding};

/// A function of `f64` operands, which are exact in the format of the result unless converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Math {
    Convert,
    Add,
    Multiply,
    MultiplyAdd,
    Divide,
    SquareRoot,
    Sine,
    Cosine,
    Log2,
    Exp2,
    Tanh,
}

/// A pure function of up to three words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routine {
    Float(Math, Format, Rounding),
    FromInteger {
        signed: bool,
        to: Format,
        rounding: Rounding,
    },
    /// From the bits of an `f64`, and to those of an `f16`.
    ToByte(ByteFloat),
    FromByte(ByteFloat),
    /// The update of an `mbarrier`, given a count of threads and one of bytes.
    Arrive(mbarrier::Arrival),
    /// `fns`.
    FindNthBit,
    /// The updates of `atom.inc` and `atom.dec`.
    Increment,
    Decrement,
    /// The update of `atom.add` on one or two packed 16-bit floats.
    Accumulate {
        format: Format,
        lanes: u32,
    },
}

/// What machine code calls.
pub extern "C" fn compute(routine: &Routine, a: u64, b: u64, c: u64) -> u64 {
    match *routine {
        Routine::Float(math, format, rounding) => {
            let operands = [a, b, c].map(f64::from_bits);
            if format == Format::F64 {
                double(math, operands, rounding).to_bits()
            } else {
                narrow(math, operands, format, rounding)
            }
        }
        Routine::FromInteger { signed, to, rounding } => {
            from_integer(if signed { a.cast_signed().into() } else { a.into() }, to, rounding)
        }
        Routine::ToByte(format) => format.narrow(f64::from_bits(a)),
        Routine::FromByte(format) => {
            Format::F16.round(format.widen(a), Ordering::Equal, Rounding::NearestEven)
        }
        Routine::Arrive(arrival) => {
            arrival.apply(a.cast_signed(), b.cast_signed(), c.cast_signed()).cast_unsigned()
        }
        Routine::FindNthBit => find_nth_bit(a, b, c.cast_signed()),
        Routine::Increment if a >= b => 0,
        Routine::Increment => a + 1,
        Routine::Decrement if a == 0 || a > b => b,
        Routine::Decrement => a - 1,
        Routine::Accumulate { format, lanes } => {
            let sum = |shift: u32| {
                let [a, b] = [a, b].map(|bits| format.widen(bits >> shift));
                narrow(Math::Add, [a, b, 0.0], format, Rounding::NearestEven) << shift
            };
            (0..lanes).map(|lane| sum(16 * lane)).sum()
        }
    }
}

fn side(excess: f64) -> Ordering {
    excess.partial_cmp(&0.0).unwrap_or(Ordering::Equal)
}

/// Products of narrow operands are exact in `f64`, and so are the errors of the other operations.
fn narrow(math: Math, [a, b, c]: [f64; 3], format: Format, rounding: Rounding) -> u64 {
    let sum = |a: f64, b: f64| {
        // An exact zero is negative when rounding down, unless both operands are positive zeros.
        let sum = if rounding == Rounding::Down { -(-a - b) } else { a + b };
        let part = sum - a;
        (sum, (a - (sum - part)) + (b - part))
    };
    let (nearest, excess) = match math {
        Math::Convert => (a, 0.0),
        Math::Add => sum(a, b),
        Math::Multiply => (a * b, 0.0),
        Math::MultiplyAdd => sum(a * b, c),
        Math::Divide => (a / b, (-(a / b)).mul_add(b, a) * b.signum()),
        Math::SquareRoot => (a.sqrt(), (-a.sqrt()).mul_add(a.sqrt(), a)),
        Math::Sine => (a.sin(), 0.0),
        Math::Cosine => (a.cos(), 0.0),
        Math::Log2 => (a.log2(), 0.0),
        Math::Exp2 => (a.exp2(), 0.0),
        Math::Tanh => (a.tanh(), 0.0),
    };
    format.round(nearest, side(excess), rounding)
}

fn double(math: Math, operands: [f64; 3], rounding: Rounding) -> f64 {
    let [a, b, c] = operands.map(|operand| Double::from_bits(operand.to_bits().into()));
    let round = apfloat_rounding(rounding);
    match math {
        Math::Add => native(a.add_r(b, round).value),
        Math::Multiply => native(a.mul_r(b, round).value),
        Math::MultiplyAdd if rounding == Rounding::NearestEven => {
            operands[0].mul_add(operands[1], operands[2])
        }
        Math::MultiplyAdd => native(a.mul_add_r(b, c, round).value),
        Math::Divide => native(a.div_r(b, round).value),
        Math::SquareRoot => square_root(operands[0], rounding),
        // Lowering asks for approximations in narrow formats only.
        _ => operands[0],
    }
}

fn square_root(a: f64, rounding: Rounding) -> f64 {
    // Scaling keeps the residual of a tiny operand from underflowing.
    let scale = if a < 1.0 { 2f64.powi(200) } else { 1.0 };
    let root = a.sqrt();
    match (side((-root * scale).mul_add(root * scale, a * scale * scale)), rounding) {
        (Ordering::Greater, Rounding::Up) => root.next_up(),
        (Ordering::Less, Rounding::Down | Rounding::Zero) => root.next_down(),
        _ => root,
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the float is a rounded 65-bit integer")]
fn from_integer(integer: i128, to: Format, rounding: Rounding) -> u64 {
    if to == Format::F64 {
        return native(Double::from_i128_r(integer, apfloat_rounding(rounding)).value).to_bits();
    }
    let nearest = integer as f64;
    to.round(nearest, integer.cmp(&(nearest as i128)), rounding)
}

fn apfloat_rounding(rounding: Rounding) -> Round {
    match rounding {
        Rounding::NearestEven => Round::NearestTiesToEven,
        Rounding::NearestAway => Round::NearestTiesToAway,
        Rounding::Zero => Round::TowardZero,
        Rounding::Down => Round::TowardNegative,
        Rounding::Up => Round::TowardPositive,
    }
}

#[expect(clippy::cast_possible_truncation, reason = "a double has 64 bits")]
fn native(number: Double) -> f64 {
    f64::from_bits(number.to_bits() as u64)
}

fn find_nth_bit(mask: u64, base: u64, offset: i64) -> u64 {
    let set = |bit: &u64| *bit < 32 && (mask >> bit) & 1 == 1;
    let skip = usize::try_from(offset.unsigned_abs().saturating_sub(1)).unwrap_or(usize::MAX);
    let found = match offset.cmp(&0) {
        Ordering::Equal => Some(base).filter(set),
        Ordering::Greater => (base..32).filter(set).nth(skip),
        Ordering::Less => (0..=base.min(31)).rev().filter(set).nth(skip),
    };
    found.unwrap_or(u32::MAX.into())
}
