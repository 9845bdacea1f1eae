/* An engine, as the host's thread sees it. */
#pragma once

#include "actors/rig.h"
#include "actors/swapper/parking.h"
#include "actors/swapper/save.h"
#include "base/text.h"
#include "engine/world.h"

typedef struct zc_holds zc_holds;
typedef struct zc_intake zc_intake;
typedef struct zc_loaded zc_loaded;
typedef struct zc_meter zc_meter;
typedef struct zc_records zc_records;
typedef struct zc_runner zc_runner;

typedef struct zc_saving {
    zc_owner owner;
    int64_t last_ms;
    uint64_t durable;
    zc_stream *chores;
    zc_save_job *job;
    bool job_has_ended;
} zc_saving;

struct zc_engine {
    zc_world *world;
    zc_model *model;
    zc_settings settings;
    zc_text config, backend;
    zc_plan *plan;
    zc_rig rig;
    zc_actor *actors[ZC_ROLE_COUNT];
    bool attached, forces_mpi;
    zc_ledger ledger;
    zc_holds *holds;
    zc_intake *intake;
    zc_meter *meter;
    zc_records *records;
    zc_runner *runner;
    bool follows_list;
    int *members; /* of the rig's groups */
    zc_saving saving;
    zc_loaded *loaded;
    uint64_t samples;
    int shown_group; /* the first that has a trainable tensor */
    unsigned parked; /* kinds of state */

    zc_parcel parcels[ZC_ARENA_COUNT];
    int64_t micro_batches;          /* ended in this window */
    bool boundary_is_set, boundary; /* by the host, in place of counting */
};

static inline uint32_t zc_engine_address(const zc_engine *engine, zc_role role) {
    return zc_address(engine->rig.engine, role);
}

static inline bool zc_engine_window_ends(const zc_engine *engine) {
    if (engine->boundary_is_set)
        return engine->boundary;
    return !engine->settings.managed_accumulation || engine->micro_batches + 1 >= engine->settings.accumulation;
}

zc_status zc_engine_check_tensor(const zc_engine *engine, int tensor);
zc_status zc_engine_check_unit(const zc_engine *engine, int unit);
zc_status zc_engine_check_trains(const zc_engine *engine);

/* agreement.c. Collective: one rank's failure becomes an error on all, and leaves the world usable. */
zc_status zc_agree_on_status(zc_world *world, zc_status mine);
/* The least memory that any rank can have of a device. */
zc_status zc_agree_on_room(zc_world *world, zc_device *device, uint64_t *room);
zc_status zc_agree_on_plan(const zc_engine *engine);
zc_status zc_agree_with_first(zc_world *world, void *data, size_t bytes);

/* groups.c. The second is collective. */
zc_status zc_groups_list(zc_engine *engine);
zc_status zc_groups_form(const zc_engine *engine);

/* residuals.c: what top-k has not sent yet, in a checkpoint. Without `stores`, the second only checks. */
struct zc_checkpoint;
const float *zc_residual_of(const zc_engine *engine, int tensor);
zc_status zc_residuals_load(zc_engine *engine, struct zc_checkpoint *checkpoint, bool stores);

/* arenas.c */
zc_status zc_arenas_check_fit(const zc_engine *engine, zc_site site, uint64_t host_room);
/* Collective; only this rank's own shortage may differ between ranks. */
zc_status zc_arenas_reserve(zc_engine *engine);
void zc_arenas_release(zc_engine *engine);

/* disks.c. The engine's one disk is opened when first needed. */
zc_status zc_disks_start(zc_engine *engine);
zc_status zc_disks_open_volume(zc_engine *engine, const zc_folders *folders, uint64_t bytes, size_t pieces,
                               zc_volume *volume);

