/* A number that one thread raises, and for which a stream can wait: the event of work that no device does. */
#pragma once

#include <pthread.h>

#include "base/queue.h"

typedef struct zc_fence {
    pthread_mutex_t lock;
    pthread_cond_t raised;
    uint64_t level;
    const zc_fault *fault; /* opens it */
} zc_fence;

void zc_fence_init(zc_fence *fence, const zc_fault *fault);
void zc_fence_destroy(zc_fence *fence);
void zc_fence_raise(zc_fence *fence, uint64_t level);
/* The queue passes this once the fence has reached `level`. */
void zc_fence_hold(zc_fence *fence, zc_queue *queue, uint64_t level);
