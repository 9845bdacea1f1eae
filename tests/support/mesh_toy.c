#include "tests/support/mesh_toy.h"

#include <stdio.h>
#include <string.h>

#include "base/numbers.h"

enum { TIED = MESH_TENSORS - 1, MOST_RANKS = 8 };

/* Global shapes and sections, which 2, 3 and 4 divide. */
static const zc_tensor_spec globals[MESH_TENSORS] = {
    {.name = "packed", 0, .dims = 2, {36, 70}, .axis = ZC_AXIS_TENSOR, 0, {12, 24}},
    {.name = "norm", 0, .dims = 1, {300}},
    {.name = "rows", 1, .dims = 3, {9, 60, 2}, .axis = ZC_AXIS_TENSOR, 1, {12, 36, 12}},
    {.name = "partial", 1, .dims = 1, {50}, .partial_gradient = true},
    {.name = "experts", 1, .dims = 3, {12, 5, 31}, .axis = ZC_AXIS_EXPERT},
    {.name = "frozen", 2, .dims = 2, {7, 36}, .frozen = true, .axis = ZC_AXIS_TENSOR, 1, {12}},
    {.name = "head", 2, .dims = 2, {36, 70}, .axis = ZC_AXIS_TENSOR, 0, {12, 24}}};

static int slices_of(const mesh_toy *toy, int tensor) {
    return globals[tensor].axis ? toy->groups[globals[tensor].axis].ranks : 1;
}

size_t mesh_toy_count(const mesh_toy *toy, int tensor) {
    size_t count = 1;
    for (int i = 0; i < globals[tensor].dims; i++)
        count *= (size_t)toy->specs[tensor].shape[i];
    return count;
}

size_t mesh_toy_global(const mesh_toy *toy, int tensor, size_t local) {
    const zc_tensor_spec *spec = &toy->specs[tensor];
    size_t global = 0, stride = 1, slices = (size_t)slices_of(toy, tensor);
    for (int dim = spec->dims - 1; dim >= 0; local /= (size_t)spec->shape[dim--]) {
        size_t index = local % (size_t)spec->shape[dim], before = 0, length = (size_t)spec->shape[dim];
        for (int i = 0; dim == spec->axis_dim && spec->sections[0]; i = spec->sections[i + 1] ? i + 1 : 0) {
            length = (size_t)spec->sections[i];
            if (index < before + length)
                break;
            before += length;
        }
        if (dim == spec->axis_dim && spec->axis)
            index = before * slices + (size_t)toy->groups[spec->axis].index * length + index - before;
        global += index * stride;
        stride *= (size_t)globals[tensor].shape[dim];
    }
    return global;
}

static void initialize(void *context, int tensor, size_t first, size_t count, float *values) {
    (void)context;
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(zc_mix((uint64_t)tensor, first + i) % 64) / 32 - 1;
}

/* Each rank that counts gives an equal part, plus a number of its own. Those numbers add up to zero. */
static void hand_in(mesh_toy *toy, int tensor) {
    float grad[MESH_MOST_ELEMENTS];
    const zc_group *groups = toy->groups;
    int data = groups[ZC_AXIS_DATA].ranks, ranks = toy->me->ranks / groups[ZC_AXIS_PIPELINE].ranks;
    bool has_copies = slices_of(toy, tensor) == 1 && !globals[tensor].partial_gradient;
    int apart = has_copies ? groups[ZC_AXIS_TENSOR].ranks : slices_of(toy, tensor), givers = ranks / apart;
    int own = 2 * (toy->me->rank % ranks / apart) - (givers - 1), part = 24 * data / givers;
    for (size_t i = 0; i < mesh_toy_count(toy, tensor); i++) {
        int mean =
            (int)(zc_mix(zc_mix((uint64_t)toy->step, (uint64_t)tensor), mesh_toy_global(toy, tensor, i)) % 9) - 4;
        grad[i] = (float)((mean * part + own) * zc_backward_seed(toy->engine) / 64);
    }
    OK(zc_grad_put(toy->engine, tensor, grad, ZC_F32, NULL));
}

static int member_of(const mesh_toy *toy, const zc_group *group, int index) {
    return toy->me->rank + (index - group->index) * group->stride;
}

/* Rank a sends rank b so many bytes, some of them none. */
static size_t part_bytes(const mesh_toy *toy, int from, int to) {
    return (size_t)(from * 5 + to * 3 + toy->step) % 4;
}

static void talk_within(const mesh_toy *toy, const zc_group *group) {
    int rank = toy->me->rank, gathered[MOST_RANKS];
    float sum = (float)rank;
    size_t out[MOST_RANKS], in[MOST_RANKS], sent = 0, received = 0;
    unsigned char send[4 * MOST_RANKS], receive[4 * MOST_RANKS];
    for (int i = 0; i < group->ranks; sent += out[i++]) {
        out[i] = part_bytes(toy, rank, member_of(toy, group, i));
        in[i] = part_bytes(toy, member_of(toy, group, i), rank);
        memset(send + sent, rank * MOST_RANKS + member_of(toy, group, i), out[i]);
    }
    gathered[group->index] = rank;
    OK(zc_group_all_reduce(toy->me->world, group, &sum, 1, ZC_F32, ZC_SUM, NULL));
    OK(zc_group_all_gather(toy->me->world, group, gathered, sizeof *gathered, NULL));
    OK(zc_group_all_to_all(toy->me->world, group, send, out, receive, in, NULL));
    for (int i = 0; i < group->ranks; i++) {
        EXPECT(gathered[i] == member_of(toy, group, i));
        sum -= (float)gathered[i];
        for (size_t k = 0; k < in[i]; k++)
            EXPECT(receive[received++] == gathered[i] * MOST_RANKS + rank);
    }
    EXPECT(sum == 0);
}

