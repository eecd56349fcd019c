//! Collectives, sends and receives on views, through any NCCL.

pub mod group;
mod nccl;
mod rank;

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;

use self::group::{Call, Operation};
use self::nccl::{Nccl, UniqueId, operator_code};
pub use self::rank::{Rank, raise_new_failure};
use crate::device::{Context, device_count};
use crate::dtype::Kind;
use crate::error::{Blame, expected, wrong_type, wrong_value};
use crate::protocol;
use crate::stream::Queue;
use crate::view::View;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// One rank of a set of devices that communicate. Its calls are queued on a stream, and take arrays in C order.
///
/// Every rank passes the same `unique_id`, which one of them made. See also `local` and `from_mpi`.
#[pyclass(frozen, module = "gpupool")]
pub struct Communicator {
    /// Its number, from 0.
    #[pyo3(get)]
    rank: i32,
    /// The number of ranks.
    #[pyo3(get)]
    size: i32,
    /// The device that its arrays and streams must be on.
    #[pyo3(get)]
    device: i32,
    open: Mutex<Option<Arc<Rank>>>,
}

/// An array that a call reads or writes.
struct Buffer {
    name: &'static str,
    view: View,
    /// How many times the call's count it holds.
    shares: i64,
}

impl From<Arc<Rank>> for Communicator {
    fn from(rank: Arc<Rank>) -> Self {
        Self {
            rank: rank.number,
            size: rank.size,
            device: rank.context.device,
            open: Some(rank).into(),
        }
    }
}

impl Communicator {
    fn check_rank(&self, name: &str, rank: i32) -> PyResult<i32> {
        if (0..self.size).contains(&rank) {
            return Ok(rank);
        }
        Err(wrong_value(format!(
            "{name}: there is no rank {rank} in a communicator of {}",
            self.size
        )))
    }

    /// An array with `shares` equal parts.
    fn read(&self, name: &'static str, array: Object<'_, '_>, shares: i32) -> PyResult<Buffer> {
        let view = protocol::import(array).blame(name)?.get().clone();
        view.check_device(self.device, "the communicator").blame(name)?;
        if !view.c_contiguous() {
            return Err(wrong_value(format!(
                "{name}: it is not contiguous in C order; pack it with gpupool.copy()"
            )));
        }
        if view.size() % i64::from(shares) != 0 {
            return Err(wrong_value(format!(
                "{name}: its {} elements do not divide among {shares} ranks",
                view.size()
            )));
        }
        Ok(Buffer { name, view, shares: shares.into() })
    }

    fn written(&self, name: &'static str, array: Object<'_, '_>, shares: i32) -> PyResult<Buffer> {
        let buffer = self.read(name, array, shares)?;
        buffer.view.check_writable().blame(name)?;
        Ok(buffer)
    }

    /// The array of all ranks' parts, which only the root has.
    fn at_root<'a, 'py>(
        &self,
        name: &str,
        array: Option<Object<'a, 'py>>,
        root: i32,
    ) -> PyResult<Option<Object<'a, 'py>>> {
        if self.check_rank("root", root)? != self.rank {
            return Ok(None);
        }
        array.map(Some).ok_or_else(|| wrong_type(format!("{name}: the root must pass an array")))
    }

    /// At least one of the two buffers is given.
    fn call(
        &self,
        py: Python<'_>,
        operation: Operation,
        buffers: [Option<&Buffer>; 2],
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let rank = self.open.lock().clone().ok_or_else(rank::closed)?;
        let queue = Queue::on(stream, rank.context, "the communicator")?;
        let Some(first) = buffers[0].or(buffers[1]) else { return Ok(()) };
        let share = first.view.size() / first.shares;
        if let [Some(source), Some(target)] = buffers {
            self.check_pair(operation, source, target, share).blame(target.name)?;
        }
        let (element, per_element) = wire_type(operation, &first.view).blame(first.name)?;
        let call = Call {
            rank,
            operation,
            buffers: buffers.map(|buffer| buffer.map_or(0, |buffer| buffer.view.layout.address)),
            count: usize::try_from(share * per_element)?,
            element,
            queue,
            memories: buffers.iter().flatten().map(|buffer| buffer.view.memory.clone()).collect(),
        };
        group::submit(py, vec![call])
    }

