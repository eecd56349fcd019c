/* Gives PTX to a program on software devices that asks NVRTC for a cubin.
 *
 * Frameworks open NVRTC themselves and look its functions up in the handle, which a preloaded function cannot get in front
 * of. A library with NVRTC's name could, but it would have to guess which NVRTC the program meant. So this takes the place
 * of `dlsym`, and changes the answer for two names alone.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* nvrtcResult */
enum { SUCCESS = 0, OUT_OF_MEMORY = 1 };
/* How many copies of NVRTC one process may look into. Any more are left as they are. */
enum { COPIES = 4 };

typedef void *lookup(void *handle, const char *name);

struct result {
    int (*size)(void *program, size_t *size);
    int (*get)(void *program, char *bytes);
};

static struct nvrtc {
    struct result cubin, ptx;
} copies[COPIES];

/* A cubin that was compiled with line information holds its PTX, and is kept. So is an error, or the lack of a cubin. */
static int choose(const struct nvrtc *nvrtc, void *program, const struct result **chosen) {
    static const char section[] = ".nv_debug_ptx_txt";
    size_t size = 0, ptx_size = 0;
    *chosen = &nvrtc->cubin;
    if (nvrtc->cubin.size(program, &size) || !size || nvrtc->ptx.size(program, &ptx_size) || ptx_size <= 1) return SUCCESS;
    char *cubin = malloc(size);
    if (!cubin) return OUT_OF_MEMORY;
    int status = nvrtc->cubin.get(program, cubin);
    if (!status && !memmem(cubin, size, section, sizeof section - 1)) *chosen = &nvrtc->ptx;
    free(cubin);
    return status;
}

#define COPY(index)                                           \
    static int size_##index(void *program, size_t *size) {    \
        const struct result *chosen;                          \
        int status = choose(&copies[index], program, &chosen); \
        return status ? status : chosen->size(program, size); \
    }                                                         \
    static int get_##index(void *program, char *bytes) {      \
        const struct result *chosen;                          \
        int status = choose(&copies[index], program, &chosen); \
        return status ? status : chosen->get(program, bytes); \
    }

COPY(0)
COPY(1)
COPY(2)
COPY(3)

static const struct result stand_ins[COPIES] = {{size_0, get_0}, {size_1, get_1}, {size_2, get_2}, {size_3, get_3}};

/* Null if the handle leads to no NVRTC. */
__attribute__((noinline)) static const struct result *stand_in_for(lookup *real, void *handle) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const struct nvrtc found = {
        {real(handle, "nvrtcGetCUBINSize"), real(handle, "nvrtcGetCUBIN")},
        {real(handle, "nvrtcGetPTXSize"), real(handle, "nvrtcGetPTX")},
    };
    if (!found.cubin.size || !found.cubin.get || !found.ptx.size || !found.ptx.get) return NULL;
    int index = 0;
    pthread_mutex_lock(&lock);
    while (index < COPIES && copies[index].cubin.get && memcmp(&copies[index], &found, sizeof found)) index++;
    if (index < COPIES && !copies[index].cubin.get) copies[index] = found;
    pthread_mutex_unlock(&lock);
    return index < COPIES ? &stand_ins[index] : NULL;
}

/* A sanitizer calls `dlsym` before any constructor has run, and before its own `strcmp` works. */
static bool is(const char *name, const char *wanted) {
    for (; *name && *name == *wanted; name++) wanted++;
    return *name == *wanted;
}

static lookup *real_dlsym(void) {
    /* Each architecture's first version, which later releases of glibc keep. */
#ifdef __aarch64__
    static const char version[] = "GLIBC_2.17";
#else
    static const char version[] = "GLIBC_2.2.5";
#endif
    static lookup *_Atomic real;
    return real ? real : (real = dlvsym(RTLD_NEXT, "dlsym", version));
}

void *dlsym(void *handle, const char *name) {
    lookup *real = real_dlsym();
    bool is_size = is(name, "nvrtcGetCUBINSize");
    if ((is_size || is(name, "nvrtcGetCUBIN")) && handle != RTLD_NEXT && handle != RTLD_DEFAULT) {
        const struct result *stand_in = stand_in_for(real, handle);
        if (stand_in) return is_size ? (void *)stand_in->size : (void *)stand_in->get;
    }
    /* This must compile to a jump: the meaning of those two handles depends on the return address. A test checks it. */
    return real(handle, name);
}
