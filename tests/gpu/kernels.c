/* The GPU's kernels behind the table of the CPU's, so that the same comparison with the plain twins applies. */
#include "base/numbers.h"
#include "engine/world/world.h"
#include "tests/gpu/checks.h"
#include "tests/support/kernel_twins.h"
#include "tests/support/muon_twin.h"

enum { SLOT_BYTES = 2 * ZC_LARGEST_CACHED, SLOTS = 8 };

static zc_device *gpu;
static zc_stream *stream;
static char *slots;
static struct {
    void *host;
    size_t bytes;
} lent[SLOTS];
static size_t lent_count;

static void *lend(const void *host, zc_dtype dtype, size_t begin, size_t end) {
    if (!host)
        return NULL;
    lent[lent_count].host = zc_element(host, dtype, begin);
    lent[lent_count].bytes = zc_bytes_of(dtype, end - begin);
    char *slot = slots + lent_count * SLOT_BYTES;
    gpu->convert(gpu, stream, slot, ZC_U8, lent[lent_count].host, ZC_U8, lent[lent_count].bytes);
    lent_count++;
    return slot;
}

static void take_back(void) {
    for (size_t i = 0; i < lent_count; i++)
        gpu->convert(gpu, stream, lent[i].host, ZC_U8, slots + i * SLOT_BYTES, ZC_U8, lent[i].bytes);
    lent_count = 0;
    zc_stream_drain(stream);
}

/* Now and then the first element goes alone, so that the rest is not aligned. */
static void convert(void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype, size_t count) {
    static size_t calls;
    void *to = lend(out, out_dtype, 0, count), *from = lend(in, in_dtype, 0, count);
    size_t first = ++calls % 4 == 0;
    gpu->convert(gpu, stream, to, out_dtype, from, in_dtype, first);
    gpu->convert(gpu, stream, zc_element(to, out_dtype, first), out_dtype, zc_element(from, in_dtype, first), in_dtype,
                 count - first);
    take_back();
}

static void sum(const zc_sum_job *job, size_t begin, size_t end, zc_exact_sum *squares) {
    const void *sources[SLOTS];
    for (size_t i = 0; i < job->source_count; i++)
        sources[i] = lend(job->sources[i], job->source_dtype, begin, end);
    zc_sum_job there = *job;
    there.sources = sources;
    there.out = lend(job->out, job->out_dtype, begin, end);
    there.count = end - begin;
    there.squares = lend(squares, ZC_I64, 0, ZC_EXACT_WORDS);
    gpu->sum(gpu, stream, &there);
    take_back();
}

static void update(const zc_update_job *job, const zc_update_span *span, size_t begin, size_t end,
                   zc_exact_sum squares[2]) {
    zc_update_span there = *span;
    there.master = lend(span->master, job->master_dtype, begin, end);
    there.grad = lend(span->grad, job->grad_dtype, begin, end);
    there.weights = lend(span->weights, job->weight_dtype, begin, end);
    for (size_t i = 0; i < 2; i++)
        there.state[i] = lend(span->state[i], job->state_dtypes[i], begin, end);
    there.squares = lend(squares, ZC_I64, 0, (size_t)2 * ZC_EXACT_WORDS);
    there.count = end - begin;
    there.first += begin;
    zc_update_job its = *job;
    its.spans = &there;
    its.span_count = 1;
    gpu->update(gpu, stream, &its);
    take_back();
}

