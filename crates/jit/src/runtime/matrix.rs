//! Matrices that are spread over the lanes of a warp, in the layouts that PTX gives for `mma`.
//!
//! Four neighbouring lanes share a row of A, a column of B and a row of the product. Of a row, each
//! has one 32-bit register after the other's, and then perhaps a second round of those.

use std::array::from_fn;

use super::group::WARP;
use crate::artifact::{Element, Matrix};
use crate::routines::{ByteFloat, Format};

/// Gives each lane two words from every lane's three.
pub fn compute(matrix: Matrix, lanes: &[[u64; 3]; WARP]) -> [[u64; 2]; WARP] {
    // The half at `index` of a lane's first two words.
    let half = |lane: usize, index: usize| (lanes[lane][index / 4] >> (16 * (index % 4))) & 0xffff;
    let halves = |source: &dyn Fn(usize, usize) -> u64| {
        from_fn(|lane| {
            from_fn(|word| (0..4).map(|at| source(lane, 4 * word + at) << (16 * at)).sum())
        })
    };
    let turn = |row, column, transposed| if transposed { (column, row) } else { (row, column) };
    match matrix {
        Matrix::Scatter { transposed } => halves(&|lane, index| {
            let (row, column) = turn(lane / 4, 2 * (lane % 4) + index % 2, transposed);
            half(8 * (index / 2) + row, column)
        }),
        Matrix::Gather { transposed } => halves(&|lane, index| {
            let (row, column) = turn(lane % 8, index, transposed);
            half(4 * row + column / 2, 2 * (lane / 8) + column % 2)
        }),
        Matrix::Multiply(Element::F64, _) => from_fn(|lane| {
            from_fn(|index| {
                let (row, column) = (lane / 4, 2 * (lane % 4) + index);
                let [a, b] = [(row, 0), (column, 2)].map(|(line, word)| {
                    from_fn::<_, 4, _>(|k| f64::from_bits(lanes[4 * line + k][word]))
                });
                a.iter().zip(b).fold(0.0, |sum, (a, b)| a.mul_add(b, sum)).to_bits()
            })
        }),
        Matrix::Multiply(a, b) => multiply(a, b, lanes),
    }
}

/// The most elements in a row of A.
const DEPTH: usize = 64;

/// A has four registers in the first two words, and B two in the third. Any that a smaller shape
/// lacks are zero. Every product is exact in `f64`, and so is every sum of integers.
fn multiply(a: Element, b: Element, lanes: &[[u64; 3]; WARP]) -> [[u64; 2]; WARP] {
    let count = 32 / a.bits();
    // One row or column, from two registers of each of four lanes.
    let line = |element: Element, first_lane: usize, registers: [usize; 2]| {
        let mut line = [0.0; DEPTH];
        for (index, values) in line.chunks_mut(count).take(8).enumerate() {
            let (lane, register) = (first_lane + index % 4, registers[index / 4]);
            let bits = lanes[lane][register / 2] >> (32 * (register % 2));
            for (at, value) in values.iter_mut().enumerate() {
                *value = element.value(bits >> (at * element.bits()));
            }
        }
        line
    };
    let rows: [_; 16] = from_fn(|row| line(a, 4 * (row % 8), [row / 8, row / 8 + 2]));
    let columns: [_; 8] = from_fn(|column| line(b, 4 * column, [4, 5]));
    #[expect(clippy::cast_possible_truncation, reason = "integers fit, and floats are to round")]
    let product = |row: usize, column: usize| {
        let sum: f64 =
            rows[row][..8 * count].iter().zip(&columns[column]).map(|(a, b)| a * b).sum();
        u64::from(if a.is_integer() {
            (sum as i32).cast_unsigned()
        } else {
            (sum as f32).to_bits()
        })
    };
    from_fn(|lane| {
        from_fn(|word| {
            let (row, column) = (lane / 4 + 8 * word, 2 * (lane % 4));
            product(row, column) | (product(row, column + 1) << 32)
        })
    })
}

impl Element {
    pub fn bits(self) -> usize {
        match self {
            Self::S4 | Self::U4 => 4,
            Self::S8 | Self::U8 | Self::E4M3 | Self::E5M2 => 8,
            Self::F16 | Self::Bf16 => 16,
            Self::Tf32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::S4 | Self::U4 | Self::S8 | Self::U8)
    }

    /// The element in the lowest bits.
    fn value(self, bits: u64) -> f64 {
        let byte = bits.to_le_bytes()[0];
        match self {
            Self::S4 => ((byte << 4).cast_signed() >> 4).into(),
            Self::U4 => (byte & 15).into(),
            Self::S8 => byte.cast_signed().into(),
            Self::U8 => byte.into(),
            Self::E4M3 => ByteFloat::E4M3.widen(bits),
            Self::E5M2 => ByteFloat::E5M2.widen(bits),
            Self::F16 => Format::F16.widen(bits),
            Self::Bf16 => Format::BF16.widen(bits),
            // A GPU ignores the low bits of a float that was not converted first.
            Self::Tf32 => Format::TF32.widen(bits >> 13),
            Self::F64 => f64::from_bits(bits),
        }
    }
}
