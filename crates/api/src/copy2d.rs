//! Decodes pitched copies and fills into rows.

use crate::*;

/// One end of a pitched copy.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    /// `CU_MEMORYTYPE_HOST`, `_DEVICE` or `_UNIFIED`.
    pub memory: CUmemorytype,
    /// The first byte copied.
    pub address: u64,
    pub pitch: usize,
    /// From the first byte copied to just past the last.
    pub span: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Copy2d {
    pub source: Side,
    pub target: Side,
    pub width: usize,
    pub rows: usize,
}

/// The bytes from the start of the first row to the end of the last.
pub fn span(width: usize, rows: usize, pitch: usize) -> CudaResult<usize> {
    if width == 0 || rows == 0 {
        return Ok(0);
    }
    let span = pitch.checked_mul(rows - 1).and_then(|bytes| bytes.checked_add(width));
    span.filter(|_| rows == 1 || pitch >= width).ok_or(CudaError::INVALID_VALUE)
}

impl Copy2d {
    /// Rows that follow each other on both sides become one.
    pub fn decode(copy: &CUDA_MEMCPY2D) -> CudaResult<Self> {
        let (width, rows) = (copy.WidthInBytes, copy.Height);
        let side = |memory, host: u64, device: u64, x: usize, y: usize, pitch: usize| {
            let base = match memory {
                CU_MEMORYTYPE_HOST => host,
                CU_MEMORYTYPE_DEVICE | CU_MEMORYTYPE_UNIFIED => device,
                CU_MEMORYTYPE_ARRAY => {
                    return Err(export::refuse("a copy to or from a CUDA array"));
                }
                _ => return Err(CudaError::INVALID_VALUE),
            };
            let offset = y.checked_mul(pitch).and_then(|bytes| bytes.checked_add(x));
            let address = offset
                .and_then(|offset| base.checked_add(offset as u64))
                .ok_or(CudaError::INVALID_VALUE)?;
            Ok(Side { memory, address, pitch, span: span(width, rows, pitch)? })
        };
        let source = side(
            copy.srcMemoryType,
            copy.srcHost as u64,
            copy.srcDevice,
            copy.srcXInBytes,
            copy.srcY,
            copy.srcPitch,
        )?;
        let target = side(
            copy.dstMemoryType,
            copy.dstHost as u64,
            copy.dstDevice,
            copy.dstXInBytes,
            copy.dstY,
            copy.dstPitch,
        )?;
        Ok(if source.span == 0 || (source.pitch == width && target.pitch == width) {
            Self { source, target, width: source.span, rows: 1 }
        } else {
            Self { source, target, width, rows }
        })
    }

    /// Each row's target and source address.
    pub fn row_addresses(&self) -> impl Iterator<Item = (u64, u64)> + use<> {
        let Self { source, target, .. } = *self;
        let at = |side: Side, row: usize| side.address.wrapping_add((row * side.pitch) as u64);
        (0..self.rows).map(move |row| (at(target, row), at(source, row)))
    }
}

/// One layer of a copy in three dimensions.
pub fn layer(copy: &CUDA_MEMCPY3D, index: usize) -> CudaResult<CUDA_MEMCPY2D> {
    let row = |y: usize, z: usize, height| {
        let rows = z.checked_add(index).and_then(|layers| layers.checked_mul(height));
        rows.and_then(|rows| rows.checked_add(y)).ok_or(CudaError::INVALID_VALUE)
    };
    Ok(CUDA_MEMCPY2D {
        srcXInBytes: copy.srcXInBytes,
        srcY: row(copy.srcY, copy.srcZ, copy.srcHeight)?,
        srcMemoryType: copy.srcMemoryType,
        srcHost: copy.srcHost,
        srcDevice: copy.srcDevice,
        srcArray: copy.srcArray,
        srcPitch: copy.srcPitch,
        dstXInBytes: copy.dstXInBytes,
        dstY: row(copy.dstY, copy.dstZ, copy.dstHeight)?,
        dstMemoryType: copy.dstMemoryType,
        dstHost: copy.dstHost,
        dstDevice: copy.dstDevice,
        dstArray: copy.dstArray,
        dstPitch: copy.dstPitch,
        WidthInBytes: copy.WidthInBytes,
        Height: copy.Height,
    })
}

/// Has `each` make the pitched copies that one in three dimensions consists of. The last layer comes first, so that a
/// copy which runs past its memory is refused before any of it is made.
pub fn by_layers(
    copy: &CUDA_MEMCPY3D,
    mut each: impl FnMut(Copy2d) -> CudaResult<()>,
) -> CudaResult<()> {
    let CUDA_MEMCPY3D { Height: rows, Depth: layers, srcHeight, dstHeight, .. } = *copy;
    if copy.srcLOD != 0 || copy.dstLOD != 0 || (layers > 1 && srcHeight.min(dstHeight) < rows) {
        return Err(CudaError::INVALID_VALUE);
    }
    if [srcHeight, dstHeight] == [rows; 2] || [copy.WidthInBytes, rows, layers].contains(&0) {
        let rows = rows.checked_mul(layers).ok_or(CudaError::INVALID_VALUE)?;
        return each(Copy2d::decode(&CUDA_MEMCPY2D { Height: rows, ..layer(copy, 0)? })?);
    }
    (0..layers).rev().try_for_each(|index| each(Copy2d::decode(&layer(copy, index)?)?))
}

impl From<CUDA_MEMCPY3D_PEER> for CUDA_MEMCPY3D {
    fn from(copy: CUDA_MEMCPY3D_PEER) -> Self {
        // SAFETY: they differ only in that the contexts stand where two pointers are reserved.
        unsafe { std::mem::transmute(copy) }
    }
}

impl CUDA_MEMCPY3D_PEER {
    /// Whether the call that takes no stream has to wait for it.
    pub fn involves_host(&self) -> bool {
        [self.srcMemoryType, self.dstMemoryType] != [CU_MEMORYTYPE_DEVICE; 2]
    }
}
