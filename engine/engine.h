/* An engine, as the caller's thread sees it. step.c shows how its parts work together. */
#pragma once

#include "actors/optimizer/progress.h"
#include "actors/swapper/offload.h"
#include "actors/swapper/save.h"
#include "base/text.h"
#include "engine/gradients.h"
#include "engine/meter.h"
#include "engine/records.h"
#include "engine/recovery/generation.h"
#include "engine/units.h"

typedef struct zc_saving {
    zc_owner owner;
    int64_t last_ms;
    uint64_t durable;
    zc_stream *chores;
    zc_save_job *job;
    bool job_has_ended, job_is_whole; /* the second: it has all that a recovery would need */
} zc_saving;

struct zc_engine {
    zc_core core;
    zc_text config, backend;
    zc_actor *actors[ZC_ROLE_COUNT];
    bool attached, forces_mpi;
    int *group_members;

    zc_units units;
    zc_gradients gradients;
    zc_meter meter;
    zc_records records;
    zc_saving saving;
    zc_settings first_settings; /* as they were resolved, for the size that the job began with */
    zc_snapshots snapshots;
    struct zc_loaded *loaded;
    struct zc_runner *runner;
    const zc_action *pass; /* the layer's pass that the caller is in */
    zc_offloaded_buffer offloaded[ZC_ARENA_COUNT];

    zc_progress progress; /* a copy of the optimizer's */
    bool progress_is_edited;
    zc_step_report report; /* its last window's */
    uint64_t samples;
    int64_t micro_batches;          /* ended in this window */
    bool boundary_is_set, boundary; /* by the caller, in place of counting */
};

static inline bool zc_engine_window_ends(const zc_engine *engine) {
    if (engine->boundary_is_set)
        return engine->boundary;
    return !engine->core.settings.managed_accumulation ||
           engine->micro_batches + 1 >= zc_plan_own_micro_batches(engine->core.plan, engine->core.context.rank);
}

/* What the gradients of this window carry. */
static inline double zc_engine_gradient_scale(const zc_engine *engine) {
    return engine->progress.scaler.scale * (double)zc_plan_divisor(engine->core.plan);
}

/* After the steps or the loss scale have changed. Only top-k needs them in mid-window. */
static inline zc_status zc_engine_tell_scale(zc_engine *engine) {
    const zc_message *message = ZC_MESSAGE(SET_SCALE, zc_core_address(&engine->core, ZC_GRAD_BUCKETER),
                                           engine->progress.steps, zc_engine_gradient_scale(engine));
    return engine->core.settings.lossy.top_k ? zc_tell(engine->core.world, message) : ZC_OK;
}
