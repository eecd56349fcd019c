//! Triangular systems and LU and QR factors, by columns, in double precision. They are not tuned.

use num_complex::Complex64;

use crate::array::{Array, COLUMN, ROW, zeros};
use crate::device::Memory;
use crate::{Outcome, valid};

/// Which part of a square matrix counts, and how.
#[derive(Clone, Copy)]
pub struct Triangle {
    pub is_lower: bool,
    pub has_unit_diagonal: bool,
    pub is_transposed: bool,
    pub is_conjugated: bool,
}

impl Triangle {
    /// Replaces each column of `n` values with the solution for it.
    pub fn solve(
        self,
        memory: &Memory,
        a: &[Complex64],
        n: usize,
        columns: &mut [Complex64],
    ) -> Outcome<()> {
        let at = |row: usize, column: usize| {
            let value = if self.is_transposed { a[row * n + column] } else { a[column * n + row] };
            if self.is_conjugated { value.conj() } else { value }
        };
        let is_forward = self.is_lower != self.is_transposed;
        for x in columns.chunks_exact_mut(n) {
            memory.check()?;
            for row in (0..n).map(|step| if is_forward { step } else { n - 1 - step }) {
                let known = if is_forward { 0..row } else { row + 1..n };
                let rest =
                    x[row] - known.map(|column| at(row, column) * x[column]).sum::<Complex64>();
                x[row] = if self.has_unit_diagonal { rest } else { divide(rest, at(row, row)) };
            }
        }
        Ok(())
    }
}

/// Real numbers divide as they do alone, and no square overflows.
fn divide(top: Complex64, bottom: Complex64) -> Complex64 {
    match (top.im, bottom.im) {
        (0.0, 0.0) => (top.re / bottom.re).into(),
        _ => top.fdiv(bottom),
    }
}

/// Factors a matrix in place, exchanging rows if there is a place to say which. Gives the number of
/// the first pivot that is zero, or else 0.
pub fn factor(memory: &Memory, matrix: Array<'_>, pivots: Option<Array<'_>>) -> Outcome<usize> {
    let (n, mut a) = (matrix.len(ROW), matrix.read_complex()?);
    let (mut chosen, mut singular) = (Vec::new(), 0);
    for step in 0..n {
        memory.check()?;
        let size = |row: usize| a[step * n + row].l1_norm();
        let candidates = step..if pivots.is_some() { n } else { step + 1 };
        let pivot =
            candidates.fold(step, |best, row| if size(row) > size(best) { row } else { best });
        chosen.push((pivot + 1) as f64);
        a.chunks_exact_mut(n).for_each(|column| column.swap(step, pivot));
        let (column, later) = a[step * n..].split_at_mut(n);
        let diagonal = column[step];
        if diagonal == Complex64::ZERO {
            singular = if singular == 0 { step + 1 } else { singular };
            continue;
        }
        column[step + 1..].iter_mut().for_each(|value| *value = divide(*value, diagonal));
        for other in later.chunks_exact_mut(n) {
            let top = other[step];
            (step + 1..n).for_each(|row| other[row] -= column[row] * top);
        }
    }
    pivots.iter().try_for_each(|pivots| pivots.write(&chosen))?;
    matrix.write_complex(&a).map(|()| singular)
}

/// Solves with what [`factor`] made, or with the transpose or the adjoint of its matrix.
pub fn substitute(
    memory: &Memory,
    (factors, pivots): (Array<'_>, Option<Array<'_>>),
    (is_transposed, is_conjugated): (bool, bool),
    sides: Array<'_>,
) -> Outcome<()> {
    let (n, a, mut b) = (factors.len(COLUMN), factors.read_complex()?, sides.read_complex()?);
    let pivots = pivots.map_or(Ok(Vec::new()), |pivots| pivots.read::<f64>())?;
    valid(pivots.iter().all(|pivot| (1.0..=n as f64).contains(pivot)), "a pivot is not a row")?;
    #[expect(clippy::cast_possible_truncation, reason = "whole numbers from 1 to n")]
    let exchange = |b: &mut [Complex64], (row, &pivot): (usize, &f64)| {
        b.chunks_exact_mut(n).for_each(|column| column.swap(row, pivot as usize - 1));
    };
    if !is_transposed {
        pivots.iter().enumerate().for_each(|pair| exchange(&mut b, pair));
    }
    for is_lower in [!is_transposed, is_transposed] {
        Triangle { is_lower, has_unit_diagonal: is_lower, is_transposed, is_conjugated }
            .solve(memory, &a, n, &mut b)?;
    }
    if is_transposed {
        pivots.iter().enumerate().rev().for_each(|pair| exchange(&mut b, pair));
    }
    sides.write_complex(&b)
}

/// Clears the first `steps` columns below the diagonal with Householder reflections, which also act
/// on the later columns. As in LAPACK, their vectors take the cleared places. Gives their factors.
pub fn reflect(
    memory: &Memory,
    a: &mut [Complex64],
    rows: usize,
    steps: usize,
) -> Outcome<Vec<Complex64>> {
    let mut factors = zeros(steps)?;
    for (step, factor) in factors.iter_mut().enumerate() {
        memory.check()?;
        let (column, later) = a[step * rows..].split_at_mut(rows);
        let (top, vector) = (column[step], &mut column[step + 1..]);
        let below = vector.iter().fold(0.0, |norm: f64, value| norm.hypot(value.norm()));
        if below == 0.0 && top.im == 0.0 {
            continue;
        }
        let diagonal = -top.norm().hypot(below).copysign(top.re);
        *factor = (diagonal - top) / diagonal;
        vector.iter_mut().for_each(|value| *value = divide(*value, top - diagonal));
        for other in later.chunks_exact_mut(rows) {
            let terms = vector.iter().zip(&other[step + 1..]).map(|(v, x)| v.conj() * x);
            let share = factor.conj() * (other[step] + terms.sum::<Complex64>());
            other[step] -= share;
            other[step + 1..].iter_mut().zip(&*vector).for_each(|(x, v)| *x -= share * v);
        }
        column[step] = diagonal.into();
    }
    Ok(factors)
}

/// Leaves a tall matrix's QR factors in it, and the least-squares solutions atop `sides`. If the
/// rank is not full there are none, and it gives the number of R's first zero. Else it gives 0.
pub fn fit(memory: &Memory, matrix: Array<'_>, sides: Array<'_>) -> Outcome<usize> {
    let (m, n, mut both) = (matrix.len(ROW), matrix.len(COLUMN), matrix.read_complex()?);
    both.extend(sides.read_complex()?);
    reflect(memory, &mut both, m, n)?;
    let (a, b) = both.split_at_mut(m * n);
    let r = Vec::from_iter(a.chunks_exact(m).flat_map(|column| &column[..n]).copied());
    let zero = (0..n).position(|at| r[at * n + at] == Complex64::ZERO);
    let upper = Triangle {
        is_lower: false,
        has_unit_diagonal: false,
        is_transposed: false,
        is_conjugated: false,
    };
    if zero.is_none() {
        b.chunks_exact_mut(m).try_for_each(|side| upper.solve(memory, &r, n, &mut side[..n]))?;
    }
    matrix.write_complex(a)?;
    sides.write_complex(b).map(|()| zero.map_or(0, |at| at + 1))
}
