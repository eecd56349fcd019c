//! Tells a signal sent to `run` alone from one sent to its whole process group.
//!
//! The program shares `run`'s group, so it already has the second kind (Ctrl-C, `killpg`) and must
//! not get it again. Nothing in a signal says which kind it is. So a witness process sits in the
//! group with every signal blocked, and `run` asks whether the same signal is pending there. Linux
//! signals a group's newest members first, so the witness has it before `run` does.

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::ptr;
use std::time::Duration;

use gpupool_node::Installation;
use rustix::process::Signal;

use crate::tie::tied;

/// A witness that takes longer has been stopped, and is asked no more.
const PATIENCE: Duration = Duration::from_secs(2);
/// Not the command's name, or signalling `run` by name would look like signalling its group.
const NAME: &std::ffi::CStr = c"signal-witness";

pub struct Witness {
    process: Child,
    line: Option<UnixStream>,
}

impl Witness {
    pub fn start(installation: &Installation) -> io::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        line.set_read_timeout(Some(PATIENCE))?;
        let mut command = installation.helper("witness");
        command.arg0(&*NAME.to_string_lossy()).stderr(Stdio::null());
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        // SAFETY: the closure makes only async-signal-safe calls.
        unsafe { command.pre_exec(block_all_signals) };
        tied(&mut command, Signal::KILL);
        Ok(Self { process: command.spawn()?, line: Some(line) })
    }

    /// Whether the group has had `signal` since it was last asked about.
    pub fn saw(&mut self, signal: c_int) -> bool {
        let mut answer = [0];
        self.line.take_if(|line| {
            let asked = line.write_all(&signal.to_ne_bytes());
            asked.and_then(|()| line.read_exact(&mut answer)).is_err()
        });
        answer == [1]
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// For a child, between `fork` and `exec`.
pub fn block_all_signals() -> io::Result<()> {
    let mut all = MaybeUninit::uninit();
    // SAFETY: the first call fills the set, and the second only reads it.
    let outcome = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_BLOCK, all.as_ptr(), ptr::null_mut())
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The body of the witness.
pub fn testify() -> io::Result<()> {
    rustix::thread::set_name(NAME)?;
    let mut question = [0; size_of::<c_int>()];
    while io::stdin().read_exact(&mut question).is_ok() {
        let signal = c_int::from_ne_bytes(question);
        let mut set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set, and a zeroed `timespec` means no waiting.
        let taken = unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), signal);
            libc::sigtimedwait(set.as_ptr(), ptr::null_mut(), &std::mem::zeroed())
        };
        io::stdout().write_all(&[u8::from(taken == signal)])?;
        io::stdout().flush()?;
    }
    Ok(())
}
