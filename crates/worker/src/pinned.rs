//! The program's pinned memory, at the same addresses as in the program: shared with it, or else mirrored.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use gpupool_api::*;
use gpupool_wire::SHARED_MEMORY_BYTES;
use gpupool_wire::session::question::{Pin, Unpin};
use gpupool_wire::session::{Answers, Mirrors, addresses};
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use crate::context::Context;
use crate::quota::Charge;
use crate::{Worker, driver};

pub struct Pinned {
    shared: Option<OwnedFd>,
    range: OnceLock<Range<u64>>,
    blocks: Mutex<BTreeMap<u64, Block>>,
    pub mirrors: Mutex<Mirrors>,
    /// Half of the machine's memory.
    limit: usize,
}

struct Block {
    bytes: usize,
    /// What it is registered with. `None` while it comes or goes.
    context: Option<Arc<Context>>,
    /// What managed memory costs its device.
    _charges: Option<[Charge; 2]>,
}

impl Pinned {
    pub fn new(shared: Option<OwnedFd>) -> Self {
        Self {
            shared,
            range: OnceLock::new(),
            blocks: Mutex::default(),
            mirrors: Mutex::default(),
            limit: addresses::host_memory_bytes() / 2,
        }
    }

    pub fn reserve(&self, address: u64, bytes: usize) -> CudaResult<u64> {
        if self.range.get().is_some() || bytes as u64 > SHARED_MEMORY_BYTES {
            return Err(CudaError::INVALID_VALUE);
        }
        addresses::reserve(address, bytes)?;
        self.range
            .set(address..address + bytes as u64)
            .map(|()| address)
            .map_err(|_| CudaError::INVALID_VALUE)
    }

    /// Refuses any host address that is not the program's own pinned memory.
    pub fn check(&self, address: u64, bytes: usize) -> CudaResult<()> {
        let blocks = self.blocks.lock();
        let (start, block) =
            blocks.range(..=address).next_back().ok_or(CudaError::INVALID_VALUE)?;
        let inside = (address - start)
            .checked_add(bytes as u64)
            .is_some_and(|end| end <= block.bytes as u64);
        if inside && block.context.is_some() { Ok(()) } else { Err(CudaError::INVALID_VALUE) }
    }

    pub fn contains(&self, address: u64) -> bool {
        self.range.get().is_some_and(|range| range.contains(&address))
    }

    /// Pins memory that the program does not see.
    pub fn pin_privately(
        &self,
        context: &Arc<Context>,
        address: u64,
        bytes: usize,
    ) -> CudaResult<()> {
        self.claim(address, bytes)?;
        // SAFETY: the range is reserved and was just claimed.
        unsafe { addresses::back(address, bytes, None).and_then(|()| register(address, bytes)) }
            .inspect_err(|_| self.vacate(address, bytes))?;
        let block = Block { bytes, context: Some(context.clone()), _charges: None };
        self.blocks.lock().insert(address, block);
        Ok(())
    }

    /// Takes whole pages of the reserved range that no block has, and gives their offset in it.
    fn claim(&self, address: u64, bytes: usize) -> CudaResult<u64> {
        let range = self.range.get().ok_or(CudaError::INVALID_VALUE)?;
        let end = address.checked_add(bytes as u64).ok_or(CudaError::INVALID_VALUE)?;
        let mut blocks = self.blocks.lock();
        let overlaps = blocks
            .range(..end)
            .next_back()
            .is_some_and(|(start, block)| start + block.bytes as u64 > address);
        let whole_pages =
            (address | end).is_multiple_of(rustix::param::page_size() as u64) && bytes > 0;
        if address < range.start || end > range.end || overlaps || !whole_pages {
            return Err(CudaError::INVALID_VALUE);
        }
        if blocks.values().map(|block| block.bytes).sum::<usize>() + bytes > self.limit {
            return Err(CudaError::OUT_OF_MEMORY);
        }
        blocks.insert(address, Block { bytes, context: None, _charges: None });
        Ok(address - range.start)
    }

    fn vacate(&self, address: u64, bytes: usize) {
        // SAFETY: the block was claimed, and is neither registered nor mirrored.
        unsafe { addresses::vacate(address, bytes) };
        if let (Some(file), Some(range)) = (&self.shared, self.range.get()) {
            _ = rustix::fs::fallocate(
                file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                address - range.start,
                bytes as u64,
            );
        }
        // A refund waits for the node, so the lock goes first.
        let _block = self.blocks.lock().remove(&address);
    }
}

/// # Safety
/// The range is memory of ours that stays until it is unregistered.
unsafe fn register(address: u64, bytes: usize) -> CudaResult<()> {
    let (host, mut on_device) = (address as *mut c_void, 0);
    // SAFETY: the caller's range, and a local.
    unsafe {
        driver().cuMemHostRegister_v2(
            host,
            bytes,
            CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP,
        )?;
        if driver().cuMemHostGetDevicePointer_v2(&raw mut on_device, host, 0).is_err()
            || on_device != address
        {
            _ = driver().cuMemHostUnregister(host);
            return Err(export::refuse(
                "pinned memory on a node whose device cannot use host addresses",
            ));
        }
    }
    Ok(())
}

impl Answers<Pin> for Worker {
    fn answer(&'static self, question: Pin) -> CudaResult<()> {
        let Pin { context, address, bytes, mirrored, charged } = question;
        let (context, pinned) = (self.enter(context)?, &self.pinned);
        let shared = if mirrored {
            None
        } else {
            Some(pinned.shared.as_ref().ok_or(CudaError::INVALID_VALUE)?)
        };
        let _charges =
            charged.then(|| context.overhead.account().allocate(bytes as u64)).transpose()?;
        let offset = pinned.claim(address, bytes)?;
        // SAFETY: the range is reserved and was just claimed, and the mirror is removed before it is vacated.
        unsafe {
            addresses::back(address, bytes, shared.map(|file| (file, offset)))
                .and_then(|()| register(address, bytes))
                .inspect_err(|_| pinned.vacate(address, bytes))?;
            if mirrored {
                pinned.mirrors.lock().insert(address, address, address, bytes);
            }
        }
        pinned.blocks.lock().insert(address, Block { bytes, context: Some(context), _charges });
        Ok(())
    }
}

impl Answers<Unpin> for Worker {
    fn answer(&'static self, question: Unpin) -> CudaResult<()> {
        question.addresses.into_iter().map(|address| self.unpin(address)).fold(Ok(()), Result::and)
    }
}

impl Worker {
    pub fn unpin(&self, address: u64) -> CudaResult<()> {
        let taken = self
            .pinned
            .blocks
            .lock()
            .get_mut(&address)
            .and_then(|block| Some((block.bytes, block.context.take()?)));
        let (bytes, context) = taken.ok_or(CudaError::INVALID_VALUE)?;
        self.pinned.mirrors.lock().remove(address);
        // A context that has failed refuses this, and lets go of the memory when it is destroyed.
        // SAFETY: the block is registered, and only this thread has it.
        let status = context
            .enter()
            .and_then(|()| unsafe { driver().cuMemHostUnregister(address as *mut c_void) });
        self.pinned.vacate(address, bytes);
        status
    }
}
