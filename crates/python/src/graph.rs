//! Capturing the work of a `with` block as a graph.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::ThreadId;

use gpupool_api::*;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::communicator::Rank;
use crate::communicator::group::refuse_in_group;
use crate::device::{Context, cuda, try_cuda};
use crate::error::{Blame, wrong_value};
use crate::event::Marker;
use crate::memory::{self, Acquaintance, Memory};
use crate::stream::Queue;

/// What a graph's nodes use, by address. The driver keeps none of it alive.
#[derive(Default)]
pub struct Kept {
    memories: HashMap<usize, Arc<Memory>>,
    ranks: HashMap<usize, Arc<Rank>>,
    others: HashMap<usize, Arc<dyn Any + Send + Sync>>,
}

impl Kept {
    pub fn add_memory(&mut self, memory: &Arc<Memory>) {
        self.memories.entry(Arc::as_ptr(memory).addr()).or_insert_with(|| memory.clone());
    }

    pub fn add_rank(&mut self, rank: &Arc<Rank>) {
        self.ranks.entry(Arc::as_ptr(rank).addr()).or_insert_with(|| rank.clone());
    }

    pub fn add(&mut self, other: &Arc<impl Any + Send + Sync>) {
        self.others.entry(Arc::as_ptr(other).addr()).or_insert_with(|| other.clone());
    }
}

struct Block {
    capture: u64,
    thread: ThreadId,
    kept: Kept,
}

static OPEN: Mutex<Vec<Block>> = Mutex::new(Vec::new());
/// The length of [`OPEN`], which every launch reads.
static OPEN_COUNT: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub fn is_any_open() -> bool {
    OPEN_COUNT.load(Ordering::Relaxed) != 0
}

