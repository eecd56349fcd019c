/* The twin of the `overlapped` and `graph` rungs of jacobi_ladder.py. See twin.h. */
#include "twin.h"

#include <math.h>
#include <stdio.h>

static Array grids[2][MAX_TILES], totals[MAX_TILES];
static Launch rims[2][MAX_TILES][2], interiors[2][MAX_TILES], norms[MAX_TILES];
static int rim_counts[MAX_TILES];
static Exchange exchanges[2][MAX_TILES];
static double *host_totals, norm;

/* Sweep the rows from `first` to `end` of grids[parity] into the other grid. */
static void prepare_sweep(Launch *launch, int t, CUstream stream, int parity, int64_t first, int64_t end) {
    Array new = row_range(grids[!parity][t], first - 1, end + 1);
    prepare(launch, "sweep", t, stream, new);
    add_array(launch, new);
    add_array(launch, row_range(grids[parity][t], first - 1, end + 1));
}

static void sweep_rim(int t, int parity) {
    for (int side = 0; side < rim_counts[t]; side++) run(&rims[parity][t][side]);
}

static void step(int parity) {
    start_exchange(exchanges[parity], sweep_rim, parity);
    EACH_TILE(t) run(&interiors[parity][t]);
    finish_exchange(exchanges[parity]);
}

static void take_norm(void) {
    double sum = 0;
    EACH_TILE(t) {
        CHECK(cuMemsetD8Async(totals[t].data, 0, sizeof(double), tiles[t].stream));
        run(&norms[t]);
        CHECK(cuMemcpyDtoHAsync(&host_totals[t], totals[t].data, sizeof(double), tiles[t].stream));
    }
    EACH_TILE(t) {
        CHECK(cuStreamSynchronize(tiles[t].stream));
        sum += host_totals[t];
    }
    norm = sqrt(sum);
}

int main(int argc, char **argv) {
    set_up(argc, argv, 1);
    CHECK(cuMemHostAlloc((void **)&host_totals, MAX_TILES * sizeof(double), CU_MEMHOSTALLOC_PORTABLE));
    EACH_TILE(t) {
        const Tile *tile = &tiles[t];
        const int above = t > 0, below = t + 1 < tile_count;
        const int64_t end = tile->rows + 1;
        for (int parity = 0; parity < 2; parity++) grids[parity][t] = read_field("grid", t);
        for (int parity = 0; parity < 2; parity++) {
            if (above) prepare_sweep(&rims[parity][t][0], t, tile->halo_stream, parity, 1, 2);
            if (below) prepare_sweep(&rims[parity][t][above], t, tile->halo_stream, parity, end - 1, end);
            prepare_sweep(&interiors[parity][t], t, tile->stream, parity, 1 + above, end - below);
        }
        rim_counts[t] = above + below;
        totals[t] = zeros(1, 0);
        prepare(&norms[t], "add_squared_change", t, tile->stream, grids[0][t]);
        add_array(&norms[t], totals[t]);
        add_array(&norms[t], grids[0][t]);
        add_array(&norms[t], grids[1][t]);
    }
    for (int parity = 0; parity < 2; parity++) add_halos(exchanges[parity], grids[!parity]);

    take_steps(step, take_norm);
    write_field("grid", grids[0]);
    printf("%.17g\n", norm);
    return 0;
}
