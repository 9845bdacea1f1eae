/* The job's ranks as a mesh with named axes; zerocast.h has their order. */
#pragma once

#include "conf/settings.h"
#include "plan/placement.h"

static inline zc_axis zc_mesh_axis_of(const zc_settings *settings, int ranks, zc_mesh_axis name) {
    int stages = (int)settings->pipe_stages, tensor = (int)settings->degrees.tensor,
        sequence = (int)settings->degrees.sequence;
    switch (name) {
    case ZC_AXIS_DATA:
        return (zc_axis){ranks / stages / sequence / tensor, sequence * tensor};
    case ZC_AXIS_SEQUENCE:
        return (zc_axis){sequence, tensor};
    case ZC_AXIS_EXPERT:
        return (zc_axis){(int)settings->degrees.expert, 1};
    case ZC_AXIS_TENSOR:
        return (zc_axis){tensor, 1};
    case ZC_AXIS_PIPELINE:
        return (zc_axis){stages, ranks / stages};
    default:
        return (zc_axis){1, 1};
    }
}

static inline const char *zc_mesh_axis_name(zc_mesh_axis name) {
    static const char *const names[] = {"no", "data", "sequence", "expert", "tensor", "pipeline"};
    return names[name];
}

/* Whether the ranks of its groups take one path through the model. */
static inline bool zc_mesh_axis_is_in_step(zc_mesh_axis name) {
    return name == ZC_AXIS_SEQUENCE || name == ZC_AXIS_EXPERT || name == ZC_AXIS_TENSOR;
}
