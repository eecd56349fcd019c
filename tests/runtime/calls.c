/* The runtime's calls, from C, so that it builds against either version's headers with no nvcc. Needs two devices. */

#include <cuda.h>
#include <pthread.h>

#include "check.h"

#define CANARY 0x5a
#define COUNT 64

static const char PTX[] =
    ".version 8.0\n.target sm_80\n.address_size 64\n"
    ".visible .entry add(.param .u64 data, .param .u32 amount) .maxntid 256 {\n"
    "  .reg .b32 %r<3>; .reg .b64 %a<2>; .shared .align 4 .b8 unused[128];\n"
    "  ld.param.u64 %a0, [data]; ld.param.u32 %r0, [amount]; mov.u32 %r1, %tid.x;\n"
    "  mul.wide.u32 %a1, %r1, 4; add.u64 %a0, %a0, %a1; atom.add.u32 %r2, [%a0], %r0; ret;\n}\n";

static const dim3 ONE = {1, 1, 1}, ALL = {COUNT, 1, 1};
static cudaKernel_t add;

static cudaError_t launch(int *data, int amount, dim3 block, cudaStream_t stream) {
    return cudaLaunchKernel(add, ONE, block, (void *[]){&data, &amount}, 0, stream);
}

static int last_of(const int *data) {
    int value;
    OK(cudaMemcpy(&value, data + COUNT - 1, sizeof value, cudaMemcpyDeviceToHost));
    return value;
}

static int *zeroed(void) {
    int *data;
    OK(cudaMalloc((void **)&data, COUNT * sizeof *data));
    OK(cudaMemset(data, 0, COUNT * sizeof *data));
    return data;
}

static int attribute(enum cudaDeviceAttr which) {
    int value;
    OK(cudaDeviceGetAttribute(&value, which, 1));
    return value;
}

static void *driver_call(const char *name) {
    void *entry;
    enum cudaDriverEntryPointQueryResult status;
    OK(cudaGetDriverEntryPointByVersion(name, &entry, 12000, cudaEnableDefault, &status));
    CHECK(status == (entry ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound));
    return entry;
}

static int is_active(int device) {
    unsigned flags;
    int active;
    CHECK(((__typeof__(&cuDevicePrimaryCtxGetState))driver_call("cuDevicePrimaryCtxGetState"))(device, &flags, &active) == 0);
    return active;
}

/* A structure is written in whole, and nothing after it. */
#define GUARDED(type, name)                         \
    struct { type it; unsigned char after; } name; \
    memset(&name, CANARY, sizeof name)
#define EXACTLY_WRITTEN(name) CHECK(name.after == CANARY && ((unsigned char *)&name)[sizeof name.it - 1] != CANARY)

static void devices(void) {
    int number;
    OK(cudaRuntimeGetVersion(&number));
    CHECK(number / 1000 == CUDART_VERSION / 1000);
    OK(cudaGetDeviceCount(&number));
    CHECK(number == 2 && !driver_call("cuNoSuchCall"));

    GUARDED(struct cudaDeviceProp, properties);
    OK(cudaGetDeviceProperties(&properties.it, 1));
    EXACTLY_WRITTEN(properties);
    CHECK(properties.it.name[0] && properties.it.totalGlobalMem > 0 && properties.it.warpSize == 32);
    CHECK(properties.it.major == attribute(cudaDevAttrComputeCapabilityMajor));
    CHECK(properties.it.maxGridSize[2] == attribute(cudaDevAttrMaxGridDimZ));
    CHECK(properties.it.multiProcessorCount == attribute(cudaDevAttrMultiProcessorCount));
    CHECK(properties.it.sharedMemPerBlockOptin == (size_t)attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
    CHECK(properties.it.memoryPoolsSupported == 1);
    OK(cudaChooseDevice(&number, &properties.it));
    CHECK(number == 0);
    FAILS(cudaErrorInvalidDevice, cudaGetDeviceProperties(&properties.it, 2));
    FAILS(cudaErrorInvalidDevice, cudaSetDevice(-1));

    OK(cudaGetDevice(&number));
    CHECK(number == 0 && !is_active(0) && !is_active(1));
    OK(cudaSetDevice(1));
    CHECK(!is_active(0) && is_active(1));
    unsigned flags;
    OK(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync));
    OK(cudaGetDeviceFlags(&flags));
    CHECK(flags == (cudaDeviceScheduleBlockingSync | cudaDeviceMapHost));
}

