//! Copies between the host and one device.

use crate::kit::*;

cases![
    odd_sizes_and_offsets,
    large_and_odd,
    large_pinned,
    empty,
    pageable_source_is_consumed,
    pageable_destination_is_complete,
    within_the_device_returns_before_it_runs,
    direction_from_the_addresses,
    rectangles,
    rectangles_in_a_stream,
    bad_rectangle,
    boxes,
    boxes_between_contexts,
    past_the_end.gpupool_only(),
];

/// Sends `size` bytes to an odd address and back, and checks that the bytes around them stay as they were.
fn check_round_trip(size: usize) {
    let words = size / 4 + 4;
    let (source, buffer) =
        (bytes_of(&pattern(words, 1)), Buffer { address: allocate(words * 4), words });
    cu!(cuMemsetD8_v2(buffer.address, 0xee, buffer.bytes()));
    cu!(cuMemcpyHtoD_v2(buffer.address + 3, source[1..].as_ptr().cast(), size));
    let mut back = vec![0u8; size + 8];
    cu!(cuMemcpyDtoH_v2(back[1..].as_mut_ptr().cast(), buffer.address + 1, size + 4));
    same!(back[..3], [0, 0xee, 0xee]);
    same_items(&back[3..size + 3], &source[1..=size]);
    same!(back[size + 3..], [0xee, 0xee, 0, 0, 0]);
}

fn odd_sizes_and_offsets() {
    [1, 2, 7, 255, 4097, 65_535, 65_537, MIB - 1, MIB + 1, 4 * MIB + 3]
        .into_iter()
        .for_each(check_round_trip);
}

fn large_and_odd() {
    check_round_trip(100 * MIB + 13);
}

fn large_pinned() {
    let words = pattern(25 * MIB + 3, 2);
    let (host, stream) = (Pinned::of(&words), Stream::free());
    let buffer = Buffer { address: allocate(words.len() * 4), words: words.len() };
    buffer.upload(&host, stream.0);
    // Moving every word down by one shows that both copies ran.
    cu!(cuMemcpyDtoHAsync_v2(host.host(), buffer.address + 4, buffer.bytes() - 4, stream.0));
    stream.wait();
    same_items(&host.read()[..words.len() - 1], &words[1..]);
}

fn empty() {
    let (buffer, mut word) = (Buffer::of(&[1]), 2u32);
    cu!(cuMemcpyHtoD_v2(buffer.address, (&raw const word).cast(), 0));
    cu!(cuMemcpyDtoH_v2((&raw mut word).cast(), buffer.address, 0));
    cu!(cuMemcpyDtoDAsync_v2(buffer.address, buffer.address, 0, CUstream::NULL));
    cu!(cuMemsetD8_v2(buffer.address, 0, 0));
    same!((buffer.read()[0], word), (1, 2));
}

fn pageable_source_is_consumed() {
    let stream = Stream::free();
    for words in [16, 3 * MIB] {
        let (mut source, buffer) = (pattern(words, 1), Buffer::zeroed(words));
        delay(stream.0);
        buffer.add(1, stream.0);
        cu!(cuMemcpyHtoDAsync_v2(buffer.address, source.as_ptr().cast(), buffer.bytes(), stream.0));
        std::hint::black_box(&mut source).fill(0);
        same_items(&buffer.read_in(stream.0), &pattern(words, 1));
    }
}

fn pageable_destination_is_complete() {
    let stream = Stream::free();
    for words in [16, 3 * MIB] {
        let (mut destination, buffer) = (vec![0u32; words], Buffer::of(&pattern(words, 1)));
        delay(stream.0);
        buffer.add(1, stream.0);
        cu!(cuMemcpyDtoHAsync_v2(
            destination.as_mut_ptr().cast(),
            buffer.address,
            buffer.bytes(),
            stream.0
        ));
        same_items(&destination, &plus(&pattern(words, 1), 1));
    }
}

fn within_the_device_returns_before_it_runs() {
    let (from, to, last) = (Buffer::of(&[1, 2]), Buffer::zeroed(2), Buffer::zeroed(2));
    let gate = Gate::hold(CUstream::NULL);
    from.add(10, CUstream::NULL);
    cu!(cuMemcpyDtoDAsync_v2(to.address, from.address, 8, CUstream::NULL));
    // Even without `Async`, the host does not wait for a copy between device addresses.
    cu!(cuMemcpyDtoD_v2(last.address, to.address, 8));
    gate.open();
    same!(last.read(), [11, 12]);
}

