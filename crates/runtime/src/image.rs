//! A registered image, which the driver is given when something in it is first used.

use std::ffi::c_void;
use std::ptr::{null, null_mut, with_exposed_provenance};

use gpupool_api::*;
use parking_lot::Mutex;

use crate::context;
use crate::driver::driver;

/// What nvcc puts around a fatbin.
#[derive(Clone, Copy)]
#[repr(C)]
struct Wrapper {
    magic: u32,
    version: u32,
    fatbin: *const c_void,
    /// In [`LINKED`], the fatbins that went into it, up to a null.
    inputs: *const *const c_void,
}

/// The wrapper's version for separately compiled code (`-rdc=true`).
const LINKED: u32 = 2;

/// Unloading waits for the device, and most images go only as the program exits. So it is left to the next load.
static RETIRED: Mutex<Vec<CUlibrary>> = Mutex::new(Vec::new());

pub struct Image {
    wrapper: usize,
    library: Mutex<Option<CUlibrary>>,
}

impl Image {
    pub fn new(wrapper: *const c_void) -> Self {
        Self { wrapper: wrapper.expose_provenance(), library: Mutex::default() }
    }

    pub fn library(&self) -> CudaResult<CUlibrary> {
        let mut loaded = self.library.lock();
        if let Some(library) = *loaded {
            return Ok(library);
        }
        let retired = std::mem::take(&mut *RETIRED.lock());
        for library in retired {
            _ = unsafe { driver()?.cuLibraryUnload(library) };
        }
        let address = with_exposed_provenance::<c_void>(self.wrapper);
        let wrapper: Wrapper = unsafe { ffi::get(address.cast()) }?;
        // What nvcc linked holds no PTX, so the inputs, which do, are linked again. That is for one architecture.
        let relinks = wrapper.version == LINKED && !wrapper.inputs.is_null() && are_alike()?;
        let relinked = relinks.then(|| unsafe { link(wrapper.inputs) }.ok()).flatten();
        Ok(*loaded.insert(relinked.map_or_else(|| unsafe { load(address) }, Ok)?))
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        if let Some(library) = *self.library.get_mut() {
            RETIRED.lock().push(library);
        }
    }
}

/// Whether every device has the same compute capability.
fn are_alike() -> CudaResult<bool> {
    let capability = |device| {
        let (mut major, mut minor) = (0, 0);
        unsafe { driver()?.cuDeviceComputeCapability(&raw mut major, &raw mut minor, device) }?;
        CudaResult::Ok((major, minor))
    };
    Ok((1..context::device_count()?).all(|device| capability(device) == capability(0)))
}

unsafe fn load(image: *const c_void) -> CudaResult<CUlibrary> {
    let mut library = CUlibrary::NULL;
    let (options, values) = (null_mut(), null_mut());
    unsafe {
        driver()?.cuLibraryLoadData(&raw mut library, image, options, values, 0, options, values, 0)
    }?;
    Ok(library)
}

unsafe fn link(inputs: *const *const c_void) -> CudaResult<CUlibrary> {
    let (driver, mut state, mut linked) = (driver()?, CUlinkState::NULL, null_mut());
    let (options, values) = (null_mut(), null_mut());
    unsafe {
        driver.cuLinkCreate_v2(0, options, values, &raw mut state)?;
        let add = |input| {
            let (kind, bytes) = (CU_JIT_INPUT_FATBINARY, image::bytes(input)?);
            let (data, size) = (bytes.as_ptr().cast_mut().cast(), bytes.len());
            driver.cuLinkAddData_v2(state, kind, data, size, null(), 0, options, values)
        };
        let library = (0..)
            .map(|index| inputs.add(index).read())
            .take_while(|input| !input.is_null())
            .try_for_each(add)
            .and_then(|()| driver.cuLinkComplete(state, &raw mut linked, null_mut()))
            .and_then(|()| load(linked));
        _ = driver.cuLinkDestroy(state);
        library
    }
}
