#include "tests/support/reference.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct tensor_state {
    double w[TOY_LARGEST], g[TOY_LARGEST], m[TOY_LARGEST], v[TOY_LARGEST];
    float start[TOY_LARGEST];
    int updates;
    bool has_gradient;
} tensor_state;

/* Moves the state, and returns what the learning rate multiplies. */
static double direction(const zc_optimizer_settings *o, tensor_state *s, size_t i, double decay) {
    double b1 = o->betas.values[0], b2 = o->betas.values[1], g = s->g[i], pull = decay * s->w[i];
    double c1 = o->bias_correction ? 1 - pow(b1, s->updates) : 1, c2 = o->bias_correction ? 1 - pow(b2, s->updates) : 1;
    if (o->kind == ZC_OPT_SGD) {
        g += pull;
        s->m[i] = s->updates == 1 ? g : o->momentum * s->m[i] + (1 - o->dampening) * g;
        return o->nesterov ? g + o->momentum * s->m[i] : s->m[i];
    }
    if (o->kind == ZC_OPT_ADAGRAD) {
        g += pull;
        s->v[i] += g * g;
        return g / (sqrt(s->v[i] + o->initial_accumulator) + o->eps) / (1 + (s->updates - 1) * o->lr_decay);
    }
    if (o->kind == ZC_OPT_LION) {
        double blend = b1 * s->m[i] + (1 - b1) * g;
        s->m[i] = b2 * s->m[i] + (1 - b2) * g;
        return (blend > 0) - (blend < 0) + pull;
    }
    if (o->kind == ZC_OPT_ADAM && !o->adam_w_mode) {
        g += pull;
        pull = 0;
    }
    s->m[i] = b1 * s->m[i] + (1 - b1) * g;
    s->v[i] = b2 * s->v[i] + (1 - b2) * g * g;
    if (o->kind == ZC_OPT_LAMB)
        return s->m[i] / (o->eps_inside_sqrt ? sqrt(s->v[i] + o->eps) : sqrt(s->v[i]) + o->eps) + pull;
    return s->m[i] / c1 / (sqrt(s->v[i] / c2) + o->eps) + pull;
}

static void update(const zc_optimizer_settings *o, tensor_state *s, const toy_tensor *tensor, double clip) {
    double lr = tensor->group ? TOY_GROUP_LR : o->lr, weights = 0, directions = 0;
    s->updates++;
    for (size_t i = 0; i < tensor->count; i++) {
        s->g[i] /= clip;
        s->g[i] = direction(o, s, i, tensor->group ? TOY_GROUP_DECAY : o->weight_decay);
        weights += s->w[i] * s->w[i];
        directions += s->g[i] * s->g[i];
    }
    if (o->kind == ZC_OPT_LAMB && tensor->count)
        lr *= sqrt(1 - pow(o->betas.values[1], s->updates)) / (1 - pow(o->betas.values[0], s->updates)) *
              fmin(o->max_coeff, fmax(o->min_coeff, sqrt(weights / directions)));
    for (size_t i = 0; i < tensor->count; i++)
        s->w[i] -= lr * s->g[i];
}

/* Returns the norm. */
static double average_gradients(const toy_run *run, const reference_recipe *recipe, tensor_state *states, int step) {
    for (int tensor = 0; tensor < TOY_TIED; tensor++) {
        states[tensor].has_gradient = false;
        for (size_t i = 0; i < TOY_LARGEST; i++)
            states[tensor].g[i] = 0;
    }
    for (int k = 0; k < recipe->micro_batches; k++) {
        for (int tensor = 0; tensor < TOY_TENSORS; tensor++) {
            tensor_state *s = &states[tensor % TOY_TIED];
            if (!toy_has_gradient(run, step, k, tensor))
                continue;
            s->has_gradient = true;
            for (size_t i = 0; i < toy_tensors[tensor].count; i++)
                s->g[i] += toy_gradient(step, k, tensor, i, s->w[i]) * recipe->loss_factor / recipe->micro_batches;
        }
    }
    double squares = 0;
    for (int tensor = 0; tensor < TOY_TIED; tensor++)
        for (size_t i = 0; i < toy_tensors[tensor].count; i++)
            squares += pow(states[tensor].g[i], 2);
    return sqrt(squares);
}

/* Of the worst tensor, so that a small one cannot hide behind the large ones. */
static double worst_error(const tensor_state *states, const toy_weights *found, bool of_gradients) {
    double worst = 0;
    for (int tensor = 0; tensor < TOY_TIED; tensor++) {
        const tensor_state *s = &states[tensor];
        double error = 0, size = 0;
        for (size_t i = 0; i < toy_tensors[tensor].count; i++) {
            error += pow(found->of[tensor][i] - (of_gradients ? s->g[i] : s->w[i]), 2);
            size += pow(of_gradients ? s->g[i] : s->w[i] - s->start[i], 2);
        }
        if (error != 0)
            worst = isnan(error) ? INFINITY : fmax(worst, sqrt(error / size));
    }
    return worst;
}

