"""The commands of a pool's users and its operator, and what keeps one user from another."""

import http.client
import json
import os
import pty
import signal
import ssl
import subprocess
import sys

import pytest

from harness import DEVICE_UNAVAILABLE, PUPPET, WORKER_ROUTES, answers, environment_of, wait_until
from pools import Pool, wait_for_words

SECRET = 0x5A
# `keep` fills an allocation with a secret and answers with its address. `peek` answers with the different bytes at an
# address, or in new memory.
SECRETIVE = f"""
import sys
sys.path.insert(0, {str(PUPPET[1].parent)!r})
from puppet import *
SECRET, SIZE = {SECRET}, c_size_t(4 << 20)
class Secretive(Commands):
    def keep(self):
        pointer = output(c_uint64, "cuMemAlloc_v2", SIZE)
        call("cuMemsetD8_v2", pointer, SECRET, SIZE)
        call("cuCtxSynchronize")
        return pointer.value
    def peek(self, address=None):
        pointer = c_uint64(int(address)) if address else output(c_uint64, "cuMemAlloc_v2", SIZE)
        host = ctypes.create_string_buffer(SIZE.value)
        call("cuMemcpyDtoH_v2", host, pointer, SIZE)
        return sorted(set(host.raw))
obey(Secretive(), sys.stdin)
"""


@pytest.fixture
def pool(gpupool, tmp_path):
    with Pool(gpupool, tmp_path) as pool:
        pool.node = pool.add_node("a", "--soft", 2, "--soft-memory", "1GiB", env={"GPUPOOL_SOFT_SETTINGS": "dirty=on"})
        yield pool


@pytest.fixture
def command(gpupool, execute, tmp_path):
    """Runs gpupool as a user with a home of their own, and nothing in the environment."""
    home = {"HOME": tmp_path / "home", "XDG_CONFIG_HOME": None, "XDG_STATE_HOME": None}
    return lambda *words, env=None, **options: execute(gpupool, *words, env=home | (env or {}), **options)


def rows(result):
    return [line.split() for line in result.stdout.splitlines()]


def test_login_is_stored_privately_and_used_until_logout(pool, command, tmp_path):
    token, stored = pool.add_user("ada"), tmp_path / "home/.config/gpupool/login.json"
    for text, cause in (("", "no token"), ("hello", "not valid"), (pool.node_token, "node")):
        assert cause in command("login", pool.url, stdin=text, check=False).stderr
    assert "gpupool login" in command("run", "--pool", pool.url, "--", "true", check=False).stderr
    assert not stored.exists()

    assert "as ada (user)" in command("login", pool.url, stdin=token + "\n").stderr
    assert stored.stat().st_mode & 0o777 == 0o600
    assert json.loads(stored.read_text()) == {"version": 1, "pools": [{"url": pool.url, "token": token}]}
    command("run", "--", "true")
    command("run", "--local", "--soft", "--", "true")
    assert rows(command("usage"))[1][:2] == ["ada", "1"]
    command("token", "list", env={"GPUPOOL_TOKEN": pool.admin_token})

    command("logout")
    command("run", "--soft", "--", "true")
    assert len(pool.json("usage")["leases"]) == 1
    assert "as admin" in command("login", pool.url, env={"GPUPOOL_TOKEN": pool.admin_token}).stderr
    for text, cause in (('{"version": 2}', "version 2"), ("[", "damaged")):
        stored.write_text(text)
        for words in (("run", "--soft", "--", "true"), ("login", pool.url)):
            result = command(*words, stdin=token, check=False)
            assert result.returncode > 0
            assert f"{stored}: " in result.stderr
            assert cause in result.stderr
        assert stored.read_text() == text


def test_a_token_typed_at_a_terminal_is_not_shown(pool, tmp_path):
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([pool.gpupool, "login", pool.url], env={"HOME": tmp_path}, **streams) as login:
        shown = os.read(screen, 4096)
        os.write(screen, f"{pool.admin_token}\n".encode())
        while b"gpupool: " not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert login.returncode == 0
    assert b"gpupool1" not in shown


