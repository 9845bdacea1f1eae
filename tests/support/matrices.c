#include "tests/support/matrices.h"

#include <stdio.h>
#include <stdlib.h>

#include "plan/slicing.h"
#include "tests/support/muon_twin.h"

enum { UNITS = 3, SOMETIMES = 8, LARGE = 11, TIED = 12, BATCH = 12 };
#define CLIPPING 2.0
#define CALLERS_RATE 0.25F

/* Global shapes and sections, which 2, 3 and 4 divide. The group 1 has only matrices, and 2 has no decay. */
static const zc_tensor_spec globals[MATRICES] = {
    {.name = "Embedding", 0, .dims = 2, {36, 70}, .axis = ZC_AXIS_TENSOR, 0, {12, 24}},
    {.name = "norm", 0, 2, 1, {300}},
    {.name = "wide", 0, .dims = 2, {24, 120}, .axis = ZC_AXIS_TENSOR, 1, {12, 48}},
    {.name = "tall", 1, 1, 2, {96, 21}, .axis = ZC_AXIS_TENSOR},
    {.name = "square", 1, .dims = 2, {47, 47}},
    {.name = "experts", 1, 1, 3, {12, 5, 31}, .axis = ZC_AXIS_EXPERT},
    {.name = "stack", 1, .dims = 3, {3, 36, 10}, .axis = ZC_AXIS_TENSOR, 1, {12, 24}},
    {.name = "filters", 2, .dims = 4, {6, 2, 3, 3}},
    {.name = "sometimes", 2, .dims = 2, {9, 40}},
    {.name = "frozen", 2, .dims = 2, {7, 36}, .frozen = true},
    {.name = "empty", 2, .dims = 2, {0, 4}},
    {.name = "large", 2, .dims = 1, {1}},
    {.name = "head", 2, .dims = 2, {36, 70}, .axis = ZC_AXIS_TENSOR, 0, {12, 24}}};

static size_t global_count(const matrices_run *run, int tensor) {
    size_t count = tensor == LARGE && run->has_large ? MATRICES_LARGE : 1;
    for (int i = 0; i < globals[tensor].dims; i++)
        count *= (size_t)globals[tensor].shape[i];
    return count;
}

static void initialize(void *context, int tensor, size_t first, size_t count, float *values) {
    (void)context;
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(zc_mix((uint64_t)tensor, first + i) % 64) / 256 - 0.125F;
}

static bool has_gradient(int step, int tensor) {
    return !globals[tensor].frozen && tensor != TIED && (tensor != SOMETIMES || step % 2);
}

/* The mean over the batch. Only the odd steps are clipped. */
static float gradient(int step, int tensor, size_t global) {
    return (float)((int)(zc_mix(zc_mix((uint64_t)step, (uint64_t)tensor), global) % 17) - 8) / (step % 2 ? 16 : 4096);
}

static void copy(const matrices *toy, void *out, const void *in, size_t bytes, void *stream) {
    if (toy->run->gpu && bytes)
        toy->run->gpu->copy(out, in, bytes, stream);
    else
        memcpy(out, in, bytes);
}

static void *stream_of(const matrices *toy) {
    return toy->run->gpu ? toy->run->gpu->stream : NULL;
}

/* ---- The caller's optimizers ---- */

static void step_factored(float *weights, const float *grad, size_t count, size_t rows, float *sizes,
                          uint64_t updates) {
    for (size_t row = 0, columns = count / rows; row < rows; row++) {
        for (size_t i = row * columns; i < (row + 1) * columns; i++)
            sizes[row] += fabsf(grad[i]) / (float)columns;
        for (size_t i = row * columns; i < (row + 1) * columns; i++)
            weights[i] -= CALLERS_RATE / (float)updates * grad[i] / (sizes[row] + 0.01F);
    }
}

static size_t rows_of(int dims, const int64_t *shape) {
    return dims > 1 ? (size_t)shape[0] : 1;
}

