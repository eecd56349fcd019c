//! The streams, events and buffers that a script uses, and the driver call for each of its ops.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Mutex;
use std::{ptr, thread};

use gpupool_api::ffi::made;
use gpupool_api::*;

use super::script::{Op, Question, Script};
use crate::Failure;
use crate::bench::sleeper::{NAME, PADDING, PTX};

/// The smallest block that PyTorch's allocator asks for.
const ALLOCATION_BYTES: usize = 2 << 20;

/// All of it lasts as long as the process. Each buffer is an address, with a half to read and a
/// half to write; only the driver touches them, and nothing depends on what they hold.
pub struct Stage {
    cuda: Driver,
    pub device_name: String,
    device: CUdevice,
    context: CUcontext,
    kernel: CUfunction,
    streams: Vec<CUstream>,
    events: Vec<CUevent>,
    unheeded: CUevent,
    /// Recorded once, with timing.
    past: [CUevent; 2],
    half: u64,
    on_device: u64,
    pinned: u64,
    pageable: u64,
    allocations: Mutex<Vec<CUdeviceptr>>,
}

impl Stage {
    pub fn new(script: &Script) -> Result<Self, Failure> {
        // SAFETY: `gpupool run` has put a CUDA driver under this name.
        let cuda = unsafe { Driver::load("libcuda.so.1") }?;
        let stage = Self::furnish(cuda, script);
        Ok(stage.map_err(|error| format!("cannot prepare the device for the replay: {error}"))?)
    }

    fn furnish(cuda: Driver, script: &Script) -> CudaResult<Self> {
        let half = script.buffer_bytes.max(1);
        let bytes = usize::try_from(2 * half).map_err(|_| CudaError::OUT_OF_MEMORY)?;
        // SAFETY: each pointer is to a live local or a string of the type and size that its call
        // expects, and each buffer has `bytes`.
        unsafe {
            cuda.cuInit(0)?;
            let device = made(|out| cuda.cuDeviceGet(out, 0))?;
            let mut name: [c_char; 256] = [0; 256];
            cuda.cuDeviceGetName(name.as_mut_ptr(), 255, device)?;
            let context = made(|out| cuda.cuDevicePrimaryCtxRetain(out, device))?;
            cuda.cuCtxSetCurrent(context)?;
            let module = made(|out| cuda.cuModuleLoadData(out, PTX.as_ptr().cast()))?;
            let stream = |_| made(|out| cuda.cuStreamCreate(out, CU_STREAM_NON_BLOCKING));
            let event = |flags| made(|out| cuda.cuEventCreate(out, flags));
            let untimed = |_| event(CU_EVENT_DISABLE_TIMING);
            let past = [event(0)?, event(0)?];
            past.iter().try_for_each(|&event| cuda.cuEventRecord(event, CUstream::NULL))?;
            // Writing the buffers commits their pages.
            let on_device = made(|out| cuda.cuMemAlloc_v2(out, bytes))?;
            cuda.cuMemsetD8Async(on_device, 1, bytes, CUstream::NULL)?;
            let pinned: *mut c_void = made(|out| cuda.cuMemHostAlloc(out, bytes, 0))?;
            pinned.write_bytes(1, bytes);
            cuda.cuCtxSynchronize()?;
            Ok(Self {
                device_name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                device,
                context,
                kernel: made(|out| cuda.cuModuleGetFunction(out, module, NAME.as_ptr()))?,
                streams: (0..script.streams).map(stream).collect::<CudaResult<_>>()?,
                events: (0..script.events).map(untimed).collect::<CudaResult<_>>()?,
                unheeded: untimed(0)?,
                past,
                half,
                on_device,
                pinned: pinned.expose_provenance() as u64,
                pageable: vec![1_u8; bytes].leak().as_mut_ptr().expose_provenance() as u64,
                allocations: Mutex::default(),
                cuda,
            })
        }
    }

    /// Lets the calling thread issue ops.
    pub fn enter(&self) -> CudaResult<()> {
        // SAFETY: the context is never released.
        unsafe { self.cuda.cuCtxSetCurrent(self.context) }
    }

    fn allocations(&self) -> std::sync::MutexGuard<'_, Vec<CUdeviceptr>> {
        self.allocations.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Allocates or frees until so many allocations are live.
    pub fn keep_allocations(&self, wanted: usize) -> CudaResult<()> {
        let live = self.allocations().len();
        let op = if live < wanted { Op::Allocate } else { Op::Free };
        (0..live.abs_diff(wanted)).try_for_each(|_| self.issue(op))
    }

    /// The length of a copy or fill, if the buffers have room for it.
    fn length(&self, bytes: u64) -> CudaResult<usize> {
        usize::try_from(bytes).ok().filter(|_| bytes <= self.half).ok_or(CudaError::INVALID_VALUE)
    }

