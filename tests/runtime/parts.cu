// Copies and fills of a managed variable keep their place in a stream, when another worker's kernels write it.

#include "check.h"

__managed__ int value;

static __global__ void add(int amount) {
    __nanosleep(2000000);
    value += amount;
}

int main() {
    int got, *copy;
    // This puts the variable's address on the first device.
    value = 0;
    int *address = &value;
    OK(cudaSetDevice(1));
    OK(cudaMalloc(&copy, sizeof got));
    for (int round = 1; round <= 5; round++) {
        add<<<1, 1>>>(round);
        OK(cudaMemcpyFromSymbol(&got, value, sizeof got));
        CHECK(got == round);
        add<<<1, 1>>>(10);
        OK(cudaMemcpyAsync(copy, address, sizeof got, cudaMemcpyDefault));
        OK(cudaMemcpy(&got, copy, sizeof got, cudaMemcpyDeviceToHost));
        CHECK(got == round + 10);
        add<<<1, 1>>>(100);
        OK(cudaMemsetAsync(address, 0, sizeof got));
        OK(cudaDeviceSynchronize());
        CHECK(value == 0);
    }
    return DONE;
}
