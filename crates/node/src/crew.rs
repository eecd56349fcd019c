//! The worker processes of one lease: starting, reaping and ending them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Arc;

use gpupool_wire::control::{Device, Handover};
use gpupool_wire::{Channel, Lifeline, Orders, Process, Pulse};
use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::accounts::{Account, Accounts};
use crate::inventory::{SOFT_CONFIG, driver_settings};
use crate::monitor::Holdings;
use crate::{Error, Settings, visible};

const MAX_WORKERS: usize = 64;

pub(crate) struct Crew {
    program: PathBuf,
    environment: Vec<(OsString, OsString)>,
    accounts: Accounts,
    orders: Orders,
    pulse: Option<Pulse>,
    roll: Mutex<Roll>,
    reaped: Condvar,
}

#[derive(Default)]
struct Roll {
    /// Workers not yet reaped. Until then their ids cannot be reused, so they are safe to kill.
    workers: HashMap<Pid, Hand>,
    dismissed: bool,
}

struct Hand {
    lifeline: Arc<Mutex<Lifeline>>,
    account: Account,
    client: Process,
}

impl Crew {
    /// `mps` is the variable that puts the workers under MPS.
    pub fn new(
        settings: &Settings,
        devices: &[Device],
        orders: Orders,
        mps: Option<(OsString, OsString)>,
        pulse: Option<Pulse>,
    ) -> Self {
        let driver = &settings.inventory.driver;
        let mut environment: Vec<_> = driver_settings().chain(mps).collect();
        let mut set = |name: &str, value: OsString| environment.push((name.into(), value));
        set(visible::VARIABLE, visible::value(devices).into());
        if let Some(config) = &driver.soft_config {
            set(SOFT_CONFIG, config.into());
        }
        let files = [&driver.library].into_iter().chain(orders.libraries.iter().flatten());
        if let Ok(folders) = std::env::join_paths(files.filter_map(|file| file.parent())) {
            // A driver and cuDNN load their compilers by name, from folders that the system may not search.
            set("LD_LIBRARY_PATH", folders);
        }
        // Those compilers recurse deeply, and expect the 8 MiB that a C thread has, not Rust's 2.
        set("RUST_MIN_STACK", "8388608".into());
        if orders.run_as.is_some() {
            // A cache that one tenant can write is code that the next one runs.
            set("GPUPOOL_CACHE_DIR", "".into());
            set("CUDA_CACHE_DISABLE", "1".into());
        }
        Self {
            program: settings.worker.clone(),
            environment,
            accounts: Accounts::new(orders.limits.clone()),
            orders,
            pulse,
            roll: Mutex::default(),
            reaped: Condvar::new(),
        }
    }

    /// Starts a worker and gives it `client`.
    pub fn start_worker(
        self: &Arc<Self>,
        client: &Channel,
        process: Process,
    ) -> Result<(Worker, Handover), Error> {
        let (lifeline, input) = Lifeline::new()?;
        let (account, output) = self.accounts.open()?;
        let mut command = Command::new(&self.program);
        command.env_clear().envs(self.environment.iter().cloned());
        // In its own group it does not get the Ctrl-C that is meant for the program.
        command.stdin(input).stdout(output).process_group(0);
        let hand = Hand { lifeline: Arc::new(Mutex::new(lifeline)), account, client: process };
        let worker = Worker { crew: self.clone(), child: self.enrol(command, hand)? };
        self.join(worker.number(), client).map(|handover| (worker, handover))
    }

    /// Gives `client` to a worker that has been started.
    pub fn join(&self, worker: u32, client: &Channel) -> Result<Handover, Error> {
        let pid = i32::try_from(worker).ok().and_then(Pid::from_raw);
        let lifeline =
            pid.and_then(|pid| Some(self.roll.lock().workers.get(&pid)?.lifeline.clone()));
        let lifeline =
            lifeline.ok_or_else(|| Error::Refused("the lease has no such worker".into()))?;
        let handover = lifeline.lock().assign(&self.orders, client, self.pulse.as_ref());
        handover.map_err(|error| Error::Refused(format!("the worker did not answer: {error}")))
    }

    fn enrol(&self, mut command: Command, hand: Hand) -> Result<Child, Error> {
        let mut roll = self.roll.lock();
        if roll.dismissed {
            return Err(Error::Refused("the lease has ended".into()));
        }
        if roll.workers.len() == MAX_WORKERS {
            return Err(Error::Refused(format!(
                "{MAX_WORKERS} processes already use this lease, which is the limit"
            )));
        }
        let child = command.spawn().map_err(Error::at(&self.program))?;
        roll.workers.insert(Pid::from_child(&child), hand);
        Ok(child)
    }

    pub fn holdings(&self, device: usize) -> Holdings {
        let roll = self.roll.lock();
        let workers = roll.workers.iter().map(|(pid, hand)| {
            (pid.as_raw_nonzero().get().cast_unsigned(), hand.client, hand.account.held(device))
        });
        Holdings { quota: self.accounts.memory(device), workers: workers.collect() }
    }

    /// Whether any worker has been in use since the last call.
    pub fn has_beaten(&self) -> bool {
        self.pulse.as_ref().is_some_and(Pulse::has_beaten)
    }

    /// Kills every worker and refuses new ones.
    pub fn dismiss(&self) {
        let mut roll = self.roll.lock();
        roll.dismissed = true;
        for &worker in roll.workers.keys() {
            let _ = kill_process(worker, Signal::KILL);
        }
    }

    /// When this returns, the workers' memory is free.
    pub fn wait_until_gone(&self) {
        self.reaped.wait_while(&mut self.roll.lock(), |roll| !roll.workers.is_empty());
    }
}

/// A running worker. Dropping it kills and reaps the process.
pub(crate) struct Worker {
    crew: Arc<Crew>,
    child: Child,
}

impl Worker {
    pub fn number(&self) -> u32 {
        self.child.id()
    }
    /// Waits until the worker ends by itself or with its lease.
    pub fn wait(self) {
        let pid = Pid::from_child(&self.child);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let mut roll = self.crew.roll.lock();
        if let Ok(status) = self.child.wait()
            && !status.success()
            && !roll.dismissed
        {
            tracing::warn!("worker {} ended with {status}", self.child.id());
        }
        roll.workers.remove(&Pid::from_child(&self.child));
        self.crew.reaped.notify_all();
    }
}
