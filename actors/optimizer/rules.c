#include "actors/optimizer/rules.h"

#include <float.h>

zc_rule_kind zc_rule_kind_for(const zc_optimizer_settings *optimizer) {
    switch (optimizer->kind) {
    case ZC_OPT_SGD:
        return optimizer->momentum != 0 ? ZC_RULE_MOMENTUM : ZC_RULE_SGD;
    case ZC_OPT_ADAGRAD:
        return ZC_RULE_ADAGRAD;
    case ZC_OPT_LION:
        return ZC_RULE_LION;
    case ZC_OPT_LAMB:
        return ZC_RULE_LAMB_MEASURE;
    case ZC_OPT_MUON:
        return ZC_RULE_BLEND;
    case ZC_OPT_CUSTOM:
        return ZC_RULE_CUSTOM;
    default:
        return ZC_RULE_ADAM;
    }
}

static double correction(const zc_optimizer_settings *optimizer, const zc_rule_inputs *inputs, int moment) {
    return optimizer->bias_correction ? 1 - pow(inputs->betas[moment], (double)inputs->updates) : 1;
}

zc_rule zc_rule_for(const zc_optimizer_settings *optimizer, const zc_rule_inputs *inputs) {
    zc_optimizer_kind kind = optimizer->kind == ZC_OPT_MUON ? ZC_OPT_ADAM : optimizer->kind;
    bool decoupled = kind == ZC_OPT_ADAMW || kind == ZC_OPT_LION || (kind == ZC_OPT_ADAM && optimizer->adam_w_mode);
    zc_rule rule = {.l2 = decoupled ? 0 : (float)inputs->weight_decay,
                    .keep = decoupled ? (float)(1 - inputs->lr * inputs->weight_decay) : 1,
                    .step = (float)inputs->lr,
                    .beta1 = (float)inputs->betas[0],
                    .gain1 = (float)(1 - inputs->betas[0]),
                    .beta2 = (float)inputs->betas[1],
                    .gain2 = (float)(1 - inputs->betas[1]),
                    /* Padding is all zeros, and must not become 0/0. */
                    .eps = fmaxf((float)optimizer->eps, FLT_MIN)};
    if (kind == ZC_OPT_ADAM || kind == ZC_OPT_ADAMW) {
        rule.step = (float)(inputs->lr / correction(optimizer, inputs, 0));
        rule.root_scale = (float)(1 / sqrt(correction(optimizer, inputs, 1)));
    } else if (kind == ZC_OPT_LAMB) {
        rule.step = (float)(inputs->lr * sqrt(correction(optimizer, inputs, 1)) / correction(optimizer, inputs, 0));
        rule.inner_eps = optimizer->eps_inside_sqrt ? rule.eps : 0;
        rule.eps -= rule.inner_eps;
    } else if (kind == ZC_OPT_ADAGRAD) {
        rule.step = (float)(inputs->lr / (1 + (double)(inputs->updates - 1) * optimizer->lr_decay));
        rule.inner_eps = (float)optimizer->initial_accumulator;
    } else if (kind == ZC_OPT_SGD) {

        rule.gain1 = inputs->updates == 1 ? 1 : (float)(1 - optimizer->dampening);
        rule.grad_share = optimizer->nesterov ? 1 : 0;
        rule.momentum_share = optimizer->nesterov ? rule.beta1 : 1;
    }
    return rule;
}

zc_rule zc_muon_rule_for(const zc_optimizer_settings *optimizer, const zc_rule_inputs *inputs, double rate_factor) {
    double momentum = inputs->betas[0];
    return (zc_rule){.keep = (float)(1 - inputs->lr * inputs->weight_decay),
                     .step = (float)(inputs->lr * rate_factor),
                     .beta1 = (float)momentum,
                     .gain1 = (float)(1 - momentum),
                     .grad_share = optimizer->nesterov ? (float)(1 - momentum) : 0,
                     .momentum_share = optimizer->nesterov ? (float)momentum : 1};
}

double zc_trust_ratio(const zc_optimizer_settings *optimizer, double weight_squares, double direction_squares) {
    if (weight_squares == 0 || direction_squares == 0)
        return 1;
    return fmin(optimizer->max_coeff, fmax(optimizer->min_coeff, sqrt(weight_squares / direction_squares)));
}
