/* Gives soft-RoCE an ibv_reg_dmabuf_mr that takes any file it can map. Load it with LD_AUDIT, which
 * reaches even the symbols that a program looks up by hand.
 */
#define _GNU_SOURCE
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

static void *(*register_at)(void *domain, void *start, size_t length, uint64_t address, unsigned access);

static void *register_file(void *domain, uint64_t offset, size_t length, uint64_t address, int file,
                           int access) {
    char *pages = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return pages == MAP_FAILED ? NULL : register_at(domain, pages + offset, length, address, access);
}

unsigned la_version(unsigned version) {
    return version;
}

unsigned la_objopen(struct link_map *object, Lmid_t space, uintptr_t *cookie) {
    (void)space, (void)cookie;
    return strstr(object->l_name, "verbs") ? LA_FLG_BINDTO | LA_FLG_BINDFROM : 0;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to,
                       unsigned *flags, const char *name) {
    (void)index, (void)from, (void)to, (void)flags;
    if (!strcmp(name, "ibv_reg_mr_iova2"))
        register_at = (__typeof__(register_at))symbol->st_value;
    return strcmp(name, "ibv_reg_dmabuf_mr") ? symbol->st_value : (uintptr_t)register_file;
}
