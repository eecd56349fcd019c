"""Gather the licences of the crates that are compiled into gpupool's binaries.

Run alone, it prints them: for the packages that are named, or else for the wheel's.
"""

import json
import re
import subprocess
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import stage

NOTICE = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense).*", re.IGNORECASE)


def ask(*command: str) -> str:
    """What a tool prints in the repository's root."""
    try:
        return subprocess.run(command, cwd=stage.ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise stage.BuildError(f"cannot list the crates' licences: {error}") from None


def linked_crates(packages: Iterable[str]) -> list[dict[str, Any]]:
    """Cargo's description of each crate from a registry that the packages link on this platform."""
    selection = [f"--package={package}" for package in packages]
    tree = ask("cargo", "tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none", *selection)
    linked = set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))
    host = ask("rustc", "--print=host-tuple").strip()
    described = json.loads(ask("cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={host}"))
    return [crate for crate in described["packages"] if crate["source"] and (crate["name"], crate["version"]) in linked]


def texts(crate: dict[str, Any]) -> Iterator[str]:
    """The crate's notices, with those of any C library that it bundles. Failing that, the licence that it declares."""
    found = [path for path in Path(crate["manifest_path"]).parent.rglob("*") if NOTICE.fullmatch(path.name)]
    files = sorted(path for path in found if path.is_file() and path.suffix != ".rs")
    for path in files:
        yield path.read_text(errors="replace").strip()
    if not files:
        yield f"Licensed under {crate['license']} by {', '.join(crate['authors']) or 'its authors'}."


def gather(packages: Iterable[str]) -> str:
    """Each distinct notice once, under the names of the crates that carry it."""
    carriers = defaultdict(set)
    for crate in linked_crates(packages):
        for text in texts(crate):
            carriers[text].add(f"{crate['name']} {crate['version']}")
    sections = sorted((textwrap.fill(", ".join(sorted(names)), 100), text) for text, names in carriers.items())
    rule = "=" * 100
    opening = "gpupool's binaries hold Rust's standard library (MIT OR Apache-2.0) and code from these crates.\n"
    return opening + "".join(f"\n{rule}\n{names}\n{rule}\n\n{text}\n" for names, text in sections)


if __name__ == "__main__":
    print(gather(sys.argv[1:] or stage.INSTALLED | stage.EXTENSION), end="")
