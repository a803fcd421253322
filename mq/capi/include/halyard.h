/* Halyard's C API: tagged messages with MPI's ordering, and one-sided operations.
 *
 * A call returns HALYARD_OK or the class of what went wrong, and halyard_last_error() has the
 * detail. A null pointer, or a handle that is null or has been closed, gives HALYARD_INVALID.
 *
 * A struct that starts with `size` may grow. Set `size` to the struct's sizeof, and the fields that
 * you do not use to zero, as in: halyard_message message = {.size = sizeof message}; */
#ifndef HALYARD_H
#define HALYARD_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Errors ------------------------------------------------------------------------------------- */

typedef enum halyard_status {
    HALYARD_OK = 0,
    HALYARD_BUSY = 1,        /* It cannot be done now. Make progress, and try again. */
    HALYARD_TIMED_OUT = 2,   /* The timeout passed. */
    HALYARD_TRUNCATED = 3,   /* The message was longer than the buffer, which holds its start. */
    HALYARD_CANCELLED = 4,   /* It was cancelled, and no part of the message was received. */
    HALYARD_INVALID = 5,     /* An argument is null, malformed, out of range or stale. */
    HALYARD_SETTING = 6,     /* A setting has a bad name or value. */
    HALYARD_LIMIT = 7,       /* A stated limit was reached, or the room given is too small. */
    HALYARD_UNREACHABLE = 8, /* No allowed backend reaches the peer, or it refused. */
    HALYARD_PEER_LOST = 9,   /* The peer died, closed or was removed. */
    HALYARD_PROTOCOL = 10,   /* The peer sent bytes that make no sense. */
    HALYARD_ACCESS = 11,     /* A remote key does not grant this access. */
    HALYARD_UNSUPPORTED = 12, /* This machine, backend or version of Halyard cannot do it. */
    HALYARD_SYSTEM = 13,      /* The operating system refused. */
    HALYARD_INTERNAL = 14     /* A bug in Halyard. Close the endpoint. */
} halyard_status;

/* A few words for a status. The text is never null, and lives for ever. */
const char *halyard_status_string(halyard_status status);

/* What went wrong in this thread's latest call that did not return HALYARD_OK: the cause, the value
 * seen, and what to do. The text is never null, and lives until the thread calls this again. */
const char *halyard_last_error(void);

/* The library's version, such as "0.1.0". */
const char *halyard_version(void);

/* Endpoints ---------------------------------------------------------------------------------- */

/* One end of any number of conversations. Messages move only during its calls. */
typedef struct halyard_endpoint_handle *halyard_endpoint;

/* A timeout in nanoseconds. With 0, a call looks once and does not wait. */
typedef int64_t halyard_timeout;
/* No timeout. The death of a peer still ends a wait that names it. */
#define HALYARD_FOREVER ((halyard_timeout)-1)

/* Several threads may use the endpoint at once. Without this flag, they must take turns. */
#define HALYARD_THREAD_SAFE 1u

typedef struct halyard_options {
    size_t size;
    /* Null, or strings such as "HALYARD_BACKENDS=self,shm" and then a null. They override the
     * environment for this endpoint. */
    const char *const *settings;
    uint64_t flags;
} halyard_options;

/* Opens an endpoint. `options` may be null. */
halyard_status halyard_open(const halyard_options *options, halyard_endpoint *endpoint);

/* Waits up to HALYARD_CLOSE_TIMEOUT for pending sends, drops pending receives, and closes.
 * HALYARD_TIMED_OUT tells of sends that did not get out; the endpoint is closed even then. No other
 * thread may be inside a call on it, and a handler cannot close its own endpoint. */
halyard_status halyard_close(halyard_endpoint endpoint);

/* Moves every operation forward once, and runs the handlers that are due. */
halyard_status halyard_progress(halyard_endpoint endpoint);

/* Waits until every send is complete, and would arrive even if this process ended. */
halyard_status halyard_flush(halyard_endpoint endpoint, halyard_timeout timeout);

/* The descriptor that an event loop watches for reading. Do not read or close it. */
halyard_status halyard_descriptor(halyard_endpoint endpoint, int *descriptor);

/* Call it before each sleep on the descriptor. After HALYARD_OK, the descriptor turns readable when
 * there may be work. After HALYARD_BUSY, take what has completed and try again. It serves one loop:
 * another thread that tests or waits can take its wake-up. */
halyard_status halyard_arm(halyard_endpoint endpoint);

