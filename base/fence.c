#include "base/fence.h"

#include "base/machine.h"

#define FAULT_POLL_S 0.02

typedef struct hold {
    zc_fence *fence;
    uint64_t level;
} hold;

void zc_fence_init(zc_fence *fence, const zc_fault *fault) {
    *fence = (zc_fence){.fault = fault};
    pthread_mutex_init(&fence->lock, NULL);
    pthread_cond_init(&fence->raised, NULL);
}

void zc_fence_destroy(zc_fence *fence) {
    pthread_cond_destroy(&fence->raised);
    pthread_mutex_destroy(&fence->lock);
}

void zc_fence_raise(zc_fence *fence, uint64_t level) {
    pthread_mutex_lock(&fence->lock);
    fence->level = level;
    pthread_mutex_unlock(&fence->lock);
    pthread_cond_broadcast(&fence->raised);
}

static void hold_now(void *payload) {
    const hold *wait = payload;
    zc_fence *fence = wait->fence;
    pthread_mutex_lock(&fence->lock);
    while (fence->level < wait->level && !zc_fault_raised(fence->fault))
        zc_wait_at_most(&fence->raised, &fence->lock, FAULT_POLL_S);
    pthread_mutex_unlock(&fence->lock);
}

void zc_fence_hold(zc_fence *fence, zc_queue *queue, uint64_t level) {
    zc_queue_add(queue, hold_now, &(hold){fence, level}, sizeof(hold), NULL, 0);
}
