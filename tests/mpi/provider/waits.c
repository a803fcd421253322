/* Waits that must end, whenever and by whichever thread their cause comes about. */
#include "rig.h"

#include <poll.h>

enum { KEY = 7, PATIENCE = 20000 };

static void expose(void *memory, size_t length) {
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, memory, length, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL));
}

TEST(counters_wait_ends_for_each_write_to_a_peer_that_has_gone) {
    uint64_t word = 0, one = 1;
    struct fid_cntr *counter;
    left = prepare_side();
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    OK(fi_ep_bind(left.ep, &counter->fid, FI_WRITE));
    enable_side(&left, FI_SELECTIVE_COMPLETION);
    right = open_side();
    expose(&word, sizeof word);
    OK(fi_write(left.ep, &one, 8, NULL, right.address, 0, KEY, NULL));
    OK(fi_cntr_wait(counter, 1, PATIENCE));
    OK(fi_close(&right.ep->fid));
    right.ep = NULL;
    /* The first may have to find out. The rest fail in the call that starts them. */
    for (int lap = 1; lap <= 3; lap++) {
        OK(fi_write(left.ep, &one, 8, NULL, right.address, 0, KEY, NULL));
        EQUAL(fi_cntr_wait(counter, 2, PATIENCE), -FI_EAVAIL);
        EQUAL(fi_cntr_readerr(counter), lap);
    }
    OK(fi_close(&counter->fid));
}

TEST(completed_write_brings_its_data_though_the_writer_makes_no_more_calls) {
    static uint64_t word, one = 1;
    struct fi_cq_tagged_entry entry;
    int rank = start_ranks(2);
    expose(&word, sizeof word);
    meet();
    if (rank == 0)
        OK(fi_writedata(left.ep, &one, 8, NULL, 77, 1, 0, KEY, NULL));
    EQUAL(fi_cq_sread(left.cq, &entry, 1, NULL, PATIENCE), 1);
    CHECK(rank == 0 || (entry.data == 77 && word == 1));
    finish_ranks();
}

static int descriptor_of(struct fid_cq *cq) {
    int descriptor;
    OK(fi_control(&cq->fid, FI_GETWAIT, &descriptor));
    return descriptor;
}

static bool turns_readable(struct fid_cq *cq, int milliseconds) {
    return poll(&(struct pollfd){descriptor_of(cq), POLLIN, 0}, 1, milliseconds) == 1;
}

/* Arms the queue, and outlasts any timer that would wake it by chance. */
static void fall_asleep(struct fid_cq *cq) {
    struct fid *queue = &cq->fid;
    do
        PERSIST(fi_trywait(fabric, &queue, 1));
    while (turns_readable(cq, 2));
}

/* The calls after `fall_asleep` stand for those of another thread. The service thread wakes the
 * descriptor now and then, so it is looked at with no wait. */
TEST(descriptor_turns_readable_for_what_is_posted_after_trywait) {
    uint64_t word = 0, one = 1;
    open_pair();
    expose(&word, sizeof word);
    OK(fi_trecv(right.ep, NULL, 0, NULL, left.address, 0, 0, NULL));
    PERSIST(fi_tinject(left.ep, NULL, 0, right.address, 0));
    success(right.cq);

    fall_asleep(left.cq);
    OK(fi_tsend(left.ep, NULL, 0, NULL, right.address, 1, CONTEXT(1)));
    CHECK(turns_readable(left.cq, 0));
    EQUAL(success(left.cq).op_context, 1);

    fall_asleep(right.cq);
    OK(fi_trecv(right.ep, NULL, 0, NULL, left.address, 1, 0, CONTEXT(2)));
    CHECK(turns_readable(right.cq, 0));
    EQUAL(success(right.cq).op_context, 2);

    OK(fi_trecv(right.ep, NULL, 0, NULL, left.address, 1, 0, CONTEXT(3)));
    fall_asleep(right.cq);
    OK(fi_cancel(&right.ep->fid, CONTEXT(3)));
    CHECK(turns_readable(right.cq, 0));
    failure(right.cq, FI_ECANCELED);

    fall_asleep(left.cq);
    OK(fi_write(left.ep, &one, 8, NULL, right.address, 0, KEY, CONTEXT(4)));
    CHECK(turns_readable(left.cq, 0));
    EQUAL(success(left.cq).op_context, 4);
    fall_asleep(left.cq);
}

TEST(signal_ends_a_sleep_on_the_descriptor_or_forestalls_it) {
    left = open_side();
    struct fid *queue = &left.cq->fid;
    fall_asleep(left.cq);
    OK(fi_cq_signal(left.cq));
    CHECK(turns_readable(left.cq, 0));

    fall_asleep(left.cq);
    OK(fi_cq_signal(left.cq));
    EQUAL(fi_trywait(fabric, &queue, 1), -FI_EAGAIN);
    fall_asleep(left.cq);
}
