/* What a job will cost, whether it fits, and what would. */
#pragma once

#include "cli/plan/activations.h"
#include "cli/plan/exchanges.h"
#include "cli/plan/hardware.h"
#include "cli/plan/step_time.h"
#include "conf/config.h"
#include "plan/memory.h"
#include "plan/traffic.h"

/* What advice may change. */
typedef struct zc_variant {
    zc_settings settings;
    int ranks, node_size;
    int64_t tile;
} zc_variant;

typedef struct zc_advice {
    zc_text text;   /* empty if there is none */
    double seconds; /* of a step after the change; 0 if unknown */
    bool recomputes, tiles;
} zc_advice;

typedef struct zc_forecast {
    const zc_resolved *resolved;
    const zc_sized_model *sized;
    const zc_hardware *hardware;
    zc_script script;
    int node_size;  /* 0 is all ranks */
    uint64_t limit; /* on a rank's device; without one, nothing is advised */

    zc_model *model;  /* as a rank of the last estimate has it */
    bool is_trainers; /* `zerocast train` runs it, and not PyTorch */
    bool on_cpus;     /* CPU ranks, whose device memory is the host's */
    zc_footprint footprint;
    uint64_t reference[ZC_TIER_COUNT]; /* all that its engine holds */
    uint64_t need;                     /* on a rank's device */
    zc_traffic traffic;
    zc_caller caller;
    zc_calls calls;
    bool has_calls;    /* not if the engine runs the layers */
    double idle_share; /* of a pipeline */

    /* These are 0 without a sequence length. */
    zc_activations activations;
    uint64_t all_kept, all_recomputed; /* their peak if no layer is recomputed, and if all are */
    double recomputed;                 /* the share of the layers */
    zc_exchanges exchanges;
    zc_step_time time;

    zc_advice advice, mesh_advice;
    zc_advice precision_advice;  /* a change that alters the results, where it spares an offload or more ranks */
    zc_text stages, stages_json; /* of a pipeline */
} zc_forecast;

static inline bool zc_counts_activations(const zc_forecast *forecast) {
    return forecast->script.sequence;
}

static inline bool zc_knows_step_time(const zc_forecast *forecast) {
    return forecast->script.sequence && forecast->hardware->is_given;
}

static inline zc_variant zc_variant_given(const zc_forecast *forecast) {
    return (zc_variant){forecast->resolved->settings, forecast->resolved->job.ranks, forecast->node_size,
                        forecast->script.tile};
}

/* The config's way to recompute every layer. */
#define ZC_RECOMPUTE_KEY "pipeline.activation_checkpoint_interval"

/* Fills in the rest from the first six members. Free it also after a failure. */
zc_status zc_forecast_make(zc_forecast *forecast);
void zc_forecast_free(zc_forecast *forecast);
/* The memory, traffic and time of a variant. `trial` needs no freeing. */
zc_status zc_forecast_vary(const zc_forecast *forecast, const zc_variant *variant, zc_forecast *trial);
/* `held` is the most that a pipeline's passes keep on that stage. */
zc_activations zc_forecast_stage_activations(const zc_forecast *forecast, const zc_plan *plan, int stage,
                                             uint64_t held);

/* Within `limit`: the cheapest change if the job does not fit, and else a mesh that would be faster. */
zc_status zc_forecast_advise(zc_forecast *forecast);
zc_status zc_forecast_describe_stages(zc_forecast *forecast, zc_plan *plan);
/* What `need` leaves out, as a list in words; nothing if it has all. */
void zc_forecast_append_uncounted(const zc_forecast *forecast, zc_text *out);
