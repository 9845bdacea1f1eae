/* CMocka, and a main function that can list its tests or run one of them. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/numbers.h"
#include "base/status.h"

#define TEST(name) static void name(void **state __attribute__((unused)))

#define SUITE(...)                                                    \
    int main(int argc, char **argv) {                                 \
        const struct CMUnitTest tests[] = {__VA_ARGS__};              \
        bool lists = argc > 1 && strcmp(argv[1], "--list") == 0;      \
        for (size_t i = 0; lists && i < ZC_COUNT_OF(tests); i++)      \
            puts(tests[i].name);                                      \
        if (argc > 1)                                                 \
            cmocka_set_test_filter(argv[1]);                          \
        return lists ? 0 : cmocka_run_group_tests(tests, NULL, NULL); \
    }
#define T(name) cmocka_unit_test(name)

/* Analysers do not know that a failed assertion ends the test. */
#define FAIL(...)              \
    do {                       \
        fail_msg(__VA_ARGS__); \
        __builtin_trap();      \
    } while (0)

#define assert_ok(call)                  \
    do {                                 \
        if ((call) != ZC_OK)             \
            FAIL("%s", zc_last_error()); \
    } while (0)

#define assert_mentions(text, part)                  \
    do {                                             \
        if (!strstr(text, part))                     \
            FAIL("\"%s\" lacks \"%s\"", text, part); \
    } while (0)

/* A long sweep may be asked for a sample of its cases. Five shares no factor with the sizes of their dimensions. */
static inline int sweep_stride(void) {
    return getenv("ZC_TEST_SAMPLE") ? 5 : 1;
}

static inline bool sweep_takes_next(void) {
    static int cases;
    return cases++ % sweep_stride() == 0;
}

static inline uint64_t draw_below(uint64_t *seed, uint64_t limit) {
    *seed = zc_mix(*seed, 0);
    return *seed % limit;
}
