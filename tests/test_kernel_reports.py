"""What a kernel prints or does wrong reaches the user, and Ctrl-C stops one that never ends."""

import os
import re
import signal
import sys

from harness import PUPPET, Background, Node, answers, descendants, status, wait_until

INVALID_PTX = 218
PROGRAM = """\
import numpy as np
from numba import cuda

@cuda.jit
def greet(values):
    i = cuda.grid(1)
    values[i] = i
    cuda.cg.this_grid().sync()
    if i == 0:
        print("the sum of", len(values), "is", values[-1] * 32)

@cuda.jit(lineinfo=True)
def stray(values):
    if cuda.grid(1) == 37:
        values[1 << 40] = 1

values = cuda.device_array(64)
greet[4, 16](values)
cuda.synchronize()
print("waited", hex(values.__cuda_array_interface__["data"][0] + (8 << 40)), flush=True)
stray[4, 16](values)
cuda.synchronize()
"""


def test_text_and_faults_reach_the_program(run_soft, route, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    result = run_soft(sys.executable, program, route=route, check=False)
    printed, waited = result.stdout.splitlines()
    assert printed == "the sum of 64 is 2016.000000"
    place = r"in kernel __main__::stray, block \[2, 0, 0\], thread \[5, 0, 0\], at \S*program.py:15, PTX line \d+"
    assert re.search(rf"gpupool: device 0: illegal address {waited.removeprefix('waited ')} {place}", result.stderr)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in result.stderr.rpartition("Traceback")[2]


def test_invalid_ptx_is_explained_once_to_a_program_that_keeps_no_log(run_soft, route, tmp_path):
    module = tmp_path / "module.ptx"
    module.write_text(".version 7.0\n.target sm_52\n.address_size 64\n.entry k() { ret }\n")
    result = run_soft(*PUPPET, "init", f"load {module}", f"load {module}", route=route)
    assert answers(result) == ["ok", INVALID_PTX, INVALID_PTX]
    lent, line = result.stderr.splitlines()
    assert lent.startswith("gpupool: using software devices: ")
    assert re.fullmatch(r"gpupool: cannot load a module: .*line 4\b.* \(CUDA_ERROR_INVALID_PTX\)", line)


def test_ctrl_c_stops_python_in_a_wait_and_frees_the_device(gpupool, execute, tmp_path, route):
    with Node(gpupool, tmp_path, "--soft", 1, "--allow-direct") as node:
        run = node.run("--route", route, "--wait", "60s")
        with Background(*run, *PUPPET, "init", "spin") as job:
            assert [job.answer(), job.answer()] == ["ok", "spinning"]
            wait_until(lambda: is_in_a_wait(job), "the program waits for its kernel")
            os.killpg(job.pid, signal.SIGINT)
            assert job.finish() == -signal.SIGINT
            assert "outlasted Ctrl-C" in job.stderr()
            assert "KeyboardInterrupt" in job.stderr()
        assert answers(execute(*run, *PUPPET, "init")) == ["ok"]


def is_in_a_wait(job):
    """The puppet has said that it spins, so the next time that it sleeps is in the wait."""
    (program,) = (pid for pid, name in descendants(job.pid).items() if name.startswith("python"))
    return status(program)["State"].startswith("S")
