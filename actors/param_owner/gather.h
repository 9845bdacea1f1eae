/* The collectives that bring weights together. */
#pragma once

#include "actors/swapper/staging.h"

typedef struct zc_gatherer {
    const zc_context *context;
    zc_collective *collectives; /* room for one launch */
    size_t room;
    bool *has_second_copy; /* for each bucket, of its present weights; the same on all replicas */
} zc_gatherer;

zc_status zc_gatherer_init(zc_gatherer *gatherer, const zc_context *context);
void zc_gatherer_free(zc_gatherer *gatherer);

/* False if the second copy serves all of the unit. */
bool zc_gather_reads_shards(const zc_gatherer *gatherer, int unit);
/* One launch, from the shards at `addresses`. Without `memory`, this rank only lends them. */
void zc_gather_unit(zc_gatherer *gatherer, int unit, const zc_addresses *addresses, void *memory);
/* Brings every copy of these buckets up to date, if they are resident and this stage has them. */
void zc_gather_resident(zc_gatherer *gatherer, int first_bucket, int end_bucket, bool with_frozen);
void zc_gather_imported(const zc_gatherer *gatherer, const zc_bucket *bucket);
