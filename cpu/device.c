/* Cuts each kernel's work among the team, and runs it on a stream or on the spot. */
#include "cpu/device.h"

#include <stdlib.h>

#include "base/cgroup.h"
#include "base/custom_optimizer.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "cpu/codecs.h"
#include "cpu/products.h"
#include "cpu/team.h"

typedef struct cpu_device {
    zc_device interface;
    const zc_kernels *kernels;
    zc_team *team;
    zc_blas blas;
} cpu_device;

typedef struct work {
    cpu_device *cpu;
    zc_team_task task;
    size_t elements;
    union {
        struct {
            void *out;
            const void *in;
            zc_dtype out_dtype, in_dtype;
        } copy;
        zc_columns_job columns;
        zc_merge_job merge;
        zc_collect_job collect;
        zc_judge_job judge;
        zc_sum_job sum;
        zc_update_job update;
        zc_encode_job encode;
        zc_decode_job decode;
        zc_matrix_job matrix;
        struct {
            zc_product_job job;
            size_t next_tile;
        } product;
    };
} work;

static size_t cut(const work *job, size_t part, size_t parts) {
    return zc_min(job->elements, zc_round_up(job->elements * part / parts, ZC_BLOCK));
}

static void merge_squares(zc_exact_sum *total, const zc_exact_sum *part) {
    for (size_t i = 0; i < ZC_EXACT_WORDS; i++)
        if (part->words[i])
            __atomic_fetch_add(&total->words[i], part->words[i], __ATOMIC_RELAXED);
}

static void run_work(void *payload) {
    work *job = payload;
    zc_team_run(job->cpu->team, job->elements, job->task, job);
}

static void submit(zc_device *device, zc_stream *stream, work job) {
    job.cpu = (cpu_device *)device;
    if (stream)
        zc_queue_add(stream->queue, run_work, &job, sizeof job, NULL, 0);
    else
        run_work(&job);
}

static void zero_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    size_t begin = cut(job, part, parts);
    memset((char *)job->copy.out + begin, 0, cut(job, part + 1, parts) - begin);
}

static void zero(zc_device *device, zc_stream *stream, void *memory, size_t bytes) {
    if (bytes)
        submit(device, stream, (work){.task = zero_part, .elements = bytes, .copy.out = memory});
}

static void convert_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    size_t begin = cut(job, part, parts);
    job->cpu->kernels->convert(zc_element(job->copy.out, job->copy.out_dtype, begin), job->copy.out_dtype,
                               zc_element(job->copy.in, job->copy.in_dtype, begin), job->copy.in_dtype,
                               cut(job, part + 1, parts) - begin);
}

static void convert(zc_device *device, zc_stream *stream, void *out, zc_dtype out_dtype, const void *in,
                    zc_dtype in_dtype, size_t count) {
    if (count && out != in)
        submit(device, stream, (work){.task = convert_part, .elements = count, .copy = {out, in, out_dtype, in_dtype}});
}

static void copy(zc_device *device, zc_stream *stream, void *out, const void *in, size_t bytes) {
    convert(device, stream, out, ZC_U8, in, ZC_U8, bytes);
}

static void columns_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    const zc_columns_job *its = &job->columns;
    for (size_t at = cut(job, part, parts), end = cut(job, part + 1, parts), count; at < end; at += count) {
        size_t from = zc_min(at / its->width * its->stride + at % its->width, its->in_count);
        count = zc_min(end - at, its->width - at % its->width);
        size_t present = zc_min(count, its->in_count - from);
        job->cpu->kernels->convert(zc_element(its->out, its->out_dtype, at), its->out_dtype,
                                   zc_element(its->in, its->in_dtype, from), its->in_dtype, present);
        memset(zc_element(its->out, its->out_dtype, at + present), 0,
               (count - present) * zc_dtype_size(its->out_dtype));
    }
}

static void take_columns(zc_device *device, zc_stream *stream, const zc_columns_job *job) {
    submit(device, stream, (work){.task = columns_part, .elements = job->rows * job->width, .columns = *job});
}

static void merge_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    zc_merge_job its = job->merge;
    for (size_t i = cut(job, part, parts), end = cut(job, part + 1, parts); i < end; i++)
        zc_merge(&its, i);
}

static void merge(zc_device *device, zc_stream *stream, const zc_merge_job *job) {
    submit(device, stream, (work){.task = merge_part, .elements = job->count, .merge = *job});
}

static void sum_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    zc_exact_sum squares = {{0}};
    job->cpu->kernels->sum(&job->sum, cut(job, part, parts), cut(job, part + 1, parts),
                           job->sum.squares ? &squares : NULL);
    if (job->sum.squares)
        merge_squares(job->sum.squares, &squares);
}

static void run_queued_sum(void *payload) {
    work *job = payload;
    job->sum.sources = (const void *const *)(job + 1);
    run_work(job);
}

static void sum(zc_device *device, zc_stream *stream, const zc_sum_job *sum_job) {
    work job = {.cpu = (cpu_device *)device, .task = sum_part, .elements = sum_job->count, .sum = *sum_job};
    if (stream)
        zc_queue_add(stream->queue, run_queued_sum, &job, sizeof job, sum_job->sources,
                     sum_job->source_count * sizeof(void *));
    else
        run_work(&job);
}

