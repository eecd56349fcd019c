//! This process's view of its lease: the devices, and a connection to each part's node.

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpupool_api::export::say_once;
use gpupool_wire::Ticket;
use gpupool_wire::watch::{Sight, Watcher};

use crate::export::{Error, Result};

/// A device's handle is this plus its index.
const FIRST_HANDLE: usize = 0x6770_0000;
/// Tools ask for dozens of readings in a row, and one answer of the node has them all.
const REUSE: Duration = Duration::from_millis(50);
/// How long a node that failed to answer is left alone, so that each of those calls does not wait for it in turn.
const RESPITE: Duration = Duration::from_secs(2);

/// How many `nvmlInit` calls no `nvmlShutdown` has undone.
static OPEN: AtomicUsize = AtomicUsize::new(0);
/// Null, or leaked. It has no lock, because a forked child must be able to replace it.
static SESSION: AtomicPtr<Session> = AtomicPtr::new(std::ptr::null_mut());

pub struct Session {
    owner: u32,
    pub ticket: Ticket,
    /// One for each part.
    lines: Vec<Mutex<Option<Line>>>,
}

struct Line {
    watcher: Watcher,
    latest: Option<(usize, Instant, Sight)>,
    failed: Option<Instant>,
}

pub fn open() -> Result<()> {
    if latest().is_none() {
        let outside =
            "this libnvidia-ml.so.1 is gpupool's, and has no devices outside `gpupool run`";
        let ticket = Ticket::from_env().map_err(|cause| cause.to_string());
        let ticket = ticket.and_then(|ticket| ticket.ok_or_else(|| outside.into()));
        publish(ticket.inspect_err(|why| say_once(why)).map_err(|_| Error::DriverNotLoaded)?);
    }
    OPEN.fetch_add(1, Ordering::SeqCst);
    Ok(())
}

pub fn close() -> Result<()> {
    let session = session()?;
    let before = OPEN.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |open| open.checked_sub(1));
    if before.map_err(|_| Error::Uninitialized)? == 1 {
        (0..session.lines.len()).for_each(|part| *session.line(part) = None);
    }
    Ok(())
}

/// NVML goes on working after `fork`, so a child gets connections of its own and never touches its parent's.
pub fn session() -> Result<&'static Session> {
    let session =
        latest().filter(|_| OPEN.load(Ordering::SeqCst) > 0).ok_or(Error::Uninitialized)?;
    Ok(if session.owner == std::process::id() { session } else { publish(session.ticket.clone()) })
}

fn latest() -> Option<&'static Session> {
    // SAFETY: sessions are never freed.
    unsafe { SESSION.load(Ordering::Acquire).as_ref() }
}

/// If two threads race here, each uses its own session once, which does no harm.
fn publish(ticket: Ticket) -> &'static Session {
    let lines = ticket.parts().iter().map(|_| Mutex::new(None)).collect();
    let session: &Session =
        Box::leak(Box::new(Session { owner: std::process::id(), ticket, lines }));
    SESSION.store(std::ptr::from_ref(session).cast_mut(), Ordering::Release);
    session
}

impl Session {
    /// In the order in which CUDA numbers them when `CUDA_VISIBLE_DEVICES` is not set.
    pub fn devices(&'static self) -> impl Iterator<Item = Device> {
        let parts = self.ticket.parts().iter().enumerate();
        let places = parts.flat_map(|(part, it)| (0..it.devices.len()).map(move |at| (part, at)));
        let places =
            places.filter(|&(part, at)| self.ticket.grants(&self.ticket.parts()[part].devices[at]));
        places.enumerate().map(move |(index, (part, position))| Device {
            session: self,
            index,
            part,
            position,
        })
    }

    fn line(&self, part: usize) -> MutexGuard<'_, Option<Line>> {
        self.lines[part].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy)]
pub struct Device {
    session: &'static Session,
    pub index: usize,
    pub part: usize,
    /// Within the part.
    position: usize,
}

impl Device {
    pub fn by_index(index: usize) -> Result<Self> {
        session()?.devices().nth(index).ok_or(Error::InvalidArgument)
    }

    pub fn by_handle(handle: usize) -> Result<Self> {
        Self::by_index(handle.wrapping_sub(FIRST_HANDLE))
    }

    pub fn handle(self) -> usize {
        FIRST_HANDLE + self.index
    }

    pub fn uuid(self) -> [u8; 16] {
        self.session.ticket.parts()[self.part].devices[self.position]
    }

    /// The node's latest sample.
    pub fn sight(self) -> Result<Sight> {
        self.look(false)
    }

    /// A sample taken after this call began, for figures that a program compares before and after its work.
    pub fn fresh_sight(self) -> Result<Sight> {
        self.look(true)
    }

    fn look(self, fresh: bool) -> Result<Sight> {
        let (ticket, mut line) = (&self.session.ticket, self.session.line(self.part));
        let line = line.get_or_insert_with(|| Line {
            watcher: Watcher::new(ticket.parts()[self.part].clone(), ticket.timeout()),
            latest: None,
            failed: None,
        });
        if line.failed.is_some_and(|when| when.elapsed() < RESPITE) {
            return Err(Error::GpuIsLost);
        }
        if let Some((position, when, sight)) = &line.latest
            && (*position == self.position && when.elapsed() < REUSE && !fresh)
        {
            return Ok(sight.clone());
        }
        let sight = line.watcher.device(self.position, fresh).map_err(|error| {
            say_once(&format!("NVML cannot read the lease's devices: {error}"));
            line.failed = Some(Instant::now());
            Error::GpuIsLost
        })?;
        line.latest = Some((self.position, Instant::now(), sight.clone()));
        Ok(sight)
    }
}
