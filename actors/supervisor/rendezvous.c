#include "actors/supervisor/rendezvous.h"

#include <math.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#include "actors/actor.h"
#include "base/machine.h"
#include "base/text.h"

#define LONGEST_SLEEP_S 0.25
enum { ENDPOINT_MAX = NI_MAXHOST + 32, BIND_TRIES = 50, BIND_PAUSE_US = 10000 };

/* ZC_ERR_TIMEOUT comes back without a sentence, since only the caller knows who is missing. */
static zc_status next_message(const zc_rendezvous *meeting, zc_channel *channel, double deadline, zc_sender *sender,
                              zc_message *message) {
    while (!zc_channel_receive(channel, sender, message)) {
        if (zc_now() > deadline)
            return ZC_ERR_TIMEOUT;
        if (poll(&(struct pollfd){.fd = meeting->launcher, .events = POLLIN}, 1, 0) > 0)
            return ZC_FAIL(ZC_ERR_PEER, "the launcher of rank %d has ended", meeting->place->rank);
        if (meeting->place->interrupted && meeting->place->interrupted(meeting->place->context))
            return ZC_FAIL(ZC_ERR_INTERRUPTED, "rank %d was interrupted in zc_world_join", meeting->place->rank);
        zc_channel_await(channel, meeting->launcher, fmin(LONGEST_SLEEP_S, deadline - zc_now()));
    }
    return ZC_OK;
}

static zc_status admit(zc_rendezvous *meeting, const zc_message *hello) {
    unsigned long long rank = hello->arg[0], ranks = hello->arg[1];
    if (ranks != (uint64_t)meeting->place->world_size || rank >= ranks)
        return ZC_FAIL(ZC_ERR_INPUT, "rank %llu has a world size of %llu, but rank 0 has %d", rank, ranks,
                       meeting->place->world_size);
    if (meeting->roll.pids[rank])
        return ZC_FAIL(ZC_ERR_INPUT, "processes %lld and %lld both claim rank %llu",
                       (long long)meeting->roll.pids[rank], (long long)hello->arg[2], rank);
    if (hello->arg[3] != meeting->has_gpu)
        return ZC_FAIL(ZC_ERR_INPUT, "of ranks 0 and %llu, one runs on a GPU and the other on the CPU", rank);
    meeting->roll.pids[rank] = (int64_t)hello->arg[2];
    return ZC_OK;
}

static zc_status name_the_missing(const zc_rendezvous *meeting, const char *endpoint) {
    zc_text missing = {0};
    for (int rank = 1; rank < meeting->place->world_size; rank++)
        if (!meeting->roll.pids[rank])
            zc_text_printf(&missing, "%s%d", missing.length ? ", " : "", rank);
    zc_set_error("after %g s, these of the %d ranks have not joined at %s: %s", meeting->place->op_timeout_s,
                 meeting->place->world_size, endpoint, zc_text_string(&missing));
    zc_text_free(&missing);
    return ZC_ERR_TIMEOUT;
}

static zc_status welcome_all(zc_rendezvous *meeting, zc_network *network, zc_channel *channel, const char *endpoint) {
    int ranks = meeting->place->world_size, guests = 0;
    zc_sender *senders = calloc((size_t)ranks, sizeof *senders);
    if (!senders)
        return ZC_NO_MEMORY();
    double deadline = zc_now() + meeting->place->op_timeout_s;
    zc_status status = ZC_OK;
    while (status == ZC_OK && guests < ranks - 1) {
        zc_message hello;
        status = next_message(meeting, channel, deadline, &senders[guests], &hello);
        if (status == ZC_ERR_TIMEOUT) {
            name_the_missing(meeting, endpoint);
        } else if (status == ZC_OK && hello.type != ZC_MSG_HELLO) {
            network->dropped++;
        } else if (status == ZC_OK) {
            guests++;
            status = admit(meeting, &hello);
        }
    }
    uint64_t key = zc_random();
    zc_message reply = *ZC_MESSAGE(WELCOME, ZC_TO_SUPERVISOR, key, meeting->job_name);
    reply.type = status == ZC_OK ? ZC_MSG_WELCOME : ZC_MSG_REFUSED;
    reply.bytes = status == ZC_OK ? (const char *)&meeting->roll : zc_last_error();
    reply.size = status == ZC_OK ? sizeof meeting->roll : strlen(zc_last_error());
    for (int i = 0; i < guests; i++)
        zc_channel_send(channel, &senders[i], &reply);
    free(senders);
    network->key = key;
    return status;
}

static zc_status ask_to_join(zc_rendezvous *meeting, zc_network *network, zc_channel *channel, const char *endpoint) {
    const zc_world_options *place = meeting->place;
    zc_channel_send(channel, NULL,
                    ZC_MESSAGE(HELLO, ZC_TO_SUPERVISOR, (uint64_t)place->rank, (uint64_t)place->world_size,
                               (uint64_t)getpid(), meeting->has_gpu));
    for (double deadline = zc_now() + place->op_timeout_s;; network->dropped++) {
        zc_message reply;
        zc_status status = next_message(meeting, channel, deadline, NULL, &reply);
        if (status == ZC_ERR_TIMEOUT)
            return ZC_FAIL(status, "rank %d waited %g s for rank 0 to gather the job at %s", place->rank,
                           place->op_timeout_s, endpoint);
        ZC_TRY(status);
        if (reply.type == ZC_MSG_REFUSED)
            return ZC_FAIL(ZC_ERR_PEER, "rank 0 refused the job: %.*s", (int)reply.size, reply.bytes);
        if (reply.type == ZC_MSG_WELCOME && reply.size == sizeof meeting->roll) {
            network->key = reply.arg[0];
            meeting->job_name = reply.arg[1];
            memcpy(&meeting->roll, reply.bytes, reply.size);
            return ZC_OK;
        }
    }
}

/* The listener of a world that this process has just left closes in the background. */
static zc_status listen_at(zc_network *network, const char *endpoint, zc_channel **channel) {
    for (int tries = 1; zc_channel_bind(network, ZMQ_ROUTER, endpoint, channel) != ZC_OK; tries++) {
        if (tries == BIND_TRIES)
            return ZC_FAIL(ZC_ERR_SYSTEM, "%s; set ZEROCAST_PORT to a free port", zc_last_error());
        usleep(BIND_PAUSE_US);
    }
    return ZC_OK;
}

zc_status zc_rendezvous_run(zc_rendezvous *meeting, zc_network *network) {
    bool leads = meeting->place->rank == 0;
    meeting->roll.pids[meeting->place->rank] = getpid();
    meeting->job_name = zc_random();
    if (meeting->place->world_size == 1)
        return ZC_OK;
    char endpoint[ENDPOINT_MAX];
    snprintf(endpoint, sizeof endpoint, "ipc://@zc-meet-%u-port-%d", geteuid(), meeting->place->port);
    zc_channel *channel;
    ZC_TRY(leads ? listen_at(network, endpoint, &channel)
                 : zc_channel_connect(network, ZMQ_DEALER, endpoint, &channel));
    zc_status status = (leads ? welcome_all : ask_to_join)(meeting, network, channel, endpoint);
    zc_channel_close(&channel);
    return status;
}
