/* Decodes one work request and carries it out. */
#include "model.h"

enum { SEGMENT = 16, MAX_MESSAGE = 1 << 30 };

/* The segments of a request that are still unread. */
struct reader {
    const char *next;
    size_t left;
};

static const void *take(struct reader *reader, size_t bytes) {
    REQUIRE(bytes <= reader->left, "a request is shorter than its opcode needs");
    reader->left -= bytes, reader->next += bytes;
    return reader->next - bytes;
}

static void read_destination(struct reader *reader, struct packet *packet) {
    const struct mlx5_wqe_av *vector = take(reader, SEGMENT);
    const bool full = be32toh(vector->dqp_dct) & MLX5_EXTENDED_UD_AV;
    REQUIRE(full || !(model.roce || model.no_compact_av), "this port takes no compact address vector");
    if (full) take(reader, sizeof *vector - SEGMENT);
    packet->is_dc = true;
    packet->dc_key = be64toh(vector->key.dc_key);
    packet->to_number = be32toh(vector->dqp_dct) & 0xffffff;
    packet->to_lid = be16toh(vector->rlid);
    if (model.roce)
        packet->to_lid = lid_behind(vector->rgid, vector->rmac, be32toh(vector->grh_gid_fl) >> 20 & 0xff,
                                    be16toh(vector->rlid), vector->hop_limit);
    model.dc_requests++;
}

static uint64_t operand(const char *operands, int index, unsigned width) {
    uint64_t value = 0;
    for (unsigned i = 0; i < width; i++) value = value << 8 | (uint8_t)operands[index * width + i];
    return value;
}

static void read_operands(struct reader *reader, unsigned opcode, unsigned modifier, struct packet *packet) {
    packet->is_masked = opcode == MLX5_OPCODE_ATOMIC_MASKED_CS || opcode == MLX5_OPCODE_ATOMIC_MASKED_FA;
    REQUIRE(packet->is_masked ? modifier == 8 || modifier == 9 : modifier == 0, "bad opmod %u", modifier);
    REQUIRE(!packet->is_masked || !model.no_masked_atomics, "this adapter has no masked atomics");
    const unsigned width = packet->length = modifier == 8 ? 4 : 8;
    const bool adds = opcode == MLX5_OPCODE_ATOMIC_FA || opcode == MLX5_OPCODE_ATOMIC_MASKED_FA;
    const char *operands = take(reader, packet->is_masked && !adds ? 4 * width : SEGMENT);
    packet->operation = adds ? ADD : SWAP;
    packet->value = operand(operands, 0, width);
    if (adds) {
        packet->mask = packet->is_masked ? operand(operands, 1, width) : 0;
        return;
    }
    packet->compare = operand(operands, 1, width);
    packet->mask = packet->is_masked ? operand(operands, 2, width) : UINT64_MAX;
    packet->compare_mask = packet->is_masked ? operand(operands, 3, width) : UINT64_MAX;
}

/* The local memory that a data segment names. */
struct local {
    struct mr *mr;
    size_t offset, length;
};

static struct local read_local(struct reader *reader, const struct qp *qp, unsigned access) {
    const struct mlx5_wqe_data_seg *data = take(reader, sizeof *data);
    const uint32_t length = be32toh(data->byte_count);
    REQUIRE(length && length <= MAX_MESSAGE, "a data segment has the length %#x", length);
    struct mr *mr = region_for(be32toh(data->lkey), qp->responder.pd, be64toh(data->addr), length, access);
    return (struct local){mr, mr ? be64toh(data->addr) - mr->address : 0, length};
}

/* Prints what the request does, in terms that hold however it is spelled. */
static void trace(const struct packet *packet, const struct local *local, const uint8_t *data) {
    static const char *const names[] = {"write", "read", "add", "swap"};
    printf("request %s lid=%u dct=%u dc_key=%#lx key=%#x address=%#lx length=%u", names[packet->operation],
           packet->to_lid, packet->is_dc ? packet->to_number : 0, packet->dc_key, packet->key,
           packet->address, packet->length);
    if (packet->operation == ADD) printf(" value=%#lx boundaries=%#lx", packet->value, packet->mask);
    else if (packet->operation == SWAP)
        printf(" value=%#lx mask=%#lx compare=%#lx compare_mask=%#lx", packet->value & packet->mask,
               packet->mask, packet->compare & packet->compare_mask, packet->compare_mask);
    else if (local->mr) printf(" lkey=%#x local=%#lx", local->mr->verbs.lkey, local->mr->address + local->offset);
    else
        for (unsigned i = 0; i < packet->length; i++) printf("%s%02x", i ? "" : " inline=", data[i]);
    puts("");
}

