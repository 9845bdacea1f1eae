#include "actors/supervisor/inquiry.h"

#include <stdio.h>
#include <string.h>

enum { RANK_BITS = 20, PROGRESS_SHIFT = RANK_BITS + 2 };
/* Among ranks with equal progress, from the likeliest cause to the least. */
typedef enum activity { AWAITS_DISK, COMPUTES, WAITS } activity;
#define MOST_PROGRESS (UINT64_MAX >> PROGRESS_SHIFT)

static uint64_t key_of(uint64_t progress, activity doing, int rank) {
    return progress << PROGRESS_SHIFT | (uint64_t)doing << RANK_BITS | (uint64_t)rank;
}

static int rank_of(const zc_claim *claim) {
    return (int)(claim->key % (1 << RANK_BITS));
}

/* A rank that answers counts one more than its progress, so a silent one comes first. */
zc_claim zc_claim_progress(zc_gauges *gauges) {
    const char *call = gauges->waits_in;
    zc_journal journal = zc_gauges_journal(gauges);
    activity doing = !call ? COMPUTES : gauges->backlog[ZC_SWAPPER][ZC_AWAITS_DISK] ? AWAITS_DISK : WAITS;
    zc_claim claim = {key_of(gauges->progress + 1, doing, gauges->rank)};
    if (call)
        snprintf(claim.text, sizeof claim.text, "it waits for its %s in %s", doing == WAITS ? "device" : "disk", call);
    else
        snprintf(claim.text, sizeof claim.text, "its caller last %s",
                 journal.lines[(journal.count + ZC_JOURNAL_LINES - 1) % ZC_JOURNAL_LINES]);
    return claim;
}

zc_claim zc_claim_silence(int rank) {
    return (zc_claim){key_of(0, COMPUTES, rank), "it is silent"};
}

zc_claim zc_claim_wait(const zc_gauges *gauges, const zc_message *message) {
    zc_claim claim = {key_of(MOST_PROGRESS - 1 - gauges->progress, WAITS, gauges->rank)};
    snprintf(claim.text, sizeof claim.text, "%.*s", (int)message->size, message->bytes);
    return claim;
}

zc_finding zc_inquiry_conclude(const zc_inquiry *inquiry) {
    const zc_claim *laggard = &inquiry->claims[ZC_LAGGARD], *waiter = &inquiry->claims[ZC_WAITER];
    uint64_t progress = laggard->key >> PROGRESS_SHIFT;
    bool awaits_disk = (laggard->key >> RANK_BITS) % 4 == AWAITS_DISK,
         is_behind = progress < MOST_PROGRESS - (waiter->key >> PROGRESS_SHIFT);
    zc_finding finding = {(is_behind || awaits_disk) && rank_of(laggard) != rank_of(waiter), !progress,
                          rank_of(laggard), progress - 1};
    const char *split = strrchr(waiter->text, '\n'), *wait = split ? split + 1 : waiter->text;
    int what = split ? (int)(split - waiter->text) : 0;
    if (finding.blames)
        snprintf(finding.sentence, sizeof finding.sentence, "rank %d has not joined %.*s; %s; %s", finding.rank, what,
                 waiter->text, laggard->text, wait);
    else
        snprintf(finding.sentence, sizeof finding.sentence, "%s, %s", wait,
                 awaits_disk ? "for its own disk" : "although no rank is behind it");
    return finding;
}
