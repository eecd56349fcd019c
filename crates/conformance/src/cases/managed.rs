//! Managed memory, which the host and every device reach at one address. Cases touch it only while no kernel runs.

use gpupool_api::managed::{CU_DEVICE_CPU, CU_DEVICE_INVALID};

use super::libraries::Library;
use crate::kit::*;

cases![
    host_and_kernels_take_turns,
    kernels_follow_pointers,
    attributes_and_rules,
    copies_and_fills,
    copy_returns_before_it_runs,
    host_function_sees_it,
    two_devices_take_turns,
    attachment,
    advice_is_read_back,
    prefetching,
    module_variables,
    library_variables,
    one_variable_on_two_devices,
    goes_with_its_context.alone(),
];

const WORDS: usize = 50_000;
/// A whole number of pages on any system.
const SECTION: usize = 64 << 10;

struct Managed {
    address: CUdeviceptr,
    words: HostWords,
}

impl Managed {
    fn of(contents: &[u32]) -> Self {
        if limit(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY) == 0 {
            skip("needs managed memory");
        }
        let bytes = size_of_val(contents);
        let address = get!(|address| cuMemAllocManaged(address, bytes, CU_MEM_ATTACH_GLOBAL));
        let words = HostWords::at(address, contents.len());
        words.write(contents);
        Self { address, words }
    }

    /// An attribute of some sections, in up to three integers.
    fn ask<const N: usize>(
        &self,
        which: CUmem_range_attribute,
        first: usize,
        count: usize,
    ) -> [i32; N] {
        let (mut values, start) = ([7; N], self.address + (first * SECTION) as u64);
        cu!(cuMemRangeGetAttribute(
            values.as_mut_ptr().cast(),
            4 * N,
            which,
            start,
            count * SECTION
        ));
        values
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        cu!(cuMemFree_v2(self.address));
    }
}

/// NVIDIA refuses most hints for a device without concurrent access.
fn needs_hints() {
    if limit(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) == 0 && !crate::driver::is_gpupool() {
        skip("needs concurrent managed access");
    }
    needs_version(12020);
}

fn run(function: CUfunction, arguments: &mut [*mut c_void]) {
    launch(function, 1, 1, CUstream::NULL, arguments);
    cu!(cuCtxSynchronize());
}

fn host_and_kernels_take_turns() {
    let memory = Managed::of(&pattern(WORDS, 1));
    for round in 1..4 {
        add(memory.address, memory.address, WORDS, round, CUstream::NULL);
        cu!(cuCtxSynchronize());
        same_items(&memory.words.read(), &plus(&pattern(WORDS, round), round));
        memory.words.write(&pattern(WORDS, round + 1));
    }
}

fn kernels_follow_pointers() {
    let module = Module::load(MANAGED);
    let mut links: Vec<Managed> = Vec::new();
    for index in 0..300 {
        let next = links.last().map_or(0, |link| link.address);
        let halves = [next & 0xffff_ffff, next >> 32].map(|half| half.try_into().unwrap_or(0));
        // A few are large enough not to share their memory.
        let padding = vec![0; if index % 100 == 0 { MIB / 2 } else { 100 }];
        links.push(Managed::of(&[&halves[..], &[index], &padding].concat()));
    }
    let first = links[299].address;
    run(module.function(c"walk"), &mut arguments![first]);
    let words = links.iter().map(|link| HostWords::at(link.address + 8, 1).last());
    same_items(&Vec::from_iter(words), &Vec::from_iter(1..=300));
}

fn attributes_and_rules() {
    let memory = Managed::of(&[0; 100]);
    let inside = memory.address + 8;
    same!(pointer_attribute::<u32>(CU_POINTER_ATTRIBUTE_IS_MANAGED, inside), 1);
    same!(pointer_attribute::<u32>(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, inside), CU_MEMORYTYPE_DEVICE);
    same!(pointer_attribute::<u64>(CU_POINTER_ATTRIBUTE_HOST_POINTER, inside), inside);
    same!(pointer_attribute::<u64>(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, inside), inside);
    let mut bytes = 0;
    same!(memory.address, get!(|base| cuMemGetAddressRange_v2(base, &mut bytes, inside)));
    same!(bytes, 400);
    refused!(INVALID_VALUE, cuMemAllocManaged(&mut 0, 0, CU_MEM_ATTACH_GLOBAL));
    refused!(INVALID_VALUE, cuMemAllocManaged(&mut 0, 4, CU_MEM_ATTACH_SINGLE));
    refused!(OUT_OF_MEMORY, cuMemAllocManaged(&mut 0, 1 << 60, CU_MEM_ATTACH_HOST));
    refused!(INVALID_VALUE, cuMemFreeHost(memory.words.host()));
    refused!(INVALID_VALUE, cuIpcGetMemHandle(&mut Default::default(), memory.address));
}

