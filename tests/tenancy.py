"""Steers tenant.py from a test."""

import sys
from pathlib import Path

from harness import Background, answers, environment_of

TENANT = (sys.executable, Path(__file__).with_name("tenant.py"))
WAYS = ("plain", "pitched", "managed", "pool", "virtual")
OUT_OF_MEMORY = 2
DIRTY = {"GPUPOOL_SOFT_SETTINGS": "dirty=on"}


def converse(run_soft, script, *flags, **options):
    """Gives a tenant each command of the script, and checks that it gives the answer beside it."""
    commands = [command for command, _ in script]
    result = run_soft(*TENANT, "init", *commands, flags=flags, **options)
    for step, ((command, expected), answer) in enumerate(zip(script, answers(result)[1:], strict=True)):
        assert answer == expected, f"step {step}, `{command}`, gave {answer}, not {expected}:\n{result.stderr}"
    return result


def sibling(job):
    """Another process in the lease of a tenant that has started."""
    return Background(*TENANT, env=environment_of(job.ask("pid")))
