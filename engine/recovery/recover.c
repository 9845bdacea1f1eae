/* A whole recovery, from the caller's side. This rank ends its engine and its world, and keeps its images. Its agent
 * agrees with the others on the next view. The ranks of that form a new world, and fill a new engine from the images.
 * Only when that has a snapshot of its own do the old ones go, so a further loss just begins it again. */
#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"
#include "engine/checkpoint/load.h"
#include "engine/lifecycle.h"
#include "engine/recovery/membership.h"
#include "engine/recovery/restore.h"
#include "engine/recovery/snapshots.h"
#include "engine/world/agreement.h"
#include "engine/world/join.h"

enum { MOST_ATTEMPTS = 12, FAILURES_THAT_REPEAT = 3 };
/* A save that was cut short may have had a later id than any survivor knows. */
enum { SAVE_IDS_SKIPPED = 16 };
#define SLICE_S 0.25
#define QUIET_WAIT_S 10.0

typedef struct recovering {
    zc_world *world;
    zc_engine *engine; /* the old one, and later the new */
    zc_model *model;
    zc_settings settings;
    zc_text json;
    zc_generation *generations[2]; /* the one that was restored from, and a newer one that may not be whole */
    zc_recovery result;
    uint64_t steps;  /* that had ended */
    bool is_planned; /* no rank has been lost */
    char cause[ZC_FAULT_MAX];
    bool boundary_is_set, boundary;
} recovering;

static zc_status remember(recovering *r) {
    const zc_engine *engine = r->engine;
    zc_job_record *record = &r->world->member.record;
    r->settings = engine->first_settings;
    r->settings.trace_file[0] = '\0'; /* a trace is of the first steps */
    r->steps = r->world->member.is_new ? 0 : engine->progress.steps;
    r->boundary_is_set = engine->boundary_is_set;
    r->boundary = engine->boundary;
    r->result.former_rank = r->world->member.is_new ? -1 : r->world->place.rank;
    record->owner = engine->saving.owner;
    record->last_save_ms = engine->saving.last_ms;
    record->saves = engine->saving.durable;
    zc_text_printf(&r->json, "%s", zc_text_string(&engine->config));
    ZC_TRY(r->json.failed ? ZC_NO_MEMORY() : zc_model_copy(engine->core.model, &r->model));
    r->model->initializer = NULL;
    return r->world->member.is_new ? zc_membership_apply(engine) : ZC_OK;
}

static void stop_engine_and_world(recovering *r) {
    zc_world *world = r->world;
    zc_call_halt(world);
    if (r->engine) {
        zc_generation **its = &r->engine->snapshots.generation;
        if (*its && (*its)->memory && (*its)->images.own.stamps) {
            zc_generation_unpin(world, *its);
            r->generations[r->generations[0] != NULL] = *its;
            *its = NULL;
        }
        zc_engine_end(r->engine);
        r->engine = NULL;
    }
    zc_world_stop(world);
}

static zc_status await_view(recovering *r) {
    zc_world *world = r->world;
    zc_member_state *member = &world->member;
    zc_view *view = NULL;
    zc_agent_get_ready(member->agent, member->wants_to_leave);
    for (double waited = 0; !view && !r->result.has_left; waited += SLICE_S) {
        member->is_cut_off = true;
        ZC_TRY(zc_agent_await(member->agent, SLICE_S, &view, &r->result.has_left));
        if (!view && world->place.interrupted && world->place.interrupted(world->place.context))
            return ZC_FAIL(ZC_ERR_INTERRUPTED, "rank %d was interrupted in %s", world->place.rank, world->call);
        member->is_cut_off = false;
        if (!view && !r->result.has_left && r->settings.recovery == ZC_REPLACE &&
            zc_launcher_read(world->progress).has_vacancy)
            return ZC_FAIL(ZC_ERR_PEER, "%s; the job was told to stop, so no new rank will come, and it cannot save",
                           r->cause);
        if (!view && waited == QUIET_WAIT_S && (member->is_new || world->place.local_rank == 0))
            zc_log("note: %s", member->is_new ? "this rank waits for a place in the job"
                                              : "the recovery waits for ranks that are late, or yet to be replaced");
    }
    if (!view)
        return ZC_OK;
    r->result.must_stay = member->wants_to_leave;
    for (int rank = 0; member->view && rank < member->view->size; rank++)
        r->result.must_stay &= zc_view_find(view, member->view->members[rank].id) >= 0;
    free(member->view);
    member->view = view;
    return ZC_OK;
}

