"""Where the core looks for the libraries that it loads."""

import site
import sys
from pathlib import Path

NCCL = "libnccl.so.2"


def nccl_paths() -> list[str]:
    """In order of preference: what the loader has or finds, that of NVIDIA's wheel, and gpupool's own."""
    nvidia = [Path(folder, "nvidia/nccl/lib", NCCL) for folder in sys.path if folder]
    ours = [Path(prefix, "lib/gpupool/nccl", NCCL) for prefix in (sys.prefix, site.getuserbase())]
    return [NCCL, *(str(path) for path in nvidia + ours if path.is_file())]
