//! Checked calls, and their submission alone or as a group.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Arc;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::rank::Rank;
use crate::error::CommunicatorError;
use crate::memory::Memory;
use crate::stream::Queue;
use crate::{graph, wait};

#[derive(Clone, Copy)]
pub enum Operation {
    AllReduce { op: c_int },
    ReduceScatter { op: c_int },
    Reduce { op: c_int, root: c_int },
    AllGather,
    AllToAll,
    Broadcast { root: c_int },
    Gather { root: c_int },
    Scatter { root: c_int },
    Send { peer: c_int },
    Receive { peer: c_int },
}

pub struct Call {
    pub rank: Arc<Rank>,
    pub operation: Operation,
    /// The addresses of the source and the target.
    pub buffers: [u64; 2],
    pub count: usize,
    pub element: c_int,
    pub queue: Arc<Queue>,
    pub memories: Vec<Arc<Memory>>,
}

thread_local! {
    /// The calls of each group that this thread is in. NCCL hears of them only when the outermost ends, so an
    /// exception in a block leaves no half of a group behind.
    static GROUPS: RefCell<Vec<Vec<Call>>> = const { RefCell::new(Vec::new()) };
}

impl Call {
    fn make(&self) -> PyResult<()> {
        let Self { buffers: [from, to], count, element, .. } = *self;
        let (nccl, comm, stream) = (self.rank.nccl, self.rank.handle()?, self.queue.handle);
        let _current = self.queue.context.enter()?;
        // SAFETY: the count was checked against the buffers, which the call keeps alive.
        unsafe {
            match self.operation {
                Operation::AllReduce { op } => {
                    nccl.ncclAllReduce(from, to, count, element, op, comm, stream)
                }
                Operation::ReduceScatter { op } => {
                    nccl.ncclReduceScatter(from, to, count, element, op, comm, stream)
                }
                Operation::Reduce { op, root } => {
                    nccl.ncclReduce(from, to, count, element, op, root, comm, stream)
                }
                Operation::AllGather => nccl.ncclAllGather(from, to, count, element, comm, stream),
                Operation::AllToAll => nccl.ncclAlltoAll(from, to, count, element, comm, stream),
                Operation::Broadcast { root } => {
                    nccl.ncclBroadcast(from, to, count, element, root, comm, stream)
                }
                Operation::Gather { root } => {
                    nccl.ncclGather(from, to, count, element, root, comm, stream)
                }
                Operation::Scatter { root } => {
                    nccl.ncclScatter(from, to, count, element, root, comm, stream)
                }
                Operation::Send { peer } => nccl.ncclSend(from, count, element, peer, comm, stream),
                Operation::Receive { peer } => {
                    nccl.ncclRecv(to, count, element, peer, comm, stream)
                }
            }
        }
    }
}

/// Gives calls to the group that the thread is in, or else to NCCL.
pub fn submit(py: Python<'_>, mut calls: Vec<Call>) -> PyResult<()> {
    GROUPS.with_borrow_mut(|groups| groups.last_mut().map(|group| group.append(&mut calls)));
    let Some(nccl) = calls.first().map(|call| call.rank.nccl) else { return Ok(()) };
    let needs_other_threads = !is_self_contained(&calls);
    if needs_other_threads
        && py.import("threading")?.call_method0("active_count")?.extract::<usize>()? == 1
    {
        return Err(CommunicatorError::new_err(
            "these calls wait for other ranks of this process, which has no other thread to call them. \
             Make the matching calls of all its ranks inside one `with gpupool.group():`",
        ));
    }
    let submissions = calls.iter().map(|call| {
        call.rank.handle()?;
        graph::keep(&call.queue, |kept| kept.add_rank(&call.rank));
        call.queue.announce(&call.memories)
    });
    let submissions = submissions.collect::<PyResult<Vec<_>>>()?;
    let run = move || {
        let _current = calls[0].queue.context.enter()?;
        // SAFETY: it takes nothing.
        unsafe { nccl.ncclGroupStart() }?;
        let made = calls.iter().try_for_each(Call::make);
        // SAFETY: as above.
        let ended = unsafe { nccl.ncclGroupEnd() };
        drop(submissions);
        // They go back, so that they are dropped by a thread that is attached to Python.
        made.and(ended).map(|()| calls)
    };
    if needs_other_threads { wait::interruptible(py, run) } else { py.detach(run) }.map(drop)
}

/// Whether every call of a rank whose peers are in this process has its partners among these.
fn is_self_contained(calls: &[Call]) -> bool {
    // Sends less receives for each pair of ranks. A collective counts as passing a token round the ring.
    let mut balances = HashMap::new();
    for Call { rank, operation, .. } in calls.iter().filter(|call| call.rank.clique.is_some()) {
        let mut add = |pair, count| *balances.entry((rank.clique, pair)).or_insert(0) += count;
        match *operation {
            Operation::Send { peer } => add((rank.number, Some(peer)), 1),
            Operation::Receive { peer } => add((peer, Some(rank.number)), -1),
            _ => {
                add((rank.number, None), 1);
                add(((rank.number + 1) % rank.size, None), -1);
            }
        }
    }
    balances.values().all(|&balance| balance == 0)
}

/// An error inside this thread's group, for what would run ahead of calls that it has to follow or include.
#[pyfunction(name = "_refuse_in_group")]
pub fn refuse_in_group(call: &str) -> PyResult<()> {
    if GROUPS.with_borrow(Vec::is_empty) {
        return Ok(());
    }
    Err(PyRuntimeError::new_err(format!(
        "{call} cannot be inside `with gpupool.group():`, whose calls start only at its end"
    )))
}

/// The context manager that `group` gives.
#[pyclass(frozen, module = "gpupool")]
pub struct Group;

#[pymethods]
impl Group {
    fn __enter__(&self) {
        GROUPS.with_borrow_mut(|groups| groups.push(Vec::new()));
    }

    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let calls = GROUPS.with_borrow_mut(Vec::pop);
        let calls =
            calls.ok_or_else(|| PyRuntimeError::new_err("this thread is not in a group"))?;
        if kind.is_none() { submit(kind.py(), calls) } else { Ok(()) }
    }
}

/// Make the communicators' calls in a `with` block start together, when it ends. If it raises, none is made.
///
/// A thread that drives several ranks needs this, and so does a rank that both sends and receives.
#[pyfunction]
pub fn group() -> Group {
    Group
}
