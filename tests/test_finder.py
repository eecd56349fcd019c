"""`--report` names the lines of Python that made the host wait."""

import json
import re
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("waiter.py")
LOCKER = """
#include <sched.h>
static _Atomic int locked, wanted;
void await_lock(void) { while (!locked) sched_yield(); }
void take_lock(void) { wanted = 1; while (locked) sched_yield(); }
int call_under_lock(int (*call)(void)) {
    locked = 1;
    while (!wanted) sched_yield();
    int status = call();
    locked = 0;
    return status;
}
"""


def line_of(label):
    lines = PROGRAM.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {label}"))


@pytest.fixture
def find(run_soft, tmp_path):
    def run(*command):
        done = run_soft(*command, flags=("--report", tmp_path / "report.json"), cwd=PROGRAM.parent)
        report = json.loads((tmp_path / "report.json").read_text())
        assert sum(site["count"] for site in report["wait_sites"]) == report["host_waits"]
        return report["wait_sites"], done.stderr

    return run


def test_numbas_hidden_waits_are_put_on_the_users_lines(find):
    sites, stderr = find(sys.executable, PROGRAM, "numba")
    assert {site["file"] for site in sites} == {str(PROGRAM)}
    for label, count, remedy in [
        ("foreign", 2 * 5, "gpupool.view"),
        ("element", 5, "read back less often"),
        ("explicit", 5, "events"),
    ]:
        [site] = [site for site in sites if site["line"] == line_of(label) and remedy in site["remedy"]]
        assert site["count"] == count
    assert any("host array" in site["remedy"] for site in sites if site["line"] == line_of("host array"))
    assert line_of("no wait") not in {site["line"] for site in sites}
    assert [site["waited_us"] for site in sites] == sorted((site["waited_us"] for site in sites), reverse=True)
    assert re.search(rf"^waiter\.py:{sites[0]['line']} +{sites[0]['count']} +[\d.]+ ms +cu", stderr, re.MULTILINE)


def test_threads_and_processes_are_summed_with_and_without_the_gil(find):
    sites, _ = find("sh", "-c", '"$0" "$1" threads && "$0" "$1" threads', sys.executable, PROGRAM)
    assert {site["line"]: site["count"] for site in sites} == {line_of("released"): 2 * 3 * 20, line_of("held"): 2}


def test_a_gil_that_cannot_be_had_costs_the_line_and_not_the_program(find, execute, tmp_path):
    execute("cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "locker.so", "-", stdin=LOCKER)
    sites, stderr = find(sys.executable, PROGRAM, "deadlock", tmp_path / "locker.so")
    assert [(site["file"], site["count"]) for site in sites] == [(None, 1)]
    assert "(no line)" in stderr


def test_a_program_may_exit_while_its_threads_wait(run_soft, tmp_path):
    done = run_soft(sys.executable, PROGRAM, "daemons", flags=("--report", tmp_path / "report.json"))
    assert f"waiter.py:{line_of('for ever')} " in done.stderr


def test_a_files_name_stays_text(find):
    sites, stderr = find(sys.executable, PROGRAM, "odd_name")
    assert [site["file"] for site in sites] == ["é\x1b[2J\n.py"]
    assert "é\\u{1b}[2J\\n.py:1 " in stderr
