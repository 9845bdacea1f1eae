/* Where the gathered units lie. They go to the two ends of the pool in turn, so that any two neighbours fit a pool of
 * their joint size, whatever came before them. */
#pragma once

#include "plan/plan.h"

enum { ZC_NO_UNIT = -1 };

typedef struct zc_unit_pool {
    const zc_plan *plan;
    int first; /* its units form a list, by address */
    struct zc_pooled {
        size_t at;
        int next;
    } * units;
} zc_unit_pool;

zc_status zc_unit_pool_init(zc_unit_pool *pool, const zc_plan *plan);
void zc_unit_pool_free(zc_unit_pool *pool);
/* False if there is no room. */
bool zc_unit_pool_add(zc_unit_pool *pool, int unit);
void zc_unit_pool_remove(zc_unit_pool *pool, int unit);
