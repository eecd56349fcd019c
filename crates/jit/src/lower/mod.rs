//! From PTX instructions to primitive operations. What each instruction means is said here.

mod atomic;
mod bits;
mod call;
mod compare;
mod convert;
mod float;
mod fragment;
mod inline;
mod integer;
mod matrix;
mod mbarrier;
mod memory;
mod operand;
mod special;
mod stack;
mod statement;
mod sync;
mod system;
mod video;
mod wide;

use std::cell::{Cell, RefCell};

use cranelift_codegen::ir::types::{F32, F64, I8, I64};
use gpupool_ptx::{self as ptx, FunctionId, Instruction, Label, Module, Operand, VariableId};
use rustc_hash::FxHashMap;

use crate::artifact::{Request, Service, Wait};
use crate::ir::{self, BlockId, Builder, End, Op, Term, small};
use crate::layout::{ARENA_BYTES, Locals, MAX_ALIGNMENT, MAX_LOCAL_BYTES, Reach};
use crate::routines::Routine;
use crate::{CompileError, FaultKind};
use statement::Statement;

type Result<T = ()> = std::result::Result<T, CompileError>;

/// Bounds compile time, memory and the native stack. PTX needs about six for each instruction.
pub const MAX_OPERATIONS: usize = 4_000_000;

/// What the functions of one kernel share.
pub struct Unit<'a> {
    pub module: &'a Module,
    pub reach: &'a Reach,
    pub pointed_to: &'a [FunctionId],
    /// The index in the program of each variable that the caller supplies.
    pub variables: &'a FxHashMap<VariableId, usize>,
    /// The index in the kernel of each function that it may call.
    pub functions: FxHashMap<FunctionId, usize>,
    pub requests: RefCell<Vec<Request>>,
    pub routines: RefCell<Vec<Routine>>,
    pub host_has_fma: bool,
    pub is_witnessed: bool,
    /// How many operations the functions before this one have.
    pub operations: Cell<usize>,
}

pub struct Lowered {
    pub function: ir::Function,
    pub frame_bytes: u64,
    /// The frame, and beyond it the arguments of the largest call.
    pub extent: u64,
}

struct Lowering<'a> {
    unit: &'a Unit<'a>,
    source: &'a ptx::Function,
    labels: &'a [Label],
    builder: &'a Builder,
    locals: Locals,
    frame_bytes: u64,
    extent: Cell<u64>,
    /// The variable of each register's first lane.
    registers: Vec<usize>,
    carry: usize,
    /// How much of the arena of `alloca` was taken when the function was called.
    arena_mark: usize,
    /// The block that starts at each instruction that is branched to.
    targets: FxHashMap<u32, BlockId>,
}

/// Lowers a function that has a body.
pub fn lower(unit: &Unit<'_>, source: &ptx::Function, body: &ptx::Body) -> Result<Lowered> {
    let too_large = |what: String| CompileError::Unsupported { line: source.line, what };
    let locals = Locals::of(source);
    let alignment = unit.reach.frame_alignment;
    if locals.frame_bytes > MAX_LOCAL_BYTES || alignment > MAX_ALIGNMENT {
        return Err(too_large(format!(
            "local memory over {MAX_LOCAL_BYTES} bytes, or aligned to over {MAX_ALIGNMENT},"
        )));
    }
    let arena = unit.reach.arena.filter(|_| source.is_kernel);
    let end = arena.map_or(locals.frame_bytes, |start| start + ARENA_BYTES);
    let frame_bytes = end.next_multiple_of(alignment);
    let builder = Builder::default();
    builder.block();
    let lowering = Lowering {
        unit,
        source,
        labels: &body.labels,
        builder: &builder,
        locals,
        frame_bytes,
        extent: frame_bytes.into(),
        registers: declare_registers(&builder, source, body),
        carry: builder.variable(I8),
        arena_mark: builder.variable(I64),
        targets: branch_targets(&builder, body),
    };
    lowering.receive_arguments()?;
    lowering.open_arena();
    for index in 0..=body.instructions.len() {
        if let Some(&block) = lowering.targets.get(&small(index)) {
            builder.end(End::Jump(block, Vec::new()), block);
        }
        match body.instructions.get(index) {
            Some(instruction) => lowering.instruction(instruction)?,
            None => lowering.leave(),
        }
        if unit.operations.get() + builder.len() > MAX_OPERATIONS {
            return Err(too_large(format!("a kernel of over {MAX_OPERATIONS} operations")));
        }
    }
    unit.operations.update(|before| before + builder.len());
    let extent = lowering.extent.get();
    Ok(Lowered { function: builder.finish(), frame_bytes, extent })
}

