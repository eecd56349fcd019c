//! Random programs of index arithmetic, branches, loops and waits, against a model of one thread.
//!
//! Their values are mostly strided or uniform, and near the places where integers wrap, so they
//! reach the guards, tests, fallbacks, vector loops, slots and carried values that single
//! instructions cannot. `PROPTEST_CASES` asks for more programs.

mod model;
mod step;

use std::fmt::Write;
use std::sync::atomic::Ordering::SeqCst;

use gpupool_jit::Launch;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::harness::Device;
use model::{Memory, model, table_word};
use step::{Condition, NAMES, Registers, Source, Step, TABLE_BYTES, bits, print};

const BLOCKS: u32 = 2;
const NUMBERS: [i64; 20] = [
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    16,
    31,
    32,
    63,
    100,
    -1,
    -3,
    -32,
    -40,
    0x7fff_fff0,
    -0x8000_0000,
    i64::MAX - 20,
    i64::MIN,
];
const WAITS: [&str; 4] = ["bar.sync 0;", "bar.sync 0;", "call nothing;", "membar.gl;"];

fn programs() -> impl Strategy<Value = Vec<Step>> {
    let register = || 0..8_usize;
    let source = move || {
        let number = select(&NUMBERS[..]).prop_map(Source::Number);
        prop_oneof![2 => number, 1 => register().prop_map(Source::Register)]
    };
    let condition = move || {
        (select(&["eq", "ne", "lt", "le", "gt", "ge"][..]), any::<bool>(), register(), source())
            .prop_map(|(test, signed, a, b)| Condition(test, signed, a, b))
    };
    let ops = &[
        "add.u", "add.u", "add.u", "sub.u", "mul.lo.u", "and.b", "or.b", "xor.b", "min.u", "shl.b",
        "shr.u", "shr.s", "mul.lo.u", "div.u", "div.s", "rem.u", "rem.s", "mul.hi.u", "mul.hi.s",
        "max.s",
    ];
    // Only a 64-bit register takes eight bytes.
    let sized = move || {
        (register(), 0..4_usize).prop_map(|(to, size)| (if size == 3 { to | 4 } else { to }, size))
    };
    let leaf = prop_oneof![
        12 => (select(&ops[..]), register(), register(), source())
            .prop_map(|(op, to, a, b)| Step::Compute(op, to, a, b)),
        3 => (register(), register(), any::<bool>()).prop_map(|(to, from, signed)| Step::Resize(to, from, signed)),
        3 => (condition(), register(), source()).prop_map(|(test, to, from)| Step::Choose(test, to, from)),
        1 => (0..4_usize).prop_map(Step::Scale),
        1 => (register(), any::<bool>()).prop_map(|(to, signed)| Step::Round(to, signed)),
        2 => (select(&ops[..]), 0..4_usize, source()).prop_map(|(op, to, b)| Step::Narrow(op, to, b)),
        2 => sized().prop_map(|(to, size)| Step::Exchange(to, size)),
        4 => (sized(), register()).prop_map(|((to, size), index)| Step::Lookup { to, index, size }),
        1 => (0..4_usize).prop_map(Step::Tally),
        1 => (0..4_usize).prop_map(Step::Broadcast),
        4 => select(&WAITS[..]).prop_map(Step::Wait),
        1 => condition().prop_map(Step::Quit),
    ];
    let step = leaf.prop_recursive(3, 12, 3, move |inner| {
        let steps = || prop::collection::vec(inner.clone(), 0..5);
        prop_oneof![
            (condition(), steps(), steps()).prop_map(|(test, a, b)| Step::If(test, a, b)),
            (steps(), condition()).prop_map(|(body, test)| Step::Loop(body, test)),
            // A loop that waits, and advances a register by a fixed step.
            (steps(), condition(), register(), select(&NUMBERS[..])).prop_map(
                |(body, test, to, by)| {
                    let advance = Step::Compute("add.u", to, to, Source::Number(by));
                    Step::Loop([vec![Step::Wait(WAITS[0])], body, vec![advance]].concat(), test)
                }
            ),
        ]
    });
    prop::collection::vec(step, 1..10)
}

