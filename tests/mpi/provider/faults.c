/* Deaths, floods, races, huge messages and crowded cores. */
#include "rig.h"

#include <dirent.h>
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { LONG = 1 << 20 };

static struct rusage usage(void) {
    struct rusage usage;
    OK(getrusage(RUSAGE_SELF, &usage));
    return usage;
}

static long microseconds_used(void) {
    struct timeval user = usage().ru_utime, system = usage().ru_stime;
    return (user.tv_sec + system.tv_sec) * 1000000 + user.tv_usec + system.tv_usec;
}

/* Passes one message each way between two ranks. */
static void greet(int other) {
    OK(fi_trecv(left.ep, NULL, 0, NULL, other, 0, 0, NULL));
    PERSIST(fi_tinject(left.ep, NULL, 0, other, 0));
    success(left.cq);
}

TEST(every_operation_on_a_killed_peer_fails_and_names_it) {
    static uint64_t word, one = 1;
    struct fid_mr *mr;
    char process[16];
    int rank = start_ranks(2);
    OK(fi_mr_reg(domain, &word, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
    greet(1 - rank);
    while (rank == 1)
        pause();
    OK(fi_atomic(left.ep, &one, 1, NULL, 1, 0, 1, FI_UINT64, FI_SUM, NULL));
    success(left.cq);
    siginfo_t stop;
    OK(kill(process_of(1), SIGSTOP));
    OK(waitid(P_PID, process_of(1), &stop, WSTOPPED));
    OK(fi_tsend(left.ep, numbered(LONG, 0), LONG, NULL, 1, 1, CONTEXT(1)));
    OK(fi_trecv(left.ep, NULL, 0, NULL, 1, 1, 0, CONTEXT(2)));
    OK(fi_atomic(left.ep, &one, 1, NULL, 1, 0, 1, FI_UINT64, FI_SUM, CONTEXT(4)));
    OK(kill(process_of(1), SIGKILL));
    OK(waitid(P_PID, process_of(1), &stop, WEXITED));
    OK(fi_read(left.ep, &word, 8, NULL, 1, 0, 1, CONTEXT(8)));
    snprintf(process, sizeof process, "%d", process_of(1));
    for (uintptr_t waiting = 15; waiting != 0;) {
        struct fi_cq_err_entry entry = failure(left.cq, FI_ECONNRESET);
        CHECK(strstr(entry.err_data, process) && waiting & (uintptr_t)entry.op_context);
        waiting -= (uintptr_t)entry.op_context;
    }
    EQUAL(fi_tinject(left.ep, NULL, 0, 1, 0), -FI_ECONNRESET);
    greet(0);
}

/* What has no name in the file system goes with the last process that holds it. */
TEST(nothing_is_held_that_a_kill_would_leave_behind) {
    char line[512];
    int segments = 0;
    closefrom(STDERR_FILENO + 1);
    open_pair();
    OK(fi_trecv(right.ep, malloc(LONG), LONG, NULL, left.address, 0, 0, NULL));
    OK(fi_tsend(left.ep, numbered(LONG, 0), LONG, NULL, right.address, 0, NULL));
    success(right.cq);
    success(left.cq);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, " rw-s ")) {
            CHECK(strstr(line, "/memfd:"));
            segments++;
        }
    CHECK(segments >= 2);
    fclose(maps);
    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        int number = atoi(entry->d_name);
        if (number <= STDERR_FILENO || number == dirfd(descriptors))
            continue;
        /* A service thread may still be closing what a handshake needed. */
        if (readlinkat(dirfd(descriptors), entry->d_name, line, sizeof line) < 0)
            EQUAL(errno, ENOENT);
        else
            CHECK(line[0] != '/' || strncmp(line, "/memfd:", 7) == 0);
    }
}

TEST(send_cancelled_against_a_receive_is_cancelled_or_delivered) {
    unsigned char *out = numbered(LONG, 1), *in = malloc(LONG);
    int cancelled = 0, delivered = 0;
    open_pair();
    /* Until the two have met, every send waits at home, where a cancel always wins. */
    OK(fi_trecv(right.ep, NULL, 0, NULL, left.address, 0, 0, NULL));
    PERSIST(fi_tinject(left.ep, NULL, 0, right.address, 0));
    success(right.cq);
    for (int lap = 0; lap < 60; lap++) {
        struct fi_cq_tagged_entry entry;
        ssize_t result;
        memset(in, 0, LONG);
        OK(fi_tsend(left.ep, out, LONG, NULL, right.address, 1, CONTEXT(1)));
        /* The receive comes before the cancel, right after it, or when the target has heard. */
        for (int step = 0; step < 3; step++) {
            if (step == lap % 3)
                OK(fi_trecv(right.ep, in, LONG, NULL, left.address, 1, 0, CONTEXT(2)));
            if (step == 0)
                OK(fi_cancel(&left.ep->fid, CONTEXT(1)));
            else
                progress();
        }
        while ((result = fi_cq_read(left.cq, &entry, 1)) == -FI_EAGAIN)
            progress();
        if (result == 1) {
            CHECK(success(right.cq).len == LONG && is_numbered(in, LONG, 1));
            delivered++;
        } else {
            failure(left.cq, FI_ECANCELED);
            OK(fi_cancel(&right.ep->fid, CONTEXT(2)));
            failure(right.cq, FI_ECANCELED);
            cancelled++;
        }
    }
    CHECK(cancelled > 0 && delivered > 0);
}

