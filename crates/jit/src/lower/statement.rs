//! One instruction being lowered, and the account of which of its parts have been understood.

use std::cell::Cell;

use gpupool_ptx::{Instruction, Operand, Space, Type};

use super::{Lowering, Result};
use crate::CompileError;
use crate::ir::{Builder, Term};

/// Each modifier and operand is marked when it is read. One that is left over at the end would
/// change the meaning in a way that was not implemented, so it fails the kernel.
pub(super) struct Statement<'a> {
    pub function: &'a Lowering<'a>,
    pub b: &'a Builder,
    /// Registers are written only where this holds.
    pub guard: Option<Term<'a>>,
    instruction: &'a Instruction,
    modifiers_read: Cell<u64>,
    operands_read: Cell<usize>,
}

impl<'a> Statement<'a> {
    pub fn new(function: &'a Lowering<'a>, instruction: &'a Instruction) -> Result<Self> {
        let (modifiers_read, operands_read) = Default::default();
        let b = function.builder;
        let statement =
            Self { function, b, guard: None, instruction, modifiers_read, operands_read };
        if instruction.modifiers.len() >= 64 {
            return Err(statement.invalid("has too many modifiers"));
        }
        Ok(statement)
    }

    pub fn opcode(&self) -> &'static str {
        self.instruction.opcode.as_str()
    }

    pub fn line(&self) -> u32 {
        self.instruction.line
    }

    pub fn unsupported(&self) -> CompileError {
        self.lacks(format!("`{}`", self.instruction.mnemonic()))
    }

    pub fn lacks(&self, what: String) -> CompileError {
        CompileError::Unsupported { line: self.line(), what }
    }

    pub fn invalid(&self, problem: &str) -> CompileError {
        let what = format!("`{}` {problem}", self.instruction.mnemonic());
        CompileError::Invalid { line: self.line(), what }
    }

    /// Reads the first unread modifier that `meaning` understands.
    pub fn take<T>(&self, meaning: impl Fn(&'static str) -> Option<T>) -> Option<T> {
        let read = self.modifiers_read.get();
        let unread = self.instruction.modifiers.iter().enumerate();
        let mut unread = unread.filter(|(index, _)| read & (1 << index) == 0);
        let (index, found) = unread.find_map(|(i, word)| Some((i, meaning(word.as_str())?)))?;
        self.modifiers_read.set(read | (1 << index));
        Some(found)
    }

    pub fn one_of(&self, names: &[&str]) -> Option<&'static str> {
        self.take(|word| names.contains(&word).then_some(word))
    }

    /// Reads one of the modifiers, of which the instruction must have one.
    pub fn required(&self, names: &[&str]) -> Result<&'static str> {
        self.one_of(names).ok_or_else(|| self.unsupported())
    }

    pub fn flag(&self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    /// Whether the instruction has a modifier, and none of the others before it. Nothing is read.
    pub fn precedes(&self, name: &str, others: &[&str]) -> bool {
        let mut words = self.instruction.modifiers.iter().map(|word| word.as_str());
        words.find(|word| *word == name || others.contains(word)) == Some(name)
    }

    /// Accepts modifiers that make no difference here.
    pub fn flags(&self, names: &[&str]) {
        while self.one_of(names).is_some() {}
    }

    /// Accepts a hint, which has no effect whatever it says.
    pub fn ignore(&self) {
        while self.take(Some).is_some() {}
        self.operands_read.set(self.operand_count());
    }

    /// Reads the next type.
    pub fn ty(&self) -> Result<Type> {
        self.take(Type::from_name).ok_or_else(|| self.unsupported())
    }

    /// Reads the next type, which must be one of these.
    pub fn type_among(&self, types: &[Type]) -> Result<Type> {
        Some(self.ty()?).filter(|ty| types.contains(ty)).ok_or_else(|| self.unsupported())
    }

    pub fn type_count(&self) -> usize {
        self.instruction.types().count()
    }

    pub fn peek_type(&self) -> Result<Type> {
        self.instruction.types().next().ok_or_else(|| self.unsupported())
    }

    /// Reads the next state space. A cluster has one block, so its shared memory is the block's.
    pub fn space(&self) -> Option<Space> {
        self.take(|word| Space::from_name(word.split("::").next()?))
    }

    pub fn operand_count(&self) -> usize {
        self.instruction.operands.len()
    }

    pub fn operand(&self, index: usize) -> Result<&'a Operand> {
        self.operands_read.set(self.operands_read.get().max(index + 1));
        self.instruction.operands.get(index).ok_or_else(|| self.invalid("has too few operands"))
    }

    pub fn finish(&self) -> Result {
        if self.take(Some).is_some() {
            Err(self.unsupported())
        } else if self.operands_read.get() < self.operand_count() {
            Err(self.invalid("has too many operands"))
        } else {
            Ok(())
        }
    }
}
