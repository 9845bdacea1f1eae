#include "tests/support/toy.h"

#include <stdlib.h>

#include "base/dtype.h"
#include "engine/world/world.h"
#include "tests/support/suite.h"

const toy_tensor toy_tensors[TOY_TENSORS] = {
    {"table", 1000, 0, 0},       {"scalar", 1, 0, 1},        {"h.0.a.matrix", 5000, 1, 0}, {"h.0.a.pair", 2, 1, 1},
    {"h.0.a.frozen", 700, 1, 0}, {"h.0.b.block", 128, 2, 0}, {"h.0.b.odd", 129, 2, 1},     {"h.0.b.unused", 300, 2, 0},
    {"h.1.matrix", 3333, 3, 0},  {"h.1.empty", 0, 3, 0},     {"h.1.bias", 77, 3, 1},       {"norm", 255, 4, 0},
    {"head", 1000, 4, 0}};

void toy_initialize(void *seed, int tensor, size_t first, size_t count, float *values) {
    for (size_t i = 0; i < count; i++) {
        double value = toy_noise(zc_mix(zc_mix(*(uint64_t *)seed, (uint64_t)tensor), first + i));
        /* A frozen tensor has no fp32 copy, so its values must suit every type. */
        values[i] = (float)(tensor == TOY_FROZEN ? (int)(64 * value) / 64.0 : 0.1 * value);
    }
}

bool toy_has_gradient(const toy_run *run, int step, int micro_batch, int tensor) {
    bool left_out = run->has_gaps && toy_key(step, micro_batch, tensor) % 3 == 0;
    return tensor != TOY_FROZEN && tensor != TOY_UNUSED && !left_out;
}

static void own_optimizer(void *context, const zc_optimizer_run *run) {
    (void)context;
    for (size_t i = 0; i < run->count; i++) {
        run->state[0][i] =
            (float)(TOY_MOMENTUM * run->state[0][i] + run->grads[i] + run->weight_decay * run->weights[i]);
        run->weights[i] -= (float)run->lr * run->state[0][i];
    }
}

static int pair_units(void *context, int unit, const char *name, size_t elements) {
    (void)context, (void)name, (void)elements;
    return unit / 2;
}

bool toy_own_type(const toy_run *run, int tensor, zc_dtype *dtype) {
    int turn = (tensor + run->mix) % TOY_MIXES;
    if (!run->mix || turn > ZC_F16)
        return false;
    *dtype = (zc_dtype)turn;
    return true;
}

zc_dtype toy_type(const zc_engine *engine, int tensor) {
    zc_tensor_spec spec = {.size = sizeof spec};
    OK(zc_tensor_describe(engine, tensor, &spec));
    return spec.dtype;
}

zc_model *toy_model(toy_run *run) {
    static const char *const units[TOY_UNITS] = {"embedding", "h.0.a", "h.0.b", "h.1", "head"};
    zc_model *model;
    bool good =
        zc_model_new(&model) == ZC_OK && zc_model_add_group(model, TOY_GROUP_LR, TOY_GROUP_DECAY, NULL) == ZC_OK;
    for (int i = 0; i < TOY_UNITS; i++)
        good &= zc_model_add_unit(model, units[i], NULL) == ZC_OK;
    for (const toy_tensor *t = toy_tensors; t < toy_tensors + TOY_TIED; t++) {
        zc_tensor_spec spec = {
            sizeof spec, t->name, t->unit, t->group, 1, {(int64_t)t->count}, t == &toy_tensors[TOY_FROZEN]};
        spec.has_dtype = toy_own_type(run, (int)(t - toy_tensors), &spec.dtype);
        spec.shard_group_size = (t - toy_tensors) % 3 ? 0 : run->shard_group_size;
        if (run->cuts_rows && t->count % 5 == 0) {
            spec.split = ZC_SPLIT_ROWS;
            spec.shape[0] /= 5;
            spec.shape[spec.dims++] = 5;
        }
        good &= zc_model_add_tensor(model, &spec, NULL) == ZC_OK;
    }
    good &= zc_model_tie(model, toy_tensors[TOY_TIED].name, toy_tensors[TOY_TIED].unit, 0, NULL) == ZC_OK;
    good &= zc_model_set_initializer(model, toy_initialize, &run->seed) == ZC_OK;
    good &= zc_model_set_unit_policy(model, pair_units, NULL) == ZC_OK;
    good &= !run->averages_in_update || zc_model_average_in_update(model) == ZC_OK;
    good &= zc_model_promise(model, run->promises) == ZC_OK;
    good &= !run->layered || zc_model_set_layers(model, toy_layer, run) == ZC_OK;
    if (!good || (run->own_optimizer && zc_model_set_optimizer(model, own_optimizer, 1, NULL) != ZC_OK))
        abort();
    return model;
}

