//! Host memory that kernels use and the worker does not share has a copy on the node: pinned and managed memory on
//! `tcp` or of another part, and registered memory on any route. The program's changes go there before each launch and
//! after each host function, and the device's come back with each completion. To one part, another's changes are the
//! program's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpupool_api::*;
use gpupool_wire::session::question::{MirrorManaged, Pin};
use gpupool_wire::session::{self, Patch, Request};
use parking_lot::Mutex;

use super::heap::Block;
use super::{Home, Memory, Origin, Region};
use crate::context::Context;
use crate::handles::size;
use crate::part::Part;
use crate::session::Session;
use crate::stream::Stream;

/// Each pinned allocation is whole pages on any machine, so that it can be mirrored without its neighbours.
pub const UNIT: usize = 64 << 10;

/// Comparing this much takes about a millisecond.
const WORTH_A_WARNING: usize = 16 << 20;

/// Those of one part.
#[derive(Default)]
pub struct Mirrors {
    by_address: Mutex<session::Mirrors>,
    any: AtomicBool,
    /// Whether there may be managed memory that the part cannot reach yet. It changes under `Memory::mapping`.
    lacks_managed: AtomicBool,
    /// Held from finding changes to sending them, so that no launch overtakes them.
    sending: Mutex<()>,
}

impl Mirrors {
    pub fn any(&self) -> bool {
        self.any.load(Ordering::Acquire)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.any() && self.by_address.lock().contains(address)
    }

    pub fn apply(&self, patch: &Patch) {
        self.by_address.lock().apply(patch);
    }

    /// # Safety
    /// As for [`session::Mirrors::insert`].
    unsafe fn insert(&self, block: u64, local: u64, address: u64, bytes: usize) {
        if bytes > WORTH_A_WARNING {
            export::say_once(
                "kernels use a large buffer in host or managed memory, which is compared with its copy on the node at every launch; device memory would be much faster",
            );
        }
        // SAFETY: the caller's promise.
        unsafe { self.by_address.lock().insert(block, local, address, bytes) };
        self.any.store(true, Ordering::Release);
    }

    fn insert_block(&self, Block { address, bytes }: Block) {
        // SAFETY: a block's mirrors are removed before it is vacated.
        unsafe { self.insert(address, address, address, bytes) };
    }

    /// Says whether the block was mirrored.
    pub(super) fn remove(&self, address: u64) -> bool {
        let mut mirrors = self.by_address.lock();
        let removed = mirrors.remove(address);
        self.any.store(!mirrors.is_empty(), Ordering::Release);
        removed
    }
}

/// The whole units that hold a range.
fn block_around(address: u64, bytes: usize) -> Block {
    let offset = address % UNIT as u64;
    Block { address: address - offset, bytes: (size(offset) + bytes).next_multiple_of(UNIT) }
}

impl Part {
    /// Sends the program's changes.
    pub fn push_mirrors(&'static self) -> CudaResult<()> {
        if !self.mirrors.any() {
            return Ok(());
        }
        let _sending = self.mirrors.sending.lock();
        let patches = self.mirrors.by_address.lock().changes();
        patches.into_iter().try_for_each(|patch| self.send(None, &Request::Patch(patch)))
    }

    /// Mirrors a managed variable. No change is sent before the worker can take it, or arrives before this end can.
    ///
    /// # Safety
    /// The `bytes` at `local` stay readable and writable until the mirror at `address` is removed.
    pub(super) unsafe fn start_mirror(
        &'static self,
        local: u64,
        address: u64,
        bytes: usize,
        question: MirrorManaged,
    ) -> CudaResult<()> {
        let _sending = self.mirrors.sending.lock();
        // SAFETY: the caller's promise.
        unsafe { self.mirrors.insert(address, local, address, bytes) };
        self.ask(question).inspect_err(|_| _ = self.mirrors.remove(address))
    }
}

impl Session {
    /// Notes that a part uses a region of host memory, and says where its worker finds an address of it, if it can.
    pub fn on_node(&self, part: &Part, region: &Region, address: u64) -> Option<u64> {
        let start = match (&region.origin, self.sharer(region.context.as_deref())) {
            (Origin::Registered { alias }, _) => (*alias)?,
            (Origin::Alias { .. }, _) | (_, None) => region.address,
            (_, Some(sharer)) if sharer == part => return Some(address),
            (_, Some(sharer)) => {
                sharer.crossings.lend();
                region.address
            }
        };
        let is_mirrored = part.mirrors.contains(block_around(start, region.bytes).address);
        is_mirrored.then(|| start + (address - region.address))
    }

    /// Lets the kernels of a context's part reach the host memory at an address, and says at which address they do.
    pub fn expose(&'static self, address: u64, context: &Context) -> CudaResult<u64> {
        self.expose_managed(context)?;
        let (part, regions) = (context.part, &self.memory.regions);
        let find = || {
            let region = regions.containing(address).filter(|region| region.home == Home::Host);
            region
                .map(|region| (self.on_node(part, &region, address), region))
                .ok_or(CudaError::INVALID_VALUE)
        };
        let region = match find()? {
            (Some(exposed), _) => return Ok(exposed),
            (None, Region { origin: Origin::Alias { host }, address: start, .. }) => {
                return self.expose(host + (address - start), context);
            }
            (None, region) => region,
        };
        // Downloads that are under way go to this process's copy, and kernels must see them.
        self.quiesce(|stream| {
            stream.context.part == part && stream.is_downloading_to(&region.range())
        })?;
        let _mapping = self.memory.mapping.lock();
        if let (None, region) = find()? {
            let owner = region.context.as_deref().filter(|owner| owner.part == part);
            self.mirror(&region, owner.unwrap_or(context))?;
        }
        find()?.0.ok_or(CudaError::INVALID_VALUE)
    }

