//! Where an array's elements are. This is arithmetic alone, with NumPy's rules.

use arrayvec::ArrayVec;

pub const MOST_AXES: usize = 8;
/// No array reaches further, so sums and products of a few extents cannot overflow.
const MOST_BYTES: i64 = 1 << 56;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub len: i64,
    /// In bytes.
    pub stride: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// Of the element whose indices are all 0.
    pub address: u64,
    pub axes: ArrayVec<Axis, MOST_AXES>,
}

/// Numbers as Python writes a tuple of them.
pub fn tuple_text(numbers: impl IntoIterator<Item = i64>) -> String {
    let words: Vec<_> = numbers.into_iter().map(|number| number.to_string()).collect();
    format!("({}{})", words.join(", "), if words.len() == 1 { "," } else { "" })
}

impl Layout {
    /// In C order, or the reason why there is no such array.
    pub fn packed(address: u64, shape: &[i64], itemsize: i64) -> Result<Self, String> {
        if shape.len() > MOST_AXES {
            return Err(format!("a view has at most {MOST_AXES} dimensions, not {}", shape.len()));
        }
        let refuse = |why| format!("the shape {} {why}", tuple_text(shape.iter().copied()));
        let mut axes: ArrayVec<_, MOST_AXES> =
            shape.iter().map(|&len| Axis { len, stride: 0 }).collect();
        let mut stride = itemsize;
        for axis in axes.iter_mut().rev() {
            if axis.len < 0 {
                return Err(refuse("has a negative length"));
            }
            axis.stride = stride;
            stride = stride.saturating_mul(axis.len.max(1));
        }
        if stride > MOST_BYTES { Err(refuse("is too large")) } else { Ok(Self { address, axes }) }
    }

    /// The same shape with other strides.
    pub fn with_strides(mut self, strides: &[i64]) -> Result<Self, String> {
        let text = || tuple_text(strides.iter().copied());
        if strides.len() != self.axes.len() {
            return Err(format!(
                "the strides {} do not match the shape {}",
                text(),
                self.shape_text()
            ));
        }
        for (axis, &stride) in self.axes.iter_mut().zip(strides).filter(|(axis, _)| axis.len > 1) {
            if stride.saturating_mul(axis.len).saturating_abs() > MOST_BYTES {
                return Err(format!("the strides {} are too large", text()));
            }
            axis.stride = stride;
        }
        Ok(self)
    }

    pub fn shape(&self) -> impl ExactSizeIterator<Item = i64> {
        self.axes.iter().map(|axis| axis.len)
    }

    pub fn strides(&self) -> impl ExactSizeIterator<Item = i64> {
        self.axes.iter().map(|axis| axis.stride)
    }

    pub fn shape_text(&self) -> String {
        tuple_text(self.shape())
    }

    pub fn size(&self) -> i64 {
        self.shape().product()
    }

    /// The addresses of its lowest and highest elements, if it has any.
    pub fn ends(&self) -> [u64; 2] {
        [i64::min, i64::max].map(|side| {
            let offset = self.axes.iter().map(|axis| side(0, (axis.len - 1) * axis.stride)).sum();
            self.address.wrapping_add_signed(offset)
        })
    }

    pub fn is_c_contiguous(&self, itemsize: i64) -> bool {
        self.size() == 0 || is_packed(self.axes.iter().rev(), itemsize)
    }

    pub fn is_f_contiguous(&self, itemsize: i64) -> bool {
        self.size() == 0 || is_packed(self.axes.iter(), itemsize)
    }

    /// The same elements in the same order, in a shape of which one length may be -1.
    pub fn reshaped(&self, wanted: &[i64], itemsize: i64) -> Result<Self, String> {
        let refuse = |why| {
            format!("cannot reshape {} to {}{why}", self.shape_text(), tuple_text(wanted.to_vec()))
        };
        let mut shape = wanted.to_vec();
        if let Some(free) = shape.iter().position(|&len| len == -1) {
            shape[free] = 1;
            let known = Self::packed(0, &shape, itemsize).map_err(|_| refuse(""))?.size();
            shape[free] = self.size().checked_div(known).ok_or_else(|| refuse(""))?;
        }
        let mut reshaped = Self::packed(self.address, &shape, itemsize)?;
        if reshaped.size() != self.size() {
            return Err(refuse(""));
        }
        if self.is_c_contiguous(itemsize) {
            return Ok(reshaped);
        }
        // Each new axis must lie within one run of evenly spaced elements.
        let (mut runs, mut run) = (self.runs(), Axis { len: 1, stride: itemsize });
        for axis in reshaped.axes.iter_mut().rev().filter(|axis| axis.len != 1) {
            if run.len == 1 {
                run = runs.pop().unwrap_or(run);
            }
            if run.len % axis.len != 0 {
                return Err(refuse(
                    " without a copy; copy it to an array from gpupool.empty() first",
                ));
            }
            axis.stride = run.stride;
            run = Axis { len: run.len / axis.len, stride: run.stride * axis.len };
        }
        Ok(reshaped)
    }

    /// The axes, with neighbours joined where they step evenly.
    fn runs(&self) -> Vec<Axis> {
        let mut runs: Vec<Axis> = Vec::new();
        for axis in self.axes.iter().filter(|axis| axis.len != 1) {
            match runs.last_mut() {
                Some(outer) if outer.stride == axis.len * axis.stride => {
                    *outer = Axis { len: outer.len * axis.len, stride: axis.stride }
                }
                _ => runs.push(*axis),
            }
        }
        runs
    }

    /// With its axes in the given order, or else reversed.
    pub fn transposed(&self, order: Option<&[i64]>) -> Result<Self, String> {
        let Some(order) = order else {
            return Ok(Self {
                address: self.address,
                axes: self.axes.iter().rev().copied().collect(),
            });
        };
        let count = self.axes.len();
        let refuse = || format!("{} is not an order of {count} axes", tuple_text(order.to_vec()));
        let mut unused: Vec<_> = self.axes.iter().copied().map(Some).collect();
        let mut take = |axis: i64| {
            let place = usize::try_from(if axis < 0 { axis + count as i64 } else { axis }).ok()?;
            unused.get_mut(place)?.take()
        };
        let axes: Option<ArrayVec<_, MOST_AXES>> = order.iter().map(|&axis| take(axis)).collect();
        Ok(Self {
            address: self.address,
            axes: axes.filter(|axes| axes.len() == count).ok_or_else(refuse)?,
        })
    }
}

fn is_packed<'a>(innermost_first: impl Iterator<Item = &'a Axis>, itemsize: i64) -> bool {
    let mut axes = innermost_first.filter(|axis| axis.len != 1);
    axes.try_fold(itemsize, |stride, axis| (axis.stride == stride).then(|| stride * axis.len))
        .is_some()
}
