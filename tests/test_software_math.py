"""The software device's cuBLAS, cuBLASLt and cuDNN agree with NumPy on every route, and stay in their memory."""

import sys
from pathlib import Path

PROGRAM = (sys.executable, Path(__file__).with_name("mathematician.py"))
PARTS = [
    "products",
    "vectors",
    "systems",
    "epilogues",
    "convolutions",
    "normalisations",
    "streams_and_graphs",
    "strays",
    "refusal",
]


def test_results_order_and_bounds(run_soft, route):
    result = run_soft(*PROGRAM, *PARTS, route=route, env={"OPENBLAS_NUM_THREADS": 1})
    assert result.stdout.split() == PARTS
    assert "illegal address in cublasSscal_v2: 4294967296 bytes" in result.stderr
    assert "does not implement a product of I8 and F16" in result.stderr


def test_check_sees_what_a_call_touches(run_soft):
    result = run_soft(*PROGRAM, "streams_and_graphs", "race", flags=["--check"], check=False)
    assert "race between streams: cublasSscal_v2 in stream 3 of device 0" in result.stderr
    assert "1 finding" in result.stderr
