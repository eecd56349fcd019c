//! Copies between arrays of any strides, on any devices.

pub mod fill;
pub mod host;
mod kernel;
mod plan;
mod walk;

use pyo3::prelude::*;

use self::plan::Plan;
use crate::device::Context;
use crate::error::{Blame, expected};
use crate::protocol;
use crate::stream::{Queue, Stream};
use crate::view::View;

/// The two sides of a copy, once they are known to match.
fn pair(target: &Bound<'_, PyAny>, source: &Bound<'_, PyAny>) -> PyResult<(View, View)> {
    let target = protocol::import(target).blame("target")?.get().clone();
    let source = protocol::import(source).blame("source")?.get().clone();
    target.check_writable().blame("target")?;
    source
        .check_element(target.element)
        .and_then(|()| source.check_shape(&target.layout))
        .blame("source")?;
    Ok((target, source))
}

fn plan(
    py: Python<'_>,
    pairs: &[(View, View)],
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<Plan> {
    let home = pairs
        .first()
        .map_or_else(|| Context::default(py), |(target, _)| Ok(target.memory.context))?;
    let mut plan = Plan::new(Queue::argument(stream, home)?);
    pairs.iter().try_for_each(|(target, source)| {
        plan.add(py, target.into(), source.into(), target.element)
    })?;
    if stream.is_none() {
        plan.join_default_streams();
    }
    Ok(plan)
}

/// Queue a copy between device arrays of one shape and dtype. They may have any strides and may overlap, and they and
/// the stream may be of any devices.
#[pyfunction]
#[pyo3(signature = (target, source, stream = None))]
pub fn copy(
    target: &Bound<'_, PyAny>,
    source: &Bound<'_, PyAny>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let (py, pair) = (target.py(), pair(target, source)?);
    plan(py, &[pair], stream)?.submit(py)
}

/// Copies that have been planned. Calling it queues them.
#[pyclass(frozen, module = "gpupool")]
pub struct BoundCopy(Plan);

#[pymethods]
impl BoundCopy {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        self.0.submit(py)
    }

    /// The stream that they are queued on.
    #[getter]
    fn stream(&self) -> Stream {
        Stream(self.0.queue.clone())
    }
}

/// Plan the copies of some `(target, source)` pairs once, as `copy` would make them one after another.
#[pyfunction]
#[pyo3(signature = (pairs, stream = None))]
pub fn bind_copy(
    pairs: &Bound<'_, PyAny>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<BoundCopy> {
    let checked = pairs.try_iter().blame("pairs")?.enumerate().map(|(place, item)| {
        let item = item?;
        let sides = item.extract::<(Bound<'_, PyAny>, Bound<'_, PyAny>)>();
        let sides = sides.map_err(|_| expected("a tuple of a target and a source", &item));
        sides
            .and_then(|(target, source)| pair(&target, &source))
            .blame(format_args!("pairs[{place}]"))
    });
    plan(pairs.py(), &checked.collect::<PyResult<Vec<_>>>()?, stream).map(BoundCopy)
}
