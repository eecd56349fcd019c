// A child that was forked before CUDA started fills its parent's memory. One forked afterwards cannot use CUDA.

#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

__global__ void store(int *place, int value) { *place = value; }

static void wait_for(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main() {
    int ends[2], *place, value;
    cudaIpcMemHandle_t handle;
    CHECK(!pipe(ends));
    pid_t child = fork();
    if (child == 0) {
        close(ends[1]);
        CHECK(read(ends[0], &handle, sizeof handle) == sizeof handle);
        OK(cudaIpcOpenMemHandle((void **)&place, handle, cudaIpcMemLazyEnablePeerAccess));
        store<<<1, 1>>>(place, 42);
        OK(cudaDeviceSynchronize());
        OK(cudaIpcCloseMemHandle(place));
        return 0;
    }
    OK(cudaMalloc(&place, sizeof *place));
    OK(cudaIpcGetMemHandle(&handle, place));
    CHECK(write(ends[1], &handle, sizeof handle) == sizeof handle);
    wait_for(child);

    if ((child = fork()) == 0) {
        FAILS(cudaErrorInitializationError, cudaMalloc(&place, 1));
        return 0;
    }
    wait_for(child);
    OK(cudaMemcpy(&value, place, sizeof value, cudaMemcpyDeviceToHost));
    CHECK(value == 42);
    return DONE;
}
