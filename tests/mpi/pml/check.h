/* What the MPI programs of the pml's tests share. */
#pragma once

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s: not so: %s\n", __FILE__, __LINE__, __func__, #condition);  \
            MPI_Abort(WORLD, 1);                                                                   \
        }                                                                                          \
    } while (0)

static inline int class_of(int error) {
    int class;
    MPI_Error_class(error, &class);
    return class;
}

static inline int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static inline unsigned char byte_at(size_t at, int seed) {
    return (unsigned char)(at * 31 + (at >> 9) + seed * 7 + 1);
}

/* A new buffer of the bytes that `seed` stands for. */
static inline unsigned char *patterned(size_t length, int seed) {
    unsigned char *bytes = malloc(length + 1);
    CHECK(bytes);
    for (size_t at = 0; at < length; at++)
        bytes[at] = byte_at(at, seed);
    return bytes;
}

static inline int has_pattern(const unsigned char *bytes, size_t length, int seed) {
    for (size_t at = 0; at < length; at++)
        if (bytes[at] != byte_at(at, seed))
            return 0;
    return 1;
}
