//! Handles, callbacks and other one-word types.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type CUresult = c_uint;
pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUmemGenericAllocationHandle = u64;
pub type CUhostFn = Option<unsafe extern "C" fn(user_data: *mut c_void)>;
pub type CUstreamCallback =
    Option<unsafe extern "C" fn(stream: CUstream, status: CUresult, user_data: *mut c_void)>;
pub type CUlogsCallback = Option<
    unsafe extern "C" fn(data: *mut c_void, level: c_uint, message: *mut c_char, length: usize),
>;
pub type CUoccupancyB2DSize = Option<unsafe extern "C" fn(block_size: c_int) -> usize>;

macro_rules! handles {
    ($($name:ident)*) => {$(
        /// A pointer in C, which only the driver that made it can interpret.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(transparent)]
        pub struct $name(pub usize);

        impl $name {
            pub const NULL: Self = Self(0);

            pub fn is_null(self) -> bool {
                self == Self::NULL
            }
        }
    )*};
}

handles!(CUarray CUcontext CUdevResourceDesc CUevent CUfunction CUgraph CUgraphExec CUgraphNode CUgreenCtx CUkernel CUlibrary CUlinkState CUlogsCallbackHandle CUmemoryPool CUmodule CUstream CUuserObject);

impl CUstream {
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    /// This stream, or `default` in place of the null stream.
    pub fn or(self, default: Self) -> Self {
        if self.is_null() { default } else { self }
    }
}

/// A value that travels as one 64-bit word.
pub trait Word: Sized {
    fn to_word(self) -> u64;
    /// `None` if the word is out of the type's range.
    fn from_word(word: u64) -> Option<Self>;
}

macro_rules! unsigned_words {
    ($($type:ty)*) => {$(
        impl Word for $type {
            fn to_word(self) -> u64 {
                self as u64
            }

            fn from_word(word: u64) -> Option<Self> {
                word.try_into().ok()
            }
        }
    )*};
}

unsigned_words!(u8 u16 u32 u64 usize);

impl Word for i32 {
    fn to_word(self) -> u64 {
        self.cast_unsigned().into()
    }

    fn from_word(word: u64) -> Option<Self> {
        u32::from_word(word).map(u32::cast_signed)
    }
}
