#include "storage/checkpoint/manifest.h"

#include <inttypes.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/kernels.h"
#include "plan/model.h"
#include "storage/files.h"

#define FORMAT "zerocast-checkpoint"
#define OPENING "{\"checksum\": \""
enum { HEX_DIGITS = 16, SEALED_FROM = sizeof OPENING - 1 + HEX_DIGITS, MOST_FILES = 1 << 20 };

typedef struct hex {
    char text[HEX_DIGITS + 1];
} hex;

static hex hex_of(uint64_t value) {
    hex digits;
    snprintf(digits.text, sizeof digits.text, "%016" PRIx64, value);
    return digits;
}

static bool read_hex(const char *text, uint64_t *value) {
    *value = strtoull(text, NULL, HEX_DIGITS);
    return strncmp(text, hex_of(*value).text, HEX_DIGITS) == 0;
}

zc_file_name zc_shard_file_name(uint64_t run, uint64_t id, int64_t file) {
    zc_file_name name;
    snprintf(name.text, sizeof name.text, "%s-%s-%05" PRId64 ".safetensors", hex_of(run).text, hex_of(id).text, file);
    return name;
}

bool zc_shard_file_parse(const char *name, uint64_t *run, uint64_t *id) {
    const size_t field = HEX_DIGITS + 1;
    return strlen(name) > 2 * field && read_hex(name, run) && read_hex(name + field, id) &&
           strcmp(name, zc_shard_file_name(*run, *id, strtoll(name + 2 * field, NULL, 10)).text) == 0;
}

static hex checksum_of(const char *text, size_t length) {
    return hex_of(zc_kernels_plain.checksum(text + SEALED_FROM, length - SEALED_FROM, 0));
}

void zc_manifest_seal(char *text, size_t length) {
    if (length >= SEALED_FROM)
        memcpy(text + SEALED_FROM - HEX_DIGITS, checksum_of(text, length).text, HEX_DIGITS);
}

static json_t *encode_tensor(const zc_manifest *m, const zc_listed_tensor *tensor) {
    if (tensor->tied_to)
        return json_pack("{s:s, s:s}", "name", tensor->name, "tied_to", tensor->tied_to);
    json_t *runs = tensor->left_out ? json_null() : json_array();
    for (const zc_slice_run *run = tensor->runs; !tensor->left_out && run < tensor->runs + tensor->run_count; run++)
        json_array_append_new(
            runs, json_pack("[III]", (json_int_t)run->file, (json_int_t)run->files, (json_int_t)run->count));
    const zc_slicing *cut = &tensor->split;
    json_t *split = cut->parts > 1 ? json_pack("{s:i, s:i, s:o}", "parts", cut->parts, "dim", cut->dim, "sections",
                                               zc_shape_to_json(cut->sections, cut->lengths))
                                   : NULL;
    json_t *states = tensor->frozen || tensor->states == m->states ? NULL : json_integer(tensor->states);
    json_t *owner = tensor->owner < 0 ? NULL : json_integer(tensor->owner);
    return json_pack("{s:s, s:o, s:b, s:I, s:o, s:o*, s:o*, s:o*}", "name", tensor->name, "shape",
                     zc_shape_to_json(tensor->dims, tensor->shape), "frozen", tensor->frozen, "updates",
                     (json_int_t)tensor->updates, "slices", runs, "split", split, "states", states, "owner", owner);
}

static json_t *encode_scaler(const zc_scaler *scaler) {
    return json_pack("{s:f, s:I, s:I, s:I}", "scale", scaler->scale, "credit", (json_int_t)scaler->credit,
                     "clean_steps", (json_int_t)scaler->clean_steps, "hopeless_skips",
                     (json_int_t)scaler->hopeless_skips);
}

/* Takes over `value`. */
static void append_json(zc_text *out, const char *before, json_t *value) {
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    out->failed |= !text;
    zc_text_printf(out, "%s%s", before, text ? text : "");
    free(text);
    json_decref(value);
}

