"""A share's memory quota and its cap on multiprocessors."""

import os
import signal

import pytest
from cuda.core import Program, ProgramOptions

from harness import WORKER_ROUTES, Background, Node, wait_until
from tenancy import DIRTY, OUT_OF_MEMORY, TENANT, WAYS, converse, sibling

ILLEGAL_ADDRESS = 700
NO_BINARY_FOR_GPU = 209
STACK, HEAP, PENDING_LAUNCHES = 0, 2, 4


@pytest.mark.parametrize("route", WORKER_ROUTES)
def test_every_way_of_allocating_counts_exactly(run_soft, route):
    script = [("total", 16), ("free", 16), ("take 18", OUT_OF_MEMORY), ("take 4", "ok")]
    for way in WAYS:
        script += [(f"take 14 {way}", OUT_OF_MEMORY), (f"take 12 {way}", "ok"), ("free", 0)]
        script += [(f"take 2 {other}", OUT_OF_MEMORY) for other in WAYS]
        script += [("check", "ok"), ("give", "ok"), ("free", 12)]
    result = converse(run_soft, script, "--memory", "16MiB", route=route)
    assert result.stderr.count("does not fit in this lease's 16 MiB") == 1


def test_what_the_driver_takes_is_bounded_too(run_soft):
    script = [("take 8", "ok"), (f"limit {HEAP} {1 << 30}", OUT_OF_MEMORY), (f"limit {STACK} 65536", OUT_OF_MEMORY)]
    script += [(f"limit {PENDING_LAUNCHES} 1000000", OUT_OF_MEMORY), ("local 64", OUT_OF_MEMORY), ("local 1", "ok")]
    # Two contexts of 8 MiB are set aside, and the heap starts at 8 MiB.
    script += [("context_more", "ok"), ("free", 24), (f"limit {HEAP} {12 << 20}", "ok"), ("free", 20)]
    script += [(f"limit {HEAP} {8 << 20}", "ok"), ("free", 24)]
    for kind in ("module", "library"):
        script += [(f"variable 26 {kind}", OUT_OF_MEMORY), (f"variable 20 {kind}", "ok"), ("free", 4)]
        script += [("unload", "ok"), ("free", 24)]
    script += [("context_more", "ok")] * 3 + [("context_more", OUT_OF_MEMORY), ("free", 0), ("check", "ok")]
    converse(run_soft, script, "--memory", "32MiB")


def test_the_variables_of_machine_code_are_charged_before_it_is_loaded(run_soft, tmp_path):
    script = []
    for mebibytes, answer in ((40, OUT_OF_MEMORY), (4, NO_BINARY_FOR_GPU)):
        source = f"__device__ char table[{mebibytes} << 20]; __global__ void mark(int at) {{ table[at] = 1; }}"
        cubin = tmp_path / f"{mebibytes}.cubin"
        cubin.write_bytes(Program(source, "c++", ProgramOptions(arch="sm_80")).compile("cubin").code)
        script.append((f"load_file {cubin}", answer))
    converse(run_soft, [*script, ("free", 16)], "--memory", "16MiB")


def test_memory_conforms_under_a_quota(run_soft, prefix):
    result = run_soft(prefix / "bin/gpupool-conformance", "memory/free", "out_of_memory", flags=("--memory", "1GiB"))
    assert "pass  memory/free_memory_is_counted" in result.stdout


def test_processes_share_a_quota(gpupool):
    with Background(gpupool, "run", "--soft", "--memory", "16MiB", "--", *TENANT) as first, sibling(first) as second:
        assert [first.ask("init"), second.ask("init"), first.ask("take 10")] == ["ok"] * 3
        assert [second.ask("free"), second.ask("take 8"), second.ask("take 6")] == [6, OUT_OF_MEMORY, "ok"]
        # What one has freed is the other's at once.
        assert [first.ask("give"), second.ask("free"), second.ask("take 10")] == ["ok", 10, "ok"]
        assert first.ask("take 2") == OUT_OF_MEMORY
        os.kill(second.pid, signal.SIGKILL)
        wait_until(lambda: first.ask("free") == 16, "the dead process is refunded")
        assert first.ask("take 16") == "ok"


def test_tenants_of_a_full_device_neither_disturb_nor_see_each_other(gpupool, tmp_path):
    with Node(gpupool, tmp_path, "--soft", 1, "--soft-memory", "96MiB", env=DIRTY) as node:
        command = (*node.run("--memory", "16MiB"), *TENANT, "init")
        with Background(*command) as steady, Background(*command) as greedy, Background(*command) as faulty:
            assert [job.answer() for job in (steady, greedy, faulty)] == ["ok"] * 3
            assert [faulty.ask("take 16"), greedy.ask("take 16"), greedy.ask("context_more")] == ["ok"] * 3
            assert [greedy.ask("take 2"), greedy.ask("context_more")] == [OUT_OF_MEMORY] * 2
            assert [steady.ask("take 16"), faulty.ask("fault")] == ["ok", ILLEGAL_ADDRESS]
            assert [steady.ask("check"), greedy.ask("check")] == ["ok"] * 2
            os.killpg(greedy.pid, signal.SIGKILL)
            with Background(*node.run("--memory", "16MiB", "--wait", "1m"), *TENANT, "init") as heir:
                takes = ["take 6", *(f"take 2 {way}" for way in WAYS)]
                assert [heir.answer(), *map(heir.ask, takes)] == ["ok"] * 7
            assert [steady.ask("use 0 3"), steady.ask("check")] == ["ok"] * 2


def test_new_memory_is_cleared_by_the_worker_and_not_by_the_device(run_soft):
    converse(run_soft, [("take 2", "leftovers"), ("take 2 virtual", "leftovers")], route="direct", env=DIRTY)
    converse(run_soft, [(f"take 2 {way}", "ok") for way in WAYS], route="shm", env=DIRTY)


@pytest.mark.parametrize(("model", "percent", "count"), [("a100", 25, 26), ("h100", 50, 64), ("h100", 1, 8)])
def test_the_cap_on_multiprocessors_is_rounded_down_where_it_can_be(run_soft, model, percent, count):
    script = [("multiprocessors", [count, count]), ("context_more", "ok"), ("take 2", "ok"), ("check", "ok")]
    converse(run_soft, script, "--compute", percent, "--memory", "16MiB", "--soft-model", model)
