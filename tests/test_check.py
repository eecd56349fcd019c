"""`gpupool run --check` names planted mistakes, and passes correct programs."""

import re
import sys
from pathlib import Path

import pytest

from harness import OWN_FAILURE
from test_programs import PROGRAMS, RUN_EACH

PLANTED = (sys.executable, Path(__file__).with_name("planted.py"))
FOUND = 66
POISON = "0x7ffb7ffb"
ALLOCATION = "the 400-byte device allocation at 0x[0-9a-f]+"
RACE = "race between streams: {} in stream 1 of device 0 {}, and {} in stream 2 of device 0 {}, at offset 0 of "
MISTAKES = {
    "missing_wait": RACE.format("kernel produce", "writes", "kernel consume", "reads") + ALLOCATION,
    "wait_on_an_early_record": RACE.format("kernel produce", "writes", "kernel consume", "reads"),
    "race_with_a_copy_at_exit": RACE.format("kernel accumulate", "updates", "a copy", "reads"),
    "free_in_another_stream": RACE.format("a fill", "writes", "a free", "writes")[:-12],
    "uninitialised": rf"uninitialised read: 4 bytes at offset 0 of {ALLOCATION}, in kernel increment, block",
    "one_uninitialised_element": r"uninitialised read: 4 bytes at offset 148 .* accumulate, .* thread \[37, 0, 0\]",
    "uninitialised_through_a_copy": "uninitialised read: .* kernel consume",
    "overrun": rf"out of bounds, at offset 400 of {ALLOCATION}: .* kernel produce, .* thread \[100, 0, 0\]",
    "underrun": f"out of bounds, 4 bytes before {ALLOCATION}: .* kernel produce",
    "copy_overrun": f"out of bounds, at offset 400 of {ALLOCATION}: a copy or fill of 404 bytes",
    "use_after_free": f"use after free of {ALLOCATION}: .* kernel produce",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_fails_the_run(run_soft, mistake):
    result = run_soft(*PLANTED, mistake, flags=["--check"], check=False)
    assert re.search(f"^gpupool: check: {MISTAKES[mistake]}", result.stderr, re.MULTILINE), result.stderr
    assert "check: 1 finding with seed" in result.stderr
    assert result.returncode == FOUND


def test_ordered_and_spinning_programs_pass(run_soft):
    result = run_soft(*PLANTED, "ordered", "harmless", "through_the_host", flags=["--check"])
    assert "check: nothing found" in result.stderr


def test_real_programs_pass(run_soft, root):
    programs = [root / "examples/jacobi.py", PROGRAMS / "core_graphs.py"]
    script = "import sys; paths = sys.argv[1:]; sys.argv[1:] = '--size 64 --iterations 6 --norm-every 2'.split()\n"
    script += RUN_EACH.replace("sys.argv[1:]", "paths")
    result = run_soft(sys.executable, "-c", script, *programs, gpus=2, flags=["--check"], timeout=300)
    assert "check: nothing found" in result.stderr
    assert result.stdout.endswith(f"{programs[-1]}\n")


def test_new_memory_is_poisoned_and_a_download_waits_for_its_wait(run_soft):
    assert run_soft(*PLANTED, "poison", "early_look", flags=["--check"]).stdout.split() == [POISON] * 5


def test_later_work_nearly_always_overtakes(run_soft):
    assert 45 <= int(run_soft(*PLANTED, "overtakes", flags=["--check=1"], check=False).stdout) <= 50


def test_the_printed_seed_repeats_the_order(run_soft):
    def order(flag):
        return run_soft(*PLANTED, "order", flags=[flag], check=False)

    first = order("--check")
    flag = re.search(r"--check=\d+", first.stderr)[0]
    assert sorted(map(int, first.stdout.split())) == list(range(24))
    assert [order(flag).stdout for _ in range(3)] == [first.stdout] * 3
    assert len({order(f"--check={seed}").stdout for seed in range(4)}) > 1


def test_the_programs_own_failure_is_kept_and_its_children_are_checked(gpupool, execute):
    script = ("sh", "-c", '"$@" 2>/dev/null; exit 3', "sh", *PLANTED, "uninitialised")
    result = execute(gpupool, "run", "--check", "--", *script, check=False)
    assert result.returncode == 3
    assert "check: uninitialised read" in result.stderr


@pytest.mark.parametrize("flag", ["--route=shm", "--route=tcp", "--memory=1g", "--add-rtt=1ms", "--lease=a"])
def test_what_cannot_be_checked_is_refused(gpupool, execute, flag):
    result = execute(gpupool, "run", "--soft", "--check", flag, "--", "true", check=False)
    assert result.returncode == OWN_FAILURE
    assert "--check" in result.stderr
    assert flag.partition("=")[0] in result.stderr
