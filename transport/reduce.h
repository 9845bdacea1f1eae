/* The arithmetic of an all-reduce on the CPU, which gives the same bits in every transport. */
#pragma once

#include "base/device.h"
#include "base/numbers.h"

/* Combines the sources in their order, 16-bit values in fp32. `out` may be one of them. `scratch` has room for `count`
 * values of 32 bits, or of `dtype` if that is wider. */
void zc_reduce_in_order(zc_device *cpu, zc_reduce_op op, zc_dtype dtype, const void **sources, int source_count,
                        size_t count, void *out, void *scratch);

/* Where a member's slice begins, when `count` values are shared out in whole blocks. */
static inline size_t zc_slice_start(size_t count, int member, int members) {
    return zc_min(count, zc_round_up(count * (size_t)member / (size_t)members, ZC_BLOCK));
}
