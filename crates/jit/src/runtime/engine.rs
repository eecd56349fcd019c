//! One thread's turn at one grid: the context that machine code runs in, and its requests.

use std::ops::Range;
use std::ptr;

use parking_lot::RwLockReadGuard;

use super::context::{address_of, address_of_mut};
use super::pool::{self, Overrun};
use super::{Context, Coordinates, GridState, MAX_CARRIED, MAX_THREADS, Record, Window};
use crate::artifact::{Region, Request, Service};
use crate::{Fault, FaultKind, Touch, routines};

/// How long a grid keeps a core while others wait, in nanoseconds.
const TURN: u64 = 1_000_000;
/// How long past its turn a loop may go before other grids get a thread of their own.
const OVERRUN: u64 = 4 * TURN;
/// Threads through a segment, or round a loop, between looks at the clock.
const FUEL: i64 = 1 << 16;
/// What a trip through the scheduler costs in fuel.
const DISPATCH_FUEL: i64 = 16;

/// The grid has faulted or been cancelled.
pub struct Stopped;

/// Arrays that a thread of the pool keeps from turn to turn.
#[derive(Default)]
pub struct Tables {
    block_size: [u32; 3],
    coordinates: Vec<Coordinates>,
    windows: Vec<Window>,
    records: Vec<Record>,
    carried_out: Vec<[u64; MAX_CARRIED]>,
}

/// Machine code is given the address of this, and sees its first field.
#[repr(C)]
pub struct Engine<'a> {
    pub context: Context,
    pub grid: &'a GridState,
    /// The running block's clock.
    pub clock: u64,
    tables: &'a mut Tables,
    /// Keeps the windows valid.
    pin: RwLockReadGuard<'a, u64>,
    turn_ends: u64,
    preempted: bool,
    overrun: Option<Overrun>,
}

impl<'a> Engine<'a> {
    pub fn new(grid: &'a GridState, tables: &'a mut Tables) -> Self {
        let (code, artifact) = (&grid.code, &grid.code.artifact);
        if tables.block_size != grid.block_size {
            tables.block_size = grid.block_size;
            tables.coordinates.clear();
            tables.coordinates.extend(Coordinates::of_block(grid.block_size));
        }
        tables.windows.clear();
        tables.windows.resize(artifact.requests.len(), Window::default());
        tables.records.resize(MAX_THREADS as usize, Record::default());
        tables.carried_out.resize(code.max_exits, [0; MAX_CARRIED]);
        let context = Context {
            grid_size: grid.size,
            block_size: grid.block_size,
            dynamic_shared_bytes: grid.dynamic_shared_bytes,
            multiprocessors: grid.multiprocessors,
            grid_id: grid.id,
            shared_bytes: grid.shared_bytes,
            local_bytes: artifact.stack_bytes,
            parameters: grid.parameters().start,
            variables: address_of(&grid.target.variables),
            workspace: grid.workspace().start,
            routines: address_of(&artifact.routines),
            compute: (routines::compute as *const ()).expose_provenance() as u64,
            service: (service as *const ()).expose_provenance() as u64,
            service_stub: code.address(artifact.service_stub),
            coordinates: address_of(&tables.coordinates),
            windows: address_of_mut(&mut tables.windows),
            records: address_of_mut(&mut tables.records),
            carried_out: address_of_mut(&mut tables.carried_out),
            fuel: FUEL,
            ..Context::default()
        };
        let (pin, turn_ends) = (grid.target.space.pin(), pool::now() + TURN);
        Self { context, grid, clock: 0, tables, pin, turn_ends, preempted: false, overrun: None }
    }

    /// Windows of generic accesses may lie in a block's memory, and so end with it.
    pub fn enter_block(&mut self, shared: u64, local: u64, clock: u64) {
        if (shared, local) != (self.context.shared, self.context.local) {
            self.tables.windows.fill(Window::default());
        }
        (self.context.shared, self.context.local, self.clock) = (shared, local, clock);
    }

    /// The running block's time, which never goes back.
    pub fn now(&mut self) -> u64 {
        self.clock = self.clock.max(self.grid.clock.now());
        self.clock
    }

    /// Runs threads through a segment, and gives the exits that they took.
    ///
    /// # Safety
    /// The context's fields for the block and the group must describe live memory that is large
    /// enough for the segment's function, and `threads` must be some of the block's, at least one.
    #[inline]
    pub unsafe fn run(
        &mut self,
        segment: usize,
        threads: Range<u32>,
    ) -> Result<&[Record], Stopped> {
        let code = &self.grid.code;
        self.context.fuel -= i64::from(threads.end - threads.start) + DISPATCH_FUEL;
        // SAFETY: `new` set the grid's fields, from what `self` borrows; the caller set the rest.
        let count = unsafe { code.run(segment, ptr::from_mut(self).cast(), threads) };
        if count == 0 { Err(Stopped) } else { Ok(&self.tables.records[..count]) }
    }

