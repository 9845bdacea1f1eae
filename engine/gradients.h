/* Gradient bucketing: takes gradients in any order, packs them into buffers, and sends each off when it is full.
 *
 * A buffer that is not full when its turn comes again goes off as it is, with zeros for what it lacks; the rest follows
 * in a second filling. A reproducible engine may not split a sum like that. It sends its reductions in one order that
 * all ranks share, and reserves extra buffers until it has learnt the caller's order. */
#pragma once

#include "engine/buffers.h"

typedef struct zc_gradients {
    zc_core *core;
    zc_buffers buffers;
    struct zc_reduction_filling *reductions;
    struct zc_tensor_filling *tensors;
    int *order, *seen; /* of reductions: the shared one, and that in which the last pass completed them */
    int next, seen_count, open;
    uint64_t pass, first_pass, seen_in; /* a pass ends with each flush */
    /* One run of bytes, which ranks merge at a step: an order, and for each tensor whether it has a gradient. */
    int32_t *offered_order;
    uint8_t *has_gradient;
    size_t merged_bytes;
} zc_gradients;

zc_status zc_gradients_init(zc_gradients *gradients, zc_core *core);
void zc_gradients_free(zc_gradients *gradients);

/* `window_ends` says whether this micro-batch is the last of its window. */
zc_status zc_gradients_open(zc_gradients *gradients, int tensor, bool window_ends, void **grad);
zc_status zc_gradients_commit(zc_gradients *gradients, int tensor, bool window_ends);
zc_status zc_gradients_put(zc_gradients *gradients, int tensor, bool window_ends, const void *grad, zc_dtype dtype);
/* Sends off every buffer that has a gradient. Fails if a gradient is open. */
zc_status zc_gradients_end_pass(zc_gradients *gradients, bool window_ends);
/* In a list: sends off what is left of a layer's reductions, also those that have no gradient. */
zc_status zc_gradients_send_unit(zc_gradients *gradients, int unit, bool window_ends);
/* Sends what only partial sums hold on its way to the owners. */
zc_status zc_gradients_flush(zc_gradients *gradients);

static inline bool zc_gradients_any(const zc_gradients *gradients) {
    return memchr(gradients->has_gradient, 1, (size_t)gradients->core->model->tensor_count);
}

/* At the end of a window, the ranks agree on the order of reductions, and on which tensors have a gradient.
 * zc_gradients_offer gives a hash of this rank's view. After the step's vote, zc_gradients_merge combines the views,
 * with a collective only if the hashes differed. */
int64_t zc_gradients_offer(zc_gradients *gradients);
zc_status zc_gradients_merge(zc_gradients *gradients, bool ranks_differ);
void zc_gradients_start_window(zc_gradients *gradients);
