//! The form that a function takes between PTX and Cranelift: what one thread does, in primitive
//! operations. Every place where a thread may have to wait for another ends a block.

mod term;

use cranelift_codegen::entity::{PrimaryMap, entity_impl};
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{AtomicRmwOp, Opcode, Type};

use crate::artifact::{Region, Wait};
pub use term::{Builder, Term};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value);

/// Indexes [`Function::blocks`]; block 0 is the entry.
pub type BlockId = usize;

/// A part of the thread's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Coordinate {
    X,
    Y,
    Z,
    /// `y * ntid.x + x`.
    Plane,
    /// `y * pitch + x`, which is `Plane` when the kernel has guessed the block's width.
    Pitched(u16),
    /// The thread's number in its block.
    Linear,
}

/// A value that is fixed for as long as a thread is in one function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    Thread(Coordinate),
    /// The kernel's parameters at this offset.
    Parameter(i32),
    /// The address of the program's variable with this index.
    Variable(i32),
    /// The field of the run-time context at `offset`, which is never negative or above `max`.
    Field {
        offset: i32,
        max: i64,
    },
}

/// Where an access goes, relative to its address operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub region: Region,
    pub offset: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// Other threads' accesses are not meant to be seen.
    Weak,
    /// Volatile or relaxed.
    Strong,
    /// Acquire or release.
    Fenced,
}

/// How an atomic operation makes the new contents from the old and its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Update {
    Integer(AtomicRmwOp),
    CompareAndSwap,
    /// A second operand, for singles, is a predicate: whether to flush subnormals.
    FloatAdd,
    /// The kernel's routine with this index, given the old contents and the operands.
    Routine(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Bits, zero-extended.
    Const(u64),
    Input(Input),
    /// One to three operands, the first of the result's type. Integer division never traps: by
    /// zero it gives all ones, and leaves the dividend as the remainder.
    Arithmetic(Opcode),
    /// One operand, of another type than the result.
    Convert(Opcode),
    Bitcast,
    Icmp(IntCC),
    Fcmp(FloatCC),
    Select,
    /// The kernel's routine with this index, on 64-bit operands.
    Routine(u32),

    /// A parameter of a block.
    Phi,
    /// Reads a variable. `Get` and `Set` are gone once the function is in SSA form.
    Get(usize),
    Set(usize),

    /// Faults unless `size` bytes may be accessed. Loads, stores and atomics check nothing, so
    /// each follows a check of the same address value with no loop or wait between them, or lies
    /// in the local frame.
    Check {
        place: Place,
        size: u8,
        write: bool,
        request: u32,
    },
    Load(Place, Order),
    Store(Place, Order),
    Atomic(Place, Update),
    Fence,
    /// Writes one of the words through which a thread and the scheduler talk.
    Send(u8),
    Receive(u8),
    /// Makes the kernel's request with this index of the run time, with up to two operands.
    Service(u32),
}

impl Op {
    /// Whether the result depends on the operands alone, and nothing else happens.
    pub fn is_pure(self) -> bool {
        use Op::*;
        matches!(self, Const(_) | Input(_) | Arithmetic(_) | Convert(_) | Bitcast)
            || matches!(self, Icmp(_) | Fcmp(_) | Select | Routine(_))
    }

    /// Whether it is pure, and worth doing where its result may not be needed.
    pub fn is_cheap(self) -> bool {
        use Opcode::{Sdiv, Srem, Udiv, Urem};
        self.is_pure()
            && !matches!(self, Op::Routine(_) | Op::Arithmetic(Udiv | Sdiv | Urem | Srem))
    }

