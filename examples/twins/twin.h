/* What the C twins of the examples share. They use the driver API alone, and split a grid's rows among all devices.
 *
 *     TWIN FOLDER streams|graph ROWS COLUMNS BATCH BATCHES
 *
 * FOLDER holds each kernel as NAME.ptx and each starting field as NAME.bin, in doubles with its boundary cells. A twin
 * takes one batch of steps to warm up, and BATCHES more, whose time it prints in seconds. Then it writes NAME.out.
 */
#ifndef TWIN_H
#define TWIN_H

#include <cuda.h>
#include <stdint.h>

#define CHECK(call) check(call, #call)
#define EACH_TILE(t) for (int t = 0; t < tile_count && (CHECK(cuCtxSetCurrent(tiles[t].context)), 1); t++)

enum { MAX_TILES = 64, MAX_WORDS = 80, MAX_COPIES = 64, BLOCK_X = 32, BLOCK_Y = 8 };

typedef struct {
    CUcontext context;
    CUstream stream, halo_stream;
    int64_t first_row, rows;
} Tile;

/* Contiguous doubles on a device. A 1-D array has no columns. */
typedef struct {
    CUdeviceptr data;
    int64_t rows, columns;
} Array;

typedef struct {
    CUfunction function;
    CUstream stream;
    unsigned grid[2], block[2];
    int count;
    uint64_t words[MAX_WORDS];
    void *parameters[MAX_WORDS];
} Launch;

typedef struct {
    CUdeviceptr to, from;
    size_t bytes;
} Copy;

/* One tile's part in an exchange. Each tile pushes its own cells. */
typedef struct {
    CUevent forked, ready, done;
    int count;
    Copy copies[MAX_COPIES];
    uint64_t neighbours;
} Exchange;

extern Tile tiles[MAX_TILES];
extern int tile_count;
extern int64_t rows, columns;

void check(CUresult result, const char *call);
void set_up(int argc, char **argv, int64_t halo);

Array zeros(int64_t rows, int64_t columns);
Array padded_zeros(int tile);
Array row_range(Array array, int64_t first, int64_t end);
Array read_field(const char *name, int tile);
void write_field(const char *name, const Array field[]);

/* Prepare a launch with a thread for each element of `over`, or one thread if that is 1-D, and then its arguments. */
void prepare(Launch *launch, const char *kernel, int tile, CUstream stream, Array over);
void add_array(Launch *launch, Array array);
void add_integer(Launch *launch, int64_t value);
void run(Launch *launch);

void add_copy(Exchange exchange[], int source, int target, Array from, Array to);
void add_halos(Exchange exchange[], const Array field[]);
/* As HaloExchange in Python. `first` queues a tile's work on its halo stream, and may be NULL. */
void start_exchange(Exchange exchange[], void (*first)(int tile, int parity), int parity);
void finish_exchange(Exchange exchange[]);
void whole_exchange(Exchange exchange[]);

/* Take the steps, calling `look` after each batch. A graph holds an even step and an odd one. */
void take_steps(void (*step)(int parity), void (*look)(void));

#endif
