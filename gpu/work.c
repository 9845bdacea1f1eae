/* Queues the kernels, and brings host memory to them through the staging buffer. */
#include <stdlib.h>

#include "base/custom_optimizer.h"
#include "base/numbers.h"
#include "gpu/kernels.h"
#include "gpu/stream.h"

enum { STAGED_ELEMENTS = ZC_CUDA_STAGING_BYTES / sizeof(float) };

typedef struct work {
    zc_cuda_stream *stream;
    void *out;
    const void *in;
    zc_dtype out_dtype, in_dtype;
    size_t count;
    union {
        zc_sum_job sum;       /* its sources follow */
        zc_update_job update; /* and its spans */
        zc_columns_job columns;
        zc_merge_job merge;
        zc_collect_job collect;
        zc_judge_job judge;
        zc_encode_job encode;
        zc_decode_job decode;
        zc_matrix_job matrix;
    };
} work;

static zc_cuda_lane lane_of(const zc_cuda_stream *stream) {
    return (zc_cuda_lane){stream->handle, zc_cuda_of(stream)->processors};
}

static bool is_sound(const zc_cuda_stream *stream) {
    return !zc_fault_raised(stream->base.device->fault);
}

static void zero_now(void *payload) {
    work *job = payload;
    if (!job->stream->base.queue || zc_cuda_reaches(job->out))
        ZC_CUDA(job->stream, cudaMemsetAsync(job->out, 0, job->count, job->stream->handle));
    else if (ZC_CUDA(job->stream, cudaGetLastError()))
        memset(job->out, 0, job->count);
}

static void zero(zc_device *device, zc_stream *stream, void *memory, size_t bytes) {
    (void)device;
    if (bytes)
        zc_cuda_submit(stream, zero_now, &(work){(zc_cuda_stream *)stream, memory, .count = bytes}, sizeof(work));
}

static bool is_pageable(const void *memory) {
    struct cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, memory) != cudaSuccess ||
           attributes.type == cudaMemoryTypeUnregistered;
}

static void copy_now(void *payload) {
    const work *job = payload;
    if (is_pageable(job->out) || is_pageable(job->in))
        zc_cuda_copy_now(job->stream, job->out, job->in, job->count);
    else if (is_sound(job->stream))
        ZC_CUDA(job->stream, cudaMemcpyAsync(job->out, job->in, job->count, cudaMemcpyDefault, job->stream->handle));
}

static void copy(zc_device *device, zc_stream *stream, void *out, const void *in, size_t bytes) {
    (void)device;
    zc_cuda_submit(stream, copy_now, &(work){(zc_cuda_stream *)stream, out, in, .count = bytes}, sizeof(work));
}

/* One side at least is device memory. */
static void convert_now(void *payload) {
    const work *job = payload;
    zc_cuda_stream *stream = job->stream;
    if (job->out_dtype == job->in_dtype) {
        zc_cuda_copy_now(stream, job->out, job->in, zc_bytes_of(job->in_dtype, job->count));
        return;
    }
    bool uploads = stream->base.queue && !zc_cuda_reaches(job->in);
    bool downloads = stream->base.queue && !zc_cuda_reaches(job->out);
    for (size_t at = 0, count; at < job->count && is_sound(stream); at += count) {
        count = uploads || downloads ? zc_min(job->count - at, STAGED_ELEMENTS) : job->count;
        void *out = zc_element(job->out, job->out_dtype, at), *in = zc_element(job->in, job->in_dtype, at);
        if (uploads)
            zc_cuda_copy_now(stream, stream->staging, in, zc_bytes_of(job->in_dtype, count));
        ZC_CUDA(stream, zc_cuda_convert(lane_of(stream), downloads ? stream->staging : out, job->out_dtype,
                                        uploads ? stream->staging : in, job->in_dtype, count));
        if (downloads)
            zc_cuda_copy_now(stream, out, stream->staging, zc_bytes_of(job->out_dtype, count));
    }
}

static void convert(zc_device *device, zc_stream *stream, void *out, zc_dtype out_dtype, const void *in,
                    zc_dtype in_dtype, size_t count) {
    (void)device;
    zc_cuda_submit(stream, convert_now, &(work){(zc_cuda_stream *)stream, out, in, out_dtype, in_dtype, count},
                   sizeof(work));
}

