//! Mistakes that programs make. Each gets CUDA's own code, and none ends the program.

use super::launches::add_callback;
use super::libraries::Library;
use crate::kit::*;

cases![
    malformed_ptx,
    not_an_image,
    impossible_allocation,
    oversized_block,
    block_over_the_kernels_bound,
    double_free,
    stale_handles.gpupool_only(),
    stale_code.gpupool_only(),
    stale_context.gpupool_only(),
    forged_handles.gpupool_only(),
    stray_access_is_sticky.alone(),
    stray_access_reaches_queries.alone(),
    stray_access_stops_host_functions.alone(),
    misaligned_access.alone(),
    trap.alone(),
];

fn malformed_ptx() {
    let (mut module, image) = (CUmodule::NULL, MALFORMED.as_ptr().cast());
    refused!(INVALID_PTX, cuModuleLoadData(&mut module, image));
    for size in [4096, 8] {
        let mut log = ErrorLog::new(size);
        let (options, values) = (log.options.as_mut_ptr(), log.values.as_mut_ptr());
        refused!(INVALID_PTX, cuModuleLoadDataEx(&mut module, image, 2, options, values));
        check!(!log.text().is_empty(), "the log is empty");
        check!(
            (1..=size).contains(&log.values[1].addr()),
            "the log's length is given as {:?}",
            log.values[1]
        );
    }
    check_context_works();
}

fn not_an_image() {
    let mut module = CUmodule::NULL;
    refused!(
        INVALID_IMAGE | INVALID_PTX,
        cuModuleLoadData(&mut module, c"\x01\x02 not code".as_ptr().cast())
    );
    refused!(INVALID_VALUE, cuModuleLoadData(&mut module, null()));
    check_context_works();
}

fn impossible_allocation() {
    let total: usize = get!(|bytes| cuDeviceTotalMem_v2(bytes, 0));
    refused!(OUT_OF_MEMORY, cuMemAlloc_v2(&mut 0, total + 2 * MIB));
    refused!(OUT_OF_MEMORY, cuMemAlloc_v2(&mut 0, 1 << 60));
    refused!(OUT_OF_MEMORY | INVALID_VALUE, cuMemAlloc_v2(&mut 0, usize::MAX));
    refused!(OUT_OF_MEMORY, cuMemAllocAsync(&mut 0, 1 << 50, CUstream::NULL));
    refused!(OUT_OF_MEMORY | INVALID_VALUE, cuMemHostAlloc(&mut null_mut(), 1 << 60, 0));
    check_context_works();
}

fn launch_shape(function: CUfunction, grid: [u32; 3], block: [u32; 3]) -> CudaResult<()> {
    try_launch(function, (grid, block), 0, CUstream::NULL, &mut [])
}

fn oversized_block() {
    let nothing = kernel(c"nothing");
    for block in [[1025, 1, 1], [32, 33, 1], [1, 1, 65], [0, 1, 1], [65_536, 65_536, 1]] {
        same!(
            (block, launch_shape(nothing, [1; 3], block)),
            (block, Err(CudaError::INVALID_VALUE))
        );
    }
    for grid in [[0, 1, 1], [1, 65_536, 1], [1 << 31, 1, 1]] {
        same!((grid, launch_shape(nothing, grid, [1; 3])), (grid, Err(CudaError::INVALID_VALUE)));
    }
    same!(launch_shape(nothing, [1; 3], [32, 32, 1]), Ok(()));
    check_context_works();
}

fn block_over_the_kernels_bound() {
    same!(launch_shape(kernel(c"bounded"), [1; 3], [65, 1, 1]), Err(CudaError::INVALID_VALUE));
    same!(launch_shape(kernel(c"bounded"), [1; 3], [64, 1, 1]), Ok(()));
    check_context_works();
}

fn double_free() {
    let (address, host): (_, *mut c_void) =
        (allocate(4096), get!(|host| cuMemAllocHost_v2(host, 4096)));
    refused!(INVALID_VALUE, cuMemFree_v2(address + 256));
    cu!(cuMemFree_v2(address));
    refused!(INVALID_VALUE, cuMemFree_v2(address));
    cu!(cuMemFreeHost(host));
    refused!(INVALID_VALUE, cuMemFreeHost(host));
    check_context_works();
}

fn check_invalid(stream: CUstream, event: CUevent) {
    let (nothing, none) = (kernel(c"nothing"), null_mut());
    refused!(INVALID_HANDLE, cuStreamSynchronize(stream));
    refused!(INVALID_HANDLE, cuStreamQuery(stream));
    refused!(INVALID_HANDLE, cuLaunchKernel(nothing, 1, 1, 1, 1, 1, 1, 0, stream, none, none));
    refused!(INVALID_HANDLE, cuStreamDestroy_v2(stream));
    refused!(INVALID_HANDLE, cuEventRecord(event, CUstream::NULL));
    refused!(INVALID_HANDLE, cuEventQuery(event));
    refused!(INVALID_HANDLE, cuStreamWaitEvent(CUstream::NULL, event, 0));
    refused!(INVALID_HANDLE, cuEventDestroy_v2(event));
    check_context_works();
}

