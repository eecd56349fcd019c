//! Events.

use std::ffi::c_uint;
use std::sync::Arc;
use std::time::Instant;

use gpupool_api::*;

use super::valid;
use crate::current;
use crate::driver::driver;
use crate::graph::{GRAPHS, Task};
use crate::shared_event::SharedEvent;
use crate::stream::{Event, Point, Stream};

fn event(handle: CUevent) -> CudaResult<Arc<Event>> {
    driver()?.events.get(handle.0)
}

pub unsafe fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> CudaResult<()> {
    let context = current::healthy()?;
    valid(
        !event.is_null()
            && flags & !(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)
                == 0,
    )?;
    let (driver, mut shared) = (context.driver, None);
    if flags & CU_EVENT_INTERPROCESS != 0 {
        valid(flags & CU_EVENT_DISABLE_TIMING != 0)?;
        shared = Some(Arc::new(SharedEvent::create(driver)?));
    }
    let handle = driver.events.add(Event { shared, ..Event::new(context, flags) });
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(event, CUevent(handle)) }
}

pub fn cuEventDestroy_v2(event: CUevent) -> CudaResult<()> {
    let removed = driver()?.events.remove(event.0)?;
    GRAPHS.forget_event(event);
    removed.context.check()
}

pub fn cuEventRecord(event: CUevent, stream: CUstream) -> CudaResult<()> {
    cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_DEFAULT)
}

pub fn cuEventRecordWithFlags(handle: CUevent, stream: CUstream, flags: c_uint) -> CudaResult<()> {
    record(handle, &current::healthy_stream(stream)?, flags)
}

pub(super) fn record(handle: CUevent, stream: &Arc<Stream>, flags: c_uint) -> CudaResult<()> {
    let event = event(handle)?;
    if event.context.id != stream.context.id {
        return Err(CudaError::INVALID_HANDLE);
    }
    let is_captured = GRAPHS.record((stream, handle, flags), || Task::Record(handle).of(stream))?;
    if is_captured { Ok(()) } else { event.record(stream) }
}

pub fn cuEventQuery(handle: CUevent) -> CudaResult<()> {
    let event = event(handle)?;
    let done = match &event.shared {
        Some(shared) => {
            event.context.driver.release_work();
            shared.poll(shared.recordings().latest())?
        }
        None => Point::query(event.point().as_slice()),
    };
    event.context.check()?;
    if done { Ok(()) } else { Err(CudaError::NOT_READY) }
}

pub fn cuEventSynchronize(handle: CUevent) -> CudaResult<()> {
    let event = event(handle)?;
    let point = event.point();
    event.shared.iter().try_for_each(|shared| shared.wait(&event.context))?;
    if let Some(point) = point {
        point.wait(event.flags & CU_EVENT_BLOCKING_SYNC == 0);
    }
    event.context.check()
}

/// When a recorded event with timing was reached, if it has been.
fn time(event: &Event) -> CudaResult<Option<Instant>> {
    event.context.check()?;
    let time = event.latest.lock().as_ref().and_then(|record| record.time.clone());
    let time = time.ok_or(CudaError::INVALID_HANDLE)?.get().copied();
    event.point().iter().filter(|_| time.is_some()).for_each(Point::learn);
    Ok(time)
}

pub unsafe fn cuEventElapsedTime_v2(
    milliseconds: *mut f32,
    start: CUevent,
    end: CUevent,
) -> CudaResult<()> {
    let (start, end) = (event(start)?, event(end)?);
    ffi::require(milliseconds)?;
    if start.context.id != end.context.id {
        return Err(CudaError::INVALID_HANDLE);
    }
    let (start, end) = time(&start)?.zip(time(&end)?).ok_or(CudaError::NOT_READY)?;
    let seconds = end.saturating_duration_since(start).as_secs_f32()
        - start.saturating_duration_since(end).as_secs_f32();
    // SAFETY: the caller's pointer.
    unsafe { ffi::put(milliseconds, seconds * 1e3) }
}
