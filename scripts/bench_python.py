"""Compare the host time of gpupool's launches, slices and copies with numba-cuda's. Start it with `gpupool run`.

The exit status is 1 if a bound launch is not 30 times cheaper, or a slice 50 times.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gpupool

# Numba has no type annotations.
cuda: Any = importlib.import_module("numba.cuda")
SHAPE = (64, 64)
# Enough launches to go once round the queue to a worker, whose pages fault in at their first use.
WARM_UP_CALLS = 25_000


class Case(NamedTuple):
    name: str
    numba: Callable[[], object]
    ours: Callable[[], object]
    target: float | None = None


def add(target: Any, first: Any, second: Any) -> None:
    target[0, 0] = first[0, 0] + second[0, 0]


def cases(stream: Any) -> list[Case]:
    """Numba's side is at its best: its launch is configured once, and its arrays are its own."""
    kernel = cuda.jit(add)
    a, b, c = (cuda.device_array(SHAPE, stream=stream) for _ in range(3))
    u, v, w = (gpupool.view(array) for array in (a, b, c))
    configured = kernel[1, 1, stream]
    bound = gpupool.bind(kernel, 1, 1, (u, v, w), stream)

    def swap_and_launch() -> None:
        bound.swap(0, 1)
        bound()

    def copy_row() -> None:
        a[0].copy_to_device(b[-2], stream=stream)

    return [
        Case("launch with three 2-D arrays", lambda: configured(a, b, c), lambda: bound(), target=30),
        Case("slice a[1:-1, 1:-1]", lambda: a[1:-1, 1:-1], lambda: u[1:-1, 1:-1], target=50),
        Case("slice a[1:-1]", lambda: a[1:-1], lambda: u[1:-1], target=50),
        Case("swap two arrays and launch", lambda: configured(b, a, c), swap_and_launch),
        Case("slice and copy a row", copy_row, lambda: gpupool.copy(u[0], v[-2], bound.stream)),
        Case("the same, bound", copy_row, gpupool.bind_copy([(u[0], v[-2])], stream)),
    ]


def microseconds(call: Callable[[], object], calls: int, stream: Any) -> float:
    """The calling thread's CPU time for one call, in a batch that starts on an idle stream."""
    stream.synchronize()
    began = time.thread_time()
    for _ in range(calls):
        call()
    return (time.thread_time() - began) / calls * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=500, help="calls in a batch; few enough to fit a stream's queue")
    parser.add_argument("--batches", type=int, default=15, help="batches of each side, taken in turn")
    args = parser.parse_args()
    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
    stream, missed = cuda.stream(), False
    print(f"{cuda.get_current_device().name}: median CPU time of the calling thread, in µs a call")
    print(f"{'':30}{'numba-cuda':>11}{'gpupool':>9}{'ratio':>8}{'target':>8}")
    chosen = cases(stream)
    microseconds(chosen[0].ours, WARM_UP_CALLS, stream)
    for case in chosen:
        sides = (case.numba, case.ours)
        batches = [[microseconds(call, args.calls, stream) for call in sides] for _ in range(args.batches)]
        theirs, ours = (statistics.median(times) for times in zip(*batches, strict=True))
        print(f"{case.name:30}{theirs:11.1f}{ours:9.2f}{theirs / ours:8.0f}{case.target or '':>8}")
        missed |= theirs / ours < (case.target or 0)
    stream.synchronize()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
