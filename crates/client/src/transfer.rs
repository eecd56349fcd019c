//! Moves bytes between any two kinds of memory, with CUDA's rules on when each end is touched.

mod captured;

use std::sync::Arc;

use gpupool_api::copy2d::{Copy2d, Side};
use gpupool_api::*;
use gpupool_wire::observation::journal::{Activity, Memory};
use gpupool_wire::session::{Path, Work};

use crate::carriage::Timing;
use crate::connection::IN_HOST_FUNCTION;
use crate::context::Context;
use crate::graph::{Task, capture};
use crate::memory::{Home, Origin, Region};
use crate::observer;
use crate::part::Part;
use crate::session::Session;
use crate::stream::Stream;
pub use captured::CapturedCopy;

/// How a copy is called.
#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Synchronous,
    Asynchronous,
    /// Asynchronous, and reaching mappings that the stream's device has no access to. The program named each end's context.
    Peer {
        target: &'static Part,
        source: &'static Part,
    },
}

enum End {
    Device(Owner),
    Pinned(Region),
    Pageable,
}

impl End {
    fn is_managed(&self) -> bool {
        matches!(self, Self::Pinned(region) if region.managed.is_some())
    }

    fn memory(&self) -> Memory {
        match self {
            Self::Device(_) => Memory::Device,
            Self::Pinned(_) => Memory::Pinned,
            Self::Pageable => Memory::Pageable,
        }
    }
}

/// A device that can reach some memory, and the context that the memory belongs to, if any.
struct Owner {
    ordinal: usize,
    context: Option<Arc<Context>>,
    /// Whether it is a managed variable, which this process and other parts write too.
    is_mirrored: bool,
}

impl Session {
    /// `named` is the part of the context that a peer copy gave for this end.
    fn end(
        &self,
        side: Side,
        needs: CUmemAccess_flags,
        context: &Context,
        named: Option<&Part>,
    ) -> CudaResult<End> {
        let is_host = side.memory == CU_MEMORYTYPE_HOST;
        // A module's variable has the worker's address, which may also be one of the program's own.
        let known = if is_host {
            self.memory.regions.containing(side.address)
        } else {
            self.region_at(side.address, named)?
        };
        let Some(region) = known else {
            let ordinary = side.memory != CU_MEMORYTYPE_DEVICE
                && side.address != 0
                && !self.memory.is_reserved(side.address);
            return if ordinary { Ok(End::Pageable) } else { Err(CudaError::INVALID_VALUE) };
        };
        let table = match (&region.origin, &region.context) {
            (Origin::Global { .. }, Some(context)) => {
                // The worker copies a managed variable as device memory, and so needs what the program wrote to it.
                region.managed.as_ref().map_or(Ok(()), |_| context.part.push_mirrors())?;
                &context.part.globals
            }
            _ => &self.memory.regions,
        };
        let pieces = table.covering(side.address, side.span)?;
        let is_open_to = |ordinal| {
            pieces.iter().all(|piece| {
                piece.mapped_access(ordinal).is_some_and(|flags| flags & needs == needs)
            })
        };
        match (region.home, &region.origin) {
            (Home::Host, _) => Ok(End::Pinned(region)),
            _ if is_host => Err(CudaError::INVALID_VALUE),
            (_, Origin::Mapped { .. }) if is_open_to(context.ordinal) => Ok(End::Device(Owner {
                ordinal: context.ordinal,
                context: None,
                is_mirrored: false,
            })),
            (Home::Device(ordinal), Origin::Mapped { .. })
                if named.is_none() || !is_open_to(ordinal) =>
            {
                Err(CudaError::INVALID_VALUE)
            }
            (Home::Device(ordinal), _) => {
                let is_mirrored = region.managed.is_some();
                Ok(End::Device(Owner { ordinal, context: region.context, is_mirrored }))
            }
        }
    }

