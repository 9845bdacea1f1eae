#include "engine/recovery/restore.h"

#include <stdlib.h>

#include "engine/filling.h"
#include "engine/world/agreement.h"

/* Elements that move at a time. */
enum { LARGEST_RUN = 4 << 20, MISSING_SHOWN = 16 };
/* In a bid to hold an image. Its origin has it without a transfer in a job that keeps its size. */
enum { BY_ORIGIN = 1 << 20 };

void zc_restoration_free(zc_restoration *self) {
    free(self->counts);
    free(self->entries);
    free(self->holders);
    zc_text_free(&self->missing);
    *self = (zc_restoration){0};
}

/* ---- Finding ---- */

static zc_status find_largest(zc_world *world, int64_t *numbers, size_t count) {
    return zc_call_together(world, ZC_TASK_RECOVER, count, (zc_request){numbers, count});
}

static zc_status share(zc_world *world, void *data, size_t bytes, int64_t root) {
    return zc_call_collective(world, ZC_TASK_RECOVER, zc_broadcast_of(data, bytes, (int)root));
}

static void name_missing(zc_restoration *self, int ranks) {
    zc_text_free(&self->missing);
    for (int origin = 0, shown = 0; origin < ranks && shown <= MISSING_SHOWN; origin++)
        if (!self->holders[origin])
            zc_text_printf(&self->missing, shown++ == MISSING_SHOWN ? "%s..." : "%s%d",
                           self->missing.length ? ", " : "", origin);
}

/* A version counts only if every rank that is left of its generation has its counts. So each caller has seen that
 * step end. */
static zc_status try_version(zc_restoration *self, zc_world *world, const zc_model *model, uint64_t version, int ranks,
                             bool *is_whole) {
    const zc_generation *mine = self->generation;
    const zc_snapshot_counts *counts = zc_generation_counts(mine, version, world->sound_calls);
    int64_t rank = world->place.rank, numbers[] = {mine && !counts, counts ? rank : -1};
    size_t entries = (size_t)ranks + (size_t)world->place.world_size;
    ZC_TRY(find_largest(world, numbers, ZC_COUNT_OF(numbers)));
    if (numbers[0] || numbers[1] < 0)
        return ZC_OK;
    memset(self->holders, 0, entries * sizeof *self->holders);
    self->has_all = self->holders + ranks;
    self->ranks = ranks;
    self->has_all[rank] = mine && mine->is_shared;
    for (int origin = 0; mine && counts && origin < ranks; origin++)
        if (zc_generation_image(mine, origin, counts))
            self->holders[origin] = 1 + rank + (origin == mine->images.own.origin ? BY_ORIGIN : 0);
    ZC_TRY(zc_call_collective(world, ZC_TASK_RECOVER, zc_all_reduce_of(self->holders, entries, ZC_I64, ZC_MAX)));
    name_missing(self, ranks);
    if (self->missing.length)
        return ZC_OK;
    for (int origin = 0; origin < ranks; origin++)
        self->holders[origin] = self->holders[origin] % BY_ORIGIN - 1;
    size_t count_bytes = zc_snapshot_counts_bytes(model),
           entry_bytes = (size_t)model->tensor_count * sizeof(zc_image_entry);
    if (mine && counts) {
        memcpy(self->counts, counts, count_bytes);
        memcpy(self->entries, mine->entries, entry_bytes);
    }
    *is_whole = true;
    ZC_TRY(share(world, self->counts, count_bytes, numbers[1]));
    return share(world, self->entries, entry_bytes, numbers[1]);
}

static zc_status search(zc_restoration *self, zc_world *world, const zc_model *model,
                        zc_generation *const generations[2], bool *is_whole) {
    for (int64_t epoch = INT64_MAX; !*is_whole;) {
        int64_t newest = 0;
        for (int i = 0; i < 2; i++)
            if (generations[i] && (int64_t)generations[i]->epoch < epoch && (int64_t)generations[i]->epoch > newest)
                newest = (int64_t)generations[i]->epoch;
        ZC_TRY(find_largest(world, &newest, 1));
        if (!(epoch = newest))
            return ZC_OK;
        zc_generation *mine = NULL;
        for (int i = 0; i < 2; i++)
            mine = generations[i] && (int64_t)generations[i]->epoch == epoch ? generations[i] : mine;
        int64_t facts[] = {mine ? (int64_t)zc_max(mine->counts[0]->version, mine->counts[1]->version) : 0,
                           mine ? mine->ranks : 0};
        self->generation = mine;
        ZC_TRY(find_largest(world, facts, ZC_COUNT_OF(facts)));
        for (int64_t version = facts[0]; !*is_whole && version > 0 && version > facts[0] - 2; version--)
            ZC_TRY(try_version(self, world, model, (uint64_t)version, (int)facts[1], is_whole));
    }
    return ZC_OK;
}

