//! The process's one session with its workers, from `cuInit` to exit or `fork`.

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering};

use gpupool_api::*;
use gpupool_wire::session::lane::MAX_LANES;
use gpupool_wire::session::question::Describe;
use gpupool_wire::session::{Crew, Request};
use gpupool_wire::{MAX_PARTS, Ticket};

use crate::code::Code;
use crate::connection::LOST;
use crate::context::Contexts;
use crate::device::Device;
use crate::event::Event;
use crate::green::Green;
use crate::handles::Handles;
use crate::memory::Memory;
use crate::observer::{self, Awaited};
use crate::part::Part;
use crate::stream::Stream;

pub struct Session {
    /// Those that have one of [`Self::devices`]. There is at least one.
    pub parts: Vec<&'static Part>,
    lost: AtomicBool,
    pub crew: Crew,
    /// By the program's ordinal. Any past `shown` are hidden, and serve only to map other processes' memory.
    devices: OnceLock<Vec<Device>>,
    shown: usize,
    pub contexts: Contexts,
    pub greens: Handles<Green>,
    /// Destroyed streams stay here until their work is done.
    pub streams: Handles<Stream>,
    pub events: Handles<Event>,
    pub code: Code,
    pub memory: Memory,
}

static SESSION: OnceLock<CudaResult<&'static Session>> = OnceLock::new();
/// The process that called `cuInit` first, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);
static FORKED: AtomicBool = AtomicBool::new(false);
/// The descriptors that a forked child closes, and -1 in the slots that are free.
static DESCRIPTORS: [AtomicI32; MAX_DESCRIPTORS] = [const { AtomicI32::new(-1) }; MAX_DESCRIPTORS];
/// A part has a link of up to three, and its lanes.
const MAX_DESCRIPTORS: usize = MAX_PARTS * (3 + MAX_LANES);

/// The session, once `cuInit` has succeeded in this very process.
#[inline]
pub fn session() -> CudaResult<&'static Session> {
    match SESSION.get() {
        Some(Ok(session)) if !FORKED.load(Ordering::Relaxed) => session.check().map(|()| *session),
        _ => Err(CudaError::NOT_INITIALIZED),
    }
}

pub fn initialise() -> CudaResult<()> {
    let process = std::process::id();
    match OWNER.compare_exchange(0, process, Ordering::SeqCst, Ordering::SeqCst) {
        Err(owner) if owner != process => Err(CudaError::NOT_INITIALIZED),
        _ => SESSION.get_or_init(start).and_then(|session| session.check()),
    }
}

pub fn ticket() -> CudaResult<Ticket> {
    let cause = match Ticket::from_env() {
        Ok(Some(ticket)) => return Ok(ticket),
        Ok(None) => {
            "this libcuda.so.1 is gpupool's, and has no devices outside `gpupool run`".to_owned()
        }
        Err(cause) => cause.to_string(),
    };
    export::say_once(&cause);
    Err(CudaError::NO_DEVICE)
}

fn start() -> CudaResult<&'static Session> {
    let ticket = ticket()?;
    let places = ticket.parts().iter().enumerate();
    let places = Vec::from_iter(
        places.flat_map(|(index, part)| part.devices.iter().map(move |uuid| (index, *uuid))),
    );
    let granted = Vec::from_iter(places.iter().filter(|place| ticket.grants(&place.1)));
    let visible = visible::from_env(&Vec::from_iter(granted.iter().map(|place| place.1)));
    if visible.is_empty() {
        return Err(CudaError::NO_DEVICE);
    }
    // SAFETY: the handler does only what a child of a threaded process may, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(disown)) };
    let mut visible = Vec::from_iter(visible.into_iter().map(|device| *granted[device]));
    let shown = visible.len();
    if ticket.reaches_hidden_parts {
        let is_hidden = |part| visible.iter().all(|place| place.0 != part);
        let hidden = Vec::from_iter(places.into_iter().filter(|place| is_hidden(place.0)));
        visible.extend(hidden);
    }
    let mut parts: Vec<&Part> = Vec::new();
    for index in 0..ticket.parts().len() {
        let ordinals =
            Vec::from_iter((0..visible.len()).filter(|&ordinal| visible[ordinal].0 == index));
        if !ordinals.is_empty() {
            let attached = Part::attach(&ticket, index, &ordinals);
            parts.push(
                attached.inspect_err(|_| parts.iter().for_each(|part| part.connection.close()))?,
            );
        }
    }
    observer::holder();

    let session = &*Box::leak(Box::new(Session {
        parts,
        lost: false.into(),
        crew: Crew::default(),
        devices: OnceLock::new(),
        shown,
        contexts: Contexts::default(),
        greens: Handles::default(),
        streams: Handles::default(),
        events: Handles::default(),
        code: Code::default(),
        memory: Memory::new(),
    }));
    session.parts.iter().for_each(|part| _ = part.session.set(session));
    session.meet_devices(&ticket, &visible).map(|()| session).inspect_err(|_| session.close())
}

