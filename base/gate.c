#include "base/gate.h"

#include "base/machine.h"

#define FAULT_POLL_S 0.02

typedef struct hold {
    zc_gate *gate;
    uint64_t level;
} hold;

void zc_gate_init(zc_gate *gate, const zc_fault *fault) {
    *gate = (zc_gate){.fault = fault};
    pthread_mutex_init(&gate->lock, NULL);
    pthread_cond_init(&gate->raised, NULL);
}

void zc_gate_destroy(zc_gate *gate) {
    pthread_cond_destroy(&gate->raised);
    pthread_mutex_destroy(&gate->lock);
}

void zc_gate_raise(zc_gate *gate, uint64_t level) {
    pthread_mutex_lock(&gate->lock);
    gate->level = level;
    pthread_mutex_unlock(&gate->lock);
    pthread_cond_broadcast(&gate->raised);
}

static void hold_now(void *payload) {
    const hold *wait = payload;
    zc_gate *gate = wait->gate;
    pthread_mutex_lock(&gate->lock);
    while (gate->level < wait->level && !zc_fault_raised(gate->fault))
        zc_wait_at_most(&gate->raised, &gate->lock, FAULT_POLL_S);
    pthread_mutex_unlock(&gate->lock);
}

void zc_gate_hold(zc_gate *gate, zc_queue *queue, uint64_t level) {
    zc_queue_add(queue, hold_now, &(hold){gate, level}, sizeof(hold), NULL, 0);
}
