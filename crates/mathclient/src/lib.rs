//! cuBLAS, cuBLASLt and cuDNN for a program whose devices are behind workers.
//!
//! It is preloaded, so its functions stand in front of NVIDIA's. It sends calls and questions through the client
//! `libcuda.so.1`, which does not know what is in them.

use std::ffi::c_void;
use std::sync::{Arc, LazyLock};

use gpupool_api::export::say_once;
use gpupool_api::{CUcontext, CUstream, CudaError};
use gpupool_math::calls::{Call, Query, SYMBOLS};
use gpupool_math::graph::{Facts, Node};
use gpupool_math::question::Question;
use gpupool_math::travel::{self, Travel};
use gpupool_math::{Backend, Failure, Heuristic, Kind, Library, Outcome, Search, guard, local};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

gpupool_math::export!(&Forwarder);

/// Past this, the answers are forgotten and asked for again.
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// The client's `gpupoolLibraryQueue` and `gpupoolLibraryAsk`, which say what their parameters are.
struct Bridge {
    queue: Queue,
    ask: Ask,
}

type Bytes = *const u8;
type Queue = unsafe extern "C" fn(usize, Bytes, usize, CUstream, Bytes, usize, Bytes, usize) -> u32;
type Ask = unsafe extern "C" fn(usize, Bytes, usize, Bytes, usize, Receive, *mut c_void) -> u32;
type Receive = unsafe extern "C" fn(*mut c_void, Bytes, usize);

fn bridge() -> Outcome<&'static Bridge> {
    static BRIDGE: LazyLock<Option<Bridge>> = LazyLock::new(|| {
        let driver = local::driver().ok()?;
        let (queue, ask) =
            (driver.symbol("gpupoolLibraryQueue")?, driver.symbol("gpupoolLibraryAsk")?);
        // SAFETY: the client is built and installed with this library, and defines them so.
        unsafe {
            Some(Bridge {
                queue: std::mem::transmute::<*const (), Queue>(queue),
                ask: std::mem::transmute::<*const (), Ask>(ask),
            })
        }
    });
    let why = "this library is gpupool's, and works only under `gpupool run`";
    BRIDGE.as_ref().ok_or_else(|| Failure::new(Kind::Uninitialised, why))
}

#[derive(Default)]
struct Answers {
    by_question: FxHashMap<(CUcontext, Vec<u8>), Arc<[u8]>>,
    bytes: usize,
}

static ANSWERS: LazyLock<Mutex<Answers>> = LazyLock::new(Mutex::default);

fn send(stream: CUstream, shape: &[u8], arguments: &[u8]) -> Outcome<()> {
    let (queue, index) = (bridge()?.queue, guard::current_call());
    let name = SYMBOLS[index].1;
    // SAFETY: each pointer comes with its length, and the name is static.
    let code = unsafe {
        queue(
            index,
            name.as_ptr(),
            name.len(),
            stream,
            shape.as_ptr(),
            shape.len(),
            arguments.as_ptr(),
            arguments.len(),
        )
    };
    Ok(CudaError::check(code)?)
}

fn fetch(question: &[u8]) -> Outcome<Vec<u8>> {
    unsafe extern "C" fn receive(target: *mut c_void, bytes: Bytes, length: usize) {
        // SAFETY: the target is the vector below, and the client lends that many bytes.
        unsafe { *target.cast::<Vec<u8>>() = std::slice::from_raw_parts(bytes, length).to_vec() };
    }
    let (ask, index, mut answer) = (bridge()?.ask, guard::current_call(), Vec::new());
    let (name, target) = (SYMBOLS[index].1, (&raw mut answer).cast());
    // SAFETY: each pointer comes with its length, and the name is static.
    let code = unsafe {
        ask(index, name.as_ptr(), name.len(), question.as_ptr(), question.len(), receive, target)
    };
    CudaError::check(code)?;
    Ok(answer)
}

/// A context is asked each question once, unless the answer was a failure that may pass.
fn ask<T: Travel>(question: Question) -> Outcome<T> {
    let (driver, mut context) = (local::driver()?, CUcontext::NULL);
    // SAFETY: writes to a local.
    if unsafe { driver.cuCtxGetCurrent(&raw mut context) }.is_err() {
        // SAFETY: takes no pointers.
        unsafe { driver.cuInit(0) }?;
    }
    let read = |bytes: &[u8]| {
        travel::decode::<Outcome<T>>(bytes).unwrap_or_else(|| {
            Err(Failure::new(Kind::Failed, "the worker's answer does not decode"))
        })
    };
    let key = (context, travel::encode(&question));
    let known = ANSWERS.lock().by_question.get(&key).cloned();
    if let Some(answer) = known {
        return read(&answer);
    }
    let answer = fetch(&key.1)?;
    let outcome = read(&answer);
    if outcome
        .as_ref()
        .err()
        .is_none_or(|it| matches!(it.category(), Kind::Invalid | Kind::Unsupported))
    {
        let mut answers = ANSWERS.lock();
        if answers.bytes > MAX_ANSWER_BYTES {
            *answers = Answers::default();
        }
        answers.bytes += key.1.len() + answer.len();
        answers.by_question.insert(key, answer.into());
    }
    outcome
}

struct Forwarder;

impl Backend for Forwarder {
    fn version(&self, library: Library) -> Outcome<usize> {
        ask(Question::Version(library))
    }

    fn open(&self, library: Library) -> Outcome<()> {
        // It changes results, so its being ignored must not go unsaid.
        if std::env::var_os("NVIDIA_TF32_OVERRIDE").is_some() {
            say_once(
                "cuBLAS and cuDNN run on the node, so NVIDIA_TF32_OVERRIDE counts only if it is set there too; \
                 PyTorch's own `allow_tf32` settings work anywhere",
            );
        }
        ask(Question::Open(library))
    }

    fn queue(&self, call: Call) -> Outcome<()> {
        let (shape, arguments) = travel::split(&call);
        send(call.stream(), &shape, &arguments)
    }

    fn size(&self, query: Query) -> Outcome<usize> {
        ask(Question::Size(query))
    }

    fn search(&self, search: Search) -> Outcome<Vec<Heuristic>> {
        ask(Question::Search(search))
    }

    fn describe(&self, node: &Arc<Node>, attributes: &[i32]) -> Outcome<Facts> {
        ask(Question::Describe((node.clone(), attributes.to_vec())))
    }

    /// The client takes an empty call for this.
    fn condemn(&self) {
        _ = send(CUstream::LEGACY, &[], &[]);
    }
}
