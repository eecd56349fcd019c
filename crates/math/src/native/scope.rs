//! Turns values back into a real library's handles and descriptors, for the length of one call.

use std::ffi::c_void;

use gpupool_api::CUstream;

use super::Libraries;
use super::station::Desk;
use crate::constants::*;
use crate::failure::ensure;
use crate::*;

pub type Destroy = unsafe fn(&Libraries, usize) -> Outcome<()>;
type Set = unsafe fn(&Libraries, usize, i32, *const c_void, usize) -> Outcome<()>;

pub struct Scope<'a> {
    pub libraries: &'a Libraries,
    pub desk: &'a mut Desk,
    stream: usize,
    temporary: Vec<(usize, Destroy)>,
}

impl<'a> Scope<'a> {
    pub fn new(libraries: &'a Libraries, desk: &'a mut Desk, stream: CUstream) -> Self {
        // The libraries' null stream is the legacy one, and some versions know it by no other name.
        let stream = if stream == CUstream::LEGACY { 0 } else { stream.0 };
        Self { libraries, desk, stream, temporary: Vec::new() }
    }

    /// Makes a descriptor that goes with the scope.
    pub fn make(
        &mut self,
        create: impl FnOnce(&Libraries, *mut usize) -> Outcome<()>,
        destroy: Destroy,
    ) -> Outcome<usize> {
        let mut raw = 0;
        create(self.libraries, &raw mut raw)?;
        self.temporary.push((raw, destroy));
        Ok(raw)
    }

    /// Lets a descriptor outlive the scope.
    pub fn keep(&mut self, raw: usize) {
        self.temporary.retain(|(other, _)| *other != raw);
    }

    /// Sets all but the attributes that it was created with.
    fn fill<const KIND: usize>(
        &self,
        raw: usize,
        attributes: &Attributes<KIND>,
        given: &[i32],
        set: Set,
    ) -> Outcome<usize> {
        for (&attribute, value) in attributes.0.iter().filter(|it| !given.contains(it.0)) {
            let bytes = Attributes::<KIND>::bytes(attribute)?;
            // SAFETY: the value has that many bytes. No attribute in the table is a pointer that the host follows.
            unsafe {
                set(self.libraries, raw, attribute, std::ptr::from_ref(value).cast(), bytes)
            }?;
        }
        Ok(raw)
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        for &(raw, destroy) in self.temporary.iter().rev() {
            // SAFETY: it was made here, and the call that used it has returned.
            _ = unsafe { destroy(self.libraries, raw) };
        }
    }
}

pub trait Lower {
    /// The C argument, which is good while both the value and the scope live.
    fn lower(&self, scope: &mut Scope) -> Outcome<usize>;
}

impl<T: Lower> Lower for Option<T> {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        self.as_ref().map_or(Ok(0), |value| value.lower(scope))
    }
}

impl Lower for Stream {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        Ok(scope.stream)
    }
}

impl Lower for Blas {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        let (libraries, raw) = (scope.libraries, scope.desk.handle);
        let is_on_device = self.place(0) == Place::Device;
        let mode = if is_on_device { CUBLAS_POINTER_MODE_DEVICE } else { CUBLAS_POINTER_MODE_HOST };
        // SAFETY: the handle is the library's, and the stream is the caller's. Setting it takes back any workspace.
        unsafe {
            libraries.cublasSetStream_v2(raw, scope.stream)?;
            if let Some((address, bytes)) = self.workspace {
                libraries.cublasSetWorkspace_v2(raw, address.raw() as *mut c_void, bytes)?;
            }
            libraries.cublasSetPointerMode_v2(raw, mode)?;
            libraries.cublasSetMathMode(raw, self.math_mode)?;
            libraries.cublasSetSmCountTarget(raw, self.sm_count_target)?;
        }
        Ok(raw)
    }
}

impl Lower for Lt {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        Ok(scope.desk.handle)
    }
}

impl Lower for Dnn {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        let raw = scope.desk.handle;
        // SAFETY: the handle is the library's, and the stream is the caller's.
        unsafe { scope.libraries.cudnnSetStream(raw, scope.stream) }.map(|()| raw)
    }
}

