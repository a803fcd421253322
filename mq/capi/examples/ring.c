/* Each rank greets the next one.
 *
 *     cc ring.c $(pkg-config --cflags --libs halyard) -o ring
 *     halyard run -n 4 ./ring */
#include <halyard.h>
#include <stdio.h>
#include <stdlib.h>

static void check(halyard_status status) {
    if (status != HALYARD_OK) {
        fprintf(stderr, "ring: %s\n", halyard_last_error());
        exit(1);
    }
}

int main(void) {
    halyard_job job;
    size_t rank, ranks;
    check(halyard_job_join(&job, &rank, &ranks));

    halyard_endpoint endpoint;
    halyard_address own, addresses[ranks];
    check(halyard_open(NULL, &endpoint));
    check(halyard_address_of(endpoint, HALYARD_SELF, &own));
    check(halyard_job_all_gather(job, &own, sizeof own, addresses));

    halyard_peer next, previous;
    check(halyard_add_peer(endpoint, &addresses[(rank + 1) % ranks], &next));
    check(halyard_add_peer(endpoint, &addresses[(rank + ranks - 1) % ranks], &previous));

    char out[32], in[32];
    int length = snprintf(out, sizeof out, "hello from %zu", rank);
    halyard_tag greeting = halyard_tag_of(7);
    halyard_selector wanted = halyard_select(previous, greeting);
    halyard_request receive;
    halyard_message message = {.size = sizeof message};
    check(halyard_start_receive(endpoint, &wanted, in, sizeof in, NULL, &receive));
    check(halyard_send(endpoint, next, greeting, out, length, 0));
    check(halyard_wait(endpoint, receive, HALYARD_FOREVER, &message));
    printf("rank %zu of %zu got \"%.*s\"\n", rank, ranks, (int)message.length, in);

    check(halyard_close(endpoint));
    check(halyard_job_leave(job));
    return 0;
}
