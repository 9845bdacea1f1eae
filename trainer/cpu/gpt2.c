/* GPT-2 on the CPU. */
#include <stdlib.h>

#include "base/numbers.h"
#include "trainer/cpu/attention.h"
#include "trainer/cpu/net.h"
#include "trainer/cpu/rows.h"

static size_t rows_in(zc_span span) {
    return span.batch * (span.end - span.first);
}

static zc_status widen(zc_cpu_net *net, int tensor, size_t first, size_t count, float *out) {
    const void *weights;
    ZC_TRY(zc_weights(net->engine, tensor, &weights));
    net->kernels->convert(out, ZC_F32, zc_element(weights, net->dtype, first), net->dtype, count);
    return ZC_OK;
}

/* Leaves the norm's output in narrow[0], and its gain in vectors[0]. */
static zc_status apply_gain(zc_cpu_net *net, int half, size_t rows) {
    ZC_TRY(widen(net, zc_half_tensor(half, ZC_NORM_GAIN), 0, net->width, net->vectors[0]));
    ZC_TRY(widen(net, zc_half_tensor(half, ZC_NORM_BIAS), 0, net->width, net->vectors[1]));
    zc_rows_affine(net->narrow[0], net->saved[half].unit, net->vectors[0], net->vectors[1], rows, net->width);
    return ZC_OK;
}

/* Acquires the half's unit, and runs its norm and first matrix. */
static zc_status enter_half(zc_cpu_net *net, int half, size_t rows, float *out) {
    zc_linear in;
    zc_rows_normalize(net->saved[half].unit, net->saved[half].scales, net->residual, rows, net->width);
    ZC_TRY(zc_acquire(net->engine, zc_half_unit(half), NULL));
    ZC_TRY(apply_gain(net, half, rows));
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_IN_MATRIX, rows, &in));
    return zc_linear_forward(net->products, &in, net->narrow[0], out);
}

static zc_status forward_half(zc_cpu_net *net, int half, zc_span span) {
    const zc_saved *kept = &net->saved[half];
    size_t rows = rows_in(span), width = net->width, hidden_width = (half % 2 ? 4 : 3) * width;
    float *hidden = kept->hidden + span.first * hidden_width;
    ZC_TRY(enter_half(net, half, rows, hidden));
    ZC_TRY(widen(net, zc_half_tensor(half, ZC_IN_BIAS), 0, hidden_width, net->vectors[0]));
    if (half % 2) {
        zc_rows_gelu(net->broad[0], hidden, net->vectors[0], rows, hidden_width);
    } else {
        zc_rows_add(hidden, hidden, net->vectors[0], NULL, rows, hidden_width);
        ZC_TRY(zc_attention_forward(&net->shape, net->dtype, span, kept->hidden, kept->probabilities, kept->mixed));
    }
    zc_linear out;
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_OUT_MATRIX, rows, &out));
    ZC_TRY(zc_linear_forward(net->products, &out, half % 2 ? net->broad[0] : kept->mixed + span.first * width,
                             net->narrow[0]));
    ZC_TRY(widen(net, zc_half_tensor(half, ZC_OUT_BIAS), 0, width, net->vectors[0]));
    zc_rows_add(net->residual, net->residual, net->vectors[0], net->narrow[0], rows, width);
    return zc_release(net->engine, zc_half_unit(half), NULL);
}

static zc_token token_at(const zc_cpu_net *net, const zc_token *text, size_t sample, size_t position) {
    return text[sample * ((size_t)net->shape.sequence + 1) + position];
}

