#include "engine/groups.h"

#include <stdlib.h>

#include "engine/world/mesh.h"

static void add_axis(zc_rank_group *groups, zc_axis axis) {
    axis.stride = axis.size > 1 ? axis.stride : 1;
    while (groups->axis.size && (groups->axis.size != axis.size || groups->axis.stride != axis.stride))
        groups++;
    groups->axis = axis.size ? axis : groups->axis;
}

static void add_axes_of(const zc_plan *plan, const zc_placement *placement, zc_rank_group *groups) {
    const zc_axis reducing[] = {placement->owners, placement->shard_group, placement->replica_group};
    add_axis(groups, placement->hpz_group);
    if (placement->owners.stride > 1)
        add_axis(groups, zc_plan_slice_group(plan, placement));
    for (size_t i = 0; i < ZC_COUNT_OF(reducing); i++) {
        zc_axis node = zc_plan_node_group(plan, reducing[i]);
        add_axis(groups, reducing[i]);
        if (zc_plan_reads_in_place(plan, node) || zc_plan_reduces_in_switch(plan, node))
            add_axis(groups, node);
    }
}

zc_status zc_groups_list(zc_core *core, int **members) {
    zc_rank_group *groups = core->context.groups;
    size_t total = 1;
    for (int i = 0; i < core->plan->placement_count; i++)
        add_axes_of(core->plan, &core->plan->placements[i], groups);
    for (const zc_rank_group *group = groups; group->axis.size; group++)
        total += (size_t)group->axis.size;
    int *next = *members = calloc(total, sizeof *next);
    if (!next)
        return ZC_NO_MEMORY();
    for (zc_rank_group *group = groups; group->axis.size; group++) {
        group->ranks =
            group->axis.size == core->world->place.world_size ? (zc_ranks){0} : (zc_ranks){next, group->axis.size};
        for (int i = 0; i < group->axis.size; i++)
            *next++ = zc_axis_member(group->axis, core->context.rank, i);
    }
    return ZC_OK;
}

zc_status zc_groups_form(const zc_core *core) {
    for (const zc_rank_group *group = core->context.groups; group->axis.size; group++)
        ZC_TRY(zc_form_group(core->world, ZC_TASK_NEW_ENGINE, core->context.comm, group->axis, &group->ranks));
    return ZC_OK;
}
