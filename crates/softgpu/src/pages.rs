//! The host mappings behind device memory. A device address is a host address of this process.

use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::ptr::null_mut;

use gpupool_api::{CudaError, CudaResult};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, MsyncFlags, ProtFlags};

/// The unit of mapping, as on NVIDIA's devices.
pub const GRANULE: u64 = 2 << 20;

/// What dirty memory is full of.
pub const JUNK: u8 = 0xdb;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// A mapping that reads as zeros, takes memory only where it is touched, and lasts until dropped.
pub struct Pages {
    pub start: u64,
    pub len: u64,
}

pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

pub fn pointer(address: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(size(address))
}

#[expect(clippy::cast_possible_truncation, reason = "CUDA's hosts are 64-bit")]
pub const fn size(bytes: u64) -> usize {
    bytes as usize
}

impl Pages {
    /// Memory for one allocation. A spare page follows it, so that running off its end never
    /// reaches a neighbour.
    pub fn private(len: u64, alignment: u64) -> CudaResult<Self> {
        let padded =
            len.checked_next_multiple_of(page_size()).and_then(|len| len.checked_add(page_size()));
        let large = len >= GRANULE;
        let alignment = if large { alignment.max(GRANULE) } else { alignment };
        let pages = Self::aligned(padded.ok_or(CudaError::OUT_OF_MEMORY)?, alignment, READ_WRITE)?;
        if large {
            pages.advise(Advice::LinuxHugepage);
        }
        Ok(pages)
    }

    /// Memory at addresses that other processes are unlikely to use, so that one of them can mirror it there.
    pub fn secluded(len: u64) -> CudaResult<Self> {
        const QUIET: Range<u64> = 0x1000_0000_0000..0x2000_0000_0000;
        let hint = QUIET.start + RandomState::new().hash_one(len) % (QUIET.end - QUIET.start);
        let padded = len.checked_next_multiple_of(page_size()).ok_or(CudaError::OUT_OF_MEMORY)?;
        Self::map(hint / GRANULE * GRANULE, padded, READ_WRITE, PRIVATE)
    }

    /// Memory that [`Self::show_at`] can place at any number of addresses. It needs no file
    /// descriptor.
    pub fn shareable(len: u64) -> CudaResult<Self> {
        let pages = Self::map(0, len, READ_WRITE, MapFlags::SHARED | MapFlags::NORESERVE)?;
        pages.advise(Advice::LinuxHugepage);
        pages.keep_from_children();
        Ok(pages)
    }

    /// Addresses with nothing behind them: at `hint` if that is aligned and free, else anywhere.
    pub fn reserve(len: u64, alignment: u64, hint: u64) -> CudaResult<Self> {
        if hint != 0
            && hint.is_multiple_of(alignment)
            && let Ok(pages) =
                Self::map(hint, len, ProtFlags::empty(), PRIVATE | MapFlags::FIXED_NOREPLACE)
            && pages.start == hint
        {
            return Ok(pages);
        }
        Self::aligned(len, alignment, ProtFlags::empty())
    }

    /// Fills pages that nothing uses yet, as if an earlier program had left its data there.
    pub fn soil(&self) {
        // SAFETY: the pages are ours.
        unsafe { pointer(self.start).cast::<u8>().write_bytes(JUNK, size(self.len)) };
    }

    /// The same, with what `check` looks for.
    pub fn poison(&self) {
        // SAFETY: the pages are ours.
        unsafe { gpupool_jit::poison(pointer(self.start).cast(), size(self.len)) };
    }

    /// A forked child cannot use the device, and copy-on-write would slow its parent's kernels.
    pub fn keep_from_children(&self) {
        self.advise(Advice::LinuxDontFork);
    }

    /// Makes the first `len` bytes of shareable pages appear at `address` too.
    ///
    /// # Safety
    /// The range at `address` is part of a reservation, and nothing is using it.
    pub unsafe fn show_at(&self, address: u64, len: u64) -> CudaResult<()> {
        // SAFETY: an old size of zero duplicates a shared mapping, and the caller vouches for what
        // it replaces.
        unsafe {
            mm::mremap_fixed(
                pointer(self.start),
                0,
                size(len),
                MremapFlags::MAYMOVE,
                pointer(address),
            )
        }
        .map(drop)
        .map_err(|_| CudaError::OUT_OF_MEMORY)
    }

