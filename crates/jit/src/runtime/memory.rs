//! Pages from the operating system: for machine code, and for the memory of blocks.

use std::ffi::c_void;
use std::ops::Range;
use std::{io, ptr};

use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use crate::CompileError;
use crate::artifact::{Artifact, Service, SystemCall, Wait};

/// Private memory that is committed when touched, and whose allocation can fail.
#[derive(Default)]
pub struct Pages {
    start: usize,
    len: usize,
}

impl Pages {
    fn pointer(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.start)
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn poison(&mut self, len: usize) {
        if self.len > 0 {
            // SAFETY: the mapping is ours, and no reference points into it.
            unsafe { crate::poison(self.pointer().cast(), len.min(self.len)) };
        }
    }

    /// Grows to at least `len` bytes, keeping the contents but perhaps not the address.
    pub fn reserve(&mut self, len: usize) -> io::Result<()> {
        if len <= self.len {
            return Ok(());
        }
        let len = len.max(2 * self.len).next_multiple_of(rustix::param::page_size());
        let start = if self.len == 0 {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            // SAFETY: a new mapping at an address of the system's choosing disturbs nothing.
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }
        } else {
            // SAFETY: the mapping is ours, and no reference points into it.
            unsafe { mm::mremap(self.pointer(), self.len, len, MremapFlags::MAYMOVE) }
        }?;
        (self.start, self.len) = (start.expose_provenance(), len);
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the mapping is ours, and nothing uses it after its owner is gone.
            _ = unsafe { mm::munmap(self.pointer(), self.len) };
        }
    }
}

/// A kernel's machine code in executable memory.
pub struct Executable {
    pages: Pages,
    /// Without its `code`.
    pub artifact: Artifact,
    pub max_exits: usize,
    pub sleeps: bool,
    pub allocates: bool,
}

impl Executable {
    pub fn new(mut artifact: Artifact) -> Result<Self, CompileError> {
        let pages = Self::install(&std::mem::take(&mut artifact.code))
            .map_err(|error| CompileError::Backend(format!("no executable memory: {error}")))?;
        let max_exits =
            artifact.segments.iter().map(|segment| segment.exits.len()).fold(1, usize::max);
        let mut exits = artifact.segments.iter().flat_map(|segment| &segment.exits);
        let sleeps = exits.any(|exit| exit.wait == Wait::Sleep);
        let malloc = Service::System(SystemCall::Allocate);
        let allocates = artifact.requests.iter().any(|request| request.service == malloc);
        Ok(Self { pages, artifact, max_exits, sleeps, allocates })
    }

    fn install(code: &[u8]) -> io::Result<Pages> {
        let mut pages = Pages::default();
        pages.reserve(code.len())?;
        // SAFETY: the pages are new, and at least as long as the code.
        unsafe {
            ptr::copy_nonoverlapping(code.as_ptr(), pages.pointer().cast(), code.len());
            #[cfg(target_arch = "aarch64")]
            __clear_cache(pages.pointer(), pages.pointer().byte_add(code.len()));
            mm::mprotect(pages.pointer(), pages.len, MprotectFlags::READ | MprotectFlags::EXEC)?;
        }
        Ok(pages)
    }

    pub fn address(&self, offset: usize) -> u64 {
        (self.pages.start + offset) as u64
    }

    /// Runs threads through a segment, and gives how many records it wrote.
    ///
    /// # Safety
    /// `context` must start with a [`super::Context`] that describes live memory of the sizes that
    /// this kernel needs, and `threads` must be some of the block's threads, at least one.
    pub unsafe fn run(&self, segment: usize, context: *mut c_void, threads: Range<u32>) -> usize {
        type Entry = unsafe extern "C" fn(*mut c_void, u64, u64) -> u32;
        let code = self.pages.pointer().wrapping_byte_add(self.artifact.segments[segment].code);
        // SAFETY: every segment is emitted with this signature; the caller vouches for the rest.
        unsafe {
            let entry = std::mem::transmute::<*mut c_void, Entry>(code);
            entry(context, threads.start.into(), threads.end.into()) as usize
        }
    }
}

#[cfg(target_arch = "aarch64")]
unsafe extern "C" {
    fn __clear_cache(start: *mut c_void, end: *mut c_void);
}
