//! What a worker does with bytes that no honest client would send.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::calls::{Call, Execute, Matmul};
use crate::constants::*;
use crate::graph::*;
use crate::travel::{self, Travel, decode, join, split};
use crate::*;

fn node<const N: usize>(kind: i32, values: [(i32, Value); N]) -> Outcome<Arc<Node>> {
    Node::new(kind, Origin::Set(values.into()))
}

fn int64(value: i64) -> Value {
    Value::Plain(Plain::of_int64(value))
}

fn by_value(length: i64) -> Outcome<Arc<Node>> {
    let plain = |kind, bytes: &[u8]| Value::Plain(Plain { kind, bytes: bytes.into() });
    node(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        [
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, int64(7)),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, int64(length)),
            (
                CUDNN_ATTR_TENSOR_DATA_TYPE,
                plain(CUDNN_TYPE_DATA_TYPE, &CUDNN_DATA_DOUBLE.to_le_bytes()),
            ),
            (CUDNN_ATTR_TENSOR_IS_BY_VALUE, plain(CUDNN_TYPE_BOOLEAN, &[1])),
        ],
    )
}

fn holding(part: Arc<Node>) -> Outcome<Arc<Node>> {
    let link = (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Nodes(vec![part]));
    node(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, [link])
}

fn matmul(bias: u64, alpha: u128) -> Call {
    let layout = || Attributes([(CUBLASLT_MATRIX_LAYOUT_ROWS, 3)].into());
    Call::Matmul(Matmul {
        lightHandle: Lt,
        computeDesc: Attributes([(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)].into()),
        alpha: Scalar::Host(alpha),
        A: Address(256),
        Adesc: layout(),
        B: Address(512),
        Bdesc: layout(),
        beta: Scalar::Host(0),
        C: Address(0),
        Cdesc: None,
        D: Address(1024),
        Ddesc: layout(),
        algo: Some(Algo([9; 8])),
        workspace: Address(0),
        workspaceSizeInBytes: 1 << 20,
        stream: Stream::default(),
    })
}

#[test]
fn addresses_and_factors_are_no_part_of_a_shape() {
    let ((one, arguments), (other, _)) = (split(&matmul(4096, 1)), split(&matmul(8192, 2)));
    assert_eq!(one, other);
    assert!(arguments.as_chunks().0.contains(&4096u64.to_le_bytes()));
}

#[test]
fn a_damaged_call_is_refused_or_is_some_other_call() {
    let pack = Pack { tensors: vec![(7, Scalar::Host(1))], workspace: Address(0) };
    let plan = by_value(1).and_then(holding).unwrap();
    let execute =
        Call::Execute(Execute { handle: Dnn::default(), executionPlan: plan, variantPack: pack });
    for (shape, arguments) in [split(&matmul(4096, 1)), split(&execute)] {
        assert_eq!(
            split(&join::<Call>(&shape, &arguments).unwrap()),
            (shape.clone(), arguments.clone())
        );
        assert!(join::<Call>(&shape, &arguments[8..]).is_none());
        for at in 0..shape.len() {
            assert!(join::<Call>(&shape[..at], &arguments).is_none());
            for byte in [0, 1, 2, 0x7f, 0x80, 0xff] {
                let mut damaged = shape.clone();
                damaged[at] = byte;
                if let Some(call) = join::<Call>(&damaged, &arguments) {
                    assert!(split(&call).0.len() <= damaged.len());
                }
            }
        }
    }
}

#[test]
fn an_address_never_passes_for_a_pointer_to_the_host() {
    assert!(Scalar::Device(Address(4096)).raw(Place::Host(4)).is_err());
    assert!(Blas::default().result(&Address(4096)).is_err());
    // Not even an attribute whose value is a descriptor, and so a pointer, can be given as a number.
    let void = Value::Plain(Plain { kind: CUDNN_TYPE_VOID_PTR, bytes: vec![1; 8] });
    for value in [
        (CUDNN_ATTR_ENGINECFG_ENGINE, int64(4096)),
        (CUDNN_ATTR_TENSOR_UNIQUE_ID, void),
        (405, int64(0)),
    ] {
        assert!(node(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, [value]).is_err());
    }
    assert!(decode::<MatmulDesc>(&travel::encode(&BTreeMap::from([(38, 4096u64)]))).is_none());
}

#[test]
fn a_plan_knows_which_tensors_are_on_the_host() {
    let plan = by_value(1).and_then(holding).unwrap();
    assert_eq!((plan.scalar_bytes(7), plan.scalar_bytes(8)), (Some(8), None));
    assert_eq!(by_value(1000).err().map(|it| it.kind), Some(Kind::Unsupported));
}

#[test]
fn descriptors_nest_only_so_deep() {
    assert!(
        (0..travel::MAX_DEPTH).try_fold(by_value(1).unwrap(), |part, _| holding(part)).is_err()
    );
    let wrap = |inner: Vec<u8>, _| {
        travel::write(|writer| {
            (CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 1u8).put(writer);
            writer.blob(&inner);
            (CUDNN_ATTR_ENGINEHEUR_RESULTS, 0usize).put(writer);
        })
    };
    let deep = (0..5000).fold(by_value(1).unwrap().encoded().to_vec(), wrap);
    assert!(decode::<Plan>(&travel::write(|writer| writer.blob(&deep))).is_none());
}
