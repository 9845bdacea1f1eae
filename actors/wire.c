#include "actors/rig.h"

size_t zc_wire_gather(const zc_rig *rig, const zc_bucket *bucket, const void *shard, void *whole) {
    zc_dtype dtype = bucket->dtype;
    zc_codec codec = zc_plan_weight_codec(rig->plan, bucket);
    if (!codec.kind) {
        zc_rig_run(rig, (zc_collective){ZC_ALL_GATHER, .send = shard, whole, bucket->shard, dtype});
        return bucket->count * zc_dtype_size(dtype);
    }
    size_t bytes = zc_codec_bytes(codec, bucket->shard);
    char *wire = rig->arenas[ZC_ARENA_WIRE], *own = wire + (size_t)rig->shard * bytes;
    rig->device->encode(rig->device, rig->stream, &(zc_encode_job){codec, own, shard, dtype, bucket->shard});
    zc_rig_run(rig, (zc_collective){ZC_ALL_GATHER, .send = own, wire, bytes, ZC_U8});
    if (whole)
        rig->device->decode(rig->device, rig->stream, &(zc_decode_job){codec, wire, whole, dtype, bucket->count, 1});
    return zc_codec_bytes(codec, bucket->count);
}

size_t zc_wire_reduce(const zc_rig *rig, const zc_bucket *bucket, zc_collective reduction) {
    const zc_plan *plan = rig->plan;
    zc_device *device = rig->device;
    zc_codec codec = zc_plan_gradient_codec(plan);
    if (!codec.kind || (codec.kind == ZC_TOP_K && rig->report->steps < (uint64_t)plan->settings->lossy.warmup_steps)) {
        reduction.parts = plan->ranks;
        zc_rig_run_among(rig, zc_plan_contributors(plan) == plan->ranks ? ZC_SHARERS : ZC_REPLICAS, reduction);
        return bucket->count * zc_dtype_size(reduction.dtype);
    }
    size_t bytes = zc_codec_bytes(codec, bucket->count);
    char *going = rig->arenas[ZC_ARENA_WIRE], *coming = going + bytes;
    float *residual = codec.kind == ZC_TOP_K ? (float *)rig->arenas[ZC_ARENA_RESIDUALS] + bucket->whole_at : NULL;
    if (reduction.send)
        device->encode(device, rig->stream,
                       &(zc_encode_job){codec, going, reduction.send, reduction.dtype, bucket->count, residual,
                                        (float)(rig->report->loss_scale * (double)zc_plan_divisor(plan)),
                                        (float)plan->settings->lossy.feedback});
    else
        device->zero(device, rig->stream, going, bytes);
    zc_rig_run(rig, (zc_collective){ZC_ALL_TO_ALL, .send = going, coming, zc_codec_bytes(codec, bucket->shard), ZC_U8});
    device->decode(device, rig->stream,
                   &(zc_decode_job){codec, coming, reduction.receive, reduction.receive_dtype, bucket->shard,
                                    (size_t)plan->ranks, reduction.accumulate});
    if (reduction.squares)
        device->sum(
            device, rig->stream,
            &(zc_sum_job){reduction.receive, reduction.receive_dtype, .count = bucket->shard, true, reduction.squares});
    return bytes;
}