TEST(flood_is_held_back_and_then_arrives_in_order) {
    enum { MESSAGES = 1000000 };
    uint64_t sent = 0, word;
    open_pair();
    PERSIST(fi_tinject(left.ep, &sent, 8, right.address, 0));
    sent++;
    for (int refusals = 0; refusals < 1000 && sent < MESSAGES;) {
        bool left_now = fi_tinject(left.ep, &sent, 8, right.address, 0) == 0;
        sent += left_now;
        refusals = left_now ? 0 : refusals + 1;
        if (!left_now)
            progress();
    }
    CHECK(sent < MESSAGES / 2 && usage().ru_maxrss < 128 << 10);
    for (uint64_t received = 0; received < MESSAGES; received++) {
        OK(fi_trecv(right.ep, &word, 8, NULL, left.address, 0, 0, NULL));
        if (sent == received) {
            PERSIST(fi_tinject(left.ep, &sent, 8, right.address, 0));
            sent++;
        }
        success(right.cq);
        EQUAL(word, received);
    }
}

TEST(matched_receive_finishes_ahead_of_or_behind_unmatched_data) {
    enum { MESSAGES = 200, MEDIUM = 30000 };
    unsigned char *out = numbered(LONG, 4), *in = malloc(LONG);
    OK(setenv("HALYARD_UNEXPECTED_BYTES", "256K", true));
    OK(setenv("HALYARD_UNEXPECTED_HEADERS", "1000", true));
    open_pair();
    for (int first = 0; first < MESSAGES; first += MESSAGES - 1) {
        for (int tag = 0; tag < MESSAGES; tag++)
            OK(fi_tsend(left.ep, out, tag ? MEDIUM : LONG, NULL, right.address, tag, NULL));
        for (int step = 0; step < MESSAGES; step++) {
            int tag = (first + step) % MESSAGES;
            OK(fi_trecv(right.ep, in, LONG, NULL, left.address, tag, 0, NULL));
            EQUAL(success(right.cq).len, tag ? MEDIUM : LONG);
            CHECK(is_numbered(in, tag ? MEDIUM : LONG, 4));
        }
        for (int send = 0; send < MESSAGES; send++)
            success(left.cq);
    }
}

static unsigned char *untouched(size_t length) {
    int kind = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    unsigned char *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, kind, -1, 0);
    CHECK(memory != MAP_FAILED);
    madvise(memory, length, MADV_HUGEPAGE);
    return memory;
}

/* Marks every 64 MiB tell the offsets apart. Between them the source costs no memory, and the
 * destination is the same pages over and over. */
TEST(message_goes_past_4_gib) {
    const size_t length = (1ull << 32) + 1, step = 64 << 20, page = getpagesize();
    unsigned char *out = untouched(length), *in = untouched(length + 1);
    for (size_t at = 0; at < length; at += step)
        out[at] = (unsigned char)(at / step + 1);
    int between = memfd_create("between", 0), kind = MAP_SHARED | MAP_FIXED | MAP_POPULATE;
    OK(ftruncate(between, step - page));
    for (size_t at = page; at < length; at += step)
        CHECK(mmap(in + at, step - page, PROT_READ | PROT_WRITE, kind, between, 0) == in + at);
    open_pair();
    OK(fi_trecv(right.ep, in, length + 1, NULL, left.address, 0, 0, NULL));
    OK(fi_tsend(left.ep, out, length, NULL, right.address, 0, NULL));
    EQUAL(success(right.cq).len, length);
    success(left.cq);
    OK(memcmp(in, out, length));
}

/* A rank that spun through its time slices would use milliseconds for each lap. */
TEST(eight_ranks_that_poll_on_one_core_give_way_to_each_other) {
    enum { RANKS = 8, LAPS = 100 };
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    OK(sched_setaffinity(0, sizeof one, &one));
    int rank = start_ranks(RANKS), token = 0;
    long before = 0;
    for (int lap = -1; lap < LAPS; lap++) {
        if (lap == 0)
            before = microseconds_used();
        if (rank == 0)
            PERSIST(fi_tinject(left.ep, &lap, sizeof lap, 1, 0));
        OK(fi_trecv(left.ep, &token, sizeof token, NULL, (rank + RANKS - 1) % RANKS, 0, 0, NULL));
        success(left.cq);
        EQUAL(token, lap);
        if (rank != 0)
            PERSIST(fi_tinject(left.ep, &token, sizeof token, (rank + 1) % RANKS, 0));
    }
    CHECK(microseconds_used() - before < 700 * LAPS);
    finish_ranks();
}

TEST(blocked_read_leaves_its_core_idle_and_wakes_for_each_message) {
    struct fi_cq_tagged_entry entry;
    OK(setenv("HALYARD_SPIN_TIME", "0", true));
    int rank = start_ranks(2);
    greet(1 - rank);
    long before = microseconds_used();
    EQUAL(fi_cq_sread(left.cq, &entry, 1, NULL, 1000), -FI_EAGAIN);
    CHECK(microseconds_used() - before < 20000);
    for (int race = 0; race < 1000; race++) {
        OK(fi_trecv(left.ep, NULL, 0, NULL, 1 - rank, 0, 0, NULL));
        if (rank == 0)
            PERSIST(fi_tinject(left.ep, NULL, 0, 1, 0));
        EQUAL(fi_cq_sread(left.cq, &entry, 1, NULL, -1), 1);
        if (rank == 1)
            PERSIST(fi_tinject(left.ep, NULL, 0, 0, 0));
    }
    finish_ranks();
}
