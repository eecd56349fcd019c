//! Convolutions and their two gradients, as matrix products with the image's patches.
//!
//! Tensors have five axes: images or filters, channels, and three of space.

use std::ops::Range;

use parking_lot::Mutex;

use crate::array::{Array, Kind, Layout, Real, zeros};
use crate::device::Memory;
use crate::parallel::{each, threads_for};
use crate::product::{Dense, pieces};
use crate::{Outcome, valid};

/// About how many values of patches are unfolded at once.
const UNFOLDED: usize = 1 << 17;

/// Which tensor is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Forward,
    Data,
    Filter,
}

/// How a filter moves along one axis of space.
#[derive(Clone, Copy)]
pub struct Slide {
    pub stride: usize,
    pub dilation: usize,
    pub padding: (usize, usize),
}

#[derive(Clone, Copy)]
pub struct Convolution {
    pub pass: Pass,
    pub x: Layout,
    pub w: Layout,
    pub y: Layout,
    /// Each number is below 2^31.
    pub slides: [Slide; 3],
    /// A true convolution, and not a cross-correlation.
    pub is_flipped: bool,
    /// Alpha and beta.
    pub blend: [f64; 2],
}

fn space(layout: &Layout) -> [usize; 3] {
    [2, 3, 4].map(|axis| layout.len(axis))
}

impl Convolution {
    pub fn check(&self) -> Outcome<()> {
        let Self { x, w, y, .. } = self;
        valid(
            [x, w, y].iter().all(|it| it.count() > 0 && it.is_spread()),
            "a tensor is empty or overlaps itself",
        )?;
        let groups = x.len(1) / w.len(1);
        let divides = x.len(1) % w.len(1) == 0 && w.len(0) % groups == 0;
        valid(
            divides && y.len(1) == w.len(0) && y.len(0) == x.len(0),
            "the channels or the images do not agree",
        )?;
        let fits = |axis: usize| {
            let Slide { stride, dilation, padding } = self.slides[axis];
            let reach = (space(w)[axis] - 1).checked_mul(dilation)?.checked_add(1)?;
            let room = (space(x)[axis] + padding.0 + padding.1).checked_sub(reach)?;
            Some(room.checked_div(stride)? + 1 == space(y)[axis])
        };
        valid(
            (0..3).all(|axis| fits(axis) == Some(true)),
            "the output's size does not follow from the input's",
        )
    }

    pub fn run(&self, memory: &Memory) -> Outcome<()> {
        if self.x.kind == Kind::F64 {
            self.run_in::<f64>(memory)
        } else {
            self.run_in::<f32>(memory)
        }
    }

    /// Visits the runs that make up a group's patches at some output positions. Each run is a range of
    /// a matrix with a column for each tap, and the first of its values in the image.
    fn for_runs(&self, positions: &Range<usize>, mut visit: impl FnMut(Range<usize>, usize)) {
        let (image, filter, output) = (space(&self.x), space(&self.w), space(&self.y));
        let (taps, across) = (filter.iter().product::<usize>(), self.slides[2]);
        let lines = positions.start / output[2]..positions.end.div_ceil(output[2]);
        for column in 0..self.w.len(1) * taps {
            let (channel, tap) = (column / taps, column % taps);
            let tap = if self.is_flipped { taps - 1 - tap } else { tap };
            let tap = [tap / filter[2] / filter[1], tap / filter[2] % filter[1], tap % filter[2]];
            let source = |axis: usize, at: usize| {
                let Slide { stride, dilation, padding } = self.slides[axis];
                (at * stride + tap[axis] * dilation)
                    .checked_sub(padding.0)
                    .filter(|&it| it < image[axis])
            };
            let first_from =
                |at: usize| at.saturating_sub(tap[2] * across.dilation).div_ceil(across.stride);
            let inside = first_from(across.padding.0)
                ..first_from(across.padding.0 + image[2]).min(output[2]);
            for line in lines.clone() {
                let origin = line * output[2];
                let run = positions.start.max(origin + inside.start)
                    ..positions.end.min(origin + inside.end);
                if !run.is_empty()
                    && let [Some(z), Some(y), Some(x)] = [
                        source(0, line / output[1]),
                        source(1, line % output[1]),
                        source(2, run.start - origin),
                    ]
                {
                    let at = column * positions.len() + run.start - positions.start;
                    visit(
                        at..at + run.len(),
                        ((channel * image[0] + z) * image[1] + y) * image[2] + x,
                    );
                }
            }
        }
    }

