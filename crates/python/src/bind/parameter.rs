//! What a kernel takes for each argument, and the bytes that a value becomes.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::dtype::Dtype;
use crate::error::{Blame, expected, wrong_type, wrong_value};
use crate::layout::Layout;
use crate::memory::Memory;
use crate::protocol;
use crate::view::View;

/// What an array must be like.
pub struct Array {
    element: Dtype,
    /// Of the first array, for which the grid was chosen.
    shape: Layout,
    /// `C` or `F` for one that is contiguous in that order, and `A` for any strides.
    order: char,
    is_written: bool,
}

/// The forms that `gpupool._kernels` describes.
pub enum Parameter {
    /// Numba's array: two null pointers, size, itemsize, address, shape and strides.
    Array(Array),
    /// An array's address alone.
    Pointer(Array),
    Scalar(Dtype),
    /// A complex number whose parts are two parameters of the kernel.
    Parts(Dtype),
    /// The bytes of a structure.
    Bytes(usize),
    Enum(Box<Parameter>),
    Tuple(Vec<Parameter>),
}

/// The values of some of a kernel's parameters.
#[derive(Default)]
pub struct Packed {
    /// One value after another, with no padding.
    bytes: Vec<u8>,
    pub sizes: Vec<usize>,
    pub memories: Vec<Arc<Memory>>,
}

impl Packed {
    fn push_word(&mut self, word: u64, bytes: u8) {
        self.push_bytes(&word.to_le_bytes()[..bytes.into()]);
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.sizes.push(bytes.len());
    }

    /// Room for another value of the same parameter.
    pub fn like(&self) -> Self {
        Self {
            bytes: Vec::with_capacity(self.bytes.len()),
            sizes: Vec::with_capacity(self.sizes.len()),
            memories: Vec::new(),
        }
    }

    /// Puts each value at its offset in the buffer of all the kernel's parameters.
    pub fn store(&self, offsets: &[usize], buffer: &mut [u8]) {
        let mut rest = &self.bytes[..];
        for (&offset, &size) in offsets.iter().zip(&self.sizes) {
            let value;
            (value, rest) = rest.split_at(size);
            buffer[offset..offset + size].copy_from_slice(value);
        }
    }
}

impl Array {
    fn parse(form: &Bound<'_, PyAny>, first: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (_, dtype, ndim, order, is_written): (String, Bound<'_, PyAny>, usize, char, bool) =
            form.extract()?;
        let shape = protocol::import(first)?.get().layout.clone();
        if shape.axes.len() != ndim {
            return Err(wrong_value(format!(
                "its shape is {}, but must have {ndim} dimensions",
                shape.shape_text()
            )));
        }
        Ok(Self { element: Dtype::from_python(&dtype)?, shape, order, is_written })
    }

    fn check(&self, view: &View, device: i32) -> PyResult<()> {
        view.check_element(self.element)?;
        view.check_shape(&self.shape)?;
        view.check_device(device, "the kernel's stream")?;
        if (self.order == 'C' && !view.c_contiguous())
            || (self.order == 'F' && !view.f_contiguous())
        {
            return Err(wrong_value(format!(
                "the kernel needs it to be contiguous in {} order",
                self.order
            )));
        }
        if self.is_written && view.readonly {
            return Err(wrong_value("it is read-only, but the kernel may write to it"));
        }
        Ok(())
    }
}

impl Parameter {
    /// `first` is the argument that the kernel is being bound with.
    pub fn parse(form: &Bound<'_, PyAny>, first: &Bound<'_, PyAny>) -> PyResult<Self> {
        let detail = form.get_item(1)?;
        Ok(match &*form.get_item(0)?.extract::<String>()? {
            "array" => Self::Array(Array::parse(form, first)?),
            "pointer" => Self::Pointer(Array::parse(form, first)?),
            "scalar" => Self::Scalar(Dtype::from_python(&detail)?),
            "parts" => Self::Parts(Dtype::from_python(&detail)?),
            "bytes" => Self::Bytes(detail.extract()?),
            "enum" => Self::Enum(Self::parse(&detail, first)?.into()),
            "tuple" => {
                let items = detail.try_iter()?.zip(items(first, detail.len()?)?);
                Self::Tuple(
                    items
                        .map(|(form, first)| Self::parse(&form?, &first))
                        .collect::<PyResult<_>>()?,
                )
            }
            _ => {
                return Err(wrong_type(format!(
                    "bind() cannot pass a value of type {detail} to this kernel"
                )));
            }
        })
    }

    /// Appends a value, for a kernel that runs on `device`.
    pub fn pack(&self, value: &Bound<'_, PyAny>, device: i32, packed: &mut Packed) -> PyResult<()> {
        match self {
            Self::Array(array) | Self::Pointer(array) => {
                let view = protocol::import(value)?;
                let view = view.get();
                array.check(view, device)?;
                packed.memories.push(view.memory.clone());
                if let Self::Pointer(_) = self {
                    packed.push_word(view.layout.address, 8);
                } else {
                    let head =
                        [0, 0, view.size(), view.itemsize(), view.layout.address.cast_signed()];
                    for word in
                        head.into_iter().chain(view.layout.shape()).chain(view.layout.strides())
                    {
                        packed.push_word(word.cast_unsigned(), 8);
                    }
                }
            }
            Self::Scalar(element) => match (&*element.encode(value)?, element.bytes) {
                (&[bits], bytes) => packed.push_word(bits, bytes),
                (parts, bytes) => {
                    let part =
                        |bits: &u64| bits.to_le_bytes().into_iter().take(usize::from(bytes / 2));
                    packed.push_bytes(&parts.iter().flat_map(part).collect::<Vec<_>>());
                }
            },
            Self::Parts(element) => element
                .encode(value)?
                .into_iter()
                .for_each(|bits| packed.push_word(bits, element.part().bytes)),
            Self::Bytes(count) => {
                let buffer = value.py().import("builtins")?.call_method1("memoryview", (value,))?;
                let bytes = buffer.call_method0("tobytes")?.cast_into::<PyBytes>()?;
                let bytes = bytes.as_bytes();
                if bytes.len() != *count {
                    return Err(wrong_type(format!(
                        "it has {} bytes, but the kernel takes {count}",
                        bytes.len()
                    )));
                }
                packed.push_bytes(bytes);
            }
            Self::Enum(inner) => inner.pack(
                &value.getattr("value").map_err(|_| expected("a member of an enum", value))?,
                device,
                packed,
            )?,
            Self::Tuple(parameters) => {
                for (place, (parameter, item)) in
                    parameters.iter().zip(items(value, parameters.len())?).enumerate()
                {
                    parameter.pack(&item, device, packed).blame(format_args!("item {place}"))?;
                }
            }
        }
        Ok(())
    }
}

fn items<'py>(value: &Bound<'py, PyAny>, count: usize) -> PyResult<Bound<'py, PyTuple>> {
    let tuple = value.cast::<PyTuple>().ok().filter(|tuple| tuple.len() == count);
    tuple.cloned().ok_or_else(|| expected(&format!("a tuple of {count} items"), value))
}
