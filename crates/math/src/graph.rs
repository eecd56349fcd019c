//! cuDNN's backend descriptors. A finalised one never changes, so it is a value that holds all that it was made from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::constants::*;
use crate::failure::ensure;
use crate::travel::{self, Reader, Travel, Writer, travels, variants_travel};
use crate::{Address, Failure, Outcome, Scalar};

/// The most values in one attribute.
pub const MAX_VALUES: usize = 256;
/// The most that one descriptor takes when encoded. The backward pass of attention takes about a quarter of it.
pub const MAX_NODE_BYTES: usize = 128 << 10;
const MAX_DECODED_BYTES: usize = 8 << 20;

pub struct Node {
    /// A `cudnnBackendDescriptorType_t`.
    pub kind: i32,
    pub origin: Origin,
    /// The tensors in it whose "device pointer" is one to a scalar on the host: the size, by unique id.
    by_value: BTreeMap<i64, usize>,
    depth: usize,
    encoded: Vec<u8>,
}

pub enum Origin {
    /// In the program's order, since cuDNN may judge one by those before it.
    Set(Vec<(i32, Value)>),
    Found(Found),
}

/// One of the descriptors that reading another's attribute gave.
pub struct Found {
    pub parent: Arc<Node>,
    pub attribute: i32,
    pub index: usize,
}

#[derive(Clone)]
pub enum Value {
    Plain(Plain),
    Nodes(Vec<Arc<Node>>),
    /// Whichever the work is done with.
    Handle(()),
}

/// Numbers of one `cudnnBackendAttributeType_t`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plain {
    pub kind: i32,
    pub bytes: Vec<u8>,
}

/// Some attributes of a finalised descriptor.
#[derive(Clone, Default)]
pub struct Facts(pub BTreeMap<i32, Outcome<Fact>>);

#[derive(Clone)]
pub enum Fact {
    Plain(Plain),
    Nodes(Vec<Facts>),
}

pub type Plan = Arc<Node>;

/// A variant pack, with the scalars of tensors that are passed by value copied into it.
pub struct Pack {
    /// By unique id.
    pub tensors: Vec<(i64, Scalar)>,
    pub workspace: Address,
}

travels!(Found: parent attribute index);
travels!(Plain: kind bytes);
travels!(Pack: tensors workspace);
variants_travel!(Origin: 0 Set 1 Found);
variants_travel!(Value: 0 Plain 1 Nodes 2 Handle);
variants_travel!(Fact: 0 Plain 1 Nodes);

/// The size of one number of a type that holds no pointer.
pub(crate) fn plain_bytes(kind: i32) -> Outcome<usize> {
    Ok(match kind {
        CUDNN_TYPE_HANDLE | CUDNN_TYPE_VOID_PTR | CUDNN_TYPE_BACKEND_DESCRIPTOR => {
            return Err(Failure::invalid(format!("this attribute is not of type {kind}")));
        }
        CUDNN_TYPE_BOOLEAN | CUDNN_TYPE_CHAR => 1,
        CUDNN_TYPE_INT64 | CUDNN_TYPE_DOUBLE => 8,
        CUDNN_TYPE_FRACTION => 16,
        CUDNN_TYPE_DATA_TYPE..=CUDNN_TYPE_CUDA_GRAPH_RETENTION => 4,
        _ => return Err(Failure::unsupported(format!("attribute type {kind}"))),
    })
}

/// What reading an attribute gives.
#[derive(Clone, Copy)]
pub(crate) enum Readable {
    /// Of a type, and at most so many.
    Plain(i32, usize),
    /// Of a kind, and at most so many. With no bound, the library is asked for their number.
    Nodes(i32, Option<usize>),
}

pub(crate) fn readable(attribute: i32) -> Outcome<Readable> {
    use Readable::*;
    Ok(match attribute {
        CUDNN_ATTR_ENGINEHEUR_RESULTS => Nodes(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, None),
        CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG => {
            Nodes(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, Some(1))
        }
        CUDNN_ATTR_ENGINECFG_ENGINE => Nodes(CUDNN_BACKEND_ENGINE_DESCRIPTOR, Some(1)),
        CUDNN_ATTR_ENGINECFG_KNOB_CHOICES => Nodes(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, Some(64)),
        CUDNN_ATTR_ENGINE_KNOB_INFO => Nodes(CUDNN_BACKEND_KNOB_INFO_DESCRIPTOR, Some(64)),
        CUDNN_ATTR_ENGINE_NUMERICAL_NOTE => Plain(CUDNN_TYPE_NUMERICAL_NOTE, 32),
        CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE => Plain(CUDNN_TYPE_BEHAVIOR_NOTE, 32),
        CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE | CUDNN_ATTR_KNOB_INFO_TYPE => {
            Plain(CUDNN_TYPE_KNOB_TYPE, 1)
        }
        CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED => Plain(CUDNN_TYPE_INT32, 1),
        CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT
        | CUDNN_ATTR_ENGINE_GLOBAL_INDEX
        | CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE
        | CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
        | CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE
        | CUDNN_ATTR_KNOB_INFO_MAXIMUM_VALUE
        | CUDNN_ATTR_KNOB_INFO_MINIMUM_VALUE
        | CUDNN_ATTR_KNOB_INFO_STRIDE => Plain(CUDNN_TYPE_INT64, 1),
        _ => return Err(Failure::unsupported(format!("reading attribute {attribute}"))),
    })
}

