/* What the host hands to kernels, and the memory that the two share.
 *
 * The library asserts the same sizes and offsets. Any change to them is a new version.
 * Nothing is included, since NVRTC has no system headers. */
#ifndef HALYARD_DEVICE_LAYOUT_H
#define HALYARD_DEVICE_LAYOUT_H

#define HALYARD_DEVICE_VERSION 1

typedef unsigned int halyard_u32;
typedef unsigned long halyard_u64;

/* The world ranks first, first + stride, ..., of which there are `size`. */
typedef struct halyard_team {
    int first, stride, size;
    int index; /* The caller's place among them, or -1. */
} halyard_team;

/* Memory of one size on every rank. Pass it to kernels by value. */
typedef struct halyard_window {
    void *local; /* This rank's part, as kernels address it. */
    halyard_u64 size;
    /* The rest is private. */
    const struct halyard_window_peer *peers;
    halyard_u32 index;
    halyard_u32 atomic_route; /* The one route that all ranks' atomics take. */
} halyard_window;

/* A communicator, as kernels see it. Pass it to them by value. */
typedef struct halyard_device_handle {
    halyard_u32 version;
    int rank, ranks;
    halyard_u32 contexts, signals, counters;
    halyard_team node, rail;
    /* The rest is private. */
    halyard_u32 queued_route; /* The one route to all that is not direct, or 0 if all is. */
    halyard_u32 scope;        /* The narrowest that holds every rank. */
    const struct halyard_window_peer *peers; /* Of window 0, which starts with the cells. */
    struct halyard_device_cell *cells; /* Signals, counters, then a barrier for each context. */
    struct halyard_device_queue *queues;
    struct halyard_device_state *state;
    struct halyard_device_fault *fault;
    /* These two mean what the queued route says: for the proxy, its rings and their length. */
    void *route_state;
    halyard_u64 route_word;
} halyard_device_handle;

/* How a call in a kernel ended. */
enum {
    HALYARD_DEVICE_OK,
    HALYARD_DEVICE_TIMED_OUT,
    HALYARD_DEVICE_ABORTED,
    HALYARD_DEVICE_PEER_LOST,
    HALYARD_DEVICE_INVALID, /* A rank, index, range or alignment is wrong, or the version. */
    HALYARD_DEVICE_NO_ROUTE, /* The kernel was compiled without the route to that rank. */
    HALYARD_DEVICE_FAILED /* The route could not carry out an operation. */
};

/* How a rank is reached. Each is also a bit in a mask of routes. */
enum { HALYARD_ROUTE_DIRECT = 1, HALYARD_ROUTE_PROXY = 2, HALYARD_ROUTE_MLX5 = 4 };

/* What a failed call was waiting for, or could not use. */
enum {
    HALYARD_DEVICE_SIGNAL,
    HALYARD_DEVICE_ADDRESS,
    HALYARD_DEVICE_COUNTER,
    HALYARD_DEVICE_BARRIER,
    HALYARD_DEVICE_ROOM,
    HALYARD_DEVICE_COMPLETION,
    HALYARD_DEVICE_CONDITION,
    HALYARD_DEVICE_CONTEXT
};

/* The first call that failed on a rank. */
typedef struct halyard_device_fault {
    halyard_u32 status, subject;
    int rank;
    int peer; /* The rank that was awaited or addressed, or -1. */
    halyard_u32 context, window;
    halyard_u64 index; /* Of the signal or counter, or the offset in the window. */
    halyard_u64 expected, seen;
} halyard_device_fault;

/* Everything below is private. */

struct halyard_window_peer {
    char *mapped; /* Null, unless the route is direct. */
    halyard_u64 route;
};

/* A signal's value is the sum of two words, because a GPU's atomics are not atomic with those of a
 * host thread or a NIC. */
struct halyard_device_cell {
    halyard_u64 direct, queued;
    halyard_u64 shadow, padding;
};

/* In GPU memory, where any number of threads can poll it. A word for each rank follows, which is
 * nonzero once that rank is lost. */
struct halyard_device_state {
    halyard_u64 timeout_ns;
    halyard_u32 aborted, faulted;
};

/* How far the proxy has come in a ring, as counts of slots. */
struct halyard_device_progress {
    halyard_u64 consumed;  /* These may be overwritten. */
    halyard_u64 released;  /* Their sources may be overwritten. */
    halyard_u64 completed; /* They have taken effect, or failed. */
    halyard_u64 failure;   /* Zero, or a status, with the rank from bit 32. */
};

#define HALYARD_DEVICE_FETCHES 120

/* A context's side of its ring, and the words that receive fetched values. It is in window 0. */
struct halyard_device_queue {
    halyard_u64 reserved, padding[7];
    struct halyard_device_progress seen;
    halyard_u32 polling, next_fetch, more_padding[6];
    struct halyard_device_fetch {
        halyard_u64 value, taken;
    } fetches[HALYARD_DEVICE_FETCHES];
};

/* In host memory. The slots follow it, and then the next context's ring. */
struct halyard_device_ring {
    struct halyard_device_progress progress;
    halyard_u64 padding[12];
};

/* From bit 0, the header holds: lap 1, more 1, command 4, window 6, rank 16, offset 36. */
struct halyard_device_slot {
    halyard_u64 header, value;
};

#ifdef __cplusplus
#define HALYARD_ASSERT_SIZE(type, size) static_assert(sizeof(struct type) == size, #type)
#else
#define HALYARD_ASSERT_SIZE(type, size) _Static_assert(sizeof(struct type) == size, #type)
#endif
HALYARD_ASSERT_SIZE(halyard_team, 16);
HALYARD_ASSERT_SIZE(halyard_window, 32);
HALYARD_ASSERT_SIZE(halyard_device_handle, 120);
HALYARD_ASSERT_SIZE(halyard_device_fault, 48);
HALYARD_ASSERT_SIZE(halyard_window_peer, 16);
HALYARD_ASSERT_SIZE(halyard_device_cell, 32);
HALYARD_ASSERT_SIZE(halyard_device_state, 16);
HALYARD_ASSERT_SIZE(halyard_device_queue, 2048);
HALYARD_ASSERT_SIZE(halyard_device_ring, 128);
#undef HALYARD_ASSERT_SIZE

#if defined __cplusplus && !defined __CUDACC_RTC__
static_assert(__builtin_offsetof(halyard_device_handle, queued_route) == 56, "handle");
static_assert(__builtin_offsetof(halyard_device_handle, route_state) == 104, "handle");
static_assert(__builtin_offsetof(halyard_device_queue, seen) == 64, "queue");
static_assert(__builtin_offsetof(halyard_device_queue, fetches) == 128, "queue");
#endif

#endif
