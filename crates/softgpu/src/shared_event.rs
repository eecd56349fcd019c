//! An event that several processes record and wait for.

use std::sync::Arc;
use std::time::Instant;

use gpupool_api::CudaResult;
use gpupool_api::recordings::Recordings;

use crate::bell::Channels;
use crate::context::Context;
use crate::driver::Driver;
use crate::pages::{Pages, page_size, pointer};
use crate::share::{Content, SharedFile};
use crate::stream::Stream;
use crate::words::Word;
use crate::work::Work;

const BYTES: u64 = size_of::<Recordings>() as u64;

pub struct SharedEvent {
    pages: Pages,
    pub channel: Channels,
    /// Only in the process that made it.
    pub file: Option<SharedFile>,
}

impl SharedEvent {
    pub fn create(driver: &Driver) -> CudaResult<Self> {
        let sizes = (BYTES, BYTES.next_multiple_of(page_size()));
        let file = SharedFile::create(driver, Content::Event, None, sizes)?;
        Ok(Self { pages: file.map(1)?, channel: driver.words.channel, file: Some(file) })
    }

    pub fn open(driver: &Driver, handle: &[u8; 64]) -> CudaResult<Self> {
        let file = SharedFile::open(driver, handle, Content::Event)?;
        if file.label.bytes != BYTES {
            return Err(gpupool_api::CudaError::INVALID_HANDLE);
        }
        Ok(Self { pages: file.map(1)?, channel: file.label.foreign().channel, file: None })
    }

    pub fn recordings(&self) -> &Recordings {
        // SAFETY: the pages are that long and last as long as `self`, and any bits are valid.
        unsafe { &*pointer(self.pages.start).cast() }
    }

    /// Makes the end of a stream's work the latest recording.
    pub fn record(self: &Arc<Self>, stream: &Arc<Stream>) -> CudaResult<()> {
        let (number, own) = (self.recordings().begin()?, self.clone());
        let context = stream.context.clone();
        stream.submit(Work::Chore(Box::new(move || {
            let end =
                if context.check().is_ok() { Recordings::complete } else { Recordings::abandon };
            end(own.recordings(), number);
            context.driver.words.bell.ring(own.channel);
        })));
        Ok(())
    }

    /// Makes a stream's later work wait for the latest recording.
    pub fn hold(self: &Arc<Self>, stream: &Arc<Stream>) {
        stream.submit(Work::Word(Word::Event(self.clone(), self.recordings().latest())));
    }

    pub fn poll(&self, number: u64) -> CudaResult<bool> {
        self.recordings().poll(number, has_ended)
    }

    /// Waits for the latest recording.
    pub fn wait(&self, context: &Context) -> CudaResult<()> {
        context.driver.release_work();
        let (number, start) = (self.recordings().latest(), Instant::now());
        loop {
            let listener = context.driver.words.bell.listen(self.channel);
            if self.poll(number)? || context.check().is_err() {
                return Ok(());
            }
            listener.sleep(start.elapsed());
        }
    }
}

/// Its parent may be the one that asks, and so may not have reaped it.
fn has_ended(process: u32) -> bool {
    match std::fs::read_to_string(format!("/proc/{process}/stat")) {
        Ok(stat) => stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['Z', 'X'])),
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    }
}
