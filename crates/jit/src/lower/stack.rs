//! `alloca`. All of a thread's functions share one arena, at the end of its kernel's frame.
//!
//! The arena's first word is the local address of its free part. A kernel can overwrite that, and
//! gains nothing: whatever `alloca` gives is checked when it is used.

use cranelift_codegen::ir::types::I64;
use gpupool_ptx::{Constant, Operand, Type};

use super::memory::Access;
use super::{Lowering, Result, Statement};
use crate::FaultKind;
use crate::artifact::Region;
use crate::ir::{Order, Place, Term};
use crate::layout::{ARENA_BYTES, MAX_ALIGNMENT};

impl<'a> Lowering<'a> {
    fn top(&self, arena: u64) -> Access<'a> {
        let place = Place { region: Region::Local, offset: 0 };
        Access { base: self.builder.constant(I64, arena), place }
    }

    /// A kernel empties the arena, and a function notes how much of it is taken.
    pub(super) fn open_arena(&self) {
        let Some(arena) = self.unit.reach.arena else { return };
        match self.source.is_kernel {
            true => {
                self.store(self.top(arena), self.builder.constant(I64, arena + 16), Order::Weak)
            }
            false => {
                self.builder.set(self.arena_mark, self.load(I64, self.top(arena), Order::Weak))
            }
        }
    }

    /// A function that returns gives back what it took.
    pub(super) fn close_arena(&self) {
        if let Some(arena) = self.unit.reach.arena.filter(|_| !self.source.is_kernel) {
            self.store(self.top(arena), self.builder.get(self.arena_mark), Order::Weak);
        }
    }
}

impl<'a> Statement<'a> {
    /// `alloca`, `stacksave` and `stackrestore`.
    pub fn stack(&self) -> Result {
        let (function, ty) = (self.function, self.type_among(&[Type::U32, Type::U64])?);
        let arena = function.unit.reach.arena.ok_or_else(|| self.unsupported())?;
        let top = function.load(I64, function.top(arena), Order::Weak);
        let move_top = |to: Term<'a>| function.store(function.top(arena), to, Order::Weak);
        match self.opcode() {
            "stacksave" => self.write(ty, top),
            "stackrestore" => self.read(0, ty).map(|saved| move_top(saved.to(I64))),
            _ => {
                let (size, alignment) = (self.read(1, ty)?.to(I64), self.alignment()?);
                // It is the generic address that is aligned, and a thread's window may not be.
                let window = self.window(gpupool_ptx::Space::Local).0;
                let start = ((window + top + (alignment - 1)) & -alignment) - window;
                let end = start + size.min(ARENA_BYTES.cast_signed(), false);
                let beyond = end.like((arena + ARENA_BYTES).cast_signed()).below(end);
                self.b.when(beyond, || self.fault(FaultKind::StackOverflow, size.like(0)));
                move_top(end);
                self.write(ty, start)
            }
        }
    }

    fn alignment(&self) -> Result<i64> {
        match (self.operand_count() > 2).then(|| self.operand(2)).transpose()? {
            None => Ok(16),
            Some(&Operand::Constant(Constant::Integer(bytes)))
                if bytes.count_ones() == 1 && bytes.cast_unsigned() <= MAX_ALIGNMENT =>
            {
                Ok(bytes.max(16))
            }
            _ => {
                Err(self
                    .invalid(&format!("needs a power of two up to {MAX_ALIGNMENT} to align to")))
            }
        }
    }
}