static void update_by_caller(const work *job, const zc_update_span *span, size_t begin, size_t end) {
    const zc_update_job *update = &job->update;
    float *grads = malloc(zc_min(ZC_CUSTOM_RUN, span->count) * sizeof *grads);
    if (!grads) {
        zc_fault_raise(job->cpu->interface.fault, ZC_ERR_MEMORY, "out of memory for the caller's optimizer");
        return;
    }
    /* A run belongs to the part in which it starts. */
    for (size_t at = zc_round_up(begin, ZC_CUSTOM_RUN); at < zc_min(end, span->real_count); at += ZC_CUSTOM_RUN) {
        zc_optimizer_run run = {
            .first = at, .count = zc_min(ZC_CUSTOM_RUN, span->real_count - at), .weights = (float *)span->master + at};
        for (size_t i = 0; i < ZC_MAX_STATES; i++)
            run.state[i] = span->state[i] ? (float *)span->state[i] + at : NULL;
        job->cpu->kernels->convert(grads, ZC_F32, zc_element(span->grad, update->grad_dtype, at), update->grad_dtype,
                                   run.count);
        zc_call_custom_optimizer(update, span, run, grads);
        if (span->weights)
            job->cpu->kernels->convert(zc_element(span->weights, update->weight_dtype, at), update->weight_dtype,
                                       run.weights, ZC_F32, run.count);
    }
    free(grads);
}

static void update_range(const work *job, zc_update_span judged, size_t begin, size_t end) {
    const zc_update_span *span = &judged;
    if (job->update.verdict)
        judged.rule.grad_scale = job->update.verdict->grad_scale;
    if (job->update.kind == ZC_RULE_CUSTOM) {
        update_by_caller(job, span, begin, end);
    } else if (job->update.kind == ZC_RULE_LAMB_MEASURE) {
        zc_exact_sum squares[2] = {{{0}}};
        job->cpu->kernels->update(&job->update, span, begin, end, squares);
        merge_squares(&span->squares[0], &squares[0]);
        merge_squares(&span->squares[1], &squares[1]);
    } else {
        job->cpu->kernels->update(&job->update, span, begin, end, NULL);
    }
}

static void update_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    /* What was read from a disk may have been found damaged. */
    if (zc_fault_raised(job->cpu->interface.fault) || (job->update.verdict && job->update.verdict->skips))
        return;
    size_t begin = cut(job, part, parts), end = cut(job, part + 1, parts), at = 0;
    for (const zc_update_span *span = job->update.spans; at < end; at += span->count, span++)
        if (at + span->count > begin)
            update_range(job, *span, zc_max(begin, at) - at, zc_min(end - at, span->count));
}

static void run_queued_update(void *payload) {
    work *job = payload;
    job->update.spans = (const zc_update_span *)(job + 1);
    run_work(job);
}

static void update(zc_device *device, zc_stream *stream, const zc_update_job *update_job) {
    work job = {.cpu = (cpu_device *)device, .task = update_part, .update = *update_job};
    for (size_t i = 0; i < update_job->span_count; i++)
        job.elements += update_job->spans[i].count;
    if (stream)
        zc_queue_add(stream->queue, run_queued_update, &job, sizeof job, update_job->spans,
                     update_job->span_count * sizeof *update_job->spans);
    else
        run_work(&job);
}

static void encode_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    zc_cpu_encode(job->cpu->kernels, &job->encode, cut(job, part, parts), cut(job, part + 1, parts));
}

static void encode(zc_device *device, zc_stream *stream, const zc_encode_job *job) {
    submit(device, stream, (work){.task = encode_part, .elements = job->count, .encode = *job});
}

static void decode_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    zc_cpu_decode(job->cpu->kernels, &job->decode, cut(job, part, parts), cut(job, part + 1, parts));
}

static void decode(zc_device *device, zc_stream *stream, const zc_decode_job *job) {
    submit(device, stream, (work){.task = decode_part, .elements = job->count, .decode = *job});
}

static void collect_all(void *context, size_t part, size_t parts) {
    (void)part, (void)parts;
    const work *job = context;
    job->collect.out->squares = (zc_exact_sum){{0}};
    memcpy(job->collect.out->loss, job->collect.loss, sizeof job->collect.loss);
    for (size_t i = 0; i < job->collect.count; i++) {
        merge_squares(&job->collect.out->squares, &job->collect.parts[i]);
        job->collect.parts[i] = (zc_exact_sum){{0}};
    }
}

static void collect(zc_device *device, zc_stream *stream, const zc_collect_job *job) {
    submit(device, stream, (work){.task = collect_all, .collect = *job});
}

static void judge_all(void *context, size_t part, size_t parts) {
    (void)part, (void)parts;
    const work *job = context;
    *job->judge.out = zc_judge(&job->judge);
}

static void judge(zc_device *device, zc_stream *stream, const zc_judge_job *job) {
    submit(device, stream, (work){.task = judge_all, .judge = *job});
}

