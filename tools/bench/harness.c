/* See harness.h. */
#define _GNU_SOURCE
#include "harness.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* A case's figure is the median of up to this many slices, so one interruption does not spoil it. */
enum { SLICES = 5 };

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void fail(const char *why) {
    fprintf(stderr, "benchmark: %s\n", why);
    exit(1);
}

static unsigned char *allocate_arena(void) {
    unsigned char *arena = aligned_alloc(4096, ARENA);
    if (!arena)
        fail("out of memory");
    return arena;
}

static uint64_t body_word(const struct messages *messages, size_t index) {
    return messages->seed + index * 0x9e3779b97f4a7c15;
}

static struct messages prepare(const struct program *program, const struct pattern *pattern,
                               size_t size) {
    static struct messages last;
    if (program->incoming)
        last.incoming = program->incoming;
    if (size < 1 || size > ARENA)
        fail("the size must be from 1 byte to 64 MiB");
    struct messages next = {
        .size = size,
        .stride = (size + LINE - 1) / LINE * LINE,
        .outgoing = last.outgoing ? last.outgoing : allocate_arena(),
        .incoming = last.incoming ? last.incoming : allocate_arena(),
        .seed = last.seed + 0x0101010101010101,
    };
    size_t room = ARENA / next.stride, words = next.stride / sizeof(uint64_t);
    next.window = room < (size_t)pattern->window ? (int)room : pattern->window;
    for (int slot = 0; slot < next.window; slot++)
        for (size_t index = 0; index < words; index++)
            ((uint64_t *)outgoing(&next, slot))[index] = body_word(&next, index);
    for (size_t at = LINE; at + sizeof(uint64_t) <= size; at += LINE)
        next.body_sum += body_word(&next, at / sizeof(uint64_t));
    return last = next;
}

/* Checks every byte after the stamp, outside the timing. */
static void verify(const struct messages *messages) {
    size_t skip = messages->size >= sizeof(uint64_t) ? sizeof(uint64_t) : 1;
    size_t words = messages->size / sizeof(uint64_t), whole = words * sizeof(uint64_t);
    const unsigned char *first = incoming(messages, 0);
    uint64_t wrong = 0, tail = body_word(messages, words);
    for (size_t index = 1; index < words; index++)
        wrong |= ((const uint64_t *)first)[index] ^ body_word(messages, index);
    for (size_t at = whole > skip ? whole : skip; at < messages->size; at++)
        wrong |= first[at] ^ ((unsigned char *)&tail)[at - whole];
    for (int slot = 1; slot < messages->window; slot++)
        wrong |= memcmp(first + skip, incoming(messages, slot) + skip, messages->size - skip);
    if (wrong)
        fail("a message's body has the wrong bytes");
}

static int ascending(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double measure(const struct program *program, const char *name, size_t size, double budget) {
    const struct pattern *pattern = program->patterns;
    while (pattern->name && strcmp(pattern->name, name) != 0)
        pattern++;
    if (!pattern->name)
        fail("no such pattern");
    struct messages messages = prepare(program, pattern, size);

    /* Finding the count that fills a slice also warms the caches and the library. */
    double slice = budget / (SLICES + 2), start, times[SLICES];
    long count = 1;
    for (;; count *= 2) {
        program->agree(0);
        start = now();
        times[0] = pattern->run(&messages, count);
        if (program->agree(now() - start > slice * 0.7))
            break;
    }
    /* Searching a deep list takes so long that warmth is nothing to it. */
    if (program->agree(pattern->window == 0 && now() - start > 4 * budget))
        return times[0];
    int taken = 0;
    start = now();
    do
        times[taken++] = pattern->run(&messages, count);
    while (program->agree(taken < SLICES && now() - start < budget));

    if (pattern->receivers >> program->rank & 1)
        verify(&messages);
    qsort(times, taken, sizeof *times, ascending);
    return times[(taken - 1) / 2];
}

/* Says its rank and is told its processor. Then each line is a case, and is answered with a time. */
static void serve(const struct program *program, const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int driver = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), processor;
    if (connect(driver, (struct sockaddr *)&address, sizeof address) != 0)
        fail("cannot reach the driver");
    dprintf(driver, "%d\n", program->rank);

    FILE *orders = fdopen(driver, "r");
    if (fscanf(orders, "%d", &processor) != 1)
        fail("the driver named no processor");
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(processor, &only);
    if (sched_setaffinity(0, sizeof only, &only) != 0)
        fail("cannot run on the processor that the driver named");

    char name[32];
    size_t size;
    double budget;
    while (fscanf(orders, "%31s %zu %lf", name, &size, &budget) == 3)
        dprintf(driver, "%.6e\n", measure(program, name, size, budget));
    fclose(orders);
}

int harness_main(const struct program *program, int argc, char **argv) {
    if (argc < 3)
        fail("expected PATTERN SIZE [SECONDS], or --serve SOCKET");
    if (strcmp(argv[1], "--serve") == 0) {
        serve(program, argv[2]);
        return 0;
    }
    size_t size = strtoull(argv[2], NULL, 0);
    double time = measure(program, argv[1], size, argc > 3 ? atof(argv[3]) : 1);
    if (program->rank == 0)
        printf("%s %zu: %.4f us a message, %.3f M/s, %.3f GB/s\n", argv[1], size, time * 1e6,
               1e-6 / time, size * 1e-9 / time);
    return 0;
}
