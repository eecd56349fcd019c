"""Pods of a real Kubernetes scheduler get pooled devices by their claims."""

import json
import signal
import time

import pytest
from control_plane import NODE, RefusedError
from kubelet import DRA, PrepareError
from site_with_pool import CLAIMS, PODS, SECRETS, SLICES, USER, Site, request

from harness import DEVICE_UNAVAILABLE, NO_DEVICE, PATIENCE, PUPPET, Background, answers, blocks, wait_until

pytestmark = pytest.mark.cluster
ALL = ("gpu2/0", "gpu2/1", "gpu3/0")


@pytest.fixture(scope="module")
def installed(gpupool, root, target, tmp_path_factory):
    with Site(gpupool, root, target, tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def site(installed):
    installed.wait_for_devices(*ALL)
    yield installed
    installed.clear()
    wait_until(lambda: installed.pool.devices() == ["free"] + ["reserved"] * 3, "every device is idle")
    assert "forbidden" not in (installed.controller.stderr() + installed.plugin.stderr()).lower()


def uuids(site, devices):
    published = site.published()
    return [published[device.name]["uuid"].replace("-", "") for device in devices]


def kill(program):
    program.process.kill()
    program.process.wait()


def test_the_guides_pod_runs_jacobi_on_a_node_with_no_gpu(site, root, execute, tmp_path):
    (tmp_path / "pod.yaml").write_text(blocks(root / "docs/kubernetes.md", "yaml")[0])
    site.cluster.shell("kubectl apply -f pod.yaml", tmp_path)
    claim = site.bound("jacobi")
    pod = site.pod("jacobi")["spec"]
    assert pod["nodeName"] == NODE
    devices = site.kubelet.prepare(claim)
    allocated = claim["status"]["allocation"]["devices"]["results"]
    assert sorted((it.pool, it.name) for it in devices) == sorted((it["pool"], it["device"]) for it in allocated)
    assert site.puppet(devices).ask("uuids") == uuids(site, devices)

    output = execute(*site.kubelet.container(devices), *pod["containers"][0]["command"], cwd=root).stdout
    assert "on 2 GPU(s)" in output and "OK: matches NumPy" in output
    (lease,) = site.leases().values()
    assert lease["id"] in site.event(claim["metadata"]["name"], "Leased")

    site.kubelet.unprepare(claim)
    site.cluster.call("DELETE", f"{PODS}/jacobi?gracePeriodSeconds=0")
    wait_until(lambda: not site.leases(), "the lease has ended with the pod")


def test_with_the_pool_full_a_pod_is_pending_until_a_claim_is_deleted(site):
    site.submit("first", request(3))
    first = site.puppet(site.prepare("first"))
    assert first.ask("init") == "ok"
    site.submit("second")
    conditions = wait_until(lambda: site.pod("second")["status"].get("conditions"), "the scheduler has tried")
    assert (conditions[0]["reason"], site.pod("second")["status"]["phase"]) == ("Unschedulable", "Pending")
    assert list(site.leases()) == ["first"]

    site.remove("first")
    assert site.puppet(site.prepare("second")).ask("init") == "ok"
    assert (list(site.leases()), first.ask("work")) == (["second"], DEVICE_UNAVAILABLE)


def test_a_device_is_handed_out_by_the_cluster_or_by_the_queue(site):
    assert "not counting 3 reserved" in site.pool.refusal("run", "--gpus", 2, "--", "true")
    job = site.pool.job()
    held = job.ask("uuids")
    site.pool.call("reserve", "gpu1", USER)
    site.submit("all", request(4))
    wait_until(lambda: "withdrawn=1" in site.controller.stderr(), "the controller knows of gpu1")
    site.wait_for_devices(*ALL)
    assert (job.ask("init"), job.finish()) == ("ok", 0)
    assert set(held) < set(site.puppet(site.prepare("all")).ask("uuids"))

    site.pool.call("unreserve", "gpu1")
    site.wait_for_devices(*ALL)
    assert "0 free" in site.pool.refusal("run", "--", "true")


def test_a_container_sees_the_requests_that_it_names_of_one_claim(site, execute):
    site.submit("two", request(name="left", where='node == "gpu2"'), request(name="right", where='node == "gpu3"'))
    devices = site.prepare("two")
    (right,) = (device for device in devices if device.request_names == ["right"])
    assert site.puppet([right]).ask("uuids") == uuids(site, [right])
    assert site.puppet(devices).ask("uuids") == uuids(site, devices)
    nvml = "import pynvml as n; n.nvmlInit(); print(n.nvmlDeviceGetCount(), n.nvmlDeviceGetUUID(n.nvmlDeviceGetHandleByIndex(0)))"  # noqa: E501
    seen = execute(*site.kubelet.container([right]), "python", "-c", nvml).stdout
    assert seen == f"1 GPU-{site.published()[right.name]['uuid']}\n"

    nested = (site.gpupool, "run", "--soft", "--gpus", 3, "--", *PUPPET, "uuids")
    assert len(answers(execute(*site.kubelet.container([right]), *nested))[0]) == 3

    site.submit("other")
    confused = site.puppet(devices + site.prepare("other"))
    assert confused.ask("uuids") == NO_DEVICE
    assert "devices of two claims" in confused.stderr()


def test_containers_on_different_nodes_devices_run_a_collective(site, root, tmp_path):
    site.submit("job", request(name="left", where='node == "gpu2"'), request(name="right", where='node == "gpu3"'))
    ranks = []
    for number, device in enumerate(site.prepare("job")):
        rank = ("env", f"SLURM_PROCID={number}", "SLURM_NTASKS=2", "python", root / "tests/cluster/slurm_rank.py")
        ranks.append(site.jobs.enter_context(Background(*site.kubelet.container([device]), *rank, tmp_path)))
    assert [rank.process.wait(PATIENCE) for rank in ranks] == [0, 0], [rank.stderr() for rank in ranks]


def test_a_slice_overflows_into_the_offload_of_its_claim(site):
    site.pool.call("reserve", "gpu3", USER, "--slice", "1g")
    site.wait_for_devices("gpu2/0", "gpu2/1", *["gpu3/0"] * 7)
    site.submit("plain", request(of="gpupool-slice"))
    site.submit("roomy", request(of="gpupool-slice"), offload="256Mi")
    site.submit("mixed", request(of="gpupool-slice", name="slices", count=2), request())
    plain, roomy, mixed = (site.puppet(site.prepare(name)) for name in ("plain", "roomy", "mixed"))
    assert (plain.ask("init"), roomy.ask("init"), len(set(mixed.ask("uuids")))) == ("ok", "ok", 3)
    assert "MIG 1g" in plain.ask("name")
    assert roomy.ask("reserve") > plain.ask("memory")["total"]
    site.pool.call("reserve", "gpu3", USER)


@pytest.mark.parametrize(
    ("parameters", "reason", "cause"),
    [
        ({"offload": "plenty"}, "InvalidClaim", 'offload is "plenty": expected a size'),
        ({"ofload": "1Gi"}, "InvalidClaim", 'there is no parameter "ofload"'),
        ({"offload": "900Ti"}, "LeaseRefused", "would need 900 TiB"),
    ],
)
def test_a_bad_parameter_is_an_event_that_names_the_cause(site, parameters, reason, cause):
    site.submit("bad", **parameters)
    claim = site.bound("bad")
    assert cause in site.event("bad", reason)
    with pytest.raises(PrepareError, match=cause):
        site.kubelet.prepare(claim, timeout=6)
    assert not site.leases()


def test_a_mistake_is_named_while_the_pod_is_still_pending(site):
    site.submit("bad", request(4), kind="Parameter" * 200)
    assert site.event("bad", "InvalidClaim").startswith("parameters need kind: Parameters")


@pytest.mark.parametrize("value", [json.loads("[" * 200 + "]" * 200), "\ud800"], ids=["nested", "surrogate"])
def test_json_that_only_the_api_server_reads_holds_up_no_other_claim(site, value):
    config = [{"opaque": {"driver": "other.example", "parameters": {"x": value, "y": "BYTE"}}}]
    theirs = json.dumps({"metadata": {"name": "theirs"}, "spec": {"devices": {"config": config}}})
    site.cluster.call("POST", CLAIMS, theirs.encode().replace(b"BYTE", b"\xff"))
    site.submit("odd", offload=value)
    site.submit("plain")
    site.prepare("plain")
    assert "parameters cannot be read" in site.event("odd", "InvalidClaim")
    with pytest.raises(PrepareError, match="parameters cannot be read"):
        site.prepare("odd")
    site.remove("plain")
    wait_until(lambda: not site.leases(), "the lease has ended")


def test_drained_and_failed_devices_are_withdrawn_and_a_lost_lease_is_taken_again(site):
    site.submit("pod", request(where='node == "gpu3"'))
    devices = site.prepare("pod")
    program, before = site.puppet(devices), site.kubelet.edits(devices)
    site.pool.call("drain", "gpu3")
    site.wait_for_devices("gpu2/0", "gpu2/1")
    assert program.ask("init") == "ok"
    site.pool.call("undrain", "gpu3")
    site.wait_for_devices(*ALL)

    faults = site.nodes["gpu3"].state / "soft/faults"
    faults.write_text("0 lost\n")
    site.wait_for_devices("gpu2/0", "gpu2/1")
    assert "GPU 0 of node gpu3 failed" in site.event("pod", "LeaseLost")
    assert "it has failed" in site.event("pod", "LeaseWaiting")
    faults.unlink()
    site.nodes["gpu3"].process.terminate()
    site.nodes["gpu3"].process.wait(PATIENCE)
    site.nodes["gpu3"] = site.pool.add_node("gpu3", "--soft", 1)
    wait_until(lambda: site.kubelet.edits(devices) != before, "the spec has the new lease")
    assert site.puppet(devices).ask("init") == "ok"


def test_killing_the_controller_in_mid_allocation_leaks_nothing(site):
    node = site.nodes["gpu2"].process
    node.send_signal(signal.SIGSTOP)
    try:
        for name in ("kept", "deleted"):
            site.submit(name, request(where='node == "gpu2"'))
        wait_until(lambda: [it["state"] for it in site.leases().values()] == ["starting"] * 2, "both are starting")
        kill(site.controller)
    finally:
        node.send_signal(signal.SIGCONT)
    kept = site.leases()["kept"]["id"]
    site.remove("deleted")
    site.submit("heir", request(where='node == "gpu2"'))
    with pytest.raises(PrepareError, match="check that gpupool's controller runs"):
        site.kubelet.prepare(site.bound("heir"), timeout=6)

    site.controller = site.start_controller("first")
    assert [site.puppet(site.prepare(name)).ask("init") for name in ("kept", "heir")] == ["ok", "ok"]
    assert (sorted(site.leases()), site.leases()["kept"]["id"]) == (["heir", "kept"], kept)
    assert len(site.cluster.items(SECRETS)) == 2


def test_the_controller_may_be_killed_at_any_point(site):
    site.submit("steady")
    program = site.puppet(site.prepare("steady"))
    assert program.ask("init") == "ok"
    for turn in range(12):
        kill(site.controller)
        if turn:
            site.remove(f"pod{turn - 1}")
        site.submit(f"pod{turn}", request(2))
        site.bound(f"pod{turn}")
        site.controller = site.start_controller("first")
        wait_until(lambda: "leading" in site.controller.stderr(), "it leads")
        # This only spreads the kills over the controller's first steps.
        time.sleep(0.08 + 0.025 * turn)
    assert (len(site.puppet(site.prepare("pod11")).ask("uuids")), program.ask("work")) == (2, "ok")
    wait_until(lambda: len(site.cluster.items(SECRETS)) == 2, "only two Secrets are left")
    assert sorted(site.leases()) == ["pod11", "steady"]


def test_a_standby_takes_over_and_running_pods_notice_nothing(site):
    site.submit("running")
    program = site.puppet(site.prepare("running"))
    assert program.ask("init") == "ok"
    first, second = site.controller, site.start_controller("second")
    wait_until(lambda: "standing by while first leads" in second.stderr(), "the second stands by")
    assert "published" not in second.stderr()

    # The first is silent for longer than the manager lets any other holder be.
    first.process.send_signal(signal.SIGSTOP)
    site.submit("later")
    wait_until(lambda: site.leader() == "second", "the second has taken over")
    later = site.puppet(site.prepare("later"))
    assert later.ask("init") == "ok"
    first.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "standing by while second leads" in first.stderr(), "the first has stood down")

    second.process.terminate()
    assert (second.process.wait(PATIENCE), site.leader() == "second") == (0, False)
    wait_until(lambda: site.leader() == "first", "the first leads again")
    assert (program.ask("work"), later.ask("work")) == ("ok", "ok")


