/* The few parts of the runtime that the model replaces, because they would touch real data, sockets or processes. */
#include "bench/cluster_model/seams.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/kernels.h"
#include "transport/guard.h"
#include "transport/message.h"
#include "transport/relay.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap fixes these names. */
__typeof__(zc_message_encode) __wrap_zc_message_encode, __real_zc_message_encode;
__typeof__(zc_kernels_best) __wrap_zc_kernels_best;
int __wrap_zc_process_watch(int64_t pid);

size_t __wrap_zc_message_encode(const zc_message *message, uint64_t key, char frame[ZC_MAX_MESSAGE]) {
    if (message->type == ZC_MSG_VOTE)
        model_count_vote_message();
    return __real_zc_message_encode(message, key, frame);
}

int __wrap_zc_process_watch(int64_t pid) {
    (void)pid;
    return -1;
}

static void convert(void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype, size_t count) {
    (void)out, (void)in;
    model_pass_over_host_memory((double)(count * (zc_dtype_size(out_dtype) + zc_dtype_size(in_dtype))));
}

static void sum(const zc_sum_job *job, size_t begin, size_t end, zc_exact_sum *squares) {
    (void)squares;
    size_t bytes =
        job->source_count * zc_dtype_size(job->source_dtype) + (1 + job->accumulate) * zc_dtype_size(job->out_dtype);
    model_pass_over_host_memory((double)((end - begin) * bytes));
}

static void update(const zc_update_job *job, const zc_update_span *span, size_t begin, size_t end,
                   zc_exact_sum squares[2]) {
    (void)squares;
    size_t bytes =
        2 * sizeof(float) + zc_dtype_size(job->grad_dtype) + (span->weights ? zc_dtype_size(job->weight_dtype) : 0);
    for (size_t i = 0; i < ZC_MAX_STATES && span->state[i]; i++)
        bytes += 2 * sizeof(float);
    model_pass_over_host_memory((double)((end - begin) * bytes));
}

const zc_kernels *__wrap_zc_kernels_best(void) {
    static const zc_kernels timed = {"simulated", convert, sum, update};
    return &timed;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* From here on, all functions of relay.c and guard.c, so that the linker takes neither. */

struct zc_relay {
    zc_relay *next;
    char endpoint[ZC_MAX_ENDPOINT];
};

zc_status zc_relay_start(const zc_relay_options *options, zc_relay **relays) {
    static int last_port;
    zc_relay *relay = malloc(sizeof *relay);
    if (!relay)
        return ZC_NO_MEMORY();
    relay->next = *relays;
    *relays = relay;
    snprintf(relay->endpoint, sizeof relay->endpoint, "%s", options->endpoint);
    char *port = strrchr(relay->endpoint, ':');
    if (strcmp(port, ":0") == 0)
        snprintf(port, sizeof relay->endpoint - (size_t)(port - relay->endpoint), ":%d", ++last_port);
    model_forward_endpoint(relay->endpoint, options->inner);
    return ZC_OK;
}

const char *zc_relay_endpoint(const zc_relay *relay) {
    return relay->endpoint;
}

void zc_relay_note_drained(zc_relay *relay) {
    (void)relay;
}

void zc_relay_stop_listening(zc_relay *relay) {
    (void)relay;
}

void zc_relay_destroy(zc_relay **relays) {
    for (zc_relay *relay; (relay = *relays); free(relay))
        *relays = relay->next;
}

bool zc_guard_has_key(const char *job_key) {
    (void)job_key;
    return true;
}

zc_status zc_guard_protect(zc_guard **guard, const char *job_key, void *context, void *socket, const char *endpoint,
                           bool binds) {
    (void)guard, (void)job_key, (void)context, (void)socket, (void)endpoint, (void)binds;
    return ZC_OK;
}

void zc_guard_destroy(zc_guard **guard) {
    (void)guard;
}
