//! Initialisation and devices.

use std::ffi::{CStr, c_char, c_int, c_uint};

use gpupool_api::*;

use super::valid;
use crate::device::{Device, cu_device, pci_domain};
use crate::forward;
use crate::session::{self, session};

pub unsafe fn cuInit(flags: c_uint) -> CudaResult<()> {
    valid(flags == 0).and_then(|()| session::initialise())
}

/// It comes from the ticket, because asking must not start a worker: a program may still fork afterwards.
pub unsafe fn cuDriverGetVersion(version: *mut c_int) -> CudaResult<()> {
    unsafe {
        ffi::put(
            version,
            session::ticket()
                .map_or(API_VERSION, |ticket| ticket.driver_version().min(API_VERSION)),
        )
    }
}

/// With no profiler attached, CUDA does nothing either.
pub unsafe fn cuProfilerStart() -> CudaResult<()> {
    session()?.contexts.working().map(drop)
}

pub use cuProfilerStart as cuProfilerStop;

pub unsafe fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> CudaResult<()> {
    session()?.device(ordinal)?;
    unsafe { ffi::put(device, ordinal) }
}

pub unsafe fn cuDeviceGetCount(count: *mut c_int) -> CudaResult<()> {
    unsafe { ffi::put(count, cu_device(session()?.shown_devices().len())) }
}

pub unsafe fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice) -> CudaResult<()> {
    unsafe { ffi::put(uuid, CUuuid { bytes: session()?.device(device)?.facts.uuid }) }
}

pub unsafe fn cuDeviceGetAttribute(
    value: *mut c_int,
    attribute: CUdevice_attribute,
    device: CUdevice,
) -> CudaResult<()> {
    unsafe { ffi::put(value, session()?.device(device)?.attribute(attribute)?) }
}

pub unsafe fn cuDeviceComputeCapability(
    major: *mut c_int,
    minor: *mut c_int,
    device: CUdevice,
) -> CudaResult<()> {
    unsafe {
        cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)?;
        cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    }
}

pub unsafe fn cuDeviceGetPCIBusId(
    text: *mut c_char,
    length: c_int,
    device: CUdevice,
) -> CudaResult<()> {
    let part = session()?.device(device)?.part;
    if part.index == 0 {
        return unsafe { forward::cuDeviceGetPCIBusId(text, length, device) };
    }
    let mut buffer = [0_u8; 64];
    unsafe { forward::cuDeviceGetPCIBusId(buffer.as_mut_ptr().cast(), 64, device) }?;
    let on_node = CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy();
    let (digits, rest) = on_node.split_once(':').ok_or(CudaError::UNKNOWN)?;
    let domain = pci_domain(part, i32::from_str_radix(digits, 16).map_err(|_| CudaError::UNKNOWN)?);
    let told = format!("{domain:0width$X}:{rest}", width = digits.len());
    unsafe { ffi::put_text(text, length, told.as_bytes()) }.map(drop)
}

pub unsafe fn cuDeviceGetByPCIBusId(device: *mut CUdevice, text: *const c_char) -> CudaResult<()> {
    let session = session()?;
    if session.only_part().is_some_and(|part| part.index == 0) {
        return unsafe { forward::cuDeviceGetByPCIBusId(device, text) };
    }
    let wanted = unsafe { ffi::text(text) }?
        .to_str()
        .ok()
        .and_then(pci_address)
        .ok_or(CudaError::INVALID_VALUE)?;
    let fields = [
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
        CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
    ];
    let is_there = |device: &Device| fields.map(|field| device.attribute(field)) == wanted.map(Ok);
    let ordinal =
        session.shown_devices().iter().position(is_there).ok_or(CudaError::INVALID_DEVICE)?;
    unsafe { ffi::put(device, cu_device(ordinal)) }
}

/// The domain, bus and device of `[domain:]bus:device[.function]`.
fn pci_address(text: &str) -> Option<[i32; 3]> {
    let slot = text.split_once('.').map_or(text, |(slot, _)| slot);
    let numbers = slot.split(':').map(|digits| i32::from_str_radix(digits, 16).ok());
    match numbers.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus, device] => Some([domain, bus, device]),
        [bus, device] => Some([0, bus, device]),
        _ => None,
    }
}

/// Whether different workers drive two devices, so that neither can reach the other's memory.
fn are_apart(one: CUdevice, other: CUdevice) -> CudaResult<bool> {
    let session = session()?;
    Ok(session.device(one)?.part != session.device(other)?.part)
}

pub unsafe fn cuDeviceCanAccessPeer(
    can: *mut c_int,
    device: CUdevice,
    peer: CUdevice,
) -> CudaResult<()> {
    if are_apart(device, peer)? {
        unsafe { ffi::put(can, 0) }
    } else {
        unsafe { forward::cuDeviceCanAccessPeer(can, device, peer) }
    }
}

pub unsafe fn cuDeviceGetP2PAttribute(
    value: *mut c_int,
    attribute: CUdevice_P2PAttribute,
    source: CUdevice,
    target: CUdevice,
) -> CudaResult<()> {
    if are_apart(source, target)? {
        let known = CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK
            ..=CU_DEVICE_P2P_ATTRIBUTE_ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED;
        valid(known.contains(&attribute)).and_then(|()| unsafe { ffi::put(value, 0) })
    } else {
        unsafe { forward::cuDeviceGetP2PAttribute(value, attribute, source, target) }
    }
}
