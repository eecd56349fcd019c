//! cuBLASLt's product. Any attribute that would change the result and is not implemented is refused.

use gpupool_math::calls::Matmul;
use gpupool_math::constants::*;
use gpupool_math::{Heuristic, MatmulDesc, Scalar, Search, factor_type};

use crate::array::{BATCH, COLUMN, Kind, Layout, ROW};
use crate::blas::{check_types, kind, product};
use crate::device::{Factor, Job};
use crate::product::{Activation, Operand, Product};
use crate::{Outcome, lacks, valid};

/// The attributes that are followed, are hints, or matter only with one that is refused.
const UNDERSTOOD: [i32; 15] = [
    CUBLASLT_MATMUL_DESC_COMPUTE_TYPE,
    CUBLASLT_MATMUL_DESC_SCALE_TYPE,
    CUBLASLT_MATMUL_DESC_POINTER_MODE,
    CUBLASLT_MATMUL_DESC_TRANSA,
    CUBLASLT_MATMUL_DESC_TRANSB,
    CUBLASLT_MATMUL_DESC_TRANSC,
    CUBLASLT_MATMUL_DESC_EPILOGUE,
    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
    CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE,
    CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE,
    CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
    CUBLASLT_MATMUL_DESC_FAST_ACCUM,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE,
];

fn operand(address: u64, layout: &gpupool_math::Layout, operation: i32) -> Outcome<Operand> {
    let wide = |attribute| layout.get(attribute).cast_signed();
    if wide(CUBLASLT_MATRIX_LAYOUT_PLANE_OFFSET) != 0
        || wide(CUBLASLT_MATRIX_LAYOUT_BATCH_MODE) != 0
    {
        return Err(lacks("planar matrices or batches of pointers in cuBLASLt"));
    }
    let [rows, columns, leading] =
        [CUBLASLT_MATRIX_LAYOUT_ROWS, CUBLASLT_MATRIX_LAYOUT_COLS, CUBLASLT_MATRIX_LAYOUT_LD]
            .map(wide);
    let (across, down, least) = match layout.int(CUBLASLT_MATRIX_LAYOUT_ORDER) {
        CUBLASLT_ORDER_COL => (leading, 1, rows),
        CUBLASLT_ORDER_ROW => (1, leading, columns),
        order => return Err(lacks(format!("matrices in order {order}"))),
    };
    valid(leading >= least, "a leading dimension is too small")?;
    valid((CUBLAS_OP_N..=CUBLAS_OP_C).contains(&operation), "an operation is none of N, T and C")?;
    let batch = (
        layout.int(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT).into(),
        wide(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
    );
    let kind = kind(layout.int(CUBLASLT_MATRIX_LAYOUT_TYPE))?;
    let stored = Layout::matrices(address, kind, [batch, (columns, across), (rows, down)])?;
    let layout = if operation == CUBLAS_OP_N { stored } else { stored.transposed() };
    Ok(Operand { layout, is_conjugated: operation == CUBLAS_OP_C, is_listed: false })
}

fn plan(
    how: &MatmulDesc,
    [alpha, beta]: [Scalar; 2],
    addresses: [u64; 4],
    layouts: [&gpupool_math::Layout; 4],
) -> Outcome<Product> {
    let differs =
        |it: &i32| !UNDERSTOOD.contains(it) && how.get(*it) != MatmulDesc::default().get(*it);
    if let Some(attribute) = how.given().find(differs) {
        return Err(lacks(format!("attribute {attribute} of a cuBLASLt product")));
    }
    if how.int(CUBLASLT_MATMUL_DESC_POINTER_MODE) > CUBLASLT_POINTER_MODE_DEVICE {
        return Err(lacks("vectors of factors"));
    }
    if how.int(CUBLASLT_MATMUL_DESC_TRANSC) != CUBLAS_OP_N {
        return Err(lacks("a transposed C"));
    }
    let a = operand(addresses[0], layouts[0], how.int(CUBLASLT_MATMUL_DESC_TRANSA))?;
    let b = operand(addresses[1], layouts[1], how.int(CUBLASLT_MATMUL_DESC_TRANSB))?;
    let (c, d) = (
        operand(addresses[2], layouts[2], CUBLAS_OP_N)?,
        operand(addresses[3], layouts[3], CUBLAS_OP_N)?,
    );

    let (output, factor) = (d.layout.kind, kind(how.int(CUBLASLT_MATMUL_DESC_SCALE_TYPE))?);
    let summed = factor_type(
        how.int(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE),
        layouts[3].int(CUBLASLT_MATRIX_LAYOUT_TYPE),
    )?;
    check_types(kind(summed)?, [a.layout.kind, b.layout.kind, output])?;
    if c.layout.kind != output || factor != kind(summed)? {
        return Err(lacks("a C of another type than D, or factors of another type than the sums"));
    }

    let epilogue = how.int(CUBLASLT_MATMUL_DESC_EPILOGUE);
    let activation = match epilogue & !CUBLASLT_EPILOGUE_BIAS {
        _ if epilogue == CUBLASLT_EPILOGUE_DEFAULT => Activation::None,
        _ if output.is_complex() || output == Kind::I32 => {
            return Err(lacks("an epilogue for that type"));
        }
        0 if epilogue != 0 => Activation::None,
        CUBLASLT_EPILOGUE_RELU => Activation::Relu,
        CUBLASLT_EPILOGUE_GELU => Activation::Gelu,
        _ => return Err(lacks(format!("epilogue {epilogue}"))),
    };
    let bias = || {
        let given = how.int(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
        let kind = if given == -1 { output } else { kind(given)? };
        valid(!kind.is_complex(), "the bias is complex")?;
        let lens = d.layout.lens().map(|len| (len as u64).cast_signed());
        let stride = how.get(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE).cast_signed();
        Layout::matrices(
            how.get(CUBLASLT_MATMUL_DESC_BIAS_POINTER),
            kind,
            [(lens[BATCH], stride), (lens[COLUMN], 0), (lens[ROW], 1)],
        )
    };
    let bias = (epilogue & CUBLASLT_EPILOGUE_BIAS != 0).then(bias).transpose()?;
    Ok(Product {
        alpha: Factor(alpha, factor),
        a,
        b,
        beta: Factor(beta, factor),
        c,
        d,
        bias,
        activation,
    })
}

pub fn matmul(it: &Matmul) -> Outcome<Job> {
    let layouts = [&it.Adesc, &it.Bdesc, it.Cdesc.as_ref().unwrap_or(&it.Ddesc), &it.Ddesc];
    product(plan(
        &it.computeDesc,
        [it.alpha, it.beta],
        [it.A, it.B, it.C, it.D].map(|it| it.0),
        layouts,
    )?)
}

/// There is one algorithm, and it needs no workspace.
pub fn search(it: &Search) -> Outcome<Vec<Heuristic>> {
    plan(&it.operation, [Scalar::Host(0); 2], [0; 4], [&it.a, &it.b, &it.c, &it.d])?.check()?;
    let only = Heuristic { waves: 1_f32.to_bits().cast_signed(), ..Heuristic::default() };
    Ok(vec![only; it.count.min(1)])
}
