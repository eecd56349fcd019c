/* A program that includes this prints "ok" from DONE, or says which check failed and exits with 1. */

#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

static inline void expect(cudaError_t got, cudaError_t wanted, const char *call, int line) {
    if (got == wanted) return;
    fprintf(stderr, "line %d: %s gave %s, not %s\n", line, call, cudaGetErrorName(got), cudaGetErrorName(wanted));
    exit(1);
}

#define OK(...) expect((__VA_ARGS__), cudaSuccess, #__VA_ARGS__, __LINE__)
/* The call fails, and that is the thread's last error once. */
#define FAILS(error, ...)                                  \
    (expect((__VA_ARGS__), error, #__VA_ARGS__, __LINE__), \
     expect(cudaGetLastError(), error, "then cudaGetLastError()", __LINE__), OK(cudaGetLastError()))
#define DONE (OK(cudaGetLastError()), puts("ok"), 0)
