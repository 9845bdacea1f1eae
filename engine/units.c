#include "engine/units.h"

#include <limits.h>
#include <stdlib.h>

#include "engine/arenas.h"

enum { NONE = -1 };

typedef struct zc_gathered_unit {
    void *granted;
    zc_event event;
    int holds;
    int resident_end; /* its resident weights are those of buckets before this one */
    bool lacks_room;
} gathered_unit;

static zc_status tell_owner(const zc_units *self, zc_message *message) {
    message->to = zc_core_address(self->core, ZC_PARAM_OWNER);
    return zc_tell(self->core->world, message);
}

static void take_answer(void *context, const zc_message *answer) {
    zc_units *self = context;
    if (answer->type == ZC_MSG_GRANT) {
        self->gathered[answer->grant.unit].granted = answer->grant.memory;
        self->gathered[answer->grant.unit].event = answer->grant.event;
    } else if (answer->type == ZC_MSG_SHORTAGE) {
        self->gathered[answer->shortage.unit].lacks_room = true;
    } else {
        for (int i = self->refreshed_end; i < answer->refreshed.end_bucket && i <= self->core->plan->bucket_count; i++)
            self->refreshed[i] = answer->refreshed.event;
        self->refreshed_end = answer->refreshed.end_bucket;
    }
}

zc_status zc_units_init(zc_units *self, zc_core *core) {
    const zc_plan *plan = core->plan;
    *self = (zc_units){core,
                       calloc((size_t)core->model->unit_count, sizeof(int)),
                       .lingering = NONE,
                       calloc((size_t)plan->unit_count, sizeof(gathered_unit)),
                       INT_MAX,
                       calloc((size_t)plan->bucket_count + 1, sizeof(zc_event))};
    if (!self->counts || !self->gathered || !self->refreshed)
        return ZC_NO_MEMORY();
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++)
        if (bucket->resident && bucket->trainable && bucket->original >= self->gathered[bucket->unit].resident_end)
            self->gathered[bucket->unit].resident_end = bucket->original + 1;
    zc_core_listen(core, ZC_PARAM_OWNER, (zc_client){take_answer, self});
    return ZC_OK;
}

void zc_units_free(zc_units *self) {
    free(self->counts);
    free(self->gathered);
    free(self->refreshed);
}

/* ---- Updates ---- */

static zc_status await_refreshed(const zc_units *self, int end_bucket) {
    while (self->refreshed_end < end_bucket)
        ZC_TRY(zc_await_answer(self->core->world));
    return ZC_OK;
}

static zc_status expect_refresh(zc_units *self) {
    ZC_TRY(await_refreshed(self, INT_MAX));
    self->refreshed_end = 0;
    return ZC_OK;
}

zc_status zc_units_expect_update(zc_units *self) {
    ZC_TRY(expect_refresh(self));
    return self->core->plan->pool_elements ? tell_owner(self, ZC_MESSAGE(EMPTY_POOL, 0, 0)) : ZC_OK;
}

zc_status zc_units_await_update(zc_units *self) {
    ZC_TRY(await_refreshed(self, INT_MAX));
    zc_caller_follows(self->core->world, self->refreshed[self->core->plan->bucket_count]);
    return ZC_OK;
}

zc_status zc_units_publish(zc_units *self, zc_change change, int tensor) {
    ZC_TRY(expect_refresh(self));
    ZC_TRY(tell_owner(self, ZC_MESSAGE(PUBLISH, 0, change, tensor)));
    ZC_TRY(await_refreshed(self, INT_MAX));
    return zc_run_request(self->core->world, (zc_request){.drains = true});
}

/* ---- Holds ---- */

static zc_status give_back(zc_units *self, int unit) {
    self->gathered[unit].granted = NULL;
    return tell_owner(self, ZC_MESSAGE(RELEASE, 0, unit, self->core->world->caller_event));
}

static zc_status end_lingering(zc_units *self) {
    int unit = self->lingering;
    self->lingering = NONE;
    return unit == NONE ? ZC_OK : give_back(self, unit);
}

zc_status zc_units_check_released(zc_units *self) {
    for (int unit = 0; self->total; unit++)
        if (self->counts[unit])
            return ZC_FAIL(ZC_ERR_USAGE, "%s: unit %s is still acquired; release it first", self->core->world->call,
                           self->core->model->unit_names[unit]);
    return end_lingering(self);
}

static zc_status ask_for(zc_units *self, int unit, bool window_ends, void *memory) {
    gathered_unit *state = &self->gathered[unit];
    zc_world *world = self->core->world;
    state->lacks_room = false;
    ZC_TRY(tell_owner(self, ZC_MESSAGE(ACQUIRE, 0, unit, window_ends, memory,
                                       state->granted ? world->caller_event : zc_record_caller(world))));
    while (!state->granted && !state->lacks_room)
        ZC_TRY(zc_await_answer(world));
    return ZC_OK;
}

