//! cuDNN's calls, as jobs: batch normalisation, and graphs of one convolution, which have one engine.

use gpupool_math::calls::{Execute, NormBackward, NormForward, NormInference};
use gpupool_math::constants::*;
use gpupool_math::graph::{Fact, Facts, Node, Plain, usual_attributes};
use gpupool_math::{Address, Scalar, Tensor};

use crate::array::{AXES, Kind, Layout};
use crate::convolution::{Convolution, Pass, Slide};
use crate::device::Job;
use crate::normalise::{Normalisation, Step};
use crate::{Failure, Outcome, lacks, valid};

/// Takes images, channels and one to three axes of space, and puts those that are missing first.
fn layout(address: u64, data_type: i32, axes: &[(i64, i64)]) -> Outcome<Layout> {
    let kind = match data_type {
        CUDNN_DATA_FLOAT => Kind::F32,
        CUDNN_DATA_DOUBLE => Kind::F64,
        CUDNN_DATA_HALF => Kind::F16,
        CUDNN_DATA_BFLOAT16 => Kind::Bf16,
        other => return Err(lacks(format!("cuDNN's data type {other}"))),
    };
    valid((3..=AXES).contains(&axes.len()), "a tensor does not have 3 to 5 dimensions")?;
    let mut all = [(1, 0); AXES];
    all[..2].copy_from_slice(&axes[..2]);
    all[AXES + 2 - axes.len()..].copy_from_slice(&axes[2..]);
    Layout::new(address, kind, all)
}

fn tensor(address: Address, tensor: &Tensor) -> Outcome<Layout> {
    let axes = Vec::from_iter(tensor.axes.iter().map(|&(len, stride)| (len.into(), stride.into())));
    layout(address.0, tensor.data_type, &axes)
}

fn factors(given: [Scalar; 2], of: &Tensor) -> [f64; 2] {
    given.map(|factor| {
        let bytes = if let Scalar::Host(bits) = factor { bits.to_le_bytes() } else { [0; 16] };
        match of.data_type {
            CUDNN_DATA_DOUBLE => f64::from_le_bytes(bytes.as_chunks().0[0]),
            _ => f32::from_le_bytes(bytes.as_chunks().0[0]).into(),
        }
    })
}

fn both_or_neither(first: Address, second: Address) -> Outcome<Option<[u64; 2]>> {
    valid(
        (first.0 == 0) == (second.0 == 0),
        "a mean and its variance must both be given, or neither",
    )?;
    Ok((first.0 != 0).then_some([first.0, second.0]))
}

fn normalisation(operations: i32, it: Normalisation) -> Outcome<Job> {
    if operations != CUDNN_BATCHNORM_OPS_BN {
        return Err(lacks("batch normalisation fused with other operations"));
    }
    let wide = if it.x.kind == Kind::F64 { Kind::F64 } else { Kind::F32 };
    valid(it.output.kind == it.x.kind && it.scale.kind == wide, "the tensors' types do not agree")?;
    it.check()?;
    Ok(Box::new(move |memory| it.run(memory)))
}

pub fn inference(it: &NormInference) -> Outcome<Job> {
    let work = Normalisation {
        x: tensor(it.x, &it.xDesc)?,
        scale: tensor(it.bnScale, &it.bnScaleBiasMeanVarDesc)?,
        epsilon: it.epsilon,
        output: tensor(it.y, &it.yDesc)?,
        blend: factors([it.alpha, it.beta], &it.xDesc),
        step: Step::Inference {
            bias: it.bnBias.0,
            estimated: [it.estimatedMean.0, it.estimatedVariance.0],
        },
    };
    normalisation(CUDNN_BATCHNORM_OPS_BN, work)
}

pub fn training(it: &NormForward) -> Outcome<Job> {
    let running = both_or_neither(it.resultRunningMean, it.resultRunningVariance)?;
    let work = Normalisation {
        x: tensor(it.xData, &it.xDesc)?,
        scale: tensor(it.bnScale, &it.bnScaleBiasMeanVarDesc)?,
        epsilon: it.epsilon,
        output: tensor(it.yData, &it.yDesc)?,
        blend: factors([it.alpha, it.beta], &it.xDesc),
        step: Step::Training {
            bias: it.bnBias.0,
            running: running.map(|pair| (pair, it.exponentialAverageFactor)),
            saved: both_or_neither(it.resultSaveMean, it.resultSaveInvVariance)?,
        },
    };
    normalisation(it.bnOps, work)
}

