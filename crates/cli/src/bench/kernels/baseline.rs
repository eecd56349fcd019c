//! The kernels as plain Rust loops, given every advantage: whole rows, the widest vectors
//! that the processor has, and threads that never wait for each other between repeats.

use std::hint::black_box;
use std::thread;

/// Independent sums, so that additions can overlap.
const ACCUMULATORS: usize = 16;

pub const BINS: usize = 256;
/// What the n-body kernel adds to each squared distance, and its time step.
const SOFTENING: f32 = 0.01;
const STEP: f32 = 0.01;

pub struct Baseline {
    /// The length of a square's side, or of a list.
    pub size: usize,
    pub threads: usize,
}

/// Runs `work`, compiled for AVX2 and FMA where there are those. It must be inlined to gain from it.
fn with_widest_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has the features.
        return unsafe { with_avx2(work) };
    }
    work()
}

#[inline(always)]
fn sweep_rows(new: &mut [f64], old: &[f64], size: usize) {
    for (new, old) in new.chunks_exact_mut(size).zip(old.windows(3 * size).step_by(size)) {
        let (above, row, below) = (&old[1..size], &old[size..2 * size], &old[2 * size + 1..]);
        let neighbours = row.iter().zip(&row[2..]).zip(above).zip(below);
        for (point, (((left, right), up), down)) in new[1..].iter_mut().zip(neighbours) {
            *point = 0.25 * (left + right + up + down);
        }
    }
}

#[inline(always)]
fn squared_change_of_rows(new: &[f64], old: &[f64], size: usize) -> f64 {
    let (mut sums, mut rest) = ([0.0; ACCUMULATORS], 0.0);
    for (new, old) in new.chunks_exact(size).zip(old.chunks_exact(size)) {
        let (new, new_rest) = new[1..size - 1].as_chunks::<ACCUMULATORS>();
        let (old, old_rest) = old[1..size - 1].as_chunks::<ACCUMULATORS>();
        for (new, old) in new.iter().zip(old) {
            for lane in 0..ACCUMULATORS {
                sums[lane] += (new[lane] - old[lane]).powi(2);
            }
        }
        rest += new_rest.iter().zip(old_rest).map(|(new, old)| (new - old).powi(2)).sum::<f64>();
    }
    sums.iter().sum::<f64>() + rest
}

#[inline(always)]
fn multiply_rows(product: &mut [f32], a: &[f32], b: &[f32], size: usize) {
    for (sums, factors) in product.chunks_exact_mut(size).zip(a.chunks_exact(size)) {
        sums.fill(0.0);
        for (factor, row) in factors.iter().zip(b.chunks_exact(size)) {
            sums.iter_mut().zip(row).for_each(|(sum, other)| *sum = factor.mul_add(*other, *sum));
        }
    }
}

#[inline(always)]
fn accelerate(velocities: &mut [[f32; 3]], own: &[[f32; 4]], all: &[[f32; 4]]) {
    for (velocities, own) in velocities.chunks_mut(ACCUMULATORS).zip(own.chunks(ACCUMULATORS)) {
        let along = |axis: usize| -> [f32; ACCUMULATORS] {
            std::array::from_fn(|lane| own.get(lane).map_or(0.0, |body| body[axis]))
        };
        let (places, mut sums) = ([0, 1, 2].map(along), [[0.0_f32; ACCUMULATORS]; 3]);
        for &[x, y, z, mass] in all {
            for lane in 0..ACCUMULATORS {
                let (dx, dy, dz) = (x - places[0][lane], y - places[1][lane], z - places[2][lane]);
                let inverse = (dz.mul_add(dz, dx.mul_add(dx, dy * dy)) + SOFTENING).sqrt().recip();
                let pull = mass * inverse * inverse * inverse;
                sums[0][lane] = dx.mul_add(pull, sums[0][lane]);
                sums[1][lane] = dy.mul_add(pull, sums[1][lane]);
                sums[2][lane] = dz.mul_add(pull, sums[2][lane]);
            }
        }
        for (lane, velocity) in velocities.iter_mut().enumerate() {
            (0..3).for_each(|axis| velocity[axis] += STEP * sums[axis][lane]);
        }
    }
}

