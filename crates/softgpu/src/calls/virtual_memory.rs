//! Address reservations, physical memory and the mappings between them. None of it belongs to a
//! context.

use std::ffi::{c_ulonglong, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gpupool_api::export::refuse;
use gpupool_api::*;
use gpupool_jit::Access;

use super::valid;
use crate::driver::driver;
use crate::handles::mint;
use crate::memory::{Grants, Kind, Location, Physical, Region, access_flags};
use crate::pages::{GRANULE, Pages, page_size, size};

pub(super) fn check_allocation_type(
    kind: CUmemAllocationType,
    handles: CUmemAllocationHandleType,
) -> CudaResult<()> {
    if kind == CU_MEM_ALLOCATION_TYPE_MANAGED {
        return Err(refuse("managed memory in a pool or a mapping"));
    }
    valid(kind == CU_MEM_ALLOCATION_TYPE_PINNED)?;
    if handles == CU_MEM_HANDLE_TYPE_NONE {
        Ok(())
    } else {
        Err(refuse("an exportable pool, or a handle that is not a file descriptor,"))
    }
}

/// The access that a list of descriptors asks for each location.
pub(super) unsafe fn read_grants(
    wanted: *const CUmemAccessDesc,
    count: usize,
) -> CudaResult<Vec<(Location, Option<Access>)>> {
    let driver = driver()?;
    valid(count > 0)?;
    let read = |wanted: &CUmemAccessDesc| {
        let mut levels = [None, Some(Access::Read), Some(Access::ReadWrite)].into_iter();
        let access = levels
            .find(|&level| access_flags(level) == wanted.flags)
            .ok_or(CudaError::INVALID_VALUE)?;
        Ok((driver.location(wanted.location)?, access))
    };
    // SAFETY: the caller's array.
    unsafe { ffi::slice(wanted, count) }?.iter().map(read).collect()
}

/// Checks the properties of physical memory, and says where it would be.
unsafe fn read_properties(
    properties: *const CUmemAllocationProp,
) -> CudaResult<(CUmemAllocationProp, Location)> {
    let driver = driver()?;
    // SAFETY: the caller's pointer.
    let properties = unsafe { ffi::get(properties) }?;
    let handles = properties.requestedHandleTypes & !CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    check_allocation_type(properties.r#type, handles)?;
    if properties.allocFlags != [0; 8] {
        return Err(refuse("memory for compression, RDMA or tile pools"));
    }
    let location = driver.location(properties.location)?;
    if location == Location::Host && !driver.config.host_mappings {
        return Err(CudaError::NOT_SUPPORTED);
    }
    valid(
        properties.location.r#type != CU_MEM_LOCATION_TYPE_HOST
            || properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE,
    )?;
    Ok((properties, location))
}

pub(super) fn physical(handle: CUmemGenericAllocationHandle) -> CudaResult<Arc<Physical>> {
    driver()?.physical.get(size(handle)).map_err(|_| CudaError::INVALID_VALUE)
}

pub unsafe fn cuMemGetAllocationGranularity(
    granularity: *mut usize,
    properties: *const CUmemAllocationProp,
    option: CUmemAllocationGranularity_flags,
) -> CudaResult<()> {
    // SAFETY: the caller's pointers.
    unsafe {
        read_properties(properties)?;
        valid(option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)?;
        ffi::put(granularity, size(GRANULE))
    }
}

pub unsafe fn cuMemAddressReserve(
    address: *mut CUdeviceptr,
    bytes: usize,
    alignment: usize,
    hint: CUdeviceptr,
    flags: c_ulonglong,
) -> CudaResult<()> {
    let (driver, len) = (driver()?, bytes as u64);
    valid(!address.is_null() && flags == 0 && alignment.count_ones() <= 1)?;
    valid(len > 0 && len.is_multiple_of(page_size()) && hint.is_multiple_of(page_size()))?;
    let pages = Pages::reserve(len, GRANULE.max(alignment as u64), hint)?;
    // SAFETY: the caller's pointer.
    unsafe {
        ffi::put(
            address,
            driver.memory.write().reservations.entry(pages.start).or_insert(pages).start,
        )
    }
}

pub fn cuMemAddressFree(address: CUdeviceptr, bytes: usize) -> CudaResult<()> {
    let (mut map, len) = (driver()?.memory.write(), bytes as u64);
    valid(
        map.reservations.get(&address).is_some_and(|pages| pages.len == len)
            && map.overlapping(address, len).is_none(),
    )?;
    map.reservations.remove(&address);
    Ok(())
}

pub unsafe fn cuMemCreate(
    out: *mut CUmemGenericAllocationHandle,
    bytes: usize,
    properties: *const CUmemAllocationProp,
    flags: c_ulonglong,
) -> CudaResult<()> {
    let (driver, len, handle) = (driver()?, bytes as u64, mint());
    // SAFETY: the caller's pointer.
    let (properties, location) = unsafe { read_properties(properties) }?;
    let (named, handle_types) = (properties.location, properties.requestedHandleTypes);
    valid(!out.is_null() && flags == 0 && len > 0 && len.is_multiple_of(GRANULE))?;
    let (charge, pages) = (driver.charge(location, len)?, Pages::shareable(len)?);
    driver.soil(&pages);
    driver.physical.insert(
        handle,
        Arc::new(Physical {
            handle,
            references: 1.into(),
            named,
            handle_types,
            location,
            pages,
            file: Default::default(),
            foreign: None,
            _charge: Some(charge),
        }),
    );
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(out, handle as u64) }
}

pub fn cuMemRelease(handle: CUmemGenericAllocationHandle) -> CudaResult<()> {
    let driver = driver()?;
    let map = driver.memory.write();
    let physical = physical(handle)?;
    if physical.references.fetch_sub(1, Relaxed) == 1 {
        driver.physical.remove(physical.handle)?;
    }
    drop(map);
    Ok(())
}

pub unsafe fn cuMemRetainAllocationHandle(
    out: *mut CUmemGenericAllocationHandle,
    address: *const c_void,
) -> CudaResult<()> {
    let driver = driver()?;
    let map = driver.memory.write();
    let Some(Kind::Mapped(physical, _)) = map.find(address as u64).map(|region| &region.kind)
    else {
        return Err(CudaError::INVALID_VALUE);
    };
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(out, physical.handle as u64) }?;
    physical.references.fetch_add(1, Relaxed);
    driver.physical.insert(physical.handle, physical.clone());
    Ok(())
}

