// Built with -rdc=true, together with separate_part.cu.

#include "check.h"

extern __device__ int offset;
__device__ int shifted(int value);

__global__ void shift(int *place) { *place = shifted(*place); }

int main() {
    int *place, value = 5;
    OK(cudaMalloc(&place, sizeof value));
    OK(cudaMemcpy(place, &value, sizeof value, cudaMemcpyHostToDevice));
    OK(cudaMemcpyToSymbol(offset, &value, sizeof value));
    shift<<<1, 1>>>(place);
    OK(cudaMemcpy(&value, place, sizeof value, cudaMemcpyDeviceToHost));
    CHECK(value == 15);
    return DONE;
}