static zc_status form_world(recovering *r) {
    zc_world *world = r->world;
    const char *call = world->call;
    world->fault.recovers = true;
    world->call = NULL;
    zc_status status = zc_world_restart(world, world->member.view);
    world->call = call;
    if (status == ZC_OK)
        zc_agent_run(world->member.agent);
    /* Whatever keeps the ranks from meeting is most likely another loss. */
    else if (status != ZC_ERR_INTERRUPTED)
        zc_fault_raise(&world->fault, ZC_ERR_RECOVER, "%s", zc_last_error());
    return status;
}

/* ---- What new ranks lack ---- */

static zc_status share(zc_world *world, void *data, size_t bytes, int root) {
    return zc_call_collective(world, ZC_TASK_RECOVER, zc_broadcast_of(data, bytes, root));
}

/* A caller may have measured them, and all ranks must plan with the same. */
static zc_status share_layer_costs(const recovering *r, int root) {
    zc_layer_spec *costs = calloc((size_t)r->model->unit_count, sizeof *costs);
    zc_status status = zc_agree_on_status(r->world, costs ? ZC_OK : ZC_NO_MEMORY());
    for (int i = 0; costs && i < r->model->unit_count; i++)
        costs[i] = r->model->layers[i].spec;
    status = status == ZC_OK ? share(r->world, costs, (size_t)r->model->unit_count * sizeof *costs, root) : status;
    for (int i = 0; status == ZC_OK && costs && i < r->model->unit_count; i++) {
        costs[i].type = r->model->layers[i].spec.type;
        r->model->layers[i].spec = costs[i];
    }
    free(costs);
    return status;
}

static zc_status share_record(recovering *r) {
    enum { RANK_BITS = 16, SAVES_BITS = 16 };
    zc_world *world = r->world;
    zc_member_state *member = &world->member;
    const zc_job_record *record = &member->record;
    uint64_t knowledge = (record->recoveries.count << SAVES_BITS) + 2 * record->saves + (record->owner.run != 0);
    int64_t numbers[] = {member->has_record ? (int64_t)(knowledge << RANK_BITS) + ZC_MAX_VIEW - world->place.rank : 0,
                         (int64_t)r->steps, member->has_record && !r->is_planned};
    ZC_TRY(zc_call_together(world, ZC_TASK_RECOVER, 0, (zc_request){numbers, ZC_COUNT_OF(numbers)}));
    if (!numbers[0])
        return ZC_FAIL(ZC_ERR_PEER, "all the ranks that had the job's state are lost");
    int root = ZC_MAX_VIEW - (int)(numbers[0] % (1 << RANK_BITS));
    r->steps = (uint64_t)numbers[1];
    r->is_planned = !numbers[2];
    ZC_TRY(share(world, &member->record, sizeof member->record, root));
    ZC_TRY(share(world, r->cause, sizeof r->cause, root));
    ZC_TRY(share_layer_costs(r, root));
    member->has_record = true;
    if (!r->is_planned && r->steps <= record->failed_at && record->failures + 1 >= FAILURES_THAT_REPEAT)
        return ZC_FAIL(ZC_ERR_PEER, "the job has failed %d times without getting past step %llu, and gives up: %s",
                       FAILURES_THAT_REPEAT, (unsigned long long)record->failed_at + 1, r->cause);
    return ZC_OK;
}

/* ---- The new engine ---- */

static zc_status check_fallback(const recovering *r, const zc_restoration *found) {
    if (r->world->member.record.checkpoint.folder.text[0])
        return ZC_OK;
    if (!found->missing.length)
        return ZC_FAIL(ZC_ERR_PEER, "%s; there is no snapshot yet, nor a checkpoint to fall back to", r->cause);
    return ZC_FAIL(ZC_ERR_PEER,
                   "%s; no rank that is left has the state of rank %s, and there is no checkpoint to fall back to",
                   r->cause, zc_text_string(&found->missing));
}

static zc_status fall_back(recovering *r) {
    zc_job_record before = r->world->member.record;
    const char *tag = before.checkpoint.tag.text;
    zc_load_options options = {sizeof options, before.checkpoint.folder.text, *tag ? tag : NULL, .falls_back = true};
    ZC_TRY(zc_load_within_call(r->engine, &options, &r->result.checkpoint));
    if (r->result.checkpoint && r->engine->saving.owner.run == before.checkpoint.run)
        return ZC_OK;
    return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s; too much is lost for the memory, and %s no longer has this run's checkpoint",
                   r->cause, before.checkpoint.folder.text);
}

