#include "trainer/sample.h"

#include <stdio.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "base/text.h"
#include "trainer/cpu/rows.h"

enum { SAMPLE_BYTES = 300 };
#define SAMPLE_S 1.0
#define TEMPERATURE 0.8F

static uint8_t draw(float logits[ZC_BYTE_TOKENS], uint64_t key) {
    for (int i = 0; i < ZC_BYTE_TOKENS; i++)
        logits[i] /= TEMPERATURE;
    zc_row_softmax(logits, ZC_BYTE_TOKENS, ZC_BYTE_TOKENS);
    float left = (float)(key >> 40) * 0x1p-24F;
    int byte = 0;
    for (; byte < ZC_BYTE_TOKENS - 1 && left >= logits[byte]; byte++)
        left -= logits[byte];
    return (uint8_t)byte;
}

zc_status zc_print_sample(zc_gpt2 *gpt2, const zc_shape *shape, uint64_t seed) {
    zc_token text[SAMPLE_BYTES + 1] = {'\n'};
    char shown[SAMPLE_BYTES + 1] = {'\n'};
    size_t length = 1, context = 0, known = 0, sequence = (size_t)shape->sequence;
    for (double deadline = zc_now() + SAMPLE_S; length <= SAMPLE_BYTES && zc_now() < deadline; length++) {
        if (length - context > sequence) {
            context = length - sequence / 2;
            known = 0;
        }
        float logits[ZC_BYTE_TOKENS];
        ZC_TRY(gpt2->predict(gpt2, text + context, known, length - context, logits));
        known = length - context;
        text[length] = draw(logits, zc_mix(zc_mix(2, seed), length));
        shown[length] = (char)text[length];
    }
    zc_make_printable(shown, length);
    printf("\nA sample of the model's text:%.*s\n", (int)length, shown);
    return ZC_OK;
}
