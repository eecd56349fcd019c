//! Host waits by the line of Python that caused them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use serde::{Deserialize, Serialize};

/// Each process takes a slot for each of its sites.
const SLOTS: usize = 4096;
const SITE_BYTES: usize = 2024;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub file: String,
    pub line: u32,
    /// The libraries' functions between that line and the driver, outermost first.
    pub through: Vec<String>,
    /// The driver call that waited.
    pub call: String,
}

#[repr(C)]
pub struct Waits {
    pub count: AtomicU64,
    pub nanoseconds: AtomicU64,
}

#[repr(C)]
struct Slot {
    waits: Waits,
    /// Stored last, so a slot whose process was killed while it wrote stays empty.
    length: AtomicUsize,
    site: [AtomicU8; SITE_BYTES],
}

#[repr(C)]
pub struct Sites {
    /// Python's waits that have no line or no slot.
    pub unplaced: Waits,
    taken: AtomicUsize,
    slots: [Slot; SLOTS],
}

impl Sites {
    /// New counters for a site, if there is room for it.
    pub fn add(&self, site: &Site) -> Option<&Waits> {
        let mut buffer = [0; SITE_BYTES];
        let bytes = postcard::to_slice(site, &mut buffer).ok()?;
        let slot = self.slots.get(self.taken.fetch_add(1, Relaxed))?;
        slot.site.iter().zip(&*bytes).for_each(|(place, &byte)| place.store(byte, Relaxed));
        slot.length.store(bytes.len(), Release);
        Some(&slot.waits)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Site, &Waits)> {
        self.slots.iter().take(self.taken.load(Relaxed)).filter_map(|slot| {
            let stored = slot.site.iter().take(slot.length.load(Acquire));
            let bytes = Vec::from_iter(stored.map(|byte| byte.load(Relaxed)));
            Some((postcard::from_bytes(&bytes).ok()?, &slot.waits))
        })
    }
}
