//! The `gpupool` command: it parses, calls the other crates and prints.
//!
//! It must not know how calls travel or how a node keeps its leases.

mod advise;
mod bench;
mod doctor;
mod internal;
mod manager;
mod node;
mod options;
mod pool;
mod remote;
mod run;
mod tie;
mod voice;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpupool_wire::quantity;

/// An error that is only ever printed.
type Failure = Box<dyn std::error::Error>;

/// Gives an unmodified CUDA program GPUs from this machine or another.
#[derive(Parser)]
#[command(name = "gpupool", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Lease devices and run a program on them
    Run(run::Options),
    /// Offer this machine's devices to others
    Node(node::Options),
    /// Pool the devices of many nodes, and lease them to any machine
    Manager(manager::Options),
    #[command(flatten)]
    Pool(pool::Command),
    /// Check the installation and the driver, a node or a pool, and say how to fix what fails
    Doctor(doctor::Options),
    /// Read profiler traces, and predict how their program would run on a remote GPU
    Advise(advise::Options),
    /// Measure gpupool against a baseline
    #[command(subcommand)]
    Bench(bench::Bench),
    #[command(subcommand, hide = true)]
    Internal(internal::Helper),
}

fn main() -> ExitCode {
    // `run` passes on its program's status, so its own failures need one that programs do not use.
    let is_run = std::env::args_os().nth(1).is_some_and(|word| word == "run");
    let (misuse, failure) = if is_run { (run::OWN_FAILURE, run::OWN_FAILURE) } else { (2, 1) };
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { misuse } else { 0 });
        }
    };
    // SAFETY: this installs no handler. If SIGCHLD came to us ignored, no child could be waited for.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    dispatch(cli.command).unwrap_or_else(|error| {
        voice::say(error);
        ExitCode::from(failure)
    })
}

fn dispatch(command: Command) -> Result<ExitCode, Failure> {
    match command {
        Command::Run(options) => return run::run(options),
        Command::Doctor(options) => return doctor::run(&options),
        Command::Node(options) => node::run(&options)?,
        Command::Manager(options) => manager::run(&options)?,
        Command::Pool(command) => pool::run(command)?,
        Command::Advise(options) => advise::run(&options)?,
        Command::Bench(bench) => bench::run(bench)?,
        Command::Internal(helper) => internal::run(helper)?,
    }
    Ok(ExitCode::SUCCESS)
}
