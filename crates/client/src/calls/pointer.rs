//! What a pointer points to.

use std::ffi::{c_uint, c_void};

use gpupool_api::*;

use crate::device::cu_device;
use crate::memory::{Home, Origin, Region};
use crate::session::{Session, session};

enum Value {
    Narrow(u32),
    Wide(u64),
}

impl Value {
    unsafe fn put(self, data: *mut c_void) -> CudaResult<()> {
        match self {
            Self::Narrow(value) => unsafe { ffi::put(data.cast(), value) },
            Self::Wide(value) => unsafe { ffi::put(data.cast(), value) },
        }
    }
}

/// What the current context's device may do with a region.
fn access(session: &Session, region: &Region) -> CUmemAccess_flags {
    let Ok(current) = session.contexts.current() else { return CU_MEM_ACCESS_FLAGS_PROT_NONE };
    access_by(session, region, current.ordinal)
}

pub(super) fn access_by(session: &Session, region: &Region, user: usize) -> CUmemAccess_flags {
    let is_peer =
        |heap| session.memory.with_heap(heap, |heap| heap.peers.contains(&user)) == Ok(true);
    let reaches = match region.home {
        _ if region.managed.is_some() => true,
        Home::Host => true,
        Home::Device(ordinal) => ordinal == user || region.heap().is_some_and(is_peer),
    };
    region.mapped_access(user).unwrap_or(if reaches {
        CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    } else {
        CU_MEM_ACCESS_FLAGS_PROT_NONE
    })
}

/// With no region, every attribute has its empty value.
fn value(
    session: &'static Session,
    attribute: CUpointer_attribute,
    address: u64,
    region: Option<&Region>,
) -> CudaResult<Value> {
    let wide = |value: &dyn Fn(&Region) -> u64| Value::Wide(region.map_or(0, value));
    let narrow = |value: &dyn Fn(&Region) -> u32| Value::Narrow(region.map_or(0, value));
    let reservation = |region: &Region| match region.origin {
        Origin::Mapped { .. } => session
            .memory
            .reservations
            .lock()
            .range(..=address)
            .next_back()
            .map(|(start, bytes)| (*start, *bytes)),
        _ => None,
    };
    Ok(match attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT => {
            wide(&|region| region.context.as_ref().map_or(0, |context| context.handle.0 as u64))
        }
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => narrow(&|region| {
            let is_host = region.home == Home::Host && region.managed.is_none();
            if is_host { CU_MEMORYTYPE_HOST } else { CU_MEMORYTYPE_DEVICE }
        }),
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => {
            match region.map(|region| (&region.origin, &region.context)) {
                Some((Origin::Registered { .. }, Some(context))) => {
                    Value::Wide(session.expose(address, context)?)
                }
                _ => wide(&|_| address),
            }
        }
        CU_POINTER_ATTRIBUTE_HOST_POINTER => {
            let is_here = |region: &Region| region.home == Home::Host || region.managed.is_some();
            wide(&|region| if is_here(region) { region.in_process(address) } else { 0 })
        }
        CU_POINTER_ATTRIBUTE_BUFFER_ID => wide(&|region| region.buffer_id.0),
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
            let ordinal = region.map(|region| match region.home {
                _ if let Origin::Imported { owner: Some(owner) } = region.origin => owner,
                Home::Device(ordinal) => ordinal,
                Home::Host => region.context.as_ref().map_or(0, |context| context.ordinal),
            });
            Value::Narrow(ordinal.map_or(managed::CU_DEVICE_INVALID, cu_device).cast_unsigned())
        }
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => {
            wide(&|region| reservation(region).map_or(region.address, |(start, _)| start))
        }
        CU_POINTER_ATTRIBUTE_RANGE_SIZE => {
            wide(&|region| reservation(region).map_or(region.bytes, |(_, bytes)| bytes) as u64)
        }
        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => wide(&|region| region.address),
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE => wide(&|region| region.bytes as u64),
        CU_POINTER_ATTRIBUTE_MAPPED => narrow(&|_| 1),
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => narrow(&|region| access(session, region)),
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => {
            wide(&|region| if let Origin::Pooled { pool } = region.origin { pool.0 } else { 0 })
        }
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => narrow(&|region| {
            let is_on_device = session.memory.home_of(address) != Some(Home::Host);
            (is_on_device && matches!(region.origin, Origin::Allocated { .. })).into()
        }),
        CU_POINTER_ATTRIBUTE_IS_MANAGED => narrow(&|region| region.managed.is_some().into()),
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS | CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE => {
            Value::Narrow(0)
        }
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES => Value::Wide(0),
        CU_POINTER_ATTRIBUTE_P2P_TOKENS | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => {
            return Err(export::refuse(&format!("pointer attribute {attribute}")));
        }
        _ => return Err(CudaError::INVALID_VALUE),
    })
}

pub unsafe fn cuPointerGetAttribute(
    data: *mut c_void,
    attribute: CUpointer_attribute,
    address: CUdeviceptr,
) -> CudaResult<()> {
    let session = session()?;
    let region = session.region_at(address, None)?.ok_or(CudaError::INVALID_VALUE)?;
    match (attribute, value(session, attribute, address, Some(&region))?) {
        (
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER | CU_POINTER_ATTRIBUTE_HOST_POINTER,
            Value::Wide(0),
        ) => Err(CudaError::INVALID_VALUE),
        (_, value) => unsafe { value.put(data) },
    }
}

/// Unlike the call for one attribute, this accepts a pointer that CUDA does not know.
pub unsafe fn cuPointerGetAttributes(
    count: c_uint,
    attributes: *mut CUpointer_attribute,
    data: *mut *mut c_void,
    address: CUdeviceptr,
) -> CudaResult<()> {
    let session = session()?;
    let region = session.region_at(address, None)?;
    let (attributes, data) =
        unsafe { (ffi::slice(attributes, count as usize)?, ffi::slice(data, count as usize)?) };
    attributes.iter().zip(data).try_for_each(|(&attribute, &data)| unsafe {
        value(session, attribute, address, region.as_ref())?.put(data)
    })
}
