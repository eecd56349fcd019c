//! Ctrl-C for a program that catches it, but cannot act on it while it waits for a kernel.
//!
//! Python's handler only sets a flag, which nothing reads until the call returns. A library must
//! not touch the program's handlers, so `gpupool run` touches a file, and long waits look at that.

use std::time::{Duration, Instant};
use std::{env, fs};

/// Names the file whose time is that of the last SIGINT.
pub const VARIABLE: &str = "GPUPOOL_INTERRUPTED";
/// How often a wait asks [`is_overdue`].
pub const PERIOD: Duration = Duration::from_millis(500);
/// Why the work was stopped, for a message.
pub const CAUSE: &str = "a wait outlasted Ctrl-C by 3 s, so the program's GPU work was stopped";

/// How long the awaited work has to end by itself.
const GRACE: Duration = Duration::from_secs(3);
/// A wait that starts so soon after Ctrl-C counts too: a program that is exiting frees its memory.
const AFTERMATH: Duration = Duration::from_secs(1);

/// Whether the work behind a wait that began at `start` is to be stopped.
pub fn is_overdue(start: Instant) -> bool {
    let since = || fs::metadata(env::var_os(VARIABLE)?).ok()?.modified().ok()?.elapsed().ok();
    let waited = start.elapsed();
    waited >= GRACE && since().is_some_and(|since| (GRACE..=waited + AFTERMATH).contains(&since))
}
