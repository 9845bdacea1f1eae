/* The caller only queues: within a step it never waits for the GPU, unless it gets ZC_NET_SLOTS micro-batches ahead. */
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
                          kept->d_hidden,
                          net->dots};
}

/* The residual stream, and the last half's result, which is still to be added. Without that, the half has its x
 * already. */
typedef struct addends {
    const void *before, *added;
} addends;

static addends addends_of(const zc_net *net, int half) {
    return half ? (addends){net->kept[half - 1].x, net->delta} : (addends){0};
}

/* Acquires the half's unit, adds up its input, and takes the norm. */
static zc_status enter_half(zc_net *net, int half, zc_grid grid, addends x, zc_linear *in) {
    const zc_kept *kept = &net->kept[half];
    const void *gain, *bias;
    ZC_TRY(zc_acquire(net->engine, zc_half_unit(half), net->stream));
    ZC_TRY(weights_of(net, half, ZC_NORM_GAIN, &gain));
    ZC_TRY(weights_of(net, half, ZC_NORM_BIAS, &bias));
    CUDA_TRY(zc_launch_norm(grid, kept->normed, kept->moments, kept->x, x.before, x.added, gain, bias));
    return zc_gpt2_linear(&net->shape, net->engine, half, ZC_IN_MATRIX, grid.rows, in);
}

static zc_status forward_half(zc_net *net, int half, zc_grid grid, addends x, void *delta) {
    const zc_kept *kept = &net->kept[half];
    const void *bias;
    zc_linear layer;
    ZC_TRY(enter_half(net, half, grid, x, &layer));
    ZC_TRY(weights_of(net, half, ZC_IN_BIAS, &bias));
    ZC_TRY(zc_lt_forward(net->lt, &layer, kept->normed, bias, half % 2 ? kept->hidden : NULL,
                         half % 2 ? kept->inner : kept->hidden));
    zc_attention attention = attention_of(net, kept);
    if (half % 2 == 0)
        CUDA_TRY(zc_launch_attention(grid, &attention, false));
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_OUT_MATRIX, grid.rows, &layer));
    ZC_TRY(weights_of(net, half, ZC_OUT_BIAS, &bias));
    ZC_TRY(zc_lt_forward(net->lt, &layer, kept->inner, bias, NULL, delta));
    return zc_release(net->engine, zc_half_unit(half), net->stream);
}

static zc_status embed(zc_net *net, zc_grid grid, void *x) {
    const void *tokens, *positions;
    ZC_TRY(zc_acquire(net->engine, 0, net->stream));
    ZC_TRY(zc_weights(net->engine, ZC_TOKEN_TABLE, &tokens));
    ZC_TRY(zc_weights(net->engine, ZC_POSITION_TABLE, &positions));
    CUDA_TRY(zc_launch_embed(grid, x, net->rows, tokens, positions, (size_t)net->shape.sequence));
    return zc_release(net->engine, 0, net->stream);
}

/* Leaves its unit acquired. */
static zc_status forward_head(zc_net *net, zc_grid grid, addends x) {
    const zc_kept *kept = &net->kept[net->halves];
    zc_linear head;
    ZC_TRY(enter_half(net, net->halves, grid, x, &head));
    return zc_lt_forward(net->lt, &head, kept->normed, NULL, NULL, kept->hidden);
}

static zc_status forward(zc_net *net, const zc_slot *slot, zc_grid grid) {
    CUDA_TRY(cudaMemcpyAsync(net->rows, slot->rows, grid.rows * sizeof(zc_row), cudaMemcpyDefault, net->stream));
    ZC_TRY(embed(net, grid, net->kept[0].x));
    for (int half = 0; half < net->halves; half++)
        ZC_TRY(forward_half(net, half, grid, addends_of(net, half), net->delta));
    return forward_head(net, grid, addends_of(net, net->halves));
}