static const char *update_whole(void *context, const zc_owned_tensor *its) {
    matrices *toy = context;
    size_t bytes = its->count * sizeof(float);
    float *values = calloc(2, bytes);
    bool is_on_host = !toy->run->gpu || strstr(toy->run->settings, "offload_optimizer");
    if (!values || its->count != global_count(toy->run, its->tensor) || its->stream != stream_of(toy) ||
        its->on_host != is_on_host || its->group != globals[its->tensor].group) {
        free(values);
        return "the tensor is not as it was declared";
    }
    toy->calls[its->tensor]++;
    for (size_t i = 0; i < 1 + (size_t)(its->grad != NULL); i++)
        if (its->on_host)
            memcpy(values + i * its->count, i ? its->grad : its->weights, bytes);
        else
            copy(toy, values + i * its->count, i ? its->grad : its->weights, bytes, its->stream);
    if (its->grad)
        step_factored(values, values + its->count, its->count, rows_of(its->dims, its->shape), toy->rows[its->tensor],
                      its->updates);
    for (size_t i = 0; !its->grad && i < its->count; i++)
        values[i] /= 2;
    if (its->on_host)
        memcpy(its->weights, values, bytes);
    else
        copy(toy, its->weights, values, bytes, its->stream);
    free(values);
    return toy->failure;
}

static void step_with_momentum(float *weights, const float *grad, float *momentum, size_t count) {
    for (size_t i = 0; i < count; i++) {
        momentum[i] = momentum[i] / 2 + grad[i];
        weights[i] -= CALLERS_RATE * momentum[i];
    }
}

static void update_run(void *context, const zc_optimizer_run *run) {
    size_t count = run->count, bytes = count * sizeof(float);
    float *values = run->on_device ? malloc(3 * bytes) : NULL;
    if (!values) {
        step_with_momentum(run->weights, run->grads, run->state[0], count);
        return;
    }
    copy(context, values, run->weights, bytes, run->stream);
    copy(context, values + count, run->grads, bytes, run->stream);
    copy(context, values + 2 * count, run->state[0], bytes, run->stream);
    step_with_momentum(values, values + count, values + 2 * count, count);
    copy(context, run->weights, values, bytes, run->stream);
    copy(context, run->state[0], values + 2 * count, bytes, run->stream);
    free(values);
}

/* ---- On an engine ---- */

static int slices_of(const matrices *toy, int tensor) {
    return globals[tensor].axis ? toy->groups[globals[tensor].axis].ranks : 1;
}

static size_t local_count(const matrices *toy, int tensor) {
    return global_count(toy->run, tensor) / (size_t)slices_of(toy, tensor);
}

static size_t global_index(const matrices *toy, int tensor, size_t local) {
    const zc_tensor_spec *spec = &toy->specs[tensor];
    zc_slicing slicing = zc_slicing_of(slices_of(toy, tensor), spec->axis_dim, spec->dims, spec->shape, spec->sections);
    return zc_run_at_local(&slicing, toy->me->rank % slicing.parts, local).global;
}

/* One of the ranks that count gives all of a step's gradient, in the first micro-batch. */
static void hand_in(matrices *toy, int unit) {
    int ranks = toy->me->ranks / toy->groups[ZC_AXIS_PIPELINE].ranks;
    for (int tensor = MATRICES - 1; tensor >= 0; tensor--) {
        if (globals[tensor].unit != unit || !has_gradient(toy->step, tensor))
            continue;
        int apart = slices_of(toy, tensor) > 1 ? slices_of(toy, tensor) : toy->groups[ZC_AXIS_TENSOR].ranks;
        bool gives = toy->me->rank % ranks / apart == (toy->step + tensor) % (ranks / apart);
        size_t count = local_count(toy, tensor);
        float *grad = calloc(count + 1, sizeof *grad);
        EXPECT(grad);
        for (size_t i = 0; gives && i < count; i++)
            grad[i] = (float)(gradient(toy->step, tensor, global_index(toy, tensor, i)) *
                              (BATCH * zc_backward_seed(toy->engine)));
        if (toy->run->gpu)
            copy(toy, toy->run->gpu->scratch, grad, count * sizeof *grad, stream_of(toy));
        zc_status status =
            zc_grad_put(toy->engine, tensor, toy->run->gpu ? toy->run->gpu->scratch : grad, ZC_F32, stream_of(toy));
        free(grad);
        OK(status);
    }
}

static zc_status run_layer(void *context, zc_engine *engine, zc_pass *pass) {
    zc_activation out = {.bytes = sizeof(float)};
    if (pass->kind & ZC_BACKWARD_WEIGHTS && pass->micro_batch == 0)
        hand_in(context, pass->layer);
    if (pass->kind == ZC_FORWARD || (pass->kind & ZC_BACKWARD_INPUTS && pass->layer)) {
        OK(zc_pass_emit(engine, &out));
        copy(context, out.data, &(float){1}, sizeof(float), pass->stream);
    }
    return ZC_OK;
}

