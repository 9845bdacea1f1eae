#include "actors/param_owner/pool.h"

#include <stdlib.h>

zc_status zc_unit_pool_init(zc_unit_pool *pool, const zc_plan *plan) {
    *pool = (zc_unit_pool){plan, ZC_NO_UNIT, calloc((size_t)plan->unit_count, sizeof *pool->units)};
    return pool->units ? ZC_OK : ZC_NO_MEMORY();
}

void zc_unit_pool_free(zc_unit_pool *pool) {
    free(pool->units);
}

/* Into the first gap that is large enough, at the side that is nearer to an end of the pool. */
bool zc_unit_pool_add(zc_unit_pool *pool, int unit) {
    size_t size = pool->plan->pool_elements, elements = pool->plan->units[unit].gathered, begin = 0;
    int *link = &pool->first;
    for (; *link != ZC_NO_UNIT && pool->units[*link].at - begin < elements; link = &pool->units[*link].next)
        begin = pool->units[*link].at + pool->plan->units[*link].gathered;
    size_t end = *link == ZC_NO_UNIT ? size : pool->units[*link].at;
    if (end - begin < elements)
        return false;
    /* A pool of any size leaves a unit at its far end on a block. */
    pool->units[unit] = (struct zc_pooled){size - end < begin ? (end - elements) / ZC_BLOCK * ZC_BLOCK : begin, *link};
    pool->units[unit].at = zc_max(pool->units[unit].at, begin);
    *link = unit;
    return true;
}

void zc_unit_pool_remove(zc_unit_pool *pool, int unit) {
    int *link = &pool->first;
    while (*link != unit)
        link = &pool->units[*link].next;
    *link = pool->units[unit].next;
}
