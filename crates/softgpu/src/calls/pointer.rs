//! What is known of an address.

use std::ffi::{c_uint, c_void};

use gpupool_api::export::refuse;
use gpupool_api::*;

use super::valid;
use crate::current;
use crate::driver::driver;
use crate::memory::{Kind, Location, MemoryMap, Region, access_flags};

/// An attribute's value, in the size that the caller has room for.
#[derive(Clone, Copy)]
enum Value {
    Int(u32),
    Word(u64),
}

/// An attribute's value, and whether it applies to `address`. Where it does not, the value is the
/// default.
fn describe(
    map: &MemoryMap,
    attribute: CUpointer_attribute,
    address: u64,
) -> CudaResult<(Value, bool)> {
    let region = map.find(address);
    let int = |value: Option<u32>| (Value::Int(value.unwrap_or(0)), value.is_some());
    let word = |value: Option<u64>| (Value::Word(value.unwrap_or(0)), value.is_some());
    let reserved = map.reservation(address, 1).map(|pages| (pages.start, pages.len));
    let range = reserved.or(region.map(|region| (region.start, region.len)));
    let viewer = current::green().map(|green| green.context.handle).or_else(current::handle);
    let access = region.zip(viewer).and_then(|(region, context)| region.access(context));
    Ok(match attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT => {
            word(region.map(|it| it.owner.map_or(0, |owner| owner.context.0 as u64)))
        }
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => int(region.map(|it| {
            if it.location == Location::Host { CU_MEMORYTYPE_HOST } else { CU_MEMORYTYPE_DEVICE }
        })),
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => word(access.map(|_| address)),
        CU_POINTER_ATTRIBUTE_HOST_POINTER => {
            let is_here =
                |it: &&Region| it.location == Location::Host || it.kind.advice().is_some();
            word(region.filter(is_here).map(|_| address))
        }
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
            let device = region.map(|region| match region.location {
                Location::Device(ordinal) => ordinal,
                Location::Host => region.owner.map_or(0, |owner| owner.device),
            });
            (
                Value::Int(device.unwrap_or(managed::CU_DEVICE_INVALID).cast_unsigned()),
                device.is_some(),
            )
        }
        CU_POINTER_ATTRIBUTE_BUFFER_ID | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => {
            word(region.map(|it| it.id as u64))
        }
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => word(range.map(|range| range.0)),
        CU_POINTER_ATTRIBUTE_RANGE_SIZE => word(range.map(|range| range.1)),
        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => word(region.map(|it| it.start)),
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE => word(region.map(|it| it.len)),
        CU_POINTER_ATTRIBUTE_MAPPED => int(range.map(|_| region.is_some().into())),
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => int(region.map(|_| access_flags(access))),
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => word(
            region
                .map(|it| if let Kind::Pooled(pool) = &it.kind { pool.handle.0 as u64 } else { 0 }),
        ),
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => {
            int(region.map(|it| matches!(it.kind, Kind::Plain).into()))
        }
        CU_POINTER_ATTRIBUTE_IS_MANAGED => int(region.map(|it| it.kind.advice().is_some().into())),
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
        | CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
        | CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES => int(region.map(|_| 0)),
        CU_POINTER_ATTRIBUTE_P2P_TOKENS => return Err(refuse("CU_POINTER_ATTRIBUTE_P2P_TOKENS")),
        _ => return Err(CudaError::INVALID_VALUE),
    })
}

unsafe fn put(data: *mut c_void, value: Value) -> CudaResult<()> {
    // SAFETY: the caller's pointer, to the attribute's own type.
    unsafe {
        match value {
            Value::Int(value) => ffi::put(data.cast(), value),
            Value::Word(value) => ffi::put(data.cast(), value),
        }
    }
}

pub unsafe fn cuPointerGetAttribute(
    data: *mut c_void,
    attribute: CUpointer_attribute,
    address: CUdeviceptr,
) -> CudaResult<()> {
    let (value, applies) = describe(&driver()?.memory.read(), attribute, address)?;
    if attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER {
        current::context()?;
    }
    valid(applies)?;
    // SAFETY: the caller's pointer.
    unsafe { put(data, value) }
}

pub unsafe fn cuPointerGetAttributes(
    count: c_uint,
    attributes: *mut CUpointer_attribute,
    data: *mut *mut c_void,
    address: CUdeviceptr,
) -> CudaResult<()> {
    let (map, count) = (driver()?.memory.read(), count as usize);
    // SAFETY: the caller's arrays, and the pointers in the second.
    unsafe {
        let mut wanted = ffi::slice(attributes, count)?.iter().zip(ffi::slice(data, count)?);
        wanted.try_for_each(|(&attribute, &data)| put(data, describe(&map, attribute, address)?.0))
    }
}
