//! Copies and fills: checking their ranges, deciding whether the caller waits, and moving the
//! bytes.

use std::sync::Arc;

use gpupool_api::copy2d::{Copy2d, Side};
use gpupool_api::*;
use gpupool_jit::{Access, Moment};

use crate::bell::Channels;
use crate::check::{Footprint, Use};
use crate::context::Context;
use crate::engine::Engine;
use crate::graph::{Task, capture};
use crate::memory::{Hold, Kind, Location, MemoryMap};
use crate::pacer::Way;
use crate::pages::{clear, exists, pointer};
use crate::peer_links::PeerLink;
use crate::stream::Stream;
use crate::work::Work;

/// A pageable source up to this size is staged, so that the call need not wait for its stream.
const STAGED_BYTES: usize = 64 << 10;

/// A checked copy or fill, with whatever keeps its bytes in place.
pub struct Transfer {
    target: Side,
    source: Source,
    width: usize,
    rows: usize,
    direction: Direction,
    /// How it crosses the host link, if it does.
    way: Option<Way>,
    /// The link between devices that it crosses, if that takes time.
    link: Option<PeerLink>,
    /// That of the target, on which a stream may be waiting.
    channel: Channels,
    _holds: Vec<Hold>,
}

#[derive(Clone, Copy)]
pub struct Fill {
    target: Side,
    width: usize,
    rows: usize,
    pattern: [u8; 4],
}

enum Source {
    Memory(Side),
    /// The rows, one after another.
    Staged(Vec<u8>),
    /// An element of one, two or four bytes, repeated to make four.
    Pattern([u8; 4]),
    /// Zeros, for mapped memory.
    Zeros,
}

/// Each has an engine.
#[derive(Clone, Copy)]
enum Direction {
    ToDevice,
    ToHost,
    Within,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Device,
    Pinned,
    Pageable,
}

/// Which family of calls asks for a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Synchronous,
    Asynchronous,
    /// Asynchronous, and free of the access rules of mapped memory.
    Peer,
}

/// Checks one side of a transfer, and says what kind of memory it is.
fn locate(
    map: &MemoryMap,
    side: Side,
    need: Access,
    device: Option<CUdevice>,
    holds: &mut Vec<Hold>,
) -> CudaResult<Place> {
    let (start, len) = (side.address, side.span as u64);
    if side.memory != CU_MEMORYTYPE_DEVICE && map.find(start).is_none() {
        return if !map.claims(start) && exists(start, len) {
            Ok(Place::Pageable)
        } else {
            Err(CudaError::INVALID_VALUE)
        };
    }
    Ok(if map.hold((start, len), need, device, holds)? == Location::Host {
        Place::Pinned
    } else {
        Place::Device
    })
}

/// Queues a copy, and waits for it where CUDA's "API synchronization behavior" says that the call
/// may.
///
/// # Safety
/// A side that is pageable memory is readable, or writable, for the length of the call.
pub unsafe fn copy(stream: &Arc<Stream>, copy: Copy2d, mode: Mode) -> CudaResult<()> {
    let Copy2d { source, target, width, rows } = copy;
    if source.span == 0 {
        return Ok(());
    }
    let (mut transfer, (from, to)) = Transfer::of_copy(&stream.context, copy, mode)?;
    if capture(stream, || Task::Copy(copy, mode, (from, to)))? {
        return Ok(());
    }
    let waits = match (from, to) {
        (Place::Device, Place::Device) => false,
        _ if mode == Mode::Synchronous => true,
        (Place::Pageable, Place::Device) if transfer.bytes() <= STAGED_BYTES => {
            // SAFETY: the caller's pageable rows.
            let row = |row| unsafe { std::slice::from_raw_parts(row_start(source, row), width) };
            transfer.source = Source::Staged((0..rows).map(row).collect::<Vec<_>>().concat());
            false
        }
        (Place::Pageable, _) | (_, Place::Pageable) => true,
        // Host to host is synchronous, unless both sides were named by their device pointers.
        (Place::Pinned, Place::Pinned) => {
            [source.memory, target.memory] != [CU_MEMORYTYPE_DEVICE; 2]
        }
        _ => false,
    };
    transfer.send(stream, waits)
}

