//! Instructions in which the threads of a warp or a block exchange values.

use crate::harness::{BLOCK, WARP, suite};
use crate::inputs::Row;

/// A whole warp, half of one, and scattered lanes.
const MASKS: [u32; 3] = [u32::MAX, 0xffff_0000, 0x8421_b6d3];

fn members(mask: u32) -> impl Iterator<Item = usize> {
    (0..WARP).filter(move |lane| mask >> lane & 1 == 1)
}

fn ballot(mask: u32, holds: impl Fn(usize) -> bool) -> i128 {
    members(mask).filter(|&lane| holds(lane)).map(|lane| 1 << lane).sum()
}

/// Statements that run `code` in the lanes of `mask`, which is its last operand.
fn within(mask: u32, code: &str) -> String {
    format!(
        ".reg .b32 t; .reg .pred p; mov.u32 t, %lanemask_eq; and.b32 t, t, {mask};
         setp.eq.u32 p, t, 0; @p bra outside; {code}, {mask}; outside:"
    )
}

/// What `expected` gives for a lane of `mask`; any other lane has no result.
fn member(mask: u32, lane: usize, expected: impl FnOnce() -> i128) -> Option<i128> {
    (mask >> lane & 1 == 1).then(expected)
}

/// The lane that `shfl` reads from, unless that is out of range.
fn source(mode: &str, lane: usize, b: i128, c: i128) -> Option<usize> {
    let (lane, b, segment) = (lane as i128, b & 31, c >> 8 & 31);
    let first = lane & segment;
    let bound = first | c & 31 & !segment;
    let source = match mode {
        "up" => return (lane - b >= bound).then(|| (lane - b) as usize),
        "down" => lane + b,
        "bfly" => lane ^ b,
        _ => first | b & !segment,
    };
    (source <= bound).then_some(source as usize)
}

#[test]
fn shuffles() {
    let operands = ["b32", "count", "b32"];
    suite(|s| {
        for mode in ["up", "down", "bfly", "idx"] {
            let form = format!("shfl.sync.{mode}.b32");
            for mask in MASKS {
                let code = within(mask, &format!("{form} %d, %a, %b, %c"));
                s.check_group(code, "b32", &operands, WARP, |rows, lane| {
                    let from = source(mode, lane, rows[lane][1], rows[lane][2]).unwrap_or(lane);
                    member(mask, lane, || 0).and(member(mask, from, || rows[from][0]))
                });
            }
            let code = format!(".reg .b32 t; {form} t|%d, %a, %b, %c, -1;");
            s.check_group(code, "pred", &operands, WARP, |rows, lane| {
                source(mode, lane, rows[lane][1], rows[lane][2]).is_some()
            });
            // The operands that compilers emit for widths of 32 and 8, in place.
            for (b, segment) in [(1, 0), (16, 0), (3, 24)] {
                let c = segment << 8 | if mode == "up" { 0 } else { 31 };
                let code = format!("mov.f32 %d, %a; {form} %d, %d, {b}, {c}, -1;");
                s.check_group(code, "f32", &["f32"], WARP, |rows, lane| {
                    rows[source(mode, lane, b, c).unwrap_or(lane)][0]
                });
            }
        }
    });
}

/// About one thread in twenty has a count below 2, so that warps fall on both sides of each vote.
const RARE: &str = ".reg .pred q; setp.lt.u32 q, %a, 2;";

fn is_rare(row: &Row) -> bool {
    row[0] < 2
}

#[test]
fn votes() {
    suite(|s| {
        for (mask, not) in MASKS.into_iter().flat_map(|mask| [(mask, ""), (mask, "!")]) {
            let all = i128::from(mask);
            let forms: [(&str, _, &dyn Fn(i128) -> i128); 4] = [
                ("ballot", "b32", &|votes| votes),
                ("all", "pred", &|votes| (votes == all).into()),
                ("any", "pred", &|votes| (votes != 0).into()),
                ("uni", "pred", &|votes| (votes == 0 || votes == all).into()),
            ];
            for (mode, ty, outcome) in forms {
                let code =
                    RARE.to_owned() + &within(mask, &format!("vote.sync.{mode}.{ty} %d, {not}q"));
                s.check_group(code, ty, &["count"], WARP, |rows, lane| {
                    member(mask, lane, || {
                        outcome(ballot(mask, |i| is_rare(&rows[i]) == not.is_empty()))
                    })
                });
            }
        }
    });
}

