#include "actors/grad_bucketer/exchange.h"

#include <stdlib.h>

zc_status zc_exchanger_init(zc_exchanger *self, const zc_context *context) {
    const zc_plan *plan = context->plan;
    size_t items = 1, members = (size_t)plan->stage_ranks;
    for (int i = 0; i < plan->reduction_count; i++)
        items = zc_max(items, (size_t)plan->reductions[i].bucket_count);
    *self =
        (zc_exchanger){context, calloc(2 * items * members, sizeof(zc_transfer)), calloc(items, sizeof(zc_collective)),
                       calloc(items, sizeof(zc_scatter)), calloc(members, sizeof(void *))};
    return self->transfers && self->collectives && self->items && self->sources ? ZC_OK : ZC_NO_MEMORY();
}

void zc_exchanger_free(zc_exchanger *self) {
    free(self->transfers);
    free(self->collectives);
    free(self->items);
    free((void *)self->sources);
}

static int own_index(const zc_exchanger *self, zc_axis group) {
    return zc_axis_index(group, self->context->rank);
}

static size_t part_of(const zc_exchange *job, int member) {
    return (size_t)zc_part_for(member, job->group.size, job->interleave);
}

static size_t post(zc_exchanger *self, size_t posted, bool is_send, zc_axis group, int member, const void *data,
                   size_t count, zc_dtype dtype) {
    self->transfers[posted] =
        (zc_transfer){is_send, zc_axis_member(group, self->context->rank, member), (void *)data, count, dtype};
    return posted + 1;
}

static void launch(const zc_exchanger *self, size_t posted) {
    const zc_context *context = self->context;
    if (posted)
        context->comm->transfer(context->comm, context->streams.collectives, self->transfers, posted);
}

static void prepare_sums(const zc_exchanger *self, const zc_exchange *job, zc_stream *stream) {
    const zc_context *context = self->context;
    zc_wait(stream, zc_record(context->streams.collectives));
    zc_wait(stream, job->sums_ready);
    if (job->squares && job->has_old_squares)
        context->device->zero(context->device, stream, job->squares, sizeof *job->squares);
}

static void add_sources(const zc_exchanger *self, const zc_exchange *job, const zc_scatter *item, zc_dtype dtype,
                        size_t sources, zc_stream *stream) {
    zc_device *device = self->context->device;
    device->sum(device, stream,
                &(zc_sum_job){item->receive, dtype, job->dtype, self->sources, sources, item->count, job->accumulate,
                              job->squares});
}

static zc_event reduce_in_place(zc_exchanger *self, const zc_exchange *job, zc_dtype dtype) {
    const zc_context *context = self->context;
    prepare_sums(self, job, context->streams.collectives);
    for (int i = 0; i < job->count; i++)
        self->collectives[i] = (zc_collective){ZC_REDUCE_SCATTER,
                                               zc_group_on(context, job->group),
                                               job->items[i].send,
                                               job->items[i].receive,
                                               job->items[i].count,
                                               job->dtype,
                                               .interleave = job->interleave,
                                               .receive_dtype = dtype,
                                               .accumulate = job->accumulate,
                                               .squares = job->squares,
                                               .overlaps = true};
    context->comm->run(context->comm, context->streams.collectives, self->collectives, (size_t)job->count);
    return zc_record(context->streams.collectives);
}

