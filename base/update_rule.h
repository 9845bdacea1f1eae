/* What each optimizer does to one element. Every device's kernels are loops around these functions, built
 * without fused multiply-adds, so that vector and plain code round alike. */
#pragma once

#include <math.h>

#include "base/dtype.h"

typedef enum zc_rule_kind {
    ZC_RULE_ADAM,
    ZC_RULE_SGD, /* without momentum, and so without state */
    ZC_RULE_MOMENTUM,
    ZC_RULE_ADAGRAD,
    ZC_RULE_LION,
    ZC_RULE_LAMB_MEASURE, /* moves the moments, and sums the squares that give each tensor's trust ratio */
    ZC_RULE_LAMB_APPLY,
    /* The next three go with an update of whole tensors. */
    ZC_RULE_BLEND,  /* before it: replaces the gradient by its blend with the momentum, and touches no weight */
    ZC_RULE_FOLLOW, /* after Muon's: steps along the direction that has taken the gradient's place */
    ZC_RULE_RECAST, /* after the caller's: only refreshes the model's copy */
    ZC_RULE_CUSTOM
} zc_rule_kind;

typedef struct zc_rule {
    float grad_scale; /* undoes the loss scale, and clips */
    float l2;         /* weight decay that goes through the gradient (LAMB: the direction) */
    float keep;       /* 1 - lr * decoupled weight decay */
    float step;       /* the learning rate, with the first moment's bias correction */
    float beta1, gain1, beta2, gain2;
    float root_scale;                 /* the second moment's bias correction */
    float inner_eps, eps;             /* under the root, and beside it */
    float grad_share, momentum_share; /* of SGD's direction, and of Muon's */
} zc_rule;

ZC_MATHS float zc_rule_gradient(const zc_rule *rule, float grad, float weight) {
    return grad * rule->grad_scale + rule->l2 * weight;
}

ZC_MATHS void zc_rule_moments(const zc_rule *rule, float g, float *m, float *v) {
    *m = rule->beta1 * *m + rule->gain1 * g;
    *v = rule->beta2 * *v + rule->gain2 * (g * g);
}

ZC_MATHS float zc_rule_adam(const zc_rule *rule, float weight, float grad, float *m, float *v) {
    zc_rule_moments(rule, zc_rule_gradient(rule, grad, weight), m, v);
    return weight * rule->keep - rule->step * (*m / (sqrtf(*v) * rule->root_scale + rule->eps));
}

ZC_MATHS float zc_rule_sgd(const zc_rule *rule, float weight, float grad) {
    return weight - rule->step * zc_rule_gradient(rule, grad, weight);
}

ZC_MATHS float zc_rule_momentum(const zc_rule *rule, float weight, float grad, float *m) {
    float g = zc_rule_gradient(rule, grad, weight);
    *m = rule->beta1 * *m + rule->gain1 * g;
    return weight - rule->step * (rule->grad_share * g + rule->momentum_share * *m);
}

/* `inner_eps` carries the initial accumulator value, so that all state can start at zero. */
ZC_MATHS float zc_rule_adagrad(const zc_rule *rule, float weight, float grad, float *squares) {
    float g = zc_rule_gradient(rule, grad, weight);
    *squares += g * g;
    return weight - rule->step * (g / (sqrtf(*squares + rule->inner_eps) + rule->eps));
}

ZC_MATHS float zc_rule_lion(const zc_rule *rule, float weight, float grad, float *m) {
    float g = grad * rule->grad_scale, blend = rule->beta1 * *m + rule->gain1 * g;
    *m = rule->beta2 * *m + rule->gain2 * g;
    return weight * rule->keep - rule->step * (float)((blend > 0) - (blend < 0));
}

ZC_MATHS float zc_rule_lamb_direction(const zc_rule *rule, float weight, float m, float v) {
    return m / (sqrtf(v + rule->inner_eps) + rule->eps) + rule->l2 * weight;
}

ZC_MATHS float zc_rule_blend(const zc_rule *rule, float grad, float *m) {
    float g = grad * rule->grad_scale;
    *m = rule->beta1 * *m + rule->gain1 * g;
    return rule->grad_share * g + rule->momentum_share * *m;
}

ZC_MATHS float zc_rule_follow(const zc_rule *rule, float weight, float direction) {
    return weight * rule->keep - rule->step * direction;
}

/* The new weight, for every kind that makes one. */
ZC_MATHS float zc_rule_apply(zc_rule_kind kind, const zc_rule *rule, float weight, float grad, float *m, float *v) {
    switch (kind) {
    case ZC_RULE_ADAM:
        return zc_rule_adam(rule, weight, grad, m, v);
    case ZC_RULE_SGD:
        return zc_rule_sgd(rule, weight, grad);
    case ZC_RULE_MOMENTUM:
        return zc_rule_momentum(rule, weight, grad, m);
    case ZC_RULE_ADAGRAD:
        return zc_rule_adagrad(rule, weight, grad, m);
    case ZC_RULE_LION:
        return zc_rule_lion(rule, weight, grad, m);
    case ZC_RULE_FOLLOW:
        return zc_rule_follow(rule, weight, grad);
    case ZC_RULE_RECAST:
        return weight;
    default:
        return weight - rule->step * zc_rule_lamb_direction(rule, weight, *m, *v);
    }
}
