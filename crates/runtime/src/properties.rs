//! `cudaDeviceProp`, whose fields differ from one major version to the next.

use std::ffi::{c_char, c_int, c_void};

use gpupool_api::*;

use crate::context;
use crate::driver::driver;

include!(concat!(env!("OUT_DIR"), "/properties.rs"));

/// The fields before those of the table, in every version.
#[derive(Clone, Copy)]
#[repr(C)]
struct Head {
    name: [c_char; 256],
    uuid: CUuuid,
    /// Set on Windows only.
    luid: [u32; 3],
    total_bytes: usize,
}

#[derive(Clone, Copy)]
struct Field {
    offset: usize,
    is_wide: bool,
    attribute: CUdevice_attribute,
}

/// The table's fields as C lays them out, and the size of the whole structure, which ends in reserved words.
fn layout(major: u8) -> (impl Iterator<Item = Field>, usize) {
    let (fields, size) = if major == 12 { (FIELDS_12, 1032) } else { (FIELDS_13, 1008) };
    let placed = fields.iter().scan(size_of::<Head>(), |end, &(is_wide, attribute)| {
        let bytes = if is_wide { size_of::<usize>() } else { size_of::<c_int>() };
        let offset = end.next_multiple_of(bytes);
        *end = offset + bytes;
        Some(Field { offset, is_wide, attribute })
    });
    (placed, size)
}

fn offset_of(major: u8, attribute: CUdevice_attribute) -> CudaResult<usize> {
    let field = layout(major).0.find(|field| field.attribute == attribute);
    Ok(field.ok_or(CudaError::UNKNOWN)?.offset)
}

fn attribute_of(device: CUdevice, attribute: CUdevice_attribute) -> CudaResult<c_int> {
    let mut value = 0;
    match unsafe { driver()?.cuDeviceGetAttribute(&raw mut value, attribute, device) } {
        // A driver that is older than the attribute.
        Ok(()) | Err(CudaError::INVALID_VALUE) => Ok(value),
        Err(error) => Err(error),
    }
}

fn head(device: CUdevice) -> CudaResult<Head> {
    let driver = driver()?;
    let mut head = Head { name: [0; _], uuid: CUuuid::default(), luid: [0; _], total_bytes: 0 };
    unsafe {
        driver.cuDeviceGetName(head.name.as_mut_ptr(), 256, device)?;
        driver.cuDeviceGetUuid_v2(&raw mut head.uuid, device)?;
        driver.cuDeviceTotalMem_v2(&raw mut head.total_bytes, device)?;
    }
    Ok(head)
}

/// Writes the first `size` bytes of a version's structure.
unsafe fn write(output: *mut c_void, device: CUdevice, major: u8, size: usize) -> CudaResult<()> {
    ffi::require(output)?;
    let head = head(device)?;
    unsafe {
        output.cast::<u8>().write_bytes(0, size);
        ffi::put(output.cast(), head)?;
        for field in layout(major).0.take_while(|field| field.offset < size) {
            let (value, place) =
                (attribute_of(device, field.attribute)?, output.byte_add(field.offset));
            match field.is_wide {
                true => ffi::put(place.cast(), value.cast_unsigned() as usize),
                false => ffi::put(place.cast(), value),
            }?;
        }
    }
    Ok(())
}

pub unsafe fn get<const MAJOR: u8>(output: *mut c_void, device: c_int) -> CudaResult<()> {
    unsafe { write(output, device, MAJOR, layout(MAJOR).1) }
}

/// CUDA 12 keeps the plain name for the shorter structure of CUDA 11.
pub unsafe fn get_oldest(output: *mut c_void, device: c_int) -> CudaResult<()> {
    let size = offset_of(12, CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?;
    unsafe { write(output, device, 12, size) }
}

/// The first of the devices that meet most of the wishes for compute capability and memory.
pub unsafe fn choose<const MAJOR: u8>(output: *mut c_int, wish: *const c_void) -> CudaResult<()> {
    const VERSION: [CUdevice_attribute; 2] = [
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    ];
    let bytes = unsafe { ffi::get(wish.cast::<Head>()) }?.total_bytes;
    let version: [c_int; 2] =
        unsafe { ffi::get(wish.byte_add(offset_of(MAJOR, VERSION[0])?).cast()) }?;
    let mut ranked = Vec::new();
    for device in 0..context::device_count()? {
        let own = [attribute_of(device, VERSION[0])?, attribute_of(device, VERSION[1])?];
        ranked.push((own < version, head(device)?.total_bytes < bytes, device));
    }
    unsafe { ffi::put(output, ranked.into_iter().min().ok_or(CudaError::NO_DEVICE)?.2) }
}
