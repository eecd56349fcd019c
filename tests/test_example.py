"""The Jacobi example, an ordinary Numba program that checks itself against NumPy."""

import json
import re
import sys

import pytest

NULL_INPUT = 10


@pytest.fixture(scope="module")
def jacobi(root):
    return root / "examples/jacobi.py"


@pytest.mark.parametrize("gpus", [1, 2, 4])
def test_it_is_right_on_every_route(jacobi, run_soft, route, gpus):
    # The size divides neither among the devices nor into blocks.
    result = run_soft(sys.executable, jacobi, "--size=131", "--iterations=41", gpus=gpus, route=route)
    assert len(re.findall(r"^GPU \d: .*software", result.stdout, re.M | re.I)) == gpus
    assert "OK: matches NumPy" in result.stdout


def test_its_check_notices_a_lost_halo(jacobi, run_soft, tmp_path):
    source = jacobi.read_text()
    assert source.count("if self.above:") == 1
    broken = tmp_path / "broken.py"
    broken.write_text(source.replace("if self.above:", "if False:"))
    result = run_soft(sys.executable, broken, "--size=32", "--iterations=3", gpus=2, check=False)
    assert result.returncode == 1
    assert "MISMATCH" in result.stderr


@pytest.mark.parametrize("major", [12, 13])
def test_a_library_that_links_nvjitlink_still_loads(prefix, execute, tmp_path, major):
    """The program is linked against a library like NVIDIA's, and then run with the stand-in preloaded."""
    soname, create = f"libnvJitLink.so.{major}", f"__nvJitLinkCreate_{major}_1"
    library, program = tmp_path / soname, tmp_path / "program"
    flags = ("-shared", "-fPIC", f"-Wl,-soname,{soname},--default-symver")
    execute("cc", *flags, "-o", library, "-xc", "-", stdin=f"int {create}(void) {{ return 0; }}")
    main = f"int {create}(void *, int, void *); int main(void) {{ return {create}(0, 0, 0); }}"
    execute("cc", "-Wl,-z,now", "-o", program, "-xc", "-", "-xnone", library, stdin=main)

    result = execute(program, env={"LD_PRELOAD": prefix / "lib/gpupool/nvjitlink" / soname}, check=False)
    assert result.returncode == NULL_INPUT


def test_bench_kernels_checks_the_device_against_rust(gpupool, execute):
    found = json.loads(execute(gpupool, "bench", "kernels", "--size", 37, "--json").stdout)
    assert "software" in found["device"]
    names = [kernel["name"] for kernel in found["kernels"] if kernel["ratio"] > 0]
    assert names == ["sweep", "norm", "jacobi", "matmul", "histogram", "nbody"]
    loads = [load["name"] for load in found["loads"] if min(load["compile_ms"], load["cached_ms"]) > 0]
    assert loads == [name for name in names if name != "jacobi"]