def test_a_container_starts_while_the_manager_is_down_and_after_the_plugin_is_killed(site):
    site.submit("pod")
    devices = site.prepare("pod")
    lease = site.leases()["pod"]["id"]
    site.pool.kill_manager()
    kill(site.plugin)
    site.start_plugin()
    assert site.prepare("pod") == devices
    program = site.puppet(devices)
    assert program.ask("init") == "ok"
    site.pool.start_manager()
    site.submit("next")
    site.prepare("next")
    assert (site.leases()["pod"]["id"], program.ask("work")) == (lease, "ok")


def test_a_plugin_that_stops_leaves_its_successors_sockets(site):
    earlier = site.plugin
    site.start_plugin()
    earlier.process.terminate()
    assert earlier.process.wait(PATIENCE) == 0
    assert list(site.kubelet.registry.iterdir())
    site.submit("pod")
    assert site.prepare("pod")


def test_the_plugin_refuses_what_it_cannot_serve(site):
    site.submit("pod")
    claim, kubelet = site.bound("pod"), site.kubelet
    with pytest.raises(PrepareError, match="deleted or replaced"):
        kubelet.prepare({"metadata": claim["metadata"] | {"uid": "../another"}})
    with pytest.raises(kubelet.grpc.RpcError, match="UNIMPLEMENTED"):
        kubelet.call(kubelet.endpoint, "localhost", f"{DRA}/Other", kubelet.messages.Empty(), kubelet.messages.Empty)


def test_the_manifests_pods_are_admitted_and_their_accounts_can_do_no_more(site):
    def pods():
        return sorted(it["spec"]["serviceAccountName"] for it in site.cluster.items("/api/v1/namespaces/gpupool/pods"))

    wait_until(lambda: pods() == ["controller", "controller", "plugin"], "the workloads have their pods")
    pool = {"name": "theirs", "generation": 1, "resourceSliceCount": 1}
    foreign = {"metadata": {"name": "theirs"}, "spec": {"driver": "other.example", "allNodes": True, "pool": pool}}
    for account, method, path, body, words in [
        ("plugin", "GET", "/api/v1/namespaces/gpupool/secrets/pool", None, "forbidden"),
        ("plugin", "GET", SECRETS, None, "forbidden"),
        ("plugin", "GET", CLAIMS, None, "forbidden"),
        ("controller", "GET", "/api/v1/namespaces/default/secrets", None, "forbidden"),
        ("controller", "DELETE", CLAIMS, None, "forbidden"),
        ("controller", "POST", SLICES, foreign, "only its own ResourceSlices"),
    ]:
        with pytest.raises(RefusedError, match=words):
            site.cluster.call(method, path, body, token=site.cluster.token_of("gpupool", account))
