/* The groups of ranks in which an engine's collectives run. */
#include <stdlib.h>

#include "engine/engine.h"

typedef struct pattern {
    int count, stride;
} pattern;

static pattern pattern_of(const zc_plan *plan, zc_group_kind kind) {
    const pattern patterns[ZC_GROUP_KINDS] = {{plan->replicas, 1},
                                              {plan->ranks, 1},
                                              {plan->replicas / plan->ranks, plan->ranks},
                                              {plan->neighbours ? plan->neighbours : 1, 1}};
    return patterns[kind];
}

zc_status zc_groups_list(zc_engine *engine) {
    int rank = engine->world->place.rank,
        *next = engine->members = calloc((size_t)ZC_GROUP_KINDS * (size_t)engine->plan->replicas, sizeof(int));
    if (!next)
        return ZC_NO_MEMORY();
    for (zc_group_kind kind = 0; kind < ZC_GROUP_KINDS; kind++) {
        pattern its = pattern_of(engine->plan, kind);
        engine->rig.groups[kind] =
            its.count == engine->world->place.world_size ? (zc_ranks){0} : (zc_ranks){next, its.count};
        for (int i = 0; i < its.count; i++)
            *next++ = rank + (i - rank / its.stride % its.count) * its.stride;
    }
    return ZC_OK;
}

/* A transport keeps its groups for later engines. */
zc_status zc_groups_form(const zc_engine *engine) {
    zc_world *world = engine->world;
    for (zc_group_kind kind = 0; kind < ZC_GROUP_KINDS; kind++) {
        pattern its = pattern_of(engine->plan, kind);
        uint64_t name = (uint64_t)its.count << 32 | (uint64_t)its.stride << 1 | (engine->rig.comm != world->comm),
                 *formed = world->formed;
        while (formed < world->formed + ZC_MAX_FORMED && *formed && *formed != name)
            formed++;
        if (engine->rig.groups[kind].count <= 1)
            continue;
        if (formed == world->formed + ZC_MAX_FORMED)
            return ZC_FAIL(ZC_ERR_USAGE, "a world's engines group its ranks in at most %d ways", ZC_MAX_FORMED);
        if (!*formed)
            ZC_TRY(zc_meet(world, ZC_TASK_NEW_ENGINE, *formed = name,
                           (zc_errand){.new_group = &engine->rig.groups[kind], .comm = engine->rig.comm}));
    }
    return ZC_OK;
}
