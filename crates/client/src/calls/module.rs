//! Modules and libraries.

use std::ffi::{c_char, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use gpupool_api::jit_options::JitOptions;
use gpupool_api::*;
use gpupool_wire::session::Id;
use gpupool_wire::session::question::{Compiled, Kind, Load, Unload};

use crate::context::Context;
use crate::forward;
use crate::handles::{handle, id, mint};
use crate::library::Library;
use crate::memory::{Home, Origin, Region};
use crate::session::session;

/// Gives the caller its logs, and then the outcome.
pub(super) unsafe fn conclude(compiled: &Compiled, options: &JitOptions) -> CudaResult<()> {
    unsafe { options.report(&compiled.info_log, &compiled.error_log, compiled.milliseconds) };
    CudaError::check(compiled.status)
}

unsafe fn load(kind: Kind, image: &[u8], options: JitOptions) -> CudaResult<usize> {
    let (session, object) = (session()?, mint());
    let context = (kind == Kind::Module).then(|| session.contexts.working()).transpose()?;
    let question = |image| Load {
        object,
        context: context.as_ref().map(|context| context.id),
        image,
        settings: options.settings.clone(),
    };
    let part = session.current_part();
    let attempt = || {
        let compiled = part.ask_with_image(image, question)?;
        unsafe { conclude(&compiled, &options) }.inspect_err(|&code| {
            options.explain(code, &String::from_utf8_lossy(&compiled.error_log));
        })
    };
    context.as_ref().map_or_else(attempt, |context| {
        session.with_room(Home::Device(context.ordinal), attempt)
    })?;
    if let Some(context) = context {
        session.code.owners.lock().insert(object, context);
    } else if session.only_part().is_none() {
        session
            .code
            .libraries
            .insert(object, Library::new(part, image, options.settings.clone()).into());
    }
    Ok(handle(object))
}

fn unload(object: Id, kind: Kind) -> CudaResult<()> {
    let session = session()?;
    let context = session.code.owner(object).map(|context| context.id);
    session.quiesce(|stream| kind == Kind::Library || Some(stream.context.id) == context)?;
    for part in session.parts_with(object) {
        let gone = part.ask(Unload { object, kind })?;
        session.code.forget_objects(&gone);
        part.globals.remove_where(
            |region| matches!(region.origin, Origin::Global { owner } if gone.contains(&owner)),
        );
    }
    session.release_variables(object);
    _ = session.code.libraries.remove(object);
    Ok(())
}

pub unsafe fn cuModuleLoad(module: *mut CUmodule, path: *const c_char) -> CudaResult<()> {
    ffi::require(module)?;
    unsafe {
        ffi::put(
            module,
            CUmodule(load(
                Kind::Module,
                &image::read_whole(ffi::text(path)?)?,
                JitOptions::default(),
            )?),
        )
    }
}

pub unsafe fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) -> CudaResult<()> {
    unsafe { cuModuleLoadDataEx(module, image, 0, null_mut(), null_mut()) }
}

pub unsafe fn cuModuleLoadDataEx(
    module: *mut CUmodule,
    image: *const c_void,
    count: c_uint,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
) -> CudaResult<()> {
    ffi::require(module)?;
    unsafe {
        let loaded =
            load(Kind::Module, image::bytes(image)?, JitOptions::read(count, options, values)?)?;
        ffi::put(module, CUmodule(loaded))
    }
}

pub unsafe fn cuModuleUnload(module: CUmodule) -> CudaResult<()> {
    unload(id(module.0), Kind::Module)
}

/// Both library options are hints about host memory, which the worker does not share.
unsafe fn check_library_options(options: *mut CUlibraryOption, count: c_uint) -> CudaResult<()> {
    super::valid(
        unsafe { ffi::slice(options, count as usize) }?
            .iter()
            .all(|&option| option < CU_LIBRARY_NUM_OPTIONS),
    )
}

pub unsafe fn cuLibraryLoadData(
    library: *mut CUlibrary,
    image: *const c_void,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
    count: c_uint,
    library_options: *mut CUlibraryOption,
    _library_values: *mut *mut c_void,
    library_count: c_uint,
) -> CudaResult<()> {
    unsafe {
        ffi::require(library).and(check_library_options(library_options, library_count))?;
        let loaded =
            load(Kind::Library, image::bytes(image)?, JitOptions::read(count, options, values)?)?;
        ffi::put(library, CUlibrary(loaded))
    }
}

pub unsafe fn cuLibraryLoadFromFile(
    library: *mut CUlibrary,
    path: *const c_char,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
    count: c_uint,
    library_options: *mut CUlibraryOption,
    _library_values: *mut *mut c_void,
    library_count: c_uint,
) -> CudaResult<()> {
    unsafe {
        ffi::require(library).and(check_library_options(library_options, library_count))?;
        let loaded = load(
            Kind::Library,
            &image::read_whole(ffi::text(path)?)?,
            JitOptions::read(count, options, values)?,
        )?;
        ffi::put(library, CUlibrary(loaded))
    }
}

pub unsafe fn cuLibraryUnload(library: CUlibrary) -> CudaResult<()> {
    unload(id(library.0), Kind::Library)
}

fn note_global(owner: Id, address: u64, bytes: usize, context: Arc<Context>) -> CudaResult<()> {
    let (globals, home) = (&context.part.globals, Home::Device(context.ordinal));
    let region = Region::new(address, bytes, home, Some(context), Origin::Global { owner });
    if session()?.memory.regions.overlap(region.range()) {
        export::say(&format!(
            "the driver put a variable at {address:#x}, where this process has registered memory"
        ));
        return Err(CudaError::ALREADY_MAPPED);
    }
    globals.insert_if_free(region);
    Ok(())
}

/// Looks a variable up, and notes its address so that copies know where it is.
unsafe fn global(
    owner: Id,
    address: *mut CUdeviceptr,
    bytes: *mut usize,
    name: *const c_char,
    find: impl FnOnce(*mut CUdeviceptr, *mut usize) -> CudaResult<()>,
) -> CudaResult<()> {
    let session = session()?;
    let (mut found, mut size) = (0, 0);
    find(&raw mut found, &raw mut size)?;
    let context = session.code.owner(owner).map_or_else(|| session.contexts.current(), Ok)?;
    if size > 0 && context.part.globals.containing(found).is_none() {
        match session.managed_variable(owner, unsafe { ffi::text(name) }?, &context)? {
            Some((here, _)) => found = here,
            None => note_global(owner, found, size, context)?,
        }
    }
    unsafe {
        ffi::put_optional(address, found);
        ffi::put_optional(bytes, size);
    }
    Ok(())
}

pub unsafe fn cuModuleGetGlobal_v2(
    address: *mut CUdeviceptr,
    bytes: *mut usize,
    module: CUmodule,
    name: *const c_char,
) -> CudaResult<()> {
    unsafe {
        global(id(module.0), address, bytes, name, |address, bytes| {
            forward::cuModuleGetGlobal_v2(address, bytes, module, name)
        })
    }
}

pub unsafe fn cuLibraryGetGlobal(
    address: *mut CUdeviceptr,
    bytes: *mut usize,
    library: CUlibrary,
    name: *const c_char,
) -> CudaResult<()> {
    unsafe {
        global(id(library.0), address, bytes, name, |address, bytes| {
            forward::cuLibraryGetGlobal(address, bytes, library, name)
        })
    }
}
