//! Where a kernel's `printf` goes, and the heap of its `malloc`.

use std::sync::{Arc, OnceLock};

use gpupool_api::*;
use gpupool_jit::{Access, Heap, System};

use crate::context::Context;
use crate::memory::Kind;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
}

pub fn new() -> Arc<System> {
    Arc::new(System { print: Box::new(print), heap: OnceLock::new() })
}

/// The C library's stream keeps a kernel's text in order with the program's own.
fn print(text: &[u8]) {
    // SAFETY: the bytes of a slice, to a stream that has its own lock.
    unsafe {
        libc::fwrite(text.as_ptr().cast(), 1, text.len(), stdout);
        libc::fflush(stdout);
    }
}

impl Context {
    /// Makes the heap, which the first launch of a kernel that needs it does. Its size is then fixed.
    pub fn open_heap(&self) -> CudaResult<()> {
        let limits = self.limits.lock();
        if self.system.heap.get().is_none() {
            let len = limits[CU_LIMIT_MALLOC_HEAP_SIZE as usize] as u64;
            let start = self.allocate(len.max(1), 256, Kind::Variable(Access::ReadWrite))?;
            _ = self.system.heap.set(Heap::new(start, len));
        }
        Ok(())
    }
}
