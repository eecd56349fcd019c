// A kernel prints, allocates, and then fails an assertion.

#include <cassert>

#include "check.h"

__global__ void greet(double scale) {
    int *kept = (int *)malloc(sizeof(int));
    *kept = blockDim.x;
    printf("thread %d of %d: %s %.2f\n", threadIdx.x, *kept, "scale", scale);
    free(kept);
}

__global__ void insist(int value) { assert(value > 0); }

int main() {
    greet<<<1, 1>>>(1.5);
    OK(cudaDeviceSynchronize());
    insist<<<1, 1>>>(0);
    FAILS(cudaErrorAssert, cudaDeviceSynchronize());
    return DONE;
}
