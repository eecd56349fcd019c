//! Batches of matrix products: `D = activation(alpha A B + beta C + bias)`.
//!
//! Each tile of `D` is summed by `matrixmultiply`, in one order whatever the number of threads. Other
//! types than its two are converted a piece at a time, and a complex product is four real ones.

use std::ops::Range;

use num_complex::Complex64;

use crate::array::{Array, BATCH, COLUMN, Kind, Layout, ROW, Real, zeros};
use crate::device::{Factor, Memory};
use crate::parallel::{each, threads_for};
use crate::{Failure, Outcome, valid};

/// The most rows and columns of a tile, and the most terms that are converted at once.
const TILE: usize = 512;

#[derive(Clone, Copy)]
pub struct Operand {
    /// With any transposition done.
    pub layout: Layout,
    pub is_conjugated: bool,
    /// The layout's address is that of a list, which has the address of each matrix.
    pub is_listed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    None,
    Relu,
    /// By the approximation with `tanh`, as in cuBLASLt.
    Gelu,
}

pub struct Product {
    pub alpha: Factor,
    pub a: Operand,
    pub b: Operand,
    pub beta: Factor,
    pub c: Operand,
    pub d: Operand,
    /// Of the shape of `D`, with strides of 0 where it repeats.
    pub bias: Option<Layout>,
    pub activation: Activation,
}

/// An operand's checked matrices.
pub enum Batch<'a> {
    Strided(Array<'a>),
    Listed(Vec<Array<'a>>),
}

/// A matrix in the host's memory, by columns.
#[derive(Clone, Copy)]
pub struct Dense<'a, R> {
    values: &'a [R],
    shape: (usize, usize),
    strides: (usize, usize),
}

impl Operand {
    pub fn plain(layout: Layout) -> Self {
        Self { layout, is_conjugated: false, is_listed: false }
    }

    pub fn reach<'a>(&self, memory: &'a Memory, is_written: bool) -> Outcome<Batch<'a>> {
        let reach = if is_written { Layout::writable } else { Layout::readable };
        // Callers pass no list for matrices that are empty.
        if !self.is_listed || self.layout.count() == 0 {
            return reach(self.layout, memory).map(Batch::Strided);
        }
        let count = self
            .layout
            .len(BATCH)
            .try_into()
            .map_err(|_| Failure::from(gpupool_math::Kind::OutOfMemory))?;
        let list = Layout::vector(self.layout.address, Kind::U64, count, 1)?.readable(memory)?;
        let matrix = |address| reach(self.layout.narrow(BATCH, 0..1).at(address), memory);
        list.read_addresses()?.into_iter().map(matrix).collect::<Outcome<_>>().map(Batch::Listed)
    }
}

impl<'a> Batch<'a> {
    pub fn matrix(&self, index: usize) -> Array<'a> {
        match self {
            Self::Strided(all) => all.pick(BATCH, index),
            Self::Listed(list) => list[index],
        }
    }
}

impl<'a, R: Real> Dense<'a, R> {
    /// Its columns start `pitch` values apart.
    pub fn new(values: &'a [R], (rows, columns): (usize, usize), pitch: usize) -> Self {
        assert!(rows * columns == 0 || (columns - 1) * pitch + rows <= values.len());
        Self { values, shape: (rows, columns), strides: (1, pitch) }
    }

    pub fn transposed(self) -> Self {
        let Self { values, shape, strides } = self;
        Self { values, shape: (shape.1, shape.0), strides: (strides.1, strides.0) }
    }

    /// Adds its product with `other` to a matrix whose columns start `pitch` values apart.
    pub fn multiply(self, other: Self, sums: &mut [R], pitch: usize) {
        let ((m, k), n) = (self.shape, other.shape.1);
        assert!(k == other.shape.0 && m <= pitch);
        Dense::new(sums, (m, n), pitch);
        let raw =
            |it: Self| (it.values.as_ptr(), it.strides.0.cast_signed(), it.strides.1.cast_signed());
        let (a, b, one) = (raw(self), raw(other), R::of(1.0));
        // SAFETY: `new` has checked that each of the three lies within its slice.
        unsafe {
            R::GEMM(
                m,
                k,
                n,
                one,
                a.0,
                a.1,
                a.2,
                b.0,
                b.1,
                b.2,
                one,
                sums.as_mut_ptr(),
                1,
                pitch.cast_signed(),
            );
        }
    }
}

/// Adds `scale` times the product of two real matrices to `sums`.
fn accumulate<R: Real>(scale: f64, a: Array<'_>, b: Array<'_>, sums: &mut [R]) -> Outcome<()> {
    let (m, k, n) = (a.len(ROW), a.len(COLUMN), b.len(COLUMN));
    assert!(k == b.len(ROW) && sums.len() == m * n);
    if let (Some(a), Some(b)) = (a.in_place::<R>(), b.in_place::<R>()) {
        let (scale, one, pitch) = (R::of(scale), R::of(1.0), m.cast_signed());
        // SAFETY: two checked arrays of these shapes, and a slice of the third.
        unsafe {
            R::GEMM(m, k, n, scale, a.0, a.1, a.2, b.0, b.1, b.2, one, sums.as_mut_ptr(), 1, pitch)
        };
        return Ok(());
    }
    for terms in pieces(k, TILE) {
        let k = terms.len();
        let (a, mut b) =
            (a.narrow(COLUMN, terms.clone()).read()?, b.narrow(ROW, terms).read::<R>()?);
        b.iter_mut().for_each(|value| *value = *value * R::of(scale));
        Dense::new(&a, (m, k), m).multiply(Dense::new(&b, (k, n), k), sums, m);
    }
    Ok(())
}

