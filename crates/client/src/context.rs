//! Contexts, and each thread's stack of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use gpupool_api::*;
use gpupool_wire::session::Id;
use gpupool_wire::session::question::{CreateContext, DestroyContext};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::device::Device;
use crate::handles::{handle, id, mint};
use crate::memory::Home;
use crate::part::Part;
use crate::session::Session;
use crate::stream::Stream;
use crate::thread;

/// Works on this thread's stack.
pub fn with_stack<T>(work: impl FnOnce(&mut Vec<CUcontext>) -> T) -> CudaResult<T> {
    thread::with(&thread::CONTEXTS, work)
}

pub struct Context {
    /// The worker's name for it, and for its legacy stream.
    pub id: Id,
    /// The same, except for a primary context.
    pub handle: CUcontext,
    pub ordinal: usize,
    pub part: &'static Part,
    pub flags: AtomicU32,
    pub device_heap: Id,
    pub pinned_heap: Id,
    pub managed_heap: Id,
    /// For the pinned memory that copies pass through on `shm`.
    pub bounce_heap: Id,
    /// The contexts whose memory it has been given access to.
    pub peers: Mutex<Vec<Arc<Context>>>,
    /// Whether the legacy stream, and whether a blocking stream, may have work after its last mark.
    pub unmarked: [AtomicBool; 2],
    /// The code that ended it, or 0.
    failure: AtomicU32,
}

impl Context {
    #[inline]
    pub fn check(&self) -> CudaResult<()> {
        CudaError::check(self.failure.load(Ordering::SeqCst))
    }
}

/// By handle, with `None` for one that has been destroyed; and whether any has ever failed.
#[derive(Default)]
pub struct Contexts(RwLock<FxHashMap<Id, Option<Arc<Context>>>>, AtomicBool);

impl Contexts {
    pub fn get(&self, context: CUcontext) -> CudaResult<Arc<Context>> {
        self.0
            .read()
            .get(&id(context.0))
            .ok_or(CudaError::INVALID_CONTEXT)?
            .clone()
            .ok_or(CudaError::CONTEXT_IS_DESTROYED)
    }

    pub fn current(&self) -> CudaResult<Arc<Context>> {
        self.get(with_stack(|stack| stack.last().copied().unwrap_or_default())?)
    }

    /// The current context, if it has not failed.
    pub fn working(&self) -> CudaResult<Arc<Context>> {
        self.current().and_then(|context| context.check().map(|()| context))
    }

    /// A context, or the current one for a null handle.
    pub fn or_current(&self, context: CUcontext) -> CudaResult<Arc<Context>> {
        if context.is_null() { self.current() } else { self.get(context) }
    }

    /// A primary context may be made current while it is reset, though not used.
    pub fn check_bindable(&self, context: CUcontext, devices: &[Device]) -> CudaResult<()> {
        let is_primary = devices.iter().any(|device| device.primary_handle == id(context.0));
        if is_primary { Ok(()) } else { self.get(context).map(drop) }
    }

    /// Has a green context's handle stand for its primary context, or for none any more.
    pub fn alias(&self, handle: CUcontext, context: Option<Arc<Context>>) {
        self.0.write().insert(id(handle.0), context);
    }

    pub fn any_has_failed(&self) -> bool {
        self.1.load(Ordering::SeqCst)
    }

    fn all(&self) -> Vec<Arc<Context>> {
        self.0.read().values().flatten().cloned().collect()
    }
}

impl Session {
    pub fn create_context(
        &'static self,
        ordinal: usize,
        flags: u32,
        primary_handle: Option<Id>,
    ) -> CudaResult<Arc<Context>> {
        let name = mint();
        let Device { part, number: device, .. } = self.devices()[ordinal];
        self.with_room(Home::Device(ordinal), || {
            part.ask(CreateContext {
                context: name,
                device,
                flags,
                is_primary: primary_handle.is_some(),
            })
        })?;
        let public = primary_handle.unwrap_or(name);
        let pinned_heap = self.open_heap(mint(), Home::Host, None);
        let context = Arc::new(Context {
            id: name,
            handle: CUcontext(handle(public)),
            ordinal,
            part,
            flags: flags.into(),
            device_heap: self.open_heap(mint(), Home::Device(ordinal), None),
            pinned_heap,
            managed_heap: self.open_managed_heap(ordinal),
            bounce_heap: self.open_bounce_heap(pinned_heap),
            peers: Mutex::default(),
            unmarked: Default::default(),
            failure: 0.into(),
        });
        self.streams.insert(name, Stream::legacy(context.clone()));
        self.contexts.0.write().insert(public, Some(context.clone()));
        Ok(context)
    }

    pub fn destroy_context(&'static self, context: &Arc<Context>) -> CudaResult<()> {
        self.quiesce(|stream| stream.context.id == context.id)?;
        self.contexts
            .0
            .write()
            .insert(id(context.handle.0), None)
            .flatten()
            .ok_or(CudaError::CONTEXT_IS_DESTROYED)?;
        self.stop(context, CudaError::CONTEXT_IS_DESTROYED);
        self.streams.remove_where(|stream| stream.context.id == context.id);
        self.events.remove_where(|event| event.context.id == context.id);
        self.code.forget_context(context.id);
        crate::graph::GRAPHS.forget_context(context.id.0);
        for other in self.contexts.all() {
            other.peers.lock().retain(|peer| peer.id != context.id);
        }
        let peers = std::mem::take(&mut *context.peers.lock());
        for peer in peers {
            _ = self.revoke_peer(peer.device_heap, context.ordinal);
        }
        self.free_all_of(context)?;
        context.part.ask(DestroyContext { context: context.id })
    }

    /// Makes every later call in a context fail, and ends what was waiting on its streams.
    pub fn stop(&'static self, context: &Context, error: CudaError) {
        self.contexts.1.fetch_or(error != CudaError::CONTEXT_IS_DESTROYED, Ordering::SeqCst);
        let is_final = error == CudaError::CONTEXT_IS_DESTROYED;
        _ = context.failure.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |code| {
            (code == 0 || is_final).then_some(error.code())
        });
        self.streams
            .filter(|stream| stream.context.id == context.id)
            .iter()
            .for_each(|stream| self.abandon(stream, error));
    }

    pub fn primary_context(&self, ordinal: usize) -> Option<Arc<Context>> {
        self.contexts.get(CUcontext(handle(self.devices()[ordinal].primary_handle))).ok()
    }

    pub fn retain_primary(&'static self, ordinal: usize) -> CudaResult<Arc<Context>> {
        let device = &self.devices()[ordinal];
        let mut primary = device.primary.lock();
        let context = match self.primary_context(ordinal) {
            Some(context) => context,
            None => self.create_context(ordinal, primary.flags, Some(device.primary_handle))?,
        };
        primary.retained += 1;
        Ok(context)
    }

    /// A context through which to reach a device's memory that belongs to none, such as a pool's.
    pub fn context_on(&'static self, ordinal: usize) -> CudaResult<Arc<Context>> {
        let existing = self
            .contexts
            .all()
            .into_iter()
            .find(|context| context.ordinal == ordinal && context.check().is_ok());
        existing.map_or_else(|| self.retain_primary(ordinal), Ok)
    }
}