static void talk(const mesh_toy *toy) {
    for (zc_mesh_axis axis = ZC_AXIS_SEQUENCE; axis <= ZC_AXIS_TENSOR; axis++)
        talk_within(toy, &toy->groups[axis]);
}

static void backward(mesh_toy *toy, int unit) {
    talk(toy);
    for (int tensor = MESH_TENSORS - 1; tensor >= 0; tensor--)
        if (globals[tensor].unit == unit && !globals[tensor].frozen)
            hand_in(toy, tensor);
}

/* The last layer's loss is this rank's part of 6. */
static zc_status run_layer(void *context, zc_engine *engine, zc_pass *pass) {
    mesh_toy *toy = context;
    zc_activation out = {.bytes = sizeof(float)};
    if (pass->kind & ZC_BACKWARD_WEIGHTS)
        backward(toy, pass->layer);
    else
        talk(toy);
    if (pass->kind == ZC_FORWARD || (pass->kind & ZC_BACKWARD_INPUTS && pass->layer)) {
        OK(zc_pass_emit(engine, &out));
        *(float *)out.data = 6.0F / (float)toy->groups[ZC_AXIS_SEQUENCE].ranks;
    }
    return ZC_OK;
}

static void add_tensor(mesh_toy *toy, zc_model *model, int tensor) {
    zc_tensor_spec *spec = &toy->specs[tensor];
    *spec = globals[tensor];
    spec->size = sizeof *spec;
    spec->shape[spec->axis_dim] /= slices_of(toy, tensor);
    for (int i = 0; i < ZC_MAX_DIMS; i++)
        spec->sections[i] /= slices_of(toy, tensor);
    OK(tensor == TIED ? zc_model_tie(model, spec->name, spec->unit, 0, NULL) : zc_model_add_tensor(model, spec, NULL));
}

void mesh_toy_open(mesh_toy *toy, test_rank *me, const char *settings) {
    char text[1024];
    zc_config *config;
    zc_model *model;
    *toy = (mesh_toy){me, .is_layered = strstr(settings, "pipeline")};
    snprintf(text, sizeof text, "{ %s }", settings);
    OK(zc_config_parse(text, &config));
    OK(zc_config_suggest(config, "train_micro_batch_size_per_gpu", "1"));
    OK(zc_config_suggest(config, "zero_optimization.stage3_param_persistence_threshold", "0"));
    OK(zc_config_suggest(config, "zero_optimization.stage3_max_reuse_distance", "0"));
    OK(zc_config_suggest(config, "zerocast.shortcuts", "false"));
    for (zc_mesh_axis axis = ZC_AXIS_DATA; axis <= ZC_AXIS_PIPELINE; axis++) {
        toy->groups[axis].size = sizeof(zc_group);
        OK(zc_mesh_group(me->world, config, axis, &toy->groups[axis]));
    }
    OK(zc_model_new(&model));
    for (int unit = 0; unit < MESH_UNITS; unit++)
        OK(zc_model_add_unit(model, (const char *[]){"first", "middle", "last"}[unit], NULL));
    for (int tensor = 0; tensor < MESH_TENSORS; tensor++)
        add_tensor(toy, model, tensor);
    OK(zc_model_set_initializer(model, initialize, NULL));
    OK(zc_model_average_in_update(model));
    OK(zc_model_promise(model, ZC_SPLITS_SEQUENCES | ZC_PUTS_GRADIENTS));
    OK(toy->is_layered ? zc_model_set_layers(model, run_layer, toy) : ZC_OK);
    OK(zc_engine_new(me->world, config, model, &toy->engine));
    zc_config_destroy(&config);
    zc_model_destroy(&model);
}

void mesh_toy_forward(mesh_toy *toy, int unit) {
    OK(zc_acquire(toy->engine, unit, NULL));
    talk(toy);
    OK(zc_release(toy->engine, unit, NULL));
}

double mesh_toy_step(mesh_toy *toy) {
    zc_step_report report = {sizeof report};
    double loss = 6;
    OK(toy->is_layered ? zc_train_batch(toy->engine, &loss, &report, NULL) : ZC_OK);
    EXPECT(loss == 6);
    while (!report.boundary) {
        for (int unit = 0; unit < MESH_UNITS; unit++)
            mesh_toy_forward(toy, unit);
        for (int unit = MESH_UNITS - 1; unit >= 0; unit--) {
            OK(zc_acquire(toy->engine, unit, NULL));
            backward(toy, unit);
            OK(zc_release(toy->engine, unit, NULL));
        }
        OK(zc_step(toy->engine, &report, NULL));
    }
    toy->step++;
    return report.grad_norm;
}
