//! What calls are made of: addresses, factors, handles and cuDNN's plain tensors.

use gpupool_api::{CUstream, ffi};

use crate::constants::*;
use crate::failure::ensure;
use crate::travel::{Reader, Travel, Writer, travels, variants_travel};
use crate::{Failure, Outcome};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Blas,
    Lt,
    Dnn,
}

impl Library {
    pub const ALL: [Self; 3] = [Self::Blas, Self::Lt, Self::Dnn];

    pub fn title(self) -> &'static str {
        ["cuBLAS", "cuBLASLt", "cuDNN"][self as usize]
    }
}

/// The `T` of a call that comes in several types, by BLAS's letters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    S,
    D,
    C,
    Z,
}

impl Element {
    const ALL: [Self; 4] = [Self::S, Self::D, Self::C, Self::Z];

    pub fn bytes(self) -> usize {
        [4, 8, 8, 16][self as usize]
    }

    pub fn data_type(self) -> i32 {
        [CUDA_R_32F, CUDA_R_64F, CUDA_C_32F, CUDA_C_64F][self as usize]
    }

    pub(crate) fn among(self, letters: &str) -> Option<usize> {
        letters.find(['S', 'D', 'C', 'Z'][self as usize])
    }
}

macro_rules! travels_by_index {
    ($($name:ident)*) => {$(
        impl Travel for $name {
            fn put(&self, writer: &mut Writer) {
                (*self as usize).put(writer);
            }

            fn take(reader: &mut Reader) -> Option<Self> {
                Self::ALL.get(usize::take(reader)?).copied()
            }
        }
    )*};
}

travels_by_index!(Library Element);

/// The size of a `cudaDataType` that can be a factor or a result.
pub fn data_bytes(data_type: i32) -> Outcome<usize> {
    Ok(match data_type {
        CUDA_R_16F | CUDA_R_16BF => 2,
        CUDA_R_32F | CUDA_R_32I | CUDA_C_16F | CUDA_C_16BF => 4,
        CUDA_R_64F | CUDA_C_32F | CUDA_C_32I => 8,
        CUDA_C_64F => 16,
        other => return Err(Failure::unsupported(format!("a scalar of data type {other}"))),
    })
}

/// The `cudaDataType` of the factors of `cublasGemmEx`. As in cuBLAS, a data type may stand for a compute type.
pub fn factor_type(compute_type: i32, result_type: i32) -> Outcome<i32> {
    let is_complex = matches!(result_type, CUDA_C_32F | CUDA_C_64F);
    Ok(match compute_type {
        CUBLAS_COMPUTE_16F | CUBLAS_COMPUTE_16F_PEDANTIC => CUDA_R_16F,
        CUBLAS_COMPUTE_32I | CUBLAS_COMPUTE_32I_PEDANTIC => CUDA_R_32I,
        CUBLAS_COMPUTE_64F | CUBLAS_COMPUTE_64F_PEDANTIC if is_complex => CUDA_C_64F,
        CUBLAS_COMPUTE_64F | CUBLAS_COMPUTE_64F_PEDANTIC => CUDA_R_64F,
        CUBLAS_COMPUTE_32F
        | CUBLAS_COMPUTE_32F_PEDANTIC
        | CUBLAS_COMPUTE_32F_FAST_16F
        | CUBLAS_COMPUTE_32F_FAST_16BF
        | CUBLAS_COMPUTE_32F_FAST_TF32
        | CUBLAS_COMPUTE_32F_EMULATED_16BFX9 => [CUDA_R_32F, CUDA_C_32F][usize::from(is_complex)],
        CUDA_R_16F | CUDA_R_32F | CUDA_R_64F | CUDA_C_32F | CUDA_C_64F | CUDA_R_32I => compute_type,
        other => return Err(Failure::unsupported(format!("compute type {other}"))),
    })
}

pub(crate) fn factor_bytes(compute_type: i32, result_type: i32) -> Outcome<usize> {
    data_bytes(factor_type(compute_type, result_type)?)
}

