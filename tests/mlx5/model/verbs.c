/* The adapters as libibverbs shows them, and the objects that are made through it. */
#include "model.h"

enum { VENDOR = 0x02c9, CONNECTX_7 = 4129, ROCE_V2_GID = 1, FIRST_UDP_PORT = 0xc000 };

static struct ibv_device devices[MAX_DEVICES];
static uint32_t node;

static void power_on(void) {
    node = fabric_join();
    for (int i = 0; i < MAX_DEVICES; i++) snprintf(devices[i].name, sizeof devices[i].name, "mlx5_%d", i);
    start_thread(run_queues, NULL);
}

uint32_t lid_of(struct ibv_context *context) { return node * MAX_DEVICES + (context->device - devices); }

/* Both kinds of address end in the port's number. */
static union ibv_gid gid_of(uint32_t lid) {
    union ibv_gid gid = {.raw = {0xfe, 0x80}};
    if (model.roce) gid = (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0}};
    return gid.raw[14] = lid >> 8, gid.raw[15] = lid, gid;
}

uint32_t lid_behind(const uint8_t gid[16], const uint8_t mac[6], unsigned source_index, unsigned udp_port,
                    unsigned hop_limit) {
    const uint32_t lid = gid[14] << 8 | gid[15];
    const bool resolved = memcmp(mac, (uint8_t[]){2, 0, 0, 1, gid[14], gid[15]}, 6) == 0;
    const bool routed = source_index == ROCE_V2_GID && udp_port >= FIRST_UDP_PORT && hop_limit;
    return resolved && routed && memcmp(gid, gid_of(lid).raw, 16) == 0 ? lid : 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, power_on);
    REQUIRE(model.devices <= MAX_DEVICES, "too many devices");
    struct ibv_device **list = calloc(MAX_DEVICES + 1, sizeof *list);
    for (int i = 0; i < model.devices; i++) list[i] = &devices[i];
    if (count) *count = model.devices;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = calloc(1, sizeof *context);
    context->device = device, context->num_comp_vectors = 1;
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    int cursor = 0;
    enter();
    for (struct object *object; (object = object_next(&cursor));)
        REQUIRE(object->context != context, "a context is closed before an object of kind %d", object->kind);
    leave();
    return free(context), 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    (void)context;
    *limits = (struct ibv_device_attr){.fw_ver = "model", .vendor_id = VENDOR, .vendor_part_id = CONNECTX_7,
                                       .max_qp_rd_atom = 1 << MAX_READS_LOG, .max_qp_init_rd_atom = 1 << MAX_READS_LOG,
                                       .atomic_cap = IBV_ATOMIC_HCA, .phys_port_cnt = 1};
    return 0;
}

int(ibv_query_port)(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *state) {
    const struct ibv_port_attr ours = {
        .state = IBV_PORT_ACTIVE, .active_mtu = model.roce ? IBV_MTU_1024 : IBV_MTU_4096, .gid_tbl_len = 2,
        .max_msg_sz = 1 << 30, .pkey_tbl_len = 1, .lid = model.roce ? 0 : lid_of(context), .active_width = 2,
        .active_speed = 128, .link_layer = model.roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND};
    memcpy(state, &ours, offsetof(struct ibv_port_attr, port_cap_flags2));
    return port == 1 ? 0 : EINVAL;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    (void)context;
    return *key = 0xffff, port == 1 && index == 0 ? 0 : -1;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room, uint32_t flags, size_t size) {
    if (room < 2 || flags || size != sizeof *entries) return -EINVAL;
    const union ibv_gid gid = gid_of(lid_of(context));
    entries[0] = (struct ibv_gid_entry){gid, 0, 1, model.roce ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_IB, 0};
    entries[1] = (struct ibv_gid_entry){gid, ROCE_V2_GID, 1, IBV_GID_TYPE_ROCE_V2, 0};
    return model.roce ? 2 : 1;
}

#define OBJECT(type, pointer) (&OWNER(type, verbs, pointer)->object)
#define DESTROYER(name, verbs_type, type) \
    int name(struct verbs_type *pointer) { return object_destroy(OBJECT(type, pointer)), 0; }
DESTROYER(ibv_dealloc_pd, ibv_pd, pd)
DESTROYER(ibv_dereg_mr, ibv_mr, mr)
DESTROYER(ibv_destroy_ah, ibv_ah, ah)
DESTROYER(ibv_destroy_cq, ibv_cq, plain_cq)
DESTROYER(ibv_destroy_srq, ibv_srq, srq)
DESTROYER(ibv_destroy_qp, ibv_qp, dct)

/* A new object that uses `pd`, or null. */
static void *object_in(struct ibv_pd *pd, enum kind kind, size_t size) {
    struct object *object = object_new(kind, size, pd->context);
    if (object) object_use(object, OBJECT(pd, pd));
    return object;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct pd *pd = object_new(PD, sizeof *pd, context);
    return pd ? (pd->verbs.context = context, object_add(&pd->object), &pd->verbs) : NULL;
}