/* More than the staging buffer and a grid hold at once, in more spans than a launch takes. */
static void check_large_work(void) {
    enum { SPANS = 70, SPAN = 120 * ZC_BLOCK, COUNT = SPANS * SPAN };
    static float values[COUNT], back[COUNT];
    void *narrow, *wide;
    OK(gpu->reserve(gpu, COUNT * sizeof(uint16_t), &narrow));
    OK(gpu->reserve(gpu, sizeof values, &wide));
    zc_exact_sum expected = {{0}}, *squares = (zc_exact_sum *)slots;
    zc_totals *totals = (zc_totals *)(squares + 2);
    struct {
        zc_totals totals;
        zc_verdict verdict;
    } found;
    for (size_t i = 0; i < COUNT; i++)
        values[i] = (float)(zc_mix(0, i) % 256);
    for (size_t i = 0; i < COUNT; i += ZC_BLOCK)
        zc_exact_add(&expected, zc_block_squares(values + i));
    zc_update_span spans[SPANS];
    for (size_t i = 0; i < SPANS; i++)
        spans[i] = (zc_update_span){zc_element(wide, ZC_F32, i * SPAN), zc_element(narrow, ZC_BF16, i * SPAN),
                                    .count = SPAN, .rule = {.grad_scale = 1, .step = (float)(i >> 1)}};
    gpu->convert(gpu, stream, narrow, ZC_BF16, values, ZC_F32, COUNT);
    gpu->zero(gpu, stream, squares, 2 * sizeof *squares);
    gpu->sum(gpu, stream, &(zc_sum_job){wide, ZC_F32, ZC_BF16, (const void *[]){narrow}, 1, COUNT, false, squares + 1});
    gpu->collect(gpu, stream, &(zc_collect_job){totals, squares, 2, {1, 2, 3, 4}});
    zc_judge_job judge = {(zc_verdict *)(totals + 1), &totals->squares, 3, 0.5};
    gpu->judge(gpu, stream, &judge);
    gpu->convert(gpu, stream, &found, ZC_U8, totals, ZC_U8, sizeof found);
    gpu->update(gpu, stream, &(zc_update_job){ZC_RULE_SGD, ZC_BF16, ZC_F32, spans, SPANS});
    gpu->convert(gpu, stream, back, ZC_F32, wide, ZC_F32, COUNT);
    zc_stream_drain(stream);
    judge.squares = &expected;
    EXPECT(memcmp(&found.totals.squares, &expected, sizeof expected) == 0 && found.totals.loss[3] == 4);
    EXPECT(found.verdict.norm == zc_judge(&judge).norm && found.verdict.grad_scale == zc_judge(&judge).grad_scale);
    for (size_t i = 0; i < COUNT; i++)
        EXPECT(back[i] == values[i] * (1 - spans[i / SPAN].rule.step));
    gpu->release(gpu, narrow, 0);
    gpu->release(gpu, wide, 0);
}

/* Against the CPU's. The input ends within the third row. */
static void check_columns(zc_device *cpu, zc_dtype out_dtype, zc_dtype in_dtype) {
    enum { ROWS = 4, WIDTH = 2 * ZC_BLOCK, STRIDE = 3 * ZC_BLOCK, COUNT = 2 * STRIDE + ZC_BLOCK + 7 };
    static float in[COUNT], out[2][ROWS * WIDTH];
    memset(out, 1, sizeof out);
    for (size_t i = 0; i < COUNT; i++)
        zc_store(in, in_dtype, i, (float)(zc_mix(1, i) % 2001) / 77);
    zc_columns_job job = {out[0], in, out_dtype, in_dtype, ROWS, WIDTH, STRIDE, COUNT};
    cpu->take_columns(cpu, NULL, &job);
    job.out = lend(out[1], ZC_U8, 0, sizeof out[1]);
    job.in = lend(in, in_dtype, 0, COUNT);
    gpu->take_columns(gpu, stream, &job);
    take_back();
    EXPECT(zc_load(out[0], out_dtype, WIDTH + 1) > 0 && zc_load(out[0], out_dtype, ROWS * WIDTH - 1) == 0);
    EXPECT(memcmp((const char *)out[0], (const char *)out[1], sizeof out[0]) == 0);
}

/* Against the CPU's, with a block of zeros and one with an Inf. */
static void check_codec(zc_device *cpu, zc_codec codec, zc_dtype dtype) {
    enum { COUNT = 22 * ZC_BLOCK };
    static struct {
        float in[COUNT], residual[COUNT], out[COUNT / 2];
        _Alignas(4) uint8_t wire[3 * COUNT];
    } sides[2];
    memset(sides, 0, sizeof sides);
    for (size_t i = ZC_BLOCK; i < COUNT; i++) {
        zc_store(sides[0].in, dtype, i, i == 300 ? INFINITY : (float)(zc_mix(1, i) % 2001) / 77 - 13);
        sides[0].residual[i] = sides[0].out[i / 2] = (float)(zc_mix(2, i) % 64) / 8;
    }
    sides[1] = sides[0];
    cpu->encode(cpu, NULL,
                &(zc_encode_job){codec, sides[0].wire, sides[0].in, dtype, COUNT, sides[0].residual, 4, 0.75F});
    cpu->decode(cpu, NULL, &(zc_decode_job){codec, sides[0].wire, sides[0].out, ZC_F32, COUNT / 2, 2, true});
    __typeof__(sides[0]) *there = lend(&sides[1], ZC_U8, 0, sizeof sides[1]);
    gpu->encode(gpu, stream, &(zc_encode_job){codec, there->wire, there->in, dtype, COUNT, there->residual, 4, 0.75F});
    gpu->decode(gpu, stream, &(zc_decode_job){codec, there->wire, there->out, ZC_F32, COUNT / 2, 2, true});
    take_back();
    EXPECT(!isfinite(sides[0].out[300]));
    /* Processors differ in the NaNs that they make. */
    for (size_t i = 0; i < COUNT; i++)
        sides[i % 2].out[i / 2] = isnan(sides[i % 2].out[i / 2]) ? -1 : sides[i % 2].out[i / 2];
    EXPECT(memcmp((const char *)&sides[0], (const char *)&sides[1], sizeof sides[0]) == 0);
}

