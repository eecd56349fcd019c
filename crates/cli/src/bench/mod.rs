//! `gpupool bench`: measurements, each beside a baseline from the same run.

pub mod calls;
mod collectives;
mod device;
mod kernels;
mod leases;
mod offload;
mod overlap;
mod placement;
mod ranks;
mod replay;
mod sleeper;
mod slices;

use crate::Failure;

#[derive(clap::Subcommand)]
pub enum Bench {
    /// Time each kind of call on each route, against the raw transport
    Calls(calls::Options),
    /// Time each collective by size, against the same bytes as bare peer copies
    Collectives(collectives::Options),
    /// Run a matrix product with a collective in five ways, against the ideal overlap
    Overlap(overlap::Options),
    #[command(hide = true)]
    Member,
    /// Time five Numba kernels on the software device, against the same work in plain Rust
    Kernels(kernels::Options),
    /// Time a manager's grants among simulated nodes, against a bare request and a bare fsync
    Leases(leases::Options),
    /// Fill a traced cluster by the manager's policy, against best fit and random choice
    Placement(placement::Options),
    /// Time offloading that moves what is in use, against spilling in allocation order
    Offload(offload::Options),
    #[command(hide = true)]
    Offloader { workload: offload::Workload, rounds: u32 },
    /// Reissue a trace's calls through a worker, against the direct route
    Replay(replay::Options),
    #[command(hide = true)]
    Player { script: std::path::PathBuf },
    /// Run a command on each slice of a GPU and rank them, then compare the ways to share one
    Slices(slices::Options),
    #[command(hide = true)]
    Copy { command: Vec<std::ffi::OsString> },
    #[command(hide = true)]
    Timed,
}

pub fn run(bench: Bench) -> Result<(), Failure> {
    match bench {
        Bench::Calls(options) => calls::run(&options),
        Bench::Collectives(options) => collectives::run(&options),
        Bench::Overlap(options) => overlap::run(&options),
        Bench::Member => ranks::member::serve(),
        Bench::Kernels(options) => kernels::run(&options),
        Bench::Leases(options) => leases::run(&options),
        Bench::Placement(options) => placement::run(&options),
        Bench::Offload(options) => offload::run(&options),
        Bench::Offloader { workload, rounds } => offload::play(workload, rounds),
        Bench::Replay(options) => replay::run(&options),
        Bench::Player { script } => replay::player::serve(&script),
        Bench::Slices(options) => slices::run(&options),
        Bench::Copy { command } => slices::copy::serve(&command),
        Bench::Timed => slices::timed::run(),
    }
}
