//! The requests that have an answer. The worker answers each on a thread of its own, since any driver call may block.

use std::num::NonZeroU32;

use gpupool_api::{CudaError, CudaResult};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::offer::Offer;
use super::{Id, Packed};
use crate::LinkError;

/// One kind of question.
pub trait Ask: Into<Question> {
    type Answer: Serialize + DeserializeOwned;

    fn read_answer(bytes: &[u8]) -> Result<CudaResult<Self::Answer>, LinkError> {
        Ok(super::decode::<Result<_, NonZeroU32>>(bytes)?.map_err(CudaError::from))
    }
}

/// Implemented by the worker for each kind of question.
pub trait Answers<Q: Ask> {
    fn answer(&'static self, question: Q) -> CudaResult<Q::Answer>;
}

macro_rules! questions {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? } -> $answer:ty;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
            pub struct $name { $(pub $field: $type,)* }

            impl Ask for $name {
                type Answer = $answer;
            }

            impl From<$name> for Question {
                fn from(question: $name) -> Self {
                    Self::$name(question)
                }
            }
        )*

        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub enum Question { $($name($name),)* }

        impl Question {
            /// The encoded answer.
            pub fn put_to<W: $(Answers<$name> +)*>(self, worker: &'static W) -> Vec<u8> {
                let mut bytes = Vec::new();
                match self {
                    $(Self::$name(it) => super::encode(&worker.answer(it).map_err(NonZeroU32::from), &mut bytes),)*
                }
                bytes
            }
        }
    };
}

// A `device` is an index into the lease.
questions! {
    /// The lease's devices, and how many cores the worker has.
    Describe {} -> (Vec<Device>, usize);
    /// A call that the API table forwards. In place of each object that it returns, it proposes a name.
    Call { context: Option<Id>, inputs: Packed } -> Packed;

    /// The context's legacy stream has the context's own name.
    CreateContext { context: Id, device: i32, flags: u32, is_primary: bool } -> ();
    DestroyContext { context: Id } -> ();
    /// Milliseconds between two marks that were kept for timing.
    Elapsed { start: Id, end: Id } -> f32;

    /// The multiprocessors that the lease has of a device.
    GetResource { device: i32 } -> Option<Resource>;
    /// With no room it only counts the groups. The remainder follows them.
    SplitByCount { input: usize, room: Option<u32>, flags: u32, least: u32 } -> (u32, Vec<Option<Resource>>);
    /// Answers with the groups' parameters as the driver left them, and then the groups and the remainder.
    Split { input: usize, groups: Vec<[u32; 5]>, flags: u32, is_trial: bool } -> (Vec<[u32; 5]>, Vec<Option<Resource>>);
    /// Numbers a description of some resources.
    Combine { resources: Vec<usize> } -> usize;
    /// In a primary context. Its default stream has its own name.
    CreateGreen { green: Id, context: Id, description: usize } -> Option<Resource>;
    /// It goes once its streams have.
    DestroyGreen { green: Id } -> ();

    /// Loads a module into a context or, with none, a library.
    Load { object: Id, context: Option<Id>, image: Image, settings: Settings } -> Option<Compiled>;
    /// Answers with every object that went with it.
    Unload { object: Id, kind: Kind } -> Vec<Id>;
    /// Of a function or a kernel.
    Inspect { object: Id, kind: Kind } -> Signature;
    /// Every attribute, by number, of a function in a context or of a kernel on a device.
    Attributes { object: Id, context: Option<Id>, device: Option<i32> } -> Vec<Option<i32>>;
    /// Loads a function or kernel in a context, so that launching it cannot block or fail to compile.
    Prepare { object: Id, context: Id, proposed: Id } -> Prepared;
    CreateLink { link: Id, context: Id, settings: Settings } -> ();
    AddToLink { link: Id, kind: u32, input: Image, name: ByteBuf, settings: Settings } -> Option<Compiled>;
    CompleteLink { link: Id } -> Compiled;
    DestroyLink { link: Id } -> ();
    /// Instantiates a graph, given each lane's context and an encoded list of [`super::graph::Step`]s.
    BuildGraph { graph: Id, lanes: Vec<Id>, steps: ByteBuf } -> ();

    /// Reserves addresses for device or pinned memory, at `hint` if it can, and says where.
    Reserve { hint: u64, bytes: usize, alignment: usize, pinned: bool } -> u64;
    Unreserve { address: u64, bytes: usize } -> ();
    /// Backs reserved addresses with new memory of a device, which the devices in `access` may use.
    Grant { address: u64, bytes: usize, device: i32, access: Vec<i32> } -> ();
    CreatePhysical { handle: Id, bytes: usize, device: i32, handle_types: u32, flags: [u8; 8] } -> ();
    ReleasePhysical { handle: Id } -> ();
    Map { address: u64, bytes: usize, offset: usize, handle: Id } -> ();
    /// Ends mappings or grants.
    Unmap { ranges: Vec<(u64, usize)> } -> ();
    /// Sets each device's access flags on each range.
    SetAccess { ranges: Vec<(u64, usize)>, access: Vec<(i32, u32)> } -> ();
    /// Backs reserved addresses with pinned memory: a mirror, at first all zero, or else the shared file.
    /// Managed memory is `charged` to the context's device.
    Pin { context: Id, address: u64, bytes: usize, mirrored: bool, charged: bool } -> ();
    Unpin { addresses: Vec<u64> } -> ();
    /// If a module or library has this managed variable: what was loaded to make it, its address and its size.
    FindManaged { object: Id, context: Id, name: std::ffi::CString } -> Option<(Id, u64, usize)>;
    /// Mirrors it until it is unloaded. Its contents come before the answer, unless they are to be `cleared`.
    MirrorManaged { variable: FindManaged, cleared: bool } -> ();

    /// Lets the part's other workers map a granted block, until the name is withdrawn. Answers with its share.
    OfferBlock { name: Id, address: u64, bytes: usize } -> u64;
    /// Backs reserved addresses with another worker's block, for one device. [`Unmap`] undoes it.
    ImportBlock { offer: Offer, address: u64, bytes: usize, device: i32 } -> ();
    /// Makes an event that the part's other workers may open. Answers with its share.
    OfferEvent { event: Id, device: i32 } -> u64;
    ImportEvent { event: Id, offer: Offer } -> ();
    /// Makes a kept mark the latest recording of a shared event, and says its number.
    RecordShared { event: Id, mark: Id } -> u64;
    /// The number of a shared event's latest recording, and whether that is complete.
    LatestShared { event: Id, waits: bool } -> (u64, bool);

    /// Puts a question to cuBLAS, cuBLASLt or cuDNN. `gpupool-math` encodes it and its answer.
    AskLibrary { context: Option<Id>, question: ByteBuf } -> ByteBuf;
}

