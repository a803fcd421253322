/* The wire: Unix sockets in the directory CONNECTX_FABRIC, one for each process. */
#include "model.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { MAX_NODES = 4096, RETRIES_US = 200000 };

/* Not a FILE: exit would wait for the lock of one that a thread is reading. */
struct stream { int socket; size_t used; char bytes[1 << 16]; };

static uint32_t own_node;
static struct stream *streams[MAX_NODES];
/* The stream with writes that are not yet acknowledged. */
static struct stream *unsettled;

static struct sockaddr_un address_of(uint32_t node) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/%u", getenv("CONNECTX_FABRIC"), node);
    return address;
}

static struct stream *stream_on(int socket) {
    struct stream *stream = malloc(sizeof *stream);
    stream->socket = socket, stream->used = 0;
    return stream;
}

/* A send that fails shows when the answer does not come. */
static void push(struct stream *stream) {
    for (ssize_t done = 0, sent; done < (ssize_t)stream->used; done += sent)
        if ((sent = send(stream->socket, stream->bytes + done, stream->used - done, MSG_NOSIGNAL)) < 0) break;
    stream->used = 0;
}

static void put(struct stream *stream, const void *bytes, size_t size) {
    for (size_t done = 0, piece; done < size; done += piece, stream->used += piece) {
        if (stream->used == sizeof stream->bytes) push(stream);
        piece = sizeof stream->bytes - stream->used < size - done ? sizeof stream->bytes - stream->used : size - done;
        memcpy(stream->bytes + stream->used, (const char *)bytes + done, piece);
    }
}

static bool get(struct stream *stream, void *bytes, size_t size) {
    for (ssize_t done = 0, got; done < (ssize_t)size; done += got)
        if ((got = recv(stream->socket, (char *)bytes + done, size - done, 0)) <= 0) return false;
    return true;
}

/* After a failure nothing is executed until the sender has heard of it. */
static void *serve(void *socket) {
    struct stream *stream = stream_on((long)socket);
    int syndrome = 0;
    for (struct packet packet; get(stream, &packet, sizeof packet);) {
        char *data = malloc(packet.length + 1);
        const bool whole = packet.operation != WRITE || get(stream, data, packet.length);
        if (whole && !syndrome && packet.operation != ACKNOWLEDGE) syndrome = respond(&packet, data);
        if (packet.operation != WRITE) {
            put(stream, &syndrome, sizeof syndrome);
            if (!syndrome) put(stream, data, packet.length);
            push(stream);
            syndrome = 0;
        }
        free(data);
    }
    free(stream), close((long)socket);
    return NULL;
}

static void *listen_on(void *listener) {
    for (long socket; (socket = accept4((long)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;)
        start_thread(serve, (void *)socket);
    return NULL;
}

uint32_t fabric_join(void) {
    if (!getenv("CONNECTX_FABRIC")) return own_node = 1;
    const long listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    for (own_node = 1;; own_node++) {
        struct sockaddr_un address = address_of(own_node);
        if (bind(listener, (struct sockaddr *)&address, sizeof address) == 0) break;
        REQUIRE(errno == EADDRINUSE && own_node + 1 < MAX_NODES, "cannot bind %s", address.sun_path);
    }
    listen(listener, 128);
    start_thread(listen_on, (void *)listener);
    return own_node;
}

static struct stream *stream_to(uint32_t node) {
    if (node >= MAX_NODES || !getenv("CONNECTX_FABRIC")) return NULL;
    if (!streams[node]) {
        struct sockaddr_un address = address_of(node);
        const int dialled = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(dialled, (struct sockaddr *)&address, sizeof address)) return close(dialled), NULL;
        streams[node] = stream_on(dialled);
    }
    return streams[node];
}

/* An adapter goes through its retries first, and by then the death is known by other means. */
static int unanswered(void) { return usleep(RETRIES_US), MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR; }

static int ask(struct stream *stream, const struct packet *packet, void *answer) {
    int syndrome;
    unsettled = NULL;
    put(stream, packet, sizeof *packet), push(stream);
    const bool heard = get(stream, &syndrome, sizeof syndrome) && (syndrome || get(stream, answer, packet->length));
    return heard ? syndrome : unanswered();
}

int fabric_drain(void) {
    return unsettled ? ask(unsettled, &(struct packet){.operation = ACKNOWLEDGE}, &(char){0}) : 0;
}

int fabric_request(const struct packet *packet, void *data) {
    const uint32_t node = packet->to_lid / MAX_DEVICES;
    struct stream *stream = node == own_node ? NULL : stream_to(node);
    const int earlier = stream == unsettled ? 0 : fabric_drain();
    if (earlier) return earlier;
    if (node == own_node) return respond(packet, data);
    if (!stream) return unanswered();
    if (packet->operation != WRITE) return ask(stream, packet, data);
    put(stream, packet, sizeof *packet);
    put(stream, data, packet->length);
    unsettled = stream;
    return 0;
}
