#include "plan/model.h"

#include <math.h>
#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/dtype.h"

/* Grows an array by doubling whenever its count reaches a power of two. NULL if memory ran out. */
static void *with_room(void *array, int count, size_t item_size) {
    return count & (count - 1) ? array : realloc(array, zc_max(1, 2 * (size_t)count) * item_size);
}

static uint64_t name_hash(const char *name) {
    return XXH3_64bits(name, strlen(name));
}

static int *name_slot(const zc_model *model, const char *name) {
    for (size_t at = name_hash(name);; at++) {
        int *slot = &model->name_table[at & (model->name_slots - 1)];
        if (!*slot || strcmp(model->tensors[*slot - 1].spec.name, name) == 0)
            return slot;
    }
}

int zc_model_find(const zc_model *model, const char *name) {
    return model->name_slots ? *name_slot(model, name) - 1 : -1;
}

static zc_status grow_name_table(zc_model *model) {
    if (2 * (size_t)model->tensor_count < model->name_slots)
        return ZC_OK;
    size_t slots = zc_max(64, 4 * model->name_slots);
    int *table = calloc(slots, sizeof *table);
    if (!table)
        return ZC_NO_MEMORY();
    free(model->name_table);
    model->name_table = table;
    model->name_slots = slots;
    for (int i = 0; i < model->tensor_count; i++)
        *name_slot(model, model->tensors[i].spec.name) = i + 1;
    return ZC_OK;
}

zc_status zc_model_new(zc_model **model) {
    ZC_NEED(model);
    *model = calloc(1, sizeof **model);
    if (!*model)
        return ZC_NO_MEMORY();
    zc_status status = zc_model_add_group(*model, -1, -1, NULL);
    if (status != ZC_OK)
        zc_model_destroy(model);
    return status;
}

void zc_model_destroy(zc_model **handle) {
    if (!handle || !*handle)
        return;
    zc_model *model = *handle;
    for (int i = 0; i < model->unit_count; i++) {
        free(model->unit_names[i]);
        free((char *)model->layers[i].spec.type);
    }
    free(model->layers);
    for (int i = 0; i < model->tensor_count; i++)
        free((char *)model->tensors[i].spec.name);
    free(model->unit_names);
    free(model->tensors);
    free(model->groups);
    free(model->name_table);
    free(model);
    *handle = NULL;
}

static zc_status check_name(const char *name, const char *of) {
    if (!name || !*name || strnlen(name, ZC_MAX_NAME + 1) > ZC_MAX_NAME)
        return ZC_FAIL(ZC_ERR_INPUT, "a %s needs a name of 1 to %d bytes", of, ZC_MAX_NAME);
    return ZC_OK;
}

zc_status zc_model_add_unit(zc_model *model, const char *name, int *unit) {
    ZC_NEED(model);
    ZC_TRY(check_name(name, "unit"));
    if (model->unit_count == ZC_MAX_TENSORS)
        return ZC_FAIL(ZC_ERR_INPUT, "a model has at most %d units", ZC_MAX_TENSORS);
    char **names = with_room(model->unit_names, model->unit_count, sizeof *names);
    if (!names)
        return ZC_NO_MEMORY();
    model->unit_names = names;
    zc_layer *layers = with_room(model->layers, model->unit_count, sizeof *layers);
    if (!layers)
        return ZC_NO_MEMORY();
    model->layers = layers;
    layers[model->unit_count] = (zc_layer){{0}};
    names[model->unit_count] = strdup(name);
    if (!names[model->unit_count])
        return ZC_NO_MEMORY();
    if (unit)
        *unit = model->unit_count;
    model->unit_count++;
    return ZC_OK;
}

zc_status zc_model_add_group(zc_model *model, double lr, double weight_decay, int *group) {
    ZC_NEED(model);
    if (!isfinite(lr) || !isfinite(weight_decay))
        return ZC_FAIL(ZC_ERR_INPUT, "a group's lr (%g) and weight decay (%g) must be finite", lr, weight_decay);
    if (model->group_count == ZC_MAX_GROUPS)
        return ZC_FAIL(ZC_ERR_INPUT, "a model has at most %d parameter groups", ZC_MAX_GROUPS);
    zc_parameter_group *groups = with_room(model->groups, model->group_count, sizeof *groups);
    if (!groups)
        return ZC_NO_MEMORY();
    model->groups = groups;
    groups[model->group_count] = (zc_parameter_group){lr, weight_decay};
    if (group)
        *group = model->group_count;
    model->group_count++;
    return ZC_OK;
}

