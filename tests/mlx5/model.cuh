// The switches and totals of the ConnectX model in this process. Halyard has loaded it.
#pragma once

#include <dlfcn.h>

#include "../device/harness.cuh"

namespace model {

template <class Function> Function *find(const char *name) {
    void *library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), *found = library ? dlsym(library, name) : nullptr;
    if (!found) FAIL("no %s: this needs the ConnectX model", name);
    return reinterpret_cast<Function *>(found);
}

inline void set(const char *name, long value) { find<void(const char *, long)>("connectx_set")(name, value); }
inline long get(const char *name) { return find<long(const char *)>("connectx_get")(name); }

} // namespace model
