/* What the direct tests of the provider share. Each test runs in a process of its own. */
#pragma once
#define _GNU_SOURCE

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define CONTEXT(number) ((void *)(uintptr_t)(number))

#define EQUAL(value, wanted) \
    expect((long long)(value), (long long)(wanted), #value, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), true)
#define OK(call) EQUAL(call, 0)
/* For a call that may ask to be repeated. */
#define PERSIST(call)                             \
    do {                                          \
        ssize_t result;                           \
        while ((result = (call)) == -FI_EAGAIN)   \
            progress();                           \
        expect(result, 0, #call, __FILE__, __LINE__); \
    } while (0)

#define TEST(name)                                               \
    static void name(void);                                      \
    __attribute__((constructor)) static void enter_##name(void) { \
        enter_test(#name, name);                                 \
    }                                                            \
    static void name(void)

void enter_test(const char *name, void (*run)(void));
void expect(long long value, long long wanted, const char *text, const char *file, int line);

/* A test may change the hints before it opens anything. */
extern struct fi_info *hints, *info;
extern struct fid_fabric *fabric;
extern struct fid_domain *domain;
extern struct fid_av *av;

struct side {
    struct fid_ep *ep;
    struct fid_cq *cq;
    fi_addr_t address;
};

/* The two endpoints of `open_pair`. */
extern struct side left, right;

void open_domain(void);
struct fid_cq *open_queue(enum fi_cq_format format);
/* An endpoint that is in the address vector, and has yet to get queues and be enabled. */
struct side prepare_side(void);
/* Binds a new queue for both directions, with `flags` as well, and enables the endpoint. */
void enable_side(struct side *side, uint64_t flags);
struct side open_side(void);
void open_pair(void);
void close_side(struct side *side);

/* Forks into `ranks` processes, each with `left` open and rank r at address r. Returns the rank. */
int start_ranks(int ranks);
/* Waits for every rank, and makes no call of libfabric meanwhile. */
void meet(void);
pid_t process_of(int rank);
/* Ends the other ranks' processes, and has rank 0 check that they did well. */
void finish_ranks(void);

/* Drives the queues of `left` and `right`, and takes no entry. */
void progress(void);
struct fi_cq_tagged_entry success(struct fid_cq *cq);
struct fi_cq_err_entry failure(struct fid_cq *cq, int error);
void expect_silence(struct fid_cq *cq);

unsigned char *numbered(size_t length, unsigned seed);
bool is_numbered(const void *bytes, size_t length, unsigned seed);
