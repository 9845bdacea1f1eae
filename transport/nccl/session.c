/* Starts, watches and ends the communicators. They are non-blocking, since only those can be aborted safely. */
#include "transport/nccl/session.h"

#include <stdlib.h>
#include <string.h>

#include "transport/nccl/open.h"

_Static_assert(sizeof(zc_nccl_id) <= sizeof(zc_ticket), "a ticket holds NCCL's id");

typedef struct queued {
    zc_nccl *nccl;
    union {
        zc_nccl_id id;
        zc_window *window;
        size_t count; /* of the collectives, transfers or members that follow */
    };
} queued;

zc_status zc_nccl_make_ticket(zc_ticket *ticket) {
    zc_nccl_functions call;
    zc_nccl_id id;
    ZC_TRY(zc_nccl_load(&call));
    zc_nccl_result result = call.GetUniqueId(&id);
    if (result != ZC_NCCL_SUCCESS)
        return ZC_FAIL(ZC_ERR_SYSTEM, "NCCL cannot start: %s", call.GetErrorString(result));
    memcpy(ticket->bytes, &id, sizeof id);
    return ZC_OK;
}

static void note(const zc_nccl *nccl, zc_nccl_result result) {
    if (result != ZC_NCCL_SUCCESS && result != ZC_NCCL_IN_PROGRESS)
        zc_fault_raise(nccl->fault, zc_fault_loss(nccl->fault, ZC_ERR_SYSTEM), "NCCL failed on rank %d: %s; %s",
                       nccl->interface.rank, nccl->call.GetErrorString(result),
                       nccl->advice ? nccl->advice : "NCCL_DEBUG=WARN shows more");
}

static zc_nccl_result state_of(const zc_nccl *nccl, zc_nccl_handle handle) {
    zc_nccl_result state = ZC_NCCL_SUCCESS;
    note(nccl, handle ? nccl->call.CommGetAsyncError(handle, &state) : ZC_NCCL_SUCCESS);
    note(nccl, state);
    return state;
}

/* An abort ends the kernels that wait for a lost peer, and so frees whoever waits for them, the caller included. */
static void watch(void *context) {
    zc_nccl *nccl = context;
    for (int i = 0; i < nccl->group_count; i++)
        state_of(nccl, nccl->groups[i].handle);
    if (!zc_fault_raised(nccl->fault) || !nccl->groups[0].handle)
        return;
    nccl->call.GroupStart();
    for (int i = nccl->group_count - 1; i >= 0; i--) {
        if (nccl->groups[i].handle)
            nccl->call.CommAbort(nccl->groups[i].handle);
        nccl->groups[i].handle = NULL;
    }
    nccl->call.GroupEnd();
}

bool zc_nccl_await_launch(zc_nccl *nccl, const zc_nccl_group *group, zc_nccl_result result) {
    note(nccl, result);
    for (unsigned polls = 0; !zc_fault_raised(nccl->fault) && state_of(nccl, group->handle) == ZC_NCCL_IN_PROGRESS;
         polls++)
        zc_cuda_pause(polls);
    if (zc_fault_raised(nccl->fault))
        watch(nccl);
    return !zc_fault_raised(nccl->fault);
}

/* NCCL connects on first use, and waits for the peer then. Better now than in the middle of a step. */
static void warm_up(zc_nccl *nccl, const zc_nccl_group *group) {
    char *staging = nccl->stream->staging;
    size_t half = ZC_CUDA_STAGING_BYTES / 2, counts[] = {1, half / (size_t)group->count};
    static const zc_collective_kind kinds[] = {ZC_BROADCAST, ZC_ALL_GATHER, ZC_ALL_REDUCE, ZC_ALL_TO_ALL};
    for (size_t i = 0; i < ZC_COUNT_OF(kinds) * ZC_COUNT_OF(counts); i++) {
        bool in_place = kinds[i / 2] == ZC_BROADCAST || kinds[i / 2] == ZC_ALL_REDUCE;
        zc_nccl_run_collectives(nccl,
                                &(zc_collective){kinds[i / 2],
                                                 {group->members, group->members ? group->count : 0},
                                                 staging,
                                                 in_place ? staging : staging + half,
                                                 counts[i % 2],
                                                 ZC_U8},
                                1);
    }
    zc_cuda_finish_now(nccl->stream);
}

static void start_now(void *payload) {
    zc_nccl *nccl = ((queued *)payload)->nccl;
    zc_nccl_group *world = &nccl->groups[0];
    zc_nccl_config config = zc_nccl_nonblocking_config();
    /* It governs only what goes into a window, and the groups inherit it. */
    if (nccl->call.has_windows)
        config.CTAPolicy = ZC_NCCL_NO_PROCESSORS;
    nccl->stream->watch = watch;
    nccl->stream->watch_context = nccl;
    zc_nccl_result result =
        nccl->call.CommInitRankConfig(&world->handle, world->count, ((queued *)payload)->id, world->me, &config);
    if (zc_nccl_await_launch(nccl, world, result))
        warm_up(nccl, world);
}

