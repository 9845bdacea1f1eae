/* The toy as layers. Its activations change no gradient. They are chains of a known function, so that each pass can
 * note what it was given, and the caller can tell afterwards whether that was right. */
#include <math.h>
#include <stdlib.h>

#include "tests/support/suite.h"
#include "tests/support/toy.h"

/* Two chains, and an empty tensor between them. The loss is the first. */
enum { TENSORS = 3, LONGEST = 3000, MOST_MICRO_BATCHES = 16 };
enum { INPUT, KEPT, OUTPUT_GRAD, NOTES };

typedef struct notebook {
    float zeros[LONGEST];
    float notes[MOST_MICRO_BATCHES][TOY_UNITS][NOTES];
} notebook;

static _Thread_local struct {
    int step;
    zc_engine_info info;
    notebook *book; /* on the device */
} now;

static int global_number(int micro_batch) {
    return micro_batch * now.info.replicas + now.info.replica;
}

static size_t length_of(int k, int tensor) {
    return tensor == 1 ? 0 : 1 + toy_key(now.step, k, tensor) % LONGEST;
}

static toy_pass link_of(int k, int layer, size_t count) {
    return (toy_pass){now.step, k, layer, count, ZC_F32, 1};
}

static void map(const toy_run *run, const zc_pass *pass, size_t count, const float *in, float *out) {
    toy_pass link = link_of(global_number(pass->micro_batch), pass->layer, count);
    for (size_t i = 0; !run->gpu && i < count; i++)
        out[i] = toy_scaled_gradient(&link, in, i);
    if (run->gpu && count)
        run->gpu->map(pass->stream, &link, in, out);
}

static void emit_from(const toy_run *run, zc_engine *engine, const zc_pass *pass, const zc_activation *from,
                      int count) {
    for (int tensor = 0; tensor < count; tensor++) {
        size_t length = length_of(global_number(pass->micro_batch), tensor);
        zc_activation out = {.bytes = length * sizeof(float), 1, {(int64_t)length}, (uint64_t)tensor};
        EXPECT(!from || (from[tensor].bytes == out.bytes && from[tensor].shape[0] == out.shape[0] &&
                         from[tensor].note == out.note));
        OK(zc_pass_emit(engine, &out));
        map(run, pass, length, from ? from[tensor].data : now.book->zeros, out.data);
    }
}

zc_status toy_layer(void *context, zc_engine *engine, zc_pass *pass) {
    const toy_run *run = context;
    bool is_last = pass->layer == TOY_UNITS - 1;
    const zc_activation *inputs = pass->layer ? pass->inputs : NULL, *grads = is_last ? inputs : pass->output_grads;
    const float *input = inputs ? inputs[TENSORS - 1].data : now.book->zeros;
    EXPECT(pass->input_count == (pass->layer ? TENSORS : 0));
    if (pass->kind == ZC_FORWARD) {
        void *kept;
        OK(zc_pass_keep(engine, sizeof(float), &kept));
        map(run, pass, 1, input, kept);
        emit_from(run, engine, pass, inputs, is_last ? 1 : TENSORS);
    }
    if (pass->kind & ZC_BACKWARD_INPUTS)
        emit_from(run, engine, pass, grads, TENSORS);
    if (pass->kind & ZC_BACKWARD_WEIGHTS) {
        EXPECT(grads);
        float *notes = now.book->notes[pass->micro_batch][pass->layer];
        map(run, pass, 1, input, &notes[INPUT]);
        map(run, pass, 1, pass->kept, &notes[KEPT]);
        map(run, pass, 1, grads[0].data, &notes[OUTPUT_GRAD]);
        toy_hand_in_unit(run, engine, now.step, global_number(pass->micro_batch), pass->layer, pass->stream);
    }
    return ZC_OK;
}

static float follow(int k, int layer, size_t index, float value) {
    return (float)toy_gradient(now.step, k, layer, index, value);
}

static void check_notes(zc_engine *engine, const notebook *book, int micro_batch) {
    int k = global_number(micro_batch);
    float inputs[TOY_UNITS] = {0};
    for (int layer = 1; layer < TOY_UNITS; layer++)
        inputs[layer] = follow(k, layer - 1, 0, inputs[layer - 1]);
    float grad = inputs[TOY_UNITS - 1];
    for (int layer = TOY_UNITS - 1; layer >= 0; layer--) {
        zc_layer_spec spec = {.size = sizeof spec};
        const float *notes = book->notes[micro_batch][layer];
        float output = follow(k, layer, 0, inputs[layer]);
        grad = follow(k, layer, 0, grad);
        OK(zc_layer_describe(engine, layer, &spec));
        EXPECT(spec.pipe_stage != now.info.pipe_stage ||
               (notes[INPUT] == output && notes[KEPT] == follow(k, layer, 0, output) && notes[OUTPUT_GRAD] == grad));
    }
}

static double expected_loss(int micro_batches) {
    double total = 0;
    for (int k = 0; k < micro_batches; k++) {
        for (size_t i = 0; i < length_of(k, 0); i++) {
            float value = 0;
            for (int layer = 0; layer < TOY_UNITS; layer++)
                value = follow(k, layer, i, value);
            total += value / (double)length_of(k, 0);
        }
    }
    return total / micro_batches;
}

void toy_train_batch(const toy_run *run, zc_engine *engine, int step, zc_step_report *report) {
    enum { FLOATS = sizeof(notebook) / sizeof(float) };
    notebook book = {{0}};
    double loss;
    now.step = step;
    now.info.size = sizeof now.info;
    now.book = run->gpu ? (notebook *)run->gpu->reserve(FLOATS) : &book;
    OK(zc_engine_describe(engine, &now.info));
    void *stream = run->gpu ? run->gpu->pick_stream() : NULL;
    OK(zc_eval_batch(engine, 1 + step % 3, &loss, stream));
    EXPECT(fabs(loss - expected_loss((1 + step % 3) * now.info.replicas)) < 1e-12);
    OK(zc_train_batch(engine, &loss, report, stream));
    EXPECT(fabs(loss - expected_loss((int)now.info.batch_size)) < 1e-12 && report->boundary);
    if (run->gpu)
        run->gpu->fetch(book.zeros, now.book->zeros, FLOATS);
    for (int micro_batch = 0; micro_batch < now.info.accumulation_steps; micro_batch++)
        check_notes(engine, &book, micro_batch);
    now.book = NULL;
}
