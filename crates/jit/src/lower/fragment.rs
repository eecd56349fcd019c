//! `wmma`. PTX leaves the layout of its fragments open, so they are made of `mma`'s.
//!
//! A is cut into bands of 8 rows, B into bands of 8 columns, and C into tiles of 8 × 8. A lane's
//! registers run down the bands of A before they run along them, and likewise for the tiles.

use cranelift_codegen::ir::types::{I8, I16, I32, I64};
use gpupool_ptx::Type::{self, F16, F32, F64, S32, U32};

use super::matrix::{Product, element, shape};
use super::operand::untyped;
use super::{Result, Statement};
use crate::Manner;
use crate::artifact::Element;
use crate::ir::{Coordinate, Input, Order, Term, small};

/// A fragment of halves has this many registers whatever its shape, and so repeats itself.
const HALF_REGISTERS: usize = 8;

/// How many registers a band of A or B takes in each lane, if there is such a shape.
fn depth([m, n, k]: [usize; 3], element: Element) -> Option<usize> {
    match (element.bits(), [m, n, k]) {
        (8, [16, 16, 16] | [8, 32, 16] | [32, 8, 16]) if element.is_integer() => Some(1),
        (16, [16, 16, 16] | [8, 32, 16] | [32, 8, 16]) | (32, [16, 16, 8]) => Some(2),
        (64, [8, 8, 4]) => Some(1),
        _ => None,
    }
}

/// One element of every lane. From its row and column in lane 0, each group of four lanes moves on
/// by one across the matrix's lines, and each lane of a group by `step` along them.
struct Spot {
    across: usize,
    along: usize,
    step: usize,
}

impl<'a> Statement<'a> {
    pub fn fragment(&self) -> Result {
        self.flags(&["sync", "aligned"]);
        let size = self.take(shape).ok_or_else(|| self.unsupported())?;
        match self.required(&["load", "store", "mma"])? {
            "mma" => self.multiply_fragments(size),
            verb => self.move_fragment(size, verb == "store"),
        }
    }

    fn multiply_fragments(&self, size @ [m, n, _]: [usize; 3]) -> Result {
        self.flags(&["row", "col", "rn"]);
        // Halves are implied, and then only D and C have types.
        let has_halves = self.type_count() == 2;
        let d = self.ty()?;
        let (a, b) = match has_halves {
            true => (Element::F16, Element::F16),
            false => {
                self.take(element).zip(self.take(element)).ok_or_else(|| self.unsupported())?
            }
        };
        let product = Product { a, b, c: self.ty()?, d, saturates: self.flag("satfinite") };
        let depth =
            depth(size, a).filter(|_| product.is_valid()).ok_or_else(|| self.unsupported())?;
        let read = |index, lines: usize| {
            let count = if has_halves { HALF_REGISTERS } else { lines / 8 * depth };
            self.read_registers(index, count, product.register())
        };
        let (a, b, mut sums) =
            (read(1, m)?, read(2, n)?, self.read_sums(3, m * n / 32, product.c)?);
        // Two bands of A go together where there are two.
        let (bands, together) = (m / 8, if m == 8 { 1 } else { 2 });
        for (index, sums) in sums.chunks_mut(2 * together).enumerate() {
            let (band, column) = (index * together % bands, index * together / bands);
            let mut rows = Vec::new();
            for round in 0..depth {
                rows.extend(&a[round * bands + band..][..together]);
                rows.extend((together < depth).then(|| self.b.constant(I32, 0)));
            }
            self.accumulate(product, &rows, &b[column * depth..][..depth], sums);
        }
        self.write_sums(&sums, d)
    }

    fn move_fragment(&self, size @ [m, n, k]: [usize; 3], stores: bool) -> Result {
        let matrix = self.required(if stores { &["d"] } else { &["a", "b", "c"] })?;
        let by_rows = self.required(&["row", "col"])? == "row";
        let (space, mut spots) = (self.space(), Vec::new());
        // Its elements' size, how many lines it has and how long they are, and its registers.
        let (bytes, lines, length, registers) = if let "a" | "b" = matrix {
            let element = self.take(element).ok_or_else(|| self.unsupported())?;
            let depth = depth(size, element).ok_or_else(|| self.unsupported())?;
            let (lines, step) = (if matrix == "a" { m } else { n }, (32 / element.bits()).max(1));
            let (bands, count) = (lines / 8, lines / 8 * depth);
            for index in 0..count {
                let (band, round) = match matrix {
                    "a" => (index % bands, index / bands),
                    _ => (index / depth, index % depth),
                };
                spots.extend((0..step).map(|at| Spot {
                    across: 8 * band,
                    along: 4 * step * round + at,
                    step,
                }));
            }
            (
                element.bits() / 8,
                lines,
                k,
                if element == Element::F16 { HALF_REGISTERS } else { count },
            )
        } else {
            let bytes = usize::from(self.type_among(&[F16, F32, F64, S32])?.bytes());
            if ![Element::F16, Element::Tf32, Element::F64]
                .iter()
                .any(|it| depth(size, *it).is_some())
            {
                return Err(self.unsupported());
            }
            for tile in 0..m * n / 64 {
                let (across, along) = (8 * (tile % (m / 8)), 8 * (tile / (m / 8)));
                spots.extend([0, 1].map(|at| Spot { across, along: along + at, step: 2 }));
            }
            (bytes, m, n, spots.len() * bytes.min(4) / 4)
        };
        // B's lines are its columns.
        let lines_are_contiguous = by_rows != (matrix == "b");
        let stride = match self.operand_count() {
            ..=2 => self.b.constant(I64, if lines_are_contiguous { length } else { lines } as u64),
            _ => self.read(2, U32)?.to(I64),
        };
        let lane = (self.b.input(I32, Input::Thread(Coordinate::Linear)) & 31).to(I64);
        let start = self.address(usize::from(!stores), space)?;
        let place = |Spot { across, along, step }: &Spot| {
            let across = (lane >> 2) + small::<i64>(*across);
            let along = (lane & 3) * small::<i64>(*step) + small::<i64>(*along);
            let index = if lines_are_contiguous {
                across * stride + along
            } else {
                along * stride + across
            };
            let access = start.ahead(index * small::<i64>(bytes));
            self.check(access, small(bytes), stores);
            self.witness(access, small(bytes), if stores { Manner::Store } else { Manner::Load });
            access
        };
        let register = if bytes == 8 { Type::B64 } else { Type::B32 };
        let ty = self.machine(untyped(bytes as u64).ok_or_else(|| self.unsupported())?)?;
        let packed = (4 / bytes).max(1);
        // Each lane moves elements that others wrote, or are about to read.
        self.converge();
        if stores {
            let values = self.read_registers(1, registers, register)?;
            for (index, spot) in spots.iter().enumerate() {
                let value = values[index / packed].part(ty, small(index % packed));
                self.function.store(place(spot), value, Order::Weak);
            }
        } else {
            let load = |spot| self.function.load(ty, place(spot), Order::Weak);
            let mut values: Vec<Term<'a>> = spots.iter().map(load).collect();
            while [I8, I16].contains(&values[0].ty) {
                values = values.chunks(2).map(|pair| pair[0].join(pair[1])).collect();
            }
            let values: Vec<_> = values.into_iter().cycle().take(registers).collect();
            self.write_registers(&values, register)?;
        }
        self.converge();
        Ok(())
    }
}
