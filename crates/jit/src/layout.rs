//! Where a module's symbols lie: parameters, shared variables, local frames and function pointers.

use gpupool_ptx::{self as ptx, Base, FunctionId, Module, Operand, Space, Symbol, VariableId};
use rustc_hash::{FxHashMap, FxHashSet};

/// The most shared memory that a block may have, static and dynamic together.
pub const MAX_SHARED_BYTES: u64 = 1 << 20;
/// CUDA's limits on a thread's local memory and on a kernel's parameters.
pub const MAX_LOCAL_BYTES: u64 = 512 << 10;
pub const MAX_PARAMETER_BYTES: u64 = 32764;
/// What a thread can have from `alloca` at one time.
pub const ARENA_BYTES: u64 = 64 << 10;
/// The shared memory that a GPU keeps for the system. Cooperative groups keep barriers in it.
pub const RESERVED_SHARED_BYTES: u64 = 1024;
/// The largest alignment of a shared or local variable.
pub const MAX_ALIGNMENT: u64 = 4096;
/// What each argument of a call is aligned to.
pub const ARGUMENT_ALIGNMENT: u64 = 16;

/// A function pointer is a number that no memory has as its address.
pub fn function_pointer(function: FunctionId) -> u64 {
    (0xf << 58) + 16 * u64::from(function.0)
}

/// Lays things out one after another. Sizes saturate, for the caller to refuse.
#[derive(Clone, Copy, Default)]
pub struct Packer {
    pub end: u64,
}

impl Packer {
    pub fn place(&mut self, size: u64, alignment: u64) -> u64 {
        let offset = self.end.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
        self.end = offset.saturating_add(size);
        offset
    }

    /// Results and arguments lie at the start of the callee's frame. Their places depend on their
    /// sizes alone, so that a call through a pointer needs no knowledge of its callee.
    pub fn place_argument(&mut self, size: u64) -> u64 {
        self.place(size, ARGUMENT_ALIGNMENT)
    }

    fn place_variable(&mut self, variable: &ptx::Variable) -> u64 {
        self.place(variable.size, variable.align.into())
    }
}

pub fn parameter_size(function: &ptx::Function, parameter: ptx::Parameter) -> u64 {
    match parameter {
        ptx::Parameter::Memory(id) => function.locals[id.index()].size,
        ptx::Parameter::Register(id) => {
            let register = function.registers[id.index()];
            u64::from(register.ty.bytes()) * u64::from(register.lanes)
        }
    }
}

#[derive(Clone, Copy)]
pub enum Home {
    KernelParameter(u64),
    Frame(u64),
}

/// Where a function's `.param` and `.local` variables lie.
pub struct Locals {
    pub homes: Vec<Home>,
    /// The offsets of the results, then of the parameters.
    pub formals: Vec<u64>,
    pub parameter_bytes: u64,
    pub frame_bytes: u64,
}

impl Locals {
    pub fn of(function: &ptx::Function) -> Self {
        let (mut parameters, mut frame) = (Packer::default(), Packer::default());
        let mut homes = vec![None; function.locals.len()];
        let mut formals = Vec::new();
        for &formal in function.returns.iter().chain(&function.parameters) {
            let home = match formal {
                ptx::Parameter::Memory(id) if function.is_kernel => {
                    Home::KernelParameter(parameters.place_variable(&function.locals[id.index()]))
                }
                _ => Home::Frame(frame.place_argument(parameter_size(function, formal))),
            };
            let (Home::KernelParameter(offset) | Home::Frame(offset)) = home;
            formals.push(offset);
            if let ptx::Parameter::Memory(id) = formal {
                homes[id.index()] = Some(home);
            }
        }
        let homes = homes.into_iter().zip(&function.locals);
        let homes = homes
            .map(|(home, local)| home.unwrap_or_else(|| Home::Frame(frame.place_variable(local))));
        let homes = homes.collect();
        Self { homes, formals, parameter_bytes: parameters.end, frame_bytes: frame.end }
    }
}

/// What one function's instructions name.
#[derive(Default)]
struct References {
    callees: Vec<FunctionId>,
    calls_pointers: bool,
    uses_arena: bool,
    reserves_shared: bool,
    shared: Vec<VariableId>,
}

/// Which functions and shared variables each function of a module needs.
pub struct CallGraph {
    references: Vec<References>,
    /// The defined functions whose address the module takes.
    pub pointed_to: Vec<FunctionId>,
}

/// One kernel with everything that it may call.
pub struct Reach {
    /// The kernel first.
    pub functions: Vec<FunctionId>,
    pub shared_offsets: FxHashMap<VariableId, u64>,
    pub calls_pointers: bool,
    /// Reserved shared memory comes first, for a kernel that asks where it is.
    pub reserved_shared_bytes: u64,
    /// Where the static shared variables end.
    pub shared_bytes: u64,
    pub dynamic_shared_offset: u64,
    /// The most that a shared variable is declared to be aligned to, up to a vector's size.
    pub shared_alignment: u64,
    /// What every frame is aligned to.
    pub frame_alignment: u64,
    /// The local address of the arena, for a kernel that has `alloca`.
    pub arena: Option<u64>,
}

