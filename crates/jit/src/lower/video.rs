//! The video instructions that work on two halves or four bytes at once, with no selectors.

use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::types::{I8, I16, I32};
use gpupool_ptx::Operand;
use gpupool_ptx::Type::{S32, U32};

use super::compare::integer_condition;
use super::{Result, Statement};
use crate::ir::Term;

impl<'a> Statement<'a> {
    pub fn video(&self) -> Result {
        let (name, count) = self.opcode().split_at(self.opcode().len() - 1);
        let (element, count) = if count == "2" { (I16, 2) } else { (I8, 4) };
        for index in 0..4 {
            if matches!(self.operand(index)?, Operand::Selected(..)) {
                return Err(self.lacks("a video instruction that selects bytes or halves".into()));
            }
        }
        let is_signed = || self.type_among(&[U32, S32]).map(|ty| ty.is_signed());
        let signed = [name != "vset" && is_signed()?, is_signed()?, is_signed()?];
        let condition = (name == "vset").then(|| self.take(|word| integer_condition(word, true)));
        let (saturates, adds) = (self.flag("sat"), self.flag("add"));
        let [a, b, c] = self.sources(U32)?;
        let bits = i64::from(element.bits());
        let lane = |index: i64| -> Result<Term<'a>> {
            let a = a.part(element, index).resize(I32, signed[1]);
            let b = b.part(element, index).resize(I32, signed[2]);
            let exact = match (name, condition.flatten()) {
                ("vadd", _) => a + b,
                ("vsub", _) => a - b,
                // A half rounds away from zero.
                ("vavrg", _) => (a + b + (a + b).less(0).negated().to(I32)).shift_right(1, true),
                ("vabsdiff", _) => (a - b).unary(Opcode::Iabs),
                ("vmin", _) => a.min(b, true),
                ("vmax", _) => a.max(b, true),
                (_, Some(condition)) => a.icmp(condition, b).to(I32),
                _ => return Err(self.unsupported()),
            };
            let least: i64 = if signed[0] { -1 << (bits - 1) } else { 0 };
            let most = least + (1 << bits) - 1;
            let value = if saturates { exact.max(least, true).min(most, true) } else { exact };
            Ok(if adds { value } else { value.to(element).to(I32) << (bits * index) })
        };
        let start = if adds { c } else { c.like(0) };
        self.write(U32, (0..count).try_fold(start, |sum, index| Ok(sum + lane(index)?))?)
    }
}