static void declare(matrices *toy, zc_model *model) {
    const matrices_run *run = toy->run;
    for (int unit = 0; unit < UNITS; unit++)
        OK(zc_model_add_unit(model, (const char *[]){"first", "middle", "last"}[unit], NULL));
    OK(zc_model_add_group(model, -1, -1, NULL));
    OK(zc_model_add_group(model, -1, 0, NULL));
    for (int tensor = 0; tensor < MATRICES; tensor++) {
        zc_tensor_spec *spec = &toy->specs[tensor];
        *spec = globals[tensor];
        spec->size = sizeof *spec;
        spec->shape[0] = tensor == LARGE ? (int64_t)global_count(run, tensor) : spec->shape[0];
        spec->shape[spec->axis_dim] /= slices_of(toy, tensor);
        spec->update = tensor == MATRIX_SQUARE && run->square_is_adams ? ZC_UPDATE_ADAMW : ZC_UPDATE_DEFAULT;
        for (int i = 0; i < ZC_MAX_DIMS; i++)
            spec->sections[i] /= slices_of(toy, tensor);
        OK(tensor == TIED ? zc_model_tie(model, spec->name, spec->unit, 0, NULL)
                          : zc_model_add_tensor(model, spec, NULL));
    }
    OK(zc_model_set_initializer(model, initialize, NULL));
    OK(zc_model_average_in_update(model));
    OK(zc_model_promise(model, ZC_SPLITS_SEQUENCES | ZC_PUTS_GRADIENTS | ZC_OPTIMIZES_ON_DEVICE));
    OK(toy->groups[ZC_AXIS_PIPELINE].ranks > 1 ? zc_model_set_layers(model, run_layer, toy) : ZC_OK);
    if (run->optimizer == FACTORED)
        OK(zc_model_set_tensor_optimizer(model, update_whole, "factored", 1, toy));
    if (run->optimizer == ELEMENT_WISE)
        OK(zc_model_set_optimizer(model, update_run, 1, toy));
    OK(run->kind ? zc_model_name_optimizer(model, run->kind) : ZC_OK);
}

zc_status matrices_open(matrices *toy, test_rank *me, const matrices_run *run) {
    char text[1200];
    zc_config *config;
    zc_model *model;
    *toy = (matrices){me, run};
    snprintf(text, sizeof text, "{train_batch_size: %d, train_micro_batch_size_per_gpu: 1, gradient_clipping: %g, %s}",
             BATCH, CLIPPING, run->settings);
    OK(zc_config_parse(text, &config));
    OK(zc_config_suggest(config, "zero_optimization.stage3_param_persistence_threshold", "300"));
    OK(zc_config_suggest(config, "zerocast.reproducible", "true"));
    OK(zc_config_suggest(config, "zerocast.checkpoint.overwrite", "true"));
    for (zc_mesh_axis axis = ZC_AXIS_DATA; axis <= ZC_AXIS_PIPELINE; axis++) {
        toy->groups[axis].size = sizeof(zc_group);
        OK(zc_mesh_group(me->world, config, axis, &toy->groups[axis]));
    }
    OK(zc_model_new(&model));
    declare(toy, model);
    zc_status status = zc_engine_new(me->world, config, model, &toy->engine);
    zc_config_destroy(&config);
    zc_model_destroy(&model);
    return status;
}

zc_status matrices_step(matrices *toy) {
    zc_step_report report = {sizeof report};
    if (toy->groups[ZC_AXIS_PIPELINE].ranks > 1)
        ZC_TRY(zc_train_batch(toy->engine, &(double){0}, &report, stream_of(toy)));
    for (int unit = UNITS - 1; !report.boundary && unit >= 0; unit--) {
        OK(zc_acquire(toy->engine, unit, stream_of(toy)));
        hand_in(toy, unit);
        OK(zc_release(toy->engine, unit, stream_of(toy)));
    }
    while (!report.boundary)
        ZC_TRY(zc_step(toy->engine, &report, stream_of(toy)));
    toy->step++;
    return toy->run->visits ? zc_visit_owned(toy->engine, stream_of(toy)) : ZC_OK;
}

static bool owns(const matrices *toy, int tensor) {
    zc_tensor_spec spec = {sizeof spec};
    OK(zc_tensor_describe(toy->engine, tensor, &spec));
    return toy->run->optimizer == FACTORED && tensor != TIED && spec.owner == toy->me->rank;
}

