/* Takes the place of NVIDIA's nvJitLink in programs that run on software devices.
 *
 * nvJitLink makes machine code, which a software device cannot run. So a link here tries two ways to keep the PTX:
 *
 * 1. NVIDIA's library turns any LTO-IR into PTX, and the driver's own linker joins that with the other inputs. What the
 *    program gets as a cubin is then PTX.
 * 2. If that fails, NVIDIA's library makes the whole link with line information, which puts the PTX in the cubin. This
 *    is slower. But it needs no context, keeps LTO-IR functions that only PTX calls, and words the errors.
 *    Of a fatbin, an object or an archive it takes only the machine code, so the driver then adds their PTX.
 *
 * This is C because importers such as cuSPARSE ask for a version node, which a Rust cdylib cannot define.
 * MAJOR is the CUDA version to stand in for.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nvidia.h"

/* nvJitLinkResult */
enum { SUCCESS = 0, MISSING_ARCH = 2, INVALID_INPUT = 3, INTERNAL = 6, NULL_INPUT = 10 };
/* nvJitLinkInputType */
enum { INPUT_CUBIN = 1, INPUT_PTX, INPUT_LTOIR, INPUT_FATBIN, INPUT_OBJECT, INPUT_LIBRARY, INPUT_ANY = 10 };
/* CUjitInputType and CUjit_option */
enum { JIT_CUBIN, JIT_PTX, JIT_FATBINARY, JIT_OBJECT, JIT_LIBRARY, JIT_NONE };
enum { JIT_ERROR_LOG_BUFFER = 5, JIT_ERROR_LOG_BUFFER_SIZE_BYTES };

#define LOG_BYTES 4096

struct input {
    struct input *next;
    int type;
    char *name;
    size_t size;
    /* With a NUL after them. */
    char bytes[];
};

struct link {
    /* With room for one more. */
    char **options;
    uint32_t count;
    struct input *inputs, **end;
    bool is_complete;
    int outcome;
    /* What the first way made. */
    char *image;
    size_t image_size;
    /* NVIDIA's handle, once the second way has been taken. Results then come from there. */
    void *whole;
    char log[LOG_BYTES];
};

static bool has_option(const struct link *link, const char *start) {
    for (uint32_t index = 0; index < link->count; index++) {
        if (!strncmp(link->options[index], start, strlen(start))) return true;
    }
    return false;
}

static bool is_ltoir(const struct input *input) {
    bool looks_so = !strncmp(input->bytes, "\xed\x43\x4e\x7f", 4) || !strncmp(input->bytes, "BC\xc0\xde", 4);
    return input->type == INPUT_LTOIR || (input->type == INPUT_ANY && looks_so);
}

static int driver_type(const struct input *input) {
    switch (input->type) {
    case INPUT_CUBIN: return JIT_CUBIN;
    case INPUT_PTX: return JIT_PTX;
    case INPUT_FATBIN: return JIT_FATBINARY;
    case INPUT_OBJECT: return JIT_OBJECT;
    case INPUT_LIBRARY: return JIT_LIBRARY;
    /* A software device tells the other kinds apart by itself. */
    case INPUT_ANY: return strncmp(input->bytes, "!<arch>\n", 8) ? JIT_PTX : JIT_LIBRARY;
    default: return JIT_NONE;
    }
}

/* Has NVIDIA's library link all inputs or only the LTO-IR, with one more option. The caller destroys any handle. */
static int run_nvidia(struct link *link, const char *option, bool only_ltoir, void **handle) {
    const struct nvidia *calls = nvidia();
    link->options[link->count] = (char *)option;
    uint32_t count = link->count + !has_option(link, option);
    int status = calls->create(handle, count, (const char *const *)link->options);
    for (const struct input *input = link->inputs; input && !status; input = input->next) {
        if (!only_ltoir || is_ltoir(input)) status = calls->add(*handle, input->type, input->bytes, input->size, input->name);
    }
    return status ? status : calls->complete(*handle);
}

/* The PTX of the inputs that are LTO-IR, for the caller to free, or null. */
static char *optimise(struct link *link, size_t *size) {
    const struct nvidia *calls = nvidia();
    void *handle = NULL;
    char *text = NULL;
    if (!calls) return NULL;
    if (!run_nvidia(link, "-ptx", true, &handle) && !calls->size[PTX](handle, size)) text = calloc(*size + 1, 1);
    if (text && calls->get[PTX](handle, text)) {
        free(text);
        text = NULL;
    }
    if (handle) calls->destroy(&handle);
    return text;
}

static bool is_container(const struct input *input) {
    bool looks_so = !strncmp(input->bytes, "\x50\xed\x55\xba", 4) || !strncmp(input->bytes, "!<arch>\n", 8);
    return input->type == INPUT_ANY ? looks_so : input->type >= INPUT_FATBIN;
}