zc_engine *toy_engine_for(const test_rank *me, toy_run *run, const char *text) {
    zc_config *config;
    zc_engine *engine;
    OK(zc_config_parse(text, &config));
    OK(zc_config_suggest(config, "optimizer.type", "AdamW"));
    zc_model *model = toy_model(run);
    zc_status status = zc_engine_new(me->world, config, model, &engine);
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    OK(status);
    return engine;
}

zc_engine *toy_engine(const test_rank *me, const char *config) {
    static toy_run plain;
    return toy_engine_for(me, &plain, config);
}

static void *stream_for(const toy_run *run) {
    return run->gpu ? run->gpu->pick_stream() : NULL;
}

static void hand_in(const toy_run *run, zc_engine *engine, int step, int micro_batch, int tensor, void *stream) {
    const void *weights;
    float values[TOY_LARGEST];
    OK(zc_weights(engine, tensor, &weights));
    toy_pass pass = {step,
                     micro_batch,
                     tensor,
                     toy_tensors[tensor].count,
                     toy_type(engine, tensor),
                     zc_backward_seed(engine) / (1 + run->halves)};
    for (size_t i = 0; !run->gpu && i < pass.count; i++)
        values[i] = toy_scaled_gradient(&pass, weights, i);
    const float *grad = run->gpu ? run->gpu->compute(stream, &pass, weights) : values;
    for (int part = 0; part <= run->halves; part++)
        OK(zc_grad_put(engine, tensor, grad, ZC_F32, stream));
}

void toy_hand_in_unit(const toy_run *run, zc_engine *engine, int step, int micro_batch, int unit, void *stream) {
    for (int tensor = TOY_TENSORS - 1; tensor >= 0; tensor--)
        if (toy_tensors[tensor].unit == unit && toy_has_gradient(run, step, micro_batch, tensor))
            hand_in(run, engine, step, micro_batch, tensor, stream);
}

