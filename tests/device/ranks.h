// Starts the ranks of a test with no launcher, as processes or as threads, and lets them meet.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>
#include <vector>

#define FAIL(format, ...)                                                                          \
    (fprintf(stderr, "%s:%d: " format "\n", __FILE__, __LINE__, __VA_ARGS__), fflush(stdout), _exit(1))
#define REQUIRE(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))

struct Meeting {
    static constexpr int MOST = 16;
    pthread_barrier_t barrier;
    int ranks;
    pid_t processes[MOST];
    // This process is to die by SIGKILL.
    pid_t doomed;
    char parts[MOST][256];
};

struct Seat {
    Meeting *meeting;
    int rank;

    void meet() const { pthread_barrier_wait(&meeting->barrier); }

    static int all_gather(void *argument, const void *mine, void *all, size_t bytes) {
        const Seat &seat = *static_cast<Seat *>(argument);
        REQUIRE(bytes <= sizeof seat.meeting->parts[0]);
        memcpy(seat.meeting->parts[seat.rank], mine, bytes);
        seat.meet();
        for (int rank = 0; rank < seat.meeting->ranks; rank++)
            memcpy(static_cast<char *>(all) + rank * bytes, seat.meeting->parts[rank], bytes);
        seat.meet();
        return 0;
    }
};

// Runs `body(seat)` for each rank, and exits if one fails. CUDA must not have been used yet.
template <class Body> void start_ranks(int ranks, bool as_threads, Body body) {
    REQUIRE(ranks > 0 && ranks <= Meeting::MOST);
    void *shared = mmap(0, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(shared != MAP_FAILED);
    Meeting *meeting = static_cast<Meeting *>(shared);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&meeting->barrier, &attributes, meeting->ranks = ranks);

    std::vector<std::thread> threads;
    for (int rank = 0; rank < ranks; rank++) {
        if (as_threads) {
            threads.emplace_back(body, Seat{meeting, rank});
        } else if (fork() == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            meeting->processes[rank] = getpid();
            body(Seat{meeting, rank});
            exit(0);
        }
    }
    for (std::thread &thread : threads) thread.join();
    for (int left = as_threads ? 0 : ranks, status; left > 0; left--) {
        const pid_t process = wait(&status);
        if (status != (process == meeting->doomed ? SIGKILL : 0))
            FAIL("a rank ended with the wait status %#x", status);
    }
}
