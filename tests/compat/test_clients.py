"""The examples for Triton, numba-cuda-mlir and cuda.core, each of which checks itself against NumPy."""

import sys

import pytest

RESULTS = {
    "triton_softmax.py": ["gate", "softmax", "product of float16", "product of float32"],
    "mlir_histogram.py": ["histogram"],
    "core_normalise.py": ["normalise"],
}


@pytest.mark.parametrize("example", RESULTS)
def test_example(root, run_soft, route, example, tmp_path):
    command = (sys.executable, root / "examples" / example)
    result = run_soft(*command, route=route, env={"TRITON_HOME": tmp_path}, timeout=300)
    verdicts = [line for line in result.stdout.splitlines() if "NumPy" in line]
    assert verdicts == [f"{name}: matches NumPy" for name in RESULTS[example]]