/* filling.c: values for this rank's shards, a piece at a time. `values` is zero at first. */
typedef zc_status (*zc_source)(void *context, int tensor, zc_part part, size_t first, size_t count, float *values);
typedef struct zc_filling {
    zc_source source; /* NULL gives zeros */
    void *context;
    const bool *spared; /* for each tensor, whether it keeps its values; may be NULL */
} zc_filling;
zc_status zc_fill_bucket(zc_engine *engine, int bucket, zc_part part, zc_filling filling);
zc_status zc_fill_initial_values(zc_engine *engine);

/* save.c and load.c. The first waits for a save in the background, and returns its outcome. */
zc_status zc_saving_finish(zc_engine *engine);
bool zc_saving_has_failed(const zc_engine *engine);
void zc_saving_free(zc_engine *engine);
void zc_loading_free(zc_engine *engine);

/* save_layout.c: what goes into this rank's file, and into the manifest. */
zc_status zc_lay_out_file(const zc_engine *engine, const zc_save_options *options, const char *name, zc_save_job *job);
zc_status zc_write_manifest(const zc_engine *engine, bool without_frozen, zc_commit *commit);
const char *zc_optimizer_family(const zc_engine *engine);

/* step.c */
zc_status zc_drop_gradients(zc_engine *engine);
zc_status zc_end_micro_batch(zc_engine *engine, zc_step_report *report);

/* meter.c: where the host's time goes, and the rest of the figures. */
typedef enum zc_phase { ZC_IN_FORWARD, ZC_IN_BACKWARD, ZC_IN_UPDATE } zc_phase;
zc_status zc_meter_new(zc_engine *engine);
void zc_meter_start(zc_engine *engine);
void zc_meter_enter(const zc_engine *engine, zc_phase phase);
/* Around the meeting of a step. */
void zc_meter_offer_loss(zc_engine *engine);
const zc_figures *zc_meter_end_step(zc_engine *engine);
void zc_meter_set_idle_share(const zc_engine *engine, double share);

/* records.c: the files of series, the log of phases, and the trace. Opening and closing are collective. */
zc_status zc_records_open(zc_engine *engine);
zc_status zc_records_add_step(zc_engine *engine, const zc_figures *figures);
void zc_records_add_evaluation(zc_engine *engine, double loss);
zc_status zc_records_close(zc_engine *engine);

/* layers/ */
zc_status zc_runner_check_unit(const zc_engine *engine, int unit, bool for_gradient);
zc_tiers zc_runner_bytes(const zc_engine *engine);
void zc_runner_free(zc_engine *engine);

/* parking.c: state that the host has offloaded for a while. */
zc_status zc_parking_check_present(const zc_engine *engine, unsigned kinds);
zc_status zc_parking_restore_pool(zc_engine *engine);
/* Frees the copies of state that is back. The stream must have finished with them. */
void zc_parking_tidy(zc_engine *engine);
void zc_parking_count(const zc_engine *engine, zc_memory *memory);
/* Moves what is parked to its tier, in figures for each kind of memory. */
void zc_parking_shift(const zc_engine *engine, zc_tiers *const *kinds);

/* holds.c: the units that the host has acquired. */
zc_status zc_holds_new(zc_engine *engine);
void zc_holds_free(zc_engine *engine);
zc_status zc_holds_acquire(zc_engine *engine, int unit);
zc_status zc_holds_release(zc_engine *engine, int unit);
/* Fails if the host still holds a unit. */
zc_status zc_holds_settle(zc_engine *engine);

/* intake.c: gradients on their way into buckets. */
zc_status zc_intake_new(zc_engine *engine);
void zc_intake_free(zc_engine *engine);
/* Sends off every bucket that has a gradient. Fails if a gradient is open. */
zc_status zc_intake_flush(zc_engine *engine);
/* In a list: sends off what is left of a layer's buckets, also those that have no gradient. */
zc_status zc_intake_send_unit(zc_engine *engine, int unit);
/* Around the end of a window: rank 0 offers the order that it saw, and all ranks take it. */
void zc_intake_offer_order(const zc_engine *engine);
void zc_intake_adopt_order(zc_engine *engine);
void zc_intake_start_window(zc_engine *engine);
