//! What a driver supplies to kernels: `printf`, `malloc`, the grid barrier, and room on the stack.

use std::sync::{Arc, Mutex, OnceLock};

use gpupool_jit::FaultKind::{IllegalAddress, InvalidFree, NotCooperative, StackOverflow};
use gpupool_jit::{Failure, Heap, Launch, System};

use crate::harness::{Device, check, compile_error, fault, run};

const DECLARATIONS: &str = "
    .extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 arguments);
    .extern .func (.param .b64 address) malloc(.param .b64 size);
    .extern .func free(.param .b64 address);
    .extern .func (.param .b64 handle) cudaCGGetIntrinsicHandle(.param .b32 scope);
    .extern .func (.param .b32 error) cudaCGSynchronize(.param .b64 handle, .param .b32 flags);";

/// The words of the buffer from this one on are the heap.
const HEAP: usize = 256;
const HEAP_BYTES: u64 = 64 * 128;

struct Outcome {
    end: Result<(), Failure>,
    words: Vec<u32>,
    text: String,
}

fn run_with_system(declarations: &str, body: &str, threads: u32) -> Outcome {
    let device = Device::new(HEAP + usize::try_from(HEAP_BYTES).unwrap() / 4);
    let text = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&text);
    let system = Arc::new(System {
        print: Box::new(move |bytes| sink.lock().unwrap().extend_from_slice(bytes)),
        heap: OnceLock::from(Heap::new(device.address(HEAP), HEAP_BYTES)),
    });
    let kernel = device.kernel(&format!("{DECLARATIONS}{declarations}"), body);
    assert_eq!(kernel.allocates(), body.contains("malloc"));
    let launch = Launch { system: Some(&system), ..Launch::new([1; 3], [threads, 1, 1], &[]) };
    let end = device.launch(&kernel, launch).wait();
    let text = String::from_utf8(text.lock().unwrap().clone()).unwrap();
    Outcome { end, words: device.words(), text }
}

fn string(name: &str, text: &str) -> String {
    let bytes: Vec<_> = text.bytes().chain([0]).map(|byte| byte.to_string()).collect();
    format!(".global .b8 {name}[{}] = {{{}}};", bytes.len(), bytes.join(","))
}

/// Each argument is a type and a value. `%d9` is the address of the string `word`.
fn print(format: &str, arguments: &[(&str, &str)], threads: u32) -> Outcome {
    let (mut stores, mut end) = (String::new(), 0_usize);
    for (ty, value) in arguments {
        let size = if ty.ends_with("64") { 8 } else { 4 };
        end = end.next_multiple_of(size) + size;
        stores += &format!("st.local.{ty} [list+{}], {value};", end - size);
    }
    let body = format!(
        ".local .align 8 .b8 list[512]; mov.u64 %d9, word; {stores}
        cvta.local.u64 %d1, list; mov.u64 %d0, format;
        call (%r9), vprintf, (%d0, %d1); st.u32 [%own], %r9;"
    );
    run_with_system(&(string("format", format) + &string("word", "h%sé")), &body, threads)
}

