#include "actors/swapper/offload.h"

#include "base/machine.h"

static zc_piece all_of(const zc_offloaded_buffer *buffer) {
    return (zc_piece){0, 0, buffer->copy ? buffer->copy : buffer->memory, buffer->bytes};
}

static zc_piece piece_at(const zc_offloaded_buffer *buffer, size_t at) {
    return (zc_piece){at / ZC_OFFLOADED_PIECE, at, all_of(buffer).memory + at,
                      zc_min(ZC_OFFLOADED_PIECE, buffer->bytes - at)};
}

static void vacate_now(void *payload) {
    const zc_piece *all = payload;
    zc_pages_vacate((void *)all->memory, all->bytes);
}

void zc_offload_buffer(zc_offloaded_buffer *buffer, zc_disk_lanes *lanes, zc_stream *stream) {
    zc_piece all = all_of(buffer);
    if (buffer->copy)
        stream->device->copy(stream->device, stream, buffer->copy, buffer->memory, buffer->bytes);
    if (buffer->volume.file_count) {
        /* That copy has ended, since what goes on to a disk is not pinned. */
        uint64_t ticket = zc_disk_move(lanes, stream, ZC_OFFLOAD_LANE, true, &buffer->volume, all);
        for (size_t at = 0; at < buffer->bytes; at += ZC_OFFLOADED_PIECE)
            zc_disk_seal(lanes, stream, &buffer->volume, piece_at(buffer, at));
        zc_disk_await(lanes, stream, ZC_OFFLOAD_LANE, ticket);
    }
    if (buffer->volume.file_count || !lanes->context->plan->on_gpu)
        zc_queue_add(stream->queue, vacate_now, &all, sizeof all, NULL, 0);
}

void zc_reload_buffer(zc_offloaded_buffer *buffer, zc_disk_lanes *lanes, zc_stream *stream) {
    if (buffer->volume.file_count) {
        zc_disk_await(lanes, stream, ZC_OFFLOAD_LANE,
                      zc_disk_move(lanes, stream, ZC_OFFLOAD_LANE, false, &buffer->volume, all_of(buffer)));
        for (size_t at = 0; at < buffer->bytes; at += ZC_OFFLOADED_PIECE)
            zc_disk_check(lanes, stream, &buffer->volume, piece_at(buffer, at));
    }
    if (buffer->copy)
        stream->device->copy(stream->device, stream, buffer->memory, buffer->copy, buffer->bytes);
}
