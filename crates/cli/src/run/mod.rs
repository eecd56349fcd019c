//! `gpupool run`: takes a lease, runs a program under it, and gives the lease back.

mod check;
mod demand;
pub mod environment;
mod eviction;
pub mod holding;
mod keeper;
pub mod observe;
mod program;
mod readings;
mod recording;
mod report;
pub mod route;
pub mod scratch;
mod slurm;
mod source;
mod wait_sites;
pub mod witness;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::{Command, ExitCode};

use gpupool_node::Installation;
use gpupool_pool::granted::Route;
use gpupool_wire::Secret;
use gpupool_wire::control::Cut;

use self::environment::Access;
use self::observe::Observer;
use self::program::Program;
use self::readings::Readings;
use self::route::{Choice, Plan};
use self::scratch::Scratch;
use self::source::Source;
use crate::options::{OriginOptions, SoftOptions};
use crate::{Failure, voice};

/// These three follow `env` and `timeout`.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    demand: demand::Options,
    #[command(flatten)]
    from: OriginOptions,
    /// Share one lease of the pool with your other runs that give this name, such as the ranks of one job
    #[arg(long, value_name = "NAME")]
    lease: Option<String>,
    /// In a Slurm job, lease as many devices as it has `gpupool` licenses, and show each task its own
    #[arg(long, conflicts_with_all = ["gpus", "lease"])]
    slurm: bool,
    /// How the program's calls reach the devices
    #[arg(long, value_enum, default_value_t)]
    route: Choice,
    /// Use gpupool's NCCL, which moves data on the copy engines, on the direct route to GPUs too
    #[arg(long)]
    nccl: bool,
    #[command(flatten)]
    software: SoftOptions,
    #[command(flatten)]
    check: check::Options,
    #[command(flatten)]
    observe: observe::Options,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(mut options: Options) -> Result<ExitCode, Failure> {
    voice::relay_warnings();
    let job = options.slurm.then(slurm::Job::current).transpose()?;
    if let Some(job) = &job {
        (options.demand.gpus, options.lease) = (job.gpus, Some(job.lease.clone()));
        options.demand.wait.get_or_insert(slurm::DEFAULT_WAIT);
    }
    let installation = Installation::locate()?;
    let scratch = Scratch::new(&installation)?;
    let needs_worker = options.demand.needs_worker().or(options.observe.given());
    options.route = options.check.route(options.route, needs_worker)?;
    options.demand.soft |= options.check.is_given();
    options.from.local |= options.check.is_given();
    if let (Some(flag), Choice::Direct) = (needs_worker, options.route) {
        return Err(format!(
            "{flag} needs a worker, and the direct route has none; use --route shm or tcp"
        )
        .into());
    }
    let observer = Observer::start(&options.observe, &scratch)?;
    let (mut source, granted) = Source::lease(&options, &installation, &scratch)?;

    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    let timeout = options.from.timeout();
    let may_be_local = options.route != Choice::Tcp;
    let is_local =
        Vec::from_iter(granted.parts.iter().map(|it| may_be_local && it.is_local(timeout)));
    let direct = granted.direct.as_ref().filter(|_| needs_worker.is_none());
    let check = options.check.start(direct.and_then(|driver| driver.soft_config.as_deref()))?;
    let plan = route::choose(options.route, direct, granted.software, &is_local)?;
    let access = match &plan {
        Plan::Direct(driver) => Access::Direct(driver),
        Plan::Workers(routes) => {
            let mut ticket = granted.ticket(routes, timeout);
            ticket.observation = observer.observation.clone();
            ticket.reaches_hidden_parts = job.is_some();
            Access::Worker(ticket)
        }
    };
    let mut mark = None;
    if matches!(plan, Plan::Direct(_)) && !source.is_private() {
        let mark = mark.insert(Secret::random()?.public_name("run"));
        command.env(eviction::VARIABLE, &mark);
        source.take_direct_route(mark);
    }
    // A private node has already used the caller's choice, to pick the GPUs that it leases.
    let choice_is_spent = source.is_private() && !granted.software;
    let choice = match job {
        Some(job) => Some(job.visible().into()),
        None => environment::callers_choice().filter(|_| !choice_is_spent),
    };
    let setting = environment::Setting {
        installation: &installation,
        scratch: &scratch,
        granted: &granted,
        choice,
        wants_nccl: options.nccl,
    };
    setting.apply(&access, &mut command)?;

    let may_have_neighbours = options.demand.terms(timeout).portion.cut != Cut::Whole;
    let readings = match &access {
        _ if !observer.reports() && (source.is_private() || !may_have_neighbours) => {
            Readings::default()
        }
        Access::Worker(ticket) => Readings::start(ticket, observer.reports()),
        Access::Direct(_) => Readings::start(&granted.ticket(&[Route::Shm], timeout), false),
    };
    let program = match Program::start(command, &installation, scratch.path()) {
        Ok(program) => program,
        Err(error) => {
            voice::say(format_args!("cannot run {}: {error}", options.command[0].display()));
            let found = error.kind() != ErrorKind::NotFound;
            return Ok(ExitCode::from(if found { CANNOT_EXECUTE } else { NOT_FOUND }));
        }
    };
    let status = program.wait(&mut source, mark.as_deref())?;
    let usage = readings.finish();
    let has_findings = check.map_or(Ok(false), check::Check::finish)?;
    drop(source);
    observer.finish(plan.name(), &granted.devices(), &usage)?;
    drop(scratch);
    Ok(if has_findings && status.success() {
        check::FOUND.into()
    } else {
        program::pass_on(status)
    })
}
