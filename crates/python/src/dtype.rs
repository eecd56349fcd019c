//! The types of elements.

use std::fmt;

use half::{bf16, f16};
use pyo3::exceptions::PyOverflowError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyFloat};

use crate::error::{expected, wrong_type};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Bool,
    Int,
    Uint,
    Float,
    Bfloat,
    Complex,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dtype {
    pub kind: Kind,
    pub bytes: u8,
}

/// Each kind's letter in NumPy, its code in DLPack, the stem of its name, and its sizes.
const KINDS: [(Kind, char, u8, &str, &[u8]); 6] = [
    (Kind::Bool, 'b', 6, "bool", &[1]),
    (Kind::Int, 'i', 0, "int", &[1, 2, 4, 8]),
    (Kind::Uint, 'u', 1, "uint", &[1, 2, 4, 8]),
    (Kind::Float, 'f', 2, "float", &[2, 4, 8]),
    (Kind::Bfloat, 'V', 4, "bfloat", &[2]),
    (Kind::Complex, 'c', 5, "complex", &[8, 16]),
];

fn unsupported(name: impl fmt::Display) -> PyErr {
    wrong_type(format!(
        "the dtype {name} is not supported: a view holds booleans or numbers, in native byte order"
    ))
}

impl Dtype {
    pub const FLOAT64: Self = Self { kind: Kind::Float, bytes: 8 };
    const BFLOAT16: Self = Self { kind: Kind::Bfloat, bytes: 2 };

    /// From the array interfaces' notation, such as `<f8`.
    pub fn from_typestr(text: &str) -> PyResult<Self> {
        let parse = || {
            let rest = text.strip_prefix(['<', '|', '='])?;
            let row = KINDS.iter().find(|row| row.0 != Kind::Bfloat && rest.starts_with(row.1))?;
            let bytes = rest[1..].parse().ok().filter(|bytes| row.4.contains(bytes))?;
            Some(Self { kind: row.0, bytes })
        };
        parse().ok_or_else(|| unsupported(text))
    }

    pub fn from_dlpack(code: u8, bits: u8, lanes: u16) -> PyResult<Self> {
        let fits =
            |sizes: &[u8]| lanes == 1 && bits.is_multiple_of(8) && sizes.contains(&(bits / 8));
        let row = KINDS.iter().find(|row| row.2 == code && fits(row.4));
        row.map(|row| Self { kind: row.0, bytes: bits / 8 }).ok_or_else(|| {
            unsupported(format_args!("with DLPack's code {code}, {bits} bits and {lanes} lanes"))
        })
    }

    /// From anything that `numpy.dtype` takes.
    pub fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let dtype = object.py().import("numpy")?.call_method1("dtype", (object,))?;
        let text: String = dtype.getattr("str")?.extract()?;
        Self::from_typestr(&text).or_else(|_| match dtype.to_string().as_str() {
            "bfloat16" => Ok(Self::BFLOAT16),
            name => Err(unsupported(name)),
        })
    }

    pub fn to_numpy(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        if self == Self::BFLOAT16 {
            // Importing it teaches NumPy the name.
            py.import("ml_dtypes")?;
        }
        py.import("numpy")?.call_method1("dtype", (self.to_string(),))
    }

    pub fn typestr(self) -> String {
        format!(
            "{}{}{}",
            if self.bytes == 1 { '|' } else { '<' },
            KINDS[self.kind as usize].1,
            self.bytes
        )
    }

    pub fn dlpack_code(self) -> u8 {
        KINDS[self.kind as usize].2
    }

    pub fn itemsize(self) -> i64 {
        self.bytes.into()
    }

    /// The type of a complex number's parts, and otherwise itself. Its size is the alignment.
    pub fn part(self) -> Self {
        if self.kind == Kind::Complex {
            Self { kind: Kind::Float, bytes: self.bytes / 2 }
        } else {
            self
        }
    }

    /// The bits of each of a value's parts.
    pub fn encode(self, value: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
        if self.kind != Kind::Complex {
            return Ok(vec![self.encode_part(value)?]);
        }
        [intern!(value.py(), "real"), intern!(value.py(), "imag")]
            .into_iter()
            .map(|name| {
                self.part().encode_part(&value.getattr(name).map_err(|_| self.refuse(value))?)
            })
            .collect()
    }

    fn refuse(self, value: &Bound<'_, PyAny>) -> PyErr {
        expected(&format!("a scalar for {self}"), value)
    }

    fn encode_part(self, value: &Bound<'_, PyAny>) -> PyResult<u64> {
        let bits = u32::from(self.bytes) * 8;
        let range = match self.kind {
            Kind::Int => -(1 << (bits - 1))..1i128 << (bits - 1),
            Kind::Uint => 0..1 << bits,
            Kind::Bool => 0..2,
            _ => return self.encode_float(value),
        };
        let number = value.extract::<i64>().map(i128::from).or_else(|_| value.extract::<i128>());
        let number = number
            .or_else(|_| value.extract::<bool>().map(i128::from))
            .map_err(|_| self.refuse(value))?;
        if !range.contains(&number) {
            return Err(PyOverflowError::new_err(format!("{number} does not fit in {self}")));
        }
        Ok(u64::try_from(number & ((1 << bits) - 1))?)
    }

    #[expect(clippy::cast_possible_truncation, reason = "rounding to the type is the job")]
    fn encode_float(self, value: &Bound<'_, PyAny>) -> PyResult<u64> {
        // NumPy's complex scalars would convert, and lose their imaginary parts.
        let is_complex = !value.is_instance_of::<PyFloat>()
            && (value.is_instance_of::<PyComplex>() || value.get_type().name()? == "complex64");
        let number = if is_complex { None } else { value.extract::<f64>().ok() };
        let number = number.ok_or_else(|| self.refuse(value))?;
        Ok(match (self.kind, self.bytes) {
            (Kind::Bfloat, _) => bf16::from_f64(number).to_bits().into(),
            (_, 2) => f16::from_f64(number).to_bits().into(),
            (_, 4) => (number as f32).to_bits().into(),
            _ => number.to_bits(),
        })
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stem = KINDS[self.kind as usize].3;
        if self.kind == Kind::Bool {
            f.write_str(stem)
        } else {
            write!(f, "{stem}{}", u32::from(self.bytes) * 8)
        }
    }
}
