//! Gets blocks from the worker, sets who may use them, and gives them back.

use std::time::{Duration, Instant};

use gpupool_api::*;
use gpupool_wire::session::question::{Grant, Pin, SetAccess, Unmap, Unpin};
use gpupool_wire::session::{Id, addresses};

use super::heap::Block;
use super::{Books, Home, Region};
use crate::connection::Asked;
use crate::context::Context;
use crate::observer::{self, Awaited};
use crate::part::Part;
use crate::session::Session;

/// How long a report of free memory waits for blocks on their way back. One that takes longer is stuck behind a kernel.
const RETURN_PATIENCE: Duration = Duration::from_secs(1);

/// Blocks whose addresses may be used again once the worker has let go of them.
pub(super) struct Returning {
    home: Home,
    blocks: Vec<Block>,
    /// Of each worker that has any of them.
    asked: Vec<Return>,
}

enum Return {
    Unmap(Asked<Unmap>),
    Unpin(Asked<Unpin>),
}

impl Return {
    fn is_answered(&self) -> bool {
        match self {
            Self::Unmap(asked) => asked.is_answered(),
            Self::Unpin(asked) => asked.is_answered(),
        }
    }

    fn answer(self) -> CudaResult<()> {
        match self {
            Self::Unmap(asked) => asked.answer(),
            Self::Unpin(asked) => asked.answer(),
        }
    }
}

impl Books {
    pub(super) fn release_addresses(&mut self, home: Home, block: Block) {
        let home = if self.stand_ins.remove(&block.address) { Home::Host } else { home };
        self.unused.entry(home).or_default().give(block.address, block.bytes, 0);
    }

    /// Takes out the empty blocks beyond what each heap keeps, or all of them in `home`.
    fn surplus(&mut self, emptied: Option<Home>) -> Vec<(Home, Vec<Block>)> {
        self.recycle_all();
        let mut surplus = Vec::new();
        self.heaps.retain(|_, heap| {
            let is_emptied = heap.closing || emptied.is_some_and(|place| heap.draws_on(place));
            surplus.push((heap.home, heap.trim(if is_emptied { 0 } else { heap.keep })));
            !heap.closing || heap.reserved.now > 0
        });
        surplus
    }
}

impl Session {
    /// Gets a new block for an allocation, and gives the allocation's address.
    pub(super) fn grow(
        &'static self,
        name: Id,
        bytes: usize,
        context: &Context,
    ) -> CudaResult<u64> {
        let _mapping = self.memory.mapping.lock();
        // A program that frees and allocates in turn must not hold more than it would with the driver.
        self.return_surplus(None)?;
        let home = self.memory.books.lock().heap(name)?.home;
        match (home, self.grow_in(home, name, bytes, context)) {
            (Home::Device(ordinal), Err(CudaError::OUT_OF_MEMORY))
                if self.devices()[ordinal].facts.offloads_to_pinned =>
            {
                self.grow_in(Home::Host, name, bytes, context)
            }
            (_, outcome) => outcome,
        }
    }

    /// Gets the block at addresses of `arena`. `mapping` is held.
    fn grow_in(
        &'static self,
        arena: Home,
        name: Id,
        bytes: usize,
        context: &Context,
    ) -> CudaResult<u64> {
        let mut books = self.memory.books.lock();
        let heap = books.heap(name)?;
        let (home, length, peers) = (heap.home, heap.block_for(bytes), heap.peers.clone());
        let allowed = heap.reserved.now.saturating_add(length) <= heap.limit;
        let address =
            books.unused.get_mut(&arena).filter(|_| allowed).and_then(|unused| unused.take(length));
        let block = Block { address: address.ok_or(CudaError::OUT_OF_MEMORY)?, bytes: length };
        books.stand_ins.extend((arena != home).then_some(block.address));
        drop(books);

        let granted = match home {
            Home::Device(ordinal) => {
                let mut access: Vec<_> = peers
                    .iter()
                    .chain([&ordinal])
                    .map(|&user| self.devices()[user].number)
                    .collect();
                access.sort_unstable();
                access.dedup();
                self.devices()[ordinal].part.ask(Grant {
                    address: block.address,
                    bytes: length,
                    device: self.devices()[ordinal].number,
                    access,
                })
            }
            Home::Host => {
                let is_managed = name == context.managed_heap;
                let is_own =
                    is_managed || [context.pinned_heap, context.bounce_heap].contains(&name);
                self.pin(block, context, self.sharer(is_own.then_some(context)), is_managed)
            }
        };
        let mut books = self.memory.books.lock();
        granted.inspect_err(|_| books.release_addresses(home, block))?;
        Ok(books.heap(name)?.adopt(block, bytes))
    }

