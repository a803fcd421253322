/* Checks that the Open MPI which loaded the component is the one that it was built for.
 *
 * Open MPI's internal structures change with its version and its configure options, and it checks
 * neither. So the component carries the GNU build id of its libmpi, as BUILT_FOR. Until the ids
 * have been compared, nothing of Open MPI's may be called or read. */
#include "pml.h"

#include <link.h>

#include "ompi/mca/pml/base/base.h"

enum { LONGEST_ID = 64 };

struct library {
    const char *path;
    char id[2 * LONGEST_ID + 1];
};

static size_t padded(size_t length, size_t alignment) {
    return (length + alignment - 1) / alignment * alignment;
}

static void read_id(const char *notes, const ElfW(Phdr) *segment, char *text) {
    size_t alignment = segment->p_align == 8 ? 8 : 4;
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= segment->p_memsz;) {
        const ElfW(Nhdr) *note = (const void *)(notes + at);
        size_t body = padded(at + sizeof *note + note->n_namesz, alignment);
        if (note->n_type == NT_GNU_BUILD_ID && note->n_namesz == 4 && !memcmp(note + 1, "GNU", 4))
            for (size_t byte = 0; byte < note->n_descsz && byte < LONGEST_ID; byte++)
                snprintf(text + 2 * byte, 3, "%02x", (unsigned char)notes[body + byte]);
        at = padded(body + note->n_descsz, alignment);
    }
}

/* Describes `object` if it is libmpi, which we know by a function that programs never name. */
static int describe_libmpi(struct dl_phdr_info *object, size_t size __opal_attribute_unused__,
                           void *result) {
    const ElfW(Phdr) *segments = object->dlpi_phdr, *end = segments + object->dlpi_phnum;
    uintptr_t landmark = (uintptr_t)mca_pml_base_select - object->dlpi_addr;
    bool holds_it = false;
    for (const ElfW(Phdr) *segment = segments; segment < end; segment++)
        holds_it |= segment->p_type == PT_LOAD && landmark - segment->p_vaddr < segment->p_memsz;
    if (!holds_it)
        return false;
    struct library *library = result;
    library->path = object->dlpi_name;
    for (const ElfW(Phdr) *segment = segments; segment < end; segment++)
        if (segment->p_type == PT_NOTE)
            read_id((const char *)(object->dlpi_addr + segment->p_vaddr), segment, library->id);
    return true;
}

bool is_own_open_mpi(void) {
    struct library loaded = {"an unknown libmpi", "none"};
    dl_iterate_phdr(describe_libmpi, &loaded);
    if (!strcmp(loaded.id, BUILT_FOR))
        return true;
    log_error("this pml component was built for another Open MPI (%d.%d.%d, build id %s) than %s "
              "(build id %s); start the job with `halyard exec`, or build one for this Open MPI "
              "with `make install OPEN_MPI=PREFIX`",
              OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION, BUILT_FOR, loaded.path,
              loaded.id);
    return false;
}
