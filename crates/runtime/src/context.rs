//! Each thread's device, and the primary contexts that are made when first needed.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use gpupool_api::*;
use parking_lot::Mutex;

use crate::driver::driver;
use crate::error::guard;

/// `cudaInitDeviceFlagsAreValid`.
const FLAGS_ARE_VALID: c_uint = 1;

struct Devices {
    driver: &'static Driver,
    /// The one reference to each primary context that the runtime holds, once it does.
    primaries: Vec<Mutex<Option<CUcontext>>>,
    process: u32,
}

static DEVICES: OnceLock<Devices> = OnceLock::new();

thread_local! {
    /// The device to use while no context is current.
    static CHOSEN: Cell<CUdevice> = const { Cell::new(0) };
}

fn devices() -> CudaResult<&'static Devices> {
    if let Some(devices) = DEVICES.get() {
        return Ok(devices);
    }
    let (driver, mut count) = (driver()?, 0);
    unsafe { driver.cuInit(0).and_then(|()| driver.cuDeviceGetCount(&raw mut count)) }?;
    let primaries = (0..count).map(|_| Mutex::default()).collect();
    Ok(DEVICES.get_or_init(|| Devices { driver, primaries, process: std::process::id() }))
}

/// Whether this is a child of the process that initialised CUDA, in which locks may be held for ever.
pub fn is_forked() -> bool {
    DEVICES.get().is_some_and(|devices| devices.process != std::process::id())
}

impl Devices {
    fn slot(&self, device: CUdevice) -> CudaResult<&Mutex<Option<CUcontext>>> {
        let slot = usize::try_from(device).ok().and_then(|index| self.primaries.get(index));
        slot.ok_or(CudaError::INVALID_DEVICE)
    }

    fn retain(&self, device: CUdevice) -> CudaResult<CUcontext> {
        let mut context = CUcontext::NULL;
        unsafe { self.driver.cuDevicePrimaryCtxRetain(&raw mut context, device) }?;
        Ok(context)
    }

    /// A primary context's flags, and whether it is active.
    fn state(&self, device: CUdevice) -> CudaResult<(c_uint, bool)> {
        let (mut flags, mut active) = (0, 0);
        unsafe { self.driver.cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut active) }?;
        Ok((flags, active != 0))
    }

    /// A device's primary context, made again if it has been reset through either API.
    fn primary(&self, device: CUdevice) -> CudaResult<CUcontext> {
        let mut held = self.slot(device)?.lock();
        match *held {
            Some(context) if self.state(device)?.1 => Ok(context),
            // A reset leaves the earlier reference in place.
            Some(_) => {
                let context = self.retain(device)?;
                unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(device) }?;
                Ok(*held.insert(context))
            }
            None => Ok(*held.insert(self.retain(device)?)),
        }
    }

    fn bind(&self, device: CUdevice) -> CudaResult<()> {
        unsafe { self.driver.cuCtxSetCurrent(self.primary(device)?) }?;
        CHOSEN.set(device);
        Ok(())
    }

    /// The device whose primary context this is, even if that has been reset.
    fn owner(&self, context: CUcontext) -> Option<CUdevice> {
        (0..).zip(&self.primaries).find(|(_, held)| *held.lock() == Some(context)).map(|it| it.0)
    }

    fn current_device(&self) -> CudaResult<CUdevice> {
        let (context, mut device) = (current()?, CHOSEN.get());
        if context.is_null() {
            return Ok(device);
        }
        match unsafe { self.driver.cuCtxGetDevice(&raw mut device) } {
            Ok(()) => Ok(device),
            Err(error) => self.owner(context).ok_or(error),
        }
    }
}

pub fn with_driver(call: &dyn Fn() -> CudaResult<()>) -> c_uint {
    guard(|| devices().and_then(|_| call()))
}

pub fn with_context(call: &dyn Fn() -> CudaResult<()>) -> c_uint {
    guard(|| in_context(call))
}