static int transfer(struct packet *packet, const struct local *local, const void *inlined) {
    uint8_t *data = malloc(packet->length + 1);
    if (inlined) memcpy(data, inlined, packet->length);
    else if (packet->operation == WRITE) {
        pthread_mutex_lock(&keys_lock);
        memory_settle(true);
        pthread_mutex_unlock(&keys_lock);
        memory_read(&local->mr->memory, local->offset, data, packet->length);
    }
    if (model.trace) trace(packet, local, data);
    const int syndrome = fabric_request(packet, data);
    if (!syndrome && packet->operation != WRITE) {
        if (packet->operation != READ && packet->length == 4) *(uint32_t *)data = htobe32(*(uint32_t *)data);
        else if (packet->operation != READ && model.big_endian) *(uint64_t *)data = htobe64(*(uint64_t *)data);
        pthread_mutex_lock(&keys_lock);
        memory_deliver(&local->mr->memory, local->offset, data, packet->length);
        pthread_mutex_unlock(&keys_lock);
    }
    free(data);
    return syndrome;
}

static int dump(struct reader *reader, const struct qp *qp, unsigned fence) {
    const struct local local = read_local(reader, qp, 0);
    if (!local.mr) return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (model.trace) printf("request dump fence=%#x length=%zu\n", fence, local.length);
    pthread_mutex_lock(&keys_lock);
    memory_settle(true);
    pthread_mutex_unlock(&keys_lock);
    model.dumps++;
    return 0;
}

int execute(struct qp *qp, const char *segments, unsigned count) {
    struct reader reader = {segments, count * SEGMENT};
    const struct mlx5_wqe_ctrl_seg *control = take(&reader, sizeof *control);
    const unsigned opcode = be32toh(control->opmod_idx_opcode) & 0xff;
    const unsigned modifier = be32toh(control->opmod_idx_opcode) >> 24;
    if (opcode == MLX5_OPCODE_NOP) return 0;
    if (opcode == MLX5_OPCODE_DUMP) return dump(&reader, qp, control->fm_ce_se & 0xe0);
    if (strikes(&model.fail_request)) return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;

    struct packet packet = {.from_lid = lid_of(qp->object.context), .from_number = qp->object.number,
                            .to_lid = qp->peer_lid, .to_number = qp->peer_number};
    if (qp->is_dci) read_destination(&reader, &packet);
    const struct mlx5_wqe_raddr_seg *remote = take(&reader, sizeof *remote);
    packet.address = be64toh(remote->raddr), packet.key = be32toh(remote->rkey);

    switch (opcode) {
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_READ:
        REQUIRE(modifier == 0, "bad opmod %u", modifier);
        packet.operation = opcode == MLX5_OPCODE_RDMA_READ ? READ : WRITE;
        break;
    case MLX5_OPCODE_ATOMIC_CS:
    case MLX5_OPCODE_ATOMIC_FA:
    case MLX5_OPCODE_ATOMIC_MASKED_CS:
    case MLX5_OPCODE_ATOMIC_MASKED_FA: read_operands(&reader, opcode, modifier, &packet); break;
    default: violation("no opcode %#x", opcode);
    }

    const struct mlx5_wqe_inl_data_seg *head = (const void *)reader.next;
    if (packet.operation == WRITE && reader.left && be32toh(head->byte_count) & MLX5_INLINE_SEG) {
        packet.length = be32toh(head->byte_count) & ~MLX5_INLINE_SEG;
        take(&reader, sizeof *head + packet.length);
        REQUIRE(reader.left < SEGMENT, "a request has segments after its inline data");
        return transfer(&packet, &(struct local){0}, head + 1);
    }
    const struct local local = read_local(&reader, qp, packet.operation == WRITE ? 0 : IBV_ACCESS_LOCAL_WRITE);
    REQUIRE(reader.left == 0, "a request has segments after its data");
    if (!local.mr) return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (packet.length && packet.length != local.length) return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    packet.length = local.length;
    return transfer(&packet, &local, NULL);
}
