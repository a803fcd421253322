// Heat spreads along a ring of cells, of which each rank has a stretch. One kernel makes all the steps,
// and between them swaps the cells at its edges with its neighbours.
#include <math.h>

#include <vector>

#include "common.cuh"

constexpr int CELLS = 256, STEPS = 200;
// A row is a ghost cell, this rank's cells, and another ghost. Steps go from one row to the other.
constexpr int ROW = CELLS + 2;
constexpr u32 FROM_LEFT = 0, FROM_RIGHT = 1;

__host__ __device__ float initial(int cell) { return cell % 100; }
__host__ __device__ float spread(float left, float own, float right) { return (left + 2 * own + right) / 4; }

__global__ void simulate(Handle handle, Window rows) {
    const Context<Block> context(handle);
    const int left = (handle.rank + handle.ranks - 1) % handle.ranks,
              right = (handle.rank + 1) % handle.ranks;
    float *cells = static_cast<float *>(rows.local);
    const int own = threadIdx.x + 1;
    cells[own] = initial(handle.rank * CELLS + threadIdx.x);

    for (int step = 0; step < STEPS; step++) {
        const int from = step % 2 * ROW, to = ROW - from;
        const auto send = [&](int cell, int rank, int ghost, u32 signal) {
            context.start_put(context.at(rows, rank, (from + ghost) * sizeof(float)),
                              local(rows, (from + cell) * sizeof(float)), sizeof(float),
                              increment(context.signal_at(rank, signal)));
        };
        send(1, left, CELLS + 1, FROM_RIGHT);
        send(CELLS, right, 0, FROM_LEFT);
        // A neighbour cannot get two steps ahead, so two rows are enough.
        if (context.wait_next(FROM_LEFT, 1, {left}) != Status::Ok) return;
        if (context.wait_next(FROM_RIGHT, 1, {right}) != Status::Ok) return;
        cells[to + own] = spread(cells[from + own - 1], cells[from + own], cells[from + own + 1]);
        // The next step overwrites the cells that were sent.
        context.flush();
    }
}

int main() {
    const Rank rank;
    const Window rows = rank.allocate(2 * ROW * sizeof(float));
    simulate<<<1, CELLS>>>(rank.handle, rows);
    rank.finish();

    const int total = rank.handle.ranks * CELLS;
    std::vector<float> ring(total), next(total), found(2 * ROW);
    for (int i = 0; i < total; i++) ring[i] = initial(i);
    for (int step = 0; step < STEPS; step++, ring.swap(next))
        for (int i = 0; i < total; i++)
            next[i] = spread(ring[(i + total - 1) % total], ring[i], ring[(i + 1) % total]);
    check(cudaMemcpy(found.data(), rows.local, rows.size, cudaMemcpyDeviceToHost));
    for (int i = 0; i < CELLS; i++)
        require(fabsf(found[STEPS % 2 * ROW + 1 + i] - ring[rank.handle.rank * CELLS + i]) < 1e-3,
                "a cell is wrong");
    printf("rank %d: %d steps agree with the host's\n", rank.handle.rank, STEPS);
}