#[test]
fn printf_follows_c() {
    let (int, long, real) = (|it| ("s32", it), |it| ("s64", it), |it| ("f64", it));
    type Argument<'a> = (&'a str, &'a str);
    let cases: &[(&str, &[Argument], &str)] = &[
        ("100%% plain", &[], "100% plain"),
        ("%d %lld %u", &[int("-5"), long("-5000000000"), int("-1")], "-5 -5000000000 4294967295"),
        ("%+05d|%-4i|% d|%.3d", &[int("42"); 4], "+0042|42  | 42|042"),
        ("%#x %X %#o %hx %hhd", &[int("0x1fffe"); 5], "0x1fffe 1FFFE 0377776 fffe -2"),
        ("%zu %lx", &[long("-1"); 2], "18446744073709551615 ffffffffffffffff"),
        ("%f %.2e %g %#G %a", &[real("1.5"); 5], "1.500000 1.50e+00 1.5 1.50000 0x1.8p+0"),
        ("%c%3c %5.1lf", &[int("65"), int("66"), real("0d7FF0000000000000")], "A  B   inf"),
        (
            "%*d|%*d|%.*d",
            &[int("3"), int("1"), int("-3"), int("2"), int("2"), int("3")],
            "  1|2  |03",
        ),
        ("%s|%4.2s|%s", &[long("%d9"), long("%d9"), long("0")], "h%sé|  h%|(null)"),
        ("%p", &[long("0xbeef")], "0xbeef"),
        ("%n %y %", &[], "%n %y %"),
    ];
    for &(format, arguments, expected) in cases {
        let Outcome { end, words, text } = print(format, arguments, 1);
        assert_eq!((end, &*text, words[0] as usize), (Ok(()), expected, arguments.len()));
    }
    let Outcome { text, words, .. } = print(&"%d".repeat(34), &[int("7"); 34], 1);
    assert_eq!((text, words[0]), ("7".repeat(32) + "%d%d", 32));
    assert_eq!(print("%99999999999999999999d", &[int("7")], 1).text.len(), 1 << 20);
}

#[test]
fn every_thread_prints_and_a_wild_string_faults() {
    let expected: String = (0..70).map(|thread| format!("<{thread}>")).collect();
    assert_eq!(print("<%d>", &[("s32", "%t")], 70).text, expected);
    let Err(Failure::Fault(fault)) = print("%s", &[("s64", "24")], 1).end else { panic!() };
    assert_eq!((fault.kind, fault.address), (IllegalAddress, 24));
    let null = "call (%r9), vprintf, (0, 0); st.u32 [%own], %r9;";
    assert_eq!(run_with_system("", null, 1).words[0], u32::MAX);
}

#[test]
fn malloc_hands_out_the_whole_heap_once_and_free_joins_it_again() {
    // 64 of the 80 threads get memory. Then the odd ones free theirs before the even ones.
    let body = "call (%d0), malloc, (100); setp.ne.u64 %p0, %d0, 0; mov.u32 %r9, -1;
        @%p0 st.v4.u32 [%d0+80], {%t, %t, %t, %t}; bar.sync 0; @%p0 ld.u32 %r9, [%d0+92];
        st.u32 [%own], %r9; and.b32 %r1, %t, 1; setp.eq.u32 %p1, %r1, 1;
        @%p1 call free, (%d0); bar.sync 0; @!%p1 call free, (%d0); bar.sync 0;
        setp.ne.u32 %p0, %t, 0; @%p0 exit;
        call (%d1), malloc, (8193); call (%d2), malloc, (-1); call (%d3), malloc, (8192);
        sub.u64 %d3, %d3, %out; st.v2.u64 [%out+512], {%d1, %d2}; st.u64 [%out+528], %d3;";
    let Outcome { end, words, .. } = run_with_system("", body, 80);
    end.unwrap();
    assert_eq!((0..).zip(&words[..80]).filter(|(thread, word)| thread == *word).count(), 64);
    assert_eq!(words[..80].iter().filter(|word| **word == u32::MAX).count(), 16);
    assert_eq!(words[128..134], [0, 0, 0, 0, 4 * u32::try_from(HEAP).unwrap(), 0]);
}

#[test]
fn freeing_twice_faults() {
    let body = "call (%d0), malloc, (1); call free, (%d0); call free, (%d0);";
    let end = run_with_system("", body, 1).end;
    assert!(matches!(&end, Err(Failure::Fault(fault)) if fault.kind == InvalidFree), "{end:?}");
}

#[test]
fn a_driver_function_with_another_signature_is_refused() {
    let error = compile_error(".extern .func malloc();", "call malloc;");
    assert!(error.to_string().contains("another signature"), "{error}");
}

