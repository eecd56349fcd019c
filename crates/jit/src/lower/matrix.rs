//! `mma`, `ldmatrix`, `stmatrix` and `movmatrix`. The run time moves and multiplies the elements.

use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use gpupool_ptx::{Space, Type};

use super::float::Real;
use super::integer::saturate;
use super::memory::Access;
use super::{Result, Statement};
use crate::artifact::{Collective, Element, Matrix, Wait};
use crate::ir::{Coordinate, Input, Order, Term};
use crate::routines::{Format, Math, Rounding};

pub fn element(word: &str) -> Option<Element> {
    Some(match word {
        "s4" => Element::S4,
        "u4" => Element::U4,
        "s8" => Element::S8,
        "u8" => Element::U8,
        "e4m3" => Element::E4M3,
        "e5m2" => Element::E5M2,
        "f16" => Element::F16,
        "bf16" => Element::Bf16,
        "tf32" => Element::Tf32,
        "f64" => Element::F64,
        _ => return None,
    })
}

/// The three numbers of `m16n8k16`.
pub fn shape(word: &str) -> Option<[usize; 3]> {
    let (m, rest) = word.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    Some([m.parse().ok()?, n.parse().ok()?, k.parse().ok()?])
}

/// The types of a product's A, B, C and D.
#[derive(Clone, Copy)]
pub struct Product {
    pub a: Element,
    pub b: Element,
    pub c: Type,
    pub d: Type,
    pub saturates: bool,
}

impl Product {
    /// The type of the registers that hold A and B.
    pub fn register(self) -> Type {
        if self.a == Element::F64 { Type::F64 } else { Type::B32 }
    }

    pub fn is_valid(self) -> bool {
        let sums: &[Type] = match self.a {
            Element::F64 => &[Type::F64],
            Element::Bf16 | Element::Tf32 => &[Type::F32],
            a if a.is_integer() => &[Type::S32],
            _ => &[Type::F32, Type::F16],
        };
        let kind = |element: Element| (element.bits(), element.is_integer());
        (self.a == self.b || (kind(self.a) == kind(self.b) && self.a.bits() <= 8))
            && sums.contains(&self.c)
            && sums.contains(&self.d)
            && (self.a.is_integer() || !self.saturates)
    }
}

