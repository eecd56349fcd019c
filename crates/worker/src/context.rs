//! Contexts, their events, and their failure.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gpupool_api::*;
use gpupool_wire::session::question::{CreateContext, DestroyContext, Elapsed};
use gpupool_wire::session::{Answers, Id, Notice};
use parking_lot::Mutex;

use crate::green::Primary;
use crate::quota::{Overhead, compute};
use crate::staging::Rings;
use crate::stream::Stream;
use crate::{Worker, driver};

pub const MAX_CONTEXTS: usize = 256;

thread_local! {
    /// The serial number of this thread's current context, or 0.
    static CURRENT: Cell<u64> = const { Cell::new(0) };
}

/// The client counts references to primary contexts itself, so here each has one holder.
pub struct Context {
    pub id: Id,
    pub raw: CUcontext,
    /// What `raw` stands for, under a cap on multiprocessors.
    pub green: Option<CUgreenCtx>,
    /// It is released before the overhead is refunded.
    pub primary: Option<Primary>,
    /// Unlike the name and the handle, this is sure never to be used again.
    serial: u64,
    failure: OnceLock<CudaError>,
    /// Without timing, and with.
    spare_events: [Mutex<Vec<CUevent>>; 2],
    pub rings: Rings,
    pub overhead: Overhead,
    pub visits: crate::words::Visits,
    pub libraries: gpupool_math::native::Station,
}

impl Context {
    /// Charges a context to the lease, creates it and makes it current.
    pub fn create(id: Id, device: CUdevice, flags: u32) -> CudaResult<Arc<Self>> {
        Self::create_as(id, device, flags, false)
    }

    fn create_as(id: Id, device: CUdevice, flags: u32, is_primary: bool) -> CudaResult<Arc<Self>> {
        // How threads wait is the worker's business.
        let flags = flags & CU_CTX_LMEM_RESIZE_TO_MAX | CU_CTX_MAP_HOST;
        let overhead = Overhead::charge(device)?;
        let may_be_primary = is_primary && compute::cap(overhead.account()).is_none();
        let retained = if may_be_primary { Primary::retain(device, flags)? } else { None };
        let ((raw, green), primary) = match retained {
            Some((raw, primary)) => ((raw, None), Some(primary)),
            None => (compute::create_context(overhead.account(), flags)?, None),
        };
        let serial = next_serial();
        CURRENT.set(serial);
        Ok(Arc::new(Self {
            id,
            raw,
            green,
            primary,
            serial,
            failure: OnceLock::new(),
            spare_events: Default::default(),
            rings: Rings::default(),
            overhead,
            visits: Default::default(),
            libraries: Default::default(),
        }))
    }

    /// Makes this the thread's current context.
    pub fn enter(&self) -> CudaResult<()> {
        make_current(self.serial, self.raw)
    }

    /// Leaves the thread with no context, so that one context's fault does not reach calls that need none.
    pub fn leave() -> CudaResult<()> {
        make_current(0, CUcontext::NULL)
    }

    pub fn check(&self) -> CudaResult<()> {
        self.failure.get().copied().map_or(Ok(()), Err)
    }

    /// An event that nothing else uses. The context is current.
    pub fn event(self: &Arc<Self>, timed: bool) -> CudaResult<Event> {
        let mut raw = self.spare_events[usize::from(timed)].lock().pop().unwrap_or_default();
        if raw.is_null() {
            let flags = CU_EVENT_BLOCKING_SYNC | if timed { 0 } else { CU_EVENT_DISABLE_TIMING };
            // SAFETY: writes to a local.
            unsafe { driver().cuEventCreate(&raw mut raw, flags) }?;
        }
        Ok(Event { raw, timed, context: self.clone() })
    }
}

pub fn next_serial() -> u64 {
    static SERIALS: AtomicU64 = AtomicU64::new(1);
    SERIALS.fetch_add(1, Ordering::Relaxed)
}