impl CallGraph {
    pub fn of(module: &Module) -> Self {
        let mut graph = Self { references: Vec::new(), pointed_to: Vec::new() };
        let initializers = module.variables.iter().filter_map(|v| v.initializer.as_ref());
        let named = initializers.flat_map(|init| &init.relocations).map(|entry| entry.symbol);
        graph.point_to(module, named);
        (0..).map(FunctionId).take(module.functions.len()).for_each(|id| graph.note(module, id));
        graph
    }

    /// Takes in what a function's body names, which a kernel's may do after the load.
    pub fn note(&mut self, module: &Module, function: FunctionId) {
        let (mut found, mut named) = (References::default(), Vec::new());
        let body = &module.functions[function.index()].body;
        for instruction in body.iter().flat_map(|body| &body.instructions) {
            match (instruction.opcode.as_str(), instruction.operands.get(1)) {
                ("call", Some(Operand::Symbol(Symbol::Function(id), _))) => {
                    found.callees.push(module.resolve_alias(*id));
                }
                ("call", _) => found.calls_pointers = true,
                ("alloca" | "stacksave" | "stackrestore", _) => found.uses_arena = true,
                (_, Some(Operand::Special(register, _))) => {
                    found.reserves_shared |= register.as_str().starts_with("reserved_smem");
                }
                _ => {}
            }
            instruction.operands.iter().for_each(|operand| match operand {
                Operand::Symbol(..) if instruction.opcode.as_str() == "call" => {}
                operand => symbols(operand, &mut named),
            });
        }
        found.shared.extend(named.iter().filter_map(|symbol| match *symbol {
            Symbol::Variable(id) if module.variables[id.index()].space == Space::Shared => Some(id),
            _ => None,
        }));
        self.point_to(module, named.into_iter());
        self.references.resize_with(module.functions.len(), References::default);
        self.references[function.index()] = found;
    }

    fn point_to(&mut self, module: &Module, named: impl Iterator<Item = Symbol>) {
        let before = self.pointed_to.len();
        let functions = named
            .filter_map(|symbol| if let Symbol::Function(id) = symbol { Some(id) } else { None })
            .map(|id| module.resolve_alias(id));
        self.pointed_to.extend(functions.filter(|id| !module.functions[id.index()].is_kernel));
        if self.pointed_to.len() > before {
            self.pointed_to.sort();
            self.pointed_to.dedup();
        }
    }

    pub fn reach(&self, module: &Module, kernel: FunctionId) -> Reach {
        let mut functions = vec![kernel];
        let mut seen = FxHashSet::from_iter([kernel]);
        let mut shared = Vec::new();
        let mut next = 0;
        while let Some(function) = functions.get(next) {
            let found = &self.references[function.index()];
            let pointed_to = if found.calls_pointers { &self.pointed_to[..] } else { &[] };
            functions.extend(found.callees.iter().chain(pointed_to).filter(|id| seen.insert(**id)));
            shared.extend(&found.shared);
            next += 1;
        }
        shared.sort_unstable();
        shared.dedup();
        let variable = |id: &VariableId| &module.variables[id.index()];
        let shared_alignment =
            shared.iter().map(|id| variable(id).align).fold(1, u32::max).min(16).into();
        let (dynamic, fixed): (Vec<_>, Vec<_>) =
            shared.into_iter().partition(|id| variable(id).is_dynamic_shared());
        let any = |has: fn(&References) -> bool| {
            functions.iter().any(|id| has(&self.references[id.index()]))
        };
        let reserved_shared_bytes =
            if any(|it| it.reserves_shared) { RESERVED_SHARED_BYTES } else { 0 };
        let mut packer = Packer { end: reserved_shared_bytes };
        let mut shared_offsets: FxHashMap<_, _> =
            fixed.into_iter().map(|id| (id, packer.place_variable(variable(&id)))).collect();
        let shared_bytes = packer.end;
        let alignment = dynamic.iter().map(|id| variable(id).align).fold(16, u32::max);
        let dynamic_shared_offset = packer.place(0, alignment.into());
        shared_offsets.extend(dynamic.into_iter().map(|id| (id, dynamic_shared_offset)));
        let locals = functions.iter().flat_map(|id| &module.functions[id.index()].locals);
        let frame_alignment = locals.map(|local| local.align).fold(16, u32::max).into();
        let arena = any(|it| it.uses_arena).then(|| {
            Packer { end: Locals::of(&module.functions[kernel.index()]).frame_bytes }.place(0, 16)
        });
        let calls_pointers = any(|it| it.calls_pointers);
        Reach {
            functions,
            shared_offsets,
            calls_pointers,
            reserved_shared_bytes,
            shared_bytes,
            dynamic_shared_offset,
            shared_alignment,
            frame_alignment,
            arena,
        }
    }
}

fn symbols(operand: &Operand, found: &mut Vec<Symbol>) {
    match operand {
        Operand::Symbol(symbol, _) | Operand::Address(Base::Symbol(symbol), _) => {
            found.push(*symbol);
        }
        Operand::Vector(parts) => parts.iter().for_each(|part| symbols(part, found)),
        _ => {}
    }
}
