//! The CPython that the process runs, if any: 3.10 or later, through its documented C interface.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::iter::successors;
use std::sync::LazyLock;
use std::{ptr, slice};

use super::blame::Frame;

/// Frames further out than this are not read.
const MAX_DEPTH: usize = 128;

type Pointer = *mut c_void;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        /// Taking the GIL can end the calling thread by unwinding it, hence the ABI.
        #[expect(non_snake_case, reason = "CPython's names")]
        pub struct Interpreter {
            $($name: unsafe extern "C-unwind" fn($($parameter),*) $(-> $result)?,)*
        }

        static FOUND: LazyLock<Option<Interpreter>> = LazyLock::new(|| {
            Some(Interpreter {
                // SAFETY: the symbol is CPython's function, whose signature this is.
                $($name: unsafe { function(concat!(stringify!($name), "\0")) }?,)*
            })
        });
    };
}

functions! {
    Py_IsInitialized() -> c_int;
    Py_DecRef(Pointer);
    PyErr_Clear();
    PyErr_Fetch(*mut Pointer, *mut Pointer, *mut Pointer);
    PyErr_Restore(Pointer, Pointer, Pointer);
    PyGC_Disable() -> c_int;
    PyGC_Enable() -> c_int;
    PyGILState_Check() -> c_int;
    PyGILState_Ensure() -> c_int;
    PyGILState_Release(c_int);
    PyGILState_GetThisThreadState() -> Pointer;
    PyInterpreterState_Main() -> Pointer;
    PyInterpreterState_ThreadHead(Pointer) -> Pointer;
    PyThreadState_Next(Pointer) -> Pointer;
    PyThreadState_GetFrame(Pointer) -> Pointer;
    PyFrame_GetBack(Pointer) -> Pointer;
    PyFrame_GetCode(Pointer) -> Pointer;
    PyFrame_GetLineNumber(Pointer) -> c_int;
    PyObject_GetAttrString(Pointer, *const c_char) -> Pointer;
    PyMapping_GetItemString(Pointer, *const c_char) -> Pointer;
    PyUnicode_EncodeFSDefault(Pointer) -> Pointer;
    PyBytes_AsStringAndSize(Pointer, *mut *const u8, *mut isize) -> c_int;
}

/// # Safety
/// `name` ends in a NUL, and `F` is the type of a pointer to the function of that name.
unsafe fn function<F>(name: &str) -> Option<F> {
    // SAFETY: as the caller promises.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

pub fn running() -> Option<&'static Interpreter> {
    FOUND.as_ref().filter(|interpreter| interpreter.is_running())
}

pub enum Thread {
    Main,
    State(Pointer),
}

// SAFETY: the state is only read under the GIL.
unsafe impl Send for Thread {}

/// A reference that is made, used and dropped under the GIL.
struct Object<'a>(&'a Interpreter, Pointer);

impl Drop for Object<'_> {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        unsafe { (self.0.Py_DecRef)(self.1) }
    }
}

impl Object<'_> {
    fn attribute(&self, name: &CStr) -> Option<Self> {
        // SAFETY: takes any object.
        self.0.own(unsafe { (self.0.PyObject_GetAttrString)(self.1, name.as_ptr()) })
    }

    fn item(&self, key: &CStr) -> Option<Self> {
        // SAFETY: takes any object.
        self.0.own(unsafe { (self.0.PyMapping_GetItemString)(self.1, key.as_ptr()) })
    }

    fn text(self) -> Option<String> {
        let (mut start, mut length) = (ptr::null(), 0);
        // SAFETY: the first call checks its argument's type, and the bytes live as long as its result.
        unsafe {
            let bytes = self.0.own((self.0.PyUnicode_EncodeFSDefault)(self.1))?;
            ((self.0.PyBytes_AsStringAndSize)(bytes.1, &raw mut start, &raw mut length) == 0).then(
                || {
                    String::from_utf8_lossy(slice::from_raw_parts(start, length.unsigned_abs()))
                        .into()
                },
            )
        }
    }
}

impl Interpreter {
    pub fn is_running(&self) -> bool {
        // SAFETY: may be called at any time.
        unsafe { (self.Py_IsInitialized)() != 0 }
    }

    pub fn this_thread(&self) -> Option<Thread> {
        // SAFETY: needs no GIL.
        let state = unsafe { (self.PyGILState_GetThisThreadState)() };
        (!state.is_null()).then_some(Thread::State(state))
    }

    pub fn has_gil(&self) -> bool {
        // SAFETY: needs no GIL.
        unsafe { (self.PyGILState_Check)() != 0 }
    }

    /// If the interpreter shuts down while this waits for the GIL, the thread ends or never goes on.
    pub fn with_gil<T>(&self, work: impl FnOnce(&Gil) -> T + Copy) -> T {
        // SAFETY: any thread may take the GIL, and takes it again harmlessly.
        let before = unsafe { (self.PyGILState_Ensure)() };
        let outcome = work(&Gil(self));
        // SAFETY: matches the call above.
        unsafe { (self.PyGILState_Release)(before) };
        outcome
    }

    /// Takes over a new reference, or forgets the exception that came instead.
    fn own(&self, object: Pointer) -> Option<Object<'_>> {
        if object.is_null() {
            // SAFETY: objects are only made under the GIL.
            unsafe { (self.PyErr_Clear)() };
            return None;
        }
        Some(Object(self, object))
    }
}

/// Proof that this thread holds the GIL.
pub struct Gil<'a>(&'a Interpreter);

impl Gil<'_> {
    /// A thread's frames, innermost first. It runs no Python code, and leaves a pending exception as it is.
    ///
    /// # Safety
    /// The thread does not end meanwhile.
    pub unsafe fn stack(&self, thread: &Thread) -> Vec<Frame> {
        let python = self.0;
        let [mut kind, mut value, mut traceback] = [ptr::null_mut(); 3];
        // SAFETY: the GIL is held, and each call is given the kind of object that it takes.
        unsafe {
            (python.PyErr_Fetch)(&raw mut kind, &raw mut value, &raw mut traceback);
            // Making frame objects could start a collection, whose finalisers call the driver.
            let collected = (python.PyGC_Disable)() != 0;
            let state = match *thread {
                Thread::State(state) => Some(state),
                // The list has the newest first.
                Thread::Main => {
                    let known = |state: Pointer| (!state.is_null()).then_some(state);
                    let newest =
                        (python.PyInterpreterState_ThreadHead)((python.PyInterpreterState_Main)());
                    successors(known(newest), |&state| known((python.PyThreadState_Next)(state)))
                        .last()
                }
            };
            let innermost =
                state.and_then(|state| python.own((python.PyThreadState_GetFrame)(state)));
            let frames =
                successors(innermost, |frame| python.own((python.PyFrame_GetBack)(frame.1)));
            let describe = |frame: Object| {
                let code = python.own((python.PyFrame_GetCode)(frame.1))?;
                let module = || frame.attribute(c"f_globals")?.item(c"__name__")?.text();
                Some(Frame {
                    file: code.attribute(c"co_filename")?.text()?,
                    function: code.attribute(c"co_name")?.text()?,
                    module: module().unwrap_or_default(),
                    line: (python.PyFrame_GetLineNumber)(frame.1).try_into().unwrap_or(0),
                })
            };
            let stack = frames.take(MAX_DEPTH).filter_map(describe).collect();
            if collected {
                (python.PyGC_Enable)();
            }
            (python.PyErr_Restore)(kind, value, traceback);
            stack
        }
    }
}
