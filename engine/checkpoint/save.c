#include "engine/checkpoint/save.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/machine.h"
#include "engine/checkpoint/save_layout.h"
#include "engine/disks.h"
#include "engine/world/agreement.h"
#include "plan/memory.h"
#include "storage/checkpoint/reader.h"

/* Blocks through which a save without a snapshot streams. */
enum { FEWEST_SLOTS = 1, MOST_SLOTS = 32 };

/* Rank 0 chooses it. */
typedef struct identity {
    uint64_t run, id;
    int64_t saved_at_ms;
    zc_tag tag;
} identity;

static void free_job(zc_engine *engine) {
    zc_save_job *job = engine->saving.job;
    if (!job)
        return;
    if (job->commit.folder && !job->outcome.committed && engine->core.world->place.rank == 0)
        zc_commit_abandon(&job->commit);
    if (job->ring != engine->core.context.arenas[ZC_ARENA_SNAPSHOT])
        zc_pages_release(job->ring, job->slots * ZC_CHECKED_BLOCK);
    zc_pages_release(job->header, job->header_bytes);
    zc_pages_release(job->tail, job->tail_bytes);
    zc_volume_close(&job->volume);
    zc_text_free(&job->commit.manifest);
    free((char *)job->commit.folder);
    free(job->segments);
    free(job->checksums);
    free(job);
    engine->saving.job = NULL;
    engine->saving.job_has_ended = false;
}

void zc_saving_free(zc_engine *engine) {
    if (engine->saving.chores)
        engine->core.world->cpu->stream_destroy(engine->saving.chores);
    free_job(engine);
}

static void take_outcome(void *context, const zc_message *answer) {
    zc_engine *engine = context;
    (void)answer;
    engine->saving.job_has_ended = true;
    if (zc_saving_has_failed(engine))
        return;
    engine->saving.durable++;
    zc_job_record *record = &engine->core.world->member.record;
    const zc_commit *commit = &engine->saving.job->commit;
    if (engine->saving.job_is_whole) {
        record->checkpoint.folder = record->saving_to;
        record->checkpoint.tag = commit->marks_latest ? (zc_tag){""} : commit->tag;
        record->checkpoint.run = commit->owner.run;
    }
    free_job(engine);
}

void zc_saving_init(zc_engine *engine) {
    zc_core_listen(&engine->core, ZC_SWAPPER, (zc_client){take_outcome, engine});
}

bool zc_saving_has_failed(const zc_engine *engine) {
    return engine->saving.job_has_ended && engine->saving.job->outcome.failure[0];
}

zc_status zc_saving_finish(zc_engine *engine) {
    while (engine->saving.job && !engine->saving.job_has_ended)
        ZC_TRY(zc_await_answer(engine->core.world));
    const zc_save_job *job = engine->saving.job;
    if (!job)
        return ZC_OK;
    zc_set_error("the checkpoint %s was %s: %s", job->commit.tag.text,
                 job->outcome.committed ? "written, but may not last or be the latest" : "not saved",
                 job->outcome.failure);
    free_job(engine);
    return ZC_ERR_CHECKPOINT;
}

static identity propose_identity(const zc_engine *engine, const char *tag) {
    const zc_owner *owner = &engine->saving.owner;
    identity mine = {owner->run ? owner->run : zc_random() | 1, zc_owner_next_id(owner),
                     (int64_t)zc_max((size_t)(1000 * zc_calendar_time()), (size_t)engine->saving.last_ms + 1),
                     zc_automatic_tag(engine->progress.steps)};
    if (tag)
        snprintf(mine.tag.text, sizeof mine.tag.text, "%s", tag);
    return mine;
}

static zc_status compare_tags(const zc_engine *engine, const char *mine, const char *first) {
    zc_tag_rule rule = engine->core.settings.checkpoint.tag_rule;
    if (strcmp(mine, first) == 0 || rule == ZC_TAGS_IGNORE)
        return ZC_OK;
    zc_set_error("rank %d has the tag %s, and rank 0 %s", engine->core.world->place.rank, mine, first);
    if (rule == ZC_TAGS_WARN)
        zc_log("warning: %s, which is used", zc_last_error());
    return rule == ZC_TAGS_WARN ? ZC_OK : ZC_ERR_INPUT;
}

