/* A program that lives on segmentation faults, as a JVM does. It installs its handler `before` or `after` cuInit. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static char spare[1 << 17];
static sigjmp_buf rescue;
static volatile int was_on_spare;
static void *volatile address;

static void on_fault(int signal, siginfo_t *info, void *context) {
    char *frame = __builtin_frame_address(0);
    was_on_spare = frame >= spare && frame < spare + sizeof spare;
    address = info->si_addr;
    siglongjmp(rescue, 1);
}

static int descend(volatile char *above) {
    volatile char here[4096] = {*above};
    return descend(here) + here[1];
}

static void fault(int flags) {
    if (!sigsetjmp(rescue, 1)) *(volatile char *)24 = 0;
    assert(address == (void *)24 && was_on_spare == (flags == SA_ONSTACK));
    if (flags == SA_ONSTACK && !sigsetjmp(rescue, 1)) descend(spare);
    address = NULL;
}

int main(int argc, char **argv) {
    const int is_before = !strcmp(argv[1], "before"), flags = strcmp(argv[2], "spare") ? 0 : SA_ONSTACK;
    const struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | flags};
    assert(!sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, NULL));
    if (is_before) sigaction(SIGSEGV, &action, NULL);
    assert(!((int (*)(unsigned))dlsym(RTLD_DEFAULT, "cuInit"))(0));
    if (!is_before) sigaction(SIGSEGV, &action, NULL);

    fault(flags);
    int status;
    if (!fork()) fault(flags), _exit(0);
    assert(wait(&status) > 0 && status == 0);
    fault(flags);

    char text[3] = "";
    struct iovec to = {text, 3}, from = {"ok", 3}, nowhere = {(void *)24, 3};
    assert(process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 3 && !strcmp(text, "ok"));
    assert(process_vm_writev(getpid(), &from, 1, &nowhere, 1, 0) == -1 && errno == EFAULT);
    assert(process_vm_readv(getpid(), (void *)24, 1, (void *)24, 1, 0) == -1 && errno == EFAULT);
    return 0;
}
