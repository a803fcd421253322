// The C functions pass each of their arguments on to the call that they mirror.
#include <halyard/device_flat.cuh>

#include "harness.cuh"

namespace {

#ifdef __CUDACC__
#define FLAT(name, ...)                                                                            \
    (group.size() == 1    ? flat::halyard_##name##_thread(&s.handle, 1, ##__VA_ARGS__)             \
     : group.size() == 32 ? flat::halyard_##name##_warp(&s.handle, 1, ##__VA_ARGS__)               \
                          : flat::halyard_##name##_block(&s.handle, 1, ##__VA_ARGS__))
#else
#define FLAT(name, ...) flat::halyard_##name##_thread(&s.handle, 1, ##__VA_ARGS__)
#endif
#define DONE(...) EXPECT(FLAT(__VA_ARGS__) == HALYARD_DEVICE_OK)
#define NO_SIGNAL HALYARD_SIGNAL_NONE, nullptr, 0, 0

KERNEL(Mirror) {
    const Window *w = &s.window;
    const u64 *words = static_cast<u64 *>(w->local), mine = s.rank + 10, theirs = s.previous + 10;
    const int next = s.next;
    EXPECT(FLAT(pointer, w, next, 8) == c.at(*w, next, 8).pointer() && !FLAT(is_lost, next));

    DONE(put_value8, w, s.rank, 0, mine, NO_SIGNAL, HALYARD_DEVICE_MORE, -1);
    DONE(put_value16, w, s.rank, 2, 2, NO_SIGNAL, HALYARD_REQUIRED_GPU, -1);
    DONE(put_value32, w, s.rank, 4, 3, NO_SIGNAL, 0, -1);
    DONE(put_value64, w, s.rank, 8, mine, HALYARD_SIGNAL_ADD, nullptr, 3, 4, 0, -1);
    DONE(wait_next, 3, 4, s.rank, 0);
    EXPECT(words[0] == (3ul << 32 | 2 << 16 | mine) && words[1] == mine);

    DONE(put, w, next, 16, w, 0, 16, NO_SIGNAL, 0, -1);
    DONE(start_put, w, next, 32, w, 8, 8, HALYARD_SIGNAL_SET, w, 40, 9, 0, 2);
    DONE(flush);
    DONE(wait_signal_at, w, 40, 9, s.previous, 0);
    EXPECT(words[3] == theirs && words[4] == theirs && FLAT(read_signal_at, w, 40) == 9);
    DONE(fence);
    DONE(get, w, 48, w, next, 24, 8, 0, -1);
    DONE(start_get, w, 56, w, next, 32, 8, 0, 2);
    DONE(wait_counter, 2, 2, -1, 0);
    EXPECT(words[6] == mine && words[7] == mine && FLAT(read_counter, 2) == 2);
    EXPECT(FLAT(get_value8, w, next, 16) == mine && FLAT(get_value16, w, next, 18) == 2);
    EXPECT(FLAT(get_value32, w, next, 20) == 3 && FLAT(get_value64, w, next, 24) == mine);

    DONE(atomic32, HALYARD_DEVICE_OR, w, next, 68, 6, 0, 0, -1);
    DONE(atomic64, HALYARD_DEVICE_ADD, w, next, 72, 1ul << 40, 0, 0, -1);
    DONE(quiet);
    EXPECT(FLAT(fetch_atomic32, HALYARD_DEVICE_COMPARE_SWAP, w, next, 68, 7, 6) == 6);
    EXPECT(FLAT(fetch_atomic64, HALYARD_DEVICE_SWAP, w, next, 72, 5, 0) == 1ul << 40);
    DONE(start_fetch_atomic32, w, 80, HALYARD_DEVICE_XOR, w, next, 68, 1, 0, 0, -1);
    DONE(start_fetch_atomic64, w, 88, HALYARD_DEVICE_AND, w, next, 72, 4, 0, 0, -1);
    DONE(quiet_all);
    DONE(signal, next, HALYARD_SIGNAL_ADD, nullptr, 3, 2, 0, -1);
    DONE(wait_signal, 3, 6, s.previous, 0);
    EXPECT(words[8] == 6ul << 32 && words[9] == 4 && words[10] == 7 && words[11] == 5);
    EXPECT(FLAT(read_signal, 3) == 6);

    DONE(barrier, &s.handle.node, 0);
    DONE(reset_signal, 3);
    DONE(reset_signal_at, w, 40);
    DONE(reset_counter, 2);
    EXPECT(FLAT(read_signal, 3) == 0 && FLAT(read_signal_at, w, 40) == 0 && FLAT(read_counter, 2) == 0);
    DONE(barrier, nullptr, 0);
    DONE(quiet);
}

template <class G> void mirror(Rig &rig) { rig.allocate(4096), rig.run<Mirror, G>(), rig.clean_up(); }

} // namespace

int main(int count, char **arguments) {
    return run_cases(count, arguments, {
        {"thread", mirror<Thread>},
#ifdef __CUDACC__
        {"warp", mirror<Warp>},
        {"block", mirror<Block>},
#endif
    });
}
