//! Green contexts: a primary context's memory, modules and events, with streams of its own that run
//! on some of the multiprocessors.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpupool_api::*;
use gpupool_jit::Multiprocessors;
use parking_lot::Mutex;

use crate::context::Context;
use crate::driver::Driver;
use crate::handles::mint;
use crate::stream::{Point, Stream};

/// A green context's `CUcontext` is its own handle plus this, which no minted handle is.
const AS_CONTEXT: usize = 8;

/// What `cuDevResourceGenerateDesc` makes.
pub struct Description {
    pub device: CUdevice,
    pub sm: CUdevSmResource,
    pub multiprocessors: Multiprocessors,
}

pub struct Green {
    pub handle: CUgreenCtx,
    pub context: Arc<Context>,
    pub sm: CUdevSmResource,
    pub multiprocessors: Multiprocessors,
    destroyed: AtomicBool,
    /// What streams that are made later must still wait for.
    awaited: Mutex<Vec<Point>>,
}

impl Green {
    pub fn create(context: &Arc<Context>, description: &Description) -> CUgreenCtx {
        let handle = CUgreenCtx(mint());
        let green = Arc::new(Self {
            handle,
            context: context.clone(),
            sm: description.sm,
            multiprocessors: description.multiprocessors,
            destroyed: AtomicBool::new(false),
            awaited: Mutex::default(),
        });
        context.add_stream(Stream::legacy(context, Some(green.clone())));
        context.driver.greens.insert(handle.0, green);
        handle
    }

    /// Detaches its streams, whose queued work still runs.
    pub fn destroy(&self) {
        self.destroyed.store(true, Ordering::Relaxed);
        self.awaited.lock().clear();
        self.context.tails.lock().remove(&self.handle);
    }

    pub fn is_destroyed(&self) -> bool {
        self.destroyed.load(Ordering::Relaxed)
    }

    pub fn as_context(&self) -> CUcontext {
        CUcontext(self.handle.0 + AS_CONTEXT)
    }

    /// Undoes [`Self::as_context`].
    #[inline]
    pub fn behind(driver: &Driver, handle: CUcontext) -> Option<Arc<Self>> {
        (handle.0 & AS_CONTEXT != 0).then(|| driver.greens.get(handle.0 - AS_CONTEXT).ok())?
    }

    pub fn create_stream(self: &Arc<Self>, flags: CUstream_flags, priority: c_int) -> Arc<Stream> {
        let stream = Stream::create_in(&self.context, Some(self.clone()), flags, priority);
        let awaited = self.awaited.lock().clone();
        awaited
            .into_iter()
            .filter(|point| !point.is_past())
            .for_each(|point| stream.follow(Some(point)));
        stream
    }

    pub fn unfinished(&self) -> Vec<Point> {
        self.context.unfinished(|stream| stream.green_handle() == self.handle)
    }

    /// Makes all later work wait for a point.
    pub fn follow(&self, point: &Point) {
        let mut awaited = self.awaited.lock();
        awaited.retain(|earlier| !earlier.is_past());
        awaited.push(point.clone());
        drop(awaited);
        for stream in self.context.streams_of(self.handle) {
            stream.follow(Some(point.clone()));
        }
    }
}
