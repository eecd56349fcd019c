//! The structures that calls take, with the layouts of `cuda.h`.
#![expect(non_snake_case, reason = "NVIDIA's names")]

use std::ffi::{c_int, c_uint, c_void};

use crate::constants::*;
use crate::types::*;

/// A structure's layout, for checking against the header.
pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    pub align: usize,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

macro_rules! structs {
    ($($name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name { $($(#[$doc])* pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is an integer, a raw or optional pointer, or an array of them.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        pub const LAYOUTS: &[Layout] = &[$(Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            align: align_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        },)*];
    };
}

structs! {
    CUuuid {
        bytes: [u8; 16],
    }
    CUipcMemHandle {
        reserved: [u8; 64],
    }
    CUipcEventHandle {
        reserved: [u8; 64],
    }
    CUstreamBatchMemOpParams {
        /// A union; see [`crate::memop::MemOp`].
        pad: [u64; 6],
    }
    CUctxCreateParams {
        execAffinityParams: *mut c_void,
        numExecAffinityParams: c_int,
        cigParams: *mut c_void,
    }
    CUdevSmResource {
        smCount: c_uint,
        /// This and the fields after it are filled in from CUDA 13.0 on.
        minSmPartitionSize: c_uint,
        smCoscheduledAlignment: c_uint,
        flags: c_uint,
        localityDomainId: c_uint,
    }
    CUdevResource {
        r#type: CUdevResourceType,
        _internal_padding: [c_uint; 23],
        sm: CUdevSmResource,
        /// The rest of the union that `sm` is in.
        unnamed: [u8; 20],
        nextResource: *mut CUdevResource,
    }
    CU_DEV_SM_RESOURCE_GROUP_PARAMS {
        smCount: c_uint,
        coscheduledSmCount: c_uint,
        preferredCoscheduledSmCount: c_uint,
        flags: c_uint,
        localityDomainId: c_uint,
        reserved: [c_uint; 11],
    }
    CUmemLocation {
        r#type: CUmemLocationType,
        id: c_int,
    }
    CUmemAccessDesc {
        location: CUmemLocation,
        flags: CUmemAccess_flags,
    }
    CUmemAllocationProp {
        r#type: CUmemAllocationType,
        requestedHandleTypes: CUmemAllocationHandleType,
        location: CUmemLocation,
        win32HandleMetaData: *mut c_void,
        /// Compression type, GPUDirect RDMA, two bytes of usage and four reserved.
        allocFlags: [u8; 8],
    }
    CUmemPoolProps {
        allocType: CUmemAllocationType,
        handleTypes: CUmemAllocationHandleType,
        location: CUmemLocation,
        win32SecurityAttributes: *mut c_void,
        maxSize: usize,
        usage: u16,
        gpuDirectRDMACapable: u8,
        reserved: [u8; 53],
    }
    CUgraphEdgeData {
        from_port: u8,
        to_port: u8,
        r#type: u8,
        reserved: [u8; 5],
    }
    CUlaunchAttribute {
        id: CUlaunchAttributeID,
        /// A union; see [`CUlaunchAttribute::int`].
        value: [u64; 8],
    }
    CUlaunchConfig {
        gridDimX: c_uint,
        gridDimY: c_uint,
        gridDimZ: c_uint,
        blockDimX: c_uint,
        blockDimY: c_uint,
        blockDimZ: c_uint,
        sharedMemBytes: c_uint,
        hStream: CUstream,
        attrs: *mut CUlaunchAttribute,
        numAttrs: c_uint,
    }
    CUDA_KERNEL_NODE_PARAMS {
        func: CUfunction,
        gridDimX: c_uint,
        gridDimY: c_uint,
        gridDimZ: c_uint,
        blockDimX: c_uint,
        blockDimY: c_uint,
        blockDimZ: c_uint,
        sharedMemBytes: c_uint,
        kernelParams: *mut *mut c_void,
        extra: *mut *mut c_void,
        kern: CUkernel,
        ctx: CUcontext,
    }
    CUDA_MEMSET_NODE_PARAMS {
        dst: CUdeviceptr,
        pitch: usize,
        value: c_uint,
        elementSize: c_uint,
        width: usize,
        height: usize,
    }
    CUDA_HOST_NODE_PARAMS {
        r#fn: CUhostFn,
        userData: *mut c_void,
    }
    CUDA_GRAPH_INSTANTIATE_PARAMS {
        flags: u64,
        hUploadStream: CUstream,
        hErrNode_out: CUgraphNode,
        result_out: CUgraphInstantiateResult,
    }
    CUgraphExecUpdateResultInfo {
        result: CUgraphExecUpdateResult,
        errorNode: CUgraphNode,
        errorFromNode: CUgraphNode,
    }
    CUDA_MEMCPY3D {
        srcXInBytes: usize,
        srcY: usize,
        srcZ: usize,
        srcLOD: usize,
        srcMemoryType: CUmemorytype,
        srcHost: *const c_void,
        srcDevice: CUdeviceptr,
        srcArray: CUarray,
        reserved0: *mut c_void,
        srcPitch: usize,
        srcHeight: usize,
        dstXInBytes: usize,
        dstY: usize,
        dstZ: usize,
        dstLOD: usize,
        dstMemoryType: CUmemorytype,
        dstHost: *mut c_void,
        dstDevice: CUdeviceptr,
        dstArray: CUarray,
        reserved1: *mut c_void,
        dstPitch: usize,
        dstHeight: usize,
        WidthInBytes: usize,
        Height: usize,
        Depth: usize,
    }
    CUDA_MEMCPY3D_PEER {
        srcXInBytes: usize,
        srcY: usize,
        srcZ: usize,
        srcLOD: usize,
        srcMemoryType: CUmemorytype,
        srcHost: *const c_void,
        srcDevice: CUdeviceptr,
        srcArray: CUarray,
        srcContext: CUcontext,
        srcPitch: usize,
        srcHeight: usize,
        dstXInBytes: usize,
        dstY: usize,
        dstZ: usize,
        dstLOD: usize,
        dstMemoryType: CUmemorytype,
        dstHost: *mut c_void,
        dstDevice: CUdeviceptr,
        dstArray: CUarray,
        dstContext: CUcontext,
        dstPitch: usize,
        dstHeight: usize,
        WidthInBytes: usize,
        Height: usize,
        Depth: usize,
    }
    CUDA_MEMCPY2D {
        srcXInBytes: usize,
        srcY: usize,
        srcMemoryType: CUmemorytype,
        srcHost: *const c_void,
        srcDevice: CUdeviceptr,
        srcArray: CUarray,
        srcPitch: usize,
        dstXInBytes: usize,
        dstY: usize,
        dstMemoryType: CUmemorytype,
        dstHost: *mut c_void,
        dstDevice: CUdeviceptr,
        dstArray: CUarray,
        dstPitch: usize,
        WidthInBytes: usize,
        Height: usize,
    }
}

impl From<CU_DEV_SM_RESOURCE_GROUP_PARAMS> for [c_uint; 5] {
    fn from(it: CU_DEV_SM_RESOURCE_GROUP_PARAMS) -> Self {
        [
            it.smCount,
            it.coscheduledSmCount,
            it.preferredCoscheduledSmCount,
            it.flags,
            it.localityDomainId,
        ]
    }
}

impl From<[c_uint; 5]> for CU_DEV_SM_RESOURCE_GROUP_PARAMS {
    fn from(fields: [c_uint; 5]) -> Self {
        let [smCount, coscheduledSmCount, preferredCoscheduledSmCount, flags, localityDomainId] =
            fields;
        Self {
            smCount,
            coscheduledSmCount,
            preferredCoscheduledSmCount,
            flags,
            localityDomainId,
            reserved: [0; 11],
        }
    }
}

impl CUmemLocation {
    pub fn device(id: CUdevice) -> Self {
        Self { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id }
    }
}

impl CUmemAllocationProp {
    /// Ordinary memory of one device.
    pub fn device(id: CUdevice) -> Self {
        Self {
            r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
            location: CUmemLocation::device(id),
            ..Self::default()
        }
    }
}

impl CUlaunchAttribute {
    /// An attribute whose value starts with up to four 32-bit integers.
    pub fn new(id: CUlaunchAttributeID, ints: [u32; 4]) -> Self {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        Self { id, value: [pair(ints[0], ints[1]), pair(ints[2], ints[3]), 0, 0, 0, 0, 0, 0] }
    }

    /// The value's `index`th 32-bit integer.
    #[expect(clippy::cast_possible_truncation, reason = "takes one half")]
    pub fn int(&self, index: usize) -> u32 {
        (self.value[index / 2] >> (index % 2 * 32)) as u32
    }
}