const DEVICE_RUNTIME_BARRIER: &str =
    "call (%d5), cudaCGGetIntrinsicHandle, (1); call (%r5), cudaCGSynchronize, (%d5, 0);";

#[test]
fn a_cooperative_grid_moves_in_step_through_either_barrier() {
    let (blocks, threads) = (37, 40);
    // What the header of cooperative groups does.
    let inline = format!(
        "bar.sync 0; setp.ne.u32 %p1, %t, 0; @%p1 bra through;
        mov.u32 %r5, %envreg2; mov.u32 %r6, %envreg1; mov.b64 %d5, {{%r5, %r6}};
        setp.eq.u32 %p1, %b, 0; selp.u32 %r5, {}, 1, %p1; atom.add.release.gpu.u32 %r5, [%d5+4], %r5;
        poll: ld.acquire.gpu.u32 %r6, [%d5+4]; xor.b32 %r6, %r6, %r5; setp.ge.s32 %p1, %r6, 0;
        @%p1 bra poll; through: bar.sync 0;",
        0x8000_0001 - blocks
    );
    // Five times over, each thread takes the word that is a block and a thread further on.
    let count = blocks * threads;
    let body = format!(
        "add.u32 %r1, %i, {}; rem.u32 %r1, %r1, {count}; mad.wide.u32 %d1, %r1, 4, %out;
        mov.u32 %r9, %i; mov.u32 %r8, 5;
        again: st.u32 [%own], %r9; {DEVICE_RUNTIME_BARRIER} ld.u32 %r9, [%d1]; {inline}
        sub.u32 %r8, %r8, 1; setp.ne.u32 %p0, %r8, 0; @%p0 bra again; st.u32 [%own], %r9;",
        threads + 1
    );
    let device = Device::new(count as usize);
    let launch = Launch { cooperative: true, ..Launch::new([blocks, 1, 1], [threads, 1, 1], &[]) };
    device.launch(&device.kernel(DECLARATIONS, &body), launch).wait().unwrap();
    let expected = (0..count).map(|thread| (thread + 5 * (threads + 1)) % count);
    assert_eq!(device.words(), expected.collect::<Vec<_>>());
}

#[test]
fn another_grid_has_no_barrier() {
    check("", "mov.u32 %r1, %envreg1; mov.u32 %r2, %envreg2; or.b32 %r9, %r1, %r2;", 2, |_| 0);
    assert_eq!(fault(DECLARATIONS, DEVICE_RUNTIME_BARRIER).kind, NotCooperative);
}

#[test]
fn reserved_shared_memory_is_apart_from_the_kernels_own() {
    let body = "mov.u32 %r1, %reserved_smem_offset_1; mad.lo.u32 %r1, %t, 4, %r1;
        mov.u32 %r2, own; mad.lo.u32 %r2, %t, 4, %r2; st.shared.u32 [%r2], %t; st.shared.u32 [%r1], 0;
        bar.sync 0; ld.shared.u32 %r9, [%r2]; mov.u32 %r3, %total_smem_size; add.u32 %r9, %r9, %r3;";
    check(".shared .u32 own[256];", body, 72, |thread| thread + 1024);
}

#[test]
fn alloca_lasts_until_its_function_returns() {
    let callee = ".func greedy() { .reg .b64 p; alloca.u64 p, 40000; st.local.u32 [p], -1; ret; }";
    let body = "mad.wide.u32 %d0, %t, 4, 4; alloca.u64 %d1, %d0; st.local.u32 [%d1], %t;
        call greedy; call greedy;
        stacksave.u64 %d2; alloca.u64 %d3, 40000, 256; stackrestore.u64 %d2; alloca.u64 %d4, 40000, 256;
        st.local.u32 [%d4+39996], -1; sub.u64 %d3, %d3, %d4;
        cvta.local.u64 %d4, %d4; and.b64 %d4, %d4, 255; or.b64 %d3, %d3, %d4; cvt.u32.u64 %r1, %d3;
        ld.local.u32 %r9, [%d1]; add.u32 %r9, %r9, %r1;";
    check(callee, body, 50, |thread| thread);
    for size in ["65536", "-8"] {
        assert_eq!(fault("", &format!("alloca.u64 %d1, {size};")).kind, StackOverflow);
    }
}

