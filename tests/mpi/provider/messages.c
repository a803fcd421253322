/* Tagged and untagged messages. */
#include "rig.h"

static const size_t sizes[] = {0, 1, 8, 40, 41, 4096, 4097, 40000, 70000, (4 << 20) + 3};

/* Has `right` post a receive with `flags`. */
static void receive_with(void *buffer, size_t length, uint64_t tag, void *context, uint64_t flags) {
    struct fi_msg_tagged message = {.msg_iov = &(struct iovec){buffer, length}, .iov_count = 1,
                                    .addr = FI_ADDR_UNSPEC, .tag = tag, .context = context};
    OK(fi_trecvmsg(right.ep, &message, flags));
}

/* Has `left` send with `flags`. */
static void send_with(void *buffer, size_t length, uint64_t tag, void *context, uint64_t flags) {
    struct fi_msg_tagged message = {.msg_iov = &(struct iovec){buffer, length}, .iov_count = 1,
                                    .addr = right.address, .tag = tag, .context = context};
    OK(fi_tsendmsg(left.ep, &message, flags));
}

/* Returns when all that `left` has sent so far is known to `right`. */
static void catch_up(void) {
    receive_with(NULL, 0, UINT64_MAX, CONTEXT(99), FI_COMPLETION);
    PERSIST(fi_tinject(left.ep, NULL, 0, right.address, UINT64_MAX));
    EQUAL(success(right.cq).op_context, 99);
}

TEST(every_size_arrives_in_order_before_or_after_its_receive) {
    open_pair();
    for (int late = 0; late < 2; late++) {
        unsigned char *out[LENGTH(sizes)], *in[LENGTH(sizes)];
        for (int step = 0; step < 2; step++) {
            for (size_t at = 0; at < LENGTH(sizes); at++)
                if (step == late)
                    OK(fi_trecv(right.ep, in[at] = malloc(sizes[at] + 1), sizes[at] + 1, NULL,
                                left.address, 3, 0, CONTEXT(at)));
                else
                    OK(fi_tsend(left.ep, out[at] = numbered(sizes[at], at), sizes[at], NULL,
                                right.address, 3, NULL));
            if (step == 0)
                catch_up();
        }
        for (size_t left_over = LENGTH(sizes); left_over > 0; left_over--) {
            struct fi_cq_tagged_entry entry = success(right.cq);
            size_t at = (size_t)entry.op_context;
            CHECK(entry.flags == (FI_TAGGED | FI_RECV) && entry.tag == 3);
            CHECK(entry.len == sizes[at] && is_numbered(in[at], sizes[at], at));
            EQUAL(success(left.cq).flags, FI_TAGGED | FI_SEND);
        }
    }
}

