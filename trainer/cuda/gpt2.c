/* The host only queues: within a step it never waits for the GPU, unless it gets ZC_NET_SLOTS micro-batches ahead. */
#include <stdlib.h>

#include "base/dtype.h"
#include "trainer/cuda/net.h"

static zc_grid grid_of(const zc_net *net, size_t batch, size_t width) {
    return (zc_grid){net->stream, net->dtype, batch * (size_t)net->shape.sequence, width};
}

static zc_status weights_of(const zc_net *net, int half, int role, const void **weights) {
    return zc_weights(net->engine, zc_half_tensor(half, role), weights);
}

static zc_attention attention_of(const zc_net *net, const zc_kept *kept) {
    return (zc_attention){(size_t)net->shape.sequence,
                          (size_t)net->shape.heads,
                          kept->hidden,
                          kept->inner,
                          kept->log_sums,
                          net->d_narrow,
                          net->d_broad,
                          net->dots};
}

/* Acquires the half's unit, adds the last half's result to the residual stream, and takes its norm. */
static zc_status enter_half(zc_net *net, int half, zc_grid grid, zc_linear *in) {
    const zc_kept *kept = &net->kept[half];
    const void *gain, *bias;
    ZC_TRY(zc_acquire(net->engine, zc_half_unit(half), net->stream));
    ZC_TRY(weights_of(net, half, ZC_NORM_GAIN, &gain));
    ZC_TRY(weights_of(net, half, ZC_NORM_BIAS, &bias));
    CUDA_TRY(zc_launch_norm(grid, kept->normed, kept->moments, kept->x, half ? kept[-1].x : NULL,
                            half ? net->delta : NULL, gain, bias));
    return zc_gpt2_linear(&net->shape, net->engine, half, ZC_IN_MATRIX, grid.rows, in);
}

static zc_status forward_half(zc_net *net, int half, zc_grid grid) {
    const zc_kept *kept = &net->kept[half];
    const void *bias;
    zc_linear layer;
    ZC_TRY(enter_half(net, half, grid, &layer));
    ZC_TRY(weights_of(net, half, ZC_IN_BIAS, &bias));
    ZC_TRY(zc_lt_forward(net->lt, &layer, kept->normed, bias, half % 2 ? kept->hidden : NULL,
                         half % 2 ? kept->inner : kept->hidden));
    zc_attention attention = attention_of(net, kept);
    if (half % 2 == 0)
        CUDA_TRY(zc_launch_attention(grid, &attention, false));
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_OUT_MATRIX, grid.rows, &layer));
    ZC_TRY(weights_of(net, half, ZC_OUT_BIAS, &bias));
    ZC_TRY(zc_lt_forward(net->lt, &layer, kept->inner, bias, NULL, net->delta));
    return zc_release(net->engine, zc_half_unit(half), net->stream);
}

/* Leaves the head's unit acquired. */
static zc_status forward(zc_net *net, const zc_slot *slot, zc_grid grid) {
    const void *tokens, *positions;
    CUDA_TRY(cudaMemcpyAsync(net->rows, slot->rows, grid.rows * sizeof(zc_row), cudaMemcpyDefault, net->stream));
    ZC_TRY(zc_acquire(net->engine, 0, net->stream));
    ZC_TRY(zc_weights(net->engine, ZC_TOKEN_TABLE, &tokens));
    ZC_TRY(zc_weights(net->engine, ZC_POSITION_TABLE, &positions));
    CUDA_TRY(zc_launch_embed(grid, net->kept[0].x, net->rows, tokens, positions, (size_t)net->shape.sequence));
    ZC_TRY(zc_release(net->engine, 0, net->stream));
    for (int half = 0; half < net->halves; half++)
        ZC_TRY(forward_half(net, half, grid));
    zc_linear head;
    ZC_TRY(enter_half(net, net->halves, grid, &head));
    return zc_lt_forward(net->lt, &head, net->kept[net->halves].normed, NULL, NULL, net->logits);
}

static zc_status hand_in_bias(zc_net *net, int tensor, const void *dy, size_t width) {
    CUDA_TRY(zc_launch_column_sums(grid_of(net, net->batch, width), net->table, net->parts, dy, NULL, NULL));
    return zc_grad_put(net->engine, tensor, net->table, ZC_F32, net->stream);
}