static zc_status embed(zc_cpu_net *net, const zc_token *text, zc_span span) {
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
static zc_status forward(zc_cpu_net *net, const zc_token *text, zc_span span) {
    ZC_TRY(embed(net, text, span));
    for (int half = 0; half < net->halves; half++)
        ZC_TRY(forward_half(net, half, span));
    return enter_half(net, net->halves, rows_in(span), net->saved[net->halves].hidden);
}

static zc_status predict(zc_gpt2 *gpt2, const zc_token *text, size_t first, size_t end, float *logits) {
    zc_cpu_net *net = (zc_cpu_net *)gpt2;
    ZC_TRY(forward(net, text, (zc_span){1, first, end}));
    memcpy(logits, net->saved[net->halves].hidden + (end - first - 1) * net->vocabulary,
           net->vocabulary * sizeof *logits);
    return zc_release(net->engine, zc_half_unit(net->halves), NULL);
}

/* Turns the logits into their gradient. `losses` may be NULL. */
static double cross_entropy(const zc_cpu_net *net, const zc_token *text, size_t rows, float *losses) {
    size_t length = (size_t)net->shape.sequence;
    float seed = (float)(zc_backward_seed(net->engine) / (double)rows);
    double total = 0;
    for (size_t row = 0; row < rows; row++) {
        float *values = net->saved[net->halves].hidden + row * net->vocabulary;
        zc_token next = token_at(net, text, row / length, row % length + 1);
        zc_row_softmax(values, net->vocabulary, net->vocabulary);
        float loss = -logf(values[next]);
        total += loss;
        if (losses)
            losses[row] = loss;
        values[next] -= 1;
        for (size_t i = 0; i < net->vocabulary; i++)
            values[i] *= seed;
    }
    return total / (double)rows;
}

static zc_status hand_in_sum(zc_cpu_net *net, int tensor, const float *a, const float *b, size_t rows, size_t width) {
    zc_rows_sum(net->vectors[1], a, b, rows, width);
    return zc_grad_put(net->engine, tensor, net->vectors[1], ZC_F32, NULL);
}

/* The product writes straight into the engine's bucket. */
static zc_status hand_in_matrix(zc_cpu_net *net, int tensor, const zc_linear *layer, const float *x) {
    void *grad;
    ZC_TRY(zc_grad_open(net->engine, tensor, &grad, NULL));
    ZC_TRY(zc_linear_weight_grad(net->products, layer, x, grad, net->grad_dtype));
    return zc_grad_commit(net->engine, tensor, NULL);
}

static zc_status start_from(zc_cpu_net *net, zc_pass_kind parts, const zc_linear *layer, const float *dy, float *dx) {
    zc_linear_take_grad(net->products, layer, dy);
    return parts & ZC_BACKWARD_INPUTS ? zc_linear_input_grad(net->products, layer, dx) : ZC_OK;
}

/* The reverse of enter_half. */
static zc_status leave_half(zc_cpu_net *net, int half, size_t rows, zc_pass_kind parts) {
    const zc_saved *kept = &net->saved[half];
    zc_linear in;
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_IN_MATRIX, rows, &in));
    ZC_TRY(start_from(net, parts, &in, kept->d_hidden, kept->d_normed));
    ZC_TRY(apply_gain(net, half, parts & ZC_BACKWARD_WEIGHTS ? rows : 0));
    ZC_TRY(zc_release(net->engine, zc_half_unit(half), NULL));
    if (parts & ZC_BACKWARD_WEIGHTS) {
        ZC_TRY(hand_in_matrix(net, zc_half_tensor(half, ZC_IN_MATRIX), &in, net->narrow[0]));
        ZC_TRY(hand_in_sum(net, zc_half_tensor(half, ZC_NORM_BIAS), kept->d_normed, NULL, rows, net->width));
        ZC_TRY(hand_in_sum(net, zc_half_tensor(half, ZC_NORM_GAIN), kept->d_normed, kept->unit, rows, net->width));
    }
    if (parts & ZC_BACKWARD_INPUTS)
        zc_rows_norm_backward(net->residual, kept->d_normed, kept->unit, kept->scales, net->vectors[0], rows,
                              net->width);
    return ZC_OK;
}

static zc_status backward_half(zc_cpu_net *net, int half, size_t rows, zc_pass_kind parts) {
    const zc_saved *kept = &net->saved[half];
    size_t hidden_width = (half % 2 ? 4 : 3) * net->width;
    zc_linear out;
    ZC_TRY(zc_acquire(net->engine, zc_half_unit(half), NULL));
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_OUT_MATRIX, rows, &out));
    ZC_TRY(start_from(net, parts, &out, net->residual, half % 2 ? kept->d_hidden : net->narrow[1]));
    if (parts & ZC_BACKWARD_INPUTS && half % 2)
        zc_rows_gelu_backward(kept->d_hidden, kept->mixed, kept->hidden, rows, hidden_width);
    else if (parts & ZC_BACKWARD_INPUTS)
        ZC_TRY(zc_attention_backward(&net->shape, net->dtype, net->batch, kept->hidden, kept->probabilities,
                                     net->narrow[1], kept->d_hidden));
    if (parts & ZC_BACKWARD_WEIGHTS) {
        ZC_TRY(hand_in_sum(net, zc_half_tensor(half, ZC_OUT_BIAS), net->residual, NULL, rows, net->width));
        ZC_TRY(hand_in_matrix(net, zc_half_tensor(half, ZC_OUT_MATRIX), &out, kept->mixed));
        ZC_TRY(hand_in_sum(net, zc_half_tensor(half, ZC_IN_BIAS), kept->d_hidden, NULL, rows, hidden_width));
    }
    return leave_half(net, half, rows, parts);
}

