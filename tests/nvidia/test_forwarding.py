"""What can be run of PyPI's PyTorch and of NVIDIA's own libraries with no GPU."""

import shutil
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib")) / "nvidia"


@pytest.mark.parametrize("route", ["shm", "tcp"])
def test_pypis_build_gets_the_cpus_results_from_the_forwarded_libraries(run_soft, route):
    result = run_soft(sys.executable, HERE / "no_kernels.py", route=route, timeout=300)
    assert "does not implement cuDNN graphs other than one convolution" in result.stderr


def test_a_node_finds_nvidias_libraries_and_names_one_that_does_not_start(gpupool, execute, prefix, tmp_path):
    # The software device stands for NVIDIA's driver, and NVIDIA's libraries refuse it.
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        shutil.copy(prefix / "lib/gpupool/soft/libcuda.so.1", tmp_path / name)
    (tmp_path / "config").write_text("version=1\ndevices=1\nmodel=h100\nseed=5\n")
    (tmp_path / "accounts").touch()
    files = PACKAGES / "cu13/lib/libcublas.so.13", PACKAGES / "cudnn/lib/libcudnn.so.9"
    folders = ":".join(map(str, (tmp_path, *(file.parent for file in files))))
    machine = {"LD_LIBRARY_PATH": folders, "GPUPOOL_SOFT_CONFIG": tmp_path / "config"}

    report = execute(gpupool, "doctor", env=machine).stdout
    for title, package in (("cuBLAS", "nvidia-cublas"), ("cuDNN", "nvidia-cudnn-cu13")):
        assert f"{title} {'.'.join(version(package).split('.')[:2])}" in report
    program = sys.executable, HERE.parent / "blas_user.py", "created"
    result = execute(gpupool, "run", "--local", "--route=shm", "--", *program, env=machine)
    for file in files:
        assert f"{file}, did not start (status " in result.stderr
