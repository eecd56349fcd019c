//! Contexts, the thread's stack of them, and peer access.

use std::ffi::{c_int, c_uint, c_ulonglong};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gpupool_api::export::refuse;
use gpupool_api::*;

use super::{GREATEST_PRIORITY, valid};
use crate::context::Context;
use crate::current;
use crate::driver::driver;
use crate::green::Green;
use crate::handles::mint;

/// The version of the context interface, which has not changed since CUDA 3.2.
const CONTEXT_API_VERSION: c_uint = 3020;
const MAX_STACK_BYTES: usize = 512 << 10;

fn check_flags(flags: CUctx_flags) -> CudaResult<()> {
    valid(flags & !CU_CTX_FLAGS_MASK == 0 && (flags & CU_CTX_SCHED_MASK).count_ones() <= 1)
}

pub(super) fn named_or_current(handle: CUcontext) -> CudaResult<Arc<Context>> {
    if handle.is_null() { current::context() } else { driver()?.context(handle) }
}

pub(super) fn green_or_current(handle: CUcontext) -> Option<Arc<Green>> {
    if handle.is_null() { current::green() } else { Green::behind(driver().ok()?, handle) }
}

pub unsafe fn cuDevicePrimaryCtxRetain(
    context: *mut CUcontext,
    device: CUdevice,
) -> CudaResult<()> {
    let driver = driver()?;
    let device = driver.device(device)?;
    ffi::require(context)?;
    let mut primary = device.primary.lock();
    if driver.context(device.primary_handle).is_err() {
        Context::create(driver, device, device.primary_handle, primary.flags)?;
    }
    primary.retained += 1;
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(context, device.primary_handle) }
}

pub fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) -> CudaResult<()> {
    let driver = driver()?;
    let device = driver.device(device)?;
    let mut primary = device.primary.lock();
    primary.retained = primary.retained.checked_sub(1).ok_or(CudaError::INVALID_CONTEXT)?;
    if primary.retained == 0 {
        Context::destroy(driver, device.primary_handle);
    }
    Ok(())
}

pub fn cuDevicePrimaryCtxReset_v2(device: CUdevice) -> CudaResult<()> {
    let driver = driver()?;
    let device = driver.device(device)?;
    let mut primary = device.primary.lock();
    primary.flags = CU_CTX_SCHED_AUTO;
    Context::destroy(driver, device.primary_handle);
    Ok(())
}

pub fn cuDevicePrimaryCtxSetFlags_v2(device: CUdevice, flags: c_uint) -> CudaResult<()> {
    let driver = driver()?;
    let device = driver.device(device)?;
    check_flags(flags)?;
    let mut primary = device.primary.lock();
    primary.flags = flags;
    if let Ok(context) = driver.context(device.primary_handle) {
        context.flags.store(flags, Relaxed);
    }
    Ok(())
}

pub unsafe fn cuDevicePrimaryCtxGetState(
    device: CUdevice,
    flags: *mut c_uint,
    active: *mut c_int,
) -> CudaResult<()> {
    let driver = driver()?;
    let device = driver.device(device)?;
    let primary = device.primary.lock();
    // SAFETY: the caller's pointers.
    unsafe {
        ffi::put(flags, primary.flags)?;
        ffi::put(active, driver.context(device.primary_handle).is_ok().into())
    }
}

pub unsafe fn cuCtxCreate_v2(
    context: *mut CUcontext,
    flags: c_uint,
    device: CUdevice,
) -> CudaResult<()> {
    let driver = driver()?;
    let (device, handle) = (driver.device(device)?, CUcontext(mint()));
    ffi::require(context)?;
    check_flags(flags)?;
    Context::create(driver, device, handle, flags)?;
    current::change(|thread| thread.stack.push(handle));
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(context, handle) }
}

pub unsafe fn cuCtxCreate_v4(
    context: *mut CUcontext,
    parameters: *const CUctxCreateParams,
    flags: c_uint,
    device: CUdevice,
) -> CudaResult<()> {
    driver()?;
    // SAFETY: the caller's pointers.
    unsafe {
        if ffi::get(parameters)
            .is_ok_and(|it| it.numExecAffinityParams != 0 || !it.cigParams.is_null())
        {
            return Err(refuse("a context with execution affinity or graphics interoperation"));
        }
        cuCtxCreate_v2(context, flags, device)
    }
}

pub fn cuCtxDestroy_v2(handle: CUcontext) -> CudaResult<()> {
    let driver = driver()?;
    valid(!handle.is_null())?;
    if driver.is_primary(handle) || Green::behind(driver, handle).is_some() {
        return Err(CudaError::INVALID_CONTEXT);
    }
    driver.context(handle)?;
    Context::destroy(driver, handle);
    current::change(|thread| thread.stack.pop_if(|top| *top == handle));
    Ok(())
}

/// A primary context can be made current even while it is reset.
fn check_bindable(handle: CUcontext) -> CudaResult<()> {
    let driver = driver()?;
    if driver.is_primary(handle) { Ok(()) } else { driver.context(handle).map(drop) }
}

pub fn cuCtxPushCurrent_v2(handle: CUcontext) -> CudaResult<()> {
    driver()?;
    valid(!handle.is_null())?;
    check_bindable(handle)?;
    current::change(|thread| thread.stack.push(handle));
    Ok(())
}

pub unsafe fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> CudaResult<()> {
    driver()?;
    let popped = current::change(|thread| thread.stack.pop()).ok_or(CudaError::INVALID_CONTEXT)?;
    // SAFETY: the caller's pointer.
    unsafe { ffi::put_optional(context, popped) };
    Ok(())
}