/// Makes a call with a context current. One that fails because that context was reset has done nothing, and is
/// repeated in a fresh one, so that no call pays for asking first.
pub fn in_context(call: &dyn Fn() -> CudaResult<()>) -> CudaResult<()> {
    let (devices, context) = (devices()?, current()?);
    if context.is_null() {
        devices.bind(CHOSEN.get())?;
    }
    call().or_else(|error| {
        let is_gone =
            [CudaError::CONTEXT_IS_DESTROYED, CudaError::INVALID_CONTEXT].contains(&error);
        let device = is_gone.then(|| devices.owner(context)).flatten().ok_or(error)?;
        devices.bind(device).and_then(|()| call())
    })
}

/// Null if there is none.
pub fn current() -> CudaResult<CUcontext> {
    let mut context = CUcontext::NULL;
    unsafe { driver()?.cuCtxGetCurrent(&raw mut context) }?;
    Ok(context)
}

pub fn current_device() -> CudaResult<CUdevice> {
    devices()?.current_device()
}

pub fn device_count() -> CudaResult<c_int> {
    devices()?.primaries.len().try_into().map_err(|_| CudaError::UNKNOWN)
}

pub fn primary(device: CUdevice) -> CudaResult<CUcontext> {
    devices()?.primary(device)
}

/// Whether a stream belongs to the primary context of a device other than the current one.
pub fn is_elsewhere(stream: CUstream) -> CudaResult<bool> {
    let (devices, mut context) = (devices()?, CUcontext::NULL);
    if devices.primaries.len() == 1
        || stream.is_null()
        || unsafe { devices.driver.cuStreamGetCtx(stream, &raw mut context) }.is_err()
        || context == current()?
    {
        return Ok(false);
    }
    let device = devices.current_device()?;
    Ok(devices.owner(context).is_some_and(|owner| owner != device))
}

/// The context that the current device would reach as a peer.
pub fn of_peer(device: CUdevice) -> CudaResult<CUcontext> {
    if device == current_device()? { Err(CudaError::INVALID_DEVICE) } else { primary(device) }
}

pub fn of_green(green: CUgreenCtx) -> CudaResult<CUcontext> {
    let mut context = CUcontext::NULL;
    unsafe { driver()?.cuCtxFromGreenCtx(&raw mut context, green) }?;
    Ok(context)
}

/// Programs read the count even when the call fails.
pub unsafe fn count_devices(count: *mut c_int) -> CudaResult<()> {
    unsafe { ffi::put(count, 0).and_then(|()| ffi::put(count, device_count()?)) }
}

/// This makes no context.
pub unsafe fn get_device(device: *mut c_int) -> CudaResult<()> {
    unsafe { ffi::put(device, current_device()?) }
}

pub fn set_device(device: c_int) -> CudaResult<()> {
    devices()?.bind(device)
}

/// No device of a lease is ever busy, so the first of the list is the one.
pub unsafe fn set_valid_devices(list: *mut c_int, length: c_int) -> CudaResult<()> {
    let length = length.try_into().map_err(|_| CudaError::INVALID_VALUE)?;
    let list = unsafe { ffi::slice(list, length) }?;
    list.iter().try_for_each(|device| devices()?.slot(*device).map(drop))?;
    CHOSEN.set(list.first().copied().unwrap_or(0));
    Ok(())
}

pub fn init_device(device: c_int, device_flags: c_uint, flags: c_uint) -> CudaResult<()> {
    match flags {
        0 => {}
        FLAGS_ARE_VALID => set_flags_of(device, device_flags)?,
        _ => return Err(CudaError::INVALID_VALUE),
    }
    primary(device).map(drop)
}

fn set_flags_of(device: CUdevice, flags: c_uint) -> CudaResult<()> {
    unsafe { driver()?.cuDevicePrimaryCtxSetFlags_v2(device, flags & !CU_CTX_MAP_HOST) }
}

pub fn set_flags(flags: c_uint) -> CudaResult<()> {
    set_flags_of(current_device()?, flags)
}

/// Under the runtime, pinned memory is always mapped.
pub unsafe fn get_flags(output: *mut c_uint) -> CudaResult<()> {
    let (devices, mut flags) = (devices()?, 0);
    if unsafe { devices.driver.cuCtxGetFlags(&raw mut flags) }.is_err() {
        flags = devices.state(devices.current_device()?)?.0;
    }
    unsafe { ffi::put(output, flags | CU_CTX_MAP_HOST) }
}

pub fn reset() -> CudaResult<()> {
    unsafe { driver()?.cuDevicePrimaryCtxReset_v2(current_device()?) }
}
