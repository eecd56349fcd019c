"""The Python package. Most of its cases are in tests/package, and run in one process that has two devices."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("package")
MPI_PROGRAM = (Path(sys.executable).with_name("mpiexec"), "-n", 2, sys.executable, CASES / "with_mpi.py")
ADVICE = "gpupool.Communicator.from_mpi"
AS_A_RANK = {"PMI_RANK": 0}


@pytest.mark.parametrize("route", ["shm", *(pytest.param(r, marks=pytest.mark.exhaustive) for r in ("direct", "tcp"))])
def test_the_cases_pass(run_soft, route):
    options = ("--noconftest", "-q", "-p", "no:cacheprovider", *sorted(CASES.glob("cases_*.py")))
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": None}
    result = run_soft(sys.executable, "-m", "pytest", *options, gpus=2, route=route, env=env, timeout=300)
    assert re.search(r"^\d+ passed", result.stdout, re.M), result.stdout


def test_a_download_is_the_only_wait_of_a_loop(run_soft, tmp_path):
    program = """
import gpupool
stream, near, far = gpupool.Stream(), gpupool.zeros((8, 8)), gpupool.to_device([[1.0] * 8] * 8, device=1)
for _ in range(10):
    near.fill(2, stream)
    gpupool.copy(near[::-1], far.T, stream)
    assert near[3].to_host(stream).sum() == 8
"""
    run_soft(sys.executable, "-c", program, gpus=2, route="tcp", flags=("--report", tmp_path / "report.json"))
    assert json.loads((tmp_path / "report.json").read_text())["host_waits"] == 10


def test_the_stub_declares_what_the_core_has(execute, tmp_path):
    program = """
import ast, inspect, pathlib
from gpupool import _core
def public(names): return {name for name in names if not name.startswith("_")}
def check(nodes, owner):
    declared = {node.name: node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    assert public(declared) == public(vars(owner)), owner
    for name in public(declared):
        node, actual = declared[name], getattr(owner, name)
        assert actual.__doc__, name
        if isinstance(node, ast.ClassDef):
            check(node.body, actual)
        elif callable(actual):
            wanted = [each.arg for each in (*node.args.args, node.args.vararg, *node.args.kwonlyargs) if each]
            assert wanted == list(inspect.signature(actual).parameters), name
check(ast.parse(pathlib.Path(_core.__file__).with_name("_core.pyi").read_text()).body, _core)
assert "libcuda" not in pathlib.Path("/proc/self/maps").read_text()
"""
    execute(sys.executable, "-c", program, cwd=tmp_path)


def test_with_no_device_the_first_call_says_how_to_get_one(execute):
    program = "import gpupool; gpupool.device_count()"
    result = execute(sys.executable, "-c", program, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert re.search(r"gpupool.CudaError: .*`gpupool run --", result.stderr)


def test_a_communicator_starts_from_mpi4py_and_a_wait_raises_its_failure(run_soft):
    output = run_soft(*MPI_PROGRAM, "communicate", gpus=2, route="shm").stdout
    assert len(re.findall(r"failed: .*ncclAllReduce", output)) == 2, output


@pytest.mark.parametrize("size", [8, 4 << 20])
def test_a_device_buffer_given_to_mpi_gets_advice(run_soft, size):
    result = run_soft(*MPI_PROGRAM, size, route="shm", check=False)
    assert result.returncode != 0
    assert ADVICE in result.stderr


@pytest.mark.parametrize("crash", ["ctypes.string_at(8)", "os.kill(os.getpid(), signal.SIGSEGV)"])
@pytest.mark.parametrize("handler", [(), ("-X", "faulthandler")])
def test_other_segmentation_faults_take_their_course(run_soft, crash, handler):
    program = f"import ctypes, os, signal; assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0; {crash}"
    result = run_soft(sys.executable, *handler, "-c", program, route="shm", env=AS_A_RANK, check=False)
    assert result.returncode in (-signal.SIGSEGV, 128 + signal.SIGSEGV)
    assert ("Fatal Python error" in result.stderr) == bool(handler)
    assert ADVICE not in result.stderr


def test_a_program_that_handles_its_own_faults_is_unharmed(execute, run_soft, tmp_path):
    execute("cc", "-w", "-o", tmp_path / "faults", CASES / "own_faults.c", "-ldl")
    script = 'for when in before after; do for stack in own spare; do "$0" $when $stack || exit; done; done'
    assert ADVICE not in run_soft("sh", "-c", script, tmp_path / "faults", route="shm", env=AS_A_RANK).stderr


def test_only_a_process_of_mpi_gets_a_handler(run_soft):
    program = """
import ctypes, os, signal, sys
if sys.argv[1] == "mpi":
    import mpi4py
    mpi4py.rc.initialize = False
    import mpi4py.MPI
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
[caught] = [line.split()[1] for line in open("/proc/self/status") if line.startswith("SigCgt")]
print(int(caught, 16) >> (signal.SIGSEGV - 1) & 1)
"""
    result = run_soft("sh", "-c", '"$0" -c "$1" plain && "$0" -c "$1" mpi', sys.executable, program, route="shm")
    assert result.stdout.split() == ["0", "1"]


@pytest.mark.exhaustive
def test_work_goes_on_long_after_an_interrupted_wait(run_soft):
    program = """
import os, signal, threading, time
import gpupool, pytest
from kit import held
stream, view = gpupool.Stream(), gpupool.zeros(2)
with held(stream):
    threading.Timer(0.1, os.killpg, (0, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        view.to_host(stream)
    # A wait that could not answer would have been ended, with the process's use of its devices, after 3 s.
    time.sleep(4.5)
assert view.to_host(stream).tolist() == [0, 0]
"""
    run_soft(sys.executable, "-c", program, route="shm", cwd=CASES)
