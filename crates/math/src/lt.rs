//! cuBLASLt's descriptors, which are maps of attributes, and its heuristics.

use std::collections::BTreeMap;

use crate::constants::*;
use crate::failure::ensure;
use crate::travel::{Reader, Travel, Writer, travels};
use crate::{Address, Failure, Outcome, Place, data_bytes};

/// Those that have been set, each of a form that the table gives.
#[derive(Clone, Debug, Default)]
pub struct Attributes<const KIND: usize>(pub(crate) BTreeMap<i32, u64>);

pub type Layout = Attributes<0>;
pub type MatmulDesc = Attributes<1>;
pub type Preference = Attributes<2>;

impl<const KIND: usize> Attributes<KIND> {
    fn form(attribute: i32) -> Option<Form> {
        [layout_form, matmul_form, preference_form][KIND](attribute)
    }

    pub(crate) fn bytes(attribute: i32) -> Outcome<usize> {
        match Self::form(attribute) {
            Some(Form::Number { bytes, .. }) => Ok(bytes),
            Some(_) => Ok(size_of::<Address>()),
            None => Err(Failure::unsupported(format!("attribute {attribute}"))),
        }
    }

    /// Its bits, or those of its default.
    pub fn get(&self, attribute: i32) -> u64 {
        self.0.get(&attribute).copied().unwrap_or_else(|| match Self::form(attribute) {
            Some(Form::Number { default, .. }) => default.cast_unsigned(),
            _ => 0,
        })
    }

    /// An attribute of four bytes.
    #[expect(clippy::cast_possible_truncation, reason = "the rest is padding")]
    pub fn int(&self, attribute: i32) -> i32 {
        self.get(attribute) as i32
    }

    /// The attributes that have been set.
    pub fn given(&self) -> impl Iterator<Item = i32> {
        self.0.keys().copied()
    }

    /// Keeps only the alignment of addresses, which is all that a heuristic goes by, so that its answer can be reused.
    pub(crate) fn without_addresses(mut self) -> Self {
        for (&attribute, value) in &mut self.0 {
            if Self::form(attribute) == Some(Form::Address) && *value != 0 {
                *value = 1 << 40 | 1 << value.trailing_zeros().min(8);
            }
        }
        self
    }
}

impl<const KIND: usize> Travel for Attributes<KIND> {
    fn put(&self, writer: &mut Writer) {
        self.0.len().put(writer);
        for (&attribute, &value) in &self.0 {
            attribute.put(writer);
            match Self::form(attribute) {
                Some(Form::Address) => writer.argument(value),
                _ => value.put(writer),
            }
        }
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        let entry = |reader: &mut Reader| {
            let attribute = i32::take(reader)?;
            match Self::form(attribute)? {
                Form::Address => Some((attribute, reader.argument()?)),
                _ => Some((attribute, u64::take(reader)?)),
            }
        };
        (0..usize::take(reader)?).map(|_| entry(reader)).collect::<Option<_>>().map(Self)
    }
}

impl MatmulDesc {
    fn places(&self) -> Outcome<[Place; 2]> {
        let host = Place::Host(data_bytes(self.int(CUBLASLT_MATMUL_DESC_SCALE_TYPE))?);
        Ok(match self.int(CUBLASLT_MATMUL_DESC_POINTER_MODE) {
            CUBLASLT_POINTER_MODE_HOST => [host; 2],
            CUBLASLT_POINTER_MODE_DEVICE | CUBLASLT_POINTER_MODE_DEVICE_VECTOR => {
                [Place::Device; 2]
            }
            CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO => [Place::Device, Place::Host(0)],
            CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST => [Place::Device, host],
            other => return Err(Failure::invalid(format!("{other} is not a pointer mode"))),
        })
    }

    pub(crate) fn alpha(&self) -> Outcome<Place> {
        Ok(self.places()?[0])
    }

    pub(crate) fn beta(&self) -> Outcome<Place> {
        Ok(self.places()?[1])
    }

    /// Whether the matrices' shapes fit a product.
    pub(crate) fn check(&self, [a, b, c, d]: [&Layout; 4]) -> Outcome<()> {
        let shape = |layout: &Layout, attribute| {
            let (rows, columns) =
                (layout.get(CUBLASLT_MATRIX_LAYOUT_ROWS), layout.get(CUBLASLT_MATRIX_LAYOUT_COLS));
            let is_plain = Option::is_none_or(attribute, |it| self.int(it) == CUBLAS_OP_N);
            if is_plain { (rows, columns) } else { (columns, rows) }
        };
        let a = shape(a, Some(CUBLASLT_MATMUL_DESC_TRANSA));
        let b = shape(b, Some(CUBLASLT_MATMUL_DESC_TRANSB));
        let (c, d) = (shape(c, Some(CUBLASLT_MATMUL_DESC_TRANSC)), shape(d, None));
        ensure(a.1 == b.0 && (a.0, b.1) == d && c == d, || {
            format!("the shapes do not fit: {a:?} times {b:?} plus {c:?} into {d:?}")
        })
    }
}

/// A `cublasLtMatmulAlgo_t`, which means something only to the library that made it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Algo(pub [u64; 8]);

impl Travel for Algo {
    fn put(&self, writer: &mut Writer) {
        self.0.iter().for_each(|word| word.put(writer));
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        let mut algo = Self::default();
        algo.0.iter_mut().try_for_each(|word| u64::take(reader).map(|it| *word = it))?;
        Some(algo)
    }
}

/// A `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Heuristic {
    pub algo: Algo,
    pub workspace_bytes: usize,
    pub status: i32,
    /// The bits of a float.
    pub waves: i32,
    pub reserved: [i32; 4],
}

travels!(Heuristic: algo workspace_bytes status waves; reserved);

/// The inputs of `cublasLtMatmulAlgoGetHeuristic`.
pub struct Search {
    pub operation: MatmulDesc,
    pub a: Layout,
    pub b: Layout,
    pub c: Layout,
    pub d: Layout,
    pub preference: Preference,
    /// The most results that are wanted.
    pub count: usize,
}

travels!(Search: operation a b c d preference count);

impl Search {
    pub const MAX_COUNT: usize = 128;
}
