"""Uses cuBLAS, cuBLASLt and cuDNN as a linked program would. Each argument names a scene, which prints its result."""

import ctypes
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

from puppet import call, output

LINKED = ctypes.CDLL(None)
N = 4
A = np.arange(N * N, dtype=np.float32).reshape(N, N)
EYE = np.eye(N, dtype=np.float32)
INT64, VOID_PTR, DESCRIPTOR = 3, 6, 15


def status(name, *arguments):
    return getattr(LINKED, name)(*arguments)


def use(name, *arguments):
    code = status(name, *arguments)
    assert code == 0, f"{name} returned {code}"


def made(name, *arguments):
    handle = c_void_p()
    use(name, byref(handle), *arguments)
    return handle


def enter(device):
    call("cuCtxSetCurrent", output(c_void_p, "cuDevicePrimaryCtxRetain", device))


def upload(array):
    pointer = output(c_uint64, "cuMemAlloc_v2", c_size_t(array.nbytes))
    call("cuMemcpyHtoD_v2", pointer, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
    return pointer


def download(pointer, shape=(N, N)):
    array = np.empty(shape, np.float32)
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), pointer, c_size_t(array.nbytes))
    return array


def multiple(pointer):
    """The number that A has been multiplied by."""
    found = download(pointer)
    assert (found == found[0, 1] * A).all(), found
    return float(found[0, 1])


class Adder:
    """Adds multiples of A to a sum, on a stream of its own."""

    def __init__(self):
        self.a, self.eye, self.sum = upload(A), upload(EYE), upload(0 * A)
        call("cuCtxSynchronize")
        self.stream, self.handle = output(c_void_p, "cuStreamCreate", 1), made("cublasCreate_v2")
        use("cublasSetStream_v2", self.handle, self.stream)

    def attempt(self, alpha, beta, lda=N):
        return status("cublasSgemm_v2", self.handle, 0, 0, N, N, N, alpha, self.a, lda, self.eye, N, beta, self.sum, N)

    def add(self, alpha, beta=1):
        factors = c_float(alpha), c_float(beta)
        assert self.attempt(*map(byref, factors)) == 0
        for factor in factors:
            factor.value = float("nan")

    def add_with_lt(self, alpha):
        """Does as PyTorch does for each product: new descriptors, a new bias, and the heuristic."""
        operation, preference = made("cublasLtMatmulDescCreate", 68, 0), made("cublasLtMatmulPreferenceCreate")
        layout = made("cublasLtMatrixLayoutCreate", 0, c_uint64(N), c_uint64(N), c_int64(N))
        bias = c_uint64(self.sum.value + 4096 * alpha)
        use("cublasLtMatmulDescSetAttribute", operation, 8, byref(bias), c_size_t(8))
        found, count = (c_uint64 * 12)(), c_int()
        use("cublasLtMatmulAlgoGetHeuristic", self.handle, operation, *[layout] * 4, preference, 1, found, byref(count))
        assert count.value == 1
        inputs = byref(c_float(alpha)), self.a, layout, self.eye, layout, byref(c_float(1)), self.sum, layout
        use("cublasLtMatmul", self.handle, operation, *inputs, self.sum, layout, found, None, c_size_t(0), self.stream)
        use("cublasLtMatmulDescDestroy", operation)
        use("cublasLtMatrixLayoutDestroy", layout)
        use("cublasLtMatmulPreferenceDestroy", preference)


def held():
    """Calls return while their stream is held, and run later with the factors that they were given."""
    adder, other, gate = Adder(), Adder(), threading.Event()
    wait = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: gate.wait())
    adder.add_with_lt(0)
    call("cuLaunchHostFunc", adder.stream, wait, None)
    adder.add(3)
    adder.add(1, beta=2)
    adder.add_with_lt(5)
    use("cublasDestroy_v2", adder.handle)
    other.add(1)
    call("cuStreamSynchronize", other.stream)
    gate.set()
    return multiple(adder.sum), multiple(other.sum)


