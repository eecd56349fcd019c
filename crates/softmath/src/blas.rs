//! cuBLAS's calls, as jobs. Their dimensions are already known to be consistent.

use gpupool_math::calls::*;
use gpupool_math::constants::*;
use gpupool_math::{Address, Element, factor_type};
use num_complex::Complex64;

use crate::array::{BATCH, Kind, Layout, ROW, zeros};
use crate::device::{Factor, Job, Memory};
use crate::parallel::{each, threads_for};
use crate::product::{Activation, Operand, Product, pieces};
use crate::solve::{self, Triangle};
use crate::{Outcome, lacks, valid};

/// That of a `cudaDataType`.
pub fn kind(data_type: i32) -> Outcome<Kind> {
    Ok(match data_type {
        CUDA_R_16F => Kind::F16,
        CUDA_R_16BF => Kind::Bf16,
        CUDA_R_32F => Kind::F32,
        CUDA_R_64F => Kind::F64,
        CUDA_C_32F => Kind::C32,
        CUDA_C_64F => Kind::C64,
        CUDA_R_8I => Kind::I8,
        CUDA_R_32I => Kind::I32,
        other => return Err(lacks(format!("data type {other}"))),
    })
}

fn letter(element: Element) -> Kind {
    [Kind::F32, Kind::F64, Kind::C32, Kind::C64][element as usize]
}

/// Accepts the types of factors, inputs and output that cuBLAS's tables do.
pub fn check_types(factor: Kind, [a, b, c]: [Kind; 3]) -> Outcome<()> {
    use Kind::*;
    let is_listed = match (factor, a, c) {
        (F32, F16 | Bf16 | I8, F32) | (I32, I8, I32) => true,
        (F32, F16 | Bf16, _) => a == c,
        (F16 | F32 | F64 | C32 | C64, ..) => (a, c) == (factor, factor),
        _ => false,
    };
    let refusal =
        || lacks(format!("a product of {a:?} and {b:?} into {c:?}, summed as {factor:?}"));
    (is_listed && a == b).then_some(()).ok_or_else(refusal)
}

/// How a call names the matrices of a batch.
#[derive(Clone, Copy)]
enum Spacing {
    Strided(i64),
    Listed,
}

/// Each matrix of a list takes host memory while its call runs.
const MAX_LISTED: i32 = 1 << 20;

const ALONE: Spacing = Spacing::Strided(0);

/// Matrices that have `rows` and `columns` once `operation` is done.
fn operand(
    (address, kind, leading): (Address, Kind, i32),
    (rows, columns, operation): (i32, i32, i32),
    (batch, spacing): (i32, Spacing),
) -> Outcome<Operand> {
    let (stride, is_listed) =
        if let Spacing::Strided(stride) = spacing { (stride, false) } else { (0, true) };
    if is_listed && batch > MAX_LISTED {
        return Err(lacks(format!("lists of over {MAX_LISTED} matrices")));
    }
    let (across, down) = if operation == CUBLAS_OP_N { (leading, 1) } else { (1, leading) };
    let axes =
        [(batch.into(), stride), (columns.into(), across.into()), (rows.into(), down.into())];
    Ok(Operand {
        layout: Layout::matrices(address.0, kind, axes)?,
        is_conjugated: operation == CUBLAS_OP_C,
        is_listed,
    })
}

pub fn product(product: Product) -> Outcome<Job> {
    product.check()?;
    Ok(Box::new(move |memory| product.run(memory)))
}

fn in_place(alpha: Factor, [a, b, c]: [Operand; 3], beta: Factor) -> Outcome<Job> {
    check_types(alpha.1, [a, b, c].map(|it| it.layout.kind))?;
    product(Product { alpha, a, b, beta, c, d: c, bias: None, activation: Activation::None })
}