/// Queues a fill of `rows` of `width` bytes. The synchronous calls wait only where the target is
/// host memory.
pub fn fill(
    stream: &Arc<Stream>,
    target: Side,
    (width, rows): (usize, usize),
    pattern: [u8; 4],
    mode: Mode,
) -> CudaResult<()> {
    if target.span == 0 {
        return Ok(());
    }
    let fill = Fill { target, width, rows, pattern };
    let (transfer, location) = Transfer::of_fill(&stream.context, fill)?;
    if capture(stream, || Task::Fill(fill))? {
        return Ok(());
    }
    transfer.send(stream, mode == Mode::Synchronous && location == Location::Host)
}

/// A program may ignore a refusal, and `check` does not.
fn look_into(refused: Side, map: &MemoryMap, context: &Context) {
    if let Some(check) = context.driver.check {
        check.report_refusal((refused.address, refused.span as u64), map);
    }
}

fn channel_at(map: &MemoryMap, target: Side, context: &Context) -> Channels {
    map.find(target.address).map_or(0, |region| context.driver.words.channel_of(region))
}

/// A fill has no source, and starts from its stream's device.
fn link_between(
    map: &MemoryMap,
    source: Option<Side>,
    target: Side,
    context: &Context,
) -> Option<PeerLink> {
    context.driver.peer_links.as_ref()?;
    let holder = |side: Side| map.find(side.address)?.holder(|it| context.driver.devices[it].index);
    let (from, to) = (source.map_or(Some(context.device.index), holder)?, holder(target)?);
    (from != to).then_some(PeerLink { from, to })
}

fn row_start(side: Side, row: usize) -> *mut u8 {
    pointer(side.address).cast::<u8>().wrapping_add(row * side.pitch)
}

/// Stores a lone word once. `memmove` stores it twice, which undoes a write that another stream makes in between.
///
/// # Safety
/// `width` bytes can be read at the source and written at the target.
unsafe fn copy_row(source: *const u8, target: *mut u8, width: usize) {
    // SAFETY: the caller's promise, and a word is written only where it is aligned.
    unsafe {
        match (width, target.addr().is_multiple_of(width)) {
            (4, true) => target.cast::<u32>().write_volatile(source.cast::<u32>().read_unaligned()),
            (8, true) => target.cast::<u64>().write_volatile(source.cast::<u64>().read_unaligned()),
            _ => target.copy_from(source, width),
        }
    }
}

impl Transfer {
    /// Checks a copy, and says what kinds of memory it is from and to.
    pub fn of_copy(
        context: &Context,
        copy: Copy2d,
        mode: Mode,
    ) -> CudaResult<(Self, (Place, Place))> {
        let Copy2d { source, target, width, rows } = copy;
        let (device, mut holds) =
            ((mode != Mode::Peer).then_some(context.device.ordinal), Vec::new());
        let map = context.driver.memory.read();
        let from = locate(&map, source, Access::Read, device, &mut holds)
            .inspect_err(|_| look_into(source, &map, context))?;
        let to = locate(&map, target, Access::ReadWrite, device, &mut holds)
            .inspect_err(|_| look_into(target, &map, context))?;
        let channel = channel_at(&map, target, context);
        let link = link_between(&map, Some(source), target, context);
        drop(map);

        let direction = match (from, to) {
            (Place::Device, Place::Device) => Direction::Within,
            (_, Place::Device) => Direction::ToDevice,
            _ => Direction::ToHost,
        };
        let way = match (from, to) {
            (Place::Device, Place::Device) | (Place::Pageable, Place::Pageable) => None,
            (_, Place::Device) => Some(Way::In),
            _ => Some(Way::Out),
        };
        let transfer = Transfer {
            target,
            source: Source::Memory(source),
            width,
            rows,
            direction,
            way,
            link,
            channel,
            _holds: holds,
        };
        Ok((transfer, (from, to)))
    }