static void backward_at_random(const toy_run *run, zc_engine *engine, int step, int micro_batch, uint64_t seed) {
    int order[TOY_TENSORS] = {0};
    for (int i = 0; i < TOY_TENSORS; i++) {
        size_t other = draw_below(&seed, (uint64_t)i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (int i = 0; i < TOY_TENSORS; i++) {
        int unit = toy_tensors[order[i]].unit, also = (int)draw_below(&seed, TOY_UNITS);
        void *stream = stream_for(run);
        OK(zc_acquire(engine, unit, stream));
        OK(zc_acquire(engine, also, stream));
        toy_view(run, engine, step, order[i], stream);
        if (toy_has_gradient(run, step, micro_batch, order[i]))
            hand_in(run, engine, step, micro_batch, order[i], stream);
        OK(zc_release(engine, unit, stream));
        OK(zc_release(engine, also, stream));
    }
}

static void view_unit(const toy_run *run, zc_engine *engine, int step, int unit, void *stream) {
    for (int tensor = 0; tensor < TOY_TENSORS; tensor++)
        if (toy_tensors[tensor].unit == unit)
            toy_view(run, engine, step, tensor, stream);
}

static void forward(const toy_run *run, zc_engine *engine, int step) {
    for (int unit = 0; unit < TOY_UNITS; unit++) {
        void *stream = stream_for(run);
        OK(zc_acquire(engine, unit, stream));
        view_unit(run, engine, step, unit, stream);
        OK(zc_release(engine, unit, stream));
    }
}

static void make_own_collective(const toy_run *run, const test_rank *me, uint64_t draw) {
    void *stream = stream_for(run);
    float count = 1;
    if (draw % 2) {
        OK(zc_all_reduce(me->world, &count, 1, ZC_F32, ZC_SUM));
        EXPECT(count == (float)me->ranks);
        return;
    }
    OK(zc_collective_begin(me->world, NULL, 0, stream));
    if (run->gpu)
        run->gpu->queue_collective(stream);
    OK(zc_collective_end(me->world, stream));
}

/* A rank that strays swaps two units of its pass, or in forward takes another. Its gradients are the same. */
static void stray(int *units, int at, uint64_t draw) {
    int unit = units[at], other = at < TOY_UNITS ? at : at + (int)(draw % (uint64_t)(2 * TOY_UNITS - at));
    units[at] = at < TOY_UNITS ? (int)(draw % TOY_UNITS) : units[other];
    units[other] = other == at ? units[at] : unit;
}

void toy_backward(const toy_run *run, const test_rank *me, zc_engine *engine, int step, int micro_batch) {
    if (run->shuffles) {
        backward_at_random(run, engine, step, micro_batch, toy_key(step, micro_batch, me->ranks));
        return;
    }
    int units[2 * TOY_UNITS];
    uint64_t own = zc_mix(run->path_seed, toy_key(step, micro_batch, 0)),
             common = zc_mix(run->path_seed, toy_key(step, micro_batch / me->ranks, 1));
    for (int at = 0; at < 2 * TOY_UNITS; at++)
        units[at] = at < TOY_UNITS ? at : 2 * TOY_UNITS - 1 - at;
    for (int at = 0; at < 2 * TOY_UNITS; at++) {
        if (run->strays && step && !draw_below(&own, (uint64_t)run->strays))
            stray(units, at, own >> 16);
        void *stream = stream_for(run);
        OK(zc_acquire(engine, units[at], stream));
        view_unit(run, engine, step, units[at], stream);
        if (at >= TOY_UNITS)
            toy_hand_in_unit(run, engine, step, micro_batch, units[at], stream);
        bool joins_others = run->strays && !draw_below(&common, 2 * (uint64_t)TOY_UNITS), holds_on = common >> 16 & 1;
        if (joins_others && holds_on)
            make_own_collective(run, me, common >> 17);
        OK(zc_release(engine, units[at], stream));
        if (joins_others && !holds_on)
            make_own_collective(run, me, common >> 17);
    }
}

static void read_all(const test_rank *me, zc_engine *engine, zc_tensor_part part, toy_weights *out) {
    for (int tensor = 0; tensor < TOY_TIED; tensor++) {
        float values[TOY_LARGEST];
        size_t count = toy_tensors[tensor].count;
        if (part == ZC_GRADIENT && tensor == TOY_FROZEN)
            continue;
        OK(zc_tensor_read(engine, tensor, part, values, count));
        float first[TOY_LARGEST];
        memcpy(first, values, count * sizeof *values);
        OK(zc_broadcast(me->world, first, count * sizeof *values, 0));
        EXPECT(memcmp(first, values, count * sizeof *values) == 0);
        if (me->rank == 0)
            memcpy(out->of[tensor], values, count * sizeof *values);
    }
}

/* Over 31 turns, every set of kinds. */
static void offload_and_reload(const toy_run *run, zc_engine *engine, unsigned turn) {
    uint64_t draw = zc_mix(run->seed, turn);
    zc_offload_options options = {sizeof options, 1 + turn * 7 % ZC_ALL_STATES, draw & 1, draw & 2, draw & 4};
    OK(zc_offload_states(engine, &options));
    for (int unit = 0; !run->layered && !(options.include & ZC_MODEL_WEIGHTS) && unit < TOY_UNITS; unit++) {
        OK(zc_acquire(engine, unit, stream_for(run)));
        OK(zc_release(engine, unit, stream_for(run)));
    }
    if (draw & 8)
        OK(zc_empty_partition_cache(engine));
    OK(zc_reload_states(engine, draw & 16));
}

void toy_train(test_rank *me) {
    toy_run *run = me->context;
    zc_engine *engine = toy_engine_for(me, run, run->config);
    zc_engine_info info = {.size = sizeof info};
    zc_step_report report = {.size = sizeof report};
    const char *path;
    if (run->resumes_from)
        OK(zc_load_checkpoint(engine, &(zc_load_options){sizeof(zc_load_options), run->resumes_from}, &path));
    OK(zc_engine_describe(engine, &info));
    if (!run->layered)
        toy_views_open(run, (run->strays ? 1 + TOY_UNITS : 2) * run->steps * (int)info.accumulation_steps + 1);
    for (int step = (int)info.steps; step < run->steps; step++) {
        if (run->layered)
            toy_train_batch(run, engine, step, &report);
        if (run->layered && run->offloads_states)
            offload_and_reload(run, engine, (unsigned)step);
        for (int round = 0; !run->layered && round < info.accumulation_steps; round++) {
            bool last = round + 1 == info.accumulation_steps;
            toy_backward(run, me, engine, step, round * me->ranks + me->rank);
            if (step == 0 && last)
                read_all(me, engine, ZC_GRADIENT, &run->first_grads);
            OK(zc_step(engine, &report, stream_for(run)));
            EXPECT(report.boundary == last);
            if (run->offloads_states)
                offload_and_reload(run, engine, (unsigned)(step * info.accumulation_steps + round));
        }
    }
    if (me->rank == 0)
        run->votes = me->world->gauges.votes;
    if (run->saves_to)
        OK(zc_save_checkpoint(engine, &(zc_save_options){sizeof(zc_save_options), run->saves_to}));
    read_all(me, engine, ZC_WEIGHTS, &run->weights);
    if (me->rank == 0) {
        run->memory.size = sizeof run->memory;
        OK(zc_engine_memory(engine, &run->memory));
        OK(zc_engine_describe(engine, &info));
        run->gathers = info.gathers;
        run->report = report;
    }
    if (!run->layered)
        forward(run, engine, run->steps);
    OK(zc_engine_destroy(&engine));
    if (!run->layered)
        toy_views_compare(run, me);
}
