/* Runs the random sequence of calls that a seed gives, and prints all that the interface fixes.
 *
 * Both ranks draw the same steps. A send lies between two meetings, so every match is determined. */
#include "pair.h"

/* FENCE and RENDEZVOUS are bits of the tag. Every selector has the first, and none the second. */
enum { STEPS = 500, FENCE = 1 << 30, RENDEZVOUS = 1 << 29, GUARD = 0xee };

static const uint32_t lengths[] = {0, 1, 7, 8, 9, 33, 100, 2000, 9000, 16001, 40000, 70000, 300000};

struct operation {
    psm2_mq_req_t request;
    unsigned char *bytes;
    uint32_t capacity;
    int receives, cancelled;
};

static struct operation operations[2 * STEPS];
static int started, step, handled, completed;
static uint64_t state;

static uint32_t draw(uint32_t bound) {
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state >> 33) % bound;
}

/* One write to a line, since both ranks share the output. */
#define NOTE(format, ...) dprintf(1, "%d " format "\n", rank, __VA_ARGS__)

static unsigned checksum(const void *bytes, size_t length) {
    unsigned sum = 0;
    for (size_t at = 0; at < length; at++)
        sum = sum * 33 + ((const unsigned char *)bytes)[at];
    return sum;
}

static int rank_of(psm2_epaddr_t peer) {
    return peer == peers[0] ? 0 : peer == peers[1] ? 1 : -1;
}

static uint64_t narrow(psm2_mq_tag_t tag) {
    return tag.tag0 | (uint64_t)tag.tag1 << 32;
}

/* What one step may use. Few bits vary, so that matches are common. */
struct choice {
    int actor, other, wide, variant;
    uint32_t length;
    psm2_mq_tag_t tag, selector;
};

static struct choice choose(void) {
    struct choice choice;
    choice.actor = draw(2);
    choice.other = draw(5) ? !choice.actor : choice.actor;
    choice.wide = draw(3) > 0;
    choice.variant = draw(60);
    choice.length = lengths[draw(COUNT(lengths))];
    for (int word = 0; word < 3; word++) {
        choice.tag.tag[word] = draw(2) << (word * 15 + 1) | (word == 0 ? draw(2) : 0);
        choice.selector.tag[word] = (uint32_t[]){~0u, ~0u, 0, 1}[draw(4)];
    }
    choice.selector.tag0 = (choice.selector.tag0 | FENCE) & ~RENDEZVOUS;
    return choice;
}

static struct operation *begin(uint32_t capacity, int receives) {
    struct operation *operation = &operations[started++];
    *operation = (struct operation){NULL, malloc(capacity + 1), capacity, receives, 0};
    for (uint32_t at = 0; at <= capacity; at++)
        operation->bytes[at] = receives ? GUARD : at * 7 + (at >> 8) + step;
    return operation;
}

static void send_step(struct choice choice) {
    psm2_mq_req_t fence;
    if (rank == choice.other)
        OK(psm2_mq_irecv(mq, FENCE, ALL_BITS, 0, NULL, 0, NULL, &fence));
    swap(0);
    if (rank == choice.actor) {
        struct operation *it = begin(choice.length, 0);
        uint32_t flags = choice.variant % 4 ? 0 : PSM2_MQ_FLAG_SENDSYNC;
        psm2_epaddr_t to = peers[choice.other];
        if (flags || choice.length > 16000 || rank == choice.other)
            choice.tag.tag0 |= RENDEZVOUS;
        if (choice.length < 10000 && !flags && choice.variant % 3 == 0)
            OK(psm2_mq_send2(mq, to, 0, &choice.tag, it->bytes, it->capacity));
        else if (choice.wide)
            OK(psm2_mq_isend2(mq, to, flags, &choice.tag, it->bytes, it->capacity, it, &it->request));
        else
            OK(psm2_mq_isend(mq, to, flags, narrow(choice.tag), it->bytes, it->capacity, it,
                             &it->request));
        OK(psm2_mq_send(mq, to, 0, FENCE, NULL, 0));
    }
    if (rank == choice.other)
        OK(psm2_mq_wait(&fence, NULL));
}

static psm2_epaddr_t source_of(struct choice choice) {
    return choice.variant % 2 ? peers[choice.other] : PSM2_MQ_ANY_ADDR;
}

static void receive_step(struct choice choice) {
    struct operation *it = begin(choice.length, 1);
    if (choice.wide)
        OK(psm2_mq_irecv2(mq, source_of(choice), &choice.tag, &choice.selector, 0, it->bytes,
                          it->capacity, it, &it->request));
    else
        OK(psm2_mq_irecv(mq, narrow(choice.tag), narrow(choice.selector), 0, it->bytes,
                         it->capacity, it, &it->request));
}

/* Says whether it found a message. */
static int probe_step(struct choice choice, int takes) {
    psm2_mq_req_t request = NULL;
    psm2_mq_status2_t wide = {0};
    psm2_mq_status_t status = {0};
    psm2_mq_tag_t *tag = &choice.tag, *selector = &choice.selector;
    psm2_error_t result;
    if (choice.wide)
        result = takes ? psm2_mq_improbe2(mq, source_of(choice), tag, selector, &request, &wide)
                       : psm2_mq_iprobe2(mq, source_of(choice), tag, selector, &wide);
    else
        result = takes ? psm2_mq_improbe(mq, narrow(*tag), narrow(*selector), &request, &status)
                       : psm2_mq_iprobe(mq, narrow(*tag), narrow(*selector), &status);
    NOTE("step %d probe %d: from %d, tag %lx %x, length %u", step, result, rank_of(wide.msg_peer),
         narrow(wide.msg_tag) | status.msg_tag, wide.msg_tag.tag2, wide.msg_length | status.msg_length);
    if (request) {
        struct operation *it = begin(choice.length, 1);
        it->request = request;
        OK(psm2_mq_imrecv(mq, 0, it->bytes, it->capacity, it, &it->request));
    }
    return result == PSM2_OK;
}

