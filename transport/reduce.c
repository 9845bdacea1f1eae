#include "transport/reduce.h"

#include "cpu/kernels.h"

/* `b != b` lets a NaN win, as it does in a sum. */
#define COMBINE(op, a, b) \
    ((op) == ZC_SUM ? (a) + (b) : (b) != (b) || ((op) == ZC_MIN ? (b) < (a) : (b) > (a)) ? (b) : (a))

static void combine(void *totals, const void *values, zc_dtype dtype, zc_reduce_op op, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (dtype == ZC_I64) {
            int64_t *total = (int64_t *)totals + i, value = ((const int64_t *)values)[i];
            if (op == ZC_SUM)
                *total = (int64_t)((uint64_t)*total + (uint64_t)value);
            else if ((op == ZC_MIN) == (value < *total))
                *total = value;
        } else if (dtype == ZC_U8) {
            uint8_t *total = (uint8_t *)totals + i, value = ((const uint8_t *)values)[i];
            *total = (uint8_t)COMBINE(op, *total, value);
        } else if (dtype == ZC_F64) {
            double *total = (double *)totals + i, value = ((const double *)values)[i];
            *total = COMBINE(op, *total, value);
        } else {
            float *total = (float *)totals + i, value = zc_load(values, dtype, i);
            *total = COMBINE(op, *total, value);
        }
    }
}

void zc_reduce_in_order(zc_device *cpu, zc_reduce_op op, zc_dtype dtype, const void **sources, int source_count,
                        size_t count, void *out, void *scratch) {
    zc_dtype wide = zc_dtype_is_trainable(dtype) ? ZC_F32 : dtype;
    size_t summed = op == ZC_SUM && wide == ZC_F32 ? count - count % ZC_BLOCK : 0, rest = count - summed;
    cpu->sum(cpu, NULL, &(zc_sum_job){out, dtype, dtype, sources, (size_t)source_count, summed});
    cpu->convert(cpu, NULL, scratch, wide, zc_element(sources[0], dtype, summed), dtype, rest);
    for (int source = 1; source < source_count; source++)
        combine(scratch, zc_element(sources[source], dtype, summed), dtype, op, rest);
    cpu->convert(cpu, NULL, zc_element(out, dtype, summed), dtype, scratch, wide, rest);
}
