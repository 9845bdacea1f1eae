/* A sum is never cleared: the first addition of a window overwrites it. All that is queued here follows what was queued
 * before it, on whichever stream, so one event stands for the sums, the squares and the room for exchanges. */
#include "actors/grad_bucketer/grad_bucketer.h"

#include <stdlib.h>

#include "actors/grad_bucketer/exchange.h"
#include "actors/optimizer/optimizer.h"
#include "actors/sequencer/sequencer.h"
#include "actors/swapper/staging.h"
#include "plan/images.h"
#include "plan/memory.h"

/* Behind every reduction that the caller asked for. */
#define LAST_PRIORITY ((1ULL << 59) - 1)

typedef struct reduction_state {
    bool is_summed;      /* its owners hold gradients of this window; the same on all replicas */
    bool has_partial;    /* so does its partial sum */
    bool is_unannounced; /* and this rank has not proposed to reduce that */
    int follower;        /* the reduction that came after it, the last time */
    zc_event stored;     /* its offloaded sums are back in their place */
} reduction_state;

/* What goes on once the swapper has answered. */
typedef enum phase { REDUCING, OPENING, MEASURING, FOLDING, REPLICATING } phase;

typedef struct bucketer bucketer;
struct bucketer {
    zc_actor actor;
    const zc_context *context;
    zc_exchanger exchanger;
    zc_scatter *items;
    zc_event last;
    int last_reduced;
    bool has_begun;
    zc_set_scale_message scale;

    phase phase;
    int next, end; /* the reductions that the phase has yet to visit */
    int tensor;    /* while folding */
    zc_turn_message turn;
    zc_step_request *step;
    zc_staging staging;
    int staged; /* the reduction whose sums these are */
    zc_event sums_ready;
    void (*work)(bucketer *self);
    reduction_state reductions[];
};

static uint32_t own_address(const bucketer *self) {
    return zc_address_of(self->context, ZC_GRAD_BUCKETER);
}

static const zc_bucket *first_bucket_of(const bucketer *self, int index) {
    return &self->context->plan->buckets[self->context->plan->reductions[index].first_bucket];
}

static zc_step_sums *step_sums(const bucketer *self) {
    return self->context->arenas[ZC_ARENA_SQUARES];
}

/* ---- Sums, wherever they live ---- */

static zc_shards sums_of(const bucketer *self, int index) {
    zc_shards shards = zc_sums_of_reduction(self->context->plan, index);
    shards.reads = self->reductions[index].is_summed ? shards.writes : 0;
    shards.after = self->reductions[index].stored;
    return shards;
}

/* Has `work` write a reduction's sums. False if that waits for the swapper. */
static bool work_on_sums(bucketer *self, int index, void (*work)(bucketer *self)) {
    self->staging.shards = sums_of(self, index);
    self->staged = index;
    self->work = work;
    self->sums_ready = (zc_event){0};
    if (!zc_stage(&self->actor, self->context, ZC_GRAD_BUCKETER, &self->staging))
        return false;
    work(self);
    self->reductions[index].is_summed = true;
    return true;
}

/* This rank's own part of the staged sums of the i-th bucket. */
static void *owned_sums(const bucketer *self, int i) {
    return zc_element(self->staging.addresses[i].of[ZC_PART_SUMS], self->context->plan->settings->sum_dtype,
                      zc_owned_start(first_bucket_of(self, self->staged) + i, self->context->rank));
}

static size_t width_of(const bucketer *self, int index, int i) {
    return zc_reduction_width(&self->context->plan->reductions[index], first_bucket_of(self, index) + i);
}

/* A tied use's own sum does not count in the norm. */
static zc_exact_sum *squares_of(const bucketer *self, int index) {
    const zc_bucket *bucket = first_bucket_of(self, index);
    return bucket->primary ? &step_sums(self)->squares[index] : NULL;
}

static zc_stream *follow_on(const bucketer *self, zc_stream *stream) {
    zc_wait(stream, self->last);
    zc_wait(stream, self->sums_ready);
    return stream;
}

/* Adds `source`, if given, to the staged sums, and takes their squares anew. A tied reduction has one bucket. */
static void add_to_sums(bucketer *self, const void *source) {
    zc_device *device = self->context->device;
    zc_stream *stream = follow_on(self, self->context->streams.kernels);
    zc_dtype dtype = self->context->plan->settings->sum_dtype;
    zc_exact_sum *squares = squares_of(self, self->staged);
    if (squares)
        device->zero(device, stream, squares, sizeof *squares);
    for (int i = 0; i < self->staging.shards.bucket_count; i++)
        device->sum(device, stream,
                    &(zc_sum_job){owned_sums(self, i), dtype, dtype, &source, source != NULL,
                                  width_of(self, self->staged, i), self->reductions[self->staged].is_summed, squares});
    self->last = zc_record(stream);
}

