#include "twin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_KERNELS = 16, MAX_PTX = 1 << 22 };

Tile tiles[MAX_TILES];
int tile_count;
int64_t rows, columns;

static const char *folder;
static int use_graphs;
static int64_t halo, batch, batches;

static void fail(const char *what, const char *why) {
    fprintf(stderr, "twin: %s: %s\n", what, why);
    exit(1);
}

void check(CUresult result, const char *call) {
    const char *name = "unknown error";
    if (result == CUDA_SUCCESS) return;
    cuGetErrorName(result, &name);
    fail(call, name);
}

static int64_t positive(const char *text) {
    char *end;
    int64_t value = strtoll(text, &end, 10);
    if (*end || value < 1) fail(text, "not a positive number");
    return value;
}

void set_up(int argc, char **argv, int64_t width) {
    if (argc != 7 || (strcmp(argv[2], "graph") && strcmp(argv[2], "streams")))
        fail("usage", "TWIN FOLDER streams|graph ROWS COLUMNS BATCH BATCHES");
    folder = argv[1];
    use_graphs = !strcmp(argv[2], "graph");
    rows = positive(argv[3]), columns = positive(argv[4]), batch = positive(argv[5]), batches = positive(argv[6]);
    if (batch % 2) fail(argv[5], "a batch must have an even number of steps");
    halo = width;

    CHECK(cuInit(0));
    CHECK(cuDeviceGetCount(&tile_count));
    if (tile_count > MAX_TILES) fail("devices", "more than 64");
    if (rows / tile_count < halo + 2) fail(argv[3], "each device needs two more rows than a halo has");
    for (int t = 0; t < tile_count; t++) {
        Tile *tile = &tiles[t];
        CUdevice device;
        int least, greatest;
        CHECK(cuDeviceGet(&device, t));
        CHECK(cuDevicePrimaryCtxRetain(&tile->context, device));
        CHECK(cuCtxSetCurrent(tile->context));
        CHECK(cuCtxGetStreamPriorityRange(&least, &greatest));
        CHECK(cuStreamCreate(&tile->stream, CU_STREAM_DEFAULT));
        CHECK(cuStreamCreateWithPriority(&tile->halo_stream, CU_STREAM_DEFAULT, greatest));
        tile->first_row = t ? tile[-1].first_row + tile[-1].rows : 0;
        tile->rows = rows / tile_count + (t < rows % tile_count);
    }
    EACH_TILE(t) {
        for (int other = 0; other < tile_count; other++) {
            int reachable = 0;
            if (other != t) CHECK(cuDeviceCanAccessPeer(&reachable, t, other));
            if (reachable) CHECK(cuCtxEnablePeerAccess(tiles[other].context, 0));
        }
    }
}

static int64_t elements(Array array) { return array.rows * (array.columns ? array.columns : 1); }
static size_t bytes(Array array) { return (size_t)elements(array) * sizeof(double); }

Array zeros(int64_t height, int64_t width) {
    Array array = {0, height, width};
    CHECK(cuMemAlloc(&array.data, bytes(array)));
    CHECK(cuMemsetD8(array.data, 0, bytes(array)));
    return array;
}

Array padded_zeros(int tile) { return zeros(tiles[tile].rows + 2 * halo, columns + 2 * halo); }

Array row_range(Array array, int64_t first, int64_t end) {
    return (Array){array.data + bytes((Array){0, first, array.columns}), end - first, array.columns};
}

static FILE *open_file(const char *name, const char *suffix, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.%s", folder, name, suffix);
    FILE *file = fopen(path, mode);
    if (!file) fail(path, "cannot be opened");
    return file;
}

static void *allocate(size_t size) {
    void *memory = calloc(size, 1);
    if (!memory) fail("calloc", "out of memory");
    return memory;
}

Array read_field(const char *name, int tile) {
    Array array = padded_zeros(tile);
    FILE *file = open_file(name, "bin", "rb");
    void *host = allocate(bytes(array));
    long skipped = (long)bytes(row_range(array, 0, tiles[tile].first_row));
    if (fseek(file, skipped, SEEK_SET) || fread(host, bytes(array), 1, file) != 1) fail(name, "the field is too short");
    CHECK(cuMemcpyHtoD(array.data, host, bytes(array)));
    free(host);
    fclose(file);
    return array;
}

