// Two ranks pass a number back and forth, one thread on each side, and each adds one to it.
#include "common.cuh"

constexpr u64 ROUNDS = 1000;
constexpr u32 BALL = 0; // The index of a signal.

__global__ void play(Handle handle, Window window) {
    const Context<Thread> context(handle);
    const int peer = 1 - handle.rank;
    const Remote theirs = context.at(window, peer);
    const Signal ball = increment(context.signal_at(peer, BALL));
    u64 *ours = static_cast<u64 *>(window.local);

    if (handle.rank == 0) context.put_value(theirs, u64(1), ball);
    const u64 start = now();
    for (u64 round = 1; round <= ROUNDS; round++) {
        // Whoever sees the signal sees the number. A failure is left for the host to report.
        if (context.wait_next(BALL, 1, {peer}) != Status::Ok) return;
        if (handle.rank == 1 || round < ROUNDS) context.put_value(theirs, *ours + 1, ball);
    }
    ours[1] = now() - start;
}

int main() {
    const Rank rank;
    require(rank.handle.ranks == 2, "run this with two ranks");
    u64 results[2];
    const Window window = rank.allocate(sizeof results);
    play<<<1, 1>>>(rank.handle, window);
    rank.finish();

    check(cudaMemcpy(results, window.local, sizeof results, cudaMemcpyDeviceToHost));
    require(results[0] == 2 * ROUNDS - rank.handle.rank, "the number is wrong");
    if (rank.handle.rank == 0) printf("a round trip takes %.2f us\n", results[1] / 1e3 / ROUNDS);
}
