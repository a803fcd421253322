/* GPU buffers through the C API, on a GPU or on the stand-in.
 *
 *     halyard run -n 2 PROGRAM WORD...
 *
 * A word names a case to run, or checks a `cuda.` counter at that point: `+name` that it is above
 * zero on some rank, and `-name` that it is zero on both. */
#include "messages.h"
#include "regions.h"
#include "streams.h"
#include "trouble.h"

#define CASE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(pairs),         CASE(brief),     CASE(medium),        CASE(huge),     CASE(chunks),
    CASE(crowd),         CASE(to_self),   CASE(calls),         CASE(contexts), CASE(reuse),
    CASE(sweep),         CASE(streams),   CASE(full_gpu),      CASE(overrun),  CASE(stalled_peer),
    CASE(failed_copies), CASE(lost_peer), CASE(unpinned_pool), CASE(regions),  CASE(atomics),
    CASE(few_pairs),
};

static void check_counter(const char *word) {
    uint64_t own = counter(word + 1), both[2];
    OK(halyard_job_all_gather(pair.job, &own, sizeof own, both));
    MUST((both[0] + both[1] > 0) == (*word == '+'), "not %s: it is %lu and %lu", word, both[0],
         both[1]);
}

static void run(const char *word) {
    for (size_t index = 0; index < COUNT(cases); index++)
        if (strcmp(cases[index].name, word) == 0)
            return cases[index].run();
    MUST(false, "there is no case %s", word);
}

int main(int count, char **words) {
    pair = pair_up(HALYARD_THREAD_SAFE);
    /* As Slurm does, this shows each rank only its own "GPU 0". */
    if (getenv("OWN_GPU_ONLY"))
        setenv("CUDA_VISIBLE_DEVICES", pair.rank ? "1" : "0", 1);

    /* Neither start-up nor host messages make a context. */
    unsigned flags;
    int active;
    CU(cuInit(0));
    OK(outcome(start_send(HALYARD_SELF, 0, &flags, sizeof flags)));
    OK(outcome(start_receive(HALYARD_SELF, 0, &active, sizeof active)));
    meet(pair);
    CU(cuDevicePrimaryCtxGetState(0, &flags, &active));
    CHECK(!active && (!standin_count || standin_count("contexts") == 0));

    use_gpu(pair.rank);
    for (char **word = words + 1; word < words + count; word++)
        (strchr("+-", **word) ? check_counter : run)(*word);
    OK(halyard_close(pair.endpoint));
    OK(halyard_job_leave(pair.job));
    return 0;
}
