"""A Slurm cluster of two nodes on loopback, which lives for the length of a `with` block."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import PATIENCE, Background, wait_until

NODES = ("one", "two")
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
KillWait=2
Licenses=gpupool:{gpus}
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8
PartitionName=all Nodes=one,two Default=YES
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Slurm(contextlib.ExitStack):
    """It counts `gpus` pooled devices. Jobs inherit `env`."""

    def __init__(self, gpus, env):
        super().__init__()
        self.gpus, self.env = gpus, env

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            # pytest's own folders are too deep for a socket's name.
            self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            (folder / "munge.key").touch(0o600)
            (folder / "munge.key").write_bytes(os.urandom(128))
            names = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
            files = (f"--{flag}={folder}/munge.{name}" for flag, name in names.items())
            self.enter_context(Background("/usr/sbin/munged", "--foreground", "--force", *files))
            wait_until((folder / "munge.socket").exists, "munged listens")

            text = CONFIGURATION.format(folder=folder, ports=free_ports(3), user=getpass.getuser(), gpus=self.gpus)
            (folder / "slurm.conf").write_text(text)
            self.env = self.env | {"SLURM_CONF": str(folder / "slurm.conf")}
            self.enter_context(Background("/usr/sbin/slurmctld", "-D", env=self.env))
            for node in NODES:
                self.enter_context(Background("/usr/sbin/slurmd", "-D", "-N", node, env=self.env))
            wait_until(lambda: self.call("sinfo", "-h", "-o", "%T %D", check=False).stdout == "idle 2\n", "Slurm is up")
            on_failure.pop_all()
        return self

    def call(self, *words, check=True):
        options = {"env": os.environ | self.env, "cwd": self.folder, "stdin": subprocess.DEVNULL, "timeout": PATIENCE}
        result = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
        assert result.returncode == 0 or not check, f"{words} exited with {result.returncode}:\n{result.stderr}"
        return result

    def submit(self, *flags, script):
        """Return the job's number."""
        return self.call("sbatch", "--parsable", *flags, "--wrap", script).stdout.strip()

    def state(self, job):
        """Such as `PENDING Licenses`."""
        return self.call("squeue", "-h", "-t", "all", "-j", job, "-o", "%T %r").stdout.strip()

    def output(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def cancel_all(self):
        self.call("scancel", "--partition", "all")
        wait_until(lambda: not self.call("squeue", "-h").stdout, "every job has gone")
