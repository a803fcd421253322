/* Registration, reads, writes and atomics. */
#include "rig.h"

static const uint64_t ALL = FI_REMOTE_READ | FI_REMOTE_WRITE, KEY = 42;

static struct fid_mr *expose(void *memory, size_t length, uint64_t access, uint64_t key) {
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, memory, length, access, 0, key, 0, &mr, NULL));
    return mr;
}

/* Writes and reads each size at `address`, which is where `target` lies under `key`. */
static void write_and_read(unsigned char *target, size_t most, uint64_t address, uint64_t key) {
    for (size_t length = 1; length <= most; length *= 32) {
        unsigned char *out = numbered(length, 1), *in = malloc(length);
        OK(fi_write(left.ep, out, length, NULL, right.address, address, key, CONTEXT(1)));
        EQUAL(success(left.cq).flags, FI_RMA | FI_WRITE);
        CHECK(is_numbered(target, length, 1));
        OK(fi_read(left.ep, in, length, NULL, right.address, address, key, CONTEXT(2)));
        CHECK(success(left.cq).flags == (FI_RMA | FI_READ) && is_numbered(in, length, 1));
    }
    expect_silence(right.cq);
}

TEST(chosen_keys_and_offsets_reach_memory_registered_before_the_endpoint) {
    static unsigned char target[(1 << 20) + 5];
    struct fid_mr *mr;
    open_domain();
    struct fid_mr *early = expose(target, sizeof target, ALL, KEY);
    EQUAL(fi_mr_key(early), KEY);
    EQUAL(fi_mr_reg(domain, target, 1, ALL, 0, KEY, 0, &mr, NULL), -FI_ENOKEY);
    open_pair();
    write_and_read(target + 5, 1 << 20, 5, KEY);
    OK(fi_close(&early->fid));
    /* The whole address space, as MPICH has it for dynamic windows. */
    memset(target, 0, sizeof target);
    mr = expose(NULL, SIZE_MAX, ALL, KEY);
    write_and_read(target, 1 << 20, (uintptr_t)target, KEY);
    OK(fi_close(&mr->fid));
}

TEST(providers_keys_and_virtual_addresses_reach_memory) {
    static unsigned char target[1 << 20];
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    open_pair();
    struct fid_mr *mr = expose(target, sizeof target, ALL, 0), *twin = expose(target, 1, ALL, 0);
    CHECK(fi_mr_key(mr) != fi_mr_key(twin));
    write_and_read(target, sizeof target, (uintptr_t)target, fi_mr_key(mr));
    OK(fi_close(&mr->fid));
    OK(fi_close(&twin->fid));
}

TEST(pieces_pair_up_across_regions_and_complete_once) {
    char first[] = "......", second[] = "......", in[8] = "";
    open_pair();
    expose(first, 6, ALL, 1);
    expose(second, 6, ALL, 2);
    struct fi_rma_iov remote[] = {{1, 4, 1}, {0, 0, 1}, {3, 3, 2}};
    struct fi_msg_rma message = {.msg_iov = (struct iovec[]){{"ab", 2}, {"cdefg", 5}},
                                 .iov_count = 2, .addr = right.address, .rma_iov = remote,
                                 .rma_iov_count = 3};
    OK(fi_writemsg(left.ep, &message, FI_DELIVERY_COMPLETE));
    success(left.cq);
    CHECK(!strcmp(first, ".abcd.") && !strcmp(second, "...efg"));
    message.msg_iov = (struct iovec[]){{in, 6}, {in + 6, 1}};
    OK(fi_readmsg(left.ep, &message, 0));
    success(left.cq);
    CHECK(!strcmp(in, "abcdefg"));
    message.rma_iov_count = 1;
    EQUAL(fi_readmsg(left.ep, &message, 0), -FI_EINVAL);
    expect_silence(left.cq);
}

TEST(completion_data_reaches_the_target_after_the_bytes) {
    static unsigned char target[1 << 20];
    open_pair();
    expose(target, sizeof target, ALL, KEY);
    OK(fi_writedata(left.ep, numbered(sizeof target, 3), sizeof target, NULL, 77, right.address, 0,
                    KEY, NULL));
    struct fi_cq_tagged_entry entry = success(right.cq);
    CHECK(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && entry.data == 77);
    CHECK(entry.len == sizeof target && is_numbered(target, sizeof target, 3));
    success(left.cq);
    OK(fi_inject_writedata(left.ep, "ab", 3, 78, right.address, 0, KEY));
    CHECK(success(right.cq).data == 78 && !strcmp((char *)target, "ab"));
    OK(fi_inject_writedata(left.ep, "ab", 3, 79, right.address, 0, KEY + 1));
    failure(left.cq, FI_EACCES);
    expect_silence(right.cq);
}

