/* A number that one thread raises, and for which a stream can wait: the event of work that no device does. */
#pragma once

#include <pthread.h>

#include "base/queue.h"

typedef struct zc_gate {
    pthread_mutex_t lock;
    pthread_cond_t raised;
    uint64_t level;
    const zc_fault *fault; /* opens it */
} zc_gate;

void zc_gate_init(zc_gate *gate, const zc_fault *fault);
void zc_gate_destroy(zc_gate *gate);
void zc_gate_raise(zc_gate *gate, uint64_t level);
/* The queue passes this once the gate has reached `level`. */
void zc_gate_hold(zc_gate *gate, zc_queue *queue, uint64_t level);
