"""Fixtures for tests that use gpupool as it is installed.

They test the installation under $GPUPOOL_TEST_PREFIX, or else the one that scripts/stage.py lays out.
"""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
ROUTES = ("direct", "shm", "tcp")


def _execute(*command, timeout=120, env=None, cwd=None, stdin="", check=True):
    command = [str(word) for word in command]
    environment = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, env=environment, cwd=cwd, text=True, errors="replace", start_new_session=True, **pipes
    ) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout=timeout)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            output = b"".join(part or b"" for part in (error.stdout, error.stderr)).decode(errors="replace")
            pytest.fail(f"`{shlex.join(command)}` ran for more than {timeout} s:\n{output}", pytrace=False)
    if check and process.returncode != 0:
        pytest.fail(f"`{shlex.join(command)}` exited with {process.returncode}:\n{stdout}{stderr}", pytrace=False)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.resolve().is_relative_to(ROOT / "tests/compat") and not item.get_closest_marker("quick"):
            item.add_marker("compat")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keep the caller's pool, login, token, device choice and compile cache out of the tests.

    Their programs import the checkout's Python package, unless an installation is being tested.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name == "CUDA_VISIBLE_DEVICES" or (name.startswith("GPUPOOL_") and not name.startswith("GPUPOOL_TEST_")):
                patch.delenv(name)
        if "GPUPOOL_TEST_PREFIX" not in os.environ:
            patch.setenv("PYTHONPATH", str(ROOT / "python"))
        patch.setenv("GPUPOOL_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """A shell's `&` and nohup ignore these for every descendant, and tests send them to their programs."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(scope="session")
def root():
    """The repository's root."""
    return ROOT


@pytest.fixture(scope="session")
def target():
    """The folder that cargo builds in."""
    return TARGET


@pytest.fixture(scope="session")
def prefix():
    """The folder that holds bin/gpupool and lib/gpupool."""
    return Path(os.environ.get("GPUPOOL_TEST_PREFIX", TARGET / "stage")).resolve()


@pytest.fixture(scope="session")
def gpupool(prefix):
    """The path of the command."""
    command = prefix / "bin/gpupool"
    if not command.is_file():
        pytest.fail(f"{command} is missing: run `python3 scripts/stage.py` first", pytrace=False)
    return command


@pytest.fixture(params=ROUTES)
def route(request):
    """Each route in turn."""
    return request.param


@pytest.fixture(scope="session")
def execute():
    """`execute(*command, timeout=120, env=None, cwd=None, stdin="", check=True)` gives a CompletedProcess of text.

    `env` adds to the environment, and a value of None removes a name. The test fails, showing the output, if the
    command outlasts `timeout` (its process group is killed) or, with `check`, if it exits with another status than 0.
    """
    return _execute


@pytest.fixture(scope="session")
def run_soft(gpupool):
    """`run_soft(*command, gpus=1, route="auto", flags=(), ...)` runs a command under `gpupool run --soft`.

    `flags` are more words for `gpupool run`. Other keywords are those of `execute`.
    """

    def run(*command, gpus=1, route="auto", flags=(), **options):
        return _execute(gpupool, "run", "--soft", "--gpus", gpus, "--route", route, *flags, "--", *command, **options)

    return run