/* The product writes straight into the engine's bucket, if that has the model's type. */
static zc_status hand_in_matrix(zc_net *net, int tensor, const zc_linear *layer, const void *x, const void *dy) {
    bool direct = net->grad_dtype == net->dtype;
    void *grad = net->table;
    if (direct)
        ZC_TRY(zc_grad_open(net->engine, tensor, &grad, net->stream));
    ZC_TRY(zc_lt_weight_grad(net->lt, layer, x, dy, grad));
    return direct ? zc_grad_commit(net->engine, tensor, net->stream)
                  : zc_grad_put(net->engine, tensor, grad, net->dtype, net->stream);
}

/* Back through the first matrix and the norm. It releases the half's unit. */
static zc_status leave_half(zc_net *net, int half, zc_grid grid, const void *dy) {
    const zc_kept *kept = &net->kept[half];
    const void *gain;
    zc_linear in;
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_IN_MATRIX, grid.rows, &in));
    ZC_TRY(weights_of(net, half, ZC_NORM_GAIN, &gain));
    ZC_TRY(zc_lt_input_grad(net->lt, &in, dy, NULL, net->d_narrow));
    CUDA_TRY(zc_launch_norm_backward(grid, net->d_residual, net->d_narrow, kept->x, kept->moments, gain));
    ZC_TRY(zc_release(net->engine, zc_half_unit(half), net->stream));
    ZC_TRY(hand_in_matrix(net, zc_half_tensor(half, ZC_IN_MATRIX), &in, kept->normed, dy));
    CUDA_TRY(zc_launch_column_sums(grid, net->table, net->parts, net->d_narrow, kept->x, kept->moments));
    ZC_TRY(zc_grad_put(net->engine, zc_half_tensor(half, ZC_NORM_BIAS), net->table, ZC_F32, net->stream));
    return zc_grad_put(net->engine, zc_half_tensor(half, ZC_NORM_GAIN), net->table + net->width, ZC_F32, net->stream);
}

static zc_status backward_half(zc_net *net, int half, zc_grid grid) {
    const zc_kept *kept = &net->kept[half];
    zc_linear out;
    ZC_TRY(zc_acquire(net->engine, zc_half_unit(half), net->stream));
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_OUT_MATRIX, grid.rows, &out));
    ZC_TRY(zc_lt_input_grad(net->lt, &out, net->d_residual, half % 2 ? kept->hidden : NULL,
                            half % 2 ? net->d_broad : net->d_narrow));
    zc_attention attention = attention_of(net, kept);
    if (half % 2 == 0)
        CUDA_TRY(zc_launch_attention(grid, &attention, true));
    ZC_TRY(hand_in_bias(net, zc_half_tensor(half, ZC_OUT_BIAS), net->d_residual, net->width));
    ZC_TRY(hand_in_matrix(net, zc_half_tensor(half, ZC_OUT_MATRIX), &out, kept->inner, net->d_residual));
    ZC_TRY(hand_in_bias(net, zc_half_tensor(half, ZC_IN_BIAS), net->d_broad, (half % 2 ? 4 : 3) * net->width));
    return leave_half(net, half, grid, net->d_broad);
}

static zc_status backward_embedding(zc_net *net, zc_grid grid) {
    zc_grid samples = {net->stream, net->dtype, net->batch, (size_t)net->shape.sequence * net->width};
    CUDA_TRY(zc_launch_column_sums(samples, net->table, NULL, net->d_residual, NULL, NULL));
    ZC_TRY(zc_grad_put(net->engine, ZC_POSITION_TABLE, net->table, ZC_F32, net->stream));
    CUDA_TRY(cudaMemsetAsync(net->table, 0, (size_t)net->shape.vocabulary * net->width * sizeof(float), net->stream));
    CUDA_TRY(zc_launch_token_grad(grid, net->table, net->rows, net->d_residual));
    return zc_grad_put(net->engine, ZC_TOKEN_TABLE, net->table, ZC_F32, net->stream);
}

/* If the job fails meanwhile, the engine aborts its collectives, and so this wait ends too. */
static zc_status empty_slot(const zc_net *net, zc_slot *slot) {
    if (!slot->loss)
        return ZC_OK;
    CUDA_TRY(cudaEventSynchronize(slot->done));
    size_t rows = net->batch * (size_t)net->shape.sequence;
    double total = 0;
    for (size_t row = 0; row < rows; row++)
        total += slot->losses[row];
    *slot->loss = total / (double)rows;
    slot->loss = NULL;
    return ZC_OK;
}

static zc_status settle(zc_gpt2 *gpt2) {
    zc_net *net = (zc_net *)gpt2;
    for (size_t i = 0; i < ZC_NET_SLOTS; i++)
        ZC_TRY(empty_slot(net, &net->slots[i]));
    return ZC_OK;
}