/* The counter of this name, such as "backends.shm.messages_sent", or 0 if there is none. */
halyard_status halyard_statistic(halyard_endpoint endpoint, const char *name, uint64_t *value);

/* Every counter, as JSON. Like each call that writes text, it takes the size of `text` in `*room`,
 * and leaves there the size that it needs, with the final null. If that is more, it writes no text
 * and returns HALYARD_LIMIT. */
halyard_status halyard_statistics(halyard_endpoint endpoint, char *text, size_t *room);

/* Addresses and peers ------------------------------------------------------------------------ */

/* What another endpoint needs to reach one. Copy it as bytes. It holds a secret: whoever has it may
 * connect. */
typedef struct halyard_address {
    uint8_t bytes[64];
} halyard_address;

/* Room for an address as text. */
#define HALYARD_ADDRESS_TEXT 129

/* Another endpoint, as this one numbers it. Numbers are never reused. */
typedef uint32_t halyard_peer;
#define HALYARD_SELF ((halyard_peer)0)
#define HALYARD_ANY_PEER ((halyard_peer)-1)

/* The address of HALYARD_SELF, or of a peer, which may be one that dialled in. */
halyard_status halyard_address_of(halyard_endpoint endpoint, halyard_peer peer,
                                  halyard_address *address);

/* An address as one word of text, and back. */
halyard_status halyard_format_address(const halyard_address *address, char *text, size_t *room);
halyard_status halyard_parse_address(const char *text, halyard_address *address);

/* The peer at `address`. The connection is made when an operation first names it. */
halyard_status halyard_add_peer(halyard_endpoint endpoint, const halyard_address *address,
                                halyard_peer *peer);

/* Forgets a peer at once: its pending operations fail, and its unreceived messages go. */
halyard_status halyard_remove_peer(halyard_endpoint endpoint, halyard_peer peer);

/* Connects now, and not on first use. For a lost peer, it gives the cause. */
halyard_status halyard_connect(halyard_endpoint endpoint, halyard_peer peer,
                               halyard_timeout timeout);

/* The name of the backend that carries a connected peer, as text. */
halyard_status halyard_backend_of(halyard_endpoint endpoint, halyard_peer peer, char *text,
                                  size_t *room);

/* Counts the peers that have died, closed or failed and are not yet removed, and lists the first
 * `room` of them. */
halyard_status halyard_lost_peers(halyard_endpoint endpoint, halyard_peer *peers, size_t room,
                                  size_t *count);

/* Messages ----------------------------------------------------------------------------------- */

/* Two messages from one sender that fit the same receive match in send order, and two receives that
 * fit the same message match in posting order. A buffer, or any part of one, may be on a GPU. */

/* A 96-bit label on a message, or a mask over such labels. */
typedef struct halyard_tag {
    uint64_t low;
    uint32_t high;
} halyard_tag;

/* A tag whose upper 32 bits are zero. */
static inline halyard_tag halyard_tag_of(uint64_t low) {
    halyard_tag tag = {low, 0};
    return tag;
}

/* Which messages a receive or probe accepts. */
typedef struct halyard_selector {
    size_t size;
    halyard_tag tag;
    halyard_tag ignore;  /* Bits of the tag that may differ. */
    halyard_peer source; /* The sender, or HALYARD_ANY_PEER. */
    uint32_t reserved;
} halyard_selector;

/* Messages from `source` with exactly this tag. */
static inline halyard_selector halyard_select(halyard_peer source, halyard_tag tag) {
    halyard_selector selector = {sizeof(halyard_selector), tag, {0, 0}, source, 0};
    return selector;
}

/* Names a nonblocking operation of one endpoint, until its result is taken. 0 names none. */
typedef uint64_t halyard_request;

/* A message that was found, or the result of an operation. Where a call fills in one of these,
 * null means that you do not want it. */
typedef struct halyard_message {
    size_t size;
    halyard_tag tag;
    size_t length;           /* The length that was sent, even if less was received. */
    halyard_peer peer;       /* The other end, or HALYARD_ANY_PEER if none was matched. */
    halyard_status status;   /* How the operation ended. */
    halyard_request request; /* The nonblocking operation, or 0. */
    void *context;           /* What it was started with. */
} halyard_message;

/* The send completes only when a receive has matched it. */
#define HALYARD_SYNCHRONOUS 1u

/* Sends, and returns when the buffer may be reused. For a long message that is when the peer has
 * received it; use halyard_start_send to put a timeout on that. */
