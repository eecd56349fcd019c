"""Hatchling's build hook: compiles gpupool, adds the installed layout to the wheel, and works out its platform tag."""

import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Hatchling loads this file by its path, so its folder is not searched.
sys.path.insert(0, str(Path(__file__).parent))
import notices
import stage

# The oldest Python of pyproject.toml, and the stable ABI.
PYTHON_TAG = "cp310-abi3"
# Every system with glibc has these, so a manylinux wheel may need them.
SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libutil|libpthread|libgcc_s|ld-linux[-\w]*)\.so\.\d+")
# The wheel's own libraries, which its fronts need.
OWN_LIBRARY = re.compile(r"libgpupool[-\w]*\.so")
OLDEST_GLIBC = 17
NOTICES = "THIRD-PARTY-NOTICES.txt"


def platform_tag(binaries: Iterable[Path]) -> str:
    """The manylinux tag of the newest glibc that any binary asks for, or the plain tag if that would not be true."""
    plain = sysconfig.get_platform().replace("-", "_")
    glibc = OLDEST_GLIBC
    for binary in binaries:
        with binary.open("rb") as file:
            for section in ELFFile(file).iter_sections():
                if isinstance(section, DynamicSection):
                    needed = (vars(tag)["needed"] for tag in section.iter_tags("DT_NEEDED"))
                    if not all(SYSTEM_LIBRARY.fullmatch(name) or OWN_LIBRARY.fullmatch(name) for name in needed):
                        return plain
                elif isinstance(section, GNUVerNeedSection):
                    names = " ".join(version.name for _, versions in section.iter_versions() for version in versions)
                    glibc = max([glibc, *map(int, re.findall(r"\bGLIBC_2\.(\d+)", names))])
    return plain.replace("linux", f"manylinux_2_{glibc}")


class WheelHook(BuildHookInterface[Any]):
    """Puts the command among the wheel's scripts, the libraries among its data, and the extension in the package."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Run before the wheel is written."""
        if not sysconfig.get_platform().startswith("linux"):
            sys.exit(f"gpupool runs on Linux only, and this is {sysconfig.get_platform()}")
        self.staging = tempfile.TemporaryDirectory(prefix="gpupool-wheel-")
        prefix, packages = Path(self.staging.name), list(stage.INSTALLED | stage.EXTENSION)
        try:
            stage.build(packages, release=True)
            stage.lay_out(prefix, packages, release=True, python=prefix / "python")
            licences = notices.gather(packages)
        except stage.BuildError as error:
            sys.exit(f"cannot build gpupool: {error}")
        build_data["shared_scripts"][str(prefix / "bin/gpupool")] = "gpupool"
        build_data["shared_data"][str(prefix / "lib")] = "lib"
        for _, place in stage.EXTENSION.values():
            build_data["force_include"][str(prefix / "python" / place)] = place
        build_data["pure_python"] = False
        build_data["tag"] = f"{PYTHON_TAG}-{platform_tag(path for path in prefix.rglob('*') if path.is_file())}"
        (prefix / NOTICES).write_text(licences)
        build_data["force_include"][str(prefix / NOTICES)] = f"gpupool/{NOTICES}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Run after the wheel is written."""
        self.staging.cleanup()
