//! NumPy's basic indexing: integers, slices, None and Ellipsis.

use arrayvec::ArrayVec;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PySlice, PyTuple};

use crate::layout::{Axis, Layout, MOST_AXES};

/// The part of `layout` that `index` selects.
pub fn select(layout: &Layout, index: &Bound<'_, PyAny>) -> PyResult<Layout> {
    match index.cast::<PyTuple>() {
        Ok(terms) => select_by(layout, || terms.iter_borrowed()),
        Err(_) => select_by(layout, || std::iter::once(index.as_borrowed())),
    }
}

fn is_ellipsis(term: &Bound<'_, PyAny>) -> bool {
    // SAFETY: it only gives the singleton's address.
    term.as_ptr() == unsafe { pyo3::ffi::Py_Ellipsis() }
}

fn select_by<'a, 'py: 'a, Terms>(layout: &Layout, terms: impl Fn() -> Terms) -> PyResult<Layout>
where
    Terms: Iterator<Item = Borrowed<'a, 'py, PyAny>>,
{
    let (ndim, indexed) =
        (layout.axes.len(), terms().filter(|term| !term.is_none() && !is_ellipsis(term)).count());
    if indexed > ndim {
        return Err(PyIndexError::new_err(format!(
            "{indexed} indices are too many for a view of {ndim} dimensions"
        )));
    }
    let mut selection = Layout { address: layout.address, axes: ArrayVec::new() };
    let (mut next, mut has_ellipsis) = (0, false);
    for term in terms() {
        if term.is_none() {
            append(&mut selection, &[Axis { len: 1, stride: 0 }])?;
        } else if is_ellipsis(&term) {
            if std::mem::replace(&mut has_ellipsis, true) {
                return Err(PyIndexError::new_err("an index can have only one ellipsis"));
            }
            append(&mut selection, &layout.axes[next..next + ndim - indexed])?;
            next += ndim - indexed;
        } else {
            let axis = layout.axes[next];
            let first = match term.cast::<PySlice>() {
                Ok(slice) => {
                    let (first, kept) = cut(axis, &slice)?;
                    append(&mut selection, &[kept])?;
                    first
                }
                Err(_) => position(&term, axis.len, next)?,
            };
            selection.address = selection.address.wrapping_add_signed(first * axis.stride);
            next += 1;
        }
    }
    append(&mut selection, &layout.axes[next..])?;
    Ok(selection)
}

fn append(layout: &mut Layout, axes: &[Axis]) -> PyResult<()> {
    let refuse = |_| PyIndexError::new_err(format!("a view has at most {MOST_AXES} dimensions"));
    layout.axes.try_extend_from_slice(axes).map_err(refuse)
}

/// The first position that a slice takes, and the axis that it leaves.
fn cut(axis: Axis, slice: &Bound<'_, PySlice>) -> PyResult<(i64, Axis)> {
    let indices = slice.indices(isize::try_from(axis.len)?)?;
    let len = indices.slicelength as i64;
    // A step that is never taken can be of any size.
    let stride = if len > 1 { axis.stride * indices.step as i64 } else { axis.stride };
    Ok((if len > 0 { indices.start as i64 } else { 0 }, Axis { len, stride }))
}

fn position(term: &Bound<'_, PyAny>, len: i64, axis: usize) -> PyResult<i64> {
    // To NumPy a bool is a mask.
    let Some(index) = term.extract::<i64>().ok().filter(|_| !term.is_instance_of::<PyBool>())
    else {
        let term = term.repr()?;
        return Err(PyIndexError::new_err(format!(
            "cannot index a view with {term}: it takes integers within its shape, slices, None and `...`"
        )));
    };
    if !(-len..len).contains(&index) {
        return Err(PyIndexError::new_err(format!(
            "index {index} is out of bounds for axis {axis} with size {len}"
        )));
    }
    Ok(if index < 0 { index + len } else { index })
}