static void split_now(void *payload) {
    const queued *item = payload;
    zc_nccl *nccl = item->nccl;
    const int *members = (const int *)(item + 1);
    if (nccl->interface.size == 1 || zc_fault_raised(nccl->fault))
        return;
    int *copy = nccl->group_count < ZC_NCCL_MAX_GROUPS ? calloc(item->count + 1, sizeof *copy) : NULL;
    if (!copy) {
        zc_fault_raise(nccl->fault, ZC_ERR_MEMORY, "a job forms at most %d groups of ranks", ZC_NCCL_MAX_GROUPS - 1);
        return;
    }
    zc_nccl_group *group = &nccl->groups[nccl->group_count++];
    *group = (zc_nccl_group){.members = copy, .count = (int)item->count};
    for (int i = 0; i < group->count; i++) {
        copy[i] = members[i];
        group->me = members[i] == nccl->interface.rank ? i : group->me;
    }
    zc_cuda_finish_now(nccl->stream); /* the parent must be idle */
    if (zc_fault_raised(nccl->fault))
        return;
    int colour = group->count ? members[0] : ZC_NCCL_NO_COLOUR;
    zc_nccl_result result = nccl->call.CommSplit(nccl->groups[0].handle, colour, group->me, &group->handle, NULL);
    if (zc_nccl_await_launch(nccl, &nccl->groups[0], result) && zc_nccl_await_launch(nccl, group, ZC_NCCL_SUCCESS) &&
        group->count > 1)
        warm_up(nccl, group);
}

static void form_group(zc_comm *comm, zc_stream *stream, zc_ranks mine) {
    queued item = {.nccl = (zc_nccl *)comm, .count = (size_t)mine.count};
    zc_queue_add(stream->queue, split_now, &item, sizeof item, mine.members, item.count * sizeof(int));
}

static void collective_now(void *payload) {
    const queued *item = payload;
    zc_nccl_run_collectives(item->nccl, (const zc_collective *)(item + 1), item->count);
}

static void run(zc_comm *comm, zc_stream *stream, const zc_collective *collectives, size_t count) {
    zc_queue_add(stream->queue, collective_now, &(queued){(zc_nccl *)comm, .count = count}, sizeof(queued), collectives,
                 count * sizeof *collectives);
}

static void transfers_now(void *payload) {
    const queued *item = payload;
    zc_nccl_run_transfers(item->nccl, (const zc_transfer *)(item + 1), item->count);
}

static void transfer(zc_comm *comm, zc_stream *stream, const zc_transfer *transfers, size_t count) {
    zc_queue_add(stream->queue, transfers_now, &(queued){(zc_nccl *)comm, .count = count}, sizeof(queued), transfers,
                 count * sizeof *transfers);
}

static void open_window_now(void *payload) {
    zc_nccl_open_window(((queued *)payload)->nccl, ((queued *)payload)->window);
}

static void open_window(zc_comm *comm, zc_stream *stream, zc_window *window) {
    zc_cuda_submit(stream, open_window_now, &(queued){(zc_nccl *)comm, .window = window}, sizeof(queued));
}

static void close_window_now(void *payload) {
    zc_nccl_close_window(((queued *)payload)->nccl, ((queued *)payload)->window);
}

static void close_window(zc_comm *comm, zc_stream *stream, zc_window *window) {
    zc_cuda_submit(stream, close_window_now, &(queued){(zc_nccl *)comm, .window = window}, sizeof(queued));
}

static void end_now(void *payload) {
    zc_nccl *nccl = ((queued *)payload)->nccl;
    zc_cuda_finish_now(nccl->stream);
    for (zc_nccl_group *group = nccl->groups + nccl->group_count; group-- > nccl->groups;) {
        if (group->handle && zc_nccl_await_launch(nccl, group, nccl->call.CommFinalize(group->handle))) {
            nccl->call.CommDestroy(group->handle);
            group->handle = NULL;
        }
        free(group->members);
    }
    nccl->stream->watch = NULL;
}

static void destroy(zc_comm *comm) {
    zc_nccl *nccl = (zc_nccl *)comm;
    zc_cuda_submit(&nccl->stream->base, end_now, &(queued){nccl}, sizeof(queued));
    zc_stream_drain(&nccl->stream->base);
    free(nccl);
}

zc_status zc_nccl_open(const zc_ticket *ticket, int rank, int ranks, zc_stream *stream, zc_comm **comm) {
    zc_nccl_functions functions = {0};
    if (ranks > 1)
        ZC_TRY(zc_nccl_load(&functions));
    zc_nccl *nccl = malloc(sizeof *nccl);
    if (!nccl)
        return ZC_NO_MEMORY();
    *nccl = (zc_nccl){.interface = {"nccl", rank, ranks, false, destroy, run, transfer, form_group,
                                    .open_window = functions.has_windows ? open_window : NULL, close_window},
                      .call = functions,
                      .stream = (zc_cuda_stream *)stream,
                      .fault = stream->device->fault,
                      .groups = {{.count = ranks, .me = rank}},
                      .group_count = 1};
    queued start = {nccl};
    memcpy(&start.id, ticket->bytes, sizeof start.id);
    if (ranks > 1)
        zc_cuda_submit(stream, start_now, &start, sizeof start);
    *comm = &nccl->interface;
    return ZC_OK;
}
