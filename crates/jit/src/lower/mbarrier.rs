//! `mbarrier`: barriers in shared memory, which threads poll.

use cranelift_codegen::ir::types::I64;
use gpupool_ptx::Space;
use gpupool_ptx::Type::{B64, Pred, U32};

use super::memory::Access;
use super::{Result, Statement};
use crate::ir::{Op, Order, Term, Update};
use crate::routines::Routine;
use crate::routines::mbarrier::{Arrival, COUNT_BITS, COUNT_MASK, PHASE_BIT};

impl<'a> Statement<'a> {
    fn barrier_word(&self, at: usize) -> Result<Access<'a>> {
        match self.space() {
            space @ (None | Some(Space::Shared)) => self.access(at, space, 8, true),
            _ => Err(self.invalid("works on shared memory only")),
        }
    }

    /// Gives the word as it was, which serves as the state that a thread waits with.
    fn arrive(&self, word: Access<'a>, drops: bool, count: Term<'a>, bytes: Term<'a>) -> Term<'a> {
        let update = Update::Routine(self.routine_index(Routine::Arrive(Arrival { drops })));
        self.b.push(Op::Atomic(word.place, update), I64, &[word.base, count, bytes])
    }

    pub fn mbarrier(&self) -> Result {
        self.flags(&["b64", "acquire", "release", "relaxed", "cta", "cluster"]);
        let count = |index| self.read(index, U32).map(|count| count.to(I64));
        let zero = self.b.constant(I64, 0);
        if let Some(kind) = self.one_of(&["arrive", "arrive_drop"]) {
            self.flag("noComplete");
            let (arrivals, bytes) = match self.operand_count() {
                _ if self.flag("expect_tx") => (zero + 1, count(2)?),
                ..=2 => (zero + 1, zero),
                _ => (count(2)?, zero),
            };
            let state = self.arrive(self.barrier_word(1)?, kind != "arrive", arrivals, bytes);
            return self.write(B64, state);
        } else if self.one_of(&["test_wait", "try_wait"]).is_some() {
            let word = self.function.load(I64, self.barrier_word(1)?, Order::Fenced);
            let phase =
                if self.flag("parity") { count(2)? & 1 } else { self.read(2, B64)? >> PHASE_BIT };
            // A limit on the time to wait may follow, and this never waits.
            self.operand(self.operand_count().min(4) - 1)?;
            return self.write(Pred, (word >> PHASE_BIT).differs(phase));
        }
        match self.required(&["init", "inval", "expect_tx", "complete_tx", "pending_count"])? {
            "init" => {
                let arrivals = count(1)? & COUNT_MASK;
                let word = arrivals | (arrivals << COUNT_BITS);
                self.function.store(self.barrier_word(0)?, word, Order::Weak);
            }
            "inval" => _ = self.barrier_word(0)?,
            "expect_tx" => _ = self.arrive(self.barrier_word(0)?, false, zero, count(1)?),
            "complete_tx" => _ = self.arrive(self.barrier_word(0)?, false, zero, zero - count(1)?),
            _ => self.write(U32, self.read(1, B64)? & COUNT_MASK)?,
        }
        Ok(())
    }

    /// `cp.async.mbarrier.arrive`. The copies are complete, so an arrival that counts itself in first
    /// changes nothing.
    pub fn arrive_after_copies(&self) -> Result {
        self.flags(&["arrive", "b64"]);
        let (word, zero) = (self.barrier_word(0)?, self.b.constant(I64, 0));
        if self.flag("noinc") {
            self.arrive(word, false, zero + 1, zero);
        }
        Ok(())
    }
}
