//! cuBLASLt's handles, descriptors and heuristic.

use std::ffi::c_void;

use gpupool_api::ffi;

use super::{enter, open, put_int, put_property};
use crate::constants::*;
use crate::failure::ensure;
use crate::registry::{self, Find, copy};
use crate::*;

pub unsafe fn cublasLtCreate(backend: &dyn Backend, handle: *mut usize) -> Outcome<()> {
    unsafe { open(backend, Library::Lt, handle, Lt) }
}

pub fn cublasLtDestroy(handle: usize) -> Outcome<()> {
    registry::destroy::<Lt>(handle)
}

pub fn cublasLtGetVersion(backend: &dyn Backend) -> Outcome<usize> {
    backend.version(Library::Lt)
}

pub unsafe fn cublasLtGetProperty(
    backend: &dyn Backend,
    which: i32,
    value: *mut i32,
) -> Outcome<()> {
    unsafe { put_property(backend.version(Library::Lt)?, which, value) }
}

fn bits(value: i32) -> u64 {
    value.cast_unsigned().into()
}

pub unsafe fn cublasLtMatrixLayoutCreate(
    layout: *mut usize,
    data_type: i32,
    rows: u64,
    columns: u64,
    leading: i64,
) -> Outcome<()> {
    let attributes = [
        (CUBLASLT_MATRIX_LAYOUT_TYPE, bits(data_type)),
        (CUBLASLT_MATRIX_LAYOUT_ROWS, rows),
        (CUBLASLT_MATRIX_LAYOUT_COLS, columns),
        (CUBLASLT_MATRIX_LAYOUT_LD, leading.cast_unsigned()),
    ];
    unsafe { registry::create(layout, Attributes(attributes.into()) as Layout) }
}

pub unsafe fn cublasLtMatmulDescCreate(desc: *mut usize, compute: i32, scale: i32) -> Outcome<()> {
    let attributes = [
        (CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, bits(compute)),
        (CUBLASLT_MATMUL_DESC_SCALE_TYPE, bits(scale)),
    ];
    unsafe { registry::create(desc, Attributes(attributes.into()) as MatmulDesc) }
}

pub unsafe fn cublasLtMatmulPreferenceCreate(preference: *mut usize) -> Outcome<()> {
    unsafe { registry::create(preference, Preference::default()) }
}

fn check_size(attribute: i32, given: usize, bytes: usize) -> Outcome<()> {
    ensure(given == bytes, || format!("attribute {attribute} has {bytes} bytes, not {given}"))
}

impl<const KIND: usize> Attributes<KIND> {
    unsafe fn write(handle: usize, attribute: i32, buffer: *const u8, size: usize) -> Outcome<()> {
        check_size(attribute, size, Self::bytes(attribute)?)?;
        let mut value = [0; 8];
        value[..size].copy_from_slice(unsafe { ffi::slice(buffer, size) }?);
        registry::with(handle, |it: &mut Self| {
            _ = it.0.insert(attribute, u64::from_le_bytes(value))
        })
    }

    unsafe fn read(
        handle: usize,
        attribute: i32,
        (buffer, size): (*mut u8, usize),
        written: *mut usize,
    ) -> Outcome<()> {
        let bytes = Self::bytes(attribute)?;
        let value = registry::with(handle, |it: &mut Self| it.get(attribute))?.to_le_bytes();
        if size == 0 {
            return Ok(unsafe { ffi::put(written, bytes) }?);
        }
        check_size(attribute, size, bytes)?;
        ffi::require(buffer)?;
        unsafe {
            buffer.copy_from_nonoverlapping(value.as_ptr(), bytes);
            ffi::put_optional(written, bytes);
        }
        Ok(())
    }
}

macro_rules! descriptors {
    ($($type:ty: $destroy:ident $set:ident $get:ident;)*) => {$(
        pub fn $destroy(handle: usize) -> Outcome<()> {
            registry::destroy::<$type>(handle)
        }

        pub unsafe fn $set(handle: usize, attribute: i32, buffer: *const c_void, size: usize) -> Outcome<()> {
            unsafe { <$type>::write(handle, attribute, buffer.cast(), size) }
        }

        pub unsafe fn $get(
            handle: usize,
            attribute: i32,
            buffer: *mut c_void,
            size: usize,
            written: *mut usize,
        ) -> Outcome<()> {
            unsafe { <$type>::read(handle, attribute, (buffer.cast(), size), written) }
        }
    )*};
}

descriptors! {
    Layout: cublasLtMatrixLayoutDestroy cublasLtMatrixLayoutSetAttribute cublasLtMatrixLayoutGetAttribute;
    MatmulDesc: cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute cublasLtMatmulDescGetAttribute;
    Preference: cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute cublasLtMatmulPreferenceGetAttribute;
}

pub unsafe fn cublasLtMatmulAlgoGetHeuristic(
    backend: &dyn Backend,
    handle: usize,
    operation: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    preference: usize,
    wanted: i32,
    results: *mut Heuristic,
    count: *mut i32,
) -> Outcome<()> {
    unsafe { Lt::find(handle) }?;
    ffi::require(results).and(ffi::require(count))?;
    ensure(wanted > 0, || format!("{wanted} results are asked for"))?;
    let search = Search {
        operation: copy::<MatmulDesc>(operation)?.without_addresses(),
        a: copy(a)?,
        b: copy(b)?,
        c: copy(c)?,
        d: copy(d)?,
        preference: copy(preference)?,
        count: Search::MAX_COUNT.min(wanted.unsigned_abs() as usize),
    };
    search.operation.check([&search.a, &search.b, &search.c, &search.d])?;
    // That mode reads the results as inputs.
    if search.preference.int(CUBLASLT_MATMUL_PREF_SEARCH_MODE) != 0 {
        return Err(Failure::unsupported("a search that is limited to given algorithms"));
    }
    enter()?;
    let room = search.count;
    let found = backend.search(search)?;
    for (index, heuristic) in found.iter().take(room).enumerate() {
        unsafe { ffi::put(results.add(index), *heuristic) }?;
    }
    unsafe { put_int(count, found.len().min(room)) }
}
