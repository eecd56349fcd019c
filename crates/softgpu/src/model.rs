//! The GPUs that a software device can pose as, and their attributes.

use std::ffi::c_int;

use gpupool_api::*;

use crate::mig::profiles::{self, Profile};

pub const WARP: u32 = 32;
pub const MAX_THREADS_PER_BLOCK: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX.cast_unsigned(), 65535, 65535];
pub const MAX_PITCH: u32 = i32::MAX.cast_unsigned();
/// What a block may have without opting in to more.
pub const SHARED_PER_BLOCK: u32 = 48 << 10;
/// What each resident block costs its multiprocessor, above its own shared memory.
const SHARED_RESERVED_PER_BLOCK: u32 = 1 << 10;
const SHARED_GRANULE: u64 = 128;
/// One for each of: to the device, to the host, between devices.
pub const COPY_ENGINES: usize = 3;
const NVIDIA: u32 = 0x10de;

#[derive(Debug, PartialEq, Eq)]
pub struct Model {
    /// What the configuration calls it.
    pub key: &'static str,
    pub name: &'static str,
    pub major: u32,
    pub minor: u32,
    pub memory_mib: u64,
    pub multiprocessors: u32,
    /// Empty for a model without MIG.
    pub profiles: &'static [Profile],
    pub has_gpm: bool,
    pub nvlinks: u32,
    threads_per_multiprocessor: u32,
    blocks_per_multiprocessor: u32,
    shared_per_multiprocessor: u32,
    clock_khz: u32,
    memory_clock_khz: u32,
    bus_bits: u32,
    l2_bytes: u32,
    single_to_double_ratio: u32,
    pci_device: u32,
    pci_subsystem: u32,
}

const A100: Model = Model {
    key: "a100",
    name: "gpupool software A100",
    major: 8,
    minor: 0,
    memory_mib: 81920,
    multiprocessors: 108,
    profiles: profiles::A100,
    has_gpm: false,
    nvlinks: 12,
    threads_per_multiprocessor: 2048,
    blocks_per_multiprocessor: 32,
    shared_per_multiprocessor: 164 << 10,
    clock_khz: 1_410_000,
    memory_clock_khz: 1_593_000,
    bus_bits: 5120,
    l2_bytes: 40 << 20,
    single_to_double_ratio: 2,
    pci_device: 0x20b2,
    pci_subsystem: 0x1463,
};

const H100: Model = Model {
    key: "h100",
    name: "gpupool software H100",
    major: 9,
    memory_mib: 81559,
    multiprocessors: 132,
    profiles: profiles::H100,
    has_gpm: true,
    nvlinks: 18,
    shared_per_multiprocessor: 228 << 10,
    clock_khz: 1_980_000,
    memory_clock_khz: 2_619_000,
    l2_bytes: 50 << 20,
    pci_device: 0x2330,
    pci_subsystem: 0x16c1,
    ..A100
};

const GH200: Model = Model {
    key: "gh200",
    name: "gpupool software GH200",
    memory_mib: 97871,
    profiles: profiles::GH200,
    bus_bits: 6144,
    l2_bytes: 60 << 20,
    pci_device: 0x2342,
    pci_subsystem: 0x1809,
    ..H100
};

const SM120: Model = Model {
    key: "sm120",
    name: "gpupool software SM120",
    major: 12,
    minor: 0,
    memory_mib: 32768,
    multiprocessors: 170,
    profiles: &[],
    has_gpm: false,
    nvlinks: 0,
    threads_per_multiprocessor: 1536,
    blocks_per_multiprocessor: 24,
    shared_per_multiprocessor: 100 << 10,
    clock_khz: 2_407_000,
    memory_clock_khz: 14_001_000,
    bus_bits: 512,
    l2_bytes: 96 << 20,
    single_to_double_ratio: 64,
    pci_device: 0x2b85,
    pci_subsystem: 0x2057,
};

/// The first is the default.
pub static MODELS: [Model; 4] = [A100, H100, GH200, SM120];

impl Model {
    /// The compute capability as PTX spells it: 80 for 8.0.
    pub fn sm(&self) -> u32 {
        10 * self.major + self.minor
    }

    pub fn warps_per_multiprocessor(&self) -> u32 {
        self.threads_per_multiprocessor / WARP
    }

    /// The fewest multiprocessors in a green context, and what their number is a multiple of.
    pub fn partition_rule(&self) -> (u32, u32) {
        if self.major >= 9 { (8, 8) } else { (4, 2) }
    }

    pub fn max_shared_per_block(&self) -> u32 {
        self.shared_per_multiprocessor - SHARED_RESERVED_PER_BLOCK
    }

    /// The PCI device and subsystem numbers, each with the vendor in its low half.
    pub fn pci_ids(&self) -> (u32, u32) {
        (self.pci_device << 16 | NVIDIA, self.pci_subsystem << 16 | NVIDIA)
    }

