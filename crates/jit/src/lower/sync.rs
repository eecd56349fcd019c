//! Barriers, warp-wide operations and sleep: what a thread leaves to the scheduler.

use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::types::{I32, I64};
use gpupool_ptx::Type::{B32, B64, Pred, S32, U32};
use gpupool_ptx::{Constant, Operand};

use super::{Result, Statement};
use crate::artifact::{Collective, Wait};
use crate::ir::{Coordinate, Input, Op, Term};

impl<'a> Statement<'a> {
    /// Waits, and gives the scheduler's two words in reply.
    pub fn exchange(&self, wait: Wait, words: &[Term<'a>]) -> [Term<'a>; 2] {
        for (index, word) in (0..).zip(words) {
            self.b.effect(Op::Send(index), &[word.to(I64)]);
        }
        self.b.suspend(wait);
        [0, 1].map(|index| self.b.push(Op::Receive(index), I64, &[]))
    }

    pub fn sleep(&self) -> Result {
        self.exchange(Wait::Sleep, &[self.read(0, self.type_among(&[U32])?)?]);
        Ok(())
    }

    pub fn barrier(&self) -> Result {
        if self.flag("warp") {
            self.required(&["sync"])?;
            self.exchange(Wait::Warp(Collective::Sync), &[self.read(0, B32)?]);
            return Ok(());
        } else if self.flag("cluster") {
            return Err(self.unsupported());
        }
        self.flags(&["cta", "aligned"]);
        let kind = self.required(&["sync", "arrive", "red"])?;
        let first = usize::from(kind == "red");
        let counted = self.operand_count() > 1 + 2 * first;
        if let (&Operand::Constant(Constant::Integer(number @ 0..16)), "sync", false) =
            (self.operand(first)?, kind, counted)
        {
            self.b.suspend(Wait::BarrierAll(number.to_le_bytes()[0]));
            return Ok(());
        }
        let zero = self.b.constant(I32, 0);
        let count = if counted { self.read(first + 1, U32)? } else { zero };
        let vote = if kind == "red" { self.read(2 + usize::from(counted), Pred)? } else { zero };
        let wait = Wait::Barrier { arrive_only: kind == "arrive" };
        let [held, voters] = self.exchange(wait, &[self.read(first, U32)?, count, vote]);
        if kind != "red" {
            return Ok(());
        }
        match self.required(&["popc", "and", "or"])? {
            "popc" => self.write(self.type_among(&[U32])?, held),
            "and" => self.write(self.type_among(&[Pred])?, held.equals(voters)),
            _ => self.write(self.type_among(&[Pred])?, held.differs(0)),
        }
    }

    fn active_mask(&self) -> Term<'a> {
        self.exchange(Wait::Warp(Collective::ActiveMask), &[])[0]
    }

    /// Runs an operation among the members that follow its operands. The old forms with no
    /// `.sync` work among the lanes that are active.
    fn among(&self, collective: Collective, operands: &[Term<'a>]) -> Result<[Term<'a>; 2]> {
        let members = match self.flag("sync") {
            true => self.read(operands.len() + 1, B32)?,
            false => self.active_mask(),
        };
        Ok(self.exchange(Wait::Warp(collective), &[&[members], operands].concat()))
    }

    pub fn collective(&self) -> Result {
        match self.opcode() {
            "activemask" => self.write(self.type_among(&[B32])?, self.active_mask()),
            "elect" => {
                let (members, yes) = (self.read(1, B32)?, self.b.constant(I32, 1));
                self.required(&["sync"])?;
                let [present, _] = self.exchange(Wait::Warp(Collective::Ballot), &[members, yes]);
                let leader = ((present - 1) & (present ^ -1)).unary(Opcode::Popcnt).to(I32);
                let lane = self.b.input(I32, Input::Thread(Coordinate::Linear)) & 31;
                self.write_pair(B32, leader, leader.equals(lane))
            }
            "shfl" => {
                let collective = match self.required(&["up", "down", "bfly", "idx"])? {
                    "up" => Collective::ShuffleUp,
                    "down" => Collective::ShuffleDown,
                    "bfly" => Collective::ShuffleButterfly,
                    _ => Collective::ShuffleIndex,
                };
                let ty = self.type_among(&[B32])?;
                let [value, valid] = self.among(collective, &self.sources::<3>(ty)?)?;
                self.write_pair(ty, value, valid.differs(0))
            }
            "vote" => {
                let [ayes, voters] = self.among(Collective::Ballot, &[self.read(1, Pred)?])?;
                let outcome = match self.required(&["ballot", "all", "any", "uni"])? {
                    "ballot" => return self.write(self.type_among(&[B32])?, ayes),
                    "all" => ayes.equals(voters),
                    "any" => ayes.differs(0),
                    _ => ayes.equals(voters) | ayes.equals(0),
                };
                self.write(self.type_among(&[Pred])?, outcome)
            }
            "match" => {
                let collective = match self.required(&["any", "all"])? {
                    "any" => Collective::MatchAny,
                    _ => Collective::MatchAll,
                };
                let value = self.read(1, self.type_among(&[B32, B64])?)?;
                let [lanes, _] = self.among(collective, &[value])?;
                self.write_pair(B32, lanes, lanes.differs(0))
            }
            _ => {
                let collective = match self.required(&["add", "min", "max", "and", "or", "xor"])? {
                    "add" => Collective::Sum,
                    "min" => Collective::Min,
                    "max" => Collective::Max,
                    "and" => Collective::And,
                    "or" => Collective::Or,
                    _ => Collective::Xor,
                };
                let ty = self.type_among(&[B32, U32, S32])?;
                let value = self.read(1, ty)?.resize(I64, ty.is_signed());
                self.write(ty, self.among(collective, &[value])?[0])
            }
        }
    }
}
