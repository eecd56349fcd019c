"""Calls cuBLAS, cuBLASLt and cuDNN through their C interface, and compares with NumPy. The arguments name the parts."""

import ctypes
import itertools
import sys
from ctypes import byref, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np
from numpy.lib.stride_tricks import as_strided

from puppet import CudaError, call, output

# `gpupool run` preloads the libraries.
LIBRARY = ctypes.CDLL(None)
RANDOM = np.random.default_rng(0)
LETTERS = {"S": np.float32, "D": np.float64, "C": np.complex64, "Z": np.complex128}
DATA_TYPES = {np.float32: 0, np.float64: 1, np.float16: 2, np.int8: 3, np.complex64: 4, np.int32: 10}
DNN_TYPES = {np.float32: 0, np.float64: 1, np.float16: 2}
OPERATIONS = (lambda a: a, lambda a: a.mT, lambda a: a.mT.conj())
INT64, DOUBLE, POINTER, MODE, HEURISTIC, DESCRIPTOR = 3, 5, 6, 7, 8, 15
NOT_SUPPORTED, DNN_BAD_PARAM = 15, 2000


def status(name, *arguments):
    plain = (c_void_p(it.ctypes.data) if isinstance(it, np.ndarray) else it for it in arguments)
    return getattr(LIBRARY, name)(*plain)


def do(name, *arguments):
    assert status(name, *arguments) == 0, name


def make(name, *arguments):
    handle = c_void_p()
    do(name, byref(handle), *arguments)
    return handle


def noise(kind, *shape):
    values = RANDOM.uniform(-1, 1, (2, *shape))
    if np.issubdtype(kind, np.integer):
        return (100 * values[0]).astype(kind)
    return (values[0] + 1j * values[1] if np.issubdtype(kind, np.complexfloating) else values[0]).astype(kind)


def wide(values):
    return values.astype(np.result_type(values, np.float64))