/* NCCL leaves each sum in this member's place in `room`. A member without gradients sends zeros from there. */
static zc_event reduce_in_switch(zc_exchanger *self, const zc_exchange *job, zc_dtype dtype, char *room,
                                 zc_stream *stream) {
    const zc_context *context = self->context;
    size_t me = (size_t)own_index(self, job->group), members = (size_t)job->group.size;
    for (int i = 0; i < job->count; i++) {
        const zc_scatter *item = &job->items[i];
        size_t bytes = item->count * zc_dtype_size(job->dtype);
        if (!item->send)
            context->device->zero(context->device, context->streams.collectives, room, members * bytes);
        self->collectives[i] = (zc_collective){ZC_REDUCE_SCATTER_IN_SWITCH,
                                               zc_group_on(context, job->group),
                                               item->send ? item->send : room,
                                               room + me * bytes,
                                               item->count,
                                               job->dtype};
        room += members * bytes;
    }
    context->comm->run(context->comm, context->streams.collectives, self->collectives, (size_t)job->count);
    prepare_sums(self, job, stream);
    for (int i = 0; i < job->count; i++) {
        self->sources[0] = self->collectives[i].receive;
        add_sources(self, job, &job->items[i], dtype, 1, stream);
    }
    return zc_record(stream);
}

/* Each member sends each other its part. `room` takes all members' parts of all items. */
static zc_event reduce_directly(zc_exchanger *self, const zc_exchange *job, zc_dtype dtype, char *room,
                                zc_stream *stream) {
    const zc_context *context = self->context;
    int me = own_index(self, job->group), members = job->group.size;
    size_t item_size = zc_dtype_size(job->dtype), posted = 0;
    if (members > 1 && zc_plan_reads_in_place(context->plan, job->group))
        return reduce_in_place(self, job, dtype);
    /* NCCL gives each member the part of its own number. */
    if (zc_plan_reduces_in_switch(context->plan, job->group) && (job->interleave <= 1 || job->interleave == members))
        return reduce_in_switch(self, job, dtype, room, stream);
    char *parts = room;
    for (const zc_scatter *item = job->items; members > 1 && item < job->items + job->count; item++) {
        size_t bytes = item->count * item_size;
        char *zeros = parts + (size_t)me * bytes;
        if (!item->send)
            context->device->zero(context->device, context->streams.collectives, zeros, bytes);
        for (int distance = 1; distance < members; distance++) {
            int to = (me + distance) % members, from = (me + members - distance) % members;
            posted = post(self, posted, false, job->group, from, parts + (size_t)from * bytes, item->count, job->dtype);
            posted =
                post(self, posted, true, job->group, to,
                     item->send ? (const char *)item->send + part_of(job, to) * bytes : zeros, item->count, job->dtype);
        }
        parts += (size_t)members * bytes;
    }
    launch(self, posted);
    prepare_sums(self, job, stream);
    size_t at = 0;
    for (const zc_scatter *item = job->items; item < job->items + job->count; item++) {
        size_t bytes = item->count * item_size, sources = 0;
        for (int member = 0; member < members; member++)
            if (member != me || item->send)
                self->sources[sources++] = member == me ? (const char *)item->send + part_of(job, me) * bytes
                                                        : room + at + (size_t)member * bytes;
        add_sources(self, job, item, dtype, sources, stream);
        at += (size_t)members * bytes;
    }
    return zc_record(stream);
}

/* The i-th member on each node adds up its node's i-th run of parts, and sends each of them to its owner. */
static zc_event reduce_by_nodes(zc_exchanger *self, const zc_exchange *job, zc_axis node, zc_dtype dtype) {
    const zc_context *context = self->context;
    int me = own_index(self, job->group), nodes = job->group.size / node.size;
    size_t item_size = zc_dtype_size(job->dtype), total = 0, posted = 0;
    char *node_sums = context->arenas[ZC_ARENA_EXCHANGE];
    for (int i = 0; i < job->count; i++) {
        self->items[i] = (zc_scatter){job->items[i].send, node_sums + total, job->items[i].count * (size_t)nodes};
        total += self->items[i].count * item_size;
    }
    char *room = node_sums + total;
    reduce_directly(self, &(zc_exchange){node, 0, job->dtype, self->items, job->count}, job->dtype, room,
                    context->streams.collectives);
    int own_run = me % node.size, adder = (int)part_of(job, me) / nodes;
    for (int i = 0; i < job->count; i++) {
        size_t count = job->items[i].count, bytes = count * item_size;
        char *sums = self->items[i].receive, *parts = room + (sums - node_sums);
        for (int k = 0; k < nodes; k++) {
            /* Interleaving by the other factor undoes it. */
            int from = k * node.size + adder, to = zc_part_for(own_run * nodes + k, job->group.size,
                                                               job->interleave ? job->group.size / job->interleave : 0);
            if (from != me)
                posted = post(self, posted, false, job->group, from, parts + (size_t)k * bytes, count, job->dtype);
            if (to != me)
                posted = post(self, posted, true, job->group, to, sums + (size_t)k * bytes, count, job->dtype);
        }
    }
    launch(self, posted);
    prepare_sums(self, job, context->streams.kernels);
    for (int i = 0; i < job->count; i++) {
        size_t bytes = job->items[i].count * item_size;
        char *sums = self->items[i].receive, *parts = room + (sums - node_sums);
        for (int k = 0; k < nodes; k++)
            self->sources[k] = k * node.size + adder == me ? sums + part_of(job, me) % (size_t)nodes * bytes
                                                           : parts + (size_t)k * bytes;
        add_sources(self, job, &job->items[i], dtype, (size_t)nodes, context->streams.kernels);
    }
    return zc_record(context->streams.kernels);
}