static zc_status reserve_ring(const zc_engine *engine, zc_save_job *job) {
    job->slots = engine->core.plan->arenas[ZC_ARENA_SNAPSHOT].bytes / ZC_CHECKED_BLOCK;
    if (job->slots) {
        job->ring = engine->core.context.arenas[ZC_ARENA_SNAPSHOT];
        return ZC_OK;
    }
    uint64_t limit = (uint64_t)engine->core.settings.memory_limit,
             used = zc_plan_footprint(engine->core.plan).by_tier[ZC_TIER_DEVICE];
    size_t spare = limit && !engine->core.plan->on_gpu ? (limit - used) / ZC_CHECKED_BLOCK : MOST_SLOTS;
    job->slots = zc_max(FEWEST_SLOTS, zc_min(zc_min(spare, MOST_SLOTS), job->payload / ZC_CHECKED_BLOCK));
    return zc_pages_reserve(job->slots * ZC_CHECKED_BLOCK, (void **)&job->ring);
}

/* When the network is cut, both halves of a job may go on. Only the one that saves first may go on saving. */
static zc_status check_no_other_half(zc_world *world, const char *folder) {
    const zc_job_record *record = &world->member.record;
    for (size_t i = 0; i < zc_min(record->split_count, ZC_SPLITS_KEPT); i++) {
        bool is_ours;
        ZC_TRY(zc_folder_claim_succession(folder, record->splits[i][0], record->splits[i][1], &is_ours));
        if (!is_ours)
            zc_fault_raise(&world->fault, ZC_ERR_PEER,
                           "ranks that were given up for lost have gone on with the job, and have saved to %s", folder);
    }
    return zc_fault_check(&world->fault);
}

static zc_status begin(zc_engine *engine, const zc_save_options *options, zc_tag tag) {
    zc_path *saving_to = &engine->core.world->member.record.saving_to;
    snprintf(saving_to->text, sizeof saving_to->text, "%s", options->folder);
    engine->saving.job_is_whole = true;
    for (int i = 0; options->without_frozen && i < engine->core.plan->bucket_count; i++)
        engine->saving.job_is_whole &= engine->core.plan->buckets[i].trainable;
    zc_save_job *job = engine->saving.job = calloc(1, sizeof *job);
    const char *folder = job ? strdup(options->folder) : NULL;
    if (!folder)
        return ZC_NO_MEMORY();
    job->commit = (zc_commit){.folder = folder,
                              .tag = tag,
                              .owner = engine->saving.owner,
                              .is_automatic = !options->tag,
                              .marks_latest = !options->leaves_latest,
                              .overwrites = engine->core.settings.checkpoint.overwrites,
                              .keep = engine->core.settings.checkpoint.keep};
    if (engine->core.world->place.rank)
        return ZC_OK;
    ZC_TRY(check_no_other_half(engine->core.world, options->folder));
    /* Each commit removes leftovers too, but what a crash has left may take the room that the first save needs. */
    if (!engine->saving.durable)
        zc_commit_remove_leftovers(&job->commit);
    ZC_TRY(zc_commit_begin(&job->commit));
    return zc_write_manifest(engine, options->without_frozen, &job->commit);
}

static zc_status prepare(zc_engine *engine, const zc_save_options *options) {
    zc_world *world = engine->core.world;
    zc_save_job *job = engine->saving.job;
    zc_path folder = zc_path_join(options->folder, job->commit.tag.text);
    zc_file_name name = zc_shard_file_name(job->commit.owner.run, job->commit.owner.last_id, world->place.rank);
    ZC_TRY(zc_lay_out_file(engine, options, name.text, job));
    ZC_TRY(reserve_ring(engine, job));
    ZC_TRY(zc_pages_reserve(job->tail_bytes, (void **)&job->tail));
    ZC_TRY(zc_disks_start(&engine->core));
    if (!engine->saving.chores)
        ZC_TRY(world->cpu->stream_new(world->cpu, &engine->saving.chores));
    job->chores = engine->saving.chores;
    ZC_TRY(zc_folder_make(folder.text));
    /* Between nodes a mark has shown that, since a listing may be stale there. */
    if (world->place.local_size == world->place.world_size && !zc_claim_exists(folder.text, &job->commit.owner.last_id))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%s lacks the save that rank 0 has begun; the ranks have named different folders, or another "
                       "job has taken the tag",
                       folder.text);
    uint64_t bytes = job->header_bytes + job->payload / ZC_CHECKED_BLOCK * ZC_CHECKED_BLOCK +
                     zc_round_up(job->tail_bytes, ZC_SECTOR);
    return zc_volume_create(zc_path_join(folder.text, name.text).text, bytes, &job->volume);
}

