//! Children that must not outlive the command.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, set_parent_process_death_signal};

/// Has the child get `signal` when the thread that starts it ends.
pub fn tied(command: &mut Command, signal: Signal) -> &mut Command {
    // SAFETY: the closure makes one system call, and does not allocate.
    unsafe { command.pre_exec(move || Ok(set_parent_process_death_signal(Some(signal))?)) }
}
