#include "actors/supervisor/rendezvous.h"

#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include <zmq.h>

#include "base/machine.h"
#include "base/text.h"
#include "transport/address.h"

#define LONGEST_SLEEP_S 0.25
enum { BIND_TRIES = 50, BIND_PAUSE_US = 10000, MISSING_SHOWN = 64, SPARE_DESCRIPTORS = 128 };

typedef struct venue {
    zc_rendezvous *meeting;
    zc_network *network;
    bool is_local;
    zc_route route;
    char endpoint[ZC_MAX_ENDPOINT];
    zc_channel *channel, *closures;
    double deadline;
} venue;

/* ZC_ERR_TIMEOUT comes back without a sentence, since only the caller knows who is missing. */
static zc_status next_message(const venue *v, zc_sender *sender, zc_message *message) {
    const zc_world_options *place = v->meeting->place;
    for (bool is_closed = false; !zc_channel_receive(v->channel, sender, message);) {
        if (is_closed)
            return ZC_FAIL(ZC_ERR_INPUT,
                           "%s has closed the link of rank %d: rank 0 has another ZEROCAST_JOB_KEY, or has ended, or "
                           "another program has that port",
                           v->endpoint, place->rank);
        if (zc_now() > v->deadline)
            return ZC_ERR_TIMEOUT;
        if (poll(&(struct pollfd){.fd = v->meeting->launcher, .events = POLLIN}, 1, 0) > 0)
            return ZC_FAIL(ZC_ERR_PEER, "the launcher of rank %d has ended", place->rank);
        if (place->interrupted && place->interrupted(place->context))
            return ZC_FAIL(ZC_ERR_INTERRUPTED, "rank %d was interrupted in zc_world_join", place->rank);
        is_closed = v->closures && zc_channel_has_closed(v->closures);
        zc_channel_await(v->channel, v->meeting->launcher, fmin(LONGEST_SLEEP_S, v->deadline - zc_now()));
    }
    return ZC_OK;
}

static zc_status name_the_missing(const venue *v, const zc_roll *roll) {
    const zc_world_options *place = v->meeting->place;
    zc_text missing = {0};
    for (int rank = 1, shown = 0; rank < place->world_size && shown <= MISSING_SHOWN; rank++)
        if (!roll->cards[rank].world_size)
            zc_text_printf(&missing, shown++ == MISSING_SHOWN ? "%s..." : "%s%d", missing.length ? ", " : "", rank);
    zc_set_error("after %g s, %d of the %d ranks have not joined at %s: %s", place->op_timeout_s,
                 place->world_size - roll->present, place->world_size, v->endpoint, zc_text_string(&missing));
    zc_text_free(&missing);
    return ZC_ERR_TIMEOUT;
}

static void refuse(const venue *v, const zc_sender *guest, zc_status status) {
    zc_message *reply = ZC_MESSAGE(REFUSED, ZC_TO_SUPERVISOR, status);
    reply->bytes = zc_last_error();
    reply->size = strlen(zc_last_error());
    zc_channel_send(v->channel, guest, reply);
}

static zc_status call_the_roll(const venue *v, zc_roll *roll, zc_sender *guests) {
    while (roll->present < v->meeting->place->world_size) {
        zc_message hello;
        zc_sender guest;
        int rank = 0;
        zc_status status = next_message(v, &guest, &hello);
        ZC_TRY(status == ZC_ERR_TIMEOUT ? name_the_missing(v, roll) : status);
        v->network->dropped += hello.type != ZC_MSG_HELLO;
        status = hello.type == ZC_MSG_HELLO ? zc_roll_admit(roll, &hello, &rank) : ZC_OK;
        guests[rank] = guest;
        if (status != ZC_OK)
            refuse(v, &guest, ZC_ERR_INPUT);
        if (status == ZC_ERR_PEER)
            zc_log("warning: refused a stranger: %s", zc_last_error());
        else
            ZC_TRY(status);
    }
    return zc_roll_close(roll);
}

static zc_status welcome_all(const venue *v) {
    zc_welcome *welcome = &v->meeting->welcome;
    int ranks = v->meeting->place->world_size;
    zc_roll roll = {0};
    zc_sender *guests = calloc((size_t)ranks, sizeof *guests);
    zc_status status = guests ? zc_roll_open(&roll, &v->meeting->card) : ZC_NO_MEMORY();
    if (status == ZC_OK)
        status = call_the_roll(v, &roll, guests);
    zc_message *reply = ZC_MESSAGE(WELCOME, ZC_TO_SUPERVISOR, 0);
    reply->bytes = (const char *)welcome;
    reply->size = sizeof *welcome;
    welcome->key = zc_random();
    for (int rank = ranks - 1; roll.cards && rank >= 0; rank--) {
        if (status == ZC_OK)
            zc_roll_welcome(&roll, rank, welcome);
        if (rank && status == ZC_OK)
            zc_channel_send(v->channel, &guests[rank], reply);
        else if (rank && roll.cards[rank].world_size)
            refuse(v, &guests[rank], status == ZC_ERR_INPUT ? status : ZC_ERR_PEER);
    }
    free(guests);
    free(roll.cards);
    return status;
}

