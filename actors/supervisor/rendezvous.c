#include "actors/supervisor/rendezvous.h"

#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#include "actors/supervisor/inboxes.h"
#include "base/machine.h"
#include "base/text.h"

#define LONGEST_SLEEP_S 0.25
/* A link that is closed again and again for so long was not merely reset. */
#define REFUSAL_S 1.0
enum { LEAST_SETBACKS = 8 };
enum { BIND_TRIES = 50, BIND_PAUSE_US = 10000, MISSING_SHOWN = 64, SPARE_CONNECTIONS = 8, SPARE_DESCRIPTORS = 96 };

typedef struct venue {
    zc_rendezvous *rendezvous;
    zc_network *network;
    bool is_local;
    zc_route route;
    char endpoint[ZC_MAX_ENDPOINT];
    zc_channel *channel, *closures;
    double deadline;
    bool was_admitted;
    int setbacks; /* since the first closure that was rank 0's */
    double first_closure;
} venue;

static void say_hello(const venue *v) {
    zc_message *hello = ZC_MESSAGE(HELLO, ZC_TO_SUPERVISOR, (uint64_t)v->rendezvous->place->rank);
    hello->bytes = (const char *)&v->rendezvous->info;
    hello->size = sizeof v->rendezvous->info;
    zc_channel_send(v->channel, NULL, hello);
}

/* Each new connection carries a hello, since the last may have been lost. True if there is no use in going on. */
static bool is_shut_out(venue *v) {
    for (zc_connection_event event; (event = zc_channel_next_event(v->closures)) != ZC_NO_EVENT;) {
        if (event == ZC_CONNECTED) {
            v->was_admitted = true;
            v->setbacks = 0;
            say_hello(v);
        } else if (v->setbacks) {
            v->setbacks++;
        } else if (event == ZC_DISCONNECTED && (v->was_admitted || zc_endpoint_answers(v->endpoint))) {
            v->setbacks = 1;
            v->first_closure = zc_now();
        }
    }
    return v->setbacks >= LEAST_SETBACKS && zc_now() > v->first_closure + REFUSAL_S;
}

/* ZC_ERR_TIMEOUT comes back without a sentence, since only the caller knows who is missing. */
static zc_status next_message(venue *v, zc_sender *sender, zc_message *message) {
    const zc_world_options *place = v->rendezvous->place;
    for (bool is_closed = false; !zc_channel_receive(v->channel, sender, message);) {
        if (is_closed)
            return ZC_FAIL(ZC_ERR_INPUT,
                           "%s has closed the link of rank %d: rank 0 has another ZEROCAST_JOB_KEY, or has ended, or "
                           "another program has that port",
                           v->endpoint, place->rank);
        ZC_TRY(zc_fault_check(v->rendezvous->fault));
        if (zc_now() > v->deadline)
            return ZC_ERR_TIMEOUT;
        if (poll(&(struct pollfd){.fd = v->rendezvous->launcher, .events = POLLIN}, 1, 0) > 0)
            return ZC_FAIL(ZC_ERR_PEER, "the launcher of rank %d has ended", place->rank);
        if (place->interrupted && place->interrupted(place->context))
            return ZC_FAIL(ZC_ERR_INTERRUPTED, "rank %d was interrupted in zc_world_join", place->rank);
        is_closed = v->closures && is_shut_out(v);
        zc_channel_await(v->channel, v->closures ? zc_channel_fd(v->closures) : v->rendezvous->launcher,
                         fmin(LONGEST_SLEEP_S, v->deadline - zc_now()));
    }
    return ZC_OK;
}

static zc_status name_the_missing(const venue *v, const zc_membership *membership) {
    const zc_world_options *place = v->rendezvous->place;
    zc_text missing = {0};
    for (int rank = 1, shown = 0; rank < place->world_size && shown <= MISSING_SHOWN; rank++)
        if (!membership->infos[rank].world_size)
            zc_text_printf(&missing, shown++ == MISSING_SHOWN ? "%s..." : "%s%d", missing.length ? ", " : "", rank);
    zc_set_error("after %g s, %d of the %d ranks have not joined at %s: %s%s", place->op_timeout_s,
                 place->world_size - membership->present, place->world_size, v->endpoint, zc_text_string(&missing),
                 v->is_local && !place->local_size ? "; other nodes can join only with a ZEROCAST_JOB_KEY" : "");
    zc_text_free(&missing);
    return ZC_ERR_TIMEOUT;
}