TEST(wrong_key_range_right_or_alignment_fails_with_its_cause_and_touches_nothing) {
    uint64_t words[2] = {0}, one = 1;
    struct fid_cntr *counter;
    left = prepare_side();
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){0}, &counter, NULL));
    OK(fi_ep_bind(left.ep, &counter->fid, FI_READ | FI_WRITE));
    enable_side(&left, FI_SELECTIVE_COMPLETION);
    right = open_side();
    expose(words, sizeof words, ALL, 1);
    expose(words, sizeof words, FI_REMOTE_READ, 2);
    expose(words, sizeof words, FI_READ | FI_WRITE, 3);
    OK(fi_close(&expose(words, sizeof words, ALL, 4)->fid));
    static const struct {
        uint64_t address, key;
        const char *cause;
    } mistakes[] = {{9, 1, "inside"}, {0, 2, "right"}, {0, 3, "key"}, {0, 4, "key"}};
    for (size_t at = 0; at < LENGTH(mistakes); at++) {
        OK(fi_write(left.ep, &one, 8, NULL, right.address, mistakes[at].address, mistakes[at].key,
                    CONTEXT(at)));
        struct fi_cq_err_entry entry = failure(left.cq, FI_EACCES);
        EQUAL(entry.op_context, at);
        const char *cause = fi_cq_strerror(left.cq, entry.prov_errno, entry.err_data, NULL, 0);
        CHECK(strstr(cause, mistakes[at].cause));
    }
    OK(fi_inject_atomic(left.ep, &one, 1, right.address, 4, 1, FI_UINT64, FI_SUM));
    failure(left.cq, FI_EINVAL);
    OK(fi_inject_write(left.ep, &one, 8, right.address, 8, 1));
    OK(fi_cntr_wait(counter, 1, -1));
    CHECK(fi_cntr_readerr(counter) == LENGTH(mistakes) + 1 && words[0] == 0 && words[1] == 1);
    expect_silence(left.cq);
    OK(fi_close(&counter->fid));
}

/* What `op` leaves in a word, by the bits, which suits each type that is offered. */
static uint64_t outcome(enum fi_datatype type, enum fi_op op, uint64_t word, uint64_t operand,
                        uint64_t expected) {
    bool less = type == FI_INT32   ? (int32_t)word < (int32_t)operand
                : type == FI_INT64 ? (int64_t)word < (int64_t)operand
                                   : word < operand;
    switch (op) {
    case FI_MIN: return less ? word : operand;
    case FI_MAX: return less ? operand : word;
    case FI_LOR: return word || operand;
    case FI_LAND: return word && operand;
    case FI_LXOR: return !word != !operand;
    case FI_SUM: return word + operand;
    case FI_BOR: return word | operand;
    case FI_BAND: return word & operand;
    case FI_BXOR: return word ^ operand;
    case FI_ATOMIC_READ: return word;
    case FI_ATOMIC_WRITE: return operand;
    default: EQUAL(op, FI_CSWAP); return word == expected ? operand : word;
    }
}

static _Alignas(8) unsigned char elements[4 * 8];

static uint64_t element(const unsigned char *array, size_t index, size_t size) {
    uint64_t wide;
    uint32_t narrow;
    memcpy(size == 8 ? (void *)&wide : &narrow, array + index * size, size);
    return size == 8 ? wide : narrow;
}

/* Runs one atomic on three elements, and returns the call's result. */
static ssize_t try_atomic(uint64_t family, enum fi_datatype type, enum fi_op op, size_t size) {
    unsigned char *before = numbered(sizeof elements, op), *operands = numbered(24, 99);
    unsigned char expected[24] = {0}, results[24];
    memset(before + size, 0, size);
    memcpy(elements, before, sizeof elements);
    memcpy(expected, before, size);
    fi_addr_t to = right.address;
    ssize_t result =
        family == 0 ? fi_atomic(left.ep, operands, 3, NULL, to, 0, KEY, type, op, NULL)
        : family == FI_FETCH_ATOMIC
            ? fi_fetch_atomic(left.ep, operands, 3, NULL, results, NULL, to, 0, KEY, type, op, NULL)
            : fi_compare_atomic(left.ep, operands, 3, NULL, expected, NULL, results, NULL, to, 0,
                                KEY, type, op, NULL);
    if (result != 0)
        return result;
    EQUAL(success(left.cq).flags, FI_ATOMIC | (family ? FI_READ : FI_WRITE));
    for (size_t at = 0; at < 3; at++) {
        uint64_t wanted = outcome(type, op, element(before, at, size), element(operands, at, size),
                                  element(expected, at, size));
        EQUAL(element(elements, at, size), size == 8 ? wanted : (uint32_t)wanted);
    }
    EQUAL(element(elements, 3, size), element(before, 3, size));
    CHECK(!family || !memcmp(results, before, 3 * size));
    return 0;
}

