#include "tests/support/kernel_twins.h"

#include "base/numbers.h"

enum { COUNT = 5 * ZC_BLOCK, ARRAYS = 5 };

typedef struct state {
    float arrays[ARRAYS][COUNT];
    zc_exact_sum squares[2];
} state;

static state twins[2];

static void fill(uint64_t seed, const zc_dtype dtypes[ARRAYS]) {
    memset(twins, 0, sizeof twins);
    for (size_t a = 0; a < ARRAYS; a++) {
        for (size_t i = 0; i < COUNT; i++) {
            seed = zc_mix(seed, i);
            float value = ldexpf((float)(seed >> 40) * 0x1p-23F - 1, -(int)(seed % 12));
            zc_store(twins[0].arrays[a], dtypes[a], i, a == 3 ? fabsf(value) : value);
        }
    }
    twins[1] = twins[0];
}

static bool twins_agree(void) {
    return memcmp((const char *)&twins[0], (const char *)&twins[1], sizeof twins[0]) == 0;
}

/* Over every 16-bit pattern, and fp32 patterns of every exponent, with ties among them. */
static bool converts_alike(const zc_kernels *tables[2], zc_dtype out, zc_dtype in) {
    for (uint32_t first = 0; first < 1 << 16; first += COUNT - 3) {
        memset(twins, 0, sizeof twins);
        for (uint32_t i = 0; i < COUNT; i++) {
            uint32_t bits = (first + i) << 16 | (uint32_t)(zc_mix(first, i) & (i % 2 ? 0xffff : 0xf000));
            uint16_t half = (uint16_t)(first + i);
            memcpy(zc_element(twins[0].arrays[0], in, i), in == ZC_F32 ? (void *)&bits : &half, zc_dtype_size(in));
        }
        twins[1] = twins[0];
        for (size_t t = 0; t < 2; t++)
            tables[t]->convert(twins[t].arrays[1], out, twins[t].arrays[0], in, COUNT - 3);
        if (!twins_agree())
            return false;
    }
    return true;
}

static bool sums_alike(const zc_kernels *tables[2], zc_dtype out, zc_dtype in) {
    for (size_t round = 0; round < 2 * (size_t)ARRAYS; round++) {
        fill(round, (zc_dtype[]){out, in, in, in, in});
        for (size_t t = 0; t < 2; t++) {
            float(*a)[COUNT] = twins[t].arrays;
            zc_sum_job job = {a[0], out, in, (const void *[]){a[1], a[2], a[3], a[4]}, round / 2, COUNT, round % 2};
            tables[t]->sum(&job, ZC_BLOCK, COUNT, twins[t].squares);
        }
        if (!twins_agree())
            return false;
    }
    return true;
}

static bool updates_alike(const zc_kernels *tables[2], zc_dtype weights, zc_dtype grads) {
    const zc_rule rule = {0.7F, 0.01F, 0.99F, 0.03F, 0.9F, 0.1F, 0.99F, 0.01F, 1.5F, 1e-6F, 1e-8F, 1, 0.9F};
    for (int kind = 0; kind < ZC_RULE_CUSTOM; kind++) {
        fill((uint64_t)kind, (zc_dtype[]){ZC_F32, grads, ZC_F32, ZC_F32, weights});
        for (size_t t = 0; t < 2; t++) {
            float(*a)[COUNT] = twins[t].arrays;
            zc_update_span span = {a[0], a[1], {a[2], a[3]}, weights == ZC_F32 ? NULL : a[4], COUNT, rule};
            tables[t]->update(&(zc_update_job){(zc_rule_kind)kind, grads, weights}, &span, ZC_BLOCK, COUNT,
                              twins[t].squares);
        }
        if (!twins_agree())
            return false;
    }
    return true;
}

