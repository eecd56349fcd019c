//! Linking. What comes out in place of a cubin is linked PTX, which the load calls take.

use std::ffi::{c_char, c_uint, c_void};

use gpupool_api::export::refuse;
use gpupool_api::jit_options::JitOptions;
use gpupool_api::*;
use gpupool_ptx::{Archive, LinkError, LinkInput, link_with_archives};
use parking_lot::Mutex;

use super::module::RawOptions;
use super::valid;
use crate::current;
use crate::driver::driver;
use crate::image::{self, Rejection, logged, parse_code, read_file};

const MAX_INPUTS: usize = 4096;

pub struct Link {
    /// The id of the context that it goes away with.
    pub context: usize,
    state: Mutex<State>,
}

struct State {
    options: JitOptions,
    /// Each input's name and text.
    inputs: Vec<(String, String)>,
    archives: Vec<Archive>,
    /// Every result stays valid until the link is destroyed.
    outputs: Vec<Vec<u8>>,
}

impl From<LinkError> for Rejection {
    fn from(error: LinkError) -> Self {
        let code = match &error {
            LinkError::NoInput => CudaError::INVALID_VALUE,
            LinkError::Parse { error, .. } => parse_code(error),
            LinkError::Unresolved { .. } => CudaError::NOT_FOUND,
            _ => CudaError::INVALID_PTX,
        };
        Self { code, cause: error.to_string() }
    }
}

pub unsafe fn cuLinkCreate_v2(
    count: c_uint,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
    handle: *mut CUlinkState,
) -> CudaResult<()> {
    let context = current::healthy()?;
    ffi::require(handle)?;
    // SAFETY: the caller's pointers. The options must outlive the link.
    unsafe {
        let state = State {
            options: JitOptions::read(count, options, values)?,
            inputs: Vec::new(),
            archives: Vec::new(),
            outputs: Vec::new(),
        };
        let link = Link { context: context.id, state: Mutex::new(state) };
        ffi::put(handle, CUlinkState(context.driver.links.add(link)))
    }
}

unsafe fn add(
    handle: CUlinkState,
    kind: CUjitInputType,
    data: &[u8],
    name: String,
    options: RawOptions,
) -> CudaResult<()> {
    let driver = driver()?;
    let link = driver.links.get(handle.0)?;
    let mut state = link.state.lock();
    valid(
        kind < CU_JIT_NUM_INPUT_TYPES
            && !data.is_empty()
            && data.len() <= gpupool_api::image::MAX_IMAGE_BYTES,
    )?;
    if kind == CU_JIT_INPUT_NVVM {
        return Err(refuse("on the software device, linking NVVM IR"));
    }
    if state.inputs.len() + state.archives.len() == MAX_INPUTS {
        return Err(refuse(&format!("a link of more than {MAX_INPUTS} inputs")));
    }
    let State { options: common, inputs, archives, .. } = &mut *state;
    let read = || {
        if kind == CU_JIT_INPUT_LIBRARY {
            archives.push(Archive::new(&name, data)?);
            return Ok(());
        }
        let text = image::ptx(data, driver.model().sm())?;
        gpupool_ptx::parse(&text)
            .map_err(|error| LinkError::Parse { input: name.clone(), error })?;
        inputs.push((name, text.into_owned()));
        Ok(())
    };
    // SAFETY: the caller's arrays, and the link's, which outlive it.
    unsafe { logged(&[common, &JitOptions::read(options.0, options.1, options.2)?], read) }
}

#[expect(clippy::too_many_arguments, reason = "NVIDIA's signature")]
pub unsafe fn cuLinkAddData_v2(
    handle: CUlinkState,
    kind: CUjitInputType,
    data: *mut c_void,
    size: usize,
    name: *const c_char,
    count: c_uint,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
) -> CudaResult<()> {
    driver()?;
    // SAFETY: the caller's pointers.
    unsafe {
        let name = ffi::text(name).unwrap_or(c"an unnamed input").to_string_lossy().into();
        add(handle, kind, ffi::slice(data.cast(), size)?, name, (count, options, values))
    }
}

pub unsafe fn cuLinkAddFile_v2(
    handle: CUlinkState,
    kind: CUjitInputType,
    path: *const c_char,
    count: c_uint,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
) -> CudaResult<()> {
    driver()?;
    // SAFETY: the caller's pointers.
    unsafe {
        let path = ffi::text(path)?;
        add(
            handle,
            kind,
            &read_file(path)?,
            path.to_string_lossy().into(),
            (count, options, values),
        )
    }
}

pub unsafe fn cuLinkComplete(
    handle: CUlinkState,
    image: *mut *mut c_void,
    size: *mut usize,
) -> CudaResult<()> {
    let (link, sm) = (driver()?.links.get(handle.0)?, driver()?.model().sm());
    let mut state = link.state.lock();
    let inputs: Vec<_> = state.inputs.iter().map(|(name, text)| LinkInput { name, text }).collect();
    // SAFETY: the caller's pointers, and the link's options, which outlive it.
    unsafe {
        let mut output =
            logged(&[&state.options], || Ok(link_with_archives(&inputs, &state.archives, sm)?))?
                .into_bytes();
        output.push(0);
        ffi::put(image, output.as_mut_ptr().cast())?;
        ffi::put_optional(size, output.len());
        state.outputs.push(output);
    }
    Ok(())
}

pub fn cuLinkDestroy(handle: CUlinkState) -> CudaResult<()> {
    driver()?.links.remove(handle.0).map(drop)
}