halyard_status halyard_send(halyard_endpoint endpoint, halyard_peer peer, halyard_tag tag,
                            const void *buffer, size_t length, unsigned flags);

/* Sends up to 4096 bytes without waiting. HALYARD_BUSY means that nothing was sent, because the way
 * is full or not yet connected. */
halyard_status halyard_inject(halyard_endpoint endpoint, halyard_peer peer, halyard_tag tag,
                              const void *buffer, size_t length);

/* Receives up to `room` bytes. The timeout bounds the wait for a match, and a message that has
 * matched is received whole. `message` is filled in on HALYARD_OK and on HALYARD_TRUNCATED. */
halyard_status halyard_receive(halyard_endpoint endpoint, const halyard_selector *selector,
                               void *buffer, size_t room, halyard_timeout timeout,
                               halyard_message *message);

/* Start a send or receive. The buffer is Halyard's until the result is taken or the endpoint is
 * closed. `request` is stored before any thread can take the result. It may be null, if the result
 * is left to halyard_wait_any. */
halyard_status halyard_start_send(halyard_endpoint endpoint, halyard_peer peer, halyard_tag tag,
                                  const void *buffer, size_t length, unsigned flags, void *context,
                                  halyard_request *request);
halyard_status halyard_start_receive(halyard_endpoint endpoint, const halyard_selector *selector,
                                     void *buffer, size_t room, void *context,
                                     halyard_request *request);

/* The same four, with one message in `count` parts. The array may go once the call returns. */
halyard_status halyard_send_vector(halyard_endpoint endpoint, halyard_peer peer, halyard_tag tag,
                                   const struct iovec *parts, size_t count, unsigned flags);
halyard_status halyard_receive_vector(halyard_endpoint endpoint, const halyard_selector *selector,
                                      const struct iovec *parts, size_t count,
                                      halyard_timeout timeout, halyard_message *message);
halyard_status halyard_start_send_vector(halyard_endpoint endpoint, halyard_peer peer,
                                         halyard_tag tag, const struct iovec *parts, size_t count,
                                         unsigned flags, void *context, halyard_request *request);
halyard_status halyard_start_receive_vector(halyard_endpoint endpoint,
                                            const halyard_selector *selector,
                                            const struct iovec *parts, size_t count, void *context,
                                            halyard_request *request);

/* Waits for a request, takes its result, and returns how the operation ended. After
 * HALYARD_TIMED_OUT the request is still pending. */
halyard_status halyard_wait(halyard_endpoint endpoint, halyard_request request,
                            halyard_timeout timeout, halyard_message *result);

/* Waits for any request, and takes from 1 to `room` results, oldest first. Look at the status of
 * each. Set `size` in the first of `results`. */
halyard_status halyard_wait_any(halyard_endpoint endpoint, halyard_timeout timeout,
                                halyard_message *results, size_t room, size_t *count);

/* Asks to cancel a request. Its result says whether that came in time. A long or synchronous send
 * is cancelled by its receiver, which must make progress for that. */
halyard_status halyard_cancel(halyard_endpoint endpoint, halyard_request request);

/* Waits for a message that fits, and describes it without receiving it. */
halyard_status halyard_probe(halyard_endpoint endpoint, const halyard_selector *selector,
                             halyard_timeout timeout, halyard_message *message);

/* A message of one endpoint that no other receive can match. 0 names none. */
typedef uint64_t halyard_claim;

/* Like halyard_probe, and keeps the message for halyard_start_receive_claimed. */
halyard_status halyard_probe_and_claim(halyard_endpoint endpoint, const halyard_selector *selector,
                                       halyard_timeout timeout, halyard_message *message,
                                       halyard_claim *claim);
halyard_status halyard_start_receive_claimed(halyard_endpoint endpoint, halyard_claim claim,
                                             void *buffer, size_t room, void *context,
                                             halyard_request *request);

/* Messages on a CUDA stream ------------------------------------------------------------------ */

/* Sends and receives that start when a CUDA stream comes to them, and that its later work waits
 * for. A thread of Halyard's carries them out. One thread at a time may use the handle.
 *
 * While one is pending, no thread may make a CUDA call that both waits for the GPU and keeps others
 * out of the driver, as cudaFree does. */
typedef struct halyard_stream_handle *halyard_stream;

/* `cuda_stream` is a cudaStream_t or CUstream that outlives the handle; null is the current
 * context's default stream. The endpoint needs HALYARD_THREAD_SAFE, and cannot close meanwhile. */
