//! Matrices that a warp holds between its lanes. Each layout is written out as the PTX ISA has it.

use half::{bf16, f16};

use crate::harness::{THREADS, WARP, launch};
use crate::inputs::{Random, Ty, width};

/// How many 64-bit words of memory each thread has.
const WORDS: usize = 24;

/// Runs `code` with the registers `%x0` to `%x23` loaded from a thread's words, and stores them again.
fn with_registers(bits: usize, code: &str, memory: &mut [u64]) {
    let each = |form: &str| -> String {
        let place = |index: usize| format!("[%own+{}]", 8 * index);
        (0..WORDS).map(|i| form.replace('R', &format!("%x{i}")).replace('M', &place(i))).collect()
    };
    let body = format!(
        ".reg .b{bits} %x<{WORDS}>; .reg .b64 %own; mad.wide.u32 %own, %thread, {}, %memory; {} {code} {}",
        8 * WORDS,
        each(&format!("ld.global.b{bits} R, M;")),
        each(&format!("st.global.b{bits} M, R;")),
    );
    launch(&body, memory).unwrap_or_else(|error| panic!("{code}: {error}"));
}

fn registers(first: usize, count: usize) -> String {
    let names: Vec<_> = (first..first + count).map(|index| format!("%x{index}")).collect();
    format!("{{{}}}", names.join(", "))
}

fn bits_of(ty: Ty) -> usize {
    match ty {
        "e4m3" | "e5m2" => 8,
        _ => width(ty) as usize,
    }
}

/// A whole number that every type holds exactly, if it is from -7 to 7 or the type is wide.
fn encode(ty: Ty, number: i32) -> u64 {
    let half = u64::from(f16::from_f32(number as f32).to_bits());
    match ty {
        "f16" => half,
        "bf16" => bf16::from_f32(number as f32).to_bits().into(),
        "f32" => (number as f32).to_bits().into(),
        // The bits that a tensor float lacks are to be ignored.
        "tf32" => u64::from((number as f32).to_bits()) | 0xfff,
        "f64" => f64::from(number).to_bits(),
        "e5m2" => half >> 8,
        "e4m3" if number == 0 => 0,
        "e4m3" => (half >> 8 & 0x80) | (((half & 0x7fff) >> 7) - (8 << 3)),
        _ => u64::from(number.cast_unsigned()) & ((1 << bits_of(ty)) - 1),
    }
}

/// The row and column of a lane's element `i` of A.
fn place_in_a(bits: usize, lane: usize, i: usize) -> (usize, usize) {
    let (group, thread) = (lane >> 2, lane % 4);
    let (lower, column) = match bits {
        4 => (i & 8, thread * 8 + (i & 7) + if i >= 16 { 32 } else { 0 }),
        8 => (i & 4, thread * 4 + (i & 3) + if i >= 8 { 16 } else { 0 }),
        16 => (i & 2, thread * 2 + (i & 1) + if i >= 4 { 8 } else { 0 }),
        _ => (i & 1, thread + i / 2 * 4),
    };
    (if lower == 0 { group } else { group + 8 }, column)
}

fn place_in_b(bits: usize, lane: usize, i: usize) -> (usize, usize) {
    let (group, thread) = (lane >> 2, lane % 4);
    let row = match bits {
        4 => thread * 8 + (i & 7) + if i >= 8 { 32 } else { 0 },
        8 => thread * 4 + (i & 3) + if i >= 4 { 16 } else { 0 },
        16 => thread * 2 + (i & 1) + if i >= 2 { 8 } else { 0 },
        _ => thread + 4 * i,
    };
    (row, group)
}

fn place_in_c(_: usize, lane: usize, i: usize) -> (usize, usize) {
    ((lane >> 2) + if i >= 2 { 8 } else { 0 }, lane % 4 * 2 + (i & 1))
}

type Matrix = Vec<Vec<i32>>;
type Layout = fn(usize, usize, usize) -> (usize, usize);

/// A lane's registers of a matrix.
fn fragment(matrix: &Matrix, ty: Ty, layout: Layout, lane: usize) -> Vec<u64> {
    let (bits, count) = (bits_of(ty), matrix.len() * matrix[0].len() / WARP);
    let element = |i| {
        let (row, column) = layout(bits, lane, i);
        encode(ty, matrix[row][column])
    };
    let elements: Vec<_> = (0..count).map(element).collect();
    let pack = |some: &[u64]| some.iter().enumerate().map(|(at, it)| it << (at * bits)).sum();
    elements.chunks((32 / bits).max(1)).map(pack).collect()
}

