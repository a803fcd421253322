/* Expert-parallel dispatch and combine for mixture-of-experts inference. Link with -lhalyard_moe.
 *
 * Statuses and structs that start with `size` are as in <halyard.h>. A `stream` is a cudaStream_t or
 * CUstream of the rank's GPU, and arrays are in that GPU's memory. No call that takes a stream waits
 * for the GPU, so a CUDA graph can hold it.
 *
 * All ranks make the same calls in the same order. A rank's calls must run one after another on its
 * GPU: use one stream, or order the streams with events. */
#ifndef HALYARD_MOE_H
#define HALYARD_MOE_H

#include <halyard/device.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct halyard_moe_buffer_handle *halyard_moe_buffer;

/* What all ranks agree on in a call. Below, `local` is experts / ranks, the experts of one rank, and
 * `capacity` is ranks * max_tokens, the rows of one expert. It will never gain a field. */
typedef struct halyard_moe_shape {
    uint32_t max_tokens; /* The most that any rank sends, up to 4096. */
    uint32_t hidden;     /* A multiple of 128, up to 65536. */
    uint32_t experts;    /* A multiple of the ranks, up to 4096. Rank 0 has the first `local`. */
} halyard_moe_shape;

/* What went wrong in this thread's latest call of this header that did not return HALYARD_OK. */
const char *halyard_moe_last_error(void);

/* The size of a buffer that serves the shape, and of a dispatch's `routing`. Either may be null. */
halyard_status halyard_moe_sizes(halyard_moe_shape shape, int ranks, size_t *buffer_bytes,
                                 size_t *routing_bytes);

/* Collective. Opens a communicator of its own, and a buffer of `bytes`, or of what `shape` needs if
 * that is more. `options` and `shape` may be null, and `options->signals` should be zero. The first
 * call's shape settles how the bytes are divided, so let it be the largest. */
halyard_status halyard_moe_open(const halyard_device_options *options, const halyard_moe_shape *shape,
                                size_t bytes, halyard_moe_buffer *buffer);

/* Waits for the GPU, and closes as halyard_device_close does. No other thread may be in a call. */
halyard_status halyard_moe_close(halyard_moe_buffer buffer);

/* This rank, the number of ranks, and the GPU's ordinal. Each may be null. */
halyard_status halyard_moe_identify(halyard_moe_buffer buffer, int *rank, int *ranks, int *gpu);

/* As halyard_device_route. */
halyard_status halyard_moe_route(halyard_moe_buffer buffer, int rank, uint32_t *route);

/* How dispatch delivers tokens. Each FP8 format is E4M3, with a scale for each 128 channels. */
enum {
    HALYARD_MOE_BF16,
    HALYARD_MOE_FP8,              /* Scales are floats. */
    HALYARD_MOE_FP8_POWER_OF_TWO, /* Scales are floats, rounded up to powers of two. */
    HALYARD_MOE_FP8_UE8M0 /* Their exponent bytes, four to a word. `hidden` is a multiple of 512. */
};

/* `input` and `output` are aligned to 16, and `routing` to 8. */
typedef struct halyard_moe_dispatch_arguments {
    size_t size;
    halyard_moe_shape shape;
    uint32_t tokens;    /* From 0 to max_tokens. */
    uint32_t top_k;     /* From 1 to 16. */
    uint32_t format;    /* The same on all ranks. */
    const void *input;  /* BF16 [tokens][hidden]. */
    const int64_t *ids; /* [tokens][top_k]. -1 is no expert. */
    void *output;       /* [local][capacity][hidden]. Rows are packed, by rank and then token. */
    void *scales;       /* [local][hidden / 128][capacity] of 4 bytes; hidden / 512 in UE8M0. */
    int32_t *counts;    /* [local]: how many rows each expert has got. */
    /* For the combine. It starts with uint64_t [local][ranks], a rank's first row times 2^32 plus its
     * count, and int32_t [local][capacity], each row's token. */
    void *routing;
    int32_t *totals; /* Null, or [local], to which the counts are added. */
    int64_t *waits;  /* Null, or [ranks], to which the nanoseconds waited for each are added. */
} halyard_moe_dispatch_arguments;

typedef struct halyard_moe_combine_arguments {
    size_t size;
    halyard_moe_shape shape;
    uint32_t tokens, top_k;
    uint32_t reserved;
    const void *input;    /* BF16 [local][capacity][hidden]: the experts' outputs, row for row. */
    const int64_t *ids;   /* The dispatch's, of which any may have become -1. */
    const float *weights; /* [tokens][top_k]. */
    const void *routing;  /* The dispatch's. */
    void *output;         /* BF16 [tokens][hidden]: the weighted sums. */
    int64_t *waits;
} halyard_moe_combine_arguments;

/* A call whose send half has been launched. Two dispatches and two combines may be in flight. */
typedef uint64_t halyard_moe_pending;

/* Each launches both halves if `pending` is null, and otherwise the send half. While there is a fault,
 * they return it and do nothing. */
halyard_status halyard_moe_dispatch(halyard_moe_buffer buffer,
                                    const halyard_moe_dispatch_arguments *arguments, void *stream,
                                    halyard_moe_pending *pending);
halyard_status halyard_moe_combine(halyard_moe_buffer buffer,
                                   const halyard_moe_combine_arguments *arguments, void *stream,
                                   halyard_moe_pending *pending);

/* Launches the receive half. If there is a fault already, it does so and then returns that. */
halyard_status halyard_moe_receive(halyard_moe_buffer buffer, halyard_moe_pending pending,
                                   void *stream);

/* Where the experts may write the `input` of the next combine, which spares it a copy. What follows
 * on the stream may write there, until that combine. */
halyard_status halyard_moe_outputs(halyard_moe_buffer buffer, halyard_moe_shape shape, void *stream,
                                   void **outputs);

/* HALYARD_OK, or the class of the first fault in the kernels that have run so far. `rank`, unless it
 * is null, gets the rank that did not answer and is now masked, or -1. It does not wait for the GPU. */
halyard_status halyard_moe_check(halyard_moe_buffer buffer, int *rank);

/* Forgets the fault. Masks stay as they are. */
halyard_status halyard_moe_clear_fault(halyard_moe_buffer buffer);

#define HALYARD_MOE_ALL_RANKS (-1)

/* From this point of the stream on, this rank neither sends to a masked rank nor waits for it, and it
 * adds nothing. Masking the rank that a fault names clears the fault. */
halyard_status halyard_moe_mask(halyard_moe_buffer buffer, int rank, int masked, void *stream);

/* Writes to `masks`, [ranks], 1 for each masked rank and 0 for each other. */
halyard_status halyard_moe_read_masks(halyard_moe_buffer buffer, int32_t *masks, void *stream);

/* Replaces HALYARD_DEVICE_TIMEOUT at once, also for kernels that are running or in a graph. */
halyard_status halyard_moe_set_timeout(halyard_moe_buffer buffer, halyard_timeout timeout);

/* Collective, masked ranks included. Waits for the GPU, drops the calls in flight, the fault and the
 * masks, and puts the ranks back in step. Graphs stay valid. */
halyard_status halyard_moe_reset(halyard_moe_buffer buffer);

#ifdef __cplusplus
}
#endif

#endif
