//! A node, and the admission of its leases.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use gpupool_wire::MAX_PARTS;
use gpupool_wire::control::{Cut, Description, LeaseKey, TIMEOUTS, Terms};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::watch;

use crate::gpus::Gpus;
use crate::lease::{Ending, Lease, Order, Tenant};
use crate::ledger::{Claim, Ledger, Shortage, Take};
use crate::monitor::Monitor;
use crate::{Error, ImageCache, Inventory, isolation};

/// How long a request waits for news that a lease's holder has just died.
const NOTICE: Duration = Duration::from_millis(200);
/// How often a waiting request is told why, which is also how its holder's absence shows.
const REMINDER: Duration = Duration::from_secs(1);
/// How long a decision waits for a fresh look at the GPUs.
pub(crate) const GLANCE: Duration = Duration::from_secs(2);
/// How long a node that is stopping waits for its leases' workers and instances to go.
const FAREWELL: Duration = Duration::from_secs(30);
const MAX_WAITING: usize = 256;
const MAX_NAME_BYTES: usize = 256;

/// Whom a node serves.
#[derive(Clone, Debug, PartialEq)]
pub enum Sharing {
    /// One `run`. Workers are the caller's own processes.
    Private,
    /// Anyone with the token, or with a lease from the pool.
    Shared(Policy),
}

/// What the operator of a shared node allows.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// The state folder.
    pub folder: PathBuf,
    /// Whether each lease's workers become a user of their own.
    pub isolate: bool,
    pub allow_direct: bool,
    /// Whether MIG may be changed on real GPUs.
    pub manage_mig: bool,
    pub mps: bool,
    /// The host memory for all leases to offload to. By default, half of it.
    pub offload_bytes: Option<u64>,
    /// The URL of the manager that alone leases the devices.
    pub pool: Option<String>,
}

pub struct Settings {
    pub name: String,
    pub inventory: Inventory,
    /// The `gpupool-worker` program.
    pub worker: PathBuf,
    pub sharing: Sharing,
    pub images: ImageCache,
}

impl Settings {
    pub(crate) fn policy(&self) -> Option<&Policy> {
        match &self.sharing {
            Sharing::Private => None,
            Sharing::Shared(policy) => Some(policy),
        }
    }

    pub(crate) fn offload_bytes(&self) -> u64 {
        self.policy().and_then(|policy| policy.offload_bytes).unwrap_or_else(|| host_memory() / 2)
    }
}

/// The host's memory, or its container's where that is less.
pub fn host_memory() -> u64 {
    let system = rustix::system::sysinfo();
    let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    let limit = limit.and_then(|text| text.trim().parse().ok()).unwrap_or(u64::MAX);
    system.totalram.saturating_mul(system.mem_unit.into()).min(limit)
}

/// Lock order: a GPU's turn, the node's `book`, then any of the rest. Nothing that calls a driver holds `book`.
pub struct Node {
    pub(crate) settings: Settings,
    pub(crate) gpus: Gpus,
    pub(crate) monitor: Monitor,
    pub(crate) book: Mutex<Book>,
    /// Signalled when a lease goes, or the queue or a GPU changes.
    pub(crate) changed: Condvar,
    /// The same, and whatever else the manager should hear at once.
    pub(crate) news: watch::Sender<()>,
}

pub(crate) struct Book {
    pub ledger: Ledger,
    /// By number, from admission until nothing is left of them.
    pub tenants: HashMap<u64, Arc<Tenant>>,
    /// The requests that wait, oldest first.
    queue: VecDeque<u64>,
    last_number: u64,
    pub closed: bool,
}

impl Node {
    /// A shared node first removes what a crash left behind, and measures its GPUs.
    pub fn new(settings: Settings) -> Result<Arc<Self>, Error> {
        let gpus = Gpus::open(&settings)?;
        let inventory = &settings.inventory;
        let offers = (0..inventory.devices.len()).map(|gpu| gpus.offer(gpu, &[])).collect();
        let ledger = Ledger::new(offers, inventory.links(), settings.offload_bytes());
        let (tenants, queue) = Default::default();
        let book = Mutex::new(Book { ledger, tenants, queue, last_number: 0, closed: false });
        let (monitor, news) = (Monitor::new(inventory), watch::Sender::new(()));
        let node = Arc::new(Self { settings, gpus, monitor, book, changed: Condvar::new(), news });
        if node.settings.policy().is_some() {
            node.start_upkeep()?;
            node.monitor.start();
        }
        Ok(node)
    }

