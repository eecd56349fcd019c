/* Finds NVIDIA's nvJitLink. The loader would answer a request for its name with the stand-in, so this tries paths. */

#define _GNU_SOURCE
#include "nvidia.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEWEST_MINOR 9

/* Tells a stand-in from the library that it stands in for. */
__attribute__((visibility("default"))) const char gpupool_stand_in = 1;

static void *library;
static int library_major;
static struct nvidia calls;

/* Names without a release's number reach whichever stand-in was loaded first, so either major version will do. */
static void try_folder(const char *folder, size_t length, const char *below) {
    const int majors[] = {MAJOR, MAJOR == 12 ? 13 : 12};
    for (int index = 0; index < 2 && !library; index++) {
        char path[PATH_MAX];
        library_major = majors[index];
        int written = snprintf(path, sizeof path, "%.*s%s/libnvJitLink.so.%d", (int)length, folder, below, library_major);
        void *found = written < (int)sizeof path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
        if (found && !dlsym(found, "gpupool_stand_in")) library = found;
    }
}

static int note_object(struct dl_phdr_info *object, size_t size, void *list) {
    (void)size;
    fwrite(object->dlpi_name, 1, strlen(object->dlpi_name) + 1, list);
    return 0;
}

/* The wheels and the conda packages that go with the CUDA libraries and Python bindings which are loaded. */
static void try_beside_loaded(void) {
    static const char *const packages[] = {"/cuda/bindings/", "/nvidia/"};
    char *paths = NULL;
    size_t bytes = 0;
    /* Nothing may be loaded while the loader's list is being walked. */
    FILE *list = open_memstream(&paths, &bytes);
    if (!list) return;
    dl_iterate_phdr(note_object, list);
    fclose(list);
    for (const char *path = paths; path && path < paths + bytes; path += strlen(path) + 1) {
        for (size_t index = 0; index < sizeof packages / sizeof *packages; index++) {
            for (const char *at = strstr(path, packages[index]); at; at = strstr(at + 1, packages[index])) {
                try_folder(path, at - path, "/nvidia/cu13/lib");
                try_folder(path, at - path, "/nvidia/nvjitlink/lib");
                try_folder(path, at - path, "/../..");
            }
        }
        const char *name = strrchr(path, '/');
        if (name && (!strncmp(name, "/libnvrtc", 9) || !strncmp(name, "/libcu", 6))) try_folder(path, name - path, "");
    }
    free(paths);
}

/* The program's RPATH, the library path and the system's folders. */
static void try_search_path(void) {
    void *program = dlopen(NULL, RTLD_LAZY);
    Dl_serinfo size, *folders;
    if (dlinfo(program, RTLD_DI_SERINFOSIZE, &size) || !(folders = malloc(size.dls_size))) return;
    if (!dlinfo(program, RTLD_DI_SERINFOSIZE, folders) && !dlinfo(program, RTLD_DI_SERINFO, folders)) {
        const Dl_serpath *folder = folders->dls_serpath;
        for (unsigned left = folders->dls_cnt; left; left--, folder++) {
            try_folder(folder->dls_name, strlen(folder->dls_name), "");
        }
    }
    free(folders);
}

/* A call's symbol carries the number of a release that has it. */
static void *find(const char *call, const char *suffix) {
    void *found = NULL;
    for (int minor = NEWEST_MINOR; minor >= 0 && !found; minor--) {
        char symbol[64];
        snprintf(symbol, sizeof symbol, "__nvJitLink%s%s_%d_%d", call, suffix, library_major, minor);
        found = dlsym(library, symbol);
    }
    return found;
}

static void load(void) {
    static const char *const getters[RESULTS] = {
        "GetLinkedCubin", "GetLinkedPtx", "GetLinkedLTOIR", "GetErrorLog", "GetInfoLog",
    };
    const char *toolkits[] = {getenv("CUDA_PATH"), getenv("CUDA_HOME"), "/usr/local/cuda"};
    try_beside_loaded();
    try_search_path();
    for (size_t index = 0; index < sizeof toolkits / sizeof *toolkits; index++) {
        if (toolkits[index]) try_folder(toolkits[index], strlen(toolkits[index]), "/lib64");
    }
    if (!library) return;
    calls.version = dlsym(library, "nvJitLinkVersion");
    calls.create = find("Create", "");
    calls.destroy = find("Destroy", "");
    calls.add = find("AddData", "");
    calls.complete = find("Complete", "");
    for (int result = 0; result < RESULTS; result++) {
        calls.size[result] = find(getters[result], "Size");
        calls.get[result] = find(getters[result], "");
    }
}

const struct nvidia *nvidia(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return calls.create && calls.destroy && calls.add && calls.complete ? &calls : NULL;
}
