//! Graphs. The client sends one as calls on streams, and the worker captures those to make a graph of the driver's.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use gpupool_api::memop::MemOp;
use gpupool_api::*;
use gpupool_wire::session::graph::{MAX_CALLS, Step};
use gpupool_wire::session::question::{BuildGraph, Kind};
use gpupool_wire::session::{Answers, Id, MAX_STREAMS, Path, Work, decode};
use rustc_hash::FxHashMap;

use crate::context::{Context, Event};
use crate::objects::Object;
use crate::stream::Stream;
use crate::{Worker, driver};

pub const MAX_GRAPHS: usize = 1 << 16;

/// A bound on the host memory of all graphs, in which each call counts for its node in the driver too.
const MAX_HELD_BYTES: usize = 4 << 30;
const BYTES_PER_CALL: usize = 1 << 10;
static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub struct Graph {
    raw: CUgraphExec,
    contexts: Vec<Arc<Context>>,
    /// A graph keeps no module loaded and no memory pinned, so each launch checks them.
    functions: FxHashMap<Id, Weak<Object>>,
    pinned: Vec<(u64, usize)>,
    /// Those of each kernel, for offloading.
    arguments: Vec<Vec<u8>>,
    /// Whether it waits for a value in memory.
    waits: bool,
    calls: usize,
    bytes: usize,
    /// How many launches have arrived, and how many of them no longer wait here.
    arrived: AtomicU64,
    departed: AtomicU64,
}

/// One launch. The driver runs a graph's launches in the order in which it gets them, so none may overtake another.
pub struct Turn {
    graph: Arc<Graph>,
    number: u64,
    _functions: Vec<Arc<Object>>,
}

impl Graph {
    pub fn uses(&self, context: &Arc<Context>) -> bool {
        self.contexts.iter().any(|own| Arc::ptr_eq(own, context))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        HELD_BYTES.fetch_sub(self.bytes, Ordering::Relaxed);
        if !self.raw.is_null() {
            // SAFETY: nothing else holds it. The driver finishes its launches first, without blocking.
            _ = unsafe { driver().cuGraphExecDestroy(self.raw) };
        }
    }
}

impl Turn {
    pub fn waits(&self) -> bool {
        self.graph.waits
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.graph.departed.fetch_add(1, Ordering::SeqCst);
    }
}

impl Worker {
    pub fn admit_graph(&self, id: Id) -> CudaResult<Turn> {
        let graph = self.graphs.lock().get(id)?;
        graph.pinned.iter().try_for_each(|&(address, bytes)| self.pinned.check(address, bytes))?;
        let functions = graph.functions.values().map(Weak::upgrade).collect::<Option<_>>();
        let _functions = functions.ok_or(CudaError::INVALID_HANDLE)?;
        Ok(Turn { number: graph.arrived.fetch_add(1, Ordering::SeqCst), graph, _functions })
    }

    /// Says whether the driver has it. If not, the schedule is resumed when it may.
    pub fn launch_graph(
        &'static self,
        Turn { graph, number, .. }: &Turn,
        stream: &Stream,
    ) -> CudaResult<bool> {
        if graph.departed.load(Ordering::SeqCst) < *number
            || (graph.waits && !graph.contexts.iter().all(|context| self.may_wait(context)))
        {
            return Ok(false);
        }
        // SAFETY: the handles are held, and what the graph names was checked on admission.
        unsafe { driver().cuGraphLaunch(graph.raw, stream.raw) }?;
        graph.arguments.iter().for_each(|arguments| self.offload.launched(arguments));
        // A graph takes more of the driver's queue than one call does.
        (0..(2 + graph.calls / 16).min(128)).for_each(|_| _ = stream.count_call());
        Ok(true)
    }

    fn note(&self, graph: &mut Graph, work: &Work) -> CudaResult<()> {
        match *work {
            Work::Launch(ref launch) => {
                let function = self.objects.lock().get(launch.function, Kind::Function)?;
                graph.functions.insert(launch.function, Arc::downgrade(&function));
                graph.arguments.push(launch.arguments.to_vec());
            }
            Work::Copy { source: address, bytes, path: Path::FromPinned, .. }
            | Work::Copy { target: address, bytes, path: Path::ToPinned, .. } => {
                graph.pinned.push((address, bytes))
            }
            Work::Copy { path: Path::Peer { target, source }, .. } => {
                for context in [self.context(target)?, self.context(source)?] {
                    graph.contexts.extend((!graph.uses(&context)).then_some(context));
                }
            }
            Work::Word { operation, address, value, flags } => {
                graph.waits |= MemOp { operation, address, value, flags }.is_wait()
            }
            Work::Library(ref call) => graph.arguments.push(call.arguments.to_vec()),
            Work::Copy { .. } | Work::Call(_) => {}
            _ => return Err(CudaError::INVALID_VALUE),
        }
        Ok(())
    }

