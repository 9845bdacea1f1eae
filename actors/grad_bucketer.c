/* The grad-bucketer takes the buckets that the host has filled, and adds them to their owners' sums while
 * backward goes on. A sum is never cleared: the first addition of a window overwrites it. */
#include <stdlib.h>

#include "actors/rig.h"

/* Behind every reduction that the host asked for. */
#define LAST_PRIORITY ((1ULL << 59) - 1)

typedef struct bucket_state {
    bool summed;      /* its owners hold gradients of this window; the same on all ranks */
    bool held;        /* so does its local sum */
    bool unannounced; /* and no reduction has been proposed for them */
} bucket_state;

typedef struct bucketer {
    zc_actor actor;
    zc_rig *rig;
    int *followers, last_reduced; /* the bucket that was reduced after each, the last time */
    bool has_begun;
    bucket_state buckets[];
} bucketer;

static uint32_t own_address(const bucketer *self) {
    return zc_address(self->rig->engine, ZC_GRAD_BUCKETER);
}

static void return_buffer(const bucketer *self, int index, const void *buffer) {
    zc_send_when_passed(&self->actor, self->rig->stream,
                        ZC_MESSAGE(CREDIT, ZC_TO_HOST, (uint64_t)self->rig->engine, (uint64_t)index,
                                   zc_pointer_arg(buffer), zc_rig_mark(self->rig)));
}

static void *local_sum(const bucketer *self, int index) {
    const zc_plan *plan = self->rig->plan;
    return zc_element(self->rig->arenas[ZC_ARENA_LOCAL_SUMS], plan->settings->sum_dtype, plan->buckets[index].whole_at);
}

static void add_locally(bucketer *self, int index, const void *buffer) {
    const zc_rig *rig = self->rig;
    rig->device->sum(rig->device, rig->stream,
                     &(zc_sum_job){.out = local_sum(self, index),
                                   .out_dtype = rig->plan->settings->sum_dtype,
                                   .source_dtype = rig->plan->settings->wire_dtype,
                                   .sources = &buffer,
                                   .source_count = 1,
                                   .count = rig->plan->buckets[index].count,
                                   .accumulate = self->buckets[index].held});
    self->buckets[index].held = true;
    return_buffer(self, index, buffer);
}

/* Where to count the squares of a sum that is about to change. A tied use's own sum does not count. */
static zc_exact_sum *fresh_squares(const bucketer *self, int index) {
    const zc_rig *rig = self->rig;
    if (rig->plan->buckets[index].original != index)
        return NULL;
    zc_exact_sum *squares = (zc_exact_sum *)rig->arenas[ZC_ARENA_SQUARES] + index;
    if (self->buckets[index].summed)
        rig->device->zero(rig->device, rig->stream, squares, sizeof *squares);
    return squares;
}

static zc_wish wish_for_sums(const bucketer *self, int index) {
    unsigned sums = ZC_PART(ZC_PART_SUMS);
    return (zc_wish){index, 0, self->rig->plan->buckets[index].shard, self->buckets[index].summed ? sums : 0, sums};
}

static void *borrow_sums(const bucketer *self, int index) {
    return zc_lane_borrow(&self->rig->lanes[ZC_LANE_SUMS], wish_for_sums(self, index)).of[ZC_PART_SUMS];
}

static void give_sums_back(bucketer *self, int index) {
    zc_lane_give_back(&self->rig->lanes[ZC_LANE_SUMS]);
    self->buckets[index].summed = true;
}

static void read_sums_ahead(bucketer *self, int reduced) {
    self->followers[self->last_reduced] = reduced;
    self->last_reduced = reduced;
    if (self->rig->plan->settings->accumulation > 1)
        zc_lane_read_ahead(&self->rig->lanes[ZC_LANE_SUMS], wish_for_sums(self, self->followers[reduced]),
                           ZC_PART(ZC_PART_SUMS));
}

static void reduce(bucketer *self, int index, bool mine, const void *buffer) {
    zc_rig *rig = self->rig;
    const zc_plan *plan = rig->plan;
    const zc_bucket *bucket = &plan->buckets[index];
    const void *send = buffer;
    if (plan->local_sums && mine) {
        if (buffer)
            add_locally(self, index, buffer);
        send = local_sum(self, index);
        self->buckets[index].held = false;
    }
    zc_dtype sum_dtype = plan->settings->sum_dtype;
    zc_dtype dtype = plan->local_sums ? sum_dtype : plan->settings->wire_dtype;
    void *sums = borrow_sums(self, bucket->summed_in);
    zc_rig_begin_work(rig);
    size_t bytes = zc_wire_reduce(rig, bucket,
                                  (zc_collective){.kind = ZC_REDUCE_SCATTER,
                                                  .send = send,
                                                  .receive = sums,
                                                  .count = bucket->shard,
                                                  .dtype = dtype,
                                                  .receive_dtype = sum_dtype,
                                                  .accumulate = self->buckets[bucket->summed_in].summed,
                                                  .squares = fresh_squares(self, bucket->summed_in)});
    zc_rig_end_work(rig, ZC_REDUCTIONS, bytes);
    if (buffer && !plan->local_sums)
        return_buffer(self, index, buffer);
    give_sums_back(self, bucket->summed_in);
    read_sums_ahead(self, bucket->summed_in);
}

