/* A model of awkward tensors, with made-up gradients that depend on the weights, and a caller that trains it. */
#pragma once

#include "tests/support/job.h"
#include "tests/support/toy_gradient.h"

enum { TOY_UNITS = 5, TOY_TENSORS = 13, TOY_LARGEST = 5000, TOY_FROZEN = 4, TOY_UNUSED = 7, TOY_TIED = 12 };

enum { TOY_MIXES = 4 };

typedef struct toy_tensor {
    const char *name;
    size_t count;
    int unit, group;
} toy_tensor;

/* TOY_TIED is a second use of tensor 0. Group 1 has these values. */
extern const toy_tensor toy_tensors[TOY_TENSORS];
#define TOY_GROUP_LR 0.003
#define TOY_GROUP_DECAY 0.2

typedef struct toy_weights {
    float of[TOY_TENSORS][TOY_LARGEST];
} toy_weights;

typedef struct toy_gpu {
    void *(*pick_stream)(void);
    /* Queues the kernel, and returns where it writes. */
    const float *(*compute)(void *stream, const toy_pass *pass, const void *weights);
    /* For layers: the same into given memory; zeroed memory for each rank; and a copy to the host, once all is done. */
    void (*map)(void *stream, const toy_pass *pass, const void *in, float *out);
    float *(*reserve)(size_t count);
    void (*fetch)(float *out, float *memory, size_t count);
    void (*queue_collective)(void *stream); /* one of the caller's own */
} toy_gpu;

typedef struct toy_run {
    const toy_gpu *gpu; /* NULL on the CPU */
    char config[1024];
    int steps;
    uint64_t seed, path_seed; /* of the initial weights, and for `strays` */
    bool shuffles;            /* each rank takes its own random path through the tensors */
    int strays; /* at one unit in so many, a rank leaves the usual path; at others, all make a collective of their own
                 */
    bool has_gaps; /* some micro-batches leave some tensors out */
    bool halves;   /* each gradient is handed in as two halves */
    bool own_optimizer, averages_in_update;
    unsigned promises;
    int shard_group_size;                /* of every third tensor */
    bool cuts_rows;                      /* of some tensors, which then have two dimensions */
    int mix;                             /* 1 to TOY_MIXES give most tensors a type of their own */
    bool layered;                        /* the engine runs the units, and activations travel between them */
    const char *resumes_from, *saves_to; /* folders, or NULL */
    bool offloads_states;                /* between micro-batches, some kinds of state are offloaded and reloaded */
    /* Results, from rank 0. The others check that theirs are the same. */
    toy_weights weights, first_grads;
    zc_step_report report;
    uint64_t gathers, votes;
    zc_memory memory;
} toy_run;

/* An initializer. */
void toy_initialize(void *seed, int tensor, size_t first, size_t count, float *values);
bool toy_has_gradient(const toy_run *run, int step, int micro_batch, int tensor);
/* The caller's own optimizer is SGD with this momentum. */
#define TOY_MOMENTUM 0.5

zc_model *toy_model(toy_run *run);
/* Over all mixes, each tensor has each of the three types, and once none of its own. */
bool toy_own_type(const toy_run *run, int tensor, zc_dtype *dtype);
/* These run within a rank. */
zc_engine *toy_engine(const test_rank *me, const char *config);
zc_engine *toy_engine_for(const test_rank *me, toy_run *run, const char *config);
zc_dtype toy_type(const zc_engine *engine, int tensor);
void toy_backward(const toy_run *run, const test_rank *me, zc_engine *engine, int step, int micro_batch);
void toy_train(test_rank *me);
/* Hands in the gradients of a unit that is acquired. */
void toy_hand_in_unit(const toy_run *run, zc_engine *engine, int step, int micro_batch, int unit, void *stream);

/* toy_layers.c. The first is a zc_layer_call on a toy_run. The second checks the loss, and what every pass saw. */
zc_status toy_layer(void *context, zc_engine *engine, zc_pass *pass);
void toy_train_batch(const toy_run *run, zc_engine *engine, int step, zc_step_report *report);

/* toy_views.c. Between the first and the last, which is collective, up to `passes` views of each tensor are kept.
 * All views of a tensor in one step must be the same, on every rank. */
void toy_views_open(const toy_run *run, int passes);
void toy_view(const toy_run *run, zc_engine *engine, int step, int tensor, void *stream);
void toy_views_compare(const toy_run *run, const test_rank *me);
