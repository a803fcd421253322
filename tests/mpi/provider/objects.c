/* What the provider offers, and its objects: their binding, sharing, waiting and closing. */
#include "rig.h"

#include <poll.h>
#include <pthread.h>

/* Whether the provider answers the hints after `change`. */
#define OFFERS(change)                                                            \
    ({                                                                            \
        struct fi_info *asked = fi_dupinfo(hints), *answer = NULL;                \
        asked->change;                                                            \
        int result = fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, asked, &answer); \
        fi_freeinfo(asked);                                                       \
        fi_freeinfo(answer);                                                      \
        result == 0;                                                              \
    })

TEST(what_does_not_work_is_not_offered) {
    CHECK(OFFERS(ep_attr->type = FI_EP_RDM) && OFFERS(tx_attr->msg_order = FI_ORDER_SAS));
    CHECK(!OFFERS(ep_attr->type = FI_EP_MSG) && !OFFERS(ep_attr->type = FI_EP_DGRAM));
    CHECK(!OFFERS(caps |= FI_RMA_EVENT) && !OFFERS(caps |= FI_TRIGGER));
    CHECK(!OFFERS(caps |= FI_FENCE) && !OFFERS(caps |= FI_COLLECTIVE));
    CHECK(!OFFERS(caps |= FI_NAMED_RX_CTX) && !OFFERS(domain_attr->max_ep_tx_ctx = 2));
    CHECK(!OFFERS(tx_attr->msg_order = FI_ORDER_SAW) && !OFFERS(tx_attr->inject_size = 4097));
    CHECK(!OFFERS(domain_attr->data_progress = FI_PROGRESS_AUTO));
    CHECK(!OFFERS(domain_attr->cq_data_size = 8) && !OFFERS(addr_format = FI_SOCKADDR_IN));
}

TEST(answer_has_what_was_asked_for_and_demands_nothing) {
    hints->caps = FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ENDPOINT;
    open_domain();
    EQUAL(info->caps, FI_TAGGED | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM);
    CHECK(!info->next && info->mode == 0 && info->domain_attr->mr_mode == 0);
    EQUAL(info->domain_attr->threading, FI_THREAD_SAFE);
    CHECK(strstr(fi_tostr(info, FI_TYPE_INFO), "prov_name: halyard"));
}

TEST(endpoint_refuses_transfers_until_it_is_bound_and_enabled) {
    struct fid_ep *bare;
    left = prepare_side();
    OK(fi_endpoint(domain, info, &bare, NULL));
    EQUAL(fi_enable(bare), -FI_ENOAV);
    OK(fi_close(&bare->fid));
    EQUAL(fi_enable(left.ep), -FI_ENOCQ);
    EQUAL(fi_tinject(left.ep, NULL, 0, left.address, 0), -FI_EOPBADSTATE);
    EQUAL(fi_set_ops(&left.ep->fid, "anything", 0, NULL, NULL), -FI_ENOSYS);
    enable_side(&left, 0);
    EQUAL(fi_ep_bind(left.ep, &left.cq->fid, FI_RECV), -FI_EOPBADSTATE);
    EQUAL(fi_tinject(left.ep, NULL, 0, left.address + 1, 0), -FI_EINVAL);
    EQUAL(fi_tinject(left.ep, "", info->tx_attr->inject_size + 1, left.address, 0), -FI_EMSGSIZE);
    size_t too_many = info->tx_attr->iov_limit + 1;
    EQUAL(fi_tsendv(left.ep, (struct iovec[99]){{0}}, NULL, too_many, left.address, 0, NULL), -FI_EINVAL);
    EQUAL(fi_tsendmsg(left.ep, &(struct fi_msg_tagged){0}, FI_FENCE), -FI_EBADFLAGS);
}

