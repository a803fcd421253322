/* Every call, with handles that are null, closed, made up or of another kind; and bad arguments. */
#include "check.h"

#define INVALID(call, text) FAILS(call, HALYARD_INVALID, text)

/* Good values for the arguments that are not under test. */
static halyard_endpoint endpoint;
static halyard_region region;
static halyard_context context;
static halyard_remote remote;
static halyard_counter counter;
static halyard_job job;
static halyard_address address;
static halyard_key key;
static halyard_tag tag;
static halyard_selector selector = {.size = sizeof selector};
static halyard_message message = {.size = sizeof message};
static halyard_peer peer;
static struct iovec part;
static uint64_t word;
static size_t size;
static void *memory;

static void ignore(halyard_endpoint own, halyard_peer source, const void *payload, size_t length,
                   void *word) {
    (void)own, (void)source, (void)payload, (void)length, (void)word;
}

static void open_everything(void) {
    OK(halyard_open(NULL, &endpoint));
    OK(halyard_address_of(endpoint, HALYARD_SELF, &address));
    OK(halyard_allocate(endpoint, 64, NULL, &region, &memory));
    OK(halyard_key_of(region, &key));
    OK(halyard_context_open(endpoint, &context));
    OK(halyard_attach(context, HALYARD_SELF, &key, &remote));
    OK(halyard_counter_open(&counter));
    OK(halyard_job_join(&job, &size, &size));
}

static void close_everything(void) {
    OK(halyard_close(endpoint));
    OK(halyard_put(context, remote, 0, &word, 8));
    OK(halyard_deregister(region));
    OK(halyard_context_close(context));
    OK(halyard_detach(remote));
    OK(halyard_counter_close(counter));
    OK(halyard_job_leave(job));
}

static void refused_as_an_endpoint(void *bad) {
#define REFUSED(name, ...) INVALID(halyard_##name(bad, ##__VA_ARGS__), "endpoint")
    REFUSED(close);
    REFUSED(progress);
    REFUSED(flush, 0);
    REFUSED(descriptor, &(int){0});
    REFUSED(arm);
    REFUSED(statistic, "", &word);
    REFUSED(statistics, NULL, &size);
    REFUSED(address_of, 0, &address);
    REFUSED(add_peer, &address, &peer);
    REFUSED(remove_peer, 0);
    REFUSED(connect, 0, 0);
    REFUSED(backend_of, 0, NULL, &size);
    REFUSED(lost_peers, NULL, 0, &size);
    REFUSED(send, 0, tag, NULL, 0, 0);
    REFUSED(inject, 0, tag, NULL, 0);
    REFUSED(receive, &selector, NULL, 0, 0, NULL);
    REFUSED(start_send, 0, tag, NULL, 0, 0, NULL, NULL);
    REFUSED(start_receive, &selector, NULL, 0, NULL, NULL);
    REFUSED(send_vector, 0, tag, &part, 1, 0);
    REFUSED(receive_vector, &selector, &part, 1, 0, NULL);
    REFUSED(start_send_vector, 0, tag, &part, 1, 0, NULL, NULL);
    REFUSED(start_receive_vector, &selector, &part, 1, NULL, NULL);
    REFUSED(wait, 1, 0, NULL);
    REFUSED(wait_any, 0, &message, 1, &size);
    REFUSED(cancel, 1);
    REFUSED(probe, &selector, 0, NULL);
    REFUSED(probe_and_claim, &selector, 0, NULL, &word);
    REFUSED(start_receive_claimed, 1, NULL, 0, NULL, NULL);
    REFUSED(on_active, 0, ignore, NULL);
    REFUSED(send_active, 0, 0, NULL, 0);
    REFUSED(allocate, 8, NULL, &region, &memory);
    REFUSED(register, &word, 8, NULL, &region);
    REFUSED(share, &word, 8, NULL, &region);
    REFUSED(context_open, &context);
#undef REFUSED
}

static void operations_are_refused(void *context, void *target, const char *cause) {
#define REFUSED(name, ...) INVALID(halyard_##name(context, target, 0, __VA_ARGS__), cause)
    halyard_signal signal = {sizeof signal, remote, 8, 1, HALYARD_ADD, 0};
    REFUSED(put, &word, 8);
    REFUSED(get, &word, 8);
    REFUSED(put_signal, &word, 8, &signal);
    REFUSED(atomic32, HALYARD_ADD, 1, 0, NULL);
    REFUSED(atomic64, HALYARD_ADD, 1, 0, NULL);
    REFUSED(start_put, &word, 8, NULL);
    REFUSED(start_get, &word, 8, NULL);
    REFUSED(start_put_signal, &word, 8, &signal, NULL);
    REFUSED(start_atomic32, HALYARD_ADD, 1, 0, NULL, NULL);
    REFUSED(start_atomic64, HALYARD_ADD, 1, 0, NULL, NULL);
#undef REFUSED
}

static void refused_as_a_context(void *bad) {
    INVALID(halyard_context_close(bad), "context");
    INVALID(halyard_attach(bad, 0, &key, &remote), "context");
    INVALID(halyard_fence(bad), "context");
    INVALID(halyard_quiet(bad, 0), "context");
    INVALID(halyard_context_flush(bad, 0), "context");
    INVALID(halyard_context_progress(bad), "context");
    INVALID(halyard_wait_until(bad, &word, HALYARD_EQUAL, 0, 0, 0), "context");
    INVALID(halyard_counter_wait(bad, counter, 0, 0), "context");
    INVALID(halyard_wait_completion(bad, 0, NULL), "context");
    operations_are_refused(bad, remote, "context");
}

