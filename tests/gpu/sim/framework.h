/* What a framework needs of the simulated GPU: streams, a caching allocator, and a turn to compute on the host.
 *
 * A stream is a cudaStream_t. This header needs no toolkit, and Python calls it through ctypes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

extern "C" {

typedef struct sim_memory {
    uint64_t allocated, reserved, most_allocated, most_reserved, free, total;
} sim_memory;

/* From now on, races between streams are reported. */
void sim_framework_start(void);
/* Draws the order of work anew, as ZC_SIM_SEED does. */
void sim_seed(long seed);
int sim_device_count(void);
/* Each thread has a current device and stream. */
int sim_device(void);
void sim_set_device(int device);
void *sim_stream(void);
void sim_set_stream(void *stream);
void *sim_stream_new(void);
/* How much work has ever been queued on it. */
long sim_stream_length(void *stream);

/* `*event` is made on first use. Asking about one that was never recorded gives true. */
void sim_event_record(void **event, void *stream);
void sim_event_wait(void *event, void *stream);
bool sim_event_query(void *event);
float sim_event_milliseconds(void *start, void *end);
void sim_event_destroy(void *event);
void sim_synchronize(void);

/* As in PyTorch, a freed block serves the next request on its own stream at once. NULL is out of memory. */
void *sim_allocate(size_t bytes, void *stream);
void sim_free(void *memory);
/* Then the block is not used again before the work on that stream at its freeing has ended. */
void sim_record_stream(void *memory, void *stream);
void sim_empty_cache(void);
void sim_memory_now(sim_memory *memory);
void sim_reset_peaks(void);

/* An operation on the current stream, which the caller computes between these calls. They nest. `what` must last. */
void sim_operation_begin(void);
void sim_operation_uses(const void *memory, size_t bytes, bool writes, const char *what);
void sim_operation_end(void);
/* Queues a kernel of this communicator on the current stream. It involves these ranks of the world. */
void sim_note_launch(uint64_t communicator, const int *members, int count);
}