/* The param-owner releases this memory. */
static zc_status ask_beyond_the_pool(zc_units *self, int unit, bool window_ends) {
    const zc_core *core = self->core;
    size_t bytes = core->plan->units[unit].gathered * zc_dtype_size(core->settings.dtype);
    void *memory;
    if (core->world->device->reserve(core->world->device, bytes, &memory) != ZC_OK)
        return ZC_FAIL(ZC_ERR_MEMORY, "rank %d has no %s for one more unit; hold fewer at a time", core->context.rank,
                       zc_bytes_label(bytes).text);
    return ask_for(self, unit, window_ends, memory);
}

static zc_status fetch(zc_units *self, int unit, bool window_ends) {
    if (self->lingering == unit) {
        self->lingering = NONE;
        return ZC_OK;
    }
    ZC_TRY(end_lingering(self));
    ZC_TRY(zc_arena_restore(self->core, ZC_ARENA_GATHERED));
    ZC_TRY(ask_for(self, unit, window_ends, NULL));
    if (self->gathered[unit].lacks_room)
        ZC_TRY(ask_beyond_the_pool(self, unit, window_ends));
    zc_caller_follows(self->core->world, self->gathered[unit].event);
    return ZC_OK;
}

/* Between a pipeline's batches no gather has a place, so a hold reaches only the resident tensors. */
static bool is_fetched(const zc_core *core, int unit) {
    return core->plan->units[unit].gathered && (core->plan->pipeline.stages == 1 || core->follows_list);
}

bool zc_unit_has_resident(const zc_plan *plan, int unit) {
    const zc_unit *its = &plan->units[unit];
    bool has = !its->gathered;
    for (int i = 0; i < its->bucket_count; i++)
        has |= plan->buckets[its->first_bucket + i].resident;
    return has;
}

zc_status zc_units_acquire(zc_units *self, int callers_unit, bool window_ends) {
    const zc_core *core = self->core;
    ZC_TRY(zc_core_check_present(core, ZC_MODEL_WEIGHTS));
    ZC_TRY(zc_arenas_populate(self->core));
    int unit = core->plan->unit_of[callers_unit];
    gathered_unit *state = &self->gathered[unit];
    if (is_fetched(core, unit) && state->holds == 0)
        ZC_TRY(fetch(self, unit, window_ends));
    ZC_TRY(await_refreshed(self, state->resident_end));
    if (state->resident_end)
        zc_caller_follows(core->world, self->refreshed[state->resident_end - 1]);
    state->holds++;
    self->counts[callers_unit]++;
    self->total++;
    if (!core->follows_list)
        zc_gauges_note(&core->world->gauges, "acquired %s", core->model->unit_names[callers_unit]);
    return ZC_OK;
}

zc_status zc_units_release(zc_units *self, int callers_unit) {
    const zc_core *core = self->core;
    /* Within a pass, one hold is the engine's own. */
    if (self->counts[callers_unit] <= core->world->is_in_pass * core->follows_list)
        return ZC_FAIL(ZC_ERR_USAGE, "zc_release: unit %s is not acquired", core->model->unit_names[callers_unit]);
    int unit = core->plan->unit_of[callers_unit];
    zc_record_caller(core->world);
    self->counts[callers_unit]--;
    self->total--;
    if (--self->gathered[unit].holds || !is_fetched(core, unit))
        return ZC_OK;
    if (!core->plan->units[unit].joined)
        return give_back(self, unit);
    ZC_TRY(end_lingering(self));
    self->lingering = unit;
    return ZC_OK;
}

zc_status zc_units_find_weights(const zc_units *self, int tensor, const void **weights) {
    const zc_core *core = self->core;
    const zc_tensor_spec *spec = &core->model->tensors[tensor].spec;
    if (!self->counts[spec->unit])
        return ZC_FAIL(ZC_ERR_USAGE, "zc_weights: acquire unit %s before reading %s",
                       core->model->unit_names[spec->unit], spec->name);
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, tensor);
    if (!bucket->resident && !is_fetched(core, bucket->unit))
        return ZC_FAIL(ZC_ERR_USAGE, "zc_weights: in a pipeline, %s is at hand only within its passes", spec->name);
    void *start = bucket->resident
                      ? zc_part_start(&core->context, bucket, ZC_PART_WEIGHTS)
                      : zc_element(self->gathered[bucket->unit].granted, core->settings.dtype, bucket->gathered_at);
    *weights = zc_element(start, bucket->dtype, core->plan->places[tensor].at);
    return ZC_OK;
}