static void describe_rows(const zc_net *net, const zc_token *text, zc_row *rows, size_t count) {
    memset(net->first_rows, -1, (size_t)net->shape.vocabulary * sizeof *net->first_rows);
    for (size_t row = count; row-- > 0;) {
        const zc_token *pair = text + row + row / (size_t)net->shape.sequence;
        rows[row] = (zc_row){pair[0], pair[1], .next_of_token = net->first_rows[pair[0]]};
        net->first_rows[pair[0]] = (int32_t)row;
    }
    for (size_t row = 0; row < count; row++)
        rows[row].first_of_token = net->first_rows[rows[row].token];
}

static zc_status learn(zc_gpt2 *gpt2, const zc_token *text, double *loss) {
    zc_net *net = (zc_net *)gpt2;
    zc_grid grid = grid_of(net, net->batch, net->width);
    zc_slot *slot = &net->slots[net->micro_batches++ % ZC_NET_SLOTS];
    ZC_TRY(empty_slot(net, slot));
    describe_rows(net, text, slot->rows, grid.rows);
    ZC_TRY(forward(net, slot, grid));
    CUDA_TRY(zc_launch_loss(grid_of(net, net->batch, (size_t)net->shape.vocabulary), net->losses, net->logits,
                            net->rows, (float)(zc_backward_seed(net->engine) / (double)grid.rows)));
    CUDA_TRY(cudaMemcpyAsync(slot->losses, net->losses, grid.rows * sizeof(float), cudaMemcpyDefault, net->stream));
    CUDA_TRY(cudaEventRecord(slot->done, net->stream));
    slot->loss = loss;
    CUDA_TRY(cudaMemsetAsync(net->d_residual, 0, grid.rows * net->width * zc_dtype_size(net->dtype), net->stream));
    ZC_TRY(leave_half(net, net->halves, grid, net->logits));
    for (int half = net->halves - 1; half >= 0; half--)
        ZC_TRY(backward_half(net, half, grid));
    return backward_embedding(net, grid);
}

static zc_status step(zc_gpt2 *gpt2, zc_step_report *report) {
    return zc_step(((zc_net *)gpt2)->engine, report, ((zc_net *)gpt2)->stream);
}

/* A whole sequence costs a GPU little more than one token does, so nothing is kept between calls. */
static zc_status predict(zc_gpt2 *gpt2, const zc_token *text, size_t first, size_t end, float *logits) {
    (void)first;
    zc_net *net = (zc_net *)gpt2;
    zc_slot *slot = &net->slots[0];
    size_t vocabulary = (size_t)net->shape.vocabulary;
    ZC_TRY(settle(gpt2));
    for (size_t row = 0; row < (size_t)net->shape.sequence; row++)
        slot->rows[row] = (zc_row){.token = row < end ? text[row] : 0};
    ZC_TRY(forward(net, slot, grid_of(net, 1, net->width)));
    ZC_TRY(zc_release(net->engine, zc_half_unit(net->halves), net->stream));
    CUDA_TRY(cudaMemcpyAsync(net->last_logits,
                             zc_element(net->logits, net->dtype, (end - 1) * zc_row_stride(vocabulary)),
                             vocabulary * zc_dtype_size(net->dtype), cudaMemcpyDefault, net->stream));
    CUDA_TRY(cudaEventRecord(slot->done, net->stream));
    CUDA_TRY(cudaEventSynchronize(slot->done));
    for (size_t i = 0; i < vocabulary; i++)
        logits[i] = zc_load(net->last_logits, net->dtype, i);
    return ZC_OK;
}

zc_status zc_gpt2_new_on_cuda(const zc_shape *shape, zc_engine *engine, int device, zc_gpt2 **gpt2) {
    int head = shape->width / shape->heads;
    if (head % 16 || head > ZC_LARGEST_HEAD)
        return ZC_FAIL(ZC_ERR_INPUT, "on a GPU, a head has 16, 32, 48 or 64 columns, not %d", head);
    zc_engine_info info = {.size = sizeof info};
    ZC_TRY(zc_engine_describe(engine, &info));
    CUDA_TRY(cudaSetDevice(device));
    zc_net *net = malloc(sizeof *net);
    if (!net)
        return ZC_NO_MEMORY();
    *net = (zc_net){{learn, step, settle, predict, zc_net_destroy},
                    *shape,
                    engine,
                    info.dtype,
                    info.grad_dtype,
                    (size_t)info.micro_batch_size,
                    (size_t)shape->width,
                    2 * shape->layers};
    *gpt2 = &net->interface;
    return zc_net_reserve(net);
}