/// The attributes that callers go on to read, and that are cheap enough to send unasked. `None` for a descriptor that only
/// states a problem, whose faults come to light with the graph that holds it.
pub fn usual_attributes(kind: i32) -> Option<&'static [i32]> {
    Some(match kind {
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR => &[CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT],
        CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR => &[CUDNN_ATTR_ENGINEHEUR_RESULTS],
        CUDNN_BACKEND_ENGINECFG_DESCRIPTOR => &[CUDNN_ATTR_ENGINECFG_ENGINE],
        CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR => &[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE],
        CUDNN_BACKEND_ENGINE_DESCRIPTOR => &[
            CUDNN_ATTR_ENGINE_GLOBAL_INDEX,
            CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
            CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
        ],
        CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR => {
            &[CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE]
        }
        CUDNN_BACKEND_KNOB_INFO_DESCRIPTOR => &[
            CUDNN_ATTR_KNOB_INFO_TYPE,
            CUDNN_ATTR_KNOB_INFO_MAXIMUM_VALUE,
            CUDNN_ATTR_KNOB_INFO_MINIMUM_VALUE,
            CUDNN_ATTR_KNOB_INFO_STRIDE,
        ],
        _ => return None,
    })
}

impl Plain {
    pub fn of_int64(value: i64) -> Self {
        Self { kind: CUDNN_TYPE_INT64, bytes: value.to_le_bytes().into() }
    }

    pub(crate) fn count(&self) -> usize {
        plain_bytes(self.kind).map_or(0, |each| self.bytes.len() / each)
    }
}

impl Value {
    /// Whether an attribute may have this value. This is what keeps numbers from passing for a library's pointers.
    pub(crate) fn check(&self, attribute: i32) -> Outcome<()> {
        let count = match (self, backend_form(attribute)) {
            (_, None) => return Err(Failure::unsupported(format!("attribute {attribute}"))),
            (Self::Plain(plain), Some(Form::Plain | Form::Either)) => {
                plain.bytes.len().div_ceil(plain_bytes(plain.kind)?)
            }
            (Self::Nodes(nodes), Some(Form::Descriptor | Form::Either)) => nodes.len(),
            (Self::Handle(()), Some(Form::Handle)) => 1,
            _ => return Err(Failure::invalid(format!("attribute {attribute} has the wrong type"))),
        };
        ensure(count <= MAX_VALUES, || format!("an attribute may have {MAX_VALUES} values"))
    }
}

impl Node {
    pub(crate) fn new(kind: i32, origin: Origin) -> Outcome<Arc<Self>> {
        let encoded = travel::write(|writer| {
            kind.put(writer);
            origin.put(writer);
        });
        let mut node = Self { kind, origin, by_value: BTreeMap::new(), depth: 1, encoded };
        let parts: Vec<&Arc<Self>> = match &node.origin {
            Origin::Found(Found { parent, attribute, .. }) => {
                let fits = matches!(readable(*attribute)?, Readable::Nodes(it, _) if it == kind);
                ensure(fits, || {
                    format!("attribute {attribute} holds no descriptor of type {kind}")
                })?;
                vec![parent]
            }
            Origin::Set(values) => {
                let mut seen = BTreeSet::new();
                for (attribute, value) in values {
                    value.check(*attribute)?;
                    ensure(seen.insert(attribute), || {
                        format!("attribute {attribute} comes twice")
                    })?;
                }
                values.iter().flat_map(|(attribute, _)| node.nodes(*attribute)).collect()
            }
        };
        let inherited = parts.iter().flat_map(|part| part.by_value.clone());
        let by_value = inherited.chain(node.own_scalar()?).collect();
        let depth = 1 + parts.iter().map(|part| part.depth).max().unwrap_or(0);
        if node.encoded.len() > MAX_NODE_BYTES || depth >= travel::MAX_DEPTH {
            return Err(Failure::unsupported(format!(
                "a descriptor of over {} KiB, or {} deep,",
                MAX_NODE_BYTES >> 10,
                travel::MAX_DEPTH
            )));
        }
        (node.by_value, node.depth) = (by_value, depth);
        Ok(Arc::new(node))
    }

