//! A context: an address space, its streams, and the fault that ends them all.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gpupool_api::export::say;
use gpupool_api::*;
use gpupool_jit::{AddressSpace, Moment, System};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::accounts::Charge;
use crate::driver::{Device, Driver};
use crate::engine::Engine;
use crate::handles::mint;
use crate::memory::{Kind, Location, Owner, Region, Viewer};
use crate::stream::{Point, Stream};

/// What a context costs its device. Hardware takes hundreds of MiB, which a small software device
/// does not have.
const CONTEXT_BYTES: u64 = 8 << 20;

/// The defaults of the limits from `CU_LIMIT_STACK_SIZE` to `CU_LIMIT_PERSISTING_L2_CACHE_SIZE`.
const DEFAULT_LIMITS: [usize; 7] = [1024, 1 << 20, 8 << 20, 2, 2048, 64, 0];

const LONGEST_NAP: Duration = Duration::from_millis(20);

pub struct Context {
    pub driver: &'static Driver,
    pub device: &'static Device,
    pub handle: CUcontext,
    /// Unlike a primary context's handle, this changes with each reset.
    pub id: usize,
    pub flags: AtomicU32,
    pub cache_config: AtomicU32,
    pub limits: Mutex<[usize; DEFAULT_LIMITS.len()]>,
    pub space: AddressSpace,
    pub system: Arc<System>,
    pub host_functions: Engine,
    /// With `one_queue`, the last work of its own streams, and of each green context's. It is locked
    /// before a stream's queue.
    pub tails: Mutex<FxHashMap<CUgreenCtx, Point>>,
    fault: OnceLock<CudaError>,
    /// The legacy stream, then each other one that has a handle, a thread or work. Streams point
    /// back here, so destruction empties this.
    streams: RwLock<Vec<Arc<Stream>>>,
    charge: Mutex<Option<Charge>>,
}

impl Context {
    pub fn create(
        driver: &'static Driver,
        device: &'static Device,
        handle: CUcontext,
        flags: CUctx_flags,
    ) -> CudaResult<()> {
        let context = Arc::new(Self {
            driver,
            device,
            handle,
            id: mint(),
            flags: flags.into(),
            cache_config: CU_FUNC_CACHE_PREFER_NONE.into(),
            limits: Mutex::new(DEFAULT_LIMITS),
            space: AddressSpace::new(),
            system: crate::system::new(),
            host_functions: Engine::new("soft-host"),
            tails: Mutex::default(),
            fault: OnceLock::new(),
            streams: RwLock::default(),
            charge: Mutex::new(Some(
                driver.charge(Location::Device(device.ordinal), CONTEXT_BYTES)?,
            )),
        });
        context.streams.write().push(Stream::legacy(&context, None));
        let viewer = Viewer {
            context: handle,
            device: device.ordinal,
            space: context.space.clone(),
            peers: Vec::new(),
            meters_host: driver.config.host_link.is_some(),
            metered_devices: (driver.config.peer_link)
                .map(|_| driver.devices.iter().map(|it| it.index).collect()),
        };
        driver.memory.write().add_viewer(viewer);
        driver.contexts.insert(handle.0, context);
        Ok(())
    }

    /// Cancels a context's work, and frees all that was made in it. Does nothing if there is no
    /// such context.
    pub fn destroy(driver: &Driver, handle: CUcontext) {
        let Ok(context) = driver.contexts.remove(handle.0) else { return };
        driver.check.iter().for_each(|check| check.gate.settle(&context.unfinished(|_| true)));
        context.stop(CudaError::CONTEXT_IS_DESTROYED, None);
        context.drain();
        crate::graph::GRAPHS.forget_context(context.id as u64);
        context.streams.write().clear();
        context.tails.lock().clear();
        driver.streams.remove_where(|stream| stream.context.id == context.id);
        driver.events.remove_where(|event| event.context.id == context.id);
        driver.functions.remove_where(|function| function.context.id == context.id);
        driver.modules.remove_where(|module| module.context.id == context.id);
        driver.links.remove_where(|link| link.context == context.id);
        let owned = driver.memory.write().remove_viewer(handle);
        driver.free(owned);
        context.charge.lock().take();
    }

    /// The sticky error, if there is one.
    #[inline]
    pub fn check(&self) -> CudaResult<()> {
        self.fault.get().map_or_else(|| self.device.check(), |error| Err(*error))
    }

