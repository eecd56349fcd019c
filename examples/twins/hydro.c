/* The twin of the `overlapped` and `graph` forms of hydro.py, with no end time. See twin.h. */
#include "twin.h"

#include <math.h>
#include <stdio.h>

enum { HALO = 6, LAUNCHES = 12, END = 2, STOP = -1 };
enum { DENSITY, ENERGY, U, V, STATE, PRESSURE = STATE, VOLUME, SHIFT_X, SHIFT_Y, MASS_FLUX, ENERGY_FLUX, SPARE_U,
       SPARE_V, FIRST_HEAT, SECOND_HEAT, CLOCK, SPEEDS, FASTEST, ARRAYS };

static const char *const state_names[STATE] = {"density", "energy", "u", "v"};
static Array arrays[ARRAYS][MAX_TILES];
static Launch speed_launches[MAX_TILES], launches[2][MAX_TILES][LAUNCHES];
static Exchange halos[MAX_TILES], speeds[MAX_TILES];
static double *host_clock;

#define BIND(launch, kernel, over, ...) bind(launch, kernel, t, over, (const int[]){__VA_ARGS__, STOP})

static Launch *bind(Launch *launch, const char *kernel, int t, int over, const int *names) {
    prepare(launch, kernel, t, tiles[t].stream, arrays[over][t]);
    while (*names != STOP) add_array(launch, arrays[*names++][t]);
    return launch;
}

static void add_pair(Launch *launch, int64_t first, int64_t second) {
    add_integer(launch, first);
    add_integer(launch, second);
}

static void bind_step(Launch *next, int t, int parity) {
    BIND(next++, "time_step", CLOCK, CLOCK, SPEEDS);
    add_pair(BIND(next, "reflect", U, DENSITY, ENERGY, U, V), tiles[t].first_row, 0);
    add_pair(next++, rows, columns);
    BIND(next++, "predict", U, PRESSURE, DENSITY, ENERGY, U, V, CLOCK);
    BIND(next++, "accelerate", U, U, V, SHIFT_X, SHIFT_Y, PRESSURE, DENSITY, CLOCK);
    BIND(next++, "correct", U, ENERGY, VOLUME, SHIFT_X, SHIFT_Y, PRESSURE, DENSITY);
    for (int second = 0; second < 2; second++) {
        const int dj = parity != second, di = !dj, shift = dj ? SHIFT_Y : SHIFT_X;
        const int from = second ? SPARE_U : U, to = second ? U : SPARE_U, heat = FIRST_HEAT + second;
        add_pair(BIND(next++, "cell_fluxes", U, MASS_FLUX, ENERGY_FLUX, DENSITY, ENERGY, VOLUME, shift), dj, di);
        add_pair(BIND(next++, "remap_cells", U, DENSITY, ENERGY, VOLUME, MASS_FLUX, ENERGY_FLUX, shift), dj, di);
        add_pair(BIND(next++, "remap_nodes", U, to, to + 1, heat, from, from + 1, DENSITY, MASS_FLUX), dj, di);
    }
    BIND(next, "reheat", U, ENERGY, DENSITY, FIRST_HEAT, SECOND_HEAT);
}

static void step(int parity) {
    start_exchange(halos, NULL, parity);
    EACH_TILE(t) run(&speed_launches[t]);
    finish_exchange(halos);
    whole_exchange(speeds);
    for (int i = 0; i < LAUNCHES; i++) EACH_TILE(t) run(&launches[parity][t][i]);
}

static void read_clock(void) {
    EACH_TILE(t) CHECK(cuMemcpyDtoHAsync(&host_clock[t], arrays[CLOCK][t].data, sizeof(double), tiles[t].stream));
    EACH_TILE(t) CHECK(cuStreamSynchronize(tiles[t].stream));
}

int main(int argc, char **argv) {
    set_up(argc, argv, HALO);
    const int reach = tile_count / 2;
    const double never = INFINITY;
    CHECK(cuMemHostAlloc((void **)&host_clock, MAX_TILES * sizeof(double), CU_MEMHOSTALLOC_PORTABLE));
    EACH_TILE(t) {
        for (int name = 0; name < CLOCK; name++)
            arrays[name][t] = name < STATE ? read_field(state_names[name], t) : padded_zeros(t);
        arrays[CLOCK][t] = zeros(3, 0);
        CHECK(cuMemcpyHtoD(row_range(arrays[CLOCK][t], END, END + 1).data, &never, sizeof never));
        arrays[SPEEDS][t] = zeros(2 * reach + 1, 0);
        arrays[FASTEST][t] = row_range(arrays[SPEEDS][t], reach, reach + 1);
        BIND(&speed_launches[t], "signal_speed", U, FASTEST, ENERGY, U, V);
        for (int parity = 0; parity < 2; parity++) bind_step(launches[parity][t], t, parity);
    }
    for (int name = 0; name < STATE; name++) add_halos(halos, arrays[name]);
    for (int t = 0; t < tile_count; t++) {
        for (int slot = 0; slot <= 2 * reach; slot++) {
            int source = (t + slot - reach + tile_count) % tile_count;
            if (slot != reach)
                add_copy(speeds, source, t, arrays[FASTEST][source], row_range(arrays[SPEEDS][t], slot, slot + 1));
        }
    }

    take_steps(step, read_clock);
    for (int name = 0; name < STATE; name++) write_field(state_names[name], arrays[name]);
    printf("%.17g\n", host_clock[0]);
    return 0;
}
