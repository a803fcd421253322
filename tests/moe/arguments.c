/* The C API with no GPU, at one rank: its structs reach the kernels, and bad arguments are refused. */
#include <halyard/moe.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, halyard_moe_last_error()), exit(1)))
#define OK(call) REQUIRE((call) == HALYARD_OK)
#define REFUSED(call, status, text) REQUIRE((call) == HALYARD_##status && strstr(halyard_moe_last_error(), text))

/* A dispatch that differs from the good one in one field. */
#define REFUSED_WITH(field, value, status, text)                                                   \
    do {                                                                                           \
        halyard_moe_dispatch_arguments bad = dispatch;                                             \
        bad.field = value;                                                                         \
        REFUSED(halyard_moe_dispatch(buffer, &bad, NULL, NULL), status, text);                     \
    } while (0)

enum { TOKENS = 3, HIDDEN = 512, EXPERTS = 3, TOP_K = 2, GUARD = 0x5a };
enum { BF16_ONE = 0x3f80, BF16_TWO = 0x4000, BF16_FOUR = 0x4080, FP8_256 = 0x78 };
static const halyard_moe_shape SHAPE = {TOKENS, HIDDEN, EXPERTS};

static halyard_moe_buffer buffer;
static _Alignas(16) uint16_t x[TOKENS][HIDDEN], sums[TOKENS][HIDDEN];
static _Alignas(16) uint8_t rows[EXPERTS][TOKENS][HIDDEN], scales[EXPERTS][TOKENS][4], routing[4096];
static int64_t ids[TOKENS][TOP_K] = {{2, 0}, {-1, -1}, {2, -1}};
static const float weights[TOKENS][TOP_K] = {{0.5, 0.5}, {1, 1}, {2, 7}};
static int32_t counts[EXPERTS], totals[EXPERTS] = {10, 10, 10};

static const halyard_moe_dispatch_arguments dispatch = {
    .size = sizeof dispatch, .shape = SHAPE, .tokens = TOKENS, .top_k = TOP_K,
    .format = HALYARD_MOE_FP8_UE8M0, .input = x, .ids = ids[0], .output = rows, .scales = scales,
    .counts = counts, .routing = routing, .totals = totals};

static void results_are_where_the_header_says(void) {
    size_t bytes;
    OK(halyard_moe_sizes(SHAPE, 1, NULL, &bytes));
    memset(routing, GUARD, sizeof routing), memset(rows, GUARD, sizeof rows);
    for (int i = 0; i < TOKENS * HIDDEN; i++) x[i / HIDDEN][i % HIDDEN] = i < HIDDEN ? BF16_ONE : BF16_TWO;
    OK(halyard_moe_dispatch(buffer, &dispatch, NULL, NULL));
    REQUIRE(counts[0] == 1 && counts[1] == 0 && counts[2] == 2 && totals[2] == 12);
    REQUIRE(rows[2][1][HIDDEN - 1] == FP8_256 && rows[2][2][0] == GUARD && rows[1][0][0] == GUARD);
    REQUIRE(scales[2][0][3] == 127 - 8 && scales[2][1][0] == 127 - 7);
    struct { uint64_t ranges[EXPERTS]; int32_t sources[EXPERTS][TOKENS]; } start;
    memcpy(&start, routing, sizeof start);
    REQUIRE(start.ranges[2] == 2 && start.sources[2][0] == 0 && start.sources[2][1] == 2);

    /* The most that a dispatch can leave in its routing. */
    const int64_t all[TOKENS][EXPERTS] = {{0, 1, 2}, {0, 1, 2}, {0, 1, 2}};
    halyard_moe_dispatch_arguments full = dispatch;
    full.ids = all[0], full.top_k = EXPERTS;
    OK(halyard_moe_dispatch(buffer, &full, NULL, NULL));
    REQUIRE(routing[bytes - 1] != GUARD && routing[bytes] == GUARD);

    halyard_moe_pending pending;
    void *outputs;
    OK(halyard_moe_dispatch(buffer, &dispatch, NULL, &pending));
    OK(halyard_moe_receive(buffer, pending, NULL));
    REFUSED(halyard_moe_receive(buffer, pending, NULL), INVALID, "not in flight");
    OK(halyard_moe_outputs(buffer, SHAPE, NULL, &outputs));
    for (int i = 0; i < EXPERTS * TOKENS * HIDDEN; i++) ((uint16_t *)outputs)[i] = BF16_TWO;
    const halyard_moe_combine_arguments combine = {
        .size = sizeof combine, .shape = SHAPE, .tokens = TOKENS, .top_k = TOP_K, .input = outputs,
        .ids = ids[0], .weights = weights[0], .routing = routing, .output = sums};
    OK(halyard_moe_combine(buffer, &combine, NULL, NULL));
    REQUIRE(sums[0][0] == BF16_TWO && sums[1][9] == 0 && sums[2][HIDDEN - 1] == BF16_FOUR);

    memset(routing, 0xff, sizeof routing);
    OK(halyard_moe_combine(buffer, &combine, NULL, NULL));
    REFUSED(halyard_moe_check(buffer, NULL), INVALID, "the routing of one dispatch");
    OK(halyard_moe_clear_fault(buffer));
}

