/* The stand-in's memory. A device address lies in an arena that nothing may touch, and its bytes in
 * a file that is mapped elsewhere. Processes share memory by sharing that file. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

#define ARENA_BYTES (1ull << 36)
#define GPU_PAGE (2ull << 20)

enum kind { PLAIN, POOL, MANAGED, IMPORTED, CHUNK, RESERVED, REGISTERED };

/* A legacy IPC handle. */
struct ticket {
    pid_t process;
    int file, gpu;
    ino_t inode;
    CUdeviceptr base;
    size_t length;
};

/* A generic allocation handle. */
struct backing {
    int file, gpu;
    bool exportable;
};

static struct block {
    enum kind kind;
    CUdeviceptr base;
    size_t length;
    char *bytes;
    struct backing backing;
    CUcontext context;
    unsigned long long id;
    unsigned synchronous, opens;
    bool accessible;
    struct ticket ticket;
    struct block *next;
} *blocks;

static CUdeviceptr arena;
long imported_bytes, pinned_bytes;

static struct block *find(CUdeviceptr address, bool reservation) {
    struct block *block = blocks;
    while (block &&
           (address - block->base >= block->length || (block->kind == RESERVED) != reservation))
        block = block->next;
    return block;
}

static struct block *starting_at(CUdeviceptr address, enum kind kind) {
    struct block *block = find(address, kind == RESERVED);
    return block && block->base == address && block->kind == kind ? block : NULL;
}

static struct block *overlapping(CUdeviceptr base, size_t length) {
    struct block *block = blocks;
    while (block && (block->base >= base + length || block->base + block->length <= base))
        block = block->next;
    return block;
}

static size_t whole_pages(size_t length) { return (length + GPU_PAGE - 1) & -GPU_PAGE; }

