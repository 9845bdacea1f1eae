/* A reduction takes a whole layer, since each launch costs a GPU rank a tenth of a millisecond, and two buffers of that
 * size keep backward going. Only a model of few layers, or a small bucket size, gets smaller ones. */
#include "plan/reductions.h"

#include <stdlib.h>

#include "plan/memory.h"

/* Elements. Below this, a smaller buffer saves nothing worth having. */
enum { SMALLEST_USEFUL = 4 << 20 };
enum { FEWEST_IN_A_MODEL = 16, MOST_PIECES = 64 };
/* Transformers' "auto" makes a layer 13 to 15 buckets. */
enum { BUCKETS_IN_A_LAUNCH = 16 };

static int compare_sizes(const void *a, const void *b) {
    return (*(const size_t *)a > *(const size_t *)b) - (*(const size_t *)a < *(const size_t *)b);
}

zc_status zc_plan_size_reductions(const zc_plan *plan, zc_reduction_sizes *sizes) {
    size_t *units = calloc((size_t)plan->unit_count, sizeof *units), total = 0, median = 0;
    if (!units)
        return ZC_NO_MEMORY();
    for (const zc_tensor *tensor = plan->model->tensors; tensor < plan->model->tensors + plan->model->tensor_count;
         tensor++) {
        units[plan->unit_of[tensor->spec.unit]] += tensor->count;
        total += tensor->count;
    }
    /* A layer is the unit that the middle element is in. */
    qsort(units, (size_t)plan->unit_count, sizeof *units, compare_sizes);
    for (size_t i = 0, below = 0; 2 * below < total; below += units[i++])
        median = units[i];
    free(units);
    size_t useful = zc_plan_afford(plan, zc_max(SMALLEST_USEFUL, zc_min(median, total / FEWEST_IN_A_MODEL)));
    size_t limit = zc_max(1, BUCKETS_IN_A_LAUNCH * zc_min((size_t)plan->settings->bucket_limit, ZC_MAX_ELEMENTS));
    *sizes = (zc_reduction_sizes){zc_min(useful, limit), zc_min(useful + useful / 4, limit)};
    return ZC_OK;
}

/* Of each owner's part, in each piece; 0 if the bucket goes whole. Residuals and sums on a disk are kept by tensors and
 * by pieces of their own, and a replica group gathers whole shards of sums. */
static size_t piece_width(const zc_plan *plan, const zc_bucket *bucket, zc_reduction_sizes sizes) {
    if (!(plan->model->promises & ZC_PUTS_GRADIENTS) || bucket->member_count > 1 || bucket->count <= sizes.largest ||
        bucket->placement->replica_group.size > 1 || plan->settings->lossy.top_k ||
        plan->settings->offload_param.tier == ZC_TIER_DISK)
        return 0;
    size_t pieces = zc_min((bucket->count + sizes.usual - 1) / sizes.usual, MOST_PIECES);
    return zc_round_up((bucket->owned + pieces - 1) / pieces, ZC_BLOCK);
}

static bool is_tied(const zc_plan *plan, const zc_bucket *bucket) {
    return zc_tensor_is_tied(plan->model, plan->members[bucket->first_member]);
}

static bool can_join(const zc_plan *plan, const zc_reduction *last, const zc_bucket *bucket, zc_reduction_sizes sizes) {
    const zc_bucket *first = &plan->buckets[last->first_bucket];
    return !last->width && first->unit == bucket->unit && first->placement == bucket->placement &&
           !is_tied(plan, first) && !is_tied(plan, bucket) && last->count + bucket->count <= sizes.largest;
}

static void add_bucket(zc_plan *plan, int index, zc_reduction_sizes sizes) {
    zc_bucket *bucket = &plan->buckets[index];
    size_t width = piece_width(plan, bucket, sizes);
    bucket->first_reduction = plan->reduction_count;
    for (size_t first = 0; width && first < bucket->owned; first += width) {
        size_t its = zc_min(width, bucket->owned - first);
        plan->reductions[plan->reduction_count++] =
            (zc_reduction){index, 1, 1, .first = first, its, its * (size_t)bucket->placement->owners.size};
        bucket->reduction_count++;
    }
    if (width)
        return;
    if (!plan->reduction_count || !can_join(plan, &plan->reductions[plan->reduction_count - 1], bucket, sizes))
        plan->reductions[plan->reduction_count++] = (zc_reduction){index};
    zc_reduction *last = &plan->reductions[plan->reduction_count - 1];
    bucket->first_reduction = plan->reduction_count - 1;
    bucket->reduction_count = 1;
    bucket->buffer_at = last->count;
    last->bucket_count++;
    last->tensor_count += bucket->member_count;
    last->count += bucket->count;
}

zc_status zc_plan_list_reductions(zc_plan *plan, zc_reduction_sizes sizes) {
    size_t most = 0;
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++)
        most += piece_width(plan, bucket, sizes) ? zc_min(MOST_PIECES, bucket->owned / ZC_BLOCK) : 1;
    if (!(plan->reductions = calloc(most + 1, sizeof *plan->reductions)))
        return ZC_NO_MEMORY();
    for (int i = 0; i < plan->bucket_count; i++)
        if (plan->buckets[i].trainable)
            add_bucket(plan, i, sizes);
    for (int i = 0; i < plan->reduction_count; i++) {
        const zc_bucket *use = &plan->buckets[plan->reductions[i].first_bucket],
                        *original = &plan->buckets[use->original];
        bool is_apart = plan->settings->reproducible || original->pipe_stage != use->pipe_stage;
        plan->reductions[i].summed_in = is_apart ? i : original->first_reduction + i - use->first_reduction;
    }
    return ZC_OK;
}
