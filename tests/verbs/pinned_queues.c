/* Makes soft-RoCE pin memory for each queue pair, as a NIC's driver does. Load it with LD_AUDIT. */
#define _GNU_SOURCE
#include <link.h>
#include <stdint.h>
#include <string.h>

static void *(*register_at)(void *domain, void *start, size_t length, uint64_t address, unsigned access);
static void *(*create)(void *domain, void *wish);

static void *pin_and_create(void *domain, void *wish) {
    static char queue[16 << 10];
    return register_at(domain, queue, sizeof queue, (uintptr_t)queue, 0) ? create(domain, wish) : NULL;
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
    if (strcmp(name, "ibv_create_qp")) return symbol->st_value;
    create = (__typeof__(create))symbol->st_value;
    return (uintptr_t)pin_and_create;
}
