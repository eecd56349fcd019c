//! Names, and what they stand for in each open block.

use rustc_hash::FxHashMap;

use super::cursor::invalid;
use super::{Parser, Result, next_id};
use crate::lexer::Token;
use crate::outline::Mention;
use crate::{
    FunctionId, Instruction, Label, LabelId, LocalId, Register, RegisterId, SourceLocation, Space,
    Symbol, Variable, VariableId,
};

#[derive(Clone, Copy)]
pub enum Binding {
    Register(RegisterId),
    Symbol(Symbol),
}

#[derive(Default)]
pub struct Scope<'a> {
    pub names: FxHashMap<&'a str, Binding>,
    /// Registers that are declared and so far unused.
    unused: FxHashMap<&'a str, Register>,
    ranges: FxHashMap<&'a str, NameRange>,
    /// Indexes [`Frame::parents`].
    pub block: usize,
}

/// `%r<100>`. A member comes into being when it is first used.
struct NameRange {
    count: u32,
    template: Variable,
    members: FxHashMap<u32, Binding>,
}

/// The function being read.
#[derive(Default)]
pub struct Frame<'a> {
    /// Set while reading the body.
    pub id: Option<FunctionId>,
    pub registers: Vec<Register>,
    pub locals: Vec<Variable>,
    pub instructions: Vec<Instruction>,
    pub labels: Vec<Label>,
    pub source: Option<SourceLocation>,
    /// For each block so far, the one around it.
    pub parents: Vec<Option<usize>>,
    pub label_names: FxHashMap<(usize, &'a str), LabelId>,
    /// A label may be used before it is defined, so until the body ends a `LabelId` in an operand
    /// or a list of targets indexes this: the name, and the block that it was used in.
    pub label_uses: Vec<(Token<'a>, usize)>,
}

/// `%r12` as `%r` and 12.
fn split_index(name: &str) -> Option<(&str, u32)> {
    let digits = name.bytes().rev().take_while(u8::is_ascii_digit).count();
    let (prefix, index) = name.split_at(name.len() - digits);
    Some((prefix, index.parse().ok()?))
}

impl Scope<'_> {
    pub fn has_ranges(&self) -> bool {
        !self.ranges.is_empty()
    }

    fn declares(&self, name: &str) -> bool {
        let in_range = |(prefix, index)| self.ranges.get(prefix).is_some_and(|r| index < r.count);
        self.names.contains_key(name)
            || self.unused.contains_key(name)
            || split_index(name).is_some_and(in_range)
    }
}

impl<'a> Parser<'a> {
    pub(super) fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("the module's scope is never closed")
    }

    pub(super) fn open_scope(&mut self) -> Result<()> {
        self.cursor.enter()?;
        let block = self.frame.parents.len();
        let parent = (block > 0).then(|| self.scope().block);
        self.frame.parents.push(parent);
        self.scopes.push(Scope { block, ..Scope::default() });
        Ok(())
    }

    pub(super) fn close_scope(&mut self) {
        self.cursor.leave();
        self.scopes.pop();
    }

    fn check_fresh(&mut self, name: Token) -> Result<()> {
        if self.scope().declares(name.text) { Err(declared_twice(name)) } else { Ok(()) }
    }

    /// Declares a variable or register of the current function, and gives it room now.
    pub(super) fn bind(&mut self, name: Token<'a>, variable: Variable) -> Result<Binding> {
        self.check_fresh(name)?;
        let binding = self.allocate(variable);
        self.scope().names.insert(name.text, binding);
        Ok(binding)
    }

    /// Declares a register, which takes room only if it is used.
    pub(super) fn bind_register(&mut self, name: Token<'a>, register: Register) -> Result<()> {
        self.check_fresh(name)?;
        self.scope().unused.insert(name.text, register);
        Ok(())
    }

    pub(super) fn bind_range(
        &mut self,
        name: Token<'a>,
        count: u32,
        template: Variable,
    ) -> Result<()> {
        let range = NameRange { count, template, members: FxHashMap::default() };
        match self.scope().ranges.insert(name.text, range) {
            Some(_) => Err(declared_twice(name)),
            None => Ok(()),
        }
    }

    fn allocate_register(&mut self, register: Register) -> Binding {
        let id = RegisterId(next_id(&self.frame.registers));
        self.frame.registers.push(register);
        Binding::Register(id)
    }

    fn allocate(&mut self, variable: Variable) -> Binding {
        match variable.space {
            Space::Reg => self.allocate_register(register_like(&variable)),
            Space::Local | Space::Param => {
                let id = LocalId(next_id(&self.frame.locals));
                self.frame.locals.push(variable);
                Binding::Symbol(Symbol::Local(id))
            }
            _ => {
                let id = VariableId(next_id(&self.module.variables));
                self.module.variables.push(Variable { owner: self.frame.id, ..variable });
                Binding::Symbol(Symbol::Variable(id))
            }
        }
    }

    /// Finds what a name that is being used stands for.
    pub(super) fn lookup(&mut self, name: Token<'a>) -> Option<Binding> {
        let split = split_index(name.text);
        for level in (0..self.scopes.len()).rev() {
            let found = split.and_then(|(prefix, index)| self.member(level, name, prefix, index));
            let Some(binding) = found.or_else(|| self.named(level, name.text)) else { continue };
            if let (0, Binding::Symbol(symbol)) = (level, binding) {
                self.mention(name.span(), Mention::Symbol(symbol));
            }
            return Some(binding);
        }
        None
    }

    fn named(&mut self, level: usize, name: &'a str) -> Option<Binding> {
        if let Some(&binding) = self.scopes[level].names.get(name) {
            return Some(binding);
        }
        let register = self.scopes[level].unused.remove(name)?;
        let binding = self.allocate_register(register);
        self.scopes[level].names.insert(name, binding);
        Some(binding)
    }

    fn member(&mut self, level: usize, name: Token, prefix: &str, index: u32) -> Option<Binding> {
        let range = self.scopes[level].ranges.get(prefix).filter(|range| index < range.count)?;
        if let Some(&binding) = range.members.get(&index) {
            return Some(binding);
        }
        let binding = match range.template.space {
            Space::Reg => self.allocate_register(register_like(&range.template)),
            _ => self.allocate(Variable { name: name.text.to_owned(), ..range.template.clone() }),
        };
        self.scopes[level].ranges.get_mut(prefix)?.members.insert(index, binding);
        Some(binding)
    }

    pub(super) fn declared(&mut self, name: Token<'a>) -> Result<Binding> {
        self.lookup(name).ok_or_else(|| undeclared(name))
    }

    pub(super) fn function_name(&mut self) -> Result<FunctionId> {
        let name = self.cursor.name()?;
        match self.declared(name)? {
            Binding::Symbol(Symbol::Function(id)) => Ok(id),
            _ => Err(invalid(name.line, format!("`{}` is not a function", name.text))),
        }
    }

    pub(super) fn variable_of(&self, symbol: Symbol) -> Option<&Variable> {
        match symbol {
            Symbol::Variable(id) => Some(&self.module.variables[id.index()]),
            Symbol::Local(id) => Some(&self.frame.locals[id.index()]),
            Symbol::Function(_) => None,
        }
    }
}

pub fn register_like(variable: &Variable) -> Register {
    Register { ty: variable.ty, lanes: variable.lanes }
}

pub fn undeclared(name: Token) -> crate::ParseError {
    invalid(name.line, format!("`{}` is not declared", name.text))
}

pub fn declared_twice(name: Token) -> crate::ParseError {
    invalid(name.line, format!("`{}` is declared twice", name.text))
}
