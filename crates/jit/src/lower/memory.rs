//! Addresses, loads and stores.

use std::mem::offset_of;

use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{self as clif};
use gpupool_ptx::{Base, Constant, Operand, Space, Symbol, Type, VariableId};

use super::special::field;
use super::wide::is_indivisible;
use super::{Lowering, Result, Statement};
use crate::Manner;
use crate::artifact::{Region, Service, Wait};
use crate::ir::{Coordinate, End, Input, Op, Order, Place, Term, small};
use crate::layout::{Home, Locals, function_pointer};
use crate::runtime::Context;

/// An address that may be accessed.
#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub base: Term<'a>,
    pub place: Place,
}

impl<'a> Access<'a> {
    /// As [`Self::plus`], by an amount that is computed.
    pub fn ahead(self, bytes: Term<'a>) -> Self {
        Self { base: self.base + bytes.to(self.base.ty), ..self }
    }

    pub fn plus(self, bytes: i32) -> Self {
        Self { place: Place { offset: self.place.offset + bytes, ..self.place }, ..self }
    }
}

impl<'a> Lowering<'a> {
    /// A place in this function's frame or in the arguments beyond it, which needs no check.
    pub fn frame(&self, offset: u64) -> Access<'a> {
        let base = field(self.builder, offset_of!(Context, frame));
        let offset = i32::try_from(offset).expect("frames and arguments have a limit");
        Access { base, place: Place { region: Region::Local, offset } }
    }

    pub fn load(&self, ty: clif::Type, from: Access<'a>, order: Order) -> Term<'a> {
        self.builder.push(Op::Load(from.place, order), ty, &[from.base])
    }

    pub fn store(&self, to: Access<'a>, value: Term<'a>, order: Order) {
        self.builder.effect(Op::Store(to.place, order), &[to.base, value]);
    }
}

impl<'a> Statement<'a> {
    /// A symbol's state space, and its address there.
    pub fn symbol(&self, symbol: Symbol) -> Result<(Space, Term<'a>)> {
        let unit = self.function.unit;
        Ok(match symbol {
            Symbol::Function(id) => (
                Space::Global,
                self.b.constant(I64, function_pointer(unit.module.resolve_alias(id))),
            ),
            Symbol::Local(id) => match self.function.locals.homes[id.index()] {
                Home::KernelParameter(offset) => {
                    let parameters = field(self.b, offset_of!(Context, parameters));
                    (Space::Param, parameters + offset.cast_signed())
                }
                Home::Frame(offset) => {
                    (Space::Local, self.function.frame(0).base + offset.cast_signed())
                }
            },
            Symbol::Variable(id) => {
                let variable = &unit.module.variables[id.index()];
                match (unit.reach.shared_offsets.get(&id), unit.variables.get(&id)) {
                    (Some(offset), _) => (Space::Shared, self.b.constant(I64, *offset)),
                    (_, Some(index)) => {
                        (variable.space, self.b.input(I64, Input::Variable(small(*index))))
                    }
                    _ => {
                        let name = &variable.name;
                        return Err(
                            self.lacks(format!("the undefined or opaque variable `{name}`"))
                        );
                    }
                }
            }
        })
    }

    /// The generic address of a space's address 0, and the space's size where it has one.
    pub fn window(&self, space: Space) -> (Term<'a>, Option<Term<'a>>) {
        let field = |offset| field(self.b, offset);
        match space {
            Space::Shared => {
                (field(offset_of!(Context, shared)), Some(field(offset_of!(Context, shared_bytes))))
            }
            Space::Local => {
                let thread = self.b.input(I32, Input::Thread(Coordinate::Linear)).to(I64);
                let size = field(offset_of!(Context, local_bytes));
                (field(offset_of!(Context, local)) + thread * size, Some(size))
            }
            _ => (self.b.constant(I64, 0), None),
        }
    }

