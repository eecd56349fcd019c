//! Device memory that views share: who owns it, what must finish before its first use, and when it may be let go.
//!
//! No lock here is held while a Python object is dropped, since a finaliser can run anything.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gpupool_api::*;
use parking_lot::Mutex;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::allocation::{Allocation, await_frees};
use crate::device::{Context, try_cuda};
use crate::error::driver_failure;
use crate::event::Marker;
use crate::graph::{self, Relaxed};
use crate::stream::Queue;
use crate::wait;

/// Past this many streams, a memory forgets the idle ones.
const REMEMBERED_STREAMS: usize = 64;

/// Dropping it gives the memory back.
pub type Owner = Box<dyn Any + Send + Sync>;

pub struct Memory {
    pub context: Context,
    /// Whether the kernels of every device can reach it.
    pub is_managed: bool,
    owner: Option<Owner>,
    order: Mutex<Order>,
}

#[derive(Default)]
struct Order {
    /// The end of the work that made the contents.
    ready: Option<Arc<Marker>>,
    /// The streams that have been given work on it. Each has waited for `ready`.
    users: Vec<Arc<Queue>>,
}

/// Goes up whenever a memory forgets a stream. It changes, and is read, only under the GIL.
static ERA: AtomicU64 = AtomicU64::new(1);

/// Lets work that is queued again and again, on one stream and with the same memories, skip [`Memory::use_on`].
#[derive(Default)]
pub struct Acquaintance {
    /// The era in which each of the memories had the stream as a user.
    era: AtomicU64,
}

impl Acquaintance {
    #[inline]
    pub fn renew<'a>(
        &self,
        queue: &Arc<Queue>,
        memories: impl IntoIterator<Item = &'a Arc<Memory>>,
    ) -> PyResult<()> {
        let era = ERA.load(Ordering::Relaxed);
        if self.era.load(Ordering::Relaxed) == era && !graph::is_any_open() {
            return Ok(());
        }
        let mut is_known = true;
        for memory in memories {
            is_known &= memory.use_on(queue)?;
        }
        self.era.store(if is_known { era } else { 0 }, Ordering::Relaxed);
        Ok(())
    }
}

impl Memory {
    pub fn new(context: Context, is_managed: bool, owner: Owner) -> Arc<Self> {
        Arc::new(Self { context, is_managed, owner: Some(owner), order: Mutex::default() })
    }

    /// New memory, and its address.
    pub fn allocate(py: Python<'_>, context: Context, bytes: usize) -> PyResult<(Arc<Self>, u64)> {
        if bytes == 0 {
            return Ok((Self::new(context, false, Box::new(())), 0));
        }
        let (_current, mut address) = (context.enter()?, 0);
        release(py, Effort::Oldest);
        let mut allocate = || py.detach(|| try_cuda!(cuMemAlloc_v2(&mut address, bytes)));
        let mut result = allocate();
        if result == Err(CudaError::OUT_OF_MEMORY) {
            await_retired(py)?;
            result = allocate();
        }
        result.map_err(|code| match code {
            CudaError::OUT_OF_MEMORY => PyMemoryError::new_err(format!(
                "device {} has no room for {bytes} bytes",
                context.device
            )),
            _ => driver_failure("cuMemAlloc", code),
        })?;
        Ok((Self::new(context, false, Box::new(Allocation { context, address, bytes })), address))
    }

    /// Makes every later use follow the work that `producer` has now.
    pub fn produced_by(&self, producer: &Queue) -> PyResult<()> {
        // What is being captured has not run, and is ordered by the capture's own edges.
        if !producer.is_captured() {
            let (ready, mut order) = (Marker::after(producer)?, self.order.lock());
            order.ready = Some(ready.into());
            // The event stands for that work, so an array does not keep a stream of its own alive.
            order.users.retain(|user| **user != *producer);
        }
        Ok(())
    }

    /// Prepares `queue` for work on this memory, and says whether it is now a user. One that is being captured is not.
    fn use_on(self: &Arc<Self>, queue: &Arc<Queue>) -> PyResult<bool> {
        if graph::keep(queue, |kept| kept.add_memory(self)) {
            return Ok(false);
        }
        let is_user = self.order.lock().users.contains(queue);
        Ok(is_user || self.add_user(queue)?)
    }

