/* What the toy's passes saw of the weights. Gradients alone would not show a wrong weight that only forward reads, a
 * frozen one, or a replica's copy after the last step. */
#include <stdlib.h>

#include "tests/support/suite.h"
#include "tests/support/toy.h"

typedef struct view {
    int step, tensor;
    size_t offset;
} view;

/* `values` is on the device of a GPU run, whose host must not wait for it. */
static _Thread_local struct {
    view *list;
    float *values;
    size_t count, limit, filled;
} seen;

void toy_views_open(const toy_run *run, int passes) {
    size_t elements = 0;
    for (int tensor = 0; tensor < TOY_TENSORS; tensor++)
        elements += toy_tensors[tensor].count * (size_t)passes;
    seen.count = seen.filled = 0;
    seen.limit = (size_t)passes * TOY_TENSORS;
    seen.list = calloc(seen.limit, sizeof *seen.list);
    seen.values = run->gpu ? run->gpu->reserve(elements) : calloc(elements, sizeof *seen.values);
    EXPECT(seen.list && seen.values);
}

void toy_view(const toy_run *run, zc_engine *engine, int step, int tensor, void *stream) {
    if (!seen.list)
        return;
    const void *weights;
    OK(zc_weights(engine, tensor, &weights));
    EXPECT(seen.count < seen.limit);
    toy_pass pass = {.count = toy_tensors[tensor].count, .dtype = toy_type(engine, tensor), .scale = 1};
    if (run->gpu)
        run->gpu->map(stream, &pass, weights, seen.values + seen.filled);
    for (size_t i = 0; !run->gpu && i < pass.count; i++)
        seen.values[seen.filled + i] = zc_load(weights, pass.dtype, i);
    seen.list[seen.count++] = (view){step, tensor == TOY_TIED ? 0 : tensor, seen.filled};
    seen.filled += pass.count;
}

static uint64_t digest_of(const view *one) {
    uint64_t digest = 0;
    for (size_t i = 0; i < toy_tensors[one->tensor].count; i++)
        digest = zc_mix(digest, zc_float_bits(seen.values[one->offset + i]));
    return digest;
}

void toy_views_compare(const toy_run *run, const test_rank *me) {
    if (run->gpu) {
        float *on_device = seen.values;
        EXPECT((seen.values = calloc(seen.filled, sizeof *seen.values)));
        run->gpu->fetch(seen.values, on_device, seen.filled);
    }
    uint64_t(*expected)[TOY_TENSORS] = calloc((size_t)run->steps + 1, sizeof *expected);
    EXPECT(expected);
    for (const view *one = seen.list; one < seen.list + seen.count; one++)
        expected[one->step][one->tensor] = digest_of(one);
    OK(zc_broadcast(me->world, expected, ((size_t)run->steps + 1) * sizeof *expected, 0));
    for (const view *one = seen.list; one < seen.list + seen.count; one++)
        if (digest_of(one) != expected[one->step][one->tensor])
            fail_rank(__FILE__, __LINE__, "passes of one step saw different weights", run->config);
    free(expected);
    free(seen.values);
    free(seen.list);
    seen.list = NULL;
}
