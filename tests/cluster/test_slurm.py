"""Jobs of a real Slurm get pooled devices by their licenses."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from slurm import Slurm

from harness import OWN_FAILURE, PUPPET, answers, wait_until
from pools import Pool

pytestmark = pytest.mark.cluster
RUN = ("gpupool", "run", "--slurm", "--")
HOLD = "gpupool run --slurm -- sleep 600"


@pytest.fixture(scope="module")
def pool(gpupool, tmp_path_factory):
    with Pool(gpupool, tmp_path_factory.mktemp("pool")) as pool:
        pool.add_node("a", "--soft", 2)
        pool.add_node("b", "--soft", 2)
        yield pool


@pytest.fixture(scope="module")
def cluster(gpupool, pool):
    env = {"PATH": f"{gpupool.parent}:/usr/bin:/bin", "GPUPOOL_URL": pool.url, "GPUPOOL_TOKEN": pool.add_user("ada")}
    with Slurm(4, env) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, pool):
    yield cluster
    cluster.cancel_all()
    pool.wait_until_free()


def leases_of(pool, job):
    return [it for it in pool.json("usage", "--leases", 1000)["leases"] if it["name"] == f"slurm-test-{job}"]


@pytest.mark.parametrize("gpus", [2, 4])
def test_two_tasks_run_a_collective_each_on_its_own_devices(slurm, pool, tmp_path, gpus):
    before = len(pool.json("usage", "--leases", 1000)["leases"])
    rank = (sys.executable, Path(__file__).with_name("slurm_rank.py"), tmp_path)
    first, second = answers(slurm.call("srun", "-N", 2, "-n", 2, "-L", f"gpupool:{gpus}", *RUN, *rank))
    assert len(first) == len(second) == gpus // 2
    assert not set(first) & set(second)
    pool.wait_until_free()
    assert len(pool.json("usage", "--leases", 1000)["leases"]) == before + 1


def test_a_batch_script_keeps_one_lease_through_its_steps(slurm, pool):
    uuids = shlex.join(map(str, (*PUPPET, "uuids")))
    step = f"srun -n 2 gpupool run --slurm -- {uuids}"
    job = slurm.submit("-n2", "-Lgpupool:2", script=shlex.join((*RUN, "sh", "-ec", f"{uuids}; {step}; {step}")))
    wait_until(lambda: slurm.state(job).startswith(("COMPLETED", "FAILED")), "the job has ended")
    assert slurm.state(job).startswith("COMPLETED"), slurm.output(job)
    whole, *tasks = (json.loads(line) for line in slurm.output(job).splitlines() if line.startswith("["))
    assert len(whole) == 2
    assert sorted(tasks) == sorted([device] for device in whole * 2)
    assert len(leases_of(pool, job)) == 1


@pytest.mark.parametrize("signal", [(), ("--full", "--signal=KILL")])
def test_a_job_beyond_the_pool_queues_until_scancel_ends_anothers_lease(slurm, pool, signal):
    first = slurm.submit("-n2", "-Lgpupool:3", script=f"srun {HOLD}")
    wait_until(lambda: pool.devices().count("free") == 1, "the first job has its devices")
    second = slurm.submit("-Lgpupool:2", script=HOLD)
    wait_until(lambda: slurm.state(second) == "PENDING Licenses", "the second job queues in Slurm")
    assert [lease["name"] for lease in pool.status()["leases"]] == [f"slurm-test-{first}"]
    slurm.call("scancel", *signal, first)
    expected = [(f"slurm-test-{second}", "active")]
    wait_until(lambda: [(it["name"], it["state"]) for it in pool.status()["leases"]] == expected, "they have swapped")


def test_mistakes_are_named(slurm):
    for words, cause in [
        (("srun", *RUN, "true"), "submit it with --licenses=gpupool:N"),
        ((*RUN, "true"), "only in a Slurm job"),
        (("env", "SLURM_JOB_ID=999", *RUN, "true"), "squeue does not list job 999"),
        (("gpupool", "run", "--slurm", "--gpus", 2, "true"), "cannot be used with"),
        (("srun", "-Lgpupool", "env", "-u", "GPUPOOL_URL", *RUN, "true"), "--slurm needs a pool"),
    ]:
        result = slurm.call(*words, check=False)
        assert (result.returncode, cause in result.stderr) == (OWN_FAILURE, True), result.stderr
