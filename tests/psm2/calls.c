/* Prints what the calls outside messaging return, for good arguments and bad. */
#include "pair.h"

#define SHOW(expression) dprintf(1, "%d %s = %lld\n", rank, #expression, (long long)(expression))

static psm2_error_t translate(psm2_ep_t from, psm2_error_t error, const char *text, psm2_error_token_t token) {
    SHOW(from == ep);
    SHOW(error);
    MUST(*text && token);
    return PSM2_NO_MEMORY;
}

static int ignore(psm2_am_token_t token, psm2_amarg_t *words, int count, void *bytes, uint32_t length) {
    return token || words || count || bytes || length;
}

static void before_start(void) {
    struct psm2_ep_open_opts options;
    int major = 3, minor = 0;
    SHOW(psm2_ep_open_opts_get_defaults(&options));
    SHOW(psm2_finalize());
    SHOW(psm2_init(NULL, NULL));
    SHOW(psm2_init(&major, &minor));
    major = 1;
    SHOW(psm2_init(&major, &minor));
    SHOW(major * 100 + minor);
    SHOW(psm2_get_capability_mask(ALL_BITS));
    SHOW(psm2_ep_open_opts_get_defaults(NULL));
    SHOW(psm2_ep_open_opts_get_defaults(&options));
    SHOW(options.timeout + options.unit + options.affinity + options.port + options.imm_size);
    SHOW(options.network_pkey ^ options.service_id ^ options.sendbufs_num ^ options.senddesc_num);
    SHOW(psm2_ep_query(&(int){1}, &(psm2_epinfo_t){0}));
    SHOW(psm2_ep_epid_lookup(1, &(psm2_epconn_t){0}));
    for (int code = 0; code < 100; code++)
        MUST(*psm2_error_get_string(code));
}

static void addresses(void) {
    psm2_epinfo_t all[3];
    psm2_epconn_t found;
    psm2_epid_t id;
    int count = 3, shares;
    SHOW(psm2_ep_query(&(int){0}, all));
    SHOW(psm2_ep_query(&count, all));
    SHOW(count == 1 && all->ep == ep && all->epid == ids[rank] && !memcmp(all->uuid, job, sizeof job));
    SHOW(strlen(all->uuid_str) * 1000 + strcspn(all->uuid_str, "-"));
    SHOW(psm2_ep_epid_lookup(ids[!rank], &found));
    SHOW(found.addr == peers[!rank] && found.ep == ep && found.mq == mq);
    SHOW(psm2_ep_epid_lookup2(ep, ids[rank], &found));
    SHOW(found.addr == peers[rank]);
    SHOW(psm2_ep_epid_lookup2(ep, 12345, &found));
    SHOW(psm2_ep_epid_lookup2(NULL, ids[0], &found));
    SHOW(psm2_ep_epid_lookup2(ep, ids[0], NULL));
    SHOW(psm2_epaddr_to_epid(peers[!rank], &id) || id != ids[!rank]);
    SHOW(psm2_epaddr_to_epid(NULL, &id));
    SHOW(psm2_ep_epid_share_memory(ep, ids[!rank], &shares) || !shares);
    SHOW(psm2_map_nid_hostname(1, &(uint64_t){7}, &(const char *){"seven"}));
    SHOW(psm2_map_nid_hostname(1, NULL, NULL));
    psm2_epaddr_setlabel(peers[!rank], "the other");
    SHOW(psm2_epaddr_getctxt(peers[!rank]));
    psm2_epaddr_setctxt(peers[!rank], (void *)77);
    SHOW(psm2_epaddr_getctxt(peers[!rank]));

    psm2_error_t errors[2] = {99, 99};
    psm2_epaddr_t again[2] = {NULL, NULL};
    SHOW(psm2_ep_connect(ep, 2, ids, (int[]){rank, !rank}, errors, again, 60 * SECOND));
    SHOW(errors[!rank]);
    SHOW(again[!rank] == peers[!rank] && !again[rank]);
}

