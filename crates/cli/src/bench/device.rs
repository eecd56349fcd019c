//! The software device, used as any CUDA program would use it.

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::path::Path;
use std::ptr;

use gpupool_api::{CUcontext, CUfunction, CUmodule, CUstream, CudaResult, Driver};
use gpupool_node::Installation;

use crate::Failure;

pub struct Device {
    cuda: Driver,
    pub name: String,
}

/// A number, of which any bits are a valid value.
pub trait Element: Copy + Default {}
impl Element for u8 {}
impl Element for u32 {}
impl Element for f32 {}
impl Element for f64 {}

/// A C-contiguous array in device memory, which lasts as long as the process.
pub struct Array<T> {
    address: u64,
    shape: Vec<u64>,
    element: PhantomData<T>,
}

pub trait Argument {
    fn parameters(&self) -> Vec<u64>;
}

impl<T> Argument for Array<T> {
    /// The parameters that Numba makes of an array: two null pointers, the count and the size of
    /// its elements, its address, its shape and its strides.
    fn parameters(&self) -> Vec<u64> {
        let elements_from = |axis: usize| self.shape[axis..].iter().product::<u64>();
        let size = size_of::<T>() as u64;
        let strides = (1..=self.shape.len()).map(|axis| size * elements_from(axis));
        let head = [0, 0, elements_from(0), size, self.address];
        head.into_iter().chain(self.shape.iter().copied()).chain(strides).collect()
    }
}

fn attempt(what: &str, outcome: CudaResult<()>) -> Result<(), Failure> {
    Ok(outcome.map_err(|error| format!("cannot {what} on the software device: {error}"))?)
}

impl Device {
    pub fn open() -> Result<Self, Failure> {
        Self::load(&Installation::locate()?.software()?)
    }

    /// Through the software device's own library, or through the client's.
    pub fn load(path: &Path) -> Result<Self, Failure> {
        let (mut device, mut context, mut name) = (0, CUcontext::NULL, [0_u8; 256]);
        // SAFETY: the library is our own driver, and each pointer is to a live local of the type
        // and size that its call expects.
        let cuda = unsafe {
            let cuda = Driver::load(path)?;
            let started = (cuda.cuInit(0))
                .and_then(|()| cuda.cuDeviceGet(&raw mut device, 0))
                .and_then(|()| {
                    cuda.cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 255, device)
                })
                .and_then(|()| cuda.cuDevicePrimaryCtxRetain(&raw mut context, device))
                .and_then(|()| cuda.cuCtxSetCurrent(context));
            attempt("make a context", started)?;
            cuda
        };
        Ok(Self { cuda, name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned() })
    }

    /// Loads a module that has one kernel.
    pub fn kernel(&self, ptx: &str) -> Result<CUfunction, Failure> {
        let name = ptx.split_once(".entry ").and_then(|(_, rest)| rest.split_once('('));
        let name = CString::new(name.ok_or("the PTX has no kernel")?.0)?;
        let (ptx, mut module, mut kernel) = (CString::new(ptx)?, CUmodule::NULL, CUfunction::NULL);
        // SAFETY: both strings end in NUL, and the other pointers are to live locals.
        let loaded = unsafe {
            (self.cuda.cuModuleLoadData(&raw mut module, ptx.as_ptr().cast())).and_then(|()| {
                self.cuda.cuModuleGetFunction(&raw mut kernel, module, name.as_ptr())
            })
        };
        attempt("load a kernel", loaded).map(|()| kernel)
    }

    /// Makes a kernel's machine code now, and not at its first launch.
    pub fn compile(&self, kernel: CUfunction) -> Result<(), Failure> {
        // SAFETY: the call takes no pointer.
        attempt("compile a kernel", unsafe { self.cuda.cuFuncLoad(kernel) })
    }

    pub fn upload<T: Element>(&self, values: &[T], shape: &[u64]) -> Result<Array<T>, Failure> {
        let (mut address, bytes) = (0, size_of_val(values));
        // SAFETY: `address` is a live local, and `values` has that many bytes.
        let copied = unsafe {
            (self.cuda.cuMemAlloc_v2(&raw mut address, bytes))
                .and_then(|()| self.cuda.cuMemcpyHtoD_v2(address, values.as_ptr().cast(), bytes))
        };
        attempt("fill an array", copied).map(|()| Array {
            address,
            shape: shape.to_vec(),
            element: PhantomData,
        })
    }

    pub fn download<T: Element>(&self, array: &Array<T>) -> Result<Vec<T>, Failure> {
        let mut values = vec![T::default(); array.shape.iter().product::<u64>().try_into()?];
        let bytes = size_of_val(&values[..]);
        // SAFETY: `values` has that many bytes.
        let copied =
            unsafe { self.cuda.cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), array.address, bytes) };
        attempt("read an array", copied).map(|()| values)
    }

    /// Launches a Numba kernel so many times, and waits.
    ///
    /// # Safety
    /// The kernel's parameters must be those of `arrays`.
    pub unsafe fn run(
        &self,
        kernel: CUfunction,
        [[columns, rows], [width, height]]: [[u32; 2]; 2],
        arrays: &[&dyn Argument],
        repeats: u32,
    ) -> Result<(), Failure> {
        let mut words: Vec<_> = arrays.iter().flat_map(|array| array.parameters()).collect();
        let mut pointers: Vec<_> =
            words.iter_mut().map(|word| ptr::from_mut(word).cast()).collect();
        let (cuda, pointers) = (&self.cuda, pointers.as_mut_ptr());
        let (stream, extra) = (CUstream::NULL, ptr::null_mut());
        // SAFETY: there is a pointer to a live word for each parameter.
        let ran = unsafe {
            let launch = |_| {
                cuda.cuLaunchKernel(
                    kernel, columns, rows, 1, width, height, 1, 0, stream, pointers, extra,
                )
            };
            (0..repeats).try_for_each(launch).and_then(|()| cuda.cuCtxSynchronize())
        };
        attempt("run a kernel", ran)
    }
}
