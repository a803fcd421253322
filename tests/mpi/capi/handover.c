/* One thread starts a send, and another takes its result as early as it can. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "check.h"

static halyard_endpoint endpoint;
static halyard_request *guarded;

/* Holds up the first store to `guarded`, as the scheduler might. */
static void dawdle(int number) {
    signal(number, SIG_DFL);
    poll(NULL, 0, 200);
    mprotect(guarded, sizeof *guarded, PROT_READ | PROT_WRITE);
}

static void *reap(void *unused) {
    halyard_message result = {.size = sizeof result};
    OK(halyard_wait_any(endpoint, HALYARD_FOREVER, &result, 1, &(size_t){0}));
    CHECK(*guarded == result.request);
    return unused;
}

int main(void) {
    pthread_t reaper;
    const char *settings[] = {"HALYARD_BACKENDS=self", NULL};
    halyard_options options = {sizeof options, settings, HALYARD_THREAD_SAFE};
    OK(halyard_open(&options, &endpoint));
    guarded = mmap(NULL, sizeof *guarded, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(guarded != MAP_FAILED && signal(SIGSEGV, dawdle) != SIG_ERR);
    CHECK(pthread_create(&reaper, NULL, reap, NULL) == 0);
    OK(halyard_start_send(endpoint, HALYARD_SELF, halyard_tag_of(1), NULL, 0, 0, NULL, guarded));
    CHECK(pthread_join(reaper, NULL) == 0);
    OK(halyard_close(endpoint));
}