TEST(receives_heed_mask_source_and_kind_and_report_data_and_source) {
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    char text[4];
    open_pair();
    OK(fi_recv(right.ep, text, sizeof text, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
    OK(fi_trecv(right.ep, NULL, 0, NULL, right.address, 0, UINT64_MAX, CONTEXT(2)));
    OK(fi_trecv(right.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1ull << 63, 0xff00, CONTEXT(3)));
    OK(fi_trecv(right.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, UINT64_MAX, CONTEXT(4)));
    PERSIST(fi_tinject(left.ep, NULL, 0, right.address, 0));
    EQUAL(success(right.cq).op_context, 4);
    PERSIST(fi_tinjectdata(left.ep, NULL, 0, UINT32_MAX, right.address, 1ull << 63 | 0x4200));
    entry = success(right.cq);
    CHECK(entry.op_context == CONTEXT(3) && entry.tag == (1ull << 63 | 0x4200));
    CHECK(entry.flags & FI_REMOTE_CQ_DATA && entry.data == UINT32_MAX);
    PERSIST(fi_injectdata(left.ep, "abc", 4, 0, right.address));
    EQUAL(fi_cq_sreadfrom(right.cq, &entry, 1, &source, NULL, -1), 1);
    CHECK(entry.flags == (FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA) && !strcmp(text, "abc"));
    EQUAL(source, left.address);
    PERSIST(fi_tinject(right.ep, NULL, 0, right.address, 1));
    EQUAL(success(right.cq).op_context, 2);
    expect_silence(left.cq);
}

TEST(iovecs_may_be_cut_differently_at_each_end) {
    open_pair();
    for (size_t length = 100; length < 2000000; length *= 100) {
        unsigned char *out = numbered(length, 1), *in = malloc(length);
        struct iovec from[] = {{out, 7}, {NULL, 0}, {out + 7, length - 7}};
        struct iovec into[] = {{in, length - 30}, {in + length - 30, 30}};
        OK(fi_trecvv(right.ep, into, NULL, 2, left.address, 0, 0, NULL));
        OK(fi_tsendv(left.ep, from, NULL, 3, right.address, 0, NULL));
        CHECK(success(right.cq).len == length && is_numbered(in, length, 1));
        success(left.cq);
        memset(in, 0, length);
        OK(fi_sendv(left.ep, from, NULL, 3, right.address, NULL));
        OK(fi_recvv(right.ep, into, NULL, 2, left.address, NULL));
        CHECK(success(right.cq).len == length && is_numbered(in, length, 1));
        EQUAL(success(left.cq).flags, FI_MSG | FI_SEND);
    }
}

TEST(truncation_gives_both_lengths_and_writes_no_further) {
    open_pair();
    for (size_t at = 2; at < LENGTH(sizes); at++) {
        size_t room = sizes[at] / 2;
        unsigned char *in = calloc(room + 1, 1);
        receive_with(in, room, 6, CONTEXT(1), 0);
        send_with(numbered(sizes[at], 2), sizes[at], 6, NULL, 0);
        struct fi_cq_err_entry entry = failure(right.cq, FI_ETRUNC);
        CHECK(entry.op_context == CONTEXT(1) && entry.tag == 6);
        CHECK(entry.len == room && entry.olen == sizes[at] - room);
        CHECK(is_numbered(in, room, 2) && in[room] == 0);
        success(left.cq);
    }
}

TEST(peek_finds_claim_hides_and_discard_drops) {
    struct fi_context claims[2];
    open_pair();
    for (size_t length = 8; length < 1000000; length *= 100000) {
        unsigned char *in = malloc(length);
        receive_with(NULL, 0, 1, CONTEXT(1), FI_PEEK);
        EQUAL(failure(right.cq, FI_ENOMSG).op_context, 1);
        for (int seed = 0; seed < 3; seed++)
            send_with(numbered(length + seed, seed), length + seed, 1, NULL, 0);
        catch_up();
        receive_with(NULL, 0, 1, NULL, FI_PEEK);
        EQUAL(success(right.cq).len, length);
        for (int claim = 0; claim < 2; claim++) {
            receive_with(NULL, 0, 1, &claims[claim], FI_PEEK | FI_CLAIM);
            EQUAL(success(right.cq).len, length + claim);
        }
        receive_with(NULL, 0, 1, NULL, FI_PEEK | FI_DISCARD);
        EQUAL(success(right.cq).len, length + 2);
        receive_with(NULL, 0, 1, &claims[1], FI_CLAIM | FI_DISCARD);
        CHECK(success(right.cq).op_context == &claims[1]);
        receive_with(in, length, 1, &claims[0], FI_CLAIM);
        CHECK(success(right.cq).op_context == &claims[0] && is_numbered(in, length, 0));
        for (int send = 0; send < 3; send++)
            success(left.cq);
    }
}

TEST(cancelled_receive_leaves_the_message_to_the_next) {
    open_pair();
    receive_with(NULL, 0, 1, CONTEXT(1), 0);
    receive_with(NULL, 0, 1, CONTEXT(2), 0);
    OK(fi_cancel(&right.ep->fid, CONTEXT(1)));
    EQUAL(failure(right.cq, FI_ECANCELED).op_context, 1);
    send_with(NULL, 0, 1, NULL, 0);
    EQUAL(success(right.cq).op_context, 2);
    OK(fi_cancel(&right.ep->fid, CONTEXT(2)));
    expect_silence(right.cq);
}

TEST(selective_queue_reports_only_what_asks_while_counters_count_all) {
    struct fid_cntr *counter;
    left = prepare_side();
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){0}, &counter, NULL));
    OK(fi_ep_bind(left.ep, &counter->fid, FI_SEND));
    enable_side(&left, FI_SELECTIVE_COMPLETION);
    right = open_side();
    send_with(NULL, 0, 1, CONTEXT(1), 0);
    send_with(NULL, 0, 1, CONTEXT(2), FI_COMPLETION);
    OK(fi_tsend(left.ep, NULL, 0, NULL, right.address, 1, CONTEXT(3)));
    OK(fi_control(&left.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT | FI_COMPLETION}));
    OK(fi_tsend(left.ep, NULL, 0, NULL, right.address, 1, CONTEXT(4)));
    catch_up();
    EQUAL(success(left.cq).op_context, 2);
    EQUAL(success(left.cq).op_context, 4);
    expect_silence(left.cq);
    EQUAL(fi_cntr_read(counter), 5);
    OK(fi_close(&counter->fid));
}

