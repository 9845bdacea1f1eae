/* The order in which the caller acquired units in its last micro-batch, and its place in that order now. */
#pragma once

#include "plan/plan.h"

typedef struct zc_trace {
    const zc_plan *plan;
    int *expected, *seen;
    int expected_count, seen_count, capacity;
    int cursor;   /* the next one expected */
    bool repeats; /* it is that of a pass that was seen, so the same is likely to follow it */
} zc_trace;

/* Starts from a guess: every gathered unit in order and, if the engine trains, back again. */
zc_status zc_trace_init(zc_trace *trace, const zc_plan *plan);
void zc_trace_free(zc_trace *trace);
/* Replaces the guess by knowledge. */
zc_status zc_trace_expect(zc_trace *trace, const int *units, int count);
void zc_trace_follow(zc_trace *trace, int unit);
/* What was seen becomes what is expected. */
void zc_trace_end_pass(zc_trace *trace);
/* Whether `unit` is expected again before `elements` of other units are, in this pass or the next. */
bool zc_trace_returns_within(const zc_trace *trace, int unit, size_t elements);