fn copies_and_fills() {
    let (first, second) = (Managed::of(&[0; WORDS]), Managed::of(&[0; WORDS]));
    let (buffer, stream, bytes) = (Buffer::zeroed(WORDS), Stream::free(), WORDS * 4);
    write(first.address, &pattern(WORDS, 1));
    add(first.address, first.address, WORDS, 1, stream.0);
    cu!(cuMemcpyDtoDAsync_v2(buffer.address, first.address, bytes, stream.0));
    cu!(cuMemsetD32Async(first.address, 9, WORDS, stream.0));
    buffer.add(1, stream.0);
    cu!(cuMemcpyDtoHAsync_v2(second.words.host(), buffer.address, bytes, stream.0));
    add(second.address, second.address, WORDS, 1, stream.0);
    stream.wait();
    same_items(&first.words.read(), &[9; WORDS]);
    same_items(&read(second.address, WORDS), &plus(&pattern(WORDS, 1), 3));
}

fn copy_returns_before_it_runs() {
    let (from, to, stream) = (Managed::of(&[1, 2]), Managed::of(&[0, 0]), Stream::free());
    let gate = Gate::hold(stream.0);
    add(from.address, from.address, 2, 10, stream.0);
    cu!(cuMemcpyDtoDAsync_v2(to.address, from.address, 8, stream.0));
    add(to.address, to.address, 2, 100, stream.0);
    gate.open();
    stream.wait();
    same!(to.words.read(), [111, 112]);
}

fn host_function_sees_it() {
    let (memory, stream) = (Managed::of(&[1, 2]), Stream::free());
    let words = memory.words;
    add(memory.address, memory.address, 2, 10, stream.0);
    on_host(stream.0, move || words.write(&plus(&words.read(), 100)));
    add(memory.address, memory.address, 2, 1000, stream.0);
    stream.wait();
    same!(words.read(), [1111, 1112]);
}

fn two_devices_take_turns() {
    needs_two_devices();
    let memory = Managed::of(&pattern(WORDS, 1));
    let bump = || add(memory.address, memory.address, WORDS, 1, CUstream::NULL);
    for _ in 0..3 {
        bump();
        let there = Event::recorded(CUstream::NULL);
        let back = on(1, || {
            cu!(cuStreamWaitEvent(CUstream::NULL, there.0, 0));
            bump();
            Event::recorded(CUstream::NULL)
        });
        cu!(cuStreamWaitEvent(CUstream::NULL, back.0, 0));
    }
    cu!(cuCtxSynchronize());
    same_items(&memory.words.read(), &plus(&pattern(WORDS, 1), 6));
}

fn attachment() {
    let (memory, stream, plain) = (Managed::of(&[1, 2]), Stream::free(), Buffer::zeroed(2));
    cu!(cuStreamAttachMemAsync(stream.0, memory.address, 0, CU_MEM_ATTACH_SINGLE));
    add(memory.address, memory.address, 2, 10, stream.0);
    cu!(cuStreamAttachMemAsync(stream.0, memory.address, 8, CU_MEM_ATTACH_HOST));
    stream.wait();
    same!(memory.words.read(), [11, 12]);
    for (stream, address, bytes, flags) in [
        (CUstream::NULL, memory.address, 0, CU_MEM_ATTACH_SINGLE),
        (stream.0, memory.address, 4, CU_MEM_ATTACH_GLOBAL),
        (stream.0, memory.address, 0, 0),
        (stream.0, plain.address, 0, CU_MEM_ATTACH_GLOBAL),
    ] {
        check!(attempt!(cuStreamAttachMemAsync(stream, address, bytes, flags)).is_err());
    }
}

fn advice_is_read_back() {
    needs_hints();
    let memory = Managed::of(&vec![0; SECTION]);
    let (start, middle) = (memory.address, memory.address + SECTION as u64);
    cu!(cuMemAdvise(start, 2 * SECTION, CU_MEM_ADVISE_SET_READ_MOSTLY, 0));
    cu!(cuMemAdvise(middle, 2 * SECTION, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, CU_DEVICE_CPU));
    cu!(cuMemAdvise_v2(
        start,
        3 * SECTION,
        CU_MEM_ADVISE_SET_ACCESSED_BY,
        CUmemLocation::device(0)
    ));
    same!(memory.ask(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, 0, 2), [1]);
    same!(memory.ask(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, 1, 2), [0]);
    same!(memory.ask(CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, 1, 2), [CU_DEVICE_CPU]);
    same!(memory.ask(CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, 0, 2), [CU_DEVICE_INVALID]);
    same!(memory.ask(CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, 0, 3), [0, CU_DEVICE_INVALID]);
    same!(memory.ask(CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, 0, 4), [CU_DEVICE_INVALID]);
    cu!(cuMemAdvise(middle, SECTION, CU_MEM_ADVISE_UNSET_READ_MOSTLY, 0));

    let mut values = [7_u32; 2];
    let mut data = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    let mut which =
        [CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE];
    cu!(cuMemRangeGetAttributes(
        data.as_mut_ptr(),
        [4, 4].as_mut_ptr(),
        which.as_mut_ptr(),
        2,
        middle,
        SECTION
    ));
    same!(values, [0, CU_MEM_LOCATION_TYPE_HOST]);

    let plain = Buffer::zeroed(4);
    refused!(INVALID_VALUE, cuMemAdvise(plain.address, 4, CU_MEM_ADVISE_SET_READ_MOSTLY, 0));
    refused!(INVALID_VALUE, cuMemAdvise(start, 4, 99, 0));
    refused!(
        INVALID_DEVICE | INVALID_VALUE,
        cuMemAdvise(start, 4, CU_MEM_ADVISE_SET_ACCESSED_BY, 1000)
    );
    refused!(INVALID_VALUE, cuMemRangeGetAttribute(data[0], 2, which[0], start, 4));
}

