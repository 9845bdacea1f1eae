#include "cli/plan/exchanges.h"

/* Each member has `bytes`, and receives an equal part of every other's. */
static uint64_t all_to_all(const zc_plan *plan, zc_mesh_axis name, double bytes, zc_exchanges *all) {
    zc_axis group = zc_plan_axis(plan, name);
    int on_node = plan->node_size / group.stride;
    double part = fmin(bytes, 0x1p60) / group.size, near = fmax(1, fmin(group.size, on_node));
    all->between_nodes += (uint64_t)(part * (group.size - near));
    return (uint64_t)(part * (group.size - 1));
}

zc_exchanges zc_count_exchanges(const zc_micro_batch *b, const zc_plan *plan, double recomputed) {
    const zc_transformer *t = &b->t;
    double column = (double)plan->settings->accumulation * b->tokens * b->item, hidden = column * (double)t->width;
    double layers = (double)t->layers / plan->pipeline.stages, forwards = 1 + b->script.has_reference;
    double passes = forwards + b->trains + recomputed, tiled = b->trains && zc_tiles_mlps(b);
    zc_exchanges all = {0};
    /* The attention and the MLP have an all-reduce in each pass, the embedding in forward and the head in backward. An
     * all-reduce moves its bytes twice. */
    all.tensor = all_to_all(plan, ZC_AXIS_TENSOR, 2 * hidden * (2 * layers * passes + forwards + b->trains), &all);
    all.sequence =
        all_to_all(plan, ZC_AXIS_SEQUENCE, column * 2 * (zc_query_width(b) + zc_key_width(b)) * layers * passes, &all);
    if (b->degrees.expert > 1)
        all.expert = all_to_all(
            plan, ZC_AXIS_EXPERT,
            2 * hidden * (double)t->experts_per_token / (double)b->degrees.tensor * layers * (passes + tiled), &all);
    return all;
}
