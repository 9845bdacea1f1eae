/* GPT-2 on the CPU. Activations are fp32. */
#include "trainer/gpt2.h"

#include <omp.h>
#include <stdlib.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "cpu/kernels.h"
#include "trainer/cpu/attention.h"
#include "trainer/cpu/products.h"
#include "trainer/cpu/rows.h"

/* What backward needs of half a block. The head has the first two only. */
typedef struct saved {
    float *unit, *scales;
    float *hidden;                /* attention's queries, keys and values, or the MLP's input to GELU */
    float *probabilities, *mixed; /* attention's */
} saved;

typedef struct cpu_net {
    zc_gpt2 interface;
    zc_shape shape;
    zc_engine *engine;
    zc_dtype dtype, grad_dtype;
    zc_products *products;
    const zc_kernels *kernels;
    size_t batch, width, vocabulary;
    int halves;
    void *memory;
    size_t floats;
    float *residual;   /* [rows, width]; in backward, its gradient */
    float *narrow[2];  /* [rows, width] */
    float *broad[2];   /* [rows, 4 width] */
    float *vectors[2]; /* [4 width] */
    float *logits, *table;
    saved *saved;
} cpu_net;

static float *carve(cpu_net *net, size_t floats) {
    size_t at = net->floats;
    net->floats += zc_round_up(floats, ZC_BLOCK);
    return net->memory ? (float *)net->memory + at : NULL;
}

/* Without memory, it only counts. */
static void lay_out(cpu_net *net) {
    size_t rows = net->batch * (size_t)net->shape.sequence, width = net->width;
    net->floats = 0;
    net->residual = carve(net, rows * width);
    for (int i = 0; i < 2; i++) {
        net->narrow[i] = carve(net, rows * width);
        net->broad[i] = carve(net, rows * 4 * width);
        net->vectors[i] = carve(net, 4 * width);
    }
    net->logits = carve(net, rows * net->vocabulary);
    net->table = carve(net, zc_max(net->vocabulary, (size_t)net->shape.sequence) * width);
    for (int half = 0; half <= net->halves; half++) {
        saved kept = {.unit = carve(net, rows * width)};
        kept.scales = carve(net, rows);
        if (half < net->halves)
            kept.hidden = carve(net, rows * (half % 2 ? 4 : 3) * width);
        if (half < net->halves && half % 2 == 0) {
            kept.probabilities = carve(net, net->batch * zc_attention_saved(&net->shape));
            kept.mixed = carve(net, rows * width);
        }
        if (net->saved)
            net->saved[half] = kept;
    }
}

static cpu_net outline(const zc_shape *shape, size_t batch) {
    cpu_net net = {.shape = *shape,
                   .batch = batch,
                   .width = (size_t)shape->width,
                   .vocabulary = (size_t)shape->vocabulary,
                   .halves = 2 * shape->layers};
    lay_out(&net);
    return net;
}

uint64_t zc_gpt2_bytes_on_cpu(const zc_shape *shape, size_t micro_batch) {
    return outline(shape, micro_batch).floats * sizeof(float);
}

static zc_status equip(cpu_net *net, const zc_engine_info *info, int threads) {
    net->saved = calloc((size_t)net->halves + 1, sizeof *net->saved);
    if (!net->saved)
        return ZC_NO_MEMORY();
    ZC_TRY(zc_pages_reserve(net->floats * sizeof(float), &net->memory));
    lay_out(net);
    omp_set_num_threads(threads);
    size_t broadest = zc_max(4 * net->width, net->vocabulary);
    /* oneDNN's way of sharing out a product, and so its rounding, depends on the thread count. */
    return zc_products_new(
        &(zc_products_options){.dtype = info->dtype,
                               .in_bf16 = info->dtype == ZC_BF16 && zc_cpu_multiplies_bf16(),
                               .threads = info->reproducible ? 1 : threads,
                               .largest_activation = net->batch * (size_t)net->shape.sequence * broadest,
                               .largest_matrix = net->width * broadest},
        &net->products);
}

