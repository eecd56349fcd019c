//! Every range of addresses that the driver knows, and which contexts' kernels may reach it.

mod access;
mod exports;
mod graves;

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use gpupool_api::managed::Advice;
use gpupool_api::*;
use gpupool_jit::{Access, AddressSpace};
use parking_lot::{Condvar, Mutex};

pub use self::access::{Grants, Location, access_flags};
use self::graves::Graves;
use crate::accounts::Charge;
use crate::driver::Driver;
use crate::handles::mint;
use crate::pages::Pages;
use crate::pool::{Pool, PoolCharge};
use crate::share::{Foreign, SharedFile};

/// CUDA aligns allocations to this, and compilers read whole aligned words, so kernels may reach up
/// to the next multiple.
const ALIGNMENT: u64 = 256;

/// The meter of host memory. That of a device's is its place in the configuration.
pub const HOST_METER: usize = usize::MAX;

/// What `cuMemCreate` makes. It lives while it has a handle or a mapping.
pub struct Physical {
    pub handle: usize,
    /// One for its creation and one for each retain, less one for each release. Changed under the
    /// memory map's lock.
    pub references: AtomicUsize,
    /// The type and id of its location, as the program gave them.
    pub named: CUmemLocation,
    pub handle_types: CUmemAllocationHandleType,
    pub location: Location,
    pub pages: Pages,
    /// What is behind the pages, once it has been exported or if it was imported.
    pub file: OnceLock<SharedFile>,
    pub foreign: Option<Foreign>,
    /// Only the process that made it pays.
    pub _charge: Option<Charge>,
}

pub enum Kind {
    /// From `cuMemAlloc`.
    Plain,
    /// Another process's plain allocation, which has been opened so many times.
    Imported {
        key: u64,
        references: u64,
    },
    /// A module's variable, which its kernels have this access to.
    Variable(Access),
    /// From `cuMemAllocManaged`.
    Managed(Arc<Advice>),
    ManagedVariable(Arc<Advice>),
    /// From `cuMemHostAlloc`, with these flags.
    Pinned(c_uint),
    /// From `cuMemHostRegister`, with these flags.
    Registered(c_uint),
    Pooled(Arc<Pool>),
    Mapped(Arc<Physical>, Grants),
}

impl Kind {
    /// `None` unless it is managed.
    pub fn advice(&self) -> Option<&Arc<Advice>> {
        match self {
            Self::Managed(advice) | Self::ManagedVariable(advice) => Some(advice),
            _ => None,
        }
    }
}

/// The context that a region was made in, and goes away with.
#[derive(Clone, Copy)]
pub struct Owner {
    pub context: CUcontext,
    pub device: CUdevice,
}

pub struct Region {
    pub start: u64,
    pub len: u64,
    pub id: usize,
    pub kind: Kind,
    pub location: Location,
    pub owner: Option<Owner>,
    pub foreign: Option<Foreign>,
    pub charge: Option<Charge>,
    pub pool_charge: Option<PoolCharge>,
    backing: Arc<Backing>,
    /// The program has freed it, and only work queued before that can still use it.
    retired: bool,
    /// Kernels may not reach the padding after it.
    is_exact: bool,
    /// The address spaces that it is mapped in.
    shown: Vec<(CUcontext, Access)>,
}

struct Backing {
    /// `None` where the pages are the program's, or a reservation's.
    pages: Option<Pages>,
    /// What is behind the pages, once they have been exported.
    file: OnceLock<SharedFile>,
    copies: Mutex<usize>,
    unused: Condvar,
}

/// Keeps a region's bytes in place for one queued copy or fill.
pub struct Hold(Arc<Backing>);

/// A region between its being freed and its removal.
pub struct Retired {
    start: u64,
    len: u64,
    id: usize,
    backing: Arc<Backing>,
    /// The contexts whose kernels may be using it.
    pub seen_by: Vec<CUcontext>,
}

/// A context, as far as memory is concerned.
pub struct Viewer {
    pub context: CUcontext,
    pub device: CUdevice,
    pub space: AddressSpace,
    /// The contexts whose plain allocations it may reach.
    pub peers: Vec<CUcontext>,
    /// Whether its kernels pay for the host memory that they touch.
    pub meters_host: bool,
    /// If they pay for their peers' too, each device's place in the configuration.
    pub metered_devices: Option<Vec<usize>>,
}

