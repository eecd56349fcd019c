//! Streams: the package's own, and those of other libraries.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use gpupool_api::*;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::{self, Context, cuda, try_cuda};
use crate::error::{Blame, expected, wrong_value};
use crate::event::{Event, Marker, completion};
use crate::graph::Relaxed;
use crate::memory::{Acquaintance, Memory};
use crate::wait;

/// For each device.
const MOST_OUTLETS: usize = 32;

/// A stream of the driver's, with what keeps it alive.
pub struct Queue {
    pub handle: CUstream,
    pub context: Context,
    is_ours: bool,
    _owner: Option<Py<PyAny>>,
    /// Calls that have begun and that the driver may not have seen yet.
    submitting: AtomicUsize,
}

impl Queue {
    fn create(context: Context, flags: u32, high_priority: bool) -> PyResult<Arc<Self>> {
        let (_current, mut handle, mut priority) = (context.enter()?, CUstream::NULL, 0);
        if high_priority {
            cuda!(cuCtxGetStreamPriorityRange(&mut 0, &mut priority))?;
        }
        cuda!(cuStreamCreateWithPriority(&mut handle, flags, priority))?;
        Ok(Arc::new(Self { handle, context, is_ours: true, _owner: None, submitting: 0.into() }))
    }

    /// A stream for the package's own use, which is ordered with no other.
    pub fn private(context: Context) -> PyResult<Arc<Self>> {
        Self::create(context, CU_STREAM_NON_BLOCKING, false)
    }

    /// A stream for the CUDA Array Interface to name. It is never destroyed, since a consumer may keep using it, and
    /// is ordered with the legacy stream, on which Numba works by default. Arrays share one only if all are busy.
    pub fn outlet(context: Context) -> PyResult<Arc<Self>> {
        /// From the least recently used.
        static OUTLETS: Mutex<Vec<Arc<Queue>>> = Mutex::new(Vec::new());
        let (_relaxed, mut outlets) = (Relaxed::begin(), OUTLETS.lock());
        let own = || (0..outlets.len()).filter(|&place| outlets[place].context == context);
        let oldest = || own().next().filter(|_| own().count() >= MOST_OUTLETS);
        let outlet = match own().find(|&place| outlets[place].is_idle()).or_else(oldest) {
            Some(place) => outlets.remove(place),
            None => Self::create(context, CU_STREAM_DEFAULT, false)?,
        };
        outlets.push(outlet.clone());
        Ok(outlet)
    }

    pub fn legacy(context: Context) -> Arc<Self> {
        Arc::new(Self {
            handle: CUstream::LEGACY,
            context,
            is_ours: false,
            _owner: None,
            submitting: 0.into(),
        })
    }

    /// Another library's stream. The default streams are those of `home`. The legacy stream stands in for the
    /// per-thread one: it is ordered with it, and it means the same on the threads that wait and free.
    pub fn foreign(handle: usize, owner: Option<Py<PyAny>>, home: Context) -> PyResult<Arc<Self>> {
        let (handle, mut context) = (CUstream(handle), CUcontext::NULL);
        if handle <= CUstream::PER_THREAD {
            return Ok(Self::legacy(home));
        }
        let _current = home.enter()?;
        cuda!(cuStreamGetCtx(handle, &mut context))?;
        let context = Context::foreign(context)?;
        Ok(Arc::new(Self { handle, context, is_ours: false, _owner: owner, submitting: 0.into() }))
    }

