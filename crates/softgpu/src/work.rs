//! The kinds of work that a stream holds, and where each runs.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use gpupool_api::launch::Shape;
use gpupool_api::{CudaError, CudaResult};
use gpupool_jit::{Failure, FaultKind, Grid, Kernel, Launch, Moment, Placement};

use crate::engine::{Engine, as_host_function};
use crate::memory::Retired;
use crate::pages::pointer;
use crate::routine::Routine;
use crate::stream::Stream;
use crate::symbol::plain_name;
use crate::transfer::Transfer;
use crate::words::Word;

/// A transfer up to this size takes less time than handing it to an engine would.
const INLINE_BYTES: usize = 32 << 10;

pub enum Work {
    /// Only a place in the order, and perhaps the time when it was reached.
    Mark(Option<Arc<OnceLock<Instant>>>),
    Kernel(KernelLaunch),
    Routine(Arc<Routine>),
    Transfer(Transfer),
    Word(Word),
    /// The program's code, which is told whether the context is still healthy.
    Host(Box<dyn FnOnce(CudaResult<()>) + Send>),
    /// Brief bookkeeping, which is done even after a fault.
    Chore(Box<dyn FnOnce() + Send>),
    /// A free in stream order, which is also done after a fault.
    Free(Retired),
}

#[derive(Clone)]
pub struct KernelLaunch {
    pub kernel: Kernel,
    pub shape: Shape,
    pub parameters: Vec<u8>,
    pub cooperative: bool,
    /// How many of its blocks one multiprocessor holds.
    pub resident: u32,
}

/// Unless it is `Done`, the work calls [`Stream::finish`] when it ends.
pub enum Started {
    Done,
    OnEngine,
    Grid(Grid),
}

impl Work {
    /// The program's function, which is not called after a fault.
    pub fn host_function(function: unsafe extern "C" fn(*mut c_void), data: u64) -> Self {
        // SAFETY: the program's function, with its own data.
        let call = move |()| unsafe { function(pointer(data)) };
        Self::Host(Box::new(move |status| _ = status.map(call)))
    }

    /// `awaited` says that the calling thread has nothing to do but wait for this work.
    pub fn start(self, stream: &Arc<Stream>, awaited: bool) -> Started {
        let context = &stream.context;
        match self {
            Self::Mark(None) => {}
            Self::Mark(Some(time)) => {
                _ = time.set(Instant::now());
                stream.timeline.reach(Moment::now());
            }
            Self::Chore(chore) => chore(),
            Self::Free(retired) => {
                let removed = context.driver.memory.write().remove(&retired);
                drop(removed);
            }
            Self::Host(_) if context.driver.check.is_some_and(|check| check.is_exiting()) => {}
            Self::Host(function) => {
                let call = |status| as_host_function(|| function(status));
                return hand_over(&context.host_functions, stream, call);
            }
            _ if context.check().is_err() => {}
            Self::Transfer(transfer)
                if transfer.bytes() <= INLINE_BYTES && !transfer.is_slowed(context) =>
            {
                transfer.run(context);
            }
            Self::Transfer(transfer) if awaited => {
                transfer.run(context);
                stream.timeline.reach(Moment::now());
            }
            Self::Transfer(transfer) => {
                let engine = transfer.engine(context);
                let own = context.clone();
                return hand_over(engine, stream, move |status| {
                    _ = status.map(|()| transfer.run(&own))
                });
            }
            Self::Routine(routine) => {
                let own = stream.clone();
                let run = move |status: CudaResult<()>| _ = status.map(|()| routine.run(&own));
                return hand_over(&context.device.routines, stream, run);
            }
            Self::Word(word) => return word.start(stream),
            Self::Kernel(launch) => return launch.start(stream),
        }
        Started::Done
    }
}

fn hand_over(
    engine: &Engine,
    stream: &Arc<Stream>,
    job: impl FnOnce(CudaResult<()>) + Send + 'static,
) -> Started {
    let own = stream.clone();
    let queued = engine.run(move || {
        job(own.context.check());
        own.timeline.reach(Moment::now());
        own.finish();
    });
    if queued {
        return Started::OnEngine;
    }
    stream.context.stop(CudaError::OPERATING_SYSTEM, Some("the host refused to start a thread"));
    Started::Done
}

impl KernelLaunch {
    fn start(self, stream: &Arc<Stream>) -> Started {
        let (context, multiprocessors) = (&stream.context, stream.multiprocessors());
        let (pacer, links) = (&context.device.pacer, context.driver.peer_links.as_ref());
        let placement = Placement {
            floor: &pacer.floor,
            multiprocessors: stream
                .green
                .as_ref()
                .map_or(pacer.multiprocessors, |it| it.multiprocessors),
            resident: self.resident,
            priority: stream.priority,
        };
        let witness = stream.witness();
        let launch = Launch {
            dynamic_shared_bytes: self.shape.dynamic_shared_bytes,
            cooperative: self.cooperative,
            multiprocessors,
            placement: Some(placement),
            timeline: Some(&stream.timeline),
            system: Some(&context.system),
            witness: witness.as_ref(),
            ..Launch::new(self.shape.grid, self.shape.block, &self.parameters)
        };
        context.driver.watch.rouse(context.driver);
        let running = pacer.begin(&self.shape, self.resident, multiprocessors);
        let (own, pace) = (stream.clone(), move |usage| running.end(usage, links));
        let done = move |outcome| {
            if let Err(Failure::Fault(mut fault)) = outcome {
                fault.kernel = plain_name(&fault.kernel);
                if let Some(check) = own.context.driver.check {
                    check.report_fault(&fault, &own.context.driver.memory.read());
                }
                own.context.stop(fault_code(fault.kind), Some(&fault.to_string()));
            }
            own.context.driver.words.ring_after_kernel();
            own.finish();
        };
        self.kernel.launch_paced(&launch, pace, done).map(Started::Grid).unwrap_or_else(|error| {
            let cause = format!("cannot start kernel {}: {error}", self.kernel.info().name);
            context.stop(CudaError::LAUNCH_OUT_OF_RESOURCES, Some(&cause));
            Started::Done
        })
    }
}

fn fault_code(kind: FaultKind) -> CudaError {
    match kind {
        FaultKind::IllegalAddress | FaultKind::InvalidFree => CudaError::ILLEGAL_ADDRESS,
        FaultKind::Misaligned => CudaError::MISALIGNED_ADDRESS,
        FaultKind::Trap | FaultKind::Deadlock | FaultKind::NotCooperative => {
            CudaError::LAUNCH_FAILED
        }
        FaultKind::Assert => CudaError::ASSERT,
        FaultKind::StackOverflow => CudaError::HARDWARE_STACK_ERROR,
        FaultKind::InvalidTarget => CudaError::INVALID_PC,
        FaultKind::IllegalInstruction => CudaError::ILLEGAL_INSTRUCTION,
        FaultKind::OutOfMemory => CudaError::LAUNCH_OUT_OF_RESOURCES,
    }
}
