/* libmlx5's DEVX calls, and the firmware commands that they carry. */
#include "model.h"

#include <sys/mman.h>
#include <unistd.h>

enum { EVENT_QUEUE = 7, REGISTER_OFFSET = 0x800, BAD_PARAMETER = 3 };

/* Firmware says only that it refuses. This also says why. */
static int refuse(void *out, const char *why) {
    fprintf(stderr, "connectx: a command is refused, since it needs %s\n", why);
    DEVX_SET(create_qp_out, out, status, BAD_PARAMETER);
    DEVX_SET(create_qp_out, out, syndrome, 0xbad0);
    return EREMOTEIO;
}
#define NEED(condition) do { if (!(condition)) return refuse(out, #condition); } while (0)

int mlx5dv_devx_general_cmd(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size) {
    (void)context;
    if (model.no_devx) return EOPNOTSUPP;
    NEED(in_size == DEVX_ST_SZ_BYTES(query_hca_cap_in) && out_size == DEVX_ST_SZ_BYTES(query_hca_cap_out));
    NEED(DEVX_GET(query_hca_cap_in, in, opcode) == MLX5_CMD_OP_QUERY_HCA_CAP);
    void *page = DEVX_ADDR_OF(query_hca_cap_out, memset(out, 0, out_size), capability);
    switch (DEVX_GET(query_hca_cap_in, in, op_mod)) {
    case MLX5_CAP_GENERAL << 1 | HCA_CAP_OPMOD_GET_CUR:
        DEVX_SET(cmd_hca_cap, page, cqe_version, 1);
        DEVX_SET(cmd_hca_cap, page, cq_oi, 1);
        DEVX_SET(cmd_hca_cap, page, atomic, 1);
        DEVX_SET(cmd_hca_cap, page, log_max_qp_sz, 15);
        DEVX_SET(cmd_hca_cap, page, log_max_msg, 30);
        DEVX_SET(cmd_hca_cap, page, log_bf_reg_size, 9);
        DEVX_SET(cmd_hca_cap, page, log_max_ra_req_qp, MAX_READS_LOG);
        DEVX_SET(cmd_hca_cap, page, log_max_ra_res_qp, MAX_READS_LOG);
        DEVX_SET(cmd_hca_cap, page, log_max_ra_req_dc, MAX_READS_LOG - 1);
        DEVX_SET(cmd_hca_cap, page, dct, !model.no_dc);
        DEVX_SET(cmd_hca_cap, page, compact_address_vector, !model.no_compact_av);
        return 0;
    case MLX5_CAP_ATOMIC << 1 | HCA_CAP_OPMOD_GET_CUR:
        DEVX_SET(atomic_caps, page, atomic_req_8B_endianness_mode, !model.big_endian);
        DEVX_SET(atomic_caps, page, atomic_operations,
                 MLX5_ATOMIC_OPS_CMP_SWAP | MLX5_ATOMIC_OPS_FETCH_ADD |
                     (model.no_masked_atomics ? 0 : MLX5_ATOMIC_OPS_EXTENDED_CMP_SWAP | MLX5_ATOMIC_OPS_EXTENDED_FETCH_ADD));
        DEVX_SET(atomic_caps, page, atomic_size_qp, 4 | 8);
        DEVX_SET(atomic_caps, page, atomic_size_dc, model.no_dc ? 0 : 4 | 8);
        return 0;
    case MLX5_CAP_ROCE << 1 | HCA_CAP_OPMOD_GET_CUR:
        NEED(model.roce);
        DEVX_SET(roce_cap, page, qp_ts_format, MLX5_TIMESTAMP_FORMAT_CAP_REAL_TIME);
        return 0;
    }
    return refuse(out, "a known page of current capabilities");
}

int mlx5dv_devx_query_eqn(struct ibv_context *context, uint32_t vector, uint32_t *number) {
    return vector < (uint32_t)context->num_comp_vectors ? (*number = EVENT_QUEUE, 0) : EINVAL;
}

