//! Holds the address ranges that both ends agreed on in this process, and puts pinned memory in them.

use std::ffi::c_void;
use std::os::fd::OwnedFd;

use gpupool_api::{CudaError, CudaResult};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Takes exactly this range, inaccessible, if nothing is there.
pub fn reserve(address: u64, bytes: usize) -> CudaResult<()> {
    let flags = UNBACKED | MapFlags::FIXED_NOREPLACE;
    // SAFETY: replaces no mapping.
    let placed =
        unsafe { mmap_anonymous(address as *mut c_void, bytes, ProtFlags::empty(), flags) };
    match placed {
        Ok(placed) if placed as u64 == address => Ok(()),
        Ok(elsewhere) => {
            // SAFETY: kernels before 4.17 take the address as a hint, and this is the mapping just made.
            unsafe { unreserve(elsewhere as u64, bytes) };
            Err(CudaError::OUT_OF_MEMORY)
        }
        Err(_) => Err(CudaError::OUT_OF_MEMORY),
    }
}

/// # Safety
/// The range is one that [`reserve`] took.
pub unsafe fn unreserve(address: u64, bytes: usize) {
    // SAFETY: the caller's own range.
    _ = unsafe { munmap(address as *mut c_void, bytes) };
}

/// Puts part of a shared file in the range or, with none, zeroed memory.
///
/// # Safety
/// The range is reserved and unused.
pub unsafe fn back(address: u64, bytes: usize, shared: Option<(&OwnedFd, u64)>) -> CudaResult<()> {
    let (at, access) = (address as *mut c_void, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the caller's own range.
    let mapped = unsafe {
        match shared {
            Some((file, offset)) => {
                mmap(at, bytes, access, MapFlags::SHARED | MapFlags::FIXED, file, offset)
            }
            None => mmap_anonymous(at, bytes, access, MapFlags::PRIVATE | MapFlags::FIXED),
        }
    };
    mapped.map(drop).map_err(|_| CudaError::OUT_OF_MEMORY)
}

/// Undoes [`back`], keeping the range reserved.
///
/// # Safety
/// The range is reserved, and nothing uses its memory.
pub unsafe fn vacate(address: u64, bytes: usize) {
    // SAFETY: the caller's own range.
    _ = unsafe {
        mmap_anonymous(
            address as *mut c_void,
            bytes,
            ProtFlags::empty(),
            UNBACKED | MapFlags::FIXED,
        )
    };
}

pub fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

pub fn host_memory_bytes() -> usize {
    let info = rustix::system::sysinfo();
    usize::try_from(info.totalram.saturating_mul(info.mem_unit.into())).unwrap_or(usize::MAX)
}