/* The listener of a world that this process has just left closes in the background. */
static zc_status lead(venue *v) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 &&
        files.rlim_cur < (rlim_t)v->meeting->place->world_size + SPARE_DESCRIPTORS)
        return ZC_FAIL(ZC_ERR_INPUT, "rank 0 needs a descriptor for each rank while they meet; raise `ulimit -n` to %d",
                       v->meeting->place->world_size + SPARE_DESCRIPTORS);
    for (int tries = 1; zc_channel_bind(v->network, ZMQ_ROUTER, v->endpoint, &v->channel) != ZC_OK; tries++) {
        if (tries == BIND_TRIES)
            return ZC_FAIL(ZC_ERR_SYSTEM, "%s; set ZEROCAST_PORT to a free port", zc_last_error());
        usleep(BIND_PAUSE_US);
    }
    return welcome_all(v);
}

static zc_status ask_to_join(venue *v) {
    const zc_world_options *place = v->meeting->place;
    zc_message *hello = ZC_MESSAGE(HELLO, ZC_TO_SUPERVISOR, (uint64_t)place->rank), reply;
    hello->bytes = (const char *)&v->meeting->card;
    hello->size = sizeof v->meeting->card;
    ZC_TRY(zc_channel_connect_watched(v->network, ZMQ_DEALER, v->endpoint, &v->channel, &v->closures));
    zc_channel_send(v->channel, NULL, hello);
    for (;; v->network->dropped++) {
        zc_status status = next_message(v, NULL, &reply);
        if (status == ZC_ERR_TIMEOUT)
            return ZC_FAIL(status, "rank %d waited %g s for rank 0 to gather the job at %s", place->rank,
                           place->op_timeout_s, v->endpoint);
        ZC_TRY(status);
        if (reply.type == ZC_MSG_REFUSED)
            return ZC_FAIL(reply.arg[0] == ZC_ERR_INPUT ? ZC_ERR_INPUT : ZC_ERR_PEER, "rank 0 refused: %.*s",
                           (int)reply.size, reply.bytes);
        if (reply.type == ZC_MSG_WELCOME && reply.size == sizeof v->meeting->welcome) {
            memcpy(&v->meeting->welcome, reply.bytes, reply.size);
            return ZC_OK;
        }
    }
}

/* Abstract socket names vanish with their process, however it ends. */
static void name_inbox(const venue *v, const zc_card *card, int mesh, char endpoint[ZC_MAX_ENDPOINT]) {
    if (v->is_local)
        snprintf(endpoint, ZC_MAX_ENDPOINT, "ipc://@zc-%lld-%d-%x", (long long)card->pid, card->rank,
                 card->inboxes[mesh]);
    else
        snprintf(endpoint, ZC_MAX_ENDPOINT, "tcp://%s:%u", zc_route_to(&v->route, card->address), card->inboxes[mesh]);
}

static zc_status open_inbox(const venue *v, int mesh) {
    zc_card *card = &v->meeting->card;
    char endpoint[ZC_MAX_ENDPOINT];
    card->inboxes[mesh] = (uint32_t)zc_random();
    if (v->is_local)
        name_inbox(v, card, mesh, endpoint);
    else
        snprintf(endpoint, sizeof endpoint, "tcp://%s:*", v->route.listens);
    ZC_TRY(zc_channel_bind(v->network, ZMQ_PULL, endpoint, &v->meeting->inboxes[mesh]));
    zc_channel_endpoint(v->meeting->inboxes[mesh], endpoint);
    card->inboxes[mesh] = v->is_local ? card->inboxes[mesh] : (uint32_t)strtoul(strrchr(endpoint, ':') + 1, NULL, 10);
    return ZC_OK;
}

static zc_status find_venue(venue *v) {
    const zc_world_options *place = v->meeting->place;
    zc_card *card = &v->meeting->card;
    ZC_TRY(v->is_local ? ZC_OK : zc_route_find(place->address, &v->route));
    snprintf(card->address, sizeof card->address, "%s", v->route.own);
    if (v->is_local)
        snprintf(v->endpoint, sizeof v->endpoint, "ipc://@zc-meet-%u-%llx-port-%d", geteuid(),
                 (unsigned long long)card->job, place->port);
    else
        snprintf(v->endpoint, sizeof v->endpoint, "tcp://%s:%d",
                 place->rank || v->route.listens[0] != '*' ? v->route.first : "*", place->port);
    for (int mesh = 0; mesh < ZC_MESHES; mesh++)
        ZC_TRY(open_inbox(v, mesh));
    return ZC_OK;
}

zc_status zc_rendezvous_run(zc_rendezvous *meeting, zc_network *network) {
    const zc_world_options *place = meeting->place;
    zc_card *card = &meeting->card;
    venue v = {meeting, network, place->local_size == place->world_size, .deadline = zc_now() + place->op_timeout_s};
    snprintf(card->version, sizeof card->version, "%s", zc_version());
    gethostname(card->host, sizeof card->host - 1);
    card->pid = getpid();
    card->rank = place->rank;
    card->world_size = place->world_size;
    card->local_rank = place->local_rank;
    card->local_size = place->local_size;
    meeting->welcome.node_size = 1;
    if (place->world_size == 1)
        return ZC_OK;
    ZC_TRY(find_venue(&v));
    zc_status status = place->rank ? ask_to_join(&v) : lead(&v);
    zc_channel_close(&v.channel);
    zc_channel_close(&v.closures);
    network->key = meeting->welcome.key;
    for (int i = 0; i < ZC_MESHES * zc_link_count(place->world_size); i++)
        name_inbox(&v, &meeting->welcome.after[i / ZC_MESHES], i % ZC_MESHES,
                   meeting->peers[i % ZC_MESHES][i / ZC_MESHES]);
    return status;
}
