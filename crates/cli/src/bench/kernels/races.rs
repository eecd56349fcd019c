//! Each kernel's problem, its race against Rust, and the check that the two agree.

use std::time::Instant;

use serde::Serialize;

use super::baseline::{BINS, Baseline};
use crate::Failure;
use crate::bench::device::{Argument, Device};

/// Each time is that of the best round, divided by the repeats in a round.
pub const ROUNDS: u32 = 12;

/// What another implementation needs in order to do the same work in the same way.
#[derive(Clone, Copy, Serialize)]
pub struct Problem {
    /// The length of a square's side, or of a list.
    pub size: u32,
    grid: [u32; 2],
    /// Each kernel is written for its block.
    block: [u32; 2],
    repeats: u32,
}

impl Problem {
    /// A thread for each element of a square.
    fn square(size: u32, block: [u32; 2], repeats: u32) -> Self {
        Self { size, grid: block.map(|extent| size.div_ceil(extent)), block, repeats }
    }
}

pub struct Timing {
    pub name: &'static str,
    pub problem: Problem,
    pub device_ms: f64,
    pub rust_ms: f64,
}

pub struct Track<'a> {
    pub device: &'a Device,
    pub threads: usize,
}

/// The same numbers in every run.
fn random<T>(count: u32, seed: u64, draw: impl Fn(&mut fastrand::Rng) -> T) -> Vec<T> {
    let mut generator = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| draw(&mut generator)).collect()
}

fn checked(timing: Timing, agrees: bool) -> Result<Timing, Failure> {
    match agrees {
        true => Ok(timing),
        false => Err(format!("`{}` on the software device differs from Rust", timing.name).into()),
    }
}

impl Track<'_> {
    /// The two take turns, so that other load on the machine falls on both.
    ///
    /// # Safety
    /// The kernel's parameters must be those of `arrays`.
    unsafe fn race(
        &self,
        (name, ptx): (&'static str, &str),
        problem: Problem,
        arrays: &[&dyn Argument],
        mut rust: impl FnMut(&Baseline, u32),
    ) -> Result<Timing, Failure> {
        let Problem { size, grid, block, repeats } = problem;
        let kernel = self.device.kernel(ptx)?;
        let baseline = Baseline { size: size as usize, threads: self.threads };
        let mut best = Timing { name, problem, device_ms: f64::INFINITY, rust_ms: f64::INFINITY };
        let each_ms = |start: Instant| start.elapsed().as_secs_f64() * 1e3 / f64::from(repeats);
        for _ in 0..ROUNDS {
            let start = Instant::now();
            // SAFETY: the caller vouches for the parameters.
            unsafe { self.device.run(kernel, [grid, block], arrays, repeats) }?;
            best.device_ms = best.device_ms.min(each_ms(start));
            let start = Instant::now();
            rust(&baseline, repeats);
            best.rust_ms = best.rust_ms.min(each_ms(start));
        }
        Ok(best)
    }

    /// The stencil, the reduction, and the two together.
    pub fn jacobi(&self, size: u32) -> Result<[Timing; 3], Failure> {
        let (device, problem) = (self.device, Problem::square(size, [32, 8], 8));
        let old = random(size * size, 1, fastrand::Rng::f64);
        let (mut new, square) = (old.clone(), [size.into(); 2]);
        let (old_array, new_array) = (device.upload(&old, &square)?, device.upload(&new, &square)?);
        let kernel = ("sweep", include_str!("sweep.ptx"));
        let rust = |rust: &Baseline, repeats| rust.sweep(&mut new, &old, repeats);
        // SAFETY: the kernel takes two planes.
        let sweep = unsafe { self.race(kernel, problem, &[&new_array, &old_array], rust) }?;
        let sweep = checked(sweep, device.download(&new_array)? == new)?;

        let (sum, mut total) = (device.upload(&[0.0_f64], &[1])?, 0.0);
        let kernel = ("norm", include_str!("add_squared_change.ptx"));
        let rust = |rust: &Baseline, repeats| total += rust.squared_change(&new, &old, repeats);
        // SAFETY: the kernel takes a vector and two planes.
        let norm = unsafe { self.race(kernel, problem, &[&sum, &new_array, &old_array], rust) }?;
        let norm = checked(norm, (device.download(&sum)?[0] - total).abs() <= 1e-9 * total)?;
        let (device_ms, rust_ms) = (sweep.device_ms + norm.device_ms, sweep.rust_ms + norm.rust_ms);
        Ok([sweep, norm, Timing { name: "jacobi", problem, device_ms, rust_ms }])
    }

    /// Both sides add the same fused products in the same order, so they agree exactly.
    pub fn matmul(&self, size: u32) -> Result<Timing, Failure> {
        let [a, b, mut product] =
            [2, 3, 4].map(|seed| random(size * size, seed, fastrand::Rng::f32));
        let upload = |values| self.device.upload::<f32>(values, &[size.into(); 2]);
        let (left, right, found) = (upload(&a)?, upload(&b)?, upload(&product)?);
        let kernel = ("matmul", include_str!("matmul.ptx"));
        let problem = Problem::square(size, [16, 16], 2);
        let rust = |rust: &Baseline, repeats| rust.multiply(&mut product, &a, &b, repeats);
        // SAFETY: the kernel takes three matrices.
        let timing = unsafe { self.race(kernel, problem, &[&found, &left, &right], rust) }?;
        checked(timing, self.device.download(&found)? == product)
    }

    pub fn histogram(&self, size: u32) -> Result<Timing, Failure> {
        let (data, mut counts) = (random(size, 5, |generator| generator.u8(..)), [0; BINS]);
        let bytes = self.device.upload(&data, &[size.into()])?;
        let found = self.device.upload(&counts, &[BINS as u64])?;
        let kernel = ("histogram", include_str!("histogram.ptx"));
        // Each thread counts about 64 bytes.
        let problem =
            Problem { size, grid: [size.div_ceil(64 * 256), 1], block: [256, 1], repeats: 2 };
        let rust = |rust: &Baseline, repeats| rust.count(&mut counts, &data, repeats);
        // SAFETY: the kernel takes two vectors.
        let timing = unsafe { self.race(kernel, problem, &[&found, &bytes], rust) }?;
        checked(timing, self.device.download(&found)? == counts)
    }

    pub fn nbody(&self, size: u32) -> Result<Timing, Failure> {
        let bodies = random(size, 6, |generator| [(); 4].map(|()| generator.f32()));
        let mut velocities = vec![[0.0; 3]; bodies.len()];
        let all = self.device.upload(bodies.as_flattened(), &[size.into(), 4])?;
        let found = self.device.upload(velocities.as_flattened(), &[size.into(), 3])?;
        let kernel = ("nbody", include_str!("nbody.ptx"));
        let problem = Problem { size, grid: [size.div_ceil(128), 1], block: [128, 1], repeats: 2 };
        let rust = |rust: &Baseline, repeats| rust.attract(&mut velocities, &bodies, repeats);
        // SAFETY: the kernel takes two matrices.
        let timing = unsafe { self.race(kernel, problem, &[&found, &all], rust) }?;
        let mut pairs = self.device.download(&found)?.into_iter().zip(velocities.as_flattened());
        checked(timing, pairs.all(|(found, wanted)| (found - wanted).abs() <= 1e-5 * wanted.abs()))
    }
}
