//! The way to the software driver: queueing a job, and reaching memory from it.

#[path = "../../softgpu/src/routine/interface.rs"]
mod interface;

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use gpupool_api::export::say;
use gpupool_api::{CUresult, CUstream, CudaError};
use gpupool_math::{Scalar, local};
use half::f16;
use num_complex::Complex64;

pub use self::interface::Reach;
use self::interface::{Door, Queue, Routine};
use crate::array::{Kind, Layout};
use crate::{Failure, Outcome};

/// A graph may run it any number of times.
pub type Job = Box<dyn Fn(&Memory) -> Outcome<()> + Send + Sync>;

/// What a running job has of its context.
pub struct Memory(Door);

// SAFETY: the driver's side of a door may be called from any thread.
unsafe impl Sync for Memory {}

/// Alpha or beta.
#[derive(Clone, Copy)]
pub struct Factor(pub Scalar, pub Kind);

impl Memory {
    /// Keeps some bytes in place until the job ends, or faults the context.
    pub fn reach(&self, reach: Reach) -> Outcome<()> {
        // SAFETY: the door is open while the job runs, which is as long as `self` lives.
        let code = unsafe { (self.0.reach)(self.0.state, &reach) };
        CudaError::check(code).map_err(|_| gpupool_math::Kind::Failed.into())
    }

    /// Fails once the context has, so that a long job can be cancelled.
    pub fn check(&self) -> Outcome<()> {
        self.reach(Reach { start: 0, len: 0, alignment: 1, is_written: false, is_dense: false })
    }
}

impl Factor {
    pub fn get(self, memory: &Memory) -> Outcome<Complex64> {
        let bytes = match self.0 {
            Scalar::Host(bits) => bits.to_le_bytes(),
            Scalar::Device(at) => {
                return Ok(Layout::vector(at.0, self.1, 1, 1)?.readable(memory)?.read_complex()?[0]);
            }
        };
        let single = |index: usize| f64::from(f32::from_le_bytes(bytes.as_chunks().0[index]));
        let double = |index: usize| f64::from_le_bytes(bytes.as_chunks().0[index]);
        Ok(match self.1 {
            Kind::F16 => f16::from_le_bytes(bytes.as_chunks().0[0]).to_f64().into(),
            Kind::F32 => single(0).into(),
            Kind::F64 => double(0).into(),
            Kind::C32 => Complex64::new(single(0), single(1)),
            Kind::C64 => Complex64::new(double(0), double(1)),
            Kind::I32 => f64::from(i32::from_le_bytes(bytes.as_chunks().0[0])).into(),
            kind => return Err(crate::lacks(format!("factors of type {kind:?}"))),
        })
    }
}

pub fn entry() -> Outcome<Queue> {
    static ENTRY: LazyLock<Option<Queue>> = LazyLock::new(|| {
        let address = local::driver().ok()?.symbol("gpupoolSoftQueue")?;
        // SAFETY: the driver is built and installed with this library, and defines it so.
        Some(unsafe { std::mem::transmute::<*const (), Queue>(address) })
    });
    let why = "this library works only with the software device's driver";
    ENTRY.ok_or_else(|| Failure::new(gpupool_math::Kind::Uninitialised, why))
}

pub fn queue(stream: CUstream, name: &'static str, job: Job) -> Outcome<()> {
    unsafe extern "C" fn run(data: *mut c_void, door: Door) -> CUresult {
        // SAFETY: what `queue` boxed, and the driver has not released it.
        let (name, job) = unsafe { &*data.cast::<(&str, Job)>() };
        match catch_unwind(AssertUnwindSafe(|| job(&Memory(door)))) {
            Ok(Ok(())) => 0,
            Ok(Err(Failure { kind, why })) => {
                why.iter().for_each(|why| say(&format!("{name}: {why}")));
                match kind {
                    gpupool_math::Kind::OutOfMemory => CudaError::LAUNCH_OUT_OF_RESOURCES.code(),
                    gpupool_math::Kind::Unsupported => CudaError::NOT_SUPPORTED.code(),
                    _ => CudaError::LAUNCH_FAILED.code(),
                }
            }
            Err(_) => CudaError::UNKNOWN.code(),
        }
    }
    unsafe extern "C" fn release(data: *mut c_void) {
        // SAFETY: the same, and the driver releases it once.
        drop(unsafe { Box::from_raw(data.cast::<(&str, Job)>()) });
    }
    let (entry, data) = (entry()?, Box::into_raw(Box::new((name, job))).cast());
    let routine = Routine { name: name.as_ptr(), name_len: name.len(), data, run, release };
    // SAFETY: the name is static, and the job may run on any thread.
    Ok(CudaError::check(unsafe { entry(stream, routine) })?)
}
