/* What the hardware allows two processes with no library at all: no matching, no queues, no waits
 * that sleep. The first argument is the method, and harness.h has the others.
 *
 *     latency:    one-line, two-lines    a flag handed back and forth
 *     bandwidth:  attach                 cross-memory attach from both ends at once
 *     either:     ring                   two pipelined copies by the C library
 *                 streaming-ring         the first by streaming stores
 *                 string-ring            both by `rep movsb`
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "harness.h"

enum { CHUNK = 32 << 10, CHUNKS = 8 };

/* Two lines long, since processors fetch lines in pairs. */
struct counter {
    _Alignas(2 * LINE) _Atomic uint64_t value;
};

struct ring {
    struct counter filled, drained;
    _Alignas(4096) unsigned char chunks[CHUNKS][CHUNK];
};

static struct {
    struct counter met[2], agreed, flags[2];
    pid_t processes[2];
    struct messages messages[2];
    /* By sender. */
    struct ring rings[2];
} *shared;

typedef void copier(unsigned char *to, const unsigned char *from, size_t length);

static const struct method {
    const char *name;
    double (*latency)(const struct messages *, long);
    void (*transfer)(const struct messages *);
    copier *fill, *drain;
} *method;

static int rank;

static void publish(struct counter *counter, uint64_t value) {
    atomic_store_explicit(&counter->value, value, memory_order_release);
}

static void await(struct counter *counter, uint64_t value) {
    while (atomic_load_explicit(&counter->value, memory_order_acquire) < value)
        continue;
}

static void meet(void) {
    static uint64_t meetings;
    publish(&shared->met[rank], ++meetings);
    await(&shared->met[1 - rank], meetings);
}

static long agree(long value) {
    if (rank == 0)
        publish(&shared->agreed, value);
    meet();
    value = shared->agreed.value;
    meet();
    return value;
}

static double hand_off(struct counter *mine, struct counter *theirs, long count) {
    static uint64_t turns;
    uint64_t turn = turns;
    double start = now();
    for (long lap = 0; lap < count; lap++, turn += 2) {
        if (rank == 0)
            publish(mine, turn + 1);
        await(theirs, turn + 2 - rank);
        if (rank == 1)
            publish(mine, turn + 2);
    }
    turns = turn;
    return (now() - start) / (2 * count);
}

static double one_line(const struct messages *messages, long count) {
    (void)messages;
    return hand_off(shared->flags, shared->flags, count);
}

static double two_lines(const struct messages *messages, long count) {
    (void)messages;
    return hand_off(&shared->flags[rank], &shared->flags[1 - rank], count);
}

/* The windows of mpi.c's `one_way`, each moved by `transfer`. */
static double one_way(const struct messages *messages, long count,
                      void (*transfer)(const struct messages *)) {
    shared->messages[rank] = *messages;
    double start = now();
    for (long lap = 0; lap < count; lap++) {
        for (int slot = 0; rank == 0 && slot < messages->window; slot++)
            stamp(messages, outgoing(messages, slot), lap * messages->window + slot);
        meet();
        transfer(messages);
        if (rank == 1)
            consume_window(messages, lap);
    }
    meet();
    return (now() - start) / (count * messages->window);
}

/* The sender writes messages and the receiver reads them, turn about; a lone one they halve. */
static void attach_window(const struct messages *messages) {
    int parts = messages->window == 1 ? 2 : 1;
    for (int piece = rank; piece < parts * messages->window; piece += 2) {
        size_t from = messages->size * (piece % parts) / parts;
        size_t length = messages->size * (piece % parts + 1) / parts - from;
        struct iovec source = {outgoing(&shared->messages[0], piece / parts) + from, length};
        struct iovec target = {incoming(&shared->messages[1], piece / parts) + from, length};
        ssize_t moved = rank == 0
                            ? process_vm_writev(shared->processes[1], &source, 1, &target, 1, 0)
                            : process_vm_readv(shared->processes[0], &target, 1, &source, 1, 0);
        if (moved != (ssize_t)length)
            fail("cross-memory attach was refused");
    }
    meet();
}