def steps():
    adder = Adder()
    for step in range(100):
        adder.add(1)
        adder.add_with_lt(step)
    return multiple(adder.sum)


def modes():
    """Factors on the device, and a result in each place."""
    adder, factors = Adder(), upload(np.float32([3, 0]))
    on_host, on_device = c_float(), upload(np.float32([0]))
    call("cuCtxSynchronize")
    use("cublasSdot_v2", adder.handle, N * N, adder.a, 1, adder.eye, 1, byref(on_host))
    early = on_host.value
    use("cublasSetPointerMode_v2", adder.handle, 1)
    assert adder.attempt(factors, c_uint64(factors.value + 4)) == 0
    use("cublasSdot_v2", adder.handle, N * N, adder.sum, 1, adder.eye, 1, on_device)
    return early, multiple(adder.sum), float(download(on_device, 1)[0])


def pinned():
    adder, host = Adder(), output(c_void_p, "cuMemAllocHost_v2", c_size_t(A.nbytes))
    ctypes.memmove(host, A.ctypes.data, A.nbytes)
    adder.sum = host
    adder.add(2)
    call("cuStreamSynchronize", adder.stream)
    return (c_float * 2).from_address(host.value)[1]


def captured():
    adder, graph = Adder(), c_void_p()
    call("cuStreamBeginCapture_v2", adder.stream, 0)
    adder.add(1)
    adder.add_with_lt(2)
    call("cuStreamEndCapture", adder.stream, byref(graph))
    before = multiple(adder.sum)
    executable = output(c_void_p, "cuGraphInstantiateWithFlags", graph, c_uint64(0))
    for _ in range(4):
        call("cuGraphLaunch", executable, adder.stream)
    return before, multiple(adder.sum)


def devices():
    sums = []
    for device in (1, 0):
        enter(device)
        adder = Adder()
        adder.add(device + 2)
        sums.append(multiple(adder.sum))
    return sums


def blank(kind):
    descriptor = c_void_p()
    use("cudnnBackendCreateDescriptor", kind, byref(descriptor))
    return descriptor


def described(kind, attributes):
    """A finalised backend descriptor. Each attribute has its type and its values."""
    descriptor = blank(kind)
    for attribute, (code, *values) in attributes.items():
        element = {0: c_void_p, INT64: c_int64, 5: c_double, VOID_PTR: c_uint64, DESCRIPTOR: c_void_p}.get(code, c_int)
        use(
            "cudnnBackendSetAttribute",
            descriptor,
            attribute,
            code,
            c_int64(len(values)),
            (element * len(values))(*values),
        )
    use("cudnnBackendFinalize", descriptor)
    return descriptor


def read(descriptor, attribute, code, target):
    count = c_int64()
    use("cudnnBackendGetAttribute", descriptor, attribute, code, c_int64(1), byref(count), byref(target))
    assert count.value == 1
    return target


