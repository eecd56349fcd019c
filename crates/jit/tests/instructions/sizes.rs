//! The widest and the narrowest values: `.b128`, and floats of 8 bits.

use half::f16;

use crate::expect::Expect;
use crate::harness::suite;

#[test]
fn wide_registers() {
    let start = ".reg .b128 p, q, r; .reg .b64 x, y, at; .reg .b32 w<4>; mov.b128 p, {%a, %b};
        .shared .align 16 .b8 pairs[2048]; mov.u32 w0, %tid.x; cvta.shared.u64 at, pairs;
        mad.wide.u32 at, w0, 16, at;";
    let end = "mov.b128 {x, y}, r; mad.lo.u64 %d, x, 3, y;";
    let mix = |x: i128, y: i128| (3 * x + y) & i128::from(u64::MAX);
    suite(|s| {
        let mut check = |middle: &str, expected: &dyn Fn([i128; 3]) -> i128| {
            s.check(format!("{start} {middle} {end}"), "b64", ["b64"; 3], expected);
        };
        check("mov.b128 r, p;", &|[a, b, _]| mix(a, b));
        check("mov.b128 {w0, w1, w2, w3}, p; mov.b128 r, {w2, w3, w0, w1};", &|[a, b, _]| {
            mix(b, a)
        });
        for order in ["", ".relaxed.gpu"] {
            let code = format!("st{order}.b128 [at], p; st.b64 [at], %c; ld{order}.b128 r, [at];");
            check(&code, &|[_, b, c]| mix(c, b));
        }
        let stored = "st.b128 [at], p; mov.b128 q, {%a, %c};";
        check(&format!("{stored} atom.exch.b128 r, [at], q;"), &|[a, b, _]| mix(a, b));
        check(&format!("{stored} atom.exch.b128 r, [at], q; ld.b128 r, [at];"), &|[a, _, c]| {
            mix(a, c)
        });
        check(
            &format!(
                "{stored} mov.b128 r, {{%c, %a}}; atom.cas.b128 r, [at], q, r; ld.b128 r, [at];"
            ),
            &|[a, b, c]| if b == c { mix(c, a) } else { mix(a, b) },
        );
    });
}

/// The value of each magnitude that is finite, in the order of their bits.
fn byte_floats(name: &str) -> Vec<f64> {
    let (fraction, bias, count) = if name == "e4m3" { (3, 7, 0x7f) } else { (2, 15, 0x7c) };
    let value = |bits: i32| {
        let (exponent, digits) = (bits >> fraction, bits & ((1 << fraction) - 1));
        let digits = digits + if exponent > 0 { 1 << fraction } else { 0 };
        f64::from(digits) * 2_f64.powi(exponent.max(1) - bias - fraction)
    };
    (0..count).map(value).collect()
}

#[test]
fn floats_of_a_byte() {
    suite(|s| {
        for name in ["e4m3", "e5m2"] {
            let values = byte_floats(name);
            let narrow = |number: f64| {
                let size = number.abs().min(values[values.len() - 1]);
                let rank = |bits: usize| ((values[bits] - size).abs(), bits % 2);
                let nearest =
                    (0..values.len()).reduce(|a, b| if rank(b) < rank(a) { b } else { a });
                let sign = if number.is_sign_negative() { 0x80 } else { 0 };
                if number.is_nan() { 0x7f } else { sign | nearest.unwrap() as i128 }
            };
            let single = |bits: i128| narrow(f32::from_bits(bits as u32).into());
            let half = |bits: i128| narrow(f16::from_bits(bits as u16).to_f64());
            let form = format!("cvt.rn.satfinite.{name}x2");
            s.check(format!("{form}.f32"), "b16", ["f32"; 2], |[a, b]| single(a) << 8 | single(b));
            s.check(format!("{form}.f16x2"), "b16", ["f16x2"], |[a]| half(a >> 16) << 8 | half(a));
            let widen = |bits: i128| {
                let infinite = name == "e5m2" && bits & 0x7f == 0x7c;
                let size = values.get(bits as usize & 0x7f).copied();
                let size = size.or(infinite.then_some(f64::INFINITY));
                size.map_or(0x7fff, |size| {
                    i128::from(f16::from_f64(size).to_bits()) | (bits & 0x80) << 8
                })
            };
            s.check(format!("cvt.rn.f16x2.{name}x2"), "b32", ["b16"], |[a]| {
                Expect::Bits(widen(a >> 8) << 16 | widen(a))
            });
        }
    });
}