    fn pin(
        &'static self,
        block @ Block { address, bytes }: Block,
        context: &Context,
        sharer: Option<&'static Part>,
        is_managed: bool,
    ) -> CudaResult<()> {
        let start = self
            .memory
            .arenas
            .read()
            .iter()
            .find(|(home, _)| *home == Home::Host)
            .map_or(0, |(_, range)| range.start);
        let shared =
            sharer.and_then(|part| part.shared.as_ref()).map(|file| (file, address - start));
        // SAFETY: the addresses were just taken from the pinned range.
        unsafe { addresses::back(address, bytes, shared) }?;
        let Some(part) = sharer.or(is_managed.then_some(context.part)) else { return Ok(()) };
        let (mirrored, charged) = (sharer.is_none(), is_managed);
        let pinned = part.ask(Pin { context: context.id, address, bytes, mirrored, charged });
        // SAFETY: the same addresses, which have not been handed out.
        pinned.inspect_err(|_| unsafe { addresses::vacate(address, bytes) })?;
        self.memory.books.lock().shared.extend(sharer.map(|part| (address, part)));
        if is_managed {
            self.add_managed(block, part, mirrored);
        }
        Ok(())
    }

    /// Starts to give blocks back. `mapping` is held.
    pub(super) fn return_blocks(
        &'static self,
        home: Home,
        mut blocks: Vec<Block>,
    ) -> CudaResult<()> {
        let asked = match home {
            _ if blocks.is_empty() => return Ok(()),
            Home::Host => self.unpin(&mut blocks)?,
            Home::Device(ordinal) => {
                let ranges = blocks.iter().map(|block| (block.address, block.bytes)).collect();
                vec![Return::Unmap(self.devices()[ordinal].part.put(Unmap { ranges })?)]
            }
        };
        if !asked.is_empty() {
            self.memory.books.lock().returning.push(Returning { home, blocks, asked });
        }
        Ok(())
    }

    /// Lets go of pinned blocks here, and asks the workers to. Only the blocks that a worker has are left in the list.
    fn unpin(&'static self, blocks: &mut Vec<Block>) -> CudaResult<Vec<Return>> {
        self.outwait_transfers();
        let mut by_part = vec![Vec::new(); self.parts.len()];
        blocks.retain(|&block| {
            let sharer = self.memory.books.lock().shared.remove(&block.address);
            self.memory.books.lock().managed.remove(&block.address);
            let mut is_on_a_node = false;
            for (&part, addresses) in self.parts.iter().zip(&mut by_part) {
                if part.mirrors.remove(block.address) || sharer == Some(part) {
                    addresses.push(block.address);
                    is_on_a_node = true;
                }
            }
            // SAFETY: the block is out of its heap, and no work or mirror uses it.
            unsafe { addresses::vacate(block.address, block.bytes) };
            if !is_on_a_node {
                self.memory.books.lock().release_addresses(Home::Host, block);
            }
            is_on_a_node
        });
        let holders = self.parts.iter().zip(by_part).filter(|(_, addresses)| !addresses.is_empty());
        holders.map(|(part, addresses)| part.put(Unpin { addresses }).map(Return::Unpin)).collect()
    }