/* Sums that this window has not begun become zeros. */
static void measure_sums(bucketer *self) {
    add_to_sums(self, NULL);
}

/* ---- Reductions ---- */

static void *partial_sum(const bucketer *self, int index) {
    const zc_plan *plan = self->context->plan;
    return zc_element(self->context->arenas[ZC_ARENA_PARTIAL_SUMS], plan->settings->sum_dtype,
                      plan->reductions[index].partial_at);
}

static void return_buffer(const bucketer *self) {
    if (self->turn.payload)
        zc_send_when_passed(
            &self->actor, self->last.stream,
            ZC_MESSAGE(CREDIT, zc_client_of(own_address(self)), self->turn.index, self->turn.payload, self->last));
}

static void add_locally(bucketer *self) {
    const zc_context *context = self->context;
    const zc_settings *settings = context->plan->settings;
    reduction_state *state = &self->reductions[self->turn.index];
    const void *buffer = self->turn.payload;
    zc_wait(context->streams.kernels, self->turn.after);
    zc_wait(context->streams.kernels, self->last);
    context->device->sum(context->device, context->streams.kernels,
                         &(zc_sum_job){partial_sum(self, self->turn.index), settings->sum_dtype, settings->wire_dtype,
                                       &buffer, 1, context->plan->reductions[self->turn.index].count,
                                       state->has_partial});
    state->has_partial = true;
    self->last = zc_record(context->streams.kernels);
    return_buffer(self);
}

/* Only whole gradients travel in a lossy form. */
static zc_encode_job lossy_form(const bucketer *self) {
    const zc_plan *plan = self->context->plan;
    zc_codec codec = zc_plan_gradient_codec(plan);
    float *residuals = self->context->arenas[ZC_ARENA_RESIDUALS];
    if ((self->turn.task == ZC_TASK_REDUCE_PARTIAL &&
         first_bucket_of(self, self->turn.index)->placement->first_group.size > 1) ||
        (codec.kind == ZC_TOP_K && self->scale.steps < (uint64_t)plan->settings->lossy.warmup_steps))
        return (zc_encode_job){{0}};
    return (zc_encode_job){codec,
                           .residual = residuals ? residuals + plan->reductions[self->turn.index].whole_at : NULL,
                           (float)self->scale.scale, (float)plan->settings->lossy.feedback};
}

/* `send` holds 1 / `share` of each bucket, and the sums go to `partial` unless that is NULL. */
static void exchange(bucketer *self, zc_exchange job, const char *send, int share, char *partial) {
    const zc_context *context = self->context;
    int index = self->turn.index, owners = first_bucket_of(self, index)->placement->owners.size;
    size_t elements = 0;
    job.items = self->items;
    job.count = context->plan->reductions[index].bucket_count;
    job.lossy = lossy_form(self);
    for (int i = 0; i < job.count; i++) {
        size_t count = width_of(self, index, i) * (size_t)(owners / share / job.group.size);
        void *receive = partial
                            ? zc_element(partial, context->plan->settings->sum_dtype, elements / (size_t)job.group.size)
                            : owned_sums(self, i);
        self->items[i] = (zc_scatter){send ? zc_element(send, job.dtype, elements) : NULL, receive, count};
        elements += count * (size_t)job.group.size;
    }
    zc_wait(context->streams.collectives, self->turn.after);
    zc_wait(context->streams.collectives, self->last);
    zc_begin_collective(context, ZC_REDUCTIONS,
                        zc_plan_name_of(context->plan, context->plan->reductions[index].first_bucket));
    self->last = zc_reduce_scatter(&self->exchanger, &job);
    /* A slice that no other rank has is only added to its sum. */
    bool stays = job.group.size == 1 && zc_slice_count(first_bucket_of(self, index)) > 1;
    zc_end_collective(context, ZC_REDUCTIONS,
                      stays                  ? 0
                      : job.lossy.codec.kind ? zc_codec_bytes(job.lossy.codec, elements)
                                             : elements * zc_dtype_size(job.dtype));
    return_buffer(self);
}