TEST(match_complete_waits_for_the_receive_and_inject_frees_the_buffer) {
    char out[] = "first", in[sizeof out];
    open_pair();
    send_with(out, sizeof out, 1, CONTEXT(1), FI_MATCH_COMPLETE | FI_INJECT);
    strcpy(out, "later");
    catch_up();
    expect_silence(left.cq);
    receive_with(in, sizeof in, 1, NULL, 0);
    success(right.cq);
    CHECK(success(left.cq).op_context == CONTEXT(1) && !strcmp(in, "first"));
}

static void post_multi_receive(void *buffer, size_t length) {
    struct fi_msg message = {.msg_iov = &(struct iovec){buffer, length}, .iov_count = 1,
                             .addr = FI_ADDR_UNSPEC, .context = buffer};
    OK(fi_recvmsg(right.ep, &message, FI_MULTI_RECV));
}

TEST(multi_receive_buffers_fill_in_turn_and_are_released_once) {
    enum { MESSAGES = 200, MINIMUM = 100 };
    static unsigned char buffers[3][1000];
    size_t minimum = MINIMUM, current = 0, used = 0;
    open_pair();
    OK(fi_setopt(&right.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
    for (size_t at = 0; at < LENGTH(buffers); at++)
        post_multi_receive(buffers[at], sizeof *buffers);
    for (unsigned number = 0; number < MESSAGES; number++)
        OK(fi_send(left.ep, numbered(MINIMUM, number), number % 101, NULL, right.address, NULL));
    for (unsigned number = 0; number < MESSAGES; number++) {
        struct fi_cq_tagged_entry entry = success(right.cq);
        CHECK(entry.op_context == buffers[current] && entry.buf == buffers[current] + used);
        CHECK(entry.len == number % 101 && is_numbered(entry.buf, entry.len, number));
        used += entry.len;
        bool full = sizeof *buffers - used < MINIMUM;
        EQUAL(entry.flags, FI_MSG | FI_RECV | (full ? FI_MULTI_RECV : 0));
        if (full) {
            post_multi_receive(buffers[current], sizeof *buffers);
            current = (current + 1) % LENGTH(buffers);
            used = 0;
        }
    }
    for (size_t step = 1; step <= LENGTH(buffers); step++) {
        void *buffer = buffers[(current + step) % LENGTH(buffers)];
        OK(fi_cancel(&right.ep->fid, buffer));
        struct fi_cq_err_entry entry = failure(right.cq, FI_ECANCELED);
        CHECK(entry.op_context == buffer && entry.flags & FI_MULTI_RECV);
    }
    expect_silence(right.cq);
}