/* The lowest address with room. */
static CUdeviceptr vacancy(size_t length) {
    if (!arena)
        arena = whole_pages((size_t)mmap(NULL, ARENA_BYTES + GPU_PAGE, PROT_NONE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    CUdeviceptr base = arena;
    for (struct block *other; (other = overlapping(base, length));)
        base = whole_pages(other->base + other->length);
    return base;
}

/* Takes over the backing's file, if it has one. */
static struct block *add(enum kind kind, CUdeviceptr base, size_t length, struct backing backing) {
    static unsigned long long ids;
    struct block *block = malloc(sizeof *block);
    *block = (struct block){.kind = kind,
                            .base = base,
                            .length = length,
                            .bytes = (char *)base,
                            .backing = backing,
                            .id = ++ids,
                            .accessible = kind != CHUNK,
                            .context = kind == POOL || kind == CHUNK ? NULL : current_context(),
                            .next = blocks};
    if (backing.file >= 0)
        block->bytes = mmap(kind == MANAGED ? block->bytes : NULL, length, PROT_READ | PROT_WRITE,
                            MAP_SHARED | (kind == MANAGED ? MAP_FIXED : 0), backing.file, 0);
    return blocks = block;
}

static CUresult release(CUdeviceptr address, enum kind kind) {
    if (kind != RESERVED && kind != CHUNK)
        await_idle_alone();
    struct block *block = starting_at(address, kind), **link = &blocks;
    REQUIRE(block, INVALID_VALUE);
    if (kind == IMPORTED && --block->opens > 0)
        return CUDA_SUCCESS;
    while (*link != block)
        link = &(*link)->next;
    *link = block->next;
    imported_bytes -= block->opens || kind == IMPORTED ? block->length : 0;
    pinned_bytes -= kind == REGISTERED ? block->length : 0;
    if (kind == MANAGED)
        mmap(block->bytes, block->length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
             0);
    else if (block->backing.file >= 0)
        munmap(block->bytes, block->length);
    if (block->backing.file >= 0)
        close(block->backing.file);
    free(block);
    return CUDA_SUCCESS;
}

/* A file's last byte says which GPU it is on, for whoever imports it. */
static struct backing create_backing(size_t length, int gpu) {
    int file = memfd_create("gpu", MFD_CLOEXEC);
    if (pwrite(file, &(char){gpu}, 1, whole_pages(length)) != 1)
        abort();
    return (struct backing){file, gpu, false};
}

static int duplicate(int file) { return fcntl(file, F_DUPFD_CLOEXEC, 0); }

static int current_gpu(void) { return physical(current_context()->device); }

static bool reaches(int gpu, int other) {
    return gpu == other || setting("STANDIN_PEER_ACCESS", 1);
}

enum place locate(CUdeviceptr address, size_t length, int *gpu) {
    struct block *block = find(address, false);
    if (!block)
        return arena && address - arena < ARENA_BYTES ? UNMAPPED : PAGEABLE;
    *gpu = block->backing.gpu;
    /* Only chunks of virtual memory join up. */
    while (block && block->accessible && address + length > block->base + block->length)
        block = block->kind == CHUNK ? starting_at(block->base + block->length, CHUNK) : NULL;
    return !block || !block->accessible ? UNMAPPED : block->kind == REGISTERED ? PINNED : DEVICE;
}

bool is_movable(CUdeviceptr address) {
    struct block *block = find(address, false);
    return block->kind == POOL || block->kind == MANAGED;
}

/* Shortens `length` to what lies in one piece. */
static char *bytes_at(CUdeviceptr address, size_t *length) {
    struct block *block = find(address, false);
    if (!block)
        return (char *)address;
    size_t offset = address - block->base;
    if (*length > block->length - offset)
        *length = block->length - offset;
    return block->bytes + offset;
}

void move_bytes(CUdeviceptr to, CUdeviceptr from, size_t length) {
    int gpu;
    if (locate(to, length, &gpu) == UNMAPPED || locate(from, length, &gpu) == UNMAPPED) {
        fputs("stand-in: memory was freed while a copy used it\n", stderr);
        abort();
    }
    for (size_t done = 0, piece; (piece = length - done); done += piece) {
        char *target = bytes_at(to + done, &piece), *source = bytes_at(from + done, &piece);
        memmove(target, source, piece);
    }
}

void *standin_bytes(uint64_t address, size_t length) {
    LOCKED;
    size_t found = length;
    char *bytes = bytes_at(address, &found);
    return find(address, false) && found == length ? bytes : NULL;
}

int standin_file(uint64_t address, size_t *offset) {
    LOCKED;
    struct block *block = find(address, false);
    *offset = block ? address - block->base : 0;
    return block ? duplicate(block->backing.file) : -1;
}

static CUresult allocate(CUdeviceptr *address, size_t length, enum kind kind) {
    REQUIRE(length > 0, INVALID_VALUE);
    REQUIRE(length < ARENA_BYTES / 4, OUT_OF_MEMORY);
    *address = add(kind, vacancy(length), length, create_backing(length, current_gpu()))->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t length) {
    ENTER_IN_CONTEXT;
    return allocate(address, length, PLAIN);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t length, CUstream stream) {
    ENTER_IN_CONTEXT;
    (void)stream;
    return allocate(address, length, POOL);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t length, unsigned flags) {
    ENTER_IN_CONTEXT;
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL, INVALID_VALUE);
    return allocate(address, length, MANAGED);
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER_IN_CONTEXT;
    struct block *block = find(address, false);
    return release(address, block && block->kind <= MANAGED ? block->kind : PLAIN);
}

CUresult cuMemHostRegister(void *address, size_t length, unsigned flags) {
    ENTER_IN_CONTEXT;
    (void)flags;
    REQUIRE(!overlapping((CUdeviceptr)address, length), HOST_MEMORY_ALREADY_REGISTERED);
    add(REGISTERED, (CUdeviceptr)address, length, (struct backing){-1, current_gpu(), false});
    pinned_bytes += length;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address) {
    ENTER_IN_CONTEXT;
    return release((CUdeviceptr)address, REGISTERED);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *device, void *address, unsigned flags) {
    ENTER_IN_CONTEXT;
    int gpu;
    *device = (CUdeviceptr)address;
    REQUIRE(flags == 0 && locate(*device, 1, &gpu) == PINNED, INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *length, CUdeviceptr address) {
    ENTER_IN_CONTEXT;
    struct block *block = find(address, false);
    REQUIRE(block, NOT_FOUND);
    if (base)
        *base = block->base;
    if (length)
        *length = block->length;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags *flags, CUmemoryPool pool, CUmemLocation *location) {
    ENTER;
    REQUIRE(pool && location->type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    *flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}

/* Pointer attributes. */

static CUdevice ordinal(int gpu) {
    CUdevice device = 0;
    while (physical(device) >= 0 && physical(device) != gpu)
        device++;
    return physical(device) < 0 ? 0 : device;
}

static CUresult describe(void *place, CUpointer_attribute attribute, CUdeviceptr address) {
    static const struct block nothing = {.kind = RESERVED};
    const struct block *block = find(address, false) ?: &nothing;
    const struct block *range = block->kind == CHUNK ? find(address, true) : block;
    switch (attribute) {
#define ANSWER(name, type, value)                                                                  \
    case CU_POINTER_ATTRIBUTE_##name:                                                              \
        *(type *)place = (type)(value);                                                            \
        return CUDA_SUCCESS;
        ANSWER(MEMORY_TYPE, unsigned,
               block == &nothing           ? 0
               : block->kind == REGISTERED ? CU_MEMORYTYPE_HOST
                                           : CU_MEMORYTYPE_DEVICE)
        ANSWER(IS_MANAGED, unsigned, block->kind == MANAGED)
        ANSWER(CONTEXT, CUcontext, block->context)
        ANSWER(MEMPOOL_HANDLE, const void *, block->kind == POOL ? &nothing : NULL)
        ANSWER(RANGE_START_ADDR, CUdeviceptr, range->base)
        ANSWER(RANGE_SIZE, size_t, range->length)
        ANSWER(MAPPING_BASE_ADDR, CUdeviceptr, block->base)
        ANSWER(MAPPING_SIZE, size_t, whole_pages(block->length))
        ANSWER(BUFFER_ID, unsigned long long, block->id)
        ANSWER(DEVICE_ORDINAL, int, ordinal(block->backing.gpu))
        ANSWER(SYNC_MEMOPS, unsigned, block->synchronous)
        ANSWER(ALLOWED_HANDLE_TYPES, unsigned long long, block->backing.exportable)
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuPointerGetAttribute(void *place, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER;
    REQUIRE(find(address, false), INVALID_VALUE);
    return describe(place, attribute, address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **places,
                                CUdeviceptr address) {
    ENTER;
    for (unsigned index = 0; index < count; index++)
        REQUIRE(describe(places[index], attributes[index], address) == CUDA_SUCCESS, INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                               CUdeviceptr address) {
    ENTER;
    struct block *block = find(address, false);
    REQUIRE(block && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE);
    REQUIRE(block->kind != CHUNK, NOT_SUPPORTED);
    block->synchronous = *(const unsigned *)value;
    return CUDA_SUCCESS;
}

/* The descriptor is the whole allocation's file; standin_bytes says where an address is. */
CUresult cuMemGetHandleForAddressRange(void *file, CUdeviceptr address, size_t length,
                                       CUmemRangeHandleType type, unsigned long long flags) {
    ENTER_IN_CONTEXT;
    struct block *block = find(address, false);
    REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0, NOT_SUPPORTED);
    REQUIRE(block && block->kind != MANAGED && block->kind != REGISTERED, INVALID_VALUE);
    REQUIRE((address | length) % getpagesize() == 0, INVALID_VALUE);
    *(int *)file = duplicate(block->backing.file);
    return CUDA_SUCCESS;
}

/* Legacy IPC. */

static ino_t inode_of(int file) {
    struct stat about;
    return fstat(file, &about) == 0 ? about.st_ino : 0;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER_IN_CONTEXT;
    struct block *block = find(address, false);
    REQUIRE(block && block->kind == PLAIN, INVALID_VALUE);
    struct backing backing = block->backing;
    struct ticket ticket = {getpid(),    backing.file, backing.gpu, inode_of(backing.file),
                            block->base, block->length};
    memcpy(memset(handle, 0, sizeof *handle), &ticket, sizeof ticket);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER_IN_CONTEXT;
    struct ticket ticket;
    memcpy(&ticket, &handle, sizeof ticket);
    REQUIRE(ticket.process != getpid(), INVALID_CONTEXT);
    REQUIRE(flags && reaches(current_gpu(), ticket.gpu), PEER_ACCESS_UNSUPPORTED);
    struct block *block = blocks;
    while (block && (block->ticket.process != ticket.process || block->ticket.base != ticket.base))
        block = block->next;
    REQUIRE(!block || block->ticket.inode == ticket.inode, ALREADY_MAPPED);
    if (!block) {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/fd/%d", ticket.process, ticket.file);
        struct stat about;
        REQUIRE(stat(path, &about) == 0 && about.st_ino == ticket.inode, INVALID_VALUE);
        struct backing backing = {open(path, O_RDWR | O_CLOEXEC), ticket.gpu, false};
        REQUIRE(backing.file >= 0, INVALID_VALUE);
        block = add(IMPORTED, vacancy(ticket.length), ticket.length, backing);
        block->ticket = ticket;
        imported_bytes += ticket.length;
    }
    block->opens++;
    *address = block->base;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER_IN_CONTEXT;
    return release(address, IMPORTED);
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
    (void)handle, (void)event;
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* Virtual memory. A backing that came from another process cannot be exported again. */

struct handle {
    struct backing backing;
    bool imported;
};

static CUresult hand_out(CUmemGenericAllocationHandle *out, struct backing backing, bool imported) {
    struct handle *handle = malloc(sizeof *handle);
    *handle = (struct handle){backing, imported};
    *out = (CUmemGenericAllocationHandle)handle;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *page, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    ENTER;
    (void)properties, (void)option;
    *page = GPU_PAGE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t length,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER;
    int gpu = physical(properties->location.id);
    REQUIRE(length % GPU_PAGE == 0 && flags == 0 && gpu >= 0, INVALID_VALUE);
    struct backing backing = create_backing(length, gpu);
    backing.exportable =
        properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    return hand_out(handle, backing, false);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER;
    struct block *block = find((CUdeviceptr)address, false);
    REQUIRE(block && block->kind == CHUNK, INVALID_VALUE);
    struct backing backing = block->backing;
    backing.file = duplicate(backing.file);
    return hand_out(handle, backing, block->opens);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER;
    close(((struct handle *)handle)->backing.file);
    free((void *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle) {
    ENTER;
    struct backing backing = ((struct handle *)handle)->backing;
    *properties = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = backing.exportable,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal(backing.gpu)}};
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER;
    struct backing backing = ((struct handle *)handle)->backing;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0, NOT_SUPPORTED);
    REQUIRE(backing.exportable, INVALID_VALUE);
    *(int *)file = duplicate(backing.file);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *number,
                                        CUmemAllocationHandleType type) {
    ENTER;
    int file = (int)(intptr_t)number;
    struct stat about;
    char gpu;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED);
    REQUIRE(fstat(file, &about) == 0 && pread(file, &gpu, 1, about.st_size - 1) == 1,
            INVALID_VALUE);
    return hand_out(handle, (struct backing){duplicate(file), gpu, false}, true);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t length, size_t alignment,
                             CUdeviceptr wish, unsigned long long flags) {
    ENTER;
    REQUIRE(length % GPU_PAGE == 0 && alignment <= GPU_PAGE && !wish && !flags, INVALID_VALUE);
    *address = add(RESERVED, vacancy(length), length, (struct backing){.file = -1})->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t length) {
    ENTER;
    (void)length;
    return release(address, RESERVED);
}

CUresult cuMemMap(CUdeviceptr address, size_t length, size_t offset,
                  CUmemGenericAllocationHandle generic, unsigned long long flags) {
    ENTER;
    struct handle handle = *(struct handle *)generic;
    struct stat about;
    REQUIRE(!offset && !flags && find(address, true) && !find(address, false), INVALID_VALUE);
    REQUIRE(!fstat(handle.backing.file, &about) && length + 1 == (size_t)about.st_size,
            NOT_SUPPORTED);
    handle.backing.file = duplicate(handle.backing.file);
    add(CHUNK, address, length, handle.backing)->opens = handle.imported;
    imported_bytes += handle.imported ? length : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t length, const CUmemAccessDesc *access,
                        size_t count) {
    ENTER;
    struct block *block;
    for (CUdeviceptr at = address; at < address + length; at += block->length) {
        REQUIRE(count > 0 && (block = starting_at(at, CHUNK)), INVALID_VALUE);
        REQUIRE(reaches(physical(access->location.id), block->backing.gpu), INVALID_DEVICE);
        block->accessible = true;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                        CUdeviceptr address) {
    ENTER;
    struct block *block = find(address, false);
    REQUIRE(block && location, INVALID_VALUE);
    *flags = block->accessible ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t length) {
    ENTER;
    for (size_t done = 0; done < length;) {
        CUdeviceptr at = address + done;
        REQUIRE(starting_at(at, CHUNK), INVALID_VALUE);
        done += starting_at(at, CHUNK)->length;
        release(at, CHUNK);
    }
    return CUDA_SUCCESS;
}
