//! The calls that can be captured.

use std::ffi::c_void;
use std::sync::Arc;

use gpupool_api::memop::MemOp;
use gpupool_api::*;
use gpupool_wire::session::{Launch, LibraryCall, Packed, Work};

use super::GRAPHS;
use crate::calls;
use crate::context::Context;
use crate::green::Green;
use crate::handles::id;
use crate::session::{Session, session};
use crate::stream::Stream;
use crate::transfer::CapturedCopy;

pub enum Task {
    /// With the handle that the program launched.
    Kernel(CUfunction, Launch<'static>),
    /// A call of a math library, with its name.
    Library(&'static str, LibraryCall<'static>),
    Copy(CapturedCopy),
    /// A forwarded call, and the memory that it fills.
    Fill {
        call: Packed,
        address: u64,
        bytes: usize,
    },
    Words(Vec<MemOp>),
    /// The program's function, and its data.
    Host(unsafe extern "C" fn(*mut c_void), usize),
    Record(CUevent),
    Wait(CUevent),
}

pub struct Captured {
    pub context: Arc<Context>,
    pub green: Option<Arc<Green>>,
    pub task: Task,
}

impl Task {
    pub fn of(self, stream: &Stream) -> Captured {
        Captured { context: stream.context.clone(), green: stream.green.clone(), task: self }
    }
}

impl Captured {
    /// Checks the task as its call did, and gives it as work for its context's worker, if it needs nothing else.
    pub fn on_worker(&self, session: &'static Session) -> CudaResult<Option<Vec<Work<'static>>>> {
        let context = &self.context;
        context.check()?;
        if self.green.as_ref().is_some_and(|green| green.is_destroyed()) {
            return Err(CudaError::CONTEXT_IS_DESTROYED);
        }
        Ok(match &self.task {
            Task::Kernel(function, launch) => {
                session.launchable(context, *function)?;
                Some(vec![Work::Launch(launch.clone())])
            }
            Task::Library(_, call) => Some(vec![Work::Library(call.clone())]),
            Task::Copy(copy) => copy.on_worker(session, context)?,
            Task::Fill { call, address, bytes } => {
                let is_near = session.can_fill_here(context, *address, *bytes)?;
                is_near.then(|| vec![Work::Call(call.clone())])
            }
            Task::Words(operations) => {
                calls::check_words(session, context, operations)?;
                let work = |&MemOp { operation, address, value, flags }| Work::Word {
                    operation,
                    address,
                    value,
                    flags,
                };
                Some(operations.iter().map(work).collect())
            }
            Task::Host(..) => None,
            Task::Record(event) | Task::Wait(event) => {
                session.events.get(id(event.0)).map(|_| None)?
            }
        })
    }

    pub fn queue(&self, session: &'static Session, lane: &Arc<Stream>) -> CudaResult<()> {
        match &self.task {
            Task::Kernel(function, launch) => calls::start_kernel(
                session,
                lane,
                &*session.launchable(&self.context, *function)?,
                launch.clone(),
            ),
            Task::Library(name, call) => session.start_library_call(lane, name, call.clone()),
            Task::Copy(copy) => copy.queue(session, lane),
            Task::Fill { call, address, bytes } => {
                let send = |stream: &Arc<Stream>| session.enqueue(stream, Work::Call(call.clone()));
                session.fill(lane, *address, *bytes, send)
            }
            Task::Words(operations) => calls::queue_words(session, lane, operations),
            // SAFETY: the program's function, with its own data.
            Task::Host(function, data) => unsafe {
                calls::call_host(session, lane, *function, *data)
            },
            Task::Record(event) => {
                GRAPHS.forget_event(*event);
                session.record_event(&session.events.get(id(event.0))?, lane)
            }
            Task::Wait(event) => session.wait_for_event(&session.events.get(id(event.0))?, lane),
        }
    }
}

impl gpupool_graph::Work for Captured {
    fn kind(&self) -> CUgraphNodeType {
        match self.task {
            Task::Kernel(..) => CU_GRAPH_NODE_TYPE_KERNEL,
            // It is any number of kernels, which the program cannot look into.
            Task::Library(..) => CU_GRAPH_NODE_TYPE_GRAPH,
            Task::Copy(_) => CU_GRAPH_NODE_TYPE_MEMCPY,
            Task::Fill { .. } => CU_GRAPH_NODE_TYPE_MEMSET,
            Task::Words(_) => CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            Task::Host(..) => CU_GRAPH_NODE_TYPE_HOST,
            Task::Record(_) => CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Task::Wait(_) => CU_GRAPH_NODE_TYPE_WAIT_EVENT,
        }
    }

    fn place(&self) -> u64 {
        self.green.as_ref().map_or(self.context.id, |green| green.id).0
    }

    fn check(&self) -> CudaResult<()> {
        self.on_worker(session()?).map(drop)
    }
}
