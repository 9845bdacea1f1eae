/* The costliest goes first, to the rank with the least work so far. So a round has assignments of like cost, and no
 * owner waits long for another. Owners do not depend on the memory that is free, since the caller's state stays with
 * them; only the rounds do. */
#include "plan/assignments.h"

#include <stdlib.h>

/* Bytes that an owner takes in a round, unless one assignment is larger. On a GPU a round must outlast its launches.
 * The bucket size limits them too. */
enum { GPU_ROUND = 32 << 20, CPU_ROUND = 1 << 20 };
/* Bytes of shards that a rank has in a round, on average. It binds only where many ranks keep the same shard. */
enum { MOST_SHARDS_IN_A_ROUND = 1 << 30 };

zc_update zc_plan_update_of(const zc_plan *plan, int tensor) {
    const zc_tensor_spec *spec = &plan->model->tensors[plan->model->tensors[tensor].original].spec;
    if (!zc_plan_has_muon(plan) || spec->frozen)
        return ZC_UPDATE_DEFAULT;
    if (spec->update != ZC_UPDATE_DEFAULT)
        return spec->update;
    bool is_hidden = spec->dims >= 2 && !strcasestr(spec->name, "embed") && !strcasestr(spec->name, "lm_head");
    return is_hidden ? ZC_UPDATE_MUON : ZC_UPDATE_ADAMW;
}

zc_slice zc_assignment_overlap(const zc_plan *plan, const zc_assignment *its, int rank, zc_slice range) {
    int slice = rank % zc_slice_count(zc_plan_bucket_of(plan, its->tensor));
    size_t begin = zc_max(range.first, its->first), end = zc_min(range.first + range.count, its->first + its->count);
    if (begin >= end || slice < its->first_slice || slice >= its->first_slice + its->slice_count)
        return (zc_slice){0};
    return (zc_slice){begin - its->first, end - begin, zc_round_up(end - begin, ZC_BLOCK),
                      range.at + begin - range.first};
}

/* ---- What there is to assign ---- */

/* With a NULL `out`, it only counts. */
static size_t list_tensor(const zc_plan *plan, int tensor, zc_assignment *out) {
    const zc_tensor *its = &plan->model->tensors[tensor];
    const zc_bucket *bucket = zc_plan_bucket_of(plan, tensor);
    if (!bucket->goes_whole || its->original != tensor || !its->count)
        return 0;
    bool is_stack = zc_plan_has_muon(plan) && its->spec.dims == 3;
    int slices = zc_slice_count(bucket), apart = is_stack && its->spec.axis_dim == 0 ? slices : 1;
    size_t matrices = is_stack ? (size_t)its->spec.shape[0] : 1, count = its->count / matrices;
    for (size_t i = 0; out && i < matrices * (size_t)apart; i++) {
        out[i] = (zc_assignment){tensor,         bucket->pipe_stage,        (int)(i % (size_t)apart),
                                 slices / apart, i / (size_t)apart * count, count};
        out[i].cost = zc_plan_has_muon(plan)
                          ? zc_muon_cost(&plan->settings->optimizer.muon, zc_plan_muon_shape(plan, tensor))
                          : (double)zc_whole_count(&out[i]);
    }
    return matrices * (size_t)apart;
}

static int compare(double a, double b) {
    return (a > b) - (a < b);
}

static int by_cost(const void *left, const void *right) {
    const zc_assignment *a = left, *b = right;
    const int orders[] = {a->pipe_stage - b->pipe_stage, compare(b->cost, a->cost), a->tensor - b->tensor,
                          compare((double)a->first, (double)b->first), a->first_slice - b->first_slice};
    for (size_t i = 0; i < ZC_COUNT_OF(orders); i++)
        if (orders[i])
            return orders[i];
    return 0;
}

static int by_round(const void *left, const void *right) {
    const zc_assignment *a = left, *b = right;
    return a->round != b->round ? a->round - b->round : by_cost(left, right);
}