    pub fn describe(&self) -> Description {
        let (book, versions) = (self.book.lock(), self.settings.inventory.math.versions);
        Description {
            versions: [versions.cuda, versions.cublas, versions.cudnn],
            name: self.settings.name.clone(),
            devices: self.settings.inventory.devices.clone(),
            free: book.ledger.free(),
            sms: self.gpus.known_cost(0).map(|cost| cost.sms),
            profiles: book.ledger.offers[0].profiles.clone(),
        }
    }

    /// Grants devices for as long as the result lives.
    pub fn lease(self: &Arc<Self>, terms: &Terms) -> Result<Lease, Error> {
        self.lease_patiently(terms, |_| Ok(()))
    }

    /// While the request waits, `remind` is told why. An error from it withdraws the request.
    pub(crate) fn lease_patiently(
        self: &Arc<Self>,
        terms: &Terms,
        mut remind: impl FnMut(&str) -> Result<(), Error> + Send,
    ) -> Result<Lease, Error> {
        self.check(terms).map_err(Error::Refused)?;
        if self.settings.policy().is_none() {
            self.survey_for(&terms.portion.cut).map_err(Error::Refused)?;
        }
        self.gpus.lookout.refresh(GLANCE.min(terms.timeout / 4));
        let mut book = self.book.lock();
        self.review(&mut book);
        book.last_number += 1;
        let number = book.last_number;
        book.queue.push_back(number);
        let chosen = self.wait_for_room(&mut book, number, terms, &mut remind);
        book.queue.retain(|&waiting| waiting != number);
        self.changed.notify_all();

        let claims = chosen?;
        let per_part =
            if matches!(terms.portion.cut, Cut::Slice { .. }) { 1 } else { claims.len() };
        let part = |claims: &[Claim]| Ok::<_, Error>((LeaseKey::random()?, claims.to_vec()));
        let order = Order {
            name: number.to_string(),
            parts: claims.chunks(per_part).map(part).collect::<Result<_, _>>()?,
            offload_bytes: terms.portion.offload_bytes,
            timeout: terms.timeout,
            peers: Vec::new(),
        };
        let lease = self.admit(&mut book, order, Ending::new()?)?;
        drop(book);
        // A change to MIG can take longer than the holder waits for a word.
        let (furnishing, done) = mpsc::channel::<()>();
        let period = REMINDER.min(terms.timeout / 2);
        thread::scope(|scope| {
            thread::Builder::new().name("reminder".into()).spawn_scoped(scope, move || {
                while done.recv_timeout(period) == Err(RecvTimeoutError::Timeout)
                    && remind("the devices are being made ready").is_ok()
                {}
            })?;
            let furnished = lease.furnish();
            drop(furnishing);
            furnished
        })
    }