/// Sets the registers as `start` does.
const START: &str = "mov.u32 %r4, %tid.x; mov.u32 %r6, %tid.y; mov.u32 %r1, %ntid.x;
    mad.lo.u32 %r5, %r6, %r1, %r4; mad.lo.u32 %r7, %r6, 16, %r4;
    cvt.u64.u32 %d4, %i; mul.wide.s32 %d5, %r5, -3; cvt.u64.u32 %d6, %r1; cvt.u64.u32 %d7, %b;\n";

fn start(thread: u64, [width, height, depth]: [u64; 3]) -> Registers {
    let (plane, block) = (thread % (width * height), thread / (width * height * depth));
    let (x, y) = (plane % width, plane / width);
    [x, plane, y, 16 * y + x, thread, (3 * plane).wrapping_neg(), width, block]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_thread_ends_as_the_model_does(
        steps in programs(),
        rows_matter in any::<bool>(),
        pitch in select(&["1", "2", "%ntid.z"][..]),
        block in select(&[[1, 1, 1], [70, 1, 1], [16, 4, 1], [13, 3, 2], [1, 9, 2]][..]),
    ) {
        let threads = (BLOCKS * block.iter().product::<u32>()) as usize;
        // Only a kernel that never reads `%tid.x` or `%tid.y` alone has spans that cross rows.
        let forget = [0, 2].map(|to| Step::Compute("and.b", to, to, Source::Number(0)));
        let steps = if rows_matter { steps } else { [&forget[..], &steps].concat() };
        // The buffer has the table and the total, then 16 bytes a thread for each size of cell and each register.
        let column = |index: usize| usize::try_from(TABLE_BYTES).unwrap() + 16 + 16 * threads * index;
        let mut body = format!(".reg .b16 %h<2>; .reg .b64 %cell<4>; mov.u32 %r1, {pitch}; mul.lo.u32 %r2, %i, %r1;");
        for size in 0..4 {
            let cell = format!("%cell{size}");
            writeln!(body, "mad.wide.u32 {cell}, %r2, {}, %out; add.u64 {cell}, {cell}, {};", 1 << size, column(size))?;
        }
        body += START;
        print(&steps, 0, &mut body)?;
        body += "done: mad.wide.u32 %d0, %i, 8, %out;";
        for (index, name) in NAMES.iter().enumerate() {
            let base = if index < 4 { "%own" } else { "%d0" };
            write!(body, "st.b{} [{base}+{}], {name};", bits(index), column(4 + index))?;
        }
        let device = Device::new(column(12) / 4);
        (0..column(0) / 4 - 4).for_each(|index| device.word(index).store(table_word(index), SeqCst));
        let kernel = device.kernel(".func nothing() { ret; }", &body);
        device.launch(&kernel, Launch::new([BLOCKS, 1, 1], block, &[])).wait()?;
        let bytes: Vec<u8> = device.words().into_iter().flat_map(u32::to_le_bytes).collect();
        let read = |at: usize, size: usize| bytes[at..][..size].iter().rfold(0, |value, &byte| (value << 8) | u64::from(byte));
        let (pitch, mut total) = (pitch.parse().unwrap_or(block[2] as usize), 0);
        for thread in 0..threads {
            let (mut registers, mut memory) = (start(thread as u64, block.map(u64::from)), Memory { total, ..Memory::default() });
            model(&steps, &mut registers, &mut memory);
            total = memory.total;
            let size = |index| bits(index) as usize / 8;
            let found: Registers = std::array::from_fn(|index| read(column(4 + index) + thread * size(index), size(index)));
            let cells = [0, 1, 2, 3].map(|size| read(column(size) + ((thread * pitch) << size), 1 << size));
            prop_assert_eq!((found, cells), (registers, memory.cells), "thread {} of\n{}", thread, body);
        }
        prop_assert_eq!(read(column(0) - 16, 4), u64::from(total), "the total of\n{}", body);
    }
}