    /// `cvta`.
    pub fn convert_address(&self) -> Result {
        let space = self.space().ok_or_else(|| self.unsupported())?;
        let ty = self.type_among(&[Type::U64])?;
        let (address, start) = (self.read(1, ty)?, self.window(space).0);
        self.write(ty, if self.flag("to") { address - start } else { address + start })
    }

    /// Whether a generic address is in shared memory, or in the thread's local memory.
    pub fn within(&self, address: Term<'a>, space: Space) -> Term<'a> {
        let (start, size) = self.window(space);
        (address.to(I64) - start).below(size.unwrap_or(start))
    }

    /// Constants lie among global memory, so each variable is tested.
    fn is_constant(&self, address: Term<'a>) -> Result<Term<'a>> {
        let unit = self.function.unit;
        let mut found = self.b.constant(clif::types::I8, 0);
        for (id, variable) in (0..).map(VariableId).zip(&unit.module.variables) {
            if variable.space == Space::Const && unit.variables.contains_key(&id) {
                let start = self.symbol(Symbol::Variable(id))?.1;
                found = found | (address - start).below(variable.size.cast_signed());
            }
        }
        Ok(found)
    }

    /// `isspacep`. A kernel's parameters count as global memory too.
    pub fn in_space(&self) -> Result {
        let address = self.read(1, Type::U64)?;
        let within = |space| self.within(address, space);
        let holds = match self.space() {
            Some(space @ (Space::Shared | Space::Local)) => within(space),
            Some(Space::Const) => self.is_constant(address)?,
            Some(Space::Global) => {
                (within(Space::Shared) | within(Space::Local) | self.is_constant(address)?)
                    .negated()
            }
            Some(Space::Param) => {
                let unit = self.function.unit;
                let kernel = Locals::of(&unit.module.functions[unit.reach.functions[0].index()]);
                let start = field(self.b, offset_of!(Context, parameters));
                (address - start).below(kernel.parameter_bytes.cast_signed())
            }
            _ => return Err(self.unsupported()),
        };
        self.write(Type::Pred, holds)
    }

    /// The home of an access that is known to be aligned and within a parameter or local variable.
    fn known(&self, operand: &Operand, space: Option<Space>, size: u8) -> Option<Home> {
        let &Operand::Address(Base::Symbol(Symbol::Local(id)), offset) = operand else {
            return None;
        };
        let (offset, size) = (u64::try_from(offset).ok()?, u64::from(size));
        let local = &self.function.source.locals[id.index()];
        if space != Some(local.space) || offset + size > local.size {
            return None;
        }
        match self.function.locals.homes[id.index()] {
            Home::KernelParameter(start) => Some(Home::KernelParameter(start + offset)),
            // Compilers pass under-aligned structures, and access them with wide instructions.
            Home::Frame(start) => (local.space == Space::Param || (start + offset) % size == 0)
                .then_some(Home::Frame(start + offset)),
        }
    }

    /// The address in an operand, unchecked.
    pub fn address(&self, index: usize, space: Option<Space>) -> Result<Access<'a>> {
        let &Operand::Address(base, offset) = self.operand(index)? else {
            return Err(self.invalid("needs an address"));
        };
        let (space, base) = match base {
            Base::Absolute => (space, self.b.constant(I64, 0)),
            Base::Register(id) => {
                let wide = self.function.source.registers[id.index()].ty.bytes() == 8;
                let ty = if wide { Type::B64 } else { Type::B32 };
                (space, self.value(&Operand::Register(id), ty)?)
            }
            Base::Symbol(symbol) => {
                let (own, address) = self.symbol(symbol)?;
                if space.is_some_and(|space| {
                    space != own && (space, own) != (Space::Param, Space::Local)
                }) {
                    return Err(self.invalid("names a variable of another state space"));
                }
                (Some(own), address)
            }
        };
        let region = match space {
            Some(Space::Global | Space::Const) => Region::Global,
            Some(Space::Shared) => Region::Shared,
            Some(Space::Param) if self.function.source.is_kernel => Region::Generic,
            Some(Space::Local | Space::Param) => Region::Local,
            None => Region::Generic,
            Some(_) => return Err(self.unsupported()),
        };
        // Only an offset in shared or local memory stays 32 bits wide, and wraps as such.
        let base =
            if matches!(region, Region::Shared | Region::Local) { base } else { base.to(I64) };
        Ok(match i32::try_from(offset).ok().filter(|offset| offset.unsigned_abs() < 1 << 28) {
            Some(offset) => Access { base, place: Place { region, offset } },
            None => Access { base: base + offset, place: Place { region, offset: 0 } },
        })
    }

    pub fn check(&self, access: Access<'a>, size: u8, write: bool) {
        let place = access.place;
        let request = self.request(Service::Access { region: place.region, size, write });
        self.b.effect(Op::Check { place, size, write, request }, &[access.base]);
    }

    /// Announces a checked access, if the program is witnessed and it may be to global memory.
    pub fn witness(&self, access: Access<'a>, size: u8, manner: Manner) {
        let Place { region, offset } = access.place;
        if self.function.unit.is_witnessed && matches!(region, Region::Global | Region::Generic) {
            self.service(Service::Witness { size, manner }, &[access.base + i64::from(offset)]);
        }
    }

    pub fn access(
        &self,
        at: usize,
        space: Option<Space>,
        size: u8,
        write: bool,
    ) -> Result<Access<'a>> {
        if space == Some(Space::Const) && write {
            return Err(self.invalid("writes to constant memory"));
        }
        if let Some(Home::Frame(offset)) = self.known(self.operand(at)?, space, size) {
            return Ok(self.function.frame(offset));
        }
        let access = self.address(at, space)?;
        self.check(access, size, write);
        Ok(access)
    }