/// Passes words from pageable to device, device, pinned, pinned, device and pageable memory.
fn direction_from_the_addresses() {
    let stream = Stream::free();
    let copies: [&dyn Fn(CUdeviceptr, CUdeviceptr); 2] =
        [&|to, from| cu!(cuMemcpy(to, from, 400)), &|to, from| {
            cu!(cuMemcpyAsync(to, from, 400, stream.0))
        }];
    for copy in copies {
        let (source, mut destination) = (pattern(100, 1), vec![0u32; 100]);
        let (device, pinned) =
            ([(); 3].map(|()| Buffer::zeroed(100)), [(); 2].map(|()| Pinned::of(&[0; 100])));
        let path = [
            source.as_ptr() as CUdeviceptr,
            device[0].address,
            device[1].address,
            pinned[0].host() as CUdeviceptr,
            pinned[1].host() as CUdeviceptr,
            device[2].address,
            destination.as_mut_ptr() as CUdeviceptr,
        ];
        path.windows(2).for_each(|step| copy(step[1], step[0]));
        stream.wait();
        same_items(&destination, &source);
    }
}

/// One side of a 2-D copy: its kind and address, and where the rectangle is.
#[derive(Clone, Copy)]
pub struct Side {
    pub kind: CUmemorytype,
    pub address: CUdeviceptr,
    pub x: usize,
    pub y: usize,
    pub pitch: usize,
}

pub fn rectangle(to: Side, from: Side, width: usize, height: usize) -> CUDA_MEMCPY2D {
    let mut copy = CUDA_MEMCPY2D { WidthInBytes: width, Height: height, ..Default::default() };
    (copy.srcMemoryType, copy.srcXInBytes, copy.srcY, copy.srcPitch) =
        (from.kind, from.x, from.y, from.pitch);
    (copy.dstMemoryType, copy.dstXInBytes, copy.dstY, copy.dstPitch) =
        (to.kind, to.x, to.y, to.pitch);
    match from.kind {
        CU_MEMORYTYPE_HOST => copy.srcHost = from.address as *const c_void,
        _ => copy.srcDevice = from.address,
    }
    match to.kind {
        CU_MEMORYTYPE_HOST => copy.dstHost = to.address as *mut c_void,
        _ => copy.dstDevice = to.address,
    }
    copy
}

/// Passes a rectangle from pageable to device, device, pinned, device and pageable memory, each with its own pitch.
fn check_rectangles(copy: impl Fn(&CUDA_MEMCPY2D)) {
    const WORDS: usize = 4096;
    const WIDTH: usize = 37;
    const HEIGHT: usize = 5;
    let (source, mut destination) = (bytes_of(&pattern(WORDS, 1)), vec![0xeeu8; WORDS * 4]);
    let (device, pinned) = ([(); 3].map(|()| Buffer::zeroed(WORDS)), Pinned::of(&[0; WORDS]));
    let side = |kind, address, x, y, pitch| Side { kind, address, x, y, pitch };
    let path = [
        side(CU_MEMORYTYPE_HOST, source.as_ptr() as CUdeviceptr, 3, 2, 50),
        side(CU_MEMORYTYPE_DEVICE, device[0].address, 8, 1, 512),
        side(CU_MEMORYTYPE_UNIFIED, device[1].address, 0, 3, 1024),
        side(CU_MEMORYTYPE_HOST, pinned.host() as CUdeviceptr, 5, 4, 70),
        side(CU_MEMORYTYPE_DEVICE, device[2].address, 16, 0, 512),
        side(CU_MEMORYTYPE_HOST, destination.as_mut_ptr() as CUdeviceptr, 1, 6, 41),
    ];
    path.windows(2).for_each(|step| copy(&rectangle(step[1], step[0], WIDTH, HEIGHT)));
    cu!(cuCtxSynchronize());

    let expected = |side: Side, background| {
        let mut bytes = vec![background; WORDS * 4];
        for row in 0..HEIGHT {
            let start = |side: Side| (side.y + row) * side.pitch + side.x;
            bytes[start(side)..][..WIDTH].copy_from_slice(&source[start(path[0])..][..WIDTH]);
        }
        bytes
    };
    same_items(&bytes_of(&device[1].read()), &expected(path[2], 0));
    same_items(&bytes_of(&pinned.read()), &expected(path[3], 0));
    same_items(&destination, &expected(path[5], 0xee));
}

fn rectangles() {
    check_rectangles(|copy| cu!(cuMemcpy2D_v2(copy)));
    check_rectangles(|copy| cu!(cuMemcpy2DUnaligned_v2(copy)));
}

fn rectangles_in_a_stream() {
    let stream = Stream::free();
    check_rectangles(|copy| cu!(cuMemcpy2DAsync_v2(copy, stream.0)));
}

