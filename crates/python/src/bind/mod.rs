//! Kernel launches whose arguments are packed once.
//!
//! What is particular to Numba and cuda.core is in the Python module `gpupool._kernels`.

mod parameter;

use std::sync::Arc;

use gpupool_api::*;
use pyo3::exceptions::{PyIndexError, PyKeyError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyString, PyTuple};

use self::parameter::{Packed, Parameter};
use crate::device::{Context, cuda};
use crate::error::{Blame, expected, wrong_type, wrong_value};
use crate::layout::tuple_text;
use crate::memory::Acquaintance;
use crate::stream::{Queue, Stream};
use crate::view::{View, integers};
use crate::{graph, protocol};

/// The same on every device since Kepler.
const MOST_BLOCKS: [u32; 3] = [i32::MAX.cast_unsigned(), 65535, 65535];
const MOST_THREADS: [u32; 3] = [1024, 1024, 64];
const MOST_NESTED_TUPLES: usize = 8;

/// How an argument is named in errors: by its position, and by its name if it has one.
struct Label(usize, Option<String>);

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "argument {}", self.0)?;
        self.1.as_ref().map_or(Ok(()), |name| write!(f, " ({name})"))
    }
}

struct Argument {
    label: Label,
    parameter: Parameter,
    value: Py<PyAny>,
    packed: Packed,
    /// Where each of its values is in the buffer.
    offsets: Vec<usize>,
}

/// A launch with its arguments packed. Calling it queues the kernel.
///
/// Arguments are read and replaced by position or by name: `launch["dt"] = 0.1`. Launches that are already queued
/// keep the values that they had.
#[pyclass(mapping, module = "gpupool")]
pub struct BoundKernel {
    function: CUfunction,
    /// What keeps the function loaded.
    code: Arc<Py<PyAny>>,
    is_cooperative: bool,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    queue: Arc<Queue>,
    arguments: Vec<Argument>,
    /// All parameters, laid out as the kernel takes them.
    buffer: Vec<u8>,
    acquaintance: Acquaintance,
}

impl BoundKernel {
    fn launch(&self) -> PyResult<()> {
        let Self {
            function, grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes: shared, ..
        } = *self;
        // The driver only reads the buffer, whose layout is the one that it gave.
        let (stream, start, size) = (self.queue.handle, self.buffer.as_ptr(), self.buffer.len());
        if self.is_cooperative {
            // This call takes no buffer.
            let offsets = self.arguments.iter().flat_map(|argument| &argument.offsets);
            let mut values: Vec<_> = offsets.map(|&offset| start.wrapping_add(offset)).collect();
            let values = values.as_mut_ptr().cast();
            return cuda!(cuLaunchCooperativeKernel(
                function, gx, gy, gz, bx, by, bz, shared, stream, values
            ));
        }
        let mut extra = [
            CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize,
            start.expose_provenance(),
            CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize,
            (&raw const size).expose_provenance(),
            CU_LAUNCH_PARAM_END_AS_INT as usize,
        ];
        let none = std::ptr::null_mut();
        let extra = if size == 0 { none } else { extra.as_mut_ptr().cast() };
        cuda!(cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, none, extra))
    }

    fn place_of(&self, key: &Bound<'_, PyAny>) -> PyResult<usize> {
        let count = self.arguments.len();
        if let Ok(name) = key.cast::<PyString>() {
            let name = name.to_str()?;
            let place = self
                .arguments
                .iter()
                .position(|argument| argument.label.1.as_deref() == Some(name));
            return place.ok_or_else(|| {
                PyKeyError::new_err(format!("the kernel has no argument named {name}"))
            });
        }
        let index: isize =
            key.extract().map_err(|_| expected("an argument's position or name", key))?;
        let place =
            if index < 0 { count.checked_add_signed(index) } else { Some(index.cast_unsigned()) };
        let refuse = || {
            PyIndexError::new_err(format!("the kernel has no argument {index}: it takes {count}"))
        };
        place.filter(|&place| place < count).ok_or_else(refuse)
    }

    fn pack(&self, place: usize, value: &Bound<'_, PyAny>) -> PyResult<Packed> {
        let Argument { label, parameter, packed, .. } = &self.arguments[place];
        let mut packed = packed.like();
        parameter.pack(value, self.queue.context.device, &mut packed).blame(label)?;
        Ok(packed)
    }

    fn replace(&mut self, place: usize, value: Bound<'_, PyAny>, packed: Packed) {
        let argument = &mut self.arguments[place];
        packed.store(&argument.offsets, &mut self.buffer);
        self.acquaintance = Acquaintance::default();
        (argument.value, argument.packed) = (value.unbind(), packed);
    }

    /// Fills the buffer, given each parameter's offset and size. It refuses what the kernel would misread.
    fn lay_out(&mut self, slots: &[(usize, usize)]) -> PyResult<()> {
        self.buffer = vec![0; slots.iter().map(|(offset, size)| offset + size).max().unwrap_or(0)];
        let mut slots = slots.iter();
        for Argument { label, packed, offsets, .. } in &mut self.arguments {
            for &given in &packed.sizes {
                let (offset, takes) = slots.next().copied().unwrap_or_default();
                if takes != given {
                    return Err(wrong_type(format!(
                        "{label}: it has {given} bytes, but the kernel takes {takes}"
                    )));
                }
                offsets.push(offset);
            }
            packed.store(offsets, &mut self.buffer);
        }
        slots.next().map_or(Ok(()), |_| {
            Err(wrong_type("args: the kernel takes more parameters than these give"))
        })
    }

    /// Checks the block against the kernel's limit, lets it have its shared memory, and loads it. Left to the first
    /// launch, loading would wait for the device there.
    fn load(&mut self, kernel: CUkernel) -> PyResult<()> {
        let (_current, device) = (self.queue.context.enter()?, self.queue.context.device);
        let limit = |attribute| {
            let mut value = 0;
            cuda!(cuKernelGetAttribute(&mut value, attribute, kernel, device))
                .map(|()| value.cast_unsigned())
        };
        let (threads, most) =
            (self.block.iter().product::<u32>(), limit(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?);
        if threads > most {
            return Err(wrong_value(format!(
                "block: it has {threads} threads, but the kernel can have {most}"
            )));
        }
        let (attribute, bytes) =
            (CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes);
        if bytes > limit(attribute)? {
            let refuse = |_| {
                wrong_value(format!(
                    "shared_bytes: {bytes} is more than device {device} gives a block"
                ))
            };
            cuda!(cuKernelSetAttribute(attribute, bytes.cast_signed(), kernel, device))
                .map_err(refuse)?;
        }
        cuda!(cuKernelGetFunction(&mut self.function, kernel))?;
        cuda!(cuFuncLoad(self.function))
    }
}

