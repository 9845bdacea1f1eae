#include "trainer/pretrained.h"

#include <stdio.h>
#include <unistd.h>

#include "base/numbers.h"
#include "cpu/kernels.h"

enum { LARGEST_CONFIG = 1 << 20, LARGEST_EXTENT = 1 << 16, RUN = 4096, END_OF_TEXT = 50256 };

/* What the trainer computes. A config may leave these out, since they are GPT-2's defaults. */
#define FIXED_SETTINGS                                                                                 \
    "\"model_type\": \"gpt2\", \"activation_function\": \"gelu_new\", \"layer_norm_epsilon\": 1e-05, " \
    "\"scale_attn_weights\": true, \"scale_attn_by_inverse_layer_idx\": false, \"tie_word_embeddings\": true"

void zc_pretrained_append_config(const zc_shape *shape, zc_text *out) {
    int end = shape->vocabulary > END_OF_TEXT ? END_OF_TEXT : 0;
    zc_text_printf(
        out,
        "{\"architectures\": [\"GPT2LMHeadModel\"], " FIXED_SETTINGS ",\n"
        "\"n_layer\": %d, \"n_embd\": %d, \"n_head\": %d, \"n_positions\": %d, \"vocab_size\": %d,\n"
        "\"bos_token_id\": %d, \"eos_token_id\": %d, \"attn_pdrop\": 0.0, \"embd_pdrop\": 0.0, \"resid_pdrop\": 0.0}\n",
        shape->layers, shape->width, shape->heads, shape->sequence, shape->vocabulary, end, end);
}

static zc_status check_fixed_settings(const char *path, const json_t *config) {
    json_t *fixed = json_loads("{" FIXED_SETTINGS "}", 0, NULL), *wanted;
    const char *key;
    zc_status status = ZC_OK;
    json_object_foreach(fixed, key, wanted) {
        if (status == ZC_OK && json_object_get(config, key) && !json_equal(json_object_get(config, key), wanted))
            status = ZC_FAIL(ZC_ERR_INPUT, "%s has another %s than GPT-2, which is all that the trainer computes", path,
                             key);
    }
    json_decref(fixed);
    return status;
}

static zc_status read_shape(const char *path, const json_t *config, zc_shape *shape) {
    const struct {
        const char *key;
        int *extent;
    } extents[] = {{"n_layer", &shape->layers},
                   {"n_embd", &shape->width},
                   {"n_head", &shape->heads},
                   {"n_positions", &shape->sequence},
                   {"vocab_size", &shape->vocabulary}};
    ZC_TRY(check_fixed_settings(path, config));
    for (size_t i = 0; i < ZC_COUNT_OF(extents); i++) {
        json_int_t extent = json_integer_value(json_object_get(config, extents[i].key));
        if (extent < 1 || extent > LARGEST_EXTENT)
            return ZC_FAIL(ZC_ERR_INPUT, "%s needs an %s from 1 to %d", path, extents[i].key, LARGEST_EXTENT);
        *extents[i].extent = (int)extent;
    }
    if (shape->width % shape->heads || shape->width % 16)
        return ZC_FAIL(ZC_ERR_INPUT, "%s has an n_embd of %d, which is no multiple of both 16 and its n_head", path,
                       shape->width);
    return ZC_OK;
}

static zc_status load_shape(const char *folder, zc_shape *shape) {
    zc_path path = zc_path_join(folder, "config.json");
    zc_text text = {0};
    json_error_t error;
    zc_status status = zc_file_load(path.text, LARGEST_CONFIG, &text);
    json_t *config = status == ZC_OK ? json_loadb(text.data, text.length, 0, &error) : NULL;
    if (status == ZC_OK)
        status = config ? read_shape(path.text, config, shape)
                        : ZC_FAIL(ZC_ERR_INPUT, "%s:%d: %s", path.text, error.line, error.text);
    json_decref(config);
    zc_text_free(&text);
    return status;
}

static const zc_stored *find(const zc_pretrained *pretrained, int tensor) {
    zc_shape_tensor described = zc_shape_describe(&pretrained->shape, tensor);
    const char *name = described.name;
    char prefixed[sizeof ZC_PRETRAINED_PREFIX + ZC_SHAPE_NAME_BYTES];
    snprintf(prefixed, sizeof prefixed, ZC_PRETRAINED_PREFIX "%s", name);
    const zc_stored *entry = zc_safetensors_find(&pretrained->weights, name);
    return entry ? entry : zc_safetensors_find(&pretrained->weights, prefixed);
}

zc_status zc_pretrained_open(const char *folder, zc_pretrained *p) {
    uint64_t size;
    *p = (zc_pretrained){
        .shape = {.name = folder, .micro_batch = 1}, .path = zc_path_join(folder, "model.safetensors"), .fd = -1};
    ZC_TRY(load_shape(folder, &p->shape));
    ZC_TRY(zc_file_open(p->path.text, &p->fd, &size));
    ZC_TRY(zc_safetensors_read(p->fd, p->path.text, size, &p->weights));
    for (int i = 0; i < zc_shape_tensor_count(&p->shape); i++) {
        zc_shape_tensor wanted = zc_shape_describe(&p->shape, i);
        const zc_stored *entry = find(p, i);
        zc_dtype dtype;
        if (!entry || !zc_stored_is_float(entry, &dtype) || entry->dims != wanted.dims ||
            memcmp(entry->shape, wanted.extents, (size_t)wanted.dims * sizeof(int64_t)) != 0)
            return ZC_FAIL(ZC_ERR_INPUT, "%s has no %s of the shape that config.json gives it", p->path.text,
                           wanted.name);
    }
    return ZC_OK;
}

void zc_pretrained_close(zc_pretrained *pretrained) {
    if (pretrained->shape.name && pretrained->fd >= 0)
        close(pretrained->fd);
    zc_safetensors_close(&pretrained->weights);
}

void zc_pretrained_initialize(void *context, int tensor, size_t first, size_t count, float *values) {
    zc_pretrained *p = context;
    const zc_stored *entry = find(p, tensor);
    zc_dtype dtype;
    zc_stored_is_float(entry, &dtype);
    size_t item = zc_dtype_size(dtype);
    for (size_t done = 0; done < count && !p->failure[0]; done += RUN) {
        uint32_t stored[RUN];
        size_t run = zc_min(RUN, count - done);
        if (zc_file_read(p->fd, p->path.text, p->weights.data_at + entry->at + (first + done) * item, run * item,
                         stored) != ZC_OK)
            snprintf(p->failure, sizeof p->failure, "%s", zc_last_error());
        else
            zc_kernels_plain.convert(values + done, ZC_F32, stored, dtype, run);
    }
}