#[test]
fn matches() {
    suite(|s| {
        for mask in MASKS {
            for ty in ["b32", "b64"] {
                let code = within(mask, &format!("match.any.sync.{ty} %d, %a"));
                s.check_group(code, "b32", &[ty], WARP, |rows, lane| {
                    member(mask, lane, || ballot(mask, |other| rows[other][0] == rows[lane][0]))
                });
            }
            let code = within(mask, "selp.b32 t, 1, 0, q; match.all.sync.b32 %d|p, t");
            s.check_group(RARE.to_owned() + &code, "b32", &["count"], WARP, |rows, lane| {
                let same = members(mask).all(|other| is_rare(&rows[other]) == is_rare(&rows[lane]));
                member(mask, lane, || if same { mask.into() } else { 0 })
            });
        }
    });
}

#[test]
fn reductions() {
    type Combine = fn(i128, i128) -> i128;
    let forms: [(&str, _, Combine); 8] = [
        ("add", "s32", |a, b| a + b),
        ("min", "s32", i128::min),
        ("min", "u32", i128::min),
        ("max", "s32", i128::max),
        ("max", "u32", i128::max),
        ("and", "b32", |a, b| a & b),
        ("or", "b32", |a, b| a | b),
        ("xor", "b32", |a, b| a ^ b),
    ];
    suite(|s| {
        for (mask, (name, ty, combine)) in
            MASKS.into_iter().flat_map(|m| forms.map(|form| (m, form)))
        {
            let code = within(mask, &format!("redux.sync.{name}.{ty} %d, %a"));
            s.check_group(code, ty, &[ty], WARP, |rows, lane| {
                member(mask, lane, || members(mask).map(|i| rows[i][0]).reduce(combine).unwrap())
            });
        }
    });
}

#[test]
fn barriers_that_count() {
    let rare = |rows: &[Row]| rows.iter().filter(|row| is_rare(row)).count() as i128;
    let code = |barrier| format!("{RARE} {barrier};");
    suite(|s| {
        s.check_group(code("bar.red.popc.u32 %d, 0, q"), "u32", &["count"], BLOCK, |rows, _| {
            rare(rows)
        });
        s.check_group(code("bar.red.or.pred %d, 1, q"), "pred", &["count"], BLOCK, |rows, _| {
            rare(rows) > 0
        });
        s.check_group(
            code("barrier.red.and.pred %d, 15, 96, !q"),
            "pred",
            &["count"],
            BLOCK,
            |rows, _| rare(rows) == 0,
        );
    });
}

#[test]
fn lane_registers() {
    suite(|s| {
        s.check_group("mov.u32 %d, %laneid;", "u32", &["b32"], WARP, |_, lane| lane as i128);
        for (name, holds) in [
            ("eq", usize::eq as fn(&usize, &usize) -> bool),
            ("lt", usize::lt),
            ("le", usize::le),
            ("gt", usize::gt),
            ("ge", usize::ge),
        ] {
            s.check_group(
                format!("mov.u32 %d, %lanemask_{name};"),
                "u32",
                &["b32"],
                WARP,
                |_, lane| ballot(u32::MAX, |other| holds(&other, &lane)),
            );
        }
    });
}

#[test]
fn election() {
    suite(|s| {
        for mask in MASKS {
            let code = format!(
                ".reg .pred chosen; {} @chosen add.u32 %d, %d, 100;",
                within(mask, "elect.sync %d|chosen")
            );
            let leader = mask.trailing_zeros() as usize;
            s.check_group(code, "b32", &["b32"], WARP, |_, lane| {
                member(mask, lane, || leader as i128 + if lane == leader { 100 } else { 0 })
            });
        }
    });
}
