"""Programs for `gpupool run --check`, named by the arguments: some with a planted mistake, and some correct.

None of the mistaken ones looks at its own results, or at what its calls return.
"""

import contextlib
import ctypes
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from puppet import CudaError, call, output

COUNT = 100
NON_BLOCKING = 1
BODIES = {
    "produce": "st.global.u32 [%a], %i;",
    "consume": "ld.global.u32 %v, [%b]; st.global.u32 [%a], %v;",
    "increment": "ld.u32 %v, [%a]; add.u32 %v, %v, 1; st.u32 [%a], %v;",
    "accumulate": "atom.global.add.u32 %v, [%a], 1;",
    "evens": "add.u64 %a, %a, %offset; st.global.u32 [%a], %i;",
    # Writes the poison's own bytes, and reads them back.
    "mimic": "st.global.u8 [%a], 0xfb; ld.global.u8 %v, [%a]; st.global.u32 [%b], %v;",
    "leak": ".shared .u32 tile[1]; ld.shared.u32 %v, [tile]; st.global.u32 [%a], %v;",
    "spin": "again: ld.volatile.global.u32 %v, [%a]; setp.eq.u32 %p, %v, 0; @%p bra again;",
    "signal": "membar.gl; st.volatile.global.u32 [%a], 1;",
    # Appends b to the list that follows the count at a.
    "sign": """ld.global.u32 %v, [%a]; add.u32 %v, %v, 1; st.global.u32 [%a], %v;
        mad.wide.u32 %a, %v, 4, %a; st.global.u32 [%a], %b;""",
}
PTX = ".version 7.0\n.target sm_52\n.address_size 64\n" + "".join(
    f""".visible .entry {name}(.param .u64 a, .param .u64 b) {{
    .reg .u64 %a, %b, %offset; .reg .u32 %i, %v; .reg .pred %p;
    ld.param.u64 %a, [a]; ld.param.u64 %b, [b];
    mov.u32 %i, %tid.x; mul.wide.u32 %offset, %i, 4; add.u64 %a, %a, %offset; add.u64 %b, %b, %offset;
    {body}
    ret;
}}
"""
    for name, body in BODIES.items()
)


def launch(name, stream, a, b=0, threads=COUNT):
    # A load for each launch, as with a compiler that runs at the first call.
    module = output(c_void_p, "cuModuleLoadData", PTX.encode())
    function = output(c_void_p, "cuModuleGetFunction", module, name.encode())
    values = [c_uint64(a), c_uint64(b)]
    arguments = (c_void_p * 2)(*map(ctypes.addressof, values))
    call("cuLaunchKernel", function, 1, 1, 1, threads, 1, 1, 0, stream, arguments, None)


def streams(count=2, flags=NON_BLOCKING):
    return [output(c_void_p, "cuStreamCreate", flags) for _ in range(count)]


def allocate(count=COUNT):
    return output(c_uint64, "cuMemAlloc_v2", c_size_t(4 * count)).value


def pinned(count=COUNT):
    address = output(c_void_p, "cuMemAllocHost_v2", c_size_t(4 * count)).value
    return address, (c_uint32 * count).from_address(address)


def fill(address, value, stream, count=COUNT):
    call("cuMemsetD32Async", c_uint64(address), value, c_size_t(count), stream)


def copy(target, source, stream, count=COUNT):
    call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(4 * count), stream)


def synchronize():
    call("cuCtxSynchronize")


def zeros(count=COUNT):
    address = allocate(count)
    fill(address, 0, None, count)
    synchronize()
    return address


def read(address, count=COUNT):
    synchronize()
    values = (c_uint32 * count)()
    call("cuMemcpyDtoH_v2", values, c_uint64(address), c_size_t(4 * count))
    return list(values)


def record(stream):
    event = output(c_void_p, "cuEventCreate", 0)
    call("cuEventRecord", event, stream)
    return event


def poll(name, handle):
    while getattr(ctypes.CDLL("libcuda.so.1"), name)(handle):
        pass


def hand_over(between, pair=None):
    """One stream writes and another reads, with `between` for all that orders them."""
    (first, second), data, result = pair or streams(), zeros(), zeros()
    launch("produce", first, data)
    between(first, second)
    launch("consume", second, result, data)
    return read(result) == list(range(COUNT))


def missing_wait():
    hand_over(lambda first, second: record(first))


def wait_on_an_early_record():
    first, second = streams()
    early = record(first)
    hand_over(lambda *_: call("cuStreamWaitEvent", second, early, 0), (first, second))


def race_with_a_copy_at_exit():
    (first, second), total = streams(), zeros()
    launch("accumulate", first, total)
    copy(allocate(), total, second)