pub fn cuCtxSetCurrent(handle: CUcontext) -> CudaResult<()> {
    driver()?;
    let top = (!handle.is_null()).then(|| check_bindable(handle).map(|()| handle)).transpose()?;
    current::change(|thread| {
        thread.stack.pop();
        thread.stack.extend(top);
    });
    Ok(())
}

pub unsafe fn cuCtxGetCurrent(context: *mut CUcontext) -> CudaResult<()> {
    driver()?;
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(context, current::handle().unwrap_or_default()) }
}

pub unsafe fn cuCtxGetDevice(device: *mut CUdevice) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { cuCtxGetDevice_v2(device, CUcontext::NULL) }
}

pub unsafe fn cuCtxGetDevice_v2(device: *mut CUdevice, handle: CUcontext) -> CudaResult<()> {
    // A primary context knows its device even while it is reset.
    let named = if handle.is_null() { current::handle() } else { Some(handle) };
    let ordinal = match driver()?.devices.iter().find(|device| Some(device.primary_handle) == named)
    {
        Some(device) => device.ordinal,
        None => named_or_current(handle)?.device.ordinal,
    };
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(device, ordinal) }
}

pub unsafe fn cuCtxGetFlags(flags: *mut c_uint) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(flags, current::context()?.flags.load(Relaxed)) }
}

pub unsafe fn cuCtxGetId(handle: CUcontext, id: *mut c_ulonglong) -> CudaResult<()> {
    let context = named_or_current(handle)?;
    let found = green_or_current(handle).map_or(context.id, |green| green.handle.0);
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(id, found as u64) }
}

pub unsafe fn cuCtxGetApiVersion(handle: CUcontext, version: *mut c_uint) -> CudaResult<()> {
    named_or_current(handle)?;
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(version, CONTEXT_API_VERSION) }
}

pub fn cuCtxSynchronize() -> CudaResult<()> {
    cuCtxSynchronize_v2(CUcontext::NULL)
}

pub fn cuCtxSynchronize_v2(handle: CUcontext) -> CudaResult<()> {
    let context = named_or_current(handle)?;
    let Some(green) = green_or_current(handle) else { return context.synchronize() };
    crate::stream::Point::wait_all(&green.unfinished(), context.spins());
    context.check()
}

fn with_limit<T>(limit: CUlimit, act: impl FnOnce(&mut usize) -> T) -> CudaResult<T> {
    let context = current::healthy()?;
    valid(limit < CU_LIMIT_MAX)?;
    context.limits.lock().get_mut(limit as usize).map(act).ok_or(CudaError::UNSUPPORTED_LIMIT)
}

pub fn cuCtxSetLimit(limit: CUlimit, value: usize) -> CudaResult<()> {
    let system = current::healthy()?.system.clone();
    with_limit(limit, |slot| {
        valid(match limit {
            CU_LIMIT_STACK_SIZE => value <= MAX_STACK_BYTES,
            CU_LIMIT_MALLOC_HEAP_SIZE => system.heap.get().is_none(),
            CU_LIMIT_MAX_L2_FETCH_GRANULARITY => value <= 128,
            CU_LIMIT_PERSISTING_L2_CACHE_SIZE => value == 0,
            _ => true,
        })
        .map(|()| *slot = value)
    })?
}

pub unsafe fn cuCtxGetLimit(value: *mut usize, limit: CUlimit) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(value, with_limit(limit, |slot| *slot)?) }
}

pub fn cuCtxSetCacheConfig(config: CUfunc_cache) -> CudaResult<()> {
    let context = current::healthy()?;
    valid(config <= CU_FUNC_CACHE_PREFER_EQUAL)
        .map(|()| context.cache_config.store(config, Relaxed))
}

pub unsafe fn cuCtxGetCacheConfig(config: *mut CUfunc_cache) -> CudaResult<()> {
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(config, current::healthy()?.cache_config.load(Relaxed)) }
}

pub unsafe fn cuCtxGetStreamPriorityRange(
    least: *mut c_int,
    greatest: *mut c_int,
) -> CudaResult<()> {
    current::healthy()?;
    // SAFETY: the caller's pointers.
    unsafe {
        ffi::put_optional(least, 0);
        ffi::put_optional(greatest, GREATEST_PRIORITY);
    }
    Ok(())
}

pub fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) -> CudaResult<()> {
    let context = current::healthy()?;
    valid(flags == 0)?;
    let peer = context
        .driver
        .context(peer)
        .ok()
        .filter(|peer| peer.id != context.id)
        .ok_or(CudaError::INVALID_CONTEXT)?;
    if peer.device.ordinal == context.device.ordinal {
        return Err(CudaError::PEER_ACCESS_UNSUPPORTED);
    }
    let changed = context.driver.memory.write().set_peer(context.handle, peer.handle, true);
    changed.then_some(()).ok_or(CudaError::PEER_ACCESS_ALREADY_ENABLED)
}

pub fn cuCtxDisablePeerAccess(peer: CUcontext) -> CudaResult<()> {
    let context = current::context()?;
    let peer = context.driver.context(peer).map_err(|_| CudaError::INVALID_CONTEXT)?.handle;
    context.synchronize()?;
    let changed = context.driver.memory.write().set_peer(context.handle, peer, false);
    changed.then_some(()).ok_or(CudaError::PEER_ACCESS_NOT_ENABLED)
}
