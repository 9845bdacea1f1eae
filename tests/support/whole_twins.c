#include "tests/support/whole_twins.h"

#include <stdlib.h>

#include "engine/engine.h"

enum { SLOT = TOY_LARGEST * sizeof(float), BYTES = TOY_TENSORS * SLOT };

typedef struct twins {
    const test_rank *me;
    toy_run *run;
    zc_engine *many, *plain;
    char *on_device; /* a slot for each tensor, and then as many for the way there */
    float on_host[TOY_TENSORS][TOY_LARGEST], expected[TOY_LARGEST], found[TOY_LARGEST];
    zc_whole_tensor list[TOY_TENSORS];
    size_t count;
    uint64_t seed; /* the same on all ranks */
} twins;

static uint64_t draw(twins *self, uint64_t limit) {
    return (self->seed = zc_mix(self->seed, 0)) % limit;
}

static void *stream_of(const twins *self) {
    return self->run->gpu ? self->run->gpu->pick_stream() : NULL;
}

static void copy_now(const twins *self, void *out, const void *in) {
    zc_device *device = self->me->world->device;
    device->convert(device, self->me->world->streams.uploads, out, ZC_U8, in, ZC_U8, BYTES);
    zc_stream_drain(self->me->world->streams.uploads);
}

/* The last step is on the stream that it returns, and nothing waits for it. */
static void *upload(const twins *self) {
    zc_device *device = self->me->world->device;
    void *stream = stream_of(self);
    copy_now(self, self->on_device + BYTES, self->on_host);
    OK(device->adopt(device, stream));
    device->convert(device, device->caller_stream, self->on_device, ZC_U8, self->on_device + BYTES, ZC_U8, BYTES);
    return stream;
}

/* All tensors or some, last first. Without a type, each has its own. */
static void choose(twins *self, zc_tensor_part part, const zc_dtype *dtype, bool writes) {
    bool takes_all = draw(self, 2);
    int left_out = !writes ? -1 : draw(self, 2) ? 0 : TOY_TIED;
    self->count = 0;
    for (int tensor = TOY_TENSORS - 1; tensor >= 0; tensor--)
        if ((takes_all || draw(self, 3) == 0) && tensor != left_out &&
            (tensor != TOY_FROZEN || part == ZC_WEIGHTS || part == ZC_STORED_WEIGHTS))
            self->list[self->count++] =
                (zc_whole_tensor){sizeof(zc_whole_tensor), tensor, dtype ? *dtype : toy_type(self->many, tensor),
                                  self->on_device + (size_t)tensor * SLOT, toy_tensors[tensor].count};
}

static void expect_same(const twins *self, const void *a, const void *b, size_t bytes, const char *what) {
    if (memcmp(a, b, bytes) != 0)
        fail_rank(__FILE__, __LINE__, what, self->run->config);
}

static void read_plainly(zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *its, void *values) {
    float wide[TOY_LARGEST];
    zc_dtype dtype = part == ZC_STORED_WEIGHTS ? toy_type(engine, its->tensor) : ZC_F32;
    OK(part == ZC_STORED_WEIGHTS ? zc_weights_read(engine, its->tensor, wide, its->count)
                                 : zc_tensor_read(engine, its->tensor, part, wide, its->count));
    for (size_t i = 0; i < its->count; i++)
        zc_store(values, its->dtype, i, zc_load(wide, dtype, i));
}

static void compare_reads(twins *self, zc_tensor_part part, const zc_dtype *dtype) {
    bool only_lends = (int)draw(self, 2 * (uint64_t)self->me->ranks) == self->me->rank;
    choose(self, part, dtype, false);
    for (size_t i = 0; only_lends && i < self->count; i++)
        self->list[i].values = NULL;
    memset(self->on_host, 0xff, BYTES);
    OK(zc_tensors_read(self->many, part, self->list, self->count, upload(self)));
    copy_now(self, self->on_host, self->on_device);
    for (const zc_whole_tensor *its = self->list; its < self->list + self->count; its++) {
        memset(self->expected, 0xff, SLOT);
        read_plainly(self->plain, part, its, only_lends ? self->found : self->expected);
        expect_same(self, self->on_host[its->tensor], self->expected, SLOT, "a read differs from its twin");
    }
}

/* The bytes that a pass on this rank would get. */
static void view(const twins *self, zc_engine *engine, int tensor, void *out) {
    zc_device *device = self->me->world->device;
    void *stream = stream_of(self);
    const void *weights;
    zc_dtype dtype = toy_type(engine, tensor);
    OK(zc_acquire(engine, toy_tensors[tensor].unit, stream));
    OK(zc_weights(engine, tensor, &weights));
    device->convert(device, device->caller_stream, out, dtype, weights, dtype, toy_tensors[tensor].count);
    OK(zc_release(engine, toy_tensors[tensor].unit, stream));
}