fn bad_rectangle() {
    let buffer = Buffer::zeroed(1024);
    let side =
        |y| Side { kind: CU_MEMORYTYPE_DEVICE, address: buffer.address, x: 0, y, pitch: 512 };
    refused!(INVALID_VALUE, cuMemcpy2D_v2(&rectangle(side(0), side(4), 513, 2)));
    check_context_works();
}

/// Passes a box from pageable to device, device and pageable memory, of which the last two have no rows to spare.
fn check_boxes(copy: impl Fn(CUDA_MEMCPY3D)) {
    let (source, mut back) = (bytes_of(&pattern(1024, 1)), vec![0_u8; 7 * 3 * 4]);
    let device = [(); 2].map(|()| Buffer::zeroed(1024));
    let inner = CUDA_MEMCPY3D {
        srcMemoryType: CU_MEMORYTYPE_DEVICE,
        srcDevice: device[0].address,
        srcY: 1,
        srcPitch: 64,
        srcHeight: 5,
        dstMemoryType: CU_MEMORYTYPE_DEVICE,
        dstDevice: device[1].address,
        dstPitch: 16,
        dstHeight: 3,
        WidthInBytes: 7,
        Height: 3,
        Depth: 4,
        ..Default::default()
    };
    let mut up = CUDA_MEMCPY3D {
        dstDevice: device[0].address,
        dstY: 1,
        dstPitch: 64,
        dstHeight: 5,
        ..inner
    };
    (up.srcMemoryType, up.srcHost) = (CU_MEMORYTYPE_HOST, source.as_ptr().cast());
    (up.srcXInBytes, up.srcY, up.srcZ, up.srcPitch, up.srcHeight) = (2, 3, 1, 20, 8);
    let mut down = CUDA_MEMCPY3D {
        srcDevice: device[1].address,
        srcY: 0,
        srcPitch: 16,
        srcHeight: 3,
        ..inner
    };
    (down.dstMemoryType, down.dstHost, down.dstPitch) =
        (CU_MEMORYTYPE_HOST, back.as_mut_ptr().cast(), 7);
    [up, inner, down].into_iter().for_each(copy);
    cu!(cuCtxSynchronize());
    let row = |index: usize| &source[((1 + index / 3) * 8 + 3 + index % 3) * 20 + 2..][..7];
    same_items(&back, &Vec::from_iter((0..12).map(row)).concat());
    refused!(INVALID_VALUE, cuMemcpy3D_v2(&CUDA_MEMCPY3D { dstHeight: 2, ..inner }));
}

fn boxes() {
    let stream = Stream::free();
    check_boxes(|copy| cu!(cuMemcpy3D_v2(&copy)));
    check_boxes(|copy| cu!(cuMemcpy3DAsync_v2(&copy, stream.0)));
}

fn boxes_between_contexts() {
    let with_contexts = |copy: CUDA_MEMCPY3D| {
        // SAFETY: the contexts stand where two pointers are reserved.
        let copy: CUDA_MEMCPY3D_PEER = unsafe { std::mem::transmute(copy) };
        CUDA_MEMCPY3D_PEER { srcContext: current(), dstContext: current(), ..copy }
    };
    check_boxes(|copy| cu!(cuMemcpy3DPeer(&with_contexts(copy))));
    check_boxes(|copy| cu!(cuMemcpy3DPeerAsync(&with_contexts(copy), CUstream::NULL)));
}

fn past_the_end() {
    let (buffer, other, mut host) = (Buffer::zeroed(1024), Buffer::zeroed(2048), [0u32; 1025]);
    refused!(INVALID_VALUE, cuMemcpyHtoD_v2(buffer.address, host.as_ptr().cast(), 4100));
    refused!(INVALID_VALUE, cuMemcpyDtoH_v2(host.as_mut_ptr().cast(), buffer.address + 4, 4096));
    refused!(
        INVALID_VALUE,
        cuMemcpyDtoDAsync_v2(buffer.address, other.address, 8192, CUstream::NULL)
    );
    refused!(INVALID_VALUE, cuMemsetD32Async(buffer.address, 0, 1025, CUstream::NULL));
    refused!(
        INVALID_VALUE,
        cuMemsetD32Async(buffer.address, 0, usize::MAX / 4 + 2, CUstream::NULL)
    );
    refused!(INVALID_VALUE, cuMemcpyHtoD_v2(4096, host.as_ptr().cast(), 4));
    refused!(INVALID_VALUE, cuMemcpyHtoD_v2(buffer.address, null(), 4));
    check_context_works();
}
