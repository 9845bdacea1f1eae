/* A process's place in a job. */
#pragma once

#include "actors/loop.h"
#include "actors/streams.h"
#include "engine/world/call_names.h"
#include "plan/placement.h"
#include "storage/disk.h"
#include "transport/comm.h"

enum { ZC_MAX_FORMED = 31 };

/* The caller's side of one of an engine's actors. It takes that actor's answers, on the caller's thread. */
typedef struct zc_client {
    void (*take)(void *context, const zc_message *answer);
    void *context;
} zc_client;

/* This rank's group on an axis that the caller has asked for. */
typedef struct zc_mesh_ranks {
    zc_axis axis;
    int *members;
} zc_mesh_ranks;

struct zc_world {
    zc_world_options place;
    zc_fault fault;
    zc_network network;
    zc_device *device, *cpu; /* on a CPU rank, both are one device */
    zc_disk_opener open_disk;
    bool noted_threads, noted_buffering; /* the two fallbacks of disks */
    zc_streams streams;
    zc_comm *comm, *mpi; /* `mpi` is open only if a config forces it */
    int node_size;
    zc_actor *sequencer, *supervisor, *monitor;
    zc_actor *directory; /* only for CPU ranks on several nodes */
    zc_network visitors; /* apart, so that no flood holds up a vote */
    zc_channel *outlet;
    char endpoint[ZC_MAX_ENDPOINT];
    zc_loop *work, *watch;
    int launcher, progress; /* descriptors, or -1; `progress` tells the launcher of each step */
    zc_gauges gauges;
    zc_engine *engines[ZC_MAX_ENGINES];
    zc_client clients[ZC_MAX_ENGINES][ZC_ROLE_COUNT];
    uint64_t formed[ZC_MAX_FORMED]; /* the kinds of group that the transports have */
    zc_mesh_ranks mesh_groups[ZC_MAX_FORMED + 1];

    /* The rest belongs to calls.c. */
    zc_call_names call_names;
    _Atomic(const char *) call;  /* the one in progress */
    _Atomic(const char *) alias; /* what the caller wants it called */
    double waited;               /* since that call last heard from an actor */
    double waited_in_all;
    bool done, overdue[2]; /* the caller has reported a long wait, and one past the deadline */
    bool is_in_pass, is_in_own_collective;
    zc_event caller_event; /* behind all that the caller's streams had been given at its last call */
    void *caller_handle;   /* the stream that it gave last */
};
