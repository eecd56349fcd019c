// Calls into Numba's own runtime from a linked file.

#include <nrt.cuh>

extern "C" __device__ int device_allocate_deallocate(int *result) {
    NRT_Free(NRT_Allocate(16));
    *result = 0;
    return 0;
}
