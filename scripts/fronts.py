"""Fronts: small libraries with NVIDIA's names and version nodes, whose every function jumps to one of a Rust library's.

Programs import NVIDIA's symbols with a version node, which a Rust library cannot define, and one name may mean
different things in two major versions. With fronts, the Rust code is compiled and loaded once for all of them.
"""

import platform
import re
from collections.abc import Mapping
from pathlib import Path

JUMPS = {"x86_64": "jmp {}@PLT", "aarch64": "b {}"}
# A row of the runtime's tables, up to the call's name.
RUNTIME_ROW = re.compile(r"^[a-z]+ (?:(\d+) )?(?:(ptds|ptsz) )?(\w+)", re.MULTILINE)


def assembly(exports: Mapping[str, str]) -> str:
    """The source of a front, given the function to which each of its names jumps."""
    jump = JUMPS[platform.machine()]
    functions = (
        f".globl {name}\n.type {name}, %function\n{name}: {jump.format(target)}\n.size {name}, . - {name}\n"
        for name, target in exports.items()
    )
    return f'.text\n{"".join(functions)}.section .note.GNU-stack, "", %progbits\n'


def runtime_exports(tables: Path, major: int) -> dict[str, str]:
    """The names of one version of libcudart, each with the symbol that the runtime's build script gives it."""
    rows = RUNTIME_ROW.findall((tables / "calls.txt").read_text() + (tables / "unsupported.txt").read_text())
    return {
        symbol: f"gpupool{only}_{symbol}"
        for only, suffix, name in rows
        if only in ("", str(major))
        for symbol in ([name, f"{name}_{suffix}"] if suffix else [name])
    }
