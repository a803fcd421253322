/* Two ranks go through each call on endpoints, peers and messages. Both do the same. */
#include <poll.h>
#include <pthread.h>

#include "check.h"

enum { LARGE = 300007, THREADS = 3, LAPS = 200 };

static struct pair pair;
static halyard_endpoint endpoint;
static halyard_peer other;
static halyard_message message = {.size = sizeof message};
static unsigned char out[LARGE], in[LARGE];

#define FROM_OTHER(tag) ((halyard_selector[]){halyard_select(other, halyard_tag_of(tag))})

static void every_size_arrives_with_its_envelope(void) {
    size_t sizes[] = {0, 1, 100, 5000, LARGE};
    halyard_tag tag = {1ull << 63, 1u << 31};
    halyard_selector any = {sizeof any, {0, 0}, {UINT64_MAX, UINT32_MAX}, HALYARD_ANY_PEER, 0};
    for (size_t at = 0; at < COUNT(sizes); at++) {
        halyard_request request;
        memset(in, 0, sizeof in);
        OK(halyard_start_receive(endpoint, &any, in, sizeof in, &tag, &request));
        OK(halyard_send(endpoint, other, tag, out, sizes[at], at % 2 ? HALYARD_SYNCHRONOUS : 0));
        OK(halyard_wait(endpoint, request, HALYARD_FOREVER, &message));
        CHECK(message.length == sizes[at] && !memcmp(in, out, sizes[at]));
        CHECK(message.tag.low == tag.low && message.tag.high == tag.high && message.peer == other);
        CHECK(message.request == request && message.context == &tag);
    }
}

static void vectors_gather_and_scatter(void) {
    struct iovec from[] = {{out, 3}, {NULL, 0}, {out + 3, LARGE - 3}};
    struct iovec into[] = {{in, 70000}, {in + 70000, LARGE - 70000}};
    halyard_request request;
    memset(in, 0, sizeof in);
    OK(halyard_start_send_vector(endpoint, other, halyard_tag_of(1), from, 3, 0, NULL, &request));
    OK(halyard_receive_vector(endpoint, FROM_OTHER(1), into, 2, HALYARD_FOREVER, NULL));
    OK(halyard_wait(endpoint, request, HALYARD_FOREVER, NULL));
    CHECK(!memcmp(in, out, LARGE));
    memset(in, 0, sizeof in);
    OK(halyard_start_receive_vector(endpoint, FROM_OTHER(2), into, 2, NULL, &request));
    OK(halyard_send_vector(endpoint, other, halyard_tag_of(2), from, 3, 0));
    OK(halyard_wait(endpoint, request, HALYARD_FOREVER, NULL));
    CHECK(!memcmp(in, out, LARGE));
}

static void truncation_keeps_the_start_and_gives_the_whole_length(void) {
    memset(in, 0, sizeof in);
    while (halyard_inject(endpoint, other, halyard_tag_of(1), out, 100) == HALYARD_BUSY)
        OK(halyard_progress(endpoint));
    CHECK(halyard_receive(endpoint, FROM_OTHER(1), in, 10, HALYARD_FOREVER, &message) ==
          HALYARD_TRUNCATED);
    CHECK(message.length == 100 && message.status == HALYARD_TRUNCATED);
    CHECK(!memcmp(in, out, 10) && in[10] == 0);
}

static void timeout_leaves_a_request_pending_and_cancel_ends_it(void) {
    halyard_request request;
    CHECK(halyard_receive(endpoint, FROM_OTHER(1), in, 1, MILLISECOND, NULL) == HALYARD_TIMED_OUT);
    CHECK(halyard_probe(endpoint, FROM_OTHER(1), 0, NULL) == HALYARD_TIMED_OUT);
    OK(halyard_start_receive(endpoint, FROM_OTHER(1), in, 1, NULL, &request));
    CHECK(halyard_wait(endpoint, request, 0, NULL) == HALYARD_TIMED_OUT);
    CHECK(halyard_wait(endpoint, request, MILLISECOND, NULL) == HALYARD_TIMED_OUT);
    OK(halyard_cancel(endpoint, request));
    CHECK(halyard_wait(endpoint, request, HALYARD_FOREVER, &message) == HALYARD_CANCELLED);
    CHECK(message.status == HALYARD_CANCELLED);
}

static void claimed_message_is_hidden_from_other_receives(void) {
    halyard_claim claim;
    halyard_request request;
    OK(halyard_send(endpoint, other, halyard_tag_of(1), "claimed", 8, 0));
    OK(halyard_probe(endpoint, FROM_OTHER(1), HALYARD_FOREVER, &message));
    CHECK(message.length == 8);
    OK(halyard_probe_and_claim(endpoint, FROM_OTHER(1), 0, NULL, &claim));
    CHECK(halyard_receive(endpoint, FROM_OTHER(1), in, 8, 0, NULL) == HALYARD_TIMED_OUT);
    OK(halyard_start_receive_claimed(endpoint, claim, in, 8, NULL, &request));
    OK(halyard_wait(endpoint, request, HALYARD_FOREVER, NULL));
    CHECK(!memcmp(in, "claimed", 8));
    FAILS(halyard_start_receive_claimed(endpoint, claim, in, 8, NULL, NULL), HALYARD_INVALID,
          "received already");
}

