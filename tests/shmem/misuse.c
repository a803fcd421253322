/* PE 1 makes the mistake that the argument names, while the others wait for it in a barrier. */
#include <shmem.h>
#include <string.h>

#define WHEN(name) if (strcmp(mistake, name) == 0)

static long word, lock, sync[SHMEM_SYNC_SIZE];
static uint64_t signal_word;

static void make(const char *mistake, long *heap) {
    long private[2] = {0};
    shmem_ctx_t context;
    WHEN("private dest") shmem_long_p(private, 1, 0);
    WHEN("private source") shmem_getmem(&word, private, 8, 0);
    WHEN("private atomic") shmem_long_atomic_add(private, 1, 0);
    WHEN("private signal") shmem_long_put_signal(heap, heap, 1, (uint64_t *)private, 1, 0, 0);
    WHEN("private wait") shmem_long_wait_until(private, SHMEM_CMP_EQ, 1);
    WHEN("private lock") shmem_set_lock(private);
    WHEN("private collective") shmem_long_sum_reduce(SHMEM_TEAM_WORLD, private, heap, 1);
    WHEN("null source") shmem_putmem(heap, NULL, 8, 0);
    WHEN("too long") shmem_long_put(heap, heap, (size_t)1 << 61, 0);
    WHEN("too wide") shmem_long_iget(private, heap, 1, (ptrdiff_t)1 << 40, 2, 0);
    WHEN("misaligned") shmem_int_atomic_fetch_inc((int *)((char *)heap + 2), 0);
    WHEN("high pe") shmem_double_g((double *)heap, shmem_n_pes());
    WHEN("negative pe") shmem_longdouble_p((long double *)heap, 1, -1);
    WHEN("root") shmem_broadcastmem(SHMEM_TEAM_WORLD, heap, heap, 1, 9);
    WHEN("active set") shmem_barrier(1, 1, 2, sync);
    WHEN("comparison") shmem_long_test(&word, 77, 0);
    WHEN("signal operation") shmem_putmem_signal(heap, private, 8, &signal_word, 1, 9, 0);
    WHEN("free") shmem_free(heap + 1);
    WHEN("alignment") shmem_align(24, 8);
    WHEN("team") shmem_team_sync((shmem_team_t)99);
    WHEN("unheld lock") shmem_clear_lock(&lock);
    WHEN("held lock") {
        shmem_set_lock(&lock);
        shmem_set_lock(&lock);
    }
    WHEN("destroyed context") {
        shmem_ctx_create(0, &context);
        shmem_ctx_destroy(context);
        shmem_ctx_long_p(context, heap, 1, 0);
    }
}

int main(int argc, char **argv) {
    const char *mistake = argc > 1 ? argv[1] : "";
    WHEN("too early") shmem_barrier_all();
    shmem_init();
    long *heap = shmem_malloc(64);
    WHEN("full heap") return shmem_malloc(2 << 20) != NULL;
    if (shmem_my_pe() == 1)
        make(mistake, heap);
    shmem_barrier_all();
    shmem_finalize();
    WHEN("too late") shmem_long_p(&word, 1, 0);
    return 0;
}
