//! Runs the math library's native code in a stream, and lets it reach only what a kernel could.

mod interface;

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use gpupool_api::launch::Shape;
use gpupool_api::*;
use gpupool_jit::Access;
use parking_lot::Mutex;

use self::interface::{Door, Queue, Reach};
use crate::check::{Footprint, Use};
use crate::context::Context;
use crate::current;
use crate::graph::{Task, capture};
use crate::memory::Hold;
use crate::stream::Stream;
use crate::work::Work;

pub struct Routine(interface::Routine);

// SAFETY: the interface lets any thread run and release a routine.
unsafe impl Send for Routine {}
// SAFETY: the same.
unsafe impl Sync for Routine {}

/// One run of a routine.
struct Visit<'a> {
    name: &'a str,
    context: &'a Context,
    reached: Mutex<(Vec<Hold>, Footprint)>,
    /// The context is stopped only after the run, since that moves streams on.
    fault: OnceLock<(CudaError, String)>,
}

const _: Queue = gpupoolSoftQueue;

/// # Safety
/// The routine is as its type says.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpupoolSoftQueue(stream: CUstream, routine: interface::Routine) -> CUresult {
    let routine = Arc::new(Routine(routine));
    export::guard(|| {
        let stream = current::healthy_stream(stream.or(CUstream::LEGACY))?;
        if !capture(&stream, || Task::Routine(routine.clone()))? {
            stream.submit(Work::Routine(routine));
        }
        Ok(())
    })
}

impl Drop for Routine {
    fn drop(&mut self) {
        // SAFETY: nothing can run it any more.
        unsafe { (self.0.release)(self.0.data) };
    }
}

impl Routine {
    pub fn name(&self) -> &str {
        // SAFETY: as the interface says.
        unsafe {
            str::from_utf8_unchecked(std::slice::from_raw_parts(self.0.name, self.0.name_len))
        }
    }

    pub fn run(&self, stream: &Stream) {
        unsafe extern "C" fn reach(visit: *const c_void, reach: &Reach) -> CUresult {
            // SAFETY: the visit below, which outlasts the run.
            export::guard(|| unsafe { &*visit.cast::<Visit<'_>>() }.reach(*reach))
        }
        let (context, name, multiprocessors) =
            (&*stream.context, self.name(), stream.multiprocessors());
        context.driver.watch.rouse(context.driver);
        // For the device's readings, it fills every multiprocessor.
        let shape =
            Shape { grid: [multiprocessors, 1, 1], block: [1024, 1, 1], dynamic_shared_bytes: 0 };
        let running = context.device.pacer.begin(&shape, 1, multiprocessors);
        let (settled, visit) = (
            context.driver.moving.read(),
            Visit { name, context, reached: Mutex::default(), fault: OnceLock::new() },
        );
        // SAFETY: the routine with its own data, and a door that stays open for the call.
        let code =
            unsafe { (self.0.run)(self.0.data, Door { state: (&raw const visit).cast(), reach }) };
        drop((settled, running));
        let (holds, footprint) = visit.reached.into_inner();
        drop(holds);
        stream.trace(footprint);
        let failure =
            || CudaError::check(code).err().map(|error| (error, format!("{name} failed")));
        if let Some((error, cause)) = visit.fault.into_inner().or_else(failure) {
            context.stop(error, Some(&cause));
        }
        context.driver.words.ring_after_kernel();
    }
}

impl Visit<'_> {
    fn reach(
        &self,
        Reach { start, len, alignment, is_written, is_dense }: Reach,
    ) -> CudaResult<()> {
        let Self { name, context, .. } = *self;
        context.check()?;
        if len == 0 {
            return Ok(());
        }
        let (map, (holds, footprint)) = (context.driver.memory.read(), &mut *self.reached.lock());
        let need = if is_written { Access::ReadWrite } else { Access::Read };
        let (error, what) = if !map.hold_for_kernel((start, len), need, context.handle, holds) {
            (CudaError::ILLEGAL_ADDRESS, "illegal")
        } else if !start.is_multiple_of(alignment.into()) {
            (CudaError::MISALIGNED_ADDRESS, "misaligned")
        } else {
            if is_dense && context.driver.check.is_some() {
                footprint.add(if is_written { Use::Write } else { Use::Read }, start..start + len);
            }
            return Ok(());
        };
        let cause = format!("{what} address in {name}: {len} bytes at {start:#x}");
        if let Some(check) = context.driver.check {
            let finding =
                map.trespass(start, len).map_or(cause.clone(), |it| format!("{it}: {cause}"));
            check.report(name.into(), &finding);
        }
        _ = self.fault.set((error, cause));
        Err(error)
    }
}