static zc_status append_tensor(zc_model *model, zc_tensor tensor, int *number) {
    const char *name = tensor.spec.name;
    if (tensor.spec.unit < 0 || tensor.spec.unit >= model->unit_count)
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s names unit %d, but the model has %d units", name, tensor.spec.unit,
                       model->unit_count);
    if (zc_model_find(model, name) >= 0)
        return ZC_FAIL(ZC_ERR_INPUT, "the model already has a tensor named %s", name);
    if (model->tensor_count == ZC_MAX_TENSORS)
        return ZC_FAIL(ZC_ERR_INPUT, "a model has at most %d tensors", ZC_MAX_TENSORS);
    ZC_TRY(grow_name_table(model));
    zc_tensor *tensors = with_room(model->tensors, model->tensor_count, sizeof *tensors);
    if (!tensors)
        return ZC_NO_MEMORY();
    model->tensors = tensors;
    int *slot = name_slot(model, name);
    tensor.name_hash = name_hash(name);
    tensor.spec.size = sizeof tensor.spec;
    tensor.spec.name = strdup(name);
    if (!tensor.spec.name)
        return ZC_NO_MEMORY();
    if (number)
        *number = model->tensor_count;
    tensors[model->tensor_count++] = tensor;
    *slot = model->tensor_count;
    return ZC_OK;
}

static zc_status count_elements(const zc_model *model, const zc_tensor_spec *spec, size_t *count) {
    if (spec->dims < 0 || spec->dims > ZC_MAX_DIMS)
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s has %d dimensions; 0 to %d will do", spec->name, spec->dims,
                       ZC_MAX_DIMS);
    *count = 1;
    for (int i = 0; i < spec->dims; i++) {
        if (spec->shape[i] < 0)
            return ZC_FAIL(ZC_ERR_INPUT, "tensor %s has the negative extent %lld", spec->name,
                           (long long)spec->shape[i]);
        if (__builtin_mul_overflow(*count, spec->shape[i], count))
            *count = SIZE_MAX;
    }
    if (*count > ZC_MAX_ELEMENTS - model->elements)
        return ZC_FAIL(ZC_ERR_INPUT, "with tensor %s the model passes the limit of %llu elements", spec->name,
                       ZC_MAX_ELEMENTS);
    return ZC_OK;
}

static zc_status check_slice(const zc_tensor_spec *spec) {
    uint64_t length = 0;
    bool are_sound = true;
    if (spec->axis == ZC_AXIS_NONE)
        return spec->axis_dim || spec->sections[0]
                   ? ZC_FAIL(ZC_ERR_INPUT, "tensor %s has an axis_dim or sections, but no axis", spec->name)
                   : ZC_OK;
    if (spec->axis != ZC_AXIS_TENSOR && spec->axis != ZC_AXIS_EXPERT)
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s has axis %d; only the tensor and expert axes split tensors", spec->name,
                       spec->axis);
    if (spec->axis_dim < 0 || spec->axis_dim >= spec->dims)
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s has %d dimensions, so it cannot be split along dimension %d",
                       spec->name, spec->dims, spec->axis_dim);
    for (int i = 0; i < ZC_MAX_DIMS; i++) {
        are_sound &= spec->sections[i] >= 0 && spec->sections[i] <= spec->shape[spec->axis_dim] &&
                     (!spec->sections[i] || !i || spec->sections[i - 1]);
        length += (uint64_t)spec->sections[i];
    }
    if (!are_sound || (length && (uint64_t)spec->shape[spec->axis_dim] % length))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "the sections of tensor %s must be positive, and their sum divide its extent, %lld", spec->name,
                       (long long)spec->shape[spec->axis_dim]);
    return ZC_OK;
}

zc_status zc_model_add_tensor(zc_model *model, const zc_tensor_spec *spec, int *number) {
    ZC_NEED(model);
    ZC_NEED(spec);
    zc_tensor tensor = {.original = model->tensor_count};
    ZC_TRY(zc_struct_read(&tensor.spec, sizeof tensor.spec, spec, "zc_tensor_spec"));
    ZC_TRY(check_name(tensor.spec.name, "tensor"));
    ZC_TRY(count_elements(model, &tensor.spec, &tensor.count));
    if (tensor.spec.has_dtype && !zc_dtype_is_trainable(tensor.spec.dtype))
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s has type %d; weights are fp32, bf16 or fp16", tensor.spec.name,
                       tensor.spec.dtype);
    if (tensor.spec.group < 0 || tensor.spec.group >= model->group_count)
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s names group %d, but the model has %d groups", tensor.spec.name,
                       tensor.spec.group, model->group_count);
    if (tensor.spec.shard_group_size < 0 || (unsigned)tensor.spec.split > ZC_SPLIT_ROWS)
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s cannot have a shard group of %d ranks, or the split %d",
                       tensor.spec.name, tensor.spec.shard_group_size, tensor.spec.split);
    if ((unsigned)tensor.spec.update > ZC_UPDATE_ADAMW)
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s has the update %d, which is no zc_update", tensor.spec.name,
                       tensor.spec.update);
    if (tensor.spec.update == ZC_UPDATE_MUON && tensor.spec.dims < 2)
        return ZC_FAIL(ZC_ERR_INPUT, "Muon takes matrices, and tensor %s has %d dimensions", tensor.spec.name,
                       tensor.spec.dims);
    ZC_TRY(check_slice(&tensor.spec));
    ZC_TRY(append_tensor(model, tensor, number));
    model->elements += tensor.count;
    return ZC_OK;
}

