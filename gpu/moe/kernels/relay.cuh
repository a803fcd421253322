// A whole combine in one kernel, for outputs that no other rank can load, where all are direct.
// Couriers carry rows to their tokens' ranks while the other warps sum those that have come. Both go
// by token, so a row is summed and discarded while it is still in the cache.
//
// Couriers wait for nobody, and take tickets as they come, so any block that runs can do all the sending.
#pragma once

#include "combine.cuh"

namespace halyard::moe {

#if defined __CUDA_ARCH__ && __CUDA_ARCH__ >= 900

// A warp that moves rows by bulk copies through its part of the dynamic shared memory.
class Courier {
  public:
    static HALYARD_INLINE u32 in_block() {
        u32 bytes;
        asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
        return bytes / ROOM;
    }

    HALYARD_INLINE Courier() {
        extern __shared__ __align__(128) char rooms[];
        __shared__ BulkLoad loads[MAX_WARPS];
        room_ = rooms + warp_in_block() * ROOM, load_ = loads + warp_in_block();
        if (lane() == 0) load_->init();
    }

    HALYARD_INLINE void carry(char *to, const char *from, u32 bytes) {
        if (lane() > 0) return;
        HALYARD_ROLLED for (u32 done = 0; done < bytes; done += ROOM, loaded_++) {
            const u32 size = least(bytes - done, ROOM);
            load_->start_once(room_, from + done, size);
            while (!load_->has_landed(loaded_)) {}
            bulk_store(to + done, room_, size);
            bulk_quiet();
        }
    }

  private:
    static constexpr u32 ROOM = 14 << 10;

    char *room_;
    BulkLoad *load_;
    u32 loaded_ = 0;
};

#else

struct Courier {
    static HALYARD_INLINE u32 in_block() { return 12; }

    HALYARD_INLINE void carry(char *to, const char *from, u32 bytes) {
        copy_row(to, from, bytes / sizeof(Vector));
        sync_warp();
    }
};

#endif

HALYARD_INLINE void deliver_rows(const Call &call, u64 round) {
    State &state = call.state();
    const Context<Thread, DIRECT> context(call.handle);
    const auto take = [&] { return lane() == 0 ? atomic_relaxed(Atomic::Add, &state.taken, 1, Scope::Gpu) : 0; };
    Courier courier;
    u32 next = take(), done = 0;
    HALYARD_ROLLED for (const u32 count = ticket_count(call); (next = from_first_lane(next)) < count; done++) {
        const Ticket ticket = call.tickets_by_token()[next];
        next = take();
        if (!is_sound(call, ticket)) continue;
        if (ticket.rank == call.rank()) {
            if (lane() == 0) announce<DIRECT>(call, ticket, round, ticket.row);
            continue;
        }
        if (!from_first_lane(Link(call, ticket.rank).is_listening())) continue;
        char *to = state.peers[ticket.rank].mapped + Returns{call}.row(ticket.choice.bits);
        courier.carry(to, call.input + ticket.row * call.row_bytes(), call.row_bytes());
        if (lane() == 0) context.fence(), announce<DIRECT>(call, ticket, round, DELIVERED);
    }
    if (lane() == 0) fence(Scope::Gpu), atomic_relaxed(Atomic::Add, &state.relayed, done, Scope::Gpu);
}

// One warp tells the ranks that all rows have left, and ends the waits for rows that will not come.
HALYARD_INLINE void conclude(const Call &call, u64 round) {
    State &state = call.state();
    for (const u32 count = ticket_count(call); load_acquire(&state.relayed, Scope::Gpu) != count;) pause();
    HALYARD_ROLLED for (u32 rank = lane(); rank < call.ranks(); rank += LANES)
        Link(call, rank).notify(sent_notice(call), round);
    HALYARD_ROLLED for (u32 rank = lane(); rank < call.ranks(); rank += LANES)
        Link(call, rank).await(sent_notice(call), round);
    sync_warp();
    if (lane() == 0) call.round() = round, store_release(&state.received[call.bank], round, Scope::Gpu);
}

// It follows `claim`. A lone warp plays each part in turn.
HALYARD_INLINE void relay(const Call &call) {
    constexpr u32 PART_VECTORS = 64;
    const u64 round = call.state().claimed[call.bank] + 1;
    const bool alone = warps_in_block() == 1, is_courier = warp_in_block() < Courier::in_block();
    if (is_courier) deliver_rows(call, round);
    if (warp() == 0) conclude(call, round);
    if (is_courier && !alone) return;
    const u32 couriers = alone ? 0 : Courier::in_block() * blocks();
    const u32 parts = divide_up(call.hidden / CHANNELS_PER_VECTOR, PART_VECTORS);
    sum_tokens<true>(call, round, warp() - couriers, warps() - couriers, parts);
}

} // namespace halyard::moe
