//! `gpupool bench kernels`: the PTX that Numba emits for five common kernels, against plain Rust.

mod baseline;
mod races;
mod readiness;

use std::fmt::Write as _;
use std::io::{self, Write};

use serde_json::json;

use crate::Failure;
use races::{ROUNDS, Track};

#[derive(clap::Args)]
pub struct Options {
    /// Points along each side of the stencil's square. The other problems grow with it
    #[arg(long, default_value_t = 2048, value_parser = clap::value_parser!(u32).range(3..=8192))]
    size: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(&Options { size, json }: &Options) -> Result<(), Failure> {
    // SAFETY: the command has started no thread.
    let (device, _cache) = unsafe { readiness::open_with_own_cache() }?;
    let loads = readiness::measure(&device)?;
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let track = Track { device: &device, threads };
    let mut timings = Vec::from(track.jacobi(size)?);
    timings.push(track.matmul(size.div_ceil(4))?);
    timings.push(track.histogram(4 * size * size)?);
    timings.push(track.nbody(2 * size)?);
    let (name, optimised) = (&device.name, !cfg!(debug_assertions));
    let text = if json {
        let kernels = timings.iter().map(|it| {
            json!({
                "name": it.name, "device_ms": it.device_ms, "rust_ms": it.rust_ms,
                "ratio": it.device_ms / it.rust_ms, "problem": it.problem,
            })
        });
        let report = json!({
            "device": name, "threads": threads, "size": size, "release_build": optimised,
            "rounds": ROUNDS, "kernels": Vec::from_iter(kernels), "loads": loads,
        });
        format!("{report:#}\n")
    } else {
        let mut text = format!("{name}, {threads} thread(s)\n\n");
        let columns = ["size", "device ms", "Rust ms", "ratio"].map(|title| format!("{title:>12}"));
        writeln!(text, "{:<10}{}", "kernel", columns.concat())?;
        for it in timings {
            let (name, size) = (it.name, it.problem.size);
            let (device, rust, ratio) = (it.device_ms, it.rust_ms, it.device_ms / it.rust_ms);
            writeln!(text, "{name:<10}{size:>12}{device:>12.3}{rust:>12.3}{ratio:>12.2}")?;
        }
        writeln!(text, "\n{:<10}{:>12}{:>12}", "kernel", "compile ms", "cached ms")?;
        for it in loads {
            writeln!(text, "{:<10}{:>12.2}{:>12.2}", it.name, it.compile_ms, it.cached_ms)?;
        }
        text + "\n`jacobi` is a sweep and its norm together. The results match.\n"
    };
    if !optimised {
        crate::voice::say("this is not a release build, so its times say little");
    }
    Ok(io::stdout().write_all(text.as_bytes())?)
}