    /// Makes the steps' calls, while the first lane is being captured. `events` must outlive the capture.
    fn capture(
        &self,
        lanes: &[Arc<Stream>],
        steps: Vec<Step>,
        events: &mut Vec<Event>,
    ) -> CudaResult<()> {
        let (origin, others) = lanes.split_first().ok_or(CudaError::INVALID_VALUE)?;
        let (start, mut marks) = (record(origin, events)?, FxHashMap::default());
        others.iter().try_for_each(|lane| wait(lane, start))?;
        for (index, step) in steps.into_iter().enumerate() {
            let lane = lanes.get(step.lane).ok_or(CudaError::INVALID_VALUE)?;
            for earlier in &step.after {
                wait(lane, *marks.get(earlier).ok_or(CudaError::INVALID_VALUE)?)?;
            }
            lane.context.enter()?;
            step.work
                .into_iter()
                .try_for_each(|work| self.call_directly(self.admit(lane, work)?))?;
            if step.is_awaited {
                marks.insert(index, record(lane, events)?);
            }
        }
        others.iter().try_for_each(|lane| wait(origin, record(lane, events)?))
    }
}

/// The event goes back among the spare ones later, and whoever takes it from there records it anew.
fn record(lane: &Stream, events: &mut Vec<Event>) -> CudaResult<CUevent> {
    lane.context.enter()?;
    let event = events.push_mut(lane.context.event(false)?);
    // SAFETY: both handles are held.
    unsafe { driver().cuEventRecord(event.raw, lane.raw) }.map(|()| event.raw)
}

fn wait(lane: &Stream, event: CUevent) -> CudaResult<()> {
    lane.context.enter()?;
    // SAFETY: both handles are held.
    unsafe { driver().cuStreamWaitEvent(lane.raw, event, 0) }
}

impl Answers<BuildGraph> for Worker {
    fn answer(&'static self, question: BuildGraph) -> CudaResult<()> {
        let steps: Vec<Step> = decode(&question.steps).map_err(|_| CudaError::INVALID_VALUE)?;
        let mut graph = Graph::default();
        graph.calls = steps.iter().map(|step| step.work.len().max(1)).sum();
        if graph.calls > MAX_CALLS || !(1..=MAX_STREAMS).contains(&question.lanes.len()) {
            return Err(CudaError::INVALID_VALUE);
        }
        graph.bytes = 2 * question.steps.len() + graph.calls * BYTES_PER_CALL;
        if HELD_BYTES.fetch_add(graph.bytes, Ordering::Relaxed) + graph.bytes > MAX_HELD_BYTES {
            export::say_once(&format!(
                "a process's graphs may take {} GiB on a node",
                MAX_HELD_BYTES >> 30
            ));
            return Err(CudaError::OUT_OF_MEMORY);
        }
        let lane = |&context| Stream::create(Id::default(), self.context(context)?, true, 0);
        let lanes = question.lanes.iter().map(lane).collect::<CudaResult<Vec<_>>>()?;
        graph.contexts.extend(lanes.iter().map(|lane| lane.context.clone()));
        steps
            .iter()
            .flat_map(|step| &step.work)
            .try_for_each(|work| self.note(&mut graph, work))?;

        let (origin, mut events, mut captured) = (&lanes[0], Vec::new(), CUgraph::NULL);
        origin.context.enter()?;
        // SAFETY: the stream is held, and the results are locals. The relaxed mode forbids other threads nothing.
        unsafe {
            driver().cuStreamBeginCapture_v2(origin.raw, CU_STREAM_CAPTURE_MODE_RELAXED)?;
            let queued = self.capture(&lanes, steps, &mut events).and(origin.context.enter());
            let ended = driver().cuStreamEndCapture(origin.raw, &raw mut captured);
            let built = queued
                .and(ended)
                .and_then(|()| {
                    driver().cuGraphInstantiateWithFlags(&raw mut graph.raw, captured, 0)
                })
                // A first launch would otherwise do this on the dispatcher.
                .and_then(|()| driver().cuGraphUpload(graph.raw, origin.raw));
            built.and(ended.and_then(|()| driver().cuGraphDestroy(captured)))?;
        }
        self.graphs.lock().insert(question.graph, &Arc::new(graph))
    }
}
