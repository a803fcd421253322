/* MPI's point-to-point rules and collectives, on any number of ranks. Most checks pass messages
 * round a ring, each rank sending to `next` and receiving from `previous`. */
#include "check.h"

static int rank, ranks, next, previous;

/* Inline, eager and rendezvous. */
enum { LARGE = 300007 };
static const int sizes[] = {0, 1, 8, 100, 4097, 20000, LARGE};

typedef int start_send(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
typedef int blocking_send(const void *, int, MPI_Datatype, int, int, MPI_Comm);

static void attach_buffer(void) {
    int room = 2 * (LARGE + MPI_BSEND_OVERHEAD);
    MPI_Buffer_attach(malloc(room), room);
}

static void detach_buffer(void) {
    void *buffer;
    int room;
    MPI_Buffer_detach(&buffer, &room);
    memset(buffer, 0, room);
    free(buffer);
}

static void every_send_mode_delivers_every_size(void) {
    blocking_send *blocking[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    start_send *immediate[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    attach_buffer();
    for (int mode = 0; mode < 8; mode++)
        for (int at = 0; at < LENGTH(sizes); at++) {
            int size = sizes[at];
            unsigned char *out = patterned(size, rank + mode), *in = patterned(size, -1);
            MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
            MPI_Status statuses[2];
            MPI_Irecv(in, size, MPI_BYTE, previous, mode, WORLD, &requests[0]);
            MPI_Barrier(WORLD);
            if (mode < 4)
                blocking[mode](out, size, MPI_BYTE, next, mode, WORLD);
            else
                immediate[mode - 4](out, size, MPI_BYTE, next, mode, WORLD, &requests[1]);
            MPI_Waitall(2, requests, statuses);
            CHECK(statuses[0].MPI_SOURCE == previous && statuses[0].MPI_TAG == mode);
            CHECK(count_of(&statuses[0], MPI_BYTE) == size);
            CHECK(has_pattern(in, size, previous + mode));
            free(out);
            free(in);
        }
    detach_buffer();
}

static void synchronous_send_waits_for_its_receive(void) {
    int word = rank, got, done;
    MPI_Request request;
    MPI_Issend(&word, 1, MPI_INT, next, 0, WORLD, &request);
    MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&got, 1, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(got == previous);
}

static void buffered_send_needs_room_but_no_receive(void) {
    unsigned char *bytes = patterned(LARGE, rank);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Bsend(bytes, LARGE, MPI_BYTE, next, 0, WORLD)) == MPI_ERR_BUFFER);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    attach_buffer();
    MPI_Bsend(bytes, LARGE, MPI_BYTE, next, 0, WORLD);
    memset(bytes, 0, LARGE);
    MPI_Barrier(WORLD);
    MPI_Recv(bytes, LARGE, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(has_pattern(bytes, LARGE, previous));
    detach_buffer();
    free(bytes);
}

static void wildcards_keep_each_senders_order_and_pass_over_collectives(void) {
    enum { EACH = LENGTH(sizes) };
    unsigned char *bytes = patterned(LARGE, rank);
    MPI_Request requests[EACH];
    for (int at = 0; rank > 0 && at < EACH; at++)
        MPI_Isend(bytes, sizes[EACH - 1 - at], MPI_BYTE, 0, at, WORLD, &requests[at]);
    if (rank > 0)
        MPI_Waitall(EACH, requests, MPI_STATUSES_IGNORE);
    /* Early ranks' barrier messages reach rank 0 while it still receives. */
    int *seen = calloc(ranks, sizeof *seen);
    for (int left = EACH * (ranks - 1); rank == 0 && left > 0; left--) {
        MPI_Status status;
        MPI_Recv(bytes, LARGE, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == seen[status.MPI_SOURCE]++);
        int size = sizes[EACH - 1 - status.MPI_TAG];
        CHECK(count_of(&status, MPI_BYTE) == size && has_pattern(bytes, size, status.MPI_SOURCE));
    }
    MPI_Barrier(WORLD);
    MPI_Status status;
    int *largest_tag, found, word;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest_tag, &found);
    MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, requests);
    MPI_Barrier(WORLD);
    MPI_Send(&rank, 1, MPI_INT, next, *largest_tag, WORLD);
    MPI_Wait(requests, &status);
    CHECK(word == previous && status.MPI_SOURCE == previous && status.MPI_TAG == *largest_tag);
    free(seen);
    free(bytes);
}