static void *another_thread(void *unused) {
    int device;
    OK(cudaPeekAtLastError());
    OK(cudaFree(NULL));
    OK(cudaGetDevice(&device));
    CHECK(device == 0 && is_active(0));
    return unused;
}

static void errors(void) {
    void *pointer = &pointer;
    CHECK(cudaMalloc(&pointer, (size_t)1 << 50) == cudaErrorMemoryAllocation && !pointer);
    OK(cudaDeviceSynchronize());
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, another_thread, NULL) && !pthread_join(thread, NULL));
    FAILS(cudaErrorMemoryAllocation, cudaPeekAtLastError());
    CHECK(!strcmp(cudaGetErrorString(cudaErrorMemoryAllocation), "out of memory"));
    CHECK(!strcmp(cudaGetErrorString(cudaErrorInvalidResourceHandle), "invalid resource handle"));
    CHECK(!strcmp(cudaGetErrorName(123456), "unrecognized error code"));
    FAILS(cudaErrorInvalidValue, cudaMalloc(NULL, 1));
    FAILS(cudaErrorInvalidValue, cudaFree(&thread));
    FAILS(cudaErrorInvalidMemcpyDirection, cudaMemcpy(&thread, &pointer, 1, 5));
    FAILS(cudaErrorInvalidSymbol, cudaGetSymbolAddress(&pointer, &thread));
    FAILS(cudaErrorInvalidDeviceFunction, cudaLaunchKernel(errors, ONE, ONE, NULL, 0, 0));
    for (int time = 0; time < 2; time++) FAILS(cudaErrorNotSupported, cudaDestroyTextureObject(0));
}

static void copies(void) {
    enum { WIDTH = 5, HEIGHT = 4, DEPTH = 3 };
    char in[DEPTH][HEIGHT][WIDTH], out[DEPTH][HEIGHT][WIDTH];
    for (size_t i = 0; i < sizeof in; i++) ((char *)in)[i] = i;
    OK(cudaMemcpy(out, in, sizeof in, cudaMemcpyHostToHost));
    CHECK(!memcmp(in, out, sizeof in));

    struct cudaPitchedPtr volume;
    struct cudaExtent whole = {WIDTH, HEIGHT, DEPTH};
    OK(cudaMalloc3D(&volume, whole));
    CHECK(volume.pitch >= WIDTH && volume.xsize == WIDTH && volume.ysize == HEIGHT);
    OK(cudaMemcpy3D(&(struct cudaMemcpy3DParms){
        .srcPtr = {in, WIDTH, WIDTH, HEIGHT}, .dstPtr = volume, .extent = whole, .kind = cudaMemcpyHostToDevice}));
    OK(cudaMemset3D(volume, -1, (struct cudaExtent){2, 1, 2}));
    OK(cudaMemcpy2D(out, WIDTH, volume.ptr, volume.pitch, WIDTH, HEIGHT * DEPTH, cudaMemcpyDefault));
    memset(in[0][0], -1, 2), memset(in[1][0], -1, 2);
    CHECK(!memcmp(in, out, sizeof in));
    FAILS(cudaErrorInvalidPitchValue, cudaMemcpy2D(out, 2, volume.ptr, volume.pitch, 3, 2, cudaMemcpyDefault));

    void *there;
    OK(cudaSetDevice(0));
    OK(cudaMalloc(&there, 4));
    OK(cudaSetDevice(1));
    OK(cudaMemcpy3DPeer(&(struct cudaMemcpy3DPeerParms){.srcPtr = volume, .srcPos = {1, 2, 2}, .srcDevice = 1,
                                                        .dstPtr = {there, 2, 2, 2}, .extent = {2, 2, 1}}));
    OK(cudaMemcpyPeer(volume.ptr, 1, there, 0, 4));
    OK(cudaMemcpy(out, volume.ptr, 4, cudaMemcpyDeviceToHost));
    CHECK(!memcmp(out, (char[]){in[2][2][1], in[2][2][2], in[2][3][1], in[2][3][2]}, 4));

    cudaStream_t stream;
    OK(cudaStreamCreate(&stream));
    void *targets[] = {there, (char *)there + 2}, *sources[] = {in[1][1], in[2][1]};
    struct cudaMemcpyAttributes how = {.srcAccessOrder = cudaMemcpySrcAccessOrderDuringApiCall};
#if CUDART_VERSION < 13000
    OK(cudaMemcpyBatchAsync(targets, sources, (size_t[]){2, 2}, 2, &how, &(size_t){0}, 1, &(size_t){0}, stream));
#else
    OK(cudaMemcpyBatchAsync(targets, (const void **)sources, (size_t[]){2, 2}, 2, &how, &(size_t){0}, 1, stream));
#endif
    OK(cudaMemcpyAsync(out, there, 4, cudaMemcpyDeviceToHost, stream));
    OK(cudaStreamSynchronize(stream));
    CHECK(!memcmp(out, (char[]){in[1][1][0], in[1][1][1], in[2][1][0], in[2][1][1]}, 4));
    OK(cudaFree(there));
    OK(cudaFree(volume.ptr));
}

