/* Tells the check for races what the runtime's kernels and the toy's read and write. The linker's --wrap puts these
 * functions in front of those that launch them. */
#include "base/dtype.h"
#include "gpu/kernels.h"
#include "races.hpp"
#include "tests/gpu/toy_kernel.h"

using namespace sim;

namespace {

const bool is_on = checks_races = true;

struct Uses {
    cudaStream_t stream;
    const char *what;

    void read(const void *memory, size_t count, zc_dtype dtype = ZC_U8) const {
        note_use(stream, memory, memory ? zc_bytes_of(dtype, count) : 0, Use::READ, what);
    }

    void write(const void *memory, size_t count, zc_dtype dtype = ZC_U8) const {
        note_use(stream, memory, memory ? zc_bytes_of(dtype, count) : 0, Use::WRITE, what);
    }
};

} // namespace

#define WRAP(name, ...)                      \
    extern "C" decltype(name) __real_##name; \
    extern "C" auto __wrap_##name(__VA_ARGS__)

WRAP(zc_cuda_convert, zc_cuda_lane lane, void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype,
     size_t count) {
    Call call(__func__);
    Uses uses = {lane.stream, "a conversion"};
    uses.read(in, count, in_dtype);
    uses.write(out, count, out_dtype);
    return __real_zc_cuda_convert(lane, out, out_dtype, in, in_dtype, count);
}

WRAP(zc_cuda_take_columns, zc_cuda_lane lane, const zc_columns_job *job) {
    Call call(__func__);
    Uses uses = {lane.stream, "the copy of a piece"};
    uses.read(job->in, job->in_count, job->in_dtype);
    uses.write(job->out, job->rows * job->width, job->out_dtype);
    return __real_zc_cuda_take_columns(lane, job);
}

WRAP(zc_cuda_sum, zc_cuda_lane lane, const zc_sum_job *job) {
    Call call(__func__);
    Uses uses = {lane.stream, "a sum"};
    for (size_t i = 0; i < job->source_count; i++)
        uses.read(job->sources[i], job->count, job->source_dtype);
    uses.write(job->out, job->count, job->out_dtype);
    uses.write(job->squares, sizeof *job->squares);
    return __real_zc_cuda_sum(lane, job);
}

WRAP(zc_cuda_update, zc_cuda_lane lane, const zc_update_job *job) {
    Call call(__func__);
    Uses uses = {lane.stream, "an update"};
    uses.read(job->verdict, sizeof *job->verdict);
    for (const zc_update_span *span = job->spans; span < job->spans + job->span_count; span++) {
        uses.read(span->grad, span->count, job->grad_dtype);
        uses.write(job->kind == ZC_RULE_BLEND ? span->grad : nullptr, span->count, job->grad_dtype);
        uses.write(span->master, span->count, job->master_dtype);
        for (size_t i = 0; i < 2; i++)
            uses.write(span->state[i], span->count, job->state_dtypes[i]);
        uses.write(span->weights, span->count, job->weight_dtype);
        uses.write(span->squares, 2 * sizeof *span->squares);
    }
    return __real_zc_cuda_update(lane, job);
}

WRAP(zc_cuda_encode, zc_cuda_lane lane, const zc_encode_job *job) {
    Call call(__func__);
    Uses uses = {lane.stream, "an encoding"};
    uses.read(job->in, job->count, job->dtype);
    uses.write(job->wire, zc_codec_bytes(job->codec, job->count));
    uses.write(job->residual, job->count, ZC_F32);
    return __real_zc_cuda_encode(lane, job);
}

WRAP(zc_cuda_decode, zc_cuda_lane lane, const zc_decode_job *job) {
    Call call(__func__);
    Uses uses = {lane.stream, "a decoding"};
    uses.read(job->wire, job->sources * zc_codec_bytes(job->codec, job->count));
    uses.write(job->out, job->count, job->dtype);
    return __real_zc_cuda_decode(lane, job);
}

WRAP(zc_cuda_collect, zc_cuda_lane lane, const zc_collect_job *job) {
    Call call(__func__);
    Uses uses = {lane.stream, "the sum of squares"};
    uses.write(job->parts, job->count * sizeof *job->parts);
    uses.write(job->out, sizeof *job->out);
    return __real_zc_cuda_collect(lane, job);
}

WRAP(zc_cuda_judge, zc_cuda_lane lane, const zc_judge_job *job) {
    Call call(__func__);
    Uses uses = {lane.stream, "the verdict"};
    uses.read(job->squares, sizeof *job->squares);
    uses.write(job->out, sizeof *job->out);
    return __real_zc_cuda_judge(lane, job);
}

WRAP(zc_cuda_copy_matrix, zc_cuda_lane lane, const zc_matrix_job *job) {
    Call call(__func__);
    Uses uses = {lane.stream, "the copy of a matrix"};
    uses.read(job->squares, sizeof *job->squares);
    uses.read(job->in, (job->rows - 1) * job->in_stride + job->columns, job->in_dtype);
    uses.write(job->out, (job->rows - 1) * job->out_stride + job->columns, job->out_dtype);
    return __real_zc_cuda_copy_matrix(lane, job);
}

WRAP(launch_toy_gradient, void *stream, const toy_pass *pass, const void *weights, float *grad) {
    Call call(__func__);
    Uses uses = {(cudaStream_t)stream, "the caller's kernel"};
    uses.read(weights, pass->count, pass->dtype);
    uses.write(grad, pass->count, ZC_F32);
    return __real_launch_toy_gradient(stream, pass, weights, grad);
}
