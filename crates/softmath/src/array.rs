//! Strided arrays in device memory. A [`Layout`] is a caller's claim, and an [`Array`] has been checked.

use std::marker::PhantomData;
use std::ops::{Add, Mul, Range};

use half::{bf16, f16};
use num_complex::Complex64;

use crate::device::{Memory, Reach};
use crate::{Failure, Outcome, valid};

pub const AXES: usize = 5;
/// The axes of a batch of matrices.
pub const BATCH: usize = 0;
pub const COLUMN: usize = 3;
pub const ROW: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    F16,
    Bf16,
    F32,
    F64,
    C32,
    C64,
    I8,
    I32,
    /// An address, in a list of a batch's matrices.
    U64,
}

/// A type in which sums are made.
pub trait Real: Copy + Default + Send + Sync + Add<Output = Self> + Mul<Output = Self> {
    const KIND: Kind;
    const GEMM: Gemm<Self>;
    fn of(value: f64) -> Self;
    fn wide(self) -> f64;
}

#[rustfmt::skip]
type Gemm<R> = unsafe fn(
    usize, usize, usize, R, *const R, isize, isize, *const R, isize, isize, R, *mut R, isize, isize,
);

#[derive(Clone, Copy, Debug)]
struct Axis {
    len: usize,
    /// In bytes.
    stride: isize,
}

/// Elements come in the order of the axes, with the last changing fastest.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub address: u64,
    pub kind: Kind,
    axes: [Axis; AXES],
}

/// Every element is aligned, and in memory that stays in place for `'a`.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    layout: Layout,
    is_writable: bool,
    memory: PhantomData<&'a ()>,
}

impl Real for f32 {
    const KIND: Kind = Kind::F32;
    const GEMM: Gemm<Self> = matrixmultiply::sgemm;

    #[expect(clippy::cast_possible_truncation, reason = "rounding is the point")]
    fn of(value: f64) -> Self {
        value as Self
    }

    fn wide(self) -> f64 {
        self.into()
    }
}

impl Real for f64 {
    const KIND: Kind = Kind::F64;
    const GEMM: Gemm<Self> = matrixmultiply::dgemm;

    fn of(value: f64) -> Self {
        value
    }

    fn wide(self) -> f64 {
        self
    }
}

impl Kind {
    pub fn bytes(self) -> u8 {
        match self {
            Self::I8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::C32 | Self::U64 => 8,
            Self::C64 => 16,
        }
    }

    /// That of each half of a complex number.
    pub fn real(self) -> Self {
        match self {
            Self::C32 => Self::F32,
            Self::C64 => Self::F64,
            real => real,
        }
    }

    pub fn is_complex(self) -> bool {
        self != self.real()
    }
}

impl Layout {
    /// Takes each axis's length, and its stride in elements.
    pub fn new(address: u64, kind: Kind, given: [(i64, i64); AXES]) -> Outcome<Self> {
        let too_large = || Failure::invalid("an array's size is negative or too large");
        let (mut axes, mut extent, mut count) = ([Axis { len: 0, stride: 0 }; AXES], 16_i64, 1_i64);
        for (axis, (len, stride)) in axes.iter_mut().zip(given) {
            let stride = if len > 1 { stride } else { 0 };
            let stride = stride.checked_mul(kind.bytes().into()).ok_or_else(too_large)?;
            let span = stride.checked_abs().and_then(|it| it.checked_mul(len));
            extent = span.and_then(|span| extent.checked_add(span)).ok_or_else(too_large)?;
            count = count.checked_mul(len.max(1)).ok_or_else(too_large)?;
            let len = len.try_into().map_err(|_| too_large())?;
            *axis = Axis { len, stride: stride.try_into().map_err(|_| too_large())? };
        }
        Ok(Self { address, kind, axes })
    }

    /// A batch of matrices in columns, each given as a length and a stride.
    pub fn matrices(
        address: u64,
        kind: Kind,
        [batch, columns, rows]: [(i64, i64); 3],
    ) -> Outcome<Self> {
        Self::new(address, kind, [batch, (1, 0), (1, 0), columns, rows])
    }

    /// One column, which as in BLAS runs backwards to `address` if its step is negative.
    pub fn vector(address: u64, kind: Kind, len: i32, step: i32) -> Outcome<Self> {
        let layout = Self::matrices(address, kind, [(1, 0), (1, 0), (len.into(), step.into())])?;
        Ok(layout.at(address.wrapping_add_signed(-layout.offsets().start as i64)))
    }

