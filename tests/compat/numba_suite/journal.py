"""The outcomes of a run of numba-cuda's suite, and how they differ from those that are known."""

import functools
import importlib.metadata
import json
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    # pytest depends on it there.
    import tomli as tomllib


@functools.cache
def suite_folder():
    return Path(importlib.metadata.distribution("numba-cuda").locate_file("numba_cuda/numba/cuda/tests")).resolve()


class Journal:
    """One JSON object on each line, of which the last for a name counts. Several processes may append to it.

    A name is a test's, or a file's: one that could not be imported, or that is `finished`.
    """

    def __init__(self, path):
        self.path = path

    def note(self, name, outcome, reason="", seconds=0.0):
        line = json.dumps({"name": name, "outcome": outcome, "reason": reason, "seconds": round(seconds, 2)})
        with self.path.open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def read(self):
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        entries = {entry["name"]: entry for entry in map(json.loads, lines)}
        return {name: entry for name, entry in entries.items() if entry["outcome"] != "forgotten"}

    def tests(self):
        return {name: entry for name, entry in self.read().items() if entry["outcome"] != "finished"}

    def finish(self, file):
        self.note(f"{file}:", "finished")

    def unfinished(self, files):
        entries = self.read()
        return [file for file in files if f"{file}:" not in entries]

    def forget(self, name):
        self.note(name, "forgotten")
        self.note(f"{file_of(name)}:", "forgotten")


def file_of(name):
    return name.partition("::")[0]


def differences(tests, files, known_path):
    """A line for each way in which the outcomes of some files' tests are not the known ones."""
    known = tomllib.loads(known_path.read_text())
    failures = {name for group in known["failures"] for name in group["tests"] if file_of(name) in files}
    reasons = [reason for group in known["skips"] for reason in group["reasons"]]
    for name, entry in sorted(tests.items()):
        if entry["outcome"] == "failed" and name not in failures:
            yield f"{name} failed:\n{entry['reason']}"
        elif entry["outcome"] != "failed" and name in failures:
            yield f"{name} is listed as a failure, but its outcome is: {entry['outcome']}"
        elif entry["outcome"] == "skipped" and not any(reason in entry["reason"] for reason in reasons):
            yield f"{name} was skipped for a reason that is not listed: {entry['reason']}"
    for name in sorted(failures - tests.keys()):
        yield f"{name} is listed as a failure, but there is no such test"