void write_field(const char *name, const Array field[]) {
    FILE *file = open_file(name, "out", "wb");
    EACH_TILE(t) {
        Array held = row_range(field[t], t ? halo : 0, field[t].rows - (t + 1 < tile_count ? halo : 0));
        void *host = allocate(bytes(held));
        CHECK(cuMemcpyDtoH(host, held.data, bytes(held)));
        if (fwrite(host, bytes(held), 1, file) != 1) fail(name, "cannot be written");
        free(host);
    }
    if (fclose(file)) fail(name, "cannot be written");
}

/* A file's one kernel, loaded once in each context. */
static CUfunction load(const char *kernel, int tile) {
    static const char *names[MAX_TILES][MAX_KERNELS];
    static CUfunction functions[MAX_TILES][MAX_KERNELS];
    int slot = 0;
    while (names[tile][slot] && strcmp(names[tile][slot], kernel))
        if (++slot == MAX_KERNELS) fail(kernel, "too many kernels");
    if (names[tile][slot]) return functions[tile][slot];

    FILE *file = open_file(kernel, "ptx", "r");
    char *text = allocate(MAX_PTX + 1);
    if (fread(text, 1, MAX_PTX, file) == MAX_PTX) fail(kernel, "the PTX is too long");
    fclose(file);
    CUmodule module;
    CHECK(cuModuleLoadData(&module, text));
    char *entry = strstr(text, ".entry ");
    if (!entry) fail(kernel, "the PTX has no entry");
    entry += strlen(".entry ");
    entry[strcspn(entry, "(")] = 0;
    CHECK(cuModuleGetFunction(&functions[tile][slot], module, entry));
    free(text);
    names[tile][slot] = kernel;
    return functions[tile][slot];
}

void prepare(Launch *launch, const char *kernel, int tile, CUstream stream, Array over) {
    *launch = (Launch){.function = load(kernel, tile), .stream = stream, .grid = {1, 1}, .block = {1, 1}};
    if (!over.columns) return;
    launch->block[0] = BLOCK_X, launch->grid[0] = (unsigned)((over.columns + BLOCK_X - 1) / BLOCK_X);
    launch->block[1] = BLOCK_Y, launch->grid[1] = (unsigned)((over.rows + BLOCK_Y - 1) / BLOCK_Y);
}

void add_integer(Launch *launch, int64_t value) {
    if (launch->count == MAX_WORDS) fail("launch", "too many arguments");
    launch->words[launch->count] = (uint64_t)value;
    launch->parameters[launch->count] = &launch->words[launch->count];
    launch->count++;
}

/* Numba passes an array as two null pointers, its size, its item size, its address, its shape and its strides. */
void add_array(Launch *launch, Array array) {
    const int64_t item = sizeof(double), head[] = {0, 0, elements(array), item, (int64_t)array.data, array.rows};
    for (int i = 0; i < 6; i++) add_integer(launch, head[i]);
    if (array.columns) {
        add_integer(launch, array.columns);
        add_integer(launch, array.columns * item);
    }
    add_integer(launch, item);
}

void run(Launch *l) {
    CHECK(cuLaunchKernel(l->function, l->grid[0], l->grid[1], 1, l->block[0], l->block[1], 1, 0, l->stream,
                         l->parameters, NULL));
}

void add_copy(Exchange exchange[], int source, int target, Array from, Array to) {
    Exchange *sender = &exchange[source];
    if (sender->count == MAX_COPIES) fail("exchange", "too many copies");
    sender->copies[sender->count++] = (Copy){to.data, from.data, bytes(from)};
    if (source == target) return;
    sender->neighbours |= UINT64_C(1) << target;
    exchange[target].neighbours |= UINT64_C(1) << source;
}

void add_halos(Exchange exchange[], const Array field[]) {
    for (int t = 0; t + 1 < tile_count; t++) {
        Array upper = field[t], lower = field[t + 1];
        int64_t end = upper.rows - halo;
        add_copy(exchange, t + 1, t, row_range(lower, halo, 2 * halo), row_range(upper, end, end + halo));
        add_copy(exchange, t, t + 1, row_range(upper, end - halo, end), row_range(lower, 0, halo));
    }
}