def test_on_the_managers_machine_nothing_need_be_named(gpupool, command, tmp_path):
    with Pool(gpupool, tmp_path / "home/.local/state/gpupool"):
        assert "No node has joined" in command("status").stdout
        assert command("token", "create", "ada").stdout.startswith("gpupool1.")
        assert "using software devices" in command("run", "--soft", "--", "true").stderr


def test_status_shows_names_as_text(pool):
    name = "<b>'$(x)' {} é"
    pool.job("--lease", name, "--memory", "64MiB", token=pool.add_user(name)).ask("pid")
    status = pool.status()
    assert [len(status[key]) for key in ("nodes", "devices", "leases", "queue")] == [1, 2, 1, 0]
    shown = pool.call("status").stdout
    assert shown.startswith("1 of 2 devices free, 0 in the queue")
    assert shown.count(name) == 3
    assert "1 x share of 64 MiB" in shown
    for words in (("token", "create"), ("status",), ("release",), ("drain",), ("quota",)):
        assert "\x1b" not in pool.refusal(*words, "\x1b[2J")


def test_a_quota_bounds_a_user_and_usage_records_them(pool):
    ada = pool.add_user("ada", quota=1)
    assert "quota" in pool.refusal("run", "--gpus", 2, "--wait", "1h", "--", "true", token=ada)
    first = pool.job(token=ada)
    first.ask("pid")
    assert rows(pool.call("quota", token=ada))[1:] == [["ada", "1", "1"]]
    assert "admin" in pool.refusal("quota", "ada", 2, token=ada)
    assert "such as 4" in pool.refusal("quota", "ada", -1)
    second = pool.job("--wait", "1h", token=ada)
    wait_for_words(second, "quota")
    pool.call("quota", "ada", "none")
    second.ask("pid")
    assert first.finish() == second.finish() == 0
    usage = pool.json("usage", "ada", "--since", "1h")
    assert [(user["user"], user["leases"]) for user in usage["users"]] == [("ada", 2)]
    assert usage["users"][0]["gpu_seconds"] == pytest.approx(sum(it["seconds"] for it in usage["leases"]), abs=0.01)
    assert pool.call("usage").stdout.count("released") == 2


@pytest.mark.parametrize("route", WORKER_ROUTES)
def test_a_revoked_tokens_lease_stops_working(pool, execute, route):
    ada = pool.add_user("ada")
    job = pool.job("--route", route, token=ada)
    assert job.ask("init") == "ok"
    inherited = environment_of(job.ask("pid"))
    assert "ada" in pool.call("token", "list").stdout
    pool.call("token", "revoke", "ada")
    wait_until(lambda: job.ask("work") == DEVICE_UNAVAILABLE, "the lease has stopped working")
    wait_for_words(job, "revoked")
    pool.wait_until_free()
    assert answers(execute(*PUPPET, "init", env=inherited)) != ["ok"]
    assert "revoked" in pool.refusal("run", "--", "true", token=ada)
    assert "ada" not in [token["name"] for token in pool.json("token", "list")]


