//! The kernel that copies or fills an array of any strides.

use std::ffi::CString;
use std::fmt::Write;

use gpupool_api::{CUfunction, CUmodule, CUstream};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::walk::{Loop, Walk};
use crate::device::{Context, cuda};
use crate::layout::MOST_AXES;
use crate::wait;

const THREADS: u32 = 256;
const MOST_BLOCKS: u32 = 4096;
/// The bytes that a thread moves at a time. There is a kernel for each.
const UNITS: [i64; 4] = [8, 4, 2, 1];
/// A run of units is one more loop.
const LOOPS: usize = MOST_AXES + 1;

/// The kernels' one parameter.
#[repr(C)]
struct Job {
    target: u64,
    /// 0 to store `value` instead.
    source: u64,
    value: u64,
    units: i64,
    /// Length and both strides, from the innermost. A length of 0 ends them.
    loops: [[i64; 3]; LOOPS],
}

fn entry(unit: i64) -> String {
    let (bytes, bits) = (size_of::<Job>(), unit * 8);
    let mut loops = String::new();
    for level in 0..LOOPS {
        let [len, to, from] =
            [0, 1, 2].map(|field| std::mem::offset_of!(Job, loops) + (level * 3 + field) * 8);
        _ = write!(
            loops,
            "
    ld.param.u64 %len, [job+{len}]; setp.eq.u64 %test, %len, 0; @%test bra MOVE;
    rem.u64 %place, %rest, %len; div.u64 %rest, %rest, %len;
    ld.param.u64 %stride, [job+{to}]; mad.lo.u64 %to, %place, %stride, %to;
    ld.param.u64 %stride, [job+{from}]; mad.lo.u64 %from, %place, %stride, %from;"
        );
    }
    format!(
        "
.visible .entry gpupool_move{unit}(.param .align 8 .b8 job[{bytes}])
{{
    .reg .pred %test, %copies;
    .reg .u32 %block, %blocks, %thread;
    .reg .u64 %index, %step, %units, %rest, %len, %place, %stride, %to, %from, %value;
    mov.u32 %block, %ctaid.x; mov.u32 %blocks, %nctaid.x; mov.u32 %thread, %tid.x;
    mad.lo.u32 %thread, %block, {THREADS}, %thread; cvt.u64.u32 %index, %thread;
    mul.wide.u32 %step, %blocks, {THREADS};
    ld.param.u64 %value, [job+16]; ld.param.u64 %units, [job+24];
NEXT:
    setp.ge.u64 %test, %index, %units; @%test bra DONE;
    ld.param.u64 %to, [job]; ld.param.u64 %from, [job+8];
    setp.ne.u64 %copies, %from, 0; mov.u64 %rest, %index;{loops}
MOVE:
    @%copies ld.global.u{bits} %value, [%from];
    st.global.u{bits} [%to], %value;
    add.u64 %index, %index, %step; bra NEXT;
DONE:
    ret;
}}
"
    )
}

/// A context's kernels, in the order of [`UNITS`]. They are loaded once and never unloaded.
fn functions(py: Python<'_>, context: Context) -> PyResult<[CUfunction; 4]> {
    static LOADED: Mutex<Vec<(Context, [CUfunction; 4])>> = Mutex::new(Vec::new());
    if let Some((_, functions)) = LOADED.lock().iter().find(|(known, _)| *known == context) {
        return Ok(*functions);
    }
    wait::interruptible(py, move || {
        let ptx = CString::new(format!(
            ".version 7.0\n.target sm_70\n.address_size 64\n{}",
            UNITS.map(entry).concat()
        ))?;
        let (_current, mut module, mut functions) =
            (context.enter()?, CUmodule::NULL, [CUfunction::NULL; 4]);
        cuda!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
        for (function, unit) in functions.iter_mut().zip(UNITS) {
            let name = CString::new(format!("gpupool_move{unit}"))?;
            cuda!(cuModuleGetFunction(function, module, name.as_ptr()))?;
        }
        LOADED.lock().push((context, functions));
        Ok(functions)
    })
}

/// One launch.
pub struct Move {
    function: CUfunction,
    job: Job,
}

impl Move {
    pub fn copy(py: Python<'_>, context: Context, walk: &Walk) -> PyResult<Self> {
        let strides =
            walk.loops.iter().fold(walk.run, |bits, each| bits | each.target | each.source);
        let bits = strides | (walk.target | walk.source).cast_signed();
        Self::new(py, context, walk, 1 << bits.trailing_zeros().min(3))
    }

    /// Stores the low `unit` bytes of `value` all over the walk's target.
    pub fn fill(
        py: Python<'_>,
        context: Context,
        walk: &Walk,
        unit: i64,
        value: u64,
    ) -> PyResult<Self> {
        let mut launch = Self::new(py, context, walk, unit)?;
        (launch.job.source, launch.job.value) = (0, value);
        Ok(launch)
    }

    fn new(py: Python<'_>, context: Context, walk: &Walk, unit: i64) -> PyResult<Self> {
        let mut job = Job {
            target: walk.target,
            source: walk.source,
            value: 0,
            units: 1,
            loops: [[0; 3]; LOOPS],
        };
        let run = Loop { len: walk.run / unit, target: unit, source: unit };
        let loops = std::iter::once(&run).chain(&walk.loops).filter(|each| each.len > 1);
        for (place, each) in job.loops.iter_mut().zip(loops) {
            *place = [each.len, each.target, each.source];
            job.units *= each.len;
        }
        Ok(Self { function: functions(py, context)?[3 - unit.trailing_zeros() as usize], job })
    }

    /// The stream's context is current.
    pub fn launch(&self, stream: CUstream) -> PyResult<()> {
        let blocks = u32::try_from(self.job.units)
            .map_or(MOST_BLOCKS, |units| units.div_ceil(THREADS).min(MOST_BLOCKS));
        let (mut job, extra) = ((&raw const self.job).cast_mut().cast(), std::ptr::null_mut());
        cuda!(cuLaunchKernel(
            self.function,
            blocks,
            1,
            1,
            THREADS,
            1,
            1,
            0,
            stream,
            &mut job,
            extra
        ))
    }
}
