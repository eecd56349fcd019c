//! What graphs are made of here. A launch queues all of a graph's work at once, on streams of its own.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use gpupool_api::copy2d::Copy2d;
use gpupool_api::memop::MemOp;
use gpupool_api::*;
use gpupool_graph::{Calls, Graphs, Identity, Library, Outwait, Plan};

use crate::context::Context;
use crate::driver::driver;
use crate::green::Green;
use crate::routine::Routine;
use crate::stream::{Point, Stream, UNBOUNDED};
use crate::transfer::{Fill, Mode, Place, Transfer};
use crate::words::Word;
use crate::work::{KernelLaunch, Work};
use crate::{calls, current};

/// How many steps of one graph's launches may be unfinished before the next launch waits.
const MAX_QUEUED_STEPS: usize = 1 << 20;

pub static GRAPHS: LazyLock<Graphs<Host>> = LazyLock::new(Graphs::default);

/// This library, as graphs see it.
pub struct Host;

/// It holds no memory, so that the program can free what it names.
pub enum Task {
    Kernel(CUfunction, KernelLaunch),
    /// With the kinds of memory that it is from and to.
    Copy(Copy2d, Mode, (Place, Place)),
    Fill(Fill),
    Routine(Arc<Routine>),
    Words(Vec<MemOp>),
    /// The program's function, and its data.
    Host(unsafe extern "C" fn(*mut std::ffi::c_void), u64),
    Record(CUevent),
    Wait(CUevent),
}

pub struct Captured {
    context: Arc<Context>,
    green: Option<Arc<Green>>,
    task: Task,
}

#[derive(Default)]
pub struct Runner {
    plan: Plan<Captured>,
    /// The ends of its launches, less some that are past.
    launches: VecDeque<Point>,
}

/// Says whether the stream is being captured, and so has taken the task.
#[inline]
pub fn capture(stream: &Arc<Stream>, task: impl FnOnce() -> Task) -> CudaResult<bool> {
    GRAPHS.capture(stream, || task().of(stream))
}

impl Task {
    pub fn of(self, stream: &Stream) -> Captured {
        Captured { context: stream.context.clone(), green: stream.green.clone(), task: self }
    }
}

impl Captured {
    /// Checks the task as its call did. Events have no such work.
    fn work(&self) -> CudaResult<Vec<Work>> {
        let (context, driver) = (&self.context, self.context.driver);
        context.check()?;
        if self.green.as_ref().is_some_and(|green| green.is_destroyed()) {
            return Err(CudaError::CONTEXT_IS_DESTROYED);
        }
        Ok(vec![match &self.task {
            Task::Kernel(function, launch) => {
                driver.functions.get(function.0).map(|_| Work::Kernel(launch.clone()))?
            }
            Task::Copy(copy, mode, places) => match Transfer::of_copy(context, *copy, *mode)? {
                (transfer, found) if found == *places => Work::Transfer(transfer),
                _ => return Err(CudaError::INVALID_VALUE),
            },
            Task::Fill(fill) => Work::Transfer(Transfer::of_fill(context, *fill)?.0),
            Task::Routine(routine) => Work::Routine(routine.clone()),
            Task::Words(operations) => {
                let word = |&operation| Word::in_memory(context, operation).map(Work::Word);
                return operations.iter().filter(|it| it.bytes() > 0).map(word).collect();
            }
            Task::Host(function, data) => Work::host_function(*function, *data),
            Task::Record(event) | Task::Wait(event) => {
                return driver.events.get(event.0).map(|_| Vec::new());
            }
        }])
    }
}

impl gpupool_graph::Work for Captured {
    fn kind(&self) -> CUgraphNodeType {
        match self.task {
            Task::Kernel(..) | Task::Routine(_) => CU_GRAPH_NODE_TYPE_KERNEL,
            Task::Copy(..) => CU_GRAPH_NODE_TYPE_MEMCPY,
            Task::Fill(_) => CU_GRAPH_NODE_TYPE_MEMSET,
            Task::Words(_) => CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            Task::Host(..) => CU_GRAPH_NODE_TYPE_HOST,
            Task::Record(_) => CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Task::Wait(_) => CU_GRAPH_NODE_TYPE_WAIT_EVENT,
        }
    }