/* Links all inputs, or the containers with a cubin that NVIDIA's library has made of all. */
static bool link_in_driver(struct link *link, const void *cubin, size_t cubin_size) {
    int (*create)(unsigned, int *, void **, void **) = dlsym(RTLD_DEFAULT, "cuLinkCreate_v2");
    int (*add)(void *, int, const void *, size_t, const char *, unsigned, int *, void **) =
        dlsym(RTLD_DEFAULT, "cuLinkAddData_v2");
    int (*complete)(void *, void **, size_t *) = dlsym(RTLD_DEFAULT, "cuLinkComplete");
    int (*destroy)(void *) = dlsym(RTLD_DEFAULT, "cuLinkDestroy");
    int options[] = {JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {link->log, (void *)LOG_BYTES}, *state, *image;
    if (!create || !add || !complete || !destroy || create(2, options, values, &state)) return false;

    bool is_well = !cubin || !add(state, JIT_CUBIN, cubin, cubin_size, "linked", 0, NULL, NULL), is_optimised = false;
    for (const struct input *input = link->inputs; input && is_well; input = input->next) {
        if (cubin && !is_container(input)) continue;
        if (!is_ltoir(input)) {
            int type = driver_type(input);
            is_well = type != JIT_NONE && !add(state, type, input->bytes, input->size, input->name, 0, NULL, NULL);
        } else if (!is_optimised) {
            size_t size = 0;
            char *text = optimise(link, &size);
            is_well = text && !add(state, JIT_PTX, text, size, input->name, 0, NULL, NULL);
            is_optimised = true;
            free(text);
        }
    }
    if (is_well && !complete(state, &image, &link->image_size) && (link->image = malloc(link->image_size))) {
        memcpy(link->image, image, link->image_size);
    }
    destroy(state);
    return link->image;
}

static int link_whole(struct link *link) {
    if (nvidia()) return run_nvidia(link, has_option(link, "-ptx") ? "-ptx" : "-lineinfo", false, &link->whole);
    if (!*link->log) {
        snprintf(link->log, LOG_BYTES,
                 "gpupool: NVIDIA's libnvJitLink.so.%d was not found; without it, a link needs a current context "
                 "and inputs that hold PTX\n", MAJOR);
    }
    return INTERNAL;
}

/* If this fails, as it does where the cubin has their PTX already, the cubin stands. */
static void add_containers(struct link *link) {
    const struct input *input = link->inputs;
    while (input && !is_container(input)) input = input->next;
    size_t size = 0;
    void *cubin = input && !nvidia()->size[CUBIN](link->whole, &size) ? malloc(size) : NULL;
    if (cubin && !nvidia()->get[CUBIN](link->whole, cubin)) link_in_driver(link, cubin, size);
    free(cubin);
}

static int destroy(struct link **handle) {
    if (!handle || !*handle) return NULL_INPUT;
    struct link *link = *handle;
    for (struct input *input; (input = link->inputs); free(input)) {
        link->inputs = input->next;
        free(input->name);
    }
    while (link->count) free(link->options[--link->count]);
    if (link->whole) nvidia()->destroy(&link->whole);
    free(link->options);
    free(link->image);
    free(link);
    *handle = NULL;
    return SUCCESS;
}

static int create(struct link **handle, uint32_t count, const char *const *options) {
    if (!handle || (count && !options)) return NULL_INPUT;
    struct link *link = *handle = calloc(1, sizeof *link);
    if (!link || !(link->options = calloc((size_t)count + 1, sizeof *options))) return INTERNAL;
    link->end = &link->inputs;
    for (; link->count < count; link->count++) {
        if (!options[link->count]) return NULL_INPUT;
        if (!(link->options[link->count] = strdup(options[link->count]))) return INTERNAL;
    }
    return has_option(link, "-arch=") ? SUCCESS : MISSING_ARCH;
}

static int add_data(struct link *link, int type, const void *data, size_t size, const char *name) {
    if (!link || !data) return NULL_INPUT;
    if (!size || size > PTRDIFF_MAX || link->is_complete) return INVALID_INPUT;
    struct input *input = calloc(1, sizeof *input + size + 1);
    if (!input) return INTERNAL;
    input->type = type;
    input->name = name ? strdup(name) : NULL;
    input->size = size;
    memcpy(input->bytes, data, size);
    *link->end = input;
    link->end = &input->next;
    return SUCCESS;
}

static int add_file(struct link *link, int type, const char *path) {
    if (!link || !path) return NULL_INPUT;
    FILE *file = fopen(path, "rbe");
    long size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
    char *bytes = size > 0 && !fseek(file, 0, SEEK_SET) ? malloc(size) : NULL;
    int status = bytes && fread(bytes, size, 1, file) ? add_data(link, type, bytes, size, path) : INVALID_INPUT;
    if (status) snprintf(link->log, LOG_BYTES, "gpupool: cannot read %s\n", path);
    if (file) fclose(file);
    free(bytes);
    return status;
}

static int complete(struct link *link) {
    if (!link) return NULL_INPUT;
    if (link->is_complete) return link->outcome;
    link->is_complete = true;
    /* These ask for something other than an image to load. */
    bool is_partial = has_option(link, "-ptx") || has_option(link, "-r");
    if (!is_partial && link_in_driver(link, NULL, 0)) return link->outcome = SUCCESS;
    link->outcome = link_whole(link);
    if (!is_partial && !link->outcome) add_containers(link);
    return link->outcome;
}

/* Writes a result's size, or the result itself, whichever pointer is given. */
static int read_result(struct link *link, enum result which, size_t *size, void *bytes) {
    if (!link || !(size || bytes)) return NULL_INPUT;
    if (which == LTOIR && link->image && !link->whole) {
        int status = link_whole(link);
        if (status) return status;
    }
    if (link->whole && !(which == CUBIN && link->image)) {
        const struct nvidia *calls = nvidia();
        if (!calls->size[which] || !calls->get[which]) return INTERNAL;
        return size ? calls->size[which](link->whole, size) : calls->get[which](link->whole, bytes);
    }
    const char *result = which == CUBIN ? link->image : which == ERROR_LOG ? link->log : which == INFO_LOG ? "" : NULL;
    if (!result) return INTERNAL;
    size_t length = which == CUBIN ? link->image_size : strlen(result) + 1;
    if (size) *size = length;
    if (bytes) memcpy(bytes, result, length);
    return SUCCESS;
}

#define GETTERS(name, which)                                                                              \
    static int name##_size(struct link *link, size_t *size) { return read_result(link, which, size, NULL); } \
    static int name(struct link *link, void *bytes) { return read_result(link, which, NULL, bytes); }

GETTERS(cubin, CUBIN)
GETTERS(ptx, PTX)
GETTERS(ltoir, LTOIR)
GETTERS(error_log, ERROR_LOG)
GETTERS(info_log, INFO_LOG)

/* Without NVIDIA's library this gives the first release of all, which Numba takes to mean that there is no LTO. */
static int version(unsigned *major, unsigned *minor) {
    if (!major || !minor) return NULL_INPUT;
    if (nvidia() && nvidia()->version) return nvidia()->version(major, minor);
    *major = 12;
    *minor = 0;
    return SUCCESS;
}

#define EXPORT(symbol, function) __typeof__(function) symbol __attribute__((alias(#function), visibility("default")));

#define CALLS(prefix, suffix)                                 \
    EXPORT(prefix##Create##suffix, create)                    \
    EXPORT(prefix##Destroy##suffix, destroy)                  \
    EXPORT(prefix##AddData##suffix, add_data)                 \
    EXPORT(prefix##AddFile##suffix, add_file)                 \
    EXPORT(prefix##Complete##suffix, complete)                \
    EXPORT(prefix##GetLinkedCubinSize##suffix, cubin_size)    \
    EXPORT(prefix##GetLinkedCubin##suffix, cubin)             \
    EXPORT(prefix##GetLinkedPtxSize##suffix, ptx_size)        \
    EXPORT(prefix##GetLinkedPtx##suffix, ptx)                 \
    EXPORT(prefix##GetLinkedLTOIRSize##suffix, ltoir_size)    \
    EXPORT(prefix##GetLinkedLTOIR##suffix, ltoir)             \
    EXPORT(prefix##GetErrorLogSize##suffix, error_log_size)   \
    EXPORT(prefix##GetErrorLog##suffix, error_log)            \
    EXPORT(prefix##GetInfoLogSize##suffix, info_log_size)     \
    EXPORT(prefix##GetInfoLog##suffix, info_log)

#define NUMBERED(major, minor) CALLS(__nvJitLink, _##major##_##minor)
#define RELEASE(major, minor) NUMBERED(major, minor)

EXPORT(nvJitLinkVersion, version)
CALLS(nvJitLink, )
RELEASE(MAJOR, 0)
RELEASE(MAJOR, 1)
RELEASE(MAJOR, 2)
RELEASE(MAJOR, 3)
RELEASE(MAJOR, 4)
RELEASE(MAJOR, 5)
RELEASE(MAJOR, 6)
RELEASE(MAJOR, 7)
RELEASE(MAJOR, 8)
RELEASE(MAJOR, 9)
