#include "actors/swapper/snapshot.h"

#include <string.h>

typedef struct stamping {
    const zc_fault *fault;
    _Atomic uint64_t *stamp;
    uint64_t version;
} stamping;

/* After a fault, the work before this has left undefined results. */
static void stamp_now(void *payload) {
    const stamping *its = payload;
    if (!zc_fault_raised(its->fault))
        *its->stamp = its->version;
}

static void stamp(const zc_snapshotter *self, const zc_image *image, zc_stream *stream) {
    stamping task = {self->context->fault, &image->stamps[self->job.section], self->job.version};
    stream->device->finish(stream);
    zc_queue_add(stream->queue, stamp_now, &task, sizeof task, NULL, 0);
}

static bool is_frozen(const zc_snapshotter *self) {
    return self->job.section == ZC_FROZEN_SECTION;
}

static void copy_state(const zc_snapshotter *self, zc_stream *stream) {
    const zc_context *context = self->context;
    const zc_plan *plan = context->plan;
    const zc_images *images = self->job.images;
    char *next = images->own.sections[self->job.section];
    if (!is_frozen(self)) {
        memcpy(next, &images->note_bytes, sizeof images->note_bytes);
        memcpy(next + sizeof images->note_bytes, images->note, images->note_bytes);
        next += zc_image_note_bytes(plan);
    }
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        for (int number = 0; bucket->primary && bucket->trainable != is_frozen(self) && number <= bucket->states;
             number++) {
            size_t first = zc_bytes_of(zc_image_dtype(plan, bucket, number), zc_owned_start(bucket, context->rank)),
                   bytes = zc_image_part_bytes(plan, bucket, number);
            zc_swap_copy(self->swapping, (zc_copy){i, zc_image_part(bucket, number), first, bytes, next, ZC_U8, true},
                         false, stream);
            next += bytes;
        }
    }
}

void zc_snapshotter_begin(zc_snapshotter *self, const zc_snapshot_message *job) {
    const zc_streams *streams = &self->context->streams;
    ZC_ASSERT(self->context->fault, !self->job.images);
    self->job = *job;
    self->next_piece = 0;
    self->pieces = job->images->guardian < 0 ? 0 : zc_mirror_pieces(self->context->plan, is_frozen(self));
    job->images->own.stamps[job->section] = 0;
    for (int i = 0; i < job->images->ward_count; i++)
        job->images->wards[i].stamps[job->section] = 0;
    zc_wait(streams->downloads, zc_record(streams->kernels));
    copy_state(self, streams->downloads);
    stamp(self, &job->images->own, streams->downloads);
    self->copied = zc_record(streams->downloads);
}

/* Of an image, the next piece. It may be empty on a stage that has less than another. */
static zc_transfer piece_of(const zc_snapshotter *self, const zc_image *image, bool is_send, int peer) {
    size_t bytes = image->bytes[self->job.section], at = zc_min(bytes, self->next_piece * ZC_MIRROR_PIECE);
    return (zc_transfer){is_send, peer, image->sections[self->job.section] + at, zc_min(bytes - at, ZC_MIRROR_PIECE),
                         ZC_U8};
}

static void transfer(const zc_context *context, zc_transfer send, zc_transfer receive) {
    zc_transfer both[] = {send, receive};
    context->comm->transfer(context->comm, context->streams.collectives, both + !send.count,
                            (size_t)(send.count > 0) + (receive.count > 0));
}

/* NCCL moves only the device's memory. */
static void transfer_through_gpu(zc_snapshotter *self, zc_transfer send, zc_transfer receive) {
    const zc_context *context = self->context;
    const zc_streams *streams = &context->streams;
    size_t slot = self->launches++ % ZC_MIRROR_SLOTS,
           room = context->plan->arenas[ZC_ARENA_MIRROR].bytes / ZC_MIRROR_SLOTS / 2;
    void *source = send.data, *target = receive.data;
    send.data = (char *)context->arenas[ZC_ARENA_MIRROR] + 2 * slot * room;
    receive.data = (char *)send.data + room;
    zc_wait(streams->uploads, self->copied);
    zc_wait(streams->uploads, self->sent[slot]);
    if (send.count)
        context->device->copy(context->device, streams->uploads, send.data, source, send.count);
    zc_wait(streams->collectives, zc_record(streams->uploads));
    zc_wait(streams->collectives, self->landed[slot]);
    transfer(context, send, receive);
    zc_wait(streams->downloads, self->sent[slot] = zc_record(streams->collectives));
    if (receive.count)
        context->device->copy(context->device, streams->downloads, target, receive.data, receive.count);
    self->landed[slot] = zc_record(streams->downloads);
}

/* A rank with several wards takes them in turn, and each ward sends at its own turn, so that none waits in a circle. */
static void mirror_piece(zc_snapshotter *self) {
    const zc_context *context = self->context;
    const zc_images *images = self->job.images;
    for (int turn = 0; turn < images->ward_count || turn <= images->ward_number; turn++) {
        zc_transfer send = {0}, receive = {0};
        if (turn == images->ward_number)
            send = piece_of(self, &images->own, true, images->guardian);
        if (turn < images->ward_count)
            receive = piece_of(self, &images->wards[turn], false, images->wards[turn].origin);
        if (!send.count && !receive.count)
            continue;
        if (context->plan->on_gpu) {
            transfer_through_gpu(self, send, receive);
        } else {
            zc_wait(context->streams.collectives, self->copied);
            transfer(context, send, receive);
        }
    }
}

/* The last reductions get no piece, since nothing would hide it. */
static size_t pieces_per_turn(const zc_snapshotter *self) {
    size_t turns = zc_max(1, (size_t)self->context->plan->reduction_count * 3 / 4);
    return (self->pieces + turns - 1) / turns;
}

void zc_snapshotter_mirror(zc_snapshotter *self, bool finishes) {
    const zc_streams *streams = &self->context->streams;
    const zc_images *images = self->job.images;
    if (!images)
        return;
    size_t end = finishes ? self->pieces : zc_min(self->pieces, self->next_piece + pieces_per_turn(self));
    for (; self->next_piece < end; self->next_piece++)
        mirror_piece(self);
    if (!finishes)
        return;
    for (int i = 0; i < images->ward_count; i++)
        stamp(self, &images->wards[i], self->context->plan->on_gpu ? streams->downloads : streams->collectives);
    /* So no rank ends the step, and overwrites its older snapshot, before this one is whole here. */
    zc_wait(streams->collectives, zc_record(streams->downloads));
    self->job.images = NULL;
}
