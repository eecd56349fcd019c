//! How long a kernel takes from its PTX to its machine code, without the compile cache and with it.

use std::time::Instant;

use serde::Serialize;
use tempfile::TempDir;

use crate::Failure;
use crate::bench::device::Device;

const KERNELS: [(&str, &str); 5] = [
    ("sweep", include_str!("sweep.ptx")),
    ("norm", include_str!("add_squared_change.ptx")),
    ("matmul", include_str!("matmul.ptx")),
    ("histogram", include_str!("histogram.ptx")),
    ("nbody", include_str!("nbody.ptx")),
];
/// Each time is that of the best round.
const ROUNDS: u32 = 3;

#[derive(Serialize)]
pub struct Readiness {
    pub name: &'static str,
    pub compile_ms: f64,
    pub cached_ms: f64,
}

/// Opens the device with an empty cache, which lasts as long as the folder does.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn open_with_own_cache() -> Result<(Device, TempDir), Failure> {
    let cache = TempDir::with_prefix("gpupool-bench-")?;
    // SAFETY: the caller's promise.
    unsafe { std::env::set_var("GPUPOOL_CACHE_DIR", cache.path()) };
    Ok((Device::open()?, cache))
}

pub fn measure(device: &Device) -> Result<Vec<Readiness>, Failure> {
    let time = |ptx: &str| -> Result<f64, Failure> {
        let start = Instant::now();
        device.compile(device.kernel(ptx)?)?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    let best = |(name, ptx): (_, &str)| {
        let mut best = Readiness { name, compile_ms: f64::MAX, cached_ms: f64::MAX };
        for round in 0..ROUNDS {
            // The cache knows a module by its text, and two loads of one text share nothing else.
            let ptx = format!("{ptx}\n// {round}\n");
            best.compile_ms = best.compile_ms.min(time(&ptx)?);
            best.cached_ms = best.cached_ms.min(time(&ptx)?);
        }
        Ok(best)
    };
    KERNELS.into_iter().map(best).collect()
}
