"""Leases of several parts, where one process has a worker on each."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from harness import DEVICE_UNAVAILABLE, Background, Network, Node, answers, environment_of
from pools import Host, Lan, Pool

PUPPET = (sys.executable, Path(__file__).with_name("span_puppet.py"))
INVALID_VALUE = 1
PEER_ACCESS_UNSUPPORTED = 217
ILLEGAL_ADDRESS = 700
TWO_DEVICE_CASES = ("devices/", "libraries/", "peers/", "exchanges/", "range_over", "managed/")


@pytest.fixture(scope="module")
def pool(gpupool, tmp_path_factory):
    """Three nodes of one device. Without address randomisation, their drivers choose much the same addresses."""
    with Pool(gpupool, tmp_path_factory.mktemp("pool")) as pool:
        pool.members = [pool.add_node(name, "--soft", 1, host=Host(within=("setarch", "-R"))) for name in "abc"]
        yield pool


def steer(pool, *commands, gpus=2, route="tcp", flags=()):
    result = pool.call("run", "--gpus", gpus, "--route", route, "--wait", "60s", *flags, "--", *PUPPET, *commands)
    return answers(result)


def check_conformance(result):
    others = re.findall(r"^(?:FAIL|skip) .*", result.stdout, re.M)
    assert others and all(re.match("skip .* device 0 cannot access device 1", line) for line in others), others
    assert re.search(r"^pass +exchanges/", result.stdout, re.M)
    assert result.returncode == 0, result.stderr


def test_every_conformance_case_passes_across_two_nodes(pool, prefix, execute):
    run = pool.run("--gpus", 2, "--route", "tcp", "--wait", "60s")
    check_conformance(execute(*run, prefix / "bin/gpupool-conformance", timeout=600, check=False))


def test_two_slices_of_one_gpu_conform(run_soft, prefix):
    suite, flags = prefix / "bin/gpupool-conformance", ("--soft-model", "h100", "--slice", "3g")
    check_conformance(run_soft(suite, *TWO_DEVICE_CASES, gpus=2, route="shm", flags=flags, check=False))


def test_parts_on_different_routes_conform(gpupool, prefix, execute, tmp_path):
    with Lan("a", "b") as lan, Pool(gpupool, tmp_path, host=lan["a"]) as pool:
        for name in "ab":
            pool.add_node(name, "--soft", 1, host=lan[name])
        suite = prefix / "bin/gpupool-conformance"
        check_conformance(execute(*pool.run("--gpus", 2), suite, "peers/", "exchanges/", check=False))
        # One upload crosses the network and the other does not, so the routes did differ.
        _, *copies = steer(pool, "open", "copy 0 1 0 1", "copy 1 0 0 1", route="auto")
        assert sorted(copy["loading"] >> 20 for copy in copies) == [0, 1]


def test_copied_bytes_do_not_pass_through_the_client(pool):
    _, *copies = steer(pool, "open", *(f"copy 0 1 {stream} 8" for stream in range(3)), gpus=3)
    assert len(copies) == 3
    for copy in copies:
        assert copy["right"]
        assert copy["loading"] >= 8 << 20
        assert copy["copying"] < 16 << 10


def test_events_and_copies_cost_no_wait_and_no_round_trip(pool, tmp_path):
    def report(rounds):
        flags = ("--report", tmp_path / "report.json", "--add-rtt", "2ms")
        assert steer(pool, "open", f"relay {rounds}", gpus=3, flags=flags) == [3, rounds]
        return json.loads((tmp_path / "report.json").read_text())

    few, many = report(1), report(100)
    assert many["host_waits"] == few["host_waits"]
    # A wait costs no round trip if the work happens to be over.
    assert many["round_trips"] <= few["round_trips"] + few["host_waits"]
    assert many["stream_holds"] == 0


def test_a_recording_has_the_work_of_every_part(pool, tmp_path):
    trace = tmp_path / "trace.json"
    steer(pool, "open", "relay 5", gpus=3, flags=("--record", trace))
    events = json.loads(trace.read_text())["traceEvents"]
    copies = [event for event in events if event.get("cat") == "gpu_memcpy" and "DtoD" in event["name"]]
    assert sorted(copy["args"]["device"] for copy in copies) == [1] * 5 + [2] * 5


def test_visible_devices_choose_among_all_parts_and_start_only_their_workers(pool):
    with Background(*pool.run("--gpus", 3, "--wait", "60s"), *PUPPET) as job:
        lease = environment_of(job.ask("pid"))
        with Background(*PUPPET, env=lease | {"CUDA_VISIBLE_DEVICES": "2,0"}) as chooser:
            chosen = chooser.ask("uuids")
            assert sorted(len(node.workers()) for node in pool.members) == [0, 1, 1]
            assert [chooser.ask("open"), chooser.ask("relay 3")] == [2, 3]
        uuids = job.ask("uuids")
        assert chosen == [uuids[2], uuids[0]]
        assert job.finish() == 0


def test_peer_access_across_parts_is_absent(pool):
    assert steer(pool, "open", "peers", "enable 0 1") == [2, [[0, 0], [0, 0]], PEER_ACCESS_UNSUPPORTED]


def test_work_that_waits_for_a_faulted_part_fails_and_other_work_goes_on(pool):
    result = pool.call(
        "run", "--gpus", 3, "--wait", "60s", "--", *PUPPET, "open", "launch 1 faults", "wait 0", "wait 2"
    )
    assert answers(result) == [3, None, "waiting", ILLEGAL_ADDRESS, "waiting", "done"]
    assert "illegal address 0x1000" in result.stderr


def test_the_current_context_settles_an_address_that_two_nodes_chose(pool):
    reads = [f"variable_on {device}" for device in range(3)]
    run = ("run", "--gpus", 3, "--wait", "60s", "--", *PUPPET)
    result = pool.call(*run, "open", "collide", *reads, "copy_variable 1 0", reads[0])
    assert answers(result) == [3, True, 10, 11, INVALID_VALUE, None, 11]
    assert "is the address of a variable on more than one device" in result.stderr


def test_a_killed_node_ends_a_wait_on_another_with_a_sticky_error(gpupool, tmp_path):
    with Pool(gpupool, tmp_path) as pool:
        nodes = [pool.add_node(name, "--soft", 1) for name in "ab"]
        job = pool.job("--gpus", 2, "--route", "tcp", command=PUPPET)
        with Background(*PUPPET, env=environment_of(job.ask("pid")) | {"CUDA_VISIBLE_DEVICES": 1}) as finder:
            finder.ask("uuids")
            (second,) = [node for node in nodes if node.workers()]
        assert [job.ask(line) for line in ("open", "launch 1 endless", "wait 0")] == [2, None, "waiting"]
        os.kill(second.pid, signal.SIGKILL)
        assert [job.answer(), job.ask("use 0")] == [DEVICE_UNAVAILABLE] * 2
        assert f"lost the worker for device 1 at {second.address}" in job.stderr()


def test_nodes_that_lose_each_other_but_not_the_client_give_an_error(gpupool, tmp_path):
    with Lan("client", "a", "b") as lan, Pool(gpupool, tmp_path, host=lan["client"]) as pool:
        for name in "ab":
            pool.add_node(name, "--soft", 1, host=lan[name])
        job = pool.job("--gpus", 2, "--timeout", "3s", command=PUPPET)
        assert [job.ask("open"), job.ask("relay 1")] == [2, 1]
        Network.ip("-n", lan["a"].within[-1], "route", "add", "blackhole", lan["b"].address)
        assert job.ask("relay 1") == DEVICE_UNAVAILABLE
        assert "its link to the lease's worker at 192.0.2." in job.stderr()


def test_a_worker_does_not_reach_a_part_of_another_lease(gpupool, tmp_path):
    """The holder of two leases passes them off as the parts of one."""
    with Node(gpupool, tmp_path, "--soft", 2) as node, node.job() as one, node.job() as other:
        leases = [environment_of(job.ask("pid")) for job in (one, other)]
        # A ticket is its version, the number of its parts, the parts, and eight bytes that both of these share.
        (version, first), (_, second) = (lease["GPUPOOL_LEASE"].split(".") for lease in leases)
        forged = f"{version}.02{first[2:-16]}{second[2:]}"
        with Background(*PUPPET, env=leases[0] | {"GPUPOOL_LEASE": forged}) as forger:
            assert [forger.ask("open"), forger.ask("copy 0 1 0 1")] == [2, DEVICE_UNAVAILABLE]
            assert "does not know as part of this lease" in forger.stderr()
