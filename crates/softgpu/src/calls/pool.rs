//! Memory pools, and allocation in stream order.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use gpupool_api::export::refuse;
use gpupool_api::*;
use gpupool_jit::Access;

use super::memory::is_allocation;
use super::valid;
use super::virtual_memory::{check_allocation_type, read_grants};
use crate::current;
use crate::driver::driver;
use crate::memory::{Kind, Location, Region, access_flags};
use crate::pages::GRANULE;
use crate::pool::{Pool, PoolChoice};
use crate::work::Work;

fn pool(handle: CUmemoryPool) -> CudaResult<Arc<Pool>> {
    driver()?
        .pools
        .get(handle.0)
        .map_err(|error| if handle.is_null() { CudaError::INVALID_VALUE } else { error })
}

fn choice(named: CUmemLocation) -> CudaResult<&'static PoolChoice> {
    let driver = driver()?;
    Ok(match driver.location(named)? {
        Location::Device(ordinal) => &driver.device(ordinal)?.pools,
        Location::Host => {
            &driver.host_pools[usize::from(named.r#type == CU_MEM_LOCATION_TYPE_HOST_NUMA)]
        }
    })
}

unsafe fn typed_choice(
    location: *const CUmemLocation,
    kind: CUmemAllocationType,
) -> CudaResult<&'static PoolChoice> {
    driver()?;
    check_allocation_type(kind, CU_MEM_HANDLE_TYPE_NONE)?;
    // SAFETY: the caller's pointer.
    choice(unsafe { ffi::get(location) }?)
}

fn choose(choice: &PoolChoice, handle: CUmemoryPool) -> CudaResult<()> {
    let pool = pool(handle)?;
    valid(pool.location == choice.default.location).map(|()| *choice.current.lock() = pool)
}

pub unsafe fn cuDeviceGetDefaultMemPool(
    pool: *mut CUmemoryPool,
    device: CUdevice,
) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(pool, driver()?.device(device)?.pools.default.handle) }
}

pub unsafe fn cuDeviceGetMemPool(pool: *mut CUmemoryPool, device: CUdevice) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(pool, driver()?.device(device)?.pools.current.lock().handle) }
}

pub fn cuDeviceSetMemPool(device: CUdevice, pool: CUmemoryPool) -> CudaResult<()> {
    choose(&driver()?.device(device)?.pools, pool)
}

pub unsafe fn cuMemGetDefaultMemPool(
    pool: *mut CUmemoryPool,
    location: *const CUmemLocation,
    kind: CUmemAllocationType,
) -> CudaResult<()> {
    // SAFETY: the caller's pointers.
    unsafe { ffi::put(pool, typed_choice(location, kind)?.default.handle) }
}

pub unsafe fn cuMemGetMemPool(
    pool: *mut CUmemoryPool,
    location: *const CUmemLocation,
    kind: CUmemAllocationType,
) -> CudaResult<()> {
    // SAFETY: the caller's pointers.
    unsafe { ffi::put(pool, typed_choice(location, kind)?.current.lock().handle) }
}

pub unsafe fn cuMemSetMemPool(
    location: *const CUmemLocation,
    kind: CUmemAllocationType,
    pool: CUmemoryPool,
) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    choose(unsafe { typed_choice(location, kind) }?, pool)
}

pub unsafe fn cuMemPoolCreate(
    pool: *mut CUmemoryPool,
    properties: *const CUmemPoolProps,
) -> CudaResult<()> {
    let driver = driver()?;
    ffi::require(pool)?;
    // SAFETY: the caller's pointer.
    let properties = unsafe { ffi::get(properties) }?;
    check_allocation_type(properties.allocType, properties.handleTypes)?;
    if properties.usage != 0 || properties.gpuDirectRDMACapable != 0 {
        return Err(refuse("a pool for hardware decompression or RDMA"));
    }
    let max_bytes = (properties.maxSize as u64)
        .checked_next_multiple_of(GRANULE)
        .ok_or(CudaError::INVALID_VALUE)?;
    let created = Pool::create(
        &driver.pools,
        properties.location,
        driver.location(properties.location)?,
        max_bytes,
    );
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(pool, created.handle) }
}

/// The pool's allocations stay valid until they are freed.
pub fn cuMemPoolDestroy(handle: CUmemoryPool) -> CudaResult<()> {
    let driver = driver()?;
    valid(choice(pool(handle)?.named)?.default.handle != handle)?;
    driver.pools.remove(handle.0)?;
    for choice in driver.devices.iter().map(|device| &device.pools).chain(&driver.host_pools) {
        let mut current = choice.current.lock();
        if current.handle == handle {
            *current = choice.default.clone();
        }
    }
    Ok(())
}

/// A pool holds no unused memory, so it is always trimmed.
pub fn cuMemPoolTrimTo(handle: CUmemoryPool, _keep: usize) -> CudaResult<()> {
    pool(handle).map(drop)
}

