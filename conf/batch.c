/* Solves batch = micro-batch x accumulation x replicas, from what is given or by DeepSpeed's elasticity. */
#include <math.h>

#include "conf/draft.h"

static const char *const batch_keys[] = {"train_batch_size", "train_micro_batch_size_per_gpu",
                                         "gradient_accumulation_steps"};
enum { BATCH, MICRO, STEPS };

static int64_t whole(const zc_resolved *draft, const char *path) {
    return (int64_t)fmin(zc_draft_number(draft, path), INT32_MAX);
}

/* The largest highly composite number up to `limit`, among those that DeepSpeed knows. */
static int64_t highly_composite(int64_t limit) {
    static const int numbers[] = {1,      2,      4,      6,      12,     24,     36,     48,    60,    120,
                                  180,    240,    360,    720,    840,    1260,   1680,   2520,  5040,  7560,
                                  10080,  15120,  20160,  25200,  27720,  45360,  50400,  55440, 83160, 110880,
                                  166320, 221760, 277200, 332640, 498960, 554400, 665280, 720720};
    size_t i = ZC_COUNT_OF(numbers) - 1;
    while (i && numbers[i] > limit)
        i--;
    return numbers[i];
}

/* The largest of the sizes that divides a rank's share, or 0. */
static int64_t fitting_size(const zc_list *sizes, int64_t batch, int64_t ranks) {
    int64_t best = 0;
    for (int i = 0; batch % ranks == 0 && i < sizes->count; i++) {
        int64_t size = (int64_t)sizes->values[i];
        if (batch / ranks % size == 0 && size > best)
            best = size;
    }
    return best;
}

typedef struct search {
    const zc_list *sizes;
    int64_t limit, fewest, most;
    bool larger;
} search;

static bool admits(const search *s, int64_t batch, int64_t ranks) {
    return ranks >= s->fewest && ranks <= s->most && fitting_size(s->sizes, batch, ranks);
}

static int64_t most_elastic_batch(const search *s) {
    int64_t multiple = 1, best = 0, best_count = -1;
    for (int i = 0; i <= s->sizes->count; i++) {
        int64_t base = i < s->sizes->count ? (int64_t)s->sizes->values[i] : multiple, divisor = base;
        for (int64_t rest = multiple; rest;) {
            int64_t next = divisor % rest;
            divisor = rest;
            rest = next;
        }
        multiple *= multiple <= s->limit ? base / divisor : 1;
        int64_t batch = base * highly_composite(s->limit / base), count = 0;
        if (base > s->limit)
            continue;
        for (int64_t ranks = 1; ranks * ranks <= batch; ranks++)
            if (batch % ranks == 0)
                count += admits(s, batch, ranks) + (ranks * ranks < batch && admits(s, batch, batch / ranks));
        if (count > best_count || (count == best_count && s->larger == (batch > best))) {
            best = batch;
            best_count = count;
        }
    }
    return best;
}

static int64_t batch_for_these_ranks(const search *s, int64_t limit, int64_t ranks) {
    int64_t best = 0;
    for (int i = 0; i < s->sizes->count; i++) {
        int64_t batch = limit - limit % ((int64_t)s->sizes->values[i] * ranks);
        if (batch && (!best || s->larger == (batch > best)))
            best = batch;
    }
    return best;
}

