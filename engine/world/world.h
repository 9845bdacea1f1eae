/* A process's place in a job. */
#pragma once

#include "actors/loop.h"
#include "actors/recovery/agent.h"
#include "actors/streams.h"
#include "base/launcher.h"
#include "engine/world/call_names.h"
#include "plan/placement.h"
#include "storage/checkpoint/claims.h"
#include "storage/checkpoint/folder.h"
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

enum { ZC_SPLITS_KEPT = 8 };

/* What a job knows of its past. A recovery copies it to all ranks from the one that knows most. */
typedef struct zc_job_record {
    zc_recoveries recoveries;
    uint64_t failed_at,
        failures; /* the furthest step after which it has failed, and how often it has not got further */
    zc_owner owner;
    int64_t last_save_ms;
    uint64_t saves;
    struct {
        zc_path folder;
        zc_tag tag; /* empty for the folder's latest */
        uint64_t run;
    } checkpoint;      /* the newest, to fall back to */
    zc_path saving_to; /* the folder of the last save that was begun */
    /* The last view that a recovery ended in; and a ring of changes in which other nodes may have gone on apart. */
    uint64_t view_id, split_count, splits[ZC_SPLITS_KEPT][2];
} zc_job_record;

/* What a rank keeps across recoveries. */
typedef struct zc_member_state {
    zc_agent *agent; /* from the first engine with recovery on */
    zc_member self;
    zc_view *view;
    zc_job_record record;
    zc_text briefing;
    int first_size, given_threads;
    int slot, cohort; /* the local rank and size that it was started with */
    uint64_t node, secret, tag;
    char *job_key, device[24], join[ZC_MAX_JOIN];
    bool is_new, has_record;
    bool has_left, is_cut_off; /* the job may be going on without it */
    _Atomic bool wants_to_leave;
} zc_member_state;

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

    zc_member_state member;

    /* The rest belongs to calls.c. */
    uint64_t sound_calls; /* that have ended without a fault */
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