/// Gives each share a thread, which does `work` on it so many times.
fn on_threads<T: Send>(
    shares: impl Iterator<Item = T>,
    repeats: u32,
    work: impl Fn(&mut T) + Sync,
) {
    let work = &work;
    thread::scope(|scope| {
        for mut share in shares {
            scope.spawn(move || {
                for _ in 0..repeats {
                    with_widest_vectors(
                        #[inline(always)]
                        || work(black_box(&mut share)),
                    );
                }
            });
        }
    });
}

impl Baseline {
    /// How many points of interior rows each thread has.
    fn share(&self) -> usize {
        (self.size - 2).div_ceil(self.threads) * self.size
    }

    pub fn sweep(&self, new: &mut [f64], old: &[f64], repeats: u32) {
        let (size, share) = (self.size, self.share());
        let bands = new[size..size * (size - 1)].chunks_mut(share).zip((0..).step_by(share));
        on_threads(
            bands,
            repeats,
            #[inline(always)]
            |(band, start)| sweep_rows(band, &old[*start..], size),
        );
    }

    /// The sum, over all repeats, of the squares of the interior points' changes.
    pub fn squared_change(&self, new: &[f64], old: &[f64], repeats: u32) -> f64 {
        let (size, mut sums) = (self.size, vec![0.0; self.threads]);
        let [new, old] = [new, old].map(|all| all[size..size * (size - 1)].chunks(self.share()));
        on_threads(
            sums.iter_mut().zip(new.zip(old)),
            repeats,
            #[inline(always)]
            |(sum, (new, old))| **sum += squared_change_of_rows(new, old, size),
        );
        sums.iter().sum()
    }

    pub fn multiply(&self, product: &mut [f32], a: &[f32], b: &[f32], repeats: u32) {
        let share = self.size.div_ceil(self.threads) * self.size;
        on_threads(
            product.chunks_mut(share).zip(a.chunks(share)),
            repeats,
            #[inline(always)]
            |(product, a)| multiply_rows(product, a, b, self.size),
        );
    }

    /// Adds the bytes to the counts, once for each repeat.
    pub fn count(&self, counts: &mut [u32; BINS], data: &[u8], repeats: u32) {
        let mut parts = vec![[0_u32; BINS]; self.threads];
        let shares = parts.iter_mut().zip(data.chunks(self.size.div_ceil(self.threads)));
        on_threads(shares, repeats, |(part, data)| {
            let mut own = **part;
            data.iter().for_each(|&byte| own[usize::from(byte)] += 1);
            **part = own;
        });
        (0..BINS).for_each(|bin| counts[bin] += parts.iter().map(|part| part[bin]).sum::<u32>());
    }

    /// Adds a step of gravity to the velocities, once for each repeat.
    pub fn attract(&self, velocities: &mut [[f32; 3]], bodies: &[[f32; 4]], repeats: u32) {
        let share = self.size.div_ceil(self.threads);
        on_threads(
            velocities.chunks_mut(share).zip(bodies.chunks(share)),
            repeats,
            #[inline(always)]
            |(velocities, own)| accelerate(velocities, own, bodies),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_interior_point_is_done_once_however_rows_are_shared() {
        for (size, threads) in [(3, 1), (3, 4), (21, 2), (40, 7)] {
            let old: Vec<_> = (0..).map(|i: u32| f64::from(i * i % 17)).take(size * size).collect();
            let (mut expected, mut change) = (old.clone(), 0.0);
            for at in (1..size - 1).flat_map(|y| (1..size - 1).map(move |x| y * size + x)) {
                expected[at] = (old[at - 1] + old[at + 1] + old[at - size] + old[at + size]) / 4.0;
                change += (expected[at] - old[at]).powi(2);
            }
            let (baseline, mut new) = (Baseline { size, threads }, old.clone());
            baseline.sweep(&mut new, &old, 2);
            assert_eq!(new, expected);
            assert_eq!(baseline.squared_change(&new, &old, 3), 3.0 * change);
        }
    }
}
