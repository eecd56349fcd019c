"""The math libraries' table against NVIDIA's headers, and against what PyPI's PyTorch imports."""

import ctypes
import re
import sys
import sysconfig
from pathlib import Path

import pytest

PACKAGES = Path(sysconfig.get_path("purelib"))
INCLUDES = [PACKAGES / "nvidia/cu13/include", PACKAGES / "nvidia/cudnn/include"]
TYPES = {"S": "float", "D": "double", "C": "cuComplex", "Z": "cuDoubleComplex"}
ROLES = r"\b(?:device|scalar|result|info|out|optional|null|plan|pack) (?=\w+ )|\[.*?\]"
# They need neither a handle nor a device, so NVIDIA's own serve.
HARMLESS = re.compile("GetStatus|GetErrorString|GetCudartVersion|VersionCheck|Logger|[GS]etCallback|HeuristicsCache")


@pytest.fixture
def table(root):
    def lines(name):
        text = (root / "crates/apigen/table/math" / name).read_text()
        return [line for line in text.splitlines() if line and not line.startswith("#")]

    return lines


def declarations(table):
    """Each forwarded call's result, symbol and parameters, in C."""
    for line in table("calls.txt"):
        head, parameters = line[:-1].split("(", 1)
        _, *middle, pattern = head.split()
        status = "cudnnStatus_t" if pattern.startswith("cudnn") else "cublasStatus_t"
        result = middle[0] if middle in (["size_t"], ["void"]) else status
        for letter in middle[1] if len(middle) == 2 else "S":
            yield result, pattern.replace("?", letter), re.sub(r"\bT\b", TYPES[letter], re.sub(ROLES, "", parameters))


def known(table):
    return {symbol for _, symbol, _ in declarations(table)} | set(" ".join(table("refused.txt")).split())


def test_signatures_and_constants_are_nvidias(table, execute, tmp_path):
    source = [f"#include <{name}.h>" for name in ("cublas_v2", "cublasLt", "cudnn", "cufft", "cusparse", "cusolverDn")]
    for result, symbol, parameters in declarations(table):
        same = f"__builtin_types_compatible_p(__typeof__({symbol}), {result}({parameters or 'void'}))"
        source.append(f'_Static_assert({same}, "{symbol}");')
    for entry in " ".join(table("constants.txt")).split():
        name, value = entry.split(":")[0].split("=")
        source.append(f'_Static_assert({name} == {value}, "{name}");')
    source += [
        "_Static_assert(sizeof(cublasLtMatmulAlgo_t) == 64 && sizeof(cublasLtMatmulHeuristicResult_t) == 96);",
        "_Static_assert(CUFFT_NOT_SUPPORTED == 16 && CUSPARSE_STATUS_NOT_SUPPORTED == 10);",
        "_Static_assert(CUSOLVER_STATUS_NOT_SUPPORTED == 9 && CUDNN_DIM_MAX == 8);",
    ]
    (tmp_path / "table.c").write_text("\n".join(source) + "\n")
    execute("cc", "-fsyntax-only", "-w", *(f"-I{folder}" for folder in INCLUDES), tmp_path / "table.c")


def test_cublaslts_attributes_have_the_sizes_and_defaults_of_nvidias_library(table):
    library, wide = ctypes.CDLL(str(PACKAGES / "nvidia/cu13/lib/libcublasLt.so.13")), ctypes.c_uint64
    kinds = {
        "MATRIX_LAYOUT": ("MatrixLayout", 0, wide(0), wide(0), wide(0)),
        "MATMUL_DESC": ("MatmulDesc", 68, 0),
        "MATMUL_PREF": ("MatmulPreference",),
    }
    attributes = re.findall(r"CUBLASLT_(\w+?_\w+?)_(\w+)=(\d+):(\S+)", " ".join(table("constants.txt")))
    assert len(attributes) > 40
    for kind, name, number, form in attributes:
        title, *arguments = kinds[kind]
        size, default = map(int, form.replace("address", "8:0").split(":"))
        descriptor, value, written = ctypes.c_void_p(), wide(), wide()
        assert library[f"cublasLt{title}Create"](ctypes.byref(descriptor), *arguments) == 0
        get = library[f"cublasLt{title}GetAttribute"]
        status = get(descriptor, int(number), ctypes.byref(value), wide(size), ctypes.byref(written))
        expected = 68 if name == "COMPUTE_TYPE" else default % 256**size
        assert (name, status, written.value, value.value) == (name, 0, size, expected)


def test_no_attribute_that_cudnn_documents_as_a_pointer_can_be_given_as_a_number(table):
    forms = dict(re.findall(r"(\w+)=\d+:(\w+)", " ".join(table("constants.txt"))))
    types = re.findall(r"- (CUDNN_ATTR_\w+) \((CUDNN_TYPE_\w+)", (INCLUDES[1] / "cudnn_graph.h").read_text())
    plain = {kind for name, kind in types if forms.get(name) == "plain"}
    assert len(plain) > 10
    assert not plain & {"CUDNN_TYPE_BACKEND_DESCRIPTOR", "CUDNN_TYPE_VOID_PTR", "CUDNN_TYPE_HANDLE"}


def test_no_call_that_takes_a_handle_is_left_to_nvidias_library(table):
    headers = [INCLUDES[0] / "cublas_api.h", INCLUDES[0] / "cublasLt.h", *INCLUDES[1].glob("cudnn_*.h")]
    pattern = r"Status_t\s+CU\w+WINAPI\s+(\w+)\s*\("
    declared = {name for header in headers for name in re.findall(pattern, header.read_text())}
    assert len(declared) > 700
    assert not {name for name in declared - known(table) if not HARMLESS.search(name)}


def test_all_that_pytorch_imports_is_forwarded_or_refused(table, execute):
    listed = execute("nm", "-D", "--undefined-only", *PACKAGES.glob("torch/lib/libtorch_cuda*.so")).stdout
    imported = set(re.findall(r" (cublas\w+|cudnn\w+)", listed))
    assert len(imported) > 100
    assert not {name for name in imported - known(table) if not HARMLESS.search(name)}


def test_pypis_build_imports_and_says_why_it_cannot_run_on_software(run_soft):
    program = "import torch; print(torch.cuda.device_count(), flush=True); torch.ones(4, device='cuda').cpu()"
    result = run_soft(sys.executable, "-c", program, route="shm", check=False, timeout=300)
    assert (result.returncode, result.stdout) == (1, "1\n"), result.stderr
    assert "holds no PTX; conda-forge's `pytorch=2.10.0=cuda129*` does" in result.stderr
