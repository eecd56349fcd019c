//! The runtime's structures that differ from the driver's, with the layouts of `driver_types.h`.

use std::ffi::{c_int, c_uint, c_void};

use gpupool_api::*;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct dim3 {
    pub x: c_uint,
    pub y: c_uint,
    pub z: c_uint,
}

/// Also the layout of `cudaPos`. Outside CUDA arrays, a width is in bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct cudaExtent {
    pub width: usize,
    pub height: usize,
    pub depth: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct cudaPitchedPtr {
    pub pointer: *mut c_void,
    pub pitch: usize,
    pub width: usize,
    pub height: usize,
}

/// The three fields that each side of a 3-D copy has.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct VolumeSide {
    pub array: CUarray,
    pub corner: cudaExtent,
    pub memory: cudaPitchedPtr,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct cudaMemcpy3DParms {
    pub source: VolumeSide,
    pub target: VolumeSide,
    pub extent: cudaExtent,
    pub kind: c_uint,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct cudaMemcpy3DPeerParms {
    pub source: VolumeSide,
    pub source_device: c_int,
    pub target: VolumeSide,
    pub target_device: c_int,
    pub extent: cudaExtent,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct cudaMemcpyAttributes {
    pub source_access_order: c_uint,
    pub hints: [CUmemLocation; 2],
    pub flags: c_uint,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct cudaChannelFormatDesc {
    pub bits: [c_int; 4],
    pub kind: c_uint,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct cudaLaunchConfig_t {
    pub grid: dim3,
    pub block: dim3,
    pub shared_bytes: usize,
    pub stream: CUstream,
    pub attributes: *mut CUlaunchAttribute,
    pub attribute_count: c_uint,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct cudaKernelNodeParams {
    pub function: *const c_void,
    pub grid: dim3,
    pub block: dim3,
    pub shared_bytes: c_uint,
    pub arguments: *mut *mut c_void,
    pub extra: *mut *mut c_void,
}

#[repr(C)]
pub struct cudaFuncAttributes {
    pub sizes: [usize; 3],
    pub numbers: [c_int; 29],
}

/// The fields that both versions have. CUDA 13 adds eight words.
#[repr(C)]
pub struct cudaPointerAttributes {
    pub kind: c_uint,
    pub device: c_int,
    pub device_pointer: CUdeviceptr,
    pub host_pointer: u64,
}
