"""Count values into bins with numba-cuda-mlir, using shared memory, barriers and atomics.

The result is checked against NumPy.
"""

import sys

import numpy as np
from numba_cuda_mlir import cuda

BINS = 64


@cuda.jit
def histogram(counts, values):
    """Each block counts its share of the values, which lie in [0, 1), and adds its counts to the total."""
    partial = cuda.shared.array(BINS, np.int32)
    thread = cuda.threadIdx.x
    if thread < BINS:
        partial[thread] = 0
    cuda.syncthreads()
    for index in range(cuda.grid(1), values.size, cuda.gridsize(1)):
        cuda.atomic.add(partial, int(values[index] * BINS), 1)
    cuda.syncthreads()
    if thread < BINS:
        cuda.atomic.add(counts, thread, partial[thread])


def main():
    values = np.random.default_rng(0).random(1_000_003) ** 2
    counts = cuda.to_device(np.zeros(BINS, np.int32))
    histogram[256, 128](counts, cuda.to_device(values))
    if not np.array_equal(counts.copy_to_host(), np.histogram(values, BINS, (0, 1))[0]):
        sys.exit("histogram: MISMATCH")
    print("histogram: matches NumPy")


if __name__ == "__main__":
    main()
