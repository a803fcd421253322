/* From an MPI buffer, count and datatype to bytes: in place if they are contiguous, and else
 * through one of Open MPI's convertors. */
#pragma once

#include "pml.h"

/* A buffer as MPI describes it. With MPI_BOTTOM, `base` is null and the type has the addresses. */
struct layout {
    const void *base;
    size_t count;
    ompi_datatype_t *type;
};

enum direction { SENDING, RECEIVING };

ALWAYS_INLINE struct data data_of(struct layout layout) {
    const opal_datatype_t *type = &layout.type->super;
    return (struct data){(void *)((uintptr_t)layout.base + type->true_lb),
                         layout.count * type->size};
}

/* Whether any number of elements are contiguous. */
ALWAYS_INLINE bool is_dense(const ompi_datatype_t *type) {
    unsigned dense = OPAL_DATATYPE_FLAG_CONTIGUOUS | OPAL_DATATYPE_FLAG_NO_GAPS;
    return (type->super.flags & dense) == dense;
}

ALWAYS_INLINE bool is_contiguous(struct layout layout) {
    return OPAL_LIKELY(is_dense(layout.type)) || data_of(layout).length == 0 ||
           (layout.count == 1 && layout.type->super.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS);
}

opal_convertor_t *convertor_create(const void *base, size_t count, ompi_datatype_t *type,
                                   enum direction direction);
void convertor_destroy(opal_convertor_t *convertor);

/* The convertor that the layout needs, if any. It keeps the datatype alive. */
ALWAYS_INLINE opal_convertor_t *convertor_for(struct layout layout, enum direction direction) {
    if (is_contiguous(layout))
        return NULL;
    return convertor_create(layout.base, layout.count, layout.type, direction);
}

ALWAYS_INLINE void convertor_release(opal_convertor_t *convertor) {
    if (OPAL_UNLIKELY(convertor))
        convertor_destroy(convertor);
}
