/* Sharded training against plain, unsharded training. */
#include "tests/support/reference.h"
#include "tests/support/suite.h"

#define MATCH 1e-4
#define ADAM_DEFAULTS .eps = 1e-8, .betas = {2, {0.9, 0.999}}, .bias_correction = true

typedef struct optimizer_case {
    const char *config;
    zc_optimizer_settings settings;
} optimizer_case;

static const optimizer_case optimizers[] = {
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
static const optimizer_case *const adamw = &optimizers[0], *const sgd = &optimizers[1];
static const optimizer_case *const hosts_own = &optimizers[ZC_COUNT_OF(optimizers) - 1];

typedef struct layout {
    int ranks, stage, micro_batches, bucket;
    bool shortcuts;
    const char *more; /* keys at the top of the config */
} layout;

static toy_run run;

static void train(layout l, const optimizer_case *optimizer) {
    snprintf(run.config, sizeof run.config,
             "train_batch_size: %d, train_micro_batch_size_per_gpu: 1, optimizer: {%s}, zerocast: "
             "{shortcuts: %d}, "
             "zero_optimization: {stage: %d, reduce_bucket_size: %d, param_persistence_threshold: 0, "
             "max_reuse_distance: 0}, %s",
             l.micro_batches, optimizer->config, l.shortcuts, l.stage, l.bucket, l.more ? l.more : "");
    run.own_optimizer = optimizer == hosts_own;
    run_job(l.ranks, toy_train, &run);
}

static void expect_close(reference_recipe recipe, double limit) {
    reference_errors errors = compare_with_reference(&run, &recipe);
    if (!(errors.gradients <= limit && errors.change <= limit && errors.norm <= limit))
        FAIL("errors of %g in the gradients, %g in the change and %g in the norm, with %s", errors.gradients,
             errors.change, errors.norm, run.config);
}

static void train_and_match(layout l, const optimizer_case *optimizer) {
    train(l, optimizer);
    expect_close((reference_recipe){l.micro_batches, 1, 1, optimizer->settings}, MATCH);
}

TEST(every_stage_matches_adamw_for_every_split_of_the_batch) {
    run = (toy_run){.steps = 20};
    for (int stage = 0; stage <= 3; stage++)
        for (int ranks = 1; ranks <= 4; ranks *= 2)
            for (int micro_batches = ranks; micro_batches <= 16; micro_batches *= 4)
                train_and_match((layout){ranks, stage, micro_batches, 4000, micro_batches > 4}, adamw);
}

TEST(sgd_shows_that_gradients_have_the_right_scale) {
    run = (toy_run){.steps = 5};
    for (int stage = 0; stage <= 3; stage++) {
        train((layout){3, stage, 6, 500, stage % 2, "gradient_clipping: 0"}, sgd);
        expect_close((reference_recipe){6, 0, 1, sgd->settings}, MATCH);
    }
    train((layout){3, 2, 6, 500, true, "gradient_clipping: 0, gradient_allreduce_op: 'sum'"}, sgd);
    expect_close((reference_recipe){6, 0, 3, sgd->settings}, MATCH);
}

TEST(any_order_with_gaps_needs_only_two_buffers) {
    static const char *const configs[] = {"zerocast.bucket_buffers: 2", "zerocast.bucket_buffers: 1",
                                          "zerocast.bucket_buffers: 2, zerocast.reproducible: true"};
    run = (toy_run){.steps = 6, .shuffles = true, .has_gaps = true};
    for (int stage = 0; stage <= 3; stage++)
        for (size_t i = 0; i < ZC_COUNT_OF(configs); i++)
            for (int rounds = 1; rounds <= 2; rounds++)
                train_and_match((layout){1 + rounds, stage, rounds * (1 + rounds), 6000, false, configs[i]},
                                rounds == 1 ? adamw : sgd);
}

TEST(two_gradients_for_one_tensor_add_up) {
    run = (toy_run){.steps = 3, .halves = true};
    for (int stage = 0; stage <= 3; stage++)
        for (int micro_batches = 2; micro_batches <= 4; micro_batches += 2)
            train_and_match((layout){2, stage, micro_batches, 6000, true}, sgd);
}

TEST(tensors_may_be_smaller_than_the_world) {
    run = (toy_run){.steps = 3};
    train_and_match((layout){7, 3, 7, 1, false}, adamw);
}

TEST(each_optimizer_follows_its_formula) {
    run = (toy_run){.steps = 20};
    for (size_t i = 0; i < ZC_COUNT_OF(optimizers); i++) {
        train_and_match((layout){3, 3, 3, 4000, false}, &optimizers[i]);
        train_and_match((layout){2, 0, 2, 4000, true}, &optimizers[i]);
    }
}

TEST(sixteen_bit_types_stay_near_fp32_and_each_has_an_effect) {
    static const char *const configs[] = {
        "bf16.enabled: true", "fp16: {enabled: true, initial_scale_power: 10}",
        "fp16: {enabled: true, loss_scale: 128}", "communication_data_type: 'bf16'",
        "data_types.grad_accum_dtype: 'bf16'"};
    run = (toy_run){.steps = 5};
    for (size_t i = 0; i < ZC_COUNT_OF(configs); i++) {
        for (int stage = 0; stage <= 3; stage++) {
            reference_recipe recipe = {4, 1, 1, sgd->settings};
            train((layout){2, stage, 4, 4000, stage == 2, configs[i]}, sgd);
            expect_close(recipe, 0.02);
            assert_true(compare_with_reference(&run, &recipe).gradients > MATCH);
        }
    }
}

static bool same_bits(const toy_weights *a, const toy_weights *b) {
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

TEST(reproducible_hides_the_layout_from_every_optimizer) {
    static const char *const configs[] = {
        "zerocast.reproducible: true", "zerocast.reproducible: true, bf16.enabled: true",
        "zerocast.reproducible: true, fp16: {enabled: true, initial_scale_power: 25}"};
    static toy_weights first;
    uint64_t seed = 1;
    for (size_t i = 0; i < ZC_COUNT_OF(optimizers); i++) {
        run = (toy_run){.steps = i % 3 == 2 ? 9 : 3, .has_gaps = true};
        train((layout){1, 0, 12, 1 << 30, true, configs[i % 3]}, &optimizers[i]);
        assert_true(run.report.skipped_steps < (uint64_t)run.steps);
        first = run.weights;
        for (int stage = 0; stage <= 3; stage++) {
            run.shuffles = draw_below(&seed, 2);
            layout l = {2 + (stage + (int)i) % 3, stage,         12, draw_below(&seed, 2) ? 1 : 6000,
                        draw_below(&seed, 2),     configs[i % 3]};
            train(l, &optimizers[i]);
            if (!same_bits(&first, &run.weights))
                FAIL("%d ranks gave other bits with %s", l.ranks, run.config);
        }
    }
}

TEST(one_layout_repeats_its_bits_whatever_the_timing) {
    static toy_weights first;
    run = (toy_run){.steps = 5, .shuffles = true, .has_gaps = true};
    for (int again = 0; again < 4; again++) {
        train((layout){4, 3, 8, 6000, false, "zerocast.bucket_buffers: 2"}, adamw);
        assert_true(!again || same_bits(&first, &run.weights));
        first = run.weights;
    }
}

TEST(stage_3_gathers_as_its_limits_say) {
    static const struct {
        const char *keys;
        int gathers; /* in a step of two micro-batches */
    } cases[] = {
        {"max_reuse_distance: 0}", 4 * TOY_UNITS},
        {"max_reuse_distance: 0, prefetch_bucket_size: 0}", 4 * TOY_UNITS},
        {"max_reuse_distance: 0, max_live_parameters: 0}", 4 * TOY_UNITS},
        {"max_reuse_distance: 1}", 4 * TOY_UNITS - 3},
        {"}", TOY_UNITS},
        {"max_reuse_distance: 0}, zerocast.reshard_after_forward: false", TOY_UNITS},
        {"max_reuse_distance: 0}, zerocast.unit_policy: 'none'", 2},
        {"max_reuse_distance: 0}, zerocast.unit_policy: 'block'", 2 * 8},
        {"max_reuse_distance: 0}, zerocast: {unit_policy: 'size', unit_min_parameters: 3000}", 2 * 6},
        {"max_reuse_distance: 0}, zerocast.unit_policy: 'custom'", 2 * 6}};
    run = (toy_run){.steps = 3};
    for (size_t i = 0; i < ZC_COUNT_OF(cases); i++) {
        snprintf(run.config, sizeof run.config,
                 "gradient_accumulation_steps: 2, optimizer: {%s}, zerocast.shortcuts: false, "
                 "zero_optimization: {stage: 3, param_persistence_threshold: 0, %s",
                 sgd->config, cases[i].keys);
        run_job(2, toy_train, &run);
        expect_close((reference_recipe){4, 1, 1, sgd->settings}, MATCH);
        if (run.gathers != (uint64_t)run.steps * (uint64_t)cases[i].gathers)
            FAIL("%d gathers in %d steps with %s", (int)run.gathers, run.steps, run.config);
    }
    train((layout){2, 3, 2, 4000, true}, sgd);
    assert_int_equal(run.gathers, 0);
}

TEST(small_tensors_persist_and_large_ones_are_gathered) {
    run = (toy_run){.steps = 2};
    snprintf(run.config, sizeof run.config,
             "optimizer: {%s}, zerocast.shortcuts: false, "
             "zero_optimization: {stage: 3, param_persistence_threshold: 1000, max_reuse_distance: 0}",
             sgd->config);
    run_job(2, toy_train, &run);
    expect_close((reference_recipe){2, 1, 1, sgd->settings}, MATCH);
    assert_int_equal(run.gathers, 2 * 2 * 2);
}

TEST(each_stage_shards_one_more_kind_of_state) {
    zc_memory memory[4];
    run = (toy_run){.steps = 1};
    for (int stage = 0; stage <= 3; stage++) {
        train((layout){4, stage, 4, 1 << 30, false, "bf16.enabled: true"}, adamw);
        memory[stage] = run.memory;
    }
    assert_int_equal(memory[0].optimizer, 4 * memory[1].optimizer);
    assert_true(memory[1].gradients > 2 * memory[2].gradients);
    assert_true(memory[2].parameters > 3 * memory[3].parameters);
    assert_int_equal(memory[0].saved, 0);
    assert_true(memory[3].saved > memory[2].saved && memory[2].saved > memory[1].saved &&
                memory[1].saved > 0);
}

SUITE(T(every_stage_matches_adamw_for_every_split_of_the_batch),
      T(sgd_shows_that_gradients_have_the_right_scale), T(any_order_with_gaps_needs_only_two_buffers),
      T(two_gradients_for_one_tensor_add_up), T(tensors_may_be_smaller_than_the_world),
      T(each_optimizer_follows_its_formula), T(sixteen_bit_types_stay_near_fp32_and_each_has_an_effect),
      T(reproducible_hides_the_layout_from_every_optimizer),
      T(one_layout_repeats_its_bits_whatever_the_timing), T(stage_3_gathers_as_its_limits_say),
      T(small_tensors_persist_and_large_ones_are_gathered), T(each_stage_shards_one_more_kind_of_state))
