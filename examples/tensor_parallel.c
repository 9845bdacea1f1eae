/* Tensor parallelism: an MLP whose hidden layer is split over two ranks. Further pairs of ranks are data parallel.
 *
 *     build/zerocast run --ranks 2 -- build/example-tensor-parallel
 *
 * With 1 as its argument it is not split, and prints the same losses on half the ranks. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <zerocast.h>

enum { INPUTS = 8, HIDDEN = 64, SAMPLES = 32, STEPS = 300 };
enum { UP, DOWN, BIAS, TENSORS };

static const char config_text[] = "{ zero_optimization: { stage: 3 }, train_micro_batch_size_per_gpu: 32,"
                                  "  optimizer: { type: 'AdamW', params: { lr: 0.01 } } }";

static void check(zc_status status) {
    if (status != ZC_OK) {
        fprintf(stderr, "%s\n", zc_last_error());
        exit(1);
    }
}

/* From -1 to 1. */
static float noise(size_t index) {
    return sinf((float)(index * index % 10007));
}

/* The indices are those of the global tensor, so the model does not depend on how it is split. */
static void initialize(void *context, int tensor, size_t first, size_t count, float *values) {
    (void)context;
    for (size_t i = 0; i < count; i++)
        values[i] = 0.3F * noise((first + i) * TENSORS + (size_t)tensor);
}

/* Each rank has `width` of the hidden units: rows of the first matrix, and columns of the second. */
static zc_engine *make_engine(zc_world *world, const zc_config *config, int width) {
    zc_tensor_spec specs[TENSORS] = {
        [UP] = {.name = "up", .dims = 2, .shape = {width, INPUTS}, .axis = ZC_AXIS_TENSOR, .axis_dim = 0},
        [DOWN] = {.name = "down", .dims = 2, .shape = {1, width}, .axis = ZC_AXIS_TENSOR, .axis_dim = 1},
        [BIAS] = {.name = "bias", .dims = 1, .shape = {1}}};
    zc_model *model;
    zc_engine *engine;
    check(zc_model_new(&model));
    check(zc_model_add_unit(model, "mlp", NULL));
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        specs[tensor].size = sizeof *specs;
        check(zc_model_add_tensor(model, &specs[tensor], NULL));
    }
    check(zc_model_set_initializer(model, initialize, NULL));
    check(zc_engine_new(world, config, model, &engine));
    zc_model_destroy(&model);
    return engine;
}

/* One micro-batch, which is the same on all ranks of the group. The MLP learns the product of two inputs. */
static double train(zc_world *world, zc_engine *engine, const zc_group *group, size_t batch) {
    int width = HIDDEN / group->ranks;
    const float *weights[TENSORS];
    float x[SAMPLES][INPUTS], hidden[SAMPLES][HIDDEN] = {{0}}, y[SAMPLES] = {0};
    float grads[TENSORS][HIDDEN * INPUTS] = {{0}};
    check(zc_acquire(engine, 0, NULL));
    for (int tensor = 0; tensor < TENSORS; tensor++)
        check(zc_weights(engine, tensor, (const void **)&weights[tensor]));
    for (int sample = 0; sample < SAMPLES; sample++) {
        for (int i = 0; i < INPUTS; i++)
            x[sample][i] = noise((batch * SAMPLES + (size_t)sample) * INPUTS + (size_t)i);
        for (int h = 0; h < width; h++) {
            for (int i = 0; i < INPUTS; i++)
                hidden[sample][h] += weights[UP][h * INPUTS + i] * x[sample][i];
            y[sample] += weights[DOWN][h] * fmaxf(0, hidden[sample][h]);
        }
    }
    /* Each rank has a part of the output. */
    check(zc_group_all_reduce(world, group, y, SAMPLES, ZC_F32, ZC_SUM, NULL));

    double loss = 0;
    for (int sample = 0; sample < SAMPLES; sample++) {
        float error = y[sample] + weights[BIAS][0] - x[sample][0] * x[sample][1];
        float slope = (float)(zc_backward_seed(engine) * 2 * error / SAMPLES);
        loss += error * error / SAMPLES;
        grads[BIAS][0] += slope; /* every rank has all of it, and the engine counts it once */
        for (int h = 0; h < width; h++) {
            grads[DOWN][h] += slope * fmaxf(0, hidden[sample][h]);
            for (int i = 0; hidden[sample][h] > 0 && i < INPUTS; i++)
                grads[UP][h * INPUTS + i] += slope * weights[DOWN][h] * x[sample][i];
        }
    }
    check(zc_release(engine, 0, NULL));
    for (int tensor = 0; tensor < TENSORS; tensor++)
        check(zc_grad_put(engine, tensor, grads[tensor], ZC_F32, NULL));
    check(zc_step(engine, NULL, NULL));
    return loss;
}

int main(int argc, char **argv) {
    zc_world *world;
    zc_config *config;
    zc_group tensor = {.size = sizeof tensor}, data = {.size = sizeof data};
    check(zc_world_join(NULL, &world));
    check(zc_config_parse(config_text, &config));
    check(zc_config_set(config, "tensor_parallel.autotp_size", argc > 1 ? argv[1] : "2"));
    check(zc_mesh_group(world, config, ZC_AXIS_TENSOR, &tensor));
    check(zc_mesh_group(world, config, ZC_AXIS_DATA, &data));
    zc_engine *engine = make_engine(world, config, HIDDEN / tensor.ranks);
    zc_config_destroy(&config);

    for (int step = 1; step <= STEPS; step++) {
        double loss = train(world, engine, &tensor, (size_t)step * (size_t)data.ranks + (size_t)data.index);
        if (step % 50)
            continue;
        check(zc_group_all_reduce(world, &data, &loss, 1, ZC_F64, ZC_SUM, NULL));
        if (tensor.index == 0 && data.index == 0)
            printf("step %d  loss %.4f\n", step, loss / data.ranks);
    }
    check(zc_world_leave(&world));
    return 0;
}