static void compare_engines(twins *self) {
    static const zc_tensor_part parts[] = {ZC_WEIGHTS, ZC_STORED_WEIGHTS, ZC_FIRST_MOMENT, ZC_SECOND_MOMENT};
    for (int tensor = 0; tensor < TOY_TIED; tensor++) {
        zc_whole_tensor its = {.tensor = tensor, ZC_F32, .count = toy_tensors[tensor].count};
        for (size_t i = 0; i < (tensor == TOY_FROZEN ? 2 : ZC_COUNT_OF(parts)); i++) {
            read_plainly(self->many, parts[i], &its, self->found);
            read_plainly(self->plain, parts[i], &its, self->expected);
            expect_same(self, self->found, self->expected, its.count * sizeof(float), "a write differs from its twin");
        }
    }
    for (int tensor = 0; !self->run->layered && tensor < TOY_TENSORS; tensor++) {
        view(self, self->many, tensor, self->on_device);
        view(self, self->plain, tensor, self->on_device + SLOT);
        OK(zc_device_broadcast(self->me->world, NULL, 0, 0, stream_of(self))); /* it ends the copies */
        copy_now(self, self->on_host, self->on_device);
        expect_same(self, self->on_host[0], self->on_host[1],
                    toy_tensors[tensor].count * zc_dtype_size(toy_type(self->many, tensor)), "a pass sees old weights");
    }
}

/* Every third value changes, so that an edit leaves the other masters alone. */
static void write_plainly(twins *self, zc_tensor_part part, const zc_whole_tensor *its, void *values) {
    read_plainly(self->plain, part, its, values);
    for (size_t i = draw(self, 3); i < its->count; i += 3)
        zc_store(values, its->dtype, i, (float)draw(self, 1000) / 1013);
    for (size_t i = 0; i < its->count; i++)
        self->found[i] = zc_load(values, its->dtype, i);
    OK(part == ZC_STORED_WEIGHTS ? zc_weights_edit(self->plain, its->tensor, values, its->count)
                                 : zc_tensor_write(self->plain, its->tensor, part, self->found, its->count));
}

static void compare_writes(twins *self, zc_tensor_part part, const zc_dtype *dtype) {
    int root = (int)draw(self, (uint64_t)self->me->ranks + 1) - 1;
    bool gives = root == ZC_EVERY_RANK || root == self->me->rank, takes = draw(self, 2);
    float(*written)[TOY_LARGEST] = calloc(TOY_TENSORS, SLOT);
    EXPECT(written);
    choose(self, part, dtype, true);
    for (zc_whole_tensor *its = self->list; its < self->list + self->count; its++) {
        write_plainly(self, part, its, written[its->tensor]);
        its->values = gives || takes ? its->values : NULL;
    }
    memset(self->on_host, 0, BYTES);
    memcpy(self->on_host, written, gives ? BYTES : 0);
    OK(zc_tensors_write(self->many, part, self->list, self->count, root, upload(self)));
    copy_now(self, self->on_host, self->on_device);
    expect_same(self, self->on_host, written, gives || takes ? BYTES : 0, "a rank lacks the root's values");
    free(written);
}

static void train(const twins *self, zc_engine *engine, int step) {
    zc_step_report report = {.size = sizeof report};
    if (self->run->layered)
        toy_train_batch(self->run, engine, step, &report);
    for (int round = 0; !report.boundary; round++) {
        toy_backward(self->run, self->me, engine, step, round * self->me->ranks + self->me->rank);
        OK(zc_step(engine, &report, stream_of(self)));
    }
}

void compare_whole_tensors(const test_rank *me, toy_run *run) {
    zc_device *device = me->world->device;
    twins *self = calloc(1, sizeof *self);
    EXPECT(self);
    self->me = me, self->run = run, self->seed = run->seed;
    OK(device->reserve(device, (size_t)2 * BYTES, (void **)&self->on_device));
    self->many = toy_engine_for(me, run, run->config);
    self->plain = toy_engine_for(me, run, run->config);
    zc_dtype dtype = (zc_dtype)draw(self, 3);
    train(self, self->plain, 0);
    train(self, self->many, 0);
    compare_reads(self, ZC_STORED_WEIGHTS, NULL);
    compare_reads(self, ZC_STORED_WEIGHTS, &dtype);
    compare_reads(self, ZC_WEIGHTS, &dtype);
    compare_reads(self, ZC_SECOND_MOMENT, &(zc_dtype){ZC_F32});
    compare_writes(self, ZC_WEIGHTS, &dtype);
    compare_writes(self, ZC_FIRST_MOMENT, &(zc_dtype){ZC_F32});
    compare_engines(self);
    compare_writes(self, ZC_STORED_WEIGHTS, NULL);
    /* This step shows whether every copy of the state was written. */
    train(self, self->plain, 1);
    train(self, self->many, 1);
    compare_writes(self, ZC_STORED_WEIGHTS, NULL);
    compare_engines(self);
    OK(zc_engine_destroy(&self->plain));
    OK(zc_engine_destroy(&self->many));
    device->release(device, self->on_device, (size_t)2 * BYTES);
    free(self);
}