zc_status zc_manifest_encode(const zc_manifest *m, zc_text *out) {
    zc_text_printf(out, OPENING "%s\",\n\"format\": \"" FORMAT "\", \"version\": %d,\n", hex_of(0).text,
                   ZC_CHECKPOINT_VERSION);
    zc_text_printf(out, "\"run\": \"%s\", \"id\": \"%s\", \"saved_at_ms\": %" PRId64 ", \"files\": %" PRId64 ",\n",
                   hex_of(m->run).text, hex_of(m->id).text, m->saved_at_ms, m->file_count);
    if (m->place)
        zc_text_printf(out, "\"place\": \"%s\",\n", hex_of(m->place).text);
    zc_text_printf(out,
                   "\"steps\": %" PRId64 ", \"skipped_steps\": %" PRId64 ", \"samples\": %" PRId64
                   ", \"updates\": %" PRId64 ",\n",
                   m->steps, m->skipped_steps, m->samples, m->updates);
    append_json(out, "\"optimizer\": ", json_pack("{s:s, s:I}", "type", m->optimizer, "states", (json_int_t)m->states));
    append_json(out, ",\n\"scaler\": ", m->has_scaler ? encode_scaler(&m->scaler) : json_null());
    zc_text_printf(out, ",\n\"groups\": [");
    for (const zc_listed_group *group = m->groups; group < m->groups + m->group_count; group++)
        append_json(out, group == m->groups ? "\n" : ",\n",
                    json_pack("{s:i, s:f, s:f, s:[ff]}", "group", group->group, "lr", group->lr, "weight_decay",
                              group->weight_decay, "betas", group->betas[0], group->betas[1]));
    zc_text_printf(out, "],\n\"tensors\": [");
    for (size_t i = 0; i < m->tensor_count; i++)
        append_json(out, i ? ",\n" : "\n", encode_tensor(m, &m->tensors[i]));
    append_json(out, "],\n\"config\": ", json_incref(m->config));
    zc_text_printf(out, "}\n");
    if (out->failed || out->length > ZC_MAX_MANIFEST_BYTES)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot write a manifest: a name is not UTF-8, or it passes %s",
                       zc_bytes_label(ZC_MAX_MANIFEST_BYTES).text);
    zc_manifest_seal(out->data, out->length);
    return ZC_OK;
}

static bool read_count(const json_t *object, const char *key, int64_t *count) {
    const json_t *value = json_object_get(object, key);
    *count = json_integer_value(value);
    return json_is_integer(value) && *count >= 0 && *count <= ZC_MAX_COUNT;
}

static bool decode_runs(const json_t *runs, int64_t file_count, zc_listed_tensor *tensor) {
    int64_t parts = tensor->split.parts;
    uint64_t left = tensor->count / (uint64_t)parts;
    if (!json_is_array(runs) || json_array_size(runs) > ZC_MAX_SLICE_RUNS)
        return false;
    for (; (size_t)tensor->run_count < json_array_size(runs); tensor->run_count++) {
        json_int_t file, files, count;
        if (json_unpack(json_array_get(runs, (size_t)tensor->run_count), "[III!]", &file, &files, &count) || file < 0 ||
            files < 1 || files > (file_count - file) / parts || count < 1 || (uint64_t)count > left / (uint64_t)files)
            return false;
        left -= (uint64_t)(count * files);
        tensor->runs[tensor->run_count] = (zc_slice_run){file, files, count};
    }
    return left == 0;
}

