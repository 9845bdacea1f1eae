#include "actors/swapper/disk_lanes.h"

typedef struct checksum_task {
    const zc_context *context;
    zc_volume *volume;
    zc_piece piece;
} checksum_task;

uint64_t zc_disk_move(zc_disk_lanes *lanes, zc_stream *stream, int lane, bool writes, const zc_volume *volume,
                      zc_piece range) {
    uint64_t ticket = ++lanes->tickets[lane];
    zc_send_when_passed(lanes->actor, stream,
                        ZC_MESSAGE(MOVE, zc_address_of(lanes->context, ZC_SWAPPER), lane, writes, ticket, range.offset,
                                   volume, (char *)range.memory, zc_round_up(range.bytes, ZC_SECTOR)));
    return ticket;
}

void zc_disk_await(zc_disk_lanes *lanes, zc_stream *stream, int lane, uint64_t ticket) {
    if (ticket)
        zc_fence_hold(&lanes->fences[lane], stream->queue, ticket);
}

static void seal_now(void *payload) {
    checksum_task *task = payload;
    if (!zc_fault_raised(task->context->fault))
        zc_volume_seal(task->volume, &task->piece);
}

static void check_now(void *payload) {
    const checksum_task *task = payload;
    zc_fault *fault = task->context->fault;
    const char *file = zc_fault_raised(fault) ? NULL : zc_volume_find_damage(task->volume, &task->piece);
    if (file)
        zc_fault_raise(fault, ZC_ERR_SYSTEM,
                       "the swap file %s of rank %d is damaged: what was read is not what was written", file,
                       task->context->rank);
}

void zc_disk_seal(const zc_disk_lanes *lanes, zc_stream *stream, zc_volume *volume, zc_piece piece) {
    zc_queue_add(stream->queue, seal_now, &(checksum_task){lanes->context, volume, piece}, sizeof(checksum_task), NULL,
                 0);
}

void zc_disk_check(const zc_disk_lanes *lanes, zc_stream *stream, zc_volume *volume, zc_piece piece) {
    zc_queue_add(stream->queue, check_now, &(checksum_task){lanes->context, volume, piece}, sizeof(checksum_task), NULL,
                 0);
}
