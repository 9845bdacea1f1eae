#include "engine/recovery/snapshots.h"

#include "base/machine.h"
#include "engine/checkpoint/save.h"

zc_status zc_snapshots_open(zc_engine *engine) {
    engine->snapshots.frozen_have_changed = true;
    return zc_generation_new(&engine->core, &engine->snapshots.generation);
}

zc_status zc_snapshots_finish(zc_engine *engine) {
    if (!engine->snapshots.is_open)
        return ZC_OK;
    engine->snapshots.is_open = false;
    return zc_tell(engine->core.world, ZC_MESSAGE(MIRROR, zc_core_address(&engine->core, ZC_SWAPPER), true));
}

/* It must follow a vote. */
static zc_status complete(zc_engine *engine) {
    ZC_TRY(zc_snapshots_finish(engine));
    return zc_run_request(engine->core.world,
                          (zc_request){.drains = true, .collectives = &(zc_collective){ZC_BARRIER}, 1});
}

static zc_status begin(zc_engine *engine, int section, uint64_t version) {
    engine->snapshots.is_open = true;
    return zc_tell(engine->core.world, ZC_MESSAGE(SNAPSHOT, zc_core_address(&engine->core, ZC_SWAPPER),
                                                  &engine->snapshots.generation->images, section, version));
}

static void note_counts(const zc_engine *engine) {
    const zc_snapshots *self = &engine->snapshots;
    const zc_progress *progress = &engine->progress;
    const zc_core *core = &engine->core;
    zc_snapshot_counts *counts = self->generation->counts[self->version % 2];
    *counts = (zc_snapshot_counts){self->version,
                                   self->frozen_version,
                                   self->is_restored ? 0 : core->world->sound_calls + 1,
                                   zc_calendar_time(),
                                   progress->steps,
                                   progress->skipped_steps,
                                   progress->updates,
                                   engine->samples,
                                   core->settings.batch,
                                   core->settings.micro_batch,
                                   progress->scaler};
    memcpy(counts->groups, progress->groups, (size_t)core->model->group_count * sizeof *counts->groups);
    memcpy(counts->groups + core->model->group_count, progress->tensor_updates,
           (size_t)core->model->tensor_count * sizeof(uint64_t));
}

/* It takes the place of the last but one, so the last must be whole on all ranks. */
static zc_status begin_next(zc_engine *engine) {
    zc_snapshots *self = &engine->snapshots;
    self->version++;
    if (self->frozen_have_changed) {
        self->frozen_have_changed = false;
        ZC_TRY(begin(engine, ZC_FROZEN_SECTION, self->frozen_version = self->version));
        ZC_TRY(complete(engine));
    }
    note_counts(engine);
    self->is_due = false;
    self->generation->images.note = zc_text_string(&self->note);
    self->generation->images.note_bytes = self->note.length;
    return begin(engine, (int)(self->version % 2), self->version);
}

static bool are_callers(const zc_engine *engine) {
    return engine->core.model->promises & ZC_TAKES_SNAPSHOTS;
}

zc_status zc_snapshots_after_step(zc_engine *engine) {
    zc_snapshots *self = &engine->snapshots;
    self->has_stepped = self->is_due = true;
    return self->generation && !are_callers(engine) ? begin_next(engine) : ZC_OK;
}

zc_status zc_snapshots_after_writes(zc_engine *engine) {
    return are_callers(engine) ? ZC_OK : zc_snapshots_take_now(engine);
}

zc_status zc_snapshots_take_now(zc_engine *engine) {
    if (!engine->snapshots.generation)
        return ZC_OK;
    ZC_TRY(zc_call_together_idle(engine->core.world, ZC_TASK_SNAPSHOT, (uint64_t)engine->core.context.engine));
    ZC_TRY(complete(engine));
    ZC_TRY(begin_next(engine));
    return complete(engine);
}

zc_status zc_snapshots_regroup(zc_engine *engine) {
    zc_world *world = engine->core.world;
    if (!world->member.is_new && zc_call_together(world, ZC_TASK_RECOVER, 0, (zc_request){0}) == ZC_OK) {
        if (zc_saving_finish(engine) == ZC_ERR_CHECKPOINT && world->place.rank == 0)
            zc_log("warning: %s", zc_last_error());
        complete(engine);
    }
    zc_fault_raise(&world->fault, ZC_ERR_RECOVER, ZC_PLANNED_CHANGE);
    return zc_fault_check(&world->fault);
}

static zc_status keep_note(zc_engine *engine, const void *note, size_t bytes) {
    zc_text copy = {0};
    if (bytes && (!note || !are_callers(engine)))
        return ZC_FAIL(ZC_ERR_USAGE, "a note needs its address, and the promise ZC_TAKES_SNAPSHOTS");
    if (bytes > (size_t)engine->core.settings.note_room)
        return ZC_FAIL(ZC_ERR_INPUT, "this rank's own state takes %zu bytes, and zerocast.recovery_note_size is %lld",
                       bytes, (long long)engine->core.settings.note_room);
    if (bytes)
        zc_text_append(&copy, note, bytes);
    zc_text_free(&engine->snapshots.note);
    engine->snapshots.note = copy;
    return copy.failed ? ZC_NO_MEMORY() : ZC_OK;
}

static zc_status snapshot(zc_engine *engine, const void *note, size_t note_bytes) {
    const zc_snapshots *self = &engine->snapshots;
    if (!engine->core.settings.recovery)
        return ZC_FAIL(ZC_ERR_USAGE, "%s is for zerocast.recovery, which is off", engine->core.world->call);
    ZC_TRY(zc_core_check_present(&engine->core, ZC_OPTIMIZER_STATES | ZC_MASTER_WEIGHTS | ZC_MODEL_WEIGHTS));
    /* The other ranks would wait for this one's image. */
    if (keep_note(engine, note, note_bytes) != ZC_OK) {
        zc_fault_raise(&engine->core.world->fault, ZC_ERR_INPUT, "%s", zc_last_error());
        return ZC_ERR_INPUT;
    }
    bool follows_step = self->generation && self->is_due && !self->frozen_have_changed;
    return follows_step ? begin_next(engine) : zc_snapshots_take_now(engine);
}

zc_status zc_snapshot(zc_engine *engine, const void *note, size_t note_bytes) {
    ZC_NEED(engine);
    ZC_RETURN_CALL(engine->core.world, snapshot(engine, note, note_bytes));
}
