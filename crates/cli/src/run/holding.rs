//! The body of the [keeper](super::keeper): asks the manager for a lease, holds it through outages, and leaves it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use gpupool_pool::granted::Granted;
use gpupool_pool::{
    Client, Code, Error, Holder, Id, LONGEST_POLL, Lease, LeaseRequest, LeaseState,
};

use super::eviction;
use super::keeper::{Errand, News, receive, send};
use crate::Failure;
use crate::options::DEFAULT_TIMEOUT;
use crate::pool::Pool;

/// How long an answer may take, beyond the time for which the manager may keep it back.
const ANSWER: Duration = Duration::from_secs(2);
/// An outage or a change in the queue that passes more quickly is not worth a line.
const QUIET: Duration = Duration::from_secs(3);

struct Hold {
    request: LeaseRequest,
    /// The lease that is still to be left. It is locked while a request for one is on its way.
    lease: Mutex<Option<Id>>,
    is_direct: AtomicBool,
    is_leaving: AtomicBool,
}

pub fn keep() -> Result<(), Failure> {
    rustix::thread::set_name(c"lease-keeper")?;
    let Errand { url, token, request } = receive(io::stdin())?;
    let pool = Pool { url: url.parse()?, token: token.parse()? };
    let hold = Arc::new(Hold {
        request,
        lease: Mutex::default(),
        is_direct: AtomicBool::default(),
        is_leaving: AtomicBool::default(),
    });
    let (shared, mut client) = (hold.clone(), pool.client()?);
    thread::Builder::new().spawn(move || {
        let why = match shared.ask(&mut client) {
            Ok(lease) => shared.follow(&mut client, lease),
            Err(error) => error.to_string(),
        };
        shared.tell(&News::Ended(why));
    })?;

    let mut mark = None;
    while let Ok(text) = receive::<String>(io::stdin()) {
        mark = Some(text);
        hold.is_direct.store(true, Ordering::Relaxed);
    }
    if let Some(mark) = mark {
        eviction::evict(&mark, None);
    }
    hold.is_leaving.store(true, Ordering::Relaxed);
    let Some(lease) = hold.lease().take() else {
        return Ok(());
    };
    let mut client = pool.client()?;
    client.set_timeout(LONGEST_POLL + ANSWER);
    if let Err(error) = client.leave(lease, &hold.request.holder) {
        let words = format!("the lease's end was not confirmed, so it is left to lapse: {error}");
        send(io::stdout().lock(), &News::Notice(words))?;
    }
    Ok(())
}

impl Hold {
    fn lease(&self) -> MutexGuard<'_, Option<Id>> {
        self.lease.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn timeout(&self) -> Duration {
        self.request.timeout_ms.map_or(DEFAULT_TIMEOUT, Duration::from_millis)
    }

    fn tell(&self, news: &News) {
        if !self.is_leaving.load(Ordering::Relaxed) {
            let _ = send(io::stdout().lock(), news);
        }
    }

    /// A manager that was never reached is an error. One that went away may have granted the lease, and is asked again.
    fn ask(&self, client: &mut Client) -> Result<Lease, Error> {
        let mut held = self.lease();
        let began = Instant::now();
        client.set_timeout(self.timeout().clamp(LONGEST_POLL + ANSWER, DEFAULT_TIMEOUT));
        loop {
            match client.lease(&self.request) {
                Err(error)
                    if error.is_transient()
                        && client.has_connected()
                        && began.elapsed() < self.timeout().max(DEFAULT_TIMEOUT)
                        && !self.is_leaving.load(Ordering::Relaxed) =>
                {
                    pause();
                }
                answer => return answer.inspect(|lease| *held = Some(lease.id)),
            }
        }
    }

    /// Passes on the news of a lease until it ends, and returns why it did.
    fn follow(&self, client: &mut Client, mut lease: Lease) -> String {
        let wait = Duration::from_millis(self.request.wait_ms);
        let mut deadline = Instant::now().checked_add(wait + self.timeout().max(DEFAULT_TIMEOUT));
        let (mut granted, mut warning, mut queue) = (None, None, None::<(String, Instant)>);
        client.set_timeout(LONGEST_POLL + ANSWER);
        let why = loop {
            if let Some(ending) = lease.ended {
                break ending.message;
            }
            // A manager that has gone back to an earlier state would grant it anew, to no use.
            let keys = Vec::from_iter(lease.parts.iter().map(|part| part.key.clone()));
            let has_moved = granted.as_ref().is_some_and(|granted| *granted != keys);
            if has_moved && lease.state != LeaseState::Starting {
                let _ = client.leave(lease.id, &self.request.holder);
                break "the manager was restored from a back-up made before it was granted".into();
            }
            if let Some(waiting) = &lease.waiting {
                let words = format!(
                    "waiting for {} (number {} in the queue)",
                    waiting.reason, waiting.position
                );
                if queue.as_ref().is_none_or(|(said, at)| *said != words && at.elapsed() > QUIET) {
                    self.tell(&News::Notice(words.clone()));
                    queue = Some((words, Instant::now()));
                }
            }
            if lease.state == LeaseState::Active && granted.is_none() {
                (granted, deadline) = (Some(keys), None);
                self.tell(&News::Granted(Granted::by_a_pool(lease.parts)));
            }
            if let Some(new) = lease.warning.as_ref().filter(|&new| warning.as_ref() != Some(new)) {
                self.tell(&News::Notice(format!("warning: {}", new.message)));
            }
            warning = lease.warning;
            lease = match self.renew(client, lease.id, lease.version, deadline) {
                Ok(lease) => lease,
                Err(error) if error.code() == Some(Code::NotFound) => {
                    break "the manager no longer knows it: it ended some time ago, \
                           or the manager was restored from a back-up"
                        .into();
                }
                Err(error) => break error.to_string(),
            };
        };
        *self.lease() = None;
        if granted.is_some() { why } else { format!("the lease was not granted: {why}") }
    }

    /// Holds the lease once. Only the manager's own word, or `deadline`, makes it give up.
    fn renew(
        &self,
        client: &mut Client,
        lease: Id,
        version: u64,
        deadline: Option<Instant>,
    ) -> Result<Lease, Error> {
        let (mut outage, mut is_reported) = (None, false);
        loop {
            let holder = Holder {
                holder: self.request.holder.clone(),
                // After an outage, ask for an answer at once.
                version: outage.is_none().then_some(version),
                direct: self.is_direct.load(Ordering::Relaxed),
            };
            let error = match client.hold(lease, &holder) {
                Ok(lease) if is_reported => {
                    self.tell(&News::Notice("the manager answers again".into()));
                    return Ok(lease);
                }
                Ok(lease) => return Ok(lease),
                Err(error) => error,
            };
            let is_final =
                matches!(error.code(), Some(Code::Unauthorized | Code::Forbidden | Code::NotFound));
            if is_final || deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Err(error);
            }
            if outage.get_or_insert_with(Instant::now).elapsed() > QUIET && !is_reported {
                is_reported = true;
                self.tell(&News::Notice(format!("{error}; trying again")));
            }
            pause();
        }
    }
}

/// Of a random length, so that a manager's clients do not all come back in the same instant.
fn pause() {
    thread::sleep(Duration::from_millis(fastrand::u64(100..500)));
}