    fn check(&self, terms: &Terms) -> Result<(), String> {
        if let Some(pool) = self.settings.policy().and_then(|policy| policy.pool.as_ref()) {
            return Err(format!("its devices are leased by its pool; use --pool {pool}"));
        }
        if terms.software_only && !self.settings.inventory.is_software() {
            return Err("--soft was given, but this node's devices are real".into());
        }
        if terms.devices as usize > MAX_PARTS && matches!(terms.portion.cut, Cut::Slice { .. }) {
            return Err(format!("a lease has at most {MAX_PARTS} slices"));
        }
        let profile = match &terms.portion.cut {
            Cut::Slice { profile } => Some(profile),
            _ => None,
        };
        if terms.model.iter().chain(profile).any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(format!("a model's or profile's name has at most {MAX_NAME_BYTES} bytes"));
        }
        check_timeout(terms.timeout)
    }

    /// Requests are served in order, so that a large one is not kept out for ever by small ones.
    fn wait_for_room(
        &self,
        book: &mut MutexGuard<Book>,
        number: u64,
        terms: &Terms,
        mut remind: impl FnMut(&str) -> Result<(), Error>,
    ) -> Result<Vec<Claim>, Error> {
        let asked = Instant::now();
        // Nothing else can give a private node's devices back.
        let wait = self.settings.policy().map_or(Duration::ZERO, |_| terms.wait);
        let mut reminder = asked;
        loop {
            if book.closed {
                return Err(Error::Refused("the node is shutting down".into()));
            }
            let ahead = book.queue.iter().take_while(|&&waiting| waiting != number).count();
            let why = match book.ledger.choose(terms) {
                Ok(claims) if ahead == 0 => return Ok(claims),
                Err(Shortage::Ever(why)) => return Err(Error::Refused(why)),
                _ if ahead >= MAX_WAITING => {
                    let why = format!("{MAX_WAITING} requests are waiting, which is the limit");
                    return Err(Error::Refused(why));
                }
                Err(Shortage::Now(why)) => why,
                Ok(_) => format!("earlier requests are waiting ({ahead})"),
            };
            // A `run` that was killed a moment ago must not keep out the one that follows it.
            let is_ending = book.tenants.values().any(|tenant| tenant.ending.reason().is_some());
            let grace = if is_ending { terms.timeout / 2 } else { NOTICE.min(terms.timeout / 2) };
            let Some(left) = wait.max(grace).checked_sub(asked.elapsed()) else {
                return Err(Error::Refused(if wait.is_zero() {
                    format!("{why}; try again when another lease has ended, or pass --wait")
                } else {
                    format!("after waiting for {wait:?}, {why}")
                }));
            };
            if !wait.is_zero() && reminder <= Instant::now() {
                reminder = Instant::now() + REMINDER.min(terms.timeout / 4);
                MutexGuard::unlocked(book, || remind(&why))?;
            } else if wait.is_zero() {
                self.changed.wait_for(book, left);
            } else {
                self.changed.wait_until(book, reminder.min(Instant::now() + left.min(REMINDER)));
            }
        }
    }

    /// Takes the room that an order needs. The result is yet to be furnished, and must be dropped outside the lock.
    pub(crate) fn admit(
        self: &Arc<Self>,
        book: &mut Book,
        order: Order,
        ending: Arc<Ending>,
    ) -> Result<Lease, Error> {
        let policy = self.settings.policy();
        let claims = Vec::from_iter(order.claims().cloned());
        book.last_number += 1;
        let number = book.last_number;
        let mut run_as = None;
        if policy.is_some_and(|policy| policy.isolate) {
            let taken = Vec::from_iter(book.tenants.values().filter_map(|tenant| tenant.run_as));
            let none_left = || Error::Refused("the node has no user id left for this lease".into());
            run_as = Some(isolation::ids(number, &taken).ok_or_else(none_left)?);
        }
        let needs_worker = order.offload_bytes > 0
            || order.parts.len() + order.peers.len() > 1
            || claims.iter().any(|claim| matches!(claim.take, Take::Share { .. }));
        let is_direct = !needs_worker && policy.is_none_or(|policy| policy.allow_direct);
        book.ledger.enter(number, &claims, order.offload_bytes).map_err(Error::Refused)?;
        let tenant = Arc::new(Tenant::new(number, order, ending, run_as, is_direct));
        book.tenants.insert(number, tenant.clone());
        Ok(Lease::new(self.clone(), tenant))
    }

    /// Refuses new leases, ends the rest, and waits until their workers and instances are gone.
    pub fn shut_down(&self) {
        let mut book = self.book.lock();
        book.closed = true;
        book.tenants.values().for_each(|tenant| tenant.ending.end("the node is shutting down"));
        self.changed.notify_all();
        if self
            .changed
            .wait_while_for(&mut book, |book| !book.tenants.is_empty(), FAREWELL)
            .timed_out()
        {
            tracing::warn!(
                "the workers or instances of {} leases would not go",
                book.tenants.len()
            );
        }
        drop(book);
        self.gpus.close();
    }
}

pub(crate) fn check_timeout(timeout: Duration) -> Result<(), String> {
    let is_within = TIMEOUTS.contains(&timeout);
    is_within
        .then_some(())
        .ok_or_else(|| format!("a timeout of {timeout:?} is outside {TIMEOUTS:?}"))
}