/* Turns the logits into their gradient. */
static zc_status cross_entropy(const zc_net *net, float *losses) {
    zc_grid grid = grid_of(net, net->batch, (size_t)net->shape.vocabulary);
    CUDA_TRY(zc_launch_loss(grid, losses, net->kept[net->halves].hidden, net->rows,
                            (float)(zc_backward_seed(net->engine) / (double)grid.rows)));
    return ZC_OK;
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
static zc_status leave_half(zc_net *net, int half, zc_grid grid, zc_pass_kind parts) {
    const zc_kept *kept = &net->kept[half];
    const void *gain;
    zc_linear in;
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_IN_MATRIX, grid.rows, &in));
    ZC_TRY(weights_of(net, half, ZC_NORM_GAIN, &gain));
    if (parts & ZC_BACKWARD_INPUTS) {
        ZC_TRY(zc_lt_input_grad(net->lt, &in, kept->d_hidden, NULL, kept->d_normed));
        CUDA_TRY(zc_launch_norm_backward(grid, net->d_residual, kept->d_normed, kept->x, kept->moments, gain));
    }
    ZC_TRY(zc_release(net->engine, zc_half_unit(half), net->stream));
    if (!(parts & ZC_BACKWARD_WEIGHTS))
        return ZC_OK;
    ZC_TRY(hand_in_matrix(net, zc_half_tensor(half, ZC_IN_MATRIX), &in, kept->normed, kept->d_hidden));
    CUDA_TRY(zc_launch_column_sums(grid, net->table, net->parts, kept->d_normed, kept->x, kept->moments));
    ZC_TRY(zc_grad_put(net->engine, zc_half_tensor(half, ZC_NORM_BIAS), net->table, ZC_F32, net->stream));
    return zc_grad_put(net->engine, zc_half_tensor(half, ZC_NORM_GAIN), net->table + net->width, ZC_F32, net->stream);
}

static zc_status backward_half(zc_net *net, int half, zc_grid grid, zc_pass_kind parts) {
    const zc_kept *kept = &net->kept[half];
    zc_linear out;
    ZC_TRY(zc_acquire(net->engine, zc_half_unit(half), net->stream));
    ZC_TRY(zc_gpt2_linear(&net->shape, net->engine, half, ZC_OUT_MATRIX, grid.rows, &out));
    if (parts & ZC_BACKWARD_INPUTS)
        ZC_TRY(zc_lt_input_grad(net->lt, &out, net->d_residual, half % 2 ? kept->hidden : NULL,
                                half % 2 ? kept->d_hidden : net->d_narrow));
    zc_attention attention = attention_of(net, kept);
    if (parts & ZC_BACKWARD_INPUTS && half % 2 == 0)
        CUDA_TRY(zc_launch_attention(grid, &attention, true));
    if (parts & ZC_BACKWARD_WEIGHTS) {
        ZC_TRY(hand_in_bias(net, zc_half_tensor(half, ZC_OUT_BIAS), net->d_residual, net->width));
        ZC_TRY(hand_in_matrix(net, zc_half_tensor(half, ZC_OUT_MATRIX), &out, kept->inner, net->d_residual));
        ZC_TRY(hand_in_bias(net, zc_half_tensor(half, ZC_IN_BIAS), kept->d_hidden, (half % 2 ? 4 : 3) * net->width));
    }
    return leave_half(net, half, grid, parts);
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
    if (slot->is_busy)
        CUDA_TRY(cudaEventSynchronize(slot->done));
    slot->is_busy = false;
    if (!slot->loss)
        return ZC_OK;
    size_t rows = net->batch * (size_t)net->shape.sequence;
    double total = 0;
    for (size_t row = 0; row < rows; row++)
        total += slot->losses[row];
    *slot->loss = total / (double)rows;
    slot->loss = NULL;
    return ZC_OK;
}

