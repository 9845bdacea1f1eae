#include "actors/param_owner/trace.h"

#include <stdlib.h>

/* A longer pass is followed only this far, which costs prefetching and nothing else. */
enum { ACQUIRES_PER_UNIT = 16, SPARE_ACQUIRES = 64 };

zc_status zc_trace_init(zc_trace *trace, const zc_plan *plan) {
    *trace = (zc_trace){.plan = plan, .capacity = ACQUIRES_PER_UNIT * plan->unit_count + SPARE_ACQUIRES};
    trace->expected = calloc((size_t)trace->capacity, sizeof(int));
    trace->seen = calloc((size_t)trace->capacity, sizeof(int));
    if (!trace->expected || !trace->seen)
        return ZC_NO_MEMORY();
    for (int unit = 0; unit < plan->unit_count; unit++)
        if (zc_plan_gathered_here(plan, unit))
            trace->expected[trace->expected_count++] = unit;
    for (int i = trace->expected_count - 1; plan->trains && i >= 0; i--)
        trace->expected[trace->expected_count++] = trace->expected[i];
    return ZC_OK;
}

void zc_trace_free(zc_trace *trace) {
    free(trace->expected);
    free(trace->seen);
}

zc_status zc_trace_expect(zc_trace *trace, const int *units, int count) {
    if (count > trace->capacity) {
        zc_trace_free(trace);
        trace->expected = calloc((size_t)count, sizeof(int));
        trace->seen = calloc((size_t)count, sizeof(int));
        if (!trace->expected || !trace->seen)
            return ZC_NO_MEMORY();
        trace->capacity = count;
    }
    memcpy(trace->expected, units, (size_t)count * sizeof *units);
    trace->expected_count = count;
    trace->repeats = false;
    trace->seen_count = trace->cursor = 0;
    return ZC_OK;
}

void zc_trace_follow(zc_trace *trace, int unit) {
    if (trace->seen_count < trace->capacity)
        trace->seen[trace->seen_count++] = unit;
    for (int skipped = 0; skipped < trace->expected_count; skipped++) {
        int at = (trace->cursor + skipped) % trace->expected_count;
        if (trace->expected[at] == unit) {
            trace->cursor = at + 1;
            return;
        }
    }
}

void zc_trace_end_pass(zc_trace *trace) {
    if (trace->seen_count) {
        int *spare = trace->expected;
        trace->expected = trace->seen;
        trace->expected_count = trace->seen_count;
        trace->seen = spare;
        trace->repeats = true;
    }
    trace->seen_count = trace->cursor = 0;
}

bool zc_trace_returns_within(const zc_trace *trace, int unit, size_t elements) {
    size_t between = 0;
    for (int ahead = 0; ahead < trace->expected_count && between < elements; ahead++) {
        int next = trace->expected[(trace->cursor + ahead) % trace->expected_count];
        if (next == unit)
            return true;
        between += trace->plan->units[next].gathered;
    }
    return false;
}
