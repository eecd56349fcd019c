//! The CUDA Array Interface, up to version 3.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::Description;
use crate::dtype::Dtype;
use crate::error::{Blame, expected, wrong_type, wrong_value};
use crate::layout::Layout;
use crate::stream::Queue;
use crate::view::View;

const VERSION: i32 = 3;

struct Entries<'a, 'py>(&'a Bound<'py, PyDict>);

impl<'py> Entries<'_, 'py> {
    fn optional<T: FromPyObjectOwned<'py>>(&self, key: &str) -> PyResult<Option<T>> {
        let entry = self.0.get_item(key)?.filter(|entry| !entry.is_none());
        let value = entry.map(|entry| entry.extract().map_err(Into::into)).transpose();
        value.blame(format_args!("`{key}` of its __cuda_array_interface__"))
    }

    fn required<T: FromPyObjectOwned<'py>>(&self, key: &str) -> PyResult<T> {
        self.optional(key)?
            .ok_or_else(|| wrong_value(format!("its __cuda_array_interface__ has no `{key}`")))
    }
}

pub fn import(array: &Bound<'_, PyAny>, interface: &Bound<'_, PyAny>) -> PyResult<View> {
    let entries = Entries(
        interface.cast().map_err(|_| expected("a dict as __cuda_array_interface__", interface))?,
    );
    if entries.optional::<Bound<'_, PyAny>>("mask")?.is_some() {
        return Err(wrong_type("masked arrays are not supported"));
    }
    let element = Dtype::from_typestr(&entries.required::<String>("typestr")?)?;
    let (address, readonly): (u64, Bound<'_, PyAny>) = entries.required("data")?;
    let shape: Vec<i64> = entries.required("shape")?;
    let mut layout = Layout::packed(address, &shape, element.itemsize()).map_err(wrong_value)?;
    if let Some(strides) = entries.optional::<Vec<i64>>("strides")? {
        layout = layout.with_strides(&strides).map_err(wrong_value)?;
    }
    let description = Description { layout, element, readonly: readonly.is_truthy()? };
    let view = description.into_view(array.py(), Box::new(array.clone().unbind()), None)?;
    // Numba names no stream for an array whose work is on the legacy one.
    let stream = entries.optional("stream")?.unwrap_or(0);
    view.memory.produced_by(&*Queue::foreign(stream, None, view.memory.context)?)?;
    Ok(view)
}

pub fn export<'py>(py: Python<'py>, view: &View) -> PyResult<Bound<'py, PyDict>> {
    let entries = PyDict::new(py);
    entries.set_item("version", VERSION)?;
    entries.set_item("shape", view.shape(py)?)?;
    entries.set_item("typestr", view.element.typestr())?;
    entries.set_item(
        "data",
        (if view.size() == 0 { 0 } else { view.layout.address }, view.readonly),
    )?;
    entries
        .set_item("strides", if view.c_contiguous() { None } else { Some(view.strides(py)?) })?;
    entries.set_item("stream", view.memory.outlet()?.map(|stream| stream.0))?;
    Ok(entries)
}