static void reduce_to_partial(bucketer *self) {
    int index = self->turn.index;
    exchange(self,
             (zc_exchange){first_bucket_of(self, index)->placement->first_group, 0,
                           self->context->plan->settings->wire_dtype,
                           .accumulate = self->reductions[index].has_partial},
             self->turn.payload, 1, partial_sum(self, index));
    self->reductions[index].has_partial = true;
}

static void reduce_to_owners(bucketer *self) {
    const zc_settings *settings = self->context->plan->settings;
    int index = self->turn.index;
    const zc_placement *placement = first_bucket_of(self, index)->placement;
    reduction_state *state = &self->reductions[index];
    bool is_summed = self->reductions[self->staged].is_summed, is_partial = self->turn.task == ZC_TASK_REDUCE_PARTIAL;
    zc_axis group = is_partial ? placement->second_group : placement->owners;
    zc_exchange job = {group,
                       group.size == placement->owners.size ? placement->shard_group.size : 0,
                       is_partial ? settings->sum_dtype : settings->wire_dtype,
                       .accumulate = is_summed,
                       squares_of(self, self->staged),
                       is_summed,
                       self->sums_ready};
    /* What a rank has summed alone goes only at its own turn, since timing decides how far it has come at another's. */
    bool sends_partial = is_partial && state->has_partial && (self->turn.is_mine || placement->first_group.size > 1);
    exchange(self, job, sends_partial ? partial_sum(self, index) : self->turn.payload,
             is_partial ? placement->first_group.size : 1, NULL);
    state->has_partial &= !sends_partial;
}

static void read_sums_ahead(bucketer *self) {
    self->reductions[self->last_reduced].follower = self->staged;
    self->last_reduced = self->staged;
    zc_shards next = sums_of(self, self->reductions[self->staged].follower);
    if (next.reads && self->context->plan->arenas[ZC_ARENA_DISK_SUMS].bytes)
        zc_read_ahead(&self->actor, self->context, ZC_SWAP_SUMS, &next, 1, next.reads);
}

/* All ranks reduce in one order, unless they form a pipeline. So a part of the last snapshot can follow each. */
static void end_turn(const bucketer *self) {
    const zc_plan *plan = self->context->plan;
    if (self->turn.task != ZC_TASK_LOCAL && zc_plan_mirrors(plan) && plan->pipeline.stages == 1)
        zc_send(&self->actor, ZC_MESSAGE(MIRROR, zc_address_of(self->context, ZC_SWAPPER), false));
    zc_end_turn(&self->actor);
}

static void take_turn(bucketer *self, const zc_turn_message *turn) {
    self->turn = *turn;
    self->phase = REDUCING;
    if (turn->task == ZC_TASK_LOCAL)
        add_locally(self);
    else if (turn->task == ZC_TASK_REDUCE && first_bucket_of(self, turn->index)->placement->first_group.size)
        reduce_to_partial(self);
    else if (!work_on_sums(self, self->context->plan->reductions[turn->index].summed_in, reduce_to_owners))
        return;
    end_turn(self);
}

/* An owner of a reproducible engine must add the micro-batches in their order, which only a vote ensures. */
static void propose(bucketer *self, zc_task task, const zc_buffer_message *buffer) {
    const zc_plan *plan = self->context->plan;
    zc_send(&self->actor,
            ZC_PROPOSAL(task, buffer->reduction, own_address(self), plan->settings->reproducible, buffer->priority, 0,
                        zc_plan_name_of(plan, plan->reductions[buffer->reduction].first_bucket), buffer->memory,
                        buffer->filled));
}

static void propose_partial(bucketer *self, int index, uint64_t priority) {
    self->reductions[index].is_unannounced = false;
    propose(self, ZC_TASK_REDUCE_PARTIAL, &(zc_buffer_message){index, .priority = priority});
}

static void take_buffer(bucketer *self, const zc_buffer_message *buffer) {
    int first_group = first_bucket_of(self, buffer->reduction)->placement->first_group.size;
    if (!self->has_begun)
        zc_send(&self->actor, ZC_MESSAGE(BACKWARD, zc_address_of(self->context, ZC_OPTIMIZER), 0));
    self->has_begun = true;
    self->reductions[buffer->reduction].is_unannounced = first_group;
    propose(self, first_group == 1 ? ZC_TASK_LOCAL : ZC_TASK_REDUCE, buffer);
    if (first_group && buffer->window_ends)
        propose_partial(self, buffer->reduction, buffer->priority);
}

