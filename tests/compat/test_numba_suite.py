"""numba-cuda's own test suite has its known outcomes through a worker."""

import re
import sys
from pathlib import Path

import pytest

import toolkits
from harness import WORKER_ROUTES

RUN = (sys.executable, Path(__file__).with_name("numba_suite") / "run.py")
LEAST_PASSES = 1900


@pytest.mark.parametrize("route", WORKER_ROUTES)
def test_whole_suite(execute, gpupool, route):
    flags = ("--gpupool", gpupool, "--route", route, "--nvcc", toolkits.COMPILERS[13])
    summary = execute(*RUN, *flags, timeout=4 * 3600).stdout
    print(summary)
    assert int(re.search(r"(\d+) passed", summary)[1]) >= LEAST_PASSES


@pytest.mark.quick
def test_host_and_managed_memory(execute, gpupool):
    files = ("cudadrv/test_host_alloc", "cudadrv/test_pinned", "cudadrv/test_managed_alloc")
    assert " passed" in execute(*RUN, "--gpupool", gpupool, "--route", "tcp", *files, timeout=300).stdout
