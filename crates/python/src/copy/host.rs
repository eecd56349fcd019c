//! Copies between views and NumPy arrays.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::plan::{Plan, Side};
use crate::communicator::group::refuse_in_group;
use crate::device::Context;
use crate::dtype::{Dtype, Kind};
use crate::error::{Blame, wrong_type, wrong_value};
use crate::layout::Layout;
use crate::protocol::Residence;
use crate::stream::Queue;
use crate::view::View;
use crate::{graph, wait};

/// A NumPy array in C order.
struct HostArray<'py> {
    object: Bound<'py, PyAny>,
    layout: Layout,
    element: Dtype,
}

impl<'py> HostArray<'py> {
    fn new(object: Bound<'py, PyAny>) -> PyResult<Self> {
        let element = Dtype::from_python(&object.getattr("dtype")?)?;
        let address =
            object.getattr("__array_interface__")?.get_item("data")?.get_item(0)?.extract()?;
        let shape: Vec<i64> = object.getattr("shape")?.extract()?;
        let layout = Layout::packed(address, &shape, element.itemsize()).map_err(wrong_value)?;
        Ok(Self { object, layout, element })
    }

    /// The contents of `array`, in memory that the driver has read when an upload returns. What has no dtype of its
    /// own, such as a list, gets `element`, unless that would drop its fractions.
    fn source(array: &Bound<'py, PyAny>, element: Option<Dtype>) -> PyResult<Self> {
        let py = array.py();
        if array.is_instance_of::<View>() {
            return Err(wrong_type("it is a device array; copy it with gpupool.copy()"));
        }
        if array.hasattr("mask")? && array.hasattr("fill_value")? {
            return Err(wrong_type("masked arrays are not supported"));
        }
        let numpy = py.import("numpy")?;
        let mut element = if array.hasattr("dtype")? { None } else { element };
        if element.is_some_and(|it| matches!(it.kind, Kind::Bool | Kind::Int | Kind::Uint)) {
            let own = numpy.call_method1("asarray", (array,))?;
            let is_inexact = own.getattr("dtype")?.getattr("kind")?.eq("f")?;
            // NumPy also makes floats of no numbers at all, and of integers that no one type holds.
            if is_inexact && own.rem(1)?.call_method0("any")?.is_truthy()? {
                element = None;
            }
        }
        let dtype = element.map(|element| element.to_numpy(py)).transpose()?;
        let order = [("order", "C")].into_py_dict(py)?;
        let host = Self::new(numpy.call_method("asarray", (array, dtype), Some(&order))?)?;
        // Pinned memory would be read only when the stream gets there.
        let is_pinned = Residence::of(host.layout.address)?.memory_type != 0;
        if is_pinned { Self::new(host.object.call_method0("copy")?) } else { Ok(host) }
    }

    fn side(&self) -> Side<'_> {
        Side { layout: &self.layout, memory: None }
    }

    /// Runs a plan that uses this array. A copy of ordinary memory may block until the stream gets there.
    fn transfer(&self, plan: Plan, until_done: bool) -> PyResult<()> {
        let (py, submission) = (self.object.py(), plan.queue.announce(&plan.memories)?);
        let array = self.object.clone().unbind();
        // They come back, so that they are dropped by a thread that is attached to Python.
        wait::interruptible(py, move || {
            let _current = plan.queue.context.enter()?;
            plan.run()?;
            // A download to ordinary memory has usually finished, but CUDA does not promise it.
            if until_done && !plan.queue.query()? {
                plan.queue.synchronize()?;
            }
            drop(submission);
            Ok((plan, array))
        })?;
        if until_done { wait::settle(py) } else { Ok(()) }
    }
}

/// The stream for a transfer. The default one follows all other work on the view.
fn queue_for(view: &View, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Arc<Queue>> {
    let queue = Queue::on(stream, view.memory.context, "the view")?;
    if stream.is_none() {
        view.memory.hand_to(&queue)?;
    }
    Ok(queue)
}

pub fn download<'py>(
    py: Python<'py>,
    view: &View,
    stream: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    graph::refuse_in_block("to_host()")?;
    refuse_in_group("to_host()")?;
    let host = HostArray::new(
        py.import("numpy")?.call_method1("empty", (view.shape(py)?, view.element.to_numpy(py)?))?,
    )?;
    let mut plan = Plan::new(queue_for(view, stream)?);
    plan.add(py, host.side(), view.into(), view.element)?;
    host.transfer(plan, true)?;
    Ok(host.object)
}

pub fn upload(
    view: &View,
    array: &Bound<'_, PyAny>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    graph::refuse_in_block("copy_from_host()")?;
    let host = HostArray::source(array, Some(view.element)).blame("array")?;
    let given = View { layout: host.layout.clone(), element: host.element, ..view.clone() };
    given
        .check_element(view.element)
        .and_then(|()| given.check_shape(&view.layout))
        .blame("array")?;
    let mut plan = Plan::new(queue_for(view, stream)?);
    plan.add(array.py(), view.into(), host.side(), view.element)?;
    host.transfer(plan, stream.is_none())
}

pub fn to_new(array: &Bound<'_, PyAny>, context: Context) -> PyResult<View> {
    graph::refuse_in_block("to_device()")?;
    let host = HostArray::source(array, None).blame("array")?;
    let view = View::allocate(
        array.py(),
        &host.layout.shape().collect::<Vec<_>>(),
        host.element,
        context,
    )?;
    let queue = Queue::private(context)?;
    let mut plan = Plan::new(queue.clone());
    plan.add(array.py(), (&view).into(), host.side(), view.element)?;
    host.transfer(plan, false)?;
    view.memory.produced_by(&queue)?;
    Ok(view)
}
