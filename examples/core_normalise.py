"""Scale a vector to unit length with cuda.core: CUDA C++ compiled by NVRTC, in one cooperative launch.

The kernel sums the squares by warps, waits for the whole grid, and then divides. The result is checked against NumPy.
"""

import sys

import numpy as np
from cuda.core import Device, LaunchConfig, LegacyPinnedMemoryResource, Program, ProgramOptions, launch
from cuda.pathfinder import find_nvidia_header_directory

SOURCE = r"""
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;

extern "C" __global__ void normalise(double *values, double *total, long count) {
    auto grid = cg::this_grid();
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    double squares = 0;
    for (long i = grid.thread_rank(); i < count; i += grid.size()) squares += values[i] * values[i];
    squares = cg::reduce(warp, squares, cg::plus<double>());
    if (warp.thread_rank() == 0) atomicAdd(total, squares);
    grid.sync();
    for (long i = grid.thread_rank(); i < count; i += grid.size()) values[i] *= rsqrt(*total);
    if (grid.thread_rank() == 0) printf("the length was %.3f\n", sqrt(*total));
}
"""
COUNT = 100_003


def main():
    device = Device()
    device.set_current()
    stream = device.create_stream()
    headers = [find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    options = ProgramOptions(std="c++17", arch=f"sm_{device.arch}", include_path=headers)
    # A cubin would hold machine code alone, which a software device cannot run.
    kernel = Program(SOURCE, code_type="c++", options=options).compile("ptx").get_kernel("normalise")

    # The vector, and after it the sum of its squares.
    pinned = LegacyPinnedMemoryResource().allocate(8 * (COUNT + 1))
    host = np.from_dlpack(pinned).view(np.float64)
    values = np.random.default_rng(0).standard_normal(COUNT)
    host[:] = np.append(values, 0)

    memory = device.allocate(pinned.size, stream=stream)
    memory.copy_from(pinned, stream=stream)
    config = LaunchConfig(grid=16, block=128, is_cooperative=True)
    launch(stream, config, kernel, memory, int(memory.handle) + 8 * COUNT, np.int64(COUNT))
    memory.copy_to(pinned, stream=stream)
    stream.sync()

    if not np.allclose(host[:COUNT], values / np.linalg.norm(values), rtol=1e-12, atol=0):
        sys.exit("normalise: MISMATCH")
    print("normalise: matches NumPy")


if __name__ == "__main__":
    main()