#[derive(Default)]
pub struct MemoryMap {
    regions: BTreeMap<u64, Region>,
    pub reservations: BTreeMap<u64, Pages>,
    viewers: Vec<Viewer>,
    /// Only where programs are checked.
    graves: Option<Graves>,
}

impl Region {
    /// A region of `len` bytes in pages of its own.
    pub fn allocate(len: u64, alignment: u64, kind: Kind, location: Location) -> CudaResult<Self> {
        let pages = Pages::private(len, alignment)?;
        if location != Location::Host {
            pages.keep_from_children();
        }
        Ok(Self::adopt(pages, len, kind, location))
    }

    /// A region at the start of some pages, which are at least `len` long.
    pub fn adopt(pages: Pages, len: u64, kind: Kind, location: Location) -> Self {
        Self::new(pages.start, len, kind, location, Some(pages))
    }

    /// A region in pages that something else owns.
    ///
    /// # Safety
    /// The bytes stay usable as `kind` allows, from when the region is inserted until it is
    /// removed.
    pub unsafe fn borrow(start: u64, len: u64, kind: Kind, location: Location) -> Self {
        Self::new(start, len, kind, location, None)
    }

    fn new(start: u64, len: u64, kind: Kind, location: Location, pages: Option<Pages>) -> Self {
        let (file, copies, unused) = Default::default();
        let backing = Arc::new(Backing { pages, file, copies, unused });
        let (id, owner, charge, pool_charge, shown) = (mint(), None, None, None, Vec::new());
        Self {
            start,
            len,
            id,
            kind,
            location,
            owner,
            foreign: None,
            charge,
            pool_charge,
            backing,
            retired: false,
            is_exact: false,
            shown,
        }
    }

    /// Fills new pages of its own, if they are not to read as zeros.
    pub fn soil(&self, driver: &Driver) {
        self.backing.pages.iter().for_each(|pages| driver.soil(pages));
    }

    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    /// What a context's kernels may do with it.
    pub fn access(&self, context: CUcontext) -> Option<Access> {
        self.shown.iter().find(|shown| shown.0 == context).map(|shown| shown.1)
    }

    fn access_due(&self, viewer: &Viewer) -> Option<Access> {
        let near = self.owner.is_some_and(|owner| {
            owner.context == viewer.context || viewer.peers.contains(&owner.context)
        });
        match &self.kind {
            Kind::Plain | Kind::Imported { .. } => near.then_some(Access::ReadWrite),
            Kind::Variable(access) => near.then_some(*access),
            Kind::Registered(flags) if flags & CU_MEMHOSTREGISTER_READ_ONLY != 0 => {
                Some(Access::Read)
            }
            Kind::Pinned(_) | Kind::Registered(_) | Kind::Managed(_) | Kind::ManagedVariable(_) => {
                Some(Access::ReadWrite)
            }
            Kind::Pooled(pool) => pool.state.lock().grants.get(Location::Device(viewer.device)),
            Kind::Mapped(_, grants) => grants.get(Location::Device(viewer.device)),
        }
    }

    /// The place in the configuration of the device that holds it, given those of the visible ones.
    pub fn holder(&self, place: impl FnOnce(usize) -> usize) -> Option<usize> {
        let Location::Device(ordinal) = self.location else { return None };
        self.foreign.map_or_else(|| Some(place(ordinal.cast_unsigned() as usize)), |it| it.device)
    }

    fn meter(&self, viewer: &Viewer) -> Option<usize> {
        if self.location == Location::Host {
            return viewer.meters_host.then_some(HOST_METER);
        }
        let places = viewer.metered_devices.as_ref()?;
        let own = places[viewer.device.cast_unsigned() as usize];
        self.holder(|ordinal| places[ordinal]).filter(|&holder| holder != own)
    }

    fn kernel_len(&self) -> u64 {
        if self.backing.pages.is_some() && !self.is_exact {
            self.len.next_multiple_of(ALIGNMENT)
        } else {
            self.len
        }
    }