TEST(addresses_are_inserted_looked_up_and_removed) {
    char names[2][64] = {0}, found[64];
    size_t length = 0;
    int errors[2];
    fi_addr_t addresses[2];
    open_pair();
    EQUAL(fi_getname(&right.ep->fid, NULL, &length), -FI_ETOOSMALL);
    CHECK(length <= sizeof found);
    OK(fi_getname(&right.ep->fid, names, &length));
    OK(fi_av_lookup(av, right.address, found, &length));
    OK(memcmp(found, names, length));
    OK(fi_av_remove(av, &right.address, 1, 0));
    EQUAL(fi_tinject(left.ep, NULL, 0, right.address, 0), -FI_EINVAL);
    /* The second name is all zeros. */
    EQUAL(fi_av_insert(av, names, 2, addresses, FI_SYNC_ERR, errors), 1);
    CHECK(addresses[0] == right.address && errors[0] == 0);
    CHECK(addresses[1] == FI_ADDR_NOTAVAIL && errors[1] == FI_EINVAL);
    OK(fi_trecv(right.ep, NULL, 0, NULL, left.address, 5, 0, CONTEXT(1)));
    PERSIST(fi_tinject(left.ep, NULL, 0, right.address, 5));
    EQUAL(success(right.cq).op_context, 1);
}