/* With an Inf, and values far below their block's largest among the results. */
static bool small_updates_alike(const zc_kernels *tables[2], zc_dtype master, zc_dtype moments) {
    const zc_rule rule = {0.7F, 0.01F, 0.99F, 0.03F, 0.9F, 0.1F, 0.99F, 0.01F, 1.5F, 1e-6F, 1e-8F, 1, 0.9F};
    for (int kind = 0; kind < ZC_RULE_CUSTOM; kind++) {
        zc_update_job job = {(zc_rule_kind)kind, ZC_BF16, ZC_BF16, .master_dtype = master,
                             .state_dtypes = {moments, zc_dtype_is_coded(moments) ? ZC_POSITIVE_CODES : moments}};
        if (kind == ZC_RULE_LAMB_MEASURE || kind == ZC_RULE_LAMB_APPLY)
            continue;
        fill((uint64_t)kind, (zc_dtype[]){master, ZC_BF16, ZC_F32, ZC_F32, ZC_BF16});
        float(*first)[COUNT] = twins[0].arrays, wide[COUNT];
        first[2][ZC_BLOCK + 3] = first[3][2 * ZC_BLOCK + 5] = 1e12F;
        first[3][3 * ZC_BLOCK] = INFINITY;
        for (size_t i = 0; i < 2; i++) {
            /* Adagrad's one state is a sum of squares. */
            memcpy(wide, first[kind == ZC_RULE_ADAGRAD ? 3 : 2 + i], sizeof wide);
            zc_kernels_plain.convert(first[2 + i], job.state_dtypes[i], wide, ZC_F32, COUNT);
        }
        twins[1] = twins[0];
        for (size_t t = 0; t < 2; t++) {
            float(*a)[COUNT] = twins[t].arrays;
            zc_update_span span = {a[0],  a[1], {a[2], a[3]}, a[4],
                                   COUNT, rule, .key = 7,     .first = 9 * (size_t)ZC_BLOCK};
            tables[t]->update(&job, &span, ZC_BLOCK, COUNT, NULL);
        }
        if (!twins_agree())
            return false;
    }
    return true;
}

/* Results that are written past the caches, at every alignment. */
static bool streams_alike(const zc_kernels *tables[2], zc_dtype in) {
    enum { LONG = ZC_LARGEST_CACHED / sizeof(float) + 3 * (size_t)ZC_BLOCK };
    static _Alignas(64) float sources[2][LONG], outs[2][2][LONG + ZC_BLOCK];
    zc_exact_sum squares[2] = {{{0}}};
    for (size_t i = 0; i < 2 * (size_t)LONG; i++)
        zc_store(sources[i % 2], in, i / 2, i % 7 ? (float)(zc_mix(in, i) % 2000) / 999 - 1 : -0.0F);
    for (size_t shift = 0; shift < 6; shift++) {
        for (size_t t = 0; t < 2; t++) {
            zc_sum_job job = {
                outs[t][0] + shift / 2 * 8, ZC_F32, in, (const void *[]){sources[0], sources[1]}, 1 + shift % 2, LONG};
            tables[t]->sum(&job, ZC_BLOCK, LONG, &squares[t]);
            tables[t]->convert((char *)outs[t][1] + 13 * shift, ZC_U8, (char *)sources[0] + in, ZC_U8,
                               sizeof sources[0] - 5 * shift - in);
        }
        if (memcmp((const char *)outs[0], (const char *)outs[1], sizeof outs[0]) != 0 ||
            memcmp(&squares[0], &squares[1], sizeof squares[0]) != 0)
            return false;
    }
    return true;
}

const char *kernel_that_differs(const zc_kernels *table) {
    const zc_kernels *tables[] = {&zc_kernels_plain, table};
    for (int pair = 0; pair < 9; pair++) {
        zc_dtype out = (zc_dtype)(pair / 3), in = (zc_dtype)(pair % 3);
        if (!converts_alike(tables, out, in))
            return "convert";
        if (!sums_alike(tables, out, in))
            return "sum";
        if (!updates_alike(tables, out, in))
            return "update";
        if (out != ZC_F16 && !small_updates_alike(tables, out, in == ZC_F16 ? ZC_SIGNED_CODES : in))
            return "an update of small state";
        if (out == ZC_F32 && !streams_alike(tables, in))
            return "a large sum or copy";
    }
    return NULL;
}