    /// A copy's target and source, for a stream of this context.
    fn ends(&self, copy: Copy2d, manner: Manner, context: &Context) -> CudaResult<(End, End)> {
        let named = match manner {
            Manner::Peer { target, source } => [Some(target), Some(source)],
            _ => [None; 2],
        };
        let target =
            self.end(copy.target, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, context, named[0])?;
        Ok((target, self.end(copy.source, CU_MEM_ACCESS_FLAGS_PROT_READ, context, named[1])?))
    }

    fn context_of(&'static self, owner: &Owner, near: &Arc<Context>) -> CudaResult<Arc<Context>> {
        match &owner.context {
            Some(context) => Ok(context.clone()),
            None if owner.ordinal == near.ordinal => Ok(near.clone()),
            None => self.context_on(owner.ordinal),
        }
    }

    /// Runs `work` in a stream's order, on the device that can reach the memory.
    fn on_device(
        &'static self,
        stream: &Arc<Stream>,
        owner: &Owner,
        work: impl FnOnce(&Arc<Stream>) -> CudaResult<()>,
    ) -> CudaResult<()> {
        let work = |stream: &Arc<Stream>| match owner.is_mirrored {
            true => self.with_mirrors(stream, || work(stream)),
            false => work(stream),
        };
        if owner.ordinal == stream.context.ordinal {
            return work(stream);
        }
        self.on_side_stream(stream, self.context_of(owner, &stream.context)?, work)
    }

    /// Runs `work` in a stream's order, on a stream of another context.
    pub fn on_side_stream(
        &'static self,
        stream: &Arc<Stream>,
        context: Arc<Context>,
        work: impl FnOnce(&Arc<Stream>) -> CudaResult<()>,
    ) -> CudaResult<()> {
        let side = self.create_stream(context, CU_STREAM_NON_BLOCKING, 0)?;
        let outcome = self
            .join(&side, stream)
            .and_then(|()| work(&side))
            .and_then(|()| self.join(stream, &side));
        outcome.and(self.close_stream(&side))
    }

    /// Has `send` queue work that fills a range, on a stream that reaches it.
    pub fn fill(
        &'static self,
        stream: &Arc<Stream>,
        address: u64,
        bytes: usize,
        send: impl FnOnce(&Arc<Stream>) -> CudaResult<()>,
    ) -> CudaResult<()> {
        stream.context.check()?;
        let side = Side { memory: CU_MEMORYTYPE_DEVICE, address, pitch: bytes, span: bytes };
        let end = self.end(side, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, &stream.context, None)?;
        self.traced(
            stream,
            || Activity::Fill { bytes },
            || match end {
                End::Device(owner) => self.on_device(stream, &owner, send),
                // Registered memory must be named by its device pointer.
                _ if self.expose(address, &stream.context)? != address => {
                    Err(CudaError::INVALID_VALUE)
                }
                _ => self.with_mirrors(stream, || send(stream)),
            },
        )
    }

    /// # Safety
    /// Host memory at either end is the program's, and stays so for as long as CUDA demands.
    pub unsafe fn copy(
        &'static self,
        stream: &Arc<Stream>,
        copy: Copy2d,
        manner: Manner,
    ) -> CudaResult<()> {
        stream.context.check()?;
        if copy.width == 0 {
            return Ok(());
        }
        let (target, source) = self.ends(copy, manner, &stream.context)?;
        let (to, from, bytes) = (target.memory(), source.memory(), copy.width * copy.rows);
        if capture(stream, || Task::Copy(CapturedCopy { copy, manner, to, from }))? {
            return Ok(());
        }
        let waited = match (to, from) {
            (Memory::Device, Memory::Device) => false,
            (Memory::Device, _) | (Memory::Pinned, Memory::Device) => manner == Manner::Synchronous,
            (Memory::Pinned, Memory::Pinned) if target.is_managed() || source.is_managed() => {
                manner == Manner::Synchronous
            }
            // CUDA finishes a copy to pageable memory, or between host ranges, however it is called.
            _ => true,
        };
        if waited && IN_HOST_FUNCTION.get() {
            return Err(CudaError::NOT_PERMITTED);
        }
        let activity = || Activity::Copy { target: to, source: from, bytes };
        // SAFETY: the caller's promise.
        self.traced(stream, activity, || unsafe {
            self.start_copy(stream, copy, (&target, &source), waited)
        })?;
        match (to == Memory::Device, from == Memory::Device) {
            (true, false) => observer::count(|tally| &tally.bytes_to_device, bytes),
            (false, true) => observer::count(|tally| &tally.bytes_to_host, bytes),
            _ => {}
        }
        if waited { self.synchronize(stream) } else { Ok(()) }
    }