pub fn job(call: &Call) -> Outcome<Job> {
    macro_rules! gemm {
        ($it:ident, $a:ident $b:ident $c:ident, $kinds:expr, $batch:expr, $spacings:expr) => {{
            let ([factor, a, b, c], spacings): ([Kind; 4], [Spacing; 3]) = ($kinds, $spacings);
            let operands = [
                operand(($it.$a, a, $it.lda), ($it.m, $it.k, $it.transa), ($batch, spacings[0]))?,
                operand(($it.$b, b, $it.ldb), ($it.k, $it.n, $it.transb), ($batch, spacings[1]))?,
                operand(($it.$c, c, $it.ldc), ($it.m, $it.n, CUBLAS_OP_N), ($batch, spacings[2]))?,
            ];
            in_place(Factor($it.alpha, factor), operands, Factor($it.beta, factor))
        }};
    }
    macro_rules! mixed {
        ($it:ident, $compute:expr) => {
            [
                kind(factor_type($compute, $it.Ctype)?)?,
                kind($it.Atype)?,
                kind($it.Btype)?,
                kind($it.Ctype)?,
            ]
        };
    }
    macro_rules! dot {
        ($it:ident, $kind:expr, $is_conjugated:expr) => {
            dot($kind, $it.n, [($it.x, $it.incx), ($it.y, $it.incy)], $it.result, $is_conjugated)
        };
    }
    macro_rules! trsm {
        ($it:ident, $batch:expr) => {{
            let (kind, is_right) = (letter($it.element), $it.side == CUBLAS_SIDE_RIGHT);
            let order = if is_right { $it.n } else { $it.m };
            let a = operand(($it.A, kind, $it.lda), (order, order, CUBLAS_OP_N), $batch)?;
            // X A = B is the transpose of a system with A on the left.
            let sides =
                if is_right { ($it.n, $it.m, CUBLAS_OP_T) } else { ($it.m, $it.n, CUBLAS_OP_N) };
            let triangle = Triangle {
                is_lower: $it.uplo == CUBLAS_FILL_MODE_LOWER,
                has_unit_diagonal: $it.diag == CUBLAS_DIAG_UNIT,
                is_transposed: ($it.trans != CUBLAS_OP_N) != is_right,
                is_conjugated: $it.trans == CUBLAS_OP_C,
            };
            Ok(trsm(
                Factor($it.alpha, kind),
                triangle,
                a,
                operand(($it.B, kind, $it.ldb), sides, $batch)?,
            ))
        }};
    }
    let listed = [Spacing::Listed; 3];
    match call {
        Call::Gemm(it) => gemm!(it, A B C, [letter(it.element); 4], 1, [ALONE; 3]),
        Call::SgemmEx(it) => gemm!(it, A B C, mixed!(it, CUBLAS_COMPUTE_32F), 1, [ALONE; 3]),
        Call::GemmEx(it) => gemm!(it, A B C, mixed!(it, it.computeType), 1, [ALONE; 3]),
        Call::GemmBatched(it) => {
            gemm!(it, Aarray Barray Carray, [letter(it.element); 4], it.batchCount, listed)
        }
        Call::GemmBatchedEx(it) => {
            gemm!(it, Aarray Barray Carray, mixed!(it, it.computeType), it.batchCount, listed)
        }
        Call::GemmStridedBatched(it) => {
            let spacings = [it.strideA, it.strideB, it.strideC].map(Spacing::Strided);
            gemm!(it, A B C, [letter(it.element); 4], it.batchCount, spacings)
        }
        Call::GemmStridedBatchedEx(it) => {
            let spacings = [it.strideA, it.strideB, it.strideC].map(Spacing::Strided);
            gemm!(it, A B C, mixed!(it, it.computeType), it.batchCount, spacings)
        }
        Call::Gemv(it) => gemv(it),
        Call::Axpy(it) => axpy(it),
        Call::Scal(it) => scal(it),
        Call::Nrm2(it) => nrm2(it),
        Call::Dot(it) => dot!(it, letter(it.element), false),
        Call::Dotu(it) => dot!(it, letter(it.element), false),
        Call::Dotc(it) => dot!(it, letter(it.element), true),
        Call::DotEx(it) if [it.yType, it.resultType] == [it.xType; 2] => {
            check_types(kind(it.executionType)?, [kind(it.xType)?; 3])?;
            dot!(it, kind(it.xType)?, false)
        }
        Call::DotEx(_) => Err(lacks("a dot product of mixed types")),
        Call::Trsm(it) => trsm!(it, (1, ALONE)),
        Call::TrsmBatched(it) => trsm!(it, (it.batchCount, Spacing::Listed)),
        Call::GetrfBatched(it) => getrf(it),
        Call::GetrsBatched(it) => getrs(it),
        Call::GeqrfBatched(it) => geqrf(it),
        Call::GelsBatched(it) => gels(it),
        _ => Err(lacks("this call")),
    }
}

fn gemv(it: &Gemv) -> Outcome<Job> {
    let kind = letter(it.element);
    let (rows, columns) = if it.trans == CUBLAS_OP_N { (it.m, it.n) } else { (it.n, it.m) };
    // Unlike a product of matrices, this leaves its output alone when there are no terms.
    let rows = if columns == 0 { 0 } else { rows };
    let operands = [
        operand((it.A, kind, it.lda), (rows, columns, it.trans), (1, ALONE))?,
        Operand::plain(Layout::vector(it.x.0, kind, columns, it.incx)?),
        Operand::plain(Layout::vector(it.y.0, kind, rows, it.incy)?),
    ];
    in_place(Factor(it.alpha, kind), operands, Factor(it.beta, kind))
}