static zc_event reduce_lossily(zc_exchanger *self, const zc_exchange *job, zc_dtype dtype) {
    const zc_context *context = self->context;
    zc_device *device = context->device;
    zc_stream *collectives = context->streams.collectives, *kernels = context->streams.kernels;
    int me = own_index(self, job->group), members = job->group.size;
    zc_encode_job encode = job->lossy;
    encode.wire = context->arenas[ZC_ARENA_EXCHANGE];
    encode.in = job->items[0].send;
    encode.dtype = job->dtype;
    for (int i = 0; i < job->count; i++)
        encode.count += job->items[i].count * (size_t)members;
    size_t total = zc_codec_bytes(encode.codec, encode.count), posted = 0;
    if (encode.in)
        device->encode(device, collectives, &encode);
    else
        device->zero(device, collectives, encode.wire, total);
    char *going = encode.wire;
    for (const zc_scatter *item = job->items; item < job->items + job->count; item++) {
        size_t bytes = zc_codec_bytes(encode.codec, item->count);
        char *coming = going + total;
        device->convert(device, collectives, coming + (size_t)me * bytes, ZC_U8, going + part_of(job, me) * bytes,
                        ZC_U8, bytes);
        for (int distance = 1; distance < members; distance++) {
            int to = (me + distance) % members, from = (me + members - distance) % members;
            posted = post(self, posted, false, job->group, from, coming + (size_t)from * bytes, bytes, ZC_U8);
            posted = post(self, posted, true, job->group, to, going + part_of(job, to) * bytes, bytes, ZC_U8);
        }
        going += (size_t)members * bytes;
    }
    launch(self, posted);
    prepare_sums(self, job, kernels);
    char *coming = going;
    for (const zc_scatter *item = job->items; item < job->items + job->count; item++) {
        device->decode(device, kernels,
                       &(zc_decode_job){encode.codec, coming, item->receive, dtype, item->count, (size_t)members,
                                        job->accumulate});
        if (job->squares)
            device->sum(device, kernels, &(zc_sum_job){item->receive, dtype, .count = item->count, true, job->squares});
        coming += (size_t)members * zc_codec_bytes(encode.codec, item->count);
    }
    return zc_record(kernels);
}

zc_event zc_reduce_scatter(zc_exchanger *self, const zc_exchange *job) {
    const zc_context *context = self->context;
    zc_dtype dtype = context->plan->settings->sum_dtype;
    zc_axis node = zc_plan_node_group(context->plan, job->group);
    if (job->lossy.codec.kind)
        return reduce_lossily(self, job, dtype);
    if (node.size > 1)
        return reduce_by_nodes(self, job, node, dtype);
    return reduce_directly(self, job, dtype, context->arenas[ZC_ARENA_EXCHANGE], context->streams.kernels);
}