static bool decode_split(json_t *value, zc_listed_tensor *tensor) {
    int parts, dim, sections;
    int64_t shape[ZC_MAX_DIMS], lengths[ZC_MAX_DIMS] = {0}, left;
    json_t *listed;
    tensor->split = (zc_slicing){1};
    if (!value)
        return true;
    if (json_unpack(value, "{s:i, s:i, s:o}", "parts", &parts, "dim", &dim, "sections", &listed) || parts < 2 ||
        dim < 0 || dim >= tensor->dims || tensor->shape[dim] % parts || json_array_size(listed) > ZC_MAX_DIMS)
        return false;
    memcpy(shape, tensor->shape, sizeof shape);
    left = shape[dim] /= parts;
    for (sections = 0; (size_t)sections < json_array_size(listed); left -= lengths[sections++]) {
        lengths[sections] = json_integer_value(json_array_get(listed, (size_t)sections));
        if (lengths[sections] < (tensor->count > 0) || lengths[sections] > left)
            return false;
    }
    tensor->split = zc_slicing_of(parts, dim, tensor->dims, shape, lengths);
    return left == 0 || (left < shape[dim] && left % (shape[dim] - left) == 0);
}

static bool decode_tensor(const zc_manifest *m, json_t *value, zc_listed_tensor *tensor) {
    if (json_unpack(value, "{s:s, s?s}", "name", &tensor->name, "tied_to", &tensor->tied_to) ||
        strlen(tensor->name) > ZC_MAX_NAME || zc_manifest_find(m, tensor->name))
        return false;
    if (tensor->tied_to) {
        const zc_listed_tensor *original = zc_manifest_find(m, tensor->tied_to);
        return original && !original->tied_to;
    }
    json_t *shape, *runs;
    int frozen;
    int64_t updates;
    if (json_unpack(value, "{s:o, s:b, s:o}", "shape", &shape, "frozen", &frozen, "slices", &runs) ||
        !read_count(value, "updates", &updates) ||
        !zc_shape_from_json(shape, &tensor->dims, tensor->shape, &tensor->count) || tensor->count > ZC_MAX_ELEMENTS ||
        !decode_split(json_object_get(value, "split"), tensor))
        return false;
    int64_t states = frozen ? 0 : m->states;
    tensor->owner = -1;
    if ((json_object_get(value, "states") && (!read_count(value, "states", &states) || states > m->states)) ||
        (json_object_get(value, "owner") &&
         (!read_count(value, "owner", &tensor->owner) || tensor->owner >= m->file_count)))
        return false;
    tensor->states = (int)states;
    tensor->frozen = frozen;
    tensor->updates = (uint64_t)updates;
    tensor->left_out = json_is_null(runs);
    return tensor->left_out || decode_runs(runs, m->file_count, tensor);
}

static bool decode_group(json_t *value, zc_listed_group *g) {
    return !json_unpack(value, "{s:i, s:F, s:F, s:[FF!]}", "group", &g->group, "lr", &g->lr, "weight_decay",
                        &g->weight_decay, "betas", &g->betas[0], &g->betas[1]) &&
           g->group >= 0;
}

static bool decode_scaler(json_t *value, zc_scaler *scaler) {
    return !json_unpack(value, "{s:F}", "scale", &scaler->scale) && scaler->scale > 0 &&
           read_count(value, "credit", &scaler->credit) && read_count(value, "clean_steps", &scaler->clean_steps) &&
           read_count(value, "hopeless_skips", &scaler->hopeless_skips);
}

static bool decode_facts(zc_manifest *m) {
    const char *run, *id, *place = NULL;
    json_t *optimizer, *scaler;
    if (json_unpack(m->root, "{s:s, s:s, s?s, s:o, s:o, s:o}", "run", &run, "id", &id, "place", &place, "optimizer",
                    &optimizer, "scaler", &scaler, "config", &m->config))
        return false;
    m->has_scaler = !json_is_null(scaler);
    return read_hex(run, &m->run) && read_hex(id, &m->id) && (!place || read_hex(place, &m->place)) &&
           read_count(m->root, "saved_at_ms", &m->saved_at_ms) && read_count(m->root, "files", &m->file_count) &&
           m->file_count >= 1 && m->file_count <= MOST_FILES && read_count(m->root, "steps", &m->steps) &&
           read_count(m->root, "skipped_steps", &m->skipped_steps) && read_count(m->root, "samples", &m->samples) &&
           read_count(m->root, "updates", &m->updates) && !json_unpack(optimizer, "{s:s}", "type", &m->optimizer) &&
           read_count(optimizer, "states", &m->states) && m->states <= ZC_MAX_STATES &&
           (!m->has_scaler || decode_scaler(scaler, &m->scaler));
}

