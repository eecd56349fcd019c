"""Bound launches of Numba's kernels and cuda.core's, views in Numba's own launches, and graphs."""

import ctypes
import enum
import weakref

import cuda.core as core
import numpy as np
import pytest
from kit import Interface, counting, held, load_kernels, refused
from numba import cuda

import gpupool

cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
SOURCE = """
struct Pair { int scale; double shift; };
extern "C" __global__ void affine(float *out, Pair pair, short count, float factor) {
    extern __shared__ float kept[];
    kept[threadIdx.x] = out[threadIdx.x] * pair.scale + pair.shift;
    if (threadIdx.x < count) out[threadIdx.x] = kept[threadIdx.x] * factor;
}
"""


class Pair(ctypes.Structure):
    _fields_ = (("scale", ctypes.c_int), ("shift", ctypes.c_double))


class Colour(enum.Enum):
    RED = 3


@cuda.jit("void(float64[:, :], float64[:, :], float32)")
def add(target, source, amount):
    i, j = cuda.grid(2)
    if i < target.shape[0] and j < target.shape[1]:
        target[i, j] = source[i, j] + amount


@cuda.jit
def store(out, small, flag, half, number, colour, pair):
    out[0], out[1], out[2], out[3] = small, flag, np.float32(half), number
    out[4], out[5] = colour.value, pair[0][()] + pair[1]


def test_scalars_change_and_buffers_swap_on_either_device():
    host = counting((4, 6))
    for device in (0, 1):
        first, second, third = (gpupool.to_device(host, device) for _ in range(3))
        stream = gpupool.Stream(device)
        launch = gpupool.bind(add, 1, (4, 4), (second[::-1, ::2], first[:, 1::2], 1), stream)
        with held(stream):
            launch()
            launch.swap("target", 1)
            launch["amount"] = 0.5
            launch()
            launch[0] = third.T[:3].T
            launch()
        expected = host[:, 1::2] + 1.5
        np.testing.assert_array_equal(first.to_host()[:, 1::2], expected)
        np.testing.assert_array_equal(third.to_host()[:, :3], expected)
        assert (len(launch), launch[-1], launch.stream.handle) == (3, 0.5, stream.handle)


def test_each_call_of_a_launch_is_known_to_the_arrays_that_it_has_then():
    first, second = gpupool.zeros((1, 1)), gpupool.zeros((1, 1))
    launch = gpupool.bind(add, 1, 1, (first, first, 1), gpupool.Stream())
    for view in (first, first, second, second):
        if launch[0] is not view:
            launch[0] = view
        with held(launch.stream):
            launch()
            assert view.__cuda_array_interface__["stream"] is not None
        launch.stream.synchronize()
        # This makes the array forget the stream.
        view.to_host()


def test_a_cooperative_kernel_gets_its_arguments():
    @cuda.jit
    def rotate(out, shift):
        out[cuda.blockIdx.x] = cuda.blockIdx.x + shift
        cuda.cg.this_grid().sync()
        if cuda.blockIdx.x == 0:
            out[0] = out[1]

    out = gpupool.zeros(2)
    launch = gpupool.bind(rotate, 2, 1, (out, np.int8(0)))
    launch["shift"] = 5
    launch()
    assert out.to_host().tolist() == [6, 6]
    gpupool.bind(cuda.jit(lambda: None), 1, 1, ())()


def test_every_kind_of_scalar_arrives():
    out, ten = gpupool.zeros(6, "c16"), gpupool.to_device(10.0)
    launch = gpupool.bind(
        store, 1, 1, (out, np.int8(-3), True, np.float16(1.5), np.complex64(2j), Colour.RED, (ten, 7))
    )
    launch()
    assert out.to_host().tolist() == [-3, 1, 1.5, 2j, 3, 17]
    with refused(OverflowError, r"argument 1 \(small\): 128 does not fit in int8"):
        launch["small"] = 128
    with refused(TypeError, r"argument 6 \(pair\): item 1: expected a scalar for int64, not float"):
        launch["pair"] = (ten, 0.5)
    with refused(ValueError, r"argument 0 \(out\): the kernel needs it to be contiguous"):
        launch["out"] = out[::-1]


def test_numba_takes_views_and_gpupool_takes_numbas_arrays_and_streams_with_no_wait():
    load_kernels()
    host, stream = counting((4, 4)), cuda.stream()
    array, view = cuda.to_device(host, stream=stream), gpupool.zeros((4, 4))
    gpupool.bind(add, 1, 1, (view, view, 0))
    with held(gpupool.as_stream(stream)):
        source = gpupool.view(array)
        add[1, (4, 4), stream](view[::-1], source.T, 1)
        gpupool.bind(add, 1, (4, 4), (array, view, 1), stream)()
    np.testing.assert_array_equal(array.copy_to_host(), host.T[::-1] + 2)
    np.testing.assert_array_equal(cuda.as_cuda_array(view).copy_to_host(), host.T[::-1] + 1)