    unsafe fn start_copy(
        &'static self,
        stream: &Arc<Stream>,
        mut copy: Copy2d,
        ends: (&End, &End),
        waited: bool,
    ) -> CudaResult<()> {
        let reader = match ends {
            (End::Device(owner), other) | (other, End::Device(owner)) => {
                if other.is_managed() {
                    self.expose_managed(&*self.context_of(owner, &stream.context)?)?;
                }
                Some(self.devices()[owner.ordinal].part)
            }
            _ => None,
        };
        // Whether the device's worker can address the pinned memory at the other end.
        let mut is_on_node = false;
        for (side, end) in [(&mut copy.target, ends.0), (&mut copy.source, ends.1)] {
            if let End::Pinned(region) = end {
                let on_node = reader.and_then(|part| self.on_node(part, region, side.address));
                is_on_node = on_node.is_some();
                side.address = on_node.unwrap_or_else(|| region.in_process(side.address));
            }
        }
        let on_node = |stream: &Arc<Stream>, path| {
            copy.row_addresses().try_for_each(|(target, source)| {
                self.enqueue(stream, Work::Copy { target, source, bytes: copy.width, path })
            })
        };
        let with_pinned = |owner, path| {
            self.on_device(stream, owner, |stream| {
                self.with_mirrors(stream, || on_node(stream, path))
            })
        };
        let timing = if waited { Timing::Now } else { Timing::InOrder };
        // SAFETY: as for `copy`.
        unsafe {
            match ends {
                (End::Device(to), End::Device(from)) if to.ordinal == from.ordinal => {
                    let owner = if from.is_mirrored { from } else { to };
                    self.on_device(stream, owner, |stream| on_node(stream, Path::WithinDevice))
                }
                (End::Device(to), End::Device(from)) => {
                    let (target, source) = (
                        self.context_of(to, &stream.context)?,
                        self.context_of(from, &stream.context)?,
                    );
                    let start = |stream: &Arc<Stream>| {
                        if target.part == source.part {
                            on_node(stream, Path::Peer { target: target.id, source: source.id })
                        } else {
                            self.exchange(stream, copy, &target, &source)
                        }
                    };
                    if let Some(owner) = [from, to].into_iter().find(|it| it.is_mirrored) {
                        self.on_device(stream, owner, start)
                    } else if [target.part, source.part].contains(&stream.context.part) {
                        start(stream)
                    } else {
                        self.on_device(stream, from, start)
                    }
                }
                (End::Device(to), _) if is_on_node => with_pinned(to, Path::FromPinned),
                (_, End::Device(from)) if is_on_node => with_pinned(from, Path::ToPinned),
                (End::Device(to), End::Pinned(_)) => {
                    self.on_device(stream, to, |stream| self.upload(stream, copy, Timing::InOrder))
                }
                (End::Device(to), End::Pageable) => {
                    self.on_device(stream, to, |stream| self.upload(stream, copy, Timing::Now))
                }
                (_, End::Device(from)) => {
                    self.on_device(stream, from, |stream| self.download(stream, copy, timing))
                }
                _ => {
                    let move_rows = move || {
                        for (target, source) in copy.row_addresses() {
                            (target as *mut u8).copy_from(source as *const u8, copy.width);
                        }
                        Ok(())
                    };
                    if waited {
                        self.catch_up(stream).and_then(|()| move_rows())
                    } else {
                        self.hold_for_transfer(stream, move_rows)
                    }
                }
            }
        }
    }
}
