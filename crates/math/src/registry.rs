//! The handles and descriptors of this process. They are numbers that are counted up, so a stale one is never found.

use std::any::Any;
use std::sync::LazyLock;

use gpupool_api::{CUstream, ffi};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::*;

#[derive(Default)]
struct Registry {
    objects: FxHashMap<usize, Box<dyn Any + Send>>,
    made: usize,
}

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

/// No process has memory here, so a real library that is handed one of ours faults and cannot go on with it.
const FIRST: usize = 1 << 62;

fn unknown(handle: usize) -> Failure {
    match handle {
        0 => Failure::invalid("a handle or descriptor is null"),
        _ => Failure::invalid("a handle or descriptor is of the wrong type, or has been destroyed"),
    }
}

/// # Safety
/// `target` is null or writable.
pub unsafe fn create(target: *mut usize, object: impl Any + Send) -> Outcome<()> {
    ffi::require(target)?;
    let mut registry = REGISTRY.lock();
    registry.made += 1;
    let handle = FIRST + 16 * registry.made;
    registry.objects.insert(handle, Box::new(object));
    // SAFETY: the caller's pointer.
    Ok(unsafe { ffi::put(target, handle) }?)
}

/// `work` must not use the registry.
pub fn with<T: Any, R>(handle: usize, work: impl FnOnce(&mut T) -> R) -> Outcome<R> {
    let mut registry = REGISTRY.lock();
    let object = registry.objects.get_mut(&handle).and_then(|object| object.downcast_mut());
    object.map(work).ok_or_else(|| unknown(handle))
}

/// As in NVIDIA's libraries, destroying nothing is no error.
pub fn destroy<T: Any>(handle: usize) -> Outcome<()> {
    if handle != 0 {
        with::<T, _>(handle, |_| ())?;
        REGISTRY.lock().objects.remove(&handle);
    }
    Ok(())
}

/// A copy of what a C argument stands for.
pub trait Find: Sized {
    /// # Safety
    /// Where the argument is a real pointer, it is null or readable.
    unsafe fn find(raw: usize) -> Outcome<Self>;
}

pub fn copy<T: Any + Clone>(handle: usize) -> Outcome<T> {
    with(handle, |object: &mut T| object.clone())
}

macro_rules! found {
    ($($type:ty: $raw:ident => $body:expr;)*) => {$(
        impl Find for $type {
            unsafe fn find($raw: usize) -> Outcome<Self> {
                $body
            }
        }
    )*};
}

found! {
    Blas: raw => copy(raw).map_err(|it| Failure { kind: Kind::Uninitialised, ..it });
    // A cuBLAS handle is documented to serve as one of cuBLASLt.
    Lt: raw => copy::<Blas>(raw).map(|_| Lt).or_else(|_| copy(raw));
    Dnn: raw => copy(raw);
    Layout: raw => copy(raw);
    MatmulDesc: raw => copy(raw);
    Tensor: raw => copy(raw);
    graph::Plan: raw => local::plan(raw);
    Stream: raw => Ok(Self(CUstream(raw)));
    // SAFETY: the caller's pointer.
    Algo: raw => Ok(unsafe { ffi::get(raw as *const Self) }?);
}

impl<T: Find> Find for Option<T> {
    unsafe fn find(raw: usize) -> Outcome<Self> {
        // SAFETY: the same contract.
        (raw != 0).then(|| unsafe { T::find(raw) }).transpose()
    }
}
