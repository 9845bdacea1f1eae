/* Queues one pass of an update over this rank's shards, in the order that forward needs them: resident weights first,
 * and each kind unit by unit. The param-owner hears of each batch of units, so the next forward waits only for those
 * that it has come to. Offloaded state goes a piece at a time, and later pieces are read while earlier ones are
 * written.
 */
#pragma once

#include "actors/swapper/staging.h"

typedef struct zc_pass_cursor {
    bool is_past_resident;
    int bucket;
    size_t first;
} zc_pass_cursor;

typedef struct zc_update_pass {
    const zc_actor *actor;
    const zc_context *context;
    /* The optimizer's to fill in, for each tensor: all but its memory and extent. `updates` is 0 if it stands still. */
    zc_update_span *rules;
    zc_rule_kind kind;
    zc_update_job job; /* its spans are those that are not queued yet */
    zc_update_span *spans;
    zc_pass_cursor next;
    int batch_start;
    size_t batch_elements;
    zc_staging staging;
    zc_addresses addresses;
} zc_update_pass;

zc_status zc_update_pass_init(zc_update_pass *pass, const zc_actor *actor, const zc_context *context);
void zc_update_pass_free(zc_update_pass *pass);
/* Whether any of it needs the swapper. */
bool zc_update_is_offloaded(const zc_plan *plan);
/* The stream that follows all of it. */
zc_stream *zc_update_stream(const zc_context *context);

/* Starts reading the first pieces, before their gradients are known. */
void zc_update_pass_anticipate(const zc_update_pass *pass, zc_rule_kind kind);
/* ZC_RULE_BLEND takes only the buckets that go whole, and ZC_RULE_FOLLOW leaves the others to ZC_RULE_ADAM.
 * These two return true once all is queued. Until then, the swapper's answers go to the second. */
bool zc_update_pass_start(zc_update_pass *pass, zc_rule_kind kind, const zc_verdict *verdict);
bool zc_update_pass_continue(zc_update_pass *pass, const zc_message *answer);