pub fn backward(it: &NormBackward) -> Outcome<Job> {
    let work = Normalisation {
        x: tensor(it.xData, &it.xDesc)?,
        scale: tensor(it.bnScaleData, &it.dBnScaleBiasDesc)?,
        epsilon: it.epsilon,
        output: tensor(it.dxData, &it.dxDesc)?,
        blend: factors([it.alphaDataDiff, it.betaDataDiff], &it.xDesc),
        step: Step::Backward {
            dy: tensor(it.dyData, &it.dyDesc)?,
            saved: both_or_neither(it.savedMean, it.savedInvVariance)?,
            gradients: (
                [it.dBnScaleData.0, it.dBnBiasData.0],
                factors([it.alphaParamDiff, it.betaParamDiff], &it.xDesc),
            ),
        },
    };
    normalisation(it.bnOps, work)
}

fn missing(attribute: i32) -> Failure {
    Failure::invalid(format!("attribute {attribute} is not set, or has the wrong type or count"))
}

fn part(node: &Node, attribute: i32) -> Outcome<&Node> {
    if let [only] = node.nodes(attribute) { Ok(only) } else { Err(missing(attribute)) }
}

/// A backend tensor's layout and number of dimensions. `locate` turns its id into an address.
fn operand(node: &Node, locate: &dyn Fn(i64) -> Outcome<u64>) -> Outcome<(Layout, usize)> {
    let is_set =
        |attribute| node.plain(attribute).is_some_and(|it| it.bytes.iter().any(|&byte| byte != 0));
    if [
        CUDNN_ATTR_TENSOR_IS_VIRTUAL,
        CUDNN_ATTR_TENSOR_IS_BY_VALUE,
        CUDNN_ATTR_TENSOR_REORDERING_MODE,
    ]
    .into_iter()
    .any(is_set)
        || node.int64s(CUDNN_ATTR_TENSOR_VECTOR_COUNT).is_some_and(|count| count != [1])
        || node.value(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC).is_some()
    {
        return Err(lacks("virtual, scalar, vectorised, reordered or ragged tensors"));
    }
    let numbers = |attribute| node.int64s(attribute).ok_or_else(|| missing(attribute));
    let (lens, strides) =
        (numbers(CUDNN_ATTR_TENSOR_DIMENSIONS)?, numbers(CUDNN_ATTR_TENSOR_STRIDES)?);
    valid(lens.len() == strides.len(), "a tensor does not have a stride for each dimension")?;
    let [id] = numbers(CUDNN_ATTR_TENSOR_UNIQUE_ID)?[..] else {
        return Err(missing(CUDNN_ATTR_TENSOR_UNIQUE_ID));
    };
    let data_type = node
        .int(CUDNN_ATTR_TENSOR_DATA_TYPE)
        .ok_or_else(|| missing(CUDNN_ATTR_TENSOR_DATA_TYPE))?;
    let axes = Vec::from_iter(lens.into_iter().zip(strides));
    Ok((layout(locate(id)?, data_type, &axes)?, axes.len()))
}

fn slides(node: &Node, spatial: usize) -> Outcome<[Slide; 3]> {
    let numbers = |attribute, least: i32| {
        let given = node
            .int64s(attribute)
            .filter(|it| it.len() == spatial)
            .ok_or_else(|| missing(attribute))?;
        let mut all = [least.unsigned_abs() as usize; 3];
        for (place, number) in all[3 - spatial..].iter_mut().zip(given) {
            let number = i32::try_from(number).ok().filter(|&it| it >= least);
            *place = number
                .ok_or_else(|| Failure::invalid("a stride, dilation or padding is out of range"))?
                .unsigned_abs() as usize;
        }
        Outcome::Ok(all)
    };
    let (strides, dilations) = (
        numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1)?,
        numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS, 1)?,
    );
    let (before, after) = (
        numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 0)?,
        numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 0)?,
    );
    Ok([0, 1, 2].map(|it| Slide {
        stride: strides[it],
        dilation: dilations[it],
        padding: (before[it], after[it]),
    }))
}