    fn check_pair(
        &self,
        operation: Operation,
        source: &Buffer,
        target: &Buffer,
        share: i64,
    ) -> PyResult<()> {
        target.view.check_element(source.view.element)?;
        let (size, wanted) = (target.view.size(), share * target.shares);
        if size != wanted {
            let shape = target.view.layout.shape_text();
            return Err(wrong_value(format!(
                "its shape {shape} has {size} elements, but must have {wanted}"
            )));
        }
        // NCCL works in place only where the smaller array is this rank's share of the larger.
        let (part, whole) =
            if source.shares <= target.shares { (source, target) } else { (target, source) };
        let offset = part.view.layout.address.wrapping_sub(whole.view.layout.address).cast_signed();
        let in_place =
            if part.shares == whole.shares { 0 } else { i64::from(self.rank) * part.view.nbytes() };
        let overlaps = -part.view.nbytes() < offset && offset < whole.view.nbytes();
        if overlaps && (offset != in_place || matches!(operation, Operation::AllToAll)) {
            return Err(wrong_value(
                "it overlaps the source in a way that this call cannot do in place",
            ));
        }
        Ok(())
    }
}

/// NCCL's type for a view's elements, and how many of that make one.
fn wire_type(operation: Operation, view: &View) -> PyResult<(i32, i64)> {
    let (element, part) = (view.element, view.element.part());
    let typed = nccl::element_code(part).map(|code| (code, element.itemsize() / part.itemsize()));
    let (Operation::AllReduce { op }
    | Operation::ReduceScatter { op }
    | Operation::Reduce { op, .. }) = operation
    else {
        return Ok(typed.unwrap_or((nccl::UINT8, element.itemsize())));
    };
    let is_linear = op == operator_code("sum")? || op == operator_code("avg")?;
    let typed = typed.filter(|_| element.kind != Kind::Complex || is_linear);
    typed.ok_or_else(|| wrong_type(format!("NCCL has no such reduction for the dtype {element}")))
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (unique_id, rank, size, device = 0))]
    fn new(py: Python<'_>, unique_id: &[u8], rank: i32, size: i32, device: i32) -> PyResult<Self> {
        let id = unique_id
            .try_into()
            .map_err(|_| wrong_value("unique_id: it is not from Communicator.unique_id()"))?;
        if !(0..size).contains(&rank) {
            return Err(wrong_value(format!(
                "rank: there is no rank {rank} in a communicator of {size}"
            )));
        }
        Rank::join(py, UniqueId(id), rank, size, Context::primary(py, device).blame("device")?)
            .map(Self::from)
    }

    /// A new id, for this process to send to the other ranks.
    #[staticmethod]
    fn unique_id(py: Python<'_>) -> PyResult<Vec<u8>> {
        let (nccl, mut id) = (Nccl::get(py)?, UniqueId([0; 128]));
        // SAFETY: it takes no raw pointer.
        py.detach(|| unsafe { nccl.ncclGetUniqueId(&mut id) })?;
        Ok(id.0.to_vec())
    }

    /// All ranks of a communicator within this process: one for each of `devices`, or else for every device.
    #[staticmethod]
    #[pyo3(signature = (devices = None))]
    fn local(py: Python<'_>, devices: Option<Vec<i32>>) -> PyResult<Vec<Self>> {
        let devices =
            devices.map_or_else(|| device_count(py).map(|count| (0..count).collect()), Ok)?;
        if devices.is_empty() {
            return Err(wrong_value("devices: a communicator needs at least one"));
        }
        let contexts =
            devices.into_iter().map(|device| Context::primary(py, device)).collect::<PyResult<_>>();
        Ok(Rank::clique(py, contexts.blame("devices")?)?.into_iter().map(Self::from).collect())
    }

    /// This process's rank of a communicator like mpi4py's `comm`, all of whose processes must make this call.
    ///
    /// With no `device`, the processes of each host take its devices in turn.
    #[staticmethod]
    #[pyo3(signature = (comm, device = None))]
    fn from_mpi(comm: Object<'_, '_>, device: Option<i32>) -> PyResult<Self> {
        let py = comm.py();
        let mpi = py.import("mpi4py.MPI")?;
        if !comm.is_instance(&mpi.getattr("Intracomm")?)? {
            return Err(expected("an intracommunicator of mpi4py", comm)).blame("comm");
        }
        let (rank, size) = (comm.getattr("rank")?.extract()?, comm.getattr("size")?.extract()?);
        let host = comm.call_method1("Split_type", (mpi.getattr("COMM_TYPE_SHARED")?,))?;
        let place: i32 = host.getattr("rank")?.extract()?;
        host.call_method0("Free")?;
        // If rank 0 has no id to give, the others must hear so and not wait for it.
        let made = if rank == 0 { Self::unique_id(py).map(Some) } else { Ok(None) };
        let id: Option<Vec<u8>> =
            comm.call_method1("bcast", (made.as_ref().ok().cloned().flatten(),))?.extract()?;
        let id = made.and(id.ok_or_else(|| {
            crate::error::CommunicatorError::new_err("rank 0 could not make an id")
        }))?;
        let device =
            device.map_or_else(|| device_count(py).map(|count| place % count.max(1)), Ok)?;
        Self::new(py, &id, rank, size, device)
    }

    /// Combine all ranks' `source`, element by element, into every rank's `target`, or else in place.
    #[pyo3(signature = (source, target = None, *, op = "sum", stream = None))]
    fn all_reduce(
        &self,
        source: Object<'_, '_>,
        target: Option<Object<'_, '_>>,
        op: &str,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let from = if target.is_some() {
            self.read("source", source, 1)
        } else {
            self.written("source", source, 1)
        }?;
        let to = target.map(|target| self.written("target", target, 1)).transpose()?;
        let operation = Operation::AllReduce { op: operator_code(op)? };
        self.call(source.py(), operation, [Some(&from), to.as_ref().or(Some(&from))], stream)
    }

    /// Combine all ranks' `source` into the root's `target`, or else into its `source`.
    #[pyo3(signature = (source, target = None, *, root = 0, op = "sum", stream = None))]
    fn reduce(
        &self,
        source: Object<'_, '_>,
        target: Option<Object<'_, '_>>,
        root: i32,
        op: &str,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let from = self.read("source", source, 1)?;
        let name = if target.is_some() { "target" } else { "source" };
        let to = self
            .at_root(name, target.or(Some(source)), root)?
            .map(|to| self.written(name, to, 1))
            .transpose()?;
        self.call(
            source.py(),
            Operation::Reduce { op: operator_code(op)?, root },
            [Some(&from), to.as_ref()],
            stream,
        )
    }

    /// Combine all ranks' `source`, and give each rank its equal share of the result in `target`.
    #[pyo3(signature = (source, target, *, op = "sum", stream = None))]
    fn reduce_scatter(
        &self,
        source: Object<'_, '_>,
        target: Object<'_, '_>,
        op: &str,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let buffers = [self.read("source", source, self.size)?, self.written("target", target, 1)?];
        self.call(
            source.py(),
            Operation::ReduceScatter { op: operator_code(op)? },
            buffers.each_ref().map(Some),
            stream,
        )
    }

    /// Copy the root's `array` into every other rank's.
    #[pyo3(signature = (array, *, root = 0, stream = None))]
    fn broadcast(
        &self,
        array: Object<'_, '_>,
        root: i32,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let is_root = self.check_rank("root", root)? == self.rank;
        let buffer =
            if is_root { self.read("array", array, 1) } else { self.written("array", array, 1) }?;
        self.call(array.py(), Operation::Broadcast { root }, [Some(&buffer); 2], stream)
    }

    /// Put all ranks' `source`, in order of rank, into every rank's `target`.
    #[pyo3(signature = (source, target, *, stream = None))]
    fn all_gather(
        &self,
        source: Object<'_, '_>,
        target: Object<'_, '_>,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let buffers = [self.read("source", source, 1)?, self.written("target", target, self.size)?];
        self.call(source.py(), Operation::AllGather, buffers.each_ref().map(Some), stream)
    }

    /// Put share j of rank i's `source` into share i of rank j's `target`.
    #[pyo3(signature = (source, target, *, stream = None))]
    fn all_to_all(
        &self,
        source: Object<'_, '_>,
        target: Object<'_, '_>,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let buffers =
            [self.read("source", source, self.size)?, self.written("target", target, self.size)?];
        self.call(source.py(), Operation::AllToAll, buffers.each_ref().map(Some), stream)
    }

    /// Put all ranks' `source`, in order of rank, into the root's `target`. The others' is ignored.
    #[pyo3(signature = (source, target, *, root = 0, stream = None))]
    fn gather(
        &self,
        source: Object<'_, '_>,
        target: Option<Object<'_, '_>>,
        root: i32,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let from = self.read("source", source, 1)?;
        let to = self
            .at_root("target", target, root)?
            .map(|to| self.written("target", to, self.size))
            .transpose()?;
        self.call(source.py(), Operation::Gather { root }, [Some(&from), to.as_ref()], stream)
    }

    /// Give each rank, in `target`, its equal share of the root's `source`. The others' is ignored.
    #[pyo3(signature = (source, target, *, root = 0, stream = None))]
    fn scatter(
        &self,
        source: Option<Object<'_, '_>>,
        target: Object<'_, '_>,
        root: i32,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let from = self
            .at_root("source", source, root)?
            .map(|from| self.read("source", from, self.size))
            .transpose()?;
        let to = self.written("target", target, 1)?;
        self.call(target.py(), Operation::Scatter { root }, [from.as_ref(), Some(&to)], stream)
    }

    /// Send `source` to the rank `peer`, which must receive as many elements.
    #[pyo3(signature = (source, peer, *, stream = None))]
    fn send(
        &self,
        source: Object<'_, '_>,
        peer: i32,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let operation = Operation::Send { peer: self.check_rank("peer", peer)? };
        self.call(source.py(), operation, [Some(&self.read("source", source, 1)?), None], stream)
    }

    /// Receive into `target` what the rank `peer` sends.
    #[pyo3(signature = (target, peer, *, stream = None))]
    fn recv(
        &self,
        target: Object<'_, '_>,
        peer: i32,
        stream: Option<Object<'_, '_>>,
    ) -> PyResult<()> {
        let operation = Operation::Receive { peer: self.check_rank("peer", peer)? };
        self.call(target.py(), operation, [None, Some(&self.written("target", target, 1)?)], stream)
    }

    /// Wait for its calls and leave. If a graph has captured some, it leaves when the graph is dropped.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let rank = self.open.lock().take();
        rank.and_then(Arc::into_inner).map_or(Ok(()), |rank| rank.end(py, false))
    }

    /// Leave at once. Unfinished calls end with undefined results, and the other ranks get an error.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        let rank = self.open.lock().take();
        rank.map_or(Ok(()), |rank| rank.end(py, true))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        kind: Object<'_, '_>,
        _error: Object<'_, '_>,
        _traceback: Object<'_, '_>,
    ) -> PyResult<()> {
        if kind.is_none() { self.close(kind.py()) } else { self.abort(kind.py()) }
    }

    fn __repr__(&self) -> String {
        format!(
            "<gpupool.Communicator rank {} of {} on device {}>",
            self.rank, self.size, self.device
        )
    }
}