static void pointers(void) {
    void *device = zeroed(), *pinned, *managed, *pooled, *none = &none;
    OK(cudaMalloc(&none, 0));
    CHECK(!none);
    OK(cudaFreeHost(none));
    OK(cudaMallocHost(&pinned, 8));
    OK(cudaMallocManaged(&managed, 8, cudaMemAttachGlobal));
    OK(cudaMallocAsync(&pooled, 8, 0));
    struct { void *pointer; enum cudaMemoryType type; } cases[] = {
        {device, cudaMemoryTypeDevice},   {pinned, cudaMemoryTypeHost},        {pooled, cudaMemoryTypeDevice},
        {managed, cudaMemoryTypeManaged}, {&none, cudaMemoryTypeUnregistered},
    };
    for (int i = 0; i < 5; i++) {
        GUARDED(struct cudaPointerAttributes, found);
        OK(cudaPointerGetAttributes(&found.it, cases[i].pointer));
        CHECK(found.after == CANARY && found.it.type == cases[i].type);
        CHECK(found.it.type ? found.it.device == 1 && found.it.devicePointer == cases[i].pointer : !found.it.devicePointer);
        CHECK(found.it.hostPointer == (found.it.type == cudaMemoryTypeDevice ? NULL : cases[i].pointer));
    }
    cudaMemPool_t pool;
    unsigned long long used;
    OK(cudaDeviceGetDefaultMemPool(&pool, 1));
    OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used));
    CHECK(used >= 8);
    OK(cudaFreeAsync(pooled, 0));
    OK(cudaFree(managed));
    OK(cudaFreeHost(pinned));
}

static void wait_for_mutex(void *mutex) { CHECK(!pthread_mutex_lock(mutex) && !pthread_mutex_unlock(mutex)); }

static void launches(void) {
    cudaLibrary_t library;
    OK(cudaLibraryLoadData(&library, PTX, NULL, NULL, 0, NULL, NULL, 0));
    OK(cudaLibraryGetKernel(&add, library, "add"));
    GUARDED(struct cudaFuncAttributes, found);
    OK(cudaFuncSetAttribute(add, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000));
    OK(cudaFuncGetAttributes(&found.it, add));
    EXACTLY_WRITTEN(found);
    CHECK(found.it.maxThreadsPerBlock == 256 && found.it.maxDynamicSharedSizeBytes == 60000 && found.it.ptxVersion == 80);
    enum cudaSharedMemConfig banks;
    OK(cudaFuncSetSharedMemConfig(add, cudaSharedMemBankSizeEightByte));
    OK(cudaDeviceGetSharedMemConfig(&banks));
    CHECK(banks == cudaSharedMemBankSizeFourByte);
    int blocks, *data = zeroed(), amount = 2;
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, add, 256, 0));
    CHECK(blocks > 0);

    FAILS(cudaErrorInvalidConfiguration, launch(data, 1, (dim3){2048, 1, 1}, 0));
    FAILS(cudaErrorInvalidConfiguration, launch(data, 1, (dim3){0, 1, 1}, 0));
    FAILS(cudaErrorInvalidValue, cudaLaunchKernel(add, ONE, ONE, (void *[]){&data, &amount}, 60001, 0));
    cudaStream_t stream;
    cudaEvent_t event;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(cudaEventCreate(&event));
    OK(cudaDeviceSynchronize());
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&gate);
    OK(cudaLaunchHostFunc(stream, wait_for_mutex, &gate));
    OK(cudaLaunchKernelExC(&(cudaLaunchConfig_t){ONE, ALL, 60000, stream}, add, (void *[]){&data, &amount}));
    OK(cudaEventRecord(event, stream));
    CHECK(cudaEventQuery(event) == cudaErrorNotReady && cudaGetLastError() == cudaSuccess);
    pthread_mutex_unlock(&gate);
    OK(cudaStreamWaitEvent(0, event, 0));
    CHECK(last_of(data) == 2);
}

