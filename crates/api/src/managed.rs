//! The calls that say where managed memory should be. gpupool never moves it, so they are checked and remembered for
//! the calls that read them back, and have no other effect.
#![expect(non_snake_case, reason = "NVIDIA's names")]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_uint, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::*;

pub const CU_DEVICE_CPU: CUdevice = -1;
pub const CU_DEVICE_INVALID: CUdevice = -2;

/// Advice applies to whole pages.
const PAGE: u64 = 4096;

/// A location's type and id.
type Place = (CUmemLocationType, i32);

#[derive(Clone, Default, PartialEq)]
struct Hints {
    read_mostly: bool,
    preferred: Option<Place>,
    accessed_by: BTreeSet<CUdevice>,
    prefetched: Option<Place>,
}

/// What has been said of one managed allocation or variable: each entry holds from its page up to the next entry's.
pub struct Advice(Mutex<BTreeMap<u64, Hints>>);

impl Default for Advice {
    fn default() -> Self {
        Self(Mutex::new([(0, Hints::default())].into()))
    }
}

/// Some pages of one allocation.
struct Span(Arc<Advice>, Range<u64>);

impl Span {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<u64, Hints>> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnMut(&mut Hints)) {
        let (mut entries, Range { start, end }) = (self.entries(), self.1.clone());
        for edge in [start, end] {
            let there = entries.range(..=edge).next_back().map(|(_, hints)| hints.clone());
            entries.insert(edge, there.unwrap_or_default());
        }
        entries.range_mut(start..end).map(|(_, hints)| hints).for_each(change);
    }

    /// What holds for every page.
    fn common(&self) -> Hints {
        let (entries, Range { start, end }) = (self.entries(), self.1.clone());
        let first = entries.range(..=start).next_back().map(|(_, hints)| hints.clone());
        entries.range(start..end).fold(first.unwrap_or_default(), |all, (_, next)| Hints {
            read_mostly: all.read_mostly && next.read_mostly,
            preferred: all.preferred.filter(|_| all.preferred == next.preferred),
            accessed_by: &all.accessed_by & &next.accessed_by,
            prefetched: all.prefetched.filter(|_| all.prefetched == next.prefetched),
        })
    }
}

fn device_of(place: Option<Place>) -> CUdevice {
    match place {
        Some((CU_MEM_LOCATION_TYPE_DEVICE, ordinal)) => ordinal,
        Some(_) => CU_DEVICE_CPU,
        None => CU_DEVICE_INVALID,
    }
}

fn location_of(device: CUdevice) -> CUmemLocation {
    match device {
        CU_DEVICE_CPU => CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_HOST, id: 0 },
        _ => CUmemLocation::device(device),
    }
}

fn valid(holds: bool) -> CudaResult<()> {
    if holds { Ok(()) } else { Err(CudaError::INVALID_VALUE) }
}

/// What these calls need of a driver library.
pub trait Library {
    /// The managed allocation or variable that holds an address.
    fn find(address: CUdeviceptr) -> CudaResult<(Range<u64>, Arc<Advice>)>;
    fn check_device(device: CUdevice) -> CudaResult<()>;
    /// Adds work that does nothing, and so only takes its place in the order of streams.
    fn pass(stream: CUstream) -> CudaResult<()>;
}

fn span<L: Library>(address: CUdeviceptr, bytes: usize) -> CudaResult<Span> {
    let (whole, advice) = L::find(address)?;
    valid((1..=whole.end - address).contains(&(bytes as u64)))?;
    Ok(Span(advice, address / PAGE..(address + bytes as u64).div_ceil(PAGE)))
}