fn stale_handles() {
    let (stream, event) = (Stream::free().0, Event::new(0).0);
    // These may take the old objects' places, but not their handles.
    let _successors = (Stream::free(), Event::new(0));
    check_invalid(stream, event);
}

fn forged_handles() {
    check_invalid(CUstream(0xdead_bee0), CUevent(0xdead_bee0));
    let (stream, event) = (Stream::free(), Event::new(0));
    check_invalid(CUstream(event.0.0), CUevent(stream.0.0));
    same!(launch_shape(CUfunction(0xdead_bee0), [1; 3], [1; 3]), Err(CudaError::INVALID_HANDLE));
}

fn stale_code() {
    let (module, library) = (Module::load(KERNELS), Library::load(KERNELS.as_ptr().cast()));
    let (handle, functions) =
        (module.0, [module.function(c"nothing"), library.launchable(c"nothing")]);
    functions.into_iter().for_each(|function| launch(function, 1, 1, CUstream::NULL, &mut []));
    drop((module, library));
    for function in functions {
        same!(launch_shape(function, [1; 3], [1; 3]), Err(CudaError::INVALID_HANDLE));
    }
    refused!(
        INVALID_HANDLE,
        cuModuleGetFunction(&mut CUfunction::default(), handle, c"nothing".as_ptr())
    );
    refused!(INVALID_HANDLE, cuModuleUnload(handle));
    check_context_works();
}

fn stale_context() {
    let context: CUcontext = get!(|context| cuCtxCreate_v2(context, 0, 0));
    let (address, stream): (_, CUstream) = (allocate(4), get!(|stream| cuStreamCreate(stream, 0)));
    cu!(cuCtxDestroy_v2(context));
    refused!(INVALID_CONTEXT | CONTEXT_IS_DESTROYED, cuCtxPushCurrent_v2(context));
    refused!(INVALID_CONTEXT | CONTEXT_IS_DESTROYED, cuCtxDestroy_v2(context));
    refused!(INVALID_HANDLE | CONTEXT_IS_DESTROYED, cuStreamSynchronize(stream));
    refused!(INVALID_VALUE, cuMemFree_v2(address));
    check_context_works();
}

/// An address that no driver maps.
const STRAY: CUdeviceptr = 0x1000;

/// A stream that is never destroyed, since that fails once its context has faulted.
fn lasting_stream() -> CUstream {
    std::mem::ManuallyDrop::new(Stream::free()).0
}

fn stray_access_is_sticky() {
    let (address, stream, other, none) =
        (allocate(4), lasting_stream(), lasting_stream(), null_mut());
    let nothing = kernel(c"nothing");
    add(STRAY, address, 1, 0, stream);
    refused!(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
    refused!(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
    refused!(ILLEGAL_ADDRESS, cuStreamSynchronize(other));
    refused!(ILLEGAL_ADDRESS, cuCtxSynchronize());
    refused!(ILLEGAL_ADDRESS, cuMemAlloc_v2(&mut 0, 4));
    refused!(ILLEGAL_ADDRESS, cuMemcpyDtoH_v2([0u32].as_mut_ptr().cast(), address, 4));
    refused!(ILLEGAL_ADDRESS, cuLaunchKernel(nothing, 1, 1, 1, 1, 1, 1, 0, other, none, none));
}

/// A program that only polls must hear of the fault too.
fn stray_access_reaches_queries() {
    let (address, stream, event) =
        (allocate(4), lasting_stream(), std::mem::ManuallyDrop::new(Event::new(0)));
    let gate = Gate::hold(stream);
    add(address, STRAY, 1, 0, stream);
    cu!(cuEventRecord(event.0, stream));
    gate.open();
    until(|| attempt!(cuEventQuery(event.0)) != Err(CudaError::NOT_READY));
    refused!(ILLEGAL_ADDRESS, cuEventQuery(event.0));
    refused!(ILLEGAL_ADDRESS, cuStreamQuery(stream));
    refused!(ILLEGAL_ADDRESS, cuEventSynchronize(event.0));
}

/// After a fault a host function does not run, and a stream callback runs with the error.
fn stray_access_stops_host_functions() {
    let stream = lasting_stream();
    let gate = Gate::hold(stream);
    add(STRAY, STRAY, 1, 0, stream);
    let (mark, callback) = (Mark::new(stream), add_callback(stream));
    gate.open();
    refused!(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
    same!(callback.map(|seen| seen.recv()), Ok(Ok((stream, CudaError::ILLEGAL_ADDRESS.code()))));
    pause();
    check!(!mark.reached(), "a host function ran after the fault");
}

fn misaligned_access() {
    let address = allocate(8);
    add(address, address + 1, 1, 0, CUstream::NULL);
    refused!(MISALIGNED_ADDRESS, cuCtxSynchronize());
}

fn trap() {
    launch(kernel(c"give_up"), 1, 1, CUstream::NULL, &mut []);
    refused!(LAUNCH_FAILED | ILLEGAL_INSTRUCTION, cuCtxSynchronize());
    refused!(LAUNCH_FAILED | ILLEGAL_INSTRUCTION, cuMemAlloc_v2(&mut 0, 4));
}
