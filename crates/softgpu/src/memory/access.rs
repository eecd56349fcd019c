//! Where memory is, and which places have been given access to it.

use gpupool_api::*;
use gpupool_jit::Access;

use super::{Hold, MemoryMap};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Device(CUdevice),
    Host,
}

/// The access that each location has been given to mapped or pooled memory.
#[derive(Clone, Debug, Default)]
pub struct Grants(pub(super) Vec<(Location, Access)>);

impl Grants {
    pub fn get(&self, location: Location) -> Option<Access> {
        self.0.iter().find(|grant| grant.0 == location).map(|grant| grant.1)
    }

    pub fn set(&mut self, location: Location, access: Option<Access>) {
        self.0.retain(|grant| grant.0 != location);
        self.0.extend(access.map(|access| (location, access)));
    }
}

impl MemoryMap {
    /// Holds a range in place if a context's kernels may use it so, even if it is being freed.
    pub fn hold_for_kernel(
        &self,
        (start, len): (u64, u64),
        need: Access,
        context: CUcontext,
        holds: &mut Vec<Hold>,
    ) -> bool {
        let (mut next, end) = (start, start.saturating_add(len));
        while next < end {
            let Some(region) = self.overlapping(next, 1) else { return false };
            if ![Some(need), Some(Access::ReadWrite)].contains(&region.access(context)) {
                return false;
            }
            *region.backing.copies.lock() += 1;
            holds.push(Hold(region.backing.clone()));
            next = region.end();
        }
        true
    }
}

pub fn access_flags(access: Option<Access>) -> CUmemAccess_flags {
    match access {
        None => CU_MEM_ACCESS_FLAGS_PROT_NONE,
        Some(Access::Read) => CU_MEM_ACCESS_FLAGS_PROT_READ,
        Some(Access::ReadWrite) => CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}
