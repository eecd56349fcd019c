//! Operations on singles that the host has no instruction for, built from those that it has. Unlike a
//! routine, they can run in vector registers.

use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::FloatCC::{GreaterThan, LessThan};
use cranelift_codegen::ir::types::F32;

use crate::ir::Term;
use crate::routines::{Format, Math, Rounding};

/// `None` if it takes a routine.
pub fn math<'a>(math: Math, to: Format, rounding: Rounding, on: &[Term<'a>]) -> Option<Term<'a>> {
    let directed = matches!(rounding, Rounding::Zero | Rounding::Down | Rounding::Up);
    let wide = |index: usize| on[index].promote();
    match math {
        _ if to != Format::F32 => None,
        Math::Exp2 => Some(exp2(on[0])),
        Math::Add if directed => Some(sum(wide(0), wide(1), rounding)),
        // A product of two singles is exact as a double.
        Math::MultiplyAdd if directed => Some(sum(wide(0) * wide(1), wide(2), rounding)),
        _ => None,
    }
}

/// The sum of two doubles, rounded to a single in one direction.
fn sum<'a>(a: Term<'a>, b: Term<'a>, rounding: Rounding) -> Term<'a> {
    let negated = |term: Term<'a>| term.unary(Opcode::Fneg);
    // An exact zero is negative when rounding down, unless both operands are positive zeros.
    let sum = if rounding == Rounding::Down { negated(negated(a) - b) } else { a + b };
    let part = sum - a;
    let error = (a - (sum - part)) + (b - part);
    let nearest = sum.convert(Opcode::Fdemote, F32);
    let excess = (sum - nearest.promote()) + error;
    let (above, below) = (excess.fcmp(GreaterThan, 0.0), excess.fcmp(LessThan, 0.0));
    let (bits, negative) = (nearest.raw(), nearest.raw().less(0));
    let upwards = bits.like(1).unless(negative, -1);
    let rounded = match rounding {
        Rounding::Up => bits.unless(above, bits + upwards),
        Rounding::Down => bits.unless(below, bits - upwards),
        _ => bits.unless((above & negative) | (below & negative.negated()), bits - 1),
    };
    rounded.unless(nearest.is_nan(), Format::F32.nan().cast_signed()).cast(F32)
}

/// Within two units in the last place, and exact for an integer.
fn exp2(x: Term<'_>) -> Term<'_> {
    /// Adding this leaves the nearest integer in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    let x = x.unless(x.fcmp(GreaterThan, 129.0), 129.0).unless(x.fcmp(LessThan, -152.0), -152.0);
    let shifted = x + SHIFT;
    let (whole, part) = (shifted.raw() - i64::from(SHIFT.to_bits()), x - (shifted - SHIFT));
    // Taylor's series, in pairs of terms so that fewer operations wait for each other.
    #[expect(clippy::cast_possible_truncation, reason = "each coefficient is rounded once")]
    let term =
        |n: i32| (1..=n).map(|k| std::f64::consts::LN_2 / f64::from(k)).product::<f64>() as f32;
    let (pair, square) = (|n: i32| part * term(n + 1) + term(n), part * part);
    let tail = [5, 3, 1].into_iter().fold(x.like(term(7)), |sum, n| sum * square + pair(n));
    let series = tail * part + 1.0;
    // Two factors, since the power itself may be beyond the range of normal numbers.
    let first = whole.shift_right(1, true);
    let [first, second] = [first, whole - first].map(|power| ((power + 127) << 23).cast(F32));
    (series * first * second).unless(x.is_nan(), Format::F32.nan().cast_signed())
}
