//! What a program's processes tell `gpupool run` about themselves, through files in its temporary folder.
//!
//! Both ends are the same installation and the files go with the run, so their layouts are not kept stable. Whatever a
//! process has written is there even if it is killed.

pub mod journal;
pub mod sites;
pub mod tally;

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest round trip that may be added.
pub const MAX_ADDED_RTT: Duration = Duration::from_secs(1);

/// What `run` was asked to add and to watch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub added_rtt: Duration,
    pub tally: Option<PathBuf>,
    pub journal: Option<PathBuf>,
    /// Whether the tally is to have the line of Python behind each host wait, which takes time to find.
    pub finds_lines: bool,
}

/// Nanoseconds on a clock that all processes of this machine share.
pub fn now() -> i64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}