pub fn close_after_fork(descriptors: impl IntoIterator<Item = RawFd>) {
    for descriptor in descriptors {
        DESCRIPTORS.iter().any(|slot| {
            slot.compare_exchange(-1, descriptor, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        });
    }
}

/// Runs in a forked child. Closing its copies lets the worker see the parent's end, and says nothing to it.
extern "C" fn disown() {
    if !FORKED.swap(true, Ordering::Relaxed) {
        for descriptor in DESCRIPTORS
            .iter()
            .map(|slot| slot.load(Ordering::Relaxed))
            .filter(|&descriptor| descriptor >= 0)
        {
            // SAFETY: the session owns the descriptor, and is never used or dropped in this process.
            unsafe { libc::close(descriptor) };
        }
    }
}

impl Session {
    /// `visible` has each device's part, by its index in the ticket, and its UUID.
    fn meet_devices(
        &'static self,
        ticket: &Ticket,
        visible: &[(usize, [u8; 16])],
    ) -> CudaResult<()> {
        let mut asked = Vec::new();
        for &part in &self.parts {
            part.start_threads()?;
            if !ticket.observation.added_rtt.is_zero() {
                part.send(None, &Request::Delay(ticket.observation.added_rtt))?;
            }
            asked.push((part, part.put(Describe {})?));
        }
        let own_cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut devices = Vec::new();
        for (part, asked) in asked {
            let (described, cores) = observer::blocked(Awaited::Answer, || asked.answer())?;
            part.lanes.wanted.get_or_init(|| cores.min(own_cores));
            for (ordinal, (_, uuid)) in
                visible.iter().enumerate().filter(|(_, place)| place.0 == part.index)
            {
                let found = described.iter().zip(0..).find(|(device, _)| device.uuid == *uuid);
                let (facts, number) = found.ok_or_else(|| {
                    part.lose(&format!(
                        "the node's driver does not show {}",
                        visible::spell_uuid(uuid)
                    ))
                })?;
                devices.push((ordinal, Device::new(part, number, facts.clone())));
            }
        }
        devices.sort_by_key(|(ordinal, _)| *ordinal);
        self.devices.get_or_init(|| devices.into_iter().map(|(_, device)| device).collect());
        self.agree_on_addresses()
    }

    #[inline]
    pub fn only_part(&self) -> Option<&'static Part> {
        if let [only] = self.parts[..] { Some(only) } else { None }
    }

    #[inline]
    pub fn check(&self) -> CudaResult<()> {
        if self.lost.load(Ordering::Acquire) { Err(LOST) } else { Ok(()) }
    }

    fn close(&self) {
        self.lost.store(true, Ordering::Release);
        self.parts.iter().for_each(|part| part.connection.close());
    }

    /// Closes every link, and says why unless they were closed already.
    fn close_because(&self, why: &str) {
        if !self.lost.swap(true, Ordering::AcqRel) {
            export::say(&format!("{why}; CUDA calls now return {LOST}"));
        }
        self.close();
    }

    /// Ends the session, and gives the error that calls return from now on.
    pub fn lose(&'static self, why: &str) -> CudaError {
        self.close_because(why);
        self.streams.filter(|_| true).iter().for_each(|stream| self.abandon(stream, LOST));
        LOST
    }

    /// Brings this process's view of every device up to date, without waiting.
    pub fn poll(&self) -> CudaResult<()> {
        self.parts.iter().try_for_each(|part| part.poll())
    }

    pub fn devices(&self) -> &[Device] {
        self.devices.get().map_or(&[], Vec::as_slice)
    }

    /// Those that the program is told of.
    pub fn shown_devices(&self) -> &[Device] {
        self.devices().get(..self.shown).unwrap_or_default()
    }

    /// Checks a program's device number, and gives it as an index into [`Self::devices`].
    pub fn ordinal(&self, device: CUdevice) -> CudaResult<usize> {
        usize::try_from(device)
            .ok()
            .filter(|&ordinal| ordinal < self.shown)
            .ok_or(CudaError::INVALID_DEVICE)
    }

    pub fn device(&self, device: CUdevice) -> CudaResult<&Device> {
        Ok(&self.devices()[self.ordinal(device)?])
    }

    /// Runs something that may block or send, off the calling thread.
    pub fn aside(&'static self, task: impl FnOnce() + Send + 'static) {
        if let Err(cause) = self.crew.run(task) {
            self.close_because(&format!("cannot start a thread: {cause}"));
        }
    }
}
