/* The config reader's properties, and the specification's test vectors. */
#include "conf/config.h"

#include <math.h>

#include "plan/schedule.h"
#include "tests/fuzz/checks.h"
#include "tests/support/suite.h"

static zc_settings settings_of(const char *text, int ranks) {
    zc_config *config;
    zc_resolved *resolved;
    assert_ok(zc_config_parse(text, &config));
    assert_ok(zc_config_suggest(config, "optimizer.type", "Adam"));
    assert_ok(zc_config_resolve(config, (zc_job){.ranks = ranks}, &resolved));
    zc_settings settings = resolved->settings;
    zc_resolved_destroy(&resolved);
    zc_config_destroy(&config);
    return settings;
}

TEST(schedulers_give_the_specified_rates) {
    static const struct {
        const char *scheduler;
        size_t count;
        double rates[12];
    } vectors[] = {
        {"type: 'WarmupLR', params: {warmup_num_steps: 4}", 6, {0, 0, 0.5, 0.7925, 1, 1}},
        {"type: 'WarmupDecayLR', params: {warmup_num_steps: 4, total_num_steps: 8, warmup_max_lr: 1, "
         "warmup_type: 'linear'}",
         11,
         {0, 0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25, 0, 0}},
        {"type: 'WarmupCosineLR', params: {warmup_num_steps: 4, total_num_steps: 8, warmup_type: 'linear', "
         "warmup_min_ratio: 0.2, cos_min_ratio: 0.1}",
         10,
         {0, 0.2, 0.4, 0.6, 0.8, 0.8682, 0.55, 0.2318, 0.1, 0.1}},
        {"type: 'OneCycle', params: {cycle_min_lr: 0.2, cycle_max_lr: 1, cycle_first_step_size: 4, "
         "decay_lr_rate: 1, "
         "decay_step_size: 2}",
         12,
         {0.2, 0.4, 0.6, 0.8, 1, 0.8, 0.6, 0.4, 0.2, 0.1333, 0.1, 0.08}},
        {"type: 'OneCycle', params: {cycle_min_lr: 0, cycle_max_lr: 1, cycle_first_step_size: 4, "
         "cycle_first_stair_count: 2}",
         9,
         {0, 0, 0.5, 0.5, 1, 0.5, 0.5, 0, 0}},
        {"type: 'LRRangeTest', params: {lr_range_test_min_lr: 1, lr_range_test_step_size: 2}", 4, {1, 1.5, 2, 2.5}},
        {"type: 'LRRangeTest', params: {lr_range_test_min_lr: 1, lr_range_test_step_size: 2, "
         "lr_range_test_staircase: true}",
         4,
         {1, 1, 2, 2}}};
    for (size_t i = 0; i < ZC_COUNT_OF(vectors); i++) {
        char text[512];
        snprintf(text, sizeof text, "optimizer.params.lr: 1, scheduler: {%s}", vectors[i].scheduler);
        zc_settings settings = settings_of(text, 1);
        for (size_t k = 0; k < vectors[i].count; k++)
            assert_float_equal(zc_schedule_lr(&settings.scheduler, 0, 1, k), vectors[i].rates[k], 5e-5);
    }
}

TEST(one_cycle_drives_the_betas) {
    zc_settings settings = settings_of(
        "scheduler: {type: 'OneCycle', params: {cycle_min_lr: 0, cycle_max_lr: 1, cycle_first_step_size: 2}}", 1);
    static const double expected[] = {0.8, 0.85, 0.8, 0.85, 0.9, 0.9};
    for (size_t k = 0; k < ZC_COUNT_OF(expected); k++) {
        double betas[2] = {0};
        zc_schedule_betas(&settings.scheduler, k, betas);
        assert_float_equal(betas[0], expected[k], 1e-6);
        assert_float_equal(betas[1], 0.99, 1e-6);
    }
}

TEST(loss_scalers_give_the_specified_scales) {
#define FP16 "fp16: {enabled: true, initial_scale_power: 4, loss_scale_window: 2"
    static const char steps[] = "XoXXoooXXoo";
    static const struct {
        const char *config;
        double scales[sizeof steps - 1];
    } vectors[] = {
        {FP16 "}, zero_optimization: true", {16, 16, 8, 4, 4, 4, 8, 8, 4, 4, 4}},
        {FP16 ", consecutive_hysteresis: true}, zero_optimization: true", {16, 16, 16, 8, 8, 8, 16, 16, 8, 8, 8}},
        {FP16 "}", {8, 8, 4, 2, 2, 2, 4, 2, 1, 1, 1}},
        {FP16 ", loss_scale: 3}", {3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3}},
        {"fsdp: {mixed_precision: true}, sharded_grad_scaler: {init_scale: 16, growth_interval: "
         "2, backoff_factor: 0.25}",
         {4, 4, 1, 0.25, 0.25, 0.5, 0.5, 0.125, 0.03125, 0.03125, 0.0625}}};
    for (size_t i = 0; i < ZC_COUNT_OF(vectors); i++) {
        zc_settings settings = settings_of(vectors[i].config, 1);
        zc_scaler scaler = zc_scaler_start(&settings);
        for (size_t k = 0; steps[k]; k++) {
            assert_ok(zc_scaler_advance(&scaler, &settings, steps[k] == 'X'));
            assert_true(scaler.scale == vectors[i].scales[k]);
        }
    }
    zc_settings settings = settings_of(FP16 ", min_loss_scale: 16, hysteresis: 1}, zero_optimization: true", 1);
    zc_scaler scaler = zc_scaler_start(&settings);
    assert_int_equal(zc_scaler_advance(&scaler, &settings, true), ZC_ERR_NUMERIC);
}