static void persistent_requests_restart_and_outlive_their_datatype(void) {
    start_send *modes[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init};
    attach_buffer();
    for (int mode = 0; mode < LENGTH(modes); mode++) {
        int out[3], in[2];
        MPI_Datatype ends;
        MPI_Request requests[2];
        MPI_Type_vector(2, 1, 2, MPI_INT, &ends);
        MPI_Type_commit(&ends);
        MPI_Recv_init(in, 2, MPI_INT, previous, 0, WORLD, &requests[0]);
        modes[mode](out, 1, ends, next, 0, WORLD, &requests[1]);
        MPI_Type_free(&ends);
        for (int lap = 0; lap < 5; lap++) {
            out[0] = rank, out[1] = -1, out[2] = lap;
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
            CHECK(in[0] == previous && in[1] == lap);
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
    }
    detach_buffer();
}

static void freed_request_still_delivers_on_a_freed_communicator(void) {
    unsigned char *out = patterned(LARGE, rank), *in = patterned(LARGE, -1);
    MPI_Comm comm;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Isend(out, LARGE, MPI_BYTE, next, 0, comm, &request);
    MPI_Request_free(&request);
    MPI_Irecv(in, LARGE, MPI_BYTE, previous, 0, comm, &request);
    MPI_Comm_free(&comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(has_pattern(in, LARGE, previous));
    MPI_Barrier(WORLD);
    free(out);
    free(in);
}

/* Completes at least one of the requests in this way, and says which. */
static int complete_some(int way, int count, MPI_Request *requests, int *which, MPI_Status *statuses) {
    int done = 0;
    if (way == 0) {
        MPI_Waitany(count, requests, which, statuses);
        return 1;
    }
    if (way == 1)
        MPI_Waitsome(count, requests, &done, which, statuses);
    while (way == 2 && !done)
        MPI_Testsome(count, requests, &done, which, statuses);
    if (way < 3)
        return done;
    while (!done)
        MPI_Testall(count, requests, &done, statuses);
    for (int at = 0; at < count; at++)
        which[at] = at;
    return count;
}

static void every_completion_call_reports_each_request_once(void) {
    enum { COUNT = 40 };
    for (int way = 0; way < 4; way++) {
        int words[COUNT], which[COUNT], reports[COUNT] = {0};
        MPI_Request requests[COUNT];
        MPI_Status statuses[COUNT];
        for (int tag = 0; tag < COUNT; tag++)
            MPI_Irecv(&words[tag], 1, MPI_INT, previous, tag, WORLD, &requests[tag]);
        /* A Fortran handle sends the request's release another way. */
        CHECK(MPI_Request_f2c(MPI_Request_c2f(requests[way])) == requests[way]);
        for (int tag = COUNT - 1; tag >= 0; tag--)
            MPI_Send(&(int){way + tag}, 1, MPI_INT, next, tag, WORLD);
        for (int left = COUNT, done; left > 0; left -= done) {
            done = complete_some(way, COUNT, requests, which, statuses);
            for (int at = 0; at < done; at++) {
                int tag = which[at], length;
                MPI_Get_count(&statuses[at], MPI_INT, &length);
                CHECK(statuses[at].MPI_TAG == tag && statuses[at].MPI_SOURCE == previous);
                CHECK(length == 1 && words[tag] == way + tag && reports[tag]++ == 0);
            }
        }
    }
}

static void matched_probe_takes_the_message_that_probe_saw(void) {
    for (int at = 0; at < LENGTH(sizes); at++) {
        int size = sizes[at], found;
        unsigned char *out = patterned(size, rank), *in = patterned(size, -1);
        MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Status status;
        MPI_Message message;
        MPI_Isend(out, size, MPI_BYTE, next, at, WORLD, &requests[0]);
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == at);
        CHECK(count_of(&status, MPI_BYTE) == size);
        MPI_Mprobe(previous, at, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Iprobe(previous, at, WORLD, &found, MPI_STATUS_IGNORE);
        CHECK(!found);
        if (at % 2)
            MPI_Imrecv(in, size, MPI_BYTE, &message, &requests[1]);
        else
            MPI_Mrecv(in, size, MPI_BYTE, &message, &status);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(message == MPI_MESSAGE_NULL && has_pattern(in, size, previous));
        free(out);
        free(in);
    }
}

static int cancelled(MPI_Request *request) {
    int flag;
    MPI_Status status;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &flag);
    return flag;
}

static void cancel_succeeds_only_before_a_match(void) {
    int word = -1, found;
    MPI_Request request;
    MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, &request);
    CHECK(cancelled(&request));
    MPI_Issend(&rank, 1, MPI_INT, next, 1, WORLD, &request);
    CHECK(cancelled(&request));
    MPI_Barrier(WORLD);
    MPI_Send(&rank, 1, MPI_INT, next, 0, WORLD);
    MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Iprobe(previous, 1, WORLD, &found, MPI_STATUS_IGNORE);
    CHECK(!found && word == -1);
    MPI_Irecv(&word, 1, MPI_INT, previous, 0, WORLD, &request);
    CHECK(!cancelled(&request) && word == previous);
}