static zc_status await_losses(zc_gpt2 *gpt2) {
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

static zc_status fill_slot(zc_net *net, const zc_token *text, zc_slot **slot) {
    *slot = &net->slots[net->micro_batches++ % ZC_NET_SLOTS];
    ZC_TRY(empty_slot(net, *slot));
    describe_rows(net, text, (*slot)->rows, net->batch * (size_t)net->shape.sequence);
    return ZC_OK;
}

static zc_status seal_slot(const zc_net *net, zc_slot *slot, double *loss) {
    CUDA_TRY(cudaEventRecord(slot->done, net->stream));
    slot->is_busy = true;
    slot->loss = loss;
    return ZC_OK;
}

static size_t bytes_of(zc_grid grid) {
    return grid.rows * grid.width * zc_dtype_size(grid.dtype);
}

static zc_status learn(zc_gpt2 *gpt2, const zc_token *text, double *loss) {
    zc_net *net = (zc_net *)gpt2;
    zc_grid grid = grid_of(net, net->batch, net->width);
    zc_slot *slot;
    ZC_TRY(fill_slot(net, text, &slot));
    ZC_TRY(forward(net, slot, grid));
    ZC_TRY(cross_entropy(net, net->losses));
    CUDA_TRY(cudaMemcpyAsync(slot->losses, net->losses, grid.rows * sizeof(float), cudaMemcpyDefault, net->stream));
    ZC_TRY(seal_slot(net, slot, loss));

    CUDA_TRY(cudaMemsetAsync(net->d_residual, 0, bytes_of(grid), net->stream));
    ZC_TRY(leave_half(net, net->halves, grid, ZC_BACKWARD));
    for (int half = net->halves - 1; half >= 0; half--)
        ZC_TRY(backward_half(net, half, grid, ZC_BACKWARD));
    return backward_embedding(net, grid);
}

static zc_status emit(const zc_net *net, size_t bytes, void **data) {
    zc_activation out = {.bytes = bytes};
    ZC_TRY(zc_pass_emit(net->engine, &out));
    *data = out.data;
    return ZC_OK;
}

/* A half emits its input and its result, for the next norm to add. To another rank it sends their sum. */
static zc_status forward_layer(zc_net *net, const zc_pass *pass, zc_grid grid) {
    int half = pass->layer - 1;
    void *out, *delta = net->delta;
    ZC_TRY(emit(net, half == net->halves ? grid.rows * sizeof(float) : bytes_of(grid), &out));
    if (half < 0)
        return embed(net, grid, out);
    addends x = {pass->inputs[0].data, pass->input_count > 1 ? pass->inputs[1].data : NULL};
    if (!x.added)
        CUDA_TRY(cudaMemcpyAsync(net->kept[half].x, x.before, bytes_of(grid), cudaMemcpyDefault, net->stream));
    if (half == net->halves) {
        ZC_TRY(forward_head(net, grid, x));
        ZC_TRY(cross_entropy(net, out));
        return zc_release(net->engine, pass->layer, net->stream);
    }
    ZC_TRY(pass->leaves ? ZC_OK : emit(net, bytes_of(grid), &delta));
    ZC_TRY(forward_half(net, half, grid, x, delta));
    const void *gain;
    ZC_TRY(weights_of(net, half, ZC_NORM_GAIN, &gain));
    /* The norm's kernel adds them, so that they round as they do within a stage. Its other results are not used. */
    CUDA_TRY(pass->leaves ? zc_launch_norm(grid, net->d_narrow, net->d_broad, out, net->kept[half].x, delta, gain, gain)
                          : cudaMemcpyAsync(out, net->kept[half].x, bytes_of(grid), cudaMemcpyDefault, net->stream));
    return ZC_OK;
}

static zc_status backward_layer(zc_net *net, const zc_pass *pass, zc_grid grid) {
    int half = pass->layer - 1;
    void *given = half < net->halves ? pass->output_grads->data : NULL;
    net->d_residual = given;
    if (half < 0)
        return pass->kind & ZC_BACKWARD_WEIGHTS ? backward_embedding(net, grid) : ZC_OK;
    if (pass->kind & ZC_BACKWARD_INPUTS) {
        ZC_TRY(emit(net, bytes_of(grid), &net->d_residual));
        CUDA_TRY(given ? cudaMemcpyAsync(net->d_residual, given, bytes_of(grid), cudaMemcpyDefault, net->stream)
                       : cudaMemsetAsync(net->d_residual, 0, bytes_of(grid), net->stream));
    }
    if (half < net->halves)
        return backward_half(net, half, grid, pass->kind);
    ZC_TRY(zc_acquire(net->engine, pass->layer, net->stream));
    return leave_half(net, half, grid, pass->kind);
}

static zc_status run_pass(zc_gpt2 *gpt2, const zc_token *text, zc_pass *pass) {
    zc_net *net = (zc_net *)gpt2;
    zc_grid grid = grid_of(net, net->batch, net->width);
    int half = pass->layer - 1;
    if (half < 0 ? pass->kind != ZC_BACKWARD_INPUTS : half == net->halves && pass->kind == ZC_FORWARD) {
        zc_slot *slot;
        ZC_TRY(fill_slot(net, text, &slot));
        CUDA_TRY(cudaMemcpyAsync(net->rows, slot->rows, grid.rows * sizeof(zc_row), cudaMemcpyDefault, net->stream));
        ZC_TRY(seal_slot(net, slot, NULL));
    }
    if (half >= 0 && pass->kind == ZC_FORWARD)
        ZC_TRY(zc_pass_keep(net->engine, zc_net_place(net, half, NULL, &net->kept[half]), &pass->kept));
    if (half >= 0)
        zc_net_place(net, half, pass->kept, &net->kept[half]);
    return pass->kind == ZC_FORWARD ? forward_layer(net, pass, grid) : backward_layer(net, pass, grid);
}

static zc_status drain(zc_gpt2 *gpt2) {
    (void)gpt2;
    CUDA_TRY(cudaDeviceSynchronize());
    return ZC_OK;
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
    ZC_TRY(await_losses(gpt2));
    for (size_t row = 0; row < (size_t)net->shape.sequence; row++)
        slot->rows[row] = (zc_row){.token = row < end ? text[row] : 0};
    ZC_TRY(forward(net, slot, grid_of(net, 1, net->width)));
    ZC_TRY(zc_release(net->engine, zc_half_unit(net->halves), net->stream));
    CUDA_TRY(cudaMemcpyAsync(
        net->last_logits, zc_element(net->kept[net->halves].hidden, net->dtype, (end - 1) * zc_row_stride(vocabulary)),
        vocabulary * zc_dtype_size(net->dtype), cudaMemcpyDefault, net->stream));
    CUDA_TRY(cudaEventRecord(slot->done, net->stream));
    CUDA_TRY(cudaEventSynchronize(slot->done));
    for (size_t i = 0; i < vocabulary; i++)
        logits[i] = zc_load(net->last_logits, net->dtype, i);
    return ZC_OK;
}

zc_status zc_gpt2_new_on_cuda(const zc_shape *shape, zc_gpt2_way way, zc_engine *engine, int device, zc_gpt2 **gpt2) {
    int head = shape->width / shape->heads;
    if (head % 16 || head > ZC_LARGEST_HEAD)
        return ZC_FAIL(ZC_ERR_INPUT, "on a GPU, a head has 16, 32, 48 or 64 columns, not %d", head);
    zc_engine_info info = {.size = sizeof info};
    ZC_TRY(zc_engine_describe(engine, &info));
    CUDA_TRY(cudaSetDevice(device));
    zc_net *net = malloc(sizeof *net);
    if (!net)
        return ZC_NO_MEMORY();
    *net = (zc_net){{learn, step, await_losses, predict, zc_net_destroy, run_pass, drain},
                    *shape,
                    engine,
                    info.dtype,
                    info.grad_dtype,
                    (size_t)info.micro_batch_size,
                    (size_t)shape->width,
                    2 * shape->layers,
                    way};
    *gpt2 = &net->interface;
    return zc_net_reserve(net);
}