    pub fn at(self, address: u64) -> Self {
        Self { address, ..self }
    }

    pub fn len(&self, axis: usize) -> usize {
        self.axes[axis].len
    }

    pub fn lens(&self) -> [usize; AXES] {
        self.axes.map(|axis| axis.len)
    }

    pub fn count(&self) -> usize {
        self.lens().iter().product()
    }

    pub fn transposed(mut self) -> Self {
        self.axes.swap(ROW, COLUMN);
        self
    }

    /// # Panics
    /// If the range is not within the axis.
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Self {
        let Axis { len, stride } = &mut self.axes[axis];
        assert!(range.start <= range.end && range.end <= *len, "a part lies within its array");
        *len = range.len();
        self.address =
            self.address.wrapping_add_signed((*stride * range.start.cast_signed()) as i64);
        self
    }

    /// From the lowest element to the highest.
    fn offsets(&self) -> Range<isize> {
        let spans = self.axes.map(|it| it.stride * it.len.saturating_sub(1).cast_signed());
        spans.iter().filter(|it| **it < 0).sum()..spans.iter().filter(|it| **it > 0).sum()
    }

    fn bytes(&self) -> usize {
        self.offsets().len() + usize::from(self.kind.bytes())
    }

    /// Whether it has room for all its elements. That bounds the work and the space that it can ask for.
    pub fn is_spread(&self) -> bool {
        self.count() <= self.bytes() / usize::from(self.kind.bytes())
    }

    /// Faults the context unless its kernels could read all of this.
    pub fn readable<'a>(self, memory: &'a Memory) -> Outcome<Array<'a>> {
        self.reach(memory, false)
    }

    pub fn writable<'a>(self, memory: &'a Memory) -> Outcome<Array<'a>> {
        self.reach(memory, true)
    }

    fn reach<'a>(self, memory: &'a Memory, is_writable: bool) -> Outcome<Array<'a>> {
        if self.count() > 0 {
            let start = self.address.wrapping_add_signed(self.offsets().start as i64);
            let alignment = self.kind.real().bytes();
            let is_dense =
                self.is_spread() && self.count() * usize::from(self.kind.bytes()) == self.bytes();
            memory.reach(Reach {
                start,
                len: self.bytes() as u64,
                alignment,
                is_written: is_writable,
                is_dense,
            })?;
        }
        Ok(Array { layout: self, is_writable, memory: PhantomData })
    }

    /// Each line along the last axis: its address, and its place among the elements.
    fn for_lines(&self, mut visit: impl FnMut(*mut u8, Range<usize>)) {
        let [a, b, c, d, e] = self.axes;
        let (start, mut done) = (pointer(self.address), 0);
        let steps = |it: Axis| (0..it.len.cast_signed()).map(move |index| index * it.stride);
        for outer in steps(a).flat_map(|a| steps(b).map(move |b| a + b)) {
            for inner in steps(c).flat_map(|c| steps(d).map(move |d| c + d)) {
                visit(start.wrapping_offset(outer + inner), done..done + e.len);
                done += e.len;
            }
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "CUDA's hosts are 64-bit")]
fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

/// Zeros, or an error where the host has no room for them.
pub fn zeros<T: Clone + Default>(count: usize) -> Outcome<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|_| Failure::from(gpupool_math::Kind::OutOfMemory))?;
    values.resize(count, T::default());
    Ok(values)
}

impl std::ops::Deref for Array<'_> {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl Array<'_> {
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Self {
        Self { layout: self.layout.narrow(axis, range), ..self }
    }

    pub fn pick(self, axis: usize, index: usize) -> Self {
        self.narrow(axis, index..index + 1)
    }

    /// The real parts, and the imaginary ones if there are any.
    pub fn parts(self) -> impl Iterator<Item = Self> + Clone {
        let kind = self.kind.real();
        (0..=u64::from(self.kind.is_complex())).map(move |part| {
            let address = self.address.wrapping_add(part * u64::from(kind.bytes()));
            Self { layout: Layout { address, kind, ..self.layout }, ..self }
        })
    }

    /// Its first matrix with the strides of its rows and columns, if its elements are `R`s.
    pub fn in_place<R: Real>(&self) -> Option<(*const R, isize, isize)> {
        let stride = |axis: usize| self.axes[axis].stride / size_of::<R>().cast_signed();
        (self.kind == R::KIND)
            .then(|| (pointer(self.address).cast_const().cast(), stride(ROW), stride(COLUMN)))
    }

