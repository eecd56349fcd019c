//! Calls and returns. Arguments and results pass through the start of the callee's local frame.

use cranelift_codegen::ir::types::{I8, I16, I32, I64};
use gpupool_ptx::{self as ptx, FunctionId, Operand, RegisterId, Symbol, Type};

use super::operand::{lanes, untyped};
use super::{Lowering, Result, Statement};
use crate::artifact::Wait;
use crate::ir::{End, Order};
use crate::layout::{Home, MAX_PARAMETER_BYTES, Packer, function_pointer, parameter_size};
use crate::{CompileError, FaultKind};

/// The sizes of a function's results, and of its parameters.
pub type Signature = [Vec<u64>; 2];

pub fn signature(function: &ptx::Function) -> Signature {
    [&function.returns, &function.parameters]
        .map(|list| list.iter().map(|formal| parameter_size(function, *formal)).collect())
}

impl Lowering<'_> {
    /// Moves a register, lane by lane, to or from the frame.
    fn transfer_register(&self, id: RegisterId, offset: u64, to_frame: bool) {
        for lane in 0..lanes(self.source.registers[id.index()]) {
            let variable = self.registers[id.index()] + usize::from(lane);
            let ty = self.builder.variable_type(variable);
            let place = self.frame(offset + u64::from(lane) * u64::from(ty.bytes()));
            if to_frame {
                self.store(place, self.builder.get(variable), Order::Weak);
            } else if self.source.registers[id.index()].ty == Type::Pred {
                self.builder.set(variable, self.load(ty, place, Order::Weak).differs(0));
            } else {
                self.builder.set(variable, self.load(ty, place, Order::Weak));
            }
        }
    }

    fn transfer_formals(&self, formals: &[ptx::Parameter], first: usize, to_frame: bool) {
        for (formal, offset) in formals.iter().zip(&self.locals.formals[first..]) {
            if let ptx::Parameter::Register(id) = *formal {
                self.transfer_register(id, *offset, to_frame);
            }
        }
    }

    pub(super) fn receive_arguments(&self) -> Result {
        let source = self.source;
        let in_register = |formal| matches!(formal, &ptx::Parameter::Register(_));
        if source.is_kernel && source.parameters.iter().any(in_register) {
            let what = "a kernel cannot have .reg parameters".into();
            return Err(CompileError::Invalid { line: source.line, what });
        }
        self.transfer_formals(&source.parameters, source.returns.len(), false);
        Ok(())
    }

    pub(super) fn leave(&self) {
        self.close_arena();
        self.transfer_formals(&self.source.returns, 0, true);
        self.builder.stop(End::Leave(if self.source.is_kernel {
            Wait::Exit
        } else {
            Wait::Return
        }));
    }

    fn copy_in_frame(&self, to: u64, from: u64, size: u64) {
        let mut done = 0;
        for ty in [I64, I32, I16, I8] {
            while size - done >= ty.bytes().into() {
                let value = self.load(ty, self.frame(from + done), Order::Weak);
                self.store(self.frame(to + done), value, Order::Weak);
                done += u64::from(ty.bytes());
            }
        }
    }
}

