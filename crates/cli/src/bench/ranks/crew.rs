//! The processes of one communicator, as their leader sees them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use gpupool_node::Installation;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::member::{Hello, Manner, Order, Setup, Work};
use crate::Failure;
use crate::tie::tied;

pub const KERNEL_BELOW: &str = "GPUPOOL_NCCL_KERNEL_BELOW";
pub const PRIORITY: &str = "GPUPOOL_NCCL_PRIORITY";
pub const SMS: &str = "GPUPOOL_NCCL_SMS";

const PATIENCE: Duration = Duration::from_secs(600);
const PATIENCE_AT_THE_END: Duration = Duration::from_secs(10);
/// Short work is repeated for about this long in each round.
const ROUND_SECONDS: f64 = 0.02;
/// A queue needs longer, for its start and its end to count for little.
const QUEUED_SECONDS: f64 = 0.1;
const MOST_REPEATS: u32 = 32;

pub struct Crew {
    /// Of its first process.
    pub hello: Hello,
    /// Says whose failure it is.
    name: String,
    members: Vec<(Child, UnixStream)>,
    /// Each line with its member's number, and none when that member ends.
    lines: Receiver<(usize, Option<String>)>,
}

impl Crew {
    pub fn in_one_process(setup: &Setup, settings: &[(&str, String)]) -> Result<Self, Failure> {
        Self::start(setup, settings, &[None])
    }

    pub fn in_processes(setup: &Setup) -> Result<Self, Failure> {
        Self::start(setup, &[], &Vec::from_iter((0..setup.ranks).map(Some)))
    }

    fn start(
        setup: &Setup,
        settings: &[(&str, String)],
        ranks: &[Option<usize>],
    ) -> Result<Self, Failure> {
        let (installation, (sender, lines)) = (Installation::locate()?, mpsc::channel());
        let name =
            setup.library.as_ref().map_or("bare copies".into(), |it| it.display().to_string());
        let mut crew = Self { hello: Hello::default(), name, members: Vec::new(), lines };
        for number in 0..ranks.len() {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(installation.command());
            command.args(["bench", "member"]).stdin(OwnedFd::from(theirs)).stdout(io::stderr());
            command.env_remove(KERNEL_BELOW).env_remove(PRIORITY).env_remove(SMS);
            tied(&mut command, Signal::KILL);
            let (reader, sender) = (BufReader::new(ours.try_clone()?), sender.clone());
            crew.members.push((command.envs(settings.iter().cloned()).spawn()?, ours));
            thread::spawn(move || {
                let mut lines = reader.lines().map_while(Result::ok).map(Some).chain([None]);
                lines.try_for_each(|line| sender.send((number, line)))
            });
        }
        drop(sender);
        crew.hello = crew.ask(|number| Order::Open(setup.clone(), ranks[number]))?.swap_remove(0);
        crew.ask::<()>(|_| Order::Join(crew.hello.id.clone()))?;
        Ok(crew)
    }

    fn ask<T: DeserializeOwned>(&self, order: impl Fn(usize) -> Order) -> Result<Vec<T>, Failure> {
        self.answers(order).map_err(|why| format!("{}: {why}", self.name).into())
    }

    /// Every member's, or the first failure, since the others may then wait for ever.
    fn answers<T: DeserializeOwned>(
        &self,
        order: impl Fn(usize) -> Order,
    ) -> Result<Vec<T>, Failure> {
        for (number, mut socket) in self.members.iter().map(|(_, socket)| socket).enumerate() {
            // One that has ended is noticed below.
            let _ = socket.write_all((serde_json::to_string(&order(number))? + "\n").as_bytes());
        }
        let mut answers = vec![json!(null); self.members.len()];
        for _ in &self.members {
            let heard = self.lines.recv_timeout(PATIENCE);
            let (number, line) =
                heard.map_err(|_| format!("a rank was silent for {PATIENCE:?}"))?;
            let line = line.ok_or_else(|| format!("the process of rank {number} died"))?;
            answers[number] = serde_json::from_str::<Result<Value, String>>(&line)??;
        }
        Ok(serde_json::from_value(answers.into())?)
    }

    /// Seconds for each repeat, on the slowest rank.
    fn time(&self, work: Work, repeats: u32) -> Result<f64, Failure> {
        Ok(self.ask(|_| Order::Time(work, repeats))?.into_iter().fold(0.0, f64::max))
    }

    /// Checks the work's results, and says how many repeats of it fill a round.
    fn rehearse(&self, work: Work) -> Result<u32, Failure> {
        self.ask::<()>(|_| Order::Prepare(work))?;
        self.time(work, 1)?;
        self.ask::<()>(|_| Order::Verify(work))?;
        let (once, mut repeats) = (self.time(work, 1)?, 1);
        let round = if work.manner == Manner::Queued { QUEUED_SECONDS } else { ROUND_SECONDS };
        while f64::from(repeats) * once < round && repeats < MOST_REPEATS {
            repeats *= 2;
        }
        Ok(repeats)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.members.iter().for_each(|(_, socket)| _ = socket.shutdown(Shutdown::Write));
        // The channel closes when the last of them has ended.
        while self.lines.recv_timeout(PATIENCE_AT_THE_END).is_ok() {}
        for (child, _) in &mut self.members {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Each entry's median seconds. They take turns, so that other load on the machine falls on all.
pub fn race(entries: &[(&Crew, Work)], rounds: u32) -> Result<Vec<f64>, Failure> {
    let repeats = entries.iter().map(|&(crew, work)| crew.rehearse(work));
    let repeats = repeats.collect::<Result<Vec<_>, _>>()?;
    let mut times = vec![Vec::new(); entries.len()];
    for _ in 0..rounds {
        for ((&(crew, work), &repeats), own) in entries.iter().zip(&repeats).zip(&mut times) {
            own.push(crew.time(work, repeats)?);
        }
    }
    let median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    Ok(times.into_iter().map(median).collect())
}
