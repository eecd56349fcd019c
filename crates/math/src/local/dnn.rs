//! cuDNN's handles and plain tensor descriptors.

use std::ffi::c_char;

use gpupool_api::{CUstream, ffi};

use super::{open, put_int, put_property};
use crate::constants::*;
use crate::failure::ensure;
use crate::registry::{self, copy};
use crate::*;

pub unsafe fn cudnnCreate(backend: &dyn Backend, handle: *mut usize) -> Outcome<()> {
    unsafe { open(backend, Library::Dnn, handle, Dnn::default()) }
}

pub fn cudnnDestroy(handle: usize) -> Outcome<()> {
    registry::destroy::<Dnn>(handle)
}

pub fn cudnnGetVersion(backend: &dyn Backend) -> Outcome<usize> {
    backend.version(Library::Dnn)
}

pub unsafe fn cudnnGetProperty(backend: &dyn Backend, which: i32, value: *mut i32) -> Outcome<()> {
    unsafe { put_property(backend.version(Library::Dnn)?, which, value) }
}

pub unsafe fn cudnnGetLastErrorString(message: *mut c_char, size: usize) -> Outcome<()> {
    let (text, size) = (guard::take_last_error(), size.try_into().unwrap_or(i32::MAX));
    _ = unsafe { ffi::put_text(message, size, text.as_bytes()) };
    Ok(())
}

pub fn cudnnSetStream(handle: usize, stream: usize) -> Outcome<()> {
    registry::with(handle, |it: &mut Dnn| it.stream = Stream(CUstream(stream)))
}

pub unsafe fn cudnnGetStream(handle: usize, stream: *mut usize) -> Outcome<()> {
    Ok(unsafe { ffi::put(stream, copy::<Dnn>(handle)?.stream.0.0) }?)
}

pub unsafe fn cudnnCreateTensorDescriptor(tensor: *mut usize) -> Outcome<()> {
    unsafe { registry::create(tensor, Tensor::default()) }
}

pub fn cudnnDestroyTensorDescriptor(tensor: usize) -> Outcome<()> {
    registry::destroy::<Tensor>(tensor)
}

fn set(handle: usize, data_type: i32, lengths: &[i32], strides: &[i32]) -> Outcome<()> {
    ensure(lengths.iter().chain(strides).all(|&value| value > 0), || {
        format!("the lengths {lengths:?} and strides {strides:?} are not all positive")
    })?;
    let axes = lengths.iter().copied().zip(strides.iter().copied()).collect();
    registry::with(handle, |it: &mut Tensor| *it = Tensor { data_type, axes })
}

/// `order` lists the axes from the innermost.
fn set_packed(
    handle: usize,
    data_type: i32,
    lengths: &[i32],
    order: impl IntoIterator<Item = usize>,
) -> Outcome<()> {
    let (mut strides, mut next) = (vec![0; lengths.len()], 1i32);
    for axis in order {
        strides[axis] = next;
        next = next
            .checked_mul(lengths[axis])
            .ok_or_else(|| Failure::unsupported("a tensor of 2^31 elements"))?;
    }
    set(handle, data_type, lengths, &strides)
}

pub fn cudnnSetTensor4dDescriptor(
    tensor: usize,
    format: i32,
    data_type: i32,
    n: i32,
    c: i32,
    h: i32,
    w: i32,
) -> Outcome<()> {
    let order = match format {
        CUDNN_TENSOR_NCHW => [3, 2, 1, 0],
        CUDNN_TENSOR_NHWC => [1, 3, 2, 0],
        other => return Err(Failure::unsupported(format!("tensor format {other}"))),
    };
    set_packed(tensor, data_type, &[n, c, h, w], order)
}

pub unsafe fn cudnnSetTensorNdDescriptor(
    tensor: usize,
    data_type: i32,
    count: i32,
    lengths: *const i32,
    strides: *const i32,
) -> Outcome<()> {
    let count = usize::try_from(count).ok().filter(|count| (1..=Tensor::MAX_AXES).contains(count));
    let count = count.ok_or_else(|| Failure::invalid("a tensor has 1 to 8 dimensions"))?;
    unsafe { set(tensor, data_type, ffi::slice(lengths, count)?, ffi::slice(strides, count)?) }
}

pub unsafe fn cudnnGetTensorNdDescriptor(
    tensor: usize,
    room: i32,
    data_type: *mut i32,
    count: *mut i32,
    lengths: *mut i32,
    strides: *mut i32,
) -> Outcome<()> {
    let tensor = copy::<Tensor>(tensor)?;
    ffi::require(lengths).and(ffi::require(strides))?;
    for (index, &(length, stride)) in
        tensor.axes.iter().take(room.try_into().unwrap_or(0)).enumerate()
    {
        unsafe { ffi::put(lengths.add(index), length).and(ffi::put(strides.add(index), stride)) }?;
    }
    unsafe { put_int(count, tensor.axes.len()).and(Ok(ffi::put(data_type, tensor.data_type)?)) }
}

pub fn cudnnDeriveBNTensorDescriptor(derived: usize, input: usize, mode: i32) -> Outcome<()> {
    let input = copy::<Tensor>(input)?;
    let modes = CUDNN_BATCHNORM_PER_ACTIVATION..=CUDNN_BATCHNORM_SPATIAL_PERSISTENT;
    ensure(modes.contains(&mode), || format!("{mode} is not a mode"))?;
    let is_double = input.data_type == CUDNN_DATA_DOUBLE;
    let data_type = if is_double { CUDNN_DATA_DOUBLE } else { CUDNN_DATA_FLOAT };
    set_packed(derived, data_type, &input.statistics_lengths(mode), (0..input.axes.len()).rev())
}
