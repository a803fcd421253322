/* Drives Open MPI's convertors. */
#include "layout.h"

opal_convertor_t *convertor_create(const void *base, size_t count, ompi_datatype_t *type,
                                   enum direction direction) {
    opal_convertor_t *convertor = OBJ_NEW(opal_convertor_t);
    if (!convertor) {
        log_error("no memory is left to convert a datatype");
        component_abort();
    }
    OBJ_RETAIN(type);
    const opal_convertor_t *model = ompi_mpi_local_convertor;
    if (direction == SENDING)
        opal_convertor_copy_and_prepare_for_send(model, &type->super, count, base, 0, convertor);
    else
        opal_convertor_copy_and_prepare_for_recv(model, &type->super, count, base, 0, convertor);
    return convertor;
}

void convertor_destroy(opal_convertor_t *convertor) {
    ompi_datatype_t *type = (ompi_datatype_t *)convertor->pDesc;
    OBJ_RELEASE(convertor);
    OBJ_RELEASE(type);
}

size_t convertor_pack(opal_convertor_t *convertor, void *into, size_t room) {
    uint32_t pieces = 1;
    struct iovec piece = {into, room};
    return opal_convertor_pack(convertor, &piece, &pieces, &room) < 0 ? 0 : room;
}

struct data convertor_next_run(opal_convertor_t *convertor) {
    uint32_t pieces = 1;
    size_t length = 0;
    struct iovec piece = {NULL, 0};
    opal_convertor_raw(convertor, &piece, &pieces, &length);
    return (struct data){piece.iov_base, length};
}

void convertor_unpack(opal_convertor_t *convertor, const void *from, size_t length) {
    uint32_t pieces = 1;
    struct iovec piece = {(void *)from, length};
    opal_convertor_unpack(convertor, &piece, &pieces, &length);
}