static void destroy(zc_gpt2 *gpt2) {
    cpu_net *net = (cpu_net *)gpt2;
    zc_products_destroy(&net->products);
    zc_pages_release(net->memory, net->floats * sizeof(float));
    free(net->saved);
    free(net);
}

static size_t rows_in(zc_span span) {
    return span.batch * (span.end - span.first);
}

static zc_status widen(cpu_net *net, int tensor, size_t first, size_t count, float *out) {
    const void *weights;
    ZC_TRY(zc_weights(net->engine, tensor, &weights));
    net->kernels->convert(out, ZC_F32, zc_element(weights, net->dtype, first), net->dtype, count);
    return ZC_OK;
}

/* Leaves the norm's output in narrow[0], and its gain in vectors[0]. */
static zc_status apply_gain(cpu_net *net, int half, size_t rows) {
    ZC_TRY(widen(net, zc_half_tensor(half, ZC_NORM_GAIN), 0, net->width, net->vectors[0]));
    ZC_TRY(widen(net, zc_half_tensor(half, ZC_NORM_BIAS), 0, net->width, net->vectors[1]));
    zc_rows_affine(net->narrow[0], net->saved[half].unit, net->vectors[0], net->vectors[1], rows, net->width);
    return ZC_OK;
}

/* Acquires the half's unit, and runs its norm and first matrix. */
static zc_status enter_half(cpu_net *net, int half, size_t rows, float *out) {
    zc_linear in;
    zc_rows_normalize(net->saved[half].unit, net->saved[half].scales, net->residual, rows, net->width);
    ZC_TRY(zc_acquire(net->engine, zc_half_unit(half), NULL));
    ZC_TRY(apply_gain(net, half, rows));
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_IN_MATRIX, rows, &in));
    return zc_linear_forward(net->products, &in, net->narrow[0], out);
}

static zc_status forward_half(cpu_net *net, int half, zc_span span) {
    const saved *kept = &net->saved[half];
    size_t rows = rows_in(span), width = net->width, hidden_width = (half % 2 ? 4 : 3) * width;
    float *hidden = kept->hidden + span.first * hidden_width;
    ZC_TRY(enter_half(net, half, rows, hidden));
    ZC_TRY(widen(net, zc_half_tensor(half, ZC_IN_BIAS), 0, hidden_width, net->vectors[0]));
    if (half % 2) {
        zc_rows_gelu(net->broad[0], hidden, net->vectors[0], rows, hidden_width);
    } else {
        zc_rows_add(hidden, hidden, net->vectors[0], NULL, rows, hidden_width);
        ZC_TRY(zc_attention_forward(&net->shape, span, kept->hidden, kept->probabilities, kept->mixed));
    }
    zc_linear out;
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_OUT_MATRIX, rows, &out));
    ZC_TRY(zc_linear_forward(net->products, &out, half % 2 ? net->broad[0] : kept->mixed + span.first * width,
                             net->narrow[0]));
    ZC_TRY(widen(net, zc_half_tensor(half, ZC_OUT_BIAS), 0, width, net->vectors[0]));
    zc_rows_add(net->residual, net->residual, net->vectors[0], net->narrow[0], rows, width);
    return zc_release(net->engine, zc_half_unit(half), NULL);
}

static zc_token token_at(const cpu_net *net, const zc_token *text, size_t sample, size_t position) {
    return text[sample * ((size_t)net->shape.sequence + 1) + position];
}