/// That of the graph that a descriptor is for.
fn convolution(node: &Node, locate: &dyn Fn(i64) -> Outcome<u64>) -> Outcome<Convolution> {
    let graph =
        node.graph().ok_or_else(|| Failure::invalid("the descriptor has no operation graph"))?;
    let unknown = || lacks("cuDNN graphs other than one convolution");
    let [operation] = graph.nodes(CUDNN_ATTR_OPERATIONGRAPH_OPS) else { return Err(unknown()) };
    let (pass, [alpha, beta, how, x, w, y]) = match operation.kind {
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR => (
            Pass::Forward,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
            ],
        ),
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR => (
            Pass::Data,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
            ],
        ),
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR => (
            Pass::Filter,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
            ],
        ),
        _ => return Err(unknown()),
    };
    let [x, w, y] = [x, w, y].map(|it| operand(part(operation, it)?, locate));
    let ((x, rank), w, y, how) = (x?, w?, y?, part(operation, how)?);
    valid([w.1, y.1] == [rank; 2], "the tensors' dimensions differ in number")?;
    if [w.0.kind, y.0.kind] != [x.kind; 2] {
        return Err(lacks("a convolution of mixed types"));
    }
    let is_flipped = match how.int(CUDNN_ATTR_CONVOLUTION_CONV_MODE) {
        Some(mode @ (CUDNN_CONVOLUTION | CUDNN_CROSS_CORRELATION)) => mode == CUDNN_CONVOLUTION,
        _ => return Err(missing(CUDNN_ATTR_CONVOLUTION_CONV_MODE)),
    };
    let factor = |attribute| operation.real(attribute).ok_or_else(|| missing(attribute));
    let (slides, blend) = (slides(how, rank - 2)?, [factor(alpha)?, factor(beta)?]);
    let convolution = Convolution { pass, x, w: w.0, y: y.0, slides, is_flipped, blend };
    convolution.check().map(|()| convolution)
}

pub fn execute(it: &Execute) -> Outcome<Job> {
    let convolution = convolution(&it.executionPlan, &|id| match it
        .variantPack
        .tensors
        .iter()
        .find(|it| it.0 == id)
    {
        Some((_, Scalar::Device(address))) => Ok(address.0),
        _ => Err(Failure::invalid(format!("the variant pack has no tensor with id {id}"))),
    })?;
    Ok(Box::new(move |memory| convolution.run(memory)))
}

fn fact(attribute: i32) -> Outcome<Fact> {
    let one = |kind| Fact::Nodes(vec![facts(usual_attributes(kind).unwrap_or_default())]);
    let plain = |kind, bytes: &[u8]| Fact::Plain(Plain { kind, bytes: bytes.into() });
    Ok(match attribute {
        CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT => Fact::Plain(Plain::of_int64(1)),
        CUDNN_ATTR_ENGINEHEUR_RESULTS | CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG => {
            one(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)
        }
        CUDNN_ATTR_ENGINECFG_ENGINE => one(CUDNN_BACKEND_ENGINE_DESCRIPTOR),
        CUDNN_ATTR_ENGINECFG_KNOB_CHOICES | CUDNN_ATTR_ENGINE_KNOB_INFO => Fact::Nodes(Vec::new()),
        CUDNN_ATTR_ENGINE_NUMERICAL_NOTE => plain(CUDNN_TYPE_NUMERICAL_NOTE, &[]),
        CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE => plain(CUDNN_TYPE_BEHAVIOR_NOTE, &[]),
        CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED => plain(CUDNN_TYPE_INT32, &[0; 4]),
        CUDNN_ATTR_ENGINE_GLOBAL_INDEX
        | CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE
        | CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE => Fact::Plain(Plain::of_int64(0)),
        _ => return Err(lacks(format!("reading attribute {attribute}"))),
    })
}

fn facts(attributes: &[i32]) -> Facts {
    Facts(attributes.iter().map(|&attribute| (attribute, fact(attribute))).collect())
}

pub fn describe(node: &Node, attributes: &[i32]) -> Outcome<Facts> {
    convolution(node, &|_| Ok(0))?;
    if node.int64s(CUDNN_ATTR_ENGINE_GLOBAL_INDEX).is_some_and(|index| index != [0]) {
        // Callers try the engines of a list in turn, so this needs no words.
        return Err(gpupool_math::Kind::Unsupported.into());
    }
    Ok(facts(attributes))
}
