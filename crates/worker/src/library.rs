//! Runs the calls of cuBLAS, cuBLASLt and cuDNN on the node's own libraries.
//!
//! A library may block the first time that it sees a kind of call, to plan it or to load its kernels. So that call is made
//! on a thread of the crew while its stream waits in the queues, and only familiar ones are made on the spot.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use gpupool_api::*;
use gpupool_math::calls::Call;
use gpupool_math::native::{Libraries, Station, Turn};
use gpupool_math::question::{MAX_BYTES, Question};
use gpupool_math::{Failure, Kind, Library, Outcome, travel};
use gpupool_wire::session::question::AskLibrary;
use gpupool_wire::session::{Answers, LibraryCall};
use serde_bytes::ByteBuf;

use crate::context::Context;
use crate::stream::Stream;
use crate::{Worker, driver};

static LIBRARIES: OnceLock<Libraries> = OnceLock::new();

fn libraries() -> &'static Libraries {
    LIBRARIES.get().expect("the libraries are named before any request is read")
}

/// Names the libraries. They take hundreds of megabytes, so each is loaded when it is first used, unless the user that the
/// worker is about to become could not read it then.
pub fn prepare(paths: [Result<PathBuf, String>; 3], drops_privileges: bool) {
    // SAFETY: the node, which is trusted, names these libraries.
    let libraries = LIBRARIES.get_or_init(|| unsafe { Libraries::new(paths.clone()) });
    for (library, path) in Library::ALL.into_iter().zip(&paths) {
        if drops_privileges && path.as_deref().is_ok_and(|path| !is_public(path)) {
            // Any failure is reported when the library is used.
            _ = libraries.load(library);
        }
    }
}

fn is_public(file: &Path) -> bool {
    let allows =
        |path: &Path, bit| path.metadata().is_ok_and(|it| it.permissions().mode() & bit != 0);
    allows(file, 0o004) && file.ancestors().skip(1).all(|folder| allows(folder, 0o001))
}

/// Gives back what a context that is about to go has of the libraries.
pub fn close(station: &mut Station) {
    station.close(libraries());
}

/// A library's call, from its arrival until the driver has all of its work.
pub struct Errand {
    call: Arc<Call>,
    key: u64,
    /// For offloading.
    arguments: Vec<u8>,
    pub bytes: usize,
    /// Present once a thread has been given it.
    result: Option<Arc<OnceLock<CudaResult<()>>>>,
}

impl Errand {
    pub fn admit(sent: LibraryCall) -> CudaResult<Self> {
        let bytes = sent.bytes();
        let call = (bytes <= 2 * MAX_BYTES).then(|| travel::join(&sent.shape, &sent.arguments));
        Ok(Self {
            call: Arc::new(call.flatten().ok_or(CudaError::INVALID_VALUE)?),
            key: Station::key(&sent.shape, &sent.arguments),
            arguments: sent.arguments.into_owned(),
            bytes: size_of::<Call>() + 2 * bytes,
            result: None,
        })
    }

    pub fn has_begun(&self) -> bool {
        self.result.is_some()
    }

    /// Makes the call in a stream that is being captured. If the library will not, the client replays the graph itself.
    pub fn capture(&self, stream: &Stream) -> CudaResult<()> {
        let made = turn(&stream.context, self.call.library()).and_then(|mut turn| {
            turn.note_capture();
            // SAFETY: the turn is the call's, and the stream is held.
            unsafe { turn.run(&self.call, self.key, stream.raw) }
        });
        made.map_err(|_| CudaError::STREAM_CAPTURE_UNSUPPORTED)
    }
}

/// Waits for all of the current context's work.
fn finish() -> bool {
    // SAFETY: takes no arguments.
    unsafe { driver().cuCtxSynchronize() }.is_ok()
}

fn turn(context: &Context, library: Library) -> Outcome<Turn<'_>> {
    context.libraries.turn(libraries(), library, finish)
}

/// Tells the program which call failed, and gives the error that its context has from now on.
fn condemn(call: &Call, failure: &Failure, stream: &Stream) -> CudaError {
    // SAFETY: the stream is held.
    if let Err(fault) = unsafe { driver().cuStreamQuery(stream.raw) }
        && fault != CudaError::NOT_READY
    {
        return fault;
    }
    let error = match failure.category() {
        Kind::Invalid => CudaError::INVALID_VALUE,
        Kind::Unsupported | Kind::Uninitialised => CudaError::NOT_SUPPORTED,
        Kind::OutOfMemory => CudaError::OUT_OF_MEMORY,
        _ => CudaError::LAUNCH_FAILED,
    };
    let status = || format!("status {}", failure.status(call.library()));
    let why = failure.why.clone().unwrap_or_else(status);
    export::say(&format!(
        "{} failed on the node ({why}), so its context now returns {error}",
        call.name()
    ));
    error
}

impl Worker {
    /// Says whether the driver has the call's work. If not, the schedule is resumed when it does.
    pub fn run_errand(
        &'static self,
        errand: &mut Errand,
        stream: &Arc<Stream>,
    ) -> CudaResult<bool> {
        let (key, library) = (errand.key, errand.call.library());
        if let Some(result) = &errand.result {
            let Some(outcome) = result.get() else { return Ok(false) };
            (*outcome)?;
        } else if let Some(mut turn) =
            stream.context.libraries.quick_turn(libraries(), library, key)
        {
            // SAFETY: the turn is the call's, and the stream is held.
            let made = unsafe { turn.run(&errand.call, key, stream.raw) };
            made.map_err(|failure| condemn(&errand.call, &failure, stream))?;
        } else {
            // No piece of offloaded memory may move until the driver has the work.
            let still = self.offload.pass(stream, false);
            let result = errand.result.insert(Arc::default()).clone();
            let (call, stream) = (errand.call.clone(), stream.clone());
            self.aside(move || {
                result.get_or_init(|| {
                    stream.enter()?;
                    // SAFETY: the turn is the call's, and the stream is held.
                    let run = |mut turn: Turn| unsafe { turn.run(&call, key, stream.raw) };
                    turn(&stream.context, library)
                        .and_then(run)
                        .map_err(|it| condemn(&call, &it, &stream))
                });
                drop((still, stream));
                self.resume();
            });
            return Ok(false);
        }
        self.offload.launched(&errand.arguments);
        // A call is often several kernels, which take that much of the driver's queue.
        (0..3).for_each(|_| _ = stream.count_call());
        Ok(true)
    }
}

impl Answers<AskLibrary> for Worker {
    fn answer(&'static self, asked: AskLibrary) -> CudaResult<ByteBuf> {
        let question = (asked.question.len() <= MAX_BYTES).then(|| travel::decode(&asked.question));
        let answer = match (question.flatten().ok_or(CudaError::INVALID_VALUE)?, asked.context) {
            (Question::Version(library), _) => travel::encode(&libraries().version(library)),
            (question, Some(id)) => {
                self.enter(id)?.libraries.answer(libraries(), &question, finish)
            }
            (_, None) => return Err(CudaError::INVALID_CONTEXT),
        };
        Ok(answer.into())
    }
}
