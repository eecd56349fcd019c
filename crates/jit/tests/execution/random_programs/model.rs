//! What the steps do to one thread.

use super::step::{Registers, Step, TABLE_BYTES, beside, bits, cut, number};

/// What a thread leaves in memory.
#[derive(Default)]
pub struct Memory {
    pub cells: [u64; 4],
    pub total: u32,
}

/// A word of the table. Its first are floats, and the rest make runs in which threads agree.
pub fn table_word(index: usize) -> u32 {
    let index = u16::try_from(index).unwrap();
    match index {
        ..6 => (f32::from(index) - 1.25).to_bits(),
        6..128 => (index / 24).into(),
        _ => u32::from(index).wrapping_mul(0x9e37_79b9),
    }
}

fn compute(op: &str, a: u64, b: u64, bits: u32) -> u64 {
    let shift = u32::try_from(b.min(64)).unwrap();
    let [x, y] = [a, b].map(|value| number(value, bits, op.ends_with(".s")));
    let low = |exact: i128| u64::try_from(exact & i128::from(u64::MAX)).unwrap();
    match op {
        "div.u" | "div.s" => x.checked_div(y).map_or(u64::MAX, low),
        "rem.u" | "rem.s" => x.checked_rem(y).map_or(a, low),
        "mul.hi.u" | "mul.hi.s" => low(x.wrapping_mul(y) >> bits),
        "max.s" => low(x.max(y)),
        "add.u" => a.wrapping_add(b),
        "sub.u" => a.wrapping_sub(b),
        "mul.lo.u" => a.wrapping_mul(b),
        "and.b" => a & b,
        "or.b" => a | b,
        "xor.b" => a ^ b,
        "min.u" => a.min(b),
        "shl.b" => a.unbounded_shl(shift),
        "shr.u" => a.unbounded_shr(shift),
        _ => i64::try_from(number(a, bits, true) >> shift).unwrap().cast_unsigned(),
    }
}

/// `None` once the thread has quit.
#[expect(
    clippy::cast_possible_truncation,
    reason = "the model rounds and cuts as the program does"
)]
pub fn model(steps: &[Step], registers: &mut Registers, memory: &mut Memory) -> Option<()> {
    for step in steps {
        match *step {
            Step::Compute(op, to, a, b) => {
                let b = b.value(if op.starts_with("sh") { 0 } else { to }, registers);
                registers[to] = cut(compute(op, registers[beside(to, a)], b, bits(to)), bits(to));
            }
            Step::Resize(to, from, signed) => {
                let from = beside(to ^ 4, from);
                registers[to] = cut(number(registers[from], bits(from), signed) as u64, bits(to));
            }
            Step::Choose(condition, to, from) if condition.holds(registers) => {
                registers[to] = from.value(to, registers);
            }
            Step::Scale(to) => {
                let scaled = f64::from(registers[to] as i32 as f32) * 1.5;
                registers[to] = (scaled as f32).to_bits().into();
            }
            // A double holds any 32-bit integer.
            Step::Round(..4, _) => {}
            Step::Round(to, true) => registers[to] = registers[to] as i64 as f32 as i64 as u64,
            Step::Round(to, false) => registers[to] = registers[to] as f32 as u64,
            Step::Narrow(op, to, b) => {
                let b = cut(b.value(to, registers), if op.starts_with("sh") { 32 } else { 16 });
                let result = cut(compute(op, cut(registers[to], 16), b, 16), 16);
                registers[to] = cut(number(result, 16, true) as u64, 32);
            }
            Step::Exchange(to, size) => {
                let stored = cut(registers[to], 8 << size);
                registers[to] = std::mem::replace(&mut memory.cells[size], stored);
            }
            Step::Lookup { to, index, size } if registers[index] < TABLE_BYTES >> size => {
                let start = (registers[index] as usize) << size;
                let [low, high] = [0, 1].map(|next| u64::from(table_word(start / 4 + next)));
                registers[to] = cut((low | (high << 32)) >> (8 * (start % 4)), 8 << size);
            }
            Step::Tally(from) => memory.total = memory.total.wrapping_add(registers[from] as u32),
            Step::Broadcast(to) => {
                let terms = (0..6).map(|index| f32::from_bits(table_word(index)));
                let sum = terms.fold(registers[to] as i32 as f32, |sum, term| sum + term);
                registers[to] = sum.to_bits().into();
            }
            Step::Quit(condition) if condition.holds(registers) => return None,
            Step::Choose(..) | Step::Lookup { .. } | Step::Quit(_) | Step::Wait(_) => {}
            Step::If(condition, ref then, ref otherwise) => {
                model(
                    if condition.holds(registers) { then } else { otherwise },
                    registers,
                    memory,
                )?;
            }
            Step::Loop(ref body, condition) => {
                for _ in 0..3 {
                    model(body, registers, memory)?;
                    if !condition.holds(registers) {
                        break;
                    }
                }
            }
        }
    }
    Some(())
}
