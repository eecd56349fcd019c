//! The two floating-point formats of 8 bits.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::{Format, Rounding};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ByteFloat {
    /// Has no infinities, and so reaches further than IEEE 754 would have it.
    E4M3,
    E5M2,
}

const NAN: u64 = 0x7f;
const SIGN: u64 = 0x80;

impl ByteFloat {
    /// An IEEE format that has the same bits for a magnitude once that is divided by a scale; that
    /// scale; and the largest finite magnitude.
    fn twin(self) -> (Format, f64, f64) {
        match self {
            Self::E4M3 => (Format { exponent: 5, fraction: 3 }, 256.0, 448.0),
            Self::E5M2 => (Format { exponent: 5, fraction: 2 }, 1.0, 57344.0),
        }
    }

    /// Rounds to nearest, and saturates.
    pub fn narrow(self, number: f64) -> u64 {
        if number.is_nan() {
            return NAN;
        }
        let (twin, scale, largest) = self.twin();
        let magnitude = number.abs().min(largest) / scale;
        let sign = if number.is_sign_negative() { SIGN } else { 0 };
        sign | twin.round(magnitude, Ordering::Equal, Rounding::NearestEven)
    }

    pub fn widen(self, bits: u64) -> f64 {
        let (twin, scale, _) = self.twin();
        let magnitude = if bits & NAN == NAN { f64::NAN } else { twin.widen(bits & NAN) * scale };
        if bits & SIGN == 0 { magnitude } else { -magnitude }
    }
}