static zc_status decode_lists(const char *path, zc_manifest *m) {
    const json_t *tensors = json_object_get(m->root, "tensors"), *groups = json_object_get(m->root, "groups");
    if (!decode_facts(m) || !json_is_array(tensors) || !json_is_array(groups) ||
        json_array_size(tensors) > ZC_MAX_TENSORS)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is damaged: a field is missing or out of range", path);
    m->tensors = calloc(json_array_size(tensors) + 1, sizeof *m->tensors);
    m->groups = calloc(json_array_size(groups) + 1, sizeof *m->groups);
    m->numbers = json_object();
    if (!m->tensors || !m->groups || !m->numbers)
        return ZC_NO_MEMORY();
    for (; m->tensor_count < json_array_size(tensors); m->tensor_count++) {
        zc_listed_tensor *tensor = &m->tensors[m->tensor_count];
        if (!decode_tensor(m, json_array_get(tensors, m->tensor_count), tensor))
            return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is damaged: tensor %zu makes no sense", path, m->tensor_count);
        if (json_object_set_new(m->numbers, tensor->name, json_integer((json_int_t)m->tensor_count)))
            return ZC_NO_MEMORY();
    }
    for (; m->group_count < json_array_size(groups); m->group_count++)
        if (!decode_group(json_array_get(groups, m->group_count), &m->groups[m->group_count]))
            return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is damaged: a group makes no sense", path);
    return ZC_OK;
}

zc_status zc_manifest_decode(const char *path, const char *text, size_t length, zc_manifest *m) {
    json_error_t error;
    const char *format;
    json_int_t version;
    *m = (zc_manifest){.root = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error)};
    if (!m->root)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is truncated or damaged: %s, in line %d", path, error.text, error.line);
    if (json_unpack(m->root, "{s:s, s:I}", "format", &format, "version", &version) || strcmp(format, FORMAT) != 0)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is damaged, or is not Zerocast's", path);
    if (version > ZC_CHECKPOINT_VERSION)
        return ZC_FAIL(ZC_ERR_INPUT, "%s has format version %lld, and Zerocast %s reads up to %d; use a newer Zerocast",
                       path, (long long)version, zc_version(), ZC_CHECKPOINT_VERSION);
    if (length < SEALED_FROM || memcmp(text, OPENING, sizeof OPENING - 1) != 0 ||
        memcmp(text + SEALED_FROM - HEX_DIGITS, checksum_of(text, length).text, HEX_DIGITS) != 0)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s has been altered: its checksum does not hold", path);
    return decode_lists(path, m);
}

zc_status zc_manifest_load(const char *folder, zc_manifest *manifest) {
    zc_path path = zc_path_join(folder, ZC_MANIFEST);
    zc_text text = {0};
    *manifest = (zc_manifest){0};
    zc_status status = zc_file_load(path.text, ZC_MAX_MANIFEST_BYTES, &text);
    if (status == ZC_OK)
        status = zc_manifest_decode(path.text, text.data, text.length, manifest);
    zc_text_free(&text);
    return status;
}

void zc_manifest_free(zc_manifest *manifest) {
    json_decref(manifest->root ? manifest->root : manifest->config);
    json_decref(manifest->numbers);
    free(manifest->tensors);
    free(manifest->groups);
    *manifest = (zc_manifest){0};
}

const zc_listed_tensor *zc_manifest_find(const zc_manifest *manifest, const char *name) {
    const json_t *number = json_object_get(manifest->numbers, name);
    return number ? &manifest->tensors[json_integer_value(number)] : NULL;
}
