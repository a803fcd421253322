/* guest FACE LIBRARY: loads a face, starts and stops it, and unloads it. At each step the signal
 * handlers, signal mask, affinity and environment must be as they were. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <halyard.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "not so: %s\n", #condition), exit(1)))
#define CALL(name, ...) ((int (*)())dlsym(library, #name))(__VA_ARGS__)

static void *library;

static char *describe_process(void) {
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    sigset_t mask;
    cpu_set_t processors;
    CHECK(!sigprocmask(SIG_BLOCK, NULL, &mask) && !sched_getaffinity(0, sizeof processors, &processors));
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (!sigaction(number, NULL, &action))
            fprintf(stream, "%d:%p:%d ", number, (void *)action.sa_handler, sigismember(&mask, number));
    }
    for (int number = 0; number < CPU_SETSIZE; number++)
        if (CPU_ISSET(number, &processors))
            fprintf(stream, "cpu%d ", number);
    for (char **variable = environ; *variable; variable++)
        fprintf(stream, "%s ", *variable);
    /* What a program that this one executes would inherit. */
    for (int descriptor = 0; descriptor < 256; descriptor++)
        if (fcntl(descriptor, F_GETFD) == 0)
            fprintf(stream, "fd%d ", descriptor);
    fclose(stream);
    return text;
}

static void compare(const char *step) {
    static char *first;
    char *now = describe_process();
    if (first && strcmp(first, now)) {
        fprintf(stderr, "changed by %s:\n%s\n%s\n", step, first, now);
        exit(1);
    }
    first = now;
}

static void use_capi(void) {
    halyard_endpoint endpoint;
    CHECK(!CALL(halyard_open, NULL, &endpoint));
    compare("opening");
    CHECK(!CALL(halyard_close, endpoint));
}

static void use_shmem(void) {
    CALL(shmem_init, );
    compare("opening");
    CALL(shmem_finalize, );
}

static void use_psm2(void) {
    int major = 2, minor = 1;
    unsigned char job[16] = {1};
    void *endpoint;
    uint64_t id;
    CHECK(!CALL(psm2_init, &major, &minor) && !CALL(psm2_ep_open, job, NULL, &endpoint, &id));
    compare("opening");
    CHECK(!CALL(psm2_ep_close, endpoint, 0, (int64_t)0) && !CALL(psm2_finalize, ));
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    compare("nothing");
    CHECK((library = dlopen(argv[2], RTLD_NOW)));
    compare("loading");
    if (!strcmp(argv[1], "capi"))
        use_capi();
    if (!strcmp(argv[1], "shmem"))
        use_shmem();
    if (!strcmp(argv[1], "psm2"))
        use_psm2();
    compare("closing");
    CHECK(!dlclose(library));
    compare("unloading");
    /* A thread or handler that was left behind would now run unmapped code. */
    if (fork() == 0)
        _exit(0);
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    puts("passed");
}