    pub fn carried_out(&self, exit: u32) -> &[u64; MAX_CARRIED] {
        &self.tables.carried_out[exit as usize]
    }

    #[inline]
    pub fn turn_is_over(&mut self) -> Result<bool, Stopped> {
        if self.context.fuel < 0 {
            self.refuel()?;
        }
        Ok(self.preempted)
    }

    fn refuel(&mut self) -> Result<(), Stopped> {
        self.context.fuel = FUEL;
        let unmappings = *self.pin;
        RwLockReadGuard::bump(&mut self.pin);
        if *self.pin != unmappings {
            self.tables.windows.fill(Window::default());
        }
        let now = pool::now();
        self.preempted = now > self.turn_ends;
        if now > self.turn_ends + OVERRUN {
            self.overrun.get_or_insert_with(Overrun::begin).relieve();
        }
        if self.grid.is_stopped() { Err(Stopped) } else { Ok(()) }
    }

    pub fn fault(&mut self, kind: FaultKind, thread: usize, address: u64, line: u32) -> Stopped {
        self.grid.stop(self.describe(kind, thread, address, line).into());
        Stopped
    }

    pub(super) fn describe(
        &self,
        kind: FaultKind,
        thread: usize,
        address: u64,
        line: u32,
    ) -> Fault {
        let Coordinates { x, y, z, .. } = self.tables.coordinates[thread];
        let (kernel, block) = (self.grid.kernel_name().to_owned(), self.context.block_index);
        Fault {
            kind,
            kernel,
            block,
            thread: [x, y, z].map(u32::from),
            address,
            line,
            origin: self.grid.origin_of(line),
            message: None,
        }
    }

    fn serve(
        &mut self,
        index: usize,
        threads: Range<usize>,
        a: u64,
        b: u64,
    ) -> Result<(), Stopped> {
        let Request { service, line } = self.grid.code.artifact.requests[index];
        match service {
            Service::Refuel => return self.refuel(),
            Service::System(call) => {
                self.context.reply = self.system_call(call, [a, b], threads.start, line)?;
            }
            Service::Witness { size, manner } => {
                if let Some(witness) = &self.grid.witness
                    && let Some((range, _)) = self.grid.target.space.find(a, false)
                {
                    let Coordinates { x, y, z, .. } = self.tables.coordinates[threads.start];
                    let (block, thread) = (self.context.block_index, [x, y, z].map(u32::from));
                    witness.see(&Touch {
                        address: a,
                        size,
                        manner,
                        range,
                        site: index,
                        line,
                        block,
                        thread,
                    });
                }
            }
            Service::Clock => self.context.reply = self.now(),
            Service::Fault(kind) => return Err(self.fault(kind, threads.start, a, line)),
            Service::Access { region, size, write } => {
                let (size, mut range, mut address) = (u64::from(size), 0..0, a);
                for thread in threads {
                    if !range.contains(&address) {
                        range = self.range_around(address, region, write).unwrap_or(0..0);
                    }
                    if !range.contains(&address) || range.end - address < size {
                        return Err(self.fault(FaultKind::IllegalAddress, thread, address, line));
                    } else if address % size != 0 {
                        return Err(self.fault(FaultKind::Misaligned, thread, address, line));
                    }
                    address = address.wrapping_add(b);
                }
                let base = range.start.next_multiple_of(size);
                self.tables.windows[index] = Window { base, count: (range.end - base) / size };
            }
        }
        Ok(())
    }

    pub(super) fn range_around(
        &self,
        address: u64,
        region: Region,
        write: bool,
    ) -> Option<Range<u64>> {
        let Context { shared, shared_bytes, local, local_bytes, .. } = self.context;
        if matches!(region, Region::Global | Region::Generic)
            && self.grid.workspace().contains(&address)
        {
            return Some(self.grid.workspace());
        }
        let global = || {
            let (range, meter) = self.grid.target.space.find(address, write)?;
            Some(match meter {
                Some(meter) => self.grid.meter.touch(meter, address, range, write),
                None => range,
            })
        };
        match region {
            Region::Shared => Some(0..shared_bytes),
            Region::Local => Some(0..local_bytes),
            Region::Global => global(),
            Region::Generic => {
                let locals = local..local + local_bytes * u64::from(self.grid.threads);
                let parameters = if write { 0..0 } else { self.grid.parameters() };
                let mut own = [shared..shared + shared_bytes, locals, parameters].into_iter();
                own.find(|range| range.contains(&address)).or_else(global)
            }
        }
    }
}

/// Where the service stub leads. `threads` has the first thread, and above bit 32 how many follow.
extern "C" fn service(engine: &mut Engine<'_>, request: usize, threads: usize, a: u64, b: u64) {
    let (first, further) = (threads & 0xffff_ffff, threads >> 32);
    if engine.serve(request, first..first + further + 1, a, b).is_err() {
        engine.context.stopped = 1;
    }
}