static void solve_elastically(zc_resolved *draft, int64_t replicas) {
    const zc_entry *enabled = zc_draft_entry(draft, "elasticity.enabled");
    for (size_t i = 0; i < ZC_COUNT_OF(batch_keys); i++)
        if (zc_draft_given(draft, batch_keys[i]) && !whole(draft, "elasticity.ignore_non_elastic_batch_info"))
            zc_draft_error(draft, zc_draft_entry(draft, batch_keys[i]),
                           "elasticity chooses %s; remove it, or set elasticity.ignore_non_elastic_batch_info",
                           batch_keys[i]);
    bool by_nodes = zc_draft_number(draft, "elasticity.version") > 0.15;
    int64_t node = by_nodes ? whole(draft, "elasticity.num_gpus_per_node") : 1;
    int64_t limit = whole(draft, "elasticity.max_train_batch_size");
    search s = {&zc_draft_entry(draft, "elasticity.micro_batch_sizes")->list, limit / node,
                whole(draft, "elasticity.min_gpus") / node, whole(draft, "elasticity.max_gpus") / node,
                whole(draft, "elasticity.prefer_larger_batch") != 0};
    int64_t batch = most_elastic_batch(&s);
    if (replicas % node == 0 && admits(&s, batch, replicas / node))
        batch *= node;
    else
        batch = by_nodes ? batch_for_these_ranks(&s, limit, replicas) : 0;
    int64_t micro = batch ? fitting_size(s.sizes, batch, replicas) : 0;
    if (!micro) {
        zc_draft_error(draft, enabled,
                       "elasticity finds no batch for %lld ranks from its micro_batch_sizes and its "
                       "max_train_batch_size of %lld",
                       (long long)replicas, (long long)limit);
        return;
    }
    int64_t solved[] = {batch, micro, batch / micro / replicas};
    for (size_t i = 0; i < ZC_COUNT_OF(batch_keys); i++)
        zc_draft_force(draft, batch_keys[i], (double)solved[i], "elasticity");
}

/* The caller's values only fill what the config leaves open. A batch alone means one micro-batch, as in
 * DeepSpeed, unless the config asks for the caller's with "auto". */
static void gather_known(zc_resolved *draft, int64_t replicas, int64_t known[3]) {
    int count = 0;
    for (int i = BATCH; i <= STEPS; i++) {
        known[i] = zc_draft_given(draft, batch_keys[i]) ? whole(draft, batch_keys[i]) : 0;
        count += known[i] != 0;
    }
    static const int by_preference[] = {MICRO, STEPS, BATCH};
    for (size_t i = 0; i < ZC_COUNT_OF(by_preference) && count < 2; i++) {
        int which = by_preference[i];
        const zc_entry *entry = zc_draft_entry(draft, batch_keys[which]);
        int64_t value = (int64_t)entry->number;
        if (entry->origin == ZC_FROM_HOST &&
            (!known[BATCH] || (entry->automatic && known[BATCH] % (value * replicas) == 0))) {
            known[which] = value;
            count++;
        }
    }
}

void zc_draft_solve_batch(zc_resolved *draft, int64_t replicas) {
    if (whole(draft, "elasticity.enabled")) {
        solve_elastically(draft, replicas);
        return;
    }
    int64_t known[3];
    gather_known(draft, replicas, known);
    double batch = (double)known[BATCH], micro = (double)known[MICRO], steps = (double)known[STEPS];
    double ranks = (double)replicas;
    if (!known[STEPS])
        steps = known[BATCH] && known[MICRO] ? fmax(1, floor(batch / micro / ranks)) : 1;
    if (!known[MICRO])
        micro = fmax(1, floor(batch / steps / ranks));
    if (!known[BATCH])
        batch = fmin(micro * steps * ranks, INT32_MAX);
    if (batch != micro * steps * ranks) {
        zc_draft_error(draft, zc_draft_entry(draft, batch_keys[BATCH]),
                       "train_batch_size %.0f is not train_micro_batch_size_per_gpu %.0f x "
                       "gradient_accumulation_steps %.0f x %.0f %s, which is %.0f",
                       batch, micro, steps, ranks, replicas < draft->job.ranks ? "data-parallel ranks" : "ranks",
                       micro * steps * ranks);
        return;
    }
    double solved[] = {batch, micro, steps};
    for (int i = BATCH; i <= STEPS; i++)
        if (!known[i])
            zc_draft_force(draft, batch_keys[i], solved[i], "batch = micro-batch x accumulation x ranks");
}
