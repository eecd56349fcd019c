//! Kernels that do what they must not.

use std::sync::atomic::Ordering::SeqCst;

use gpupool_jit::FaultKind::{Assert, IllegalAddress, Misaligned, Trap};
use gpupool_jit::{Access, Fault, Launch, MapError};

use crate::harness::{Device, fault, line_of, module, wait_until};

#[test]
fn an_overrun_by_one_word_names_its_thread_address_and_line() {
    // The second form hides the stride, so that each thread's access is checked alone.
    for address in ["", "xor.b64 %own, %own, %d9;"] {
        let body = format!("ld.u64 %d9, [%out]; {address}\nst.global.u32 [%own], 0;");
        let device = Device::new(3 * 48 - 1);
        let launch = Launch::new([3, 1, 1], [8, 3, 2], &[]);
        let fault = device.launch(&device.kernel("", &body), launch).fault();
        let expected = Fault {
            kind: IllegalAddress,
            kernel: "main".into(),
            block: [2, 0, 0],
            thread: [7, 2, 1],
            address: device.address(3 * 48 - 1),
            line: line_of(&module("", &body), "st.global"),
            origin: None,
            message: None,
        };
        assert_eq!(fault, expected);
    }
}

#[test]
fn accesses_outside_their_space_fault() {
    let cases = [
        ("ld.global.u32 %r1, [0];", 0),
        ("mov.u64 %d0, -4; st.u32 [%d0], 1;", 0),
        ("ld.u32 %r1, [%own+-4];", 0),
        ("ld.u32 %r1, [%own]; ld.u32 %r2, [%own+8];", 62),
        ("mad.wide.s32 %d0, %t, -4, %out; ld.u32 %r1, [%d0+40];", 11),
        ("mad.wide.u32 %d0, %t, 0x1000000, %out; ld.u32 %r1, [%d0];", 1),
        ("atom.add.u32 %r1, [%own+4], 1;", 63),
        ("red.add.u32 [%out+256], %t;", 0),
        // Strides that are known only at run time: rising, falling, and one that wraps around.
        ("mov.u32 %r1, %ntid.x; mad.wide.u32 %d0, %t, %r1, %out; ld.u32 %r1, [%d0];", 4),
        (
            "mov.u32 %r1, %ntid.y; mul.wide.s32 %d1, %r1, -4; cvt.u64.u32 %d0, %t;
            mad.lo.u64 %d0, %d0, %d1, %out; ld.u32 %r1, [%d0+80]; ld.u32 %r2, [%d0+40];",
            21,
        ),
        (
            "mov.u32 %r1, %ntid.x; cvt.u64.u32 %d1, %r1; shl.b64 %d1, %d1, 57; cvt.u64.u32 %d0, %t;
            mad.lo.u64 %d0, %d0, %d1, %out; ld.u32 %r1, [%out]; ld.u32 %r1, [%d0];",
            1,
        ),
        // In a loop that runs in step, and after threads have disagreed on data.
        (
            "mov.u32 %r1, %t; again: mad.wide.u32 %d0, %r1, 1, %out; st.u8 [%d0], 0;
            add.u32 %r1, %r1, 70; setp.lt.u32 %p0, %r1, 1000; @%p0 bra again;",
            46,
        ),
        (
            "ld.u32 %r1, [%own]; xor.b32 %r1, %r1, %t; setp.eq.u32 %p0, %r1, 9; @%p0 st.u32 [%own+256], 1;",
            9,
        ),
        ("shl.b32 %r1, %t, 2; st.shared.u32 [%r1], 1; st.shared.u32 [cells], 1;", 10),
        ("st.shared.u32 [cells+-4], 1;", 0),
        ("cvta.shared.u64 %d0, cells; ld.u32 %r1, [%d0+40];", 0),
        ("cvta.shared.u64 %d0, cells; ld.global.u32 %r1, [%d0];", 0),
        ("ld.shared.u32 %r1, [%out];", 0),
        (
            ".local .align 16 .u32 mine[4]; shl.b32 %r1, %t, 2; st.local.u32 [%r1], 1; st.local.u32 [mine], 1;",
            4,
        ),
        ("cvta.param.u64 %d0, buffer; st.u32 [%d0], 1;", 0),
        ("ld.param.u32 %r1, [buffer+8];", 0),
    ];
    for (body, thread) in cases {
        let fault = fault(".shared .u32 cells[10];", body);
        assert_eq!((fault.kind, fault.thread[0]), (IllegalAddress, thread), "{body}");
    }
}

