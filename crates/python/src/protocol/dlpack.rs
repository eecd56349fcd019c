//! DLPack, in version 1 and in the unversioned form before it.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::Description;
use crate::device::Context;
use crate::dtype::Dtype;
use crate::error::{Blame, expected, wrong_value};
use crate::layout::Layout;
use crate::memory::Memory;
use crate::stream::Queue;
use crate::view::View;

const CUDA: i32 = 2;
const CUDA_MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;
/// The `stream` by which a consumer asks for no ordering.
const UNORDERED: isize = -1;

#[repr(C)]
#[derive(Clone, Copy)]
struct Tensor {
    data: u64,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements, or null for C order.
    strides: *const i64,
    byte_offset: u64,
}

type Deleter<T> = Option<unsafe extern "C" fn(*mut T)>;

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    tensor: Tensor,
}

/// What a capsule holds.
trait Managed: Sized + 'static {
    const NAME: &CStr;
    /// The capsule's name once a consumer owns its contents.
    const USED: &CStr;
    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self;
    fn deleter(&self) -> Deleter<Self>;
    fn contents(&self) -> PyResult<(Tensor, u64)>;
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";
    const USED: &CStr = c"used_dltensor";

    fn new(tensor: Tensor, _: u64, deleter: Deleter<Self>) -> Self {
        Self { tensor, context: std::ptr::null_mut(), deleter }
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }

    fn contents(&self) -> PyResult<(Tensor, u64)> {
        Ok((self.tensor, 0))
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED: &CStr = c"used_dltensor_versioned";

    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self {
        Self { version: [1, 0], context: std::ptr::null_mut(), deleter, flags, tensor }
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }

    fn contents(&self) -> PyResult<(Tensor, u64)> {
        match self.version {
            [1, _] => Ok((self.tensor, self.flags)),
            [major, _] => {
                Err(PyBufferError::new_err(format!("version {major} of DLPack is not supported")))
            }
        }
    }
}

/// The right and the duty to call a tensor's deleter.
struct Claim<T: Managed>(NonNull<T>);

// SAFETY: DLPack lets any thread call the deleter, and the tensor does not change.
unsafe impl<T: Managed> Send for Claim<T> {}
// SAFETY: as above.
unsafe impl<T: Managed> Sync for Claim<T> {}

impl<T: Managed> Claim<T> {
    /// Takes the contents of an unused capsule of this kind.
    ///
    /// # Safety
    /// The thread is attached to Python, and `capsule` points to an object.
    unsafe fn take(capsule: *mut ffi::PyObject) -> Option<Self> {
        // SAFETY: the first call accepts any object, and the others cannot fail after it.
        unsafe {
            (ffi::PyCapsule_IsValid(capsule, T::NAME.as_ptr()) != 0).then_some(())?;
            let contents =
                NonNull::new(ffi::PyCapsule_GetPointer(capsule, T::NAME.as_ptr()).cast())?;
            ffi::PyCapsule_SetName(capsule, T::USED.as_ptr());
            Some(Self(contents))
        }
    }

    fn into_view(self, py: Python<'_>, home: Context) -> PyResult<View> {
        // SAFETY: the producer keeps it valid until its deleter is called.
        let (tensor, flags) = unsafe { self.0.as_ref() }.contents()?;
        let element = Dtype::from_dlpack(tensor.code, tensor.bits, tensor.lanes)?;
        let ndim = usize::try_from(tensor.ndim)
            .map_err(|_| wrong_value("its number of dimensions is negative"))?;
        let read = |array: *const i64| {
            // SAFETY: each of the two arrays is null or has `ndim` entries.
            (!array.is_null()).then(|| unsafe { std::slice::from_raw_parts(array, ndim) })
        };
        let (address, shape) =
            (tensor.data.wrapping_add(tensor.byte_offset), read(tensor.shape).unwrap_or_default());
        let mut layout = Layout::packed(address, shape, element.itemsize()).map_err(wrong_value)?;
        if let Some(strides) = read(tensor.strides) {
            let strides: Vec<_> =
                strides.iter().map(|stride| stride.saturating_mul(element.itemsize())).collect();
            layout = layout.with_strides(&strides).map_err(wrong_value)?;
        }
        Description { layout, element, readonly: flags & READ_ONLY != 0 }.into_view(
            py,
            Box::new(self),
            Some(home),
        )
    }
}

impl<T: Managed> Drop for Claim<T> {
    fn drop(&mut self) {
        // SAFETY: only the claim calls the deleter, and it does so once.
        unsafe { self.0.as_ref().deleter().inspect(|deleter| deleter(self.0.as_ptr())) };
    }
}

