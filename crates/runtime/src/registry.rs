//! The kernels and variables that a program registers, by their addresses on the host.
//!
//! A framework registers tens of thousands as it starts, so registering only appends to a list. The index is built at
//! the first lookup, and a module reaches the driver when something in it is first used.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::{Arc, OnceLock};

use gpupool_api::*;
use parking_lot::{RwLock, RwLockWriteGuard};
use rustc_hash::FxHashMap;

use crate::context;
use crate::driver::driver;
use crate::error::Own;
use crate::image::Image;

type Handle = *mut *mut c_void;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Kernel,
    Variable,
    /// Registered by the address of a pointer to it, and known by its own address once that is set.
    Managed,
}

/// Its addresses are the program's, and valid while its module is registered.
#[derive(Clone, Copy)]
struct Symbol {
    kind: Kind,
    address: usize,
    name: usize,
}

struct Module {
    image: Arc<Image>,
    symbols: Vec<Symbol>,
    /// Where its managed variables turned out to be.
    resolved: Vec<Symbol>,
}

#[derive(Clone)]
struct Entry {
    symbol: Symbol,
    image: Arc<Image>,
    kernel: OnceLock<CUkernel>,
}

struct Registry {
    modules: BTreeMap<usize, Module>,
    last_handle: usize,
    /// `None` after any change.
    index: Option<FxHashMap<usize, Entry>>,
}

static REGISTRY: RwLock<Registry> =
    RwLock::new(Registry { modules: BTreeMap::new(), last_handle: 0, index: None });

fn change<T>(work: impl FnOnce(&mut Registry) -> T) -> T {
    let mut registry = REGISTRY.write();
    registry.index = None;
    work(&mut registry)
}

/// Several modules may register one address, as with a template's instance. Any of their copies serves.
fn look_up<T>(address: *const c_void, read: impl FnOnce(&Entry) -> T) -> Option<T> {
    let mut registry = REGISTRY.read();
    if registry.index.is_none() {
        drop(registry);
        let mut writable = REGISTRY.write();
        let Registry { modules, index, .. } = &mut *writable;
        let entries = modules.values().rev().flat_map(|module| {
            module.symbols.iter().chain(&module.resolved).map(|&symbol| {
                let image = module.image.clone();
                (symbol.address, Entry { symbol, image, kernel: OnceLock::new() })
            })
        });
        index.get_or_insert_with(|| entries.collect());
        registry = RwLockWriteGuard::downgrade(writable);
    }
    registry.index.as_ref()?.get(&address.addr()).map(read)
}

pub fn add_module(image: *mut c_void) -> Handle {
    let image = Arc::new(Image::new(image));
    change(|registry| {
        registry.last_handle += 1;
        let module = Module { image, symbols: Vec::new(), resolved: Vec::new() };
        registry.modules.insert(registry.last_handle, module);
        std::ptr::without_provenance_mut(registry.last_handle)
    })
}

/// The module's list is complete, and will not grow.
pub fn end_module(handle: Handle) {
    change(|registry| {
        registry.modules.get_mut(&handle.addr()).map(|it| it.symbols.shrink_to_fit())
    });
}

pub fn remove_module(handle: Handle) {
    if !context::is_forked() {
        change(|registry| registry.modules.remove(&handle.addr()));
    }
}

fn add(handle: Handle, kind: Kind, address: *const c_void, name: *const c_char) {
    let symbol =
        Symbol { kind, address: address.expose_provenance(), name: name.expose_provenance() };
    change(|registry| registry.modules.get_mut(&handle.addr()).map(|it| it.symbols.push(symbol)));
}

pub fn add_kernel(handle: Handle, stub: *const c_void, _: *const c_char, name: *const c_char) {
    add(handle, Kind::Kernel, stub, name);
}

pub fn add_variable(handle: Handle, shadow: *const c_void, _: *const c_char, name: *const c_char) {
    add(handle, Kind::Variable, shadow, name);
}

pub fn add_managed(handle: Handle, pointer: Handle, _: *const c_char, name: *const c_char) {
    add(handle, Kind::Managed, pointer.cast(), name);
}

/// Sets the pointers through which host code reaches a module's managed variables. Gives whether it could.
pub fn resolve_managed(handle: Handle) -> c_char {
    let code = context::with_context(&|| {
        let registry = REGISTRY.read();
        let module = registry.modules.get(&handle.addr()).ok_or(CudaError::INVALID_HANDLE)?;
        let image = module.image.clone();
        let managed = module.symbols.iter().filter(|symbol| symbol.kind == Kind::Managed);
        let mut symbols: Vec<_> = managed.copied().collect();
        drop(registry);
        for symbol in &mut symbols {
            let address = locate(&image, symbol)?.0;
            unsafe { ffi::put(with_exposed_provenance_mut(symbol.address), address) }?;
            symbol.address = address.addr();
        }
        change(|registry| registry.modules.get_mut(&handle.addr()).map(|it| it.resolved = symbols));
        Ok(())
    });
    if let Err(error) = CudaError::check(code) {
        // The caller does not look at the answer, and is about to use a null pointer.
        export::say_once(&format!("cannot set up this program's __managed__ variables: {error}"));
    }
    (code == 0).into()
}

fn locate(image: &Image, symbol: &Symbol) -> CudaResult<(*mut c_void, usize)> {
    let (library, name) = (image.library()?, with_exposed_provenance::<c_char>(symbol.name));
    let (mut address, mut bytes) = (null_mut::<c_void>(), 0_usize);
    let (to_address, to_bytes) = (&raw mut address, &raw mut bytes);
    unsafe {
        match symbol.kind {
            Kind::Kernel => Err(Own::InvalidSymbol.into()),
            Kind::Variable => {
                driver()?.cuLibraryGetGlobal(to_address.cast(), to_bytes, library, name)
            }
            Kind::Managed => {
                driver()?.cuLibraryGetManaged(to_address.cast(), to_bytes, library, name)
            }
        }
    }?;
    Ok((address, bytes))
}

/// A variable's address on the current device, and its size.
pub fn variable(shadow: *const c_void) -> CudaResult<(*mut c_void, usize)> {
    let entry = look_up(shadow, Entry::clone).ok_or(Own::InvalidSymbol)?;
    locate(&entry.image, &entry.symbol)
}

/// The kernel that a host function stands for, if it is a registered one.
pub fn kernel(stub: *const c_void) -> CudaResult<Option<CUkernel>> {
    let entry =
        match look_up(stub, |entry| entry.kernel.get().copied().ok_or_else(|| entry.clone())) {
            Some(Ok(kernel)) => return Ok(Some(kernel)),
            Some(Err(entry)) if entry.symbol.kind == Kind::Kernel => entry,
            Some(Err(_)) => return Err(Own::InvalidDeviceFunction.into()),
            None => return Ok(None),
        };
    let (mut kernel, name) = (CUkernel::NULL, with_exposed_provenance(entry.symbol.name));
    unsafe { driver()?.cuLibraryGetKernel(&raw mut kernel, entry.image.library()?, name) }?;
    // A kernel's attributes are set through whichever copy the index holds, so only that copy's is kept.
    look_up(stub, |now| Arc::ptr_eq(&now.image, &entry.image).then(|| now.kernel.set(kernel)));
    Ok(Some(kernel))
}
