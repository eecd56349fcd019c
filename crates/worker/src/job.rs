//! One piece of a stream's work: checked when it arrives, and turned into driver calls when its turn comes.

use std::borrow::Cow;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use gpupool_api::memop::{MemOp, Spelling};
use gpupool_api::*;
use gpupool_wire::session::peer::Exchange;
use gpupool_wire::session::question::Kind;
use gpupool_wire::session::{CHUNK_BYTES, Id, Keep, Launch, Packed, Path, Work};

use crate::completion::Then;
use crate::context::Context;
use crate::graph::Turn;
use crate::interprocess::EventWait;
use crate::library::Errand;
use crate::objects::Object;
use crate::peer::Peer;
use crate::queues::Lane;
use crate::schedule::Gates;
use crate::stream::{Mark, Stream};
use crate::{Worker, driver};

pub struct Job<'a> {
    pub stream: Arc<Stream>,
    step: Step<'a>,
}

enum Step<'a> {
    Launch(Launch<'a>, Arc<Object>),
    Call(Packed),
    Library(Errand),
    Copy {
        target: u64,
        source: u64,
        bytes: usize,
        between: Between,
    },
    Upload {
        target: u64,
        bytes: Cow<'a, [u8]>,
    },
    Download {
        source: u64,
        bytes: usize,
    },
    Mark {
        id: Id,
        kept: Option<Arc<Mark>>,
        keep: Keep,
    },
    Wait(Arc<Mark>),
    Hold(Id),
    /// A hold whose mark the driver has.
    Held,
    Await {
        signal: Id,
        stream: Id,
        mark: Id,
    },
    Exchange(Box<Outing>),
    Graph(Turn),
    Word(MemOp),
    AwaitShared(EventWait),
}

/// A copy to or from another worker.
struct Outing {
    exchange: Exchange,
    peer: Arc<Peer>,
    near: Arc<Context>,
    /// Present once it has been started.
    result: Option<Arc<OnceLock<CudaResult<()>>>>,
}

enum Between {
    DeviceAndDevice,
    PinnedAndDevice,
    DeviceAndPinned,
    Peers { target: Arc<Context>, source: Arc<Context> },
}

impl Step<'_> {
    /// Whether it has yet to start kernels.
    fn is_launch(&self) -> bool {
        match self {
            Self::Library(errand) => !errand.has_begun(),
            step => matches!(step, Self::Launch(..) | Self::Graph(_)),
        }
    }
}

impl Job<'_> {
    pub fn lane(&self) -> Lane {
        let follows_context = match &self.step {
            Step::Word(word) => word.is_wait(),
            Step::Graph(turn) => turn.waits(),
            _ => false,
        };
        Lane { follows_context, ..self.stream.lane }
    }

    /// About how much memory the job holds while it waits. It does not change as the job advances.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match &self.step {
                Step::Launch(launch, _) => {
                    launch.arguments.len() + size_of_val(&launch.attributes[..])
                }
                Step::Call(call) => call.text.len() + size_of_val(&call.words[..]),
                Step::Library(errand) => errand.bytes,
                Step::Upload { bytes, .. } => bytes.len(),
                Step::Exchange(_) => size_of::<Outing>(),
                _ => 0,
            }
    }

    pub fn into_owned(self) -> Job<'static> {
        let step = match self.step {
            Step::Launch(launch, function) => Step::Launch(
                Launch { arguments: launch.arguments.into_owned().into(), ..launch },
                function,
            ),
            Step::Upload { target, bytes } => {
                Step::Upload { target, bytes: bytes.into_owned().into() }
            }
            Step::Call(call) => Step::Call(call),
            Step::Library(errand) => Step::Library(errand),
            Step::Copy { target, source, bytes, between } => {
                Step::Copy { target, source, bytes, between }
            }
            Step::Download { source, bytes } => Step::Download { source, bytes },
            Step::Mark { id, kept, keep } => Step::Mark { id, kept, keep },
            Step::Wait(mark) => Step::Wait(mark),
            Step::Hold(id) => Step::Hold(id),
            Step::Held => Step::Held,
            Step::Graph(turn) => Step::Graph(turn),
            Step::Await { signal, stream, mark } => Step::Await { signal, stream, mark },
            Step::Exchange(outing) => Step::Exchange(outing),
            Step::Word(word) => Step::Word(word),
            Step::AwaitShared(wait) => Step::AwaitShared(wait),
        };
        Job { stream: self.stream, step }
    }
}