/// Gives the vectors' values a piece at a time, so that a job's memory and its delay in stopping are small.
fn for_pieces<const N: usize>(
    memory: &Memory,
    vectors: [Layout; N],
    mut visit: impl FnMut([Layout; N], [Vec<Complex64>; N]) -> Outcome<()>,
) -> Outcome<()> {
    let mut arrays = Vec::new();
    vectors.iter().try_for_each(|it| it.readable(memory).map(|array| arrays.push(array)))?;
    pieces(vectors[0].count(), 1 << 14).try_for_each(|piece| {
        memory.check()?;
        let mut values = [const { Vec::new() }; N];
        for (values, array) in values.iter_mut().zip(&arrays) {
            *values = array.narrow(ROW, piece.clone()).read_complex()?;
        }
        visit(vectors.map(|it| it.narrow(ROW, piece.clone())), values)
    })
}

/// A real number times an infinite one has no imaginary part.
fn times(a: Complex64, b: Complex64) -> Complex64 {
    if (a.im, b.im) == (0.0, 0.0) { (a.re * b.re).into() } else { a * b }
}

fn axpy(it: &Axpy) -> Outcome<Job> {
    let (kind, n) = (letter(it.element), it.n.max(0));
    let vectors =
        [Layout::vector(it.x.0, kind, n, it.incx)?, Layout::vector(it.y.0, kind, n, it.incy)?];
    valid(vectors[1].is_spread(), "incy is 0")?;
    let alpha = Factor(it.alpha, kind);
    Ok(Box::new(move |memory| {
        let alpha = alpha.get(memory)?;
        if alpha == Complex64::ZERO {
            return Ok(());
        }
        for_pieces(memory, vectors, |[_, target], [x, mut y]| {
            y.iter_mut().zip(x).for_each(|(y, x)| *y += times(alpha, x));
            target.writable(memory)?.write_complex(&y)
        })
    }))
}

/// These calls do nothing with an increment that is not positive.
fn forward_vector(x: Address, element: Element, n: i32, step: i32) -> Outcome<Layout> {
    Layout::vector(x.0, letter(element), if step > 0 { n.max(0) } else { 0 }, step)
}

fn scal(it: &Scal) -> Outcome<Job> {
    let x = forward_vector(it.x, it.element, it.n, it.incx)?;
    let alpha = Factor(it.alpha, x.kind);
    Ok(Box::new(move |memory| {
        let alpha = alpha.get(memory)?;
        for_pieces(memory, [x], |[target], [mut x]| {
            x.iter_mut().for_each(|x| *x = times(alpha, *x));
            target.writable(memory)?.write_complex(&x)
        })
    }))
}

fn nrm2(it: &Nrm2) -> Outcome<Job> {
    let x = forward_vector(it.x, it.element, it.n, it.incx)?;
    let result = Layout::vector(it.result.0, x.kind, 1, 1)?;
    Ok(Box::new(move |memory| {
        let mut norm = 0.0;
        for_pieces(memory, [x], |_, [x]| {
            norm = x.iter().fold(norm, |norm: f64, x| norm.hypot(x.re));
            Ok(())
        })?;
        result.writable(memory)?.write(&[norm])
    }))
}

fn dot(
    kind: Kind,
    n: i32,
    vectors: [(Address, i32); 2],
    result: Address,
    is_conjugated: bool,
) -> Outcome<Job> {
    let [x, y] = vectors.map(|(address, step)| Layout::vector(address.0, kind, n.max(0), step));
    let (vectors, result) = ([x?, y?], Layout::vector(result.0, kind, 1, 1)?);
    Ok(Box::new(move |memory| {
        let mut sum = Complex64::ZERO;
        for_pieces(memory, vectors, |_, [x, y]| {
            let term =
                |(x, y): (&Complex64, _)| times(if is_conjugated { x.conj() } else { *x }, y);
            sum += x.iter().zip(y).map(term).sum::<Complex64>();
            Ok(())
        })?;
        result.writable(memory)?.write_complex(&[sum])
    }))
}

/// Runs a task for each matrix of a batch, unless the output is empty.
fn for_batch(
    memory: &Memory,
    output: Operand,
    task: &(dyn Fn(usize) -> Outcome<()> + Sync),
) -> Outcome<()> {
    let threads = threads_for(&[output.layout.count(), output.layout.len(ROW), 16]);
    each(
        memory,
        threads,
        if output.layout.count() == 0 { 0 } else { output.layout.len(BATCH) },
        task,
    )
}

fn trsm(alpha: Factor, triangle: Triangle, a: Operand, b: Operand) -> Job {
    Box::new(move |memory| {
        let (alpha, sides) = (alpha.get(memory)?, b.reach(memory, true)?);
        let a = (alpha != Complex64::ZERO).then(|| a.reach(memory, false)).transpose()?;
        for_batch(memory, b, &|index| {
            let sides = sides.matrix(index);
            let Some(a) = &a else { return sides.write_complex(&zeros(sides.count())?) };
            let mut values = sides.read_complex()?;
            values.iter_mut().for_each(|value| *value = times(alpha, *value));
            triangle.solve(
                memory,
                &a.matrix(index).read_complex()?,
                sides.len(ROW),
                &mut values,
            )?;
            sides.write_complex(&values)
        })
    })
}