def convolution():
    """Plans and runs a 2 x 2 sum over A, ten times, as cudnn-frontend does."""
    handle, shapes = made("cudnnCreate"), (N, 2, N - 1)
    data = [upload(array) for array in (A, np.ones((2, 2), np.float32), np.zeros((N - 1, N - 1), np.float32))]
    for _ in range(10):
        layouts = [{902: (INT64, 1, 1, n, n), 903: (INT64, n * n, n * n, n, 1)} for n in shapes]
        x, w, y = (described(17, {900: (INT64, 4), 901: (1, 0), 906: (INT64, i), **it}) for i, it in enumerate(layouts))
        ones, zeros = (INT64, 1, 1), (INT64, 0, 0)
        how = described(1, {100: (1, 0), 101: (7, 1), 102: ones, 103: ones, 104: zeros, 105: zeros, 106: (INT64, 2)})
        parts = {attribute: (DESCRIPTOR, part) for attribute, part in zip(range(702, 706), (how, w, x, y), strict=True)}
        graph = described(15, {800: (0, handle), 801: (DESCRIPTOR, described(10, {700: (5, 1), 701: (5, 0), **parts}))})
        configuration = read(described(4, {200: (8, 0), 201: (DESCRIPTOR, graph)}), 202, DESCRIPTOR, blank(3))
        read(read(configuration, 300, DESCRIPTOR, blank(2)), 1301, INT64, c_int64())
        plan = described(5, {400: (0, handle), 401: (DESCRIPTOR, configuration)})
        workspace = upload(np.zeros(read(plan, 402, INT64, c_int64()).value + 1, np.uint8))
        pack = described(16, {1000: (INT64, 0, 1, 2), 1001: (VOID_PTR, *data), 1003: (VOID_PTR, workspace)})
        use("cudnnBackendExecute", handle, plan, pack)
        for descriptor in (pack, plan, configuration, graph, how, x, w, y):
            use("cudnnBackendDestroyDescriptor", descriptor)
    return bool((download(data[2], (N - 1, N - 1)) == A[:-1, :-1] + A[1:, :-1] + A[:-1, 1:] + A[1:, 1:]).all())


def mistakes():
    """Each is refused at once, and the context goes on."""
    adder, one, gone = Adder(), byref(c_float(1)), made("cublasCreate_v2")
    use("cublasDestroy_v2", gone)
    codes = [
        adder.attempt(one, one, lda=N - 1),
        adder.attempt(None, one),
        status("cublasSetStream_v2", gone, None),
        status("cublasLtMatmulDescSetAttribute", made("cublasLtMatmulDescCreate", 68, 0), 3, one, c_size_t(8)),
        status("cudnnBackendSetAttribute", blank(3), 300, INT64, c_int64(1), byref(c_int64(4096))),
        status("cudnnBackendSetAttribute", blank(17), 902, INT64, c_int64(1 << 40), one),
        *(status(name, None) for name in ("cudnnCreateRNNDescriptor", "cufftCreate", "cusolverDnCreate")),
    ]
    adder.add(1)
    return codes, multiple(adder.sum)


def synchronised():
    return ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()


def overlooked():
    return status("cublasStrmm_v2", Adder().handle), synchronised()


def late():
    """Only the library knows that it has no product of a float and a double."""
    adder, one = Adder(), byref(c_float(1))
    matrices = adder.a, 0, N, adder.eye, 1, N, one, adder.sum, 0, N
    return status("cublasGemmEx", adder.handle, 0, 0, 1, 1, 1, one, *matrices, 68, -1), synchronised()


def tensor(data_type, *lengths):
    descriptor = made("cudnnCreateTensorDescriptor")
    use("cudnnSetTensor4dDescriptor", descriptor, 0, data_type, *lengths)
    return descriptor


def mismatched():
    """Only the library knows that floats need a scale of floats."""
    x, scale, data, one = tensor(0, 1, 1, N, N), tensor(1, 1, 1, 1, 1), upload(A), byref(c_float(1))
    arguments = made("cudnnCreate"), 1, one, one, x, data, x, data, scale, *[data] * 4, c_double(0)
    return status("cudnnBatchNormalizationForwardInference", *arguments), synchronised()


def borrowed():
    """Asks for a size on a thread that has no context yet, with another thread's handle."""
    size = c_size_t()
    arguments = made("cudnnCreate"), 1, 0, None, tensor(0, 1, 1, N, N), byref(size)
    with ThreadPoolExecutor() as pool:
        return pool.submit(status, "cudnnGetBatchNormalizationTrainingExReserveSpaceSize", *arguments).result()


def created():
    return [status(name, byref(c_void_p())) for name in ("cublasCreate_v2", "cudnnCreate")]


if __name__ == "__main__":
    call("cuInit", 0)
    enter(0)
    for scene in sys.argv[1:]:
        print(json.dumps(globals()[scene]()), flush=True)
