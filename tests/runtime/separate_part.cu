// What separate.cu links with.

__device__ int offset;
__device__ int shifted(int value) { return 2 * value + offset; }
