/* The trainer's fast paths against plain ones. tests/python compares the whole with PyTorch. */
#include <math.h>
#include <stdlib.h>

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

static void check_products(zc_dtype dtype, zc_multiplier multiplier) {
    zc_products *products;
    assert_ok(zc_products_new(&(zc_products_options){dtype, multiplier, 2, (size_t)ROWS * OUTPUTS, MATRIX}, &products));
    for (int round = 0; round < 6; round++)
        check_linear(products, dtype, (zc_dtype)(round / 2), round % 2);
    zc_products_destroy(&products);
}

TEST(widened_products_match_plain_loops) {
    for (int dtype = ZC_F32; dtype <= ZC_F16; dtype++)
        check_products((zc_dtype)dtype, ZC_ONEDNN_FP32);
}

TEST(bf16_products_match_plain_loops) {
    bool runs = zc_best_multiplier(ZC_BF16, ROWS) != ZC_ONEDNN_FP32;
#if defined(__x86_64__)
    runs |= __builtin_cpu_supports("avx512bw") != 0; /* oneDNN emulates them */
#endif
    if (!runs) {
        print_message("oneDNN has no bf16 products for this CPU\n");
        skip();
    }
    check_products(ZC_BF16, ZC_ONEDNN_BF16);
}

static size_t place_in(zc_matrix matrix, size_t row, size_t column) {
    return matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column;
}

/* What lies between the rows is not a number, so reading it shows. */
static zc_matrix random_matrix(uint64_t seed, size_t rows, size_t columns, bool may_transpose) {
    zc_matrix matrix = {.dtype = seed % 2 ? ZC_BF16 : ZC_F32, .transposed = may_transpose && seed / 2 % 2};
    matrix.stride = (matrix.transposed ? rows : columns) + seed / 4 % 3;
    size_t count = place_in(matrix, rows - 1, columns - 1) + 1;
    void *data = malloc(count * zc_dtype_size(matrix.dtype));
    for (size_t i = 0; i < count; i++)
        zc_store(data, matrix.dtype, i,
                 i % matrix.stride < (matrix.transposed ? rows : columns) ? small_number(seed, i) : NAN);
    matrix.data = data;
    return matrix;
}

static float value_in(zc_matrix matrix, size_t row, size_t column) {
    return zc_load(matrix.data, matrix.dtype, place_in(matrix, row, column));
}

static void check_tiles(uint64_t seed, size_t m, size_t n, size_t k) {
    zc_matrix out = random_matrix(zc_mix(seed, 3), m, n, false);
    zc_product p = {m,
                    n,
                    k,
                    0.5F,
                    random_matrix(zc_mix(seed, 1), m, k, true),
                    random_matrix(zc_mix(seed, 2), k, n, true),
                    {(void *)out.data, out.dtype, out.stride}};
    p.adds = p.out.dtype == ZC_F32 && seed % 2;
    zc_matrix expected = random_matrix(zc_mix(seed, 3), m, n, false);
    for (size_t i = 0; i < m * n; i++) {
        float sum = 0;
        for (size_t step = 0; step < k; step++)
            sum += value_in(p.a, i / n, step) * value_in(p.b, step, i % n);
        zc_store((void *)expected.data, expected.dtype, place_in(expected, i / n, i % n),
                 p.scale * sum + (p.adds ? value_in(expected, i / n, i % n) : 0));
    }
    assert_true(zc_tiles_multiply(&p, 1 + (int)(seed % 3)));
    assert_memory_equal(p.out.data, expected.data,
                        (place_in(expected, m - 1, n - 1) + 1) * zc_dtype_size(expected.dtype));
    const void *made[] = {p.a.data, p.b.data, p.out.data, expected.data};
    for (size_t i = 0; i < ZC_COUNT_OF(made); i++)
        free((void *)made[i]);
}

TEST(tiles_match_plain_loops_at_any_shape) {
    if (!zc_tiles_usable()) {
        print_message("this CPU lacks AVX-512's bf16 instructions\n");
        skip();
    }
    check_products(ZC_BF16, ZC_TILES);
    for (uint64_t seed = 0; seed < 150; seed++)
        check_tiles(seed, 1 + zc_mix(seed, 4) % 70, 1 + zc_mix(seed, 5) % 70, 1 + zc_mix(seed, 6) % 70);
    for (uint64_t seed = 0; seed < 12; seed++) {
        check_tiles(seed, 3, 150, 2051); /* several blocks */
        check_tiles(seed, 600, 5, 9);
    }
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
      T(tiles_match_plain_loops_at_any_shape), T(predicting_byte_by_byte_gives_the_loss_of_a_whole_pass))