/// A pointer that only the device follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address(pub u64);

impl Address {
    #[expect(clippy::cast_possible_truncation, reason = "CUDA exists only on 64-bit systems")]
    pub(crate) fn raw(self) -> usize {
        self.0 as usize
    }
}

impl Travel for Address {
    fn put(&self, writer: &mut Writer) {
        writer.argument(self.0);
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        reader.argument().map(Self)
    }
}

/// Where a call finds a factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// With its size.
    Host(usize),
    Device,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    /// Its bytes, little-endian, and then zeros. It is as large and as aligned as any factor.
    Host(u128),
    Device(Address),
}

variants_travel!(Scalar: 0 Host 1 Device);

impl Travel for u128 {
    fn put(&self, writer: &mut Writer) {
        let bytes = self.to_le_bytes();
        bytes.as_chunks().0.iter().for_each(|half| writer.argument(u64::from_le_bytes(*half)));
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        Some(Self::from(reader.argument()?) | Self::from(reader.argument()?) << 64)
    }
}

impl Scalar {
    /// # Safety
    /// A pointer to the host is null or has that many bytes.
    pub(crate) unsafe fn read(pointer: usize, place: Place) -> Outcome<Self> {
        ensure(pointer != 0 || place == Place::Host(0), || "a factor is null".into())?;
        let Place::Host(bytes) = place else { return Ok(Self::Device(Address(pointer as u64))) };
        let mut value = [0; 16];
        // SAFETY: the caller's pointer.
        value[..bytes].copy_from_slice(unsafe { ffi::slice(pointer as *const u8, bytes) }?);
        Ok(Self::Host(u128::from_le_bytes(value)))
    }

    /// The pointer to give a library that will look in `place`. A client's address never passes for one of the host.
    pub(crate) fn raw(&self, place: Place) -> Outcome<usize> {
        match (self, place) {
            (Self::Host(value), Place::Host(_)) => Ok(std::ptr::from_ref(value) as usize),
            (Self::Device(address), Place::Device) => Ok(address.raw()),
            _ => Err(Failure::invalid("a factor is not where the pointer mode says")),
        }
    }
}

/// It stays behind when a call travels: the worker uses the stream that the call arrives on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stream(pub CUstream);

/// A cuBLAS handle.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blas {
    pub stream: Stream,
    pub pointer_mode: i32,
    pub math_mode: i32,
    pub sm_count_target: i32,
    pub workspace: Option<(Address, usize)>,
}

travels!(Blas: pointer_mode math_mode sm_count_target workspace; stream);

impl Blas {
    pub(crate) fn place(&self, bytes: usize) -> Place {
        if self.pointer_mode == CUBLAS_POINTER_MODE_DEVICE {
            Place::Device
        } else {
            Place::Host(bytes)
        }
    }

    /// By the time that a call is queued, its result is always on the device.
    pub(crate) fn result(&self, address: &Address) -> Outcome<usize> {
        Scalar::Device(*address).raw(self.place(0))
    }
}

/// A cuBLASLt handle, which has no settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lt;

macro_rules! stays_behind {
    ($($name:ident)*) => {$(
        impl Travel for $name {
            fn put(&self, _: &mut Writer) {}

            fn take(_: &mut Reader) -> Option<Self> {
                Some(Default::default())
            }
        }
    )*};
}

stays_behind!(Stream Lt Dnn);

/// A cuDNN handle.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dnn {
    pub stream: Stream,
}

/// A `cudnnTensorDescriptor_t`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tensor {
    /// A `cudnnDataType_t`.
    pub data_type: i32,
    /// Each dimension's length and stride. There are none until it is set.
    pub axes: Vec<(i32, i32)>,
}

travels!(Tensor: data_type axes);

impl Tensor {
    pub const MAX_AXES: usize = 8;

    /// cuDNN's factors are doubles for doubles, and floats for all else.
    pub(crate) fn factor(&self) -> Place {
        Place::Host(if self.data_type == CUDNN_DATA_DOUBLE { 8 } else { 4 })
    }
}
