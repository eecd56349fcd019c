"""Programs built with nvcc, each of which checks itself, run unmodified."""

import json

import pytest

import toolkits

each_worker_route = pytest.mark.parametrize("route", ["shm", "tcp"])

PROGRAMS = {
    "kernels": (["kernels.cu"], []),
    "per_thread": (["per_thread.cu"], ["--default-stream", "per-thread"]),
    "groups": (["groups.cu"], []),
    "algorithms": (["algorithms.cu"], []),
    "processes": (["processes.cu"], []),
    "separate": (["separate.cu", "separate_part.cu"], ["-rdc=true"]),
}


def remarks(result):
    """What gpupool said, after naming the devices."""
    return [line for line in result.stderr.splitlines() if line.startswith("gpupool:")][1:]


@pytest.fixture(params=[12, 13])
def major(request):
    if not toolkits.COMPILERS[request.param]:
        pytest.skip("GPUPOOL_TEST_NVCC12 names no compiler")
    return request.param


@pytest.mark.quick
def test_kernels_and_variables(target, run_soft, route):
    assert run_soft(toolkits.nvcc(target, 13, "kernels.cu"), gpus=2, route=route).stdout == "ok\n"


@each_worker_route
def test_a_managed_variable_on_two_parts(target, run_soft, route):
    result = run_soft(toolkits.nvcc(target, 13, "parts.cu"), gpus=2, route=route, flags=["--slice", "1g.10gb"])
    assert result.stdout == "ok\n"


@each_worker_route
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(target, run_soft, major, name, route):
    sources, flags = PROGRAMS[name]
    result = run_soft(toolkits.nvcc(target, major, *sources, flags=flags), gpus=2, route=route, timeout=300)
    assert (result.stdout, remarks(result)) == ("ok\n", [])


@each_worker_route
def test_a_kernel_prints_and_asserts(target, run_soft, major, route):
    result = run_soft(toolkits.nvcc(target, major, "printing.cu"), route=route)
    assert result.stdout == "thread 0 of 1: scale 1.50\nok\n"
    assert "printing.cu:14: `value > 0`" in result.stderr


def test_a_module_that_is_not_used_is_not_loaded(target, run_soft, tmp_path):
    def bytes_sent(*sources):
        report = tmp_path / "report.json"
        run_soft(toolkits.nvcc(target, 13, *sources), gpus=2, route="shm", flags=["--report", report])
        return json.loads(report.read_text())["image_bytes_sent"]

    assert 0 < bytes_sent("kernels.cu", "separate_part.cu") == bytes_sent("kernels.cu")


def test_a_static_runtime_gets_one_message(target, run_soft, major, route):
    result = run_soft(toolkits.nvcc(target, major, "kernels.cu", cudart="static"), route=route, check=False)
    (ours,) = remarks(result)
    assert "`nvcc -cudart shared`" in ours and "`--route direct`" in ours
    assert result.returncode == 1
