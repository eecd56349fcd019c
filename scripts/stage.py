"""Build gpupool and lay it out under target/stage as an installation has it.

The Python package is completed in place, so `PYTHONPATH=python` imports it.
The wheel is built from the same layout. This script needs only Python's standard library, cargo and a C compiler.
"""

import argparse
import filecmp
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import fronts

ROOT = Path(__file__).resolve().parent.parent

# For each package, the file that cargo makes and its place under the prefix.
INSTALLED = {
    "gpupool-cli": ("gpupool", "bin/gpupool"),
    "gpupool-worker": ("gpupool-worker", "lib/gpupool/gpupool-worker"),
    "gpupool-client": ("libgpupool_client.so", "lib/gpupool/client/libcuda.so.1"),
    "gpupool-mathclient": ("libgpupool_mathclient.so", "lib/gpupool/client/libgpupool-math.so"),
    "gpupool-nvml": ("libgpupool_nvml.so", "lib/gpupool/client/libnvidia-ml.so.1"),
    "gpupool-collectives": ("libgpupool_collectives.so", "lib/gpupool/nccl/libnccl.so.2"),
    "gpupool-runtime": ("libgpupool_runtime.so", "lib/gpupool/runtime/libgpupool-runtime.so"),
    "gpupool-softmath": ("libgpupool_softmath.so", "lib/gpupool/soft/libgpupool-softmath.so"),
    "gpupool-softgpu": ("libgpupool_softgpu.so", "lib/gpupool/soft/libcuda.so.1"),
}
# Staged and bundled, but not in the wheel.
CONFORMANCE = {"gpupool-conformance": ("gpupool-conformance", "bin/gpupool-conformance")}
# The Python package's core. It belongs beside the package's sources, not under the prefix.
EXTENSION = {"gpupool-python": ("libgpupool_python.so", "gpupool/_core.abi3.so")}
# Staged only when it is named: it goes in the container image.
KUBERNETES = {"gpupool-kubernetes": ("gpupool-kubernetes", "bin/gpupool-kubernetes")}
USUAL = INSTALLED | CONFORMANCE | EXTENSION
PACKAGES = USUAL | KUBERNETES
CUDA_VERSIONS = (12, 13)


class BuildError(Exception):
    """A step of the build failed, for the reason in the message."""


def run(command: list[str]) -> None:
    """Run a build tool in the repository's root."""
    try:
        subprocess.run(command, cwd=ROOT, check=True)
    except FileNotFoundError:
        raise BuildError(f"`{command[0]}` is not on PATH; building gpupool takes Rust and a C compiler") from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"`{shlex.join(command)}` exited with status {error.returncode}") from None


def target_dir() -> Path:
    """Where cargo builds."""
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target")


def build(packages: list[str], *, release: bool) -> None:
    """Compile the packages."""
    selection = [f"--package={package}" for package in packages]
    profile = "release" if release else "dev"
    run(["cargo", "build", f"--profile={profile}", f"--target-dir={target_dir()}", *selection])


def install(source: Path, destination: Path) -> None:
    """Replace a file in one step, so that a program that is running or starting never sees half of it."""
    if not source.is_file():
        raise BuildError(f"{source} has not been built")
    if destination.is_file() and filecmp.cmp(source, destination, shallow=False):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".") as folder:
        copy = Path(shutil.copy(source, folder))
        copy.chmod(0o755)
        copy.replace(destination)


def install_compiled(destination: Path, *inputs: str) -> None:
    """Compile a library from C or assembly."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, destination.name)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-shared", "-fPIC", "-O2", "-s", f"-Wl,-soname,{destination.name}"]
        run([*compiler, *flags, "-o", str(library), *inputs])
        install(library, destination)


def install_versioned(destination: Path, *inputs: str) -> None:
    """Compile a library whose version node is named as it is, which is how NVIDIA's are."""
    install_compiled(destination, "-Wl,--default-symver", *inputs)


def install_front(core: Path, soname: str, exports: Mapping[str, str]) -> None:
    """Put a front beside an installed library, given the symbol of that library to which each name jumps."""
    with tempfile.NamedTemporaryFile("w", suffix=".s") as source:
        source.write(fronts.assembly(exports))
        source.flush()
        install_versioned(core.with_name(soname), source.name, str(core), "-nostdlib", "-Wl,-z,defs,-rpath,$ORIGIN")


def lay_out(prefix: Path, packages: list[str], *, release: bool, python: Path = ROOT / "python") -> None:
    """Put the packages, their fronts and the compilers' stand-ins under `prefix`; the extension, under `python`."""
    for package in packages:
        built, place = PACKAGES[package]
        folder = python if package in EXTENSION else prefix
        install(target_dir() / ("release" if release else "debug") / built, folder / place)
    install_compiled(prefix / "lib/gpupool/nvrtc/libgpupool-nvrtc.so", "nvrtc/lookup.c", "-ldl", "-pthread")
    for major in CUDA_VERSIONS:
        stand_in = prefix / f"lib/gpupool/nvjitlink/libnvJitLink.so.{major}"
        sources = ("nvjitlink/stand_in.c", "nvjitlink/nvidia.c")
        install_versioned(stand_in, f"-DMAJOR={major}", "-fvisibility=hidden", *sources, "-ldl", "-pthread")
        if "gpupool-runtime" in packages:
            exports = fronts.runtime_exports(ROOT / "crates/runtime/table", major)
            install_front(prefix / PACKAGES["gpupool-runtime"][1], f"libcudart.so.{major}", exports)


def main() -> None:
    """Stage what the command line names."""
    parser = argparse.ArgumentParser(description="Build gpupool and lay it out as an installation has it.")
    parser.add_argument("--release", action="store_true", help="use the release profile")
    parser.add_argument("--no-build", action="store_true", help="lay out what cargo has already built")
    parser.add_argument("--prefix", type=Path, default=target_dir() / "stage", help="default: %(default)s")
    parser.add_argument("-p", "--package", action="append", choices=PACKAGES, help="stage only these")
    args = parser.parse_args()
    packages = args.package or list(USUAL)
    try:
        if not args.no_build:
            build(packages, release=args.release)
        lay_out(args.prefix, packages, release=args.release)
    except BuildError as error:
        sys.exit(f"stage: {error}")


if __name__ == "__main__":
    main()
