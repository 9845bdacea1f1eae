/* Checks the degrees of the mesh against the ranks, and leaves the rest to the data axis. */
#include "conf/draft.h"

#define STAGES "pipeline.stages"
#define TENSOR "tensor_parallel.autotp_size"
#define SEQUENCE "sequence_parallel_size"
#define EXPERT "expert_parallel.autoep_size"

/* The degree, or 1 after an error. */
static int64_t degree_within(zc_resolved *draft, const char *path, int64_t ranks) {
    int64_t degree = (int64_t)zc_draft_number(draft, path), below = degree < ranks ? degree : ranks, above = degree;
    if (ranks % degree == 0)
        return degree;
    while (ranks % below)
        below--;
    while (above < ranks && ranks % above)
        above++;
    zc_text nearest = {0};
    zc_text_printf(&nearest, above <= ranks ? "%lld and %lld do" : "%lld does", (long long)below, (long long)above);
    zc_draft_error(draft, zc_draft_entry(draft, path), "%s is %lld; it must divide the %lld ranks%s, as %s", path,
                   (long long)degree, (long long)ranks, ranks == draft->job.ranks ? "" : " that the other axes leave",
                   zc_text_string(&nearest));
    zc_text_free(&nearest);
    return 1;
}

static void refuse_lossy_options(zc_resolved *draft) {
    static const char *const lossy[] = {"zero_optimization.zero_quantized_weights",
                                        "zero_optimization.zero_quantized_nontrainable_weights",
                                        "zero_optimization.zero_quantized_gradients", "zerocast.compress_gradients"};
    for (size_t i = 0; i < ZC_COUNT_OF(lossy); i++)
        if (zc_draft_number(draft, lossy[i]) != 0)
            zc_draft_error(draft, zc_draft_entry(draft, lossy[i]),
                           "%s does not work with tensor, sequence or expert parallelism; remove it", lossy[i]);
}

zc_stage_size zc_draft_solve_mesh(zc_resolved *draft) {
    if (zc_draft_number(draft, TENSOR) == 0)
        zc_draft_force(draft, TENSOR, 1, "0 is no tensor parallelism");
    if (zc_draft_number(draft, "expert_parallel.enabled") == 0 && zc_draft_number(draft, EXPERT) > 1) {
        zc_draft_warn(draft, zc_draft_entry(draft, EXPERT), EXPERT " is ignored without expert_parallel.enabled");
        zc_draft_force(draft, EXPERT, 1, "it is not enabled");
    }
    int64_t ranks = draft->job.ranks / degree_within(draft, STAGES, draft->job.ranks);
    int64_t replicas = ranks / degree_within(draft, TENSOR, ranks);
    replicas /= degree_within(draft, SEQUENCE, replicas);
    if (degree_within(draft, EXPERT, ranks) > 1 || replicas < ranks)
        refuse_lossy_options(draft);
    const zc_entry *data = zc_draft_entry(draft, "data_parallel_size");
    if (zc_draft_given(draft, "data_parallel_size") && data->number != (double)replicas)
        zc_draft_error(draft, data, "data_parallel_size is %.0f, but the other axes leave %lld of the %d ranks",
                       data->number, (long long)replicas, draft->job.ranks);
    return (zc_stage_size){ranks, replicas};
}
