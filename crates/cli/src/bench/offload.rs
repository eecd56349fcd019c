//! `gpupool bench offload`: moving what is in use to the device, against leaving memory where it spilled.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use clap::ValueEnum;
use gpupool_node::Installation;
use gpupool_wire::accounts::PIECE_BYTES;
use serde_json::{Value, json};

use super::device::Device;
use crate::{Failure, quantity};

/// Half as much again as fits.
const ARRAYS: usize = 12;
const FITTING: usize = 8;
const HOT: usize = 4;
const ARRAY_BYTES: u32 = 4 << 20;
const THREADS: u32 = 256;

#[derive(clap::Args)]
pub struct Options {
    /// What the software device's link to the host carries in a second
    #[arg(long, value_name = "SIZE", default_value = "500MB", value_parser = link)]
    link: u64,
    /// How many times each workload goes through its arrays
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(2..=100_000))]
    rounds: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn link(text: &str) -> Result<u64, String> {
    let rate = Some(quantity::size(text)?).filter(|&bytes| bytes >= 1_000_000);
    rate.ok_or_else(|| "it must be at least 1MB".into())
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    HotLast,
    HotChanges,
    Cycle,
}

impl Workload {
    fn title(self) -> &'static str {
        match self {
            Self::HotLast => "hot data allocated last",
            Self::HotChanges => "hot set changes halfway",
            Self::Cycle => "cycle through all the data",
        }
    }

    fn arrays(self, round: u32, rounds: u32) -> std::ops::Range<usize> {
        match self {
            Self::HotChanges if round >= rounds / 2 => 0..HOT,
            Self::HotLast | Self::HotChanges => ARRAYS - HOT..ARRAYS,
            Self::Cycle => 0..ARRAYS,
        }
    }
}

/// The program that is measured. It prints its device's name and the seconds that its kernels took.
pub fn play(workload: Workload, rounds: u32) -> Result<(), Failure> {
    let device = Device::load("libcuda.so.1".as_ref())?;
    let kernel = device.kernel(include_str!("increment.ptx"))?;
    let count = ARRAY_BYTES / 8;
    let zeros = vec![0.0_f64; count as usize];
    let upload = |_| device.upload(&zeros, &[count.into()]);
    let arrays = (0..ARRAYS).map(upload).collect::<Result<Vec<_>, _>>()?;
    let mut uses = [0.0; ARRAYS];
    let mut increment = |index: usize| {
        uses[index] += 1.0;
        // SAFETY: the kernel takes one array.
        unsafe { device.run(kernel, [[count / THREADS, 1], [THREADS, 1]], &[&arrays[index]], 1) }
    };
    // The first launch compiles.
    increment(0)?;
    let started = Instant::now();
    (0..rounds).flat_map(|round| workload.arrays(round, rounds)).try_for_each(increment)?;
    let seconds = started.elapsed().as_secs_f64();
    for (index, array) in arrays.iter().enumerate() {
        if device.download(array)?.iter().any(|&value| value != uses[index]) {
            return Err(format!("array {index} does not hold what was computed").into());
        }
    }
    Ok(serde_json::to_writer(io::stdout(), &(device.name, seconds))?)
}

/// The device's name, and the figures. A device that cannot map host memory leaves it where it spilled.
fn measure(name: &str, moves: bool, options: &Options) -> Result<(String, Value), Failure> {
    let (installation, folder) = (Installation::locate()?, tempfile::tempdir()?);
    let report = folder.path().join("report");
    let bytes = |arrays: usize| arrays as u64 * u64::from(ARRAY_BYTES);
    let mappings = if moves { "on" } else { "off" };
    let settings = format!("host_link={},host_mappings={mappings}", options.link);
    let mut run = Command::new(installation.command());
    run.env("GPUPOOL_SOFT_SETTINGS", settings);
    run.args(["run", "--local", "--soft", "--report"]).arg(&report);
    run.arg(format!("--memory={}B", bytes(FITTING) + PIECE_BYTES));
    run.arg(format!("--offload={}B", bytes(ARRAYS - FITTING)));
    run.arg("--").arg(installation.command());
    run.args(["bench", "offloader", name, &options.rounds.to_string()]);
    let output = run.stdin(Stdio::null()).output()?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{name} failed ({}):\n{}", output.status, said.trim_end()).into());
    }
    let (device, seconds): (String, f64) = serde_json::from_slice(&output.stdout)?;
    let report: Value = serde_json::from_slice(&std::fs::read(report)?)?;
    let mut figures = report["offload"].clone();
    figures["seconds"] = seconds.into();
    Ok((device, figures))
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let (mut device, mut workloads, mut rows) = (String::new(), Vec::new(), String::new());
    for workload in Workload::value_variants() {
        let name = workload.to_possible_value().ok_or("a workload has no name")?;
        let (spilled, moved);
        (_, spilled) = measure(name.get_name(), false, options)?;
        (device, moved) = measure(name.get_name(), true, options)?;
        let read = |figures: &Value, key: &str| figures[key].as_f64().unwrap_or(f64::NAN);
        let speedup = read(&spilled, "seconds") / read(&moved, "seconds");
        write!(rows, "{:<28}", workload.title())?;
        for figures in [&spilled, &moved] {
            let percent = 100.0 * read(figures, "touched_on_device");
            write!(rows, "{:>9.2} s{percent:>10.0}%", read(figures, "seconds"))?;
        }
        let mebibytes =
            (read(&moved, "bytes_moved_in") + read(&moved, "bytes_moved_out")) / 1_048_576.0;
        writeln!(rows, "{mebibytes:>7.0} MiB{speedup:>9.2}x")?;
        workloads.push(json!({
            "workload": name.get_name(),
            "allocation_order": spilled,
            "by_use": moved,
            "speedup": speedup,
        }));
    }
    let mut out = io::stdout();
    if options.json {
        let (link, rounds) = (options.link, options.rounds);
        let all = json!({"device": device, "link_bytes_per_second": link, "rounds": rounds, "workloads": workloads});
        return Ok(writeln!(out, "{all:#}")?);
    }
    let (mebibytes, link) = (ARRAY_BYTES >> 20, options.link / 1_000_000);
    writeln!(
        out,
        "{device}, host link {link} MB/s: {ARRAYS} arrays of {mebibytes} MiB, of which {FITTING} fit\n"
    )?;
    writeln!(out, "{:28}{:>22}{:>22}", "", "in allocation order", "moved by use")?;
    let columns = format!("{:>11}{:>11}", "time", "on device");
    Ok(write!(out, "{:28}{columns}{columns}{:>11}{:>10}\n{rows}", "", "moved", "speed-up")?)
}