class Device:
    """An array on the device, whose axes are stored in `order`, with a gap after each line."""

    def __init__(self, values, order=None, gap=0):
        order = list(order or range(values.ndim))
        shape = [values.shape[axis] for axis in order]
        self.store = np.full([*shape[:-1], shape[-1] + gap], 77, values.dtype)
        self.view = self.store[..., : shape[-1]].transpose(np.argsort(order))
        self.view[...] = values
        self.strides = [stride // values.itemsize for stride in self.view.strides]
        self._as_parameter_ = output(c_uint64, "cuMemAlloc_v2", c_size_t(self.store.nbytes))
        self.address = self._as_parameter_.value
        call("cuMemcpyHtoD_v2", self, c_void_p(self.store.ctypes.data), c_size_t(self.store.nbytes))

    def fetch(self):
        call("cuCtxSynchronize")
        call("cuMemcpyDtoH_v2", c_void_p(self.store.ctypes.data), self, c_size_t(self.store.nbytes))
        return self.view

    def expect(self, expected, note=""):
        kind = self.fetch().dtype
        tolerance = 0 if kind.kind == "i" else np.finfo(kind).eps * (2 if kind == np.float16 else 200)
        scale = max(1, np.abs(expected).max(initial=0))
        np.testing.assert_allclose(self.view, expected, rtol=0, atol=tolerance * scale, err_msg=str(note))
        assert (self.store == 77).sum() >= self.store.size - self.view.size, "a gap was written"


class Matrices(Device):
    def __init__(self, values):
        super().__init__(values, (0, 2, 1), gap=3)
        self.leading, self.step = self.store.shape[2], c_int64(self.store[0].size)

    def listed(self):
        return Device(self.address + self.store[0].nbytes * np.arange(len(self.store), dtype=np.uint64))


def operands(kind, batch, sizes, operations, result=None):
    """A, B and C on the device, and what their product and C are."""
    (m, n, k), (ta, tb) = sizes, operations
    a, b, c = noise(kind, batch, m, k), noise(kind, batch, k, n), noise(result or kind, batch, m, n)
    return Matrices(OPERATIONS[ta](a)), Matrices(OPERATIONS[tb](b)), Matrices(c), wide(a) @ wide(b), wide(c)


def products():
    blas = make("cublasCreate_v2")
    for (letter, kind), ops in itertools.product(LETTERS.items(), itertools.product(range(3), repeat=2)):
        sizes, (alpha, beta) = RANDOM.integers(1, 20, 3).tolist(), noise(kind, 2, 1)
        head = (blas, *ops, *sizes, alpha)
        a, b, c, ab, old = operands(kind, 1, sizes, ops)
        do(f"cublas{letter}gemm_v2", *head, a, a.leading, b, b.leading, beta, c, c.leading)
        c.expect(alpha * ab + beta * old, (letter, ops))
        a, b, c, ab, old = operands(kind, 3, sizes, ops)
        strided = (a, a.leading, a.step, b, b.leading, b.step, beta, c, c.leading, c.step, 3)
        do(f"cublas{letter}gemmStridedBatched", *head, *strided)
        listed = (a.listed(), a.leading, b.listed(), b.leading, beta, c.listed(), c.leading, 3)
        do(f"cublas{letter}gemmBatched", *head, *listed)
        c.expect(alpha * ab + beta * (alpha * ab + beta * old), (letter, ops))
    # Several tiles and threads; with a beta of 0, C is not read.
    for kind, result, factor, compute in (
        (np.float32, np.float32, np.float32, 68),
        (np.float16, np.float16, np.float32, 68),
        (np.float16, np.float32, np.float32, 68),
        (np.float16, np.float16, np.float16, 64),
        (np.int8, np.int32, np.int32, 72),
    ):
        sizes, (alpha, beta) = (530, 37, 600), np.array([[2], [0]], factor)
        a, b, c, ab, old = operands(kind, 1, sizes, (1, 0), result)
        c = c if result == np.int32 else Matrices(np.full(old.shape, np.nan, result))
        given = (a, DATA_TYPES[kind], a.leading, b, DATA_TYPES[kind], b.leading, beta, c, DATA_TYPES[result], c.leading)
        do("cublasGemmEx", blas, 1, 0, *sizes, alpha, *given, compute, -1)
        c.expect(2 * ab, (kind, result))


def vectors():
    blas = make("cublasCreate_v2")
    for letter, kind in LETTERS.items():
        n, (alpha, beta), result = 17000, noise(kind, 2, 1), np.zeros(1, kind)
        x, y = noise(kind, 2 * n), noise(kind, n)
        on_x, on_y = Device(x), Device(y)
        for name, first in {"dot": x}.items() if letter in "SD" else {"dotu": x, "dotc": x.conj()}.items():
            do(f"cublas{letter}{name}_v2", blas, n, on_x, 2, on_y, -1, result)
            np.testing.assert_allclose(result, wide(first[::2]) @ wide(y[::-1]), rtol=1e-6)
        if letter in "SD":
            do(f"cublas{letter}nrm2_v2", blas, n, on_x, 2, result)
            np.testing.assert_allclose(result, np.linalg.norm(wide(x[::2])), rtol=1e-6)
        do(f"cublas{letter}axpy_v2", blas, n, alpha, on_x, -2, on_y, 1)
        do("cublasSetPointerMode_v2", blas, 1)
        do(f"cublas{letter}scal_v2", blas, n, Device(beta), on_y, 1)
        do("cublasSetPointerMode_v2", blas, 0)
        on_y.expect(beta * (y + alpha * x[::2][::-1]))
        for operation in range(3):
            a, y = noise(kind, 1, 5, 7), noise(kind, 5)
            stored, on_y = Matrices(OPERATIONS[operation](a)), Device(y)
            matrix = (operation, *stored.view.shape[1:], alpha, stored, stored.leading)
            do(f"cublas{letter}gemv_v2", blas, *matrix, on_x, 2, beta, on_y, -1)
            on_y.expect(alpha * (a[0] @ x[:14:2])[::-1] + beta * y)


def systems():
    blas, n = make("cublasCreate_v2"), 5
    for letter, kind in (("S", np.float32), ("Z", np.complex128)):
        for right, upper, operation, unit in itertools.product((0, 1), (0, 1), range(3), (0, 1)):
            a, b = noise(kind, 2, n, n) + 3 * np.eye(n, dtype=kind), noise(kind, 2, *((3, n) if right else (n, 3)))
            part = np.triu(a, unit) if upper else np.tril(a, -unit)
            inverse = np.linalg.inv(OPERATIONS[operation](part + unit * np.eye(n)))
            alpha, on_a, on_b = noise(kind, 1), Matrices(a), Matrices(b)
            head = (blas, right, upper, operation, unit, *b.shape[1:], alpha)
            do(f"cublas{letter}trsmBatched", *head, on_a.listed(), on_a.leading, on_b.listed(), on_b.leading, 2)
            on_b.expect(alpha * (b @ inverse if right else inverse @ b), head)
        a = noise(kind, 2, n, n) + 3 * np.eye(n, dtype=kind)[[2, 0, 4, 1, 3]]
        on_a, pivots, infos = Matrices(a), Device(np.zeros(2 * n, np.int32)), Device(np.ones(2, np.int32))
        do(f"cublas{letter}getrfBatched", blas, n, on_a.listed(), on_a.leading, pivots, infos, 2)
        infos.expect([0, 0])
        for operation in range(3):
            on_b = Matrices(b := noise(kind, 2, n, 3))
            sides = (pivots, on_b.listed(), on_b.leading, byref(c_int()), 2)
            do(f"cublas{letter}getrsBatched", blas, operation, n, 3, on_a.listed(), on_a.leading, *sides)
            on_b.expect(np.linalg.solve(OPERATIONS[operation](wide(a)), b))
        on_a = Matrices(np.ones((2, n, n), kind))
        do(f"cublas{letter}getrfBatched", blas, n, on_a.listed(), on_a.leading, pivots, infos, 2)
        infos.expect([2, 2])
        for shape in ((7, 3), (3, 4)):
            on_a, on_tau = Matrices(a := noise(kind, 2, *shape)), Matrices(noise(kind, 2, 3, 1))
            do(
                f"cublas{letter}geqrfBatched",
                blas,
                *shape,
                on_a.listed(),
                on_a.leading,
                on_tau.listed(),
                byref(c_int()),
                2,
            )
            transposed, tau = np.linalg.qr(wide(a), "raw")
            on_a.expect(transposed.mT)
            on_tau.expect(tau[..., None])
        a, b = noise(kind, 2, 7, 3), noise(kind, 2, 7, 2)
        a[1, :, 1] = 0
        on_a, on_b = Matrices(a), Matrices(b)
        sides = (on_b.listed(), on_b.leading, byref(c_int()), infos, 2)
        do(f"cublas{letter}gelsBatched", blas, 0, 7, 3, 2, on_a.listed(), on_a.leading, *sides)
        infos.expect([0, 2])
        np.testing.assert_allclose(on_b.fetch()[0, :3], np.linalg.lstsq(wide(a[0]), b[0])[0], atol=1e-5)
        # Empty matrices need no list.
        do(f"cublas{letter}trsmBatched", blas, 0, 0, 0, 0, 0, 3, alpha, None, 1, None, 1, 2)
        do(f"cublas{letter}getrsBatched", blas, 0, 0, 3, None, 1, None, None, 1, byref(c_int()), 2)
        on_c = Matrices(c := noise(kind, 2, n, 3))
        tail = (alpha, on_c.listed(), on_c.leading, 2)
        do(f"cublas{letter}gemmBatched", blas, 0, 0, n, 3, 0, alpha, None, n, None, 1, *tail)
        on_c.expect(alpha * c)


def epilogues():
    def put(name, target, attribute, value):
        do(f"cublasLt{name}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def layout(matrices, by_rows=False):
        shape = map(c_uint64, matrices.view.shape[1:])
        made = make("cublasLtMatrixLayoutCreate", DATA_TYPES[kind], *shape, c_int64(matrices.store.shape[2]))
        for attribute, value in ((1, c_int(by_rows)), (5, c_int(2)), (6, c_int64(matrices.store[0].size))):
            put("MatrixLayout", made, attribute, value)
        return made

    def gelu(x):
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    lt, (alpha, beta) = make("cublasLtCreate"), noise(np.float32, 2, 1)
    functions = {1: np.positive, 4: np.positive, 2: lambda x: x.clip(0), 6: lambda x: x.clip(0), 36: gelu, 130: None}
    for kind, (epilogue, function) in itertools.product((np.float32, np.float16), functions.items()):
        a, b, c, ab, old = operands(kind, 2, (9, 6, 11), (1, 0))
        d, bias, how = Device(np.zeros(old.shape, kind)), noise(kind, 9), make("cublasLtMatmulDescCreate", 68, 0)
        for attribute, value in ((3, c_int(1)), (7, c_int(epilogue)), (8, c_uint64(Device(bias).address))):
            put("MatmulDesc", how, attribute, value)
        layouts, found, count = (*map(layout, (a, b, c)), layout(d, True)), np.zeros(12, np.uint64), c_int()
        search = (lt, how, *layouts, make("cublasLtMatmulPreferenceCreate"), 1, found, byref(count))
        assert status("cublasLtMatmulAlgoGetHeuristic", *search) == (0 if function else NOT_SUPPORTED)
        if function:
            matrices = (a, layouts[0], b, layouts[1], beta, c, layouts[2], d, layouts[3])
            do("cublasLtMatmul", lt, how, alpha, *matrices, found, None, c_size_t(0), None)
            d.expect(function(alpha * ab + beta * old + bool(epilogue & 4) * bias[:, None]), epilogue)


def describe(kind, attributes, expected=0):
    made = c_void_p()
    do("cudnnBackendCreateDescriptor", kind, byref(made))
    for attribute, (value_type, *values) in attributes.items():
        element = {INT64: np.int64, DOUBLE: np.float64, POINTER: np.uint64, DESCRIPTOR: np.uint64, 0: np.uint64}
        array = np.array([getattr(it, "value", it) for it in values], element.get(value_type, np.int32))
        do("cudnnBackendSetAttribute", made, attribute, value_type, c_int64(len(values)), array)
    assert status("cudnnBackendFinalize", made) == expected
    return made


def convolve(dnn, which, tensors, slides, flipped, factors, expected=0):
    """Runs a graph of one operation. `which` is 0 for forward, 1 for the data's gradient and 2 for the filter's."""
    kind = DNN_TYPES[tensors[0].store.dtype.type]
    x, w, y = (
        describe(
            17,
            {
                900: (INT64, 2),
                901: (1, kind),
                902: (INT64, *it.view.shape),
                903: (INT64, *it.strides),
                906: (INT64, uid),
            },
        )
        for uid, it in enumerate(tensors)
    )
    strides, dilations, paddings = ((INT64, *values) for values in slides)
    geometry = {102: dilations, 103: strides, 104: paddings, 105: paddings, 106: (INT64, len(slides[0]))}
    how = describe(1, {100: (1, kind == 1), 101: (MODE, not flipped), **geometry})
    values = [(DOUBLE, it) for it in factors] + [(DESCRIPTOR, it) for it in (how, w, x, y)]
    operation = describe((10, 12, 11)[which], dict(enumerate(values, 700 + 6 * which)))
    graph = describe(15, {800: (0, dnn), 801: (DESCRIPTOR, operation)}, expected)
    if not expected:
        heuristic, config, count = describe(4, {200: (HEURISTIC, 0), 201: (DESCRIPTOR, graph)}), c_void_p(), c_int64()
        do("cudnnBackendCreateDescriptor", 3, byref(config))
        do("cudnnBackendGetAttribute", heuristic, 202, DESCRIPTOR, c_int64(1), byref(count), byref(config))
        plan = describe(5, {400: (0, dnn), 401: (DESCRIPTOR, config)})
        pack = describe(16, {1000: (INT64, 0, 1, 2), 1001: (POINTER, *(it.address for it in tensors))})
        do("cudnnBackendExecute", dnn, plan, pack)


def convolutions():
    dnn = make("cudnnCreate")
    # The image, the filter, groups, and the strides, dilations and paddings.
    cases = [
        (np.float32, (4, 6, 60, 70), (8, 6, 3, 3), 1, ((1, 1), (1, 1), (1, 1))),
        (np.float64, (2, 4, 9, 11), (6, 2, 2, 3), 2, ((2, 3), (2, 1), (3, 4))),
        (np.float16, (3, 3, 8, 8), (3, 1, 3, 3), 3, ((2, 2), (1, 1), (1, 0))),
        (np.float32, (2, 2, 4, 5, 6), (3, 2, 2, 3, 2), 1, ((1, 2, 1), (1, 1, 3), (1, 0, 2))),
        (np.float32, (1, 2, 12), (2, 2, 5), 1, ((2,), (1,), (2,))),
    ]
    for (kind, image, filters, groups, slides), flipped in itertools.product(cases, (False, True)):
        x, w, space = noise(kind, *image), noise(kind, *filters), tuple(range(2, len(image)))
        padded = np.pad(wide(x), [(0, 0), (0, 0), *((it, it) for it in slides[2])])
        sizes = [
            (n - d * (f - 1) - 1) // s + 1
            for n, f, s, d in zip(padded.shape[2:], filters[2:], *slides[:2], strict=True)
        ]
        y = noise(kind, image[0], filters[0], *sizes)
        steps = [
            *padded.strides[:2],
            *np.multiply(padded.strides[2:], slides[1]),
            *np.multiply(padded.strides[2:], slides[0]),
        ]
        places = np.arange(padded.size).reshape(padded.shape)
        places = as_strided(places, (*image[:2], *filters[2:], *sizes), steps).reshape(image[0], groups, w[0].size, -1)
        turn = (lambda it, space=space: np.flip(it, space)) if flipped else np.positive
        patches, weights = padded.ravel()[places], turn(wide(w)).reshape(groups, -1, w[0].size)
        outputs = wide(y).reshape(image[0], groups, -1, places.shape[-1])
        dx = np.bincount(places.ravel(), (weights.mT @ outputs).ravel(), padded.size).reshape(padded.shape)
        dx = dx[(..., *(slice(p, p + n) for p, n in zip(slides[2], image[2:], strict=True)))]
        results = ((weights @ patches).reshape(y.shape), dx, turn((outputs @ patches.mT).sum(0).reshape(filters)))
        order, factors = ((0, *space, 1), (0.5, 0.25)) if flipped else (None, (1, 0))
        for which, (target, result) in enumerate(zip((2, 0, 1), results, strict=True)):
            tensors = [Device(it, order) for it in (x, w, y)]
            convolve(dnn, which, tensors, slides, flipped, factors)
            tensors[target].expect(factors[0] * result + factors[1] * (x, w, y)[target], (image, which, flipped))
    convolve(dnn, 0, [Device(it) for it in (x, w, y[..., 1:])], slides, False, (1, 0), DNN_BAD_PARAM)


def normalisations():
    def tensor(array):
        made, axes = make("cudnnCreateTensorDescriptor"), np.array([array.view.shape, array.strides], np.int32)
        do("cudnnSetTensorNdDescriptor", made, DNN_TYPES[array.store.dtype.type], 4, *axes)
        return made

    dnn, epsilon, nothing = make("cudnnCreate"), c_double(1e-3), (None, None, c_size_t(0), None, c_size_t(0))
    for kind, mode, order in ((np.float32, 1, None), (np.float16, 2, (0, 2, 3, 1)), (np.float64, 0, None)):
        real, axes = np.result_type(kind, np.float32).type, (0, 2, 3) if mode else (0,)
        x, dy, (one, zero) = *noise(kind, 2, 4, 3, 5, 6), np.array([[1], [0]], real)
        mean, variance = wide(x).mean(axes, keepdims=True), wide(x).var(axes, keepdims=True)
        inverse, count = (variance + epsilon.value) ** -0.5, x.size / mean.size
        normal, (scale, bias, *old) = (x - mean) * inverse, 2 + noise(real, 4, *mean.shape)
        on_x, on_dy, out = (Device(it, order) for it in (x, dy, x))
        parameters, running, saved, gradients = ([Device(it) for it in pair] for pair in ((scale, bias), old, old, old))
        big, small = tensor(on_x), tensor(parameters[0])

        given = (one, zero, big, on_x, big, out, small, *parameters, *running, epsilon)
        do("cudnnBatchNormalizationForwardInference", dnn, mode, *given)
        out.expect((wide(x) - old[0]) / np.sqrt(wide(old[1]) + epsilon.value) * scale + bias)

        given = (one, zero, big, on_x, None, None, big, out, small, *parameters, c_double(0.25), *running, epsilon)
        do("cudnnBatchNormalizationForwardTrainingEx", dnn, mode, 0, *given, *saved, *nothing)
        out.expect(normal * scale + bias)
        moved = (0.75 * old[0] + mean / 4, 0.75 * old[1] + variance * count / (count - 1) / 4)
        for array, expected in zip((*running, *saved), (*moved, mean, inverse), strict=True):
            array.expect(expected)

        of_scale, of_bias = ((wide(dy) * it).sum(axes, keepdims=True) for it in (normal, 1))
        for statistics in (saved, (None, None)):
            given = (one, zero, one, zero, big, on_x, None, None, big, on_dy, None, None, big, out, small, *parameters)
            do("cudnnBatchNormalizationBackwardEx", dnn, mode, 0, *given, *gradients, epsilon, *statistics, *nothing)
            out.expect(scale * inverse * (dy - (of_bias + normal * of_scale) / count))
            gradients[0].expect(of_scale)
            gradients[1].expect(of_bias)


def in_a_stream():
    blas, stream = make("cublasCreate_v2"), output(c_void_p, "cuStreamCreate", 1)
    do("cublasSetStream_v2", blas, stream)
    return blas, stream, Device(np.ones(8, np.float32)), np.array([2], np.float32)


def streams_and_graphs():
    """A call takes its factor when it is made, runs in its stream's order, and runs again with each launch."""
    (blas, stream, x, factor), gate = in_a_stream(), Device(np.zeros(1, np.int32))
    do("cublasSscal_v2", blas, 8, factor, x, 1)
    call("cuStreamWaitValue32_v2", stream, gate, 1, 0)
    call("cuMemsetD32Async", x, 0x40400000, c_size_t(8), stream)
    do("cublasSscal_v2", blas, 8, factor, x, 1)
    factor[0] = 10
    call("cuStreamWriteValue32_v2", output(c_void_p, "cuStreamCreate", 1), gate, 1, 0)
    x.expect(np.full(8, 6))
    graph = c_void_p()
    call("cuStreamBeginCapture_v2", stream, 0)
    do("cublasSscal_v2", blas, 8, factor, x, 1)
    call("cuStreamEndCapture", stream, byref(graph))
    executable = output(c_void_p, "cuGraphInstantiateWithFlags", graph, c_uint64(0))
    for _ in range(2):
        call("cuGraphLaunch", executable, stream)
    x.expect(np.full(8, 600))


def strays():
    """Each faults a context of its own, and leaves the host's memory alone."""
    host = np.ones(8, np.float32)
    for mistake, error in (("long", 700), ("host", 700), ("listed", 700), ("misaligned", 716)):
        call("cuCtxCreate_v2", byref(c_void_p()), 0, 0)
        blas, _, x, factor = in_a_stream()
        if mistake == "listed":
            lists = [Device(np.array([address], np.uint64)) for address in (x.address, host.ctypes.data)]
            do("cublasSgemmBatched", blas, 0, 0, 1, 1, 1, factor, lists[0], 1, lists[0], 1, factor, lists[1], 1, 1)
        else:
            count, target = {"long": (1 << 30, x), "host": (8, host), "misaligned": (1, c_uint64(x.address + 2))}[
                mistake
            ]
            do("cublasSscal_v2", blas, count, factor, target, 1)
        try:
            call("cuCtxSynchronize")
        except CudaError as failure:
            assert failure.args == (error,), mistake
        else:
            raise AssertionError(f"{mistake} was allowed")
    assert (host == 1).all()


def refusal():
    """It comes at once on the direct route, and as a sticky error through a worker."""
    call("cuCtxCreate_v2", byref(c_void_p()), 0, 0)
    blas, _, x, factor = in_a_stream()
    mixed = (x, DATA_TYPES[np.int8], 1, x, DATA_TYPES[np.float16], 1, factor, x, DATA_TYPES[np.float32], 1)
    refused = status("cublasGemmEx", blas, 0, 0, 1, 1, 1, factor, *mixed, 68, -1)
    assert refused == NOT_SUPPORTED or LIBRARY.cuCtxSynchronize() == 801


def race():
    blas, _, x, factor = in_a_stream()
    do("cublasSscal_v2", blas, 8, factor, x, 1)
    call("cuMemsetD32Async", x, 0, c_size_t(8), None)


if __name__ == "__main__":
    call("cuInit", 0)
    call("cuCtxSetCurrent", output(c_void_p, "cuDevicePrimaryCtxRetain", 0))
    for part in sys.argv[1:]:
        globals()[part]()
        print(part)
