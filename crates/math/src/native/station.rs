//! What one context has of each library: a handle, and what has been learnt with it.

use std::hash::BuildHasher;

use gpupool_api::CUstream;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::Libraries;
use super::scope::{Lower, Scope};
use crate::calls::Call;
use crate::graph::Node;
use crate::question::Question;
use crate::travel::encode;
use crate::{Algo, Failure, Kind, Library, Outcome};

/// Past this, the backend descriptors are dropped, and built again as they are needed. Each counts for its encoding and
/// for what the library may hold.
const MAX_NODE_BYTES: usize = 256 << 20;
const BYTES_PER_NODE: usize = 2 << 10;
/// Of the calls and the algorithms that are known.
const MAX_KNOWN: usize = 1 << 16;
/// The most attributes in one question.
const MAX_ATTRIBUTES: usize = 8;

/// Its methods are called with its context current.
#[derive(Default)]
pub struct Station([Mutex<Desk>; 3]);

#[derive(Default)]
pub struct Desk {
    /// 0 until it is made.
    pub(super) handle: usize,
    /// Those that the library has given out.
    pub(super) algos: FxHashSet<Algo>,
    pub(super) nodes: FxHashMap<Vec<u8>, usize>,
    /// The same, in the order of their making.
    made: Vec<usize>,
    node_bytes: usize,
    /// Whether a graph may hold a plan's kernels, so that plans have to stay.
    is_captured: bool,
    /// The keys of the calls that have been made.
    familiar: FxHashSet<u64>,
}

impl Desk {
    pub(super) fn remember(&mut self, algos: impl Iterator<Item = Algo>) {
        if self.algos.len() > MAX_KNOWN {
            self.algos.clear();
        }
        self.algos.extend(algos);
    }

    pub(super) fn store(&mut self, node: &Node, raw: usize) -> Outcome<()> {
        if self.node_bytes > 2 * MAX_NODE_BYTES {
            let why = format!(
                "a context that has captured cuDNN's work may have {} MiB of plans",
                MAX_NODE_BYTES >> 19
            );
            return Err(Failure::new(Kind::OutOfMemory, why));
        }
        self.node_bytes += node.encoded().len() + BYTES_PER_NODE;
        self.nodes.insert(node.encoded().to_vec(), raw);
        self.made.push(raw);
        Ok(())
    }

    /// The device has finished all that used them.
    fn drop_nodes(&mut self, libraries: &Libraries) {
        for raw in self.made.drain(..).rev() {
            // SAFETY: it is the library's, and whatever was made from it has gone.
            _ = unsafe { libraries.cudnnBackendDestroyDescriptor(raw) };
        }
        (self.nodes, self.familiar, self.node_bytes) = Default::default();
    }
}

/// The sole use of one library in one context.
pub struct Turn<'a> {
    libraries: &'a Libraries,
    desk: MutexGuard<'a, Desk>,
}

impl Station {
    /// Names the calls that a library will serve with the same kernels: those of one shape and alignment.
    pub fn key(shape: &[u8], arguments: &[u8]) -> u64 {
        let words = arguments.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        words.fold(FxBuildHasher.hash_one(shape), |key, word| {
            FxBuildHasher.hash_one((key, word.trailing_zeros().min(8)))
        })
    }

    /// A turn that cannot block, if there is one: the library is free, and has loaded all that this call needs.
    pub fn quick_turn<'a>(
        &'a self,
        libraries: &'a Libraries,
        library: Library,
        key: u64,
    ) -> Option<Turn<'a>> {
        let desk =
            self.0[library as usize].try_lock().filter(|desk| desk.familiar.contains(&key))?;
        Some(Turn { libraries, desk })
    }

    /// This may block, and so may the turn. `finish` waits for all of the context's work.
    pub fn turn<'a>(
        &'a self,
        libraries: &'a Libraries,
        library: Library,
        finish: impl FnOnce() -> bool,
    ) -> Outcome<Turn<'a>> {
        let mut desk = self.0[library as usize].lock();
        if desk.handle == 0 {
            let mut handle = 0;
            // SAFETY: writes to a local.
            unsafe {
                match library {
                    Library::Blas => libraries.cublasCreate_v2(&raw mut handle),
                    Library::Lt => libraries.cublasLtCreate(&raw mut handle),
                    Library::Dnn => libraries.cudnnCreate(&raw mut handle),
                }
            }
            .map_err(|it| libraries.without_handle(library, it))?;
            desk.handle = handle;
        }
        if desk.node_bytes > MAX_NODE_BYTES && !desk.is_captured && finish() {
            desk.drop_nodes(libraries);
        }
        Ok(Turn { libraries, desk })
    }

    /// The encoded answer.
    pub fn answer(
        &self,
        libraries: &Libraries,
        question: &Question,
        finish: impl FnOnce() -> bool,
    ) -> Vec<u8> {
        let turn = |library| self.turn(libraries, library, finish);
        match question {
            Question::Version(library) => encode(&libraries.version(*library)),
            Question::Open(library) => encode(&turn(*library).map(drop)),
            Question::Size(query) => {
                encode(&turn(query.library()).and_then(|mut it| query.make(&mut it.scope())))
            }
            Question::Search(search) => {
                encode(&turn(Library::Lt).and_then(|mut it| search.make(&mut it.scope())))
            }
            Question::Describe((node, attributes)) => {
                encode(&turn(Library::Dnn).and_then(|mut it| {
                    let mut scope = it.scope();
                    crate::Dnn::default().lower(&mut scope)?;
                    let raw = node.lower(&mut scope)?;
                    Ok(scope.facts(raw, &attributes[..attributes.len().min(MAX_ATTRIBUTES)]))
                }))
            }
        }
    }

    /// Gives everything back to the libraries, which wait for the device.
    pub fn close(&mut self, libraries: &Libraries) {
        for (desk, library) in self.0.iter_mut().map(Mutex::get_mut).zip(Library::ALL) {
            desk.drop_nodes(libraries);
            // SAFETY: the handle is the library's, and nothing else has it.
            _ = unsafe {
                match (std::mem::take(&mut desk.handle), library) {
                    (0, _) => Ok(()),
                    (raw, Library::Blas) => libraries.cublasDestroy_v2(raw),
                    (raw, Library::Lt) => libraries.cublasLtDestroy(raw),
                    (raw, Library::Dnn) => libraries.cudnnDestroy(raw),
                }
            };
        }
    }

    pub fn is_open(&mut self) -> bool {
        self.0.iter_mut().any(|desk| desk.get_mut().handle != 0)
    }
}

impl Turn<'_> {
    fn scope(&mut self) -> Scope<'_> {
        Scope::new(self.libraries, &mut self.desk, CUstream::NULL)
    }

    /// Says that the calls of this turn go into a graph.
    pub fn note_capture(&mut self) {
        self.desk.is_captured = true;
    }

    /// # Safety
    /// The turn is one of the call's library, and the stream is one of the context's.
    pub unsafe fn run(&mut self, call: &Call, key: u64, stream: CUstream) -> Outcome<()> {
        let made = call.make(&mut Scope::new(self.libraries, &mut self.desk, stream));
        made.map_err(|it| self.libraries.explain(call.library(), it))?;
        if self.desk.familiar.len() > MAX_KNOWN {
            self.desk.familiar.clear();
        }
        self.desk.familiar.insert(key);
        Ok(())
    }
}