halyard_status halyard_stream_open(halyard_endpoint endpoint, void *cuda_stream,
                                   halyard_stream *stream);

/* Waits up to HALYARD_CLOSE_TIMEOUT for pending operations, cancels the rest, and closes. */
halyard_status halyard_stream_close(halyard_stream stream);

/* These return at once. A message that is longer than `room` counts as a failure. */
halyard_status halyard_stream_send(halyard_stream stream, halyard_peer peer, halyard_tag tag,
                                   const void *buffer, size_t length);
halyard_status halyard_stream_receive(halyard_stream stream, const halyard_selector *selector,
                                      void *buffer, size_t room);

/* Both at the same point, so that two ranks which swap buffers cannot deadlock. */
halyard_status halyard_stream_exchange(halyard_stream stream, halyard_peer peer, halyard_tag tag,
                                       const void *sent, size_t length,
                                       const halyard_selector *selector, void *received,
                                       size_t room);

/* Waits until every operation so far has ended, and returns the first failure since the last call.
 * The CUDA stream passes an operation that fails, so this is the only sign of one. */
halyard_status halyard_stream_finish(halyard_stream stream, halyard_timeout timeout);

/* Active messages ---------------------------------------------------------------------------- */

/* Handlers run one at a time, in order of arrival, inside the endpoint's waits and
 * halyard_progress. One may use the endpoint. The payload lives until it returns, which it must do
 * by neither longjmp nor an exception. */
typedef void halyard_handler(halyard_endpoint endpoint, halyard_peer source, const void *payload,
                             size_t length, void *context);

/* Sets or replaces the handler for `number`. A message whose handler is not set yet waits for that,
 * and so do those behind it. */
halyard_status halyard_on_active(halyard_endpoint endpoint, uint32_t number,
                                 halyard_handler *handler, void *context);

/* Sends a copy of up to 1 MiB of host memory to the peer's handler `number`, without waiting. */
halyard_status halyard_send_active(halyard_endpoint endpoint, halyard_peer peer, uint32_t number,
                                   const void *payload, size_t length);

/* Regions ------------------------------------------------------------------------------------ */

/* Memory that is open to peers. They put to it, get from it and run atomics on it while its owner
 * makes no calls. */
typedef struct halyard_region_handle *halyard_region;

/* What peers may do to a region. */
#define HALYARD_MAY_GET 1u
#define HALYARD_MAY_PUT 2u
#define HALYARD_MAY_UPDATE 4u /* Atomics and signals. */

typedef struct halyard_region_options {
    size_t size;
    uint64_t rights;  /* 0 means all of them. */
    size_t alignment; /* For halyard_allocate: a power of two, if a page is not enough. */
    /* 1 has the owner's NIC run all atomics on the region, which other machines then reach faster.
     * It needs RDMA and whole 64-bit words, and rules out the processor's own atomics there. */
    uint64_t nic_atomics;
} halyard_region_options;

/* Makes a region of `length` zeroed bytes. Local peers map it, so their operations are plain loads,
 * stores and atomics. Here and below, `options` may be null. */
halyard_status halyard_allocate(halyard_endpoint endpoint, size_t length,
                                const halyard_region_options *options, halyard_region *region,
                                void **address);

/* Makes a region of your own memory, on the host or a GPU, which must stay mapped until it is
 * deregistered. A region from null opens whatever host memory is mapped in its range at the time of
 * each operation. */
halyard_status halyard_register(halyard_endpoint endpoint, void *address, size_t length,
                                const halyard_region_options *options, halyard_region *region);

/* Like halyard_register, and lets local peers map the memory. It is for static data: the pages must
 * be private and writable, hold no stack, and stay mapped for good. No other thread may write them
 * during the call. */
halyard_status halyard_share(halyard_endpoint endpoint, void *address, size_t length,
                             const halyard_region_options *options, halyard_region *region);

/* Waits for operations that are touching the memory, makes later ones fail, and frees what
 * halyard_allocate gave. It may come after the endpoint has closed. */
halyard_status halyard_deregister(halyard_region region);

/* What a peer needs to use a region. Copy it as bytes. */
typedef struct halyard_key {
    uint8_t bytes[128];
} halyard_key;

halyard_status halyard_key_of(halyard_region region, halyard_key *key);

/* Contexts ----------------------------------------------------------------------------------- */