    /// Accepts scopes and cache hints, with the policy operand that may follow at `policy`.
    pub fn hints(&self, policy: usize) -> Result {
        if self.flag("L2::cache_hint") && self.operand_count() > policy {
            self.operand(self.operand_count() - 1)?;
        }
        while self
            .take(|w| (w.starts_with("L1::") || w.starts_with("L2::")).then_some(()))
            .is_some()
        {}
        self.flags(&["cta", "cluster", "gpu", "sys", "weak", "nc", "mmio"]);
        self.flags(&["ca", "cg", "cs", "lu", "wb", "wt"]);
        Ok(())
    }

    /// `createpolicy`. There are no caches to steer, so all policies are alike.
    pub fn policy(&self) -> Result {
        self.ignore();
        self.write(Type::B64, self.b.constant(I64, 0))
    }

    /// The ordering, state space, width and type of a load or store, and its size.
    fn transfer(&self) -> Result<(Order, Option<Space>, u8, Type, u8)> {
        self.hints(2)?;
        let order = match self.one_of(&["volatile", "relaxed", "cv", "acquire", "release"]) {
            Some("acquire" | "release") => Order::Fenced,
            Some(_) => Order::Strong,
            None => Order::Weak,
        };
        let (space, width, ty) = match (self.space(), self.vector_width(), self.ty()?) {
            (space, 1, Type::B128) => (space, 2, Type::B64),
            other => other,
        };
        if ty == Type::Pred {
            return Err(self.invalid("cannot move a predicate to or from memory"));
        }
        self.machine(ty)?;
        let private = matches!(space, Some(Space::Local | Space::Param));
        Ok((if private { Order::Weak } else { order }, space, width, ty, width * ty.bytes()))
    }

    pub fn load(&self) -> Result {
        let (order, space, width, ty, size) = self.transfer()?;
        let machine = self.machine(ty)?;
        let offsets = (0..width).map(|element| i32::from(element * ty.bytes()));
        let values: Vec<_> = match self.known(self.operand(1)?, space, size) {
            Some(Home::KernelParameter(start)) => {
                let start = i32::try_from(start).map_err(|_| self.unsupported())?;
                offsets.map(|at| self.b.input(machine, Input::Parameter(start + at))).collect()
            }
            _ => {
                let from = self.access(1, space, size, false)?;
                let manner = if order == Order::Weak { Manner::Load } else { Manner::OrderedLoad };
                self.witness(from, size, manner);
                match is_indivisible(from, order, width, size) {
                    true => self.load_whole(from, machine, size, order)?,
                    false => offsets
                        .map(|at| self.function.load(machine, from.plus(at), order))
                        .collect(),
                }
            }
        };
        self.write_elements(width, ty, &values)
    }

