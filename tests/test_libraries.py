"""How cuBLAS, cuBLASLt and cuDNN are forwarded: order, waits, capture, errors, and the versions that nodes have."""

import json
import sys
from pathlib import Path

import pytest

from harness import OWN_FAILURE, WORKER_ROUTES, Node, answers, environment_of

USER = (sys.executable, Path(__file__).with_name("blas_user.py"))
NOT_SUPPORTED = 801
EXPECTED = {
    "held": [12, 1],
    "steps": 5050,
    "modes": [30, 3, 90],
    "pinned": 3,
    "captured": [0, 12],
    "devices": [3, 2],
    "convolution": True,
    "borrowed": 0,
    "mistakes": [[7, 7, 1, 7, 2000, 2000, 3000, 16, 9], 1],
}


def test_calls_give_the_same_results_on_every_route(run_soft, route):
    result = run_soft(*USER, *EXPECTED, route=route, gpus=2)
    assert dict(zip(EXPECTED, answers(result), strict=True)) == EXPECTED
    for words in ("cublasSgemm_v2: lda is 3", "cudnnCreateRNNDescriptor is not", "cuFFT is not", "cuSOLVER is not"):
        assert result.stderr.count(words) == 1, result.stderr


@pytest.mark.parametrize("route", WORKER_ROUTES)
def test_only_new_questions_cost_a_round_trip(run_soft, route, tmp_path):
    run_soft(*USER, "steps", "steps", "convolution", route=route, flags=("--report", tmp_path / "report.json"))
    waits = json.loads((tmp_path / "report.json").read_text())["waits"]
    trips = {wait["call"]: wait["round_trips"] for wait in waits if wait["call"].startswith(("cublas", "cudnn"))}
    assert trips.pop("cudnnBackendGetAttribute", 0) <= 2
    assert trips == {
        "cublasCreate_v2": 1,
        "cublasLtMatmulAlgoGetHeuristic": 1,
        "cudnnCreate": 1,
        "cudnnBackendFinalize": 3,
    }


def test_calls_work_under_a_quota_with_offload_and_across_slices(run_soft):
    for flags in (("--memory", "64MiB", "--offload", "64MiB"), ("--slice", "1g")):
        assert answers(run_soft(*USER, "devices", "steps", gpus=2, flags=flags)) == [[3, 2], 5050]


@pytest.mark.parametrize(
    ("scene", "status", "name"), [("overlooked", 15, "cublasStrmm_v2"), ("late", 0, "cublasGemmEx")]
)
def test_work_that_was_not_done_fails_the_context(run_soft, scene, status, name):
    result = run_soft(*USER, scene, route="shm")
    assert answers(result) == [[status, NOT_SUPPORTED]]
    assert name in result.stderr


def test_a_queued_call_that_cudnn_refuses_comes_with_its_reason(run_soft):
    result = run_soft(*USER, "mismatched", route="shm")
    assert answers(result) == [[0, 1]]
    (line,) = (line for line in result.stderr.splitlines() if "Inference failed on the node (status 2000: " in line)
    assert "types do not agree" in line


def test_the_libraries_settings_are_the_nodes_and_a_program_is_told_so(gpupool, run_soft, tmp_path):
    settings = {"NVIDIA_TF32_OVERRIDE": "0", "CUBLAS_WORKSPACE_CONFIG": ":16:8", "CUDNN_LOGLEVEL_DBG": "1"}
    with Node(gpupool, tmp_path, "--soft", 1, env=settings) as node, node.job() as job:
        assert job.ask("init") == "ok"
        (worker,) = node.workers()
        assert settings.items() <= environment_of(worker).items()
    result = run_soft(*USER, "created", route="shm", env=settings)
    assert result.stderr.count("NVIDIA_TF32_OVERRIDE counts only if it is set there too") == 1


def test_a_node_is_asked_for_what_a_program_needs(run_soft):
    run_soft("true", flags=("--needs", "cuda=12.4,cublas,cudnn>=9"))
    result = run_soft("true", flags=("--needs", "cudnn=99"), check=False)
    assert result.returncode == OWN_FAILURE
    assert "no node has cuDNN 99.0 or later" in result.stderr
    assert "cuDNN 9." in result.stderr
