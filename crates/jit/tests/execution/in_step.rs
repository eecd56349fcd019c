//! What neighbouring threads do together must come out as if each did it alone.

use std::sync::atomic::Ordering::SeqCst;

use crate::harness::{Device, check};

/// Runs a kernel over words that start as `input`, and gives word 0.
fn reduced(body: &str, input: &[u32], threads: u32) -> u32 {
    let device = Device::new(input.len());
    input.iter().enumerate().for_each(|(index, &word)| device.word(index).store(word, SeqCst));
    let blocks = u32::try_from(input.len() - 1).unwrap() / threads;
    let body = format!("ld.global.b32 %r1, [%own+4]; mov.b32 %f0, %r1; {body}");
    device.start(&device.kernel("", &body), blocks, threads).wait().unwrap();
    device.words()[0]
}

#[test]
fn additions_to_one_place_round_and_flush_one_by_one() {
    let tiny = f32::MIN_POSITIVE;
    let flushed = |x: f32| if x.is_subnormal() { 0.0_f32.copysign(x) } else { x };
    let small = [1.5 * tiny, -tiny, tiny / 2.0, 3.0 * tiny, -0.0, tiny / 4.0, -1.25 * tiny];
    for terms in [&[1e8, 1.0, 3.0, -1e8, 0.1, 7.5, 1e-3][..], &small] {
        let terms: Vec<f32> = terms.iter().copied().cycle().take(71).collect();
        let sum = terms.iter().copied().reduce(|sum, term| flushed(flushed(sum) + flushed(term)));
        let input: Vec<_> = terms.iter().map(|term| term.to_bits()).collect();
        assert_eq!(reduced("red.global.add.f32 [%out], %f0;", &input, 70), sum.unwrap().to_bits());
    }
}

#[test]
fn updates_of_one_place_by_many_blocks_are_each_applied_once() {
    let input: Vec<u32> = (0..=500 * 70).map(|index| index * 7 % 101).collect();
    let sum: u32 = input.iter().sum();
    assert_eq!(reduced("red.add.u32 [%out], %r1;", &input, 70), sum);
    assert_eq!(reduced("atom.max.u32 %r2, [%out], %r1;", &input, 70), 100);
    assert_eq!(reduced("red.inc.u32 [%out], 29999;", &input, 70), 5000);
    let as_floats = reduced("cvt.rn.f32.u32 %f0, %r1; red.add.f32 [%out], %f0;", &input, 70);
    assert_eq!(f64::from(f32::from_bits(as_floats)), f64::from(sum));
}

#[test]
fn whole_warps_shuffle_by_one_distance() {
    type Source = fn(u32) -> u32;
    let modes: [(&str, u32, Source); 4] = [
        ("down", 31, |lane| if lane < 27 { lane + 5 } else { lane }),
        ("up", 0, |lane| lane.checked_sub(5).unwrap_or(lane)),
        ("bfly", 31, |lane| lane ^ 5),
        ("idx", 31, |_| 5),
    ];
    for (mode, clamp, source) in modes {
        let body =
            format!("mul.lo.u32 %r1, %t, %t; shfl.sync.{mode}.b32 %r9, %r1, 5, {clamp}, -1;");
        check("", &body, 96, |thread| (thread / 32 * 32 + source(thread % 32)).pow(2));
    }
}

#[test]
fn a_loop_over_the_grid_visits_each_index_once() {
    // Numba counts the rounds with a division first. The last forms wait in every round.
    let counted = "sub.s32 %r5, 1000, %i; add.s32 %r5, %r5, 209; div.s32 %r5, %r5, %r4;";
    let (compare, count) =
        ("setp.lt.s32 %p0, %r6, 1000;", "sub.s32 %r5, %r5, 1; setp.gt.s32 %p0, %r5, 0;");
    for (before, wait, test) in [
        ("", "", compare),
        (counted, "", count),
        ("", "bar.sync 0;", compare),
        (counted, "bar.sync 0;", count),
    ] {
        let body = format!(
            "mov.u32 %r4, %ntid.x; mul.lo.u32 %r4, %r4, 3; mov.u32 %r6, %i; {before}
            again: mad.wide.s32 %d0, %r6, 4, %out; ld.u32 %r7, [%d0]; {wait}
            add.u32 %r7, %r7, %r6; st.u32 [%d0], %r7; add.s32 %r6, %r6, %r4; {test} @%p0 bra again;"
        );
        let device = Device::new(1000);
        device.start(&device.kernel("", &body), 3, 70).wait().unwrap();
        assert!(device.words().into_iter().eq(0..1000), "{body}");
    }
}

#[test]
fn a_float_that_a_waiting_loop_only_copies_is_no_counter() {
    let body = "cvt.rn.f32.u32 %f0, %t; mov.u32 %r5, 3;
        again: mov.f32 %f1, %f0; bar.sync 0; mov.f32 %f0, %f1;
        sub.u32 %r5, %r5, 1; setp.ne.u32 %p0, %r5, 0; @%p0 bra again; cvt.rzi.u32.f32 %r9, %f0;";
    check("", body, 70, |thread| thread);
}
