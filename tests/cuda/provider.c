/* FI_HMEM, called directly. It is linked with the provider's own test rig. */
#include "../mpi/provider/rig.h"

#include "../standin/standin.h"
#include "memory.h"

enum { ALL = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE };

static void open_with_gpu(void) {
    use_gpu(0);
    hints->caps |= FI_HMEM | FI_TAGGED | FI_RMA | FI_ATOMIC;
    open_pair();
    CHECK(info->caps & info->tx_attr->caps & info->rx_attr->caps & FI_HMEM);
}

static int describe(struct buffer buffer, enum fi_hmem_iface iface, struct fid_mr **mr) {
    static uint64_t keys;
    struct iovec piece = {buffer.at, buffer.length};
    struct fi_mr_attr attributes = {
        .mr_iov = &piece, .iov_count = 1, .access = ALL, .requested_key = ++keys, .iface = iface};
    return fi_mr_regattr(domain, &attributes, 0, mr);
}

static void deliver(struct buffer from, void *out, struct buffer to, void *in, size_t length) {
    OK(fi_trecv(right.ep, to.at, length, in, FI_ADDR_UNSPEC, 0, 0, CONTEXT(1)));
    OK(fi_tsend(left.ep, from.at, length, out, right.address, 0, CONTEXT(2)));
    EQUAL(success(right.cq).len, length);
    success(left.cq);
}

TEST(descriptors_are_trusted) {
    setenv("HALYARD_CUDA_DETECT", "no", 1);
    open_with_gpu();
    struct buffer gpu = allocate(PLAIN, MIB), other = allocate(PLAIN, MIB),
                  host = allocate(HOST, MIB);
    struct fid_mr *on_gpu, *target, *on_host;
    OK(describe(gpu, FI_HMEM_CUDA, &on_gpu));
    OK(describe(other, FI_HMEM_CUDA, &target));
    OK(describe(host, FI_HMEM_SYSTEM, &on_host));
    EQUAL(describe(host, FI_HMEM_ROCR, &(struct fid_mr *){0}), -FI_ENOSYS);
    for (size_t length = 4; length <= MIB; length *= 64) {
        fill(gpu.at, length, 1);
        deliver(gpu, fi_mr_desc(on_gpu), host, fi_mr_desc(on_host), length);
        EXPECT(host.at, length, 1);
        fill(gpu.at, length, 2);
        OK(fi_write(left.ep, gpu.at, length, fi_mr_desc(on_gpu), right.address, 0,
                    fi_mr_key(target), NULL));
        success(left.cq);
        EXPECT(other.at, length, 2);
    }
}

TEST(described_host_memory_costs_no_question) {
    open_with_gpu();
    struct buffer host = allocate(HOST, MIB), second = {.at = host.at + 64};
    struct fid_mr *mr;
    OK(describe(host, FI_HMEM_SYSTEM, &mr));
    long before = standin_count("cuPointerGetAttributes");
    deliver(host, fi_mr_desc(mr), second, fi_mr_desc(mr), 8);
    EQUAL(standin_count("cuPointerGetAttributes"), before);
    deliver(host, NULL, second, NULL, 8);
    CHECK(standin_count("cuPointerGetAttributes") > before);
}

TEST(undescribed_gpu_memory_is_found) {
    open_with_gpu();
    struct buffer from = allocate(PLAIN, MIB), to = allocate(POOL, MIB);
    fill(from.at, MIB, 1);
    deliver(from, NULL, to, NULL, MIB);
    EXPECT(to.at, MIB, 1);

    struct iovec pieces[] = {{from.at, 100}, {from.at + 100, 3000}};
    struct fi_msg_tagged message = {.msg_iov = pieces, .iov_count = 2, .addr = right.address};
    OK(fi_tsendmsg(left.ep, &message, FI_INJECT));
    fill(from.at, MIB, 2);
    OK(fi_trecv(right.ep, to.at + 8, 4096, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    EQUAL(success(right.cq).len, 3100);
    EXPECT(to.at + 8, 3100, 1);
    EQUAL(fi_atomic(left.ep, from.at, 1, NULL, right.address, 0, 0, FI_UINT64, FI_SUM, NULL),
          -FI_EOPNOTSUPP);
}