TEST(sender_that_was_inserted_twice_keeps_the_address_that_is_left) {
    char name[64];
    fi_addr_t second, source;
    open_pair();
    OK(fi_getname(&left.ep->fid, name, &(size_t){sizeof name}));
    EQUAL(fi_av_insert(av, name, 1, &second, 0, NULL), 1);
    OK(fi_av_remove(av, &second, 1, 0));
    OK(fi_trecv(right.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    PERSIST(fi_tinject(left.ep, NULL, 0, right.address, 0));
    while (fi_cq_readfrom(right.cq, &(struct fi_cq_tagged_entry){0}, 1, &source) == -FI_EAGAIN)
        progress();
    EQUAL(source, left.address);
}

TEST(each_format_fills_its_own_entry_and_no_more) {
    static const size_t sizes[] = {
        [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
        [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
        [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
    };
    for (size_t format = FI_CQ_FORMAT_CONTEXT; format < LENGTH(sizes); format++) {
        left = prepare_side();
        left.cq = open_queue(format);
        struct fid_cq *inbound = open_queue(format);
        OK(fi_ep_bind(left.ep, &left.cq->fid, FI_TRANSMIT));
        OK(fi_ep_bind(left.ep, &inbound->fid, FI_RECV));
        OK(fi_enable(left.ep));
        char text[4];
        OK(fi_trecv(left.ep, text, 4, NULL, FI_ADDR_UNSPEC, 7, 0, CONTEXT(1)));
        OK(fi_tsenddata(left.ep, "abc", 3, NULL, 9, left.address, 7, CONTEXT(2)));
        struct fi_cq_tagged_entry entry = success(inbound), wanted = {0};
        uint64_t flags = FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA;
        memcpy(&wanted, &(struct fi_cq_tagged_entry){CONTEXT(1), flags, 3, 0, 9, 7}, sizes[format]);
        OK(memcmp(&entry, &wanted, sizeof entry));
        EQUAL(success(left.cq).op_context, 2);
        OK(fi_close(&inbound->fid));
        close_side(&left);
    }
}

TEST(endpoints_share_a_queue_and_a_counter_and_come_and_go) {
    struct fid_cntr *counter;
    left = open_side();
    struct fid_cq *shared = open_queue(FI_CQ_FORMAT_TAGGED);
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    EQUAL(fi_cq_sread(shared, &(struct fi_cq_tagged_entry){0}, 1, NULL, 1), -FI_EAGAIN);
    for (int lap = 1; lap <= 3; lap++) {
        struct side sides[3];
        for (int at = 0; at < 3; at++) {
            sides[at] = prepare_side();
            OK(fi_ep_bind(sides[at].ep, &shared->fid, FI_TRANSMIT));
            OK(fi_ep_bind(sides[at].ep, &shared->fid, FI_RECV));
            OK(fi_ep_bind(sides[at].ep, &counter->fid, FI_RECV));
            OK(fi_enable(sides[at].ep));
            OK(fi_trecv(sides[at].ep, NULL, 0, NULL, left.address, at, 0, CONTEXT(1 << at)));
            PERSIST(fi_tinject(left.ep, NULL, 0, sides[at].address, at));
        }
        OK(fi_cntr_wait(counter, 3 * lap, -1));
        uintptr_t seen = 0;
        for (int at = 0; at < 3; at++)
            seen += (uintptr_t)success(shared).op_context;
        EQUAL(seen, 7);
        for (int at = 0; at < 3; at++)
            close_side(&sides[at]);
        expect_silence(shared);
    }
    OK(fi_close(&counter->fid));
    OK(fi_close(&shared->fid));
}

TEST(descriptor_turns_readable_for_a_message) {
    struct pollfd watched = {.events = POLLIN};
    open_pair();
    struct fid *queue = &right.cq->fid;
    OK(fi_control(queue, FI_GETWAIT, &watched.fd));
    for (int lap = 0; lap < 3; lap++) {
        OK(fi_trecv(right.ep, NULL, 0, NULL, left.address, 0, 0, CONTEXT(1)));
        if (lap > 0) {
            PERSIST(fi_trywait(fabric, &queue, 1));
            OK(fi_tinject(left.ep, NULL, 0, right.address, 0));
            EQUAL(poll(&watched, 1, -1), 1);
            EQUAL(fi_trywait(fabric, &queue, 1), -FI_EAGAIN);
        } else {
            PERSIST(fi_tinject(left.ep, NULL, 0, right.address, 0));
        }
        success(right.cq);
    }
}

static void *signal_and_add(void *counter) {
    usleep(20000);
    OK(fi_cq_signal(left.cq));
    usleep(20000);
    OK(fi_cntr_add(counter, 2));
    usleep(20000);
    OK(fi_cntr_adderr(counter, 1));
    return NULL;
}

TEST(waits_end_at_their_time_or_at_another_threads_word) {
    struct fid_cntr *counter;
    struct fid_eq *events;
    struct fi_cq_tagged_entry entry;
    pthread_t thread;
    left = prepare_side();
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    OK(fi_ep_bind(left.ep, &events->fid, 0));
    OK(fi_ep_bind(left.ep, &counter->fid, FI_SEND));
    enable_side(&left, 0);
    EQUAL(fi_eq_sread(events, &(uint32_t){0}, &entry, sizeof entry, 1, 0), -FI_EAGAIN);
    EQUAL(fi_cq_sread(left.cq, &entry, 1, NULL, 10), -FI_EAGAIN);
    OK(fi_cntr_set(counter, 5));
    EQUAL(fi_cntr_wait(counter, 6, 10), -FI_ETIMEDOUT);
    OK(pthread_create(&thread, NULL, signal_and_add, counter));
    EQUAL(fi_cq_sread(left.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
    OK(fi_cntr_wait(counter, 7, -1));
    /* The failure ends this wait, unless it came before the wait began. */
    int ended = fi_cntr_wait(counter, 8, 1000);
    OK(pthread_join(thread, NULL));
    CHECK(ended == -FI_EAVAIL || ended == -FI_ETIMEDOUT);
    CHECK(fi_cntr_read(counter) == 7 && fi_cntr_readerr(counter) == 1);
    OK(fi_close(&counter->fid));
    OK(fi_close(&events->fid));
}

enum { THREADS = 4, LAPS = 300 };
static _Atomic int completions[2 * THREADS];

/* Any thread may take any entry, so each counts for the others. */
static void *exchange(void *number) {
    uintptr_t thread = (uintptr_t)number;
    for (int lap = 0, got = -1; lap < LAPS; lap++) {
        OK(fi_trecv(left.ep, &got, sizeof got, NULL, left.address, thread, 0, CONTEXT(thread)));
        OK(fi_tsend(left.ep, &lap, sizeof lap, NULL, left.address, thread,
                    CONTEXT(THREADS + thread)));
        for (struct fi_cq_tagged_entry entry;
             completions[thread] <= lap || completions[THREADS + thread] <= lap;)
            if (fi_cq_read(left.cq, &entry, 1) == 1)
                completions[(uintptr_t)entry.op_context]++;
        EQUAL(got, lap);
    }
    return NULL;
}

TEST(threads_that_share_an_endpoint_see_each_completion_once) {
    pthread_t threads[THREADS];
    left = open_side();
    for (int thread = 0; thread < THREADS; thread++)
        OK(pthread_create(&threads[thread], NULL, exchange, CONTEXT(thread)));
    for (int thread = 0; thread < THREADS; thread++)
        OK(pthread_join(threads[thread], NULL));
    for (size_t at = 0; at < LENGTH(completions); at++)
        EQUAL(completions[at], LAPS);
    expect_silence(left.cq);
}
