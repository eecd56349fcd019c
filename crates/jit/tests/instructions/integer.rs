//! Integer arithmetic, computed on 128 bits and narrowed.

use crate::harness::suite;
use crate::inputs::{Ty, is_signed, low, saturate, sign_extend, width, wrap};

pub const INTEGERS: [Ty; 6] = ["s16", "u16", "s32", "u32", "s64", "u64"];

/// The product of two `u64` overflows, but the bits that matter survive.
fn high_product(a: i128, b: i128, ty: Ty) -> i128 {
    a.wrapping_mul(b) >> width(ty)
}

#[test]
fn sums_and_extremes() {
    suite(|s| {
        for ty in INTEGERS {
            s.check(format!("add.{ty}"), ty, [ty; 2], |[a, b]| a + b);
            s.check(format!("sub.{ty}"), ty, [ty; 2], |[a, b]| a - b);
            s.check(format!("min.{ty}"), ty, [ty; 2], |[a, b]| a.min(b));
            s.check(format!("max.{ty}"), ty, [ty; 2], |[a, b]| a.max(b));
            s.check(format!("sad.{ty}"), ty, [ty; 3], |[a, b, c]| (a - b).abs() + c);
            if is_signed(ty) {
                s.check(format!("abs.{ty}"), ty, [ty], |[a]| a.abs());
                s.check(format!("neg.{ty}"), ty, [ty], |[a]| -a);
            }
        }
        s.check("add.sat.s32", "s32", ["s32"; 2], |[a, b]| saturate(a + b, "s32"));
        s.check("sub.sat.s32", "s32", ["s32"; 2], |[a, b]| saturate(a - b, "s32"));
        s.check("min.relu.s32", "s32", ["s32"; 2], |[a, b]| a.min(b).max(0));
        s.check("max.relu.s32", "s32", ["s32"; 2], |[a, b]| a.max(b).max(0));
    });
}

#[test]
fn products() {
    suite(|s| {
        for ty in INTEGERS {
            s.check(format!("mul.lo.{ty}"), ty, [ty; 2], |[a, b]| a.wrapping_mul(b));
            s.check(format!("mul.hi.{ty}"), ty, [ty; 2], |[a, b]| high_product(a, b, ty));
            s.check(format!("mad.lo.{ty}"), ty, [ty; 3], |[a, b, c]| {
                wrap(a.wrapping_mul(b), ty) + c
            });
            s.check(format!("mad.hi.{ty}"), ty, [ty; 3], |[a, b, c]| high_product(a, b, ty) + c);
        }
        for (ty, wide) in INTEGERS.into_iter().zip(&INTEGERS[2..]) {
            s.check(format!("mul.wide.{ty}"), wide, [ty; 2], |[a, b]| a * b);
            s.check(format!("mad.wide.{ty}"), wide, [ty, ty, wide], |[a, b, c]| a * b + c);
        }
        s.check("mad.hi.sat.s32", "s32", ["s32"; 3], |[a, b, c]| {
            saturate(((a * b) >> 32) + c, "s32")
        });
    });
}

#[test]
fn products_of_24_bits() {
    suite(|s| {
        for (ty, narrow) in [("s32", sign_extend as fn(i128, u32) -> i128), ("u32", low)] {
            for (half, shift) in [("lo", 0), ("hi", 16)] {
                let product = |a, b| (narrow(a, 24) * narrow(b, 24)) >> shift;
                s.check(format!("mul24.{half}.{ty}"), ty, [ty; 2], |[a, b]| product(a, b));
                s.check(format!("mad24.{half}.{ty}"), ty, [ty; 3], |[a, b, c]| product(a, b) + c);
            }
        }
    });
}

/// Division by zero and the one overflowing quotient give any value, but must not trap.
#[test]
fn quotients() {
    suite(|s| {
        for ty in INTEGERS {
            let quotient = |a: i128, b| a.checked_div(b).filter(|&q| q == wrap(q, ty));
            s.check(format!("div.{ty}"), ty, [ty; 2], |[a, b]| quotient(a, b));
            s.check(format!("rem.{ty}"), ty, [ty; 2], |[a, b]| quotient(a, b).map(|q| a - q * b));
        }
    });
}