/* A job that cannot start as it was asked to fails alike on all ranks. */
static zc_status status_of_refusal(uint64_t theirs) {
    return theirs == ZC_ERR_INPUT || theirs == ZC_ERR_MEMORY ? (zc_status)theirs : ZC_ERR_PEER;
}

static void refuse(const venue *v, const zc_sender *guest, zc_status status) {
    zc_message *reply = ZC_MESSAGE(REFUSED, ZC_TO_SUPERVISOR, status);
    reply->bytes = zc_last_error();
    reply->size = strlen(zc_last_error());
    zc_channel_send(v->channel, guest, reply);
}

static zc_status admit_ranks(venue *v, zc_membership *membership, zc_sender *guests) {
    while (membership->present < v->rendezvous->place->world_size) {
        zc_message hello;
        zc_sender guest;
        int rank = 0;
        zc_status status = next_message(v, &guest, &hello);
        ZC_TRY(status == ZC_ERR_TIMEOUT ? name_the_missing(v, membership) : status);
        v->network->dropped += hello.type != ZC_MSG_HELLO;
        status = hello.type == ZC_MSG_HELLO ? zc_membership_admit(membership, &hello, &rank) : ZC_OK;
        guests[rank] = guest;
        if (status != ZC_OK)
            refuse(v, &guest, ZC_ERR_INPUT);
        if (status == ZC_ERR_PEER)
            zc_log("warning: refused a stranger: %s", zc_last_error());
        else
            ZC_TRY(status);
    }
    ZC_TRY(zc_membership_close(membership));
    zc_membership_welcome(membership, 0, &v->rendezvous->welcome);
    if (v->is_local && v->rendezvous->welcome.local_size < membership->present)
        return ZC_FAIL(ZC_ERR_INPUT, "ranks in different containers count as different nodes, so they need one "
                                     "ZEROCAST_JOB_KEY, and no local size that is the whole job's");
    return v->rendezvous->make_ticket(v->rendezvous->context, &v->rendezvous->welcome);
}

static zc_status welcome_all(venue *v) {
    zc_welcome *welcome = &v->rendezvous->welcome;
    int ranks = v->rendezvous->place->world_size;
    zc_membership membership = {0};
    zc_sender *guests = calloc((size_t)ranks, sizeof *guests);
    zc_status status = guests ? zc_membership_open(&membership, &v->rendezvous->info) : ZC_NO_MEMORY();
    if (status == ZC_OK)
        status = admit_ranks(v, &membership, guests);
    zc_message *reply = ZC_MESSAGE(WELCOME, ZC_TO_SUPERVISOR, 0);
    reply->bytes = (const char *)welcome;
    reply->size = sizeof *welcome;
    welcome->key = zc_random();
    for (int rank = ranks - 1; membership.infos && rank >= 0; rank--) {
        if (status == ZC_OK)
            zc_membership_welcome(&membership, rank, welcome);
        if (rank && status == ZC_OK)
            zc_channel_send(v->channel, &guests[rank], reply);
        else if (rank && membership.infos[rank].world_size)
            refuse(v, &guests[rank], status);
    }
    free(guests);
    free(membership.infos);
    return status;
}

/* The listener of a world that this process has just left closes in the background. */
static zc_status lead(venue *v) {
    int connections = v->rendezvous->place->world_size + SPARE_CONNECTIONS;
    uint64_t needed = (uint64_t)connections * ZC_DESCRIPTORS_PER_CONNECTION + SPARE_DESCRIPTORS;
    if (zc_descriptors_allow(2 * needed) < needed)
        return ZC_FAIL(ZC_ERR_INPUT, "rank 0 needs %llu descriptors while the ranks meet; raise `ulimit -Hn` to that",
                       (unsigned long long)needed);
    for (int tries = 1; zc_channel_bind(v->network, ZMQ_ROUTER, v->endpoint, connections, &v->channel) != ZC_OK;
         tries++) {
        if (tries == BIND_TRIES)
            return ZC_FAIL(ZC_ERR_SYSTEM, "%s; set ZEROCAST_PORT to a free port", zc_last_error());
        usleep(BIND_PAUSE_US);
    }
    return welcome_all(v);
}

