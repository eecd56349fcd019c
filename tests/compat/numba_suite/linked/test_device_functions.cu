// What numba-cuda's suite expects to find in the files that it links: one function in Numba's ABI, and one in C's.

extern "C" __device__ int add_from_numba(unsigned *sum, unsigned left, unsigned right) {
    *sum = left + right;
    return 0;
}

extern "C" __device__ unsigned add_cabi(unsigned left, unsigned right) { return left + right; }
