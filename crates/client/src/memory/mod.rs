//! The one address space: allocating without a round trip, and freeing without a wait.
//!
//! A freed allocation is in quarantine until all work that was sent before it is done. Then it goes back to its heap,
//! and a heap's empty blocks, beyond a few, go back to the worker. A free waits only when it would hold up more than that.

mod blocks;
pub mod heap;
mod interprocess;
mod mirrors;
mod ranges;
mod regions;
mod space;
mod trespass;
mod variables;

pub use mirrors::Mirrors;
pub use regions::{Origin, Region, Regions};

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use gpupool_api::*;
use gpupool_wire::session::{Id, Keep, Work, addresses};
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::connection::IN_HOST_FUNCTION;
use crate::context::Context;
use crate::handles::{Handles, mint, size};
use crate::observer::Held;
use crate::part::Part;
use crate::session::Session;
use crate::stream::{Point, Stream};
use heap::Heap;

/// The size of a shared block of pinned memory.
const PINNED_UNIT: usize = 2 << 20;
const UPKEEP_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_UPKEEP_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Home {
    /// By ordinal.
    Device(usize),
    Host,
}

/// Memory from `cuMemCreate`.
pub struct Physical {
    pub id: Id,
    pub ordinal: usize,
    pub handle_types: u32,
    pub flags: [u8; 8],
    /// How many times the program has yet to release its handle.
    pub references: AtomicUsize,
    pub mappings: AtomicUsize,
    pub _held: Option<Arc<Held>>,
}

/// A memory pool's settings. Its heap has the same name.
pub struct Pool {
    pub id: Id,
    pub home: Home,
    pub is_default: bool,
    /// The values of the three reuse attributes and the release threshold, in that order.
    pub policies: Mutex<[u64; 4]>,
}

pub struct Memory {
    /// All but variables, which each part keeps.
    pub regions: Regions,
    pub pools: Handles<Pool>,
    pub physical: Handles<Physical>,
    /// The program's own reservations, with their sizes.
    pub reservations: Mutex<BTreeMap<u64, usize>>,
    pub default_host_pool: Id,
    /// The host pool that was set in place of the default, or 0.
    pub current_host_pool: AtomicU64,
    /// Shared by the threads that read or write pinned memory for a held stream.
    pub transferring: RwLock<()>,
    arenas: RwLock<Vec<(Home, Range<u64>)>>,
    /// Never held while sending or waiting.
    books: Mutex<Books>,
    /// Held while the worker's mappings change, so that access is granted to exactly the blocks that exist.
    mapping: Mutex<()>,
    interprocess: interprocess::Interprocess,
    variables: Mutex<Vec<variables::Variable>>,
    upkeep_wanted: AtomicBool,
    upkeep_running: AtomicBool,
}

#[derive(Default)]
struct Books {
    /// The addresses that no block has.
    unused: FxHashMap<Home, ranges::Ranges>,
    /// The blocks of devices that lie among pinned memory, because that is where they were offloaded to.
    stand_ins: FxHashSet<u64>,
    heaps: FxHashMap<Id, Heap>,
    quarantine: VecDeque<Freed>,
    returning: Vec<blocks::Returning>,
    /// The blocks of pinned memory that a worker shares, by address.
    shared: FxHashMap<u64, &'static Part>,
    /// The size of each block of managed memory, by address.
    managed: FxHashMap<u64, usize>,
}

struct Freed {
    heap: Id,
    address: u64,
    bytes: usize,
    until: Vec<Point>,
    /// The stream in whose order it was freed, and which may therefore use it again at once.
    stream: Option<Id>,
}

impl Freed {
    fn is_over(&self) -> bool {
        self.until.iter().all(Point::is_settled)
    }
}

impl Books {
    fn heap(&mut self, heap: Id) -> CudaResult<&mut Heap> {
        self.heaps.get_mut(&heap).ok_or(CudaError::INVALID_VALUE)
    }

    fn recycle(&mut self, freed: &Freed) {
        if let Some(heap) = self.heaps.get_mut(&freed.heap) {
            heap.quarantined -= heap.footprint(freed.bytes);
            heap.give(freed.address, freed.bytes);
        }
    }

    fn recycle_oldest(&mut self) {
        while let Some(freed) = self.quarantine.pop_front_if(|freed| freed.is_over()) {
            self.recycle(&freed);
        }
    }

