//! A kernel that only takes time, for benchmarks whose device must not compete for the cores.

use std::ffi::CStr;

pub const NAME: &CStr = c"last";
/// Lasts as long as its first parameter says. A GPU may sleep twice as long as it is asked to, so
/// each sleep is for half of what is left. The padding gives the launch a library kernel's size.
pub const PTX: &CStr = c"
.version 7.0
.target sm_70
.address_size 64
.visible .entry last(.param .u64 nanos, .param .align 8 .b8 padding[248])
{
    .reg .pred %over, %short;
    .reg .u32 %nap;
    .reg .s64 %end, %now, %left, %half;
    ld.param.u64 %left, [nanos];
    mov.u64 %now, %globaltimer;
    add.s64 %end, %now, %left;
again:
    shr.s64 %half, %left, 1;
    setp.lt.s64 %short, %left, 4096;
    selp.s64 %half, %left, %half, %short;
    min.s64 %half, %half, 1000000;
    cvt.u32.u64 %nap, %half;
    nanosleep.u32 %nap;
    mov.u64 %now, %globaltimer;
    sub.s64 %left, %end, %now;
    setp.le.s64 %over, %left, 0;
    @!%over bra again;
    ret;
}
";
pub const PADDING: [u64; 31] = [0; 31];