    /// The stream that an object stands for. `home` is asked only about another library's.
    pub fn of(
        object: &Bound<'_, PyAny>,
        home: impl FnOnce() -> PyResult<Context>,
    ) -> PyResult<Arc<Self>> {
        if let Ok(stream) = object.cast::<Stream>() {
            return Ok(stream.get().0.clone());
        }
        let Some(protocol) = object.getattr_opt(intern!(object.py(), "__cuda_stream__"))? else {
            return Err(expected("a stream of gpupool, Numba or cuda.core, or None", object));
        };
        let (version, handle): (i64, Bound<'_, PyAny>) = protocol.call0()?.extract()?;
        if version != 0 {
            return Err(wrong_value(format!(
                "version {version} of __cuda_stream__ is not supported"
            )));
        }
        Self::foreign(
            handle.call_method0("__int__")?.extract()?,
            Some(object.clone().unbind()),
            home()?,
        )
    }

    /// A call's `stream` argument, which may be of any device.
    pub fn argument(stream: Option<&Bound<'_, PyAny>>, home: Context) -> PyResult<Arc<Self>> {
        stream.map_or_else(
            || Ok(Self::legacy(home)),
            |stream| Self::of(stream, || Ok(home)).blame("stream"),
        )
    }

    /// A call's `stream` argument, which must be of the device that `subject` is on.
    pub fn on(
        stream: Option<&Bound<'_, PyAny>>,
        home: Context,
        subject: &str,
    ) -> PyResult<Arc<Self>> {
        let queue = Self::argument(stream, home)?;
        let (theirs, ours) = (queue.context.device, home.device);
        if theirs != ours {
            return Err(wrong_value(format!(
                "stream: it is of device {theirs}, but {subject} is on device {ours}"
            )));
        }
        Ok(queue)
    }

    /// Queues work that uses `memories`, with the stream's context current. The GIL is released, because a full
    /// queue blocks, and may be held up by a host function that needs it.
    pub fn submit<'a>(
        self: &Arc<Self>,
        py: Python<'_>,
        memories: impl IntoIterator<Item = &'a Arc<Memory>>,
        work: impl FnOnce() -> PyResult<()> + Send,
    ) -> PyResult<()> {
        self.resubmit(py, &Acquaintance::default(), memories, work)
    }

    /// The same, for work that keeps its `acquaintance` from one call to the next.
    #[inline]
    pub fn resubmit<'a>(
        self: &Arc<Self>,
        py: Python<'_>,
        acquaintance: &Acquaintance,
        memories: impl IntoIterator<Item = &'a Arc<Memory>>,
        work: impl FnOnce() -> PyResult<()> + Send,
    ) -> PyResult<()> {
        let (_current, _submission) = (self.context.enter()?, Submission::begin(&**self));
        acquaintance.renew(self, memories)?;
        py.detach(work)
    }

    /// Says that work on `memories` will be queued before the result is dropped.
    pub fn announce<'a>(
        self: &Arc<Self>,
        memories: impl IntoIterator<Item = &'a Arc<Memory>>,
    ) -> PyResult<Submission<Arc<Self>>> {
        let submission = Submission::begin(self.clone());
        Acquaintance::default().renew(self, memories)?;
        Ok(submission)
    }

    pub fn wait_for(&self, marker: &Marker, flags: u32) -> PyResult<()> {
        let _current = self.context.enter()?;
        cuda!(cuStreamWaitEvent(self.handle, marker.handle, flags))
    }

    /// Orders this stream's later work after what `other` has now.
    pub fn follow(&self, other: &Self) -> PyResult<()> {
        if self == other {
            Ok(())
        } else {
            self.wait_for(&Marker::after(other)?, CU_EVENT_WAIT_DEFAULT)
        }
    }

    pub fn query(&self) -> PyResult<bool> {
        let _current = self.context.enter()?;
        completion("cuStreamQuery", try_cuda!(cuStreamQuery(self.handle)))
    }

    pub fn synchronize(&self) -> PyResult<()> {
        let _current = self.context.enter()?;
        cuda!(cuStreamSynchronize(self.handle))
    }

    /// Whether it is known to have nothing left to run. That includes a stream whose context has failed.
    pub fn is_idle(&self) -> bool {
        self.submitting.load(SeqCst) == 0 && !self.is_captured() && self.query().unwrap_or(true)
    }

    /// Whether it is being captured, or is a legacy stream whose use would spoil a capture.
    pub fn is_captured(&self) -> bool {
        let (_current, mut status) = (self.context.enter(), CU_STREAM_CAPTURE_STATUS_NONE);
        let result = try_cuda!(cuStreamIsCapturing(self.handle, &mut status));
        result == Err(CudaError::STREAM_CAPTURE_IMPLICIT) || status != CU_STREAM_CAPTURE_STATUS_NONE
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle && self.context == other.context
    }
}

