"""Jacobi iteration on every visible GPU, five times over: each rung removes one cost of the rung below.

All rungs run the kernels of jacobi.py, and are checked against NumPy. docs/tutorial.md goes through them.
"""

import argparse
import itertools
import math
import sys
import time
import warnings
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.core.errors import NumbaPerformanceWarning

import gpupool
import jacobi
from stepping import Replayer, Stepper

BLOCK = (jacobi.BLOCK_X, jacobi.BLOCK_Y)


def blocks(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.ceil(shape[1] / BLOCK[0]), math.ceil(shape[0] / BLOCK[1])


def bind_sweep(new: gpupool.View, old: gpupool.View, stream: gpupool.Stream | None = None) -> gpupool.BoundKernel:
    return gpupool.bind(jacobi.sweep, blocks(new.shape), BLOCK, (new, old), stream)


class Naive(Stepper):
    """Plain Numba. Each GPU has a band of rows, in two buffers. Step n reads buffer n % 2 and writes the other."""

    def __init__(self, start: np.ndarray) -> None:
        self.start = start
        self.bands: list[list[Any]] = []
        self.totals: list[Any] = []
        for gpu, rows in zip(cuda.gpus, np.array_split(np.arange(1, len(start) - 1), len(cuda.gpus)), strict=True):
            with gpu:
                self.bands.append([cuda.to_device(start[rows[0] - 1 : rows[-1] + 2]) for _ in range(2)])
                self.totals.append(cuda.device_array(1))

    def step(self, parity: int) -> None:
        old, new = parity, 1 - parity
        for gpu, band in zip(cuda.gpus, self.bands, strict=True):
            with gpu:
                jacobi.sweep[blocks(band[new].shape), BLOCK](band[new], band[old])
        for gpu in cuda.gpus:
            with gpu:
                cuda.synchronize()
        for index, (upper, lower) in enumerate(itertools.pairwise(self.bands)):
            with cuda.gpus[index]:
                upper[new][-1].copy_to_device(lower[new][1])
            with cuda.gpus[index + 1]:
                lower[new][0].copy_to_device(upper[new][-2])

    def norm(self) -> float:
        """The norm of the last step's change."""
        squares = 0.0
        for gpu, band, total in zip(cuda.gpus, self.bands, self.totals, strict=True):
            with gpu:
                total.copy_to_device(np.zeros(1))
                jacobi.add_squared_change[blocks(band[0].shape), BLOCK](total, *band)
                squares += total[0]
        return math.sqrt(squares)

    def result(self) -> np.ndarray:
        rows = []
        for gpu, band in zip(cuda.gpus, self.bands, strict=True):
            with gpu:
                rows.append(band[self.done % 2].copy_to_host()[1:-1])
        return np.vstack([self.start[:1], *rows, self.start[-1:]])


class Views(Naive):
    """The same arrays and the same waits, but every slice is made, and every launch packed, only once."""

    def __init__(self, start: np.ndarray) -> None:
        super().__init__(start)
        bands = [[gpupool.view(buffer) for buffer in band] for band in self.bands]
        self.streams = [gpupool.as_stream(None, band[0].device) for band in bands]
        self.sweeps = [[bind_sweep(band[1 - old], band[old]) for band in bands] for old in (0, 1)]
        self.copies = [
            [
                gpupool.bind_copy([pair], self.streams[pair[0].device])
                for upper, lower in itertools.pairwise(bands)
                for pair in ((upper[new][-1], lower[new][1]), (lower[new][0], upper[new][-2]))
            ]
            for new in (0, 1)
        ]

    def step(self, parity: int) -> None:
        old, new = parity, 1 - parity
        for stage in (self.sweeps[old], self.copies[new]):
            for work in stage:
                work()
            for stream in self.streams:
                stream.synchronize()


class Ordered(Stepper):
    """A distributed array, whose exchange is ordered by streams. The host waits only for the norm."""

    def __init__(self, start: np.ndarray) -> None:
        self.domain = gpupool.Domain((start.shape[0] - 2, start.shape[1] - 2), parts=(gpupool.device_count(), 1))
        self.grids = [gpupool.DistributedArray(self.domain, halo=1) for _ in range(2)]
        self.exchanges = [gpupool.HaloExchange(grid) for grid in self.grids]
        for grid, exchange in zip(self.grids, self.exchanges, strict=True):
            grid.copy_from_host(start, boundary=True)
            exchange()
        # pairs[old] has the new and the old patch of each tile.
        self.pairs = [list(zip(self.grids[1 - old].patches, self.grids[old].patches, strict=True)) for old in (0, 1)]
        self.sweeps = [[bind_sweep(a.padded, b.padded, a.tile.stream) for a, b in pairs] for pairs in self.pairs]
        self.totals = [gpupool.zeros(1, device=stream.device) for stream in self.domain.streams]
        self.norms = [
            gpupool.bind(
                jacobi.add_squared_change, blocks(a.padded.shape), BLOCK, (total, a.padded, b.padded), a.tile.stream
            )
            for total, (a, b) in zip(self.totals, self.pairs[1], strict=True)
        ]

    def step(self, parity: int) -> None:
        old, new = parity, 1 - parity
        for sweep in self.sweeps[old]:
            sweep()
        self.exchanges[new]()

    def norm(self) -> float:
        for total, add_squares in zip(self.totals, self.norms, strict=True):
            total.fill(0, add_squares.stream)
            add_squares()
        shares = [total.to_host(stream)[0] for total, stream in zip(self.totals, self.domain.streams, strict=True)]
        return math.sqrt(sum(shares))

    def result(self) -> np.ndarray:
        return self.grids[self.done % 2].to_host(boundary=True)


class Overlapped(Ordered):
    """The edge rows are swept and sent on a stream of high priority, while the interior is swept."""

    def __init__(self, start: np.ndarray) -> None:
        super().__init__(start)
        self.rims: list[list[gpupool.BoundKernel]] = [[], []]
        self.interiors: list[list[gpupool.BoundKernel]] = [[], []]
        for old, pairs in enumerate(self.pairs):
            for a, b in pairs:
                self.rims[old] += [bind_sweep(*two, a.tile.halo_stream) for two in zip(a.rim, b.rim, strict=True)]
                self.interiors[old] += [
                    bind_sweep(*two, a.tile.stream) for two in zip(a.interior, b.interior, strict=True)
                ]

    def step(self, parity: int) -> None:
        old, new = parity, 1 - parity
        with self.exchanges[new].overlap(*self.rims[old]):
            for sweep in self.interiors[old]:
                sweep()


class Graphed(Replayer, Overlapped):
    """The same steps, captured once."""

    def __init__(self, start: np.ndarray) -> None:
        super().__init__(start)
        self.capture(self.domain.streams)


RUNGS = {"naive": Naive, "views": Views, "ordered": Ordered, "overlapped": Overlapped, "graph": Graphed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rung", choices=RUNGS, action="append", help="run this rung (default: all)")
    parser.add_argument("--size", type=int, default=256, help="points along each side (default: %(default)s)")
    parser.add_argument("--iterations", type=int, default=200, help="sweeps (default: %(default)s)")
    parser.add_argument("--norm-every", type=int, default=50, help="sweeps between norms (default: %(default)s)")
    args = parser.parse_args()
    if args.iterations < 1 or args.norm_every < 1:
        parser.error("--iterations and --norm-every must be at least 1")
    if not cuda.is_available():
        sys.exit("no CUDA device is visible")
    if args.size < len(cuda.gpus) + 2:
        parser.error(f"--size must be at least {len(cuda.gpus) + 2}, to give each GPU a row")
    warnings.simplefilter("ignore", NumbaPerformanceWarning)

    for gpu in cuda.gpus:
        print(f"GPU {gpu.id}: {gpu.name}")
    start = np.random.default_rng(0).random((args.size, args.size))
    expected_grid, expected_norm = jacobi.solve_with_numpy(start, args.iterations)

    for name in args.rung or RUNGS:
        solver, paces = RUNGS[name](start), []
        while solver.done < args.iterations:
            steps, began = min(args.norm_every, args.iterations - solver.done), time.perf_counter()
            solver.advance(steps)
            norm = solver.norm()
            paces.append((time.perf_counter() - began) / steps)
        error = np.abs(solver.result() - expected_grid).max()
        if not (error <= 1e-12 and math.isclose(norm, expected_norm, rel_tol=1e-9, abs_tol=1e-12)):
            sys.exit(f"MISMATCH in {name}: largest error {error:.3e}; norm {norm:.9e}, NumPy's {expected_norm:.9e}")
        # The best batch leaves out compilation.
        print(f"{name:<10} {min(paces) * 1e6:8.1f} µs a step  OK: matches NumPy")


if __name__ == "__main__":
    main()