impl Statement<'_> {
    pub fn call(&self) -> Result {
        self.flag("uni");
        let (Operand::List(results), Operand::List(arguments)) =
            (self.operand(0)?, self.operand(2)?)
        else {
            return Err(self.invalid("needs lists of results and arguments"));
        };
        let direct = match *self.operand(1)? {
            Operand::Symbol(Symbol::Function(id), _) => {
                Some(self.function.unit.module.resolve_alias(id))
            }
            _ => None,
        };
        let sizes = match direct {
            Some(id) => signature(&self.function.unit.module.functions[id.index()]),
            None => self.indirect_signature(results, arguments)?,
        };
        if (sizes[0].len(), sizes[1].len()) != (results.len(), arguments.len()) {
            return Err(self.invalid("has the wrong number of results or arguments"));
        }
        let mut packer = Packer { end: self.function.frame_bytes };
        let slots: Vec<_> =
            sizes.iter().flatten().map(|&size| (packer.place_argument(size), size)).collect();
        if packer.end - self.function.frame_bytes > 2 * MAX_PARAMETER_BYTES {
            return Err(self.lacks("a call with over 64 KiB of arguments".into()));
        }
        self.function.extent.set(self.function.extent.get().max(packer.end));
        for (argument, slot) in arguments.iter().zip(&slots[results.len()..]) {
            self.transfer_operand(argument, *slot, true)?;
        }
        match direct {
            Some(id) => self.enter(id)?,
            None => self.enter_pointer(&sizes)?,
        }
        results.iter().zip(slots).try_for_each(|(to, slot)| self.transfer_operand(to, slot, false))
    }

    fn indirect_signature(&self, results: &[Operand], arguments: &[Operand]) -> Result<Signature> {
        let source = self.function.source;
        if let Operand::Label(id) = self.operand(3)?
            && let ptx::Label::CallPrototype(prototype) = &self.function.labels[id.index()]
        {
            let lists = [&prototype.returns, &prototype.parameters];
            return Ok(lists.map(|list| list.iter().map(|slot| slot.size).collect()));
        }
        let size = |operand: &Operand| match *operand {
            Operand::Register(id) => Ok(parameter_size(source, ptx::Parameter::Register(id))),
            Operand::Symbol(Symbol::Local(id), 0) => Ok(source.locals[id.index()].size),
            _ => Err(self.lacks("a constant argument in a call with no prototype".into())),
        };
        let sizes = |list: &[Operand]| list.iter().map(size).collect::<Result<_>>();
        Ok([sizes(results)?, sizes(arguments)?])
    }

    fn transfer_operand(&self, operand: &Operand, (slot, size): (u64, u64), out: bool) -> Result {
        let (function, source) = (self.function, self.function.source);
        match *operand {
            Operand::Symbol(Symbol::Local(id), 0) if source.locals[id.index()].size >= size => {
                let Home::Frame(home) = function.locals.homes[id.index()] else {
                    return Err(self.lacks("passing a kernel parameter to a call".into()));
                };
                let (to, from) = if out { (slot, home) } else { (home, slot) };
                function.copy_in_frame(to, from, size);
            }
            Operand::Register(id)
                if parameter_size(source, ptx::Parameter::Register(id)) == size =>
            {
                self.machine(source.registers[id.index()].ty)?;
                function.transfer_register(id, slot, out);
            }
            Operand::Sink if !out => {}
            _ => {
                let scalar =
                    untyped(size).filter(|_| out && !matches!(operand, Operand::Symbol(..)));
                let ty = scalar.ok_or_else(|| self.invalid("has an argument of the wrong size"))?;
                function.store(function.frame(slot), self.value(operand, ty)?, Order::Weak);
            }
        }
        Ok(())
    }

    fn enter(&self, id: FunctionId) -> Result {
        let callee = &self.function.unit.module.functions[id.index()];
        if callee.is_kernel {
            return Err(self.invalid("cannot call a kernel"));
        } else if callee.body.is_some() {
            self.b.suspend(Wait::Call(self.function.unit.functions[&id]));
        } else {
            self.external(callee)?;
        }
        Ok(())
    }

    /// A pointer may name any function of the right signature whose address the module takes.
    fn enter_pointer(&self, sizes: &Signature) -> Result {
        let unit = self.function.unit;
        let pointer = self.read(1, Type::U64)?;
        let after = self.b.block();
        for &id in unit.pointed_to {
            if signature(&unit.module.functions[id.index()]) == *sizes {
                self.b.when(pointer.equals(function_pointer(id).cast_signed()), || {
                    self.enter(id).map(|()| self.b.stop(End::Jump(after, Vec::new())))
                })?;
            }
        }
        self.fault(FaultKind::InvalidTarget, pointer);
        self.b.end(End::Leave(Wait::Exit), after);
        Ok(())
    }
}