    /// `mapping` is held.
    fn return_surplus(&'static self, emptied: Option<Home>) -> CudaResult<()> {
        let surplus = self.memory.books.lock().surplus(emptied);
        surplus.into_iter().try_for_each(|(home, blocks)| self.return_blocks(home, blocks))
    }

    /// Finishes the returns that have been answered or, if asked to wait, all of them. `mapping` is held.
    pub(super) fn finish_returns(&'static self, wait: bool) -> CudaResult<()> {
        let is_due =
            |returning: &mut Returning| wait || returning.asked.iter().all(Return::is_answered);
        let due: Vec<_> = self.memory.books.lock().returning.extract_if(.., is_due).collect();
        for Returning { home, blocks, asked } in due {
            let answers = || asked.into_iter().map(Return::answer).fold(Ok(()), Result::and);
            let returned = observer::blocked(Awaited::Answer, answers);
            // Addresses that the driver would not let go of are never used again.
            if returned.is_ok() {
                blocks
                    .into_iter()
                    .for_each(|block| self.memory.books.lock().release_addresses(home, block));
            }
        }
        self.check()
    }

    /// Does what can be done without waiting, and says whether anything is left.
    pub(super) fn give_back_surplus(&'static self) -> bool {
        let Some(_mapping) = self.memory.mapping.try_lock() else { return true };
        let done = self.return_surplus(None).and_then(|()| self.finish_returns(false));
        let books = self.memory.books.lock();
        done.is_ok() && !(books.quarantine.is_empty() && books.returning.is_empty())
    }

    /// Makes an attempt that needs memory, and a second if what the program has freed could make the difference.
    pub fn with_room<T>(
        &'static self,
        home: Home,
        attempt: impl Fn() -> CudaResult<T>,
    ) -> CudaResult<T> {
        match attempt() {
            Err(CudaError::OUT_OF_MEMORY) => {
                match self.give_back_everything(home).and_then(|()| attempt()) {
                    Err(CudaError::OUT_OF_MEMORY) => Err(self.out_of_memory(home)),
                    outcome => outcome,
                }
            }
            outcome => outcome,
        }
    }

    /// Says, the first time, that it is the lease that has run out and not the device.
    pub(super) fn out_of_memory(&self, home: Home) -> CudaError {
        if let Home::Device(ordinal) = home
            && let facts = &self.devices()[ordinal].facts
            && facts.has_quota
        {
            export::say_once(&format!(
                "an allocation does not fit in this lease's {} MiB on device {ordinal}; \
                 ask for more with --memory or --offload",
                facts.memory_bytes >> 20
            ));
        }
        CudaError::OUT_OF_MEMORY
    }

    /// Waits until the driver has all that the program has freed in `home`, as it would after its own frees.
    pub(super) fn give_back_everything(&'static self, home: Home) -> CudaResult<()> {
        let points: Vec<_> = {
            let books = self.memory.books.lock();
            let is_here = |heap| books.heaps.get(&heap).is_some_and(|heap| heap.draws_on(home));
            books
                .quarantine
                .iter()
                .filter(|freed| is_here(freed.heap))
                .flat_map(|freed| freed.until.clone())
                .collect()
        };
        // A failed context's work is over too.
        points.iter().for_each(|point| _ = self.wait(point));
        let _mapping = self.memory.mapping.lock();
        self.return_surplus(Some(home))?;
        self.finish_returns(true)
    }

    /// Gives back a pool's empty blocks until it reserves no more than `keep` bytes, or has none.
    pub fn trim_heap(&'static self, name: Id, keep: usize) -> CudaResult<()> {
        let _mapping = self.memory.mapping.lock();
        let (home, blocks) = self.memory.with_heap(name, |heap| {
            let in_use = heap.reserved.now - heap.spare_bytes();
            (heap.home, heap.trim(keep.saturating_sub(in_use)))
        })?;
        self.return_blocks(home, blocks)?;
        self.start_upkeep();
        Ok(())
    }

