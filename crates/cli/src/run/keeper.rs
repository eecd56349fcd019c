//! The process that takes and holds a pool's lease for `run`, and `run`'s line to it.
//!
//! It has a process group of its own and blocks every signal. So Ctrl-Z does not cost the lease, and when the line
//! closes, however `run` ended, it leaves the lease or the queue at once.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use gpupool_node::Installation;
use gpupool_pool::LeaseRequest;
use gpupool_pool::granted::Granted;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::witness::block_all_signals;
use crate::pool::Pool;
use crate::{Failure, voice};

/// `run`'s first message. A second, if there is one, is the mark of a program on the direct route.
#[derive(Serialize, Deserialize)]
pub struct Errand {
    pub url: String,
    pub token: String,
    pub request: LeaseRequest,
}

#[derive(Serialize, Deserialize)]
pub enum News {
    Notice(String),
    Granted(Granted),
    /// Why there is no lease, or no longer one.
    Ended(String),
}

/// Dropping it leaves the lease, and returns once the manager has confirmed that.
pub struct Keeper {
    process: Child,
    line: UnixStream,
}

impl Keeper {
    /// Returns once the lease is granted.
    pub fn lease(
        installation: &Installation,
        pool: &Pool,
        request: LeaseRequest,
    ) -> Result<(Self, Granted), Failure> {
        let (line, theirs) = UnixStream::pair()?;
        let mut command = installation.helper("keep");
        command.process_group(0).stderr(Stdio::null());
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        // SAFETY: the closure makes only async-signal-safe calls.
        unsafe { command.pre_exec(block_all_signals) };
        let mut keeper = Self { process: command.spawn()?, line };
        // The line ends with the keeper only if it holds the last copy of its end.
        drop(command);
        let errand = Errand { url: pool.url.to_string(), token: pool.token.to_string(), request };
        send(&keeper.line, &errand)?;
        loop {
            if let Some(granted) = keeper.hear()? {
                return Ok((keeper, granted));
            }
        }
    }

    pub fn take_direct_route(&mut self, mark: &str) {
        // If the keeper is gone, the line says so.
        let _ = send(&self.line, &mark);
    }

    /// Waits for one piece of news. The end of the lease is an error.
    pub fn hear(&mut self) -> Result<Option<Granted>, String> {
        match receive(&self.line).map_err(|_| "the process that held it was killed")? {
            News::Notice(words) => voice::say(words),
            News::Granted(granted) => return Ok(Some(granted)),
            News::Ended(why) => return Err(why),
        }
        Ok(None)
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.line.as_fd()
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.line.shutdown(Shutdown::Write);
        while let Ok(news) = receive(&self.line) {
            match news {
                News::Notice(words) => voice::say(words),
                News::Ended(why) => voice::say(format_args!("the lease is lost: {why}")),
                News::Granted(_) => {}
            }
        }
        let _ = self.process.wait();
    }
}

pub fn send(mut line: impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    line.write_all(&[&body.len().to_ne_bytes()[..], &body].concat())?;
    line.flush()
}

/// Reads no further than the message, so that the line stays readable while another waits.
pub fn receive<T: DeserializeOwned>(mut line: impl Read) -> io::Result<T> {
    let mut length = [0; size_of::<usize>()];
    line.read_exact(&mut length)?;
    let mut body = Vec::new();
    line.take(usize::from_ne_bytes(length) as u64).read_to_end(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}