/// An untyped register that is given a float is kept as one, so that it stays in the right kind of
/// machine register across branches.
fn declare_registers(builder: &Builder, source: &ptx::Function, body: &ptx::Body) -> Vec<usize> {
    let mut given = vec![None; source.registers.len()];
    for instruction in &body.instructions {
        if let Some(Operand::Register(id)) = instruction.operands.first() {
            let ty = instruction.types().next().and_then(operand::machine_type);
            given[id.index()] = given[id.index()].or(ty.filter(|ty| [F32, F64].contains(ty)));
        }
    }
    let declare = |(register, given): (&ptx::Register, Option<_>)| {
        // A register of a type that has no machine type is refused where it is used.
        let declared = operand::machine_type(register.ty).unwrap_or(I64);
        let same_size = |ty: &cranelift_codegen::ir::Type| ty.bits() == declared.bits();
        let ty = given.filter(same_size).unwrap_or(declared);
        let first = builder.variable(ty);
        (1..operand::lanes(*register)).for_each(|_| _ = builder.variable(ty));
        first
    };
    source.registers.iter().zip(given).map(declare).collect()
}

fn branch_targets(builder: &Builder, body: &ptx::Body) -> FxHashMap<u32, BlockId> {
    let operands = body.instructions.iter().flat_map(|instruction| &instruction.operands);
    let direct = operands.filter_map(|o| if let Operand::Label(id) = o { Some(id) } else { None });
    let listed = body.labels.iter().flat_map(|label| match label {
        Label::BranchTargets(list) => &list[..],
        _ => &[],
    });
    let mut places: Vec<_> = (direct.chain(listed))
        .filter_map(
            |id| if let Label::Code(at) = body.labels[id.index()] { Some(at) } else { None },
        )
        .collect();
    places.sort_unstable();
    places.dedup();
    places.into_iter().map(|at| (at, builder.block())).collect()
}

impl<'a> Lowering<'a> {
    fn instruction(&'a self, instruction: &'a Instruction) -> Result {
        let guard = instruction.guard.map(|guard| {
            let predicate = self.builder.get(self.registers[guard.predicate.index()]);
            if guard.negated { predicate.negated() } else { predicate }
        });
        let mut statement = Statement::new(self, instruction)?;
        match (Statement::computation(instruction.opcode.as_str()), guard) {
            (Some(computation), _) => {
                statement.guard = guard;
                computation(&statement)?;
            }
            (None, Some(guard)) if instruction.opcode.as_str() == "bra" => {
                let after = self.builder.block();
                self.builder.end(End::Branch(guard.value, [statement.target()?, after]), after);
            }
            (None, Some(guard)) => self.builder.when(guard, || statement.action())?,
            (None, None) => statement.action()?,
        }
        statement.finish()
    }
}

impl<'a> Statement<'a> {
    /// The instructions that do nothing but write registers.
    fn computation(opcode: &str) -> Option<fn(&Self) -> Result> {
        Some(match opcode {
            "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" => {
                |s| if s.peek_type()?.is_float() { s.float() } else { s.integer() }
            }
            "addc" | "subc" | "madc" | "mul24" | "mad24" | "sad" | "rem" => Self::integer,
            "dp4a" | "dp2a" => Self::dot_product,
            "fma" | "rcp" | "sqrt" | "rsqrt" | "copysign" => Self::float,
            "sin" | "cos" | "lg2" | "ex2" | "tanh" => Self::float,
            "and" | "or" | "xor" | "not" | "cnot" | "shl" | "shr" | "shf" | "prmt" => Self::bits,
            "popc" | "clz" | "bfind" | "fns" | "brev" | "bfe" | "bfi" => Self::bits,
            "szext" | "bmsk" => Self::bits,
            "lop3" => Self::lookup_logic,
            "set" | "setp" => Self::compare,
            "selp" | "slct" => Self::choose,
            "testp" => Self::classify,
            "vadd2" | "vsub2" | "vavrg2" | "vabsdiff2" | "vmin2" | "vmax2" | "vset2" => Self::video,
            "vadd4" | "vsub4" | "vavrg4" | "vabsdiff4" | "vmin4" | "vmax4" | "vset4" => Self::video,
            "cvt" => Self::convert,
            "mov" => Self::copy,
            "cvta" => Self::convert_address,
            "isspacep" => Self::in_space,
            "createpolicy" => Self::policy,
            _ => return None,
        })
    }