static void take_bucket(bucketer *self, int index, const void *buffer, bool window_ends, uint64_t priority) {
    if (!self->has_begun)
        zc_send(&self->actor, ZC_MESSAGE(BACKWARD, zc_address(self->rig->engine, ZC_OPTIMIZER), 0));
    self->has_begun = true;
    self->buckets[index].unannounced = self->rig->plan->local_sums && !window_ends;
    zc_task task = self->buckets[index].unannounced ? ZC_TASK_LOCAL : ZC_TASK_REDUCE;
    zc_propose(&self->actor, zc_proposal(task, index, own_address(self), priority, zc_rig_signature(self->rig),
                                         zc_pointer_arg(buffer)));
}

/* Proposes what only the local sums hold, one bucket a message so that no mailbox fills, and then a meeting. */
static void settle(bucketer *self, const zc_message *message) {
    const uint64_t *arg = message->arg;
    for (int index = (int)arg[3]; index < self->rig->plan->bucket_count; index++) {
        if (self->buckets[index].unannounced) {
            take_bucket(self, index, NULL, true, LAST_PRIORITY);
            zc_send(&self->actor, ZC_MESSAGE(SETTLE, own_address(self), arg[0], arg[1], arg[2], (uint64_t)index));
            return;
        }
    }
    zc_propose(&self->actor, zc_proposal((zc_task)arg[0], 0, own_address(self), 0, arg[1], arg[2]));
}

/* A use on another stage sends its sum, if only zeros, to the stage that has the weights. */
static void bring_sum_home(bucketer *self, int index) {
    const zc_rig *rig = self->rig;
    const zc_bucket *use = &rig->plan->buckets[index], *original = &rig->plan->buckets[use->original];
    if (!use->trainable || use->pipe_stage == original->pipe_stage || !(use->imported || original->primary))
        return;
    zc_shard sum = zc_rig_shard(rig, use, ZC_PART_SUMS);
    if (use->imported && !self->buckets[index].summed)
        rig->device->zero(rig->device, rig->stream, sum.data, use->shard * zc_dtype_size(sum.dtype));
    int peer = zc_rig_twin(rig, (use->imported ? original : use)->pipe_stage);
    rig->comm->transfer(rig->comm, rig->stream, &(zc_transfer){use->imported, peer, sum.data, use->shard, sum.dtype},
                        1);
    self->buckets[index].summed = !use->imported;
}

/* In the host's order of tensors, which no layout changes. */
static void fold_tied_uses(bucketer *self) {
    const zc_rig *rig = self->rig;
    for (int tensor = 0; tensor < rig->plan->model->tensor_count; tensor++) {
        int index = rig->plan->places[tensor].bucket;
        const zc_bucket *use = &rig->plan->buckets[index];
        bring_sum_home(self, index);
        if (use->original == index || !self->buckets[index].summed)
            continue;
        zc_shard from = zc_rig_shard(rig, use, ZC_PART_SUMS);
        void *sums = borrow_sums(self, use->original);
        rig->device->sum(rig->device, rig->stream,
                         &(zc_sum_job){.out = sums,
                                       .out_dtype = from.dtype,
                                       .source_dtype = from.dtype,
                                       .sources = (const void *[]){from.data},
                                       .source_count = 1,
                                       .count = use->shard,
                                       .accumulate = self->buckets[use->original].summed,
                                       .squares = fresh_squares(self, use->original)});
        give_sums_back(self, use->original);
        self->buckets[index].summed = false;
    }
}

static void forget_window(bucketer *self, zc_ledger *ledger) {
    const zc_rig *rig = self->rig;
    size_t count = (size_t)rig->plan->bucket_count;
    rig->device->collect(rig->device, rig->stream, &ledger->squares, rig->arenas[ZC_ARENA_SQUARES], count);
    memset(self->buckets, 0, count * sizeof self->buckets[0]);
    self->has_begun = false;
}

static bool copies_sum_apart(const zc_plan *plan) {
    return zc_plan_contributors(plan) < plan->replicas;
}

static void add_up_copies(bucketer *self, int index) {
    const zc_rig *rig = self->rig;
    zc_sum_job squaring = {borrow_sums(self, index), rig->plan->settings->sum_dtype,
                           .count = rig->plan->buckets[index].shard, true, fresh_squares(self, index)};
    zc_rig_run_among(rig, ZC_COPIES, zc_all_reduce_of(squaring.out, squaring.count, squaring.out_dtype, ZC_SUM));
    rig->device->sum(rig->device, rig->stream, &squaring);
    give_sums_back(self, index);
}