    #[cold]
    fn add_user(&self, queue: &Arc<Queue>) -> PyResult<bool> {
        if self.order.lock().users.len() >= REMEMBERED_STREAMS {
            self.unfinished();
        }
        let ready = self.order.lock().ready.clone();
        if queue.is_captured() {
            // Another library is capturing, so the wait has to be in its graph.
            ready.map_or(Ok(()), |ready| queue.wait_for(&ready, CU_EVENT_WAIT_EXTERNAL))?;
            return Ok(false);
        }
        ready.map_or(Ok(()), |ready| queue.wait_for(&ready, CU_EVENT_WAIT_DEFAULT))?;
        self.order.lock().users.push(queue.clone());
        Ok(true)
    }

    /// The work on it that may not have finished. Idle streams are forgotten.
    fn unfinished(&self) -> (Option<Arc<Marker>>, Vec<Arc<Queue>>) {
        let _relaxed = Relaxed::begin();
        let mut order = self.order.lock();
        let idle: Vec<_> = order.users.extract_if(.., |user| user.is_idle()).collect();
        let unfinished = (order.ready.clone().filter(|ready| !is_over(ready)), order.users.clone());
        drop(order);
        ERA.fetch_add(u64::from(!idle.is_empty()), Ordering::Relaxed);
        drop(idle);
        unfinished
    }

    /// Orders a stream after all that the package has queued on this memory.
    pub fn hand_to(self: &Arc<Self>, queue: &Queue) -> PyResult<()> {
        if graph::keep(queue, |kept| kept.add_memory(self)) || queue.is_captured() {
            return Ok(());
        }
        let (ready, users) = self.unfinished();
        ready.map_or(Ok(()), |ready| queue.wait_for(&ready, CU_EVENT_WAIT_DEFAULT))?;
        users.iter().filter(|user| !user.is_captured()).try_for_each(|user| queue.follow(user))
    }

    /// A stream that follows all that the package has queued on this memory, unless that has finished.
    pub fn outlet(self: &Arc<Self>) -> PyResult<Option<CUstream>> {
        let (ready, users) = self.unfinished();
        if ready.is_none() && users.iter().all(|user| user.is_captured()) {
            return Ok(None);
        }
        let outlet = Queue::outlet(self.context)?;
        self.hand_to(&outlet)?;
        Ok(Some(outlet.handle))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Order { ready, users } = std::mem::take(self.order.get_mut());
        let retired =
            Retired { _owner: self.owner.take(), ends: ready.into_iter().collect(), users };
        RETIRED.lock().push_front(retired);
        Python::try_attach(|py| release(py, Effort::Oldest));
    }
}

/// A context that has failed runs nothing more.
fn is_over(marker: &Marker) -> bool {
    marker.query().unwrap_or(true)
}

/// Memory with no view left. Its owner is kept until queued work is done with it, because a caching allocator would
/// hand it out again at once.
struct Retired {
    _owner: Option<Owner>,
    ends: Vec<Arc<Marker>>,
    /// Streams whose ends have not been marked yet.
    users: Vec<Arc<Queue>>,
}

/// Those that have not been looked at, and then the rest from the oldest.
static RETIRED: Mutex<VecDeque<Retired>> = Mutex::new(VecDeque::new());

impl Retired {
    fn is_finished(&mut self) -> bool {
        for user in
            self.users.extract_if(.., |user| !user.is_captured()).filter(|user| !user.is_idle())
        {
            self.ends.extend(Marker::after(&user).ok().map(Arc::new));
        }
        self.ends.retain(|end| !is_over(end));
        self.ends.is_empty() && self.users.is_empty()
    }
}

#[derive(PartialEq)]
enum Effort {
    /// Stops at the first that was already known to be unfinished and still is, so that it takes constant time.
    Oldest,
    All,
}

fn release(_attached: Python<'_>, effort: Effort) {
    // A free can wait for the whole device, which a capture does not allow.
    let count = RETIRED.lock().len();
    if count == 0 || graph::is_any_open() || wait::is_exiting() {
        return;
    }
    let _relaxed = Relaxed::begin();
    for _ in 0..count {
        let Some(mut retired) = RETIRED.lock().pop_front() else { return };
        let is_new = !retired.users.is_empty();
        if retired.is_finished() {
            continue;
        }
        if !is_new && effort == Effort::Oldest {
            return RETIRED.lock().push_front(retired);
        }
        RETIRED.lock().push_back(retired);
    }
}

/// Lets go of all retired memory whose work has finished.
pub fn release_finished(py: Python<'_>) {
    release(py, Effort::All);
}

fn await_retired(py: Python<'_>) -> PyResult<()> {
    release_finished(py);
    let ends: Vec<_> = RETIRED.lock().iter().flat_map(|retired| retired.ends.clone()).collect();
    wait::interruptible(py, move || ends.iter().try_for_each(|end| end.synchronize()))?;
    release_finished(py);
    wait::interruptible(py, await_frees)
}
