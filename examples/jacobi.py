"""Solve Laplace's equation on a square by Jacobi iteration, on every visible GPU.

Each GPU owns a band of rows, and keeps a copy of the row above and the row below it (the halos). After each
sweep, neighbours copy their edge rows to each other. Streams and events order that work, so the host waits
only when it wants the norm. The result is checked against NumPy.
"""

import argparse
import itertools
import math
import sys
import time
import warnings

import numpy as np
from numba import cuda, float64
from numba.cuda.core.errors import NumbaPerformanceWarning

BLOCK_X, BLOCK_Y = 32, 8
THREADS = BLOCK_X * BLOCK_Y


@cuda.jit
def sweep(new, old):
    """Set each interior point to the mean of its four neighbours."""
    x, y = cuda.grid(2)
    if 0 < y < old.shape[0] - 1 and 0 < x < old.shape[1] - 1:
        new[y, x] = 0.25 * (old[y, x - 1] + old[y, x + 1] + old[y - 1, x] + old[y + 1, x])


@cuda.jit
def add_squared_change(total, new, old):
    """Add the squares of the interior points' changes to total[0], summing each block in shared memory."""
    partial = cuda.shared.array(THREADS, float64)
    x, y = cuda.grid(2)
    thread = cuda.threadIdx.y * BLOCK_X + cuda.threadIdx.x

    change = 0.0
    if 0 < y < old.shape[0] - 1 and 0 < x < old.shape[1] - 1:
        change = new[y, x] - old[y, x]
    partial[thread] = change * change
    cuda.syncthreads()

    half = THREADS // 2
    while half > 0:
        if thread < half:
            partial[thread] += partial[thread + half]
        cuda.syncthreads()
        half //= 2
    if thread == 0:
        cuda.atomic.add(total, 0, partial[0])


class Band:
    """One GPU's rows, with a halo row on either side. Sweeps go back and forth between two buffers."""

    def __init__(self, gpu, rows):
        self.gpu = gpu
        self.blocks = (math.ceil(rows.shape[1] / BLOCK_X), math.ceil(rows.shape[0] / BLOCK_Y))
        self.above = self.below = None
        with gpu:
            self.stream = cuda.stream()
            self.buffers = [cuda.to_device(rows, stream=self.stream) for _ in range(2)]
            self.total = cuda.device_array(1, stream=self.stream)
            self.host_total = cuda.pinned_array(1)
            # sent[i] marks the moment when this band's edges have reached its neighbours' buffers[i].
            self.sent = [cuda.event(timing=False) for _ in range(2)]
            self.sent[0].record(self.stream)

    def launch(self, kernel, *arguments):
        kernel[self.blocks, (BLOCK_X, BLOCK_Y), self.stream](*arguments)

    def step(self, new, old):
        """Queue one sweep from buffers[old] into buffers[new], and the copies of its edges."""
        with self.gpu:
            for neighbour in (self.above, self.below):
                if neighbour:
                    neighbour.sent[old].wait(self.stream)
            result = self.buffers[new]
            self.launch(sweep, result, self.buffers[old])
            if self.above:
                self.above.buffers[new][-1].copy_to_device(result[1], stream=self.stream)
            if self.below:
                self.below.buffers[new][0].copy_to_device(result[-2], stream=self.stream)
            self.sent[new].record(self.stream)

    def start_norm(self):
        """Queue this band's share of the norm of the last sweep's change."""
        with self.gpu:
            self.total.copy_to_device(np.zeros(1), stream=self.stream)
            self.launch(add_squared_change, self.total, *self.buffers)
            self.total.copy_to_host(self.host_total, stream=self.stream)

    def wait(self):
        with self.gpu:
            self.stream.synchronize()

    def own_rows(self, index):
        with self.gpu:
            return self.buffers[index].copy_to_host()[1:-1]


def solve_on_gpus(start, iterations, norm_every):
    """Return the grid after the given number of sweeps, and the norm of the last sweep's change."""
    shares = np.array_split(np.arange(1, len(start) - 1), len(cuda.gpus))
    bands = [Band(cuda.gpus[i], start[rows[0] - 1 : rows[-1] + 2]) for i, rows in enumerate(shares)]
    for upper, lower in itertools.pairwise(bands):
        upper.below, lower.above = lower, upper

    for done in range(1, iterations + 1):
        for band in bands:
            band.step(new=done % 2, old=1 - done % 2)
        if done % norm_every == 0 or done == iterations:
            for band in bands:
                band.start_norm()
            for band in bands:
                band.wait()
            norm = math.sqrt(sum(band.host_total[0] for band in bands))
            print(f"iteration {done:5}: norm {norm:.6e}")

    return np.vstack([start[:1], *(band.own_rows(iterations % 2) for band in bands), start[-1:]]), norm


def solve_with_numpy(start, iterations):
    old, new = start.copy(), start.copy()
    for _ in range(iterations):
        old, new = new, old
        new[1:-1, 1:-1] = 0.25 * (old[1:-1, :-2] + old[1:-1, 2:] + old[:-2, 1:-1] + old[2:, 1:-1])
    return new, np.linalg.norm(new - old)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=512, help="points along each side (default: %(default)s)")
    parser.add_argument("--iterations", type=int, default=100, help="sweeps (default: %(default)s)")
    parser.add_argument("--norm-every", type=int, default=25, help="sweeps between norms (default: %(default)s)")
    args = parser.parse_args()
    if args.iterations < 1 or args.norm_every < 1:
        parser.error("--iterations and --norm-every must be at least 1")
    if not cuda.is_available():
        sys.exit("no CUDA device is visible")
    gpus = len(cuda.gpus)
    if args.size < gpus + 2:
        parser.error(f"--size must be at least {gpus + 2}, to give each GPU a row")
    # Small grids do not fill a GPU, which Numba would point out for every kernel.
    warnings.simplefilter("ignore", NumbaPerformanceWarning)

    for gpu in cuda.gpus:
        print(f"GPU {gpu.id}: {gpu.name}")
    # With random values everywhere, one stale halo row changes the answer.
    start = np.random.default_rng(0).random((args.size, args.size))

    began = time.perf_counter()
    grid, norm = solve_on_gpus(start, args.iterations, args.norm_every)
    print(f"{args.size} x {args.size} points on {gpus} GPU(s): {time.perf_counter() - began:.2f} s with compilation")

    expected_grid, expected_norm = solve_with_numpy(start, args.iterations)
    error = np.abs(grid - expected_grid).max()
    if not (error <= 1e-12 and math.isclose(norm, expected_norm, rel_tol=1e-9, abs_tol=1e-12)):
        sys.exit(f"MISMATCH: largest error {error:.3e}; norm {norm:.9e}, but NumPy gives {expected_norm:.9e}")
    print(f"OK: matches NumPy (largest error {error:.1e})")


if __name__ == "__main__":
    main()