TEST(elasticity_finds_the_specified_batch) {
#define ELASTIC "elasticity: {enabled: true, max_train_batch_size: 2000, micro_batch_sizes: [2, 4, 6]"
    zc_settings settings = settings_of(ELASTIC ", version: 0.1}", 7);
    assert_true(settings.batch == 1680 && settings.micro_batch == 6 && settings.accumulation == 40);
    assert_int_equal(settings_of(ELASTIC "}", 11).batch, 1980);
}

TEST(the_table_is_sound) {
    for (const zc_key *key = zc_keys; key < zc_keys + zc_key_count; key++) {
        assert_ptr_equal(zc_key_find(key->path), key);
        assert_true(strlen(key->doc) > 5);
        if (!isnan(key->fallback) && (key->type == ZC_KEY_INT || key->type == ZC_KEY_NUMBER))
            assert_true(key->fallback >= key->min && key->fallback <= key->max);
        assert_true(key->dialect == ZC_DEEPSPEED || key->fate != ZC_REFUSED);
    }
    for (size_t i = 0; i < zc_alias_count; i++)
        assert_null(zc_key_find(zc_aliases[i].old_path));
}

TEST(a_suggestion_fills_only_what_the_config_leaves_open) {
    zc_config *config;
    zc_resolved *resolved;
    assert_ok(zc_config_parse("{optimizer: {type: 'SGD', params: {lr: 'auto', momentum: 0.5}}, fp16: {enabled: 1}}",
                              &config));
    assert_ok(zc_config_suggest(config, "optimizer", "{type: 'Adam', params: {lr: 0.25, momentum: 0.75, eps: 1}}"));
    assert_ok(zc_config_suggest(config, "bf16.enabled", "true"));
    assert_ok(zc_config_resolve(config, (zc_job){.ranks = 1}, &resolved));
    const zc_optimizer_settings *optimizer = &resolved->settings.optimizer;
    assert_true(optimizer->kind == ZC_OPT_SGD && optimizer->lr == 0.25 && optimizer->momentum == 0.5);
    assert_true(resolved->settings.dtype == ZC_F16 && resolved->warning_count == 0);
    zc_resolved_destroy(&resolved);
    zc_config_destroy(&config);
}

TEST(without_an_optimizer_stages_1_and_2_are_refused) {
    zc_config *config;
    zc_resolved *resolved;
    assert_ok(zc_config_load("zero2", &config));
    assert_int_equal(zc_config_resolve(config, (zc_job){.ranks = 1}, &resolved), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "evaluate at stage 0 or 3");
    zc_config_destroy(&config);
}

TEST(random_configs_are_refused_or_read_back_unchanged) {
    static const char *const values[] = {"0",           "1",    "2",          "3",       "0.5",    "-1",
                                         "1e30",        "true", "False",      "null",    "'auto'", "[1, 2]",
                                         "[0.5, 0.25]", "{}",   "'x\\u001b'", "Infinity"};
    uint64_t seed = 1;
    for (int round = 0; round < 1500; round++) {
        zc_text text = {0};
        static const char *const starts[] = {"optimizer: {type: 'Lamb'}", "fsdp: {}, oss: {optimizer: 'SGD'}",
                                             "stage: 3, optimizer: {type: 'Adam'}"};
        zc_text_printf(&text, "%s\n", starts[round % 3]);
        for (uint64_t keys = draw_below(&seed, 5); keys > 0; keys--) {
            const zc_key *key = &zc_keys[draw_below(&seed, zc_key_count)];
            zc_label choice =
                key->type == ZC_KEY_CHOICE ? zc_key_choice_name(key, (int)draw_below(&seed, 4)) : (zc_label){""};
            zc_text_printf(&text, "%s: %s\n", key->path,
                           choice.text[0] ? choice.text : values[draw_below(&seed, ZC_COUNT_OF(values))]);
        }
        if (!config_reader_holds(text.data, text.length))
            FAIL("%s", text.data);
        zc_text_free(&text);
    }
}

TEST(damaged_presets_are_refused_or_read_back_unchanged) {
    static const char splinters[] = "{}[]:,'\"\\#/*\n\r -.eE0\xff\xc2\xe2";
    uint64_t seed = 2;
    for (const zc_preset *preset = zc_presets; preset->name; preset++) {
        for (int round = 0; round < 100; round++) {
            char text[1024];
            size_t size = (size_t)snprintf(text, sizeof text, "%s", preset->text);
            for (uint64_t blows = draw_below(&seed, 3); blows > 0; blows--)
                text[draw_below(&seed, size)] = splinters[(seed >> 20) % sizeof splinters];
            if (!config_reader_holds(text, round % 4 ? size : draw_below(&seed, size)))
                FAIL("%s", text);
        }
    }
}

SUITE(T(schedulers_give_the_specified_rates), T(one_cycle_drives_the_betas), T(loss_scalers_give_the_specified_scales),
      T(elasticity_finds_the_specified_batch), T(the_table_is_sound),
      T(a_suggestion_fills_only_what_the_config_leaves_open), T(without_an_optimizer_stages_1_and_2_are_refused),
      T(random_configs_are_refused_or_read_back_unchanged), T(damaged_presets_are_refused_or_read_back_unchanged))
