/* What the parts of an engine's caller side have in common. */
#pragma once

#include "actors/context.h"
#include "engine/world/calls.h"
#include "storage/volume.h"

typedef struct zc_core {
    zc_world *world;
    zc_model *model;
    zc_settings settings;
    zc_plan *plan;
    zc_context context;                /* as the actors see it */
    zc_volume volumes[ZC_ARENA_COUNT]; /* of the arenas on disk */
    unsigned offloaded;                /* the kinds of state that zc_offload_states has taken away */
    bool has_disk, has_vacant_arenas;
    bool follows_list; /* the engine is running the layers of a batch */
} zc_core;

static inline uint32_t zc_core_address(const zc_core *core, zc_role role) {
    return zc_address_of(&core->context, role);
}

static inline void zc_core_listen(const zc_core *core, zc_role role, zc_client client) {
    core->world->clients[core->context.engine][role] = client;
}

static inline zc_status zc_core_check_tensor(const zc_core *core, int tensor) {
    if (tensor < 0 || tensor >= core->model->tensor_count)
        return ZC_FAIL(ZC_ERR_INPUT, "there is no tensor %d; the model has %d", tensor, core->model->tensor_count);
    return ZC_OK;
}

static inline zc_status zc_core_check_unit(const zc_core *core, int unit) {
    if (unit < 0 || unit >= core->model->unit_count)
        return ZC_FAIL(ZC_ERR_INPUT, "there is no unit %d; the model has %d", unit, core->model->unit_count);
    return ZC_OK;
}

static inline zc_status zc_core_check_trains(const zc_core *core) {
    if (!core->plan->trains)
        return ZC_FAIL(ZC_ERR_USAGE, "this engine has no optimizer, so it is for evaluation only; set optimizer.type");
    return ZC_OK;
}

/* `kinds` is a set of zc_state_kind. */
static inline zc_status zc_core_check_present(const zc_core *core, unsigned kinds) {
    static const char *const names[] = {"optimizer's state", "master weights", "model's weights", "gradients",
                                        "gradient buffers"};
    if (core->offloaded & kinds)
        return ZC_FAIL(ZC_ERR_USAGE, "%s needs the %s, which offload_states has taken away; call reload_states first",
                       core->world->call, names[__builtin_ctz(core->offloaded & kinds)]);
    return ZC_OK;
}
