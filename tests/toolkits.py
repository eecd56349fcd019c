"""NVIDIA's toolkits, which the Makefile installs beside the tests' packages, and programs built with them."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "runtime"
TOOLKITS = Path(sys.prefix) / "toolkits"
CUDA_12 = TOOLKITS / "12/nvidia"
NEWEST = Path(sysconfig.get_path("purelib")) / "nvidia/cu13"

INCLUDES = {
    12: [CUDA_12 / "cuda_runtime/include", CUDA_12 / "cuda_nvcc/include"],
    13: [NEWEST / "include"],
}
RUNTIMES = {12: CUDA_12 / "cuda_runtime/lib/libcudart.so.12", 13: NEWEST / "lib/libcudart.so.13"}
# No wheel has nvcc 12.
COMPILERS = {12: os.environ.get("GPUPOOL_TEST_NVCC12"), 13: TOOLKITS / "13/nvidia/cu13/bin/nvcc"}


def linking(major):
    """The linker's flags for NVIDIA's runtime, with the kind of RPATH that beats the library path."""
    return [f"-rpath={RUNTIMES[major].parent}", "--disable-new-dtags", str(RUNTIMES[major])]


def build(target, command, *sources):
    """The path of what a compiler makes of files in tests/runtime. It is kept in `target` for as long as they last."""
    command = [str(word) for word in command]
    texts = [(SOURCES / name).read_text() for name in (*sources, "check.h")]
    version = subprocess.run([command[0], "--version"], capture_output=True, check=True).stdout
    digest = hashlib.sha256(repr((command, texts, version)).encode()).hexdigest()[:16]
    program = target / "cuda-programs" / f"{Path(sources[0]).stem}-{digest}"
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=program.parent) as folder:
            # `-cudart shared` asks for this name, which the wheels lack.
            for runtime in RUNTIMES.values():
                if any(str(runtime) in word for word in command):
                    Path(folder, "libcudart.so").symlink_to(runtime)
            files = [SOURCES / name for name in sources]
            subprocess.run([command[0], *files, *command[1:], f"-L{folder}", "-o", f"{folder}/built"], check=True)
            Path(folder, "built").replace(program)
    return program


def nvcc(target, major, *sources, flags=(), cudart="shared"):
    """A program built as a user would for an A100."""
    link = ["-Xlinker", ",".join(linking(major))] if cudart == "shared" else []
    libraries = f"-L{Path(COMPILERS[major]).parent.parent / 'lib'}"
    return build(target, [COMPILERS[major], "-arch=sm_80", "-cudart", cudart, *flags, libraries, *link], *sources)
