//! The protocols by which libraries share device arrays.

pub mod dlpack;
pub mod interface;

use std::ffi::c_void;

use gpupool_api::*;
use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::device::{self, Context, cuda};
use crate::dtype::Dtype;
use crate::error::{expected, wrong_type, wrong_value};
use crate::layout::Layout;
use crate::memory::{Memory, Owner};
use crate::view::View;

fn host_array() -> PyErr {
    wrong_type("it is a host array; copy it to a device with gpupool.to_device()")
}

/// A view of any device array.
pub fn import<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, View>> {
    try_import(array)?
        .ok_or_else(|| expected("an array with DLPack or the CUDA Array Interface", array))
}

/// A view of a device array, an error for a host array, and nothing for what is no array.
pub fn try_import<'py>(array: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, View>>> {
    if let Ok(view) = array.cast::<View>() {
        return Ok(Some(view.clone()));
    }
    let py = array.py();
    // DLPack goes first, because PyTorch's array interface does not say which stream has work pending.
    let mut refusal = None;
    if array.hasattr(intern!(py, "__dlpack_device__"))? {
        match dlpack::import(array) {
            Ok(Some(view)) => return Bound::new(py, view).map(Some),
            Ok(None) => refusal = Some(host_array()),
            Err(error) if error.is_instance_of::<PyBufferError>(py) => refusal = Some(error),
            Err(error) => return Err(error),
        }
    }
    match array.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
        Some(description) => Bound::new(py, interface::import(array, &description)?).map(Some),
        None => refusal.map_or(Ok(None), Err),
    }
}

/// What the driver knows of an address.
#[derive(Default)]
pub struct Residence {
    /// 0 for ordinary host memory, and for no memory at all.
    pub memory_type: CUmemorytype,
    is_managed: u32,
    device: i32,
}

impl Residence {
    pub fn of(address: u64) -> PyResult<Self> {
        let mut found = Self::default();
        let mut names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ];
        let mut places: [*mut c_void; 3] = [
            (&raw mut found.memory_type).cast(),
            (&raw mut found.is_managed).cast(),
            (&raw mut found.device).cast(),
        ];
        cuda!(cuPointerGetAttributes(3, names.as_mut_ptr(), places.as_mut_ptr(), address))?;
        Ok(found)
    }

    fn is_device(&self) -> bool {
        self.memory_type == CU_MEMORYTYPE_DEVICE || self.is_managed != 0
    }
}

/// An array as a protocol describes it.
struct Description {
    layout: Layout,
    element: Dtype,
    readonly: bool,
}

impl Description {
    /// Checks it against the driver's records. `home` is the device of an array with no memory.
    fn into_view(self, py: Python<'_>, owner: Owner, home: Option<Context>) -> PyResult<View> {
        let Self { layout, element, readonly } = self;
        device::start(py)?;
        if layout.size() == 0 {
            let memory = Memory::new(home.map_or_else(|| Context::default(py), Ok)?, false, owner);
            return Ok(View { memory, layout, element, readonly });
        }
        let first = Residence::of(layout.address)?;
        if first.memory_type == CU_MEMORYTYPE_HOST && !first.is_device() {
            return Err(host_array());
        }
        for end in layout.ends() {
            if !Residence::of(end)?.is_device() {
                return Err(wrong_value(format!(
                    "it has an element at {end:#x}, which is not device memory"
                )));
            }
        }
        let alignment = element.part().itemsize();
        if layout
            .strides()
            .chain([layout.address.cast_signed()])
            .any(|bytes| bytes % alignment != 0)
        {
            return Err(wrong_value(format!(
                "its address and strides must be multiples of {alignment} for {element}"
            )));
        }
        let memory =
            Memory::new(Context::primary(py, first.device.max(0))?, first.is_managed != 0, owner);
        Ok(View { memory, layout, element, readonly })
    }
}