    fn recycle_all(&mut self) {
        let (over, waiting) =
            std::mem::take(&mut self.quarantine).into_iter().partition(Freed::is_over);
        self.quarantine = waiting;
        VecDeque::iter(&over).for_each(|freed| self.recycle(freed));
    }

    /// Finds room without the worker, if there is any.
    fn take(&mut self, name: Id, bytes: usize, stream: Option<Id>) -> CudaResult<Option<u64>> {
        self.recycle_oldest();
        if let Some(address) = self.heap(name)?.take(bytes) {
            return Ok(Some(address));
        }
        self.recycle_all();
        let heap = self.heaps.get_mut(&name).ok_or(CudaError::INVALID_VALUE)?;
        let fits = |freed: &Freed| {
            (freed.heap, freed.stream) == (name, stream)
                && heap.footprint(freed.bytes) == heap.footprint(bytes)
        };
        match stream.and_then(|_| self.quarantine.iter().rposition(fits)) {
            Some(index) => {
                heap.quarantined -= heap.footprint(bytes);
                Ok(self.quarantine.remove(index).map(|freed| freed.address))
            }
            None => Ok(heap.take(bytes)),
        }
    }
}

impl Memory {
    pub fn new() -> Self {
        Self {
            regions: Default::default(),
            pools: Handles::default(),
            physical: Handles::default(),
            reservations: Mutex::default(),
            default_host_pool: mint(),
            current_host_pool: 0.into(),
            transferring: RwLock::default(),
            arenas: RwLock::default(),
            books: Mutex::default(),
            mapping: Mutex::default(),
            interprocess: Default::default(),
            variables: Mutex::default(),
            upkeep_wanted: false.into(),
            upkeep_running: false.into(),
        }
    }

    fn add_arena(&self, home: Home, range: Range<u64>) {
        self.books.lock().unused.entry(home).or_default().give(
            range.start,
            size(range.end - range.start),
            0,
        );
        self.arenas.write().push((home, range));
    }

    /// Whose range an address is in, whether or not anything is allocated there.
    pub fn home_of(&self, address: u64) -> Option<Home> {
        self.arenas.read().iter().find(|(_, range)| range.contains(&address)).map(|(home, _)| *home)
    }

    /// Whether the address is held for CUDA, and so cannot be the program's ordinary memory.
    pub fn is_reserved(&self, address: u64) -> bool {
        let in_reservation = |(start, bytes): (&u64, &usize)| size(address - start) < *bytes;
        self.home_of(address).is_some()
            || self.reservations.lock().range(..=address).next_back().is_some_and(in_reservation)
    }

    /// Works on a heap whose finished frees have been taken in.
    pub fn with_heap<T>(&self, heap: Id, work: impl FnOnce(&mut Heap) -> T) -> CudaResult<T> {
        let mut books = self.books.lock();
        books.recycle_all();
        books.heap(heap).map(work)
    }
}

