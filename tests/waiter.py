"""Programs that make the host wait on lines that are marked by a comment. The argument names one."""

import ctypes
import itertools
import sys
import threading
from ctypes import c_void_p

from puppet import call, output


def start():
    call("cuInit", 0)
    context = output(c_void_p, "cuDevicePrimaryCtxRetain", 0)
    call("cuCtxSetCurrent", context)
    return ctypes.CDLL("libcuda.so.1"), context


def numba():
    import numpy as np
    from numba import cuda

    @cuda.jit
    def add(a, b):
        a[cuda.grid(1)] += b[cuda.grid(1)]

    class Foreign:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    stream = cuda.stream()
    a, b = (cuda.device_array(32, stream=stream) for _ in range(2))
    for _ in range(5):
        add[1, 32, stream](a, b)  # no wait
        add[1, 32, stream](Foreign(a), Foreign(b))  # foreign
        add[1, 32](a, np.ones(32))  # host array
        cuda.synchronize()  # explicit
    c = cuda.device_array(32)
    for index in range(5):
        c[index]  # element


def threads():
    driver, context = start()

    def work():
        driver.cuCtxSetCurrent(context)
        for _ in range(20):
            driver.cuCtxSynchronize()  # released

    crew = [threading.Thread(target=work) for _ in range(3)]
    for thread in crew:
        thread.start()
    for thread in crew:
        thread.join()
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()  # held


def deadlock():
    """A library waits under a lock of its own, for which another thread asks while it holds the GIL."""
    driver, _ = start()
    released, held = ctypes.CDLL(sys.argv[2]), ctypes.PyDLL(sys.argv[2])

    def contend():
        released.await_lock()
        held.take_lock()

    other = threading.Thread(target=contend)
    other.start()
    assert released.call_under_lock(driver.cuCtxSynchronize) == 0
    other.join()


def daemons():
    driver, context = start()
    busy = threading.Barrier(4)

    def work():
        driver.cuCtxSetCurrent(context)
        for turn in itertools.count():
            driver.cuCtxSynchronize()  # for ever
            if turn == 10:
                busy.wait()

    for _ in range(3):
        threading.Thread(target=work, daemon=True).start()
    busy.wait()


def odd_name():
    exec(compile("driver.cuCtxSynchronize()", "é\x1b[2J\n.py", "exec"), {"driver": start()[0]})


if __name__ == "__main__":
    globals()[sys.argv[1]]()
