#include "actors/sequencer/schedule.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "plan/plan.h"

enum { TABLE = 1 << 14 };
/* In collectives. A run that has kept to the schedule for so many times its last wait starts afresh. */
enum { LEAST_DISTRUST = 64, MOST_DISTRUST = 1 << 14, FORGIVEN_AFTER = 8 };

zc_status zc_schedule_init(zc_schedule *schedule) {
    *schedule =
        (zc_schedule){calloc(ZC_SCHEDULE_LENGTH, sizeof(uint64_t)), calloc(2 * (size_t)TABLE, sizeof(uint32_t))};
    return schedule->subjects && schedule->last_seen ? ZC_OK : ZC_NO_MEMORY();
}

void zc_schedule_free(zc_schedule *schedule) {
    free(schedule->subjects);
    free(schedule->last_seen);
}

static uint64_t subject_at(const zc_schedule *schedule, uint64_t distance) {
    return distance && distance <= schedule->position
               ? schedule->subjects[(schedule->position - distance) % ZC_SCHEDULE_LENGTH]
               : 0;
}

uint64_t zc_schedule_next(const zc_schedule *schedule) {
    return schedule->position < schedule->allowed_until ? subject_at(schedule, schedule->distance) : 0;
}

/* A table's entry may be another subject's, or older than the ring. */
static uint64_t distance_to(const zc_schedule *schedule, uint32_t seen, uint64_t subject) {
    uint64_t distance = (uint32_t)((uint32_t)schedule->position - seen);
    return distance < ZC_SCHEDULE_LENGTH && subject_at(schedule, distance) == subject ? distance : 0;
}

void zc_schedule_append(zc_schedule *schedule, uint64_t subject) {
    uint32_t *pair = &schedule->last_seen[zc_mix(zc_mix(0, subject_at(schedule, 1)), subject) % TABLE];
    uint32_t *single = &schedule->last_seen[TABLE + zc_mix(0, subject) % TABLE];
    if (subject_at(schedule, schedule->distance) != subject) {
        uint64_t distance = distance_to(schedule, *pair, subject);
        schedule->distance = distance ? distance : distance_to(schedule, *single, subject);
    }
    *pair = *single = (uint32_t)schedule->position;
    schedule->subjects[schedule->position++ % ZC_SCHEDULE_LENGTH] = subject;
}

void zc_schedule_allow(zc_schedule *schedule) {
    schedule->allowed_until =
        schedule->position >= schedule->distrusted_until ? schedule->position + ZC_MOST_REPLAYED : 0;
}

void zc_schedule_distrust(zc_schedule *schedule) {
    bool is_forgiven =
        schedule->position > schedule->distrusted_until + FORGIVEN_AFTER * schedule->distrust + ZC_MOST_REPLAYED;
    schedule->distrust =
        is_forgiven ? LEAST_DISTRUST : zc_min(zc_max(2 * schedule->distrust, LEAST_DISTRUST), MOST_DISTRUST);
    schedule->distrusted_until = schedule->position + schedule->distrust;
}
