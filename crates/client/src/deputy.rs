//! The threads that wait in the place of a Python program's main thread, which thus stays free to answer Ctrl-C.
//!
//! The Python package speaks only the driver's public interface, so it shows them by their names.

fn is_named(wanted: &std::ffi::CStr) -> bool {
    rustix::thread::name().is_ok_and(|name| *name == *wanted)
}

/// Whether the main thread handed its wait to this one.
pub fn waits_for_main() -> bool {
    is_named(c"gpupool-wait")
}

/// Whether this thread's wait keeps the program from answering Ctrl-C.
pub fn holds_up_program() -> bool {
    !waits_for_main() && !is_named(c"gpupool-free")
}
