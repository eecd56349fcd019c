//! The steps of a random program, and their PTX.

use std::fmt::Write;

/// Registers 0 to 3 have 32 bits, and 4 to 7 have 64.
pub type Registers = [u64; 8];
pub const TABLE_BYTES: u64 = 1024;
pub const NAMES: [&str; 8] = ["%r4", "%r5", "%r6", "%r7", "%d4", "%d5", "%d6", "%d7"];

#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// Of the same width as the register beside it.
    Register(usize),
    Number(i64),
}

#[derive(Clone, Copy, Debug)]
pub struct Condition(pub &'static str, pub bool, pub usize, pub Source);

#[derive(Clone, Debug)]
pub enum Step {
    Compute(&'static str, usize, usize, Source),
    /// From the register of the other width; with its sign or not.
    Resize(usize, usize, bool),
    Choose(Condition, usize, Source),
    /// Multiplies by 1.5 in double precision, and rounds the result to single.
    Scale(usize),
    /// Goes through a float of the other width and back, saturating; signed or not.
    Round(usize, bool),
    /// An operation on the low 16 bits of a 32-bit register, whose result is extended by its sign.
    Narrow(&'static str, usize, Source),
    /// Swaps a register's low bytes, `1 << size` of them, with the thread's cell of that size.
    Exchange(usize, usize),
    /// Loads `1 << size` bytes of the table, at an index that may lie beyond it and is then skipped.
    Lookup {
        to: usize,
        index: usize,
        size: usize,
    },
    /// Adds a 32-bit register to the grid's total, in an atomic operation.
    Tally(usize),
    /// Adds each of the table's first six words, as floats that all threads load.
    Broadcast(usize),
    Wait(&'static str),
    Quit(Condition),
    If(Condition, Vec<Step>, Vec<Step>),
    /// Goes round three times at most, and only while the condition holds.
    Loop(Vec<Step>, Condition),
}

pub fn bits(register: usize) -> u32 {
    if register < 4 { 32 } else { 64 }
}

pub fn beside(register: usize, other: usize) -> usize {
    register / 4 * 4 + other % 4
}

pub fn cut(value: u64, bits: u32) -> u64 {
    value & (u64::MAX >> (64 - bits))
}

pub fn number(value: u64, bits: u32, signed: bool) -> i128 {
    if signed { ((value << (64 - bits)).cast_signed() >> (64 - bits)).into() } else { value.into() }
}

impl Source {
    fn text(self, near: usize) -> String {
        match self {
            Self::Register(other) => NAMES[beside(near, other)].into(),
            Self::Number(number) => format!("{:#x}", cut(number.cast_unsigned(), bits(near))),
        }
    }

    pub fn value(self, near: usize, registers: &Registers) -> u64 {
        match self {
            Self::Register(other) => registers[beside(near, other)],
            Self::Number(number) => cut(number.cast_unsigned(), bits(near)),
        }
    }
}

impl Condition {
    fn text(self) -> String {
        let Self(test, signed, a, b) = self;
        let kind = if signed { 's' } else { 'u' };
        format!("setp.{test}.{kind}{} %p0, {}, {};", bits(a), NAMES[a], b.text(a))
    }

    pub fn holds(self, registers: &Registers) -> bool {
        let Self(test, signed, a, b) = self;
        let [a, b] = [registers[a], b.value(a, registers)].map(|x| number(x, bits(a), signed));
        match test {
            "eq" => a == b,
            "ne" => a != b,
            "lt" => a < b,
            "le" => a <= b,
            "gt" => a > b,
            _ => a >= b,
        }
    }
}

pub fn print(steps: &[Step], depth: usize, text: &mut String) -> std::fmt::Result {
    for step in steps {
        let label = text.len();
        match *step {
            Step::Compute(op, to, a, b) => {
                let b = if op.starts_with("sh") { b.text(0) } else { b.text(to) };
                writeln!(text, "{op}{} {}, {}, {b};", bits(to), NAMES[to], NAMES[beside(to, a)])?;
            }
            Step::Resize(to, from, signed) => {
                let (from, kind) = (beside(to ^ 4, from), if signed { 's' } else { 'u' });
                writeln!(
                    text,
                    "cvt.{kind}{}.{kind}{} {}, {};",
                    bits(to),
                    bits(from),
                    NAMES[to],
                    NAMES[from]
                )?;
            }
            Step::Choose(condition, to, from) => {
                writeln!(
                    text,
                    "{} @%p0 mov.b{} {}, {};",
                    condition.text(),
                    bits(to),
                    NAMES[to],
                    from.text(to)
                )?;
            }
            Step::Scale(to) => writeln!(
                text,
                "cvt.rn.f32.s32 %f0, {0}; cvt.f64.f32 %g0, %f0; mul.f64 %g0, %g0, 1.5;
                cvt.rn.f32.f64 %f0, %g0; mov.b32 {0}, %f0;",
                NAMES[to]
            )?,
            Step::Round(to, signed) => {
                let (name, ty) =
                    (NAMES[to], format!("{}{}", if signed { 's' } else { 'u' }, bits(to)));
                let (float, register) = if to < 4 { ("f64", "%g0") } else { ("f32", "%f0") };
                writeln!(
                    text,
                    "cvt.rn.{float}.{ty} {register}, {name}; cvt.rzi.{ty}.{float} {name}, {register};"
                )?;
            }
            Step::Narrow(op, to, b) => {
                let (name, b) = (NAMES[to], b.text(to));
                let operand = if op.starts_with("sh") { &b } else { "%h1" };
                writeln!(
                    text,
                    "mov.b32 %r1, {b}; cvt.u16.u32 %h1, %r1; cvt.u16.u32 %h0, {name};
                    {op}16 %h0, %h0, {operand}; cvt.s32.s16 {name}, %h0;"
                )?;
            }
            Step::Exchange(to, size) => {
                let (name, width, spare) =
                    (NAMES[to], 8 << size, if to < 4 { "%r1" } else { "%d1" });
                writeln!(
                    text,
                    "ld.u{width} {spare}, [%cell{size}]; st.u{width} [%cell{size}], {name};
                    mov.b{} {name}, {spare};",
                    bits(to)
                )?;
            }
            Step::Lookup { to, index, size } => {
                let (name, width, count) = (NAMES[index], bits(index), TABLE_BYTES >> size);
                let multiply = if index < 4 { "wide.s32" } else { "lo.s64" };
                writeln!(
                    text,
                    "setp.lt.u{width} %p0, {name}, {count}; mad.{multiply} %d1, {name}, {}, %out;
                    @%p0 ld.global.u{} {}, [%d1];",
                    1 << size,
                    8 << size,
                    NAMES[to]
                )?;
            }
            Step::Tally(from) => {
                writeln!(text, "red.add.u32 [%out+{TABLE_BYTES}], {};", NAMES[from])?
            }
            Step::Broadcast(to) => {
                writeln!(text, "cvt.rn.f32.s32 %f0, {};", NAMES[to])?;
                for at in (0..24).step_by(4) {
                    writeln!(text, "ld.global.f32 %f1, [%out+{at}]; add.f32 %f0, %f0, %f1;")?;
                }
                writeln!(text, "mov.b32 {}, %f0;", NAMES[to])?;
            }
            Step::Wait(wait) => writeln!(text, "{wait}")?,
            Step::Quit(condition) => writeln!(text, "{} @%p0 bra done;", condition.text())?,
            Step::If(condition, ref then, ref otherwise) => {
                writeln!(text, "{} @!%p0 bra else{label};", condition.text())?;
                print(then, depth, text)?;
                writeln!(text, "bra end{label}; else{label}:")?;
                print(otherwise, depth, text)?;
                writeln!(text, "end{label}:")?;
            }
            Step::Loop(ref body, condition) => {
                let count = format!("%r{}", 10 + depth);
                writeln!(text, "mov.u32 {count}, 3; again{label}:")?;
                print(body, depth + 1, text)?;
                writeln!(text, "sub.u32 {count}, {count}, 1; {}", condition.text())?;
                writeln!(text, "setp.ne.and.u32 %p0, {count}, 0, %p0; @%p0 bra again{label};")?;
            }
        }
    }
    Ok(())
}
