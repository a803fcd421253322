/* What Halyard's library does where the real one hangs, aborts or needs an adapter. The argument
 * names the case. */
#include "pair.h"

#include <pthread.h>
#include <sys/mman.h>

enum { LARGE = 1 << 20 };

static char outgoing[LARGE], incoming[LARGE];
static int handled, completed;

static psm2_error_t connect_to_other(int64_t timeout) {
    psm2_error_t each, all = psm2_ep_connect(ep, 1, &ids[!rank], NULL, &each, &peers[!rank], timeout);
    MUST(each == all && !peers[!rank] == (all != PSM2_OK));
    return all;
}

static void exchange(psm2_mq_t queue, psm2_epaddr_t peer, uint64_t tag, uint32_t length) {
    psm2_mq_req_t requests[2];
    psm2_mq_status2_t status;
    char *out = malloc(length), *in = malloc(length);
    memset(out, tag, length);
    OK(psm2_mq_irecv(queue, tag, ALL_BITS, 0, in, length, NULL, &requests[0]));
    OK(psm2_mq_isend(queue, peer, 0, tag, out, length, NULL, &requests[1]));
    OK(psm2_mq_wait2(&requests[0], &status));
    OK(psm2_mq_wait(&requests[1], NULL));
    MUST(status.msg_peer == peer && status.nbytes == length && !memcmp(in, out, length));
    free(out);
    free(in);
}

static void signal_child(int signal) {
    MUST(kill(child, signal) == 0 && waitid(P_PID, child, &(siginfo_t){0}, WSTOPPED | WEXITED) == 0);
}

static void count(void *counter) {
    __atomic_fetch_add((int *)counter, 1, __ATOMIC_SEQ_CST);
}

static int count_in_order(psm2_am_token_t token, psm2_amarg_t *words, int number, void *bytes, uint32_t length) {
    MUST(token && number == 1 && words->u64 == (uint64_t)handled && !memcmp(bytes, outgoing, length));
    count(&handled);
    return 0;
}

static void send_active(uint64_t number, size_t length) {
    OK(psm2_am_request_short(peers[!rank], 0, &(psm2_amarg_t){.u64 = number}, 1, outgoing, length, 0,
                             count, &completed));
}

static int wrong_job(void) {
    fork_ranks();
    job[15] ^= rank;
    open_endpoint();
    MUST(connect_to_other(0) == PSM2_EPID_INVALID_UUID_KEY);
    return end_pair();
}

static int timeouts(void) {
    psm2_error_t error;
    psm2_mq_req_t request;
    fork_ranks();
    open_endpoint();
    if (rank == 0) {
        signal_child(SIGSTOP);
        MUST(connect_to_other(SECOND / 20) == PSM2_TIMEOUT);
        kill(child, SIGCONT);
        OK(connect_to_other(0));
        signal_child(SIGSTOP);
        for (int at = 0; at < 2000; at++)
            OK(psm2_mq_isend(mq, peers[1], 0, 0, outgoing, 8000, NULL, &request));
        MUST(psm2_ep_disconnect(ep, 1, &peers[1], NULL, &error, SECOND / 20) == PSM2_TIMEOUT);
        MUST(error == PSM2_TIMEOUT && peers[1]);
        MUST(psm2_ep_close(ep, PSM2_EP_CLOSE_GRACEFUL, SECOND / 20) == PSM2_EP_CLOSE_TIMEOUT);
        MUST(psm2_ep_close(ep, PSM2_EP_CLOSE_FORCE, 0) == PSM2_EP_WAS_CLOSED);
        signal_child(SIGKILL);
        return 0;
    }
    return pause();
}

static int reconnection(void) {
    psm2_error_t error;
    psm2_epconn_t found;
    start_pair();
    for (int mode = 0; mode < 2; mode++) {
        if (rank == 0) {
            OK(psm2_ep_disconnect2(ep, 1, &peers[1], NULL, &error, mode, 0));
            MUST(!peers[1] && psm2_ep_epid_lookup2(ep, ids[1], &found) == PSM2_EPID_UNKNOWN);
            OK(connect_to_other(0));
        }
        exchange(mq, peers[!rank], mode, LARGE);
    }
    return end_pair();
}

/* Rank 1 connects, sends and closes before rank 0 makes a call. */
static int early_close(void) {
    psm2_mq_req_t request;
    fork_ranks();
    open_endpoint();
    MUST(rank == 1 || waitpid(child, NULL, 0) == child);
    OK(connect_to_other(0));
    if (rank == 1)
        return psm2_mq_send(mq, peers[0], 0, 0, "parting", 8) || psm2_finalize();
    OK(psm2_mq_irecv(mq, 0, 0, 0, incoming, 8, NULL, &request));
    OK(psm2_mq_wait(&request, NULL));
    return strcmp(incoming, "parting") || psm2_finalize();
}