    fn mirror(&'static self, region: &Region, context: &Context) -> CudaResult<()> {
        let (Memory { books, regions, .. }, mirrors) = (&self.memory, &context.part.mirrors);
        // Every part has registered memory at the alias that the first was given.
        let (start, needs_alias) = match region.origin {
            Origin::Registered { alias } => (alias.unwrap_or(region.address), alias.is_none()),
            _ => (region.address, false),
        };
        let mut block = block_around(start, region.bytes);
        if needs_alias {
            let taken = books
                .lock()
                .unused
                .get_mut(&Home::Host)
                .and_then(|unused| unused.take(block.bytes));
            block.address = taken.ok_or(CudaError::OUT_OF_MEMORY)?;
        }
        let pinned = context.part.ask(Pin {
            context: context.id,
            address: block.address,
            bytes: block.bytes,
            mirrored: true,
            charged: false,
        });
        if needs_alias && pinned.is_err() {
            books.lock().release_addresses(Home::Host, block);
        }
        pinned?;
        let alias = block.address + region.address % UNIT as u64;
        // SAFETY: the mirror is removed before the memory is vacated or unregistered.
        unsafe { mirrors.insert(block.address, region.address, alias, region.bytes) };
        if needs_alias {
            regions.insert(Region {
                address: alias,
                origin: Origin::Alias { host: region.address },
                ..region.clone()
            });
            regions.insert(Region {
                origin: Origin::Registered { alias: Some(alias) },
                ..region.clone()
            });
        }
        Ok(())
    }

    /// Notes a new block of managed memory, which one part's worker has. `mapping` is held.
    pub(super) fn add_managed(&self, block: Block, holder: &Part, mirrored: bool) {
        if mirrored {
            holder.mirrors.insert_block(block);
        }
        self.memory.books.lock().managed.insert(block.address, block.bytes);
        for part in self.parts.iter().filter(|part| **part != holder) {
            part.mirrors.lacks_managed.store(true, Ordering::Release);
        }
    }

    /// Lets a context's part reach all managed memory, since a kernel may find a pointer to it anywhere.
    pub fn expose_managed(&'static self, context: &Context) -> CudaResult<()> {
        let (part, books) = (context.part, &self.memory.books);
        if !part.mirrors.lacks_managed.load(Ordering::Acquire) {
            return Ok(());
        }
        let _mapping = self.memory.mapping.lock();
        let blocks = books.lock().managed.clone();
        for (address, bytes) in blocks {
            let sharer = books.lock().shared.get(&address).copied();
            if sharer != Some(part) && !part.mirrors.contains(address) {
                part.ask(Pin {
                    context: context.id,
                    address,
                    bytes,
                    mirrored: true,
                    charged: false,
                })?;
                part.mirrors.insert_block(Block { address, bytes });
                sharer.inspect(|sharer| sharer.crossings.lend());
            }
        }
        part.mirrors.lacks_managed.store(false, Ordering::Release);
        Ok(())
    }

    /// Lets go of registered memory that no work uses any more.
    pub fn unregister(&'static self, region: &Region) -> CudaResult<()> {
        self.outwait_transfers();
        let Origin::Registered { alias: Some(alias) } = region.origin else { return Ok(()) };
        _ = self.memory.regions.remove(alias, |_| true);
        let _mapping = self.memory.mapping.lock();
        self.return_blocks(Home::Host, vec![block_around(alias, region.bytes)])
            .map(|()| self.start_upkeep())
    }

    /// Exposes any pinned allocation that a kernel's arguments point to.
    pub fn expose_arguments(&'static self, arguments: &[u8], context: &Context) -> CudaResult<()> {
        if self.sharer(None).is_some() {
            return Ok(());
        }
        let words = arguments.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let pinned = words.filter(|&word| self.memory.home_of(word) == Some(Home::Host));
        let mut allocated = pinned.filter(|&word| {
            self.memory.regions.containing(word).is_some_and(|region| region.home == Home::Host)
        });
        allocated.try_for_each(|word| self.expose(word, context).map(drop))
    }

    /// Sends work that may touch mirrored memory.
    pub fn with_mirrors(
        &'static self,
        stream: &Arc<Stream>,
        send: impl FnOnce() -> CudaResult<()>,
    ) -> CudaResult<()> {
        let part = stream.context.part;
        self.expose_managed(&stream.context)?;
        self.relay_host_memory(stream)?;
        part.push_mirrors()?;
        send()?;
        if part.mirrors.any() {
            self.fence(stream)?;
            self.start_upkeep();
        }
        Ok(())
    }

    /// While work runs, the program and a kernel may be polling each other. Says whether any does.
    pub(super) fn exchange_mirrors(&'static self) -> bool {
        let exchange = |&part: &&'static Part| {
            let busy = part.mirrors.any()
                && self
                    .streams
                    .filter(|stream| stream.context.part == part)
                    .iter()
                    .any(|stream| stream.awaits_mark());
            busy && part.push_mirrors().and_then(|()| part.send(None, &Request::Refresh)).is_ok()
        };
        self.parts.iter().map(exchange).fold(false, |any, busy| any | busy)
    }
}
