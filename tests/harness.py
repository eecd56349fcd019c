"""Nodes, jobs and network namespaces that live for the length of a `with` block."""

import contextlib
import json
import os
import re
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

PUPPET = (sys.executable, Path(__file__).with_name("puppet.py"))
WORKER_ROUTES = ("shm", "tcp")
OWN_FAILURE = 125
NO_DEVICE = 100
DEVICE_UNAVAILABLE = 46
# Long enough that only a hang reaches it.
PATIENCE = 60


def wait_until(condition, what):
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"gave up waiting until {what}"
        time.sleep(min(0.01 + waited / 10, 0.2))
    return value


def status(pid):
    """The fields of /proc/PID/status, or none if there is no such process."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_running(pid):
    return status(pid).get("State", "Z")[0] not in "ZX"


def descendants(pid):
    """The name of each process below `pid`, by its id. Those not yet reaped are included."""
    table = {int(path.name): status(path.name) for path in Path("/proc").glob("[0-9]*")}
    found, parents = {}, [pid]
    for parent in parents:
        children = {child: fields["Name"] for child, fields in table.items() if fields.get("PPid") == str(parent)}
        found |= children
        parents.extend(children)
    return found


def environment_of(pid):
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


def answers(result):
    """What a puppet that has ended said."""
    return [json.loads(line) for line in result.stdout.splitlines()]


def blocks(page, language):
    """The fenced blocks of a page of the docs that are in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


class Background(contextlib.AbstractContextManager):
    """A command in a session of its own, which is killed at the end of the block."""

    def __init__(self, *command, env=None):
        self.log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115 (closed by __exit__)
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            bufsize=0,
            start_new_session=True,
        )
        self.pid = self.process.pid

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        with self.process, self.log:
            print(self.stderr())

    def stderr(self):
        return Path(self.log.name).read_text()

    def line(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], f"no output; stderr:\n{self.stderr()}"
        line = self.process.stdout.readline().decode()
        assert line, f"the output ended; stderr:\n{self.stderr()}"
        return line.strip()

    def tell(self, line):
        self.process.stdin.write(f"{line}\n".encode())

    def answer(self):
        return json.loads(self.line())

    def ask(self, line):
        self.tell(line)
        return self.answer()

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(PATIENCE)

    def workers(self):
        return [pid for pid, name in descendants(self.pid).items() if name == "gpupool-worker"]


class Node(Background):
    """`gpupool node`, ready for clients. `within` is a command that it runs under."""

    def __init__(self, gpupool, state, *flags, host="127.0.0.1", within=(), env=None):
        super().__init__(*within, gpupool, "node", "--listen", f"{host}:0", "--state", state, *flags, env=env)
        self.gpupool = gpupool
        self.state = state

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.address = self.line().removeprefix("listening on ")
            self.token = (self.state / "admin.token").read_text().strip()
            on_failure.pop_all()
        return self

    def run(self, *flags, within=()):
        """The words that run a command, which follows them, on this node."""
        run = (self.gpupool, "run", "--node", self.address, *flags, "--")
        return (*within, "env", f"GPUPOOL_TOKEN={self.token}", *run)

    def job(self, *flags, within=()):
        """A puppet on this node."""
        return Background(*self.run(*flags, within=within), *PUPPET)


class Network(contextlib.ExitStack):
    """Two new network namespaces, for a node and its client, joined by one cable and to nothing else."""

    NODE_HOST = "192.0.2.1"

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.names = [f"gpupool-test-{secrets.token_hex(4)}" for _ in range(2)]
            try:
                for name in self.names:
                    self.ip("netns", "add", name)
                    self.callback(self.ip, "netns", "delete", name)
                self.ip(
                    "-n", self.names[0], "link", "add", "cable", "type", "veth", "peer", "cable", "netns", self.names[1]
                )
            except (OSError, subprocess.CalledProcessError) as error:
                pytest.skip(f"cannot make network namespaces, which takes root and iproute2: {error}")
            for name, host in zip(self.names, (self.NODE_HOST, "192.0.2.2"), strict=True):
                self.ip("-n", name, "address", "add", f"{host}/24", "dev", "cable")
                self.ip("-n", name, "link", "set", "cable", "up")
                self.ip("-n", name, "link", "set", "lo", "up")
            self.node_side, self.client_side = (("ip", "netns", "exec", name) for name in self.names)
            on_failure.pop_all()
        return self

    @staticmethod
    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    def node(self, gpupool, state, *flags):
        return Node(gpupool, state, *flags, host=self.NODE_HOST, within=self.node_side)

    def cut(self):
        """From now on packets vanish, and neither end is told."""
        self.ip("-n", self.names[0], "link", "set", "cable", "down")