#[pymethods]
impl BoundKernel {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        graph::keep(&self.queue, |kept| kept.add(&self.code));
        let memories = self.arguments.iter().flat_map(|argument| &argument.packed.memories);
        self.queue.resubmit(py, &self.acquaintance, memories, || self.launch())
    }

    fn __len__(&self) -> usize {
        self.arguments.len()
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        Ok(self.arguments[self.place_of(key)?].value.clone_ref(key.py()))
    }

    fn __setitem__(&mut self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let place = self.place_of(key)?;
        let value = with_views(value, &mut None, 0).blame(&self.arguments[place].label)?;
        let packed = self.pack(place, &value)?;
        self.replace(place, value, packed);
        Ok(())
    }

    /// Exchange the values of two arguments, such as a stencil's input and output.
    fn swap(&mut self, first: &Bound<'_, PyAny>, second: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, places) = (first.py(), [self.place_of(first)?, self.place_of(second)?]);
        let values =
            [places[1], places[0]].map(|place| self.arguments[place].value.bind(py).clone());
        let packed = [self.pack(places[0], &values[0])?, self.pack(places[1], &values[1])?];
        for ((place, value), packed) in places.into_iter().zip(values).zip(packed) {
            self.replace(place, value, packed);
        }
        Ok(())
    }

    /// The stream that it is queued on.
    #[getter]
    fn stream(&self) -> Stream {
        Stream(self.queue.clone())
    }
}

/// An argument with views in place of its device arrays. `home` gets the context of the first.
fn with_views<'py>(
    value: &Bound<'py, PyAny>,
    home: &mut Option<Context>,
    depth: usize,
) -> PyResult<Bound<'py, PyAny>> {
    if value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>() {
        return Ok(value.clone());
    }
    if let Ok(tuple) = value.cast::<PyTuple>() {
        if depth == MOST_NESTED_TUPLES {
            return Err(wrong_value(format!("tuples nest at most {MOST_NESTED_TUPLES} deep")));
        }
        let items = tuple
            .iter()
            .map(|item| with_views(&item, home, depth + 1))
            .collect::<PyResult<Vec<_>>>()?;
        let items = PyTuple::new(value.py(), items)?.into_any();
        return value
            .getattr_opt("_make")?
            .map_or(Ok(items.clone()), |named| named.call1((items,)));
    }
    let view: Option<Bound<'_, View>> = protocol::try_import(value)?;
    *home = home.or(view.as_ref().map(|view| view.get().memory.context));
    Ok(view.map_or_else(|| value.clone(), Bound::into_any))
}