pub unsafe fn cuMemGetAllocationPropertiesFromHandle(
    properties: *mut CUmemAllocationProp,
    handle: CUmemGenericAllocationHandle,
) -> CudaResult<()> {
    let physical = physical(handle)?;
    let found = CUmemAllocationProp {
        location: physical.named,
        requestedHandleTypes: physical.handle_types,
        ..CUmemAllocationProp::device(0)
    };
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(properties, found) }
}

pub fn cuMemMap(
    start: CUdeviceptr,
    bytes: usize,
    offset: usize,
    handle: CUmemGenericAllocationHandle,
    flags: c_ulonglong,
) -> CudaResult<()> {
    let (physical, len) = (physical(handle)?, bytes as u64);
    valid(
        flags == 0
            && (1..=physical.pages.len).contains(&len)
            && (start | len | offset as u64).is_multiple_of(GRANULE),
    )?;
    if offset != 0 {
        return Err(refuse("cuMemMap with an offset"));
    }
    let mut map = driver()?.memory.write();
    valid(map.reservation(start, 1).is_some_and(|pages| start + len <= pages.start + pages.len))?;
    valid(map.overlapping(start, len).is_none())?;
    let (location, foreign) = (physical.location, physical.foreign);
    // SAFETY: an unused part of a reservation, which cannot be freed while a region lies in it.
    let mut region = unsafe {
        physical.pages.show_at(start, len)?;
        Region::borrow(start, len, Kind::Mapped(physical, Grants::default()), location)
    };
    region.foreign = foreign;
    map.insert(region).map(drop)
}

pub fn cuMemUnmap(start: CUdeviceptr, bytes: usize) -> CudaResult<()> {
    let driver = driver()?;
    let mut map = driver.memory.write();
    let starts = map.whole_mappings(start, bytes as u64)?;
    let retired = starts.into_iter().filter_map(|start| map.retire(start, |_| true)).collect();
    drop(map);
    driver.free(retired);
    Ok(())
}

pub unsafe fn cuMemSetAccess(
    start: CUdeviceptr,
    bytes: usize,
    wanted: *const CUmemAccessDesc,
    count: usize,
) -> CudaResult<()> {
    let driver = driver()?;
    // SAFETY: the caller's array.
    let wanted = unsafe { read_grants(wanted, count) }?;

    // Work that was queued with some access keeps it to its end.
    let (map, mut losers) = (driver.memory.read(), Vec::new());
    for region in
        map.whole_mappings(start, bytes as u64)?.into_iter().filter_map(|start| map.find(start))
    {
        for &(location, access) in &wanted {
            match location {
                Location::Host if region.location != Location::Host => {
                    return Err(refuse("host access to device memory"));
                }
                Location::Host => {}
                Location::Device(device) => {
                    losers.extend(map.contexts_on(device).filter(|&context| {
                        access_flags(region.access(context)) > access_flags(access)
                    }))
                }
            }
        }
    }
    drop(map);
    losers.dedup();
    driver.drain(&losers);

    let mut map = driver.memory.write();
    for start in map.whole_mappings(start, bytes as u64)? {
        map.change(start, |region| {
            if let Kind::Mapped(_, grants) = &mut region.kind {
                wanted.iter().for_each(|&(location, access)| grants.set(location, access));
            }
        });
    }
    Ok(())
}

pub unsafe fn cuMemGetAccess(
    flags: *mut c_ulonglong,
    location: *const CUmemLocation,
    address: CUdeviceptr,
) -> CudaResult<()> {
    let driver = driver()?;
    // SAFETY: the caller's pointer.
    let location = driver.location(unsafe { ffi::get(location) }?)?;
    match driver.memory.read().find(address).map(|region| &region.kind) {
        // SAFETY: the caller's pointer.
        Some(Kind::Mapped(_, grants)) => unsafe {
            ffi::put(flags, access_flags(grants.get(location)).into())
        },
        _ => Err(CudaError::INVALID_VALUE),
    }
}
