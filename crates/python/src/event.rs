//! Events.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpupool_api::{
    CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING, CUevent, CudaError as Code, CudaResult,
};
use pyo3::prelude::*;

use crate::device::{Context, cuda, try_cuda};
use crate::error::{Blame, driver_failure, wrong_value};
use crate::stream::Queue;
use crate::wait;

/// An event of the driver's.
pub struct Marker {
    pub handle: CUevent,
    context: Context,
}

impl Marker {
    fn new(context: Context, flags: u32) -> PyResult<Self> {
        let (_current, mut handle) = (context.enter()?, CUevent::NULL);
        cuda!(cuEventCreate(&mut handle, flags))?;
        Ok(Self { handle, context })
    }

    /// Marks the present end of a stream.
    pub fn after(queue: &Queue) -> PyResult<Self> {
        let _current = queue.context.enter()?;
        let marker = Self::new(queue.context, CU_EVENT_DISABLE_TIMING)?;
        cuda!(cuEventRecord(marker.handle, queue.handle))?;
        Ok(marker)
    }

    pub fn query(&self) -> PyResult<bool> {
        let _current = self.context.enter()?;
        completion("cuEventQuery", try_cuda!(cuEventQuery(self.handle)))
    }

    pub fn synchronize(&self) -> PyResult<()> {
        let _current = self.context.enter()?;
        cuda!(cuEventSynchronize(self.handle))
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        _ = try_cuda!(cuEventDestroy_v2(self.handle));
    }
}

/// The answer to a query.
pub fn completion(call: &str, result: CudaResult<()>) -> PyResult<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(Code::NOT_READY) => Ok(false),
        Err(code) => Err(driver_failure(call, code)),
    }
}

/// A point in a stream's work, for which other streams or the host can wait.
#[pyclass(frozen, module = "gpupool")]
pub struct Event {
    pub marker: Arc<Marker>,
    timing: bool,
    is_recorded: AtomicBool,
}

#[pymethods]
impl Event {
    #[new]
    #[pyo3(signature = (device = 0, *, timing = false))]
    fn new(py: Python<'_>, device: i32, timing: bool) -> PyResult<Self> {
        let flags = if timing { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        let marker = Marker::new(Context::primary(py, device).blame("device")?, flags)?;
        Ok(Self { marker: marker.into(), timing, is_recorded: false.into() })
    }

    /// The device on whose streams it can be recorded.
    #[getter]
    fn device(&self) -> i32 {
        self.marker.context.device
    }

    /// Move the event to the present end of a stream.
    #[pyo3(signature = (stream = None))]
    fn record(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let queue = Queue::on(stream, self.marker.context, "the event")?;
        queue.submit(py, [], || cuda!(cuEventRecord(self.marker.handle, queue.handle)))?;
        self.is_recorded.store(true, Relaxed);
        Ok(())
    }

    /// Whether the work before it has finished.
    fn query(&self, py: Python<'_>) -> PyResult<bool> {
        if !self.marker.query()? {
            return Ok(false);
        }
        wait::settle(py).map(|()| true)
    }

    /// Wait on the host until the work before it has finished.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let marker = self.marker.clone();
        wait::for_device(py, self.marker.query()?, move || marker.synchronize())
    }

    /// Wait for both events, and give the device's time from `start` to this one. Both need `timing=True`.
    fn seconds_since(&self, py: Python<'_>, start: &Self) -> PyResult<f64> {
        for (name, event) in [("start", start), ("this event", self)] {
            if !event.timing || !event.is_recorded.load(Relaxed) || event.device() != self.device()
            {
                let device = self.device();
                return Err(wrong_value(format!(
                    "{name} must be made with timing=True and recorded on device {device}"
                )));
            }
            event.synchronize(py)?;
        }
        let mut milliseconds = 0.0;
        py.detach(|| {
            let _current = self.marker.context.enter()?;
            cuda!(cuEventElapsedTime(&mut milliseconds, start.marker.handle, self.marker.handle))
        })?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}