/// Random A, B and C of small whole numbers, and A × B + C.
fn product(random: &mut Random, [m, n, k]: [usize; 3], [left, right]: [Ty; 2]) -> [Matrix; 4] {
    let mut matrix = |ty: Ty, rows, columns| -> Matrix {
        let least = if ty.starts_with('u') { 0 } else { -7 };
        let row = |_| (0..columns).map(|_| least + random.below(15) as i32).collect();
        (0..rows).map(row).collect()
    };
    let (a, b, c) = (matrix(left, m, k), matrix(right, k, n), matrix("s32", m, n));
    let sum = |i: usize, j: usize| c[i][j] + (0..k).map(|at| a[i][at] * b[at][j]).sum::<i32>();
    let d = (0..m).map(|i| (0..n).map(|j| sum(i, j)).collect()).collect();
    [a, b, c, d]
}

#[test]
fn products() {
    let forms = [
        (16, 8, ["f32", "f16", "f16"]),
        (16, 16, ["f32", "f16", "f16"]),
        (16, 16, ["f16", "f16", "f16"]),
        (16, 8, ["f32", "bf16", "bf16"]),
        (16, 16, ["f32", "bf16", "bf16"]),
        (16, 4, ["f32", "tf32", "tf32"]),
        (16, 8, ["f32", "tf32", "tf32"]),
        (8, 4, ["f64", "f64", "f64"]),
        (16, 16, ["f64", "f64", "f64"]),
        (8, 16, ["s32", "s8", "u8"]),
        (16, 32, ["s32", "u8", "s8"]),
        (16, 64, ["s32", "s4", "u4"]),
        (16, 32, ["f32", "e4m3", "e5m2"]),
    ];
    let mut random = Random(1);
    for (m, k, [sums, left, right]) in forms {
        let [a, b, c, d] = product(&mut random, [m, 8, k], [left, right]);
        let operands: [(_, _, Layout); 3] =
            [(&a, left, place_in_a), (&b, right, place_in_b), (&c, sums, place_in_c)];
        let mut warp = vec![0; WARP * WORDS];
        let mut lists = Vec::new();
        for (first, (matrix, ty, layout)) in (0..).step_by(8).zip(operands) {
            for (lane, words) in warp.chunks_mut(WORDS).enumerate() {
                let fragment = fragment(matrix, ty, layout, lane);
                words[first..][..fragment.len()].copy_from_slice(&fragment);
                lists.extend((lane == 0).then(|| registers(first, fragment.len())));
            }
        }
        let code = format!(
            "mma.sync.aligned.m{m}n8k{k}.row.col.{sums}.{left}.{right}.{sums} {}, {};",
            lists[2],
            lists.join(", ")
        );
        let mut memory = warp.repeat(THREADS / WARP);
        with_registers(bits_of(sums).max(32), &code, &mut memory);
        for (thread, words) in memory.chunks(WORDS).enumerate() {
            let expected = fragment(&d, sums, place_in_c, thread % WARP);
            assert_eq!(words[16..][..expected.len()], expected, "{code} in thread {thread}");
        }
    }
}

