"""conda-forge's PyTorch on software devices. Most of the programs compare their own results with the CPU's."""

import json
import re
import sys
import sysconfig
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
MIB = 1 << 20
FEATURES = (
    "mixed_precision",
    "flash_attention",
    "tuned_convolutions",
    "recurrent_layers",
    "run_time_kernels",
    "random_numbers",
    "graphs",
    "fused_optimiser_and_checkpoint",
    "two_devices",
    "shared_tensors",
    "profiled",
)


@pytest.fixture(params=("shm", "tcp"))
def route(request):
    return request.param


@pytest.fixture
def run(run_soft, route, tmp_path):
    """Runs Python in the programs' folder. The result has the run's `report`."""

    def run(*words, flags=(), **options):
        report = tmp_path / "report.json"
        flags = ("--soft-model", "sm120", "--report", report, *flags)
        result = run_soft(sys.executable, *words, route=route, flags=flags, cwd=PROGRAMS, timeout=1800, **options)
        print(result.stdout, result.stderr)
        result.report = json.loads(report.read_text())
        return result

    return run


def test_three_models_train_as_on_the_cpu(run):
    result = run("train.py", "mlp", "cnn", "transformer")
    assert result.stdout.count("of the CPU's") == 3
    assert result.report["kernels_launched"] > 1000
    # PyTorch has kernels of its own to fall back on.
    assert {"cudnnBackendFinalize", "cublasLtMatmulAlgoGetHeuristic"} <= {it["call"] for it in result.report["waits"]}


def test_distilgpt2_writes_what_it_does_on_the_cpu(run):
    assert run("generate.py").report["kernels_launched"] > 1000


def test_two_ranks_match_one_process(run):
    result = run("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "parallel.py", gpus=2)
    assert result.stdout.count("of 2 matches") == 2


def test_a_data_loader_forks_workers_and_pins_batches(run):
    assert run("loader.py").report["bytes_to_device"] >= 3 * MIB


def test_the_quota_is_shown_and_kept(run):
    seen = json.loads(run("memory.py", 6, flags=("--memory", "144MiB")).stdout)
    assert seen == {"total": 144 * MIB, "free": 144 * MIB, "left": 16 * MIB, "tensors": 4, "error": "OutOfMemoryError"}


def test_offload_lets_the_same_program_finish(run):
    result = run("memory.py", 6, flags=("--memory", "144MiB", "--offload", "128MiB"))
    seen = json.loads(result.stdout)
    assert (seen["total"], seen["tensors"], seen["error"]) == (272 * MIB, 6, None)
    assert result.report["offloaded_bytes_peak"] >= 48 * MIB


def test_a_warm_step_makes_no_more_round_trips_than_it_has_waits(run):
    short, long = (run("steps.py", count).report for count in (5, 25))
    assert long["host_waits"] - short["host_waits"] == 3 * 20
    # A wait is no round trip if its work is already done, so only the other calls can be compared exactly.
    assert all(call["round_trips"] <= call["host_waits"] for call in long["waits"] if call["host_waits"])
    questions = [
        {call["call"]: call["round_trips"] for call in report["waits"] if not call["host_waits"]}
        for report in (short, long)
    ]
    assert questions[0] == questions[1]


def test_a_library_that_is_not_forwarded_is_named(run):
    result = run("refused.py")
    errors = json.loads(result.stdout)
    assert list(errors) == ["cuFFT", "cuSPARSE", "cuSOLVER", "cuDNN"]
    for library, error in errors.items():
        assert library.lower() in error.lower()
        assert any(line.startswith("gpupool:") and library in line for line in result.stderr.splitlines())


def test_common_features(run):
    assert run("features.py", *FEATURES, gpus=2).stdout.split() == list(FEATURES)


def test_torch_compile(run):
    # conda-forge's Triton comes without the header, and looks for the assembler under another name.
    env = {
        "CPATH": Path(sysconfig.get_path("purelib"), "nvidia/cuda_runtime/include"),
        "TRITON_PTXAS_BLACKWELL_PATH": Path(sys.prefix, "bin/ptxas"),
    }
    assert run("features.py", "compiled", env=env).stdout == "compiled\n"


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators_keep_to_the_quota(run, setting):
    seen = json.loads(
        run("memory.py", 6, flags=("--memory", "144MiB"), env={"PYTORCH_CUDA_ALLOC_CONF": setting}).stdout
    )
    assert (seen["total"], seen["tensors"], seen["error"]) == (144 * MIB, 4, "OutOfMemoryError")


@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["shm"])
@pytest.mark.parametrize(("dtype", "least"), [("float32", 570), ("int64", 400)])
def test_an_operator_matches_the_cpu_or_names_a_library(run, dtype, least):
    found = [json.loads(line) for line in run("operators.py", dtype).stdout.splitlines()]
    others = [it for it in found if it["outcome"] != "same"]
    print(f"{len(found)} operators, of which {len(others)} are refused")
    assert not [it for it in others if not re.search("cufft|cusparse|cusolver", it["why"], re.IGNORECASE)]
    assert len(found) - len(others) >= least


def test_the_wrong_model_is_told_the_right_one(run_soft):
    result = run_soft(sys.executable, "-c", "import torch; torch.ones(4, device='cuda').cpu()", check=False)
    assert result.returncode == 1
    assert "use `--soft-model sm120`" in result.stderr
