//! Views of device memory, and the functions that make them.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::copy::{fill, host};
use crate::device::Context;
use crate::dtype::Dtype;
use crate::error::{Blame, expected, wrong_type, wrong_value};
use crate::layout::{Layout, tuple_text};
use crate::memory::Memory;
use crate::protocol::{self, dlpack, interface};
use crate::stream::Queue;
use crate::{graph, index};

/// An array in device memory. Indexing, reshaping and transposing give views of the same memory, and call no driver.
#[pyclass(frozen, mapping, weakref, module = "gpupool")]
#[derive(Clone)]
pub struct View {
    pub memory: Arc<Memory>,
    pub layout: Layout,
    pub element: Dtype,
    /// Whether its owner forbids writing.
    #[pyo3(get)]
    pub readonly: bool,
}

impl View {
    pub fn allocate(
        py: Python<'_>,
        shape: &[i64],
        element: Dtype,
        context: Context,
    ) -> PyResult<Self> {
        let mut layout = Layout::packed(0, shape, element.itemsize()).map_err(wrong_value)?;
        let (memory, address) =
            Memory::allocate(py, context, usize::try_from(layout.size() * element.itemsize())?)?;
        layout.address = address;
        Ok(Self { memory, layout, element, readonly: false })
    }

    fn with(&self, layout: Layout) -> Self {
        Self { memory: self.memory.clone(), layout, ..*self }
    }

    /// An error unless each element can be written, and by itself.
    pub fn check_writable(&self) -> PyResult<()> {
        if self.readonly {
            return Err(wrong_value("it is read-only"));
        }
        if self.size() > 0 && self.layout.axes.iter().any(|axis| axis.len > 1 && axis.stride == 0) {
            return Err(wrong_value("it is broadcast, so its elements share memory"));
        }
        Ok(())
    }

    /// An error unless the kernels of `device` can use it. `user` is what runs there.
    pub fn check_device(&self, device: i32, user: &str) -> PyResult<()> {
        if self.device() == device || self.memory.is_managed || self.size() == 0 {
            return Ok(());
        }
        Err(wrong_value(format!(
            "it is on device {}, but {user} is on device {device}",
            self.device()
        )))
    }

    pub fn check_element(&self, wanted: Dtype) -> PyResult<()> {
        if self.element == wanted {
            return Ok(());
        }
        Err(wrong_type(format!("its dtype is {}, but must be {wanted}", self.element)))
    }

    pub fn check_shape(&self, wanted: &Layout) -> PyResult<()> {
        if self.layout.shape().eq(wanted.shape()) {
            return Ok(());
        }
        Err(wrong_value(format!(
            "its shape is {}, but must be {}",
            self.layout.shape_text(),
            wanted.shape_text()
        )))
    }
}

/// An integer, or a sequence of them.
pub fn integers(object: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
    let integers = object.extract().map(|one| vec![one]).or_else(|_: PyErr| object.extract());
    integers.map_err(|_: PyErr| expected("an integer or a sequence of 64-bit integers", object))
}

/// Integers that are given one by one, or as one sequence.
fn spread(arguments: &Bound<'_, PyTuple>) -> PyResult<Vec<i64>> {
    if arguments.len() == 1 { integers(&arguments.get_item(0)?) } else { integers(arguments) }
}

