#include "engine/same_plan.h"

#include <stdlib.h>

#include "engine/world/agreement.h"

/* Only rank 0 writes to these, and scripts often put the time or the rank in their names. */
static bool names_an_output(const char *line) {
    static const char *const keys[] = {"\"output_file\":", "\"output_path\":", "\"job_name\":"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        if (strncmp(line, keys[i], strlen(keys[i])) == 0)
            return true;
    return false;
}

uint64_t zc_config_digest(const char *json) {
    uint64_t digest = 0;
    for (size_t length; *json; json += length + strspn(json + length, "\n ")) {
        length = strcspn(json, "\n");
        for (size_t i = 0; i < length && !names_an_output(json); i++)
            digest = zc_mix(digest, (unsigned char)json[i]);
    }
    return digest;
}

/* They are JSON, with one key on each line. */
static zc_status compare_configs(int rank, const char *mine, const char *first) {
    while (*mine || *first) {
        size_t length = strcspn(mine, "\n"), firsts = strcspn(first, "\n");
        if ((length != firsts || memcmp(mine, first, length) != 0) &&
            !(names_an_output(mine) && names_an_output(first)))
            return ZC_FAIL(ZC_ERR_INPUT, "the configs differ: rank %d has %.*s where rank 0 has %.*s", rank,
                           (int)length, mine, (int)firsts, first);
        mine += length + strspn(mine + length, "\n ");
        first += firsts + strspn(first + firsts, "\n ");
    }
    return ZC_OK;
}

static zc_status compare_tensors(const zc_core *core, const uint64_t *hashes, size_t count) {
    const zc_model *model = core->model;
    int rank = core->world->place.rank;
    for (size_t i = 0; i < zc_min(count, (size_t)model->tensor_count); i++)
        if (hashes[i] != zc_tensor_hash(&model->tensors[i]))
            return ZC_FAIL(ZC_ERR_INPUT,
                           "the models differ: tensor %zu of rank %d, %s with %zu elements, has another name, shape, "
                           "type, unit, group, axis or role on rank 0",
                           i, rank, model->tensors[i].spec.name, model->tensors[i].count);
    if (count != (size_t)model->tensor_count)
        return ZC_FAIL(ZC_ERR_INPUT, "the models differ: rank %d has %d tensors, and rank 0 has %zu", rank,
                       model->tensor_count, count);
    return ZC_OK;
}

typedef struct summary {
    uint64_t model_hash, plan_hash, tensors, config_bytes;
} summary;

/* `details` has room for rank 0's tensor hashes and then its config. */
static zc_status compare_with_first(const zc_core *core, const zc_text *config, summary mine, summary first,
                                    uint64_t *details) {
    int rank = core->world->place.rank;
    char *firsts = (char *)(details + first.tensors);
    for (int i = 0; rank == 0 && i < core->model->tensor_count; i++)
        details[i] = zc_tensor_hash(&core->model->tensors[i]);
    if (rank == 0)
        memcpy(firsts, config->data, first.config_bytes);
    ZC_TRY(zc_agree_with_first(core->world, details, first.tensors * sizeof *details + first.config_bytes));
    ZC_TRY(compare_tensors(core, details, first.tensors));
    ZC_TRY(compare_configs(rank, config->data, firsts));
    if (mine.model_hash != first.model_hash || mine.plan_hash != first.plan_hash)
        return ZC_FAIL(
            ZC_ERR_INPUT,
            "the models differ: rank %d has other groups, units, optimizer, averaging or promises than rank 0", rank);
    return ZC_OK;
}

zc_status zc_agree_on_plan(const zc_core *core, const zc_text *config) {
    zc_world *world = core->world;
    summary mine = {zc_model_hash(core->model), zc_plan_hash(core->plan), (uint64_t)core->model->tensor_count,
                    config->length + 1};
    summary first = mine;
    ZC_TRY(zc_agree_with_first(world, &first, sizeof first));
    uint64_t *details = calloc(1, first.tensors * sizeof *details + first.config_bytes);
    zc_status status = zc_agree_on_status(world, details ? ZC_OK : ZC_NO_MEMORY());
    if (status == ZC_OK && details)
        status = zc_agree_on_status(world, compare_with_first(core, config, mine, first, details));
    free(details);
    return status;
}
