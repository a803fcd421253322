/* The calls between the component's two halves. ../src has the Rust one.
 *
 * All but engine_open and engine_log_error need an open engine. A call that fails logs the cause. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct ompi_communicator_t;
struct ompi_request_t;
struct opal_convertor_t;

#define ENGINE_ADDRESS_ROOM 64

/* Whom a message is for, or which message is wanted. `rank` is the sender's in either case. */
struct label {
    int32_t tag, rank;
    uint32_t communicator;
    /* The other end. A receive from any source has none. */
    uint32_t peer;
};

/* `length` bytes, which lie at `address` unless a convertor comes with them. */
struct data {
    const void *address;
    size_t length;
};

enum ending { PENDING, DONE, TRUNCATED, CANCELLED, FAILED };

/* A send, receive or probe. It stays in place, with its data and convertor, until it ends. Any
 * thread's call may end it, even the call that starts it. */
struct operation {
    uint64_t id;
    /* What a receive got or a probe found. */
    size_t length;
    int32_t tag, rank;
    _Atomic uint8_t ending;
    /* Whether request_ended is to hear of its end. */
    bool in_request;
    /* That request's own fields, which request.h explains. Here they share this cache line. */
    bool encumbered;
    int32_t holders;
};

/* An id that names nothing. */
#define NO_ID UINT64_MAX

/* Opens the engine and returns the length of its address, or 0 on failure. */
size_t engine_open(bool threads, uint8_t address[static ENGINE_ADDRESS_ROOM]);
void engine_close(void);

bool engine_add_peer(const void *address, size_t length, uint32_t *peer);
/* How many peers have died or closed. */
size_t engine_count_losses(void);
bool engine_report_if_lost(uint32_t peer);

/* Sends a short message if nothing is in its way, and says whether it did. */
bool engine_send_at_once(struct label label, struct data data);
/* The same where the engine has no lock. It returns 0, or else hands over to send_bytes_in_turn, so
 * its caller need save no registers. */
int engine_send_bytes(struct label label, struct data data, struct ompi_communicator_t *comm,
                      struct ompi_request_t **handle);
void engine_send(struct label label, struct data data, struct opal_convertor_t *convertor,
                 struct operation *operation, bool synchronous);
/* Copies the data from whatever memory it is in, and says whether it could. */
bool engine_copy(struct data data, struct opal_convertor_t *convertor, void *into);
void engine_receive(struct label label, struct data data, struct opal_convertor_t *convertor,
                    struct operation *operation);
/* The same, faster, with no wildcard and no convertor. It returns 0, for its caller to pass on. */
int engine_receive_exact(struct label label, struct data data, struct operation *operation);
void engine_receive_claimed(uint64_t claim, struct data data, struct opal_convertor_t *convertor,
                            struct operation *operation);
/* Ends the operation now, or not at all. With `claim`, it takes the message out of matching. */
void engine_probe(struct label label, uint64_t *claim, struct operation *operation);
/* Progress then ends the operation, cancelled or not. It may have ended already. */
void engine_cancel(struct operation *operation);

/* Polls once, and returns 1 if any operation ended, or else 0. It yields if the core is crowded. */
int engine_progress(void);
bool engine_is_crowded(void);
/* Polls for a short while, and says whether the operation, which is in no request, has ended. */
bool engine_await(struct operation *operation);

void engine_log_error(const char *message);

/* What the Rust half calls. The convertor's three and request_end_quietly run under the
 * engine's lock. */

size_t convertor_pack(struct opal_convertor_t *convertor, void *into, size_t room);
void convertor_unpack(struct opal_convertor_t *convertor, const void *from, size_t length);
/* The next contiguous bytes, or none at the end. */
struct data convertor_next_run(struct opal_convertor_t *convertor);
void request_ended(struct operation *operation);
/* Ends a request's operation well, unless that could run code of Open MPI's, and says whether it did. */
bool request_end_quietly(struct operation *operation, int tag, int rank, size_t length);
int send_bytes_in_turn(struct label label, struct data data, struct ompi_communicator_t *comm,
                       struct ompi_request_t **handle);
_Noreturn void component_abort(void);