fn dimensions(object: &Bound<'_, PyAny>, most: [u32; 3]) -> PyResult<[u32; 3]> {
    let (given, mut dimensions) = (integers(object)?, [1; 3]);
    let refuse = || {
        let (given, most) = (tuple_text(given.clone()), tuple_text(most.map(i64::from)));
        wrong_value(format!("{given} is not one to three lengths from 1 up to {most}"))
    };
    if !(1..=3).contains(&given.len()) {
        return Err(refuse());
    }
    for (axis, &len) in given.iter().enumerate() {
        dimensions[axis] = u32::try_from(len)
            .ok()
            .filter(|len| (1..=most[axis]).contains(len))
            .ok_or_else(refuse)?;
    }
    Ok(dimensions)
}

/// What `gpupool._kernels.load` gives.
#[derive(FromPyObject)]
struct Loaded<'py> {
    handle: usize,
    code: Py<PyAny>,
    is_cooperative: bool,
    forms: Vec<Bound<'py, PyAny>>,
    slots: Vec<(usize, usize)>,
}

/// Prepare a launch of a Numba or cuda.core kernel, compiling it if need be.
///
/// It runs on the stream's device, where all its arrays must be. With no stream, that is the first array's device.
#[pyfunction]
#[pyo3(signature = (kernel, grid, block, args, stream = None, *, shared_bytes = 0))]
pub fn bind(
    kernel: &Bound<'_, PyAny>,
    grid: &Bound<'_, PyAny>,
    block: &Bound<'_, PyAny>,
    args: &Bound<'_, PyAny>,
    stream: Option<&Bound<'_, PyAny>>,
    shared_bytes: i64,
) -> PyResult<BoundKernel> {
    let py = kernel.py();
    let (grid, block) = (
        dimensions(grid, MOST_BLOCKS).blame("grid")?,
        dimensions(block, MOST_THREADS).blame("block")?,
    );
    let shared_bytes = u32::try_from(shared_bytes).map_err(|_| {
        wrong_value(format!("shared_bytes: {shared_bytes} is not a size of shared memory"))
    })?;
    let is_sequence =
        args.is_instance_of::<PyTuple>() || args.is_instance_of::<pyo3::types::PyList>();
    let args: Vec<Bound<'_, PyAny>> =
        if is_sequence { args.extract() } else { Err(expected("a tuple or a list", args)) }
            .blame("args")?;

    let kernels = py.import("gpupool._kernels")?;
    let names: Vec<Option<String>> =
        kernels.call_method1("names", (kernel, args.len()))?.extract()?;
    let labels: Vec<_> =
        names.into_iter().enumerate().map(|(place, name)| Label(place, name)).collect();
    let mut home = None;
    let values =
        args.iter().zip(&labels).map(|(value, label)| with_views(value, &mut home, 0).blame(label));
    let values = values.collect::<PyResult<Vec<_>>>()?;
    let queue = Queue::argument(stream, home.map_or_else(|| Context::default(py), Ok)?)?;

    let texts: Vec<_> = labels.iter().map(Label::to_string).collect();
    let loaded: Loaded<'_> = {
        let _current = queue.context.enter()?;
        kernels.call_method1("load", (kernel, &values, texts))?.extract()?
    };
    let mut arguments = Vec::new();
    for ((label, value), form) in labels.into_iter().zip(values).zip(&loaded.forms) {
        let (parameter, mut packed) =
            (Parameter::parse(form, &value).blame(&label)?, Packed::default());
        parameter.pack(&value, queue.context.device, &mut packed).blame(&label)?;
        arguments.push(Argument {
            label,
            parameter,
            value: value.unbind(),
            packed,
            offsets: Vec::new(),
        });
    }
    let mut bound = BoundKernel {
        function: CUfunction::NULL,
        code: loaded.code.into(),
        is_cooperative: loaded.is_cooperative,
        grid,
        block,
        shared_bytes,
        queue,
        arguments,
        buffer: Vec::new(),
        acquaintance: Acquaintance::default(),
    };
    bound.lay_out(&loaded.slots)?;
    py.detach(|| bound.load(CUkernel(loaded.handle)))?;
    Ok(bound)
}
