/* Prints the parameters that one core updates in a second, for each rule, on more state than a cache holds. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"
#include "cpu/device.h"

enum { COUNT = 250000 * ZC_BLOCK, ROUNDS = 5 };

static zc_status measure(void) {
    static const struct {
        const char *name;
        zc_rule_kind kind;
        int states;
        zc_dtype weights, sums, masters, first, second;
    } rules[] = {{"AdamW", ZC_RULE_ADAM, 2},
                 {"SGD", ZC_RULE_MOMENTUM, 1},
                 {"Adagrad", ZC_RULE_ADAGRAD, 1},
                 {"AdamW-bf16", ZC_RULE_ADAM, 2, ZC_BF16},
                 {"AdamW-bf16-state", ZC_RULE_ADAM, 2, ZC_BF16, ZC_BF16, ZC_BF16, ZC_BF16, ZC_BF16},
                 {"AdamW-8-bit-state", ZC_RULE_ADAM, 2, ZC_BF16, ZC_BF16, ZC_BF16, ZC_SIGNED_CODES, ZC_POSITIVE_CODES}};
    zc_fault fault;
    zc_device *cpu;
    float *arrays[5];
    ZC_TRY(zc_fault_open(&fault));
    ZC_TRY(zc_cpu_device_new(zc_kernels_best(), 1, &fault, &cpu));
    for (size_t i = 0; i < ZC_COUNT_OF(arrays); i++) {
        ZC_TRY(cpu->reserve(cpu, COUNT * sizeof(float), (void **)&arrays[i]));
    }
    for (size_t i = 0; i < ZC_COUNT_OF(rules); i++) {
        zc_update_span span = {
            arrays[0], arrays[1], {arrays[2], rules[i].states > 1 ? arrays[3] : NULL}, .count = COUNT};
        for (size_t array = 0; array < 4; array++)
            memset(arrays[array], array < 2 ? 0x3c : 0, COUNT * sizeof(float));
        span.weights = rules[i].weights == rules[i].masters ? NULL : arrays[4];
        span.rule = (zc_rule){.grad_scale = 1,
                              .keep = 1,
                              .step = 1e-3F,
                              .beta1 = 0.9F,
                              .gain1 = 0.1F,
                              .beta2 = 0.99F,
                              .gain2 = 0.01F,
                              .eps = 1e-8F,
                              .root_scale = 1,
                              .momentum_share = 1};
        double best = INFINITY;
        for (int round = 0; round < ROUNDS; round++) {
            double start = zc_now();
            cpu->update(cpu, NULL,
                        &(zc_update_job){rules[i].kind, rules[i].sums, rules[i].weights, &span, 1,
                                         .master_dtype = rules[i].masters,
                                         .state_dtypes = {rules[i].first, rules[i].second}});
            best = fmin(best, zc_now() - start);
        }
        printf("%s %g\n", rules[i].name, COUNT / best);
    }
    return ZC_OK;
}

int main(void) {
    if (measure() == ZC_OK)
        return 0;
    fprintf(stderr, "kernel-speed: %s\n", zc_last_error());
    return 1;
}