static void truncation_is_an_error_and_writes_nothing_past_the_buffer(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int at = 1; at < LENGTH(sizes); at++) {
        int size = sizes[at], room = size / 2, error;
        unsigned char *out = patterned(size, rank), *in = calloc(size, 1);
        MPI_Request send, receive;
        MPI_Isend(out, size, MPI_BYTE, next, 0, WORLD, &send);
        if (at % 2) {
            error = MPI_Recv(in, room, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
        } else {
            MPI_Irecv(in, room, MPI_BYTE, previous, 0, WORLD, &receive);
            error = MPI_Wait(&receive, MPI_STATUS_IGNORE);
        }
        CHECK(class_of(error) == MPI_ERR_TRUNCATE && has_pattern(in, room, previous));
        for (int past = room; past < size; past++)
            CHECK(in[past] == 0);
        CHECK(MPI_Wait(&send, MPI_STATUS_IGNORE) == MPI_SUCCESS);
        free(out);
        free(in);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* A byte and a double to each element, so that pieces of the stream end inside elements. */
static void derived_datatypes_gather_and_scatter(void) {
    struct element {
        char letter;
        double number;
    };
    enum { PACKED = 1 + sizeof(double) };
    MPI_Datatype type;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, sizeof(double)},
                           (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE}, &type);
    MPI_Type_commit(&type);
    for (int at = 0; at < LENGTH(sizes); at++) {
        int count = sizes[at] / 4, position = 0;
        struct element *out = calloc(count + 1, sizeof *out);
        char *packed = malloc(count * PACKED + 1);
        for (int element = 0; element < count; element++)
            out[element] = (struct element){(char)element, rank + element / 3.0};
        MPI_Pack(out, count, type, packed, count * PACKED, &position, WORLD);
        for (int prepacked = 0; prepacked < 2; prepacked++) {
            struct element *in = calloc(count + 1, sizeof *in);
            MPI_Status status;
            MPI_Sendrecv(prepacked ? (void *)packed : out, prepacked ? position : count,
                         prepacked ? MPI_PACKED : type, next, 0, in, count + 1, type, previous, 0,
                         WORLD, &status);
            CHECK(count_of(&status, type) == count && in[count].number == 0);
            for (int element = 0; element < count; element++)
                CHECK(in[element].letter == (char)element &&
                      in[element].number == previous + element / 3.0);
            free(in);
        }
        free(packed);
        free(out);
    }
    MPI_Type_free(&type);
}

