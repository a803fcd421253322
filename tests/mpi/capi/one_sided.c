/* Two ranks run each one-sided call on the other's memory: allocated, registered, then shared. */
#include <stddef.h>

#include "check.h"

enum { BULK = 200000, TICKETS = 300 };

struct memory {
    uint64_t signal, wide, tickets;
    uint32_t narrow, beside;
    unsigned char bulk[BULK];
};
#define AT(field) offsetof(struct memory, field)

static struct pair pair;
static halyard_context context;
static struct memory *own;
/* The other rank's memory, and rank 0's. */
static halyard_remote remote, first;
static unsigned char out[BULK], in[BULK];

static void puts_and_gets_move_the_bytes(void) {
    OK(halyard_put(context, remote, AT(bulk), "stale", 5));
    OK(halyard_fence(context));
    OK(halyard_put(context, remote, AT(bulk), out, BULK));
    OK(halyard_quiet(context, pair.other));
    OK(halyard_get(context, remote, AT(bulk) + 1, in, BULK - 1));
    CHECK(!memcmp(in, out + 1, BULK - 1));
    meet(pair);
    CHECK(!memcmp(own->bulk, out, BULK));
}

static void signal_follows_its_data(void) {
    halyard_signal signal = {sizeof signal, remote, AT(signal), 1, HALYARD_ADD, 0};
    OK(halyard_put_signal(context, remote, AT(bulk), out + 1, BULK / 2, &signal));
    OK(halyard_wait_until(context, &own->signal, HALYARD_NOT_EQUAL, 0, pair.other,
                          HALYARD_FOREVER));
    CHECK(!memcmp(own->bulk, out + 1, BULK / 2));
    meet(pair);
    OK(halyard_start_put_signal(context, remote, AT(bulk), out + 2, BULK / 2, &signal, NULL));
    OK(halyard_context_flush(context, pair.other));
    OK(halyard_wait_until(context, &own->signal, HALYARD_AT_LEAST, 2, pair.other, HALYARD_FOREVER));
    CHECK(!memcmp(own->bulk, out + 2, BULK / 2));
    OK(halyard_wait_until(context, &own->signal, HALYARD_EQUAL, 2, HALYARD_ANY_PEER, 0));
    for (halyard_timeout timeout = 0; timeout <= MILLISECOND; timeout += MILLISECOND)
        CHECK(halyard_wait_until(context, &own->signal, HALYARD_AT_MOST, 1, pair.other, timeout) ==
              HALYARD_TIMED_OUT);
}

static void each_atomic_gives_the_earlier_value(void) {
    struct {
        halyard_operation operation;
        uint32_t operand, expected, earlier;
    } steps[] = {
        {HALYARD_SWAP, 12, 0, 0},        {HALYARD_ADD, 3, 0, 12}, {HALYARD_AND, 6, 0, 15},
        {HALYARD_OR, 3, 0, 6},           {HALYARD_XOR, 9, 0, 7},  {HALYARD_COMPARE_SWAP, 1, 2, 14},
        {HALYARD_COMPARE_SWAP, 1, 14, 14}, {HALYARD_LOAD, 0, 0, 1},
    };
    uint32_t narrow;
    uint64_t wide;
    for (size_t at = 0; at < COUNT(steps); at++) {
        OK(halyard_atomic32(context, remote, AT(narrow), steps[at].operation, steps[at].operand,
                            steps[at].expected, &narrow));
        OK(halyard_atomic64(context, remote, AT(wide), steps[at].operation,
                            (uint64_t)steps[at].operand << 32, (uint64_t)steps[at].expected << 32,
                            &wide));
        CHECK(narrow == steps[at].earlier && wide == (uint64_t)steps[at].earlier << 32);
    }
    OK(halyard_start_atomic32(context, remote, AT(narrow), HALYARD_ADD, -1, 0, &narrow, NULL));
    OK(halyard_quiet(context, HALYARD_ANY_PEER));
    meet(pair);
    CHECK(narrow == 1 && own->narrow == 0 && own->beside == 0);
}

static void contended_atomics_lose_nothing(void) {
    for (int ticket = 0; ticket < TICKETS; ticket++)
        OK(halyard_atomic64(context, first, AT(tickets), HALYARD_ADD, 1, 0, NULL));
    OK(halyard_quiet(context, HALYARD_ANY_PEER));
    meet(pair);
    CHECK(own->tickets == (pair.rank == 0 ? 2 * TICKETS : 0));
}

static void counters_and_completions_hear_of_each_end(void) {
    halyard_notify notify = {.size = sizeof notify, .report = HALYARD_REPORT_FAILURE};
    halyard_message completion = {.size = sizeof completion};
    uint64_t signal, done, failed;
    OK(halyard_counter_open(&notify.counter));
    OK(halyard_start_put(context, remote, AT(bulk), out, BULK, &notify));
    OK(halyard_start_atomic64(context, remote, AT(signal), HALYARD_LOAD, 0, 0, &signal, &notify));
    OK(halyard_counter_wait(context, notify.counter, 2, HALYARD_FOREVER));
    notify.report = HALYARD_REPORT_ALWAYS;
    notify.context = memset(in, 0, BULK);
    OK(halyard_start_get(context, remote, AT(bulk), in, BULK, &notify));
    OK(halyard_wait_completion(context, HALYARD_FOREVER, &completion));
    CHECK(completion.context == in && completion.peer == pair.other && !memcmp(in, out, BULK));
    CHECK(halyard_wait_completion(context, HALYARD_FOREVER, NULL) == HALYARD_TIMED_OUT);
    OK(halyard_context_progress(context));
    OK(halyard_counter_read(notify.counter, &done, &failed));
    CHECK(signal == 2 && done == 3 && failed == 0);
    CHECK(halyard_counter_wait(context, notify.counter, 4, MILLISECOND) == HALYARD_TIMED_OUT);
    OK(halyard_counter_close(notify.counter));
}

