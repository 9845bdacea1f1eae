/* From an optimizer's settings to the coefficients that the kernels take. */
#pragma once

#include "base/update_rule.h"
#include "conf/settings.h"

/* What varies between groups, tensors and steps. */
typedef struct zc_rule_inputs {
    double lr, weight_decay, betas[2];
    uint64_t updates; /* of the tensor, this one included */
} zc_rule_inputs;

/* Of its first pass. */
zc_rule_kind zc_rule_kind_for(const zc_optimizer_settings *optimizer);
/* Under Muon, that of the tensors which AdamW takes. */
zc_rule zc_rule_for(const zc_optimizer_settings *optimizer, const zc_rule_inputs *inputs);
/* For ZC_RULE_BLEND and ZC_RULE_FOLLOW. The first of the betas is the momentum. */
zc_rule zc_muon_rule_for(const zc_optimizer_settings *optimizer, const zc_rule_inputs *inputs, double rate_factor);
/* LAMB's factor on a tensor's step, from the squares of its weights and of its direction. */
double zc_trust_ratio(const zc_optimizer_settings *optimizer, double weight_squares, double direction_squares);