    pub fn store(&self) -> Result {
        let (order, space, width, ty, size) = self.transfer()?;
        // Older code reduces through volatile shared memory and trusts a warp to move in step.
        let in_step = order == Order::Strong && space == Some(Space::Shared);
        if in_step {
            self.b.suspend(Wait::Join);
        }
        let to = self.access(0, space, size, true)?;
        let manner = if order == Order::Weak { Manner::Store } else { Manner::OrderedStore };
        self.witness(to, size, manner);
        let values = self.read_elements(1, width, ty)?;
        if is_indivisible(to, order, width, size) {
            self.store_whole(to, &values, order);
            return Ok(());
        }
        for (element, value) in (0..).zip(values) {
            self.function.store(to.plus(element * i32::from(ty.bytes())), value, order);
        }
        if in_step {
            self.b.suspend(Wait::Join);
        }
        Ok(())
    }

    /// `cp.async`, which completes at once.
    pub fn copy_async(&self) -> Result {
        self.required(&["async"])?;
        if self.one_of(&["commit_group", "wait_all"]).is_some() {
            return Ok(());
        } else if self.flag("mbarrier") {
            return self.arrive_after_copies();
        } else if self.flag("wait_group") {
            return self.operand(0).map(drop);
        } else if (self.space(), self.space()) != (Some(Space::Shared), Some(Space::Global)) {
            return Err(self.unsupported());
        }
        let has_policy = self.flag("L2::cache_hint");
        self.hints(usize::MAX)?;
        let size = match *self.operand(2)? {
            Operand::Constant(Constant::Integer(4)) => 4,
            Operand::Constant(Constant::Integer(8)) => 8,
            Operand::Constant(Constant::Integer(16)) => 16,
            _ => return Err(self.unsupported()),
        };
        let whole = self.b.constant(I32, size.into());
        let filled = match self.operand_count() - usize::from(has_policy) {
            ..=3 => whole,
            _ => self
                .read(3, Type::U32)
                .or_else(|_| self.read(3, Type::Pred).map(|ignore| whole.unless(ignore, 0)))?,
        };
        self.operand(self.operand_count().min(5) - 1)?;
        let copy = |offset: Term<'a>, ty: clif::Type, size: u8| -> Result {
            let from = self.address(1, Some(Space::Global))?.ahead(offset);
            let to = self.address(0, Some(Space::Shared))?.ahead(offset);
            self.check(from, size, false);
            self.check(to, size, true);
            self.witness(from, size, Manner::Load);
            for at in (0..i32::from(size)).step_by(4) {
                let value = self.function.load(ty, from.plus(at), Order::Weak);
                self.function.store(to.plus(at), value, Order::Weak);
            }
            Ok(())
        };
        let partial = filled.below(whole);
        self.b.when(partial.negated(), || copy(whole.like(0), I32, size))?;
        self.b.when(partial, || {
            let to = self.access(0, Some(Space::Shared), size, true)?;
            for at in (0..i32::from(size)).step_by(4) {
                self.function.store(to.plus(at), whole.like(0), Order::Weak);
            }
            // A loop, as matrix kernels have hundreds of these copies and each branch costs compile time.
            let (done, [test, body, after]) =
                (self.b.variable(I32), [(); 3].map(|()| self.b.block()));
            self.b.set(done, whole.like(0));
            self.b.end(End::Jump(test, Vec::new()), test);
            self.b.end(End::Branch(self.b.get(done).below(filled).value, [body, after]), body);
            copy(self.b.get(done), clif::types::I8, 1)?;
            self.b.set(done, self.b.get(done) + 1);
            self.b.end(End::Jump(test, Vec::new()), after);
            Ok(())
        })
    }
}