/* One reduction a message, so that no mailbox fills. */
static void flush(bucketer *self, int index) {
    while (index < self->context->plan->reduction_count && !self->reductions[index].is_unannounced)
        index++;
    if (index == self->context->plan->reduction_count)
        return;
    propose_partial(self, index, LAST_PRIORITY);
    zc_send(&self->actor, ZC_MESSAGE(FLUSH, own_address(self), index));
}

/* ---- The end of a window ---- */

static void *own_sum_of_use(const bucketer *self, int index) {
    const zc_bucket *use = first_bucket_of(self, index);
    return zc_shard_address(self->context, use, ZC_PART_SUMS,
                            zc_owned_start(use, self->context->rank) + self->context->plan->reductions[index].first);
}

/* A use on another stage sends its sum, if only zeros, to the stage that has the weights. */
static void bring_sum_home(bucketer *self, int index) {
    const zc_context *context = self->context;
    const zc_bucket *use = first_bucket_of(self, index), *original = &context->plan->buckets[use->original];
    if (use->pipe_stage == original->pipe_stage || !(use->imported || original->primary))
        return;
    zc_stream *stream = context->streams.collectives;
    zc_transfer transfer = {use->imported, zc_twin_on(context, (use->imported ? original : use)->pipe_stage),
                            own_sum_of_use(self, index), width_of(self, index, 0), context->plan->settings->sum_dtype};
    zc_wait(stream, self->last);
    if (use->imported && !self->reductions[index].is_summed)
        context->device->zero(context->device, stream, transfer.data, transfer.count * zc_dtype_size(transfer.dtype));
    context->comm->transfer(context->comm, stream, &transfer, 1);
    self->last = zc_record(stream);
    self->reductions[index].is_summed = !use->imported;
}

static void fold_use(bucketer *self) {
    add_to_sums(self, own_sum_of_use(self, self->next - 1));
    self->reductions[self->next - 1].is_summed = false;
}

/* In the caller's order of tensors, which no layout changes. False if it waits for the swapper. */
static bool fold_tied_uses(bucketer *self) {
    const zc_plan *plan = self->context->plan;
    while (self->next < self->end || ++self->tensor < plan->model->tensor_count) {
        const zc_bucket *use = zc_plan_bucket_of(plan, self->tensor);
        if (self->next == self->end) {
            self->next = use->first_reduction;
            self->end =
                self->next + (plan->model->tensors[self->tensor].original == self->tensor ? 0 : use->reduction_count);
            continue;
        }
        int index = self->next++;
        bring_sum_home(self, index);
        if (self->reductions[index].is_summed &&
            !work_on_sums(self, plan->buckets[use->original].first_reduction + index - use->first_reduction, fold_use))
            return false;
    }
    return true;
}

/* Each member of a replica group updates the whole shard. */
static void replicate_sums(bucketer *self) {
    const zc_context *context = self->context;
    zc_stream *stream = follow_on(self, context->streams.collectives);
    const zc_bucket *buckets = first_bucket_of(self, self->staged);
    for (int i = 0; i < self->staging.shards.bucket_count; i++)
        self->exchanger.collectives[i] = zc_all_gather_in_place(context, buckets[i].placement->replica_group,
                                                                self->staging.addresses[i].of[ZC_PART_SUMS],
                                                                buckets[i].owned, context->plan->settings->sum_dtype);
    context->comm->run(context->comm, stream, self->exchanger.collectives, (size_t)self->staging.shards.bucket_count);
    self->last = zc_record(stream);
}

/* It also clears the squares. */
static void collect_squares(bucketer *self, const int64_t *loss) {
    const zc_context *context = self->context;
    zc_collect_job job = {&step_sums(self)->totals, step_sums(self)->squares, (size_t)context->plan->reduction_count};
    memcpy(job.loss, loss, sizeof job.loss);
    zc_wait(context->streams.kernels, self->last);
    context->device->collect(context->device, context->streams.kernels, &job);
    self->last = zc_record(context->streams.kernels);
    for (reduction_state *state = self->reductions; state < self->reductions + context->plan->reduction_count; state++)
        state->is_summed = state->has_partial = state->is_unannounced = false;
    self->has_begun = false;
}

