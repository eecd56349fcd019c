//! Runs one client process's calls on a CUDA driver.
//!
//! It loads the driver by path and must not know which kind it is. It does not trust the client: every name is looked
//! up, every host address is checked, and what it holds for the client is bounded.
//!
//! One thread, the dispatcher, reads requests in order and must never wait on the device, because a later request may
//! be what releases it. So questions run on the crew's threads, and work that the driver cannot take at once waits in
//! [`queues`].
//!
//! Locks are taken in this order: `Completions::reporting`, `Worker::schedule`, then any one of the rest.

mod activity;
mod completion;
mod context;
mod device;
mod dispatch;
mod forward;
mod graph;
mod green;
mod images;
mod inbox;
mod interprocess;
mod job;
mod lane;
mod library;
mod link;
mod managed;
mod memory;
mod module;
mod objects;
mod offload;
mod outbox;
mod peer;
mod pinned;
mod privileges;
mod queues;
mod quota;
mod schedule;
mod staging;
mod stream;
mod words;

use std::process::ExitCode;
use std::sync::OnceLock;

use gpupool_api::Driver;
use gpupool_wire::session::Crew;
use gpupool_wire::{Assignment, LinkError};
use parking_lot::Mutex;

use crate::objects::Table;
use crate::outbox::Outbox;

/// Everything that one session holds.
pub struct Worker {
    outbox: &'static Outbox,
    crew: Crew,
    contexts: Mutex<Table<context::Context>>,
    greens: green::Greens,
    streams: Mutex<Table<stream::Stream>>,
    marks: Mutex<Table<stream::Mark>>,
    graphs: Mutex<Table<graph::Graph>>,
    links: Mutex<Table<link::Link>>,
    physical: Mutex<Table<memory::Handle>>,
    mappings: memory::Mappings,
    offload: offload::Offload,
    variables: quota::Variables,
    objects: Mutex<objects::Objects>,
    images: images::Images,
    pinned: pinned::Pinned,
    peers: peer::Peers,
    interprocess: interprocess::Interprocess,
    schedule: schedule::Schedule,
    completions: completion::Completions,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

/// The driver, which is loaded before any request is read.
fn driver() -> &'static Driver {
    DRIVER.get().expect("the driver is loaded")
}

fn main() -> ExitCode {
    match serve() {
        Ok(never) => match never {},
        Err(cause) => {
            gpupool_api::export::say(&format!("a worker could not start: {cause}"));
            ExitCode::FAILURE
        }
    }
}

fn serve() -> Result<std::convert::Infallible, LinkError> {
    let (mut assignment, joins) = Assignment::inherit()?;
    let heart = assignment.heart.take();
    quota::open(&assignment.limits)?;
    let (cache, libraries) = (assignment.images.clone(), assignment.libraries.clone());
    let (path, timeout, run_as) =
        (assignment.driver.clone(), assignment.timeout, assignment.run_as);
    let peers = peer::Peers::new(assignment.peers.clone(), timeout);
    let link = assignment.accept()?;
    // On `shm`, sending an image is as quick as hashing it.
    let images = images::Images::open(cache.as_deref().filter(|_| link.shared_memory.is_none()));
    let outbox = Outbox::start(link.sender, timeout)?;
    std::panic::set_hook(Box::new(|panic| outbox.fatal(&format!("a bug in the worker: {panic}"))));

    // SAFETY: the node, which is trusted, names a CUDA driver.
    let loaded =
        unsafe { Driver::load(&path) }.unwrap_or_else(|cause| outbox.fatal(&cause.to_string()));
    // SAFETY: takes no pointers.
    if let Err(cause) = unsafe { DRIVER.get_or_init(|| loaded).cuInit(0) } {
        outbox.fatal(&format!("the node's driver, {}, did not start: {cause}", path.display()));
    }
    library::prepare(libraries, run_as.is_some());
    if let Some((user, group)) = run_as
        && let Err(cause) = privileges::drop_to(user, group)
    {
        outbox.fatal(&format!("cannot become user {user}: {cause}"));
    }

    let worker = Box::leak(Box::new(Worker {
        outbox,
        crew: Crew::default(),
        contexts: Mutex::new(Table::new(context::MAX_CONTEXTS)),
        greens: green::Greens::new(),
        streams: Mutex::new(Table::new(
            gpupool_wire::session::MAX_STREAMS + context::MAX_CONTEXTS + green::MAX_GREENS,
        )),
        marks: Mutex::new(Table::new(objects::MAX_OBJECTS)),
        graphs: Mutex::new(Table::new(graph::MAX_GRAPHS)),
        links: Mutex::new(Table::new(link::MAX_LINKS)),
        physical: Mutex::new(Table::new(objects::MAX_OBJECTS)),
        mappings: memory::Mappings::default(),
        offload: offload::Offload::new(),
        variables: quota::Variables::default(),
        objects: Mutex::default(),
        images,
        pinned: pinned::Pinned::new(link.shared_memory),
        peers,
        interprocess: Default::default(),
        schedule: schedule::Schedule::default(),
        completions: completion::Completions::default(),
    }));
    worker.start_mover();
    worker.accept_lanes(joins);
    if let Some(heart) = heart {
        worker.report_activity(heart);
    }
    match dispatch::run(worker, link.receiver) {
        LinkError::Closed => outbox::exit(0),
        cause => outbox.fatal(&cause.to_string()),
    }
}

impl Worker {
    /// Runs something that may block, off the calling thread.
    fn aside(&self, task: impl FnOnce() + Send + 'static) {
        if let Err(cause) = self.crew.run(task) {
            self.outbox.fatal(&format!("cannot start a thread: {cause}"));
        }
    }
}
