/* A ConnectX adapter in software, behind the symbols of libibverbs and libmlx5.
 *
 * It shares no table with Halyard: every offset comes from the vendor's headers. What firmware
 * would refuse, it refuses. What would corrupt memory or hang an adapter, it aborts on. */
#ifndef CONNECTX_MODEL_H
#define CONNECTX_MODEL_H

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/mlx5dv.h>

#include "gpunetio/host/mlx5_ifc.h"
#include "gpunetio/host/mlx5_prm.h"
#include "kernel-constants.h"

#pragma GCC visibility push(hidden)

enum { MAX_DEVICES = 4, MAX_OBJECTS = 1 << 14, MAX_READS_LOG = 4, MAX_DC_SEGMENTS = 16 };

/* Switches, from the variable CONNECTX ("roce,devices=2") and from `connectx_set`. */
#define OPTIONS(X)                                                                                 \
    X(devices)          /* How many adapters there are. */                                         \
    X(roce)             /* The link is Ethernet. */                                                \
    X(big_endian)       /* 8-byte atomics answer in big-endian order, as 4-byte ones always do. */ \
    X(late)             /* What the adapter writes shows only after a DUMP, or so many ms. */      \
    X(delay_us)         /* Before each batch of requests. */                                       \
    X(pause)            /* Nothing is executed while this is set. */                               \
    X(discard)          /* Requests complete with no effect. */                                    \
    X(deaf)             /* So many queue pairs, the first to be rung, never hear a doorbell. */    \
    X(fail_request)     /* Counts down; the request that reaches 0 runs out of retries. */         \
    X(fail_call)        /* Counts down; the call that reaches 0 makes no object. */                \
    X(memlock)          /* The most bytes that may be pinned, unless it is 0. */                   \
    X(trace)            /* Each request's meaning goes to standard output. */                      \
    X(no_devx) X(no_dedicated_uar) X(no_blueflame_uar) X(no_shared_uar) X(no_dmabuf)               \
    X(no_peermem) X(no_dc) X(no_compact_av) X(no_masked_atomics)                                   \
    X(no_uar_mapping)   /* CUDA refuses to map a UAR. */

/* Totals, for `connectx_get`. */
#define COUNTS(X) X(requests) X(completions) X(doorbells) X(dumps) X(dc_requests) X(gpu_queues) X(objects)

#define FIELD(name) _Atomic long name;
extern struct switches { OPTIONS(FIELD) COUNTS(FIELD) } model;
#undef FIELD

_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define REQUIRE(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))

/* Whether the countdown has just reached zero. */
bool strikes(_Atomic long *countdown);

/* Memory of this process, on the host or on a GPU. */
struct memory {
    char *base;
    size_t size;
    void *cuda_context; /* Null for the host. */
};
struct memory memory_at(void *base, size_t size);
void memory_read(const struct memory *memory, size_t offset, void *into, size_t size);
void memory_write(const struct memory *memory, size_t offset, const void *from, size_t size);
/* Pins the page for good, so that CUDA refuses whoever tries next. It needs GPU memory in use. */
void memory_occupy(void *page);
/* A write that the `late` switch holds back. These two need `keys_lock`. */
void memory_deliver(const struct memory *memory, size_t offset, const void *from, size_t size);
void memory_settle(bool all);

enum kind { PD = 1, MR, AH, PLAIN_CQ, SRQ, DCT, UMEM, UAR, CQ, QP };

/* What every object starts with. An object cannot go while others use it. */
struct object {
    enum kind kind;
    uint32_t number;
    struct ibv_context *context;
    int users;
    struct object *uses[6];
};

struct pd { struct object object; struct ibv_pd verbs; };
struct ah { struct object object; struct ibv_ah verbs; struct mlx5_wqe_av vector; };
struct plain_cq { struct object object; struct ibv_cq verbs; };
struct srq { struct object object; struct ibv_srq verbs; };
struct umem { struct object object; struct mlx5dv_devx_umem devx; struct memory memory; bool mapped; };
struct uar { struct object object; struct mlx5dv_devx_uar devx; int sharers; };
struct cq { struct object object; struct memory entry; bool taken; };

struct mr {
    struct object object;
    struct ibv_mr verbs;
    struct memory memory;
    uint64_t address;
    unsigned access;
};

/* What answers requests: a DCT, or half of an RC queue pair. */
struct responder {
    _Atomic int state;
    unsigned access;
    bool masked_atomics;
    struct object *pd;
};

static inline int move_to(struct responder *responder, int state) {
    responder->state = state;
    return 0;
}

struct dct { struct object object; struct ibv_qp verbs; struct responder responder; uint64_t key; };

struct qp {
    struct object object;
    struct responder responder;
    bool is_dci, is_deaf, was_rung;
    struct memory work, record;
    struct uar *uar;
    struct cq *cq;
    uint32_t depth, peer_lid, peer_number;
    /* Counts of blocks: those announced by a doorbell, executed, and covered by a completion. */
    uint64_t announced, executed, reported;
};

#define OWNER(type, member, pointer) ((struct type *)((char *)(pointer) - offsetof(struct type, member)))

/* The table of objects changes under both locks, and may be read under either. The thread that
 * executes requests holds `queues_lock` while it waits for other processes, whose answers need
 * only their `keys_lock`. */
extern pthread_mutex_t queues_lock, keys_lock;
extern _Atomic int callers;
void enter(void);
void leave(void);

/* A new object, not yet in the table; or null, with `errno` set, when `fail_call` strikes. */
void *object_new(enum kind kind, size_t size, struct ibv_context *context);
/* Whether `memlock` leaves room for so many more bytes. */
bool may_pin(size_t size);
void object_use(struct object *user, struct object *used);
void object_add(struct object *object);
void object_destroy(struct object *object);
void *object_find(enum kind kind, uint32_t number);
/* The next object after `*cursor`, which starts at 0. */
struct object *object_next(int *cursor);

uint32_t lid_of(struct ibv_context *context);
/* The port that an Ethernet path leads to, or 0 if the path is malformed. */
uint32_t lid_behind(const uint8_t gid[16], const uint8_t mac[6], unsigned source_index, unsigned udp_port,
                    unsigned hop_limit);

/* A request on the wire. A write's bytes follow it. */
struct packet {
    enum { WRITE, READ, ADD, SWAP, ACKNOWLEDGE } operation;
    uint32_t from_lid, from_number, to_lid, to_number;
    bool is_dc, is_masked;
    uint32_t key, length;
    uint64_t dc_key, address;
    /* An add has `value` and, in `mask`, its fields' top bits. */
    uint64_t value, mask, compare, compare_mask;
};

/* Claims a place among the processes that share CONNECTX_FABRIC, and returns it. Without that
 * variable the process is alone. */
uint32_t fabric_join(void);
/* Sends `data` for a write, and fills it for the others. It returns a syndrome or 0; that of a
 * write may come only from a later call, or from `fabric_drain`. */
int fabric_request(const struct packet *packet, void *data);
int fabric_drain(void);
/* Executes a packet in this process. */
int respond(const struct packet *packet, void *data);
/* The region that lets `pd` reach those bytes, or null. It needs either lock. */
struct mr *region_for(uint32_t key, const struct object *pd, uint64_t address, size_t length, unsigned access);

/* Executes the request that starts at `segments`, and returns a syndrome or 0. */
int execute(struct qp *qp, const char *segments, unsigned count);
void start_thread(void *(*body)(void *), void *argument);
void *run_queues(void *unused);

#pragma GCC visibility pop

/* For tests, which find them with dlsym. */
void connectx_set(const char *name, long value);
long connectx_get(const char *name);

#endif