    /// Its unique id and size, if it is a tensor that is passed by value.
    fn own_scalar(&self) -> Outcome<Option<(i64, usize)>> {
        let flag = self.plain(CUDNN_ATTR_TENSOR_IS_BY_VALUE);
        if flag.is_none_or(|flag| flag.bytes.iter().all(|&byte| byte == 0)) {
            return Ok(None);
        }
        let bytes = match self.int(CUDNN_ATTR_TENSOR_DATA_TYPE) {
            Some(CUDNN_DATA_DOUBLE | CUDNN_DATA_INT64) => Some(8),
            Some(CUDNN_DATA_FLOAT | CUDNN_DATA_INT32) => Some(4),
            Some(CUDNN_DATA_HALF | CUDNN_DATA_BFLOAT16) => Some(2),
            Some(CUDNN_DATA_INT8 | CUDNN_DATA_UINT8 | CUDNN_DATA_BOOLEAN) => Some(1),
            _ => None,
        };
        let lengths = [CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_ATTR_TENSOR_VECTOR_COUNT];
        let is_one = |attribute| match self.int64s(attribute) {
            Some(lengths) => lengths.iter().all(|&length| length == 1),
            None => self.plain(attribute).is_none(),
        };
        match (self.int64s(CUDNN_ATTR_TENSOR_UNIQUE_ID).as_deref(), bytes) {
            (Some(&[id]), Some(bytes)) if lengths.into_iter().all(is_one) => Ok(Some((id, bytes))),
            _ => Err(Failure::unsupported("a tensor by value that is not one plain number")),
        }
    }

    pub(crate) fn scalar_bytes(&self, id: i64) -> Option<usize> {
        self.by_value.get(&id).copied()
    }

    /// Equal descriptors have equal bytes.
    pub(crate) fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub fn value(&self, attribute: i32) -> Option<&Value> {
        let Origin::Set(values) = &self.origin else { return None };
        values.iter().find(|(name, _)| *name == attribute).map(|(_, value)| value)
    }

    pub fn plain(&self, attribute: i32) -> Option<&Plain> {
        if let Value::Plain(plain) = self.value(attribute)? { Some(plain) } else { None }
    }

    pub fn nodes(&self, attribute: i32) -> &[Arc<Self>] {
        if let Some(Value::Nodes(nodes)) = self.value(attribute) { nodes } else { &[] }
    }

    pub fn int64s(&self, attribute: i32) -> Option<Vec<i64>> {
        let plain = self.plain(attribute).filter(|plain| plain.kind == CUDNN_TYPE_INT64)?;
        Some(plain.bytes.as_chunks().0.iter().map(|bytes| i64::from_le_bytes(*bytes)).collect())
    }

    /// One value of an enumeration.
    pub fn int(&self, attribute: i32) -> Option<i32> {
        self.plain(attribute)?.bytes[..].try_into().ok().map(i32::from_le_bytes)
    }

    /// One float or double.
    pub fn real(&self, attribute: i32) -> Option<f64> {
        let Plain { kind, bytes } = self.plain(attribute)?;
        match *kind {
            CUDNN_TYPE_FLOAT => Some(f32::from_le_bytes(bytes[..].try_into().ok()?).into()),
            CUDNN_TYPE_DOUBLE => Some(f64::from_le_bytes(bytes[..].try_into().ok()?)),
            _ => None,
        }
    }

    /// The operation graph that a plan, a configuration, an engine or a heuristic is for.
    pub fn graph(&self) -> Option<&Self> {
        const LINKS: [i32; 4] = [
            CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
            CUDNN_ATTR_ENGINECFG_ENGINE,
            CUDNN_ATTR_ENGINE_OPERATION_GRAPH,
            CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH,
        ];
        match &self.origin {
            _ if self.kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR => Some(self),
            Origin::Found(found) => found.parent.graph(),
            Origin::Set(_) => LINKS.iter().find_map(|link| self.nodes(*link).first())?.graph(),
        }
    }
}

/// Descriptors that were decoded lately, and their bytes in all. A plan arrives anew with each execution.
type Decoded = (FxHashMap<Vec<u8>, Arc<Node>>, usize);
static DECODED: LazyLock<Mutex<Decoded>> = LazyLock::new(Mutex::default);

impl Travel for Arc<Node> {
    fn put(&self, writer: &mut Writer) {
        writer.blob(&self.encoded);
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        let blob = reader.blob().filter(|blob| blob.len() <= MAX_NODE_BYTES)?;
        if let Some(node) = DECODED.lock().0.get(blob) {
            return Some(node.clone());
        }
        let (kind, origin) = reader.within(blob, Travel::take)?;
        let node = Node::new(kind, origin).ok()?;
        let (nodes, bytes) = &mut *DECODED.lock();
        *bytes += blob.len();
        if *bytes > MAX_DECODED_BYTES {
            (*nodes, *bytes) = (FxHashMap::default(), blob.len());
        }
        nodes.insert(blob.to_vec(), node.clone());
        Some(node)
    }
}

impl Travel for Facts {
    fn put(&self, writer: &mut Writer) {
        writer.blob(&travel::encode(&self.0));
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        let blob = reader.blob()?;
        reader.within(blob, Travel::take).map(Self)
    }
}