fn place<L: Library>(CUmemLocation { r#type, id }: CUmemLocation) -> CudaResult<Place> {
    match r#type {
        CU_MEM_LOCATION_TYPE_DEVICE => L::check_device(id).map(|()| (r#type, id)),
        CU_MEM_LOCATION_TYPE_HOST => Ok((r#type, 0)),
        CU_MEM_LOCATION_TYPE_HOST_NUMA if id >= 0 => Ok((r#type, id)),
        CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => Ok((CU_MEM_LOCATION_TYPE_HOST_NUMA, 0)),
        _ => Err(CudaError::INVALID_VALUE),
    }
}

/// Checks the arguments of `cuMemAllocManaged`.
pub fn check_allocation(address: *mut CUdeviceptr, bytes: usize, flags: c_uint) -> CudaResult<()> {
    ffi::require(address)?;
    valid(bytes > 0 && matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST))
}

pub fn cuStreamAttachMemAsync<L: Library>(
    stream: CUstream,
    address: CUdeviceptr,
    bytes: usize,
    flags: c_uint,
) -> CudaResult<()> {
    let (whole, _) = L::find(address)?;
    valid(address == whole.start && [0, whole.end - whole.start].contains(&(bytes as u64)))?;
    let is_single = flags == CU_MEM_ATTACH_SINGLE && stream != CUstream::LEGACY;
    valid(is_single || matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST))?;
    L::pass(stream)
}

pub fn cuMemAdvise<L: Library>(
    address: CUdeviceptr,
    bytes: usize,
    advice: CUmem_advise,
    device: CUdevice,
) -> CudaResult<()> {
    cuMemAdvise_v2::<L>(address, bytes, advice, location_of(device))
}

pub fn cuMemAdvise_v2<L: Library>(
    address: CUdeviceptr,
    bytes: usize,
    advice: CUmem_advise,
    location: CUmemLocation,
) -> CudaResult<()> {
    let span = span::<L>(address, bytes)?;
    match advice {
        CU_MEM_ADVISE_SET_READ_MOSTLY => span.change(|hints| hints.read_mostly = true),
        CU_MEM_ADVISE_UNSET_READ_MOSTLY => span.change(|hints| hints.read_mostly = false),
        CU_MEM_ADVISE_SET_PREFERRED_LOCATION => {
            let place = place::<L>(location)?;
            span.change(|hints| hints.preferred = Some(place));
        }
        CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => span.change(|hints| hints.preferred = None),
        CU_MEM_ADVISE_SET_ACCESSED_BY | CU_MEM_ADVISE_UNSET_ACCESSED_BY => {
            let place = place::<L>(location)?;
            valid(place.0 != CU_MEM_LOCATION_TYPE_HOST_NUMA)?;
            let user = device_of(Some(place));
            span.change(|hints| match advice {
                CU_MEM_ADVISE_SET_ACCESSED_BY => _ = hints.accessed_by.insert(user),
                _ => _ = hints.accessed_by.remove(&user),
            });
        }
        _ => return Err(CudaError::INVALID_VALUE),
    }
    Ok(())
}

pub fn cuMemPrefetchAsync<L: Library>(
    address: CUdeviceptr,
    bytes: usize,
    device: CUdevice,
    stream: CUstream,
) -> CudaResult<()> {
    cuMemPrefetchAsync_v2::<L>(address, bytes, location_of(device), 0, stream)
}

pub fn cuMemPrefetchAsync_v2<L: Library>(
    address: CUdeviceptr,
    bytes: usize,
    location: CUmemLocation,
    flags: c_uint,
    stream: CUstream,
) -> CudaResult<()> {
    let (span, place) = (span::<L>(address, bytes)?, place::<L>(location)?);
    valid(flags == 0)?;
    L::pass(stream).map(|()| span.change(|hints| hints.prefetched = Some(place)))
}

/// # Safety
/// As `cuda.h` asks of this call.
pub unsafe fn cuMemRangeGetAttribute<L: Library>(
    data: *mut c_void,
    size: usize,
    attribute: CUmem_range_attribute,
    address: CUdeviceptr,
    bytes: usize,
) -> CudaResult<()> {
    let hints = span::<L>(address, bytes)?.common();
    let kind = |place: Option<Place>| place.map_or(CU_MEM_LOCATION_TYPE_INVALID, |place| place.0);
    let id = |place: Option<Place>| place.map_or(CU_DEVICE_INVALID, |place| place.1);
    let value = match attribute {
        CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY => {
            valid(size > 0 && size.is_multiple_of(4))?;
            let users = hints.accessed_by.into_iter().chain(std::iter::repeat(CU_DEVICE_INVALID));
            // SAFETY: within the caller's `size` bytes.
            let put = |(index, user)| unsafe { ffi::put(data.cast::<i32>().add(index), user) };
            return users.take(size / 4).enumerate().try_for_each(put);
        }
        CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY => hints.read_mostly.into(),
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION => device_of(hints.preferred),
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE => kind(hints.preferred).cast_signed(),
        CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID => id(hints.preferred),
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION => device_of(hints.prefetched),
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE => kind(hints.prefetched).cast_signed(),
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID => id(hints.prefetched),
        _ => return Err(CudaError::INVALID_VALUE),
    };
    // SAFETY: the caller's four bytes.
    valid(size == 4).and_then(|()| unsafe { ffi::put(data.cast(), value) })
}

/// # Safety
/// As `cuda.h` asks of this call.
pub unsafe fn cuMemRangeGetAttributes<L: Library>(
    data: *mut *mut c_void,
    sizes: *mut usize,
    attributes: *mut CUmem_range_attribute,
    count: usize,
    address: CUdeviceptr,
    bytes: usize,
) -> CudaResult<()> {
    valid(count > 0)?;
    // SAFETY: the caller's arrays, and the pointers in the first.
    unsafe {
        let outputs = ffi::slice(data, count)?.iter().zip(ffi::slice(sizes, count)?);
        outputs.zip(ffi::slice(attributes, count)?).try_for_each(|((&data, &size), &attribute)| {
            cuMemRangeGetAttribute::<L>(data, size, attribute, address, bytes)
        })
    }
}