pub fn pieces(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

/// A factor's effect on one part of a complex number, in the same or the other part of the result.
fn weight(factor: Complex64, from: usize, to: usize) -> f64 {
    [[factor.re, factor.im], [-factor.im, factor.re]][from][to]
}

impl Product {
    pub fn check(&self) -> Outcome<()> {
        let [a, b, c, d] = [self.a, self.b, self.c, self.d].map(|it| it.layout);
        let inner = a.len(COLUMN) == b.len(ROW);
        let outer = (a.len(ROW), b.len(COLUMN)) == (d.len(ROW), d.len(COLUMN));
        valid(inner && outer && c.lens() == d.lens(), "the matrices' shapes do not agree")?;
        valid([a, b].iter().all(|it| it.len(BATCH) == d.len(BATCH)), "the batch counts differ")?;
        valid(self.d.is_listed || d.is_spread(), "the matrices of the output overlap")
    }

    pub fn run(&self, memory: &Memory) -> Outcome<()> {
        match self.d.layout.kind {
            _ if self.d.layout.count() == 0 => Ok(()),
            Kind::F64 | Kind::C64 | Kind::I32 => self.run_in::<f64>(memory),
            _ => self.run_in::<f32>(memory),
        }
    }

    fn run_in<R: Real>(&self, memory: &Memory) -> Outcome<()> {
        let (alpha, beta, zero) =
            (self.alpha.get(memory)?, self.beta.get(memory)?, Complex64::ZERO);
        // As in BLAS, what is multiplied by 0 is not read.
        let factors =
            || Ok::<_, Failure>((self.a.reach(memory, false)?, self.b.reach(memory, false)?));
        let factors = (alpha != zero).then(factors).transpose()?;
        let c = (beta != zero).then(|| self.c.reach(memory, false)).transpose()?;
        let bias = self.bias.map(|bias| bias.readable(memory)).transpose()?;
        let d = self.d.reach(memory, true)?;

        let [batch, _, _, n, m] = self.d.layout.lens();
        let threads = threads_for(&[batch, m, n, self.a.layout.len(COLUMN).max(16)]);
        let (mut height, mut width) = (m.min(TILE), n.min(TILE));
        while batch * m.div_ceil(height) * n.div_ceil(width) < threads && height.max(width) > 32 {
            let longer = if height > width { &mut height } else { &mut width };
            *longer = longer.div_ceil(2).next_multiple_of(16);
        }
        let (down, across) = (m.div_ceil(height), n.div_ceil(width));
        each(memory, threads, batch * down * across, &|task| {
            let (index, top, left) =
                (task / (down * across), task % down * height, task / down % across * width);
            let (rows, columns) = (top..m.min(top + height), left..n.min(left + width));
            let tile =
                |whole| Array::narrow(whole, ROW, rows.clone()).narrow(COLUMN, columns.clone());
            let d = tile(d.matrix(index));
            let mut sums = d.parts().map(|_| zeros::<R>(d.count())).collect::<Outcome<Vec<_>>>()?;
            if let Some((a, b)) = &factors {
                let a = a.matrix(index).narrow(ROW, rows.clone());
                self.sum(alpha, a, b.matrix(index).narrow(COLUMN, columns.clone()), &mut sums)?;
            }
            let addends = c.iter().map(|c| (beta, c.matrix(index)));
            for (factor, addend) in
                addends.chain(bias.map(|it| (Complex64::ONE, it.pick(BATCH, index))))
            {
                for (from, part) in tile(addend).parts().enumerate() {
                    let values = part.read::<R>()?;
                    for (to, sums) in
                        sums.iter_mut().enumerate().filter(|it| weight(factor, from, it.0) != 0.0)
                    {
                        let weight = R::of(weight(factor, from, to));
                        sums.iter_mut()
                            .zip(&values)
                            .for_each(|(sum, &value)| *sum = *sum + weight * value);
                    }
                }
            }
            self.activate(&mut sums[0]);
            d.parts().zip(&sums).try_for_each(|(part, sums)| part.write(sums))
        })
    }

    fn sum<R: Real>(
        &self,
        alpha: Complex64,
        a: Array<'_>,
        b: Array<'_>,
        sums: &mut [Vec<R>],
    ) -> Outcome<()> {
        if let [sums] = sums {
            return accumulate(alpha.re, a, b, sums);
        }
        let units = |it: Operand| {
            [Complex64::ONE, if it.is_conjugated { -Complex64::I } else { Complex64::I }]
        };
        for (a, a_unit) in a.parts().zip(units(self.a)) {
            for (b, b_unit) in b.parts().zip(units(self.b)) {
                let scale = alpha * a_unit * b_unit;
                let wanted =
                    [scale.re, scale.im].into_iter().zip(&mut *sums).filter(|it| it.0 != 0.0);
                wanted.into_iter().try_for_each(|(scale, sums)| accumulate(scale, a, b, sums))?;
            }
        }
        Ok(())
    }

    fn activate<R: Real>(&self, values: &mut [R]) {
        let function = match self.activation {
            Activation::None => return,
            Activation::Relu => |x: f64| if x < 0.0 { 0.0 } else { x },
            Activation::Gelu => |x: f64| {
                let scale = std::f64::consts::FRAC_2_PI.sqrt();
                0.5 * x * (1.0 + (scale * (x + 0.044_715 * x.powi(3))).tanh())
            },
        };
        values.iter_mut().for_each(|value| *value = R::of(function(value.wide())));
    }
}
