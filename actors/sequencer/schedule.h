/* The collectives that the ranks have agreed on so far, as a forecast of the next. It is the same on all ranks.
 *
 * A pass repeats an earlier one, so the forecast is what came a fixed distance ago. After a wrong one, the distance
 * becomes that to the last time the same two collectives followed each other. That needs no word of where a pass ends,
 * and so serves evaluation, generation and several engines as it serves training. */
#pragma once

#include "base/status.h"

enum { ZC_SCHEDULE_LENGTH = 1 << 16 };

typedef struct zc_schedule {
    uint64_t *subjects;  /* a ring */
    uint32_t *last_seen; /* two tables of positions: by a subject and the one before, and by a subject alone */
    uint64_t position;   /* how many there have been */
    uint64_t distance;   /* 0 if there is no forecast */
    uint64_t allowed_until;
    uint64_t distrusted_until, distrust;
} zc_schedule;

zc_status zc_schedule_init(zc_schedule *schedule);
void zc_schedule_free(zc_schedule *schedule);
/* The subject that may go next without a vote, or 0. */
uint64_t zc_schedule_next(const zc_schedule *schedule);
void zc_schedule_append(zc_schedule *schedule, uint64_t subject);
/* After a vote in which all ranks agreed. */
void zc_schedule_allow(zc_schedule *schedule);
/* After some ranks followed it while others did not. Those had to wait, so each time it takes longer to trust again. */
void zc_schedule_distrust(zc_schedule *schedule);
