#include <stdlib.h>

#include "base/dtype.h"
#include "base/numbers.h"
#include "base/text.h"
#include "trainer/cuda/net.h"

enum { ALIGNMENT = 256 };

static void *carve(zc_net *net, size_t count, size_t item) {
    size_t at = net->bytes;
    net->bytes += zc_round_up(count * item, ALIGNMENT);
    return net->memory ? net->memory + at : NULL;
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
    net->logits = carve(net, rows * zc_row_stride(vocabulary), item);
    net->workspace = carve(net, ZC_LT_WORKSPACE_BYTES, 1);
    net->table = carve(net, zc_max(zc_max(vocabulary, sequence), 4 * width) * width, sizeof(float));
    net->parts = carve(net, 4 * width * ZC_SUM_PARTS, sizeof(float));
    net->dots = carve(net, rows * heads, sizeof(float));
    net->losses = carve(net, rows, sizeof(float));
    for (int half = 0; half <= net->halves; half++) {
        zc_kept *kept = &net->kept[half];
        kept->x = carve(net, rows * width, item);
        kept->normed = carve(net, rows * width, item);
        kept->moments = carve(net, rows, sizeof(zc_moments));
        if (half == net->halves)
            break;
        kept->hidden = carve(net, rows * (half % 2 ? 4 : 3) * width, item);
        kept->inner = carve(net, rows * (half % 2 ? 4 : 1) * width, item);
        kept->log_sums = carve(net, half % 2 ? 0 : rows * heads, sizeof(float));
    }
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