static zc_status backward_embedding(zc_cpu_net *net, const zc_token *text, size_t rows) {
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
    zc_cpu_net *net = (zc_cpu_net *)gpt2;
    zc_span span = {net->batch, 0, (size_t)net->shape.sequence};
    size_t rows = rows_in(span);
    ZC_TRY(forward(net, text, span));
    *loss = cross_entropy(net, text, rows, NULL);
    memset(net->residual, 0, rows * net->width * sizeof(float));
    ZC_TRY(leave_half(net, net->halves, rows, ZC_BACKWARD));
    for (int half = net->halves - 1; half >= 0; half--)
        ZC_TRY(backward_half(net, half, rows, ZC_BACKWARD));
    return backward_embedding(net, text, rows);
}

/* The layer goes on from `from`, or from zeros, in the memory that it emits. */
static zc_status emit_residual(zc_cpu_net *net, size_t rows, const zc_activation *from) {
    zc_activation out = {.bytes = rows * net->width * sizeof(float)};
    ZC_TRY(zc_pass_emit(net->engine, &out));
    net->residual = from ? memcpy(out.data, from->data, out.bytes) : memset(out.data, 0, out.bytes);
    return ZC_OK;
}

static zc_status forward_layer(zc_cpu_net *net, const zc_token *text, const zc_pass *pass, zc_span span) {
    int half = pass->layer - 1;
    size_t rows = rows_in(span);
    if (half < net->halves) {
        ZC_TRY(emit_residual(net, rows, pass->inputs));
        return half < 0 ? embed(net, text, span) : forward_half(net, half, span);
    }
    zc_activation losses = {.bytes = rows * sizeof(float)};
    net->residual = pass->inputs->data;
    ZC_TRY(zc_pass_emit(net->engine, &losses));
    ZC_TRY(enter_half(net, half, rows, net->saved[half].hidden));
    cross_entropy(net, text, rows, losses.data);
    return zc_release(net->engine, pass->layer, NULL);
}

static zc_status run_pass(zc_gpt2 *gpt2, const zc_token *text, zc_pass *pass) {
    zc_cpu_net *net = (zc_cpu_net *)gpt2;
    zc_span span = {net->batch, 0, (size_t)net->shape.sequence};
    size_t rows = rows_in(span);
    int half = pass->layer - 1;
    if (half >= 0 && pass->kind == ZC_FORWARD)
        ZC_TRY(zc_pass_keep(net->engine, zc_cpu_net_place(net, half, NULL, &net->saved[half]) * sizeof(float),
                            &pass->kept));
    if (half >= 0)
        zc_cpu_net_place(net, half, pass->kept, &net->saved[half]);
    if (pass->kind == ZC_FORWARD)
        return forward_layer(net, text, pass, span);
    if (half >= 0 && pass->kind & ZC_BACKWARD_INPUTS)
        ZC_TRY(emit_residual(net, rows, pass->output_grads));
    else if (half < net->halves)
        net->residual = pass->output_grads->data;
    if (half < 0)
        return pass->kind & ZC_BACKWARD_WEIGHTS ? backward_embedding(net, text, rows) : ZC_OK;
    if (half < net->halves)
        return backward_half(net, half, rows, pass->kind);
    ZC_TRY(zc_acquire(net->engine, pass->layer, NULL));
    return leave_half(net, half, rows, pass->kind);
}

static zc_status step(zc_gpt2 *gpt2, zc_step_report *report) {
    return zc_step(((zc_cpu_net *)gpt2)->engine, report, NULL);
}

/* Work is done when its call returns. */
static zc_status await_losses(zc_gpt2 *gpt2) {
    (void)gpt2;
    return ZC_OK;
}

zc_status zc_gpt2_new_on_cpu(const zc_shape *shape, zc_gpt2_way way, zc_engine *engine, int threads, zc_gpt2 **gpt2) {
    zc_engine_info info = {.size = sizeof info};
    ZC_TRY(zc_engine_describe(engine, &info));
    zc_cpu_net *net = malloc(sizeof *net);
    if (!net)
        return ZC_NO_MEMORY();
    *net = zc_cpu_net_outline(shape, way, (size_t)info.micro_batch_size);
    net->interface = (zc_gpt2){learn, step, await_losses, predict, zc_cpu_net_destroy, run_pass, await_losses};
    net->engine = engine;
    net->dtype = info.dtype;
    net->grad_dtype = info.grad_dtype;
    net->kernels = zc_kernels_best();
    *gpt2 = &net->interface;
    return zc_cpu_net_reserve(net, &info, threads);
}
