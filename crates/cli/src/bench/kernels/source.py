"""The source of the kernels of `gpupool bench kernels`. The stencil and the reduction are the Jacobi example's.

The `.ptx` files here are what numba-cuda 0.30.4, with the compilers of CUDA 13, emits for them, unedited.
Run this file to write them again. That needs no GPU.
"""

import math
import sys
from pathlib import Path
from typing import Any

from numba import cuda, float32, float64, int32, uint8

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[4] / "examples"))

from jacobi import add_squared_change, sweep  # noqa: E402

Array = Any

TILE = 16
BINS = 256
BODIES = 128


@cuda.jit
def matmul(c: Array, a: Array, b: Array) -> None:
    """c = a @ b, through square tiles in shared memory."""
    tile_a = cuda.shared.array((TILE, TILE), float32)
    tile_b = cuda.shared.array((TILE, TILE), float32)
    x, y = cuda.grid(2)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        tile_a[ty, tx] = a[y, start + tx] if y < a.shape[0] and start + tx < a.shape[1] else float32(0)
        tile_b[ty, tx] = b[start + ty, x] if start + ty < b.shape[0] and x < b.shape[1] else float32(0)
        cuda.syncthreads()
        for k in range(TILE):
            total += tile_a[ty, k] * tile_b[k, tx]
        cuda.syncthreads()
    if y < c.shape[0] and x < c.shape[1]:
        c[y, x] = total


@cuda.jit
def histogram(counts: Array, data: Array) -> None:
    """Add the bytes of `data` to `counts`: each block counts its share in shared memory first."""
    own = cuda.shared.array(BINS, int32)
    thread = cuda.threadIdx.x
    own[thread] = 0
    cuda.syncthreads()
    for index in range(cuda.grid(1), data.size, cuda.gridsize(1)):
        cuda.atomic.add(own, data[index], 1)
    cuda.syncthreads()
    cuda.atomic.add(counts, thread, own[thread])


@cuda.jit
def nbody(velocities: Array, bodies: Array) -> None:
    """Add one step of gravity to each velocity. Bodies (x, y, z, mass) pass through shared memory in tiles."""
    tile = cuda.shared.array((BODIES, 4), float32)
    own, thread, count = cuda.grid(1), cuda.threadIdx.x, bodies.shape[0]
    x = y = z = ax = ay = az = float32(0)
    if own < count:
        x, y, z = bodies[own, 0], bodies[own, 1], bodies[own, 2]
    for start in range(0, count, BODIES):
        for part in range(4):
            tile[thread, part] = bodies[start + thread, part] if start + thread < count else float32(0)
        cuda.syncthreads()
        for other in range(BODIES):
            dx, dy, dz = tile[other, 0] - x, tile[other, 1] - y, tile[other, 2] - z
            inverse = float32(1) / math.sqrt(dx * dx + dy * dy + dz * dz + float32(0.01))
            pull = tile[other, 3] * inverse * inverse * inverse
            ax += dx * pull
            ay += dy * pull
            az += dz * pull
        cuda.syncthreads()
    if own < count:
        velocities[own, 0] += float32(0.01) * ax
        velocities[own, 1] += float32(0.01) * ay
        velocities[own, 2] += float32(0.01) * az


if __name__ == "__main__":
    plane, matrix = float64[:, ::1], float32[:, ::1]
    for kernel, types in (
        (sweep, (plane, plane)),
        (add_squared_change, (float64[::1], plane, plane)),
        (matmul, (matrix, matrix, matrix)),
        (histogram, (int32[::1], uint8[::1])),
        (nbody, (matrix, matrix)),
    ):
        ptx, _ = cuda.compile_ptx(kernel.py_func, types, cc=(8, 0))
        (HERE / f"{kernel.py_func.__name__}.ptx").write_text(ptx)
