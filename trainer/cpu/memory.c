#include <omp.h>
#include <stdlib.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "trainer/cpu/attention.h"
#include "trainer/cpu/net.h"

static float *carve(float *memory, size_t *used, size_t floats) {
    size_t at = *used;
    *used += zc_round_up(floats, ZC_BLOCK);
    return memory ? memory + at : NULL;
}

size_t zc_cpu_net_place(const zc_cpu_net *net, int half, float *memory, zc_saved *saved) {
    bool is_head = half == net->halves, attends = !is_head && half % 2 == 0, splits = net->way == ZC_SPLIT;
    size_t rows = net->batch * (size_t)net->shape.sequence, narrow = rows * net->width, used = 0;
    size_t hidden = is_head ? rows * net->vocabulary : (attends ? 3 : 4) * narrow;
    saved->unit = carve(memory, &used, narrow);
    saved->scales = carve(memory, &used, rows);
    saved->hidden = carve(memory, &used, hidden);
    saved->probabilities = carve(memory, &used, attends ? net->batch * zc_attention_saved(&net->shape) : 0);
    saved->mixed = attends || (splits && !is_head) ? carve(memory, &used, attends ? narrow : hidden) : net->broad[0];
    saved->d_hidden = is_head ? saved->hidden : splits ? carve(memory, &used, hidden) : net->broad[1];
    saved->d_normed = splits ? carve(memory, &used, narrow) : net->narrow[1];
    return used;
}

/* Without memory, it only counts. */
static void lay_out(zc_cpu_net *net) {
    size_t rows = net->batch * (size_t)net->shape.sequence, width = net->width, *used = &net->floats;
    *used = 0;
    net->residual = carve(net->memory, used, net->way == ZC_WHOLE ? rows * width : 0);
    for (int i = 0; i < 2; i++) {
        net->narrow[i] = carve(net->memory, used, rows * width);
        net->broad[i] = carve(net->memory, used, rows * 4 * width);
        net->vectors[i] = carve(net->memory, used, 4 * width);
    }
    net->table = carve(net->memory, used, zc_max(net->vocabulary, (size_t)net->shape.sequence) * width);
    for (int half = 0; net->way == ZC_WHOLE && half <= net->halves; half++)
        *used += zc_cpu_net_place(net, half, net->memory ? (float *)net->memory + *used : NULL,
                                  net->saved ? &net->saved[half] : &(zc_saved){0});
}

zc_cpu_net zc_cpu_net_outline(const zc_shape *shape, zc_gpt2_way way, size_t batch) {
    zc_cpu_net net = {.shape = *shape,
                      .way = way,
                      .batch = batch,
                      .width = (size_t)shape->width,
                      .vocabulary = (size_t)shape->vocabulary,
                      .halves = 2 * shape->layers};
    lay_out(&net);
    return net;
}

uint64_t zc_gpt2_bytes_on_cpu(const zc_shape *shape, zc_gpt2_way way, size_t micro_batch) {
    return zc_cpu_net_outline(shape, way, micro_batch).floats * sizeof(float);
}

void zc_gpt2_size_layer_on_cpu(const zc_shape *shape, zc_gpt2_way way, int unit, zc_layer_spec *spec) {
    zc_cpu_net net = zc_cpu_net_outline(shape, way, 1);
    spec->input_bytes = (size_t)shape->sequence * net.width * sizeof(float);
    spec->kept_bytes = unit ? zc_cpu_net_place(&net, unit - 1, NULL, &(zc_saved){0}) * sizeof(float) : 0;
}

zc_status zc_cpu_net_reserve(zc_cpu_net *net, const zc_engine_info *info, int threads) {
    net->saved = calloc((size_t)net->halves + 1, sizeof *net->saved);
    if (!net->saved)
        return ZC_NO_MEMORY();
    ZC_TRY(zc_pages_reserve(net->floats * sizeof(float), &net->memory));
    lay_out(net);
    omp_set_num_threads(threads);
    size_t rows = net->batch * (size_t)net->shape.sequence;
    zc_multiplier multiplier = zc_best_multiplier(info->dtype, rows);
    size_t broadest = zc_max(4 * net->width, net->vocabulary);
    /* oneDNN's way of sharing out a product, and so its rounding, depends on the thread count. */
    return zc_products_new(&(zc_products_options){.dtype = info->dtype,
                                                  .multiplier = multiplier,
                                                  .threads = info->reproducible && multiplier != ZC_TILES ? 1 : threads,
                                                  .largest_activation = rows * broadest,
                                                  .largest_matrix = net->width * broadest},
                           &net->products);
}

void zc_cpu_net_destroy(zc_gpt2 *gpt2) {
    zc_cpu_net *net = (zc_cpu_net *)gpt2;
    zc_products_destroy(&net->products);
    zc_pages_release(net->memory, net->floats * sizeof(float));
    free(net->saved);
    free(net);
}
