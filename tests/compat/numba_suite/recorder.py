"""A pytest plugin for numba-cuda's suite. It notes each outcome in a journal, and leaves out the tests found there."""

import ctypes
import os
import time
from pathlib import Path

import pytest
from journal import Journal, suite_folder

# Among a test's phases and subtests, the latest of these decides.
OUTCOMES = ("passed", "skipped", "xfailed", "failed")

journal = Journal(Path(os.environ["GPUPOOL_TEST_JOURNAL"]))
reports = []


def file_of(node):
    return node.path.resolve().relative_to(suite_folder()).as_posix()


def name_of(item):
    return f"{file_of(item)}::{item.nodeid.partition('::')[2]}"


def judge(report):
    if hasattr(report, "wasxfail") and report.skipped:
        return "xfailed", ""
    if report.skipped:
        return "skipped", report.longrepr[2].removeprefix("Skipped: ")
    return report.outcome, f"{report.longreprtext}\n{report.capstderr}" if report.failed else ""


def context_has_failed():
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return context.value is not None and driver.cuCtxSynchronize() != 0


@pytest.fixture(scope="class")
def initialize_from_pytest_config(request):
    """The suite asks for this, and its definition is not in the wheel."""
    request.cls._dump_failed_filechecks = False


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if not report.passed:
        journal.note(file_of(collector), *judge(report))
    return report


def pytest_collection_modifyitems(items):
    done = journal.read()
    items[:] = [item for item in items if name_of(item) not in done]


def pytest_runtest_logreport(report):
    reports.append(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    reports.clear()
    journal.note(name_of(item), "failed", "its process ended")
    began = time.monotonic()
    result = yield
    # A skipped subtest does not undo the others.
    counted = (report for report in reports if report.failed or not hasattr(report, "context"))
    outcome, reason = max(map(judge, counted), key=lambda judged: OUTCOMES.index(judged[0]))
    journal.note(name_of(item), outcome, reason, time.monotonic() - began)
    if outcome == "failed" and context_has_failed():
        pytest.exit("a fault is sticky, so the other tests need a new process", returncode=pytest.ExitCode.INTERRUPTED)
    if time.time() > float(os.environ["GPUPOOL_TEST_DEADLINE"]):
        pytest.exit("the time is up", returncode=pytest.ExitCode.INTERRUPTED)
    return result
