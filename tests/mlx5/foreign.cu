// Makes the same operations through NVIDIA's IBGDA header and through Halyard's, on one rank.
//
// For each client it prints what the model understood, what was fetched, and what memory then held.
#define NDEBUG
#include "nvidia.cuh"

#include "model.cuh"

namespace {

constexpr u64 SIZE = 1 << 16, SOURCE = 4096, TARGET = 8192, WORD = 64, SIGNAL = 128;
constexpr u64 OPERAND = 0x8877665544332211;
constexpr Atomic ATOMICS[] = {Atomic::Add, Atomic::And, Atomic::Or, Atomic::Xor, Atomic::Swap, Atomic::CompareSwap};

struct Theirs {
    static constexpr threadgroup_t ONE = NVSHMEMI_THREADGROUP_THREAD;
    char *heap;

    template <class T> void store(u64 at, T value) { nvshmemi_ibgda_rma_p(heap + at, value, nvidia::PEER); }
    void put(u64 bytes) { nvshmemi_ibgda_rma<ONE, NVSHMEMI_OP_PUT>(heap + TARGET, heap + SOURCE, bytes, nvidia::PEER); }
    void get(u64 bytes) { nvshmemi_ibgda_rma<ONE, NVSHMEMI_OP_GET>(heap + SOURCE, heap + TARGET + 1, bytes, nvidia::PEER); }
    void put_and_add(u64 bytes, u64 value) {
        nvshmemi_ibgda_put_signal<ONE>(heap + TARGET, heap + SOURCE, bytes, heap + SIGNAL, value, NVSHMEMI_AMO_SIGNAL_ADD,
                                       nvidia::PEER, false);
    }
    template <class T> T fetch(Atomic operation, T value, T expected) {
        const nvshmemi_amo_t codes[] = {NVSHMEMI_AMO_FETCH_ADD, NVSHMEMI_AMO_FETCH_AND, NVSHMEMI_AMO_FETCH_OR,
                                        NVSHMEMI_AMO_FETCH_XOR, NVSHMEMI_AMO_SWAP,      NVSHMEMI_AMO_COMPARE_SWAP};
        return nvshmemi_ibgda_amo_fetch(heap + WORD, value, expected, nvidia::PEER, codes[u32(operation)]);
    }
    void quiet() { ibgda_quiet(&nvshmemi_ibgda_device_state_d.globalmem.rcs[0]); }
    // Only its assertion minds that this may be an RC queue.
    void dump() { ibgda_cst(&nvshmemi_ibgda_device_state_d.globalmem.dcis[0], false); }
};

struct Ours {
    const Scene &s;
    const Context<Thread, MLX5> c{s.handle};

    static void check(Status status) { REQUIRE(status == Status::Ok); }
    Remote at(u64 offset) const { return c.at(s.window, 0, offset); }

    template <class T> void store(u64 offset, T value) { check(c.put_value(at(offset), value)); }
    void put(u64 bytes) { check(c.put(at(TARGET), local(s.window, SOURCE), bytes)); }
    void get(u64 bytes) { check(c.get(local(s.window, TARGET + 1), at(SOURCE), bytes)); }
    void put_and_add(u64 bytes, u64 value) { check(c.put(at(TARGET), local(s.window, SOURCE), bytes, add(at(SIGNAL), value))); }
    template <class T> T fetch(Atomic operation, T value, T expected) {
        T earlier;
        return check(c.fetch_atomic(earlier, operation, at(WORD), value, expected)), earlier;
    }
    void quiet() { check(c.quiet()); }
    void dump() {
        const auto fleet = nvidia::ours::Fleet::of(s.handle, 0);
        REQUIRE(!dump_through(fleet.queues(), s.handle.state, 1, fleet.port(0, 0)));
    }
};

template <class T, class Client> void fetch_each(Client &client) {
    for (const Atomic operation : ATOMICS)
        for (const T value : {T(OPERAND), T(~OPERAND >> 3)})
            printf("fetched %lx\n", u64(client.fetch(operation, value, T(~OPERAND >> 3))));
}

template <class Client> void perform(const char *name, Client client, char *heap) {
    for (u64 i = 0; i < SIZE; i++) heap[i] = mix(i, 0, 0);
    printf("client %s\n", name);
    model::set("trace", 1);
    client.store(1, uint8_t(OPERAND)), client.store(2, uint16_t(OPERAND));
    client.store(4, u32(OPERAND)), client.store(8, OPERAND);
    for (const u64 bytes : {1, 100, 4000}) client.put(bytes), client.get(bytes);
    client.put_and_add(1000, OPERAND);
    fetch_each<u32>(client), fetch_each<u64>(client);
    client.quiet(), client.dump();
    model::set("trace", 0);

    // Past the wrap of the 16-bit counter.
    u64 sum = 0;
    for (u32 i = 0; i < 70000; i++) client.store(TARGET + i % 4096 * 8, mix(i, 1, 0));
    client.quiet();
    for (u64 i = 0; i < SIZE - nvidia::RESULT_BYTES; i++) sum = mix(sum, heap[i], 0);
    printf("memory %lx\n", sum);
}

void both_clients(Rig &rig) {
    static nvidia::State state;
    rig.allocate(SIZE);
    nvidia::borrow(state, rig.scene.handle, rig.scene.window, 1, 1);
    nvshmemi_ibgda_device_state_d = state.ibgda, nvshmemi_device_state_d = state.job;
    char *heap = static_cast<char *>(rig.scene.window.local);
    perform("NVIDIA", Theirs{heap}, heap);
    perform("Halyard", Ours{rig.scene}, heap);
}

} // namespace

int main(int count, char **arguments) { return run_cases(count, arguments, {{"both_clients", both_clients}}); }
