"""cuda.core: links of LTO-IR, alone and mixed with PTX, with a current context and without."""

import threading

import numpy as np
from cuda.core import Device, LaunchConfig, Linker, LinkerOptions, Program, ProgramOptions, launch
from numba import cuda

OUTER = 'extern "C" __device__ float inner(float); extern "C" __device__ float outer(float x) { return inner(x) + 1; }'
INNER = 'extern "C" __device__ float inner(float x) { return 3 * x; }'
KERNEL = 'extern "C" __device__ float outer(float); extern "C" __global__ void apply(float *x) { *x = outer(*x); }'


def main():
    device = Device(0)
    device.set_current()
    arch, stream = f"sm_{device.arch}", device.create_stream()

    def unit(source, kind):
        lto = kind == "ltoir" or None
        options = ProgramOptions(arch=arch, relocatable_device_code=True, link_time_optimization=lto)
        return Program(source, "c++", options).compile(kind)

    kernel, inner = unit(KERNEL, "ltoir"), unit(INNER, "ltoir")
    linked = []

    def link(*units):
        linked.append(Linker(*units, options=LinkerOptions(arch=arch, link_time_optimization=True)).link("cubin"))

    optimised = (kernel, unit(OUTER, "ltoir"), inner)
    link(*optimised)
    # Only PTX calls `inner`, so optimising the LTO-IR by itself drops it.
    link(kernel, unit(OUTER, "ptx"), inner)
    without_context = threading.Thread(target=link, args=optimised)
    without_context.start()
    without_context.join()
    assert len(linked) == 3
    for code in linked:
        value = cuda.managed_array(1, np.float32)
        value[0] = 4
        launch(stream, LaunchConfig(grid=1, block=1), code.get_kernel("apply"), value.ctypes.data)
        stream.sync()
        assert value[0] == 13

    try:
        link(kernel)
    except Exception as error:
        assert "outer" in str(error), error
    else:
        raise AssertionError("a link with an undefined function succeeded")


if __name__ == "__main__":
    main()