/* There and back, against the CPU's. It ends within a block. */
static void check_codes(zc_device *cpu, zc_dtype coded, zc_dtype dtype) {
    enum { ROOM = 11 * ZC_BLOCK, COUNT = ROOM - 5 };
    static struct { float in[ROOM], codes[ROOM], out[ROOM]; } sides[2];
    memset(sides, 0, sizeof sides);
    for (size_t i = ZC_BLOCK; i < ROOM; i++)
        zc_store(sides[0].in, dtype, i, ldexpf((float)(zc_mix(1, i) % 2001) - 1000, -(int)(zc_mix(2, i) % 40)));
    sides[1] = sides[0];
    cpu->convert(cpu, NULL, sides[0].codes, coded, sides[0].in, dtype, COUNT);
    cpu->convert(cpu, NULL, sides[0].out, dtype, sides[0].codes, coded, COUNT);
    __typeof__(sides[0]) *there = lend(&sides[1], ZC_U8, 0, sizeof sides[1]);
    gpu->convert(gpu, stream, there->codes, coded, there->in, dtype, COUNT);
    gpu->convert(gpu, stream, there->out, dtype, there->codes, coded, COUNT);
    take_back();
    EXPECT(memcmp((const char *)&sides[0], (const char *)&sides[1], sizeof sides[0]) == 0);
}

/* Against the CPU's, with rows that are longer than a thread block takes at once. */
static void check_matrix_copy(zc_device *cpu, zc_dtype out_dtype, zc_dtype in_dtype) {
    enum { ROWS = 3, COLUMNS = 2100, STRIDE = COLUMNS + 7 };
    static struct {
        float in[ROWS * STRIDE], out[ROWS * STRIDE];
        zc_exact_sum squares;
    } sides[2];
    memset(sides, 0, sizeof sides);
    for (size_t i = 0; i < (size_t)ROWS * STRIDE; i++)
        zc_store(sides[0].in, in_dtype, i, (float)(zc_mix(1, i) % 2001) / 77);
    zc_exact_add(&sides[0].squares, 7);
    sides[1] = sides[0];
    __typeof__(sides[0]) *there = lend(&sides[1], ZC_U8, 0, sizeof sides[1]);
    cpu->copy_matrix(cpu, NULL,
                     &(zc_matrix_job){sides[0].out, sides[0].in, out_dtype, in_dtype, ROWS, COLUMNS, STRIDE - 3, STRIDE,
                                      &sides[0].squares, 1, 3});
    gpu->copy_matrix(gpu, stream,
                     &(zc_matrix_job){there->out, there->in, out_dtype, in_dtype, ROWS, COLUMNS, STRIDE - 3, STRIDE,
                                      &there->squares, 1, 3});
    take_back();
    EXPECT(memcmp((const char *)&sides[0], (const char *)&sides[1], sizeof sides[0]) == 0);
}

void check_kernels(test_rank *me) {
    gpu = me->world->device;
    stream = me->world->streams.collectives;
    OK(gpu->reserve(gpu, (size_t)SLOTS * SLOT_BYTES, (void **)&slots));
    const char *culprit = kernel_that_differs(&(zc_kernels){"cuda", convert, sum, update});
    if (culprit)
        fail_rank(__FILE__, __LINE__, "a kernel differs from its plain twin", culprit);
    check_large_work();
    for (zc_dtype dtype = ZC_F32; dtype <= ZC_F16; dtype++)
        for (zc_codec_kind kind = ZC_EIGHT_BITS; kind <= ZC_TOP_K; kind++)
            check_codec(me->world->cpu, (zc_codec){kind, 1 + 12 * (int)dtype}, dtype);
    for (int types = 0; types < 9; types++)
        check_columns(me->world->cpu, (zc_dtype)(types / 3), (zc_dtype)(types % 3));
    for (int types = 0; types < 9; types++)
        check_matrix_copy(me->world->cpu, (zc_dtype)(types / 3), (zc_dtype)(types % 3));
    for (int types = 0; types < 6; types++)
        check_codes(me->world->cpu, types / 3 ? ZC_SIGNED_CODES : ZC_POSITIVE_CODES, (zc_dtype)(types % 3));
    const char *flaw = flaw_in_orthogonalisation(gpu, stream);
    if (flaw)
        fail_rank(__FILE__, __LINE__, "Muon's iteration differs from its plain twin", flaw);
    gpu->release(gpu, slots, 0);
}