zc_status zc_restoration_find(zc_world *world, const zc_model *model, zc_generation *const generations[2],
                              zc_restoration *self) {
    bool is_whole = false;
    *self = (zc_restoration){.counts = calloc(1, zc_snapshot_counts_bytes(model)),
                             calloc((size_t)model->tensor_count, sizeof(zc_image_entry)),
                             calloc(2 * (size_t)ZC_MAX_VIEW, sizeof(int64_t))};
    bool has_memory = self->counts && self->entries && self->holders;
    ZC_TRY(zc_agree_on_status(world, has_memory ? ZC_OK : ZC_NO_MEMORY()));
    zc_status status = has_memory ? search(self, world, model, generations, &is_whole) : ZC_NO_MEMORY();
    if (!is_whole) {
        free(self->counts);
        self->counts = NULL;
    }
    return status;
}

/* ---- Moving ---- */

typedef struct mover {
    const zc_restoration *from;
    zc_core *core;
    void *on_host, *on_device; /* room for a run; on a CPU rank there is only the first */
} mover;

/* Elements of one part of a tensor that one image has, and one rank needs. */
typedef struct run {
    int tensor, number, origin, taker;
    size_t before, at, count; /* in the image's part of the bucket, and in the taker's shard */
} run;

static zc_status store(const mover *self, const run *its, const char *values) {
    const zc_plan *plan = self->core->plan;
    const zc_bucket *bucket = zc_plan_bucket_of(plan, its->tensor);
    zc_dtype dtype = zc_image_dtype(plan, bucket, its->number);
    zc_copy copies[] = {
        {plan->places[its->tensor].bucket, zc_image_part(bucket, its->number), zc_bytes_of(dtype, its->at),
         zc_bytes_of(dtype, its->count), (void *)values, ZC_U8},
        {plan->places[its->tensor].bucket, ZC_PART_WEIGHTS, its->at, its->count, (void *)values, dtype}};
    return zc_ask(self->core->world, ZC_MESSAGE(COPY, zc_core_address(self->core, ZC_SWAPPER), copies,
                                                1 + (copies[0].part == ZC_PART_MASTERS), true));
}

static void copy_across(const zc_world *world, void *out, const void *in, size_t bytes) {
    world->device->convert(world->device, world->streams.collectives, out, ZC_U8, in, ZC_U8, bytes);
    zc_stream_drain(world->streams.collectives);
}

static zc_status transfer(const mover *self, bool is_send, int peer, void *values, size_t bytes) {
    zc_world *world = self->core->world;
    zc_transfer one = {is_send, peer, self->on_device ? self->on_device : values, bytes, ZC_U8};
    if (self->on_device && is_send)
        copy_across(world, self->on_device, values, bytes);
    ZC_TRY(zc_run_request(world, (zc_request){.drains = true, .transfers = &one, 1}));
    if (self->on_device && !is_send)
        copy_across(world, values, self->on_device, bytes);
    return ZC_OK;
}

static int giver_of(const zc_restoration *from, int origin, int taker) {
    return from->has_all[taker] ? taker : (int)from->holders[origin];
}

/* NULL after a failure. */
static char *section_of(const mover *self, int origin, bool is_trained) {
    const zc_restoration *from = self->from;
    const zc_image *image = zc_generation_image(from->generation, origin, from->counts);
    ZC_ASSERT(self->core->context.fault, image);
    return image ? image->sections[is_trained ? from->counts->version % 2 : ZC_FROZEN_SECTION] : NULL;
}

static zc_status move(const mover *self, const run *its) {
    const zc_restoration *from = self->from;
    const zc_bucket *bucket = zc_plan_bucket_of(self->core->plan, its->tensor);
    int rank = self->core->context.rank, giver = giver_of(from, its->origin, its->taker);
    zc_dtype dtype = zc_image_dtype(self->core->plan, bucket, its->number);
    size_t bytes = zc_bytes_of(dtype, its->count);
    if (rank != giver && rank != its->taker)
        return ZC_OK;
    if (rank != giver) {
        ZC_TRY(transfer(self, false, giver, self->on_host, bytes));
        return store(self, its, self->on_host);
    }
    char *values = section_of(self, its->origin, bucket->trainable);
    if (!values)
        return zc_fault_check(self->core->context.fault);
    values += from->entries[its->tensor].offsets[its->number] + zc_bytes_of(dtype, its->before);
    return rank == its->taker ? store(self, its, values) : transfer(self, true, its->taker, values, bytes);
}