static void save(matrices *toy) {
    zc_attachment attachments[MATRICES];
    zc_save_options options = {sizeof options, toy->run->saves_to, .attachments = attachments};
    for (int tensor = 0; tensor < MATRICES; tensor++)
        if (owns(toy, tensor))
            attachments[options.attachment_count++] = (zc_attachment){sizeof *attachments,
                                                                      "rows",
                                                                      "F32",
                                                                      1,
                                                                      {ZC_COUNT_OF(toy->rows[0])},
                                                                      toy->rows[tensor],
                                                                      .of_tensor = globals[tensor].name};
    OK(zc_save_checkpoint(toy->engine, &options));
}

zc_status matrices_load(matrices *toy, const zc_load_options *options) {
    const char *path;
    size_t count = 0;
    zc_attachment found = {sizeof found};
    ZC_TRY(zc_load_checkpoint(toy->engine, options, &path));
    for (int tensor = 0; tensor < MATRICES; tensor++) {
        if (!owns(toy, tensor) || options->without_optimizer)
            continue;
        OK(zc_loaded_attachment(toy->engine, count++, &found));
        EXPECT(found.name && strcmp(found.name, "rows") == 0 && strcmp(found.of_tensor, globals[tensor].name) == 0);
        memcpy(toy->rows[tensor], found.data, sizeof toy->rows[tensor]);
    }
    OK(zc_loaded_attachment(toy->engine, count, &found));
    EXPECT(!found.name);
    toy->step = MATRICES_SAVED_AT;
    return ZC_OK;
}

/* What forward would see is the cast of the master weights. */
static void check_models_copy(const matrices *toy, int tensor, const float *masters) {
    zc_tensor_spec spec = {sizeof spec};
    size_t count = local_count(toy, tensor), wrong = 0;
    const void *weights;
    if (toy->groups[ZC_AXIS_PIPELINE].ranks > 1)
        return;
    OK(zc_tensor_describe(toy->engine, tensor, &spec));
    OK(zc_acquire(toy->engine, spec.unit, stream_of(toy)));
    OK(zc_weights(toy->engine, tensor, &weights));
    float *seen = calloc(count + 1, sizeof *seen), cast;
    EXPECT(seen);
    copy(toy, seen, weights, zc_bytes_of(spec.dtype, count), stream_of(toy));
    for (size_t i = 0; i < count; i++) {
        zc_store(&cast, spec.dtype, 0, masters[i]);
        wrong += zc_load(seen, spec.dtype, i) != zc_load(&cast, spec.dtype, 0);
    }
    free(seen);
    EXPECT(!wrong);
    OK(zc_release(toy->engine, spec.unit, stream_of(toy)));
}

void matrices_train(test_rank *me, const matrices_run *run, matrices_weights *weights) {
    matrices toy;
    OK(matrices_open(&toy, me, run));
    OK(run->loads_from ? matrices_load(&toy, &(zc_load_options){sizeof(zc_load_options), run->loads_from}) : ZC_OK);
    while (toy.step < MATRICES_STEPS) {
        OK(matrices_step(&toy));
        if (run->saves_to && toy.step == MATRICES_SAVED_AT)
            save(&toy);
    }
    for (int tensor = 0; tensor < MATRICES; tensor++) {
        size_t count = local_count(&toy, tensor);
        float *values = calloc(count + 1, sizeof *values);
        EXPECT(values && (toy.calls[tensor] > 0) == owns(&toy, tensor));
        OK(zc_tensor_read(toy.engine, tensor, ZC_WEIGHTS, values, count));
        check_models_copy(&toy, tensor, values);
        for (size_t i = 0; i < global_count(run, tensor); i++)
            weights->of[tensor][i] = NAN;
        for (size_t i = 0; i < count; i++)
            weights->of[tensor][global_index(&toy, tensor, i)] = isnan(values[i]) ? INFINITY : values[i];
        free(values);
    }
    OK(zc_engine_destroy(&toy.engine));
}

/* ---- In plain loops ---- */

typedef struct plain_tensor {
    int number;
    size_t count;
    uint64_t updates;
    float *weights, grad[MATRICES_LARGE], state[2][MATRICES_LARGE];
} plain_tensor;

static void step_adamw(plain_tensor *t, double decay) {
    for (size_t i = 0; i < t->count; i++) {
        double m = t->state[0][i] = 0.9F * t->state[0][i] + 0.1F * t->grad[i];
        double v = t->state[1][i] = 0.95F * t->state[1][i] + 0.05F * t->grad[i] * t->grad[i];
        double direction =
            m / (1 - pow(0.9, (double)t->updates)) / (sqrt(v / (1 - pow(0.95, (double)t->updates))) + 1e-10);
        t->weights[i] = (float)(t->weights[i] * (1 - 0.01 * decay) - 0.01 * direction);
    }
}

