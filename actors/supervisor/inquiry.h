/* Finds who keeps a rank waiting. Every rank floods a claim of how far it has come, and passes on only better ones, so
 * all end with the same two: of the rank that lags most, and of the one that waits. */
#pragma once

#include "actors/monitor/gauges.h"
#include "base/fault.h"

enum { ZC_LAGGARD, ZC_WAITER, ZC_CLAIM_BYTES = 320 };

typedef struct zc_claim {
    uint64_t key; /* the least wins */
    char text[ZC_CLAIM_BYTES];
} zc_claim;

typedef struct zc_inquiry {
    uint64_t round;
    bool is_open;
    zc_claim claims[2];
} zc_inquiry;

zc_claim zc_claim_progress(zc_gauges *gauges);
zc_claim zc_claim_silence(int rank);
/* From an OVERDUE. */
zc_claim zc_claim_wait(const zc_gauges *gauges, const zc_message *message);

typedef struct zc_finding {
    bool blames, is_silent;
    int rank;
    uint64_t progress;
    char sentence[ZC_FAULT_MAX];
} zc_finding;

zc_finding zc_inquiry_conclude(const zc_inquiry *inquiry);