static void record(CUevent *event, CUstream stream) {
    if (!*event) CHECK(cuEventCreate(event, CU_EVENT_DISABLE_TIMING));
    CHECK(cuEventRecord(*event, stream));
}

static void push(Exchange exchange[], int t, CUstream stream) {
    for (int other = 0; other < tile_count; other++)
        if (exchange[t].neighbours >> other & 1) CHECK(cuStreamWaitEvent(stream, exchange[other].ready, 0));
    for (Copy *copy = exchange[t].copies; copy < exchange[t].copies + exchange[t].count; copy++)
        CHECK(cuMemcpyDtoDAsync(copy->to, copy->from, copy->bytes, stream));
    record(&exchange[t].done, stream);
}

static void await_neighbours(Exchange exchange[], int t) {
    for (int other = 0; other < tile_count; other++)
        if (exchange[t].neighbours >> other & 1) CHECK(cuStreamWaitEvent(tiles[t].stream, exchange[other].done, 0));
}

void start_exchange(Exchange exchange[], void (*first)(int tile, int parity), int parity) {
    EACH_TILE(t) {
        record(&exchange[t].forked, tiles[t].stream);
        CHECK(cuStreamWaitEvent(tiles[t].halo_stream, exchange[t].forked, 0));
    }
    if (first) EACH_TILE(t) first(t, parity);
    EACH_TILE(t) record(&exchange[t].ready, tiles[t].halo_stream);
    EACH_TILE(t) push(exchange, t, tiles[t].halo_stream);
}

void finish_exchange(Exchange exchange[]) {
    EACH_TILE(t) {
        CHECK(cuStreamWaitEvent(tiles[t].stream, exchange[t].done, 0));
        await_neighbours(exchange, t);
    }
}

void whole_exchange(Exchange exchange[]) {
    EACH_TILE(t) record(&exchange[t].ready, tiles[t].stream);
    EACH_TILE(t) push(exchange, t, tiles[t].stream);
    EACH_TILE(t) await_neighbours(exchange, t);
}

/* A graph is captured from, and launched in, the first tile's stream. These order the other tiles' streams with it. */
static CUevent junctions[MAX_TILES];

static void fan_out(void) {
    EACH_TILE(t) {
        if (t == 0) record(&junctions[0], tiles[0].stream);
        else CHECK(cuStreamWaitEvent(tiles[t].stream, junctions[0], 0));
    }
}

static void fan_in(void) {
    EACH_TILE(t) if (t) record(&junctions[t], tiles[t].stream);
    CHECK(cuCtxSetCurrent(tiles[0].context));
    for (int t = 1; t < tile_count; t++) CHECK(cuStreamWaitEvent(tiles[0].stream, junctions[t], 0));
}

static CUgraphExec capture(void (*step)(int parity)) {
    CUgraph graph;
    CUgraphExec executable;
    CHECK(cuCtxSetCurrent(tiles[0].context));
    CHECK(cuStreamBeginCapture(tiles[0].stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    fan_out();
    step(0);
    step(1);
    fan_in();
    CHECK(cuStreamEndCapture(tiles[0].stream, &graph));
    CHECK(cuGraphInstantiate(&executable, graph, 0));
    CHECK(cuGraphDestroy(graph));
    return executable;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void take_steps(void (*step)(int parity), void (*look)(void)) {
    EACH_TILE(t) CHECK(cuCtxSynchronize());
    CUgraphExec graph = use_graphs ? capture(step) : NULL;

    double began = 0;
    for (int64_t round = 0; round <= batches; round++) {
        if (round == 1) began = seconds();
        if (use_graphs) {
            fan_in();
            for (int64_t pair = 0; pair < batch / 2; pair++) CHECK(cuGraphLaunch(graph, tiles[0].stream));
            fan_out();
        } else {
            for (int64_t i = 0; i < batch; i++) step((int)(i % 2));
        }
        look();
    }
    printf("%.9f\n", seconds() - began);
    EACH_TILE(t) CHECK(cuCtxSynchronize());
}
