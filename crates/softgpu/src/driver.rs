//! The state that `cuInit` creates: the visible devices and the tables of everything made on them.
//!
//! It is never dropped, so a process can exit while its kernels run.
//!
//! Locks are taken in this order: a device's primary context, a library's modules, a module's
//! functions, `moving`, the memory map, a pool, the accounts. A context's list of streams and a stream's
//! queue are held only briefly, and alone but for the checker's locks.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};

use gpupool_api::export::say;
use gpupool_api::*;
use gpupool_jit::DiskCache;
use parking_lot::{Mutex, RwLock};

use crate::accounts::{Accounts, Bank, Charge};
use crate::activity::Activity;
use crate::check::Checker;
use crate::config::{Config, host_memory};
use crate::context::Context;
use crate::engine::{Engine, in_host_function};
use crate::green::{Description, Green};
use crate::handles::{Table, mint};
use crate::memory::{Location, MemoryMap, Physical};
use crate::mig::{self, Unit};
use crate::model::{COPY_ENGINES, Model};
use crate::module::{Function, Kernel, Library, Module};
use crate::pacer::Pacer;
use crate::pages::Pages;
use crate::peer_links::PeerLinks;
use crate::pool::{Pool, PoolChoice};
use crate::stream::{Event, Stream};
use crate::watch::Watch;
use crate::words::Words;

pub struct Driver {
    pub config: Config,
    pub accounts: Arc<Accounts>,
    /// Keeps this process's pinned memory within what the host has.
    pinned: (Arc<Accounts>, Bank),
    pub watch: Watch,
    pub check: Option<&'static Checker>,
    pub cache: Option<DiskCache>,
    pub devices: Vec<Device>,
    pub memory: RwLock<MemoryMap>,
    /// Shared by whatever touches memory and is not a kernel, so that an export can move it.
    pub moving: RwLock<()>,
    pub words: Words,
    pub peer_links: Option<PeerLinks>,
    /// For `CU_MEM_LOCATION_TYPE_HOST`, and for the host's one NUMA node.
    pub host_pools: [PoolChoice; 2],
    pub contexts: Table<Context>,
    pub greens: Table<Green>,
    pub descriptions: Table<Description>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub libraries: Table<Library>,
    pub kernels: Table<Kernel>,
    pub links: Table<crate::calls::Link>,
    pub pools: Table<Pool>,
    pub physical: Table<Physical>,
}

pub struct Device {
    /// Its place among this process's devices.
    pub ordinal: CUdevice,
    /// Its place in the configuration.
    pub index: usize,
    /// These four are a MIG instance's own, where the device is one.
    pub name: String,
    pub uuid: [u8; 16],
    pub multiprocessors: u32,
    pub bank: Bank,
    pub pacer: Pacer,
    /// Once set, it stays set.
    pub lost: AtomicBool,
    /// The primary context keeps this handle through resets.
    pub primary_handle: CUcontext,
    pub primary: Mutex<Primary>,
    pub engines: [Engine; COPY_ENGINES],
    /// Runs the math library's work.
    pub routines: Engine,
    pub pools: PoolChoice,
}

impl Device {
    #[inline]
    pub fn check(&self) -> CudaResult<()> {
        if self.lost.load(Ordering::Relaxed) { Err(CudaError::DEVICE_UNAVAILABLE) } else { Ok(()) }
    }
}

#[derive(Default)]
pub struct Primary {
    pub retained: u64,
    pub flags: CUctx_flags,
}

static DRIVER: OnceLock<CudaResult<Driver>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);
static ACCOUNTS_DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);

/// The way in for every call. It takes no lock after `fork`, when any may be held for ever.
#[inline]
pub fn driver() -> CudaResult<&'static Driver> {
    match DRIVER.get() {
        Some(Ok(_)) if in_host_function() => Err(CudaError::NOT_PERMITTED),
        Some(Ok(driver)) if !FORKED.load(Ordering::Relaxed) => {
            driver.watch.rouse(driver);
            Ok(driver)
        }
        _ => Err(CudaError::NOT_INITIALIZED),
    }
}

pub fn init() -> CudaResult<()> {
    if FORKED.load(Ordering::Relaxed) {
        return Err(CudaError::NOT_INITIALIZED);
    }
    DRIVER.get_or_init(Driver::new).as_ref().map(drop).map_err(|error| *error)
}

extern "C" fn in_forked_child() {
    FORKED.store(true, Ordering::Relaxed);
    let descriptor = ACCOUNTS_DESCRIPTOR.swap(-1, Ordering::Relaxed);
    if descriptor >= 0 {
        // SAFETY: its owner is never dropped, and is out of reach now that `FORKED` is set.
        unsafe { libc::close(descriptor) };
    }
}

