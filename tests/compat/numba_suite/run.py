"""Run numba-cuda's own test suite on two software devices, and compare the outcomes with known.toml.

With --journal, a run goes on where the last one stopped. It exits with 1 on a difference, and 2 if it is not complete.
"""

import argparse
import collections
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import binaries
from journal import Journal, differences, file_of, suite_folder

HERE = Path(__file__).resolve().parent
# Importing Numba costs more than most files do, and a restart imports all of a process's files again.
FILES_PER_PROCESS = 12
# Some tests allocate a fixed part of a device.
DEVICE_MEMORY = "1GiB"
PYTEST = (
    *("-m", "pytest", "-c", os.devnull, "--noconftest", "-o", "consider_namespace_packages=true"),
    *("-p", "recorder", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--assert=plain", "--tb=short"),
    *("--benchmark-disable", "--timeout=900", "--timeout-method=thread", "--quiet", "--pyargs"),
)
# pytest's statuses for a session that reached its end: all passed, some failed, and none was left to run.
ENDED = (0, 1, 5)


def run_files(files, journal, options, deadline):
    """Run the files' remaining tests, in a new process after each one that crashes or poisons its context."""
    modules = [f"numba.cuda.tests.{file.removesuffix('.py').replace('/', '.')}" for file in files]
    run = (options.gpupool, "run", "--soft", "--gpus", "2", "--soft-memory", DEVICE_MEMORY, "--route", options.route)
    environment = os.environ | {
        "GPUPOOL_TEST_JOURNAL": str(journal.path),
        "GPUPOOL_TEST_DEADLINE": str(deadline),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH")))),
    }

    def count():
        return sum(file_of(name) in files for name in journal.tests())

    while time.time() < deadline:
        before = count()
        with tempfile.TemporaryDirectory() as folder:
            command = (*run, "--", sys.executable, *PYTEST, *modules, f"--junit-xml={folder}/ended")
            result = subprocess.run(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
            )
            # A timeout exits with 1 too, but writes no report.
            if result.returncode in ENDED and Path(folder, "ended").exists():
                for file in files:
                    journal.finish(file)
                return
        if count() == before:
            output = (result.stdout + result.stderr).decode(errors="replace")
            print(f"pytest ran no test of {', '.join(files)}, and exited with {result.returncode}:\n{output}")
            return


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the files whose path has one of these")
    parser.add_argument("--gpupool", type=Path, default=HERE.parents[2] / "target/stage/bin/gpupool")
    parser.add_argument("--route", default="shm")
    parser.add_argument("--nvcc", type=Path, help="builds the files without which the tests of linking are skipped")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--journal", type=Path, help="the file that keeps the outcomes between runs")
    parser.add_argument("--again", action="store_true", help="run the journal's failed tests again")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no test after this long")
    options = parser.parse_args()
    options.gpupool = options.gpupool.resolve()
    return options


def check(options, journal):
    deadline = time.time() + options.seconds
    files = sorted(path.relative_to(suite_folder()).as_posix() for path in suite_folder().rglob("test_*.py"))
    files = [file for file in files if not options.words or any(word in file for word in options.words)]
    if not files:
        sys.exit(f"no file of the suite has any of {options.words} in its path")
    for name, entry in journal.tests().items():
        if options.again and entry["outcome"] == "failed" and file_of(name) in files:
            journal.forget(name)

    due = journal.unfinished(files)
    groups = [due[first : first + FILES_PER_PROCESS] for first in range(0, len(due), FILES_PER_PROCESS)]
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda group: run_files(group, journal, options, deadline), groups))

    left = journal.unfinished(files)
    tests = {name: entry for name, entry in journal.tests().items() if file_of(name) in files}
    finished = set(files) - set(left)
    judged = {name: entry for name, entry in tests.items() if file_of(name) in finished}
    found = list(differences(judged, finished, HERE / "known.toml"))
    counts = collections.Counter(entry["outcome"] for entry in tests.values())
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(*found, f"{options.route}: {summary}; {len(found)} unexpected, {len(left)} files unfinished", sep="\n")
    return 1 if found else 2 if left else 0


def main():
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        if options.nvcc:
            os.environ.update(binaries.build(options.nvcc.absolute(), folder))
        return check(options, Journal((options.journal or Path(folder, "journal")).resolve()))


if __name__ == "__main__":
    sys.exit(main())