impl Session {
    /// The worker that shares the pinned memory of a context or, with none, of a pool. Any other needs a mirror.
    fn sharer(&self, owner: Option<&Context>) -> Option<&'static Part> {
        owner.map(|context| context.part).or(self.only_part()).filter(|part| part.is_shared())
    }

    /// With several parts, the program's pinned allocations have a block each, so that any can be mirrored. That would
    /// cost a copy a round trip for each piece.
    pub fn open_bounce_heap(&self, pinned_heap: Id) -> Id {
        if self.only_part().is_some() {
            return pinned_heap;
        }
        let name = mint();
        self.memory.books.lock().heaps.insert(name, Heap::new(Home::Host, PINNED_UNIT, true));
        name
    }

    /// Mirrors are of whole blocks, so where there may be any, blocks are small and none is kept spare.
    pub fn open_managed_heap(&self, ordinal: usize) -> Id {
        let (name, is_shared) = (mint(), self.sharer(None).is_some());
        let mut heap =
            Heap::new(Home::Host, if is_shared { PINNED_UNIT } else { mirrors::UNIT }, true);
        (heap.payer, heap.is_frugal) =
            (Home::Device(ordinal), self.devices()[ordinal].facts.has_quota);
        if heap.is_frugal || !is_shared {
            heap.keep = 0;
        }
        self.memory.books.lock().heaps.insert(name, heap);
        name
    }

    /// Starts a heap, unless it has been started. `limit` bounds what it reserves.
    pub fn open_heap(&self, name: Id, home: Home, limit: Option<usize>) -> Id {
        let mut heap = match home {
            Home::Device(ordinal) => {
                Heap::new(home, self.devices()[ordinal].facts.granularity[0], true)
            }
            Home::Host if self.sharer(None).is_some() => Heap::new(home, PINNED_UNIT, true),
            Home::Host => Heap::new(home, mirrors::UNIT, false),
        };
        heap.limit = limit.unwrap_or(usize::MAX);
        if matches!(home, Home::Device(ordinal) if self.devices()[ordinal].facts.has_quota) {
            (heap.is_frugal, heap.keep) = (true, 0);
        }
        self.memory.books.lock().heaps.entry(name).or_insert(heap);
        name
    }

    /// Finds room for at least one byte. With a stream, the memory is for use in that stream's order.
    pub fn allocate(
        &'static self,
        heap: Id,
        bytes: usize,
        context: &Context,
        stream: Option<&Stream>,
    ) -> CudaResult<u64> {
        let (home, payer) = self.memory.books.lock().heap(heap).map(|it| (it.home, it.payer))?;
        let capacity = match home {
            Home::Device(ordinal) => self.devices()[ordinal].facts.memory_bytes,
            Home::Host => addresses::host_memory_bytes(),
        };
        if bytes > capacity {
            return Err(self.out_of_memory(payer));
        }
        let attempt = || {
            let taken =
                self.memory.books.lock().take(heap, bytes, stream.map(|stream| stream.id))?;
            taken.map_or_else(|| self.grow(heap, bytes, context), Ok)
        };
        let address = self.with_room(payer, attempt)?;
        self.memory.books.lock().heap(heap)?.used.add(bytes);
        Ok(address)
    }

    /// Frees an allocation after a stream's work or, with none, after all work so far.
    pub fn free(&'static self, region: &Region, stream: Option<&Arc<Stream>>) -> CudaResult<()> {
        let heap = region.heap().ok_or(CudaError::INVALID_VALUE)?;
        self.withdraw(region)?;
        if let Some(stream) = stream {
            // A mark of its own takes on the legacy stream's ordering, as the free does in CUDA.
            let until =
                self.mark(stream, |id| Work::Mark { id, keep: Keep::No }).into_iter().collect();
            // The program may touch host memory as soon as it has it, so that is never reused early.
            return self.quarantine(
                heap,
                region.address,
                region.bytes,
                until,
                (region.home != Home::Host).then_some(stream.id),
            );
        }
        self.quarantine(heap, region.address, region.bytes, self.fence_everything(), None)?;
        let holds_too_much = |heap: &mut Heap| heap.holds_too_much(region.bytes);
        let mut books = self.memory.books.lock();
        books.recycle_oldest();
        let must_wait = books.heap(heap).is_ok_and(holds_too_much) && !IN_HOST_FUNCTION.get();
        drop(books);
        // CUDA waits at every free. Put off, unmapping would also wait for kernels that the program launches next.
        if must_wait { self.give_back_everything(region.home) } else { Ok(()) }
    }

    pub fn quarantine(
        &'static self,
        heap: Id,
        address: u64,
        bytes: usize,
        until: Vec<Point>,
        stream: Option<Id>,
    ) -> CudaResult<()> {
        let mut books = self.memory.books.lock();
        let counts = books.heap(heap)?;
        counts.used.now -= bytes;
        counts.quarantined += counts.footprint(bytes);
        books.quarantine.push_back(Freed { heap, address, bytes, until, stream });
        drop(books);
        self.start_upkeep();
        Ok(())
    }

    /// Has a thread finish in the background what frees and mirrors have left to do, even if no call follows.
    pub fn start_upkeep(&'static self) {
        let Memory { upkeep_wanted: wanted, upkeep_running: running, .. } = &self.memory;
        wanted.store(true, Ordering::SeqCst);
        if running.swap(true, Ordering::SeqCst) {
            return;
        }
        self.aside(move || {
            let mut pause = UPKEEP_PAUSE;
            while wanted.swap(false, Ordering::SeqCst) {
                std::thread::sleep(pause);
                let started = Instant::now();
                let again =
                    self.poll().is_ok() && (self.give_back_surplus() | self.exchange_mirrors());
                wanted.fetch_or(again, Ordering::SeqCst);
                // Comparing large mirrors must not take much of a core.
                pause = (pause + pause / 4).min(LONGEST_UPKEEP_PAUSE).max(10 * started.elapsed());
            }
            running.store(false, Ordering::SeqCst);
            if wanted.load(Ordering::SeqCst) {
                self.start_upkeep();
            }
        });
    }
}