/// A library takes these on trust. In place of one that it did not give out, it is left to choose.
impl Lower for Algo {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        Ok(if scope.desk.algos.contains(self) { std::ptr::from_ref(self) as usize } else { 0 })
    }
}

impl Lower for Layout {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        let given @ [kind, rows, columns, leading] = [
            CUBLASLT_MATRIX_LAYOUT_TYPE,
            CUBLASLT_MATRIX_LAYOUT_ROWS,
            CUBLASLT_MATRIX_LAYOUT_COLS,
            CUBLASLT_MATRIX_LAYOUT_LD,
        ];
        let (rows, columns, leading) = (self.get(rows), self.get(columns), self.get(leading));
        // SAFETY: writes to the scope's local.
        let create = |libraries: &Libraries, raw| unsafe {
            libraries.cublasLtMatrixLayoutCreate(
                raw,
                self.int(kind),
                rows,
                columns,
                leading.cast_signed(),
            )
        };
        let raw = scope.make(create, Libraries::cublasLtMatrixLayoutDestroy)?;
        scope.fill(raw, self, &given, Libraries::cublasLtMatrixLayoutSetAttribute)
    }
}

impl Lower for MatmulDesc {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        let given @ [compute, scale] =
            [CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLASLT_MATMUL_DESC_SCALE_TYPE];
        // SAFETY: writes to the scope's local.
        let create = |libraries: &Libraries, raw| unsafe {
            libraries.cublasLtMatmulDescCreate(raw, self.int(compute), self.int(scale))
        };
        let raw = scope.make(create, Libraries::cublasLtMatmulDescDestroy)?;
        scope.fill(raw, self, &given, Libraries::cublasLtMatmulDescSetAttribute)
    }
}

impl Lower for Preference {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        // SAFETY: writes to the scope's local.
        let create =
            |libraries: &Libraries, raw| unsafe { libraries.cublasLtMatmulPreferenceCreate(raw) };
        let raw = scope.make(create, Libraries::cublasLtMatmulPreferenceDestroy)?;
        scope.fill(raw, self, &[], Libraries::cublasLtMatmulPreferenceSetAttribute)
    }
}

impl Lower for Tensor {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        let (mut lengths, mut strides) = ([1; Self::MAX_AXES], [1; Self::MAX_AXES]);
        ensure(self.axes.len() <= Self::MAX_AXES, || "a tensor has too many dimensions".into())?;
        let mut count = 0;
        for (index, &axis) in self.axes.iter().enumerate() {
            ((lengths[index], strides[index]), count) = (axis, count + 1);
        }
        // SAFETY: writes to the scope's local.
        let create =
            |libraries: &Libraries, raw| unsafe { libraries.cudnnCreateTensorDescriptor(raw) };
        let raw = scope.make(create, Libraries::cudnnDestroyTensorDescriptor)?;
        if count > 0 {
            let (lengths, strides) = (lengths.as_ptr(), strides.as_ptr());
            // SAFETY: both arrays have that many values.
            unsafe {
                scope.libraries.cudnnSetTensorNdDescriptor(
                    raw,
                    self.data_type,
                    count,
                    lengths,
                    strides,
                )
            }?;
        }
        Ok(raw)
    }
}

impl Search {
    pub(super) fn make(&self, scope: &mut Scope) -> Outcome<Vec<Heuristic>> {
        let mut results = vec![Heuristic::default(); self.count.min(Self::MAX_COUNT)];
        let (libraries, mut count) = (scope.libraries, 0);
        // SAFETY: the descriptors are the scope's, and there is room for the results that are asked for.
        unsafe {
            libraries.cublasLtMatmulAlgoGetHeuristic(
                scope.desk.handle,
                self.operation.lower(scope)?,
                self.a.lower(scope)?,
                self.b.lower(scope)?,
                self.c.lower(scope)?,
                self.d.lower(scope)?,
                self.preference.lower(scope)?,
                results.len().try_into().unwrap_or(0),
                results.as_mut_ptr(),
                &raw mut count,
            )
        }?;
        results.truncate(count.try_into().unwrap_or(0));
        scope.desk.remember(results.iter().map(|result| result.algo));
        Ok(results)
    }
}