static MPI_Datatype absolute(int blocks, int *first, int *second) {
    MPI_Aint addresses[2];
    MPI_Datatype type;
    MPI_Get_address(first, &addresses[0]);
    MPI_Get_address(second, &addresses[1]);
    MPI_Type_create_hindexed_block(blocks, 1, addresses, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

static void bottom_takes_absolute_addresses(void) {
    for (int blocks = 1; blocks <= 2; blocks++) {
        static int out[3], in[3];
        out[0] = rank, out[2] = 77, in[0] = in[1] = in[2] = -1;
        MPI_Datatype from = absolute(blocks, out, out + 2), into = absolute(blocks, in + 2, in);
        MPI_Sendrecv(MPI_BOTTOM, 1, from, next, 0, MPI_BOTTOM, 1, into, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(in[2] == previous && in[1] == -1 && in[0] == (blocks == 2 ? 77 : -1));
        MPI_Type_free(&from);
        MPI_Type_free(&into);
    }
}

static void communicators_keep_their_messages_and_ranks_apart(void) {
    MPI_Comm reversed, comms[3] = {WORLD, MPI_COMM_SELF};
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    comms[2] = reversed;
    int to[] = {next, 0, ranks - 1 - next}, from[] = {previous, 0, ranks - 1 - previous};
    int words[] = {0, 1, 2}, word;
    MPI_Request requests[3];
    for (int at = 0; at < 3; at++)
        MPI_Isend(&words[at], 1, MPI_INT, to[at], 0, comms[at], &requests[at]);
    for (int at = 2; at >= 0; at--) {
        MPI_Status status;
        MPI_Recv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 0, comms[at], &status);
        CHECK(word == at && status.MPI_SOURCE == from[at]);
    }
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    MPI_Comm_free(&reversed);
}

static void intercommunicator_ranks_name_the_other_group(void) {
    MPI_Comm half, between, merged;
    int side = rank % 2, others, sum;
    MPI_Comm_split(WORLD, side, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - side, 5, &between);
    MPI_Comm_remote_size(between, &others);
    MPI_Request request;
    MPI_Isend(&rank, 1, MPI_INT, 0, 0, between, &request);
    for (int left = others; rank < 2 && left > 0; left--) {
        MPI_Status status;
        int sender;
        MPI_Recv(&sender, 1, MPI_INT, MPI_ANY_SOURCE, 0, between, &status);
        CHECK(sender == 2 * status.MPI_SOURCE + 1 - side);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, between);
    CHECK(sum == others);
    MPI_Intercomm_merge(between, side, &merged);
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, merged);
    CHECK(sum == ranks);
    MPI_Comm_free(&merged);
    MPI_Comm_free(&between);
    MPI_Comm_free(&half);
}

static void collectives_move_every_size(void) {
    for (int at = 0; at < LENGTH(sizes); at++) {
        int size = sizes[at], share = size / 4, root = at % ranks;
        unsigned char *bytes = patterned(size, rank);
        MPI_Bcast(bytes, size, MPI_BYTE, root, WORLD);
        CHECK(has_pattern(bytes, size, root));
        unsigned char *out = patterned(share * ranks, rank), *in = patterned(share * ranks, -1);
        MPI_Alltoall(out, share, MPI_BYTE, in, share, MPI_BYTE, WORLD);
        for (int byte = 0; byte < share * ranks; byte++)
            CHECK(in[byte] == byte_at(rank * share + byte % share, byte / share));
        free(bytes);
        free(out);
        free(in);
    }
}

/* Rank 0 takes its part in the collective only if its blocking receive lets Open MPI advance. */
static void nonblocking_collective_advances_inside_a_blocking_receive(void) {
    int sum;
    MPI_Request request;
    MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_INT, ranks - 1, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == ranks - 1)
        MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
    CHECK(sum == ranks * (ranks - 1) / 2);
}

int main(int argc, char **argv) {
    void (*checks[])(void) = {
        every_send_mode_delivers_every_size,
        synchronous_send_waits_for_its_receive,
        buffered_send_needs_room_but_no_receive,
        wildcards_keep_each_senders_order_and_pass_over_collectives,
        persistent_requests_restart_and_outlive_their_datatype,
        freed_request_still_delivers_on_a_freed_communicator,
        every_completion_call_reports_each_request_once,
        matched_probe_takes_the_message_that_probe_saw,
        cancel_succeeds_only_before_a_match,
        truncation_is_an_error_and_writes_nothing_past_the_buffer,
        derived_datatypes_gather_and_scatter,
        bottom_takes_absolute_addresses,
        communicators_keep_their_messages_and_ranks_apart,
        intercommunicator_ranks_name_the_other_group,
        collectives_move_every_size,
        nonblocking_collective_advances_inside_a_blocking_receive,
    };
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    for (int at = 0; at < LENGTH(checks); at++) {
        checks[at]();
        MPI_Barrier(WORLD);
    }
    if (rank == 0)
        puts("passed");
    return MPI_Finalize();
}
