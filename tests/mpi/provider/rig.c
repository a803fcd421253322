/* Runs the tests whose names are given, or all of them. */
#include "rig.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MOST_TESTS = 64, MOST_RANKS = 8, NAME_ROOM = 64 };

struct fi_info *hints, *info;
struct fid_fabric *fabric;
struct fid_domain *domain;
struct fid_av *av;
struct side left, right;

static struct test {
    const char *name;
    void (*run)(void);
} tests[MOST_TESTS];
static size_t test_count;

static struct {
    atomic_int arrivals;
    pid_t processes[MOST_RANKS];
    char names[MOST_RANKS][NAME_ROOM];
} *board;
static int own_rank, rank_count, meetings;

void expect(long long value, long long wanted, const char *text, const char *file, int line) {
    if (value != wanted) {
        fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, text, value, wanted);
        _exit(1);
    }
}

void enter_test(const char *name, void (*run)(void)) {
    CHECK(test_count < MOST_TESTS);
    tests[test_count++] = (struct test){name, run};
}

void open_domain(void) {
    OK(fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), NULL, NULL, 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
}

struct fid_cq *open_queue(enum fi_cq_format format) {
    struct fid_cq *cq;
    struct fi_cq_attr attributes = {.format = format, .wait_obj = FI_WAIT_FD};
    OK(fi_cq_open(domain, &attributes, &cq, NULL));
    return cq;
}

static struct fid_ep *open_endpoint(char name[NAME_ROOM]) {
    struct fid_ep *ep;
    if (!domain)
        open_domain();
    OK(fi_endpoint(domain, info, &ep, NULL));
    OK(fi_ep_bind(ep, &av->fid, 0));
    OK(fi_getname(&ep->fid, name, &(size_t){NAME_ROOM}));
    return ep;
}

struct side prepare_side(void) {
    char name[NAME_ROOM];
    struct side side = {.ep = open_endpoint(name)};
    EQUAL(fi_av_insert(av, name, 1, &side.address, 0, NULL), 1);
    return side;
}

void enable_side(struct side *side, uint64_t flags) {
    side->cq = open_queue(FI_CQ_FORMAT_TAGGED);
    OK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV | flags));
    OK(fi_enable(side->ep));
}

struct side open_side(void) {
    struct side side = prepare_side();
    enable_side(&side, 0);
    return side;
}

void open_pair(void) {
    left = open_side();
    right = open_side();
}

void close_side(struct side *side) {
    if (side->ep)
        OK(fi_close(&side->ep->fid));
    if (side->cq)
        OK(fi_close(&side->cq->fid));
    *side = (struct side){0};
}

static void close_all(void) {
    close_side(&left);
    close_side(&right);
    if (domain) {
        OK(fi_close(&av->fid));
        OK(fi_close(&domain->fid));
        OK(fi_close(&fabric->fid));
    }
    fi_freeinfo(info);
    fi_freeinfo(hints);
}

/* A child that does not outlive this process. */
static pid_t fork_tied(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    return child;
}

int start_ranks(int ranks) {
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED && ranks <= MOST_RANKS);
    rank_count = ranks;
    for (int rank = 1; rank < ranks && own_rank == 0; rank++)
        own_rank = fork_tied() == 0 ? rank : 0;
    board->processes[own_rank] = getpid();
    left.ep = open_endpoint(board->names[own_rank]);
    enable_side(&left, 0);
    meet();
    for (int rank = 0; rank < ranks; rank++)
        EQUAL(fi_av_insert(av, board->names[rank], 1, NULL, 0, NULL), 1);
    return own_rank;
}

void meet(void) {
    meetings++;
    for (board->arrivals++; board->arrivals < meetings * rank_count;)
        usleep(1000);
}

pid_t process_of(int rank) {
    return board->processes[rank];
}

void finish_ranks(void) {
    meet();
    if (own_rank != 0) {
        close_all();
        exit(0);
    }
    for (int rank = 1, status; rank < rank_count; rank++)
        CHECK(waitpid(process_of(rank), &status, 0) > 0 && status == 0);
}

void progress(void) {
    if (left.cq)
        fi_cq_read(left.cq, NULL, 0);
    if (right.cq)
        fi_cq_read(right.cq, NULL, 0);
}

static ssize_t next_entry(struct fid_cq *cq, struct fi_cq_tagged_entry *entry) {
    ssize_t result;
    while ((result = fi_cq_read(cq, entry, 1)) == -FI_EAGAIN)
        fi_cq_read(cq == left.cq && right.cq ? right.cq : left.cq, NULL, 0);
    return result;
}

struct fi_cq_tagged_entry success(struct fid_cq *cq) {
    struct fi_cq_tagged_entry entry = {0};
    EQUAL(next_entry(cq, &entry), 1);
    return entry;
}

struct fi_cq_err_entry failure(struct fid_cq *cq, int error) {
    struct fi_cq_err_entry entry = {0};
    EQUAL(next_entry(cq, &(struct fi_cq_tagged_entry){0}), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(cq, &entry, 0), 1);
    EQUAL(entry.err, error);
    return entry;
}

void expect_silence(struct fid_cq *cq) {
    for (int poll = 0; poll < 20; poll++) {
        progress();
        EQUAL(fi_cq_read(cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
    }
}

static unsigned char number_at(size_t offset, unsigned seed) {
    return (unsigned char)((offset + seed) * 0x9e3779b1u >> 13);
}

unsigned char *numbered(size_t length, unsigned seed) {
    unsigned char *bytes = malloc(length + 1);
    CHECK(bytes);
    while (length--)
        bytes[length] = number_at(length, seed);
    return bytes;
}

bool is_numbered(const void *bytes, size_t length, unsigned seed) {
    unsigned char *wanted = numbered(length, seed);
    bool same = memcmp(bytes, wanted, length) == 0;
    free(wanted);
    return same;
}

static bool passes(const struct test *test) {
    int status;
    pid_t child = fork_tied();
    if (child == 0) {
        alarm(120);
        hints = fi_allocinfo();
        hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV |
                      FI_SOURCE;
        hints->fabric_attr->prov_name = strdup("halyard");
        test->run();
        close_all();
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child);
    dprintf(STDOUT_FILENO, "%s: %s\n", status == 0 ? "passed" : "FAILED", test->name);
    return status == 0;
}

int main(int argc, char **argv) {
    int failed = 0;
    for (struct test *test = tests; test < tests + test_count; test++) {
        bool chosen = argc == 1;
        for (int word = 1; word < argc; word++)
            chosen |= strcmp(argv[word], test->name) == 0;
        failed += chosen && !passes(test);
    }
    return failed;
}
