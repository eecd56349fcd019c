// Thrust and CUB, against the standard library. Their scans and sorts have blocks that wait for each other.

#include <thrust/copy.h>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <thrust/transform.h>

#include <algorithm>
#include <cub/block/block_reduce.cuh>
#include <cub/device/device_histogram.cuh>
#include <numeric>
#include <random>
#include <vector>

#include "check.h"

constexpr int COUNT = 50000, BINS = 10;

struct IsOdd {
    __host__ __device__ bool operator()(int value) const { return value % 2; }
};

__global__ void sum_of_block(const int *values, int *sum) {
    using Reduce = cub::BlockReduce<int, 128>;
    __shared__ Reduce::TempStorage room;
    int own = Reduce(room).Sum(values[threadIdx.x]);
    if (threadIdx.x == 0) *sum = own;
}

static std::vector<int> fetched(const thrust::device_vector<int> &from) {
    std::vector<int> to(from.size());
    thrust::copy(from.begin(), from.end(), to.begin());
    return to;
}

int main() {
    std::vector<int> host(COUNT), wanted(COUNT);
    std::minstd_rand random(1);
    for (int &value : host) value = random() % 1000;
    // Its destructor runs as the program exits.
    static thrust::device_vector<int> device(host.begin(), host.end());
    thrust::device_vector<int> out(COUNT), bins(BINS);
    CHECK(thrust::reduce(device.begin(), device.end()) == std::accumulate(host.begin(), host.end(), 0));

    thrust::inclusive_scan(device.begin(), device.end(), out.begin());
    std::partial_sum(host.begin(), host.end(), wanted.begin());
    CHECK(fetched(out) == wanted);

    sum_of_block<<<1, 128>>>(device.data().get(), out.data().get());
    CHECK(out[0] == wanted[127]);

    out.erase(thrust::copy_if(device.begin(), device.end(), out.begin(), IsOdd()), out.end());
    wanted.erase(std::copy_if(host.begin(), host.end(), wanted.begin(), IsOdd()), wanted.end());
    CHECK(fetched(out) == wanted);

    size_t bytes;
    auto histogram = [&](void *room) {
        return cub::DeviceHistogram::HistogramEven(room, bytes, device.data().get(), bins.data().get(), BINS + 1, 0, 1000, COUNT);
    };
    OK(histogram(nullptr));
    OK(histogram(thrust::device_vector<char>(bytes).data().get()));
    wanted.assign(BINS, 0);
    for (int value : host) wanted[value / 100]++;
    CHECK(fetched(bins) == wanted);

    thrust::sort(device.begin(), device.end());
    std::sort(host.begin(), host.end());
    CHECK(fetched(device) == host);
    return DONE;
}