static void graphs(void) {
    int *data = zeroed(), amount = 7, result = 0;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaGraphNode_t fill, kernel, copy;
    struct cudaMemsetParams ones = {data, 0, 1, sizeof(int), COUNT, 1};
    struct cudaKernelNodeParams adding = {add, ONE, ALL, 0, (void *[]){&data, &amount}};
    int *pinned;
    OK(cudaMallocHost((void **)&pinned, sizeof *pinned));
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddMemsetNode(&fill, graph, NULL, 0, &ones));
    OK(cudaGraphAddKernelNode(&kernel, graph, &fill, 1, &adding));
    OK(cudaGraphAddMemcpyNode1D(&copy, graph, &kernel, 1, pinned, data + 3, sizeof result, cudaMemcpyDeviceToHost));
    size_t edges;
#if CUDART_VERSION < 13000
    OK(cudaGraphGetEdges(graph, NULL, NULL, &edges));
#else
    OK(cudaGraphGetEdges(graph, NULL, NULL, NULL, &edges));
#endif
    OK(cudaGraphInstantiate(&executable, graph, 0));
    amount = 9;
    OK(cudaGraphExecKernelNodeSetParams(executable, kernel, &adding));
    OK(cudaGraphLaunch(executable, 0));
    OK(cudaDeviceSynchronize());
    CHECK(edges == 2 && *pinned == 10);

    enum cudaStreamCaptureStatus status;
    OK(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
    OK(launch(data, 100, ALL, cudaStreamPerThread));
    OK(cudaStreamIsCapturing(cudaStreamPerThread, &status));
    OK(cudaStreamEndCapture(cudaStreamPerThread, &graph));
    CHECK(status == cudaStreamCaptureStatusActive && last_of(data) == 10);
    OK(cudaGraphInstantiateWithParams(&executable, graph, &(cudaGraphInstantiateParams){0}));
    OK(cudaGraphLaunch(executable, 0));
    OK(cudaGraphLaunch(executable, 0));
    CHECK(last_of(data) == 210);
}

static void green_contexts(void) {
#if CUDART_VERSION >= 13010
    cudaDevResource all, part;
    cudaDevResourceDesc_t description;
    cudaExecutionContext_t green;
    cudaStream_t stream;
    int device, *data = zeroed();
    OK(cudaDeviceSynchronize());
    OK(cudaDeviceGetDevResource(1, &all, cudaDevResourceTypeSm));
    OK(cudaDevSmResourceSplitByCount(&part, &(unsigned){1}, &all, NULL, 0, 8));
    OK(cudaDevResourceGenerateDesc(&description, &part, 1));
    OK(cudaGreenCtxCreate(&green, description, 1, 0));
    OK(cudaExecutionCtxStreamCreate(&stream, green, 0, 0));
    OK(launch(data, 3, ALL, stream));
    OK(cudaExecutionCtxSynchronize(green));
    OK(cudaExecutionCtxGetDevice(&device, green));
    CHECK(device == 1 && part.sm.smCount < all.sm.smCount && last_of(data) == 3);
    OK(cudaStreamDestroy(stream));
    OK(cudaExecutionCtxDestroy(green));
#endif
}

static void a_fault_lasts_until_a_reset(void) {
    void *pointer;
    int device;
    OK(launch((int *)8, 1, ONE, 0));
    FAILS(cudaErrorIllegalAddress, cudaDeviceSynchronize());
    FAILS(cudaErrorIllegalAddress, cudaMalloc(&pointer, 1));
    OK(cudaDeviceReset());
    OK(cudaGetDevice(&device));
    CHECK(device == 1 && !is_active(1));
    int *data = zeroed();
    OK(launch(data, 5, ALL, 0));
    CHECK(last_of(data) == 5);
}

static int *kept;

static void at_exit(void) {
    OK(launch(kept, 4, ALL, 0));
    CHECK(last_of(kept) == 4);
    OK(cudaFree(kept));
}

int main(void) {
    devices();
    errors();
    copies();
    pointers();
    launches();
    graphs();
    green_contexts();
    a_fault_lasts_until_a_reset();
    kept = zeroed();
    atexit(at_exit);
    return DONE;
}
