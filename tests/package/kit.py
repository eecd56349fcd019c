"""What the package's cases share. They run in one process with two devices; tests/test_package.py starts it."""

import contextlib
import ctypes
import functools
import math
import threading

import numpy as np
import pytest

import gpupool

driver = ctypes.CDLL("libcuda.so.1")
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Long enough that only a hang reaches it.
PATIENCE = 30
callbacks = []


@contextlib.contextmanager
def held(stream):
    """Stop a stream for the length of a block, and fail if the block waits for it. Gives what lets it go early."""
    go, gave_up = threading.Event(), []
    callbacks.append(HostFunction(lambda _: gave_up.append(not go.wait(PATIENCE))))
    assert driver.cuLaunchHostFunc(ctypes.c_void_p(stream.handle), callbacks[-1], None) == 0
    try:
        yield go.set
        assert not any(gave_up), "the host waited for the stream"
    finally:
        go.set()


def refused(kind, message):
    return pytest.raises(kind, match=message)


def counting(shape, dtype=np.float64, start=0):
    return np.arange(start, start + math.prod(shape)).reshape(shape).astype(dtype)


@functools.cache
def load_kernels():
    """Loading a module waits for the device, so a case that holds a stream does that first."""
    for device in range(2):
        gpupool.empty(1, device=device).fill(1)


class Interface:
    """An array that has only the CUDA Array Interface."""

    def __init__(self, memory, **changes):
        self.memory = memory
        self.__cuda_array_interface__ = memory.__cuda_array_interface__ | changes


class Tensor:
    """An array that has only DLPack, and work pending on `stream`."""

    def __init__(self, memory, stream=None):
        self.memory, self.stream = memory, stream

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def __dlpack__(self, *, stream, **options):
        if self.stream:
            gpupool.as_stream(Handle(stream)).wait(self.stream)
        return self.memory.__dlpack__(stream=-1, **options)


class OldTensor(Tensor):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)


class Handle:
    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle
