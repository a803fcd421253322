/* The switches, the locks, and the table of objects. */
#include "model.h"

#include <signal.h>
#include <stdarg.h>
#include <unistd.h>

struct switches model = {.devices = 1};
pthread_mutex_t queues_lock = PTHREAD_MUTEX_INITIALIZER, keys_lock = PTHREAD_MUTEX_INITIALIZER;
_Atomic int callers;

static struct object *table[MAX_OBJECTS];
static int table_end;

void violation(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("connectx: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    abort();
}

static _Atomic long *named(const char *name) {
#define MATCH(field) if (strcmp(name, #field) == 0) return &model.field;
    OPTIONS(MATCH) COUNTS(MATCH)
    violation("no switch is called \"%s\"", name);
}

void connectx_set(const char *name, long value) {
    enter();
    *named(name) = value;
    leave();
}

long connectx_get(const char *name) { return *named(name); }

__attribute__((constructor)) static void read_switches(void) {
    char *list = strdup(getenv("CONNECTX") ?: ""), *rest = list;
    for (char *item; (item = strsep(&rest, ","));) {
        const char *name = strsep(&item, "=");
        if (*name) *named(name) = item ? atol(item) : 1;
    }
    free(list);
}

/* Leaves the totals where the test that started this process finds them. */
__attribute__((destructor)) static void write_counts(void) {
    char path[256];
    if (!model.doorbells || !getenv("CONNECTX_FABRIC")) return;
    snprintf(path, sizeof path, "%s/%d.json", getenv("CONNECTX_FABRIC"), getpid());
    FILE *file = fopen(path, "we");
    if (!file) return;
#define PRINT(field) fprintf(file, "%s\"" #field "\": %ld", ftell(file) ? ", " : "{", (long)model.field);
    COUNTS(PRINT)
    fputs("}\n", file);
    fclose(file);
}

bool strikes(_Atomic long *countdown) { return *countdown > 0 && --*countdown == 0; }

void enter(void) {
    callers++;
    pthread_mutex_lock(&queues_lock);
    callers--;
    pthread_mutex_lock(&keys_lock);
}

void leave(void) {
    pthread_mutex_unlock(&keys_lock);
    pthread_mutex_unlock(&queues_lock);
}

void start_thread(void *(*body)(void *), void *argument) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    REQUIRE(pthread_create(&thread, NULL, body, argument) == 0, "cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
}

void *object_new(enum kind kind, size_t size, struct ibv_context *context) {
    if (strikes(&model.fail_call)) return errno = ENOMEM, NULL;
    struct object *object = calloc(1, size);
    *object = (struct object){.kind = kind, .context = context};
    return object;
}

bool may_pin(size_t size) {
    if (!model.memlock) return true;
    enter();
    int cursor = 0;
    for (struct object *object; (object = object_next(&cursor));) {
        if (object->kind == MR) size += ((struct mr *)object)->memory.size;
        if (object->kind == UMEM) size += ((struct umem *)object)->memory.size;
    }
    leave();
    return size <= (size_t)model.memlock;
}

void object_use(struct object *user, struct object *used) {
    REQUIRE(user->context == used->context, "an object uses one of another context");
    struct object **slot = user->uses;
    while (*slot) slot++;
    *slot = used;
}

/* A number has 24 bits: a place in the table, and a serial that tells stale numbers apart. */
void object_add(struct object *object) {
    static uint32_t serial;
    enter();
    int place = 0;
    while (place < table_end && table[place]) place++;
    REQUIRE(place < MAX_OBJECTS, "too many objects");
    table_end += place == table_end;
    object->number = (serial++ % 1023 + 1) * MAX_OBJECTS + place;
    for (int i = 0; i < 6 && object->uses[i]; i++) object->uses[i]->users++;
    table[place] = object;
    model.objects++;
    leave();
}

void object_destroy(struct object *object) {
    enter();
    REQUIRE(object_find(object->kind, object->number) == object, "an object is destroyed twice");
    REQUIRE(!object->users, "an object of kind %d is destroyed before its users", object->kind);
    memory_settle(true);
    for (int i = 0; i < 6 && object->uses[i]; i++) object->uses[i]->users--;
    table[object->number % MAX_OBJECTS] = NULL;
    model.objects--;
    leave();
    free(object);
}

void *object_find(enum kind kind, uint32_t number) {
    struct object *object = table[number % MAX_OBJECTS];
    return object && object->kind == kind && object->number == number ? object : NULL;
}

struct object *object_next(int *cursor) {
    while (*cursor < table_end)
        if (table[(*cursor)++]) return table[*cursor - 1];
    return NULL;
}