#[test]
fn dot_products() {
    let part = |value: i128, index: u32, bits: u32, ty| {
        let part = value >> (index * bits);
        if is_signed(ty) { sign_extend(part, bits) } else { low(part, bits) }
    };
    suite(|s| {
        for (x, y) in [("s32", "s32"), ("s32", "u32"), ("u32", "s32"), ("u32", "u32")] {
            s.check(format!("dp4a.{x}.{y}"), "b32", ["b32"; 3], |[a, b, c]| {
                c + (0..4).map(|i| part(a, i, 8, x) * part(b, i, 8, y)).sum::<i128>()
            });
            for (half, first) in [("lo", 0), ("hi", 2)] {
                s.check(format!("dp2a.{half}.{x}.{y}"), "b32", ["b32"; 3], |[a, b, c]| {
                    c + (0..2).map(|i| part(a, i, 16, x) * part(b, first + i, 8, y)).sum::<i128>()
                });
            }
        }
    });
}

/// `%c` and `%e` make a carry or borrow, the form consumes it, and the result or its carry is read.
#[test]
fn carries() {
    suite(|s| {
        for (ty, bits) in [("u32", "b32"), ("s32", "b32"), ("u64", "b64"), ("s64", "b64")] {
            let n = width(ty);
            let mut chain = |first: &str, form: &str, exact: &dyn Fn([i128; 4]) -> i128| {
                let start = format!("{first}.cc.{ty} %d, %c, %e; {form}");
                s.check(
                    format!("{};", start.replace(".cc.*", ".*").replace('*', ty)),
                    bits,
                    [bits; 4],
                    exact,
                );
                let flag = format!("{}; {first}c.{ty} %d, 0, 0;", start.replace('*', ty));
                s.check(flag, bits, [bits; 4], |row| exact(row) >> n);
            };
            let high = |a, b| low(high_product(wrap(a, ty), wrap(b, ty), ty), n);
            chain("add", "addc.cc.* %d, %a, %b", &|[a, b, c, e]| a + b + ((c + e) >> n));
            chain("sub", "subc.cc.* %d, %a, %b", &|[a, b, c, e]| a - b - i128::from(c < e));
            chain("add", "mad.lo.cc.* %d, %a, %b, %c", &|[a, b, c, _]| {
                low(a.wrapping_mul(b), n) + c
            });
            chain("add", "madc.hi.cc.* %d, %a, %b, %c", &|[a, b, c, e]| {
                high(a, b) + c + ((c + e) >> n)
            });
        }
    });
}

#[test]
fn video_instructions() {
    type Exact = fn(i128, i128) -> i128;
    let operations: [(&str, Exact); 7] = [
        ("vadd", |a, b| a + b),
        ("vsub", |a, b| a - b),
        ("vavrg", |a, b| (a + b) / 2 + (a + b) % 2),
        ("vabsdiff", |a, b| (a - b).abs()),
        ("vmin", i128::min),
        ("vmax", i128::max),
        ("vset", |a, b| (a <= b).into()),
    ];
    let variants =
        [("s8", "u8", ""), ("u8", "u8", ".add"), ("s16", "s16", ".sat"), ("u16", "s16", ".sat")];
    suite(|s| {
        for ((name, exact), (left, right, ending)) in
            operations.iter().flat_map(|it| variants.map(|v| (*it, v)))
        {
            let (bits, signs) = (width(left), [left, right].map(|ty| &ty[..1]));
            let types = format!("{}32.{}32", signs[0], signs[1]);
            let form = match name {
                "vset" => format!("vset{}.{types}.le{}", 32 / bits, ending.replace(".sat", "")),
                _ => format!("{name}{}.{}32.{types}{ending}", 32 / bits, signs[0]),
            };
            s.check(form, "u32", ["u32"; 3], |[a, b, c]| {
                let lane = |shift| match exact(wrap(a >> shift, left), wrap(b >> shift, right)) {
                    value if ending == ".add" => value,
                    value if ending == ".sat" => low(saturate(value, left), bits) << shift,
                    value => low(value, bits) << shift,
                };
                let lanes: i128 = (0..32).step_by(bits as usize).map(lane).sum();
                low(lanes + if ending == ".add" { c } else { 0 }, 32)
            });
        }
    });
}