static void refused_as_any_other_kind(void *bad) {
    INVALID(halyard_deregister(bad), "region");
    INVALID(halyard_key_of(bad, &key), "region");
    INVALID(halyard_detach(bad), "remote");
    INVALID(halyard_remote_memory(bad, &memory, &size), "remote");
    operations_are_refused(context, bad, "remote");
    INVALID(halyard_counter_close(bad), "counter");
    INVALID(halyard_counter_read(bad, &word, &word), "counter");
    INVALID(halyard_counter_wait(context, bad, 0, 0), "counter");
    INVALID(halyard_job_all_gather(bad, NULL, 0, NULL), "job");
    INVALID(halyard_job_barrier(bad), "job");
    INVALID(halyard_job_leave(bad), "job");
    INVALID(halyard_job_abort(bad, 1, NULL), "job");
}

static void bad_requests_are_refused(void) {
    halyard_request taken, next;
    OK(halyard_start_send(endpoint, HALYARD_SELF, tag, NULL, 0, 0, NULL, &taken));
    OK(halyard_wait(endpoint, taken, HALYARD_FOREVER, NULL));
    OK(halyard_start_receive(endpoint, &selector, NULL, 0, NULL, &next));
    halyard_request bad[] = {0, taken, 12345, UINT64_MAX};
    for (size_t at = 0; at < COUNT(bad); at++) {
        INVALID(halyard_wait(endpoint, bad[at], HALYARD_FOREVER, NULL), "request");
        INVALID(halyard_wait(endpoint, bad[at], 0, NULL), "request");
        INVALID(halyard_cancel(endpoint, bad[at]), "request");
        INVALID(halyard_start_receive_claimed(endpoint, bad[at], NULL, 0, NULL, NULL), "claimed");
    }
    OK(halyard_wait(endpoint, next, HALYARD_FOREVER, NULL));
}

static void bad_arguments_are_named(void) {
    INVALID(halyard_open(NULL, NULL), "`endpoint` is null");
    INVALID(halyard_open(&(halyard_options){0}, &endpoint), "sizeof");
    halyard_options options = {sizeof options, (const char *[]){"HALYARD_BACKENDS=smh", NULL}, 0};
    FAILS(halyard_open(&options, &endpoint), HALYARD_SETTING, "did you mean \"shm\"");
    struct {
        halyard_options options;
        uint64_t later;
    } grown = {{.size = sizeof grown}, 1};
    FAILS(halyard_open(&grown.options, &endpoint), HALYARD_UNSUPPORTED, "newer");

    INVALID(halyard_parse_address("nonsense", &address), "address");
    INVALID(halyard_add_peer(endpoint, NULL, &peer), "`address` is null");
    INVALID(halyard_add_peer(endpoint, &(halyard_address){{0}}, &peer), "address");
    INVALID(halyard_send(endpoint, 77, tag, NULL, 0, 0), "77");
    INVALID(halyard_send(endpoint, HALYARD_ANY_PEER, tag, NULL, 0, 0), "peer");
    INVALID(halyard_send(endpoint, HALYARD_SELF, tag, NULL, 1, 0), "no buffer");
    INVALID(halyard_send(endpoint, HALYARD_SELF, tag, NULL, 0, 1u << 30), "flags");
    INVALID(halyard_send_vector(endpoint, HALYARD_SELF, tag, NULL, 1, 0), "no buffer");
    INVALID(halyard_receive(endpoint, NULL, NULL, 0, 0, NULL), "`selector` is null");
    INVALID(halyard_receive(endpoint, &selector, NULL, 0, 0, &(halyard_message){0}), "sizeof");
    INVALID(halyard_on_active(endpoint, 0, NULL, NULL), "`handler` is null");

    halyard_signal signal = {sizeof signal, remote, 8, 1, HALYARD_LOAD, 0};
    INVALID(halyard_attach(context, HALYARD_SELF, &(halyard_key){{0}}, &remote), "key");
    INVALID(halyard_put(context, remote, 0, NULL, 8), "no buffer");
    INVALID(halyard_put_signal(context, remote, 0, &word, 8, &signal), "signal's operation");
    INVALID(halyard_atomic64(context, remote, 0, 99, 0, 0, NULL), "operation 99");
    INVALID(halyard_wait_until(context, NULL, HALYARD_EQUAL, 0, 0, 0), "`word` is null");
    INVALID(halyard_wait_until(context, &word, 99, 0, 0, 0), "comparison 99");
}

int main(void) {
    open_everything();
    void *bad[] = {NULL, &word, (void *)-1, endpoint, region, context, remote, counter, job};
    close_everything();
    /* These take the places of the closed ones. */
    open_everything();
    for (size_t at = 0; at < COUNT(bad); at++) {
        refused_as_an_endpoint(bad[at]);
        refused_as_a_context(bad[at]);
        refused_as_any_other_kind(bad[at]);
    }
    refused_as_an_endpoint(context);
    refused_as_a_context(endpoint);
    refused_as_any_other_kind(endpoint);
    bad_requests_are_refused();
    bad_arguments_are_named();

    halyard_endpoint second;
    halyard_context foreign;
    OK(halyard_open(NULL, &second));
    OK(halyard_context_open(second, &foreign));
    operations_are_refused(foreign, remote, "different endpoints");
    CHECK(!memcmp(memory, (char[64]){0}, 64));
    close_everything();

    for (halyard_status status = HALYARD_OK; status <= HALYARD_INTERNAL; status++)
        CHECK(strcmp(halyard_status_string(status), halyard_status_string(HALYARD_INTERNAL + 1)));
    printf("passed %s\n", halyard_version());
}