static void columns_now(void *payload) {
    const work *job = payload;
    if (is_sound(job->stream))
        ZC_CUDA(job->stream, zc_cuda_take_columns(lane_of(job->stream), &job->columns));
}

static void take_columns(zc_device *device, zc_stream *stream, const zc_columns_job *job) {
    (void)device;
    zc_cuda_submit(stream, columns_now, &(work){(zc_cuda_stream *)stream, .columns = *job}, sizeof(work));
}

static void merge_now(void *payload) {
    const work *job = payload;
    if (is_sound(job->stream))
        ZC_CUDA(job->stream, zc_cuda_merge(lane_of(job->stream), &job->merge));
}

static void merge(zc_device *device, zc_stream *stream, const zc_merge_job *job) {
    (void)device;
    zc_cuda_submit(stream, merge_now, &(work){(zc_cuda_stream *)stream, .merge = *job}, sizeof(work));
}

static void sum_now(void *payload) {
    work *job = payload;
    job->sum.sources = (const void *const *)(job + 1);
    if (is_sound(job->stream))
        ZC_CUDA(job->stream, zc_cuda_sum(lane_of(job->stream), &job->sum));
}

static void sum(zc_device *device, zc_stream *stream, const zc_sum_job *job) {
    (void)device;
    zc_queue_add(stream->queue, sum_now, &(work){(zc_cuda_stream *)stream, .sum = *job}, sizeof(work), job->sources,
                 job->source_count * sizeof(void *));
}

/* Gradients in 16 bits are widened in the staging buffer, so they go in runs of its size. */
static void update_on_device(zc_cuda_stream *stream, const zc_update_job *job, const zc_update_span *span) {
    bool widens = job->grad_dtype != ZC_F32;
    for (size_t at = 0, count; at < span->real_count && is_sound(stream); at += count) {
        count = zc_min(span->count - at, widens ? STAGED_ELEMENTS : SIZE_MAX);
        zc_update_span scaling = {.grad = widens ? stream->staging : span->grad,
                                  .count = count,
                                  .rule = {.grad_scale = span->rule.grad_scale, .grad_share = 1}};
        zc_optimizer_run run = {.count = zc_min(count, span->real_count - at),
                                .weights = (float *)span->master + at,
                                .first = at,
                                .on_device = true,
                                .stream = stream->handle};
        for (size_t i = 0; i < ZC_MAX_STATES && span->state[i]; i++)
            run.state[i] = (float *)span->state[i] + at;
        convert_now(
            &(work){stream, scaling.grad, zc_element(span->grad, job->grad_dtype, at), ZC_F32, job->grad_dtype, count});
        if (!ZC_CUDA(stream, zc_cuda_update(lane_of(stream), &(zc_update_job){ZC_RULE_BLEND, .spans = &scaling, 1})))
            return;
        zc_call_custom_optimizer(job, span, run, scaling.grad);
        if (span->weights)
            convert_now(&(work){stream, zc_element(span->weights, job->weight_dtype, at), run.weights,
                                job->weight_dtype, ZC_F32, run.count});
    }
}

/* For an optimizer that knows only the CPU, the runs come to host memory and go back. */
static void update_on_host(zc_cuda_stream *stream, const zc_update_job *job, const zc_update_span *span, size_t at,
                           float (*arrays)[ZC_CUSTOM_RUN]) {
    size_t count = zc_min(span->real_count - at, ZC_CUSTOM_RUN);
    float *kept[1 + ZC_MAX_STATES] = {span->master}, *grads = arrays[ZC_COUNT_OF(kept)];
    memcpy(kept + 1, span->state, sizeof span->state);
    for (size_t i = 0; i < ZC_COUNT_OF(kept) && kept[i]; i++)
        zc_cuda_copy_now(stream, arrays[i], kept[i] + at, count * sizeof(float));
    convert_now(&(work){stream, grads, zc_element(span->grad, job->grad_dtype, at), ZC_F32, job->grad_dtype, count});
    if (!is_sound(stream))
        return;
    zc_optimizer_run run = {.first = at, .count = count, .weights = arrays[0]};
    for (size_t i = 0; i < ZC_MAX_STATES && span->state[i]; i++)
        run.state[i] = arrays[1 + i];
    zc_call_custom_optimizer(job, span, run, grads);
    for (size_t i = 0; i < ZC_COUNT_OF(kept) && kept[i]; i++)
        zc_cuda_copy_now(stream, kept[i] + at, arrays[i], count * sizeof(float));
    if (span->weights)
        convert_now(&(work){stream, zc_element(span->weights, job->weight_dtype, at), kept[0] + at, job->weight_dtype,
                            ZC_F32, count});
}

