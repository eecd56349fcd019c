//! Setting every element of a view.

use std::sync::Arc;

use pyo3::prelude::*;

use super::kernel::Move;
use super::walk::Walk;
use crate::device::cuda;
use crate::stream::Queue;
use crate::view::View;

/// `parts` has the bits of each part of an element.
pub fn queue(py: Python<'_>, view: &View, parts: &[u64], queue: &Arc<Queue>) -> PyResult<()> {
    if view.size() == 0 {
        return Ok(());
    }
    let rows = Walk::new(&view.layout, &view.layout, view.itemsize()).rows();
    if let Some(rows) = rows.filter(|_| parts.iter().all(|&bits| bits == 0)) {
        return queue.submit(py, [&view.memory], || {
            rows.iter().try_for_each(|rows| match rows.count {
                1 => cuda!(cuMemsetD8Async(rows.target, 0, rows.width, queue.handle)),
                count => cuda!(cuMemsetD2D8Async(
                    rows.target,
                    rows.target_pitch,
                    0,
                    rows.width,
                    count,
                    queue.handle
                )),
            })
        });
    }
    let (unit, mut layout) = (view.element.part().itemsize(), view.layout.clone());
    for place in 0..view.itemsize() / unit {
        let bits = parts.get(usize::try_from(place)?).copied().unwrap_or(0);
        let launch = Move::fill(py, queue.context, &Walk::new(&layout, &layout, unit), unit, bits)?;
        queue.submit(py, [&view.memory], || launch.launch(queue.handle))?;
        layout.address = layout.address.wrapping_add_signed(unit);
    }
    Ok(())
}
