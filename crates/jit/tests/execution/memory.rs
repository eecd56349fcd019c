//! State spaces and generic addresses.

use gpupool_jit::Launch;

use crate::harness::{Device, check};

#[test]
fn one_generic_access_reaches_every_space() {
    let declarations = ".shared .u32 cells[64]; .const .u32 fixed[2] = {5, 6};
        .global .u64 pointer = generic(fixed) + 4;";
    let body = ".local .u32 mine[2]; and.b32 %r1, %t, 3; st.local.u32 [mine+4], %t; st.global.u32 [%own], 7;
        mov.u64 %d0, %own;
        setp.eq.u32 %p0, %r1, 1; @%p0 cvta.local.u64 %d0, mine; @%p0 add.u64 %d0, %d0, 4;
        mov.u64 %d1, cells; mad.wide.u32 %d1, %t, 4, %d1; st.shared.u32 [%d1], 9;
        setp.eq.u32 %p0, %r1, 2; @%p0 cvta.shared.u64 %d0, %d1;
        setp.eq.u32 %p0, %r1, 3; @%p0 ld.global.u64 %d0, [pointer];
        ld.u32 %r9, [%d0];
        isspacep.global %p0, %d0; @%p0 add.u32 %r9, %r9, 100;
        isspacep.local %p0, %d0; @%p0 add.u32 %r9, %r9, 200;
        isspacep.const %p0, %d0; @%p0 add.u32 %r9, %r9, 400;
        isspacep.param %p0, %d0; @%p0 add.u32 %r9, %r9, 500;
        isspacep.shared %p0, %d0; @%p0 add.u32 %r9, %r9, 300;";
    check(declarations, body, 64, |t| [107, 200 + t, 309, 406][t as usize % 4]);
}

#[test]
fn local_arrays_are_private_and_outlast_a_barrier() {
    let body = ".local .align 16 .u32 mine[4]; add.u32 %r1, %t, 1000; st.local.v4.u32 [mine], {%t, %r1, 2, 3};
        bar.sync 0; and.b32 %r1, %t, 3; mov.u64 %d0, mine; mad.wide.u32 %d0, %r1, 4, %d0;
        ld.local.u32 %r9, [%d0];";
    check("", body, 100, |t| [t, t + 1000, 2, 3][t as usize % 4]);
}

#[test]
fn a_parameter_can_be_read_through_its_address() {
    let body =
        "mov.u64 %d0, buffer; ld.param.u64 %d1, [%d0]; cvta.param.u64 %d0, %d0; ld.u64 %d2, [%d0];
        isspacep.param %p0, %d0; setp.eq.and.u64 %p0, %d1, %out, %p0;
        setp.eq.and.u64 %p0, %d2, %out, %p0; selp.u32 %r9, 1, 0, %p0;";
    check("", body, 3, |_| 1);
}

#[test]
fn a_short_shared_address_wraps_with_its_offset() {
    let body =
        "mov.u32 %r7, cells; mad.lo.u32 %r8, %t, 4, %r7; st.shared.u32 [%r8], %t; bar.sync 0;
        mad.lo.s32 %r8, %t, -4, %r7; ld.shared.u32 %r9, [%r8+252];";
    check(".shared .u32 cells[64];", body, 64, |t| 63 - t);
}

#[test]
fn dynamic_shared_memory_follows_the_static() {
    let device = Device::new(40);
    let declarations = ".shared .u8 fixed[3]; .extern .shared .align 8 .u32 rest[];";
    let body = "st.shared.u8 [fixed], 9; mov.u32 %r7, rest; mad.lo.u32 %r8, %t, 4, %r7;
        mov.u32 %r1, %dynamic_smem_size; st.shared.u32 [%r8], %r1; bar.sync 0;
        ld.shared.u32 %r1, [%r8]; ld.shared.u8 %r2, [fixed]; add.u32 %r9, %r1, %r2; st.u32 [%own], %r9;";
    let kernel = device.kernel(declarations, body);
    let with =
        |bytes| Launch { dynamic_shared_bytes: bytes, ..Launch::new([1; 3], [40, 1, 1], &[]) };
    device.launch(&kernel, with(160)).wait().unwrap();
    assert_eq!(device.words(), [169; 40]);
    // It is rounded up to its alignment, and no further.
    device.launch(&kernel, with(153)).wait().unwrap();
    assert_eq!(device.launch(&kernel, with(152)).fault().thread, [38, 0, 0]);
}

#[test]
fn an_asynchronous_copy_fills_the_rest_with_zeros() {
    let declarations = ".shared .align 8 .u32 cells[18]; .global .align 8 .u32 ones[2] = {-1, -1};";
    let body =
        "mov.u32 %r7, cells; mad.lo.u32 %r8, %t, 8, %r7; st.shared.u64 [%r8], 0x0101010101010101;
        cp.async.ca.shared.global [%r8], [ones], 8, %t; cp.async.wait_all;
        ld.shared.u64 %d0, [%r8]; popc.b64 %r9, %d0;";
    check(declarations, body, 9, |t| 8 * t);
}

#[test]
fn a_load_from_one_address_sees_the_threads_own_store() {
    let body = "st.u32 [%own], 5; ld.u32 %r1, [%out+12]; setp.eq.u32 %p0, %t, 3; selp.u32 %r9, %r1, 5, %p0;";
    check("", body, 8, |_| 5);
}
