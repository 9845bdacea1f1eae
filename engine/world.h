/* A process's place in a job, and the host's side of the conversation with its actors. */
#pragma once

#include "actors/loop.h"
#include "actors/sequencer.h"
#include "actors/supervisor/rendezvous.h"
#include "base/machine.h"
#include "storage/disk.h"

enum { ZC_MAX_FORMED = 31 };

struct zc_world {
    zc_world_options place;
    zc_fault fault;
    zc_network network;
    zc_device *device, *cpu; /* the same, on a CPU rank */
    zc_disk_opener open_disk;
    bool noted_threads, noted_buffering; /* the two fallbacks of disks */
    zc_stream *stream;
    zc_comm *comm, *mpi; /* the second only if a config forces it */
    int node_size;
    zc_actor *sequencer, *supervisor, *monitor;
    zc_actor *directory; /* only for CPU ranks on several nodes */
    zc_network visitors; /* apart, so that no flood holds up a vote */
    zc_channel *outlet;
    char endpoint[ZC_MAX_ENDPOINT];
    zc_loop *work, *watch;
    int launcher, progress; /* descriptors, or -1; the second tells the launcher of each step */
    zc_gauges gauges;
    zc_engine *engines[ZC_MAX_ENGINES];

    _Atomic(const char *) call;  /* the one in progress */
    _Atomic(const char *) alias; /* what the caller wants it called */
    double waited;               /* since that call last heard from an actor */
    double waited_in_all;
    bool done, overdue[2], is_in_pass; /* the host has reported a long wait, and one past the deadline */
    uint64_t formed[ZC_MAX_FORMED];    /* the kinds of group that the transports have */
    zc_mark done_mark;                 /* that came with DONE */
    zc_mark host_mark;                 /* behind all that the host's streams had been given at its last call */
};

/* Fills in what `options` leaves open, from the environment. The threads and the local size stay 0 if they are for
 * the ranks to find when they meet. The caller frees `place->address`. */
zc_status zc_place_resolve(const zc_world_options *options, zc_world_options *place);

/* Fills in the digests. */
void zc_place_identify(const zc_world_options *place, const zc_cores *cores, zc_card *card);
zc_status zc_place_read_ports(zc_port_range *ports);

/* backend.c and network.c, in the order of joining. The ticket is rank 0's to make and to close. */
zc_status zc_backend_open_device(zc_world *world);
zc_status zc_backend_make_ticket(const zc_world *world, zc_ticket *ticket);
zc_status zc_backend_open_transport(zc_world *world, const zc_ticket *ticket);
/* Starts the work loop of a world that has a directory, and puts a network under its transport. */
zc_status zc_backend_connect(zc_world *world, const zc_rendezvous *meeting, const zc_loop_options *loop);
/* Collective, once all ranks are known to make this call. */
zc_status zc_backend_force_mpi(zc_world *world);
void zc_backend_close_ticket(const zc_world *world, const zc_ticket *ticket);

/* Both fail during another call. Only the second fails after a fault. */
zc_status zc_call_claim(zc_world *world, const char *name);
zc_status zc_call_begin(zc_world *world, const char *name);
/* After a fault: stops all work, so that none touches the host's memory later. */
void zc_call_halt(zc_world *world);
zc_status zc_call_end(zc_world *world, zc_status status);

/* The body of a public function that talks to the actors. */
#define ZC_RETURN_CALL(world, work)             \
    do {                                        \
        ZC_TRY(zc_call_begin(world, __func__)); \
        return zc_call_end(world, (work));      \
    } while (0)

/* The same for a call that takes the host's stream. */
#define ZC_RETURN_STREAM_CALL(world, stream, work)                           \
    do {                                                                     \
        ZC_TRY(zc_call_begin(world, __func__));                              \
        zc_status outcome = (world)->device->adopt((world)->device, stream); \
        outcome = outcome == ZC_OK ? (work) : outcome;                       \
        zc_mark_host(world);                                                 \
        return zc_call_end(world, outcome);                                  \
    } while (0)

/* These three order streams, and make no thread wait. What the actors queue from now on follows the mark. */
void zc_mark_host(zc_world *world);
zc_status zc_follow_host(zc_world *world);
void zc_host_follows(const zc_world *world, zc_mark mark);

/* A layer's pass runs on one stage alone, so it can make no collective call. */
zc_status zc_check_outside_pass(const zc_world *world);

zc_status zc_tell(zc_world *world, const zc_message *message);
/* Takes in the actors' replies without waiting. True if there was one. */
bool zc_read_replies(zc_world *world);
/* Waits a while for a reply. Call it in a loop on the condition awaited; it fails once the wait is too long. */
zc_status zc_await_reply(zc_world *world);
/* Sends, and waits for DONE. */
zc_status zc_ask(zc_world *world, const zc_message *message);
zc_status zc_meet(zc_world *world, zc_task task, uint64_t signature, zc_errand errand);
/* A meeting for one collective on host memory. */
zc_status zc_meet_for(zc_world *world, zc_task task, zc_collective collective);

/* Engines receive these replies. */
void zc_engine_take_grant(zc_engine *engine, int unit, void *memory, zc_mark gathered);
void zc_engine_take_shortage(zc_engine *engine, int unit);
void zc_engine_take_outcome(zc_engine *engine);
void zc_engine_take_shapes(zc_engine *engine, const zc_message *message);
void zc_engine_take_transfer(zc_engine *engine, void *bundle, zc_mark mark);
void zc_engine_take_credit(zc_engine *engine, int bucket, void *memory, zc_mark read);
/* "h.3", for a gather or a reduction. */
const char *zc_engine_name_subject(const zc_engine *engine, zc_subject subject);
/* zc_engine_destroy, within a call. */
zc_status zc_engine_end(zc_engine *engine);
