"""Views take and give both protocols without waiting, keep their memory alive, and refuse bad input by name."""

import ctypes
import os
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from kit import Handle, Interface, OldTensor, Tensor, counting, driver, held, load_kernels, refused

import gpupool


@pytest.mark.parametrize("protocol", [Interface, Tensor, OldTensor])
def test_a_view_follows_its_producer_while_the_host_goes_on(protocol):
    load_kernels()
    memory, result = gpupool.zeros((4, 6), device=1), gpupool.zeros((3, 4))
    producer, consumer = gpupool.Stream(1), gpupool.Stream(0)
    part = memory[::-1, ::2].T
    array = Interface(part, stream=producer.handle) if protocol is Interface else protocol(part, producer)
    with held(producer):
        memory.fill(5, producer)
        view = gpupool.view(array)
        gpupool.copy(result[:1, :1], view[:1, :1], consumer)
        assert not consumer.query()
    assert (view.ptr, view.shape, view.strides, view.dtype, view.device) == (part.ptr, (3, 4), (16, -48), "f8", 1)
    assert result.to_host()[0, 0] == 5
    assert gpupool.view(view) is view


def test_consumers_are_ordered_after_queued_work():
    load_kernels()
    view, worker, consumer = gpupool.zeros(8), gpupool.Stream(), gpupool.Stream()
    with held(worker):
        view.fill(1, worker)
        view.__dlpack__(stream=consumer.handle)
        named = gpupool.as_stream(Handle(view.__cuda_array_interface__["stream"]))
        assert not consumer.query()
        assert not named.query()
    assert view.to_host(consumer).tolist() == [1] * 8
    worker.synchronize()
    assert view.__cuda_array_interface__["stream"] is None


def test_an_owner_outlives_its_views_and_their_queued_work():
    load_kernels()
    stream, result = gpupool.Stream(), gpupool.zeros(4)
    owner = Interface(gpupool.to_device(counting((8,))))
    watch, view = weakref.ref(owner), gpupool.view(owner)[::2]
    del owner
    with held(stream):
        gpupool.copy(result, view, stream)
        del view
        assert watch() is not None
        # What a freed block would be used for at once.
        others = [gpupool.zeros(8) for _ in range(4)]
    assert result.to_host(stream).tolist() == [0, 2, 4, 6]
    assert watch() is None
    del others


def test_arrays_do_not_use_up_streams():
    """A process has at most 4,096 through a worker."""
    stream, arrays = gpupool.Stream(), [gpupool.zeros(1) for _ in range(4200)]
    with held(stream):
        for array in arrays[:100]:
            array.fill(0, stream)
        named = {array.__cuda_array_interface__["stream"] for array in arrays[:100]}
        assert len(named) <= 32
        assert not any(gpupool.as_stream(Handle(handle)).query() for handle in named)
    stream.synchronize()


@pytest.mark.parametrize("copy", [gpupool.copy, lambda *pair: gpupool.bind_copy([pair])()])
def test_a_copy_with_no_stream_is_ordered_with_both_default_streams(copy):
    load_kernels()
    target, source, stream = gpupool.zeros(4), gpupool.zeros(4, device=1), gpupool.Stream(1)
    with held(stream):
        source.fill(1)
        copy(target, source)
        source.fill(2)
        assert not gpupool.as_stream(None, 0).query()
    assert target.to_host().tolist() == [1] * 4


def test_streams_are_equal_if_they_are_one_stream():
    stream = gpupool.Stream(1)
    assert {stream} == {gpupool.as_stream(Handle(stream.handle)), gpupool.bind_copy([], stream).stream}
    assert len({stream, gpupool.Stream(1), gpupool.as_stream(None, 0), gpupool.as_stream(None, 1)}) == 4


def test_dropping_an_idle_array_does_not_wait_for_the_device():
    view, stream = gpupool.empty(8), gpupool.Stream()
    with held(stream):
        del view


def test_a_capsule_keeps_memory_until_it_is_dropped():
    owner = Interface(gpupool.empty(4))
    watch, capsule = weakref.ref(owner), gpupool.view(owner).__dlpack__()
    del owner
    gpupool.as_stream(None, 0).synchronize()
    assert watch() is not None
    del capsule
    assert watch() is None


def test_memory_that_only_queued_work_holds_is_not_out_of_memory():
    free, stream = ctypes.c_size_t(), gpupool.Stream()
    context = ctypes.c_void_p()
    assert driver.cuStreamGetCtx(ctypes.c_void_p(stream.handle), ctypes.byref(context)) == 0
    assert driver.cuCtxPushCurrent_v2(context) == driver.cuMemGetInfo_v2(ctypes.byref(free), None) == 0
    assert driver.cuCtxPopCurrent_v2(None) == 0
    size = free.value * 2 // 3
    large = gpupool.empty(size, "u1")
    with refused(MemoryError, f"device 0 has no room for {size} bytes"):
        gpupool.empty(size, "u1")
    with held(stream) as let_go:
        large[:1].fill(0, stream)
        del large
        threading.Timer(0.05, let_go).start()
        assert gpupool.empty(size, "u1").nbytes == size


