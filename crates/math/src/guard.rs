//! What every exported function goes through.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpupool_api::export::say_once;

use crate::calls::SYMBOLS;
use crate::{Backend, Kind, Outcome};

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static LAST_ERROR: RefCell<String> = const { RefCell::new(String::new()) };
}

/// The place in [`SYMBOLS`] of the call that this thread is in.
pub fn current_call() -> usize {
    CURRENT.get()
}

pub(crate) fn take_last_error() -> String {
    LAST_ERROR.try_with(RefCell::take).unwrap_or_default()
}

fn tell(line: String) {
    say_once(&line);
    _ = LAST_ERROR.try_with(|last| last.replace(line));
}

/// Runs a call, keeps any panic from crossing into C, and turns a failure into a status and a line on stderr.
pub fn guard<T>(index: usize, call: &mut dyn FnMut() -> Outcome<T>) -> Result<T, i32> {
    CURRENT.set(index);
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Kind::Failed.into()));
    outcome.map_err(|failure| {
        let (library, name) = SYMBOLS[index];
        failure.why.iter().for_each(|why| tell(format!("{name}: {why}")));
        failure.status(library)
    })
}

/// Whether a refused call would have changed data. Callers of cuBLAS such as MAGMA never look at its status, and would go
/// on with what was not computed.
fn is_work(library: &str, name: &str) -> bool {
    let is_setting = ["cublasGet", "cublasSet", "cublasInit", "cublasXt", "cublasMigrate"]
        .iter()
        .any(|start| name.starts_with(start));
    library == "cuBLAS" && (!is_setting || name.contains("Matrix") || name.contains("Vector"))
}

pub fn refuse(backend: &dyn Backend, library: &str, name: &str) {
    let line = match library {
        "cuBLAS" | "cuBLASLt" | "cuDNN" => format!("{name} is not supported"),
        _ => format!("{library} is not supported ({name})"),
    };
    let remedy = match library {
        "cuDNN" => {
            ", and PyTorch does without cuDNN under `torch.backends.cudnn.flags(enabled=False)`"
        }
        _ => "",
    };
    tell(format!("{line}; it needs `--route direct` on a machine with an NVIDIA GPU{remedy}"));
    if is_work(library, name) {
        _ = catch_unwind(AssertUnwindSafe(|| backend.condemn()));
    }
}