impl Hash for Queue {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.handle.0.hash(state);
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.is_ours {
            _ = try_cuda!(cuStreamDestroy_v2(self.handle));
        }
    }
}

pub struct Submission<Q: Deref<Target = Queue>>(Q);

impl<Q: Deref<Target = Queue>> Submission<Q> {
    #[inline]
    fn begin(queue: Q) -> Self {
        queue.submitting.fetch_add(1, SeqCst);
        Self(queue)
    }
}

impl<Q: Deref<Target = Queue>> Drop for Submission<Q> {
    #[inline]
    fn drop(&mut self) {
        self.0.submitting.fetch_sub(1, SeqCst);
    }
}

/// A queue of work on one device. Like Numba's streams, it is ordered with the device's legacy default stream.
#[pyclass(frozen, eq, hash, module = "gpupool")]
#[derive(PartialEq, Hash)]
pub struct Stream(pub Arc<Queue>);

#[pymethods]
impl Stream {
    #[new]
    #[pyo3(signature = (device = 0, *, high_priority = false))]
    fn new(py: Python<'_>, device: i32, high_priority: bool) -> PyResult<Self> {
        Queue::create(
            Context::primary(py, device).blame("device")?,
            CU_STREAM_DEFAULT,
            high_priority,
        )
        .map(Self)
    }

    /// The device that runs its work.
    #[getter]
    fn device(&self) -> i32 {
        self.0.context.device
    }

    /// The `CUstream`, as `numba.cuda.external_stream` takes it.
    #[getter]
    fn handle(&self) -> usize {
        self.0.handle.0
    }

    /// Order later work after some events, or after the present work of some streams, of any device.
    /// The host does not wait.
    #[pyo3(signature = (*others))]
    fn wait(&self, others: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = others.py();
        others.iter().enumerate().try_for_each(|(place, other)| {
            if let Ok(event) = other.cast::<Event>() {
                let marker = &event.get().marker;
                return py.detach(|| self.0.wait_for(marker, CU_EVENT_WAIT_DEFAULT));
            }
            let other =
                Queue::of(&other, || Ok(self.0.context)).blame(format_args!("others[{place}]"))?;
            py.detach(|| self.0.follow(&other))
        })
    }

    /// Whether all its work has finished.
    fn query(&self, py: Python<'_>) -> PyResult<bool> {
        if !self.0.query()? {
            return Ok(false);
        }
        wait::settle(py).map(|()| true)
    }

    /// Wait on the host until all its work has finished.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let queue = self.0.clone();
        wait::for_device(py, self.0.query()?, move || queue.synchronize())
    }

    fn __cuda_stream__(&self) -> (i32, usize) {
        (0, self.handle())
    }

    fn __repr__(&self) -> String {
        format!("<gpupool.Stream {:#x} on device {}>", self.handle(), self.device())
    }
}

/// Another library's stream as a `Stream`. None gives the legacy default stream of `device`.
#[pyfunction]
#[pyo3(signature = (stream, device = None))]
pub fn as_stream(
    py: Python<'_>,
    stream: Option<&Bound<'_, PyAny>>,
    device: Option<i32>,
) -> PyResult<Stream> {
    device::start(py)?;
    let queue = match device {
        Some(device) => {
            Queue::on(stream, Context::primary(py, device).blame("device")?, "the work")
        }
        None => Queue::argument(stream, Context::default(py)?),
    };
    queue.map(Stream)
}
