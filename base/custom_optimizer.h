/* The call to a caller's own optimizer. */
#pragma once

#include "base/work.h"

/* Elements in a run: enough to hide the cost of a call into Python. */
enum { ZC_CUSTOM_RUN = 1 << 18 };

/* `run` has the arrays, and their start in the span and count. `grads` has the gradients as they were summed, unless
 * they are a GPU's, which has scaled them. */
static inline void zc_call_custom_optimizer(const zc_update_job *job, const zc_update_span *span, zc_optimizer_run run,
                                            float *grads) {
    for (size_t i = 0; !run.on_device && i < run.count; i++)
        grads[i] *= span->rule.grad_scale;
    run.size = sizeof run;
    run.grads = grads;
    run.tensor = span->tensor;
    run.first += span->first;
    run.group = span->group;
    run.updates = span->updates;
    run.lr = span->lr;
    run.weight_decay = span->weight_decay;
    job->custom(job->custom_context, &run);
}
