/* Before any memory is reserved, ranks make sure that they are about to build the same engine. */
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "engine/engine.h"

static zc_status share(zc_world *world, void *data, size_t bytes, int root) {
    return zc_meet_for(
        world, ZC_TASK_NEW_ENGINE,
        (zc_collective){
            .kind = ZC_BROADCAST, .send = data, .receive = data, .count = bytes, .dtype = ZC_U8, .root = root});
}

zc_status zc_agree_with_first(zc_world *world, void *data, size_t bytes) {
    return share(world, data, bytes, 0);
}

zc_status zc_agree_on_status(zc_world *world, zc_status mine) {
    char sentence[ZC_ERROR_MAX] = "";
    snprintf(sentence, sizeof sentence, "%s", zc_last_error());
    int64_t first = mine == ZC_OK ? INT64_MAX : (int64_t)world->place.rank << 8 | mine;
    ZC_TRY(zc_meet_for(
        world, ZC_TASK_NEW_ENGINE,
        (zc_collective){
            .kind = ZC_ALL_REDUCE, .send = &first, .receive = &first, .count = 1, .dtype = ZC_I64, .op = ZC_MIN}));
    if (first == INT64_MAX)
        return mine;
    int culprit = (int)(first >> 8);
    ZC_TRY(share(world, sentence, sizeof sentence, culprit));
    if (mine != ZC_OK)
        return mine;
    return ZC_FAIL((zc_status)(first & 0xff), "on rank %d: %s", culprit, sentence);
}

zc_status zc_agree_on_room(zc_world *world, zc_device *device, uint64_t *room) {
    uint64_t sharers = device->host_stream ? 1 : (uint64_t)world->place.local_size;
    *room = zc_max(1, zc_min(device->available(device) / sharers, INT64_MAX));
    return zc_meet_for(
        world, ZC_TASK_NEW_ENGINE,
        (zc_collective){
            .kind = ZC_ALL_REDUCE, .send = room, .receive = room, .count = 1, .dtype = ZC_I64, .op = ZC_MIN});
}

static zc_status compare_configs(int rank, const char *mine, const char *first) {
    size_t line = 0, at = 0;
    for (; mine[at] && mine[at] == first[at]; at++)
        line = mine[at] == '\n' ? at + 1 : line;
    if (mine[at] == first[at])
        return ZC_OK;
    mine += line + strspn(mine + line, " ");
    first += line + strspn(first + line, " ");
    return ZC_FAIL(ZC_ERR_INPUT, "the configs differ: rank %d has %.*s where rank 0 has %.*s", rank,
                   (int)strcspn(mine, "\n"), mine, (int)strcspn(first, "\n"), first);
}

static zc_status compare_tensors(const zc_engine *engine, const uint64_t *hashes, size_t count) {
    const zc_model *model = engine->model;
    int rank = engine->world->place.rank;
    for (size_t i = 0; i < zc_min(count, (size_t)model->tensor_count); i++)
        if (hashes[i] != zc_tensor_hash(&model->tensors[i]))
            return ZC_FAIL(ZC_ERR_INPUT,
                           "the models differ: tensor %zu of rank %d, %s with %zu elements, has another name, shape, "
                           "type, unit, group or role on rank 0",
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
static zc_status compare_with_first(const zc_engine *engine, summary mine, summary first, uint64_t *details) {
    int rank = engine->world->place.rank;
    char *config = (char *)(details + first.tensors);
    for (int i = 0; rank == 0 && i < engine->model->tensor_count; i++)
        details[i] = zc_tensor_hash(&engine->model->tensors[i]);
    if (rank == 0)
        memcpy(config, engine->config.data, first.config_bytes);
    ZC_TRY(share(engine->world, details, first.tensors * sizeof *details + first.config_bytes, 0));
    ZC_TRY(compare_tensors(engine, details, first.tensors));
    ZC_TRY(compare_configs(rank, engine->config.data, config));
    if (mine.model_hash != first.model_hash || mine.plan_hash != first.plan_hash)
        return ZC_FAIL(ZC_ERR_INPUT, "the models differ: rank %d has other groups, units or averaging than rank 0",
                       rank);
    return ZC_OK;
}

zc_status zc_agree_on_plan(const zc_engine *engine) {
    zc_world *world = engine->world;
    summary mine = {zc_model_hash(engine->model), zc_plan_hash(engine->plan), (uint64_t)engine->model->tensor_count,
                    engine->config.length + 1};
    summary first = mine;
    ZC_TRY(share(world, &first, sizeof first, 0));
    uint64_t *details = calloc(1, first.tensors * sizeof *details + first.config_bytes);
    zc_status status = zc_agree_on_status(world, details ? ZC_OK : ZC_NO_MEMORY());
    if (status == ZC_OK && details)
        status = zc_agree_on_status(world, compare_with_first(engine, mine, first, details));
    free(details);
    return status;
}
