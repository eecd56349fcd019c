//! Counters that every process under one `run` adds to.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU64};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::process::{Pid, getpid, test_kill_process};

use super::sites::Sites;
use crate::MAX_PARTS;
use crate::session::Placement;

/// More than the API table has rows, with those of the math libraries.
pub const CALLS: usize = 1024;
/// More than a lease has processes at once.
const HOLDERS: usize = 128;

#[repr(C)]
pub struct Tally {
    pub processes: AtomicU64,
    pub kernels_launched: AtomicU64,
    /// Times that a stream stood still for a round trip to the program: host functions and late reads.
    pub stream_holds: AtomicU64,
    pub bytes_to_device: AtomicU64,
    pub bytes_to_host: AtomicU64,
    /// Of modules and link inputs, not counting those that the node already had.
    pub image_bytes_sent: AtomicU64,
    pub device_bytes_peak: AtomicU64,
    pub offload: OffloadTally,
    holders: [Holder; HOLDERS],
    /// By row of the API table.
    pub calls: [CallTally; CALLS],
    pub sites: Sites,
}

#[repr(C)]
pub struct OffloadTally {
    /// For each part of the lease, on its devices and on its host.
    peaks: [[AtomicU64; 2]; MAX_PARTS],
    moved_in: AtomicU64,
    moved_out: AtomicU64,
    touched_on_device: AtomicU64,
    touched_on_host: AtomicU64,
}

impl OffloadTally {
    pub fn add(&self, part: usize, news: &Placement) {
        if let Some([device, host]) = self.peaks.get(part) {
            device.fetch_max(news.device_peak, Relaxed);
            host.fetch_max(news.host_peak, Relaxed);
        }
        self.moved_in.fetch_add(news.moved_in, Relaxed);
        self.moved_out.fetch_add(news.moved_out, Relaxed);
        self.touched_on_device.fetch_add(news.touched_on_device, Relaxed);
        self.touched_on_host.fetch_add(news.touched_on_host, Relaxed);
    }

    /// Over the whole lease. `None` if no worker that may offload has allocated anything.
    pub fn total(&self) -> Option<Placement> {
        let peak = |side: usize| {
            self.peaks.iter().map(|part| part[side].load(Relaxed)).fold(0, u64::saturating_add)
        };
        let total = Placement {
            device_peak: peak(0),
            host_peak: peak(1),
            moved_in: self.moved_in.load(Relaxed),
            moved_out: self.moved_out.load(Relaxed),
            touched_on_device: self.touched_on_device.load(Relaxed),
            touched_on_host: self.touched_on_host.load(Relaxed),
        };
        (total != Placement::default()).then_some(total)
    }
}

/// The device memory that one process has allocated.
#[repr(C)]
pub struct Holder {
    process: AtomicI32,
    bytes: AtomicU64,
}

#[repr(C)]
pub struct CallTally {
    name: [AtomicU8; 64],
    pub count: AtomicU64,
    pub host_waits: AtomicU64,
    pub round_trips: AtomicU64,
    pub waited_nanoseconds: AtomicU64,
}

impl CallTally {
    pub fn count(&self, name: &str) {
        if self.count.fetch_add(1, Relaxed) == 0 {
            self.name.iter().zip(name.bytes()).for_each(|(slot, byte)| slot.store(byte, Relaxed));
        }
    }

    pub fn name(&self) -> String {
        self.name
            .iter()
            .map(|byte| char::from(byte.load(Relaxed)))
            .take_while(|&letter| letter != '\0')
            .collect()
    }
}

impl Holder {
    /// Frees the slot if its process has ended.
    fn expire(&self) {
        let process = self.process.load(Relaxed);
        if Pid::from_raw(process.max(0))
            .is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
        {
            self.bytes.store(0, Relaxed);
            _ = self.process.compare_exchange(process, 0, Relaxed, Relaxed);
        }
    }

    pub fn release(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }
}

impl Tally {
    pub fn create(path: &Path) -> io::Result<&'static Self> {
        File::create_new(path)?.set_len(size_of::<Self>() as u64)?;
        Self::open(path)
    }

    pub fn open(path: &Path) -> io::Result<&'static Self> {
        let file = File::options().read(true).write(true).open(path)?;
        if file.metadata()?.len() != size_of::<Self>() as u64 {
            return Err(io::Error::other("it was made by another release of gpupool"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, page-aligned and never removed, and any bits are valid for the atomics in it.
        Ok(unsafe {
            &*mmap(std::ptr::null_mut(), size_of::<Self>(), access, MapFlags::SHARED, file, 0)?
                .cast()
        })
    }

    /// Counts this process, and gives it a place for its memory.
    pub fn enrol(&self) -> Option<&Holder> {
        self.processes.fetch_add(1, Relaxed);
        self.holders.iter().for_each(Holder::expire);
        let process = getpid().as_raw_nonzero().get();
        self.holders
            .iter()
            .find(|holder| holder.process.compare_exchange(0, process, Relaxed, Relaxed).is_ok())
    }

    pub fn hold(&self, holder: &Holder, bytes: u64) {
        holder.bytes.fetch_add(bytes, Relaxed);
        let total = || {
            self.holders
                .iter()
                .map(|holder| holder.bytes.load(Relaxed))
                .fold(0, u64::saturating_add)
        };
        if total() > self.device_bytes_peak.load(Relaxed) {
            // A process seldom frees its memory before it ends.
            self.holders.iter().for_each(Holder::expire);
            self.device_bytes_peak.fetch_max(total(), Relaxed);
        }
    }
}