    /// How many blocks of this size one multiprocessor holds. Registers are never the limit.
    pub fn resident_blocks(&self, threads: u32, shared_bytes: u64) -> u32 {
        if threads == 0
            || threads > MAX_THREADS_PER_BLOCK
            || shared_bytes > self.max_shared_per_block().into()
        {
            return 0;
        }
        let by_threads = self.threads_per_multiprocessor / threads.next_multiple_of(WARP);
        let cost =
            (shared_bytes + u64::from(SHARED_RESERVED_PER_BLOCK)).next_multiple_of(SHARED_GRANULE);
        let by_shared =
            u32::try_from(u64::from(self.shared_per_multiprocessor) / cost).unwrap_or(u32::MAX);
        self.blocks_per_multiprocessor.min(by_threads).min(by_shared)
    }

    /// The most shared memory that each of `blocks` resident blocks may have.
    pub fn shared_per_resident_block(&self, blocks: u32) -> u64 {
        let share = u64::from(self.shared_per_multiprocessor / blocks.max(1));
        (share / SHARED_GRANULE * SHARED_GRANULE).saturating_sub(SHARED_RESERVED_PER_BLOCK.into())
    }

    /// The value of an attribute that the model decides, for the device on `pci_bus`. Features that
    /// the software device lacks read as zero.
    pub fn attribute(&self, attribute: CUdevice_attribute, pci_bus: u32) -> Option<c_int> {
        let value = match attribute {
            CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK => MAX_THREADS_PER_BLOCK,
            CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X => MAX_BLOCK[0],
            CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y => MAX_BLOCK[1],
            CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z => MAX_BLOCK[2],
            CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X => MAX_GRID[0],
            CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y => MAX_GRID[1],
            CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z => MAX_GRID[2],
            CU_DEVICE_ATTRIBUTE_WARP_SIZE => WARP,
            CU_DEVICE_ATTRIBUTE_MAX_PITCH => MAX_PITCH,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK => SHARED_PER_BLOCK,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => self.max_shared_per_block(),
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => {
                self.shared_per_multiprocessor
            }
            CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK => SHARED_RESERVED_PER_BLOCK,
            CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY
            | CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK
            | CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR => 1 << 16,
            CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => self.threads_per_multiprocessor,
            CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR => self.blocks_per_multiprocessor,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => self.major,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => self.minor,
            CU_DEVICE_ATTRIBUTE_CLOCK_RATE => self.clock_khz,
            CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE => self.memory_clock_khz,
            CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH => self.bus_bits,
            CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => self.l2_bytes,
            CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO => {
                self.single_to_double_ratio
            }
            CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT => u32::try_from(COPY_ENGINES).ok()?,
            // Programs round sizes up to these, with or without textures.
            CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT | CU_DEVICE_ATTRIBUTE_SURFACE_ALIGNMENT => 512,
            CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT => 32,
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => pci_bus,
            CU_DEVICE_ATTRIBUTE_GPU_PCI_DEVICE_ID => self.pci_ids().0,
            CU_DEVICE_ATTRIBUTE_GPU_PCI_SUBSYSTEM_ID => self.pci_ids().1,
            CU_DEVICE_ATTRIBUTE_NUMA_ID => return Some(-1),
            CU_DEVICE_ATTRIBUTE_GPU_OVERLAP
            | CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
            | CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS
            | CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
            | CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
            | CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
            | CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_GLOBAL_L1_CACHE_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_LOCAL_L1_CACHE_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
            | CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH
            | CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_MEM_OPS_V1
            | CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS_V1
            | CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR_V1
            | CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS
            | CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR
            | CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT
            | CU_DEVICE_ATTRIBUTE_LOCALITY_DOMAIN_COUNT => 1,
            0 | CU_DEVICE_ATTRIBUTE_MAX.. => return None,
            _ => 0,
        };
        Some(value.cast_signed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_says_software() {
        assert!(MODELS.iter().all(|model| model.name.contains("software")));
    }

    #[test]
    fn occupancy_is_bound_by_blocks_threads_or_shared_memory() {
        assert_eq!(A100.resident_blocks(1, 0), 32);
        assert_eq!(A100.resident_blocks(257, 0), 7);
        assert_eq!(A100.resident_blocks(128, 48 << 10), 3);
        assert_eq!(A100.resident_blocks(128, 163 << 10), 1);
        assert_eq!(A100.resident_blocks(128, (163 << 10) + 1), 0);
        assert_eq!(A100.resident_blocks(1025, 0), 0);
        assert_eq!(SM120.resident_blocks(1024, 0), 1);
    }

    #[test]
    fn the_shared_memory_offered_is_the_most_that_fits() {
        for (model, blocks) in
            MODELS.iter().flat_map(|model| (1..=24).map(move |blocks| (model, blocks)))
        {
            let bytes = model.shared_per_resident_block(blocks);
            assert!(model.resident_blocks(32, bytes) >= blocks);
            assert!(model.resident_blocks(32, bytes + 1) < blocks);
        }
    }
}