/* No rank gets past the all-reduce while another's caller still reads the old weights. */
static void hand_over_sums(bucketer *self) {
    const zc_context *context = self->context;
    zc_stream *stream = context->streams.collectives;
    zc_collective all_reduce =
        zc_all_reduce_of(&step_sums(self)->totals, sizeof(zc_totals) / sizeof(int64_t), ZC_I64, ZC_SUM);
    collect_squares(self, self->step->loss);
    zc_wait(stream, self->last);
    zc_wait(stream, self->step->after);
    context->comm->run(context->comm, stream, &all_reduce, 1);
    zc_send(&self->actor, ZC_MESSAGE(SUMS_READY, zc_address_of(context, ZC_OPTIMIZER), self->step, zc_record(stream)));
}

/* Goes on with a phase other than a turn, until it ends or waits for the swapper. */
static void go_on(bucketer *self) {
    if (self->phase == FOLDING) {
        if (!fold_tied_uses(self))
            return;
        self->phase = REPLICATING;
        self->next = 0;
        self->end = self->context->plan->reduction_count;
    }
    while (self->next < self->end) {
        int index = self->next++;
        bool is_summed = self->reductions[index].is_summed;
        bool is_due = self->phase == REPLICATING
                          ? is_summed && first_bucket_of(self, index)->placement->replica_group.size > 1
                          : self->phase == MEASURING || !is_summed;
        if (is_due && !work_on_sums(self, index, self->phase == REPLICATING ? replicate_sums : measure_sums))
            return;
    }
    if (self->phase == REPLICATING)
        hand_over_sums(self);
}

static void begin(bucketer *self, phase first, int bucket) {
    self->phase = first;
    self->tensor = -1;
    self->next = first == FOLDING ? 0 : self->context->plan->buckets[bucket].first_reduction;
    self->end = first == FOLDING ? 0 : self->next + self->context->plan->buckets[bucket].reduction_count;
    go_on(self);
}

static void take_stored(bucketer *self, zc_event stored) {
    self->reductions[self->staged].is_summed = true;
    self->reductions[self->staged].stored = stored;
    if (self->phase != REDUCING) {
        go_on(self);
        return;
    }
    read_sums_ahead(self);
    end_turn(self);
}

static bool handle(zc_actor *actor, const zc_message *message) {
    bucketer *self = (bucketer *)actor;
    switch (message->type) {
    case ZC_MSG_BUFFER:
        take_buffer(self, &message->buffer);
        return true;
    case ZC_MSG_FLUSH:
        flush(self, message->flush.next_reduction);
        return true;
    case ZC_MSG_TURN:
        take_turn(self, &message->turn);
        return true;
    case ZC_MSG_STAGED:
        self->sums_ready = message->staged.ready;
        self->work(self);
        zc_store_staged(actor, self->context, ZC_GRAD_BUCKETER, &self->staging, self->last);
        return true;
    case ZC_MSG_STORED:
        take_stored(self, message->stored.event);
        return true;
    case ZC_MSG_SET_SCALE:
        self->scale = message->set_scale;
        return true;
    case ZC_MSG_OPEN_SUMS:
        begin(self, OPENING, message->open_sums.bucket);
        return true;
    case ZC_MSG_MEASURE_SUMS:
        begin(self, MEASURING, message->measure_sums.bucket);
        return true;
    case ZC_MSG_DROP_WINDOW:
        collect_squares(self, (int64_t[ZC_LOSS_WORDS]){0});
        return true;
    case ZC_MSG_END_WINDOW:
        self->step = message->end_window.step;
        begin(self, FOLDING, 0);
        return true;
    case ZC_MSG_SUMS_FREE:
        self->last = message->sums_free.read;
        return true;
    default:
        return false;
    }
}

static void destroy(zc_actor *actor) {
    bucketer *self = (bucketer *)actor;
    zc_exchanger_free(&self->exchanger);
    free(self->items);
    free(self->staging.addresses);
    free(self);
}

zc_status zc_grad_bucketer_new(const zc_context *context, zc_actor **actor) {
    const zc_plan *plan = context->plan;
    bucketer *self = calloc(1, sizeof *self + (size_t)plan->reduction_count * sizeof self->reductions[0]);
    if (!self)
        return ZC_NO_MEMORY();
    self->actor = (zc_actor){handle, destroy};
    self->context = context;
    self->items = calloc((size_t)plan->most_buckets, sizeof *self->items);
    self->staging = (zc_staging){ZC_SWAP_SUMS, .addresses = calloc((size_t)plan->most_buckets, sizeof(zc_addresses))};
    *actor = &self->actor;
    return self->items && self->staging.addresses ? zc_exchanger_init(&self->exchanger, context) : ZC_NO_MEMORY();
}
