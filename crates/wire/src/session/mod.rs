//! What a client and its worker say to each other over a [`crate::Link`], one message to a frame.
//!
//! The client sends [`Request`]s in one order and waits for none of them, except for the answer to a [`Question`]. The
//! worker pushes [`Notice`]s. The client names everything that it creates, so creating never needs an answer.

pub mod addresses;
mod crew;
pub mod graph;
pub mod lane;
mod mirror;
pub mod offer;
pub mod peer;
pub mod question;

pub use crew::Crew;
pub use mirror::{Mirrors, Patch};
pub use question::{Answers, Ask, Question};

use std::borrow::Cow;

use gpupool_api::image::MAX_IMAGE_BYTES;
use serde::{Deserialize, Serialize};

use crate::LinkError;

/// The most data in one message. Copies are cut to this size, so that their stages overlap.
pub const CHUNK_BYTES: usize = 256 << 10;

/// The largest question or answer, which travels in chunks.
pub const MAX_QUESTION_BYTES: usize = MAX_IMAGE_BYTES + CHUNK_BYTES;

/// The most streams that a process may have at once.
pub const MAX_STREAMS: usize = 4096;

/// The name of a context, stream, mark, module or question. The client counts them up and never reuses one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Id(pub u64);

/// From client to worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Work for the end of a stream.
    Work {
        stream: Id,
        #[serde(borrow)]
        work: Work<'a>,
    },
    /// A chunk of an encoded [`Question`].
    Ask(#[serde(borrow)] Chunk<'a>),
    CreateStream {
        stream: Id,
        /// Or a green context.
        context: Id,
        non_blocking: bool,
        priority: i32,
    },
    /// The stream goes once its work is done.
    DestroyStream(Id),
    /// The graph goes once its launches have been made.
    DestroyGraph(Id),
    /// A kept mark will not be named again.
    Forget(Id),
    /// An upload at the point where the stream is held.
    Feed {
        stream: Id,
        target: u64,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    /// Lets a stream past the hold that it has reached.
    Release(Id),
    /// The program changed mirrored memory.
    Patch(Patch),
    /// Asks for the device's changes to mirrored memory now, without waiting for a mark.
    Refresh,
    /// Adds this much to the round trip from now on.
    Delay(std::time::Duration),
    /// Sends another worker a signal once a kept mark is reached, or never will be.
    Signal { mark: Id, to: peer::WorkerName, signal: Id },
    /// Ends the offer of an allocation, or the use of a shared event.
    Withdraw(Id),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work<'a> {
    Launch(#[serde(borrow)] Launch<'a>),
    /// A call that the API table forwards.
    Call(Packed),
    Copy {
        target: u64,
        source: u64,
        bytes: usize,
        path: Path,
    },
    /// At most [`CHUNK_BYTES`].
    Upload {
        target: u64,
        #[serde(borrow, with = "serde_bytes")]
        bytes: Cow<'a, [u8]>,
    },
    /// The bytes come back in order, as [`Notice::Data`].
    Download {
        source: u64,
        bytes: usize,
    },
    /// Asks for [`Notice::Reached`] when the stream gets here.
    Mark {
        id: Id,
        keep: Keep,
    },
    /// Waits for a kept mark.
    Wait(Id),
    /// A mark at which the stream stays until [`Request::Release`].
    Hold(Id),
    /// Waits for another worker's signal, and uses it up. [`Notice::Followed`] repeats the stream and the mark there
    /// that it stands for.
    Await {
        signal: Id,
        stream: Id,
        mark: Id,
    },
    /// The stream goes on when the last byte is in its target.
    Exchange(Box<peer::Exchange>),
    /// Launches what [`question::BuildGraph`] made, after its earlier launches.
    Graph(Id),
    /// A [`gpupool_api::memop::MemOp`].
    Word {
        operation: u32,
        address: u64,
        value: u64,
        flags: u32,
    },
    /// Waits for a recording of a shared event.
    AwaitShared {
        event: Id,
        number: u64,
    },
    Library(#[serde(borrow)] LibraryCall<'a>),
}

/// A call of cuBLAS, cuBLASLt or cuDNN with all of its descriptors, as `gpupool-math` encodes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LibraryCall<'a> {
    #[serde(borrow, with = "serde_bytes")]
    pub shape: Cow<'a, [u8]>,
    /// Its addresses and factors, in whole words as a kernel's are.
    #[serde(borrow, with = "serde_bytes")]
    pub arguments: Cow<'a, [u8]>,
}

impl LibraryCall<'_> {
    pub fn bytes(&self) -> usize {
        self.shape.len() + self.arguments.len()
    }

    pub fn into_owned(self) -> LibraryCall<'static> {
        let (shape, arguments) = (self.shape.into_owned(), self.arguments.into_owned());
        LibraryCall { shape: shape.into(), arguments: arguments.into() }
    }
}