static void update_now(void *payload) {
    work *job = payload;
    const zc_update_job *update = &job->update;
    job->update.spans = (const zc_update_span *)(job + 1);
    if (update->kind != ZC_RULE_CUSTOM) {
        if (is_sound(job->stream))
            ZC_CUDA(job->stream, zc_cuda_update(lane_of(job->stream), update));
        return;
    }
    if (update->custom_takes_device_memory) {
        for (size_t i = 0; i < update->span_count; i++)
            update_on_device(job->stream, update, &update->spans[i]);
        return;
    }
    float(*arrays)[ZC_CUSTOM_RUN] = calloc(2 + ZC_MAX_STATES, sizeof *arrays);
    if (!arrays)
        zc_fault_raise(job->stream->base.device->fault, ZC_ERR_MEMORY, "out of memory for the caller's optimizer");
    for (size_t i = 0; arrays && i < update->span_count; i++)
        for (size_t at = 0; at < update->spans[i].real_count; at += ZC_CUSTOM_RUN)
            update_on_host(job->stream, update, &update->spans[i], at, arrays);
    free(arrays);
}

static void update(zc_device *device, zc_stream *stream, const zc_update_job *job) {
    (void)device;
    zc_queue_add(stream->queue, update_now, &(work){(zc_cuda_stream *)stream, .update = *job}, sizeof(work), job->spans,
                 job->span_count * sizeof *job->spans);
}

static void encode_now(void *payload) {
    const work *job = payload;
    if (is_sound(job->stream))
        ZC_CUDA(job->stream, zc_cuda_encode(lane_of(job->stream), &job->encode));
}

static void encode(zc_device *device, zc_stream *stream, const zc_encode_job *job) {
    (void)device;
    zc_cuda_submit(stream, encode_now, &(work){(zc_cuda_stream *)stream, .encode = *job}, sizeof(work));
}

static void decode_now(void *payload) {
    const work *job = payload;
    if (is_sound(job->stream))
        ZC_CUDA(job->stream, zc_cuda_decode(lane_of(job->stream), &job->decode));
}

static void decode(zc_device *device, zc_stream *stream, const zc_decode_job *job) {
    (void)device;
    zc_cuda_submit(stream, decode_now, &(work){(zc_cuda_stream *)stream, .decode = *job}, sizeof(work));
}

static void collect_now(void *payload) {
    const work *job = payload;
    if (is_sound(job->stream))
        ZC_CUDA(job->stream, zc_cuda_collect(lane_of(job->stream), &job->collect));
}

static void collect(zc_device *device, zc_stream *stream, const zc_collect_job *job) {
    (void)device;
    zc_cuda_submit(stream, collect_now, &(work){(zc_cuda_stream *)stream, .collect = *job}, sizeof(work));
}

static void judge_now(void *payload) {
    const work *job = payload;
    if (is_sound(job->stream))
        ZC_CUDA(job->stream, zc_cuda_judge(lane_of(job->stream), &job->judge));
}

static void judge(zc_device *device, zc_stream *stream, const zc_judge_job *job) {
    (void)device;
    zc_cuda_submit(stream, judge_now, &(work){(zc_cuda_stream *)stream, .judge = *job}, sizeof(work));
}

static void copy_matrix_now(void *payload) {
    const work *job = payload;
    if (is_sound(job->stream))
        ZC_CUDA(job->stream, zc_cuda_copy_matrix(lane_of(job->stream), &job->matrix));
}

static void copy_matrix(zc_device *device, zc_stream *stream, const zc_matrix_job *job) {
    (void)device;
    zc_cuda_submit(stream, copy_matrix_now, &(work){(zc_cuda_stream *)stream, .matrix = *job}, sizeof(work));
}

void zc_cuda_bind_kernels(zc_device *device) {
    device->zero = zero;
    device->copy = copy;
    device->convert = convert;
    device->take_columns = take_columns;
    device->merge = merge;
    device->sum = sum;
    device->update = update;
    device->encode = encode;
    device->decode = decode;
    device->collect = collect;
    device->judge = judge;
    device->copy_matrix = copy_matrix;
}