    /// Makes each viewer's address space show it with the access that `due` gives.
    fn reconcile(&mut self, viewers: &[Viewer], due: impl Fn(&Self, &Viewer) -> Option<Access>) {
        let mut shown = Vec::new();
        for viewer in viewers {
            let (before, after) = (self.access(viewer.context), due(self, viewer));
            if before.is_some() && before != after {
                viewer.space.unmap(self.start, self.kernel_len());
            }
            let (start, len) = (self.start, self.kernel_len());
            // SAFETY: a region leaves the map only through `remove`, which unmaps it from every
            // viewer first.
            let map = |access| unsafe {
                match self.meter(viewer) {
                    Some(meter) => viewer.space.map_metered(start, len, access, meter).is_ok(),
                    None => viewer.space.map(start, len, access).is_ok(),
                }
            };
            shown.extend(
                after
                    .filter(|&access| before == after || map(access))
                    .map(|access| (viewer.context, access)),
            );
        }
        self.shown = shown;
    }

    fn retire(&mut self) -> Retired {
        self.retired = true;
        let seen_by = self.shown.iter().map(|shown| shown.0).collect();
        Retired {
            start: self.start,
            len: self.len,
            id: self.id,
            backing: self.backing.clone(),
            seen_by,
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut copies = self.0.copies.lock();
        *copies -= 1;
        if *copies == 0 {
            self.0.unused.notify_all();
        }
    }
}

impl Retired {
    pub fn range(&self) -> std::ops::Range<u64> {
        self.start..self.start + self.len
    }

    /// Whether something holds pages that will go when it is removed.
    pub fn is_lent(&self) -> bool {
        self.backing.pages.is_none() && *self.backing.copies.lock() > 0
    }

    /// Waits until no queued copy can touch borrowed pages. A copy keeps a region's own pages alive
    /// by itself.
    pub fn wait_for_copies(&self) {
        if self.backing.pages.is_none() {
            self.backing.unused.wait_while(&mut self.backing.copies.lock(), |copies| *copies > 0);
        }
    }
}

impl MemoryMap {
    pub fn new(is_checked: bool) -> Self {
        Self { graves: is_checked.then(Graves::default), ..Self::default() }
    }

    /// Adds a region that overlaps no other, and gives its address.
    pub fn insert(&mut self, mut region: Region) -> CudaResult<u64> {
        if self.overlapping(region.start, region.len).is_some() {
            // The program unmapped memory that it had registered, and the host has handed the
            // addresses out again.
            export::say_once(
                "new memory overlaps a range that is still registered with cuMemHostRegister",
            );
            return Err(CudaError::OUT_OF_MEMORY);
        }
        region.is_exact = self.graves.is_some();
        region.reconcile(&self.viewers, Region::access_due);
        Ok(self.regions.entry(region.start).or_insert(region).start)
    }

    /// The region that holds `address`, unless it has been freed.
    pub fn find(&self, address: u64) -> Option<&Region> {
        self.overlapping(address, 1).filter(|region| !region.retired)
    }

    /// The last region, freed or not, with a byte in the range.
    pub fn overlapping(&self, start: u64, len: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..start.saturating_add(len)).next_back()?;
        (region.end() > start).then_some(region)
    }

    /// The last reservation with a byte in the range.
    pub fn reservation(&self, start: u64, len: u64) -> Option<&Pages> {
        let (_, pages) = self.reservations.range(..start.saturating_add(len)).next_back()?;
        (pages.start + pages.len > start).then_some(pages)
    }

    /// Whether an address is the driver's in any way, and so cannot be the program's pageable
    /// memory.
    pub fn claims(&self, address: u64) -> bool {
        let before = self
            .regions
            .range(..=address)
            .next_back()
            .and_then(|(_, region)| region.backing.pages.as_ref());
        before.is_some_and(|pages| address < pages.start + pages.len)
            || self.reservation(address, 1).is_some()
            || self.graves.as_ref().is_some_and(|graves| graves.name_at(address).is_some())
    }

    /// The addresses of the mappings that make up exactly this range.
    pub fn whole_mappings(&self, start: u64, len: u64) -> CudaResult<Vec<u64>> {
        let end = start.checked_add(len).filter(|_| len > 0).ok_or(CudaError::INVALID_VALUE)?;
        let (mut starts, mut next) = (Vec::new(), start);
        while next < end {
            let region = self.find(next).filter(|region| matches!(region.kind, Kind::Mapped(..)));
            let region = region.filter(|region| region.start == next && region.end() <= end);
            starts.push(next);
            next = region.ok_or(CudaError::INVALID_VALUE)?.end();
        }
        Ok(starts)
    }