def test_a_kernel_of_cuda_core_gets_pointers_scalars_and_structures():
    device = core.Device(0)
    device.set_current()
    stream = device.create_stream()
    code = core.Program(SOURCE, "c++", core.ProgramOptions(arch=f"compute_{device.arch}")).compile("ptx")
    out = gpupool.to_device(np.arange(4, dtype="f4"))

    def bind(*args, shared_bytes=64 << 10):
        return gpupool.bind(code.get_kernel("affine"), 1, 4, args, stream, shared_bytes=shared_bytes)

    launch = bind(out, Pair(2, 1.0), 3, 1.0)
    launch()
    launch[2], launch[3] = 1, -2
    launch()
    assert out.to_host(stream).tolist() == [-6, 3, 5, 3]
    shared = core.utils.StridedMemoryView.from_dlpack(out[1:], stream_ptr=int(stream.handle))
    assert (shared.ptr, shared.shape, shared.dtype) == (out.ptr + 4, (3,), "f4")
    for kind, message, call in [
        (TypeError, "argument 3: it has 8 bytes, but the kernel takes 4", lambda: bind(out, Pair(), 1, np.float64(1))),
        (TypeError, "argument 1: it has 4 bytes, but the kernel takes 16", lambda: bind(out, ctypes.c_int(), 1, 1.0)),
        (TypeError, "argument 2: .* type str", lambda: bind(out, Pair(), "1", 1.0)),
        (ValueError, "argument 0: .* contiguous", lambda: bind(out[::2], Pair(), 1, 1.0)),
        (ValueError, "shared_bytes: 1048576 is more", lambda: bind(out, Pair(), 1, 1.0, shared_bytes=1 << 20)),
    ]:
        with refused(kind, message):
            call()


def test_errors_name_the_argument():
    view = gpupool.zeros((4, 4))
    launch = gpupool.bind(add, 1, 1, (view, view, 0))
    for kind, message, source in [
        (TypeError, "it is a host array", np.zeros((4, 4))),
        (TypeError, "its dtype is float32, but must be float64", gpupool.empty((4, 4), "f4")),
        (ValueError, r"its shape is \(4,\)", view[0]),
        (ValueError, "it is on device 1, but the kernel's stream is on device 0", gpupool.empty((4, 4), device=1)),
        (ValueError, "it is read-only", Interface(view, data=(view.ptr, True))),
        (TypeError, "expected .* not str", "text"),
    ]:
        with refused(kind, rf"argument 1 \(source\): {message}"):
            gpupool.bind(add, 1, 1, (view, source, 0))
        with refused(kind, rf"argument 1 \(source\): {message}"):
            launch["source"] = source
    assert launch["source"] is view
    for kind, message, call in [
        (TypeError, "args: the kernel takes 3 arguments, not 2", lambda: gpupool.bind(add, 1, 1, (view, view))),
        (TypeError, "args: expected a tuple", lambda: gpupool.bind(add, 1, 1, view)),
        (TypeError, "kernel: expected", lambda: gpupool.bind(print, 1, 1, ())),
        (ValueError, "kernel: .*debug", lambda: gpupool.bind(cuda.jit(debug=True, opt=False)(lambda: None), 1, 1, ())),
        (ValueError, r"grid: \(0,\)", lambda: gpupool.bind(add, 0, 1, (view, view, 0))),
        (ValueError, "block: it has 2048 threads", lambda: gpupool.bind(add, 1, (64, 32), (view, view, 0))),
        (KeyError, "no argument named other", lambda: launch["other"]),
        (IndexError, "no argument 3", lambda: launch[3]),
        (TypeError, r"argument 0 \(target\): expected an array", lambda: launch.swap(0, 2)),
    ]:
        with refused(kind, message):
            call()


def test_a_graph_repeats_a_step_of_two_devices_and_keeps_what_it_uses():
    streams, host = [gpupool.Stream(device) for device in (0, 1)], counting((8, 8))
    near, owner = gpupool.to_device(host), Interface(gpupool.empty((8, 8), device=1))
    watch, far = weakref.ref(owner), gpupool.view(owner)
    launch = gpupool.bind(add, 1, (8, 8), (far, far, 1), streams[1])
    with gpupool.capture(*streams) as graph:
        gpupool.copy(far, near.T, streams[1])
        launch()
        streams[0].wait(streams[1])
        gpupool.copy(near, far, streams[0])
        add[1, (8, 8), cuda.external_stream(streams[0].handle)](near, near, 10)
    del owner, far, launch
    np.testing.assert_array_equal(near.to_host(), host)
    with held(streams[1]):
        graph(times=3)
        assert not streams[0].query()
    np.testing.assert_array_equal(near.to_host(), host.T + 33)
    assert watch() is not None
    del graph
    assert watch() is None


def test_a_failed_capture_leaves_its_streams_working():
    view, stream, stray = gpupool.zeros(2), gpupool.Stream(), gpupool.Stream()
    for kind, message, body in [
        (ZeroDivisionError, "division", lambda: 1 / 0),
        (RuntimeError, r"to_host\(\) cannot be captured", lambda: view.to_host(stream)),
        (gpupool.CudaError, "cannot wait for a stream", stream.synchronize),
        (gpupool.CudaError, "name one of the captured streams", lambda: view.fill(0)),
        (gpupool.CudaError, "Pass every stream", lambda: (stray.wait(stream), view.fill(0, stray))),
        (RuntimeError, "already being captured", lambda: gpupool.capture(stream).__enter__()),
    ]:
        with refused(kind, message), gpupool.capture(stream) as graph:
            view.fill(1, stream)
            body()
        with pytest.raises(RuntimeError, match="only after"):
            graph()
        assert view.to_host(stream).tolist() == [0, 0]
    with refused(ValueError, "stream: a default stream cannot be captured"):
        gpupool.capture(cuda.default_stream())