impl Worker {
    /// Looks up all that the work names, so that the client may let go of it afterwards.
    pub fn admit<'a>(&self, stream: &Arc<Stream>, work: Work<'a>) -> CudaResult<Job<'a>> {
        let step = match work {
            Work::Launch(launch) => {
                let function = self.objects.lock().get(launch.function, Kind::Function)?;
                Step::Launch(launch, function)
            }
            Work::Call(call) => Step::Call(call),
            Work::Library(call) => Step::Library(Errand::admit(call)?),
            Work::Copy { target, source, bytes, path } => {
                let between = match path {
                    Path::WithinDevice => Between::DeviceAndDevice,
                    Path::FromPinned => {
                        self.pinned.check(source, bytes).map(|()| Between::PinnedAndDevice)?
                    }
                    Path::ToPinned => {
                        self.pinned.check(target, bytes).map(|()| Between::DeviceAndPinned)?
                    }
                    Path::Peer { target, source } => Between::Peers {
                        target: self.context(target)?,
                        source: self.context(source)?,
                    },
                };
                Step::Copy { target, source, bytes, between }
            }
            Work::Upload { target, bytes } => Step::Upload { target, bytes },
            Work::Download { source, bytes } => Step::Download { source, bytes },
            Work::Mark { id, keep: keep @ (Keep::No | Keep::Stamp) } => {
                Step::Mark { id, kept: None, keep }
            }
            Work::Mark { id, keep } => {
                let (context, progress) = (stream.context.clone(), stream.progress.clone());
                let mark = Arc::new(Mark { context, progress, event: OnceLock::new() });
                self.marks.lock().insert(id, &mark)?;
                Step::Mark { id, kept: Some(mark), keep }
            }
            Work::Wait(id) => Step::Wait(self.marks.lock().get(id)?),
            Work::Graph(id) => Step::Graph(self.admit_graph(id)?),
            Work::Hold(id) => Step::Hold(id),
            Work::Word { operation, address, value, flags } => {
                Step::Word(MemOp { operation, address, value, flags }.checked(Spelling::Second)?)
            }
            Work::AwaitShared { event, number } => {
                Step::AwaitShared(self.event_wait(event, number)?)
            }
            Work::Await { signal, stream, mark } => Step::Await { signal, stream, mark },
            Work::Exchange(exchange) => {
                let (peer, near) =
                    (self.peer(exchange.peer)?, self.context(exchange.near.context)?);
                Step::Exchange(Box::new(Outing { exchange: *exchange, peer, near, result: None }))
            }
        };
        Ok(Job { stream: stream.clone(), step })
    }

    /// Gives the driver as much of a job as it can take, and says whether the job is gone.
    pub fn issue(&'static self, job: &mut Job, gates: &mut Gates) -> bool {
        let Job { stream, step } = job;
        let Some(_still) = self.offload.pass(stream, step.is_launch()) else {
            return false;
        };
        let entered = stream.context.check().and_then(|()| stream.enter());
        entered.and_then(|()| self.advance(stream, step, gates)).unwrap_or_else(|error| {
            gates.remove(&stream.lane.stream);
            self.fail(&stream.context, error);
            true
        })
    }

    fn advance(
        &'static self,
        stream: &Arc<Stream>,
        step: &mut Step,
        gates: &mut Gates,
    ) -> CudaResult<bool> {
        if stream.is_full() {
            return Ok(false);
        }
        match step {
            Step::Launch(launch, function) => {
                start(launch, function, stream)?;
                self.offload.launched(&launch.arguments);
            }
            Step::Call(call) => self.queue_call(call, stream)?,
            Step::Library(errand) => {
                if !self.run_errand(errand, stream)? {
                    return Ok(false);
                }
            }
            Step::Graph(turn) => {
                if !self.launch_graph(turn, stream)? {
                    return Ok(false);
                }
            }
            Step::Copy { target, source, bytes, between } => {
                copy(*target, *source, *bytes, between, stream)?
            }
            Step::Wait(mark) => {
                // Work that waits on a failed context would go on with data that was never written.
                mark.context.check().or_else(|error| mark.event.get().map(drop).ok_or(error))?;
                let Some(event) = mark.event.get() else { return Ok(false) };
                // SAFETY: both handles are held.
                unsafe { driver().cuStreamWaitEvent(stream.raw, event.raw, 0) }?;
            }
            Step::Upload { target, bytes } => return self.upload(stream, *target, bytes),
            Step::Download { source, bytes } => return self.download(stream, source, bytes),
            Step::Mark { id, kept, keep } => {
                let then = if *keep == Keep::Stamp { Then::Stamp(*id) } else { Then::Report(*id) };
                let event =
                    self.follow(stream, matches!(keep, Keep::ForTiming | Keep::Stamp), then)?;
                kept.as_ref().map(|mark| mark.event.set(event));
                return Ok(true);
            }
            Step::Hold(id) => {
                gates.insert(stream.lane.stream, Default::default());
                self.follow(stream, false, Then::Report(*id))?;
                *step = Step::Held;
                return Ok(false);
            }
            Step::Held => return self.pass_gate(stream, gates),
            Step::Word(word) => {
                if !self.issue_word(stream, *word)? {
                    return Ok(false);
                }
            }
            Step::AwaitShared(wait) => return self.pass_event(wait, &stream.context),
            Step::Await { signal, stream, mark } => {
                if !self.pass_signal(*signal, *stream, *mark)? {
                    return Ok(false);
                }
            }
            Step::Exchange(outing) => {
                let Outing { exchange, peer, near, result } = &mut **outing;
                if let Some(result) = result {
                    return result.get().map_or(Ok(false), |outcome| outcome.map(|()| true));
                }
                let after = self.follow(stream, false, Then::Nothing)?;
                *result = Some(self.start_exchange(*exchange, peer.clone(), near.clone(), after));
                return Ok(false);
            }
        }
        if stream.count_call() {
            self.follow(stream, false, Then::Nothing)?;
        }
        Ok(true)
    }

    /// Makes a job's one driver call in a stream that is being captured, where nothing runs or waits.
    pub fn call_directly(&self, Job { stream, step }: Job) -> CudaResult<()> {
        match step {
            Step::Launch(launch, function) => start(&launch, &function, &stream),
            Step::Call(call) => self.queue_call(&call, &stream),
            Step::Copy { target, source, bytes, between } => {
                copy(target, source, bytes, &between, &stream)
            }
            Step::Library(errand) => errand.capture(&stream),
            Step::Word(word) => crate::words::send(&stream, word),
            _ => Err(CudaError::INVALID_VALUE),
        }
    }

    fn pass_gate(&'static self, stream: &Arc<Stream>, gates: &mut Gates) -> CudaResult<bool> {
        let gate = gates.get_mut(&stream.lane.stream).ok_or(CudaError::ILLEGAL_STATE)?;
        while let Some((target, bytes)) = gate.fed.front() {
            if stream.is_full() || !self.upload(stream, *target, bytes)? {
                return Ok(false);
            }
            gate.fed.pop_front();
        }
        Ok(gate.released && gates.remove(&stream.lane.stream).is_some())
    }

    fn upload(&'static self, stream: &Arc<Stream>, target: u64, bytes: &[u8]) -> CudaResult<bool> {
        if !(1..=CHUNK_BYTES).contains(&bytes.len()) {
            return Err(CudaError::INVALID_VALUE);
        }
        let Some(slot) = self.take_slot(stream, bytes.len()) else { return Ok(false) };
        // SAFETY: the slot is this long, and ours until the event that follows.
        unsafe { (slot.address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        copy(target, slot.address as u64, slot.bytes, &Between::PinnedAndDevice, stream)?;
        stream.count_call();
        self.follow(stream, false, Then::FreeSlot).map(|_| true)
    }

    fn download(
        &'static self,
        stream: &Arc<Stream>,
        source: &mut u64,
        bytes: &mut usize,
    ) -> CudaResult<bool> {
        while *bytes > 0 {
            let Some(slot) = self.take_slot(stream, CHUNK_BYTES.min(*bytes)) else {
                return Ok(false);
            };
            copy(slot.address as u64, *source, slot.bytes, &Between::DeviceAndPinned, stream)?;
            stream.count_call();
            self.follow(stream, false, Then::Send(slot))?;
            *source = source.wrapping_add(slot.bytes as u64);
            *bytes -= slot.bytes;
        }
        Ok(true)
    }
}

fn copy(
    target: u64,
    source: u64,
    bytes: usize,
    between: &Between,
    stream: &Stream,
) -> CudaResult<()> {
    let (driver, stream) = (driver(), stream.raw);
    // SAFETY: host addresses are staging slots or were checked on admission, and the driver checks device addresses.
    unsafe {
        match between {
            Between::DeviceAndDevice => driver.cuMemcpyDtoDAsync_v2(target, source, bytes, stream),
            Between::PinnedAndDevice => {
                driver.cuMemcpyHtoDAsync_v2(target, source as *const c_void, bytes, stream)
            }
            Between::DeviceAndPinned => {
                driver.cuMemcpyDtoHAsync_v2(target as *mut c_void, source, bytes, stream)
            }
            // Mapped memory has no implicit peer access, and only this call copies it without.
            Between::Peers { target: to, source: from } => {
                driver.cuMemcpyPeerAsync(target, to.raw, source, from.raw, bytes, stream)
            }
        }
    }
}

fn start(launch: &Launch, function: &Object, stream: &Stream) -> CudaResult<()> {
    let layout = function.layout.get().ok_or(CudaError::INVALID_HANDLE)?;
    if launch.arguments.len() != launch::packed_size(layout)
        || launch.attributes.iter().any(|(id, _)| Launch::carries(*id).is_none())
    {
        return Err(CudaError::INVALID_VALUE);
    }
    let mut params: Vec<_> = layout
        .iter()
        .map(|(offset, _)| launch.arguments[*offset..].as_ptr().cast_mut().cast())
        .collect();
    let mut attributes: Vec<_> =
        launch.attributes.iter().map(|&(id, ints)| CUlaunchAttribute::new(id, ints)).collect();
    let config = CUlaunchConfig {
        gridDimX: launch.grid[0],
        gridDimY: launch.grid[1],
        gridDimZ: launch.grid[2],
        blockDimX: launch.block[0],
        blockDimY: launch.block[1],
        blockDimZ: launch.block[2],
        sharedMemBytes: launch.dynamic_shared_bytes,
        hStream: stream.raw,
        attrs: if attributes.is_empty() { std::ptr::null_mut() } else { attributes.as_mut_ptr() },
        numAttrs: attributes.len().try_into().map_err(|_| CudaError::INVALID_VALUE)?,
    };
    let params = if params.is_empty() { std::ptr::null_mut() } else { params.as_mut_ptr() };
    let function = CUfunction(function.raw);
    // SAFETY: each argument lies whole in the buffer, by the driver's own layout, and no attribute holds a pointer.
    let attempt = || unsafe {
        driver().cuLaunchKernelEx(&raw const config, function, params, std::ptr::null_mut())
    };
    match attempt() {
        Err(CudaError::INVALID_VALUE) if launch.dynamic_shared_bytes > 0 => {
            with_shared_limit(function, launch.dynamic_shared_bytes, attempt)
        }
        outcome => outcome,
    }
}

/// A launch that was within the function's limit on shared memory may have waited here while the program lowered it.
fn with_shared_limit(
    function: CUfunction,
    bytes: u32,
    launch: impl Fn() -> CudaResult<()>,
) -> CudaResult<()> {
    const LIMIT: CUfunction_attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let mut present = 0;
    // SAFETY: the caller holds the function, and the result is a local.
    unsafe {
        driver().cuFuncGetAttribute(&raw mut present, LIMIT, function)?;
        driver().cuFuncSetAttribute(function, LIMIT, bytes.cast_signed())?;
        launch().and(driver().cuFuncSetAttribute(function, LIMIT, present))
    }
}
