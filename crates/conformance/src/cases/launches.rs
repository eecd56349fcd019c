//! Kernel launches and host functions.

use std::sync::mpsc::{Sender, channel};

use super::modules::{MIXED_LAYOUT, function_attribute, resident_blocks};
use crate::kit::*;

cases![
    returns_before_it_runs,
    arguments_are_copied_at_once,
    arguments_of_every_size,
    packed_arguments,
    three_dimensions,
    with_config,
    dynamic_shared_memory,
    cooperative_grid,
    device_heap_has_its_limit.alone(),
    long_queue_keeps_its_order,
    host_functions_run_in_order,
    host_function_v2,
    callback_gets_stream_and_status,
];

fn returns_before_it_runs() {
    let (buffer, held, other) = (Buffer::zeroed(4), Stream::free(), Stream::free());
    let gate = Gate::hold(held.0);
    buffer.add(1, held.0);
    pause();
    refused!(NOT_READY, cuStreamQuery(held.0));
    same!(buffer.read_in(other.0), [0; 4]);
    gate.open();
    same!(buffer.read_in(held.0), [1; 4]);
}

fn arguments_are_copied_at_once() {
    let (buffer, stream) = (Buffer::zeroed(1), Stream::free());
    let (address, count, value) = (buffer.address, 1u32, std::cell::Cell::new(0u32));
    let gate = Gate::hold(stream.0);
    for next in [1, 20, 300] {
        value.set(next);
        launch(kernel(c"add"), 1, 1, stream.0, &mut arguments![address, address, count, value]);
    }
    gate.open();
    same!(buffer.read_in(stream.0), [321]);
}

/// Has `launch` run the kernel `mixed` with these arguments, each in an allocation of exactly its size.
fn check_mixed(launch: impl FnOnce(&mut [Vec<u8>; 6])) {
    let buffer = Buffer::zeroed(8);
    launch(&mut [
        vec![0xab],
        buffer.address.to_ne_bytes().into(),
        0xcdef_u16.to_ne_bytes().into(),
        1.5f64.to_ne_bytes().into(),
        bytes_of(&[4, 5, 6]),
        2.5f32.to_ne_bytes().into(),
    ]);
    same!(buffer.read(), [0xab, 0xcdef, 0, 0x3ff8_0000, 4, 5, 6, 2.5f32.to_bits()]);
}

fn arguments_of_every_size() {
    check_mixed(|values| {
        launch(
            kernel(c"mixed"),
            1,
            1,
            CUstream::NULL,
            &mut values.each_mut().map(|value| value.as_mut_ptr().cast()),
        );
    });
}