static zc_status ask_to_join(venue *v) {
    const zc_world_options *place = v->rendezvous->place;
    zc_message reply;
    ZC_TRY(zc_channel_connect_watched(v->network, ZMQ_DEALER, v->endpoint, &v->channel, &v->closures));
    for (;; v->network->dropped++) {
        zc_status status = next_message(v, NULL, &reply);
        if (status == ZC_ERR_TIMEOUT)
            return ZC_FAIL(status, "rank %d waited %g s for rank 0 to gather the job at %s", place->rank,
                           place->op_timeout_s, v->endpoint);
        ZC_TRY(status);
        if (reply.type == ZC_MSG_REFUSED)
            return ZC_FAIL(status_of_refusal(reply.refused.status), "rank 0 refused: %.*s", (int)reply.size,
                           reply.bytes);
        if (reply.type == ZC_MSG_WELCOME && reply.size == sizeof v->rendezvous->welcome) {
            memcpy(&v->rendezvous->welcome, reply.bytes, reply.size);
            return ZC_OK;
        }
    }
}

/* Where the launcher has not said what nodes there are, ranks without a key can only meet within one. */
static zc_status find_venue(venue *v) {
    const zc_world_options *place = v->rendezvous->place;
    zc_rank_info *info = &v->rendezvous->info;
    v->is_local = place->local_size ? place->local_size == place->world_size : !zc_guard_has_key(v->network->job_key);
    ZC_TRY(place->local_size == place->world_size ? ZC_OK : zc_route_find(place->address, &v->route));
    v->is_local &= place->local_size || v->route.is_first_here;
    if (v->is_local) {
        snprintf(v->endpoint, sizeof v->endpoint, "ipc://@zc-meet-%u-%llx-port-%d", geteuid(),
                 (unsigned long long)info->job, place->port);
        return ZC_OK;
    }
    if (!zc_guard_has_key(v->network->job_key))
        return ZC_FAIL(
            ZC_ERR_INPUT,
            "a job on several nodes needs a key: set ZEROCAST_JOB_KEY to one secret of %d characters or more, "
            "for all ranks",
            ZC_SHORTEST_JOB_KEY);
    snprintf(info->address, sizeof info->address, "%s", v->route.own);
    snprintf(v->endpoint, sizeof v->endpoint, "tcp://%s:%d", place->rank ? v->route.first : v->route.meets,
             place->port);
    return zc_inboxes_open_ports(v->rendezvous, v->network, &v->route);
}

zc_status zc_rendezvous_run(zc_rendezvous *rendezvous, zc_network *network) {
    const zc_world_options *place = rendezvous->place;
    zc_rank_info *info = &rendezvous->info;
    zc_welcome *welcome = &rendezvous->welcome;
    venue v = {rendezvous, network, .deadline = zc_now() + place->op_timeout_s};
    snprintf(info->version, sizeof info->version, "%s", zc_version());
    gethostname(info->host, sizeof info->host - 1);
    info->pid = getpid();
    info->nonce = zc_random();
    info->rank = place->rank;
    info->world_size = place->world_size;
    info->local_rank = place->local_rank;
    info->local_size = place->local_size;
    if (place->world_size == 1) {
        *welcome = (zc_welcome){.node_size = 1, .local_size = 1, .ranks_on_mask = 1, .ranks_on_quota = 1};
        return rendezvous->make_ticket(rendezvous->context, welcome);
    }
    ZC_TRY(find_venue(&v));
    zc_status status = place->rank ? ask_to_join(&v) : lead(&v);
    zc_channel_close(&v.channel);
    zc_channel_close(&v.closures);
    ZC_TRY(status);
    network->key = welcome->key;
    return zc_inboxes_finish(rendezvous, network, &v.route);
}