    /// Checks a fill, and says where its memory is.
    pub fn of_fill(context: &Context, fill: Fill) -> CudaResult<(Self, Location)> {
        let Fill { target, width, rows, pattern } = fill;
        let mut holds = Vec::new();
        let range = (target.address, target.span as u64);
        let map = context.driver.memory.read();
        let location = map
            .hold(range, Access::ReadWrite, Some(context.device.ordinal), &mut holds)
            .inspect_err(|_| look_into(target, &map, context))?;
        let mapped = map.find(target.address).is_some_and(|it| matches!(it.kind, Kind::Mapped(..)));
        let channel = channel_at(&map, target, context);
        let link = link_between(&map, None, target, context);
        drop(map);
        let source =
            if mapped && pattern == [0; 4] { Source::Zeros } else { Source::Pattern(pattern) };
        let (direction, way) =
            (Direction::Within, (location == Location::Host).then_some(Way::Out));
        let transfer =
            Transfer { target, source, width, rows, direction, way, link, channel, _holds: holds };
        Ok((transfer, location))
    }

    fn send(self, stream: &Arc<Stream>, waits: bool) -> CudaResult<()> {
        if waits {
            return stream.perform(Work::Transfer(self));
        }
        stream.submit(Work::Transfer(self));
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.width * self.rows
    }

    fn sides(&self) -> impl Iterator<Item = (Use, Side)> {
        let source = if let Source::Memory(side) = self.source { Some(side) } else { None };
        source.map(|side| (Use::Read, side)).into_iter().chain([(Use::Write, self.target)])
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.sides().map(|(_, side)| side.address)
    }

    /// Adds its rows to a footprint, and says what it is.
    pub fn trace(&self, footprint: &mut Footprint) -> &'static str {
        for (how, side) in self.sides() {
            let starts = (0..self.rows).map(|row| side.address + (row * side.pitch) as u64);
            starts.for_each(|start| footprint.add(how, start..start + self.width as u64));
        }
        match (&self.source, self.direction) {
            (Source::Pattern(_) | Source::Zeros, _) => "a fill",
            (_, Direction::ToDevice) => "a copy to the device",
            (_, Direction::ToHost) => "a copy to the host",
            (_, Direction::Within) => "a copy",
        }
    }

    pub fn engine(&self, context: &Context) -> &'static Engine {
        match self.link.zip(context.driver.peer_links.as_ref()) {
            Some((link, links)) => links.engine(link),
            None => &context.device.engines[self.direction as usize],
        }
    }

    pub fn is_slowed(&self, context: &Context) -> bool {
        self.link.is_some() || (self.way.is_some() && context.driver.config.host_link.is_some())
    }

    /// Moves the bytes, and waits out the rest of their time on a link.
    pub fn run(self, context: &Context) {
        let bytes = self.bytes() as u64;
        let due = match self.link.zip(context.driver.peer_links.as_ref()) {
            Some((link, links)) => Some(links.cross(link, Moment::now().nanos(), bytes)),
            None => self.way.and_then(|way| context.device.pacer.cross_now(way, bytes)),
        };
        let settled = context.driver.moving.read();
        self.move_bytes();
        drop(settled);
        context.driver.words.bell.ring(self.channel);
        if let Some(due) = due {
            context.sleep_until(due);
        }
    }

    fn move_bytes(&self) {
        for row in 0..self.rows {
            let (target, width) = (row_start(self.target, row), self.width);
            // SAFETY: every row was checked. The driver's memory is held, and the caller waits
            // where it is pageable.
            unsafe {
                match &self.source {
                    Source::Memory(source) => copy_row(row_start(*source, row), target, width),
                    Source::Staged(bytes) => copy_row(bytes[row * width..].as_ptr(), target, width),
                    Source::Zeros => clear(target as u64, width as u64),
                    Source::Pattern(pattern) if *pattern == [pattern[0]; 4] => {
                        target.write_bytes(pattern[0], width)
                    }
                    Source::Pattern(pattern) => {
                        (0..width / 4)
                            .for_each(|word| target.cast::<[u8; 4]>().add(word).write(*pattern));
                        target.add(width / 4 * 4).copy_from(pattern.as_ptr(), width % 4);
                    }
                }
            }
        }
    }
}