/* Both buffers hold whole lines. */
static void copy_streaming(unsigned char *to, const unsigned char *from, size_t length) {
#ifdef __x86_64__
    for (size_t at = 0; at < length; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(to + at), _mm_load_si128((const __m128i *)(from + at)));
    _mm_sfence();
#else
    memcpy(to, from, length);
#endif
}

static void copy_plain(unsigned char *to, const unsigned char *from, size_t length) {
    memcpy(to, from, length);
}

static void copy_string(unsigned char *to, const unsigned char *from, size_t length) {
#ifdef __x86_64__
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
#else
    memcpy(to, from, length);
#endif
}

static void ring_send(const unsigned char *message, size_t size) {
    static uint64_t filled;
    struct ring *ring = &shared->rings[rank];
    for (size_t at = 0; at < size; at += CHUNK) {
        await(&ring->drained, filled < CHUNKS ? 0 : filled + 1 - CHUNKS);
        method->fill(ring->chunks[filled % CHUNKS], message + at,
                     size - at < CHUNK ? size - at : CHUNK);
        publish(&ring->filled, ++filled);
    }
}

static void ring_receive(unsigned char *message, size_t size) {
    static uint64_t drained;
    struct ring *ring = &shared->rings[1 - rank];
    for (size_t at = 0; at < size; at += CHUNK) {
        await(&ring->filled, drained + 1);
        method->drain(message + at, ring->chunks[drained % CHUNKS],
                      size - at < CHUNK ? size - at : CHUNK);
        publish(&ring->drained, ++drained);
    }
}

static void ring_window(const struct messages *messages) {
    for (int slot = 0; slot < messages->window; slot++) {
        if (rank == 0)
            ring_send(outgoing(messages, slot), messages->size);
        else
            ring_receive(incoming(messages, slot), messages->size);
    }
}

static double ring_latency(const struct messages *messages, long count) {
    return relay(messages, count, rank, ring_send, ring_receive);
}

static const struct method methods[] = {
    {"one-line", one_line, NULL, NULL, NULL},
    {"two-lines", two_lines, NULL, NULL, NULL},
    {"attach", NULL, attach_window, NULL, NULL},
    {"ring", ring_latency, ring_window, copy_plain, copy_plain},
    {"streaming-ring", ring_latency, ring_window, copy_streaming, copy_plain},
    {"string-ring", ring_latency, ring_window, copy_string, copy_string},
    {0},
};

static double bandwidth(const struct messages *messages, long count) {
    return one_way(messages, count, method->transfer);
}

/* The parent spins in its waits, so it must be told that its partner has failed. */
static void child_ended(int signal, siginfo_t *ending, void *context) {
    (void)signal, (void)context;
    if (ending->si_status != 0)
        _exit(1);
}

int main(int argc, char **argv) {
    method = methods;
    while (argc > 1 && method->name && strcmp(method->name, argv[1]) != 0)
        method++;
    if (argc < 2 || !method->name)
        fail("no such method");
    struct pattern patterns[3] = {0}, *next = patterns;
    if (method->latency)
        *next++ = (struct pattern){"latency", method->latency, !!method->fill, method->fill ? 3 : 0};
    if (method->transfer)
        *next++ = (struct pattern){"bandwidth", bandwidth, WINDOW, 2};

    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct sigaction watch = {.sa_sigaction = child_ended,
                              .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP};
    sigaction(SIGCHLD, &watch, NULL);
    pid_t child = shared == MAP_FAILED ? -1 : fork();
    if (child < 0)
        fail("cannot start the second process");
    rank = child == 0;
    shared->processes[rank] = getpid();
    if (rank == 1)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    else
        prctl(PR_SET_PTRACER, child); /* Under Yama, a child may not read its parent otherwise. */
    harness_main(&(struct program){rank, patterns, agree, NULL}, argc - 1, argv + 1);
    if (rank == 0)
        wait(NULL);
    return 0;
}