/// What a mark is needed for, beyond its notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    No,
    ForWaits,
    ForTiming,
    /// It is not kept, and the device's time comes with it as [`Notice::Stamp`].
    Stamp,
}

/// The kinds of memory at the two ends of a copy that stays on the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Path {
    WithinDevice,
    FromPinned,
    ToPinned,
    /// Between the devices of two contexts.
    Peer {
        target: Id,
        source: Id,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch<'a> {
    pub function: Id,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
    /// Only those that [`Launch::carries`].
    pub attributes: Vec<(u32, [u32; 4])>,
    /// Packed as the function's signature says.
    #[serde(borrow, with = "serde_bytes")]
    pub arguments: Cow<'a, [u8]>,
}

impl Launch<'_> {
    /// How many 32-bit integers an attribute's value is, if it holds no pointer or handle and so can travel.
    pub fn carries(attribute: gpupool_api::CUlaunchAttributeID) -> Option<usize> {
        use gpupool_api::*;
        match attribute {
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => Some(3),
            CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            | CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
            | CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            | CU_LAUNCH_ATTRIBUTE_PRIORITY
            | CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN
            | CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => Some(1),
            _ => None,
        }
    }
}

/// A forwarded call's inputs, or its outputs, in the order of its parameters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Packed {
    pub opcode: u32,
    pub words: Vec<u64>,
    #[serde(with = "serde_bytes")]
    pub text: Vec<u8>,
}

/// From worker to client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice<'a> {
    /// The stream has reached this mark and all before it. Whatever the mark depended on was reported first.
    Reached {
        stream: Id,
        mark: Id,
    },
    /// When a mark was reached, from an arbitrary start for each context.
    Stamp {
        context: Id,
        mark: Id,
        nanoseconds: i64,
    },
    /// The next bytes of the stream's downloads.
    Data {
        stream: Id,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    /// A chunk of an encoded answer.
    Answer(#[serde(borrow)] Chunk<'a>),
    /// Queued work failed, and the context will run no more.
    Failed {
        context: Id,
        error: std::num::NonZeroU32,
    },
    /// The device changed mirrored memory.
    Patch(Patch),
    /// What the driver printed.
    Output {
        stderr: bool,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    Placement(Placement),
    /// Sent several times in each timeout, so that a long kernel is not taken for a lost link.
    Alive,
    /// Why the worker is about to exit.
    Fatal(&'a str),
    /// The notices that follow may depend on this mark of another worker, which is reporting it or has done so.
    Followed {
        stream: Id,
        mark: Id,
    },
}

/// What offloading has done, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The most that all of the lease's processes have had on this worker's devices, and offloaded from them.
    pub device_peak: u64,
    pub host_peak: u64,
    /// This and the rest count since the last notice.
    pub moved_in: u64,
    pub moved_out: u64,
    /// Of the blocks that launches named, once for each launch.
    pub touched_on_device: u64,
    pub touched_on_host: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk<'a> {
    pub question: Id,
    pub last: bool,
    #[serde(with = "serde_bytes")]
    pub bytes: &'a [u8],
}

impl<'a> Chunk<'a> {
    /// Cuts an encoded question or answer, which is never empty.
    pub fn split(question: Id, whole: &'a [u8]) -> impl Iterator<Item = Self> {
        let count = whole.len().div_ceil(CHUNK_BYTES);
        whole.chunks(CHUNK_BYTES).zip(1..).map(move |(bytes, number)| Self {
            question,
            last: number == count,
            bytes,
        })
    }
}

/// Replaces the contents of `buffer` with a message.
pub fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) {
    buffer.clear();
    append(message, buffer);
}

pub fn append(message: &impl Serialize, buffer: &mut Vec<u8>) {
    postcard::to_io(message, buffer).expect("messages have no part that fails to encode");
}

pub fn decode<'a, T: Deserialize<'a>>(frame: &'a [u8]) -> Result<T, LinkError> {
    match postcard::take_from_bytes(frame) {
        Ok((message, [])) => Ok(message),
        Ok(_) => Err(LinkError::protocol("a message has bytes left over")),
        Err(cause) => Err(LinkError::protocol(format!("a message does not decode: {cause}"))),
    }
}

#[cfg(test)]
mod tests;
