"""Builds the files that some of the suite's tests link, which are not in the wheel."""

import shutil
import subprocess
from pathlib import Path

from journal import suite_folder

SOURCES = Path(__file__).with_name("linked")
# Each kind of file, by the end of its name, with nvcc's flags. A cubin holds PTX only if it has line information.
KINDS = {
    ".ptx": ("-arch=sm_80", "-ptx"),
    ".cubin": ("-arch=sm_80", "-cubin", "-lineinfo"),
    ".fatbin": ("-arch=sm_80", "-fatbin"),
    "_multi.fatbin": ("-fatbin", "-gencode=arch=compute_80,code=[sm_80,lto_80]"),
    ".ltoir": ("-arch=sm_80", "-dlto", "-ltoir"),
    ".o": ("-arch=sm_80", "-c"),
}


def build(nvcc, folder):
    """Fill a folder, and give the variables that lead the suite to it."""
    headers = suite_folder().parent / "memory_management"
    for source in SOURCES.glob("*.cu"):
        shutil.copy(source, folder)
        for end, flags in KINDS.items():
            command = (nvcc, "-rdc=true", f"-I{headers}", *flags, "-o", source.stem + end, source.name)
            subprocess.run(command, cwd=folder, check=True)
        subprocess.run(("ar", "rc", f"{source.stem}.a", f"{source.stem}.o"), cwd=folder, check=True)
    # The second leaves out what needs cuobjdump.
    return {"NUMBA_CUDA_TEST_BIN_DIR": str(folder), "NUMBA_CUDA_TEST_WHEEL_ONLY": "1"}
