/* The caller's description of its model: units, tensors and parameter groups. */
#pragma once

#include "base/status.h"

enum { ZC_MAX_NAME = 512, ZC_MAX_KIND = 127, ZC_MAX_TENSORS = 1 << 22, ZC_MAX_GROUPS = 4096 };
#define ZC_MAX_ELEMENTS (1ULL << 44)

typedef struct zc_tensor {
    zc_tensor_spec spec; /* owns its name */
    size_t count;
    int original; /* itself, unless it is a tied use */
    bool has_ties;
    uint64_t name_hash;
} zc_tensor;

typedef struct zc_parameter_group {
    double lr, weight_decay; /* negative: the config's */
} zc_parameter_group;

typedef struct zc_layer {
    zc_layer_spec spec; /* owns its type */
    bool described;
} zc_layer;

struct zc_model {
    char **unit_names;
    zc_layer *layers; /* one for each unit */
    zc_tensor *tensors;
    zc_parameter_group *groups;
    int unit_count, tensor_count, group_count;
    size_t elements; /* ties counted once */
    int *name_table; /* open addressing; holds a tensor's number plus one */
    size_t name_slots;

    zc_initializer initializer;
    void *initializer_context;
    zc_optimizer optimizer;
    zc_tensor_optimizer tensor_optimizer; /* at most one of the two is set */
    void *optimizer_context;
    int optimizer_states;
    double owners_state_bytes; /* for each element */
    char optimizer_kind[ZC_MAX_KIND + 1];
    zc_unit_policy unit_policy;
    void *unit_policy_context;
    bool averages_in_update, layered;
    unsigned promises; /* of zc_promise */
    zc_layer_call layer_call;
    void *layer_context;
};

static inline bool zc_tensor_is_tied(const zc_model *model, int tensor) {
    return model->tensors[tensor].has_ties || model->tensors[tensor].original != tensor;
}

zc_status zc_model_copy(const zc_model *model, zc_model **copy);
/* -1 if there is none. */
int zc_model_find(const zc_model *model, const char *name);
/* Equal on two ranks exactly when their descriptions are. */
uint64_t zc_model_hash(const zc_model *model);
uint64_t zc_tensor_hash(const zc_tensor *tensor);