    /// Makes an error sticky unless another already is, cancels running kernels and drops queued
    /// work.
    pub fn stop(&self, error: CudaError, cause: Option<&str>) {
        let mut first = false;
        // The line is written before any other thread can see the error, and exit because of it.
        self.fault.get_or_init(|| {
            first = true;
            if let Some(cause) = cause {
                say(&format!("device {}: {cause} ({error})", self.device.ordinal));
            }
            error
        });
        if first {
            let streams = self.streams.read().clone();
            streams.iter().for_each(Stream::abort);
        }
    }

    pub fn legacy_stream(&self) -> CudaResult<Arc<Stream>> {
        self.legacy_stream_of(CUgreenCtx::NULL)
    }

    pub fn legacy_stream_of(&self, green: CUgreenCtx) -> CudaResult<Arc<Stream>> {
        legacy(&self.streams.read(), green).cloned().ok_or(CudaError::CONTEXT_IS_DESTROYED)
    }

    pub fn streams_of(&self, green: CUgreenCtx) -> Vec<Arc<Stream>> {
        self.streams.read().iter().filter(|it| it.green_handle() == green).cloned().collect()
    }

    pub fn add_stream(&self, stream: Arc<Stream>) {
        let mut streams = self.streams.write();
        // Unfinished work always holds a reference to its stream.
        streams.retain(|stream| {
            (stream.is_legacy && !stream.is_detached())
                || Arc::strong_count(stream) > 1
                || stream.is_unfinished()
        });
        streams.push(stream);
    }

    /// The end of the unfinished work of each stream that `wanted` picks.
    pub fn unfinished(&self, wanted: impl Fn(&Stream) -> bool) -> Vec<Point> {
        self.streams
            .read()
            .iter()
            .filter(|stream| wanted(stream))
            .filter_map(Stream::unfinished)
            .collect()
    }

    /// What the next operation of a blocking stream must follow.
    pub fn unfinished_legacy(&self, green: CUgreenCtx) -> Option<Point> {
        legacy(&self.streams.read(), green).and_then(Stream::unfinished)
    }

    /// Sleeps until a [`Moment`], or until soon after the context has a sticky error.
    pub fn sleep_until(&self, nanos: u64) {
        while let Some(left) = nanos.checked_sub(Moment::now().nanos())
            && self.check().is_ok()
        {
            std::thread::sleep(Duration::from_nanos(left).min(LONGEST_NAP));
        }
    }

    /// Whether a waiting thread should spin briefly before it sleeps.
    pub fn spins(&self) -> bool {
        self.flags.load(Ordering::Relaxed) & CU_CTX_SCHED_BLOCKING_SYNC == 0
    }

    /// Waits for all the work queued so far.
    pub fn drain(&self) {
        Point::wait_all(&self.unfinished(|_| true), self.spins());
    }

    pub fn synchronize(&self) -> CudaResult<()> {
        self.drain();
        self.check()
    }

    /// A load waits for queued work. No program may count on that, so a checked one goes without.
    pub fn prepare_load(&self) -> CudaResult<()> {
        if self.driver.check.is_some() { self.check() } else { self.synchronize() }
    }

    pub fn owner(&self) -> Owner {
        Owner { context: self.handle, device: self.device.ordinal }
    }

    /// Allocates memory that goes away with this context: on the host if `kind` is pinned, else on
    /// the device.
    pub fn allocate(&self, len: u64, alignment: u64, kind: Kind) -> CudaResult<u64> {
        let location = if matches!(kind, Kind::Pinned(_)) {
            Location::Host
        } else {
            Location::Device(self.device.ordinal)
        };
        let charge = self.driver.charge(location, len)?;
        let mut region = Region::allocate(len, alignment, kind, location)?;
        // A module's variables start as its PTX says.
        if !matches!(region.kind, Kind::Variable(_)) {
            region.soil(self.driver);
        }
        (region.owner, region.charge) = (Some(self.owner()), Some(charge));
        self.driver.memory.write().insert(region)
    }
}

fn legacy(streams: &[Arc<Stream>], green: CUgreenCtx) -> Option<&Arc<Stream>> {
    streams.iter().find(|stream| stream.is_legacy && stream.green_handle() == green)
}
