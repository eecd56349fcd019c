//! Batch normalisation, in double precision.
//!
//! A *feature* is one element of the parameters. Its samples are the part of a tensor that it covers:
//! the whole of each axis along which the parameters have one element.

use crate::array::{AXES, Array, Layout};
use crate::device::Memory;
use crate::parallel::{each, threads_for};
use crate::{Outcome, valid};

pub struct Normalisation {
    pub x: Layout,
    pub scale: Layout,
    pub epsilon: f64,
    /// `y`, or the gradient of `x`, and its alpha and beta.
    pub output: Layout,
    pub blend: [f64; 2],
    pub step: Step,
}

/// Addresses are those of arrays that are laid out as the scale is.
pub enum Step {
    Inference {
        bias: u64,
        /// The mean and the variance.
        estimated: [u64; 2],
    },
    Training {
        bias: u64,
        /// The mean and the variance, which move by this part of the way to the batch's.
        running: Option<([u64; 2], f64)>,
        /// The mean, and the inverse of the standard deviation.
        saved: Option<[u64; 2]>,
    },
    Backward {
        dy: Layout,
        saved: Option<[u64; 2]>,
        /// Those of the scale and the bias, and their alpha and beta.
        gradients: ([u64; 2], [f64; 2]),
    },
}

fn mean_and_variance(samples: &[f64]) -> [f64; 2] {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    [mean, samples.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count]
}

impl Normalisation {
    pub fn check(&self) -> Outcome<()> {
        let dy = if let Step::Backward { dy, .. } = self.step { dy } else { self.x };
        let tensors = [self.x, self.output, dy];
        valid(tensors.iter().all(|it| it.lens() == self.x.lens()), "the tensors' shapes differ")?;
        valid(
            tensors.iter().chain([&self.scale]).all(Layout::is_spread),
            "a tensor overlaps itself",
        )?;
        let covers = |axis| [1, self.x.len(axis)].contains(&self.scale.len(axis));
        valid((0..AXES).all(covers), "the parameters' shape does not suit the tensor's")?;
        valid(self.epsilon >= 0.0, "epsilon is negative")
    }

    fn part<'a>(&self, whole: Array<'a>, mut feature: usize) -> Array<'a> {
        (0..AXES).filter(|&axis| self.scale.len(axis) > 1).fold(whole, |part, axis| {
            let index = feature % self.scale.len(axis);
            feature /= self.scale.len(axis);
            part.pick(axis, index)
        })
    }

    pub fn run(&self, memory: &Memory) -> Outcome<()> {
        let (x, scale, output) =
            (self.x.readable(memory)?, self.scale.readable(memory)?, self.output.writable(memory)?);
        let input = |address| self.scale.at(address).readable(memory);
        let inputs = |[a, b]: [u64; 2]| Outcome::Ok([input(a)?, input(b)?]);
        let outputs = |[a, b]: [u64; 2]| {
            Outcome::Ok([self.scale.at(a).writable(memory)?, self.scale.at(b).writable(memory)?])
        };
        let get = |whole, feature| self.part(whole, feature).read::<f64>().map(|values| values[0]);
        let put = |wholes: [Array<'_>; 2], feature, values: [f64; 2], blend| {
            (0..2).try_for_each(|it| self.part(wholes[it], feature).blend(vec![values[it]], blend))
        };
        let invert = |[mean, variance]: [f64; 2]| [mean, (variance + self.epsilon).sqrt().recip()];
        let normalise = |mut x: Vec<f64>, [mean, inverse]: [f64; 2], bias, feature| {
            let (factor, bias) = (get(scale, feature)? * inverse, get(bias, feature)?);
            x.iter_mut().for_each(|x| *x = (*x - mean) * factor + bias);
            Ok(x)
        };
        let for_features = |work: &(dyn Fn(Vec<f64>, usize) -> Outcome<Vec<f64>> + Sync)| {
            each(memory, threads_for(&[x.count(), 64]), scale.count(), &|feature| {
                let values = work(self.part(x, feature).read()?, feature)?;
                self.part(output, feature).blend(values, self.blend)
            })
        };
        match self.step {
            Step::Inference { bias, estimated } => {
                let (bias, [mean, variance]) = (input(bias)?, inputs(estimated)?);
                for_features(&|x, it| {
                    normalise(x, invert([get(mean, it)?, get(variance, it)?]), bias, it)
                })
            }
            Step::Training { bias, running, saved } => {
                let (bias, saved) = (input(bias)?, saved.map(outputs).transpose()?);
                let running =
                    running.map(|(pair, part)| outputs(pair).map(|it| (it, part))).transpose()?;
                for_features(&|x, feature| {
                    let (moments @ [mean, variance], count) =
                        (mean_and_variance(&x), x.len() as f64);
                    if let Some((running, part)) = running {
                        let unbiased = variance * count / (count - 1.0).max(1.0);
                        put(running, feature, [mean, unbiased], [part, 1.0 - part])?;
                    }
                    saved
                        .map_or(Ok(()), |saved| put(saved, feature, invert(moments), [1.0, 0.0]))?;
                    normalise(x, invert(moments), bias, feature)
                })
            }
            Step::Backward { dy, saved, gradients: (gradients, blend) } => {
                let (dy, saved, gradients) =
                    (dy.readable(memory)?, saved.map(inputs).transpose()?, outputs(gradients)?);
                for_features(&|mut x, feature| {
                    let [mean, inverse] = match saved {
                        Some([mean, inverse]) => [get(mean, feature)?, get(inverse, feature)?],
                        None => invert(mean_and_variance(&x)),
                    };
                    x.iter_mut().for_each(|x| *x = (*x - mean) * inverse);
                    let dy = self.part(dy, feature).read::<f64>()?;
                    let of_scale = dy.iter().zip(&x).map(|(dy, x)| dy * x).sum::<f64>();
                    let of_bias = dy.iter().sum::<f64>();
                    put(gradients, feature, [of_scale, of_bias], blend)?;
                    let (factor, count) = (get(scale, feature)? * inverse, x.len() as f64);
                    x.iter_mut()
                        .zip(dy)
                        .for_each(|(x, dy)| *x = factor * (dy - (of_bias + *x * of_scale) / count));
                    Ok(x)
                })
            }
        }
    }
}
