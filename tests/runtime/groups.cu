// Cooperative groups: tiles, coalesced threads, and a barrier across the grid.

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

#include "check.h"

namespace cg = cooperative_groups;

constexpr int BLOCKS = 6, THREADS = 64, COUNT = BLOCKS * THREADS;

__global__ void share(int *sum, int *odd, int *out) {
    cg::grid_group grid = cg::this_grid();
    auto tile = cg::tiled_partition<16>(cg::this_thread_block());
    int rank = grid.thread_rank(), of_tile = cg::reduce(tile, rank, cg::plus<int>());
    if (tile.thread_rank() == 0) atomicAdd(sum, of_tile);
    if (rank % 2) {
        cg::coalesced_group active = cg::coalesced_threads();
        if (active.thread_rank() == 0) atomicAdd(odd, active.size());
    }
    grid.sync();
    out[rank] = *sum + *odd + cg::inclusive_scan(tile, 1);
}

int main() {
    int *sum, *odd, *out;
    OK(cudaMallocManaged(&sum, (2 + COUNT) * sizeof(int)));
    odd = sum + 1, out = sum + 2, *sum = *odd = 0;
    void *arguments[] = {&sum, &odd, &out};
    OK(cudaLaunchCooperativeKernel(share, BLOCKS, THREADS, arguments));
    OK(cudaDeviceSynchronize());
    for (int i = 0; i < COUNT; i++) CHECK(out[i] == COUNT * (COUNT - 1) / 2 + COUNT / 2 + i % 16 + 1);
    FAILS(cudaErrorCooperativeLaunchTooLarge, cudaLaunchCooperativeKernel(share, 1 << 20, THREADS, arguments));
    return DONE;
}
