/* NVIDIA's own nvJitLink, which the stand-in hides from the program and uses itself. */

#include <stddef.h>
#include <stdint.h>

/* The calls that read a link's results, each of which has a twin that gives the size. */
enum result { CUBIN, PTX, LTOIR, ERROR_LOG, INFO_LOG, RESULTS };

struct nvidia {
    int (*version)(unsigned *major, unsigned *minor);
    int (*create)(void **link, uint32_t count, const char *const *options);
    int (*destroy)(void **link);
    int (*add)(void *link, int type, const void *data, size_t size, const char *name);
    int (*complete)(void *link);
    /* Null where this release lacks one. */
    int (*size[RESULTS])(void *link, size_t *size);
    int (*get[RESULTS])(void *link, void *bytes);
};

/* Loads it the first time. Null if it is not installed. */
const struct nvidia *nvidia(void);
