//! `.b128` values, and vectors that other threads must see whole.
//!
//! CUB's scans publish a status and a value in one volatile or relaxed vector, and a reader that
//! saw half of it would compute a wrong result.

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{self as clif};
use gpupool_ptx::{Operand, Space, Type};

use super::memory::Access;
use super::operand::untyped;
use super::{Result, Statement};
use crate::Manner;
use crate::artifact::{Region, Service, SystemCall, Wide};
use crate::ir::{Op, Order, Term};

/// Joins elements into words of up to 64 bits, the first lowest.
fn pack<'a>(elements: &[Term<'a>]) -> Vec<Term<'a>> {
    let mut words = elements.to_vec();
    while words.len() > 1 && words[0].bits() < 64 {
        words = words.chunks(2).map(|pair| pair[0].join(pair[1])).collect();
    }
    words
}

fn unpack<'a>(words: &[Term<'a>], ty: clif::Type) -> Vec<Term<'a>> {
    let parts =
        |word: Term<'a>| (0..word.bits() / i64::from(ty.bits())).map(move |at| word.part(ty, at));
    words.iter().copied().flat_map(parts).collect()
}

/// One core runs a whole block, so only global memory can be seen half written.
pub fn is_indivisible(at: Access<'_>, order: Order, width: u8, size: u8) -> bool {
    let is_global = matches!(at.place.region, Region::Global | Region::Generic);
    is_global && order != Order::Weak && width > 1 && size <= 16
}

impl<'a> Statement<'a> {
    /// `mov.b128`.
    pub fn copy_wide(&self) -> Result {
        let [to, from] = [self.operand(0)?, self.operand(1)?].map(|operand| self.parts(operand));
        let part_type = |parts: &[Operand]| match parts.len() {
            2 => Ok(Type::B64),
            4 => Ok(Type::B32),
            _ => Err(self.invalid("cannot be split so")),
        };
        let (to_type, from_type) = (part_type(&to)?, part_type(&from)?);
        let values = from.iter().map(|part| self.value(part, from_type));
        let values = unpack(&pack(&values.collect::<Result<Vec<_>>>()?), self.machine(to_type)?);
        to.iter().zip(values).try_for_each(|(to, value)| self.assign(to, to_type, value))
    }

    /// Makes one access to 16 bytes, and gives what was there. Words pass beyond the frame.
    fn access_wide(&self, access: Wide, at: Access<'a>, words: &[Term<'a>]) -> [Term<'a>; 2] {
        let function = self.function;
        function.extent.set(function.extent.get().max(function.frame_bytes + 32));
        let scratch = function.frame(function.frame_bytes);
        for (offset, word) in (0..).step_by(8).zip(words) {
            function.store(scratch.plus(offset), *word, Order::Weak);
        }
        let addresses = [self.generic(at), self.generic(scratch)];
        let low = self.service(Service::System(SystemCall::Wide(access)), &addresses);
        [low, function.load(I64, scratch.plus(8), Order::Weak)]
    }

    pub fn load_whole(
        &self,
        from: Access<'a>,
        ty: clif::Type,
        size: u8,
        order: Order,
    ) -> Result<Vec<Term<'a>>> {
        Ok(match untyped(size.into()) {
            Some(whole) => unpack(&[self.function.load(self.machine(whole)?, from, order)], ty),
            None => {
                // Makes a loop give way even if it looks at the second word alone.
                self.b.effect(Op::Fence, &[]);
                unpack(&self.access_wide(Wide::Load, from, &[]), ty)
            }
        })
    }

    pub fn store_whole(&self, to: Access<'a>, elements: &[Term<'a>], order: Order) {
        match pack(elements)[..] {
            [whole] => self.function.store(to, whole, order),
            ref words => _ = self.access_wide(Wide::Exchange, to, words),
        }
    }

    /// `atom.exch.b128` and `atom.cas.b128`.
    pub fn atomic_wide(&self, space: Option<Space>) -> Result {
        if self.opcode() != "atom" {
            return Err(self.unsupported());
        }
        let compares = self.required(&["exch", "cas"])? == "cas";
        self.hints(3 + usize::from(compares))?;
        let (to, mut words) =
            (self.access(1, space, 16, true)?, self.read_elements(2, 2, Type::B64)?);
        self.witness(to, 16, if compares { Manner::Update } else { Manner::Exchange });
        if compares {
            words.extend(self.read_elements(3, 2, Type::B64)?);
        }
        self.b.effect(Op::Fence, &[]);
        let access = if compares { Wide::CompareAndSwap } else { Wide::Exchange };
        self.write_elements(2, Type::B64, &self.access_wide(access, to, &words))
    }
}