    /// Whether it must run even if its result is unused.
    pub fn has_effect(self) -> bool {
        use Op::*;
        matches!(self, Check { .. } | Store(..) | Atomic(..) | Fence | Send(_) | Service(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    /// A predicate is an `I8` that is 0 or 1.
    pub ty: Type,
    operands: [Value; 3],
    arity: usize,
}

impl Node {
    pub fn new(op: Op, ty: Type, args: &[Value]) -> Self {
        let mut operands = [Value(0); 3];
        operands[..args.len()].copy_from_slice(args);
        Self { op, ty, operands, arity: args.len() }
    }

    pub fn args(&self) -> &[Value] {
        &self.operands[..self.arity]
    }

    pub fn args_mut(&mut self) -> &mut [Value] {
        &mut self.operands[..self.arity]
    }
}

/// How a block ends. Only a `Jump` may lead to a block that has parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Jump(BlockId, Vec<Value>),
    /// To the first block if the predicate holds.
    Branch(Value, [BlockId; 2]),
    /// To the block at the index, or to the last one.
    Switch(Value, Vec<BlockId>),
    /// Hands the thread to the scheduler, which goes on at a block with no other predecessor.
    Suspend(Wait, BlockId),
    /// [`Wait::Return`] or [`Wait::Exit`].
    Leave(Wait),
}

impl End {
    pub fn successors(&self) -> &[BlockId] {
        match self {
            End::Jump(to, _) | End::Suspend(_, to) => std::slice::from_ref(to),
            End::Branch(_, to) => to,
            End::Switch(_, to) => to,
            End::Leave(_) => &[],
        }
    }

    pub fn successors_mut(&mut self) -> &mut [BlockId] {
        match self {
            End::Jump(to, _) | End::Suspend(_, to) => std::slice::from_mut(to),
            End::Branch(_, to) => to,
            End::Switch(_, to) => to,
            End::Leave(_) => &mut [],
        }
    }

    pub fn condition(&self) -> Option<Value> {
        match self {
            End::Branch(value, _) | End::Switch(value, _) => Some(*value),
            _ => None,
        }
    }

    /// Its condition or its arguments.
    pub fn operands_mut(&mut self) -> &mut [Value] {
        match self {
            End::Jump(_, arguments) => arguments,
            End::Branch(value, _) | End::Switch(value, _) => std::slice::from_mut(value),
            End::Suspend(..) | End::Leave(_) => &mut [],
        }
    }

    /// The values for the parameters of the block that it jumps to.
    pub fn arguments(&self) -> &[Value] {
        if let End::Jump(_, arguments) = self { arguments } else { &[] }
    }
}

#[derive(Clone, Debug)]
pub struct Block {
    pub params: Vec<Value>,
    pub body: Vec<Value>,
    pub end: End,
}

impl Block {
    pub fn ending(end: End) -> Self {
        Self { params: Vec::new(), body: Vec::new(), end }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Function {
    pub nodes: PrimaryMap<Value, Node>,
    pub blocks: Vec<Block>,
    /// The types of the variables that `Get` and `Set` name.
    pub variables: Vec<Type>,
}

impl Function {
    /// The bits of a constant, sign-extended.
    pub fn constant(&self, value: Value) -> Option<i64> {
        let node = &self.nodes[value];
        if let Op::Const(bits) = node.op { Some(signed(bits, node.ty)) } else { None }
    }

    /// Every value that a block reads.
    pub fn uses(&self, block: BlockId) -> impl Iterator<Item = Value> {
        let Block { body, end, .. } = &self.blocks[block];
        let operands = body.iter().flat_map(|&value| self.nodes[value].args());
        operands.chain(end.arguments()).copied().chain(end.condition())
    }
}

/// The bits that a value of the type has.
pub fn mask(ty: Type) -> u64 {
    u64::MAX >> (64 - ty.bits())
}

pub fn signed(bits: u64, ty: Type) -> i64 {
    let spare = 64 - ty.bits();
    (bits << spare).cast_signed() >> spare
}

/// A count or offset that the limits on a kernel's size keep small.
pub fn small<T: TryFrom<usize>>(count: usize) -> T {
    T::try_from(count).ok().expect("bounded by the limits on a kernel's size")
}
