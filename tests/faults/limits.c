/* Arguments past each limit of the C API are refused at once, and those at a limit work. */
#include <stdint.h>

#include "../mpi/capi/check.h"

enum { INJECT = 4096, ACTIVE = 1 << 20, PARTS = 100000 };

static char bytes[ACTIVE + 1], copy[PARTS];
static struct iovec parts[PARTS];

int main(void) {
    halyard_endpoint endpoint;
    halyard_peer self = HALYARD_SELF;
    halyard_tag tag = halyard_tag_of(1);
    halyard_selector selector = halyard_select(self, tag);
    halyard_request request;
    OK(halyard_open(NULL, &endpoint));

    FAILS(halyard_inject(endpoint, self, tag, bytes, INJECT + 1), HALYARD_INVALID, "4096");
    FAILS(halyard_send_active(endpoint, self, 0, bytes, ACTIVE + 1), HALYARD_INVALID, "1048576");
    FAILS(halyard_send(endpoint, self, tag, bytes, SIZE_MAX, 0), HALYARD_INVALID, "no buffer");
    FAILS(halyard_send(endpoint, 1 << 24, tag, bytes, 1, 0), HALYARD_INVALID, "peer");

    struct iovec huge[] = {{bytes, PTRDIFF_MAX}, {bytes, PTRDIFF_MAX}, {bytes, 2}};
    FAILS(halyard_send_vector(endpoint, self, tag, huge, 3, 0), HALYARD_INVALID, "add up");
    FAILS(halyard_receive_vector(endpoint, &selector, huge, 3, 0, NULL), HALYARD_INVALID, "add up");
    FAILS(halyard_send_vector(endpoint, self, tag, parts, SIZE_MAX, 0), HALYARD_INVALID, "buffer");
    for (size_t at = 0; at < PARTS; at++) {
        bytes[at] = at % 251;
        parts[at] = (struct iovec){&bytes[at], 1};
    }
    OK(halyard_start_send_vector(endpoint, self, tag, parts, PARTS, 0, NULL, &request));
    OK(halyard_receive(endpoint, &selector, copy, PARTS, HALYARD_FOREVER, NULL));
    OK(halyard_wait(endpoint, request, HALYARD_FOREVER, NULL));
    CHECK(!memcmp(bytes, copy, PARTS));

    char text[400];
    size_t room = 8;
    halyard_address address;
    OK(halyard_address_of(endpoint, self, &address));
    FAILS(halyard_format_address(&address, text, &room), HALYARD_LIMIT, "needs 113 bytes");
    OK(halyard_format_address(&address, text, &room));
    FAILS(halyard_parse_address(strcat(text, "00"), &address), HALYARD_INVALID, "instead of 112");

    halyard_region region;
    void *memory;
    CHECK(halyard_allocate(endpoint, SIZE_MAX - 1, NULL, &region, &memory) != HALYARD_OK);
    FAILS(halyard_allocate(endpoint, (size_t)1 << 60, NULL, &region, &memory), HALYARD_SYSTEM,
          "1152921504606846976");
    OK(halyard_close(endpoint));
    puts("passed");
}