    fn unfold<R: Real>(&self, image: &[R], positions: &Range<usize>, patches: &mut [R]) {
        self.for_runs(positions, |run, first| match self.slides[2].stride {
            1 => patches[run.clone()].copy_from_slice(&image[first..first + run.len()]),
            stride => patches[run]
                .iter_mut()
                .zip(image[first..].iter().step_by(stride))
                .for_each(|(to, from)| *to = *from),
        });
    }

    fn fold<R: Real>(&self, patches: &[R], positions: &Range<usize>, image: &mut [R]) {
        self.for_runs(positions, |run, first| {
            let targets = image[first..].iter_mut().step_by(self.slides[2].stride);
            targets.zip(&patches[run]).for_each(|(to, from)| *to = *to + *from);
        });
    }

    /// Does one group of one image. `gradient` is that of the group's filters, and is added to.
    fn convolve<R: Real>(
        &self,
        memory: &Memory,
        [x, y]: [Array<'_>; 2],
        w: &[R],
        gradient: &mut [R],
    ) -> Outcome<()> {
        let (filters, all) = (y.len(1), space(&y).iter().product::<usize>());
        let taps = self.w.count() / self.w.len(0);
        let mut image = if self.pass == Pass::Data { zeros(x.count())? } else { x.read::<R>()? };
        let mut output =
            if self.pass == Pass::Forward { zeros(y.count())? } else { y.read::<R>()? };
        for positions in pieces(all, (UNFOLDED / taps).max(64)) {
            memory.check()?;
            let (count, mut patches) = (positions.len(), zeros(positions.len() * taps)?);
            let output = &mut output[positions.start..];
            if self.pass == Pass::Data {
                let w = Dense::new(w, (taps, filters), taps).transposed();
                Dense::new(output, (count, filters), all).multiply(w, &mut patches, count);
                self.fold(&patches, &positions, &mut image);
                continue;
            }
            self.unfold(&image, &positions, &mut patches);
            let patches = Dense::new(&patches, (count, taps), count);
            if self.pass == Pass::Forward {
                patches.multiply(Dense::new(w, (taps, filters), taps), output, all);
            } else {
                patches.transposed().multiply(
                    Dense::new(output, (count, filters), all),
                    gradient,
                    taps,
                );
            }
        }
        match self.pass {
            Pass::Forward => y.blend(output, self.blend),
            Pass::Data => x.blend(image, self.blend),
            Pass::Filter => Ok(()),
        }
    }

    fn run_in<R: Real>(&self, memory: &Memory) -> Outcome<()> {
        let reach = |layout: Layout, pass: Pass| {
            if pass == self.pass { layout.writable(memory) } else { layout.readable(memory) }
        };
        let (x, w, y) = (
            reach(self.x, Pass::Data)?,
            reach(self.w, Pass::Filter)?,
            reach(self.y, Pass::Forward)?,
        );
        let (images, groups) = (x.len(0), x.len(1) / w.len(1));
        let (channels, filters, weights) = (w.len(1), w.len(0) / groups, w.count() / groups);
        let part = |image, group: usize| {
            [(x, channels), (y, filters)]
                .map(|(it, len)| it.pick(0, image).narrow(1, group * len..(group + 1) * len))
        };
        let threads = threads_for(&[y.count(), weights / filters, 4]);
        if self.pass != Pass::Filter {
            let w = w.read::<R>()?;
            return each(memory, threads, images * groups, &|task| {
                let (image, group) = (task / groups, task % groups);
                self.convolve(memory, part(image, group), &w[group * weights..], &mut [])
            });
        }
        // Each thread sums its own images, so that the order of the sums does not depend on timing.
        let shares = Vec::from_iter(
            pieces(images, images.div_ceil(threads)).map(|it| (it, Mutex::default())),
        );
        each(memory, threads, shares.len(), &|share| {
            let ((images, result), mut sums) = (&shares[share], zeros::<R>(w.count())?);
            for (group, sums) in sums.chunks_exact_mut(weights).enumerate() {
                images
                    .clone()
                    .try_for_each(|image| self.convolve(memory, part(image, group), &[], sums))?;
            }
            *result.lock() = sums;
            Ok(())
        })?;
        let sums =
            shares.into_iter().map(|(_, sums)| sums.into_inner()).reduce(|mut all: Vec<R>, one| {
                all.iter_mut().zip(one).for_each(|(sum, value)| *sum = *sum + value);
                all
            });
        w.blend(sums.unwrap_or_default(), self.blend)
    }
}