/* An independent stream of one-sided operations, for one thread at a time. It takes no lock, and may
 * be used while another thread uses its endpoint. Operations are unordered but for fences, quiets
 * and signals, and atomics on one region take effect in the order of their calls. */
typedef struct halyard_context_handle *halyard_context;

halyard_status halyard_context_open(halyard_endpoint endpoint, halyard_context *context);

/* Does a halyard_quiet, and closes the context whatever that returns. */
halyard_status halyard_context_close(halyard_context context);

/* A peer's region, which every context of the same endpoint may use. */
typedef struct halyard_remote_handle *halyard_remote;

/* Prepares to use the region of `peer` that `key` describes, and maps it if that is possible. */
halyard_status halyard_attach(halyard_context context, halyard_peer peer, const halyard_key *key,
                              halyard_remote *remote);

/* Pending operations go on. No other thread may be inside a call that names the remote. */
halyard_status halyard_detach(halyard_remote remote);

/* The region's length, and its address in this process, or null if it is not mapped here. Until
 * halyard_detach you may load, store and run atomics there, as far as the rights go. */
halyard_status halyard_remote_memory(halyard_remote remote, void **address, size_t *length);

/* Earlier operations take effect at each peer before later ones at the same peer. */
halyard_status halyard_fence(halyard_context context);

/* Waits until earlier operations to `peer`, or to all for HALYARD_ANY_PEER, have taken effect. It
 * returns the first failure since the last quiet that no completion reports. */
halyard_status halyard_quiet(halyard_context context, halyard_peer peer);

/* Waits until earlier puts to `peer` are done with their sources. */
halyard_status halyard_context_flush(halyard_context context, halyard_peer peer);

/* Moves pending operations forward once. HALYARD_BUSY means that some are still pending. */
halyard_status halyard_context_progress(halyard_context context);

/* Put, get and atomics ----------------------------------------------------------------------- */

/* A wrong key, range or right gives HALYARD_ACCESS, and a misaligned atomic HALYARD_INVALID. Such an
 * operation touches nothing. Where only the target can tell, the error comes with its completion.
 * `source` and `into` may be on a GPU; `earlier`, and the word of a wait, may not. */

/* Returns when `source` may be reused. The bytes arrive with no further call. */
halyard_status halyard_put(halyard_context context, halyard_remote remote, size_t offset,
                           const void *source, size_t length);

/* Returns when the bytes are here. */
halyard_status halyard_get(halyard_context context, halyard_remote remote, size_t offset,
                           void *into, size_t length);

typedef enum halyard_operation {
    HALYARD_LOAD = 0,
    HALYARD_ADD = 1, /* It wraps around, which serves signed numbers too. */
    HALYARD_AND = 2,
    HALYARD_OR = 3,
    HALYARD_XOR = 4,
    HALYARD_SWAP = 5,
    HALYARD_COMPARE_SWAP = 6 /* Stores `operand` if the word equals `expected`. */
} halyard_operation;

/* Runs an atomic on an aligned word. With `earlier`, it waits for the word's earlier value; with
 * null, the operation takes effect with no further call. Only HALYARD_COMPARE_SWAP reads
 * `expected`. For its own atomics, the owner attaches the region as HALYARD_SELF. */
halyard_status halyard_atomic32(halyard_context context, halyard_remote remote, size_t offset,
                                halyard_operation operation, uint32_t operand, uint32_t expected,
                                uint32_t *earlier);
halyard_status halyard_atomic64(halyard_context context, halyard_remote remote, size_t offset,
                                halyard_operation operation, uint64_t operand, uint64_t expected,
                                uint64_t *earlier);

/* An update of a 64-bit word, at the same peer as the put that it follows. */
typedef struct halyard_signal {
    size_t size;
    halyard_remote remote;
    size_t offset;
    uint64_t operand;
    halyard_operation operation; /* From HALYARD_ADD to HALYARD_SWAP. */
    uint32_t reserved;
} halyard_signal;

/* Puts, then signals. Whoever sees the signal sees the bytes, and a put that fails does not signal. */
halyard_status halyard_put_signal(halyard_context context, halyard_remote remote, size_t offset,
                                  const void *source, size_t length, const halyard_signal *signal);

typedef enum halyard_comparison {
    HALYARD_EQUAL = 0,
    HALYARD_NOT_EQUAL = 1,
    HALYARD_AT_LEAST = 2, /* These two compare unsigned numbers. */
    HALYARD_AT_MOST = 3
} halyard_comparison;