static zc_status check_options(const zc_engine *engine, const zc_save_options *given, zc_save_options *options) {
    ZC_TRY(zc_struct_read(options, sizeof *options, given, "zc_save_options"));
    if (!options->folder || !*options->folder)
        return ZC_FAIL(ZC_ERR_INPUT, "a checkpoint needs a folder");
    ZC_TRY(zc_core_check_present(&engine->core, ZC_OPTIMIZER_STATES | ZC_MASTER_WEIGHTS | ZC_MODEL_WEIGHTS));
    return options->tag ? zc_tag_check(options->tag) : ZC_OK;
}

static void abandon(zc_engine *engine, const char *folder, const char *tag) {
    if (engine->saving.job && engine->saving.job->volume.file_count)
        unlink(engine->saving.job->volume.files[0].name);
    free_job(engine);
    rmdir(zc_path_join(folder, tag).text);
}

static zc_status check_folder_is_shared(zc_engine *engine, const char *folder, uint64_t mark) {
    zc_world *world = engine->core.world;
    bool leads = world->place.rank == 0;
    if (world->place.local_size == world->place.world_size)
        return ZC_OK;
    ZC_TRY(zc_agree_on_status(world, leads ? zc_folder_leave_mark(folder, mark) : ZC_OK));
    zc_status status = zc_agree_on_status(world, zc_folder_find_mark(folder, mark));
    if (leads)
        zc_folder_remove_mark(folder, mark);
    return status;
}

static zc_status save(zc_engine *engine, const zc_save_options *given) {
    zc_world *world = engine->core.world;
    zc_save_options options = {0};
    ZC_TRY(zc_check_has_joined(world));
    zc_status status = check_options(engine, given, &options);
    ZC_TRY(zc_call_together(world, ZC_TASK_SAVE, zc_mix((uint64_t)engine->core.context.engine, options.without_frozen),
                            (zc_request){.drains = true}));
    ZC_TRY(zc_agree_on_status(world, status));
    ZC_TRY(zc_saving_finish(engine));
    identity mine = propose_identity(engine, options.tag), chosen = mine;
    ZC_TRY(zc_agree_with_first(world, &chosen, sizeof chosen));
    ZC_TRY(check_folder_is_shared(engine, options.folder, chosen.id));
    engine->saving.owner.run = chosen.run;
    engine->saving.owner.last_id = chosen.id;
    engine->saving.last_ms = chosen.saved_at_ms;
    status = compare_tags(engine, mine.tag.text, chosen.tag.text);
    status = zc_agree_on_status(world, status == ZC_OK ? begin(engine, &options, chosen.tag) : status);
    if (status == ZC_OK)
        status = zc_agree_on_status(world, prepare(engine, &options));
    if (status != ZC_OK) {
        abandon(engine, options.folder, chosen.tag.text);
        return status;
    }
    ZC_TRY(zc_ask(world, ZC_MESSAGE(SAVE, zc_core_address(&engine->core, ZC_SWAPPER), engine->saving.job)));
    return engine->core.settings.checkpoint.background ? ZC_OK : zc_saving_finish(engine);
}

zc_status zc_save_checkpoint(zc_engine *engine, const zc_save_options *options) {
    ZC_NEED(engine);
    ZC_NEED(options);
    ZC_RETURN_CALL(engine->core.world, save(engine, options));
}

zc_status zc_await_checkpoint(zc_engine *engine) {
    ZC_NEED(engine);
    ZC_RETURN_CALL(engine->core.world, zc_saving_finish(engine));
}