static struct ibv_mr *add_region(struct ibv_pd *pd, struct memory memory, uint64_t address, unsigned access) {
    if (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) && !(access & IBV_ACCESS_LOCAL_WRITE))
        return errno = EINVAL, NULL;
    if (!may_pin(memory.size)) return errno = ENOMEM, NULL;
    struct mr *mr = object_in(pd, MR, sizeof *mr);
    if (!mr) return NULL;
    mr->memory = memory, mr->address = address, mr->access = access;
    object_add(&mr->object);
    /* On an adapter the two are equal, which would hide their being mixed up. */
    mr->verbs = (struct ibv_mr){pd->context, pd, memory.base, memory.size, 0, mr->object.number << 8 | 1, mr->object.number << 8 | 2};
    return &mr->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *base, size_t size, uint64_t address, unsigned access) {
    const struct memory memory = memory_at(base, size);
    return memory.cuda_context && model.no_peermem ? (errno = EFAULT, NULL) : add_region(pd, memory, address, access);
}

/* A GPU's dma-buf cannot be mapped, so this takes the memory to be at the address that peers use. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t address, int file, int access) {
    if (model.no_dmabuf) return errno = EOPNOTSUPP, NULL;
    if (file < 0 || (offset ^ address) % 4096) return errno = EINVAL, NULL;
    return add_region(pd, memory_at((void *)address, size), address, access);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *path) {
    if (path->port_num != 1 || (model.roce && !path->is_global)) return errno = EINVAL, NULL;
    struct ah *ah = object_in(pd, AH, sizeof *ah);
    if (!ah) return NULL;
    ah->vector.rlid = htobe16(model.roce ? FIRST_UDP_PORT + 7 : path->dlid);
    if (path->is_global) {
        const uint8_t *gid = memcpy(ah->vector.rgid, path->grh.dgid.raw, 16);
        ah->vector.hop_limit = path->grh.hop_limit;
        ah->vector.grh_gid_fl = htobe32(!model.roce << 30 | path->grh.sgid_index << 20);
        if (model.roce) memcpy(ah->vector.rmac, (uint8_t[]){2, 0, 0, 1, gid[14], gid[15]}, 6);
    }
    return object_add(&ah->object), &ah->verbs;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *own, struct ibv_comp_channel *channel, int vector) {
    (void)own;
    if (entries < 1 || channel || vector) return errno = EINVAL, NULL;
    struct plain_cq *cq = object_new(PLAIN_CQ, sizeof *cq, context);
    return cq ? (object_add(&cq->object), &cq->verbs) : NULL;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wish) {
    struct srq *srq = wish->attr.max_wr ? object_in(pd, SRQ, sizeof *srq) : (errno = EINVAL, NULL);
    return srq ? (object_add(&srq->object), &srq->verbs) : NULL;
}

int mlx5dv_init_obj(struct mlx5dv_obj *objects, uint64_t kinds) {
    if (kinds & MLX5DV_OBJ_PD) objects->pd.out->pdn = OBJECT(pd, objects->pd.in)->number;
    if (kinds & MLX5DV_OBJ_AH) objects->ah.out->av = &OWNER(ah, verbs, objects->ah.in)->vector;
    return kinds & ~(MLX5DV_OBJ_PD | MLX5DV_OBJ_AH) ? EOPNOTSUPP : 0;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *wish, struct mlx5dv_qp_init_attr *kind) {
    if (model.no_dc) return errno = EOPNOTSUPP, NULL;
    if (wish->qp_type != IBV_QPT_DRIVER || wish->comp_mask != IBV_QP_INIT_ATTR_PD || wish->pd->context != context ||
        !wish->srq || !wish->recv_cq || kind->comp_mask != MLX5DV_QP_INIT_ATTR_MASK_DC ||
        kind->dc_init_attr.dc_type != MLX5DV_DCTYPE_DCT)
        return errno = EINVAL, NULL;
    struct dct *dct = object_in(wish->pd, DCT, sizeof *dct);
    if (!dct) return NULL;
    object_use(&dct->object, OBJECT(srq, wish->srq));
    object_use(&dct->object, OBJECT(plain_cq, wish->recv_cq));
    dct->key = kind->dc_init_attr.dct_access_key;
    dct->responder.pd = OBJECT(pd, wish->pd), dct->responder.masked_atomics = !model.no_masked_atomics;
    return object_add(&dct->object), &dct->verbs;
}

/* As the kernel does, this demands exactly these attributes, and numbers a target only at the end. */
int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *next, int mask) {
    struct dct *dct = OWNER(dct, verbs, verbs);
    if (strikes(&model.fail_call)) return ENOMEM;
    if (dct->responder.state == MLX5_QPC_STATE_RST && next->qp_state == IBV_QPS_INIT && next->port_num == 1 &&
        mask == (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS))
        return dct->responder.access = next->qp_access_flags, move_to(&dct->responder, MLX5_QPC_STATE_INIT);
    if (dct->responder.state == MLX5_QPC_STATE_INIT && next->qp_state == IBV_QPS_RTR && next->path_mtu &&
        next->ah_attr.is_global >= model.roce && mask == (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER))
        return verbs->qp_num = dct->object.number, move_to(&dct->responder, MLX5_QPC_STATE_RTR);
    return EINVAL;
}