    fn action(&self) -> Result {
        match self.opcode() {
            "ld" | "ldu" => return self.load(),
            "st" => return self.store(),
            "atom" | "red" => return self.atomic(),
            "cp" => return self.copy_async(),
            "membar" | "fence" => self.fence(),
            "prefetch" | "prefetchu" | "applypriority" | "discard" | "pmevent" => self.ignore(),
            // A grid starts only when the one before it is complete, and registers are unlimited.
            "griddepcontrol" | "setmaxnreg" => self.ignore(),
            "alloca" | "stacksave" | "stackrestore" => return self.stack(),
            "mbarrier" => return self.mbarrier(),
            "wmma" => return self.fragment(),
            "mma" => return self.multiply_matrices(),
            "ldmatrix" | "stmatrix" | "movmatrix" => return self.move_matrices(),
            "bar" | "barrier" => return self.barrier(),
            "shfl" | "vote" | "match" | "redux" | "activemask" | "elect" => {
                return self.collective();
            }
            "nanosleep" => return self.sleep(),
            "call" => return self.call(),
            "bra" => self.b.stop(End::Jump(self.target()?, Vec::new())),
            "brx" => return self.switch(),
            "ret" => {
                self.flag("uni");
                self.function.leave();
            }
            "exit" => self.b.stop(End::Leave(Wait::Exit)),
            "trap" | "brkpt" => self.fault(FaultKind::Trap, self.b.constant(I64, 0)),
            _ => return Err(self.unsupported()),
        }
        Ok(())
    }

    fn code_label(&self, id: ptx::LabelId) -> Result<BlockId> {
        match self.function.labels[id.index()] {
            Label::Code(at) => Ok(self.function.targets[&at]),
            _ => Err(self.invalid("needs a label in the code")),
        }
    }

    fn target(&self) -> Result<BlockId> {
        self.flag("uni");
        match self.operand(0)? {
            Operand::Label(id) => self.code_label(*id),
            _ => Err(self.invalid("needs a label")),
        }
    }

    fn switch(&self) -> Result {
        self.flags(&["idx", "uni"]);
        let index = self.read(0, ptx::Type::U32)?;
        let list = match self.operand(1)? {
            Operand::Label(id) => Some(&self.function.labels[id.index()]),
            _ => None,
        };
        let Some(Label::BranchTargets(list)) = list else {
            return Err(self.invalid("needs a .branchtargets list"));
        };
        let mut targets = list.iter().map(|id| self.code_label(*id)).collect::<Result<Vec<_>>>()?;
        let beyond = self.b.block();
        targets.push(beyond);
        self.b.end(End::Switch(index.value, targets), beyond);
        self.fault(FaultKind::InvalidTarget, index.to(I64));
        Ok(())
    }

    fn request(&self, service: Service) -> u32 {
        let mut requests = self.function.unit.requests.borrow_mut();
        requests.push(Request { service, line: self.line() });
        small(requests.len() - 1)
    }

    fn service(&self, service: Service, operands: &[Term<'a>]) -> Term<'a> {
        self.b.push(Op::Service(self.request(service)), I64, operands)
    }

    fn fault(&self, kind: FaultKind, address: Term<'a>) {
        self.service(Service::Fault(kind), &[address]);
        self.b.stop(End::Leave(Wait::Exit));
    }

    fn routine_index(&self, routine: Routine) -> u32 {
        let mut routines = self.function.unit.routines.borrow_mut();
        small(routines.iter().position(|known| *known == routine).unwrap_or_else(|| {
            routines.push(routine);
            routines.len() - 1
        }))
    }

    fn routine(&self, routine: Routine, operands: &[Term<'a>]) -> Term<'a> {
        let words: Vec<_> = operands.iter().map(|operand| operand.to(I64)).collect();
        self.b.push(Op::Routine(self.routine_index(routine)), I64, &words)
    }
}
