//! Special registers.

use std::mem::offset_of;

use cranelift_codegen::ir::types::{I32, I64};
use gpupool_ptx::SpecialRegister;

use super::{Result, Statement};
use crate::artifact::Service;
use crate::ir::{Builder, Coordinate, Input, Term, small};
use crate::layout::{MAX_SHARED_BYTES, RESERVED_SHARED_BYTES};
use crate::runtime::{Context, MAX_GRID, block_size};

pub fn is_vector(register: SpecialRegister) -> bool {
    let name = register.as_str();
    matches!(name, "tid" | "ntid" | "ctaid" | "nctaid" | "clusterid" | "nclusterid")
        || matches!(name, "cluster_ctaid" | "cluster_nctaid")
}

/// A 64-bit field of the context that holds a host address or a size.
pub fn field(b: &Builder, offset: usize) -> Term<'_> {
    b.input(I64, Input::Field { offset: small(offset), max: 1 << 60 })
}

/// One axis of the context's block index or grid size, which is at `offset`.
pub fn grid_extent(b: &Builder, offset: usize, axis: usize) -> Term<'_> {
    b.input(I32, Input::Field { offset: small(offset + 4 * axis), max: MAX_GRID.into() })
}

impl<'a> Statement<'a> {
    /// Clusters have one block each.
    pub fn special(&self, register: SpecialRegister, lane: Option<u8>) -> Result<Term<'a>> {
        let word = |offset, max| self.b.input(I32, Input::Field { offset: small(offset), max });
        let constant = |value| self.b.constant(I32, value);
        let thread = |coordinate| self.b.input(I32, Input::Thread(coordinate));
        let axis = usize::from(lane.unwrap_or(0));
        let of_grid = |offset: usize| grid_extent(self.b, offset, axis);
        let lane_id = || thread(Coordinate::Linear) & 31;
        let multiprocessors = || word(offset_of!(Context, multiprocessors), i32::MAX.into());
        let shared = MAX_SHARED_BYTES.cast_signed();
        if is_vector(register) != lane.is_some() {
            return Err(self.invalid(&format!("uses %{} with the wrong shape", register.as_str())));
        }
        Ok(match register.as_str() {
            _ if axis > 2 => constant(0),
            "tid" => thread([Coordinate::X, Coordinate::Y, Coordinate::Z][axis]),
            "ntid" => self.b.input(I32, block_size(axis)),
            "ctaid" | "clusterid" => of_grid(offset_of!(Context, block_index)),
            "nctaid" | "nclusterid" => of_grid(offset_of!(Context, grid_size)),
            "cluster_ctaid" | "cluster_ctarank" => constant(0),
            "cluster_nctaid" | "cluster_nctarank" => constant(1),
            "laneid" => lane_id(),
            "warpid" => thread(Coordinate::Linear) >> 5,
            "nwarpid" => constant(64),
            "smid" => word(offset_of!(Context, multiprocessor), i32::MAX.into()),
            "nsmid" => multiprocessors(),
            "gridid" => field(self.b, offset_of!(Context, grid_id)),
            "lanemask_eq" => constant(1) << lane_id(),
            "lanemask_lt" => (constant(1) << lane_id()) - 1,
            "lanemask_le" => (constant(2) << lane_id()) - 1,
            "lanemask_ge" => constant(u64::MAX) << lane_id(),
            "lanemask_gt" => constant(u64::MAX - 1) << lane_id(),
            "dynamic_smem_size" => word(offset_of!(Context, dynamic_shared_bytes), shared),
            "total_smem_size" => {
                let reserved = self.function.unit.reach.reserved_shared_bytes.cast_signed();
                field(self.b, offset_of!(Context, shared_bytes)) - reserved
            }
            "aggr_smem_size" => field(self.b, offset_of!(Context, shared_bytes)),
            "reserved_smem_offset_begin" | "reserved_smem_offset_0" => constant(0),
            "reserved_smem_offset_1" => constant(RESERVED_SHARED_BYTES / 2),
            "reserved_smem_offset_end" | "reserved_smem_offset_cap" => {
                constant(RESERVED_SHARED_BYTES)
            }
            "envreg1" => self.workspace() >> 32,
            "envreg2" => self.workspace(),
            "is_explicit_cluster" => constant(0),
            name if name.starts_with("envreg") => constant(0),
            "clock" | "clock64" | "globaltimer" | "globaltimer_lo" => {
                self.service(Service::Clock, &[])
            }
            "clock_hi" | "globaltimer_hi" => self.service(Service::Clock, &[]) >> 32,
            name => return Err(self.lacks(format!("the special register %{name}"))),
        })
    }
}