static void close_window(bucketer *self, zc_ledger *ledger) {
    const zc_rig *rig = self->rig;
    fold_tied_uses(self);
    for (int i = 0; i < rig->plan->bucket_count; i++)
        if (self->buckets[i].summed && copies_sum_apart(rig->plan))
            add_up_copies(self, i);
        else if (self->buckets[i].summed)
            zc_rig_replicate(rig, &rig->plan->buckets[i], ZC_PART_SUMS);
    forget_window(self, ledger);
    /* The first copy's gradient counts for all. */
    if (rig->replica != rig->shard)
        rig->cpu->zero(rig->cpu, rig->stream, &ledger->squares, sizeof ledger->squares);
    zc_rig_run_everywhere(
        rig, zc_all_reduce_of(ledger, offsetof(zc_ledger, update_began) / sizeof(int64_t), ZC_I64, ZC_SUM));
    zc_rig_run_everywhere(rig, zc_all_reduce_of(ledger->order, ledger->merged_bytes, ZC_U8, ZC_MAX));
    zc_send_when_done(&self->actor, rig->stream,
                      ZC_MESSAGE(GRADS_READY, zc_address(rig->engine, ZC_OPTIMIZER), zc_pointer_arg(ledger)));
}

static void read_gradient(const bucketer *self, const zc_access *access) {
    zc_rig *rig = self->rig;
    size_t count = rig->plan->model->tensors[access->tensor].count;
    if (self->buckets[rig->plan->places[access->tensor].bucket].summed)
        zc_rig_read(rig, access, ZC_PART_SUMS);
    else
        rig->device->zero(rig->device, rig->stream, access->values, count * sizeof(float));
    if (copies_sum_apart(rig->plan))
        zc_rig_run_among(rig, ZC_COPIES, zc_all_reduce_of(access->values, count, ZC_F32, ZC_SUM));
}

static void write_gradient(bucketer *self, const zc_access *access) {
    zc_rig *rig = self->rig;
    int index = rig->plan->places[access->tensor].bucket;
    zc_sum_job squaring = {
        .out_dtype = rig->plan->settings->sum_dtype, .count = rig->plan->buckets[index].shard, .accumulate = true};
    if (!self->buckets[index].summed) {
        rig->device->zero(rig->device, rig->stream, borrow_sums(self, index),
                          squaring.count * zc_dtype_size(squaring.out_dtype));
        give_sums_back(self, index);
    }
    zc_rig_write(rig, access, ZC_PART_SUMS, false); /* the step replicates it */
    squaring.out = borrow_sums(self, index);
    squaring.squares = fresh_squares(self, index);
    rig->device->sum(rig->device, rig->stream, &squaring);
    give_sums_back(self, index);
}

static void take_turn(bucketer *self, zc_task task, int index, bool mine, void *cargo) {
    if (task == ZC_TASK_REDUCE) {
        reduce(self, index, mine, cargo);
    } else if (task == ZC_TASK_LOCAL) {
        add_locally(self, index, cargo);
    } else if (task == ZC_TASK_STEP) {
        close_window(self, cargo);
    } else {
        if (task == ZC_TASK_ZERO_GRADS)
            forget_window(self, cargo);
        else if (((const zc_access *)cargo)->writes)
            write_gradient(self, cargo);
        else
            read_gradient(self, cargo);
        zc_send_when_done(&self->actor, self->rig->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
    }
}

static bool handle(zc_actor *actor, const zc_message *message) {
    bucketer *self = (bucketer *)actor;
    const uint64_t *arg = message->arg;
    if (message->type == ZC_MSG_BUCKET)
        take_bucket(self, (int)arg[0], zc_arg_pointer(arg[1]), arg[2], arg[3]);
    else if (message->type == ZC_MSG_SETTLE)
        settle(self, message);
    else if (message->type == ZC_MSG_TURN)
        take_turn(self, (zc_task)arg[0], (int)arg[1], arg[2], zc_arg_pointer(arg[3]));
    else
        return false;
    return true;
}

static void destroy(zc_actor *actor) {
    free(((bucketer *)actor)->followers);
    free(actor);
}

zc_status zc_grad_bucketer_new(zc_rig *rig, zc_actor **actor) {
    bucketer *self = calloc(1, sizeof *self + (size_t)rig->plan->bucket_count * sizeof self->buckets[0]);
    if (!self)
        return ZC_NO_MEMORY();
    self->actor = (zc_actor){.handle = handle, .destroy = destroy};
    self->rig = rig;
    self->followers = calloc((size_t)rig->plan->bucket_count, sizeof *self->followers);
    *actor = &self->actor;
    return self->followers ? ZC_OK : ZC_NO_MEMORY();
}