#[test]
fn loads_stores_and_transposition() {
    // Each thread has a row of shared memory. It names its neighbour's to the instruction.
    let rows = ".shared .align 16 .b8 rows[2048]; .reg .b32 %mine, %named; mov.u32 %mine, %tid.x;
        mov.u32 %named, rows; mad.lo.u32 %mine, %mine, 16, %named; xor.b32 %named, %mine, 16;
        st.shared.v4.b32 [%mine], {%x0, %x1, %x2, %x3}; bar.sync 0;";
    let mut random = Random(2);
    let before: Vec<u64> = (0..THREADS * WORDS).map(|_| (random.bits() as u32).into()).collect();
    let half = |memory: &[u64], thread: usize, first: usize, index: usize| {
        memory[thread * WORDS + first + index / 2] >> (16 * (index % 2)) & 0xffff
    };
    for (count, trans) in [1, 2, 4].into_iter().flat_map(|n| [(n, ""), (n, ".trans")]) {
        let form = format!("sync.aligned.m8n8.x{count}{trans}.shared.b16");
        let code = format!(
            "{rows} ldmatrix.{form} {}, [%named]; bar.sync 0; stmatrix.{form} [%named], {}; bar.sync 0;
            ld.shared.v4.b32 {}, [%mine]; movmatrix.sync.aligned.m8n8.trans.b16 %x16, %x0;",
            registers(4, count),
            registers(8, count),
            registers(12, 4),
        );
        let mut after = before.clone();
        with_registers(32, &code, &mut after);
        for (thread, index) in (0..THREADS).flat_map(|t| (0..2 * count).map(move |i| (t, i))) {
            let (lane, first) = (thread % WARP, thread - thread % WARP);
            let (row, column) = (lane / 4, lane % 4 * 2 + index % 2);
            let moved = half(&before, first + 4 * column + row / 2, 0, row % 2);
            assert_eq!(half(&after, thread, 16, index % 2), moved, "movmatrix");
            let (row, column) = if trans.is_empty() { (row, column) } else { (column, row) };
            let holder = (first + 8 * (index / 2) + row) ^ 1;
            assert_eq!(half(&after, thread, 4, index), half(&before, holder, 0, column), "{form}");
            assert_eq!(half(&after, holder, 12, column), half(&before, thread, 8, index), "{form}");
        }
        for thread in (0..THREADS).filter(|thread| thread % WARP >= 8 * count) {
            let words = |memory: &[u64], first| memory[thread * WORDS + first..][..4].to_vec();
            assert_eq!(words(&after, 12), words(&before, 0), "{form} wrote too many rows");
        }
    }
}

/// A matrix in memory, by rows or by columns, with `padding` elements after each of those.
fn laid_out(matrix: &Matrix, ty: Ty, layout: &str, padding: usize) -> Vec<u64> {
    let (rows, columns, bits) = (matrix.len(), matrix[0].len(), bits_of(ty));
    let mut words = vec![0; 256];
    for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
        let index = if layout == "row" {
            row * (columns + padding) + column
        } else {
            column * (rows + padding) + row
        };
        words[index * bits / 64] |= encode(ty, matrix[row][column]) << (index * bits % 64);
    }
    words
}

#[test]
fn products_of_fragments() {
    // The shape, the types of the sums and factors, and the registers of A, B and C.
    let forms = [
        ([16, 16, 16], "f32", "f16", [8, 8, 8]),
        ([8, 32, 16], "f16", "f16", [8, 8, 4]),
        ([32, 8, 16], "f32", "bf16", [8, 2, 8]),
        ([8, 32, 16], "s32", "s8", [1, 4, 8]),
        ([32, 8, 16], "s32", "s8", [4, 1, 8]),
        ([16, 16, 8], "f32", "tf32", [4, 4, 8]),
        ([8, 8, 4], "f64", "f64", [1, 1, 2]),
    ];
    let mut random = Random(3);
    for (index, ([m, n, k], sums, ty, counts)) in forms.into_iter().enumerate() {
        let [a, b, c, d] = product(&mut random, [m, n, k], [ty, ty]);
        let [one, other] = if index % 2 == 0 { ["row", "col"] } else { ["col", "row"] };
        let [in_a, in_b, in_c] = [0, 1, 2].map(|at| registers(8 * at, counts[at]));
        let types =
            if ty == "f16" { format!("{sums}.{sums}") } else { format!("{sums}.{ty}.{ty}.{sums}") };
        let (shape, stride) = (format!("m{m}n{n}k{k}"), if one == "row" { k } else { m } + 16);
        let body = format!(
            ".reg .b{} %x<{WORDS}>;
            wmma.load.a.sync.aligned.{one}.{shape}.global.{ty} {in_a}, [%memory], {stride};
            wmma.load.b.sync.aligned.{other}.{shape}.{ty} {in_b}, [%memory+2048];
            wmma.load.c.sync.aligned.{one}.{shape}.{sums} {in_c}, [%memory+4096];
            wmma.mma.sync.aligned.{one}.{other}.{shape}.{types} {in_c}, {in_a}, {in_b}, {in_c};
            wmma.store.d.sync.aligned.{other}.{shape}.{sums} [%memory+6144], {in_c};",
            bits_of(sums).max(32)
        );
        let inputs =
            [laid_out(&a, ty, one, 16), laid_out(&b, ty, other, 0), laid_out(&c, sums, one, 0)];
        let mut memory = [inputs.concat(), vec![0; 256]].concat();
        launch(&body, &mut memory).unwrap();
        assert_eq!(memory[768..], laid_out(&d, sums, other, 0), "{shape}.{types}");
    }
}
