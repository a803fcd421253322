/* The standard's place for extensions. Halyard has none. */
#include <shmem.h>
