// Each rank sends a different part of its buffer to every rank, with a block for each.
#include <vector>

#include "common.cuh"

constexpr u32 WORDS = 1 << 16; // In each part.
constexpr u64 PART = WORDS * sizeof(u32);
constexpr u32 ARRIVED = 0;

__host__ __device__ u32 word(int from, int to, u32 index) { return (from * 251 + to) * WORDS + index; }

__global__ void exchange(Handle handle, Window outgoing, Window incoming) {
    const int peer = blockIdx.x;
    const Context<Block> context(handle, peer % handle.contexts);
    const Local part = local(outgoing, peer * PART);
    for (u32 i = threadIdx.x; i < WORDS; i += blockDim.x)
        reinterpret_cast<u32 *>(part.pointer)[i] = word(handle.rank, peer, i);

    context.put(context.at(incoming, peer, handle.rank * PART), part, PART,
                increment(context.signal_at(peer, ARRIVED)));
    // The ranks' signals add up, whichever route each takes.
    if (peer == handle.rank) context.wait_next(ARRIVED, handle.ranks);
}

int main() {
    const Rank rank;
    const int ranks = rank.handle.ranks;
    const Window outgoing = rank.allocate(ranks * PART), incoming = rank.allocate(ranks * PART);
    exchange<<<ranks, 512>>>(rank.handle, outgoing, incoming);
    rank.finish();

    std::vector<u32> found(ranks * WORDS);
    check(cudaMemcpy(found.data(), incoming.local, incoming.size, cudaMemcpyDeviceToHost));
    for (u32 i = 0; i < found.size(); i++)
        require(found[i] == word(i / WORDS, rank.handle.rank, i % WORDS), "a word is wrong");
    printf("rank %d has a part from each of %d ranks\n", rank.handle.rank, ranks);
}
