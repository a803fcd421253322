/* A stand-in for GDRCopy's libgdrapi, over the stand-in libcuda's memory. STANDIN_FAIL,
 * standin_fail and standin_count know its functions too. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

enum { GPU_PAGE = 1 << 16 };

typedef struct {
    unsigned long h;
} gdr_mh_t;

/* Like the real one, it goes on naming the old memory after a free. */
struct pin {
    int file;
    size_t offset, length;
    char *mapping;
};

static struct pin *pin_of(gdr_mh_t handle) { return (struct pin *)handle.h; }

#define ENTER(condition)                                                                           \
    if (standin_refuses(__func__) || !(condition))                                                 \
    return EINVAL

void *gdr_open(void) {
    static int driver;
    return standin_refuses(__func__) ? NULL : &driver;
}

int gdr_pin_buffer(void *driver, unsigned long address, size_t length, uint64_t token,
                   uint32_t space, gdr_mh_t *handle) {
    ENTER(driver && !token && !space && address % GPU_PAGE == 0 && length > 0);
    struct pin pin = {.length = length};
    if (!standin_bytes(address, (length - 1) / GPU_PAGE * GPU_PAGE + 1))
        return EINVAL;
    pin.file = standin_file(address, &pin.offset);
    handle->h = (unsigned long)memcpy(malloc(sizeof pin), &pin, sizeof pin);
    return 0;
}

int gdr_unpin_buffer(void *driver, gdr_mh_t handle) {
    ENTER(driver && !pin_of(handle)->mapping);
    close(pin_of(handle)->file);
    free(pin_of(handle));
    return 0;
}

int gdr_map(void *driver, gdr_mh_t handle, void **mapping, size_t length) {
    struct pin *pin = pin_of(handle);
    ENTER(driver && !pin->mapping && length == pin->length);
    *mapping = pin->mapping =
        mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, pin->file, pin->offset);
    return 0;
}

int gdr_unmap(void *driver, gdr_mh_t handle, void *mapping, size_t length) {
    ENTER(driver && mapping == pin_of(handle)->mapping);
    pin_of(handle)->mapping = NULL;
    return munmap(mapping, length);
}

static bool is_mapped(struct pin *pin, const char *at, size_t length) {
    return pin->mapping && at >= pin->mapping && at + length <= pin->mapping + pin->length;
}

int gdr_copy_to_mapping(gdr_mh_t handle, void *to, const void *from, size_t length) {
    ENTER(is_mapped(pin_of(handle), to, length));
    memcpy(to, from, length);
    return 0;
}

int gdr_copy_from_mapping(gdr_mh_t handle, void *to, const void *from, size_t length) {
    ENTER(is_mapped(pin_of(handle), from, length));
    memcpy(to, from, length);
    return 0;
}
