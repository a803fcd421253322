// What only a GPU can show: bulk copies, and progress while the GPU is taken up. It needs two ranks.
#include "harness.cuh"

namespace {

constexpr u32 TILE_WORDS = 1024, TILE = 8 * TILE_WORDS, TILES = 4;

// Tiles go through shared memory, where they are changed, to a direct peer or to a local buffer.
KERNEL(Bulk) {
#ifdef HALYARD_HAS_BULK_COPY
    __shared__ __align__(128) u64 tile[TILE_WORDS];
    __shared__ BulkLoad load;
    u64 *words = static_cast<u64 *>(s.window.local);
    for (u32 i = group.rank(); i < TILES * TILE_WORDS; i += group.size()) words[i] = mix(s.rank, 0, i);
    if (group.rank() == 0) load.init();
    bulk_fence(), group.sync();

    const Remote there = c.at(s.window, s.next, TILES * TILE);
    const Local staging = local(s.window, 2 * TILES * TILE);
    char *to = there.pointer() ? there.pointer() : staging.pointer;
    for (u32 n = 0; n < TILES; n++) {
        if (group.rank() == 0) bulk_flush(), load.start(tile, words + n * TILE_WORDS, TILE);
        OK(c.wait_until([&] { return load.has_landed(n); }));
        for (u32 i = group.rank(); i < TILE_WORDS; i += group.size()) tile[i]++;
        bulk_fence(), group.sync();
        if (group.rank() == 0) bulk_store(to + n * TILE, tile, TILE);
    }
    if (group.rank() == 0) bulk_quiet();
    OK(c.put(there, staging, there.pointer() ? 0 : TILES * TILE, increment(c.signal_at(s.next, 0))));
    OK(c.wait_signal(0, 1));
    for (u32 i = group.rank(); i < TILES * TILE_WORDS; i += group.size())
        EXPECT(words[TILES * TILE_WORDS + i] == mix(s.previous, 0, i) + 1);
    OK(c.quiet());
#endif
}

void bulk(Rig &rig) {
    int major;
    CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    if (major < 9) FAIL("%s", "skipped: bulk copies need sm_90");
    rig.allocate(3 * TILES * TILE), rig.run<Bulk, Block>(), rig.clean_up();
}

constexpr u32 PIECE = 4096;

// No block leaves until all have had their operations carried out.
KERNEL(Crowd) {
    const Local out = local(s.window, 2 * id * PIECE), back = out + PIECE;
    const Remote there = c.at(s.window, 1, out.offset);
    u64 *words = reinterpret_cast<u64 *>(out.pointer), earlier;
    for (u32 i = group.rank(); i < PIECE / 8; i += group.size()) words[i] = mix(id, 0, i);
    OK(c.put(there, out, PIECE));
    OK(c.fence());
    OK(c.get(back, there, PIECE));
    for (u32 i = group.rank(); i < PIECE / 8; i += group.size())
        EXPECT(words[PIECE / 8 + i] == mix(id, 0, i));
    OK(c.fetch_atomic(earlier, Atomic::Add, there, 1));
    EXPECT(earlier == mix(id, 0, 0));
    OK(c.signal(increment(c.signal_at(0, 0))));
    OK(c.wait_signal(0, s.groups));
    OK(c.quiet());
}

void full_gpu(Rig &rig) {
    int processors, blocks;
    CUDA(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel<Crowd, Block>, BLOCK_SIZE, 0));
    rig.allocate(2 * PIECE * processors * blocks);
    if (rig.scene.rank == 0) rig.run<Crowd, Block>(processors * blocks);
    rig.clean_up();
}

KERNEL(Relay) {
    const Signal signal = increment(c.signal_at(s.next, s.argument));
    OK(c.put(c.at(s.window, s.next, PIECE), local(s.window), PIECE, signal));
    OK(c.wait_next(s.argument, 1, {s.previous}));
    OK(c.quiet());
}

// The driver spreads streams over a few hardware queues. Whatever waits behind a kernel in one of
// those must not hold up the copies that the kernel is waiting for.
void many_streams(Rig &rig) {
    const cudaStream_t own = rig.stream;
    rig.allocate(2 * PIECE);
    for (u32 i = 0; i < 40; i++) {
        CUDA(cudaStreamCreateWithFlags(&rig.stream, cudaStreamNonBlocking));
        rig.meet();
        // One rank is late, so the other has time to queue all its kernels.
        if (rig.scene.rank == 1) usleep(2000);
        for (u32 queued = 0; queued < 3; queued++) rig.start<Relay, Warp>(1, i);
        rig.finish();
    }
    rig.stream = own;
    rig.clean_up();
}

// Giving memory back waits for running kernels, and must not hold up what those are waiting for.
void freed_under_a_kernel(Rig &rig) {
    rig.allocate(2 * PIECE);
    for (halyard_placement placement : {HALYARD_IN_GPU, HALYARD_IN_HOST}) {
        Window spare;
        CALL(halyard_device_allocate(rig.communicator, PIECE, placement, &spare));
        if (rig.scene.rank != 0) usleep(50000);
        rig.start<Relay, Warp>();
        CALL(halyard_device_free(rig.communicator, &spare));
        rig.finish();
    }
    rig.clean_up();
}

} // namespace

int main(int count, char **arguments) {
    return run_cases(count, arguments, {
        {"bulk", bulk},
        {"full_gpu", full_gpu},
        {"many_streams", many_streams},
        {"freed_under_a_kernel", freed_under_a_kernel},
    });
}
