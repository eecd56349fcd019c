//! For `check`: keeps freed addresses out of use, and says in words where an address lies.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Backing, Kind, Location, MemoryMap, Region};
use crate::pages::{Pages, page_size};

/// Past either of these, the oldest addresses may be used again.
const MAX_GRAVES: usize = 4096;
const MAX_BYTES: u64 = 1 << 40;

#[derive(Default)]
pub struct Graves {
    list: VecDeque<Grave>,
    bytes: u64,
}

struct Grave {
    name: String,
    backing: Arc<Backing>,
    /// A queued copy still has its bytes.
    is_open: bool,
}

impl Graves {
    /// Takes a region that no kernel can reach any more. Its memory goes back to the host.
    pub(super) fn bury(&mut self, region: &Region) {
        let Some(pages) = &region.backing.pages else { return };
        self.bytes += pages.len;
        self.list.push_back(Grave {
            name: region.name(),
            backing: region.backing.clone(),
            is_open: true,
        });
        for grave in self.list.iter_mut().filter(|it| it.is_open && *it.backing.copies.lock() == 0)
        {
            grave.is_open = false;
            // SAFETY: the pages are the grave's, and neither kernels nor copies have them.
            grave.backing.pages.iter().for_each(|it| unsafe { Pages::hide(it.start, it.len) });
        }
        while (self.list.len() > MAX_GRAVES || self.bytes > MAX_BYTES)
            && let Some(grave) = self.list.pop_front()
        {
            self.bytes -= grave.backing.pages.as_ref().map_or(0, |pages| pages.len);
        }
    }

    /// The name of the freed allocation whose pages hold an address.
    pub(super) fn name_at(&self, address: u64) -> Option<&str> {
        let holds = |pages: &Pages| (pages.start..pages.start + pages.len).contains(&address);
        let grave = self.list.iter().find(|it| it.backing.pages.as_ref().is_some_and(holds));
        grave.map(|grave| grave.name.as_str())
    }
}

impl Region {
    /// Whether it can be read or written out of this driver's sight.
    pub fn is_public(&self) -> bool {
        !matches!(self.kind, Kind::Plain | Kind::Pooled(_) | Kind::Variable(_))
            || self.location == Location::Host
            || self.backing.file.get().is_some()
    }

    fn name(&self) -> String {
        let what = match (&self.kind, self.location) {
            (Kind::Variable(_), _) => "variable",
            (Kind::Mapped(..), _) => "mapping",
            (_, Location::Host) => "host allocation",
            (_, Location::Device(_)) => "device allocation",
        };
        format!("the {}-byte {what} at {:#x}", self.len, self.start)
    }
}

impl MemoryMap {
    fn name_of_freed(&self, address: u64) -> Option<String> {
        let retired = self.overlapping(address, 1).filter(|it| it.retired).map(Region::name);
        retired.or_else(|| self.graves.as_ref()?.name_at(address).map(String::from))
    }

    pub fn describe(&self, address: u64) -> String {
        match (self.overlapping(address, 1), self.name_of_freed(address)) {
            (Some(region), _) => format!("offset {} of {}", address - region.start, region.name()),
            (None, Some(name)) => format!("{address:#x} in {name}"),
            (None, None) => format!("{address:#x}"),
        }
    }

    /// What is wrong with a range, if it is in freed memory, or runs just outside an allocation.
    pub fn trespass(&self, start: u64, len: u64) -> Option<String> {
        let before = self.regions.range(..=start).next_back().map(|(_, region)| region);
        let after = self.regions.range(start.saturating_add(1)..).next().map(|(_, region)| region);
        let over = before.map(|it| (start.saturating_sub(it.end()), it));
        let under = after.map(|it| (it.start - start, it));
        let near = [over, under]
            .into_iter()
            .flatten()
            .min_by_key(|it| it.0)
            .filter(|it| it.0 < page_size());
        // The spare page of freed memory may lie just before an allocation.
        let is_under = near.is_some_and(|(gap, it)| it.start > start && gap < page_size() / 2);
        if let Some(name) = self.name_of_freed(start).filter(|_| !is_under) {
            return Some(format!("use after free of {name}"));
        }
        let (gap, region) = near?;
        let name = region.name();
        if region.start > start {
            Some(format!("out of bounds, {gap} bytes before {name}"))
        } else if start.saturating_add(len) > region.end() {
            Some(format!(
                "out of bounds, at offset {} of {name}",
                start.max(region.end()) - region.start
            ))
        } else {
            None
        }
    }
}