#[test]
fn misaligned_accesses_fault() {
    let cases = [
        ("ld.u32 %r1, [%out+2];", 0),
        ("ld.u64 %d1, [%own];", 1),
        ("mov.u32 %r1, %ntid.y; mad.wide.u32 %d0, %t, %r1, %out; ld.u16 %r1, [%d0];", 1),
        ("ld.v4.u32 {%r1, %r2, %r3, %r4}, [%out+8];", 0),
        ("atom.add.u32 %r1, [%out+1], 1;", 0),
        ("st.shared.u16 [%t], 1; st.shared.u32 [cells], 1;", 1),
    ];
    for (body, thread) in cases {
        let fault = fault(".shared .u32 cells[64];", body);
        assert_eq!((fault.kind, fault.thread[0]), (Misaligned, thread), "{body}");
    }
}

#[test]
fn a_failed_assertion_says_what_it_can_read_of_its_message() {
    let declarations =
        ".extern .func __assertfail(.param .b64 condition, .param .b64 file, .param .b32 line,
        .param .b64 function, .param .b64 width);
        .global .b8 condition[4] = {97, 60, 98, 0}; .global .b8 file[4] = {107, 46, 99, 117};";
    for (condition, expected) in [("condition", "k.cu:12: `a<b`"), ("8", "k.cu:12: ``")] {
        let body = format!(
            "mov.u64 %d0, {condition}; mov.u64 %d1, file; setp.eq.u32 %p0, %t, 9;
            @%p0 call __assertfail, (%d0, %d1, 12, 0, 1);"
        );
        let fault = fault(declarations, &body);
        assert_eq!((fault.kind, fault.thread[0]), (Assert, 9));
        assert!(fault.to_string().ends_with(expected), "{fault}");
    }
}

#[test]
fn a_trap_stops_blocks_that_would_wait_for_ever() {
    let device = Device::new(1);
    let body = "setp.eq.u32 %p0, %i, 200; @%p0 trap;
        again: ld.volatile.u32 %r1, [%out]; setp.eq.u32 %p0, %r1, 0; @%p0 bra again;";
    let fault = device.start(&device.kernel("", body), 8, 32).fault();
    assert_eq!((fault.kind, fault.block[0], fault.thread[0]), (Trap, 6, 8));
}

#[test]
fn a_span_of_threads_may_cross_ranges_but_not_a_hole_or_a_read_only_range() {
    let device = Device::new(64);
    let (load, store) =
        (device.kernel("", "ld.u32 %r1, [%own];"), device.kernel("", "st.u32 [%own], 1;"));
    device.space.unmap(device.address(20), 8);
    assert_eq!(device.start(&load, 1, 64).fault().address, device.address(20));
    device.map(20, 2, Access::Read);
    device.start(&load, 1, 64).wait().unwrap();
    assert_eq!(device.start(&store, 1, 64).fault().address, device.address(20));
    assert_eq!(device.words()[20..22], [0, 0]);
}

#[test]
fn memory_of_another_address_space_is_out_of_reach() {
    let (ours, theirs) = (Device::new(1), Device::new(1));
    let kernel = ours.kernel("", "st.u32 [%out], 1;");
    assert_eq!(theirs.start(&kernel, 1, 1).fault().kind, IllegalAddress);
    assert_eq!(theirs.words(), [0]);
}

#[test]
fn unmapping_takes_memory_from_a_running_kernel() {
    let device = Device::new(1);
    let running =
        device.start(&device.kernel("", "again: red.add.u32 [%out], 1; bra again;"), 1, 1);
    wait_until(|| device.word(0).load(SeqCst) > 0);
    device.space.unmap(device.address(0), 4);
    let last = device.words();
    assert_eq!(running.fault().kind, IllegalAddress);
    assert_eq!(device.words(), last);
}

#[test]
fn ranges_that_overlap_or_wrap_are_not_mapped() {
    let device = Device::new(4);
    // SAFETY: no kernel runs in this space.
    let map = |start, len| unsafe { device.space.map(start, len, Access::Read) };
    assert!(matches!(map(device.address(3), 8), Err(MapError::Overlap { .. })));
    assert!(matches!(map(device.address(0) - 4, 5), Err(MapError::Overlap { .. })));
    assert!(matches!(map(u64::MAX - 3, 8), Err(MapError::Range { .. })));
    assert!(matches!(map(4096, 0), Err(MapError::Range { .. })));
}

#[test]
fn a_fault_names_its_source_line_where_there_is_one() {
    let declarations = ".file 1 \"main.py\"\n.file 2 \"helper.py\"
        .func helper() {\n.loc 2 30 1\nret;\n}\n.func wild() {\n.loc 2 41 5\nst.u32 [8], 1;\n}";
    let source = |body| fault(declarations, body).origin;
    assert_eq!(source(".loc 1 7 0\ncall helper;\ntrap;").as_deref(), Some("main.py:7"));
    assert_eq!(source(".loc 1 7 0\ncall wild;").as_deref(), Some("helper.py:41"));
    assert_eq!(source(".loc 1 0 0\ntrap;"), None);
}
