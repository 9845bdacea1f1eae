#include <stdlib.h>

#include "base/dtype.h"
#include "base/numbers.h"
#include "base/text.h"
#include "trainer/cuda/net.h"

enum { ALIGNMENT = 256 };

static void *carve_from(char *memory, size_t *used, size_t bytes) {
    size_t at = *used;
    *used += zc_round_up(bytes, ALIGNMENT);
    return memory ? memory + at : NULL;
}

static void *carve(zc_net *net, size_t count, size_t item) {
    return carve_from(net->memory, &net->bytes, count * item);
}

size_t zc_net_place(const zc_net *net, int half, char *memory, zc_kept *kept) {
    bool is_head = half == net->halves, attends = !is_head && half % 2 == 0, splits = net->way == ZC_SPLIT;
    size_t rows = net->batch * (size_t)net->shape.sequence, item = zc_dtype_size(net->dtype),
           narrow = rows * net->width * item, used = 0;
    size_t hidden = is_head ? rows * zc_row_stride((size_t)net->shape.vocabulary) * item : (attends ? 3 : 4) * narrow;
    kept->x = carve_from(memory, &used, narrow);
    kept->normed = carve_from(memory, &used, narrow);
    kept->moments = carve_from(memory, &used, rows * sizeof(zc_moments));
    kept->hidden = carve_from(memory, &used, hidden);
    kept->inner = carve_from(memory, &used, is_head ? 0 : attends ? narrow : hidden);
    kept->log_sums = carve_from(memory, &used, attends ? rows * (size_t)net->shape.heads * sizeof(float) : 0);
    kept->d_hidden = is_head ? kept->hidden : splits ? carve_from(memory, &used, hidden) : net->d_broad;
    kept->d_normed = splits ? carve_from(memory, &used, narrow) : net->d_narrow;
    return used;
}

void zc_gpt2_size_layer_on_cuda(const zc_shape *shape, zc_gpt2_way way, zc_dtype dtype, int unit, zc_layer_spec *spec) {
    zc_net net = {.shape = *shape,
                  .dtype = dtype,
                  .batch = 1,
                  .width = (size_t)shape->width,
                  .halves = 2 * shape->layers,
                  .way = way};
    spec->input_bytes = (size_t)shape->sequence * net.width * zc_dtype_size(dtype);
    /* Within a stage, a second input comes along. */
    spec->kept_bytes = unit ? zc_net_place(&net, unit - 1, NULL, &(zc_kept){0}) + spec->input_bytes : 0;
}

/* Without memory, it only counts. */
static void lay_out(zc_net *net) {
    size_t sequence = (size_t)net->shape.sequence, rows = net->batch * sequence, heads = (size_t)net->shape.heads;
    size_t width = net->width, vocabulary = (size_t)net->shape.vocabulary, item = zc_dtype_size(net->dtype);
    net->bytes = 0;
    net->rows = carve(net, rows, sizeof(zc_row));
    net->delta = carve(net, rows * width, item);
    net->d_residual = carve(net, rows * width, item);
    net->d_narrow = carve(net, rows * width, item);
    net->d_broad = carve(net, rows * 4 * width, item);

    net->workspace = carve(net, ZC_LT_WORKSPACE_BYTES, 1);
    net->table = carve(net, zc_max(zc_max(vocabulary, sequence), 4 * width) * width, sizeof(float));
    net->parts = carve(net, 4 * width * ZC_SUM_PARTS, sizeof(float));
    net->dots = carve(net, rows * heads, sizeof(float));
    net->losses = carve(net, rows, sizeof(float));
    for (int half = 0; net->way == ZC_WHOLE && half <= net->halves; half++)
        net->bytes += zc_net_place(net, half, net->memory ? net->memory + net->bytes : NULL, &net->kept[half]);
}

static zc_status reserve_slots(zc_net *net) {
    size_t rows = net->batch * (size_t)net->shape.sequence, slot_bytes = rows * (sizeof(zc_row) + sizeof(float));
    size_t bytes = ZC_NET_SLOTS * slot_bytes + (size_t)net->shape.vocabulary * sizeof(float);
    CUDA_TRY(cudaHostAlloc((void **)&net->pinned, bytes, cudaHostAllocDefault));
    for (size_t i = 0; i < ZC_NET_SLOTS; i++) {
        zc_slot *slot = &net->slots[i];
        slot->rows = (zc_row *)(net->pinned + i * slot_bytes);
        slot->losses = (float *)(slot->rows + rows);
        CUDA_TRY(cudaEventCreateWithFlags(&slot->done, cudaEventDisableTiming));
    }
    net->last_logits = net->pinned + ZC_NET_SLOTS * slot_bytes;
    return ZC_OK;
}

zc_status zc_net_reserve(zc_net *net) {
    net->kept = calloc((size_t)net->halves + 1, sizeof *net->kept);
    net->first_rows = calloc((size_t)net->shape.vocabulary, sizeof *net->first_rows);
    if (!net->kept || !net->first_rows)
        return ZC_NO_MEMORY();
    lay_out(net);
    size_t free_bytes = 0, total;
    CUDA_TRY(cudaMemGetInfo(&free_bytes, &total));
    if (net->bytes > free_bytes)
        return ZC_FAIL(ZC_ERR_MEMORY,
                       "a micro-batch of %zu needs %s of device memory for activations, but %s is free; lower "
                       "train_micro_batch_size_per_gpu",
                       net->batch, zc_bytes_label(net->bytes).text, zc_bytes_label(free_bytes).text);
    CUDA_TRY(cudaMalloc((void **)&net->memory, net->bytes));
    lay_out(net);
    CUDA_TRY(cudaStreamCreateWithPriority(&net->stream, cudaStreamNonBlocking, 0));
    net->interface.stream = net->stream;
    ZC_TRY(reserve_slots(net));
    return zc_lt_new(net->stream, net->dtype, net->workspace, &net->lt);
}

void zc_net_destroy(zc_gpt2 *gpt2) {
    zc_net *net = (zc_net *)gpt2;
    cudaDeviceSynchronize();
    zc_lt_destroy(net->lt);
    for (size_t i = 0; i < ZC_NET_SLOTS && net->slots[i].done; i++)
        cudaEventDestroy(net->slots[i].done);
    if (net->stream)
        cudaStreamDestroy(net->stream);
    cudaFreeHost(net->pinned);
    cudaFree(net->memory);
    free(net->kept);
    free(net->first_rows);
    free(net);
}
