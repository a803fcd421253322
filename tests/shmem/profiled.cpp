// Uses the C++ overloads, and replaces one function as a profiling tool would.
#include <mpp/shmem.h>
#include <pshmem.h>
#include <shmemx.h>

#include <cstdio>

static int puts_seen;
static long value;

extern "C" void shmem_long_p(long *dest, long number, int pe) {
    puts_seen++;
    pshmem_long_p(dest, number, pe);
}

int main() {
    start_pes(0);
    int me = shmem_my_pe(), pes = shmem_n_pes();
    shmem_p(&value, 7, (me + 1) % pes);
    shmem_wait_until(&value, SHMEM_CMP_EQ, 7);
    shmem_pcontrol(1, "ignored");
    shmem_sync(SHMEM_TEAM_WORLD);
    if (puts_seen == 1 && shmem_atomic_fetch(SHMEM_CTX_DEFAULT, &value, 0) == 7)
        std::printf("PE %d of %d passed\n", me, pes);
}