    pub fn issue(&self, op: Op) -> CudaResult<()> {
        let cuda = &self.cuda;
        let on = |stream: u32| self.streams[stream as usize];
        let named = |event: Option<usize>| event.map_or(self.past[0], |event| self.events[event]);
        let host = |pinned| if pinned { self.pinned } else { self.pageable };
        let (source, target) = (self.on_device, self.on_device + self.half);
        // SAFETY: the handles and buffers are never released, `length` keeps each copy within
        // them, and the kernel's parameters are the two that it is given.
        unsafe {
            match op {
                Op::Kernel { stream, mut nanos } => {
                    let mut padding = PADDING;
                    let mut both = [(&raw mut nanos).cast(), (&raw mut padding).cast()];
                    let (both, extra) = (both.as_mut_ptr(), ptr::null_mut());
                    cuda.cuLaunchKernel(self.kernel, 1, 1, 1, 1, 1, 1, 0, on(stream), both, extra)
                }
                Op::Upload { stream, bytes, pinned } => {
                    let from = host(pinned) as *const c_void;
                    cuda.cuMemcpyHtoDAsync_v2(target, from, self.length(bytes)?, on(stream))
                }
                Op::Download { stream, bytes, pinned } => {
                    let to = (host(pinned) + self.half) as *mut c_void;
                    cuda.cuMemcpyDtoHAsync_v2(to, source, self.length(bytes)?, on(stream))
                }
                Op::Copy { stream, bytes } => {
                    cuda.cuMemcpyDtoDAsync_v2(target, source, self.length(bytes)?, on(stream))
                }
                Op::Fill { stream, bytes } => {
                    cuda.cuMemsetD8Async(target, 0, self.length(bytes)?, on(stream))
                }
                Op::Record { stream, event } => {
                    let event = event.map_or(self.unheeded, |event| self.events[event]);
                    cuda.cuEventRecord(event, on(stream))
                }
                Op::StreamWait { stream, event } => {
                    cuda.cuStreamWaitEvent(on(stream), named(event), 0)
                }
                Op::Query { event, until_done } => loop {
                    match cuda.cuEventQuery(named(event)) {
                        Err(CudaError::NOT_READY) if until_done => thread::yield_now(),
                        Err(CudaError::NOT_READY) => break Ok(()),
                        outcome => break outcome,
                    }
                },
                Op::SynchronizeStream(stream) => cuda.cuStreamSynchronize(on(stream)),
                Op::SynchronizeEvent(event) => cuda.cuEventSynchronize(named(event)),
                Op::SynchronizeDevice => cuda.cuCtxSynchronize(),
                Op::Allocate => made(|out| cuda.cuMemAlloc_v2(out, ALLOCATION_BYTES))
                    .map(|address| self.allocations().push(address)),
                Op::Free => {
                    // Another thread may be late with the allocation that the trace frees here.
                    let newest = self.allocations().pop();
                    newest.map_or(Ok(()), |address| cuda.cuMemFree_v2(address))
                }
                Op::Ask(question) => self.ask(question),
            }
        }
    }

    fn ask(&self, question: Question) -> CudaResult<()> {
        let Self { cuda, kernel, past: [start, end], .. } = self;
        let stream = self.streams[0];
        let mut answers = [0_u64; 2];
        let [first, second] = answers.each_mut().map(ptr::from_mut);
        // SAFETY: the handles are never released, and no answer is longer than a word.
        unsafe {
            match question {
                Question::SetFunctionAttribute => {
                    let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    cuda.cuFuncSetAttribute(*kernel, attribute, 48 << 10)
                }
                Question::FunctionAttribute => {
                    let attribute = CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
                    cuda.cuFuncGetAttribute(first.cast(), attribute, *kernel)
                }
                Question::Occupancy => {
                    cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(first.cast(), *kernel, 128, 0)
                }
                Question::DeviceAttribute => {
                    let attribute = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
                    cuda.cuDeviceGetAttribute(first.cast(), attribute, self.device)
                }
                Question::IsCapturing => cuda.cuStreamIsCapturing(stream, first.cast()),
                Question::Priority => cuda.cuStreamGetPriority(stream, first.cast()),
                Question::PriorityRange => {
                    cuda.cuCtxGetStreamPriorityRange(first.cast(), second.cast())
                }
                Question::PointerAttribute => {
                    let attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
                    cuda.cuPointerGetAttribute(first.cast(), attribute, self.on_device)
                }
                Question::DriverVersion => cuda.cuDriverGetVersion(first.cast()),
                Question::ElapsedTime => cuda.cuEventElapsedTime(first.cast(), *start, *end),
                Question::FreeMemory => cuda.cuMemGetInfo_v2(first.cast(), second.cast()),
            }
        }
    }
}