static zc_status embed(cpu_net *net, const zc_token *text, zc_span span) {
    size_t width = net->width;
    float *row = net->residual;
    ZC_TRY(zc_acquire(net->engine, 0, NULL));
    for (size_t sample = 0; sample < span.batch; sample++) {
        for (size_t position = span.first; position < span.end; position++, row += width) {
            ZC_TRY(widen(net, ZC_TOKEN_TABLE, token_at(net, text, sample, position) * width, width, row));
            ZC_TRY(widen(net, ZC_POSITION_TABLE, position * width, width, net->vectors[0]));
            for (size_t i = 0; i < width; i++)
                row[i] += net->vectors[0][i];
        }
    }
    return zc_release(net->engine, 0, NULL);
}

/* Leaves the head's unit acquired. */
static zc_status forward(cpu_net *net, const zc_token *text, zc_span span) {
    ZC_TRY(embed(net, text, span));
    for (int half = 0; half < net->halves; half++)
        ZC_TRY(forward_half(net, half, span));
    return enter_half(net, net->halves, rows_in(span), net->logits);
}

static zc_status predict(zc_gpt2 *gpt2, const zc_token *text, size_t first, size_t end, float *logits) {
    cpu_net *net = (cpu_net *)gpt2;
    ZC_TRY(forward(net, text, (zc_span){1, first, end}));
    memcpy(logits, net->logits + (end - first - 1) * net->vocabulary, net->vocabulary * sizeof *logits);
    return zc_release(net->engine, zc_half_unit(net->halves), NULL);
}

/* Turns the logits into their gradient. */
static double cross_entropy(const cpu_net *net, const zc_token *text, size_t rows) {
    size_t length = (size_t)net->shape.sequence;
    float seed = (float)(zc_backward_seed(net->engine) / (double)rows);
    double total = 0;
    for (size_t row = 0; row < rows; row++) {
        float *values = net->logits + row * net->vocabulary;
        zc_token next = token_at(net, text, row / length, row % length + 1);
        zc_row_softmax(values, net->vocabulary, net->vocabulary);
        total -= logf(values[next]);
        values[next] -= 1;
        for (size_t i = 0; i < net->vocabulary; i++)
            values[i] *= seed;
    }
    return total / (double)rows;
}

static zc_status hand_in_sum(cpu_net *net, int tensor, const float *a, const float *b, size_t rows, size_t width) {
    zc_rows_sum(net->vectors[1], a, b, rows, width);
    return zc_grad_put(net->engine, tensor, net->vectors[1], ZC_F32, NULL);
}

/* The product writes straight into the engine's bucket. */
static zc_status hand_in_matrix(cpu_net *net, int tensor, const zc_linear *layer, const float *x) {
    void *grad;
    ZC_TRY(zc_grad_open(net->engine, tensor, &grad, NULL));
    ZC_TRY(zc_linear_weight_grad(net->products, layer, x, grad, net->grad_dtype));
    return zc_grad_commit(net->engine, tensor, NULL);
}

/* The reverse of enter_half. */
static zc_status leave_half(cpu_net *net, int half, size_t rows, const float *d_out) {
    const saved *kept = &net->saved[half];
    float *d_normed = net->narrow[1];
    zc_linear in;
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_IN_MATRIX, rows, &in));
    ZC_TRY(zc_linear_input_grad(net->products, &in, d_out, d_normed));
    ZC_TRY(apply_gain(net, half, rows));
    ZC_TRY(zc_release(net->engine, zc_half_unit(half), NULL));
    ZC_TRY(hand_in_matrix(net, zc_half_tensor(half, ZC_IN_MATRIX), &in, net->narrow[0]));
    ZC_TRY(hand_in_sum(net, zc_half_tensor(half, ZC_NORM_BIAS), d_normed, NULL, rows, net->width));
    ZC_TRY(hand_in_sum(net, zc_half_tensor(half, ZC_NORM_GAIN), d_normed, kept->unit, rows, net->width));
    zc_rows_norm_backward(net->residual, d_normed, kept->unit, kept->scales, net->vectors[0], rows, net->width);
    return ZC_OK;
}