static void matrix_part(void *context, size_t part, size_t parts) {
    const work *job = context;
    const zc_matrix_job *its = &job->matrix;
    const zc_kernels *kernels = job->cpu->kernels;
    float factor = zc_matrix_factor(its), values[ZC_BLOCK] = {0};
    for (size_t row = its->rows * part / parts; row < its->rows * (part + 1) / parts; row++) {
        for (size_t column = 0; column < its->columns; column += ZC_BLOCK) {
            size_t count = zc_min(ZC_BLOCK, its->columns - column);
            kernels->convert(values, ZC_F32, zc_element(its->in, its->in_dtype, row * its->in_stride + column),
                             its->in_dtype, count);
            for (size_t i = 0; i < count; i++)
                values[i] *= factor;
            if (its->diagonal != 0 && row - column < count)
                values[row - column] += its->diagonal;
            kernels->convert(zc_element(its->out, its->out_dtype, row * its->out_stride + column), its->out_dtype,
                             values, ZC_F32, count);
        }
    }
}

static void copy_matrix(zc_device *device, zc_stream *stream, const zc_matrix_job *job) {
    submit(device, stream, (work){.task = matrix_part, .elements = job->rows * job->columns, .matrix = *job});
}

static zc_status load_products(zc_device *device) {
    zc_blas *blas = &((cpu_device *)device)->blas;
    return blas->dnnl_sgemm || blas->sgemm ? ZC_OK : zc_blas_load(blas);
}

/* Tiles differ in cost, so each thread takes the next that is left. */
static void multiply_tiles(void *context, size_t part, size_t parts) {
    (void)part, (void)parts;
    work *job = context;
    zc_fault *fault = job->cpu->interface.fault;
    for (size_t tile;
         !zc_fault_raised(fault) && (tile = __atomic_fetch_add(&job->product.next_tile, 1, __ATOMIC_RELAXED)) <
                                        zc_product_tiles(&job->product.job);)
        if (!zc_multiply_tile(&job->cpu->blas, &job->product.job, tile))
            zc_fault_raise(fault, ZC_ERR_MEMORY, "oneDNN failed in a matrix product, most likely for lack of memory");
}

static void multiply(zc_device *device, zc_stream *stream, const zc_product_job *job) {
    /* An element of a pass over memory takes about as long as this many multiplications. */
    enum { PER_ELEMENT = 32 };
    size_t elements = zc_product_tiles(job) > 1 ? job->rows * job->columns / PER_ELEMENT * job->depth : 0;
    submit(device, stream, (work){.task = multiply_tiles, .elements = elements, .product.job = *job});
}

static zc_status reserve(zc_device *device, size_t bytes, void **memory) {
    (void)device;
    return zc_pages_reserve(bytes, memory);
}

static void release(zc_device *device, void *memory, size_t bytes) {
    (void)device;
    zc_pages_release(memory, bytes);
}

static uint64_t available(zc_device *device) {
    (void)device;
    return zc_available_memory();
}

static void measure_memory(zc_device *device, uint64_t *used, uint64_t *total) {
    (void)device;
    *used = zc_read_figure("/proc/self", "status", "VmRSS:", 0) * 1024;
    *total = zc_read_figure("/proc", "meminfo", "MemTotal:", 0) * 1024;
}

static bool reaches(zc_device *device, const void *memory) {
    (void)device;
    return memory != NULL;
}

static zc_status pin(zc_device *device, void *memory, size_t bytes) {
    (void)device, (void)memory, (void)bytes;
    return ZC_OK;
}

static void unpin(zc_device *device, void *memory) {
    (void)device, (void)memory;
}

static void destroy(zc_device *device) {
    zc_team_destroy(&((cpu_device *)device)->team);
    free(device);
}

zc_status zc_cpu_device_new(const zc_kernels *kernels, int threads, zc_fault *fault, zc_device **device) {
    cpu_device *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return ZC_NO_MEMORY();
    *cpu = (cpu_device){.interface = {.name = "cpu",
                                      .fault = fault,
                                      .destroy = destroy,
                                      .reserve = reserve,
                                      .release = release,
                                      .available = available,
                                      .measure_memory = measure_memory,
                                      .reaches = reaches,
                                      .pin = pin,
                                      .unpin = unpin,
                                      .copy = copy,
                                      .zero = zero,
                                      .convert = convert,
                                      .take_columns = take_columns,
                                      .merge = merge,
                                      .sum = sum,
                                      .update = update,
                                      .encode = encode,
                                      .decode = decode,
                                      .collect = collect,
                                      .judge = judge,
                                      .copy_matrix = copy_matrix,
                                      .load_products = load_products,
                                      .multiply = multiply},
                        .kernels = kernels};
    zc_cpu_bind_streams(&cpu->interface);
    zc_status status = zc_team_new(threads, &cpu->team);
    if (status == ZC_OK)
        *device = &cpu->interface;
    else
        free(cpu);
    return status;
}

zc_status zc_cpu_device_set_threads(zc_device *device, int threads) {
    cpu_device *cpu = (cpu_device *)device;
    zc_team_destroy(&cpu->team);
    return zc_team_new(threads, &cpu->team);
}
