// Built with --default-stream per-thread. One thread's default stream is held up, and another's must go on.

#include <atomic>
#include <thread>

#include "check.h"

__global__ void store(int *place, int value) { *place = value; }

static std::atomic<bool> released;

static int through_the_default_stream(int *place, int value) {
    OK(cudaMemset(place, 0, sizeof value));
    store<<<1, 1>>>(place, value);
    OK(cudaMemcpy(&value, place, sizeof value, cudaMemcpyDeviceToHost));
    OK(cudaStreamSynchronize(0));
    return value;
}

int main() {
    int *places;
    OK(cudaMalloc(&places, 2 * sizeof *places));
    CHECK(through_the_default_stream(places, 1) == 1);
    OK(cudaLaunchHostFunc(0, [](void *) { while (!released) std::this_thread::yield(); }, nullptr));
    std::thread([&] { CHECK(through_the_default_stream(places + 1, 2) == 2); }).join();
    CHECK(cudaStreamQuery(0) == cudaErrorNotReady);
    released = true;
    OK(cudaStreamSynchronize(0));

    // Unlike the legacy stream, this one can be captured.
    cudaGraph_t graph;
    size_t nodes;
    cudaLaunchConfig_t config = {dim3(1), dim3(1)};
    OK(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal));
    store<<<1, 1>>>(places, 3);
    OK(cudaLaunchKernelEx(&config, store, places, 4));
    OK(cudaStreamEndCapture(0, &graph));
    OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    CHECK(nodes == 2);
    return DONE;
}
