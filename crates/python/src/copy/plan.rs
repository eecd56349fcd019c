//! Turns copies between arrays into calls of the driver.
//!
//! Rows at even distances go to the copy engines. Anything else within one device is a kernel. What is left, between
//! devices or between overlapping parts of one array, goes through a packed array.

use std::sync::Arc;

use gpupool_api::*;
use pyo3::prelude::*;

use super::kernel::Move;
use super::walk::{Rows, Walk};
use crate::device::{Context, cuda};
use crate::dtype::Dtype;
use crate::layout::Layout;
use crate::memory::{Acquaintance, Memory};
use crate::stream::Queue;
use crate::view::View;

/// One side of a copy.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub layout: &'a Layout,
    /// None for the host, whose arrays are always packed.
    pub memory: Option<&'a Arc<Memory>>,
}

impl<'a> From<&'a View> for Side<'a> {
    fn from(view: &'a View) -> Self {
        Self { layout: &view.layout, memory: Some(&view.memory) }
    }
}

impl Side<'_> {
    fn context(&self) -> Option<Context> {
        self.memory.map(|memory| memory.context)
    }

    fn memory_type(&self) -> CUmemorytype {
        if self.memory.is_some() { CU_MEMORYTYPE_UNIFIED } else { CU_MEMORYTYPE_HOST }
    }
}

enum Step {
    /// With the memory types of the target and the source.
    Rows(Rows, [CUmemorytype; 2]),
    /// With a stream of its own, if it runs on another device than the plan's.
    Kernel(Box<Move>, Option<Arc<Queue>>),
}

pub struct Plan {
    pub queue: Arc<Queue>,
    /// All that the steps touch, but for host arrays, which the plan's maker keeps alive.
    pub memories: Vec<Arc<Memory>>,
    steps: Vec<Step>,
    /// Other streams, whose earlier work the steps follow and whose later work follows them.
    joined: Vec<Arc<Queue>>,
    acquaintance: Acquaintance,
}

impl Plan {
    pub fn new(queue: Arc<Queue>) -> Self {
        let (memories, steps, joined, acquaintance) = Default::default();
        Self { queue, memories, steps, joined, acquaintance }
    }

    /// Orders the plan with the default stream of each device that it touches.
    pub fn join_default_streams(&mut self) {
        for queue in self.memories.iter().map(|memory| Queue::legacy(memory.context)) {
            if queue != self.queue && !self.joined.contains(&queue) {
                self.joined.push(queue);
            }
        }
    }

    /// Adds a copy between arrays of one shape, of which at most one is on the host.
    pub fn add(
        &mut self,
        py: Python<'_>,
        target: Side<'_>,
        source: Side<'_>,
        element: Dtype,
    ) -> PyResult<()> {
        if target.layout.size() == 0 {
            return Ok(());
        }
        for memory in target.memory.into_iter().chain(source.memory) {
            if !self.memories.iter().any(|known| Arc::ptr_eq(known, memory)) {
                self.memories.push(memory.clone());
            }
        }
        let walk = Walk::new(target.layout, source.layout, element.itemsize());
        let shared = source.context().filter(|_| source.context() == target.context());
        let overlaps = shared.is_some() && walk.may_overlap();
        if !overlaps && let Some(rows) = walk.rows() {
            if let (Some(to), Some(from)) = (target.context(), source.context()) {
                to.connect(py, from).and_then(|()| from.connect(py, to))?;
            }
            let types = [target.memory_type(), source.memory_type()];
            self.steps.extend(rows.into_iter().map(|rows| Step::Rows(rows, types)));
        } else if !overlaps && let Some(context) = shared {
            let detour =
                (context != self.queue.context).then(|| Queue::private(context)).transpose()?;
            self.steps.push(Step::Kernel(Move::copy(py, context, &walk)?.into(), detour));
        } else {
            let is_packed = source.layout.is_c_contiguous(element.itemsize());
            let context = if is_packed { target.context() } else { source.context() }
                .unwrap_or(self.queue.context);
            let packed =
                View::allocate(py, &source.layout.shape().collect::<Vec<_>>(), element, context)?;
            self.add(py, (&packed).into(), source, element)?;
            self.add(py, target, (&packed).into(), element)?;
        }
        Ok(())
    }

    pub fn submit(&self, py: Python<'_>) -> PyResult<()> {
        self.queue.resubmit(py, &self.acquaintance, &self.memories, || self.run())
    }

    /// The stream's context is current, and the work has been announced.
    pub fn run(&self) -> PyResult<()> {
        self.joined.iter().try_for_each(|other| self.queue.follow(other))?;
        self.steps.iter().try_for_each(|step| match step {
            Step::Rows(rows, types) => copy_rows(rows, *types, self.queue.handle),
            Step::Kernel(launch, None) => launch.launch(self.queue.handle),
            Step::Kernel(launch, Some(detour)) => {
                detour.follow(&self.queue)?;
                detour.context.enter().and_then(|_current| launch.launch(detour.handle))?;
                self.queue.follow(detour)
            }
        })?;
        self.joined.iter().try_for_each(|other| other.follow(&self.queue))
    }
}

/// The rows lie within arrays that a plan, or its maker, keeps alive.
fn copy_rows(rows: &Rows, types: [CUmemorytype; 2], stream: CUstream) -> PyResult<()> {
    let (to, from) = (rows.target as *mut _, rows.source as *const _);
    match (rows.count, types) {
        (1, [CU_MEMORYTYPE_HOST, _]) => {
            cuda!(cuMemcpyDtoHAsync_v2(to, rows.source, rows.width, stream))
        }
        (1, [_, CU_MEMORYTYPE_HOST]) => {
            cuda!(cuMemcpyHtoDAsync_v2(rows.target, from, rows.width, stream))
        }
        (1, _) => cuda!(cuMemcpyDtoDAsync_v2(rows.target, rows.source, rows.width, stream)),
        (count, [target, source]) => {
            let copy = CUDA_MEMCPY2D {
                dstMemoryType: target,
                dstHost: to,
                dstDevice: rows.target,
                dstPitch: rows.target_pitch,
                srcMemoryType: source,
                srcHost: from,
                srcDevice: rows.source,
                srcPitch: rows.source_pitch,
                WidthInBytes: rows.width,
                Height: count,
                ..Default::default()
            };
            cuda!(cuMemcpy2DAsync_v2(&copy, stream))
        }
    }
}
