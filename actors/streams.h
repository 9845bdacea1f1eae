/* A rank's streams. Work on one does not hold up another, unless an event says so. */
#pragma once

#include "base/device.h"

typedef struct zc_streams {
    zc_stream *collectives; /* its thread alone calls the transport */
    zc_stream *kernels;     /* sums and updates */
    /* Offloaded state on its way in and out: a GPU's copies, and the waits and checksums of a disk. */
    zc_stream *uploads, *downloads;
    zc_stream *host; /* the CPU's kernels; on a CPU rank it is `kernels` */
} zc_streams;

enum { ZC_STREAM_COUNT = 5 };

static inline zc_stream *zc_stream_at(const zc_streams *streams, int index) {
    zc_stream *const all[ZC_STREAM_COUNT] = {streams->collectives, streams->kernels, streams->uploads,
                                             streams->downloads, streams->host};
    return all[index];
}

/* Later work on `stream` follows all that is queued. */
static inline void zc_streams_join(const zc_streams *streams, zc_stream *stream) {
    for (int i = 0; i < ZC_STREAM_COUNT; i++)
        zc_wait(stream, zc_record(zc_stream_at(streams, i)));
}