def test_a_user_cannot_use_see_or_end_anothers_lease(pool, execute, gpupool):
    def post(path, token, **body):
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(pool.manager.address, context=context)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(body), headers)
        with connection.getresponse() as response, connection.sock:
            return response.status, json.load(response)

    ada, bob = pool.add_user("ada"), pool.add_user("bob")
    secretive = (sys.executable, "-c", SECRETIVE)
    hers = pool.job("--lease", "thesis", token=ada, command=secretive)
    assert hers.ask("init") == "ok"
    address = hers.ask("keep")
    lease = pool.status()["leases"][0]["id"]

    for words in (("status",), ("status", "--json"), ("usage", "--json"), ("quota", "--json")):
        shown = pool.call(*words, token=bob).stdout
        assert not any(word in shown for word in ('"ada"', " ada", "thesis", lease))
    for words in (("release", lease), ("release", "thesis"), ("token", "revoke", "ada"), ("drain", "a")):
        pool.refusal(*words, token=bob)
    for action in ("hold", "leave"):
        assert post(f"/v1/leases/{lease}/{action}", bob, holder="0123456789abcdef")[0] == 404
    to_the_node = (gpupool, "run", "--node", pool.node.address, "--", "true")
    for token in (bob, pool.node.token):
        assert execute(*to_the_node, env={"GPUPOOL_TOKEN": token}, check=False).returncode > 0

    his = pool.job("--lease", "thesis", token=bob, command=secretive)
    assert his.ask("init") == "ok"
    assert his.ask("uuids") != hers.ask("uuids")
    assert his.ask(f"peek {address}") != [SECRET]
    assert hers.ask(f"peek {address}") == [SECRET]
    device = hers.ask("uuids")
    os.killpg(hers.pid, signal.SIGKILL)
    heir = pool.job("--wait", "1h", token=bob, command=secretive)
    # These devices hand out memory that is not zero, as a GPU may.
    assert (heir.ask("init"), heir.ask("uuids"), heir.ask("peek")) == ("ok", device, [0])


def test_a_drained_node_finishes_its_leases_and_takes_no_more(pool):
    job = pool.job()
    assert job.ask("init") == "ok"
    assert "a is draining" in pool.call("drain", "a").stderr
    waiter = pool.job("--wait", "1h")
    wait_for_words(waiter, "waiting for")
    assert job.ask("work") == "ok"
    assert job.finish() == 0
    wait_until(lambda: pool.nodes() == {"a": "drained"}, "the node is drained")
    assert "a is ready" in pool.call("undrain", "a").stderr
    assert waiter.ask("init") == "ok"
    assert "nowhere" in pool.refusal("drain", "nowhere")


def test_a_reserved_node_is_out_of_the_queue(pool):
    (node,) = pool.nodes()
    assert "create a token first" in pool.refusal("reserve", node, "cluster")
    token = pool.add_user("cluster")
    assert "needs an admin token" in pool.refusal("reserve", node, "cluster", token=token)
    assert "the possible ones are 1g" in pool.refusal("reserve", node, "cluster", "--slice", "9g")
    pool.call("reserve", node, "cluster")
    assert "ready, reserved for cluster" in pool.call("status").stdout
    assert "not counting 2 reserved" in pool.refusal("run", "--", "true", token=token)
    pool.call("unreserve", node)
    assert answers(pool.call("run", "--", *PUPPET, "init")) == ["ok"]


def test_a_failed_device_ends_its_lease_and_a_spare_takes_its_place(pool):
    assert "give a unit" in pool.refusal("settings", "--longest", 12)
    assert rows(pool.call("settings", "--spares", 1, "--longest", "1.5h"))[1] == ["1h", "30min", "none", "5min", "1"]
    job = pool.job("--lease", "unlucky")
    assert job.ask("init") == "ok"
    assert sorted(pool.devices()) == ["leased", "spare"]
    (pool.node.state / "soft/faults").write_text(f"{pool.devices().index('leased')} lost\n")
    wait_for_words(job, "the lease is lost")
    assert pool.endings() == {"unlucky": "device_failed"}
    assert sorted(pool.devices()) == ["failed", "free"]
    assert answers(pool.call("run", "--", *PUPPET, "init")) == ["ok"]


def test_doctor_checks_the_manager_the_nodes_and_a_kernel(pool):
    checks = [line.partition(":")[0].split(maxsplit=1) for line in pool.call("doctor").stdout.splitlines()]
    assert checks == [["ok", name] for name in ("gpupool", "manager", "nodes", "versions", "kernel in the pool")]
    pool.node.process.kill()
    pool.node.process.wait()
    result = pool.call("doctor", check=False)
    assert result.returncode == 1
    assert f"cannot reach a at {pool.node.address}" in result.stdout
    pool.kill_manager()
    assert "FAIL  manager: cannot reach" in pool.call("doctor", check=False).stdout
