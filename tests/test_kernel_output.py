"""What kernels print reaches the program's own streams by the time that its wait returns."""

import sys

PROGRAM = r'''
import ctypes, os
from cuda.core import Device, LaunchConfig, Program, launch

device = Device(0)
device.set_current()
stream, libc = device.create_stream(), ctypes.CDLL(None)
code = Program(r"""
extern "C" __global__ void count() { for (int i = 0; i < 5000; i++) printf("line %d of the kernel\n", i); }
extern "C" __global__ void insist() { assert(threadIdx.x == 7); }
""", "c++").compile("ptx")

libc.printf(b"before\n")
launch(stream, LaunchConfig(grid=1, block=1), code.get_kernel("count"))
stream.sync()
os.write(1, b"after\n")
try:
    launch(stream, LaunchConfig(grid=1, block=1), code.get_kernel("insist"))
    stream.sync()
except Exception as error:
    os.write(2, f"raised {error}\n".encode())
os._exit(0)
'''


def test_printf_and_assert_keep_their_order_with_the_programs_output(run_soft, route):
    result = run_soft(sys.executable, "-c", PROGRAM, route=route)
    assert result.stdout.splitlines() == ["before", *(f"line {i} of the kernel" for i in range(5000)), "after"]
    driver_said, raised, _ = result.stderr.partition("raised CUDA_ERROR_ASSERT")
    assert raised
    assert "threadIdx.x == 7" in driver_said