    /// Undoes [`Self::show_at`], leaving the addresses reserved.
    ///
    /// # Safety
    /// As for [`Self::show_at`].
    pub unsafe fn hide(address: u64, len: u64) {
        // SAFETY: the caller vouches for what this replaces. Failure leaves a mapping that no
        // kernel or copy can reach.
        _ = unsafe {
            mm::mmap_anonymous(
                pointer(address),
                size(len),
                ProtFlags::empty(),
                PRIVATE | MapFlags::FIXED,
            )
        };
    }

    fn aligned(len: u64, alignment: u64, protection: ProtFlags) -> CudaResult<Self> {
        let padded = len
            .checked_add(alignment.saturating_sub(page_size()))
            .ok_or(CudaError::OUT_OF_MEMORY)?;
        let mut pages = Self::map(0, padded, protection, PRIVATE)?;
        let start = pages.start.next_multiple_of(alignment.max(1));
        drop(Self { start: pages.start, len: start - pages.start });
        drop(Self { start: start + len, len: pages.start + padded - (start + len) });
        (pages.start, pages.len) = (start, len);
        Ok(pages)
    }

    fn map(hint: u64, len: u64, protection: ProtFlags, flags: MapFlags) -> CudaResult<Self> {
        let at = if hint == 0 { null_mut() } else { pointer(hint) };
        // SAFETY: without `MAP_FIXED`, a new mapping replaces nothing.
        let start = unsafe { mm::mmap_anonymous(at, size(len), protection, flags) };
        Ok(Self {
            start: start.map_err(|_| CudaError::OUT_OF_MEMORY)?.expose_provenance() as u64,
            len,
        })
    }

    fn advise(&self, advice: Advice) {
        // SAFETY: the pages are ours, and neither kind of advice changes their contents.
        _ = unsafe { mm::madvise(pointer(self.start), size(self.len), advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the pages are ours, and whatever uses them keeps `self` alive.
            _ = unsafe { mm::munmap(pointer(self.start), size(self.len)) };
        }
    }
}

/// Fills a range with zeros, without committing the granules in it that are untouched.
///
/// # Safety
/// The range is writable, and lies in shareable pages.
pub unsafe fn clear(mut address: u64, len: u64) {
    let end = address + len;
    while address < end {
        let bytes = size((GRANULE - address % GRANULE).min(end - address));
        let (start, mut resident) = (pointer(address), [0; size(GRANULE) / 4096]);
        // SAFETY: no page is under 4096 bytes. Removal leaves zeros, even where pages were swapped.
        unsafe {
            let dropped = bytes == size(GRANULE)
                && libc::mincore(start, bytes, resident.as_mut_ptr()) == 0
                && resident == [0; size(GRANULE) / 4096]
                && mm::madvise(start, bytes, Advice::LinuxRemove).is_ok();
            if !dropped {
                start.cast::<u8>().write_bytes(0, bytes);
            }
        }
        address += bytes as u64;
    }
}

/// Whether this process has something at every address of a range.
pub fn exists(address: u64, len: u64) -> bool {
    let offset = address % page_size();
    // SAFETY: on Linux, `MS_ASYNC` does nothing but check the range.
    address.checked_add(len).is_some()
        && unsafe { mm::msync(pointer(address - offset), size(len + offset), MsyncFlags::ASYNC) }
            .is_ok()
}

/// Whether the page that holds `address` can be read, or written. Linux before 5.14 cannot say, and
/// gets the benefit.
pub fn permits(address: u64, write: bool) -> bool {
    let advice = if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: populating a page changes none of its bytes. A length of zero asks only whether the
    // advice is known.
    let populate =
        |len| unsafe { mm::madvise(pointer(address - address % page_size()), len, advice) }.is_ok();
    populate(1) || !populate(0)
}