#[pymethods]
impl View {
    /// The length of each axis.
    #[getter]
    pub fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.shape())
    }

    /// The bytes from one element to the next along each axis.
    #[getter]
    pub fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.strides())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.layout.axes.len()
    }

    /// The number of elements.
    #[getter]
    pub fn size(&self) -> i64 {
        self.layout.size()
    }

    /// The bytes of one element.
    #[getter]
    pub fn itemsize(&self) -> i64 {
        self.element.itemsize()
    }

    /// The bytes of all elements.
    #[getter]
    pub fn nbytes(&self) -> i64 {
        self.size() * self.itemsize()
    }

    /// The elements' type, as NumPy's.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.element.to_numpy(py)
    }

    /// The device that has the memory.
    #[getter]
    pub fn device(&self) -> i32 {
        self.memory.context.device
    }

    /// The address of the first element. Unlike the protocols, it orders nothing and keeps nothing alive.
    #[getter]
    fn ptr(&self) -> u64 {
        self.layout.address
    }

    /// Whether the elements are adjacent, with the last axis running fastest.
    #[getter]
    pub fn c_contiguous(&self) -> bool {
        self.layout.is_c_contiguous(self.itemsize())
    }

    /// Whether the elements are adjacent, with the first axis running fastest.
    #[getter]
    pub fn f_contiguous(&self) -> bool {
        self.layout.is_f_contiguous(self.itemsize())
    }

    /// The view with its axes reversed.
    #[getter(T)]
    fn reversed(&self) -> PyResult<Self> {
        Ok(self.with(self.layout.transposed(None).map_err(wrong_value)?))
    }

    fn __len__(&self) -> PyResult<usize> {
        let axis = self
            .layout
            .axes
            .first()
            .ok_or_else(|| wrong_type("a view of 0 dimensions has no length"))?;
        Ok(usize::try_from(axis.len)?)
    }

    fn __iter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let builtins = this.py().import("builtins")?;
        let places = builtins.call_method1("range", (this.get().__len__()?,))?;
        builtins.call_method1("map", (this.getattr("__getitem__")?, places))
    }

    fn __bool__(&self) -> PyResult<bool> {
        Err(wrong_type(
            "a view has no truth value, since its elements are on a device; call to_host() for them",
        ))
    }

    /// Views are equal only to themselves, but `view[0] == 0` must not pass for a comparison of values.
    fn __eq__(this: &Bound<'_, Self>, other: &Bound<'_, PyAny>) -> PyResult<bool> {
        if other.hasattr("__float__")? || other.hasattr("__complex__")? {
            return Err(wrong_type(
                "a view's elements are on a device; call to_host() to compare them",
            ));
        }
        Ok(this.is(other))
    }

    fn __hash__(this: &Bound<'_, Self>) -> usize {
        this.as_ptr().addr() >> 4
    }

    fn __getitem__(&self, index: &Bound<'_, PyAny>) -> PyResult<Self> {
        index::select(&self.layout, index).map(|layout| self.with(layout))
    }

    fn __setitem__(&self, _index: &Bound<'_, PyAny>, _value: &Bound<'_, PyAny>) -> PyResult<()> {
        Err(wrong_type(
            "an assignment names no stream; use view[index].fill(), view[index].copy_from_host() or gpupool.copy()",
        ))
    }

    /// The same elements in another shape, of which one length may be -1. Where NumPy would copy, this raises.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let shape = spread(shape).blame("shape")?;
        Ok(self.with(self.layout.reshaped(&shape, self.itemsize()).map_err(wrong_value)?))
    }

    /// The view with its axes in the given order, or else reversed.
    #[pyo3(signature = (*axes))]
    fn transpose(&self, axes: &Bound<'_, PyTuple>) -> PyResult<Self> {
        if axes.is_empty() || (axes.len() == 1 && axes.get_item(0)?.is_none()) {
            return self.reversed();
        }
        let layout = spread(axes)
            .and_then(|order| self.layout.transposed(Some(&order)).map_err(wrong_value));
        Ok(self.with(layout.blame("axes")?))
    }

    /// Queue the setting of every element to `value`.
    #[pyo3(signature = (value, stream = None))]
    fn fill(&self, value: &Bound<'_, PyAny>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        self.check_writable().blame("the view")?;
        let parts = self.element.encode(value).blame("value")?;
        fill::queue(value.py(), self, &parts, &Queue::on(stream, self.memory.context, "the view")?)
    }

    /// Copy a host array of the same shape and dtype into the view. The array is free to change on return.
    ///
    /// With no stream, the copy follows all that gpupool has queued on this memory, and the host waits for it.
    #[pyo3(signature = (array, stream = None))]
    fn copy_from_host(
        &self,
        array: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.check_writable().blame("the view")?;
        host::upload(self, array, stream)
    }

    /// Wait for the stream, and give the elements as a new NumPy array.
    ///
    /// With no stream, the copy follows the legacy default stream and all that gpupool has queued on this memory.
    #[pyo3(signature = (stream = None))]
    fn to_host<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        host::download(py, self, stream)
    }

    #[pyo3(signature = (*_arguments, **_options))]
    fn __array__(
        &self,
        _arguments: &Bound<'_, PyTuple>,
        _options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        Err(wrong_type("a view is in device memory; call its to_host() for a NumPy array"))
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        interface::export(py, self)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_of(self)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlpack::export(py, self, dlpack::Request { stream, max_version, device: dl_device, copy })
    }

    fn __repr__(&self) -> String {
        let (shape, strides) = (self.layout.shape_text(), tuple_text(self.layout.strides()));
        format!(
            "<gpupool.View {} {shape} with strides {strides} on device {}>",
            self.element,
            self.device()
        )
    }
}

/// A view of any device array that has DLPack or the CUDA Array Interface. It keeps the array alive.
///
/// Whatever uses the view is ordered after the work that the array has pending now. The host does not wait.
#[pyfunction]
pub fn view<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, View>> {
    protocol::import(array).blame("array")
}

/// A new array in C order, with undefined contents.
#[pyfunction]
#[pyo3(signature = (shape, dtype = None, device = 0), text_signature = "(shape, dtype='float64', device=0)")]
pub fn empty(
    shape: &Bound<'_, PyAny>,
    dtype: Option<&Bound<'_, PyAny>>,
    device: i32,
) -> PyResult<View> {
    let element = dtype.map_or(Ok(Dtype::FLOAT64), Dtype::from_python).blame("dtype")?;
    let context = Context::primary(shape.py(), device).blame("device")?;
    integers(shape)
        .and_then(|lengths| View::allocate(shape.py(), &lengths, element, context))
        .blame("shape")
}

/// A new array of zeros in C order.
#[pyfunction]
#[pyo3(signature = (shape, dtype = None, device = 0), text_signature = "(shape, dtype='float64', device=0)")]
pub fn zeros(
    shape: &Bound<'_, PyAny>,
    dtype: Option<&Bound<'_, PyAny>>,
    device: i32,
) -> PyResult<View> {
    graph::refuse_in_block("zeros()")?;
    let view = empty(shape, dtype, device)?;
    let queue = Queue::private(view.memory.context)?;
    fill::queue(shape.py(), &view, &[0], &queue)?;
    view.memory.produced_by(&queue)?;
    Ok(view)
}

/// A new array in C order with the contents of a host array.
#[pyfunction]
#[pyo3(signature = (array, device = 0))]
pub fn to_device(array: &Bound<'_, PyAny>, device: i32) -> PyResult<View> {
    host::to_new(array, Context::primary(array.py(), device).blame("device")?)
}