#[test]
fn an_mbarrier_holds_each_phase_until_all_have_arrived() {
    let waits = [
        "mbarrier.test_wait.shared.b64 %p1, [word], %d1;",
        "and.b32 %r4, %r8, 1;
        mbarrier.try_wait.parity.shared::cta.b64 %p1, [word], %r4;",
    ];
    for wait in waits {
        // In each of three phases every thread adds to that phase's sum, and then reads it.
        let body = format!(
            "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [word], 71;
            @%p0 st.shared.v4.u32 [sums], {{0, 0, 0, 0}}; bar.sync 0; mov.u32 %r8, 0; mov.u32 %r9, 0;
            again: mov.u32 %r1, sums; mad.lo.u32 %r1, %r8, 4, %r1;
            @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [word], 140;
            red.shared.add.u32 [%r1], %t; cp.async.mbarrier.arrive.shared.b64 [word];
            mbarrier.arrive.shared.b64 %d1, [word]; mbarrier.complete_tx.shared.b64 [word], 2;
            poll: {wait} @!%p1 bra poll;
            ld.shared.u32 %r2, [%r1]; add.u32 %r9, %r9, %r2;
            add.u32 %r8, %r8, 1; setp.lt.u32 %p1, %r8, 3; @%p1 bra again;"
        );
        check(".shared .b64 word; .shared .align 16 .u32 sums[4];", &body, 70, |_| 3 * 69 * 35);
    }
    let dropping = "mbarrier.init.shared.b64 [word], 5; mbarrier.arrive_drop.shared.b64 _, [word], 2;
        mbarrier.arrive.shared.b64 _, [word], 3; mbarrier.arrive.noComplete.shared.b64 %d1, [word], 1;
        mbarrier.pending_count.b64 %r9, %d1;";
    check(".shared .b64 word;", dropping, 1, |_| 3);
}

#[test]
fn a_relaxed_vector_is_never_seen_half_written() {
    for (ty, [a, b]) in [("u32", ["%r5", "%r6"]), ("u64", ["%d5", "%d6"])] {
        // Both blocks store pairs of equal numbers to one place, and count the unequal ones there.
        let body = format!(
            "mov.u32 %r8, 0; mov.u32 %r9, 0;
            again: mad.lo.u32 %r1, %r8, 2, %b; cvt.{ty}.u32 {a}, %r1;
            st.relaxed.gpu.v2.{ty} [pair], {{{a}, {a}}}; ld.relaxed.gpu.v2.{ty} {{{a}, {b}}}, [pair];
            setp.ne.{ty} %p0, {a}, {b}; @%p0 add.u32 %r9, %r9, 1;
            add.u32 %r8, %r8, 1; setp.lt.u32 %p0, %r8, 100000; @%p0 bra again; st.u32 [%own], %r9;"
        );
        assert_eq!(run(".global .align 16 .b8 pair[16];", &body, 2, 1), [0, 0], "{ty}");
    }
}

#[test]
fn a_fault_does_not_overtake_what_its_thread_has_printed() {
    let body = "mov.u64 %d0, format; call (%r9), vprintf, (%d0, %d0);
        mul.wide.u32 %d1, %t, 4; st.global.u32 [%d1], %r9;";
    let Outcome { end, text, .. } = run_with_system(&string("format", "here "), body, 64);
    assert!(matches!(end, Err(Failure::Fault(fault)) if fault.kind == IllegalAddress));
    assert!(text.starts_with("here "), "{text:?}");
}
