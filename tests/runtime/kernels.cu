// What nvcc's own code asks of the runtime: registration, launches with <<< >>>, and variables of every kind.

#include "check.h"

__constant__ int weights[4];
__device__ int total = 1000;
__managed__ int launches = 10;

template <int FACTOR> __global__ void weigh(int *out) {
    extern __shared__ int staged[];
    staged[threadIdx.x] = weights[threadIdx.x] * FACTOR;
    __syncthreads();
    out[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
    atomicAdd(&total, staged[threadIdx.x]);
}

static __global__ void count() { launches++; }

// A launch in the arguments of another.
static int *counted(int *pointer) {
    count<<<1, 1>>>();
    return pointer;
}

int main() {
    int given[] = {1, 2, 3, 4}, got[4], sum, *out;
    for (int device = 0; device < 2; device++) {
        OK(cudaSetDevice(device));
        OK(cudaMalloc(&out, sizeof got));
        OK(cudaMemcpyToSymbol(weights, given, sizeof given));
        OK(cudaMemcpyToSymbolAsync(weights, &device, sizeof(int), sizeof(int)));
        weigh<10><<<1, 4, sizeof got>>>(counted(out));
        OK(cudaMemcpy(got, out, sizeof got, cudaMemcpyDeviceToHost));
        OK(cudaMemcpyFromSymbol(&sum, total, sizeof sum));
        CHECK(got[0] == 40 && got[2] == 10 * device && sum == 1080 + 10 * device);
    }
    OK(cudaDeviceSynchronize());
    CHECK(launches == 12);
    launches = 20;
    count<<<1, 1>>>();
    OK(cudaMemcpyFromSymbol(&sum, launches, sizeof sum));
    CHECK(sum == 21);

    size_t bytes;
    OK(cudaGetSymbolSize(&bytes, weights));
    CHECK(bytes == sizeof given);
    FAILS(cudaErrorInvalidValue, cudaMemcpyToSymbol(weights, given, sizeof given, 1));
    FAILS(cudaErrorInvalidMemcpyDirection, cudaMemcpyToSymbol(weights, given, 4, 0, cudaMemcpyDeviceToHost));
    weigh<2><<<1, 4096>>>(out);
    FAILS(cudaErrorInvalidConfiguration, cudaPeekAtLastError());

    cudaStream_t stream;
    OK(cudaStreamCreate(&stream));
    OK(cudaSetDevice(0));
    count<<<1, 1, 0, stream>>>();
    FAILS(cudaErrorInvalidResourceHandle, cudaPeekAtLastError());
    FAILS(cudaErrorInvalidDevice, cudaDeviceEnablePeerAccess(0, 0));
    OK(cudaSetDevice(1));
    count<<<1, 1, 0, stream>>>();
    OK(cudaStreamSynchronize(stream));
    CHECK(launches == 22);

    int grid, block;
    const char *name;
    OK(cudaOccupancyMaxPotentialBlockSize(&grid, &block, weigh<2>));
    OK(cudaFuncGetName(&name, weigh<2>));
    CHECK(grid > 0 && block >= 32 && !strcmp(name, "_Z5weighILi2EEvPi"));
    return DONE;
}