zc_status zc_model_tie(zc_model *model, const char *name, int unit, int original, int *number) {
    ZC_NEED(model);
    ZC_TRY(check_name(name, "tensor"));
    if (original < 0 || original >= model->tensor_count)
        return ZC_FAIL(ZC_ERR_INPUT, "%s is tied to tensor %d, but the model has %d tensors", name, original,
                       model->tensor_count);
    zc_tensor use = model->tensors[original];
    use.spec.name = name;
    use.spec.unit = unit;
    use.has_ties = false;
    ZC_TRY(append_tensor(model, use, number));
    model->tensors[use.original].has_ties = true;
    return ZC_OK;
}

zc_status zc_model_set_initializer(zc_model *model, zc_initializer initializer, void *context) {
    ZC_NEED(model);
    model->initializer = initializer;
    model->initializer_context = context;
    return ZC_OK;
}

zc_status zc_model_set_optimizer(zc_model *model, zc_optimizer optimizer, int states, void *context) {
    ZC_NEED(model);
    ZC_NEED(optimizer);
    if (states < 0 || states > ZC_MAX_STATES)
        return ZC_FAIL(ZC_ERR_INPUT, "an optimizer keeps 0 to %d values per weight, not %d", ZC_MAX_STATES, states);
    model->optimizer = optimizer;
    model->tensor_optimizer = NULL;
    model->optimizer_states = states;
    model->owners_state_bytes = 0;
    model->optimizer_context = context;
    model->optimizer_kind[0] = '\0';
    return ZC_OK;
}

/* A checkpoint without an optimizer says "none". */
static zc_status set_kind(zc_model *model, const char *kind) {
    if (!kind || !*kind || strnlen(kind, ZC_MAX_KIND + 1) > ZC_MAX_KIND || strcmp(kind, "none") == 0)
        return ZC_FAIL(ZC_ERR_INPUT, "an optimizer's kind is a name of 1 to %d bytes, other than \"none\"",
                       ZC_MAX_KIND);
    memcpy(model->optimizer_kind, kind, strlen(kind) + 1);
    return ZC_OK;
}

zc_status zc_model_set_tensor_optimizer(zc_model *model, zc_tensor_optimizer optimizer, const char *kind,
                                        double state_bytes, void *context) {
    enum { MOST_STATE_BYTES = 1 << 16 };
    ZC_NEED(model);
    ZC_NEED(optimizer);
    if (!(state_bytes >= 0 && state_bytes <= MOST_STATE_BYTES))
        return ZC_FAIL(ZC_ERR_INPUT, "an optimizer keeps 0 to %d bytes per weight, not %g", MOST_STATE_BYTES,
                       state_bytes);
    ZC_TRY(set_kind(model, kind));
    model->optimizer = NULL;
    model->tensor_optimizer = optimizer;
    model->optimizer_states = 0;
    model->owners_state_bytes = state_bytes;
    model->optimizer_context = context;
    return ZC_OK;
}

zc_status zc_model_name_optimizer(zc_model *model, const char *kind) {
    ZC_NEED(model);
    if (!model->optimizer && !model->tensor_optimizer)
        return ZC_FAIL(ZC_ERR_USAGE, "zc_model_name_optimizer: the model has no optimizer of its own yet");
    return set_kind(model, kind);
}

zc_status zc_model_set_unit_policy(zc_model *model, zc_unit_policy policy, void *context) {
    ZC_NEED(model);
    model->unit_policy = policy;
    model->unit_policy_context = context;
    return ZC_OK;
}

zc_status zc_model_average_in_update(zc_model *model) {
    ZC_NEED(model);
    model->averages_in_update = true;
    return ZC_OK;
}