/* ---- One pipeline stage ---- */

typedef struct rank_load {
    double cost;
    uint64_t elements;
    int round;
    size_t bytes; /* in that round */
} rank_load;

/* The ranks that have any of its slices, counted from the stage's first, are `first` and every `stride` after it. */
static int holders_stride(const zc_plan *plan, const zc_assignment *its) {
    return zc_slice_count(zc_plan_bucket_of(plan, its->tensor)) / its->slice_count;
}

/* Among equals it takes the rank that has the middle element, since what that has need not travel. */
static int choose_owner(const zc_plan *plan, const zc_assignment *its, const rank_load *loads) {
    const zc_bucket *bucket = zc_plan_bucket_of(plan, its->tensor);
    size_t middle = plan->places[its->tensor].at + its->first + its->count / 2;
    int nearest = (int)(middle / bucket->shard) * zc_slice_count(bucket) + its->first_slice, best = nearest;
    for (int step = 0; step < plan->stage_ranks; step += holders_stride(plan, its)) {
        int rank = (nearest + step) % plan->stage_ranks;
        best = loads[rank].cost < loads[best].cost ? rank : best;
    }
    return best;
}

/* `shard_bytes` has a number for each round. */
static void assign(const zc_plan *plan, zc_assignment *its, rank_load *loads, size_t *shard_bytes) {
    const zc_bucket *bucket = zc_plan_bucket_of(plan, its->tensor);
    int owner = choose_owner(plan, its, loads);
    rank_load *load = &loads[owner];
    size_t bytes = zc_owners_bytes(plan, its), room = zc_plan_afford(plan, plan->on_gpu ? GPU_ROUND : CPU_ROUND);
    room = zc_min(room / sizeof(float), (size_t)plan->settings->bucket_limit) * sizeof(float);
    size_t share = bytes / (size_t)(bucket->placement->shard_group.size * zc_slice_count(bucket));
    while (
        (load->bytes && load->bytes + bytes > room) ||
        (shard_bytes[load->round] && shard_bytes[load->round] + share > zc_plan_afford(plan, MOST_SHARDS_IN_A_ROUND))) {
        load->round++;
        load->bytes = 0;
    }
    its->owner = its->pipe_stage * plan->stage_ranks + owner;
    its->round = load->round;
    its->at = load->bytes;
    shard_bytes[its->round] += share;
    load->bytes += bytes;
    load->cost += its->cost;
    load->elements += zc_whole_count(its);
}

static size_t workspace_bytes(const zc_plan *plan, const zc_assignment *its) {
    if (!zc_plan_has_muon(plan))
        return 0;
    return zc_muon_workspace_for(&plan->settings->optimizer.muon, zc_plan_muon_shape(plan, its->tensor), plan->on_gpu)
        .bytes;
}

/* The buffers are those of the rank that needs the most, so that all ranks have one plan. */
static void size_buffers(const zc_plan *plan, zc_stage_rounds *stage, rank_load *loads) {
    for (const zc_assignment *its = stage->first; its < stage->end; its++) {
        size_t set = (size_t)its->round % 2;
        for (int rank = 0; (its == stage->first || its->round != its[-1].round) && rank < plan->stage_ranks; rank++)
            loads[rank].bytes = 0;
        for (int rank = its->first_slice; rank < plan->stage_ranks; rank += holders_stride(plan, its)) {
            zc_slice shard = zc_assignment_overlap(plan, its, rank, zc_plan_shard_slice(plan, its->tensor, rank));
            loads[rank].bytes += zc_whole_arrays(plan) * zc_whole_bytes(plan, shard.count);
            stage->shard_bytes[set] = zc_max(stage->shard_bytes[set], loads[rank].bytes);
        }
        stage->whole_bytes[set] = zc_max(stage->whole_bytes[set], its->at + zc_owners_bytes(plan, its));
        stage->workspace_bytes = zc_max(stage->workspace_bytes, workspace_bytes(plan, its));
        stage->round_count = its->round + 1;
    }
}