    /// Frees all the memory of a context that runs no more work.
    pub fn free_all_of(&'static self, context: &Context) -> CudaResult<()> {
        self.end_sharing(context)?;
        let is_owned =
            |region: &Region| region.context.as_ref().is_some_and(|owner| owner.id == context.id);
        let owned = self.memory.regions.remove_where(is_owned);
        owned
            .iter()
            .filter(|region| region.heap().is_none())
            .try_for_each(|region| self.unregister(region))?;
        context.part.globals.remove_where(is_owned);
        self.release_variables(context.id);
        let _mapping = self.memory.mapping.lock();
        for name in
            [context.device_heap, context.pinned_heap, context.managed_heap, context.bounce_heap]
        {
            let Some(heap) = self.memory.books.lock().heaps.remove(&name) else { continue };
            self.return_blocks(heap.home, heap.blocks().collect())?;
        }
        self.finish_returns(true)
    }

    /// Runs `ask_driver` while no block comes or goes, and gives the bytes that the program has freed on a device and
    /// the driver does not count as free.
    pub fn freed_but_held(
        &'static self,
        ordinal: usize,
        ask_driver: impl FnOnce() -> CudaResult<()>,
    ) -> CudaResult<usize> {
        let (home, started) = (Home::Device(ordinal), Instant::now());
        let _mapping = self.memory.mapping.lock();
        while !self.memory.books.lock().returning.is_empty() && started.elapsed() < RETURN_PATIENCE
        {
            self.poll().and_then(|()| self.finish_returns(false))?;
            std::thread::sleep(Duration::from_micros(100));
        }
        ask_driver()?;
        let mut books = self.memory.books.lock();
        books.recycle_all();
        let heap_here = |name| books.heaps.get(&name).filter(|heap| heap.home == home);
        let spare =
            books.heaps.values().filter(|heap| heap.home == home).map(|heap| heap.spare_bytes());
        let quarantined = books.quarantine.iter().filter_map(|freed| {
            heap_here(freed.heap)
                .filter(|heap| heap.has_own_block(freed.bytes))
                .map(|heap| heap.block_for(freed.bytes))
        });
        let returning = books
            .returning
            .iter()
            .filter(|returning| returning.home == home)
            .flat_map(|returning| &returning.blocks)
            .map(|block| block.bytes);
        Ok(spare.chain(quarantined).chain(returning).sum())
    }

    /// Lets a device use a heap's present and future blocks.
    pub fn admit_peer(&'static self, heap: Id, ordinal: usize) -> CudaResult<()> {
        self.change_peers(heap, ordinal, |peers| peers.push(ordinal))
    }

    /// Undoes one [`Self::admit_peer`].
    pub fn revoke_peer(&'static self, heap: Id, ordinal: usize) -> CudaResult<()> {
        self.change_peers(heap, ordinal, |peers| {
            _ = peers.iter().position(|&peer| peer == ordinal).map(|index| peers.remove(index))
        })
    }

    fn change_peers(
        &'static self,
        name: Id,
        ordinal: usize,
        change: impl FnOnce(&mut Vec<usize>),
    ) -> CudaResult<()> {
        let _mapping = self.memory.mapping.lock();
        let (home, mut peers, ranges) = self.memory.with_heap(name, |heap| {
            (
                heap.home,
                heap.peers.clone(),
                heap.blocks().map(|block| (block.address, block.bytes)).collect(),
            )
        })?;
        let had_access = peers.contains(&ordinal);
        change(&mut peers);
        // Every device reaches pinned memory.
        if home != Home::Host && peers.contains(&ordinal) != had_access {
            let flags = if had_access {
                CU_MEM_ACCESS_FLAGS_PROT_NONE
            } else {
                CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            };
            let user = &self.devices()[ordinal];
            user.part.ask(SetAccess { ranges, access: vec![(user.number, flags)] })?;
        }
        self.memory.with_heap(name, |heap| heap.peers = peers)
    }
}
