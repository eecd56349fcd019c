//! A visible device, as the program is told of it.

use std::sync::atomic::AtomicU64;

use gpupool_api::*;
use gpupool_wire::session::{Id, question};
use parking_lot::Mutex;

use crate::handles::mint;
use crate::part::Part;

/// Features that a device may have and that do not reach the program through a worker.
const ABSENT: &[CUdevice_attribute] = &[
    CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
    CU_DEVICE_ATTRIBUTE_DIRECT_MANAGED_MEM_ACCESS_FROM_HOST,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
    CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
    CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_COOPERATIVE_MULTI_DEVICE_LAUNCH,
    CU_DEVICE_ATTRIBUTE_ATOMIC_REDUCTION_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_ALLOC_DMA_BUF_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_SPARSE_CUDA_ARRAY_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_TIMELINE_SEMAPHORE_INTEROP_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_UNIFIED_FUNCTION_POINTERS,
    CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_NUMA_MULTINODE_IPC_SUPPORTED,
];

pub struct Device {
    pub part: &'static Part,
    /// The worker's number for it.
    pub number: i32,
    pub facts: question::Device,
    /// The primary context's handle, which outlasts a reset.
    pub primary_handle: Id,
    pub primary: Mutex<Primary>,
    pub default_pool: Id,
    /// The pool that was set in place of the default, or 0.
    pub current_pool: AtomicU64,
}

#[derive(Default)]
pub struct Primary {
    pub retained: usize,
    pub flags: u32,
}

impl Device {
    pub fn new(part: &'static Part, number: i32, mut facts: question::Device) -> Self {
        for &attribute in ABSENT {
            if let Some(Some(value)) = facts.attributes.get_mut(attribute as usize) {
                *value = 0;
            }
        }
        facts.granularity = facts.granularity.map(|bytes| bytes.max(1));
        if let Some(Some(domain)) =
            facts.attributes.get_mut(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID as usize)
        {
            *domain = pci_domain(part, *domain);
        }
        Self {
            part,
            number,
            facts,
            primary_handle: mint(),
            primary: Mutex::default(),
            default_pool: mint(),
            current_pool: 0.into(),
        }
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> CudaResult<i32> {
        self.facts
            .attributes
            .get(attribute as usize)
            .copied()
            .flatten()
            .ok_or(CudaError::INVALID_VALUE)
    }
}

/// The PCI domain that the program is told for one of a part's node. Programs take a PCI address for a device's identity,
/// and two nodes are likely to have the same ones.
pub fn pci_domain(part: &Part, on_node: i32) -> i32 {
    on_node ^ (i32::try_from(part.index).unwrap_or_default() << 8)
}

/// The program's number for the device with this index.
pub fn cu_device(ordinal: usize) -> CUdevice {
    ordinal.try_into().unwrap_or(CUdevice::MAX)
}
