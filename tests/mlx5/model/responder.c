/* The target's side of a request: who may ask, which memory, and what an atomic computes. */
#include "model.h"

struct mr *region_for(uint32_t key, const struct object *pd, uint64_t address, size_t length, unsigned access) {
    struct mr *mr = object_find(MR, key >> 8);
    const bool remote = access & ~IBV_ACCESS_LOCAL_WRITE;
    if (!mr || key != (remote ? mr->verbs.rkey : mr->verbs.lkey)) return NULL;
    if (mr->object.uses[0] != pd || (mr->access & access) != access) return NULL;
    const uint64_t offset = address - mr->address;
    return offset <= mr->memory.size && length <= mr->memory.size - offset ? mr : NULL;
}

/* Null where an adapter would drop the packet. */
static struct responder *addressee(const struct packet *packet) {
    struct dct *dct = packet->is_dc ? object_find(DCT, packet->to_number) : NULL;
    struct qp *qp = packet->is_dc ? NULL : object_find(QP, packet->to_number);
    if (dct && lid_of(dct->object.context) == packet->to_lid && dct->key == packet->dc_key)
        return &dct->responder;
    if (qp && lid_of(qp->object.context) == packet->to_lid && qp->peer_lid == packet->from_lid &&
        qp->peer_number == packet->from_number)
        return &qp->responder;
    return NULL;
}

static uint64_t updated(const struct packet *packet, uint64_t old) {
    const uint64_t value = packet->value, mask = packet->mask;
    /* No carry leaves a field's top bit. */
    if (packet->operation == ADD) return ((old & ~mask) + (value & ~mask)) ^ ((old ^ value) & mask);
    return (old ^ packet->compare) & packet->compare_mask ? old : (old & ~mask) | (value & mask);
}

static int carry_out(const struct responder *responder, const struct packet *packet, void *data) {
    const unsigned access = packet->operation == WRITE  ? IBV_ACCESS_REMOTE_WRITE
                            : packet->operation == READ ? IBV_ACCESS_REMOTE_READ
                                                        : IBV_ACCESS_REMOTE_ATOMIC;
    if (!(responder->access & access) || (packet->is_masked && !responder->masked_atomics) ||
        (access == IBV_ACCESS_REMOTE_ATOMIC && packet->address % packet->length))
        return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    if (packet->length == 0) return 0;
    const struct mr *mr = region_for(packet->key, responder->pd, packet->address, packet->length, access);
    if (!mr) return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;

    const size_t offset = packet->address - mr->address;
    if (packet->operation == WRITE) return memory_deliver(&mr->memory, offset, data, packet->length), 0;
    if (packet->operation == READ) memory_settle(true);
    memory_read(&mr->memory, offset, data, packet->length);
    if (packet->operation == READ) return 0;
    uint64_t word = 0;
    memcpy(&word, data, packet->length);
    memory_write(&mr->memory, offset, &(uint64_t){updated(packet, word)}, packet->length);
    return 0;
}

int respond(const struct packet *packet, void *data) {
    int syndrome = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    pthread_mutex_lock(&keys_lock);
    struct responder *responder = addressee(packet);
    if (responder && (responder->state == MLX5_QPC_STATE_RTR || responder->state == MLX5_QPC_STATE_RTS)) {
        syndrome = carry_out(responder, packet, data);
        if (syndrome && !packet->is_dc) responder->state = MLX5_QPC_STATE_ERR;
    }
    pthread_mutex_unlock(&keys_lock);
    return syndrome;
}
