"""Run three Triton kernels, with no PyTorch: an element-wise one, a softmax and a matrix product.

Triton takes any object that has a `data_ptr()` and a `dtype` as a tensor, so cuda.bindings holds the memory.
Each result is checked against NumPy.
"""

import sys

import numpy as np
import triton
import triton.language as tl
from cuda.bindings import driver


@triton.jit
def gate(out, x, y, count, BLOCK: tl.constexpr):
    """out = x * sigmoid(x) + y."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    value = tl.load(x + at, mask=inside)
    tl.store(out + at, value * tl.sigmoid(value) + tl.load(y + at, mask=inside), mask=inside)


@triton.jit
def softmax(out, x, width, BLOCK: tl.constexpr):
    """One row for each program."""
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, mask=inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), mask=inside)


@triton.jit
def product(out, a, b, size, TILE: tl.constexpr):
    """One tile for each program, of square matrices whose size is a multiple of the tile's."""
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, size, TILE):
        along = start + tl.arange(0, TILE)
        total += tl.dot(tl.load(a + rows * size + along[None, :]), tl.load(b + along[:, None] * size + columns))
    tl.store(out + rows * size + columns, total)


def succeed(status, *results):
    if status != driver.CUresult.CUDA_SUCCESS:
        sys.exit(f"CUDA failed with {status.name}")
    return results[0] if results else None


class Tensor:
    """A copy of an array on the GPU, which lasts until the program ends."""

    def __init__(self, array):
        self.shape, self.dtype = array.shape, array.dtype
        self.address = succeed(*driver.cuMemAlloc(array.nbytes))
        succeed(*driver.cuMemcpyHtoD(self.address, array, array.nbytes))

    def data_ptr(self):
        return int(self.address)

    def to_host(self):
        array = np.empty(self.shape, self.dtype)
        succeed(*driver.cuMemcpyDtoH(array, self.address, array.nbytes))
        return array


def check(name, found, expected, tolerance):
    if not np.allclose(found.to_host(), expected, rtol=tolerance, atol=tolerance * np.abs(expected).mean()):
        sys.exit(f"{name}: MISMATCH")
    print(f"{name}: matches NumPy")


def main():
    succeed(*driver.cuInit(0))
    succeed(*driver.cuCtxSetCurrent(succeed(*driver.cuDevicePrimaryCtxRetain(0))))
    random = np.random.default_rng(0)

    x, y = random.standard_normal((2, 300, 781), np.float32)
    out = Tensor(np.zeros_like(x))
    gate[(triton.cdiv(x.size, 1024),)](out, Tensor(x), Tensor(y), x.size, BLOCK=1024)
    check("gate", out, x / (1 + np.exp(-x)) + y, 1e-5)

    softmax[(len(x),)](out, Tensor(x), x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    check("softmax", out, weights / weights.sum(axis=1, keepdims=True), 1e-5)

    # A GPU multiplies float32 as TF32, which has the digits of a float16.
    for dtype in (np.float16, np.float32):
        a, b = random.standard_normal((2, 128, 128)).astype(np.float16).astype(dtype)
        out = Tensor(np.zeros(a.shape, np.float32))
        product[(4, 4)](out, Tensor(a), Tensor(b), len(a), TILE=32)
        check(f"product of {a.dtype}", out, a.astype(np.float64) @ b, 1e-4)


if __name__ == "__main__":
    main()
