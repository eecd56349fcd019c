"""What a program on software devices gets when it looks up NVRTC's functions."""

import sys

import pytest

# Compiles for an architecture, and says what kind of "cubin" came back and whether it loads.
COMPILE = """
import ctypes, sys
from cuda.pathfinder import load_nvidia_dynamic_lib

nvrtc, cuda = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path), ctypes.CDLL("libcuda.so.1")
assert cuda.cuInit(0) == 0
for words in sys.argv[1:]:
    program, size, options = ctypes.c_void_p(), ctypes.c_size_t(), words.encode().split()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void k() {}", b"k.cu", 0, None, None) == 0
    assert nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)) == 0
    assert nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size)) == 0
    if not size.value:
        print("none")
        continue
    image = ctypes.create_string_buffer(size.value)
    assert nvrtc.nvrtcGetCUBIN(program, image) == 0
    status = cuda.cuLibraryLoadData(ctypes.byref(ctypes.c_void_p()), image, None, None, 0, None, None, 0)
    print("cubin" if image.raw.startswith(b"\\x7fELF") else "ptx", status)
print(nvrtc.nvrtcGetCUBINSize(None, ctypes.byref(size)), hasattr(cuda, "nvrtcGetCUBIN"))
"""
INVALID_PROGRAM = 4


def test_only_a_cubin_that_would_not_load_becomes_ptx(run_soft):
    result = run_soft(sys.executable, "-c", COMPILE, "-arch=sm_80", "-arch=sm_80 -lineinfo", "-arch=compute_80")
    assert result.stdout.splitlines() == ["ptx 0", "cubin 0", "none", f"{INVALID_PROGRAM} False"]


@pytest.mark.parametrize("flags", [(), ("-fsanitize=address", "-static-libasan")])
def test_other_lookups_still_start_from_their_caller(prefix, execute, tmp_path, flags):
    """`RTLD_NEXT` from the second of two libraries finds nothing. From the stand-in it would find the first."""
    libraries = [tmp_path / "libfirst.so", tmp_path / "libsecond.so"]
    for index, library in enumerate(libraries):
        source = f'int mark; int next{index}(void) {{ return dlsym(RTLD_NEXT, "mark") != 0; }}'
        execute("cc", "-D_GNU_SOURCE", "-includedlfcn.h", "-shared", "-fPIC", "-o", library, "-xc", "-", stdin=source)
    main = "int next0(void), next1(void); int main(void) { return 10 + next0() + 2 * next1(); }"
    execute("cc", *flags, "-o", tmp_path / "program", "-xc", "-", "-xnone", *libraries, "-ldl", stdin=main)
    env = {"LD_PRELOAD": prefix / "lib/gpupool/nvrtc/libgpupool-nvrtc.so", "ASAN_OPTIONS": "detect_leaks=0"}
    assert execute(tmp_path / "program", env=env, check=False).returncode == 11