TEST(atomics_work_exactly_where_they_are_offered) {
    static const uint64_t families[] = {0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
    int offered = 0;
    open_pair();
    expose(elements, sizeof elements, ALL, KEY);
    for (size_t family = 0; family < LENGTH(families); family++)
        for (int type = FI_INT8; type <= FI_LONG_DOUBLE_COMPLEX; type++)
            for (int op = FI_MIN; op <= FI_MSWAP; op++) {
                struct fi_atomic_attr limits = {.size = 4};
                int answer = fi_query_atomic(domain, type, op, &limits, families[family]);
                EQUAL(try_atomic(families[family], type, op, limits.size), answer);
                offered += answer == 0;
            }
    /* Twenty-two on each of four integer types, and three on each of two floating ones. */
    EQUAL(offered, 4 * 22 + 2 * 3);
}

TEST(atomics_take_their_arrays_in_pieces) {
    uint64_t words[] = {1, 2, 3, 4}, operands[] = {10, 20, 30}, old[3];
    fi_addr_t to = (open_pair(), right.address);
    expose(words, sizeof words, ALL, KEY);
    struct fi_ioc from[] = {{operands, 1}, {operands + 1, 2}}, into[] = {{old, 2}, {old + 2, 1}};
    struct fi_ioc expected = {(uint64_t[]){31, 0, 93}, 3};
    struct fi_msg_atomic message = {
        .msg_iov = from, .iov_count = 2, .addr = to, .datatype = FI_UINT64, .op = FI_SUM,
        .rma_iov = (struct fi_rma_ioc[]){{0, 2, KEY}, {16, 1, KEY}}, .rma_iov_count = 2};
    OK(fi_atomicv(left.ep, from, NULL, 2, to, 0, KEY, FI_UINT64, FI_SUM, NULL));
    OK(fi_atomicmsg(left.ep, &message, 0));
    OK(fi_fetch_atomicmsg(left.ep, &message, into, NULL, 2, 0));
    for (int operation = 0; operation < 3; operation++)
        success(left.cq);
    CHECK(old[0] == 21 && old[1] == 42 && old[2] == 63);
    message.op = FI_CSWAP;
    OK(fi_compare_atomicmsg(left.ep, &message, &expected, NULL, 1, into, NULL, 2, 0));
    success(left.cq);
    OK(fi_compare_atomicv(left.ep, from, NULL, 2, &(struct fi_ioc){(uint64_t[]){0, 62, 0}, 3}, NULL,
                          1, into, NULL, 2, to, 0, KEY, FI_UINT64, FI_CSWAP, NULL));
    success(left.cq);
    OK(fi_fetch_atomicv(left.ep, from, NULL, 2, into, NULL, 2, to, 8, KEY, FI_UINT64,
                        FI_ATOMIC_READ, NULL));
    success(left.cq);
    CHECK(words[0] == 10 && old[0] == 20 && old[1] == 30 && old[2] == 4);
}

TEST(contended_atomics_add_up_while_their_target_makes_no_calls) {
    enum { RANKS = 3, ADDS = 500 };
    static uint64_t words[1 + RANKS];
    uint64_t one = 1, earlier, last = 0, rank = start_ranks(RANKS);
    expose(words, sizeof words, ALL, KEY);
    meet();
    for (int add = 0; rank != 0 && add < ADDS; add++) {
        OK(fi_inject_atomic(left.ep, &one, 1, 0, 0, KEY, FI_UINT64, FI_SUM));
        OK(fi_fetch_atomic(left.ep, &one, 1, NULL, &earlier, NULL, 0, 0, KEY, FI_UINT64, FI_SUM,
                           NULL));
        EQUAL(fi_cq_sread(left.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), 1);
        CHECK(earlier > last);
        last = earlier + 1;
    }
    if (rank != 0) {
        OK(fi_write(left.ep, &rank, 8, NULL, 0, 8 * rank, KEY, NULL));
        success(left.cq);
        OK(fi_read(left.ep, &earlier, 8, NULL, 0, 8 * rank, KEY, NULL));
        success(left.cq);
        EQUAL(earlier, rank);
    }
    finish_ranks();
    CHECK(words[0] == 2 * ADDS * (RANKS - 1) && words[1] == 1 && words[2] == 2);
}