zc_status zc_model_promise(zc_model *model, unsigned promises) {
    ZC_NEED(model);
    if (promises & ~(unsigned)(ZC_PUTS_GRADIENTS | ZC_ACQUIRES_WEIGHTS | ZC_SPLITS_SEQUENCES | ZC_OPTIMIZES_ON_DEVICE |
                               ZC_AVERAGES_SEQUENCES | ZC_KEEPS_PLACE | ZC_TAKES_SNAPSHOTS))
        return ZC_FAIL(ZC_ERR_INPUT, "zc_model_promise: %#x is no set of zc_promise", promises);
    model->promises |= promises;
    return ZC_OK;
}

zc_status zc_model_set_layers(zc_model *model, zc_layer_call call, void *context) {
    ZC_NEED(model);
    ZC_NEED(call);
    model->layered = true;
    model->layer_call = call;
    model->layer_context = context;
    return ZC_OK;
}

zc_status zc_model_describe_layer(zc_model *model, int unit, const zc_layer_spec *given) {
    ZC_NEED(model);
    ZC_NEED(given);
    zc_layer_spec spec;
    ZC_TRY(zc_struct_read(&spec, sizeof spec, given, "zc_layer_spec"));
    if (unit < 0 || unit >= model->unit_count)
        return ZC_FAIL(ZC_ERR_INPUT, "there is no unit %d; the model has %d", unit, model->unit_count);
    if (!isfinite(spec.seconds) || spec.seconds < 0 || zc_max(spec.input_bytes, spec.kept_bytes) > ZC_MAX_ELEMENTS)
        return ZC_FAIL(ZC_ERR_INPUT, "layer %d cannot take %g seconds, or more than %llu bytes a sample", unit,
                       spec.seconds, ZC_MAX_ELEMENTS);
    if (!(spec.type = strdup(spec.type ? spec.type : "")))
        return ZC_NO_MEMORY();
    spec.size = sizeof spec;
    free((char *)model->layers[unit].spec.type);
    model->layers[unit] = (zc_layer){spec, true};
    return ZC_OK;
}

static zc_status copy_contents(const zc_model *model, zc_model *copy) {
    for (int i = 0; i < model->group_count; i++)
        ZC_TRY(zc_model_add_group(copy, model->groups[i].lr, model->groups[i].weight_decay, NULL));
    for (int i = 0; i < model->unit_count; i++) {
        ZC_TRY(zc_model_add_unit(copy, model->unit_names[i], NULL));
        if (model->layers[i].described)
            ZC_TRY(zc_model_describe_layer(copy, i, &model->layers[i].spec));
    }
    for (int i = 0; i < model->tensor_count; i++)
        ZC_TRY(append_tensor(copy, model->tensors[i], NULL));
    return ZC_OK;
}

zc_status zc_model_copy(const zc_model *model, zc_model **out) {
    zc_model *copy = malloc(sizeof *copy);
    if (!copy)
        return ZC_NO_MEMORY();
    *copy = *model;
    copy->unit_names = NULL;
    copy->layers = NULL;
    copy->tensors = NULL;
    copy->groups = NULL;
    copy->name_table = NULL;
    copy->unit_count = copy->tensor_count = copy->group_count = 0;
    copy->name_slots = 0;
    zc_status status = copy_contents(model, copy);
    if (status != ZC_OK)
        zc_model_destroy(&copy);
    *out = copy;
    return status;
}

uint64_t zc_tensor_hash(const zc_tensor *tensor) {
    const zc_tensor_spec *spec = &tensor->spec;
    int facts[] = {spec->unit,
                   spec->group,
                   spec->frozen,
                   tensor->original,
                   spec->has_dtype ? (int)spec->dtype : -1,
                   spec->shard_group_size,
                   (int)spec->split,
                   (int)spec->axis,
                   spec->axis_dim,
                   spec->partial_gradient,
                   (int)spec->update};
    uint64_t hash = XXH3_64bits_withSeed(facts, sizeof facts, name_hash(spec->name));
    hash = XXH3_64bits_withSeed(spec->sections, sizeof spec->sections, hash);
    return XXH3_64bits_withSeed(spec->shape, (size_t)spec->dims * sizeof spec->shape[0], hash);
}

uint64_t zc_model_hash(const zc_model *model) {
    uint64_t hash = XXH3_64bits(model->groups, (size_t)model->group_count * sizeof(zc_parameter_group));
    hash = zc_mix(zc_mix(hash, (uint64_t)model->unit_count), (uint64_t)model->optimizer_states);
    hash = zc_mix(zc_mix(hash, model->averages_in_update), model->promises);
    hash = zc_mix(zc_mix(hash, model->tensor_optimizer != NULL), name_hash(model->optimizer_kind));
    hash = zc_mix(hash, zc_double_bits(model->owners_state_bytes));
    for (int i = 0; i < model->tensor_count; i++)
        hash = zc_mix(hash, zc_tensor_hash(&model->tensors[i]));
    return hash;
}
