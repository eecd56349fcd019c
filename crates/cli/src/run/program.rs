//! The user's program, run so that its caller can hardly tell that `run` stands in between.

use std::ffi::c_int;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::{fs, io, mem, ptr};

use gpupool_api::interrupt;
use gpupool_node::Installation;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, DumpableBehavior, Pid, Signal};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use super::eviction;
use super::source::Source;
use super::witness::Witness;
use crate::voice;

const FORWARDED: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::WINCH,
];

pub struct Program {
    child: Child,
    signals: SignalDelivery<UnixStream, SignalOnly>,
    witness: Option<Witness>,
    /// The file that tells the program's waits of Ctrl-C, unless that is ignored.
    interrupted: Option<PathBuf>,
}

impl Program {
    /// Call this on the main thread: the program is killed when the thread that started it ends.
    pub fn start(
        mut command: Command,
        installation: &Installation,
        scratch: &Path,
    ) -> io::Result<Self> {
        let numbers = FORWARDED.map(Signal::as_raw);
        // What came to us ignored, as under `nohup`, or blocked, starts that way in the program too.
        let ignored: Vec<_> = numbers.into_iter().filter(|&signal| is_ignored(signal)).collect();
        let interrupted = (!ignored.contains(&libc::SIGINT)).then(|| scratch.join("interrupted"));
        command.envs(interrupted.iter().map(|path| (interrupt::VARIABLE, path)));
        let (read, write) = UnixStream::pair()?;
        let watched = numbers.into_iter().chain([libc::SIGCHLD]);
        let signals = SignalDelivery::with_pipe(read, write, SignalOnly, watched)?;
        let mask = unblock_all();
        let parent = process::getpid();
        // SAFETY: the closure makes only async-signal-safe calls, and does not allocate.
        unsafe {
            command.pre_exec(move || {
                for &signal in &ignored {
                    libc::signal(signal, libc::SIG_IGN);
                }
                libc::sigprocmask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut());
                process::set_parent_process_death_signal(Some(Signal::KILL))?;
                if process::getppid() != Some(parent) {
                    return Err(rustix::io::Errno::SRCH.into());
                }
                Ok(())
            });
        }
        let child = command.spawn()?;
        // In this order, a signal that falls between the two is repeated and not lost.
        let witness = Witness::start(installation).ok();
        Ok(Self { child, signals, witness, interrupted })
    }

    /// Forwards signals and watches the lease until the program ends. A program with a `mark` is on the direct
    /// route, and ends with its lease.
    pub fn wait(mut self, source: &mut Source, mark: Option<&str>) -> io::Result<ExitStatus> {
        loop {
            for number in self.signals.pending() {
                if let Some(signal) = FORWARDED.into_iter().find(|signal| signal.as_raw() == number)
                {
                    self.forward(signal);
                }
            }
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            let mut watched = vec![PollFd::new(self.signals.get_read(), PollFlags::IN)];
            watched.extend(source.alarm().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            if watched.get(1).is_some_and(|alarm| !alarm.revents().is_empty())
                && source.relay_news()
                && let Some(mark) = mark
            {
                voice::say("ending the program, which on the direct route would keep the GPUs");
                eviction::evict(mark, Some(Pid::from_child(&self.child)));
            }
        }
    }

    fn forward(&mut self, signal: Signal) {
        if let Some(path) = self.interrupted.as_ref().filter(|_| signal == Signal::INT) {
            let _ = fs::write(path, "SIGINT\n");
        }
        let program = Pid::from_child(&self.child);
        let went_to_group =
            self.witness.as_mut().is_some_and(|witness| witness.saw(signal.as_raw()));
        // SAFETY: these calls only read process ids. Unlike rustix's, they allow for a group that
        // lies outside this PID namespace, whose id reads as 0.
        let shares_group = unsafe { libc::getpgid(program.as_raw_pid()) == libc::getpgrp() };
        if !(went_to_group && shares_group) {
            let _ = process::kill_process(program, signal);
        }
    }
}

/// Ends as the program did. A shell stops its script after Ctrl-C only if its child died of SIGINT.
pub fn pass_on(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // The only core worth keeping is the program's.
        let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        // SAFETY: this restores a default action and raises the signal; no memory is involved.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    // Process 1 of a container cannot die of its own signal, and reports it as a shell would.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.and_then(|code| code.try_into().ok()).unwrap_or(super::OWN_FAILURE))
}

/// Returns the earlier mask. With SIGCHLD blocked, the program's end would go unnoticed.
fn unblock_all() -> libc::sigset_t {
    // SAFETY: all zeros is a valid, empty set, and the call only reads one set and fills the other.
    unsafe {
        let (none, mut earlier) = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const none, &raw mut earlier);
        earlier
    }
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