/* Taking its claim away keeps a rank that was given up from ever committing its save. */
static void take_over_saves(const recovering *r) {
    const zc_job_record *record = &r->world->member.record;
    zc_saving *saving = &r->engine->saving;
    saving->last_ms = (int64_t)zc_max((size_t)saving->last_ms, (size_t)record->last_save_ms);
    saving->durable = record->saves;
    saving->owner = (zc_owner){r->result.checkpoint ? saving->owner.run : record->owner.run,
                               record->owner.last_id ? record->owner.last_id + SAVE_IDS_SKIPPED : 0,
                               (int64_t)zc_max((size_t)(1000 * zc_calendar_time()), (size_t)saving->last_ms)};
    if (r->world->place.rank == 0 && record->saving_to.text[0])
        zc_commit_remove_leftovers(&(zc_commit){record->saving_to.text, .owner = saving->owner});
}

static zc_status make_engine(recovering *r, const zc_restoration *found) {
    zc_world *world = r->world;
    zc_generation *source = found->counts ? found->generation : NULL;
    ZC_TRY(found->counts ? ZC_OK : check_fallback(r, found));
    for (int i = 0; i < 2; i++)
        if (r->generations[i] != source)
            zc_generation_free(world, &r->generations[i]);
    r->generations[0] = source;
    r->generations[1] = NULL;
    if (source)
        zc_generation_keep_only(source, found->counts->version);
    if (found->counts) {
        r->settings.batch = found->counts->batch;
        r->settings.micro_batch = found->counts->micro_batch;
    }
    r->result.checkpoint = NULL;
    r->engine = calloc(1, sizeof *r->engine);
    if (r->engine)
        r->engine->core.world = world;
    zc_status status = zc_agree_on_status(world, r->engine ? ZC_OK : ZC_NO_MEMORY());
    if (status != ZC_OK || !r->engine)
        return status;
    ZC_TRY(zc_engine_set_up(r->engine, &(zc_blueprint){r->model, NULL, &r->settings, zc_text_string(&r->json)}));
    ZC_TRY(found->counts ? zc_restoration_apply(found, r->engine) : fall_back(r));
    take_over_saves(r);
    ZC_TRY(zc_snapshots_open(r->engine));
    r->engine->snapshots.is_restored = true;
    ZC_TRY(zc_snapshots_take_now(r->engine));
    r->engine->snapshots.is_restored = false;
    r->engine->snapshots.has_stepped = true;
    return zc_engine_start(r->engine);
}

static void write_history(recovering *r, double since) {
    zc_world *world = r->world;
    zc_member_state *member = &world->member;
    zc_job_record *record = &member->record;
    r->result.steps = r->engine->progress.steps;
    r->result.repeated_steps = r->steps - zc_min(r->steps, r->result.steps);
    zc_recovery_event *event = &record->recoveries.events[record->recoveries.count++ % ZC_RECOVERIES_KEPT];
    *event = (zc_recovery_event){r->result.steps, r->result.repeated_steps, (uint64_t)world->place.world_size,
                                 fmax(0, zc_calendar_time() - since)};
    snprintf(event->cause, sizeof event->cause, "%s", r->cause);
    record->recoveries.lost_s += event->lost_s;
    if (!r->is_planned) {
        record->failures = r->steps <= record->failed_at ? record->failures + 1 : 1;
        record->failed_at = zc_max(record->failed_at, r->steps);
    }
    if (!r->is_planned && strncmp(member->self.endpoint, "tcp:", strlen("tcp:")) == 0)
        memcpy(record->splits[record->split_count++ % ZC_SPLITS_KEPT], (uint64_t[]){record->view_id, member->view->id},
               sizeof record->splits[0]);
    record->view_id = member->view->id;
    member->wants_to_leave = member->wants_to_leave && !r->result.must_stay;
    if (world->place.rank == 0)
        zc_log("%s; the job goes on after step %llu with %d rank%s, from %s", r->cause,
               (unsigned long long)r->result.steps, world->place.world_size, world->place.world_size > 1 ? "s" : "",
               r->result.checkpoint ? r->result.checkpoint : "memory");
}