fn packed_arguments() {
    check_mixed(|values| {
        let mut packed = [0u8; 48];
        for (value, (offset, size)) in values.iter().zip(MIXED_LAYOUT) {
            packed[offset..offset + size].copy_from_slice(value);
        }
        let mut size = packed.len();
        let key = |key: u32| std::ptr::without_provenance_mut::<c_void>(key as usize);
        let mut extra = [
            key(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            packed.as_mut_ptr().cast(),
            key(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            (&raw mut size).cast(),
            key(CU_LAUNCH_PARAM_END_AS_INT),
        ];
        let (mixed, extra, stream) = (kernel(c"mixed"), extra.as_mut_ptr(), CUstream::NULL);
        let mut both = values.each_mut().map(|value| value.as_mut_ptr().cast::<c_void>());
        refused!(
            INVALID_VALUE,
            cuLaunchKernel(mixed, 1, 1, 1, 1, 1, 1, 0, stream, both.as_mut_ptr(), extra)
        );
        cu!(cuLaunchKernel(mixed, 1, 1, 1, 1, 1, 1, 0, stream, null_mut(), extra));
    });
}

const GRID: [u32; 3] = [5, 3, 2];
const BLOCK: [u32; 3] = [7, 6, 4];

/// Has `launch` run the kernel `census` over [`GRID`] and [`BLOCK`].
fn check_census(launch: impl FnOnce(CUfunction, &mut [*mut c_void])) {
    let buffer = Buffer::zeroed(7);
    let sums = buffer.address;
    launch(kernel(c"census"), &mut arguments![sums]);
    let threads: u32 = GRID.iter().chain(&BLOCK).product();
    let expected: Vec<_> =
        BLOCK.iter().chain(&GRID).map(|size| threads * (size - 1) / 2).chain([threads]).collect();
    same!(buffer.read(), expected);
}

fn three_dimensions() {
    check_census(|census, arguments| {
        same!(try_launch(census, (GRID, BLOCK), 0, CUstream::NULL, arguments), Ok(()))
    });
}

fn with_config() {
    let stream = Stream::blocking();
    let mut ignored = CUlaunchAttribute::new(CU_LAUNCH_ATTRIBUTE_IGNORE, [0; 4]);
    let mut config = CUlaunchConfig {
        hStream: stream.0,
        attrs: &raw mut ignored,
        numAttrs: 1,
        ..Default::default()
    };
    [config.gridDimX, config.gridDimY, config.gridDimZ] = GRID;
    [config.blockDimX, config.blockDimY, config.blockDimZ] = BLOCK;
    check_census(|census, arguments| {
        cu!(cuLaunchKernelEx(&config, census, arguments.as_mut_ptr(), null_mut()))
    });
}

fn launch_reverse(function: CUfunction, buffer: &Buffer, shared_bytes: u32) -> CudaResult<()> {
    let (words, offset) = (buffer.address, shared_bytes - 400);
    try_launch(
        function,
        ([1; 3], [100, 1, 1]),
        shared_bytes,
        CUstream::NULL,
        &mut arguments![words, offset],
    )
}

/// Runs the kernel `reverse` in the last bytes of its dynamic shared memory.
pub fn check_reverse(function: CUfunction, shared_bytes: u32) {
    let mut words = pattern(100, 1);
    let buffer = Buffer::of(&words);
    same!(launch_reverse(function, &buffer, shared_bytes), Ok(()));
    words.reverse();
    same_items(&buffer.read(), &words);
}

fn dynamic_shared_memory() {
    const SHARED: CUfunction_attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let module = Module::load(KERNELS);
    let reverse = module.function(c"reverse");
    check_reverse(reverse, 400);
    check_reverse(reverse, 48 << 10);

    // More than 48 KiB has to be asked for.
    let most = attribute(0, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    same!(
        launch_reverse(reverse, &Buffer::zeroed(100), most.cast_unsigned()),
        Err(CudaError::INVALID_VALUE)
    );
    refused!(INVALID_VALUE, cuFuncSetAttribute(reverse, SHARED, most + 1));
    cu!(cuFuncSetAttribute(reverse, SHARED, most));
    same!(function_attribute(reverse, SHARED), most);
    check_reverse(reverse, most.cast_unsigned());
}

fn cooperative_grid() {
    if limit(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH) == 0 {
        skip("the device has no cooperative launch");
    }
    let (meet, buffer, stream) = (kernel(c"meet"), Buffer::zeroed(2), CUstream::NULL);
    let most = resident_blocks(meet, 1, 0).cast_unsigned()
        * limit(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    let words = buffer.address;
    let mut arguments = arguments![words];
    let arguments = arguments.as_mut_ptr();
    refused!(
        COOPERATIVE_LAUNCH_TOO_LARGE,
        cuLaunchCooperativeKernel(meet, most + 1, 1, 1, 1, 1, 1, 0, stream, arguments)
    );
    cu!(cuLaunchCooperativeKernel(meet, most, 1, 1, 1, 1, 1, 0, stream, arguments));
    same!(buffer.read(), [most, most]);
}

/// More launches than a driver's queue holds, each reading what the last one wrote.
fn long_queue_keeps_its_order() {
    const LAUNCHES: u32 = 10_000;
    let (buffer, stream) = (Buffer::zeroed(LAUNCHES as usize + 1), Stream::free());
    delay(stream.0);
    for from in (buffer.address..).step_by(4).take(LAUNCHES as usize) {
        add(from + 4, from, 1, 1, stream.0);
    }
    same_items(&buffer.read_in(stream.0), &(0..=LAUNCHES).collect::<Vec<_>>());
}

fn host_functions_run_in_order() {
    let (buffer, host, stream) = (Buffer::zeroed(1), Pinned::of(&[0]), Stream::free());
    let (sender, seen) = channel();
    for _ in 0..20 {
        buffer.add(1, stream.0);
        buffer.download(&host, stream.0);
        let (sender, words) = (sender.clone(), host.words);
        on_host(stream.0, move || _ = sender.send(words.read()[0]));
    }
    // Nothing but the host functions themselves says that the work is done.
    same!(seen.iter().take(20).collect::<Vec<_>>(), (1..=20).collect::<Vec<_>>());
    stream.wait();
}

/// Writes whether `malloc` gave so many bytes. It uses the last of them, and frees them.
const ALLOCATOR: &std::ffi::CStr = c".version 7.0\n.target sm_70\n.address_size 64
.extern .func (.param .b64 address) malloc(.param .b64 size);
.extern .func free(.param .b64 address);
.visible .entry allocate(.param .u64 out, .param .u32 bytes) {
    .reg .b64 %out, %size, %address; .reg .b32 %got;
    ld.param.u64 %out, [out]; ld.param.u32 %size, [bytes];
    { .param .b64 size; .param .b64 address; st.param.b64 [size], %size;
      call (address), malloc, (size); ld.param.b64 %address, [address]; }
    .reg .pred %none; setp.eq.u64 %none, %address, 0; mov.u32 %got, 0; @%none bra report;
    add.u64 %size, %size, %address; st.u32 [%size+-4], 1; ld.volatile.u32 %got, [%size+-4];
    { .param .b64 address; st.param.b64 [address], %address; call free, (address); }
    report: st.u32 [%out], %got;
}";

fn device_heap_has_its_limit() {
    cu!(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 32 * MIB));
    let (module, buffer) = (Module::load(ALLOCATOR), Buffer::zeroed(1));
    // The second fits only if the first was freed.
    for (bytes, fits) in [(20_u32 << 20, 1), (20 << 20, 1), (64 << 20, 0)] {
        let address = buffer.address;
        launch(module.function(c"allocate"), 1, 1, CUstream::NULL, &mut arguments![address, bytes]);
        same!(buffer.read(), [fits]);
    }
    refused!(INVALID_VALUE, cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 64 * MIB));
}

fn host_function_v2() {
    needs_version(13020);
    let (sender, seen) = channel();
    let (function, data) = host_function(move || _ = sender.send(()));
    cu!(cuLaunchHostFunc_v2(CUstream::NULL, function, data, 0));
    cu!(cuStreamSynchronize(CUstream::NULL));
    same!(seen.try_recv(), Ok(()));
}

/// Adds a stream callback, and gives the channel on which it sends its arguments.
pub fn add_callback(
    stream: CUstream,
) -> CudaResult<std::sync::mpsc::Receiver<(CUstream, CUresult)>> {
    unsafe extern "C" fn callback(stream: CUstream, status: CUresult, data: *mut c_void) {
        // SAFETY: the box below, which the driver passes back once.
        _ = unsafe { Box::from_raw(data.cast::<Sender<(CUstream, CUresult)>>()) }
            .send((stream, status));
    }
    let (sender, seen) = channel::<(CUstream, CUresult)>();
    attempt!(cuStreamAddCallback(stream, Some(callback), Box::into_raw(Box::new(sender)).cast(), 0))
        .map(|()| seen)
}

fn callback_gets_stream_and_status() {
    let stream = Stream::free();
    delay(stream.0);
    let seen = add_callback(stream.0);
    stream.wait();
    same!(seen.map(|seen| seen.try_recv()), Ok(Ok((stream.0, 0))));
}
