//! The mistakes that can be seen before a call is queued. Any that only the library finds are sticky.

use crate::calls::Call;
use crate::constants::*;
use crate::failure::ensure;
use crate::{Outcome, Tensor};

fn count(name: &str, value: i32) -> Outcome<()> {
    ensure(value >= 0, || format!("{name} is {value}, which is negative"))
}

fn choice(name: &str, value: i32, last: i32) -> Outcome<()> {
    ensure((0..=last).contains(&value), || {
        format!("{name} is {value}, which is none of its values")
    })
}

fn leading(name: &str, value: i32, rows: i32) -> Outcome<()> {
    ensure(value >= rows.max(1), || {
        format!("{name} is {value}, and must be at least {}", rows.max(1))
    })
}

fn matrix(rows: i32, columns: i32, lda: i32) -> Outcome<()> {
    count("the number of rows", rows)?;
    count("the number of columns", columns)?;
    leading("lda", lda, rows)
}

fn product([transa, transb, m, n, k, lda, ldb, ldc]: [i32; 8], batch: i32) -> Outcome<()> {
    choice("transa", transa, CUBLAS_OP_C)?;
    choice("transb", transb, CUBLAS_OP_C)?;
    count("m", m).and(count("n", n)).and(count("k", k)).and(count("batchCount", batch))?;
    leading("lda", lda, if transa == CUBLAS_OP_N { m } else { k })?;
    leading("ldb", ldb, if transb == CUBLAS_OP_N { k } else { n })?;
    leading("ldc", ldc, m)
}

fn solution([side, uplo, trans, diag, m, n, lda, ldb]: [i32; 8], batch: i32) -> Outcome<()> {
    choice("side", side, CUBLAS_SIDE_RIGHT)?;
    choice("uplo", uplo, CUBLAS_FILL_MODE_UPPER)?;
    choice("trans", trans, CUBLAS_OP_C)?;
    choice("diag", diag, CUBLAS_DIAG_UNIT)?;
    count("m", m).and(count("n", n)).and(count("batchCount", batch))?;
    leading("lda", lda, if side == CUBLAS_SIDE_LEFT { m } else { n })?;
    leading("ldb", ldb, m)
}

fn normalisation(mode: i32, epsilon: f64, [x, y, scale]: [&Tensor; 3]) -> Outcome<()> {
    choice("mode", mode, CUDNN_BATCHNORM_SPATIAL_PERSISTENT)?;
    ensure(epsilon >= 0.0, || format!("epsilon is {epsilon}, which is negative"))?;
    let lengths = |tensor: &Tensor| Vec::from_iter(tensor.axes.iter().map(|axis| axis.0));
    let (expected, x, y, scale) =
        (x.statistics_lengths(mode), lengths(x), lengths(y), lengths(scale));
    ensure(matches!(x.len(), 4 | 5) && x == y && scale == expected, || {
        format!("the shapes do not fit: {x:?} into {y:?} with a scale of {scale:?}")
    })
}

impl Tensor {
    /// The shape of what batch normalisation keeps for this input.
    pub(crate) fn statistics_lengths(&self, mode: i32) -> Vec<i32> {
        let is_kept = |axis| axis == 1 || (axis > 1 && mode == CUDNN_BATCHNORM_PER_ACTIVATION);
        self.axes.iter().zip(0..).map(|(it, axis)| if is_kept(axis) { it.0 } else { 1 }).collect()
    }
}

impl Call {
    pub(crate) fn check(&self) -> Outcome<()> {
        macro_rules! product {
            ($it:ident, $batch:expr) => {
                product(
                    [$it.transa, $it.transb, $it.m, $it.n, $it.k, $it.lda, $it.ldb, $it.ldc],
                    $batch,
                )
            };
        }
        macro_rules! solution {
            ($it:ident, $batch:expr) => {
                solution(
                    [$it.side, $it.uplo, $it.trans, $it.diag, $it.m, $it.n, $it.lda, $it.ldb],
                    $batch,
                )
            };
        }
        match self {
            Self::Gemm(it) => product!(it, 1),
            Self::SgemmEx(it) => product!(it, 1),
            Self::GemmEx(it) => product!(it, 1),
            Self::GemmBatched(it) => product!(it, it.batchCount),
            Self::GemmBatchedEx(it) => product!(it, it.batchCount),
            Self::GemmStridedBatched(it) => product!(it, it.batchCount),
            Self::GemmStridedBatchedEx(it) => product!(it, it.batchCount),
            Self::Trsm(it) => solution!(it, 1),
            Self::TrsmBatched(it) => solution!(it, it.batchCount),
            Self::Gemv(it) => {
                choice("trans", it.trans, CUBLAS_OP_C).and(matrix(it.m, it.n, it.lda))?;
                ensure(it.incx != 0 && it.incy != 0, || "an increment is 0".into())
            }
            Self::GetrfBatched(it) => {
                matrix(it.n, it.n, it.lda).and(count("batchSize", it.batchSize))
            }
            Self::GeqrfBatched(it) => {
                matrix(it.m, it.n, it.lda).and(count("batchSize", it.batchSize))
            }
            Self::GetrsBatched(it) => {
                choice("trans", it.trans, CUBLAS_OP_C).and(matrix(it.n, it.nrhs, it.lda))?;
                leading("ldb", it.ldb, it.n).and(count("batchSize", it.batchSize))
            }
            Self::GelsBatched(it) => {
                matrix(it.m, it.n, it.lda).and(count("nrhs", it.nrhs))?;
                leading("ldc", it.ldc, it.m).and(count("batchSize", it.batchSize))
            }
            Self::Matmul(it) => {
                let c = it.Cdesc.as_ref().unwrap_or(&it.Ddesc);
                it.computeDesc.check([&it.Adesc, &it.Bdesc, c, &it.Ddesc])
            }
            Self::NormInference(it) => normalisation(
                it.mode,
                it.epsilon,
                [&it.xDesc, &it.yDesc, &it.bnScaleBiasMeanVarDesc],
            ),
            Self::NormForward(it) => normalisation(
                it.mode,
                it.epsilon,
                [&it.xDesc, &it.yDesc, &it.bnScaleBiasMeanVarDesc],
            ),
            Self::NormBackward(it) => {
                normalisation(it.mode, it.epsilon, [&it.xDesc, &it.dyDesc, &it.dBnScaleBiasDesc])?;
                normalisation(it.mode, it.epsilon, [&it.xDesc, &it.dxDesc, &it.dBnScaleBiasDesc])
            }
            // A vector of no length is no error.
            Self::Axpy(_) | Self::Scal(_) | Self::Nrm2(_) => Ok(()),
            Self::Dot(_) | Self::Dotu(_) | Self::Dotc(_) | Self::DotEx(_) => Ok(()),
            Self::Execute(_) => Ok(()),
        }
    }
}