/// A view of an array that has DLPack, or nothing if it is not on a CUDA device.
pub fn import(array: &Bound<'_, PyAny>) -> PyResult<Option<View>> {
    let py = array.py();
    let (CUDA | CUDA_MANAGED, device): (i32, i32) =
        array.call_method0("__dlpack_device__")?.extract()?
    else {
        return Ok(None);
    };
    // The producer orders this stream after its own work.
    let queue = Queue::private(Context::primary(py, device)?)?;
    // PyTorch and CuPy look for that work on the current device.
    let _current = queue.context.enter()?;
    let options = PyDict::new(py);
    options.set_item("stream", queue.handle.0)?;
    options.set_item("max_version", (1, 0))?;
    let capsule = match array.call_method("__dlpack__", (), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item("max_version")?;
            array.call_method("__dlpack__", (), Some(&options))
        }
        result => result,
    }?;
    // SAFETY: a bound object proves both conditions.
    let claims = unsafe {
        (Claim::<Versioned>::take(capsule.as_ptr()), Claim::<Unversioned>::take(capsule.as_ptr()))
    };
    let view = match claims {
        (Some(claim), _) => claim.into_view(py, queue.context),
        (_, Some(claim)) => claim.into_view(py, queue.context),
        _ => Err(expected("an unused capsule from __dlpack__", &capsule)),
    }?;
    view.memory.produced_by(&queue)?;
    Ok(Some(view))
}

pub fn device_of(view: &View) -> (i32, i32) {
    (if view.memory.is_managed { CUDA_MANAGED } else { CUDA }, view.device())
}

/// The arguments of `__dlpack__`.
pub struct Request {
    pub stream: Option<isize>,
    pub max_version: Option<(u32, u32)>,
    pub device: Option<(i32, i32)>,
    pub copy: Option<bool>,
}

pub fn export<'py>(py: Python<'py>, view: &View, request: Request) -> PyResult<Bound<'py, PyAny>> {
    let is_versioned = request.max_version.is_some_and(|(major, _)| major >= 1);
    if request.copy == Some(true) || request.device.is_some_and(|device| device != device_of(view))
    {
        return Err(PyBufferError::new_err(
            "a view is exported in place; for a copy, use to_host() or gpupool.copy()",
        ));
    }
    if view.readonly && !is_versioned {
        return Err(PyBufferError::new_err("a read-only view needs version 1 of DLPack"));
    }
    if view.layout.strides().any(|stride| stride % view.itemsize() != 0) {
        return Err(PyBufferError::new_err(
            "DLPack cannot describe strides that are not whole elements",
        ));
    }
    if request.stream != Some(UNORDERED) {
        let handle = usize::try_from(request.stream.unwrap_or(0))
            .map_err(|_| wrong_value("it is not a CUstream"));
        view.memory.hand_to(&*Queue::foreign(
            handle.blame("stream")?,
            None,
            view.memory.context,
        )?)?;
    }
    if is_versioned { capsule::<Versioned>(py, view) } else { capsule::<Unversioned>(py, view) }
}

/// An exported tensor, followed by what it points to.
#[repr(C)]
struct Export<T> {
    managed: T,
    shape: Vec<i64>,
    strides: Vec<i64>,
    memory: Arc<Memory>,
}

fn capsule<'py, T: Managed>(py: Python<'py>, view: &View) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C" fn delete<T>(managed: *mut T) {
        // SAFETY: it is the first field of an export that was boxed below.
        drop(unsafe { Box::from_raw(managed.cast::<Export<T>>()) });
    }

    unsafe extern "C" fn delete_unless_used<T: Managed>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this with the capsule.
        drop(unsafe { Claim::<T>::take(capsule) });
    }

    let shape: Vec<_> = view.layout.shape().collect();
    let strides: Vec<_> = view.layout.strides().map(|stride| stride / view.itemsize()).collect();
    let tensor = Tensor {
        data: if view.size() == 0 { 0 } else { view.layout.address },
        device: device_of(view).into(),
        ndim: i32::try_from(shape.len())?,
        code: view.element.dlpack_code(),
        bits: view.element.bytes * 8,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let managed = T::new(tensor, if view.readonly { READ_ONLY } else { 0 }, Some(delete::<T>));
    let export =
        Box::into_raw(Box::new(Export { managed, shape, strides, memory: view.memory.clone() }));
    // SAFETY: the name is static, and the call gives a new reference or sets an error.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyCapsule_New(export.cast(), T::NAME.as_ptr(), Some(delete_unless_used::<T>)),
        )
    }
}