pub fn make_current(serial: u64, raw: CUcontext) -> CudaResult<()> {
    if CURRENT.get() != serial {
        // SAFETY: the context is alive, or null.
        unsafe { driver().cuCtxSetCurrent(raw) }?;
        CURRENT.set(serial);
    }
    Ok(())
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.libraries.is_open() && self.enter().is_ok() {
            crate::library::close(&mut self.libraries);
        }
        if self.green.is_some() && self.enter().is_ok() {
            // These belong to the primary context, which other green ones may keep alive.
            self.rings.free();
            for event in self.spare_events.iter_mut().flat_map(|events| events.get_mut().drain(..))
            {
                // SAFETY: nothing else holds the event.
                _ = unsafe { driver().cuEventDestroy_v2(event) };
            }
        }
        _ = Self::leave();
        // SAFETY: nothing else holds the context. An ordinary one takes its events and staging memory with it.
        _ = unsafe {
            match self.green {
                Some(green) => driver().cuGreenCtxDestroy(green),
                None if self.primary.is_some() => Ok(()),
                None => driver().cuCtxDestroy_v2(self.raw),
            }
        };
    }
}

pub struct Event {
    pub raw: CUevent,
    timed: bool,
    pub context: Arc<Context>,
}

impl Event {
    /// Milliseconds between two complete events.
    pub fn since(&self, start: &Self) -> CudaResult<f32> {
        start.context.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: the events are held, and the result is a local.
        unsafe {
            match driver().cuEventElapsedTime_v2(&raw mut milliseconds, start.raw, self.raw) {
                // Drivers before 12.8 have only the first version.
                Err(CudaError::NOT_SUPPORTED) => {
                    driver().cuEventElapsedTime(&raw mut milliseconds, start.raw, self.raw)
                }
                other => other,
            }
        }?;
        Ok(milliseconds)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.spare_events[usize::from(self.timed)].lock().push(self.raw);
    }
}

impl Worker {
    pub fn context(&self, id: Id) -> CudaResult<Arc<Context>> {
        self.contexts.lock().get(id).map_err(|_| CudaError::INVALID_CONTEXT)
    }

    /// Makes the named context current.
    pub fn enter(&self, id: Id) -> CudaResult<Arc<Context>> {
        let context = self.context(id)?;
        context.enter().map(|()| context)
    }

    /// Stops a context's work for good, and tells the client.
    pub fn fail(&'static self, context: &Context, error: CudaError) {
        if context.failure.set(error).is_ok() {
            self.outbox.relay_output();
            self.outbox.send([Notice::Failed { context: context.id, error: error.into() }]);
            self.aside(|| self.resume());
        }
    }
}

impl Answers<CreateContext> for Worker {
    fn answer(
        &'static self,
        CreateContext { context: id, device, flags, is_primary }: CreateContext,
    ) -> CudaResult<()> {
        let context = Context::create_as(id, device, flags, is_primary)?;
        context.rings.prepare()?;
        self.contexts.lock().insert(id, &context)?;
        self.streams.lock().insert(id, &Stream::legacy(context.clone()))
    }
}

impl Answers<DestroyContext> for Worker {
    fn answer(&'static self, question: DestroyContext) -> CudaResult<()> {
        let context = self.contexts.lock().remove(question.context)?;
        _ = context.failure.set(CudaError::CONTEXT_IS_DESTROYED);
        self.resume();
        let streams =
            self.streams.lock().remove_where(|stream| Arc::ptr_eq(&stream.context, &context));
        let marks = self.marks.lock().remove_where(|mark| Arc::ptr_eq(&mark.context, &context));
        let links = self.links.lock().remove_where(|link| Arc::ptr_eq(&link.context, &context));
        let objects = self.objects.lock().remove_where(|object| object.belongs_to(&context));
        let graphs = self.graphs.lock().remove_where(|graph| graph.uses(&context));
        drop((graphs, streams, marks, links, objects));
        let greens =
            self.greens.table.lock().remove_where(|green| Arc::ptr_eq(&green.context, &context));
        drop(greens);
        self.forget_clock(context.id);
        self.offload.forget(&context);
        // A thread that has just reported a completion holds the context a moment longer. Outwaiting it means that the
        // context's memory is free when the program goes on. Any other holder destroys it later.
        for _ in (0..200).take_while(|_| Arc::strong_count(&context) > 1) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Answers<Elapsed> for Worker {
    fn answer(&'static self, question: Elapsed) -> CudaResult<f32> {
        let event =
            |id| self.marks.lock().get(id)?.event.get().cloned().ok_or(CudaError::NOT_READY);
        event(question.end)?.since(&*event(question.start)?)
    }
}
