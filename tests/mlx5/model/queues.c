/* The thread that hears doorbells, walks send queues and writes completions. */
#include "model.h"

#include <sched.h>
#include <unistd.h>

enum { BLOCK = MLX5_SEND_WQE_BB, MAX_BLOCKS = 16, BATCH_BLOCKS = 256 };

/* Takes what the doorbell record announces. */
static void read_record(struct qp *qp) {
    __be32 record[2];
    memory_read(&qp->record, 0, record, sizeof record);
    REQUIRE(record[MLX5_RCV_DBR] == 0, "the receive word of a doorbell record was written");
    REQUIRE(be32toh(record[MLX5_SND_DBR]) <= 0xffff, "a doorbell record has more than 16 bits");
    qp->announced += (uint16_t)(be32toh(record[MLX5_SND_DBR]) - qp->announced);
    REQUIRE(qp->announced - qp->reported <= qp->depth,
            "queue pair %#x is overrun, or its record went back: %lu blocks announced, %lu completed",
            qp->object.number, qp->announced, qp->reported);
}

static void hear(struct uar *uar, uint64_t doorbell) {
    struct mlx5_wqe_ctrl_seg control;
    memcpy(&control, &doorbell, sizeof doorbell);
    struct qp *qp = object_find(QP, be32toh(control.qpn_ds) >> 8);
    /* The queue pair may have gone since it was rung. */
    if (!qp) return;
    REQUIRE(qp->uar == uar, "queue pair %#x is rung on a UAR that is not its own", qp->object.number);
    REQUIRE(qp->responder.state >= MLX5_QPC_STATE_RTS, "a queue pair is rung before it is ready to send");
    model.doorbells++;
    if (!qp->was_rung && model.deaf > 0) qp->is_deaf = true, model.deaf--;
    qp->was_rung = true;
    if (qp->is_deaf) return;
    read_record(qp);
    const uint16_t behind = qp->announced - (be32toh(control.opmod_idx_opcode) >> 8);
    REQUIRE(behind <= qp->depth, "a doorbell is ahead of its record");

    /* Here a UAR is plain memory, where one queue pair's doorbell may overwrite another's. */
    int cursor = 0;
    for (struct object *other; uar->object.users > 2 && (other = object_next(&cursor));) {
        struct qp *sharer = (struct qp *)other;
        if (other->kind == QP && sharer->uar == uar && !sharer->is_deaf && sharer->responder.state >= MLX5_QPC_STATE_RTS)
            read_record(sharer);
    }
}

static void complete(struct qp *qp, const struct mlx5_wqe_ctrl_seg *control, int syndrome) {
    union { struct mlx5_cqe64 good; struct mlx5_err_cqe bad; } entry = {0};
    entry.good.sop_drop_qpn = htobe32(be32toh(control->opmod_idx_opcode) << 24 | qp->object.number);
    entry.good.wqe_counter = htobe16(be32toh(control->opmod_idx_opcode) >> 8);
    entry.good.op_own = (syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ) << 4;
    entry.bad.syndrome = syndrome;
    memory_write(&qp->cq->entry, 0, &entry, sizeof entry);
    model.completions++;
}

static unsigned check_control(const struct qp *qp, const struct mlx5_wqe_ctrl_seg *control) {
    const unsigned index = be32toh(control->opmod_idx_opcode) >> 8 & 0xffff;
    const unsigned segments = be32toh(control->qpn_ds) & 0xff;
    REQUIRE(index == (qp->executed & 0xffff) && be32toh(control->qpn_ds) >> 8 == qp->object.number,
            "block %lu of queue pair %#x is unwritten or overwritten: it starts %08x %08x", qp->executed,
            qp->object.number, be32toh(control->opmod_idx_opcode), be32toh(control->qpn_ds));
    REQUIRE(segments && segments <= (qp->is_dci ? MAX_DC_SEGMENTS : 63), "a request has %u segments", segments);
    REQUIRE(!control->signature && !control->dci_stream_channel_id && !control->imm &&
                !(control->fm_ce_se & ~(MLX5_WQE_CTRL_CQ_UPDATE | MLX5_FENCE_MODE_FENCE)),
            "a control segment has stray bits");
    REQUIRE(qp->executed + (segments + 3) / 4 <= qp->announced, "a record ends inside a request");
    return segments;
}

static void fetch(const struct qp *qp, char *into, uint64_t blocks) {
    const uint64_t first = qp->executed % qp->depth;
    const uint64_t before_wrap = blocks < qp->depth - first ? blocks : qp->depth - first;
    memory_read(&qp->work, first * BLOCK, into, before_wrap * BLOCK);
    if (blocks > before_wrap) memory_read(&qp->work, 0, into + before_wrap * BLOCK, (blocks - before_wrap) * BLOCK);
}

/* A collapsed queue shows only its latest completion, so a batch writes one. A failure ends the
 * batch, and the next one overwrites its entry with a flush, as an adapter would. */
static void run_batch(struct qp *qp) {
    static _Alignas(BLOCK) char blocks[(BATCH_BLOCKS + MAX_BLOCKS) * BLOCK];
    const uint64_t start = qp->executed, waiting = qp->announced - start;
    if (model.delay_us) usleep(model.delay_us);
    fetch(qp, blocks, waiting < sizeof blocks / BLOCK ? waiting : sizeof blocks / BLOCK);

    const bool flushes = qp->responder.state == MLX5_QPC_STATE_ERR;
    const struct mlx5_wqe_ctrl_seg *control = NULL, *signalled = NULL;
    int syndrome = 0;
    while (!syndrome && qp->executed < qp->announced && qp->executed - start < BATCH_BLOCKS) {
        control = (const void *)(blocks + (qp->executed - start) * BLOCK);
        const unsigned segments = check_control(qp, control);
        if (!flushes && !model.discard) syndrome = execute(qp, (const char *)control, segments);
        qp->executed += (segments + 3) / 4;
        if (control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) signalled = control, qp->reported = qp->executed;
        model.requests++;
    }
    syndrome = flushes ? MLX5_CQE_SYNDROME_WR_FLUSH_ERR : fabric_drain() ?: syndrome;
    if (syndrome) move_to(&qp->responder, MLX5_QPC_STATE_ERR), qp->reported = qp->executed, signalled = control;
    if (signalled) complete(qp, signalled, syndrome);
}

static bool visit(struct object *object) {
    if (object->kind == UAR) {
        uint64_t *reg = ((struct uar *)object)->devx.reg_addr;
        if (!__atomic_load_n(reg, __ATOMIC_RELAXED)) return false;
        return hear((struct uar *)object, __atomic_exchange_n(reg, 0, __ATOMIC_ACQ_REL)), true;
    }
    struct qp *qp = (struct qp *)object;
    return object->kind == QP && qp->executed < qp->announced && (run_batch(qp), true);
}

void *run_queues(void *unused) {
    for (unsigned idle = 0;; idle++) {
        pthread_mutex_lock(&queues_lock);
        int cursor = 0;
        for (struct object *object; !model.pause && (object = object_next(&cursor));)
            if (visit(object)) idle = 0;
        pthread_mutex_lock(&keys_lock);
        memory_settle(false);
        leave();
        if (callers || idle > 50) usleep(idle > 2000 ? 1000 : 20);
        else if (idle) sched_yield();
    }
    return unused;
}