reference_errors compare_with_reference(const toy_run *run, const reference_recipe *recipe) {
    reference_errors errors = {0};
    tensor_state *states = calloc(TOY_TIED, sizeof *states);
    if (!states)
        abort();
    for (int tensor = 0; tensor < TOY_TIED; tensor++) {
        toy_initialize(&(uint64_t){run->seed}, tensor, 0, toy_tensors[tensor].count, states[tensor].start);
        for (size_t i = 0; i < toy_tensors[tensor].count; i++)
            states[tensor].w[i] = states[tensor].start[i];
    }
    for (int step = 0; step < run->steps; step++) {
        double norm = average_gradients(run, recipe, states, step);
        if (step == 0)
            errors.gradients = worst_error(states, &run->first_grads, true);
        errors.norm = fabs(run->report.grad_norm / norm - 1);
        for (int tensor = 0; tensor < TOY_TIED; tensor++)
            if (states[tensor].has_gradient)
                update(&recipe->optimizer, &states[tensor], &toy_tensors[tensor],
                       recipe->clipping > 0 ? fmax(1, (norm + 1e-6) / recipe->clipping) : 1);
    }
    errors.change = worst_error(states, &run->weights, false);
    free(states);
    return errors;
}

#define ADAM_DEFAULTS .eps = 1e-8, .betas = {2, {0.9, 0.999}}, .bias_correction = true

const toy_optimizer toy_optimizers[TOY_OPTIMIZERS] = {
    {"type: 'AdamW', params: {lr: 0.002, weight_decay: 0.1}",
     {ZC_OPT_ADAMW, 0.002, .weight_decay = 0.1, ADAM_DEFAULTS}},
    {"type: 'SGD', params: {lr: 0.1}", {ZC_OPT_SGD, .lr = 0.1}},
    {"type: 'Adam', params: {weight_decay: 0.1}",
     {ZC_OPT_ADAM, 1e-3, .weight_decay = 0.1, ADAM_DEFAULTS, .adam_w_mode = true}},
    {"type: 'Adam', params: {weight_decay: 0.1, adam_w_mode: false, bias_correction: false, betas: [0.8, "
     "0.9]}",
     {ZC_OPT_ADAM, 1e-3, 1e-8, 0.1, .betas = {2, {0.8, 0.9}}}},
    {"type: 'SGD', params: {lr: 0.1, momentum: 0.9, dampening: 0.3, weight_decay: 0.1}",
     {ZC_OPT_SGD, 0.1, .weight_decay = 0.1, .momentum = 0.9, .dampening = 0.3}},
    {"type: 'SGD', params: {lr: 0.1, momentum: 0.9, nesterov: true}",
     {ZC_OPT_SGD, 0.1, .momentum = 0.9, .nesterov = true}},
    {"type: 'Adagrad', params: {weight_decay: 0.1, lr_decay: 0.05, initial_accumulator_value: 0.01}",
     {ZC_OPT_ADAGRAD, 1e-2, 1e-10, 0.1, .lr_decay = 0.05, .initial_accumulator = 0.01}},
    {"type: 'Lion', params: {weight_decay: 0.1}", {ZC_OPT_LION, 1e-3, .weight_decay = 0.1, ADAM_DEFAULTS}},
    {"type: 'Lamb', params: {lr: 0.02, weight_decay: 0.1}",
     {ZC_OPT_LAMB, 0.02, .weight_decay = 0.1, ADAM_DEFAULTS, .max_coeff = 10, .min_coeff = 0.01}},
    {"type: 'Lamb', params: {lr: 0.02, eps_inside_sqrt: true, max_coeff: 0.05}",
     {ZC_OPT_LAMB, 0.02, ADAM_DEFAULTS, .eps_inside_sqrt = true, .max_coeff = 0.05, .min_coeff = 0.01}},
    {"params: {lr: 0.1}", {ZC_OPT_SGD, 0.1, .momentum = TOY_MOMENTUM}}};

void toy_configure(toy_run *run, toy_layout l, const toy_optimizer *optimizer) {
    snprintf(run->config, sizeof run->config,
             "train_batch_size: %d, train_micro_batch_size_per_gpu: 1, optimizer: {%s}, zerocast: "
             "{shortcuts: %d}, "
             "zero_optimization: {stage: %d, reduce_bucket_size: %d, param_persistence_threshold: 0, "
             "max_reuse_distance: 0}, %s",
             l.micro_batches, optimizer->config, l.shortcuts, l.stage, l.bucket, l.more ? l.more : "");
    run->own_optimizer = optimizer == &toy_optimizers[TOY_OPTIMIZERS - 1];
}