    fn gather<S: Copy, T: Clone + Default>(&self, convert: impl Fn(S) -> T) -> Outcome<Vec<T>> {
        assert_eq!(size_of::<S>(), usize::from(self.kind.bytes()));
        let (mut values, stride) = (zeros(self.count())?, self.axes[ROW].stride);
        self.for_lines(|line, range| {
            let steps = values[range].iter_mut().zip(0..);
            // SAFETY: an element of a checked array. Other streams may be changing it.
            let read = |at: isize| convert(unsafe { line.offset(at).cast::<S>().read_unaligned() });
            if stride == size_of::<S>().cast_signed() {
                steps
                    .for_each(|(value, index)| *value = read(index * size_of::<S>().cast_signed()));
            } else {
                steps.for_each(|(value, index)| *value = read(index * stride));
            }
        });
        Ok(values)
    }

    fn scatter<S, T: Copy>(&self, values: &[T], convert: impl Fn(T) -> S) {
        assert!(self.is_writable && size_of::<S>() == usize::from(self.kind.bytes()));
        let stride = self.axes[ROW].stride;
        self.for_lines(|line, range| {
            let steps = values[range].iter().zip(0..);
            // SAFETY: an element of an array that was checked for writing.
            let write = |at: isize, value| unsafe {
                line.offset(at).cast::<S>().write_unaligned(convert(value))
            };
            if stride == size_of::<S>().cast_signed() {
                steps
                    .for_each(|(&value, index)| write(index * size_of::<S>().cast_signed(), value));
            } else {
                steps.for_each(|(&value, index)| write(index * stride, value));
            }
        });
    }

    pub fn read<R: Real>(&self) -> Outcome<Vec<R>> {
        match self.kind {
            Kind::F16 => self.gather(|value: f16| R::of(value.to_f32().into())),
            Kind::Bf16 => self.gather(|value: bf16| R::of(value.to_f32().into())),
            Kind::F32 => self.gather(|value: f32| R::of(value.into())),
            Kind::F64 => self.gather(R::of),
            Kind::I8 => self.gather(|value: i8| R::of(value.into())),
            Kind::I32 => self.gather(|value: i32| R::of(value.into())),
            Kind::C32 | Kind::C64 | Kind::U64 => Err(Failure::invalid("real numbers are needed")),
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "integers wrap, as on a device")]
    pub fn write<R: Real>(&self, values: &[R]) -> Outcome<()> {
        match self.kind {
            Kind::F16 => self.scatter(values, |value| f16::from_f32(f32::of(value.wide()))),
            Kind::Bf16 => self.scatter(values, |value| bf16::from_f32(f32::of(value.wide()))),
            Kind::F32 => self.scatter(values, |value| f32::of(value.wide())),
            Kind::F64 => self.scatter(values, R::wide),
            Kind::I32 => self.scatter(values, |value| value.wide() as i64 as i32),
            _ => return valid(false, "the output cannot have that type"),
        }
        Ok(())
    }

    /// Writes `alpha` times the values plus `beta` times its own, which it does not read if that is 0.
    pub fn blend<R: Real>(&self, mut values: Vec<R>, [alpha, beta]: [f64; 2]) -> Outcome<()> {
        if alpha != 1.0 {
            values.iter_mut().for_each(|value| *value = *value * R::of(alpha));
        }
        if beta != 0.0 {
            values
                .iter_mut()
                .zip(self.read::<R>()?)
                .for_each(|(new, old)| *new = *new + old * R::of(beta));
        }
        self.write(&values)
    }

    pub fn read_complex(&self) -> Outcome<Vec<Complex64>> {
        let mut values = zeros::<Complex64>(self.count())?;
        for (index, part) in self.parts().enumerate() {
            for (value, given) in values.iter_mut().zip(part.read()?) {
                *(if index == 0 { &mut value.re } else { &mut value.im }) = given;
            }
        }
        Ok(values)
    }

    pub fn write_complex(&self, values: &[Complex64]) -> Outcome<()> {
        self.parts().enumerate().try_for_each(|(index, part)| {
            part.write(&Vec::from_iter(values.iter().map(|value| [value.re, value.im][index])))
        })
    }

    pub fn read_addresses(&self) -> Outcome<Vec<u64>> {
        self.gather(|address: u64| address)
    }
}