static void bad_arguments_are_refused(void) {
    REFUSED_WITH(size, 8, INVALID, "sizeof");
    REFUSED_WITH(tokens, TOKENS + 1, INVALID, "the number of tokens is 4");
    REFUSED_WITH(top_k, 0, INVALID, "top-k is 0");
    REFUSED_WITH(format, 4, INVALID, "the format is 4");
    REFUSED_WITH(shape.hidden, 500, INVALID, "multiple of 128");
    REFUSED_WITH(shape.max_tokens, 4097, INVALID, "to 4096");
    REFUSED_WITH(shape.experts, 64, LIMIT, "needs a buffer of");
    REFUSED_WITH(input, &x[0][1], INVALID, "aligned to 16");
    REFUSED_WITH(scales, NULL, INVALID, "`scales` is null");
    REFUSED(halyard_moe_dispatch(buffer, NULL, NULL, NULL), INVALID, "is null");
    REFUSED(halyard_moe_dispatch(NULL, &dispatch, NULL, NULL), INVALID, "is null");
    REFUSED(halyard_moe_mask(buffer, 1, 1, NULL), INVALID, "no rank 1 of 1");
    REFUSED(halyard_moe_sizes(SHAPE, 2, NULL, NULL), INVALID, "multiple of 2");
    REFUSED(halyard_moe_sizes(SHAPE, 0, NULL, NULL), INVALID, "ranks is 0");
}

/* Otherwise this rank would divide its buffer as no other does. */
static void refused_call_is_not_the_first(void) {
    halyard_moe_dispatch_arguments narrow = dispatch;
    narrow.shape = (halyard_moe_shape){1, HIDDEN, 1};
    REFUSED(halyard_moe_dispatch(buffer, &narrow, NULL, NULL), INVALID, "the number of tokens is 3");
}

static void fault_sticks_until_cleared(void) {
    int rank = 0;
    ids[1][1] = EXPERTS;
    OK(halyard_moe_dispatch(buffer, &dispatch, NULL, NULL));
    REFUSED(halyard_moe_check(buffer, &rank), INVALID, "token 1 has the id 3");
    ids[1][1] = -1;
    REFUSED(halyard_moe_dispatch(buffer, &dispatch, NULL, NULL), INVALID, "token 1 has the id 3");
    REQUIRE(rank == -1 && counts[2] == 2);
    OK(halyard_moe_reset(buffer));
    OK(halyard_moe_dispatch(buffer, &dispatch, NULL, NULL));
    OK(halyard_moe_check(buffer, NULL));
}

int main(void) {
    halyard_device_options options = {.size = sizeof options, .gpu = HALYARD_DEVICE_CPU};
    OK(halyard_moe_open(&options, &SHAPE, 0, &buffer));
    refused_call_is_not_the_first();
    results_are_where_the_header_says();
    bad_arguments_are_refused();
    fault_sticks_until_cleared();
    OK(halyard_moe_close(buffer));
    REFUSED(halyard_moe_close(buffer), INVALID, "not an open buffer");
    puts("passed");
}