    fn place(&self) -> u64 {
        place(&self.context, self.green.as_deref())
    }

    fn check(&self) -> CudaResult<()> {
        self.work().map(drop)
    }
}

fn place(context: &Context, green: Option<&Green>) -> u64 {
    green.map_or(context.id, |green| green.handle.0) as u64
}

impl Library for Host {
    type Stream = Arc<Stream>;
    type Point = Point;
    type Work = Captured;
    type Runner = Runner;

    const CALLS: Calls = Calls {
        push_context: calls::cuCtxPushCurrent_v2,
        pop_context: calls::cuCtxPopCurrent_v2,
        create_stream: calls::cuStreamCreate,
        destroy_stream: calls::cuStreamDestroy_v2,
        launch: calls::cuLaunchKernelEx,
        copy: calls::cuMemcpy2DAsync_v2,
        fill: (calls::cuMemsetD2D8Async, calls::cuMemsetD2D16Async, calls::cuMemsetD2D32Async),
        host_function: calls::cuLaunchHostFunc,
    };

    fn graphs() -> &'static Graphs<Self> {
        &GRAPHS
    }

    fn enter() -> CudaResult<()> {
        driver().map(drop)
    }

    fn stream(handle: CUstream) -> CudaResult<Arc<Stream>> {
        current::healthy_stream(handle)
    }

    fn identify(stream: &Arc<Stream>) -> Identity {
        let is_blocking = stream.flags & CU_STREAM_NON_BLOCKING == 0;
        Identity {
            stream: stream.id as u64,
            context: stream.context.id as u64,
            family: is_blocking.then(|| place(&stream.context, stream.green.as_deref())),
            is_legacy: stream.is_legacy,
        }
    }

    fn context(handle: CUcontext) -> CudaResult<u64> {
        let context = if handle.is_null() { current::context() } else { driver()?.context(handle) };
        context.map(|context| context.id as u64)
    }

    fn prepare(runner: &mut Runner, plan: Plan<Captured>) -> CudaResult<()> {
        runner.plan = plan;
        Ok(())
    }

    fn launch(Runner { plan, launches }: &mut Runner, stream: &Arc<Stream>) -> CudaResult<()> {
        while launches.pop_front_if(|end| end.is_past()).is_some() {}
        if launches.len() * plan.steps.len() > MAX_QUEUED_STEPS {
            launches.iter().take(1).for_each(|end| end.wait(false));
        }
        let end = plan.replay::<Self>(stream, launches.back())?;
        launches.push_back(end);
        Ok(())
    }

    fn outwait(runner: &Runner) -> Outwait {
        let last = runner.launches.back().cloned();
        Box::new(move || last.iter().for_each(|end| end.wait(false)))
    }

    fn open_lane(work: &Captured, parent: &Arc<Stream>) -> CudaResult<Arc<Stream>> {
        let flags = CU_STREAM_NON_BLOCKING | UNBOUNDED;
        Ok(Stream::create_in(&work.context, work.green.clone(), flags, parent.priority))
    }

    fn close_lane(_: Arc<Stream>) {}

    fn queue(work: &Captured, lane: &Arc<Stream>) -> CudaResult<()> {
        let events = &work.context.driver.events;
        match work.task {
            Task::Record(event) => {
                GRAPHS.forget_event(event);
                events.get(event.0)?.record(lane)
            }
            Task::Wait(event) => events.get(event.0).map(|event| event.precede(lane)),
            _ => work.work().map(|all| all.into_iter().for_each(|work| _ = lane.submit(work))),
        }
    }

    fn mark(stream: &Arc<Stream>) -> CudaResult<Point> {
        Ok(stream.submit(Work::Mark(None)))
    }

    fn follow(stream: &Arc<Stream>, point: &Point) -> CudaResult<()> {
        stream.follow(Some(point.clone()));
        Ok(())
    }
}
