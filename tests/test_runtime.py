"""Our libcudart agrees with NVIDIA's headers and exports, and `run` gives it to programs."""

import ctypes
import json
import re
import sys

import pytest
from elftools.elf.elffile import ELFFile

import toolkits

each_major = pytest.mark.parametrize("major", [12, 13])

CALL = re.compile(r"(\w+) (?:(\d+) )?(?:pt\w\w )?(\w+)\((.*?)\)(?: -> (.*?))? = (.*)")
# CUDA 12's header gives these names to their successors.
HIDDEN = {"cudaGetDeviceProperties", "cudaStreamGetCaptureInfo"}

# Whether the driver's call can be given the runtime's arguments as they are.
ALIKE = """
template <class T, class = void> constexpr size_t size_behind = 0;
template <class T> constexpr size_t size_behind<T *, std::enable_if_t<std::is_object_v<T> && sizeof(T)>> = sizeof(T);
template <class... Ours, class... Theirs> constexpr bool alike(cudaError_t (*)(Ours...), CUresult (*)(Theirs...)) {
    return ((sizeof(Ours) == sizeof(Theirs) && size_behind<Ours> == size_behind<Theirs>) && ...);
}
"""


def rows(root, name):
    lines = (root / "crates/runtime/table" / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def exported(path):
    """Each function that a library defines, with its version node."""
    with path.open("rb") as file:
        elf = ELFFile(file)
        numbers, nodes = elf.get_section_by_name(".gnu.version"), elf.get_section_by_name(".gnu.version_d")
        return {
            (symbol.name, next(nodes.get_version(numbers.get_symbol(index)["ndx"])[1]).name)
            for index, symbol in enumerate(elf.get_section_by_name(".dynsym").iter_symbols())
            if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_shndx"] != "SHN_UNDEF"
        }


@each_major
def test_the_exports_are_nvidias(prefix, major):
    ours = prefix / f"lib/gpupool/runtime/libcudart.so.{major}"
    assert exported(ours) == exported(toolkits.RUNTIMES[major])


@each_major
def test_the_tables_agree_with_the_headers(root, execute, major):
    conditions = []
    for _, only, name, parameters, returned, target in (
        CALL.fullmatch(row).groups() for row in rows(root, "calls.txt")
    ):
        if only not in (None, str(major)) or name.startswith(("__", "cudaProfiler")):
            continue
        kind = f"{returned or 'cudaError_t'} (*)({parameters})"
        if major == 13 or name not in HIDDEN:
            conditions.append(f"std::is_same_v<decltype(&{name}), {kind}>")
        if target.isidentifier():
            conditions.append(f"alike(({kind})nullptr, {target})")

    fields = [row.removeprefix(f"{major} ").split() for row in rows(root, "properties.txt")]
    fields = [(kind, name, len(attributes)) for kind, name, *attributes in fields if not kind.isdigit()]
    members = "".join(f"{kind} {name}[{count}];" for kind, name, count in fields)
    layout = f"struct Ours {{ char head[288]; size_t totalGlobalMem; {members} int reserved; }};"
    for name in ["totalGlobalMem", *(name for _, name, _ in fields), "reserved"]:
        conditions.append(f"offsetof(Ours, {name}) == offsetof(cudaDeviceProp, {name})")
    if major == 13:
        conditions += [f"{name} == {code}" for code, name, *_ in map(str.split, rows(root, "errors.txt"))]

    # The macro brings in every version of the driver's calls under its own name.
    lines = ["#include <type_traits>", "#include <cuda_runtime_api.h>", "#define __CUDA_API_VERSION_INTERNAL"]
    lines += ["#include <cuda.h>", ALIKE, layout, *(f'static_assert({it}, "{it}");' for it in conditions)]
    includes = [f"-I{folder}" for folder in toolkits.INCLUDES[major]]
    assert len(conditions) > 300
    execute("c++", "-std=c++17", "-fsyntax-only", "-w", *includes, "-xc++", "-", stdin="\n".join(lines))


@each_major
def test_a_c_program_gets_our_runtime_despite_its_rpath(target, run_soft, route, major):
    includes = [f"-I{folder}" for folder in toolkits.INCLUDES[major]]
    command = ["cc", "-pthread", "-Wno-deprecated-declarations", *includes, "-Wl," + ",".join(toolkits.linking(major))]
    result = run_soft(toolkits.build(target, command, "calls.c"), gpus=2, route=route)
    assert result.stdout == "ok\n"
    assert result.stderr.count("cudaDestroyTextureObject is not supported (cudaErrorNotSupported)") == 1


BOTH = """
import ctypes, json, sys
from cuda.pathfinder import load_nvidia_dynamic_lib
for path in sys.argv[1:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
def ask(call):
    number = ctypes.c_int()
    assert call(ctypes.byref(number)) == 0
    return number.value
old, new = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL("libcudart.so.13")
assert old.cudaSetDevice(1) == 0
found = ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path)
calls = old.cudaRuntimeGetVersion, new.cudaRuntimeGetVersion, new.cudaGetDevice, found.cudaGetDeviceCount
print(json.dumps([ask(call) for call in (*calls, ctypes.CDLL(None).cudaGetDeviceCount)]))
"""


def test_a_process_holds_both_versions_even_beside_nvidias(run_soft):
    result = run_soft(sys.executable, "-c", BOTH, *toolkits.RUNTIMES.values(), gpus=2)
    assert json.loads(result.stdout) == [12090, 13050, 1, 2, 2]


def test_with_no_driver_the_error_says_what_to_do(prefix, execute):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        script = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).cudaDeviceSynchronize())"
        result = execute(sys.executable, "-c", script, prefix / "lib/gpupool/runtime/libcudart.so.13")
        assert result.stdout == "35\n"
        assert "start with `gpupool run`" in result.stderr
    else:
        pytest.skip("this machine has a driver")