/// A module or a link's input. One that was only offered, and that the node lacks, is answered with `None`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Image {
    Offered(Digest),
    Sent(ByteBuf),
}

impl Image {
    /// A smaller image costs less to send than a refused offer does.
    pub const WORTH_OFFERING: usize = 64 << 10;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// Some of a device's multiprocessors.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resource {
    /// The worker's.
    pub number: usize,
    /// Those of [`gpupool_api::CUdevSmResource`], in order.
    pub fields: [u32; 5],
}

/// JIT options whose values are numbers.
pub type Settings = Vec<(u32, u64)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Module,
    Library,
    Function,
    Kernel,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub uuid: [u8; 16],
    /// With a quota, that and the offload.
    pub memory_bytes: usize,
    /// Whether the lease's other processes go without what this one holds.
    pub has_quota: bool,
    /// Whether a [`Grant`] that does not fit may be asked for again, in the range of pinned memory.
    pub offloads_to_pinned: bool,
    /// Of mappings: the least, and the recommended.
    pub granularity: [usize; 2],
    /// By attribute number. `None` where the driver does not know it.
    pub attributes: Vec<Option<i32>>,
}

/// The outcome of a step that may compile. It has logs even when it failed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Compiled {
    pub status: u32,
    pub info_log: ByteBuf,
    pub error_log: ByteBuf,
    pub milliseconds: f32,
    /// The image that a completed link made.
    pub image: ByteBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Signature {
    pub name: std::ffi::CString,
    /// Each parameter's offset and size.
    pub layout: Vec<(usize, usize)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Prepared {
    pub function: Id,
    pub signature: Signature,
    pub max_threads: u32,
    pub max_dynamic_shared_bytes: u32,
}