static zc_status attempt(recovering *r) {
    zc_restoration found = {0};
    stop_engine_and_world(r);
    ZC_TRY(await_view(r));
    if (r->result.has_left)
        return ZC_OK;
    ZC_TRY(form_world(r));
    ZC_TRY(share_record(r));
    zc_status status = zc_restoration_find(r->world, r->model, r->generations, &found);
    status = status == ZC_OK ? make_engine(r, &found) : status;
    const zc_job_record *record = &r->world->member.record;
    if (status == ZC_OK)
        write_history(r, found.counts ? found.counts->taken_at
                                      : fmax(record->recoveries.began_at, (double)record->last_save_ms / 1000));
    zc_restoration_free(&found);
    return status;
}

static zc_status recover(recovering *r) {
    zc_world *world = r->world;
    if (!zc_fault_raised(&world->fault))
        zc_snapshots_regroup(r->engine);
    if (world->fault.status != ZC_ERR_RECOVER)
        return zc_fault_check(&world->fault);
    snprintf(r->cause, sizeof r->cause, "%s", world->fault.sentence);
    r->is_planned = strcmp(r->cause, ZC_PLANNED_CHANGE) == 0;
    ZC_TRY(remember(r));
    for (int attempts = 1;; attempts++) {
        zc_status status = attempt(r);
        if (status == ZC_OK || world->fault.status != ZC_ERR_RECOVER)
            return status;
        r->is_planned = false;
        if (attempts == MOST_ATTEMPTS)
            return ZC_FAIL(ZC_ERR_PEER, "the recovery has been cut short %d times, and gives up: %s", attempts,
                           world->fault.sentence);
    }
}

/* What is left of the world can only be left. */
static void give_up(recovering *r, zc_status status) {
    zc_world *world = r->world;
    char sentence[ZC_ERROR_MAX];
    snprintf(sentence, sizeof sentence, "%s", r->result.has_left ? "this rank has left the job" : zc_last_error());
    zc_agent_close(&world->member.agent);
    if (!world->work)
        zc_fault_clear(&world->fault);
    zc_fault_raise(&world->fault, r->result.has_left ? ZC_ERR_USAGE : status, "%s", sentence);
    if (r->engine)
        zc_engine_end(r->engine);
    r->engine = NULL;
    world->member.has_left = r->result.has_left;
    if (r->result.has_left)
        zc_launcher_set_member(world->progress, world->member.slot, ZC_MEMBER_HAS_LEFT);
    else if (!world->member.is_cut_off && status != ZC_ERR_SYSTEM)
        zc_launcher_set_state(world->progress, ZC_LOSS_IS_FATAL);
    zc_set_error("%s", sentence);
}

zc_status zc_recover(zc_engine **engine, zc_recovery *recovery) {
    ZC_NEED(engine);
    ZC_NEED(*engine);
    ZC_NEED(recovery);
    zc_world *world = (*engine)->core.world;
    if (!(*engine)->core.settings.recovery)
        return ZC_FAIL(ZC_ERR_USAGE, "zerocast.recovery is off; set it to shrink or replace");
    if (world->is_in_pass)
        return ZC_FAIL(ZC_ERR_USAGE, "a recovery cannot begin within a layer's pass");
    ZC_TRY(zc_struct_write(recovery, &(zc_recovery){0}, sizeof *recovery, "zc_recovery"));
    recovering *r = calloc(1, sizeof *r);
    zc_status status = r ? zc_call_claim(world, __func__) : ZC_NO_MEMORY();
    if (status != ZC_OK || !r) {
        free(r);
        return status;
    }
    r->world = world;
    r->engine = *engine;
    status = recover(r);
    if (status != ZC_OK || r->result.has_left) {
        give_up(r, status);
    } else {
        r->engine->boundary_is_set = r->boundary_is_set;
        r->engine->boundary = r->boundary;
        r->result.note = r->engine->snapshots.note.data;
        r->result.note_bytes = r->engine->snapshots.note.length;
        zc_membership_arm(r->engine);
    }
    zc_generation_free(world, &r->generations[0]);
    zc_generation_free(world, &r->generations[1]);
    zc_struct_write(recovery, &r->result, sizeof r->result, "zc_recovery");
    *engine = r->engine;
    zc_model_destroy(&r->model);
    zc_text_free(&r->json);
    free(r);
    /* A fault that comes after success is for the next call to report. */
    world->call = world->gauges.waits_in = NULL;
    return status;
}

zc_status zc_hand_over(zc_world *world) {
    ZC_NEED(world);
    if (!world->fault.recovers)
        return ZC_FAIL(ZC_ERR_USAGE, "a rank can hand over only while it has an engine with zerocast.recovery on");
    world->member.wants_to_leave = true;
    return ZC_OK;
}