static void options(void) {
    uint32_t value = 5000;
    uint64_t length = 1;
    void *context;
    SHOW(psm2_mq_setopt(mq, PSM2_MQ_RNDV_SHM_SZ, &value));
    SHOW(psm2_setopt(PSM2_COMPONENT_MQ, mq, PSM2_MQ_RNDV_HFI_SZ, &(uint32_t){70000}, 4));
    SHOW(psm2_mq_getopt(mq, PSM2_MQ_RNDV_HFI_SZ, &value) ? 0 : value);
    SHOW(psm2_mq_getopt(mq, PSM2_MQ_RNDV_SHM_SZ, &value) ? 0 : value);
    SHOW(psm2_mq_getopt(mq, PSM2_MQ_MAX_SYSBUF_MBYTES, &value));
    SHOW(psm2_mq_getopt(mq, 1234, &value));
    SHOW(psm2_getopt(9, NULL, 1, &value, &length));
    SHOW(psm2_getopt(PSM2_COMPONENT_CORE, peers[!rank], PSM2_CORE_OPT_EP_CTXT, &context, &length));
    SHOW(length);
    SHOW(psm2_setopt(PSM2_COMPONENT_CORE, peers[!rank], PSM2_CORE_OPT_EP_CTXT, (void *)88, length));
    SHOW(psm2_getopt(PSM2_COMPONENT_CORE, peers[!rank], PSM2_CORE_OPT_EP_CTXT, &context, &length));
    SHOW(context);
    SHOW(psm2_getopt(PSM2_COMPONENT_CORE, NULL, PSM2_CORE_OPT_DEBUG, &value, &length) ? 0 : value);
    SHOW(psm2_getopt(PSM2_COMPONENT_AM, NULL, PSM2_AM_OPT_HANDLERS, &value, &length) ? 0 : value);

    psm2_info_query_arg_t arguments[2] = {{.mq = mq}, {.epaddr = peers[!rank]}};
    SHOW(psm2_info_query(PSM2_INFO_QUERY_LAST, &value, 0, NULL));
    SHOW(psm2_info_query(PSM2_INFO_QUERY_CONFIG, &value, 1, arguments));
    SHOW(psm2_info_query(PSM2_INFO_QUERY_CONFIG, &value, 2, arguments) ? 0 : value);
    arguments[1].epaddr = peers[rank];
    SHOW(psm2_info_query(PSM2_INFO_QUERY_CONFIG, &value, 2, arguments) ? 0 : value);
}

/* After `options`, 5,000 bytes is the longest message that does not wait for its receive. */
static void requests(void) {
    static char bytes[6000];
    psm2_mq_req_t request = NULL, receive;
    SHOW(psm2_mq_wait(&request, NULL) + psm2_mq_test(&request, NULL));
    SHOW(psm2_mq_cancel(&request));
    SHOW(psm2_mq_ipeek(mq, &request, NULL));
    SHOW(psm2_mq_imrecv(mq, 0, NULL, 0, NULL, &request));
    OK(psm2_mq_isend(mq, peers[!rank], 0, 1, bytes, sizeof bytes, NULL, &request));
    swap(0);
    SHOW(psm2_mq_test(&request, NULL));
    SHOW(psm2_mq_cancel(&request));
    OK(psm2_error_register_handler(ep, translate));
    SHOW(psm2_mq_cancel(&request));
    OK(psm2_error_register_handler(ep, PSM2_ERRHANDLER_NO_HANDLER));
    swap(0);
    psm2_mq_status_t status;
    OK(psm2_mq_irecv(mq, 1, ALL_BITS, 0, (char[8]){0}, 8, (void *)5, &receive));
    SHOW(psm2_mq_wait(&receive, &status));
    SHOW(status.msg_tag);
    SHOW(status.error_code);
    SHOW(status.nbytes);
    SHOW(status.context);
    SHOW(psm2_mq_wait(&request, NULL));
}

static void handlers(void) {
    psm2_am_handler_fn_t many[256];
    int numbers[256];
    struct psm2_am_parameters limits;
    size_t filled;
    for (int at = 0; at < COUNT(many); at++)
        many[at] = ignore;
    SHOW(psm2_am_get_parameters(ep, NULL, 0, &filled));
    SHOW(psm2_am_get_parameters(ep, &limits, sizeof limits, &filled) ? 0 : filled);
    SHOW(limits.max_handlers == 256 && limits.max_nargs >= 8 && limits.max_reply_short >= 4000);
    SHOW(psm2_am_register_handlers(ep, many, 200, numbers) ? -1 : numbers[199]);
    SHOW(psm2_am_register_handlers(ep, many, 56, numbers) ? -1 : numbers[0]);
    psm2_am_unregister_handlers(ep);
    SHOW(psm2_am_register_handlers(ep, many, 1, numbers) ? -1 : numbers[0]);
    SHOW(psm2_am_get_source(NULL, peers));
}

int main(void) {
    fork_ranks();
    before_start();
    open_endpoint();
    connect_ranks();
    addresses();
    options();
    requests();
    handlers();
    int status = end_pair();
    SHOW(psm2_finalize());
    SHOW(psm2_finalize());
    SHOW(psm2_init(&(int){2}, &(int){2}));
    return status;
}