WAITS = {
    "stream": lambda stream, event, view: stream.synchronize(),
    "event": lambda stream, event, view: event.synchronize(),
    "download": lambda stream, event, view: view.to_host(stream),
    "upload": lambda stream, event, view: view.copy_from_host(np.ones(2)),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_lets_other_threads_run_and_answers_ctrl_c(name):
    stream, event, view = gpupool.Stream(), gpupool.Event(), gpupool.zeros(2)
    wait, main = WAITS[name], threading.get_ident()

    def interrupt():
        # This needs the GIL while the main thread is in the wait.
        while sys._current_frames()[main].f_code is not wait.__code__:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    with held(stream):
        event.record(stream)
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            wait(stream, event, view)
        other = threading.Thread(target=wait, args=(stream, event, view))
        other.start()
    other.join()
    stream.synchronize()
    assert event.query()


def test_events_time_and_order_streams():
    first, second = gpupool.Stream(0, high_priority=True), gpupool.Stream(1)
    start, end = gpupool.Event(timing=True), gpupool.Event(timing=True)
    with refused(ValueError, "start must be made with timing=True and recorded"):
        end.seconds_since(start)
    start.record(first)
    start.synchronize()
    with held(first):
        end.record(first)
        second.wait(end)
        time.sleep(0.02)
        assert not second.query()
    assert end.seconds_since(start) >= 0.02
    with refused(ValueError, "stream: it is of device 1, but the event is on device 0"):
        end.record(second)


def test_no_call_changes_the_current_context():
    before, after = ctypes.c_void_p(), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(before))
    gpupool.copy(gpupool.zeros((9, 9), device=1).T, gpupool.zeros((9, 9)))
    driver.cuCtxGetCurrent(ctypes.byref(after))
    assert before.value == after.value


def test_read_only_arrays_stay_so():
    view = gpupool.view(Interface(memory := gpupool.zeros(4), data=(memory.ptr, True)))
    assert view[1:].readonly
    assert gpupool.view(Tensor(view)).readonly
    assert view.__cuda_array_interface__["data"] == (memory.ptr, True)
    with refused(ValueError, "the view: it is read-only"):
        view.fill(0)
    with refused(BufferError, "version 1"):
        view.__dlpack__()


def test_errors_name_the_argument():
    view, host = gpupool.zeros((2, 3)), np.zeros((2, 3))
    for kind, message, call in [
        (TypeError, "array: it is a host array", lambda: gpupool.view(host)),
        (TypeError, "array: expected an array with DLPack .* not list", lambda: gpupool.view([1])),
        (TypeError, "source: it is a host array", lambda: gpupool.copy(view, host)),
        (
            TypeError,
            "source: its dtype is int32, but must be float64",
            lambda: gpupool.copy(view, gpupool.empty(6, "i4")),
        ),
        (ValueError, r"source: its shape is \(3, 2\), but must be \(2, 3\)", lambda: gpupool.copy(view, view.T)),
        (TypeError, r"pairs\[1\]: target: it is a host", lambda: gpupool.bind_copy([(view, view), (host, view)])),
        (TypeError, "stream: expected a stream", lambda: gpupool.copy(view, view, 7)),
        (ValueError, "stream: it is of device 1, but the view", lambda: view.fill(0, gpupool.Stream(1))),
        (TypeError, "value: expected a scalar for float64, not complex", lambda: view.fill(1j)),
        (OverflowError, "value: 256 does not fit in uint8", lambda: gpupool.empty(1, "u1").fill(256)),
        (TypeError, "array: its dtype is float32", lambda: view.copy_from_host(host.astype("f4"))),
        (ValueError, r"array: its shape is \(3,\)", lambda: view.copy_from_host([1, 2, 3])),
        (TypeError, r"use view\[index\].fill", lambda: view.__setitem__(0, 1)),
        (TypeError, "to_host.. to compare", lambda: view[0, 0] == 0),
        (TypeError, "to_host.. to compare", lambda: 0 in view[0]),
        (TypeError, "array: masked", lambda: gpupool.to_device(np.ma.array([1.0], mask=[True]))),
        (TypeError, "array: its dtype is float64", lambda: gpupool.empty(2, "i4").copy_from_host([1, 2.5])),
        (TypeError, "array: it is a device array", lambda: gpupool.to_device(view)),
        (TypeError, "dtype: the dtype object is not supported", lambda: gpupool.empty(1, object)),
        (TypeError, "dtype: the dtype >f4 is not supported", lambda: gpupool.empty(1, ">f4")),
        (ValueError, "shape: .* negative", lambda: gpupool.empty((2, -1))),
        (ValueError, "shape: .* too large", lambda: gpupool.empty((2**40, 2**40))),
        (ValueError, "shape: a view has at most 8 dimensions", lambda: gpupool.empty((1,) * 9)),
        (ValueError, "device: there is no device 2: this process has 2", lambda: gpupool.Stream(2)),
    ]:
        with refused(kind, message):
            call()


def test_a_wrong_interface_is_refused():
    view, host = gpupool.zeros(6), np.zeros(6)
    for kind, message, changes in [
        (ValueError, "not device memory", {"data": (host.ctypes.data, False)}),
        (ValueError, "not device memory", {"shape": (2**40,)}),
        (ValueError, "multiples of 8", {"shape": (2,), "strides": (4,)}),
        (ValueError, "do not match the shape", {"strides": (8, 8)}),
        (ValueError, "too large", {"strides": (2**62,)}),
        (ValueError, "has no `shape`", {"shape": None}),
        (TypeError, "`data` of its", {"data": 5}),
        (TypeError, "masked", {"mask": view}),
        (TypeError, "dtype <M8", {"typestr": "<M8[s]"}),
    ]:
        with refused(kind, f"array: .*{message}"):
            gpupool.view(Interface(view, **changes))
    assert gpupool.view(Interface(view, shape=(0, 3), data=(0, False))).to_host().shape == (0, 3)