static void cancel(int index) {
    if (index < 0 || !operations[index].receives || operations[index].cancelled)
        return;
    psm2_error_t result = psm2_mq_cancel(&operations[index].request);
    operations[index].cancelled = result == PSM2_OK;
    NOTE("step %d cancel %d: %d", step, index, result);
}

static void count_completion(void *counter) {
    ++*(int *)counter;
}

static int on_reply(psm2_am_token_t token, psm2_amarg_t *words, int count, void *bytes, uint32_t length) {
    psm2_epaddr_t source;
    OK(psm2_am_get_source(token, &source));
    NOTE("active from %d: %d words %x, %u bytes %x", rank_of(source), count,
         checksum(words, count * sizeof *words), length, checksum(bytes, length));
    handled++;
    return 0;
}

static int on_request(psm2_am_token_t token, psm2_amarg_t *words, int count, void *bytes,
                      uint32_t length, void *reply_handler) {
    on_reply(token, words, count, bytes, length);
    OK(psm2_am_reply_short(token, *(int *)reply_handler, words, count / 2, bytes, length / 2, 0, NULL, NULL));
    return 0;
}

static void active_step(struct choice choice, int handler) {
    int due = handled + (rank == choice.actor) + (rank == choice.other), sent = completed;
    swap(0);
    if (rank == choice.actor) {
        psm2_amarg_t words[8];
        unsigned char bytes[4000];
        memset(words, step, sizeof words);
        memset(bytes, choice.variant, sizeof bytes);
        OK(psm2_am_request_short(peers[choice.other], handler, words, choice.variant % 9, bytes,
                                 choice.length % sizeof bytes, 0, count_completion, &completed));
        sent++;
    }
    while (handled < due || completed < sent)
        psm2_poll(ep);
}

static void report(struct operation *it, psm2_mq_status2_t status) {
    int index = it - operations;
    MUST(status.context == it);
    /* Against its header, the real library may then give the buffer's length for the message's. */
    if (status.error_code == PSM2_MQ_TRUNCATION && status.msg_tag.tag0 & RENDEZVOUS)
        status.msg_length = 0;
    if (it->cancelled)
        NOTE("%d cancelled: error %d, bytes %x", index, status.error_code, checksum(it->bytes, it->capacity));
    else if (it->receives)
        NOTE("%d received: error %d, from %d, tag %lx %x, %u of %u, bytes %x", index, status.error_code,
             rank_of(status.msg_peer), narrow(status.msg_tag), status.msg_tag.tag2, status.nbytes,
             status.msg_length, checksum(it->bytes, it->capacity + 1));
    else
        NOTE("%d sent: error %d, to %d, tag %lx, %u", index, status.error_code, rank_of(status.msg_peer),
             narrow(status.msg_tag), status.msg_length);
}

static psm2_mq_status2_t statuses[COUNT(operations)];

static void keep(psm2_mq_status2_t status) {
    struct operation *it = status.context;
    MUST(it->request);
    it->request = NULL;
    statuses[it - operations] = status;
}

static int keep_record(struct psm2_mq_req_user *it, void *unused, int place) {
    MUST(!unused && place < 2);
    keep((psm2_mq_status2_t){it->peer, it->tag, it->send_msglen, it->recv_msglen, it->error_code, it->context});
    return 1;
}

/* Takes the completions in every way that there is. Their order is not fixed. */
static void complete_all(void) {
    for (int at = 0, way = 0; at < started; way++) {
        psm2_mq_req_t request = operations[at].request;
        psm2_mq_status2_t status;
        if (!request) {
            at++;
        } else if (way % 4 == 0) {
            OK(psm2_mq_wait2(&request, &status));
            keep(status);
        } else if (way % 4 == 1 && psm2_mq_ipeek2(mq, &request, NULL) == PSM2_OK) {
            OK(psm2_mq_test2(&request, &status));
            MUST(!request);
            keep(status);
        } else if (way % 4 == 2 && psm2_mq_ipeek_dequeue(mq, &request) == PSM2_OK) {
            keep_record((struct psm2_mq_req_user *)request, NULL, 0);
            OK(psm2_mq_req_free(mq, request));
        } else {
            psm2_mq_ipeek_dequeue_multi(mq, NULL, keep_record, &(int){2});
        }
    }
}

int main(int argc, char **argv) {
    int handlers[2];
    MUST(argc == 2);
    state = atoi(argv[1]);
    start_pair();
    OK(psm2_am_register_handlers(ep, (psm2_am_handler_fn_t[]){on_reply}, 1, &handlers[0]));
    OK(psm2_am_register_handlers_2(ep, (psm2_am_handler_2_fn_t[]){on_request}, 1, (void *[]){handlers},
                                   &handlers[1]));
    for (step = 0; step < STEPS; step++) {
        int kind = draw(20);
        struct choice choice = choose();
        if (kind < 7)
            send_step(choice);
        else if (kind < 9)
            active_step(choice, handlers[1]);
        else if (rank != choice.actor)
            continue;
        else if (kind < 14)
            receive_step(choice);
        else if (kind < 18)
            probe_step(choice, kind % 2);
        else
            cancel(started - 1 - choice.variant % 6);
    }
    for (int at = 0; at < started; at++)
        cancel(at);
    while (probe_step((struct choice){.wide = 1, .length = 50000}, 1))
        ;
    complete_all();
    for (int at = 0; at < started; at++)
        if (statuses[at].context)
            report(&operations[at], statuses[at]);
    return end_pair();
}