static void step_muon(plain_tensor *t, bool nesterov, bool matches_adamw) {
    static double matrix[24 * 120];
    const zc_tensor_spec *spec = &globals[t->number];
    size_t size = t->count / (spec->dims == 3 ? (size_t)spec->shape[0] : 1),
           rows = (size_t)spec->shape[spec->dims == 3];
    for (size_t first = 0; first < t->count; first += size) {
        size_t columns = size / rows;
        double factor =
            matches_adamw ? 0.2 * sqrt((double)zc_max(rows, columns)) : sqrt(fmax(1, (double)rows / (double)columns));
        for (size_t i = first; i < first + size; i++) {
            t->state[0][i] += (t->grad[i] - t->state[0][i]) * 0.05F;
            matrix[i - first] = nesterov ? t->grad[i] + (t->state[0][i] - t->grad[i]) * 0.95 : t->state[0][i];
        }
        orthogonalise_plainly(&usual_muon, (zc_muon_shape){rows, columns}, matrix);
        for (size_t i = 0; i < size; i++)
            t->weights[first + i] = (float)(t->weights[first + i] * (1 - 0.05 * 0.1) - 0.05 * factor * matrix[i]);
    }
}

static double clipping_factor(const matrices_run *run, int step) {
    double squares = 0;
    for (int tensor = 0; tensor < MATRICES; tensor++)
        for (size_t i = 0; has_gradient(step, tensor) && i < global_count(run, tensor); i++)
            squares += pow(gradient(step, tensor, i), 2);
    return fmin(1, CLIPPING / (sqrt(squares) + 1e-6));
}

void matrices_train_plainly(const matrices_run *run, bool nesterov, bool matches_adamw, matrices_weights *weights) {
    static plain_tensor t;
    double factors[MATRICES_STEPS];
    for (int step = 0; step < MATRICES_STEPS; step++)
        factors[step] = clipping_factor(run, step);
    for (int tensor = 0; tensor < TIED; tensor++) {
        const zc_tensor_spec *spec = &globals[tensor];
        t.number = tensor, t.count = global_count(run, tensor), t.updates = 0, t.weights = weights->of[tensor];
        memset(t.state, 0, sizeof t.state);
        initialize(NULL, tensor, 0, t.count, t.weights);
        for (int step = 0; t.count && !spec->frozen && step < MATRICES_STEPS; step++) {
            for (size_t i = 0; i < t.count; i++)
                t.grad[i] = (float)(gradient(step, tensor, i) * factors[step]);
            t.updates += has_gradient(step, tensor);
            if (has_gradient(step, tensor) && run->optimizer == FACTORED)
                step_factored(t.weights, t.grad, t.count, rows_of(spec->dims, spec->shape), t.state[0], t.updates);
            else if (has_gradient(step, tensor) && run->optimizer == ELEMENT_WISE)
                step_with_momentum(t.weights, t.grad, t.state[0], t.count);
            else if (has_gradient(step, tensor) && tensor && spec->dims > 1 &&
                     !(tensor == MATRIX_SQUARE && run->square_is_adams))
                step_muon(&t, nesterov, matches_adamw);
            else if (has_gradient(step, tensor))
                step_adamw(&t, spec->group == 2 ? 0 : 0.1);
            for (size_t i = 0; run->visits && i < t.count; i++)
                t.weights[i] /= 2;
        }
    }
    memcpy(weights->of[TIED], weights->of[0], global_count(run, TIED) * sizeof(float));
}

double matrices_error(const matrices_run *run, const matrices_weights *found, const matrices_weights *expected) {
    double worst = 0;
    for (int tensor = 0; tensor < MATRICES; tensor++) {
        double errors = 0, changes = 0;
        size_t compared = 0, count = global_count(run, tensor);
        for (size_t i = 0; i < count; i++) {
            float start;
            if (isnan(found->of[tensor][i]))
                continue;
            initialize(NULL, tensor == TIED ? 0 : tensor, i, 1, &start);
            errors += pow((double)found->of[tensor][i] - expected->of[tensor][i], 2);
            changes += pow((double)expected->of[tensor][i] - start, 2);
            compared++;
        }
        if (compared < count / 4 || isnan(errors))
            return INFINITY;
        /* One element alone may be off by a whole rounding. */
        worst = fmax(worst, errors > 0 ? sqrt(errors / (count > 1 ? changes : 1)) : 0);
    }
    return worst;
}