    /// Checks that a copy may touch a range, holds it in place, and says where it is.
    ///
    /// The range lies in one region, or in adjacent mappings. Those must allow `device`, where one
    /// is given.
    pub fn hold(
        &self,
        (start, len): (u64, u64),
        need: Access,
        device: Option<CUdevice>,
        holds: &mut Vec<Hold>,
    ) -> CudaResult<Location> {
        let end = start.checked_add(len).ok_or(CudaError::INVALID_VALUE)?;
        let mut next = start;
        loop {
            let region = self.find(next).ok_or(CudaError::INVALID_VALUE)?;
            let allowed = match (&region.kind, device) {
                (Kind::Mapped(_, grants), Some(device)) => grants.get(Location::Device(device)),
                (Kind::Mapped(..), None) => Some(Access::ReadWrite),
                _ if next != start || region.end() < end => None,
                (Kind::Registered(flags), _) if flags & CU_MEMHOSTREGISTER_READ_ONLY != 0 => {
                    Some(Access::Read)
                }
                _ => Some(Access::ReadWrite),
            };
            if allowed != Some(need) && allowed != Some(Access::ReadWrite) {
                return Err(CudaError::INVALID_VALUE);
            }
            *region.backing.copies.lock() += 1;
            holds.push(Hold(region.backing.clone()));
            next = region.end();
            if next >= end {
                return Ok(region.location);
            }
        }
    }

    /// Changes the region that starts at `start`, and then who may reach it.
    pub fn change(&mut self, start: u64, change: impl FnOnce(&mut Region)) {
        if let Some(region) = self.regions.get_mut(&start) {
            change(region);
            region.reconcile(&self.viewers, Region::access_due);
        }
    }

    /// Follows a change to a viewer or to a pool's grants.
    pub fn refresh(&mut self) {
        self.regions
            .values_mut()
            .for_each(|region| region.reconcile(&self.viewers, Region::access_due));
    }

    /// Frees the region that starts at `start`, as far as later calls can tell, if it is of a kind
    /// that `frees` takes.
    pub fn retire(&mut self, start: u64, frees: impl FnOnce(&Kind) -> bool) -> Option<Retired> {
        self.regions
            .get_mut(&start)
            .filter(|region| !region.retired && frees(&region.kind))
            .map(Region::retire)
    }

    /// Takes a region from every kernel. Dropping the result returns its memory, which is best done
    /// outside the lock.
    pub fn remove(&mut self, retired: &Retired) -> Option<Region> {
        self.regions.get(&retired.start).filter(|region| region.id == retired.id)?;
        let mut region = self.regions.remove(&retired.start)?;
        region.reconcile(&self.viewers, |_, _| None);
        if matches!(region.kind, Kind::Mapped(..)) {
            // SAFETY: a reservation outlives its mappings, and `Driver::free` has waited for this
            // one's copies.
            unsafe { Pages::hide(region.start, region.len) };
        }
        self.graves.iter_mut().for_each(|graves| graves.bury(&region));
        Some(region)
    }

    pub fn add_viewer(&mut self, viewer: Viewer) {
        self.viewers.push(viewer);
        self.refresh();
    }

    /// Forgets a context whose kernels have all ended, and retires what it owned.
    pub fn remove_viewer(&mut self, context: CUcontext) -> Vec<Retired> {
        self.viewers.retain(|viewer| viewer.context != context);
        self.viewers.iter_mut().for_each(|viewer| viewer.peers.retain(|&peer| peer != context));
        self.refresh();
        let owned = self
            .regions
            .values_mut()
            .filter(|region| region.owner.is_some_and(|owner| owner.context == context));
        owned.map(|region| Retired { seen_by: Vec::new(), ..region.retire() }).collect()
    }

    /// Lets a context reach a peer's plain allocations, or stops it. Returns whether that is a
    /// change.
    pub fn set_peer(&mut self, context: CUcontext, peer: CUcontext, enabled: bool) -> bool {
        let viewer = self.viewers.iter_mut().find(|viewer| viewer.context == context);
        let Some(viewer) = viewer.filter(|viewer| viewer.peers.contains(&peer) != enabled) else {
            return false;
        };
        viewer.peers.retain(|&other| other != peer);
        viewer.peers.extend(enabled.then_some(peer));
        self.refresh();
        true
    }

    pub fn contexts_on(&self, device: CUdevice) -> impl Iterator<Item = CUcontext> {
        self.viewers
            .iter()
            .filter(move |viewer| viewer.device == device)
            .map(|viewer| viewer.context)
    }
}

#[cfg(test)]
mod tests;
