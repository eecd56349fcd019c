//! Device and pinned buffers of 32-bit words.

use std::alloc::Layout;

use super::*;

pub const MIB: usize = 1 << 20;

/// Words that differ from their neighbours, and from those of another seed.
pub fn pattern(words: usize, seed: u32) -> Vec<u32> {
    (0u32..)
        .take(words)
        .map(|index| index.wrapping_add(seed << 24).wrapping_mul(0x9e37_79b1) ^ seed)
        .collect()
}

pub fn plus(words: &[u32], value: u32) -> Vec<u32> {
    words.iter().map(|word| word.wrapping_add(value)).collect()
}

pub fn bytes_of(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

/// Copies words from the device, in the legacy stream.
pub fn read(address: CUdeviceptr, words: usize) -> Vec<u32> {
    let mut host = vec![0xdead_beef; words];
    cu!(cuMemcpyDtoH_v2(host.as_mut_ptr().cast(), address, words * 4));
    host
}

/// Copies words to the device, and waits until every stream can see them.
pub fn write(address: CUdeviceptr, words: &[u32]) {
    cu!(cuMemcpyHtoD_v2(address, words.as_ptr().cast(), size_of_val(words)));
    cu!(cuStreamSynchronize(CUstream::NULL));
}

pub fn allocate(bytes: usize) -> CUdeviceptr {
    get!(|address| cuMemAlloc_v2(address, bytes))
}

pub fn free_bytes() -> usize {
    get!(|free| cuMemGetInfo_v2(free, &mut 0))
}

pub fn pointer_attribute<T: Default>(attribute: CUpointer_attribute, address: CUdeviceptr) -> T {
    let mut value = T::default();
    cu!(cuPointerGetAttribute((&raw mut value).cast(), attribute, address));
    value
}

pub struct Buffer {
    pub address: CUdeviceptr,
    pub words: usize,
}

impl Buffer {
    pub fn of(words: &[u32]) -> Self {
        let address = allocate(size_of_val(words));
        write(address, words);
        Self { address, words: words.len() }
    }

    /// This also has the driver load whatever it needs for a fill, before a case holds a stream.
    pub fn zeroed(words: usize) -> Self {
        let address = allocate(words * 4);
        cu!(cuMemsetD32_v2(address, 0, words));
        cu!(cuStreamSynchronize(CUstream::NULL));
        Self { address, words }
    }

    pub fn bytes(&self) -> usize {
        self.words * 4
    }

    pub fn read(&self) -> Vec<u32> {
        read(self.address, self.words)
    }

    /// Reads in one stream, without waiting for any other.
    pub fn read_in(&self, stream: CUstream) -> Vec<u32> {
        let mut host = vec![0; self.words];
        cu!(cuMemcpyDtoHAsync_v2(host.as_mut_ptr().cast(), self.address, self.bytes(), stream));
        cu!(cuStreamSynchronize(stream));
        host
    }

    /// Queues a kernel that adds `value` to every word.
    pub fn add(&self, value: u32, stream: CUstream) {
        add(self.address, self.address, self.words, value, stream);
    }

    pub fn upload(&self, from: &Pinned, stream: CUstream) {
        cu!(cuMemcpyHtoDAsync_v2(self.address, from.host(), self.bytes(), stream));
    }

    pub fn download(&self, to: &Pinned, stream: CUstream) {
        cu!(cuMemcpyDtoHAsync_v2(to.host(), self.address, self.bytes(), stream));
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        cu!(cuMemFree_v2(self.address));
    }
}

/// The two ways to get page-locked memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locked {
    Allocated,
    Registered,
}

/// Page-locked words, for a host function to use while their owner waits.
#[derive(Clone, Copy)]
pub struct HostWords {
    address: usize,
    words: usize,
}

impl HostWords {
    /// Managed memory, which the case keeps likewise.
    pub fn at(address: CUdeviceptr, words: usize) -> Self {
        Self { address: address.try_into().expect("addresses have 64 bits"), words }
    }

    pub fn host(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    pub fn read(&self) -> Vec<u32> {
        // SAFETY: inside a `Pinned`, which cases keep until their streams are idle. The device may write it too.
        (0..self.words)
            .map(|index| unsafe { self.host().cast::<u32>().add(index).read_volatile() })
            .collect()
    }

    pub fn last(&self) -> u32 {
        // SAFETY: as in `read`, and no case makes an empty one.
        unsafe { self.host().cast::<u32>().add(self.words - 1).read_volatile() }
    }

    pub fn write(&self, words: &[u32]) {
        for (index, &word) in (0..self.words).zip(words) {
            // SAFETY: as in `read`.
            unsafe { self.host().cast::<u32>().add(index).write_volatile(word) };
        }
    }
}

pub struct Pinned {
    pub words: HostWords,
    kind: Locked,
}

impl Pinned {
    pub fn of(words: &[u32]) -> Self {
        Self::new(Locked::Allocated, words)
    }

    pub fn new(kind: Locked, contents: &[u32]) -> Self {
        let bytes = size_of_val(contents);
        let host: *mut c_void = match kind {
            Locked::Allocated => {
                get!(|host| cuMemHostAlloc(
                    host,
                    bytes,
                    CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
                ))
            }
            // SAFETY: the layout is not empty.
            Locked::Registered => unsafe { std::alloc::alloc(Self::pages(contents.len())) }.cast(),
        };
        check!(!host.is_null());
        let words = HostWords { address: host.expose_provenance(), words: contents.len() };
        words.write(contents);
        if kind == Locked::Registered {
            cu!(cuMemHostRegister_v2(
                host,
                bytes,
                CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
            ));
        }
        Self { words, kind }
    }

    /// Whole pages of any system, since two registered ranges may not share one.
    fn pages(words: usize) -> Layout {
        Layout::from_size_align((words * 4).max(1), 1 << 16)
            .expect("cases use small buffers")
            .pad_to_align()
    }

    /// The address that kernels use.
    pub fn device(&self) -> CUdeviceptr {
        get!(|address| cuMemHostGetDevicePointer_v2(address, self.host(), 0))
    }
}

impl std::ops::Deref for Pinned {
    type Target = HostWords;

    fn deref(&self) -> &HostWords {
        &self.words
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        match self.kind {
            Locked::Allocated => cu!(cuMemFreeHost(self.host())),
            Locked::Registered => {
                cu!(cuMemHostUnregister(self.host()));
                // SAFETY: `new` allocated it with this layout.
                unsafe { std::alloc::dealloc(self.host().cast(), Self::pages(self.words.words)) };
            }
        }
    }
}