static void wrong_range_or_alignment_touches_nothing(void) {
    halyard_signal signal = {sizeof signal, remote, AT(signal), 1, HALYARD_ADD, 0};
    FAILS(halyard_put_signal(context, remote, AT(bulk) + 1, in, BULK, &signal), HALYARD_ACCESS,
          "not inside");
    FAILS(halyard_get(context, remote, SIZE_MAX, in, 2), HALYARD_ACCESS, "not inside");
    FAILS(halyard_atomic64(context, remote, 4, HALYARD_SWAP, -1, 0, NULL), HALYARD_INVALID,
          "aligned");
    OK(halyard_quiet(context, HALYARD_ANY_PEER));
    meet(pair);
    CHECK(own->signal == 2 && !memcmp(own->bulk, out, BULK));
}

static void attach(halyard_region region) {
    halyard_key keys[2];
    OK(halyard_key_of(region, &keys[pair.rank]));
    OK(halyard_job_all_gather(pair.job, &keys[pair.rank], sizeof *keys, keys));
    OK(halyard_attach(context, pair.other, &keys[1 - pair.rank], &remote));
    OK(halyard_attach(context, pair.rank == 0 ? HALYARD_SELF : pair.other, keys, &first));
}

static void exercise(halyard_region region, void *memory, int mapped) {
    void (*checks[])(void) = {
        puts_and_gets_move_the_bytes,
        signal_follows_its_data,
        each_atomic_gives_the_earlier_value,
        contended_atomics_lose_nothing,
        counters_and_completions_hear_of_each_end,
        wrong_range_or_alignment_touches_nothing,
    };
    own = memory;
    attach(region);
    for (size_t at = 0; at < COUNT(checks); at++) {
        checks[at]();
        OK(halyard_quiet(context, HALYARD_ANY_PEER));
        meet(pair);
    }
    size_t length;
    OK(halyard_remote_memory(remote, &memory, &length));
    CHECK(length == sizeof *own && (mapped ? ((struct memory *)memory)->signal == 2 : !memory));
    meet(pair);
    OK(halyard_deregister(region));
    meet(pair);
    FAILS(halyard_get(context, remote, 0, in, 1), HALYARD_ACCESS, "deregistered");
    OK(halyard_detach(remote));
    OK(halyard_detach(first));
}

static void rights_bind_and_a_late_failure_reaches_its_completion(void) {
    static uint64_t word = 7;
    halyard_region region;
    halyard_region_options options = {.size = sizeof options, .rights = HALYARD_MAY_UPDATE};
    OK(halyard_register(pair.endpoint, &word, sizeof word, &options, &region));
    attach(region);
    FAILS(halyard_put(context, remote, 0, out, 8), HALYARD_ACCESS, "without that right");
    FAILS(halyard_get(context, remote, 0, in, 8), HALYARD_ACCESS, "without that right");
    OK(halyard_deregister(region));
    meet(pair);
    halyard_notify notify = {sizeof notify, NULL, &word, HALYARD_REPORT_FAILURE, 0};
    halyard_message completion = {.size = sizeof completion};
    OK(halyard_start_atomic64(context, remote, 0, HALYARD_ADD, 1, 0, NULL, &notify));
    FAILS(halyard_wait_completion(context, HALYARD_FOREVER, &completion), HALYARD_ACCESS, "key");
    meet(pair);
    CHECK(completion.status == HALYARD_ACCESS && completion.context == &word && word == 7);
}

int main(void) {
    static struct memory shared;
    int mapping = !getenv("HALYARD_ONE_SIDED_MAP");
    halyard_region region;
    halyard_region_options aligned = {.size = sizeof aligned, .alignment = 1 << 21};
    void *memory;
    pair = pair_up(0);
    for (size_t at = 0; at < BULK; at++)
        out[at] = at % 251;
    OK(halyard_context_open(pair.endpoint, &context));

    halyard_region_options by_nic = {.size = sizeof by_nic, .nic_atomics = 1};
    FAILS(halyard_allocate(pair.endpoint, 12, &by_nic, &region, &memory), HALYARD_INVALID, "NIC");
    OK(halyard_allocate(pair.endpoint, sizeof *own, &aligned, &region, &memory));
    CHECK((uintptr_t)memory % aligned.alignment == 0);
    exercise(region, memory, mapping);
    memory = calloc(1, sizeof *own);
    OK(halyard_register(pair.endpoint, memory, sizeof *own, NULL, &region));
    exercise(region, memory, 0);
    OK(halyard_share(pair.endpoint, &shared, sizeof shared, NULL, &region));
    exercise(region, &shared, mapping);
    rights_bind_and_a_late_failure_reaches_its_completion();

    OK(halyard_context_close(context));
    OK(halyard_job_barrier(pair.job));
    OK(halyard_close(pair.endpoint));
    OK(halyard_job_leave(pair.job));
    puts("passed");
}