static int death(void) {
    psm2_mq_req_t requests[3];
    psm2_mq_status_t status;
    psm2_mq_tag_t any = {0};
    start_pair();
    if (rank == 1)
        return pause();
    signal_child(SIGSTOP);
    OK(psm2_mq_isend(mq, peers[1], 0, 0, outgoing, LARGE, NULL, &requests[0]));
    for (int at = 1; at < 3; at++)
        OK(psm2_mq_irecv2(mq, peers[1], &any, &any, 0, incoming, 8, NULL, &requests[at]));
    send_active(0, 0);
    signal_child(SIGKILL);
    for (int at = 0; at < 2; at++) {
        MUST(psm2_mq_wait(&requests[at], &status) == PSM2_EPID_NETWORK_ERROR);
        MUST(status.error_code == PSM2_EPID_NETWORK_ERROR && !requests[at]);
    }
    OK(psm2_mq_cancel(&requests[2]));
    OK(psm2_mq_wait(&requests[2], NULL));
    while (!completed)
        psm2_poll(ep);
    MUST(psm2_mq_iprobe2(mq, peers[1], &any, &any, NULL) == PSM2_EPID_NETWORK_ERROR);
    puts("passed");
    OK(psm2_error_register_handler(ep, PSM2_ERRHANDLER_PSM_HANDLER));
    psm2_mq_send(mq, peers[1], 0, 0, outgoing, 8);
    return 0;
}

static int several_endpoints(void) {
    start_pair();
    psm2_ep_t second;
    psm2_mq_t queue;
    psm2_epid_t id;
    psm2_epaddr_t peer;
    psm2_epinfo_t all[3];
    psm2_error_t error;
    int open = 3;
    OK(psm2_ep_open(job, NULL, &second, &id));
    OK(psm2_mq_init(second, 0, NULL, 0, &queue));
    OK(psm2_ep_query(&open, all));
    MUST(open == 2 && all[1].epid == id && id != ids[rank]);
    OK(psm2_ep_connect(second, 1, &(psm2_epid_t){swap(id)}, NULL, &error, &peer, 0));
    OK(psm2_mq_send(mq, peers[!rank], 0, 1, "not for the second", 19));
    exchange(queue, peer, 1, LARGE);
    swap(0);
    OK(psm2_ep_close(second, PSM2_EP_CLOSE_GRACEFUL, 0));
    exchange(mq, peers[!rank], 2, LARGE);
    OK(psm2_mq_iprobe(mq, 1, ALL_BITS, NULL));
    return end_pair();
}

static void *exchange_often(void *tag) {
    for (int lap = 0; lap < 300; lap++)
        exchange(mq, peers[!rank], (uintptr_t)tag, lap % 10 ? 1 + lap : 100000);
    return NULL;
}

static int threads(void) {
    pthread_t others[3];
    start_pair();
    for (long at = 0; at < COUNT(others); at++)
        MUST(pthread_create(&others[at], NULL, exchange_often, (void *)(at + 1)) == 0);
    exchange_often(NULL);
    for (int at = 0; at < COUNT(others); at++)
        pthread_join(others[at], NULL);
    return end_pair();
}

/* Both ranks send far more than the way holds, before either has a handler. */
static int active_flood(void) {
    enum { MESSAGES = 600 };
    struct psm2_am_parameters limits;
    memset(outgoing, 3, LARGE);
    start_pair();
    OK(psm2_am_get_parameters(ep, &limits, sizeof limits, &(size_t){0}));
    for (int at = 0; at < MESSAGES; at++)
        send_active(at, at % 3 ? (size_t)at : limits.max_request_short);
    swap(0);
    MUST(completed == 0);
    swap(0);
    OK(psm2_am_register_handlers(ep, (psm2_am_handler_fn_t[]){count_in_order}, 1, &(int){0}));
    while (handled < MESSAGES || completed < MESSAGES)
        psm2_poll(ep);
    return end_pair();
}

/* Rank 1 makes no call while rank 0 needs it for a long send and an active message. */
static int receive_thread(void) {
    psm2_mq_req_t request;
    setenv("PSM2_RCVTHREAD", "1", 1);
    start_pair();
    OK(psm2_am_register_handlers(ep, (psm2_am_handler_fn_t[]){count_in_order}, 1, &(int){0}));
    if (rank == 0) {
        OK(psm2_mq_send(mq, peers[1], 0, 0, outgoing, LARGE));
        send_active(0, 8);
    } else {
        OK(psm2_mq_irecv(mq, 0, 0, 0, incoming, LARGE, NULL, &request));
    }
    while (!__atomic_load_n(rank ? &handled : &completed, __ATOMIC_SEQ_CST))
        usleep(1000);
    return end_pair();
}