/// `n` integers for each matrix of a batch, unless their address is null.
fn integers(address: Address, n: i32, batch: i32) -> Outcome<Option<Layout>> {
    let layout =
        operand((address, Kind::I32, n), (n, 1, CUBLAS_OP_N), (batch, Spacing::Strided(n.into())))?
            .layout;
    Ok((address.0 != 0).then_some(layout))
}

fn getrf(it: &GetrfBatched) -> Outcome<Job> {
    let batch = (it.batchSize, Spacing::Listed);
    let a = operand((it.A, letter(it.element), it.lda), (it.n, it.n, CUBLAS_OP_N), batch)?;
    let lists = [integers(it.P, it.n, it.batchSize)?, integers(it.info, 1, it.batchSize)?];
    Ok(Box::new(move |memory| {
        let [pivots, infos] = lists.map(|it| it.map(|it| it.writable(memory)).transpose());
        let (matrices, pivots, infos) = (a.reach(memory, true)?, pivots?, infos?);
        for_batch(memory, a, &|index| {
            let singular = solve::factor(
                memory,
                matrices.matrix(index),
                pivots.map(|it| it.pick(BATCH, index)),
            )?;
            infos.iter().try_for_each(|infos| infos.pick(BATCH, index).write(&[singular as f64]))
        })
    }))
}

fn getrs(it: &GetrsBatched) -> Outcome<Job> {
    let (kind, batch) = (letter(it.element), (it.batchSize, Spacing::Listed));
    let a = operand((it.Aarray, kind, it.lda), (it.n, it.n, CUBLAS_OP_N), batch)?;
    let b = operand((it.Barray, kind, it.ldb), (it.n, it.nrhs, CUBLAS_OP_N), batch)?;
    let pivots = integers(it.devIpiv, it.n, it.batchSize)?;
    let operation = (it.trans != CUBLAS_OP_N, it.trans == CUBLAS_OP_C);
    Ok(Box::new(move |memory| {
        let pivots = pivots.map(|it| it.readable(memory)).transpose()?;
        let (factors, sides) = (a.reach(memory, false)?, b.reach(memory, true)?);
        for_batch(memory, b, &|index| {
            let factors = (factors.matrix(index), pivots.map(|it| it.pick(BATCH, index)));
            solve::substitute(memory, factors, operation, sides.matrix(index))
        })
    }))
}

fn geqrf(it: &GeqrfBatched) -> Outcome<Job> {
    let (kind, batch) = (letter(it.element), (it.batchSize, Spacing::Listed));
    let a = operand((it.Aarray, kind, it.lda), (it.m, it.n, CUBLAS_OP_N), batch)?;
    let steps = it.m.min(it.n);
    let factors = operand((it.TauArray, kind, steps), (steps, 1, CUBLAS_OP_N), batch)?;
    Ok(Box::new(move |memory| {
        let (matrices, factors) = (a.reach(memory, true)?, factors.reach(memory, true)?);
        for_batch(memory, a, &|index| {
            let (matrix, factors) = (matrices.matrix(index), factors.matrix(index));
            let mut values = matrix.read_complex()?;
            let found = solve::reflect(memory, &mut values, matrix.len(ROW), factors.count())?;
            factors.write_complex(&found).and_then(|()| matrix.write_complex(&values))
        })
    }))
}

fn gels(it: &GelsBatched) -> Outcome<Job> {
    if it.trans != CUBLAS_OP_N || it.m < it.n {
        return Err(lacks(
            "least squares with a transposed matrix, or with more columns than rows",
        ));
    }
    let (kind, batch) = (letter(it.element), (it.batchSize, Spacing::Listed));
    let a = operand((it.Aarray, kind, it.lda), (it.m, it.n, CUBLAS_OP_N), batch)?;
    let c = operand((it.Carray, kind, it.ldc), (it.m, it.nrhs, CUBLAS_OP_N), batch)?;
    let infos = integers(it.devInfoArray, 1, it.batchSize)?;
    Ok(Box::new(move |memory| {
        let infos = infos.map(|it| it.writable(memory)).transpose()?;
        let (matrices, sides) = (a.reach(memory, true)?, c.reach(memory, true)?);
        for_batch(memory, a, &|index| {
            let zero = solve::fit(memory, matrices.matrix(index), sides.matrix(index))?;
            infos.iter().try_for_each(|infos| infos.pick(BATCH, index).write(&[zero as f64]))
        })
    }))
}
