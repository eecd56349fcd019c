//! Copies and fills in graphs. Host memory of any kind is read and written when the graph gets there, at each launch.

use std::sync::Arc;

use gpupool_api::copy2d::{Copy2d, Side};
use gpupool_api::*;
use gpupool_wire::observation::journal::{Activity, Memory};
use gpupool_wire::session::{Path, Work};

use super::{End, Manner};
use crate::carriage::Timing;
use crate::context::Context;
use crate::memory::Region;
use crate::observer;
use crate::session::Session;
use crate::stream::Stream;

/// Its host memory is the program's for as long as the graph may be launched.
pub struct CapturedCopy {
    pub(super) copy: Copy2d,
    pub(super) manner: Manner,
    pub(super) to: Memory,
    pub(super) from: Memory,
}

impl CapturedCopy {
    fn bytes(&self) -> usize {
        self.copy.width * self.copy.rows
    }

    pub fn bytes_to_device(&self) -> usize {
        if self.to == Memory::Device && self.from != Memory::Device { self.bytes() } else { 0 }
    }

    pub fn bytes_to_host(&self) -> usize {
        if self.to != Memory::Device && self.from == Memory::Device { self.bytes() } else { 0 }
    }

    /// Pinned memory that has been let go of would pass for ordinary memory.
    fn ends(&self, session: &Session, context: &Context) -> CudaResult<(End, End)> {
        let (target, source) = session.ends(self.copy, self.manner, context)?;
        let is_same = (target.memory(), source.memory()) == (self.to, self.from);
        if is_same { Ok((target, source)) } else { Err(CudaError::INVALID_VALUE) }
    }

    /// The copy as work for a stream of this context, if its worker can address both ends.
    pub fn on_worker(
        &self,
        session: &'static Session,
        context: &Arc<Context>,
    ) -> CudaResult<Option<Vec<Work<'static>>>> {
        let mut copy = self.copy;
        let pinned = |side: &mut Side, region: &Region, path| {
            side.address = session.on_node(context.part, region, side.address)?;
            Some(path)
        };
        let path = match self.ends(session, context)? {
            (End::Device(to), End::Device(from)) if to.ordinal == from.ordinal => {
                (to.ordinal == context.ordinal).then_some(Path::WithinDevice)
            }
            (End::Device(to), End::Device(from)) => {
                let (to, from) =
                    (session.context_of(&to, context)?, session.context_of(&from, context)?);
                let is_near = to.part == context.part && from.part == context.part;
                is_near.then_some(Path::Peer { target: to.id, source: from.id })
            }
            (End::Device(to), End::Pinned(region)) if to.ordinal == context.ordinal => {
                pinned(&mut copy.source, &region, Path::FromPinned)
            }
            (End::Pinned(region), End::Device(from)) if from.ordinal == context.ordinal => {
                pinned(&mut copy.target, &region, Path::ToPinned)
            }
            _ => None,
        };
        let row = |path, (target, source)| Work::Copy { target, source, bytes: copy.width, path };
        Ok(path.map(|path| copy.row_addresses().map(|ends| row(path, ends)).collect()))
    }

    pub fn queue(&self, session: &'static Session, lane: &Arc<Stream>) -> CudaResult<()> {
        let ((target, source), copy) = (self.ends(session, &lane.context)?, self.copy);
        let activity =
            || Activity::Copy { target: self.to, source: self.from, bytes: self.bytes() };
        // SAFETY: the type's promise.
        session.traced(lane, activity, || unsafe {
            match (&target, &source) {
                (End::Device(to), End::Pageable) => session
                    .on_device(lane, to, |stream| session.upload(stream, copy, Timing::InOrder)),
                ends => session.start_copy(lane, copy, ends, false),
            }
        })?;
        observer::count(|tally| &tally.bytes_to_device, self.bytes_to_device());
        observer::count(|tally| &tally.bytes_to_host, self.bytes_to_host());
        Ok(())
    }
}

impl Session {
    /// Checks a fill's range, and says whether a stream of this context reaches it.
    pub fn can_fill_here(
        &'static self,
        context: &Context,
        address: u64,
        bytes: usize,
    ) -> CudaResult<bool> {
        let side = Side { memory: CU_MEMORYTYPE_DEVICE, address, pitch: bytes, span: bytes };
        match self.end(side, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, context, None)? {
            End::Device(owner) => Ok(owner.ordinal == context.ordinal),
            _ if self.expose(address, context)? == address => Ok(true),
            _ => Err(CudaError::INVALID_VALUE),
        }
    }
}
