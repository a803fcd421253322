/* PE 0 waits in a barrier that PE 1 never comes to. */
#include <shmem.h>
#include <unistd.h>

int main(void) {
    shmem_init();
    if (shmem_my_pe() == 1)
        pause();
    shmem_barrier_all();
}