static zc_status backward_half(cpu_net *net, int half, size_t rows) {
    const saved *kept = &net->saved[half];
    size_t hidden_width = (half % 2 ? 4 : 3) * net->width;
    float *d_hidden = net->broad[1];
    zc_linear out;
    ZC_TRY(zc_acquire(net->engine, zc_half_unit(half), NULL));
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_OUT_MATRIX, rows, &out));
    ZC_TRY(zc_linear_input_grad(net->products, &out, net->residual, half % 2 ? d_hidden : net->narrow[1]));
    if (half % 2)
        zc_rows_gelu_backward(d_hidden, net->broad[0], kept->hidden, rows, hidden_width);
    else
        ZC_TRY(zc_attention_backward(&net->shape, net->batch, kept->hidden, kept->probabilities, net->narrow[1],
                                     d_hidden));
    ZC_TRY(hand_in_sum(net, zc_half_tensor(half, ZC_OUT_BIAS), net->residual, NULL, rows, net->width));
    ZC_TRY(hand_in_matrix(net, zc_half_tensor(half, ZC_OUT_MATRIX), &out, half % 2 ? net->broad[0] : kept->mixed));
    ZC_TRY(hand_in_sum(net, zc_half_tensor(half, ZC_IN_BIAS), d_hidden, NULL, rows, hidden_width));
    return leave_half(net, half, rows, d_hidden);
}

static zc_status backward_embedding(cpu_net *net, const zc_token *text, size_t rows) {
    size_t width = net->width, length = (size_t)net->shape.sequence;
    zc_rows_sum(net->table, net->residual, NULL, net->batch, length * width);
    ZC_TRY(zc_grad_put(net->engine, ZC_POSITION_TABLE, net->table, ZC_F32, NULL));
    memset(net->table, 0, net->vocabulary * width * sizeof(float));
    for (size_t row = 0; row < rows; row++) {
        float *sum = net->table + token_at(net, text, row / length, row % length) * width;
        for (size_t i = 0; i < width; i++)
            sum[i] += net->residual[row * width + i];
    }
    return zc_grad_put(net->engine, ZC_TOKEN_TABLE, net->table, ZC_F32, NULL);
}

static zc_status learn(zc_gpt2 *gpt2, const zc_token *text, double *loss) {
    cpu_net *net = (cpu_net *)gpt2;
    zc_span span = {net->batch, 0, (size_t)net->shape.sequence};
    size_t rows = rows_in(span);
    ZC_TRY(forward(net, text, span));
    *loss = cross_entropy(net, text, rows);
    memset(net->residual, 0, rows * net->width * sizeof(float));
    ZC_TRY(leave_half(net, net->halves, rows, net->logits));
    for (int half = net->halves - 1; half >= 0; half--)
        ZC_TRY(backward_half(net, half, rows));
    return backward_embedding(net, text, rows);
}

static zc_status step(zc_gpt2 *gpt2, zc_step_report *report) {
    return zc_step(((cpu_net *)gpt2)->engine, report, NULL);
}

/* A loss is known when its pass returns. */
static zc_status settle(zc_gpt2 *gpt2) {
    (void)gpt2;
    return ZC_OK;
}

zc_status zc_gpt2_new_on_cpu(const zc_shape *shape, zc_engine *engine, int threads, zc_gpt2 **gpt2) {
    zc_engine_info info = {.size = sizeof info};
    ZC_TRY(zc_engine_describe(engine, &info));
    cpu_net *net = malloc(sizeof *net);
    if (!net)
        return ZC_NO_MEMORY();
    *net = outline(shape, (size_t)info.micro_batch_size);
    net->interface = (zc_gpt2){learn, step, settle, predict, destroy};
    net->engine = engine;
    net->dtype = info.dtype;
    net->grad_dtype = info.grad_dtype;
    net->kernels = zc_kernels_best();
    *gpt2 = &net->interface;
    return equip(net, &info, threads);
}