def free_in_another_stream():
    first, second = streams()
    data = output(c_uint64, "cuMemAllocAsync", c_size_t(4 * COUNT), first)
    fill(data.value, 0, first)
    call("cuMemFreeAsync", data, second)


def uninitialised():
    launch("increment", None, allocate())


def one_uninitialised_element():
    data = allocate()
    fill(data, 0, None, 37)
    fill(data + 4 * 38, 0, None, COUNT - 38)
    launch("accumulate", None, data)


def uninitialised_through_a_copy():
    data = zeros()
    copy(data, pinned()[0], None)
    launch("consume", None, allocate(), data)


def overrun():
    launch("produce", None, allocate(), threads=COUNT + 1)


def underrun():
    launch("produce", None, allocate() - 4)


def copy_overrun():
    copy(allocate(), zeros(COUNT + 1), None, COUNT + 1)


def use_after_free():
    data = allocate()
    call("cuMemFree_v2", c_uint64(data))
    allocate()
    launch("produce", None, data)


def ordered():
    """Each way to order two streams."""

    def by_a_third(first, second):
        [third] = streams(1)
        call("cuStreamWaitEvent", third, record(first), 0)
        call("cuStreamWaitEvent", second, record(third), 0)

    def by_the_context(first, _):
        call("cuStreamDestroy_v2", first)
        streams(1)
        synchronize()

    flags = [c_uint64(zeros(1)) for _ in range(2)]

    def by_a_word(first, second):
        call("cuStreamWriteValue32_v2", first, flags[0], 1, 0)
        call("cuStreamWaitValue32_v2", second, flags[0], 1, 0)

    def by_spinning(first, second):
        launch("signal", first, flags[1].value, threads=1)
        launch("spin", second, flags[1].value, threads=1)

    for between in (
        lambda first, second: call("cuStreamWaitEvent", second, record(first), 0),
        lambda first, _: call("cuStreamSynchronize", first),
        lambda first, _: call("cuEventSynchronize", record(first)),
        lambda first, _: poll("cuStreamQuery", first),
        lambda first, _: poll("cuEventQuery", record(first)),
        by_a_third,
        by_the_context,
        by_a_word,
        by_spinning,
    ):
        assert hand_over(between), between
    assert hand_over(lambda *_: None, (None, *streams(1, 0)))
    assert hand_over(lambda *_: record(None), streams(2, 0))


def through_the_host():
    """The host spins on a flag that a kernel sets, and a kernel on one that the host sets."""
    (address, flag), (other_address, other) = pinned(1), pinned(1)
    flag[0] = other[0] = 0

    def host_spins(first, _):
        launch("signal", first, address, threads=1)
        while not flag[0]:
            time.sleep(0.001)

    assert hand_over(host_spins)
    (first, second), data, result = streams(), zeros(), zeros()
    launch("produce", first, data)
    launch("spin", second, other_address, threads=1)
    launch("consume", second, result, data)
    call("cuStreamSynchronize", first)
    other[0] = 1
    assert read(result) == list(range(COUNT))


def harmless():
    """Streams that share an allocation or a sum, and values that look like poison."""
    (first, second), data, total = streams(), allocate(2 * COUNT), zeros()
    for stream, offset in ((first, 0), (second, 4)):
        launch("evens", stream, data + offset)
        launch("accumulate", stream, total)
    assert read(total) == [2] * COUNT
    assert read(data, 2 * COUNT) == [index // 2 for index in range(2 * COUNT)]
    launch("mimic", None, allocate(), total)
    fill(data, 0x7FFB7FFB, None, 1)
    launch("consume", None, total, data)
    assert read(total, 1) == [0x7FFB7FFB]


def poison():
    call("cuMemFree_v2", c_uint64(zeros()))
    pooled, shared = output(c_uint64, "cuMemAllocAsync", c_size_t(4), None).value, zeros()
    launch("leak", None, shared)
    print(*(hex(values[0]) for values in (read(allocate()), read(pooled, 1), pinned()[1], read(shared))))


def early_look():
    """The host reads a download before it has waited for it."""
    (first, second), (address, values) = streams(), pinned()
    copy(address, zeros(), first)
    fill(allocate(), 0, second)
    call("cuStreamSynchronize", second)
    print(hex(values[0]))


def overtakes():
    print(sum(not hand_over(lambda *_: None) for _ in range(50)))


def order():
    log, lanes = zeros(), streams(4)
    for number in range(24):
        launch("sign", lanes[number % 4], log, number, threads=1)
    print(*read(log, 25)[1:])


if __name__ == "__main__":
    call("cuInit", 0)
    for name in sys.argv[1:]:
        context = c_void_p()
        call("cuCtxCreate_v2", byref(context), 0, c_int(0))
        with contextlib.suppress(*([CudaError] if name == "copy_overrun" else [])):
            globals()[name]()
