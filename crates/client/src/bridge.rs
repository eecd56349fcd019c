//! Carries the calls of the math libraries, which are encoded by gpupool's own library for them and mean nothing here.
//!
//! These two exports are no public interface: both libraries are built and installed together. In each, `index` and `name`
//! say what a report counts the call under, and the name is static.

use std::ffi::c_void;
use std::sync::Arc;

use gpupool_api::*;
use gpupool_wire::observation::journal::Activity;
use gpupool_wire::observation::tally::CALLS;
use gpupool_wire::session::question::AskLibrary;
use gpupool_wire::session::{LibraryCall, Work};

use crate::graph::{Task, capture};
use crate::observer;
use crate::session::{Session, session};
use crate::stream::Stream;

/// # Safety
/// `name` has that many bytes, for ever.
unsafe fn watch(
    index: usize,
    (name, length): (*const u8, usize),
    call: impl FnOnce(&'static str) -> CudaResult<()>,
) -> CUresult {
    export::guard(|| {
        // SAFETY: the caller's promise.
        let name = str::from_utf8(unsafe { ffi::slice(name, length) }?).unwrap_or_default();
        // The driver's calls are counted from the other end.
        observer::watch((CALLS - 1).wrapping_sub(index), name, false, || call(name))
    })
}

/// Adds a call to a stream. An empty one fails the stream's context instead.
///
/// # Safety
/// Each pointer has the length that follows it.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpupoolLibraryQueue(
    index: usize,
    name: *const u8,
    name_length: usize,
    stream: CUstream,
    shape: *const u8,
    shape_length: usize,
    arguments: *const u8,
    arguments_length: usize,
) -> CUresult {
    if shape_length == 0 {
        return export::guard(|| {
            let session = session()?;
            session.contexts.current().map(|it| session.stop(&it, CudaError::NOT_SUPPORTED))
        });
    }
    let queue = |name| {
        // SAFETY: the caller's pointers.
        let (shape, arguments) =
            unsafe { (ffi::slice(shape, shape_length)?, ffi::slice(arguments, arguments_length)?) };
        let session = session()?;
        let stream = session.stream(stream)?;
        session.expose_arguments(arguments, &stream.context)?;
        let call = LibraryCall { shape: shape.into(), arguments: arguments.into() };
        let is_captured = capture(&stream, || Task::Library(name, call.clone().into_owned()))?;
        if is_captured { Ok(()) } else { session.start_library_call(&stream, name, call) }
    };
    // SAFETY: the caller's name.
    unsafe { watch(index, (name, name_length), queue) }
}

/// Asks the worker of the current context or, with none, of the first device, and lends `receive` the answer.
///
/// # Safety
/// Each pointer has the length that follows it, and `receive` takes `target`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpupoolLibraryAsk(
    index: usize,
    name: *const u8,
    name_length: usize,
    question: *const u8,
    question_length: usize,
    receive: unsafe extern "C" fn(*mut c_void, *const u8, usize),
    target: *mut c_void,
) -> CUresult {
    let ask = |_| {
        // SAFETY: the caller's pointer.
        let question = unsafe { ffi::slice(question, question_length) }?.to_vec().into();
        let session = session()?;
        let context = session.contexts.current().ok();
        context.iter().try_for_each(|context| context.check())?;
        let part = context.as_ref().map_or(session.devices()[0].part, |context| context.part);
        let answer = part.ask(AskLibrary { context: context.map(|it| it.id), question })?;
        // SAFETY: the caller's function, with its own data.
        unsafe { receive(target, answer.as_ptr(), answer.len()) };
        Ok(())
    };
    // SAFETY: the caller's name.
    unsafe { watch(index, (name, name_length), ask) }
}

impl Session {
    pub fn start_library_call(
        &'static self,
        stream: &Arc<Stream>,
        name: &'static str,
        call: LibraryCall,
    ) -> CudaResult<()> {
        // A recording shows it as one kernel, whose grid only the library knows.
        let activity = || Activity::Kernel { name: name.into(), grid: [1; 3], block: [1; 3] };
        let send = || self.enqueue_weighing(stream, call.bytes(), || Work::Library(call));
        self.traced(stream, activity, || self.with_mirrors(stream, send))
    }
}
