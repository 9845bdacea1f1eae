/* A world's one verdict. Any thread may raise it; the first sentence stands, and every wait ends. */
#pragma once

#include <stdatomic.h>

#include "base/status.h"

enum { ZC_FAULT_MAX = 768 };

typedef struct zc_fault {
    atomic_flag claimed;
    _Atomic zc_status status;
    char sentence[ZC_FAULT_MAX];
    int event_fd;          /* an eventfd that stays readable once raised */
    _Atomic bool recovers; /* the job goes on after the loss of a rank */
} zc_fault;

zc_status zc_fault_open(zc_fault *fault);
void zc_fault_close(zc_fault *fault);
/* For a recovery, once no other thread can raise it. */
void zc_fault_clear(zc_fault *fault);
void zc_fault_raise(zc_fault *fault, zc_status status, const char *format, ...) ZC_PRINTF(3, 4);

static inline bool zc_fault_raised(const zc_fault *fault) {
    return fault->status != ZC_OK;
}

/* The status for trouble that a lost rank causes. */
static inline zc_status zc_fault_loss(const zc_fault *fault, zc_status otherwise) {
    return fault->recovers ? ZC_ERR_RECOVER : otherwise;
}

/* An invariant of our own. A library may not abort, so one that does not hold fails the job. */
#define ZC_ASSERT(fault, condition)                                                                                 \
    ((condition) ? (void)0                                                                                          \
                 : zc_fault_raise(fault, ZC_ERR_SYSTEM, "a bug in Zerocast: %s does not hold at %s:%d", #condition, \
                                  __FILE__, __LINE__))

/* The verdict as this thread's last error, or ZC_OK. */
zc_status zc_fault_check(const zc_fault *fault);
