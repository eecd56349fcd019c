//! What lies at each address that CUDA knows of.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gpupool_api::managed::Advice;
use gpupool_api::*;
use gpupool_wire::session::Id;
use parking_lot::RwLock;

use super::{Home, Physical};
use crate::context::Context;
use crate::graph::note_loss;
use crate::handles::mint;
use crate::observer::Held;
use crate::part::Part;
use crate::session::Session;

#[derive(Clone)]
pub struct Region {
    pub address: u64,
    pub bytes: usize,
    pub buffer_id: Id,
    pub home: Home,
    /// `None` for the memory of pools and mappings.
    pub context: Option<Arc<Context>>,
    pub origin: Origin,
    /// For a managed allocation or variable.
    pub managed: Option<Arc<Advice>>,
    pub _held: Option<Arc<Held>>,
}

#[derive(Clone)]
pub enum Origin {
    /// Carved from a context's heap. The flags are those of pinned memory.
    Allocated {
        heap: Id,
        flags: u32,
    },
    Managed {
        heap: Id,
    },
    Pooled {
        pool: Id,
    },
    /// The program's own pages, with the address at which kernels find them once it has asked for that.
    Registered {
        alias: Option<u64>,
    },
    /// The addresses at which kernels find the registered memory that starts at `host`.
    Alias {
        host: u64,
    },
    /// A variable of this module or library, at an address that the driver chose.
    Global {
        owner: Id,
    },
    /// Another process's allocation, with the ordinal of the device that holds it if that is visible.
    Imported {
        owner: Option<usize>,
    },
    /// With each device's access flags, by ordinal.
    Mapped {
        physical: Arc<Physical>,
        access: Vec<CUmemAccess_flags>,
    },
}

impl Region {
    pub fn new(
        address: u64,
        bytes: usize,
        home: Home,
        context: Option<Arc<Context>>,
        origin: Origin,
    ) -> Self {
        let is_allocation = home != Home::Host
            && matches!(origin, Origin::Allocated { .. } | Origin::Pooled { .. })
            || matches!(origin, Origin::Managed { .. });
        Self {
            address,
            bytes,
            buffer_id: mint(),
            home,
            context,
            origin,
            managed: None,
            _held: is_allocation.then(|| Held::new(bytes)).flatten(),
        }
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes as u64)
    }

    pub fn heap(&self) -> Option<Id> {
        match self.origin {
            Origin::Allocated { heap, .. }
            | Origin::Managed { heap }
            | Origin::Pooled { pool: heap } => Some(heap),
            _ => None,
        }
    }

    /// Where this process finds an address of the region.
    pub fn in_process(&self, address: u64) -> u64 {
        if let Origin::Alias { host } = self.origin {
            host + (address - self.address)
        } else {
            address
        }
    }

    /// For a mapping, what a device may do with it.
    pub fn mapped_access(&self, ordinal: usize) -> Option<CUmemAccess_flags> {
        match &self.origin {
            Origin::Mapped { access, .. } => access.get(ordinal).copied(),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Regions(RwLock<BTreeMap<u64, Region>>);

impl Regions {
    pub fn insert(&self, region: Region) {
        self.0.write().insert(region.address, region);
    }

    /// Says whether the addresses were free.
    pub fn insert_if_free(&self, region: Region) -> bool {
        let mut regions = self.0.write();
        let last = regions.range(..region.range().end).next_back();
        let free = last.is_none_or(|(_, other)| other.range().end <= region.address);
        free && regions.insert(region.address, region).is_none()
    }

    /// Whether any region has an address of the range.
    pub fn overlap(&self, range: Range<u64>) -> bool {
        let regions = self.0.read();
        regions
            .range(..range.end)
            .next_back()
            .is_some_and(|(_, last)| last.range().end > range.start)
    }

    pub fn containing(&self, address: u64) -> Option<Region> {
        let regions = self.0.read();
        regions
            .range(..=address)
            .next_back()
            .map(|(_, region)| region)
            .filter(|region| region.range().contains(&address))
            .cloned()
    }

    /// The regions that make up a range: one, or mappings that follow each other.
    pub fn covering(&self, address: u64, bytes: usize) -> CudaResult<Vec<Region>> {
        let end = address.checked_add(bytes as u64).ok_or(CudaError::INVALID_VALUE)?;
        let mut pieces = vec![self.containing(address).ok_or(CudaError::INVALID_VALUE)?];
        let is_mapping = |region: &Region| matches!(region.origin, Origin::Mapped { .. });
        while let Some(last) = pieces.last().filter(|last| last.range().end < end) {
            let next = self
                .containing(last.range().end)
                .filter(|next| is_mapping(last) && is_mapping(next));
            pieces.push(next.ok_or(CudaError::INVALID_VALUE)?);
        }
        Ok(pieces)
    }

    /// Removes the region that starts here, if it is of the kind that `fits`.
    pub fn remove(&self, address: u64, fits: impl Fn(&Region) -> bool) -> CudaResult<Region> {
        let mut regions = self.0.write();
        let removed = regions.get(&address).is_some_and(fits).then(|| regions.remove(&address));
        note_loss();
        removed.flatten().ok_or(CudaError::INVALID_VALUE)
    }

    pub fn remove_where(&self, doomed: impl Fn(&Region) -> bool) -> Vec<Region> {
        let mut regions = self.0.write();
        note_loss();
        regions.extract_if(.., |_, region| doomed(region)).map(|(_, region)| region).collect()
    }

    pub fn update(&self, addresses: Range<u64>, mut change: impl FnMut(&mut Region)) {
        self.0.write().range_mut(addresses).for_each(|(_, region)| change(region));
        note_loss();
    }
}

impl Session {
    /// What lies at an address. If several parts have a variable there, `named` or else the current context chooses.
    pub fn region_at(&self, address: u64, named: Option<&Part>) -> CudaResult<Option<Region>> {
        if let Some(region) = self.memory.regions.containing(address) {
            return Ok(Some(region));
        }
        let mut variables = self.parts.iter().filter_map(|part| part.globals.containing(address));
        let (first, None) = (variables.next(), variables.next()) else {
            let chosen = named.or_else(|| self.contexts.current().ok().map(|context| context.part));
            return chosen.and_then(|part| part.globals.containing(address)).map(Some).ok_or_else(|| {
                export::say_once(&format!(
                    "{address:#x} is the address of a variable on more than one device; make current the context of the one that is meant"
                ));
                CudaError::INVALID_VALUE
            });
        };
        Ok(first)
    }
}
