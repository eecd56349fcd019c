//! Comparison and selection.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::I16;
use gpupool_ptx::Type;

use super::float::{Real, format_of, storage};
use super::{Result, Statement};
use crate::ir::Term;
use crate::routines::Format;

pub fn integer_condition(word: &str, signed: bool) -> Option<IntCC> {
    let (condition, signed) = match word {
        "eq" => (IntCC::Equal, signed),
        "ne" => (IntCC::NotEqual, signed),
        "lt" | "lo" => (IntCC::SignedLessThan, signed && word == "lt"),
        "le" | "ls" => (IntCC::SignedLessThanOrEqual, signed && word == "le"),
        "gt" | "hi" => (IntCC::SignedGreaterThan, signed && word == "gt"),
        "ge" | "hs" => (IntCC::SignedGreaterThanOrEqual, signed && word == "ge"),
        _ => return None,
    };
    Some(if signed { condition } else { condition.unsigned() })
}

/// A condition and whether to negate it, using only conditions that every host has.
fn float_condition(word: &str) -> Option<(FloatCC, bool)> {
    Some(match word {
        "eq" | "neu" => (FloatCC::Equal, word == "neu"),
        "lt" | "geu" => (FloatCC::LessThan, word == "geu"),
        "le" | "gtu" => (FloatCC::LessThanOrEqual, word == "gtu"),
        "gt" | "leu" => (FloatCC::GreaterThan, word == "leu"),
        "ge" | "ltu" => (FloatCC::GreaterThanOrEqual, word == "ltu"),
        "nan" | "num" => (FloatCC::Unordered, word == "num"),
        "ne" | "equ" => (FloatCC::OrderedNotEqual, word == "equ"),
        _ => return None,
    })
}

impl<'a> Statement<'a> {
    /// The outcome in each lane of the type.
    fn outcomes(&self, ty: Type) -> Result<Vec<Term<'a>>> {
        let [a, b] = self.sources(ty)?;
        let flush = self.flag("ftz");
        let Some((format, lanes)) = format_of(ty) else {
            let condition = self.take(|word| integer_condition(word, ty.is_signed()));
            return Ok(vec![a.icmp(condition.ok_or_else(|| self.unsupported())?, b)]);
        };
        let (condition, negate) = self.take(float_condition).ok_or_else(|| self.unsupported())?;
        let lane = |lane| {
            let [a, b] = [a, b].map(|x| Real::lane(x, format, lane).flushed(flush).number());
            let outcome = match condition {
                FloatCC::OrderedNotEqual => {
                    a.fcmp(FloatCC::LessThan, b) | a.fcmp(FloatCC::GreaterThan, b)
                }
                _ => a.fcmp(condition, b),
            };
            if negate { outcome.negated() } else { outcome }
        };
        Ok((0..lanes).map(lane).collect())
    }

    /// `set` and `setp`.
    pub fn compare(&self) -> Result {
        let to = if self.opcode() == "set" { self.ty()? } else { Type::Pred };
        let outcomes = self.outcomes(self.ty()?)?;
        let logic = self.one_of(&["and", "or", "xor"]);
        let other = logic.map(|_| self.read(3, Type::Pred)).transpose()?;
        let combine = |outcome: Term<'a>| match (logic, other) {
            (Some("and"), Some(other)) => outcome & other,
            (Some("or"), Some(other)) => outcome | other,
            (_, Some(other)) => outcome ^ other,
            _ => outcome,
        };
        let (first, second) = (outcomes[0], outcomes.get(1).copied());
        if to == Type::Pred {
            let second = second.unwrap_or_else(|| first.negated());
            return self.write_pair(to, combine(first), combine(second));
        }
        let truth = match format_of(to) {
            Some((format, _)) => self.b.constant(storage(format), format.one()),
            None if second.is_some() => self.b.constant(I16, u64::MAX),
            None => self.b.constant(self.machine(to)?, u64::MAX),
        };
        let value = |outcome| combine(outcome).select(truth, 0);
        self.write(to, second.map_or(value(first), |second| value(first).join(value(second))))
    }

    /// `selp` and `slct`.
    pub fn choose(&self) -> Result {
        let ty = self.ty()?;
        let [a, b] = self.sources(ty)?;
        let first = match self.opcode() {
            "selp" => self.read(3, Type::Pred)?,
            _ if self.type_among(&[Type::S32, Type::F32])? == Type::S32 => {
                self.read(3, Type::S32)?.less(0).negated()
            }
            _ => {
                let value = Real { term: self.read(3, Type::F32)?, format: Format::F32 };
                value.flushed(self.flag("ftz")).term.fcmp(FloatCC::GreaterThanOrEqual, 0.0)
            }
        };
        self.write(ty, first.select(a, b))
    }

    /// `testp`, for which a zero is normal.
    pub fn classify(&self) -> Result {
        let ty = self.type_among(&[Type::F32, Type::F64])?;
        let format = if ty == Type::F32 { Format::F32 } else { Format::F64 };
        let magnitude = self.read(1, ty)?.raw() & format.nan().cast_signed();
        let infinity = format.infinity().cast_signed();
        let subnormal = (magnitude - 1).below((1i64 << format.fraction) - 1);
        let classes = ["finite", "infinite", "number", "notanumber", "normal", "subnormal"];
        let holds = match self.required(&classes)? {
            "finite" => magnitude.below(infinity),
            "infinite" => magnitude.equals(infinity),
            "number" => magnitude.below(infinity + 1),
            "notanumber" => magnitude.below(infinity + 1).negated(),
            "normal" => magnitude.below(infinity) & subnormal.negated(),
            _ => subnormal,
        };
        self.write(Type::Pred, holds)
    }
}
