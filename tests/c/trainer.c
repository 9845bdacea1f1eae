/* The trainer's fast paths against plain ones. tests/python compares the whole with PyTorch. */
#include <math.h>

#include "base/dtype.h"
#include "tests/support/job.h"
#include "tests/support/suite.h"
#include "trainer/cpu/products.h"
#include "trainer/gpt2.h"

enum { ROWS = 70, INPUTS = 96, OUTPUTS = 160, MATRIX = INPUTS * OUTPUTS };

/* Small whole numbers, which every type holds and sums exactly. */
static float small_number(uint64_t salt, size_t index) {
    return (float)(zc_mix(salt, index) % 3) - 1;
}

static void check_linear(zc_products *products, zc_dtype dtype, zc_dtype grad_dtype, bool transposed) {
    static float x[ROWS * INPUTS], dx[ROWS * INPUTS], y[ROWS * OUTPUTS], dy[ROWS * OUTPUTS], w[MATRIX], dw[MATRIX];
    for (size_t i = 0; i < MATRIX; i++) {
        zc_store(w, dtype, i, small_number(1, i));
        x[i % ZC_COUNT_OF(x)] = small_number(2, i);
        dy[i % ZC_COUNT_OF(dy)] = small_number(3, i);
    }
    zc_linear layer = {ROWS, INPUTS, OUTPUTS, w, transposed};
    assert_ok(zc_linear_forward(products, &layer, x, y));
    zc_linear_take_grad(products, &layer, dy);
    assert_ok(zc_linear_input_grad(products, &layer, dx));
    assert_ok(zc_linear_weight_grad(products, &layer, x, dw, grad_dtype));
    for (size_t i = 0; i < MATRIX; i++) {
        size_t in = transposed ? i % INPUTS : i / OUTPUTS, out = transposed ? i / INPUTS : i % OUTPUTS;
        float sum = 0;
        for (size_t row = 0; row < ROWS; row++) {
            y[row * OUTPUTS + out] -= x[row * INPUTS + in] * small_number(1, i);
            dx[row * INPUTS + in] -= dy[row * OUTPUTS + out] * small_number(1, i);
            sum += x[row * INPUTS + in] * dy[row * OUTPUTS + out];
        }
        assert_true(zc_load(dw, grad_dtype, i) == sum);
    }
    for (size_t i = 0; i < ZC_COUNT_OF(y); i++)
        assert_true(y[i] == 0 && dx[i % ZC_COUNT_OF(dx)] == 0);
}

static void check_products(zc_dtype dtype, bool in_bf16) {
    zc_products *products;
    assert_ok(zc_products_new(&(zc_products_options){dtype, in_bf16, 2, (size_t)ROWS * OUTPUTS, MATRIX}, &products));
    for (int round = 0; round < 6; round++)
        check_linear(products, dtype, (zc_dtype)(round / 2), round % 2);
    zc_products_destroy(&products);
}

TEST(widened_products_match_plain_loops) {
    for (int dtype = ZC_F32; dtype <= ZC_F16; dtype++)
        check_products((zc_dtype)dtype, false);
}

TEST(bf16_products_match_plain_loops) {
    bool runs = zc_cpu_multiplies_bf16();
#if defined(__x86_64__)
    runs |= __builtin_cpu_supports("avx512bw") != 0; /* oneDNN emulates them */
#endif
    if (!runs) {
        print_message("oneDNN has no bf16 products for this CPU\n");
        skip();
    }
    check_products(ZC_BF16, true);
}

static void predicts(test_rank *me) {
    static const zc_shape shape = {"test", 2, 32, 2, 80, 1, ZC_BYTE_TOKENS};
    zc_shape_seed start = {&shape, 0};
    zc_model *model;
    zc_config *config;
    zc_engine *engine;
    zc_gpt2 *gpt2;
    OK(zc_model_new(&model));
    OK(zc_shape_declare(&shape, model));
    OK(zc_model_set_initializer(model, zc_shape_initialize, &start));
    OK(zc_config_parse("optimizer.type: 'SGD'", &config));
    OK(zc_engine_new(me->world, config, model, &engine));
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    OK(zc_gpt2_new(&shape, ZC_WHOLE, me->world, engine, &gpt2));
    zc_token text[81];
    for (size_t i = 0; i < ZC_COUNT_OF(text); i++)
        text[i] = (uint8_t)zc_mix(0, i);
    double whole, stepwise = 0;
    for (size_t end = 1; end < ZC_COUNT_OF(text); end++) {
        float logits[ZC_BYTE_TOKENS];
        double sum = 0;
        OK(gpt2->predict(gpt2, text, end - 1, end, logits));
        for (size_t i = 0; i < ZC_BYTE_TOKENS; i++)
            sum += expf(logits[i]);
        stepwise += (log(sum) - logits[text[end]]) / shape.sequence;
    }
    OK(gpt2->learn(gpt2, text, &whole));
    gpt2->destroy(gpt2);
    EXPECT(fabs(whole - stepwise) < 1e-5);
}

TEST(predicting_byte_by_byte_gives_the_loss_of_a_whole_pass) {
    run_job(1, predicts, NULL);
}

SUITE(T(widened_products_match_plain_loops), T(bf16_products_match_plain_loops),
      T(predicting_byte_by_byte_gives_the_loss_of_a_whole_pass))
