//! The functions that a driver, or CUDA's device runtime, supplies to kernels.

use std::mem::offset_of;

use cranelift_codegen::ir::AtomicRmwOp;
use cranelift_codegen::ir::types::{I32, I64};
use gpupool_ptx::{self as ptx, Space};

use super::call::signature;
use super::memory::Access;
use super::special::{field, grid_extent};
use super::{Result, Statement};
use crate::FaultKind;
use crate::artifact::{Region, Service, SystemCall, Wait};
use crate::ir::{Coordinate, End, Input, Op, Order, Place, Term, Update};
use crate::layout::ARGUMENT_ALIGNMENT;
use crate::runtime::Context;

/// The top bit of the barrier's counter, which flips each time that all blocks have come.
const GENERATION: i64 = 1 << 31;

impl<'a> Statement<'a> {
    /// Runs a function that has no body, on the arguments that its call has put in place.
    pub fn external(&self, callee: &ptx::Function) -> Result {
        let function = self.function;
        let [results, parameters] = signature(callee);
        let slot = |index| function.frame(function.frame_bytes + ARGUMENT_ALIGNMENT * index);
        let argument = |index| function.load(I64, slot(results.len() as u64 + index), Order::Weak);
        let call = |call, operands: &[Term<'a>]| self.service(Service::System(call), operands);
        let result = match (callee.name.as_str(), &results[..], &parameters[..]) {
            ("__assertfail", ..) => {
                call(SystemCall::Assert, &[self.generic(slot(0))]);
                self.b.stop(End::Leave(Wait::Exit));
                return Ok(());
            }
            ("vprintf", [4], [8, 8]) => {
                call(SystemCall::Print, &[argument(0), argument(1)]).to(I32)
            }
            ("malloc", [8], [8]) => call(SystemCall::Allocate, &[argument(0)]),
            ("free", [], [8]) => {
                call(SystemCall::Free, &[argument(0)]);
                return Ok(());
            }
            ("cudaCGGetIntrinsicHandle", [8], [4]) => self.workspace(),
            ("cudaCGSynchronize", [4], [8, 4]) => {
                self.grid_barrier();
                self.b.constant(I32, 0)
            }
            (name, ..) if ptx::DRIVER_FUNCTIONS.contains(&name) => {
                return Err(self.invalid(&format!("names `{name}`, which has another signature")));
            }
            (name, ..) => {
                return Err(self.lacks(format!("a call to the external function `{name}`")));
            }
        };
        function.store(slot(0), result, Order::Weak);
        Ok(())
    }

    /// The generic address of a place.
    pub fn generic(&self, Access { base, place }: Access<'a>) -> Term<'a> {
        let start = match place.region {
            Region::Shared => self.window(Space::Shared).0,
            Region::Local => self.window(Space::Local).0,
            Region::Global | Region::Generic => self.b.constant(I64, 0),
        };
        start + (base + i64::from(place.offset)).to(I64)
    }

    /// The address of a cooperative grid's two words, as `cooperative_groups/details/driver_abi.h`
    /// has them: a size, and the barrier's counter. Null in any other grid.
    pub fn workspace(&self) -> Term<'a> {
        field(self.b, offset_of!(Context, workspace))
    }

    /// Counts as the barrier of cooperative groups does, so that a kernel may use both.
    fn grid_barrier(&self) {
        let (b, workspace) = (self.b, self.workspace());
        b.when(workspace.equals(0), || self.fault(FaultKind::NotCooperative, workspace));
        b.suspend(Wait::BarrierAll(0));
        b.when(b.input(I32, Input::Thread(Coordinate::Linear)).equals(0), || {
            let [[x, y, z], [width, height, depth]] =
                [offset_of!(Context, block_index), offset_of!(Context, grid_size)]
                    .map(|offset| [0, 1, 2].map(|axis| grid_extent(b, offset, axis)));
            let rest = x.like(GENERATION + 1) - width * height * depth;
            let counter =
                Access { base: workspace, place: Place { region: Region::Global, offset: 4 } };
            self.check(counter, 4, true);
            let add = Op::Atomic(counter.place, Update::Integer(AtomicRmwOp::Add));
            let before = b.push(add, I32, &[workspace, (x | y | z).equals(0).select(rest, 1)]);
            let (again, after) = (b.block(), b.block());
            b.end(End::Jump(again, Vec::new()), again);
            self.check(counter, 4, false);
            let changed = self.function.load(I32, counter, Order::Fenced) ^ before;
            b.end(End::Branch((changed & GENERATION).equals(0).value, [again, after]), after);
        });
        b.suspend(Wait::BarrierAll(0));
    }
}
