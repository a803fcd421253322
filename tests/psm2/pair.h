/* Two connected PSM2 processes, made by a fork. They exchange their ids over a socket. */
#pragma once
#define _GNU_SOURCE

#include <poll.h>
#include <psm2.h>
#include <psm2_am.h>
#include <psm2_mq.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define SECOND 1000000000LL
#define ALL_BITS (~0ULL)

#define MUST(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))
#define OK(call) MUST((call) == PSM2_OK)

static int rank, partner_socket;
static pid_t child;
static psm2_uuid_t job;
static psm2_ep_t ep;
static psm2_mq_t mq;
/* By rank. */
static psm2_epid_t ids[2];
static psm2_epaddr_t peers[2];

static inline void give_up(const char *file, int line, const char *what) {
    fprintf(stderr, "rank %d, %s:%d: failed: %s\n", rank, file, line, what);
    _exit(1);
}

/* Returns the other rank's word. With an open endpoint, it makes progress meanwhile. */
static inline uint64_t swap(uint64_t word) {
    MUST(write(partner_socket, &word, sizeof word) == sizeof word);
    while (ep && poll(&(struct pollfd){partner_socket, POLLIN, 0}, 1, 0) == 0)
        if (psm2_poll(ep) != PSM2_OK)
            sched_yield();
    MUST(read(partner_socket, &word, sizeof word) == sizeof word);
    return word;
}

static inline void fork_ranks(void) {
    int sockets[2];
    psm2_uuid_generate(job);
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0 && (child = fork()) >= 0);
    rank = child == 0;
    partner_socket = sockets[rank];
    close(sockets[!rank]);
    if (rank == 1)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
}

static inline void open_endpoint(void) {
    struct psm2_ep_open_opts options;
    OK(psm2_init(&(int){PSM2_VERNO_MAJOR}, &(int){PSM2_VERNO_MINOR}));
    OK(psm2_ep_open_opts_get_defaults(&options));
    options.affinity = PSM2_EP_OPEN_AFFINITY_SKIP;
    OK(psm2_ep_open(job, &options, &ep, &ids[rank]));
    OK(psm2_mq_init(ep, PSM2_MQ_ORDERMASK_ALL, NULL, 0, &mq));
    ids[!rank] = swap(ids[rank]);
}

static inline void connect_ranks(void) {
    psm2_error_t errors[2];
    OK(psm2_ep_connect(ep, 2, ids, NULL, errors, peers, 120 * SECOND));
    swap(0);
}

static inline void start_pair(void) {
    fork_ranks();
    open_endpoint();
    connect_ranks();
}

/* Closes, and gives the exit status. Rank 0's covers rank 1's. */
static inline int end_pair(void) {
    int status = 0;
    swap(0);
    OK(psm2_mq_finalize(mq));
    OK(psm2_ep_close(ep, PSM2_EP_CLOSE_GRACEFUL, 60 * SECOND));
    OK(psm2_finalize());
    MUST(rank == 1 || waitpid(child, &status, 0) == child);
    return status != 0;
}
