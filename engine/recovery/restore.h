/* Finds the newest snapshot that the ranks have whole between them, and moves it into the shards of a new plan. */
#pragma once

#include "engine/engine.h"

typedef struct zc_restoration {
    zc_generation *generation;  /* that it is from; NULL on a rank that had no part in that */
    zc_snapshot_counts *counts; /* NULL if no snapshot is whole */
    zc_image_entry *entries;
    /* For each rank then, the one that has its image now; and for each rank now, whether it has every image. */
    int64_t *holders, *has_all;
    int ranks;       /* then */
    zc_text missing; /* the ranks whose images nobody has */
} zc_restoration;

/* Both are collective. Either generation may be NULL. */
zc_status zc_restoration_find(zc_world *world, const zc_model *model, zc_generation *const generations[2],
                              zc_restoration *restoration);
zc_status zc_restoration_apply(const zc_restoration *restoration, zc_engine *engine);
void zc_restoration_free(zc_restoration *restoration);