/* The members of a replica group gather the rest of their shard from each other, unless that is in host memory. */
static zc_slice slice_for(const zc_plan *plan, int tensor, int rank) {
    bool offloads = plan->on_gpu && (plan->settings->offload_optimizer.tier || plan->settings->offload_param.tier);
    return (offloads ? zc_plan_shard_slice : zc_plan_owned_slice)(plan, tensor, rank);
}

/* All ranks go through the runs in one order, so each transfer finds its other end. */
static zc_status move_tensor(const mover *self, int tensor) {
    const zc_plan *plan = self->core->plan;
    const zc_bucket *bucket = zc_plan_bucket_of(plan, tensor);
    const zc_image_entry *entry = &self->from->entries[tensor];
    int first_rank = bucket->pipe_stage * plan->stage_ranks;
    for (int taker = first_rank; taker < first_rank + plan->stage_ranks; taker++) {
        zc_slice slice = slice_for(plan, tensor, taker);
        run its = {tensor, .taker = taker};
        for (size_t done = 0; done < slice.padded; done += its.count) {
            its.origin = zc_image_locate(entry, taker % zc_slice_count(bucket), slice.first + done, &its.before);
            its.at = slice.at + done;
            its.count = zc_min(zc_min(slice.padded - done, entry->owned - its.before), LARGEST_RUN);
            for (its.number = 0; its.number <= bucket->states; its.number++)
                ZC_TRY(move(self, &its));
        }
    }
    return ZC_OK;
}

/* Its length comes first. The ranks keep their order, so each gets a note of its own pipeline stage. */
static zc_status move_note(const mover *self, int taker, zc_text *note) {
    int rank = self->core->context.rank, origin = taker * self->from->ranks / self->core->world->place.world_size;
    int giver = giver_of(self->from, origin, taker);
    char *next = rank == giver ? section_of(self, origin, true) : NULL;
    uint64_t bytes = 0;
    if (rank != taker && !next)
        return zc_fault_check(self->core->context.fault);
    if (next)
        memcpy(&bytes, next, sizeof bytes);
    ZC_TRY(giver == taker ? ZC_OK : transfer(self, rank == giver, giver + taker - rank, &bytes, sizeof bytes));
    for (size_t done = 0, count; done < bytes; done += count) {
        char *piece = next ? next + sizeof bytes + done : self->on_host;
        count = zc_min(bytes - done, LARGEST_RUN);
        ZC_TRY(giver == taker ? ZC_OK : transfer(self, rank == giver, giver + taker - rank, piece, count));
        if (rank == taker)
            zc_text_append(note, piece, count);
    }
    return note->failed ? ZC_NO_MEMORY() : ZC_OK;
}

static void restore_counts(const zc_snapshot_counts *counts, zc_engine *engine) {
    const zc_model *model = engine->core.model;
    zc_progress_copy(&engine->progress,
                     &(zc_progress){counts->steps, counts->skipped_steps, counts->updates, counts->scaler,
                                    (zc_rule_inputs *)counts->groups,
                                    (uint64_t *)(counts->groups + model->group_count)},
                     engine->core.plan);
    engine->samples = counts->samples;
    engine->progress_is_edited = true;
}

zc_status zc_restoration_apply(const zc_restoration *from, zc_engine *engine) {
    zc_core *core = &engine->core;
    zc_device *device = core->world->device;
    size_t room = LARGEST_RUN * sizeof(float);
    mover self = {from, core, malloc(room)};
    zc_status status = !self.on_host        ? ZC_NO_MEMORY()
                       : core->plan->on_gpu ? device->reserve(device, room, &self.on_device)
                                            : ZC_OK;
    status = zc_agree_on_status(core->world, status);
    for (int tensor = 0; status == ZC_OK && tensor < core->model->tensor_count; tensor++)
        status = core->model->tensors[tensor].original == tensor ? move_tensor(&self, tensor) : ZC_OK;
    for (int taker = 0; status == ZC_OK && taker < core->world->place.world_size; taker++)
        status = move_note(&self, taker, &engine->snapshots.note);
    /* A GPU's release waits for all of its work, so no peer may still be waiting for this rank's. */
    status = status == ZC_OK ? zc_call_together_idle(core->world, ZC_TASK_RECOVER, 0) : status;
    if (zc_fault_raised(&core->world->fault))
        zc_call_halt(core->world);
    if (self.on_device)
        device->release(device, self.on_device, room);
    free(self.on_host);
    ZC_TRY(status);
    restore_counts(from->counts, engine);
    return zc_fill_copies(engine, ZC_TASK_RECOVER, true);
}