struct mlx5dv_devx_uar *mlx5dv_devx_alloc_uar(struct ibv_context *context, uint32_t flags) {
    const bool shared = flags == MLX5DV_UAR_ALLOC_TYPE_NC;
    if (shared ? model.no_shared_uar
        : flags == MLX5DV_UAR_ALLOC_TYPE_BF ? model.no_blueflame_uar
        : flags != MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED || model.no_dedicated_uar)
        return errno = EOPNOTSUPP, NULL;

    struct uar *uar = NULL;
    int cursor = 0;
    enter();
    for (struct object *object; shared && (object = object_next(&cursor));)
        if (object->kind == UAR && object->context == context && ((struct uar *)object)->sharers) uar = (struct uar *)object;
    leave();
    if (!uar) {
        if (!(uar = object_new(UAR, sizeof *uar, context))) return NULL;
        uar->devx.base_addr = mmap(NULL, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (model.no_uar_mapping) memory_occupy(uar->devx.base_addr);
        uar->devx.reg_addr = (char *)uar->devx.base_addr + REGISTER_OFFSET;
        object_add(&uar->object);
        uar->devx.page_id = uar->object.number;
    }
    uar->sharers += shared;
    return &uar->devx;
}

void mlx5dv_devx_free_uar(struct mlx5dv_devx_uar *devx) {
    struct uar *uar = OWNER(uar, devx, devx);
    void *page = devx->base_addr;
    if (uar->sharers && --uar->sharers) return;
    object_destroy(&uar->object);
    if (!model.no_uar_mapping) munmap(page, getpagesize());
}

static struct mlx5dv_devx_umem *add_umem(struct ibv_context *context, struct memory memory, uint32_t access, bool mapped) {
    if (!(access & IBV_ACCESS_LOCAL_WRITE)) return errno = EINVAL, NULL;
    if (!may_pin(memory.size)) return errno = ENOMEM, NULL;
    struct umem *umem = object_new(UMEM, sizeof *umem, context);
    if (!umem) return NULL;
    umem->memory = memory, umem->mapped = mapped;
    object_add(&umem->object);
    umem->devx.umem_id = umem->object.number;
    return &umem->devx;
}

struct mlx5dv_devx_umem *mlx5dv_devx_umem_reg(struct ibv_context *context, void *address, size_t size, uint32_t access) {
    const struct memory memory = memory_at(address, size);
    if (memory.cuda_context && model.no_peermem) return errno = EFAULT, NULL;
    return add_umem(context, memory, access, false);
}

/* A dma-buf gives no address, so it serves only if it can be mapped. */
struct mlx5dv_devx_umem *mlx5dv_devx_umem_reg_ex(struct ibv_context *context, struct mlx5dv_devx_umem_in *in) {
    if (in->comp_mask & ~MLX5DV_UMEM_MASK_DMABUF || !in->pgsz_bitmap) return errno = EINVAL, NULL;
    if (!in->comp_mask) return mlx5dv_devx_umem_reg(context, in->addr, in->size, in->access);
    if (model.no_dmabuf) return errno = EOPNOTSUPP, NULL;
    void *mapped = mmap(NULL, in->size, PROT_READ | PROT_WRITE, MAP_SHARED, in->dmabuf_fd, (off_t)in->addr);
    if (mapped == MAP_FAILED) return errno = EOPNOTSUPP, NULL;
    struct mlx5dv_devx_umem *umem = add_umem(context, (struct memory){mapped, in->size, NULL}, in->access, true);
    if (!umem) munmap(mapped, in->size);
    return umem;
}

int mlx5dv_devx_umem_dereg(struct mlx5dv_devx_umem *devx) {
    const struct umem umem = *OWNER(umem, devx, devx);
    object_destroy(&OWNER(umem, devx, devx)->object);
    return umem.mapped ? munmap(umem.memory.base, umem.memory.size) : 0;
}

/* The object that a mailbox names, which `user` then uses. */
static void *claim(struct object *user, enum kind kind, uint32_t number) {
    enter();
    struct object *object = object_find(kind, number);
    leave();
    if (!object || object->context != user->context) return NULL;
    return object_use(user, object), object;
}

static bool claim_memory(struct object *user, uint32_t number, uint64_t offset, size_t size, size_t alignment, struct memory *memory) {
    const struct umem *umem = claim(user, UMEM, number);
    if (!umem || offset % alignment || offset > umem->memory.size || size > umem->memory.size - offset) return false;
    *memory = (struct memory){umem->memory.base + offset, size, umem->memory.cuda_context};
    model.gpu_queues += user->kind == QP && size > 8 && (umem->mapped || memory->cuda_context);
    return true;
}

static int create_cq(struct cq *cq, const void *in, size_t in_size, void *out) {
    const void *cqc = DEVX_ADDR_OF(create_cq_in, in, cq_context);
    struct memory record;
    NEED(in_size == DEVX_ST_SZ_BYTES(create_cq_in));
    NEED(DEVX_GET(cqc, cqc, cc) && DEVX_GET(cqc, cqc, oi) && DEVX_GET(cqc, cqc, cqe_sz) == MLX5_CQE_SIZE_64B);
    NEED(DEVX_GET(cqc, cqc, c_eqn) == EVENT_QUEUE && claim(&cq->object, UAR, DEVX_GET(cqc, cqc, uar_page)));
    NEED(DEVX_GET(create_cq_in, in, cq_umem_valid) && DEVX_GET(cqc, cqc, dbr_umem_valid));
    NEED(claim_memory(&cq->object, DEVX_GET(create_cq_in, in, cq_umem_id), DEVX_GET64(create_cq_in, in, cq_umem_offset),
                      sizeof(struct mlx5_cqe64) << DEVX_GET(cqc, cqc, log_cq_size), 1 << MLX5_ADAPTER_PAGE_SHIFT, &cq->entry));
    NEED(claim_memory(&cq->object, DEVX_GET(cqc, cqc, dbr_umem_id), DEVX_GET64(cqc, cqc, dbr_addr), 8, 8, &record));
    struct mlx5_cqe64 entry;
    memory_read(&cq->entry, 0, &entry, sizeof entry);
    REQUIRE(mlx5dv_get_cqe_opcode(&entry) == MLX5_CQE_INVALID, "a new completion queue holds a valid entry");
    object_add(&cq->object);
    DEVX_SET(create_cq_out, out, cqn, cq->object.number);
    return 0;
}

static int create_qp(struct qp *qp, const void *in, size_t in_size, void *out) {
    const void *qpc = DEVX_ADDR_OF(create_qp_in, in, qpc);
    NEED(in_size == DEVX_ST_SZ_BYTES(create_qp_in));
    qp->is_dci = DEVX_GET(qpc, qpc, st) == MLX5_QPC_ST_DCI;
    qp->depth = 1u << DEVX_GET(qpc, qpc, log_sq_size);
    NEED(qp->is_dci ? !model.no_dc : DEVX_GET(qpc, qpc, st) == MLX5_QPC_ST_RC);
    NEED(DEVX_GET(qpc, qpc, pm_state) == MLX5_QPC_PM_STATE_MIGRATED && !DEVX_GET(qpc, qpc, no_sq));
    NEED(!model.roce || DEVX_GET(qpc, qpc, ts_format) != MLX5_QPC_TIMESTAMP_FORMAT_FREE_RUNNING);
    NEED((qp->responder.pd = claim(&qp->object, PD, DEVX_GET(qpc, qpc, pd))));
    NEED((qp->uar = claim(&qp->object, UAR, DEVX_GET(qpc, qpc, uar_page))));
    NEED((qp->cq = claim(&qp->object, CQ, DEVX_GET(qpc, qpc, cqn_snd))));
    REQUIRE(!qp->cq->taken, "two queue pairs share a collapsed completion queue");
    NEED(DEVX_GET(qpc, qpc, rq_type) == MLX5_QPC_RQ_TYPE_ZERO_SIZE_RQ ||
         (DEVX_GET(qpc, qpc, rq_type) == MLX5_QPC_RQ_TYPE_SRQ_RMP_XRC_SRQ_XRQ &&
          claim(&qp->object, SRQ, DEVX_GET(qpc, qpc, srqn_rmpn_xrqn))));
    enter();
    const bool receives = object_find(CQ, DEVX_GET(qpc, qpc, cqn_rcv)) || object_find(PLAIN_CQ, DEVX_GET(qpc, qpc, cqn_rcv));
    leave();
    NEED(receives && DEVX_GET(create_qp_in, in, wq_umem_valid) && DEVX_GET(qpc, qpc, dbr_umem_valid));
    NEED(claim_memory(&qp->object, DEVX_GET(create_qp_in, in, wq_umem_id), DEVX_GET64(create_qp_in, in, wq_umem_offset),
                      qp->depth * MLX5_SEND_WQE_BB, 1 << MLX5_ADAPTER_PAGE_SHIFT, &qp->work));
    NEED(claim_memory(&qp->object, DEVX_GET(qpc, qpc, dbr_umem_id), DEVX_GET64(qpc, qpc, dbr_addr), 8, 8, &qp->record));
    uint64_t record;
    memory_read(&qp->record, 0, &record, sizeof record);
    REQUIRE(record == 0, "a new queue pair's doorbell record is not zero");
    qp->cq->taken = true;
    object_add(&qp->object);
    DEVX_SET(create_qp_out, out, qpn, qp->object.number);
    return 0;
}

struct mlx5dv_devx_obj *mlx5dv_devx_obj_create(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size) {
    const unsigned opcode = DEVX_GET(create_qp_in, in, opcode);
    REQUIRE(opcode == MLX5_CMD_OP_CREATE_CQ || opcode == MLX5_CMD_OP_CREATE_QP, "no command %#x", opcode);
    REQUIRE(out_size >= DEVX_ST_SZ_BYTES(create_qp_out), "an output mailbox is too short");
    const bool is_cq = opcode == MLX5_CMD_OP_CREATE_CQ;
    void *object = object_new(is_cq ? CQ : QP, is_cq ? sizeof(struct cq) : sizeof(struct qp), context);
    if (!object) return NULL;
    const int error = is_cq ? create_cq(object, in, in_size, out) : create_qp(object, in, in_size, out);
    return error ? (free(object), errno = error, NULL) : object;
}

int mlx5dv_devx_obj_destroy(struct mlx5dv_devx_obj *object) { return object_destroy((struct object *)object), 0; }

static int to_init(struct qp *qp, const void *qpc, void *out) {
    NEED(qp->responder.state == MLX5_QPC_STATE_RST && DEVX_GET(qpc, qpc, pm_state) == MLX5_QPC_PM_STATE_MIGRATED);
    NEED(DEVX_GET(qpc, qpc, primary_address_path.vhca_port_num) == 1 && DEVX_GET(qpc, qpc, primary_address_path.pkey_index) == 0);
    qp->responder.access = DEVX_GET(qpc, qpc, rre) * IBV_ACCESS_REMOTE_READ | DEVX_GET(qpc, qpc, rwe) * IBV_ACCESS_REMOTE_WRITE |
                           DEVX_GET(qpc, qpc, rae) * IBV_ACCESS_REMOTE_ATOMIC;
    qp->responder.masked_atomics = DEVX_GET(qpc, qpc, atomic_mode) == MLX5_ATOMIC_MODE_8B;
    NEED(!qp->responder.masked_atomics || !model.no_masked_atomics);
    return move_to(&qp->responder, MLX5_QPC_STATE_INIT);
}

static int to_ready_to_receive(struct qp *qp, const void *qpc, void *out) {
    const void *path = DEVX_ADDR_OF(qpc, qpc, primary_address_path);
    NEED(qp->responder.state == MLX5_QPC_STATE_INIT && DEVX_GET(qpc, qpc, log_msg_max) == 30);
    NEED(DEVX_GET(qpc, qpc, mtu) >= MLX5_QPC_MTU_256_BYTES && DEVX_GET(qpc, qpc, mtu) <= MLX5_QPC_MTU_4K_BYTES);
    NEED(DEVX_GET(qpc, qpc, log_rra_max) <= MAX_READS_LOG && DEVX_GET(qpc, qpc, next_rcv_psn) == 0);
    NEED(DEVX_GET(ads, path, vhca_port_num) == 1);
    if (!qp->is_dci) {
        qp->peer_number = DEVX_GET(qpc, qpc, remote_qpn);
        qp->peer_lid = DEVX_GET(ads, path, rlid);
        if (model.roce) {
            NEED(qp->peer_lid == 0 && !DEVX_GET(ads, path, grh));
            qp->peer_lid = lid_behind(DEVX_ADDR_OF(ads, path, rgid_rip), DEVX_ADDR_OF(ads, path, rmac_47_32),
                                      DEVX_GET(ads, path, src_addr_index), DEVX_GET(ads, path, udp_sport), DEVX_GET(ads, path, hop_limit));
        }
        NEED(qp->peer_lid && qp->peer_number);
    }
    return move_to(&qp->responder, MLX5_QPC_STATE_RTR);
}

static int to_ready_to_send(struct qp *qp, const void *qpc, void *out) {
    NEED(qp->responder.state == MLX5_QPC_STATE_RTR && DEVX_GET(qpc, qpc, next_send_psn) == 0);
    NEED(DEVX_GET(qpc, qpc, log_sra_max) + qp->is_dci <= MAX_READS_LOG);
    REQUIRE(DEVX_GET(qpc, qpc, primary_address_path.ack_timeout), "a queue pair would wait for a dead peer for ever");
    return move_to(&qp->responder, MLX5_QPC_STATE_RTS);
}

static int to_reset(struct qp *qp, size_t in_size, void *out) {
    NEED(in_size == DEVX_ST_SZ_BYTES(qp_2rst_in));
    enter();
    qp->responder.state = MLX5_QPC_STATE_RST;
    qp->announced = qp->executed = qp->reported = 0;
    /* An adapter would have heard a doorbell from before the reset by now. */
    uint64_t *reg = qp->uar->devx.reg_addr, doorbell = __atomic_load_n(reg, __ATOMIC_RELAXED);
    if ((be64toh(doorbell) >> 8 & 0xffffff) == qp->object.number)
        __atomic_compare_exchange_n(reg, &doorbell, 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    leave();
    return 0;
}

int mlx5dv_devx_obj_modify(struct mlx5dv_devx_obj *object, const void *in, size_t in_size, void *out, size_t out_size) {
    struct qp *qp = (struct qp *)object;
    if (strikes(&model.fail_call)) return ENOMEM;
    REQUIRE(out_size >= DEVX_ST_SZ_BYTES(rst2init_qp_out), "an output mailbox is too short");
    NEED(qp->object.kind == QP && DEVX_GET(rst2init_qp_in, in, qpn) == qp->object.number);
    if (DEVX_GET(qp_2rst_in, in, opcode) == MLX5_CMD_OP_2RST_QP) return to_reset(qp, in_size, out);
    NEED(in_size == DEVX_ST_SZ_BYTES(rst2init_qp_in));
    switch (DEVX_GET(rst2init_qp_in, in, opcode)) {
    case MLX5_CMD_OP_RST2INIT_QP: return to_init(qp, DEVX_ADDR_OF(rst2init_qp_in, in, qpc), out);
    case MLX5_CMD_OP_INIT2RTR_QP: return to_ready_to_receive(qp, DEVX_ADDR_OF(init2rtr_qp_in, in, qpc), out);
    case MLX5_CMD_OP_RTR2RTS_QP: return to_ready_to_send(qp, DEVX_ADDR_OF(rtr2rts_qp_in, in, qpc), out);
    }
    return refuse(out, "a known transition");
}