fn prefetching() {
    needs_hints();
    let (memory, stream) = (Managed::of(&pattern(SECTION, 1)), Stream::free());
    let last =
        |first, count| memory.ask(CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, first, count);
    same!(last(0, 4), [CU_DEVICE_INVALID]);
    cu!(cuMemPrefetchAsync_v2(memory.address, 4 * SECTION, CUmemLocation::device(0), 0, stream.0));
    add(memory.address, memory.address, SECTION, 1, stream.0);
    cu!(cuMemPrefetchAsync(memory.address, SECTION, CU_DEVICE_CPU, stream.0));
    stream.wait();
    same!([last(0, 1), last(1, 3), last(0, 2)], [[CU_DEVICE_CPU], [0], [CU_DEVICE_INVALID]]);
    same_items(&memory.words.read(), &plus(&pattern(SECTION, 1), 1));
    refused!(INVALID_DEVICE | INVALID_VALUE, cuMemPrefetchAsync(memory.address, 4, 1000, stream.0));
}

fn check_variables(advance: CUfunction, total: CUdeviceptr, step: CUdeviceptr) {
    let [seen, given] = [total, step].map(|address| HostWords::at(address, 1));
    same!((seen.last(), given.last()), (5, 1));
    same!(pointer_attribute::<u32>(CU_POINTER_ATTRIBUTE_IS_MANAGED, total), 1);
    given.write(&[10]);
    run(advance, &mut []);
    same!(seen.last(), 15);
    // The address means the same to a kernel, and to a copy.
    add(total, total, 1, 100, CUstream::NULL);
    cu!(cuCtxSynchronize());
    given.write(&[20]);
    same!(read(step, 1), [20]);
    write(step, &[30]);
    same!((seen.last(), given.last()), (115, 30));
}

fn module_variables() {
    // Each load starts afresh.
    for _ in 0..2 {
        let module = Module::load(MANAGED);
        check_variables(
            module.function(c"advance"),
            module.global(c"total"),
            module.global(c"step"),
        );
        same!(
            pointer_attribute::<u32>(CU_POINTER_ATTRIBUTE_IS_MANAGED, module.global(c"plain")),
            0
        );
    }
}

fn variable(library: &Library, name: &CStr) -> CUdeviceptr {
    let mut bytes = 0;
    let address =
        get!(|address| cuLibraryGetManaged(address, &mut bytes, library.0, name.as_ptr()));
    same!(bytes, 4);
    address
}

fn library_variables() {
    let library = Library::load(MANAGED.as_ptr().cast());
    let [total, step] = [c"total", c"step"].map(|name| variable(&library, name));
    check_variables(library.launchable(c"advance"), total, step);
    same!(variable(&library, c"total"), total);
    for name in [c"plain", c"absent"] {
        refused!(NOT_FOUND, cuLibraryGetManaged(&mut 0, null_mut(), library.0, name.as_ptr()));
    }
}

fn one_variable_on_two_devices() {
    needs_two_devices();
    let library = Library::load(MANAGED.as_ptr().cast());
    let [total, step] = [c"total", c"step"].map(|name| HostWords::at(variable(&library, name), 1));
    let advance = || run(library.launchable(c"advance"), &mut []);
    step.write(&[10]);
    advance();
    on(1, advance);
    advance();
    same!(total.last(), 35);
    same!(on(1, || variable(&library, c"total")), total.host() as CUdeviceptr);
}

fn goes_with_its_context() {
    let context: CUcontext = get!(|context| cuCtxCreate_v2(context, 0, 0));
    let (memory, module) = (Managed::of(&[1]), Module::load(MANAGED));
    let addresses = [memory.address, module.global(c"total")];
    std::mem::forget((memory, module));
    cu!(cuCtxDestroy_v2(context));
    for address in addresses {
        let mut answer = 0_u32;
        let data = (&raw mut answer).cast();
        _ = attempt!(cuPointerGetAttribute(data, CU_POINTER_ATTRIBUTE_IS_MANAGED, address));
        same!(answer, 0);
    }
    host_and_kernels_take_turns();
}