static zc_status assign_stage(zc_plan *plan, zc_stage_rounds *stage) {
    size_t count = (size_t)(stage->end - stage->first);
    rank_load *loads = calloc((size_t)plan->stage_ranks, sizeof *loads);
    size_t *shard_bytes = calloc(count + 1, sizeof *shard_bytes);
    zc_status status = loads && shard_bytes ? ZC_OK : ZC_NO_MEMORY();
    if (loads && shard_bytes) {
        for (zc_assignment *its = stage->first; its < stage->end; its++) {
            assign(plan, its, loads, shard_bytes);
            if (!its->first && !its->first_slice)
                plan->assignments.owners[its->tensor] = its->owner;
        }
        for (int rank = 0; rank < plan->stage_ranks; rank++)
            stage->most_elements = zc_max(stage->most_elements, loads[rank].elements);
        qsort(stage->first, count, sizeof *stage->first, by_round);
        size_buffers(plan, stage, loads);
    }
    free(loads);
    free(shard_bytes);
    return status;
}

/* ---- The whole job ---- */

static void find_muon_groups(zc_plan *plan) {
    for (int pass = 0; pass < 2; pass++)
        for (int tensor = 0; tensor < plan->model->tensor_count; tensor++)
            if (zc_plan_update_of(plan, tensor) == (pass ? ZC_UPDATE_ADAMW : ZC_UPDATE_MUON))
                plan->assignments.is_all_muon[plan->model->tensors[tensor].spec.group] = !pass;
}

zc_status zc_plan_assign(zc_plan *plan) {
    zc_assignments *all = &plan->assignments;
    const zc_model *model = plan->model;
    for (int tensor = 0; tensor < model->tensor_count; tensor++)
        all->count += list_tensor(plan, tensor, NULL);
    all->list = calloc(all->count + 1, sizeof *all->list);
    all->stages = calloc((size_t)plan->settings->pipe_stages, sizeof *all->stages);
    all->owners = calloc((size_t)model->tensor_count + 1, sizeof *all->owners);
    all->is_all_muon = calloc((size_t)model->group_count, sizeof *all->is_all_muon);
    if (!all->list || !all->stages || !all->owners || !all->is_all_muon)
        return ZC_NO_MEMORY();
    zc_assignment *next = all->list, *end = all->list;
    for (int tensor = 0; tensor < model->tensor_count; tensor++) {
        all->owners[tensor] = -1;
        end += list_tensor(plan, tensor, end);
    }
    qsort(all->list, all->count, sizeof *all->list, by_cost);
    for (int stage = 0; stage < plan->settings->pipe_stages; stage++) {
        all->stages[stage].first = next;
        while (next < end && next->pipe_stage == stage)
            next++;
        all->stages[stage].end = next;
        ZC_TRY(assign_stage(plan, &all->stages[stage]));
    }
    find_muon_groups(plan);
    return ZC_OK;
}

void zc_assignments_free(zc_assignments *all) {
    free(all->list);
    free(all->stages);
    free(all->owners);
    free(all->is_all_muon);
}

const zc_assignment *zc_plan_largest_assignment(const zc_plan *plan, uint64_t *bytes) {
    const zc_assignment *largest = NULL;
    *bytes = 0;
    for (const zc_assignment *its = zc_plan_rounds(plan)->first; its < zc_plan_rounds(plan)->end; its++) {
        double state = zc_wholes_go_to_host(plan) ? 0 : plan->model->owners_state_bytes * (double)zc_whole_count(its);
        uint64_t need = zc_owners_bytes(plan, its) + workspace_bytes(plan, its) + (uint64_t)state;
        largest = need > *bytes ? its : largest;
        *bytes = zc_max(*bytes, need);
    }
    return largest;
}