fn capture_of(queue: &Queue) -> Option<u64> {
    let (_current, mut status, mut id) =
        (queue.context.enter().ok()?, CU_STREAM_CAPTURE_STATUS_NONE, 0);
    try_cuda!(cuStreamGetCaptureInfo(queue.handle, &mut status, &mut id)).ok()?;
    (status == CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some(id)
}

/// If one of the package's blocks is capturing `queue`, lets `add` say what its graph must keep, and gives true.
#[inline]
pub fn keep(queue: &Queue, add: impl FnOnce(&mut Kept)) -> bool {
    is_any_open()
        && capture_of(queue).is_some_and(|capture| {
            OPEN.lock()
                .iter_mut()
                .find(|block| block.capture == capture)
                .map(|block| add(&mut block.kept))
                .is_some()
        })
}

/// An error inside this thread's block, for a call whose work a graph would not repeat.
pub fn refuse_in_block(call: &str) -> PyResult<()> {
    if is_any_open() && OPEN.lock().iter().any(|block| block.thread == std::thread::current().id())
    {
        return Err(PyRuntimeError::new_err(format!(
            "{call} cannot be captured; call it before or after the block"
        )));
    }
    Ok(())
}

/// While it lives, this thread's queries and frees do not spoil another library's capture.
pub struct Relaxed(CUstreamCaptureMode);

impl Relaxed {
    pub fn begin() -> Self {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        _ = try_cuda!(cuThreadExchangeStreamCaptureMode(&mut mode));
        Self(mode)
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        _ = try_cuda!(cuThreadExchangeStreamCaptureMode(&mut self.0));
    }
}

struct Executable {
    handle: CUgraphExec,
    kept: Kept,
}

impl Drop for Executable {
    fn drop(&mut self) {
        _ = try_cuda!(cuGraphExecDestroy(self.handle));
    }
}

enum State {
    New,
    Capturing(u64),
    Captured(Arc<Executable>),
    Failed,
}

/// The work of a `with` block. Calling it queues that work.
#[pyclass(module = "gpupool")]
pub struct Graph {
    origin: Arc<Queue>,
    others: Vec<Arc<Queue>>,
    state: State,
}

impl Graph {
    fn fork(&self) -> PyResult<()> {
        if self.others.is_empty() {
            return Ok(());
        }
        let marker = Marker::after(&self.origin)?;
        self.others.iter().try_for_each(|other| other.wait_for(&marker, CU_EVENT_WAIT_DEFAULT))
    }

    fn join(&self) -> PyResult<()> {
        self.others.iter().try_for_each(|other| self.origin.follow(other))
    }

    /// Ends the capture whatever has happened in it, so that the streams work again.
    fn end(&mut self, py: Python<'_>, is_wanted: bool) -> PyResult<()> {
        let State::Capturing(capture) = self.state else { return Ok(()) };
        self.state = State::Failed;
        let block = OPEN.lock().extract_if(.., |block| block.capture == capture).next();
        OPEN_COUNT.fetch_sub(1, Ordering::Relaxed);
        let (_current, mut graph, mut handle) =
            (self.origin.context.enter()?, CUgraph::NULL, CUgraphExec::NULL);
        let joined = self.join();
        let mut result = cuda!(cuStreamEndCapture(self.origin.handle, &mut graph)).and(joined);
        if is_wanted && result.is_ok() {
            result = py.detach(|| cuda!(cuGraphInstantiateWithFlags(&mut handle, graph, 0)));
        }
        if !graph.is_null() {
            _ = try_cuda!(cuGraphDestroy(graph));
        }
        if is_wanted {
            result?;
            let kept = block.map(|block| block.kept).unwrap_or_default();
            self.state = State::Captured(Arc::new(Executable { handle, kept }));
        }
        memory::release_finished(py);
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        Python::try_attach(|py| self.end(py, false));
    }
}

#[pymethods]
impl Graph {
    fn __enter__(mut this: PyRefMut<'_, Self>) -> PyResult<PyRefMut<'_, Self>> {
        if !matches!(this.state, State::New) {
            return Err(PyRuntimeError::new_err(
                "a graph is captured once; call capture() for another",
            ));
        }
        refuse_in_group("a capture")?;
        if this.others.iter().chain([&this.origin]).any(|queue| queue.is_captured()) {
            return Err(PyRuntimeError::new_err("one of the streams is already being captured"));
        }
        let _current = this.origin.context.enter()?;
        // In a stricter mode, the collection of any unrelated array would spoil the capture.
        cuda!(cuStreamBeginCapture_v2(this.origin.handle, CU_STREAM_CAPTURE_MODE_RELAXED))?;
        let capture = capture_of(&this.origin).unwrap_or_default();
        OPEN.lock().push(Block {
            capture,
            thread: std::thread::current().id(),
            kept: Kept::default(),
        });
        OPEN_COUNT.fetch_add(1, Ordering::Relaxed);
        this.state = State::Capturing(capture);
        if let Err(error) = this.fork() {
            let py = this.py();
            return this.end(py, false).and(Err(error));
        }
        Ok(this)
    }

    fn __exit__(
        &mut self,
        kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        self.end(kind.py(), kind.is_none())
    }

    /// Queue the work `times` times, after the earlier work of all its streams and before their later work.
    #[pyo3(signature = (times = 1))]
    fn __call__(&self, py: Python<'_>, times: i64) -> PyResult<()> {
        let State::Captured(executable) = &self.state else {
            return Err(PyRuntimeError::new_err(
                "a graph can run only after its `with` block has ended with no error",
            ));
        };
        if times < 0 {
            return Err(wrong_value(format!("times: {times} is negative")));
        }
        // An abort frees what the graph's collectives use.
        executable.kept.ranks.values().try_for_each(|rank| rank.handle().map(drop))?;
        keep(&self.origin, |kept| {
            kept.add(executable);
            executable.kept.ranks.values().for_each(|rank| kept.add_rank(rank));
        });
        py.detach(|| self.join())?;
        let launch = || cuda!(cuGraphLaunch(executable.handle, self.origin.handle));
        let acquaintance = Acquaintance::default();
        let launched = (0..times).try_for_each(|_| {
            self.origin.resubmit(py, &acquaintance, executable.kept.memories.values(), launch)?;
            py.check_signals()
        });
        launched.and(py.detach(|| self.fork()))
    }
}

/// Record the work that a `with` block gives to some streams, of any devices, instead of running it.
///
/// The graph keeps alive the views, kernels and communicators that it uses.
#[pyfunction]
#[pyo3(signature = (stream, *others))]
pub fn capture(stream: &Bound<'_, PyAny>, others: &Bound<'_, PyTuple>) -> PyResult<Graph> {
    let capturable = |stream: &Bound<'_, PyAny>| {
        let queue = Queue::of(stream, || Context::default(stream.py()))?;
        if queue.handle == CUstream::LEGACY {
            return Err(wrong_value(
                "a default stream cannot be captured; make one with gpupool.Stream()",
            ));
        }
        Ok(queue)
    };
    let origin = capturable(stream).blame("stream")?;
    let others = others
        .iter()
        .enumerate()
        .map(|(place, other)| capturable(&other).blame(format_args!("others[{place}]")));
    let mut others = others.collect::<PyResult<Vec<_>>>()?;
    others.retain(|other| *other != origin);
    Ok(Graph { origin, others, state: State::New })
}