/* The results have the size that a later header might give them. */
static void wait_any_gives_each_result_once_and_no_more_than_fit(void) {
    struct grown {
        halyard_message message;
        uint64_t later;
    } results[3] = {{.message.size = sizeof *results, .later = 1}};
    int seen[10] = {0};
    for (size_t at = 0; at < COUNT(seen); at += 2) {
        OK(halyard_start_receive(endpoint, FROM_OTHER(at), in + at, 1, &seen[at], NULL));
        OK(halyard_start_send(endpoint, other, halyard_tag_of(at), out, 1, 0, &seen[at + 1], NULL));
    }
    size_t count;
    for (size_t left = COUNT(seen); left > 0; left -= count) {
        OK(halyard_wait_any(endpoint, HALYARD_FOREVER, &results->message, 2, &count));
        CHECK(count == 1 || count == 2);
        for (size_t at = 0; at < count; at++) {
            CHECK(results[at].message.status == HALYARD_OK && results[at].later == 0);
            CHECK(++*(int *)results[at].message.context == 1);
        }
    }
    CHECK(results[2].message.size == 0);
    CHECK(halyard_wait_any(endpoint, 0, &message, 1, &count) == HALYARD_TIMED_OUT && count == 0);
}

static void on_greeting(halyard_endpoint own, halyard_peer source, const void *payload,
                        size_t length, void *calls) {
    CHECK(own == endpoint && source == other && length == 3 && !memcmp(payload, "hi", 3));
    FAILS(halyard_close(own), HALYARD_INVALID, "its own endpoint");
    ++*(int *)calls;
}

static void event_loop_wakes_for_an_active_message(void) {
    static int calls;
    struct pollfd watched = {.events = POLLIN};
    OK(halyard_descriptor(endpoint, &watched.fd));
    OK(halyard_on_active(endpoint, 5, on_greeting, &calls));
    OK(halyard_send_active(endpoint, other, 5, "hi", 3));
    while (!calls) {
        if (halyard_arm(endpoint) == HALYARD_OK)
            CHECK(poll(&watched, 1, -1) == 1);
        OK(halyard_progress(endpoint));
    }
    CHECK(calls == 1);
}

static void *converse(void *tag) {
    for (int lap = 0, got; lap < LAPS; lap++) {
        halyard_selector *selector = FROM_OTHER((uintptr_t)tag);
        OK(halyard_send(endpoint, other, selector->tag, &lap, sizeof lap, 0));
        OK(halyard_receive(endpoint, selector, &got, sizeof got, HALYARD_FOREVER, NULL));
        CHECK(got == lap);
    }
    return NULL;
}

static void threads_share_the_endpoint(void) {
    pthread_t threads[THREADS];
    for (uintptr_t at = 0; at < THREADS; at++)
        CHECK(pthread_create(&threads[at], NULL, converse, (void *)at) == 0);
    for (size_t at = 0; at < THREADS; at++)
        pthread_join(threads[at], NULL);
}

static void texts_say_how_much_room_they_need(void) {
    halyard_address address, parsed;
    char text[4096];
    size_t room = 0;
    uint64_t sent;
    OK(halyard_address_of(endpoint, other, &address));
    CHECK(halyard_format_address(&address, NULL, &room) == HALYARD_LIMIT);
    CHECK(room > 1 && room <= HALYARD_ADDRESS_TEXT);
    OK(halyard_format_address(&address, text, &room));
    OK(halyard_parse_address(text, &parsed));
    CHECK(!memcmp(&address, &parsed, sizeof parsed));
    OK(halyard_connect(endpoint, other, HALYARD_FOREVER));
    OK(halyard_backend_of(endpoint, other, text, &room));
    CHECK(!strcmp(text, "shm"));
    OK(halyard_statistics(endpoint, text, &(size_t){sizeof text}));
    OK(halyard_statistic(endpoint, "backends.shm.messages_sent", &sent));
    CHECK(strstr(text, "\"messages_sent\"") && sent > THREADS * LAPS);
}

static void wait_for_a_closed_peer_fails(void) {
    halyard_peer lost;
    size_t count;
    CHECK(halyard_receive(endpoint, FROM_OTHER(1), in, 1, HALYARD_FOREVER, NULL) ==
          HALYARD_PEER_LOST);
    OK(halyard_lost_peers(endpoint, &lost, 1, &count));
    CHECK(count == 1 && lost == other);
    OK(halyard_remove_peer(endpoint, other));
    OK(halyard_lost_peers(endpoint, NULL, 0, &count));
    CHECK(count == 0);
}

int main(void) {
    void (*checks[])(void) = {
        every_size_arrives_with_its_envelope,
        vectors_gather_and_scatter,
        truncation_keeps_the_start_and_gives_the_whole_length,
        timeout_leaves_a_request_pending_and_cancel_ends_it,
        claimed_message_is_hidden_from_other_receives,
        wait_any_gives_each_result_once_and_no_more_than_fit,
        event_loop_wakes_for_an_active_message,
        threads_share_the_endpoint,
        texts_say_how_much_room_they_need,
    };
    pair = pair_up(HALYARD_THREAD_SAFE);
    endpoint = pair.endpoint, other = pair.other;
    for (size_t at = 0; at < LARGE; at++)
        out[at] = at % 251 + 1;
    for (size_t at = 0; at < COUNT(checks); at++) {
        checks[at]();
        meet(pair);
    }
    OK(halyard_job_barrier(pair.job));
    if (pair.rank == 0)
        wait_for_a_closed_peer_fails();
    OK(halyard_close(endpoint));
    OK(halyard_job_leave(pair.job));
    puts("passed");
}