static int counters_and_queries(void) {
    psm2_mq_stats_t counters;
    psm2_mq_req_t request;
    uint32_t value;
    char name[8];
    setenv("PSM2_MQ_RNDV_SHM_THRESH", "1000", 1);
    start_pair();
    OK(psm2_mq_send(mq, peers[!rank], 0, 1, outgoing, 1000));
    exchange(mq, peers[!rank], 2, 1001);
    OK(psm2_mq_irecv(mq, 1, ALL_BITS, 0, incoming, LARGE, NULL, &request));
    OK(psm2_mq_test(&request, NULL));
    psm2_mq_get_stats(mq, &counters);
    MUST(counters.tx_eager_num == 1 && counters.tx_eager_bytes == 1000 && counters.tx_shm_num == 2);
    MUST(counters.tx_rndv_num == 1 && counters.tx_rndv_bytes == 1001 && counters.rx_shm_num == 2);
    MUST(counters.rx_sys_num >= 1 && counters.rx_sys_bytes + counters.rx_user_bytes == 2001);
    psm2_info_query_arg_t arguments[3] = {{.mq = mq}, {.epaddr = peers[!rank]}, {.length = sizeof name}};
    MUST(!psm2_info_query(PSM2_INFO_QUERY_DEVICE_NAME, name, 3, arguments) && !strcmp(name, "shm"));
    arguments[2].mstq = PSM2_INFO_QUERY_THRESH_AMSH_START;
    MUST(!psm2_info_query(PSM2_INFO_QUERY_THRESH, &value, 3, arguments) && value == 1000);
    MUST(psm2_epid_nid(ids[0]) == psm2_epid_nid(ids[1]));
    MUST(psm2_epid_context(ids[0]) != psm2_epid_context(ids[1]));
    OK(psm2_mq_send(mq, peers[rank], 0, 3, outgoing, LARGE));
    return end_pair();
}

static int misuse(void) {
    psm2_mq_req_t request, copy;
    start_pair();
    OK(psm2_mq_isend(mq, peers[!rank], 0, 0, outgoing, 8, NULL, &request));
    copy = request;
    OK(psm2_mq_wait(&request, NULL));
    psm2_error_t results[] = {
        psm2_mq_wait(&copy, NULL),
        psm2_mq_req_free(mq, copy),
        psm2_mq_imrecv(mq, 0, incoming, 8, NULL, &copy),
        psm2_mq_send(mq, NULL, 0, 0, outgoing, 8),
        psm2_mq_send(NULL, peers[0], 0, 0, outgoing, 8),
        psm2_mq_isend(mq, peers[0], 0, 0, outgoing, 8, NULL, NULL),
        psm2_mq_irecv2(mq, NULL, NULL, NULL, 0, incoming, 8, NULL, &request),
        psm2_am_request_short(peers[0], 256, NULL, 0, NULL, 0, 0, NULL, NULL),
        psm2_am_request_short(peers[0], 0, NULL, -1, NULL, 0, 0, NULL, NULL),
        psm2_am_request_short(peers[0], 0, NULL, 0, outgoing, LARGE, 0, NULL, NULL),
        psm2_ep_connect(ep, 1, NULL, NULL, NULL, NULL, 0),
        psm2_poll(NULL),
    };
    for (int at = 0; at < COUNT(results); at++)
        MUST(results[at] == PSM2_PARAM_ERR);
    for (int at = 0; at <= 256; at++)
        MUST(psm2_am_register_handlers(ep, (psm2_am_handler_fn_t[]){count_in_order}, 1, &(int){0}) ==
             (at < 256 ? PSM2_OK : PSM2_EP_NO_RESOURCES));
    return end_pair();
}

static psm2_mq_req_t *guarded;

/* Holds up the first store to `guarded`, as the scheduler might. */
static void dawdle(int signal) {
    (void)signal;
    poll(NULL, 0, 200);
    mprotect(guarded, sizeof *guarded, PROT_READ | PROT_WRITE);
}

/* Ends two requests. The context of each is the place that was given for it. */
static void *reap(void *unused) {
    psm2_mq_req_t request;
    psm2_mq_status_t status;
    for (int reaped = 0; reaped < 2; reaped++) {
        while (psm2_mq_ipeek(mq, &request, &status) != PSM2_OK)
            sched_yield();
        MUST(*(psm2_mq_req_t *)status.context == request);
        OK(psm2_mq_test(&request, NULL));
    }
    return unused;
}

static int handover(void) {
    psm2_mq_req_t receive;
    pthread_t reaper;
    start_pair();
    guarded = mmap(NULL, sizeof *guarded, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(guarded != MAP_FAILED && sysv_signal(SIGSEGV, dawdle) != SIG_ERR);
    OK(psm2_mq_irecv(mq, 1, ALL_BITS, 0, incoming, 8, &receive, &receive));
    swap(0);
    MUST(pthread_create(&reaper, NULL, reap, NULL) == 0);
    OK(psm2_mq_isend(mq, peers[!rank], PSM2_MQ_FLAG_SENDSYNC, 1, outgoing, 8, guarded, guarded));
    MUST(pthread_join(reaper, NULL) == 0);
    return end_pair();
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    struct {
        const char *name;
        int (*run)(void);
    } cases[] = {
        CASE(wrong_job), CASE(timeouts),     CASE(reconnection),   CASE(early_close),
        CASE(death),     CASE(threads),      CASE(active_flood),   CASE(several_endpoints),
        CASE(misuse),    CASE(receive_thread), CASE(counters_and_queries), CASE(handover),
    };
    for (int at = 0; argc == 2 && at < COUNT(cases); at++)
        if (!strcmp(argv[1], cases[at].name))
            return cases[at].run();
    return 2;
}