/* Waits until the aligned `word`, such as a signal, compares so with `value`. It fails if `writer`
 * is lost, unless that is HALYARD_ANY_PEER. The context makes progress meanwhile, but its endpoint's
 * messages do not. */
halyard_status halyard_wait_until(halyard_context context, const uint64_t *word,
                                  halyard_comparison comparison, uint64_t value,
                                  halyard_peer writer, halyard_timeout timeout);

/* Nonblocking put, get and atomics ----------------------------------------------------------- */

/* Counts operations as their contexts complete them. Any contexts and threads may share one. */
typedef struct halyard_counter_handle *halyard_counter;

halyard_status halyard_counter_open(halyard_counter *counter);

/* Pending operations go on. No other thread may be inside a call that names the counter. */
halyard_status halyard_counter_close(halyard_counter counter);

/* How many operations have succeeded, and how many have failed. */
halyard_status halyard_counter_read(halyard_counter counter, uint64_t *done, uint64_t *failed);

/* Moves the context's operations forward until `count` have ended, well or badly. */
halyard_status halyard_counter_wait(halyard_context context, halyard_counter counter,
                                    uint64_t count, halyard_timeout timeout);

typedef enum halyard_report {
    HALYARD_REPORT_NOTHING = 0, /* The next halyard_quiet returns a failure. */
    HALYARD_REPORT_FAILURE = 1, /* A failure makes a completion. */
    HALYARD_REPORT_ALWAYS = 2   /* Success makes one too. */
} halyard_report;

/* Who hears that an operation has taken effect at its target, or failed. Null is all zeros. */
typedef struct halyard_notify {
    size_t size;
    halyard_counter counter; /* Or null. */
    void *context;           /* What the completion carries. */
    halyard_report report;
    uint32_t reserved;
} halyard_notify;

/* Start the operations above. `source`, `into` and `earlier` are Halyard's until the operation is
 * complete, except that a put of up to 4096 bytes is done with its source at once. A call that fails
 * leaves nothing pending, and notifies nobody. */
halyard_status halyard_start_put(halyard_context context, halyard_remote remote, size_t offset,
                                 const void *source, size_t length, const halyard_notify *notify);
halyard_status halyard_start_put_signal(halyard_context context, halyard_remote remote,
                                        size_t offset, const void *source, size_t length,
                                        const halyard_signal *signal, const halyard_notify *notify);
halyard_status halyard_start_get(halyard_context context, halyard_remote remote, size_t offset,
                                 void *into, size_t length, const halyard_notify *notify);
halyard_status halyard_start_atomic32(halyard_context context, halyard_remote remote, size_t offset,
                                      halyard_operation operation, uint32_t operand,
                                      uint32_t expected, uint32_t *earlier,
                                      const halyard_notify *notify);
halyard_status halyard_start_atomic64(halyard_context context, halyard_remote remote, size_t offset,
                                      halyard_operation operation, uint64_t operand,
                                      uint64_t expected, uint64_t *earlier,
                                      const halyard_notify *notify);

/* Waits for the oldest completion, gives its `peer`, `status` and `context`, and returns how the
 * operation ended. HALYARD_TIMED_OUT comes at once if nothing is pending. */
halyard_status halyard_wait_completion(halyard_context context, halyard_timeout timeout,
                                       halyard_message *completion);

/* Jobs --------------------------------------------------------------------------------------- */

/* This process's place among the ranks that `halyard run`, mpirun, mpiexec or srun started. All
 * ranks make the same all-gathers and barriers in the same order. Those sleep, and no endpoint makes
 * progress meanwhile. */
typedef struct halyard_job_handle *halyard_job;

/* Joins the job, once. With no launcher, the job is this process alone. */
halyard_status halyard_job_join(halyard_job *job, size_t *rank, size_t *ranks);

/* Gives each rank the `length` bytes of every rank, in rank order. */
halyard_status halyard_job_all_gather(halyard_job job, const void *mine, size_t length, void *all);

/* Waits until every rank has called it. */
halyard_status halyard_job_barrier(halyard_job job);

/* Says that this rank has finished. One that exits without doing so ends the whole job. No other
 * thread may be inside a call on the job. */
halyard_status halyard_job_leave(halyard_job job);

/* Prints `message`, unless it is null, and ends every rank with the exit status `code`. It returns
 * only for a bad handle. */
halyard_status halyard_job_abort(halyard_job job, int code, const char *message);

#ifdef __cplusplus
}
#endif

#endif