pub unsafe fn cuMemPoolGetAttribute(
    handle: CUmemoryPool,
    attribute: CUmemPool_attribute,
    value: *mut c_void,
) -> CudaResult<()> {
    let pool = pool(handle)?;
    let state = pool.state.lock();
    // SAFETY: the caller's pointer, to the attribute's own type.
    let int = |number: c_int| unsafe { ffi::put(value.cast(), number) };
    // SAFETY: the same.
    let bytes = |number: u64| unsafe { ffi::put(value.cast(), number) };
    match attribute {
        CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES
            ..=CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES => {
            int(state.reuse[attribute as usize - 1])
        }
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => bytes(state.release_threshold),
        CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => bytes(state.reserved.now),
        CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => bytes(state.reserved.high),
        CU_MEMPOOL_ATTR_USED_MEM_CURRENT => bytes(state.used.now),
        CU_MEMPOOL_ATTR_USED_MEM_HIGH => bytes(state.used.high),
        CU_MEMPOOL_ATTR_MAX_POOL_SIZE => bytes(pool.max_bytes),
        CU_MEMPOOL_ATTR_ALLOCATION_TYPE => int(CU_MEM_ALLOCATION_TYPE_PINNED.cast_signed()),
        CU_MEMPOOL_ATTR_LOCATION_ID => int(pool.named.id),
        CU_MEMPOOL_ATTR_LOCATION_TYPE => int(pool.named.r#type.cast_signed()),
        CU_MEMPOOL_ATTR_EXPORT_HANDLE_TYPES | CU_MEMPOOL_ATTR_HW_DECOMPRESS_ENABLED => int(0),
        CU_MEMPOOL_ATTR_LOCALITY_DOMAIN_ID => int(-1),
        _ => Err(CudaError::INVALID_VALUE),
    }
}

pub unsafe fn cuMemPoolSetAttribute(
    handle: CUmemoryPool,
    attribute: CUmemPool_attribute,
    value: *const c_void,
) -> CudaResult<()> {
    let pool = pool(handle)?;
    let state = &mut *pool.state.lock();
    // SAFETY: the caller's pointer, to the attribute's own type.
    unsafe {
        match attribute {
            CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES
                ..=CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES => {
                state.reuse[attribute as usize - 1] =
                    (ffi::get(value.cast::<c_int>())? != 0).into();
            }
            CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => state.release_threshold = ffi::get(value.cast())?,
            CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH if ffi::get(value.cast::<u64>())? == 0 => {
                state.reserved.high = state.reserved.now
            }
            CU_MEMPOOL_ATTR_USED_MEM_HIGH if ffi::get(value.cast::<u64>())? == 0 => {
                state.used.high = state.used.now
            }
            _ => return Err(CudaError::INVALID_VALUE),
        }
    }
    Ok(())
}

pub unsafe fn cuMemPoolGetAccess(
    flags: *mut CUmemAccess_flags,
    handle: CUmemoryPool,
    location: *const CUmemLocation,
) -> CudaResult<()> {
    let pool = pool(handle)?;
    // SAFETY: the caller's pointers.
    unsafe {
        ffi::put(
            flags,
            access_flags(pool.state.lock().grants.get(driver()?.location(ffi::get(location)?)?)),
        )
    }
}

pub unsafe fn cuMemPoolSetAccess(
    handle: CUmemoryPool,
    wanted: *const CUmemAccessDesc,
    count: usize,
) -> CudaResult<()> {
    let pool = pool(handle)?;
    // SAFETY: the caller's array.
    let grants = unsafe { read_grants(wanted, count) }?;
    for &(location, access) in &grants {
        valid(location != pool.location || access == Some(Access::ReadWrite))?;
        if location == Location::Host && pool.location != Location::Host {
            return Err(refuse("host access to a device's pool"));
        }
    }
    let mut map = driver()?.memory.write();
    grants
        .into_iter()
        .for_each(|(location, access)| pool.state.lock().grants.set(location, access));
    map.refresh();
    Ok(())
}

pub unsafe fn cuMemAllocAsync(
    address: *mut CUdeviceptr,
    bytes: usize,
    stream: CUstream,
) -> CudaResult<()> {
    let pool = current::stream(stream)?.context.device.pools.current.lock().handle;
    // SAFETY: the caller's pointer.
    unsafe { cuMemAllocFromPoolAsync(address, bytes, pool, stream) }
}

pub unsafe fn cuMemAllocFromPoolAsync(
    address: *mut CUdeviceptr,
    bytes: usize,
    handle: CUmemoryPool,
    stream: CUstream,
) -> CudaResult<()> {
    let (driver, pool) = (current::healthy_stream(stream)?.context.driver, pool(handle)?);
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(address, 0) }?;
    if bytes == 0 {
        return Ok(());
    }
    let charge = driver.charge(pool.location, bytes as u64)?;
    let pool_charge = pool.charge(bytes as u64, charge.bytes())?;
    let mut region = Region::allocate(bytes as u64, 1, Kind::Pooled(pool.clone()), pool.location)?;
    region.soil(driver);
    (region.charge, region.pool_charge) = (Some(charge), Some(pool_charge));
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(address, driver.memory.write().insert(region)?) }
}

pub fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) -> CudaResult<()> {
    let stream = current::healthy_stream(stream)?;
    if address == 0 {
        return Ok(());
    }
    let memory = &stream.context.driver.memory;
    let mut map = memory.write();
    let retired = map.retire(address, is_allocation).ok_or(CudaError::INVALID_VALUE)?;
    // CUDA lets a later allocation reuse these bytes before the stream gets here. Pages are
    // committed only when touched, so ending the charge now has the same effect.
    map.change(address, |region| (region.charge, region.pool_charge) = (None, None));
    drop(map);
    stream.submit(Work::Free(retired));
    Ok(())
}