impl Driver {
    fn new() -> CudaResult<Self> {
        // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
        if unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) } != 0 {
            return Err(CudaError::OUT_OF_MEMORY);
        }
        let no_device = |cause: String| {
            say(&cause);
            CudaError::NO_DEVICE
        };
        let config = Config::from_env().map_err(no_device)?;
        let accounts = Accounts::open(config.file("accounts").as_deref(), config.devices)
            .map_err(no_device)?;
        let units = mig::open_visible(&config, &accounts).map_err(no_device)?;
        if units.is_empty() {
            return Err(CudaError::NO_DEVICE);
        }
        let activity = &*Box::leak(Box::new(Activity::open(&config)?));
        let pools = Table::default();
        let device = |(ordinal, unit): (CUdevice, Unit)| Device {
            ordinal,
            index: unit.bank.device,
            pacer: Pacer::new(&config, activity.device(unit.bank.device), &unit),
            name: unit.name,
            uuid: unit.uuid,
            multiprocessors: unit.multiprocessors,
            bank: unit.bank,
            lost: AtomicBool::new(false),
            primary_handle: CUcontext(mint()),
            primary: Mutex::default(),
            engines: std::array::from_fn(|_| Engine::new("soft-copy")),
            routines: Engine::new("soft-math"),
            pools: PoolChoice::new(
                &pools,
                CUmemLocation::device(ordinal),
                Location::Device(ordinal),
            ),
        };
        let devices: Vec<_> = (0..).zip(units).map(device).collect();
        let host_pools = [CU_MEM_LOCATION_TYPE_HOST, CU_MEM_LOCATION_TYPE_HOST_NUMA]
            .map(|r#type| PoolChoice::new(&pools, CUmemLocation { r#type, id: 0 }, Location::Host));
        let pinned = (Accounts::open(None, 1).map_err(no_device)?, Bank::whole(0, host_memory()));
        let watch = Watch::start(&config, || DRIVER.wait().as_ref().ok())?;
        ACCOUNTS_DESCRIPTOR.store(accounts.descriptor().unwrap_or(-1), Ordering::Relaxed);
        Ok(Self {
            peer_links: PeerLinks::open(&config, activity),
            check: config.check.map(|seed| Checker::start(&config, seed)).transpose()?,
            memory: RwLock::new(MemoryMap::new(config.check.is_some())),
            config,
            accounts,
            pinned,
            watch,
            cache: DiskCache::from_env(),
            devices,
            moving: RwLock::default(),
            words: Words::new(activity.bell()),
            host_pools,
            contexts: Table::default(),
            greens: Table::default(),
            descriptions: Table::default(),
            streams: Table::default(),
            events: Table::default(),
            modules: Table::default(),
            functions: Table::default(),
            libraries: Table::default(),
            kernels: Table::default(),
            links: Table::default(),
            pools,
            physical: Table::default(),
        })
    }

    pub fn model(&self) -> &'static Model {
        self.config.model
    }

    /// Fills new memory, if it is not to read as zeros.
    pub fn soil(&self, pages: &Pages) {
        if self.check.is_some() {
            pages.poison();
        } else if self.config.dirty {
            pages.soil();
        }
    }

    /// Lets all queued work run, before a wait on another process that may need some of it.
    pub fn release_work(&self) {
        self.check.iter().for_each(|check| check.gate.flush(check.order.serial()));
    }

    pub fn device(&self, ordinal: CUdevice) -> CudaResult<&Device> {
        usize::try_from(ordinal)
            .ok()
            .and_then(|index| self.devices.get(index))
            .ok_or(CudaError::INVALID_DEVICE)
    }

    pub fn location(&self, location: CUmemLocation) -> CudaResult<Location> {
        match (location.r#type, location.id) {
            (CU_MEM_LOCATION_TYPE_DEVICE, id) => Ok(Location::Device(self.device(id)?.ordinal)),
            (CU_MEM_LOCATION_TYPE_HOST, _) | (CU_MEM_LOCATION_TYPE_HOST_NUMA, 0) => {
                Ok(Location::Host)
            }
            _ => Err(CudaError::INVALID_VALUE),
        }
    }

    pub fn charge(&self, location: Location, bytes: u64) -> CudaResult<Charge> {
        let charge = match location {
            Location::Device(ordinal) => {
                let device = self.device(ordinal)?;
                device.check()?;
                self.accounts.charge(&device.bank, bytes)
            }
            Location::Host => self.pinned.0.charge(&self.pinned.1, bytes),
        };
        charge.ok_or(CudaError::OUT_OF_MEMORY)
    }

    /// A context that exists, though it may have faulted. A green context gives its primary context.
    pub fn context(&self, handle: CUcontext) -> CudaResult<Arc<Context>> {
        if let Some(green) = Green::behind(self, handle) {
            return Ok(green.context.clone());
        }
        self.contexts.get(handle.0).map_err(|_| {
            if self.is_primary(handle) {
                CudaError::CONTEXT_IS_DESTROYED
            } else {
                CudaError::INVALID_CONTEXT
            }
        })
    }

    pub fn is_primary(&self, handle: CUcontext) -> bool {
        self.devices.iter().any(|device| device.primary_handle == handle)
    }

    /// Frees regions that the memory map has retired, once the work queued so far is done with
    /// them.
    pub fn free(&self, retired: Vec<crate::memory::Retired>) {
        for region in retired {
            self.drain(&region.seen_by);
            // A routine may take hold of it until it is removed.
            let removed = loop {
                region.wait_for_copies();
                let mut map = self.memory.write();
                if !region.is_lent() {
                    break map.remove(&region);
                }
            };
            drop(removed);
        }
    }

    /// Waits for the work queued so far in each of these contexts that still exists.
    pub fn drain(&self, contexts: &[CUcontext]) {
        for context in contexts.iter().filter_map(|&handle| self.context(handle).ok()) {
            context.drain();
        }
    }
}