impl<'a> Statement<'a> {
    fn in_warp(&self, matrix: Matrix, words: &[Term<'a>]) -> [Term<'a>; 2] {
        let everyone = self.b.constant(I32, u64::MAX);
        self.exchange(Wait::Warp(Collective::Matrix(matrix)), &[&[everyone], words].concat())
    }

    /// Up to four registers in two words, with zeros for those that are missing.
    fn words(&self, registers: &[Term<'a>]) -> [Term<'a>; 2] {
        let register = |at| registers.get(at).copied().unwrap_or_else(|| self.b.constant(I32, 0));
        [0, 2].map(|at| register(at).join(register(at + 1)))
    }

    /// Adds the product of up to 16 rows of A and 8 columns of B to `sums`, two for each 8 rows.
    pub fn accumulate(
        &self,
        product: Product,
        a: &[Term<'a>],
        b: &[Term<'a>],
        sums: &mut [Term<'a>],
    ) {
        let multiply = Matrix::Multiply(product.a, product.b);
        let bands = sums.len() / 2;
        if product.a == Element::F64 {
            for (index, &a) in a.iter().enumerate() {
                let parts = self.in_warp(multiply, &[a, a, b[index / bands]]);
                for (sum, part) in sums[2 * (index % bands)..].iter_mut().zip(parts) {
                    *sum = *sum + part.cast(F64);
                }
            }
            return;
        }
        let [low, high] = self.words(a);
        let parts = self.in_warp(multiply, &[low, high, self.words(b)[0]]);
        for (sum, part) in sums.iter_mut().zip(registers(parts)) {
            *sum = match product.saturates {
                true => saturate(sum.resize(I64, true) + part.resize(I64, true)),
                false => *sum + part.cast(sum.ty),
            };
        }
    }

    /// The `count` elements of C. Halves are packed in pairs, and are added as floats.
    pub fn read_sums(&self, index: usize, count: usize, ty: Type) -> Result<Vec<Term<'a>>> {
        if ty != Type::F16 {
            return self.read_registers(index, count, ty);
        }
        let halves = |pair| [0, 1].map(|lane| Real::lane(pair, Format::F16, lane).number());
        Ok(self.read_registers(index, count / 2, Type::B32)?.into_iter().flat_map(halves).collect())
    }

    pub fn write_sums(&self, sums: &[Term<'a>], ty: Type) -> Result {
        if ty != Type::F16 {
            return self.write_registers(sums, ty);
        }
        let half = |sum: Term<'a>| {
            let sum = Real { term: sum.cast(F32), format: Format::F32 };
            self.math(Math::Convert, Format::F16, Rounding::NearestEven, &[sum]).term
        };
        let pairs: Vec<_> = sums.chunks(2).map(|pair| half(pair[0]).join(half(pair[1]))).collect();
        self.write_registers(&pairs, Type::B32)
    }

    pub fn read_registers(&self, index: usize, count: usize, ty: Type) -> Result<Vec<Term<'a>>> {
        self.read_elements(index, count.try_into().map_err(|_| self.unsupported())?, ty)
    }

    pub fn write_registers(&self, values: &[Term<'a>], ty: Type) -> Result {
        self.write_elements(values.len().try_into().map_err(|_| self.unsupported())?, ty, values)
    }

    /// `mma.sync`.
    pub fn multiply_matrices(&self) -> Result {
        self.flags(&["sync", "aligned", "rn"]);
        let layouts = [(); 2].map(|()| self.one_of(&["row", "col"]));
        let d = self.ty()?;
        let (Some([m @ (8 | 16), 8, k]), [Some("row"), Some("col")], Some(a), Some(b)) =
            (self.take(shape), layouts, self.take(element), self.take(element))
        else {
            return Err(self.unsupported());
        };
        let product = Product { a, b, c: self.ty()?, d, saturates: self.flag("satfinite") };
        // How many registers of B each lane has. Volta's `m8n8k4` on halves has a layout of its own.
        let depth = k * a.bits() / (4 * 8 * usize::from(product.register().bytes()));
        let most = if a == Element::F64 { 4 } else { m / 8 };
        if !product.is_valid() || !(1..=most).contains(&depth) {
            return Err(self.unsupported());
        }
        let a = self.read_registers(1, depth * m / 8, product.register())?;
        let b = self.read_registers(2, depth, product.register())?;
        let mut sums = self.read_sums(3, m / 4, product.c)?;
        self.accumulate(product, &a, &b, &mut sums);
        self.write_sums(&sums, d)
    }

    /// `ldmatrix`, `stmatrix` and `movmatrix`, on matrices of 8 × 8 halves.
    pub fn move_matrices(&self) -> Result {
        self.flags(&["sync", "aligned"]);
        self.required(&["m8n8"])?;
        self.type_among(&[Type::B16])?;
        let transposed = self.flag("trans");
        if self.opcode() == "movmatrix" {
            let words = self.words(&[self.read(1, Type::B32)?]);
            let rows = self.in_warp(Matrix::Gather { transposed }, &words);
            let words = self.in_warp(Matrix::Scatter { transposed: false }, &rows);
            return self.write(Type::B32, words[0]);
        }
        let count = self.required(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0';
        let (function, space) = (self.function, self.space());
        if !matches!(space, None | Some(Space::Shared)) {
            return Err(self.invalid("works on shared memory only"));
        }
        let lane = self.b.input(I32, Input::Thread(Coordinate::Linear)) & 31;
        // The lanes that have a row each move its 16 bytes.
        let with_row = |at, write, transfer: &dyn Fn(usize, Access<'a>)| {
            let run = || {
                let row = self.access(at, space, 16, write)?;
                transfer(0, row);
                transfer(1, row.plus(8));
                Ok(())
            };
            if count == 4 { run() } else { self.b.when(lane.below(8 * i64::from(count)), run) }
        };
        if self.opcode() == "stmatrix" {
            let words = self.words(&self.read_elements(1, count, Type::B32)?);
            let row = self.in_warp(Matrix::Gather { transposed }, &words);
            with_row(0, true, &|index, to| function.store(to, row[index], Order::Weak))?;
        } else {
            let row = [(); 2].map(|()| self.b.variable(I64));
            row.iter().for_each(|&word| self.b.set(word, self.b.constant(I64, 0)));
            // The rows are loaded once the warp has come together, as earlier stores may be its own.
            self.converge();
            with_row(1, false, &|index, from| {
                self.b.set(row[index], function.load(I64, from, Order::Weak));
            })?;
            let words = self.in_warp(Matrix::Scatter { transposed }, &row.map(|it| self.b.get(it)));
            self.write_elements(count, Type::B32, &registers(words))?;
        }
        Ok(())
    }

    pub fn converge(&self) {
        self.exchange(Wait::Warp(Collective::Sync), &[self.b.constant(I32, u64::MAX)]);
    }
}

fn registers(words: [Term<'_>; 2]) -> [Term<'_>; 4] {
    [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(word, half)| words[word].part(I32, half))
}
