"""The commands of docs/operating.md and the kernel spec of docs/running.md, run as they stand there."""

import contextlib
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from harness import PATIENCE, PUPPET, Background, blocks, wait_until
from pools import Lan, Pool

SERVERS = ("gpu1", "gpu2", "gpu3")
# Gives a command the name, the /var/lib and the /etc/hosts of one machine.
AS_MACHINE = 'hostname "$1" && mount --bind "$2" /var/lib && mount --bind "$3" /etc/hosts && shift 3 && exec "$@"'
TRAIN = f"""
import sys
sys.path.insert(0, {str(PUPPET[1].parent)!r})
import puppet
print("trained", puppet.Commands().init())
"""


def test_the_guide_sets_up_three_servers_and_twenty_users(gpupool, execute, root, tmp_path):
    manager, node, status, add_users, as_user, *upkeep = blocks(root / "docs/operating.md", "sh")
    quotas = {f"user{number:02}": 1 + number % 3 for number in range(20)}
    (tmp_path / "users.txt").write_text("".join(f"{user} {gpus}\n" for user, gpus in quotas.items()))
    (tmp_path / "train.py").write_text(TRAIN)

    def shell(machine, script, **variables):
        disk = tmp_path / machine
        there = ("unshare", "--mount", "--uts", "sh", "-c", AS_MACHINE, "sh", machine, disk, disk / "hosts")
        variables = {"HOME": disk, "PATH": f"{gpupool.parent}:{os.environ['PATH']}"} | variables
        fresh = ("env", "-i", "-C", tmp_path, *(f"{name}={value}" for name, value in variables.items()))
        return (*lan[machine].within, *there, *fresh, "sh", "-ec", script)

    def ask(command):
        return json.loads(execute(*shell("gpu1", f"gpupool {command} --json")).stdout)

    def work(user):
        return execute(*shell("desk", as_user, USER=user, HOME=tmp_path / user)).stdout.splitlines()[-1]

    with Lan(*SERVERS, "desk") as lan, contextlib.ExitStack() as services:
        for machine in lan.hosts:
            # As on Debian, a machine's own name leads to loopback.
            hosts = {name: host.address for name, host in lan.hosts.items()} | {machine: "127.0.1.1"}
            (tmp_path / machine).mkdir()
            (tmp_path / machine / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        services.enter_context(Background(*shell("gpu1", manager))).line()
        token = (tmp_path / "gpu1/gpupool/manager/node.token").read_text().strip()
        for server in SERVERS:
            services.enter_context(Background(*shell(server, f"{node.strip()} --soft 2", NODE_TOKEN=token)))
        wait_until(lambda: "6 of 6 devices free" in execute(*shell("gpu1", status)).stdout, "the servers have joined")
        assert [node["name"] for node in ask("status")["nodes"]] == list(SERVERS)

        execute(*shell("gpu1", add_users))
        assert quotas.items() <= {quota["user"]: quota["gpus"] for quota in ask("quota")}.items()
        with ThreadPoolExecutor(3) as desks:
            assert list(desks.map(work, quotas)) == ["trained ok"] * 20
        assert {user["user"] for user in ask("usage")["users"]} == set(quotas)

        for script in upkeep:
            execute(*shell("gpu1", script))
        assert ask("settings")["idle_ms"] == 3600_000
        assert (tmp_path / "pool-backup.db").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_the_units_are_valid_and_run_the_guides_commands(gpupool, execute, root, tmp_path):
    guide = root / "docs/operating.md"
    for name, unit, command in zip(("manager", "node"), blocks(guide, "ini"), blocks(guide, "sh")[:2], strict=True):
        assert f"ExecStart=/usr/local/bin/{command[command.index('gpupool ') :]}" in unit
        file = tmp_path / f"gpupool-{name}.service"
        file.write_text(unit.replace("/usr/local/bin/gpupool", str(gpupool)))
        assert file.name not in execute("systemd-analyze", "verify", file).stderr


@pytest.fixture
def pool(gpupool, root, tmp_path, monkeypatch):
    """A pool that this process is logged in to, with the documented kernel installed."""
    (spec,) = blocks(root / "docs/running.md", "json")
    (tmp_path / "kernels/gpupool").mkdir(parents=True)
    (tmp_path / "kernels/gpupool/kernel.json").write_text(spec)
    for name in ("JUPYTER_DATA_DIR", "IPYTHONDIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PATH", f"{gpupool.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    with Pool(gpupool, tmp_path) as pool:
        pool.add_node("a", "--soft", 2)
        pool.call("login", pool.url, token=pool.add_user("ada"))
        yield pool


def test_a_jupyter_kernel_has_a_lease_of_its_own_until_it_is_shut_down(pool):
    def cell(code, **options):
        reply = client.execute_interactive(code, timeout=PATIENCE, stop_on_error=False, **options)["content"]
        return reply.get("ename", reply["status"])

    def interrupt(message):
        if message["msg_type"] == "stream":
            kernel.interrupt_kernel()

    def leases():
        return [lease["id"] for lease in pool.status()["leases"]]

    kernel, client = start_new_kernel(kernel_name="gpupool")
    try:
        (first,) = leases()
        start = TRAIN + "cuda = puppet.Commands(); assert cuda.init() == 'ok' and len(cuda.uuids()) == 1"
        assert cell(start) == "ok"
        assert cell("import time; print(flush=True); time.sleep(999)", output_hook=interrupt) == "KeyboardInterrupt"
        assert cell("assert cuda.work() == 'ok'") == "ok"
        assert leases() == [first]

        kernel.restart_kernel()
        client.wait_for_ready(PATIENCE)
        assert cell(start) == "ok"
        wait_until(lambda: first not in leases(), "the first lease has ended")
        assert len(leases()) == 1
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
    pool.wait_until_free()
    assert [lease["ended"]["cause"] for lease in pool.json("usage")["leases"]] == ["released"] * 2


def test_a_kernel_gives_its_lease_back_when_jupyter_dies(pool):
    jupyter = "from jupyter_client.manager import *; kept = start_new_kernel(kernel_name='gpupool'); input('up\\n')"
    with Background(sys.executable, "-c", jupyter) as server:
        wait_until(lambda: server.line() == "up", "the kernel has started")
        assert len(pool.status()["leases"]) == 1
    pool.wait_until_free()
