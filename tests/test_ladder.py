"""The Jacobi ladder and the hydrodynamics example, which check themselves, and the waits that they make."""

import ast
import collections
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

RUNGS = ["naive", "views", "ordered", "overlapped", "graph"]
GPUS, STEPS, NORMS = 2, 21, 3


def functions_by_line(source):
    """For each line of a method, its name as `Class.method`."""
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    methods = [(owner, node) for owner in classes for node in owner.body if isinstance(node, ast.FunctionDef)]
    return {
        line: f"{owner.name}.{method.name}"
        for owner, method in methods
        for line in range(method.lineno, method.end_lineno + 1)
    }


@pytest.fixture(scope="module")
def climb(root, run_soft, tmp_path_factory):
    """One run of all rungs: its output, and its host waits by method and then by the line's text and the call."""
    ladder, file = root / "examples/jacobi_ladder.py", tmp_path_factory.mktemp("ladder") / "report.json"
    sizes = ("--size=37", f"--iterations={STEPS}", f"--norm-every={STEPS // NORMS}")
    result = run_soft(sys.executable, ladder, *sizes, gpus=GPUS, flags=("--report", file))
    report, source = json.loads(file.read_text()), ladder.read_text()
    functions, lines = functions_by_line(source), source.splitlines()
    waits = collections.defaultdict(collections.Counter)
    for site in report["wait_sites"]:
        assert Path(site["file"]).name == ladder.name
        waits[functions[site["line"]]][lines[site["line"] - 1].strip(), site["call"]] += site["count"]
    assert sum(site["count"] for site in report["wait_sites"]) == report["host_waits"], "a wait has no site"
    return result, waits


def test_every_rung_matches_numpy(climb):
    assert re.findall(r"^(\w+) .*OK: matches NumPy", climb[0].stdout, re.M) == RUNGS


def test_the_finder_names_the_lines_at_which_the_naive_rung_waits(climb):
    result, waits = climb
    assert waits["Naive.step"] == {("cuda.synchronize()", "cuCtxSynchronize"): STEPS * GPUS}
    # Neither of these lines looks like a wait. The second rung has the same norm.
    assert waits["Naive.norm"] == {
        ("total.copy_to_device(np.zeros(1))", "cuMemcpyHtoD_v2"): 2 * NORMS * GPUS,
        ("squares += total[0]", "cuMemcpyDtoH_v2"): 2 * NORMS * GPUS,
    }
    assert re.search(r"jacobi_ladder.py:\d+ .*cuCtxSynchronize", result.stderr)


def test_the_tuned_rungs_wait_only_for_the_norm(climb):
    _, waits = climb
    in_loop = {name for name in waits if not name.endswith((".__init__", ".result"))}
    assert in_loop == {"Naive.step", "Naive.norm", "Views.step", "Ordered.norm"}
    # The three tuned rungs share that method.
    assert all(".to_host(stream)" in line for line, _ in waits["Ordered.norm"])
    assert set(waits["Ordered.norm"].values()) == {3 * NORMS * GPUS}


def test_the_tuned_hydro_passes_its_checks(root, run_soft):
    sizes = ("--rows=33", "--columns=7", "--look-every=7")
    result = run_soft(sys.executable, root / "examples/hydro.py", "--form=graph", *sizes, gpus=2)
    assert "error of density" in result.stdout
    assert "OK: matches NumPy" in result.stdout
    assert "Traceback" not in result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(("route", "gpus"), [("direct", 1), ("shm", 4), ("tcp", 3)])
@pytest.mark.parametrize("command", ["jacobi_ladder.py --size=9", "hydro.py --rows=41", "race_twins.py --check"])
def test_all_forms_and_twins_agree(root, run_soft, route, gpus, command):
    program, flag = command.split()
    result = run_soft(sys.executable, root / "examples" / program, flag, gpus=gpus, route=route, timeout=300)
    assert "OK: " in result.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("example", ["jacobi", "hydro"])
def test_the_twins_launch_the_same_kernels_in_the_same_order(root, run_soft, tmp_path, example):
    command = (sys.executable, root / "examples/race_twins.py", "--check", "--kernels=real", f"--example={example}")
    run_soft(*command, gpus=2, flags=("--record", tmp_path / "trace.json"), timeout=300)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    process = {event["args"]["correlation"]: event["pid"] for event in events if event.get("cat") == "cuda_driver"}
    launches = collections.defaultdict(str)
    for event in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["args"]["correlation"]):
        args = event["args"]
        launches[process[args["correlation"]]] += f"{event['name']} {args['device']} {args['grid']} {args['block']}\n"
    *twins, python = sorted(launches.values(), key=len)
    assert [twin in python for twin in twins] == [True, True]


@pytest.mark.exhaustive
def test_the_shock_tube_converges_to_the_exact_solution(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "examples")
    import hydro_reference as reference

    # The well-known states on either side of the contact.
    plateaus = np.array(reference.exact_sod(np.array([0.5, 1.5])))
    np.testing.assert_allclose(plateaus, [[0.42632, 0.26557], [0.92745] * 2, [0.30313] * 2], atol=1e-5)
    coarse, fine = (
        reference.sod_errors(reference.solve(reference.at_rest((n, 1), np.s_[: n // 2, :]), n / 5, 2 * n), n / 5)
        for n in (64, 256)
    )
    assert all(fine[field] < coarse[field] / 3 for field in fine)
